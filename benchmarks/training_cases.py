"""Forward plus backward, and models compiled on our ops against the same on PyTorch's."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_elemwise as te
from benchmarks.case import Case, Function, short_name, values
from benchmarks.chains import CHAINS
from benchmarks.elementwise_cases import eager_op, op_inputs
from torch_elemwise._ir.table import OPS

SIZE = 2**20


def training(
    name: str,
    ours: Function,
    eager: Function,
    inputs: Function,
    target: float | None,
    tolerance: float | None = None,
) -> Case:
    def with_gradient() -> list[Tensor]:
        tensors = inputs()
        gradient = torch.randn_like(eager(*tensors))
        return [gradient, *[x.requires_grad_(x.is_floating_point()) for x in tensors]]

    targets = {} if target is None else {"eager": target}
    return Case(
        f"train/{name}",
        with_gradient,
        ours,
        eager,
        targets,
        trains=True,
        tolerance=tolerance,
    )


def single_ops() -> Iterator[Case]:
    for name, op in OPS.items():
        if (
            op.gives_bool
            or op.is_triangle
            or op.is_quantized
            or name == "cast"
            or op.family == "bits"
        ):
            continue
        eager = eager_op(name)
        if name == "floor_divide":  # torch.floor_divide has no derivative
            eager = partial(torch.div, rounding_mode="floor")
        inputs = partial(op_inputs, name, torch.float32, SIZE)
        yield training(name, getattr(te, name), eager, inputs, 2 if name == "gelu_tanh" else 0.95)

    def matrix() -> list[Tensor]:
        return [values(1024, 1024)]

    for name, ours, eager in [
        ("tril", te.tril, torch.tril),
        ("cast", lambda x: te.cast(x, torch.bfloat16), lambda x: x.bfloat16()),
        ("pow by a number", lambda x: te.pow(x, 2), lambda x: x**2),
        ("clamp by numbers", lambda x: te.clamp(x, 0, 1), lambda x: x.clamp(0, 1)),
        (
            "fake_quantize",
            lambda x: te.fake_quantize(x, 0.02),
            lambda x: torch.fake_quantize_per_tensor_affine(x, 0.02, 0, -128, 127),
        ),
    ]:
        yield training(name, ours, eager, matrix, 0.95)
    yield training("mul, 16 elements", te.mul, torch.mul, lambda: [values(16), values(16)], None)


def chains() -> Iterator[Case]:
    for chain in CHAINS:
        tokens = SIZE // chain.inputs(1)[0].numel()
        tolerance = 1e-2 if any(x.dtype == torch.bfloat16 for x in chain.inputs(1)) else 1e-5
        target = 2 if chain.op_count >= 5 else 0.95
        inputs = partial(chain.inputs, tokens)
        yield training(
            f"fused {chain.name}",
            te.fuse(chain.function),
            chain.function,
            inputs,
            target,
            tolerance,
        )


def focal_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """That of Lin et al., with an alpha of 1/4 and a gamma of 2."""
    probability = logits.sigmoid()
    entropy = F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    right = probability * targets + (1 - probability) * (1 - targets)
    return (0.25 * targets + 0.75 * (1 - targets)) * (entropy * (1 - right) ** 2)


def losses() -> Iterator[Case]:
    def inputs(dtype: torch.dtype) -> list[Tensor]:
        gradient, logits = (values(SIZE // 80, 80, dtype=dtype) for _ in range(2))
        return [gradient, logits.requires_grad_(), (torch.rand(logits.shape) < 0.1).to(dtype)]

    for dtype, tolerance in ((torch.float32, 1e-5), (torch.bfloat16, 2e-2)):
        yield Case(
            f"train/focal loss/{short_name(dtype)}",
            partial(inputs, dtype),
            te.fuse(focal_loss),
            focal_loss,
            {"eager": 3, "inductor": 1.2},
            trains=True,
            tolerance=tolerance,
        )


def block(ours: bool, x: Tensor, qkv: Tensor, up: Tensor, down: Tensor, gain: Tensor) -> Tensor:
    """A transformer block with 4 heads, on our ops or on PyTorch's."""
    ops = te if ours else torch

    def norm(x: Tensor) -> Tensor:
        variance = ops.pow(x, 2).mean(-1, keepdim=True)
        return ops.mul(ops.mul(x, ops.rsqrt(ops.add(variance, 1e-5))), gain)

    q, k, v = (norm(x) @ qkv).unflatten(-1, (3, 4, -1)).permute(1, 2, 0, 3)
    scores = ops.mul(q @ k.mT, 0.125)
    if ours:
        scores = te.tril(scores, fill=-math.inf)
    else:
        scores = scores.masked_fill(torch.ones(len(x), len(x), dtype=torch.bool).triu(1), -math.inf)
    x = ops.add(x, (scores.softmax(-1) @ v).transpose(0, 1).flatten(1))
    hidden = norm(x) @ up
    return ops.add(x, (te.gelu_tanh(hidden) if ours else F.gelu(hidden, approximate="tanh")) @ down)


def compiled_models() -> Iterator[Case]:
    def inputs(tokens: int) -> list[Tensor]:
        weights = [values(256, 768) / 16, values(256, 1024) / 16, values(1024, 256) / 32]
        return [values(tokens, 256), *weights, values(256)]

    for tokens in (1, 128):
        ours, stock = (torch.compile(partial(block, x), dynamic=False) for x in (True, False))
        name = f"compiled block T={tokens}"
        yield Case(f"compile/{name}", partial(inputs, tokens), ours, stock, compiled=False)
    yield replace(training(name, ours, stock, partial(inputs, tokens), 0.95, 1e-5), compiled=False)


def cases() -> Iterator[Case]:
    for group in (single_ops, chains, losses, compiled_models):
        yield from group()

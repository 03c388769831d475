"""The CUDA cases that reduce: norms, softmax, losses, sums and block formats, and gradients."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map

import torch_elemwise as te
from benchmarks import format_cases, row_cases
from benchmarks.case import Case, Function
from benchmarks.chains import swiglu
from benchmarks.cuda_cases import HEAD, WIDTH, Size, arrays, case, fused, halves, of_halves

WIDTHS = (WIDTH, 768, 3072, 7168)
# Eager rounds its intermediates to bfloat16, whose steps are 0.4% to 0.8%.
TOLERANCE = 2e-2


def backward(forward: Case, seeds: int = 1) -> Case:
    """Gives the case of the backward pass, where the function has `seeds` results."""

    def inputs() -> list[Tensor]:
        operands = forward.inputs()
        results = forward.eager(*operands)
        gradients = map(torch.randn_like, results if seeds > 1 else [results])
        return [*gradients, *[x.requires_grad_(x.is_floating_point()) for x in operands]]

    name = forward.name.replace("/rows ", "/").replace("/", "/backward ", 1)
    return replace(forward, name=name, inputs=inputs, seeds=seeds, tolerance=TOLERANCE)


def rows(name: str, function: Function, inputs: Callable[[], Sequence[Tensor]]) -> Case:
    """Gives the case of a fused function that reduces."""
    return fused(f"rows {name}", function, inputs, TOLERANCE)


def of_rows(name: str, label: int, count: int, length: int) -> Case:
    """Gives the case of one of the functions that the CPU's benchmark times too."""
    function, make, *_ = row_cases.FUNCTIONS[name]
    return rows(f"{name} {label}", function, partial(make, count, length, torch.bfloat16))


def with_the_cpus_eager(forward: Case) -> Case:
    """Gives a case that suits the simulated GPU, which lacks the ops that only CUDA has."""

    def eager(*inputs: Tensor) -> object:
        results = forward.eager(*[x.cpu() for x in inputs])
        return tree_map(lambda x: x.to(inputs[0].device), results)

    return replace(forward, eager=eager)


def norm_cases(size: Size) -> Iterator[Case]:
    for width in WIDTHS:
        rms, added, layer, softmax = (
            of_rows(name, width, *size.matrix(width))
            for name in ("RMSNorm", "add and RMSNorm", "LayerNorm", "softmax")
        )
        if not size.is_full:
            rms, added = with_the_cpus_eager(rms), with_the_cpus_eager(added)
        yield from (rms, added, layer, softmax, backward(rms), backward(softmax))
        # It reads two gradients and the sum, and writes one gradient that serves both terms.
        yield replace(backward(added, seeds=2), traffic=arrays(4))
        # The simulated GPU has the CPU's eager, which sums the weight's gradient in bfloat16.
        yield replace(backward(layer), tolerance=TOLERANCE if size.is_full else 6e-2)


def other_row_cases(size: Size) -> Iterator[Case]:
    count, width = size.matrix()
    heads = width // HEAD

    def queries() -> list[Tensor]:
        """They are a slice of the projection that also holds the keys and values."""
        return [halves(1, count, heads + -(-heads // 2), HEAD)[:, :, :heads], halves(HEAD)]

    yield rows(f"RMSNorm of heads {HEAD}", row_cases.rms_norm, queries)
    yield of_rows("masked softmax", WIDTH, count // 12, width)
    yield of_rows("softmax", 128_000, count // 16, size.scaled(128_000))


def cross_entropy_cases(size: Size) -> Iterator[Case]:
    def inputs(count: int, classes: int) -> list[Tensor]:
        logits, targets = row_cases.logits_and_targets(count, classes, torch.bfloat16)
        # With even probabilities, the check of the gradient would see only the target's term.
        return [logits.mul_(4), targets]

    function, (count, width) = row_cases.FUNCTIONS["cross entropy"][0], size.matrix()
    for label, shape in {
        WIDTH: (count, width),
        128_000: (count // 4, size.scaled(128_000)),
        50_257: (count // 4, size.scaled(50_257) | 1),
    }.items():
        forward = rows(f"cross entropy {label}", function, partial(inputs, *shape))
        yield forward
        if label != WIDTH:
            yield backward(forward)


def sum_cases(size: Size) -> Iterator[Case]:
    matrix = size.matrix()
    yield fused("sum", lambda x: x.sum(), of_halves(matrix), TOLERANCE)
    yield fused("sum of columns", lambda x: x.sum(0), of_halves(matrix), TOLERANCE)
    yield fused("mse_loss", lambda x, y: F.mse_loss(x, y), of_halves(matrix, matrix), TOLERANCE)
    yield backward(fused("SwiGLU", swiglu, of_halves(matrix, matrix)))
    biased = fused("bias add", lambda x, bias: x + bias, of_halves(matrix, matrix[1:]))
    # The gradient is read for the bias, and passed on as it is.
    yield replace(backward(biased), traffic=arrays(1))


def divide_exactly(x: Tensor, number: int) -> Tensor:
    """Given a number, CUDA's eager division multiplies by its reciprocal, which changes codes."""
    return x / x.new_full((), number)


def quantize(x: Tensor, format: str, length: int) -> tuple[Tensor, Tensor]:
    return format_cases.quantize(x, format, length, divide_exactly)


def fp8_per_tensor(x: Tensor) -> tuple[Tensor, Tensor]:
    data, scale = quantize(x.view(1, -1), "fp8_e4m3", x.numel())
    return data.view(x.shape), scale


def formats_cases(size: Size) -> Iterator[Case]:
    def to(name: str, format: str, length: int, shape: Sequence[int]) -> Case:
        return case(
            f"formats to {name}",
            of_halves(shape),
            partial(te.quantize_blocks, format=format, block=length),
            partial(quantize, format=format, length=length),
        )

    matrix = size.matrix()
    for format, length in [("int8", 128), ("fp8_e4m3", 128), ("mxfp8", 32), ("nvfp4", 16)]:
        yield to(format, format, length, matrix)
    for width in WIDTHS:
        shape = size.matrix(width)
        yield to(f"fp8 per token {width}", "fp8_e4m3", shape[1], shape)
    ours = partial(te.quantize_blocks, format="fp8_e4m3", block=(-1, -1))
    per_tensor = case("formats to fp8 per tensor", of_halves(matrix), ours, fp8_per_tensor)
    # No code can be written before the scale is known, so the input is read twice.
    yield replace(per_tensor, traffic=arrays(2.5))
    for format, length in [("int4", 128), ("mxfp8", 32), ("nvfp4", 16)]:
        yield case(
            f"formats from {format}",
            partial(format_cases.stored, format, length, *matrix),
            partial(format_cases.from_bytes, format=format, block=length, dtype=torch.bfloat16),
            partial(format_cases.dequantize, format=format, length=length, dtype=torch.bfloat16),
        )


def cases(size: Size) -> Iterator[Case]:
    for group in (formats_cases, sum_cases, other_row_cases, norm_cases, cross_entropy_cases):
        yield from group(size)

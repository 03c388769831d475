"""Norms, softmax and cross entropy, at the shapes of language models."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_elemwise as te
from benchmarks.case import Case, Function, short_name, values
from benchmarks.flow_cases import with_gradients

Maker = Callable[[int, int, torch.dtype], list[Tensor]]


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, 1e-6)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    hidden = x + residual
    return rms_norm(hidden, weight), hidden


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(x, weight.shape, weight, bias)


def rows_and_weights(matrices: int, weights: int) -> Maker:
    def make(count: int, length: int, dtype: torch.dtype) -> list[Tensor]:
        shapes = [(count, length)] * matrices + [(length,)] * weights
        return [values(*shape, dtype=dtype) for shape in shapes]

    return make


def scores_and_mask(count: int, length: int, dtype: torch.dtype) -> list[Tensor]:
    mask = torch.full((count, length), -torch.inf).triu(1 + max(length - count, 0))
    return [values(12, count, length, dtype=dtype), mask.to(dtype)]


def logits_and_targets(count: int, length: int, dtype: torch.dtype) -> list[Tensor]:
    return [values(count, length, dtype=dtype), torch.randint(length, (count,))]


NORMS = [(1, 4096), (1536, 64), (128, 768), (1000, 4096)]
# A function, its inputs, how many need a gradient, its rows and their length, and its target.
FUNCTIONS: dict[str, tuple[Function, Maker, int, list[tuple[int, int]], float]] = {
    "RMSNorm": (rms_norm, rows_and_weights(1, 1), 2, NORMS, 1.7),
    "add and RMSNorm": (add_rms_norm, rows_and_weights(2, 1), 3, NORMS, 1.7),
    "LayerNorm": (layer_norm, rows_and_weights(1, 2), 3, NORMS, 1.4),
    "softmax": (
        lambda x: x.softmax(-1),
        rows_and_weights(1, 0),
        1,
        [(1, 4096), (1536, 128), (256, 1024), (8, 128_000)],
        0.95,
    ),
    "masked softmax": (
        lambda x, mask: (x * 0.125 + mask).softmax(-1),
        scores_and_mask,
        1,
        [(1, 128), (128, 128)],
        0.95,
    ),
    "cross entropy": (
        lambda x, target: F.cross_entropy(x, target),
        logits_and_targets,
        1,
        [(1, 128_000), (128, 32_000)],
        0.95,
    ),
}


def cases() -> Iterator[Case]:
    for name, (function, make, trained, shapes, target) in FUNCTIONS.items():
        for (count, length), dtype in itertools.product(shapes, (torch.float32, torch.bfloat16)):
            title, inputs = (
                f"{name} {count}x{length}/{short_name(dtype)}",
                partial(make, count, length, dtype),
            )
            # Eager sums the gradient of LayerNorm's weight in bfloat16, and is 3% off.
            tolerance = 1e-5 if dtype == torch.float32 else 6e-2
            case = partial(Case, ours=te.fuse(function), eager=function, tolerance=tolerance)
            wanted = min(target, 1) if count == 1 else target
            targets = dict.fromkeys(("eager", "inductor", "onnxruntime"), wanted)
            yield case(f"rows/{title}", inputs, targets=targets)
            if count > 1:
                leaves = partial(with_gradients, function, inputs, trained)
                yield case(
                    f"rows/train {title}", leaves, targets={"eager": 1, "inductor": 1}, trains=True
                )

"""The CUDA cases of flips, rolls and pads, of scans and of look-ups, and their gradients."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.case import Case, short_name, values
from benchmarks.cuda_cases import HEAD, Size, arrays, fused, halves, of_halves
from benchmarks.cuda_row_cases import TOLERANCE, backward


def rolled_laplacian(x: Tensor) -> Tensor:
    return x.roll(1, 0) + x.roll(-1, 0) + x.roll(1, 1) + x.roll(-1, 1) - 4 * x


def padded_laplacian(x: Tensor) -> Tensor:
    wide = F.pad(x, (1, 1, 1, 1))
    return wide[2:, 1:-1] + wide[:-2, 1:-1] + wide[1:-1, 2:] + wide[1:-1, :-2] - 4 * x


def move_cases(size: Size) -> Iterator[Case]:
    matrix, square = size.matrix(), [size.side] * 2
    flip = fused("moves flip", lambda x: x.flip(1) * 2, of_halves(matrix))
    yield flip
    yield replace(backward(flip), traffic=arrays(2))
    yield fused("moves flip of rows", lambda x: x.flip(0) * 2, of_halves(matrix))
    yield fused("moves roll", lambda x: x.roll(3, 1) * 2, of_halves(matrix))
    yield fused("moves diff", lambda x: x.diff(), of_halves(matrix))
    yield fused(
        "moves reflecting pad",
        lambda x: F.pad(x, (3, 3, 3, 3), "reflect") * 2,
        lambda: [values(64, size.side // 8, size.side // 8)],
    )
    for name, stencil in {"roll": rolled_laplacian, "pad": padded_laplacian}.items():
        yield fused(f"moves {name} stencil", stencil, lambda: [values(*square)])


def scan_cases(size: Size) -> Iterator[Case]:
    def scan(op: str, label: str, shape: Sequence[int], dim: int, dtype: torch.dtype) -> Case:
        def inputs() -> list[Tensor]:
            x = values(*shape, dtype=dtype)
            return [(x / 100).exp() if "prod" in op else x]  # so that products stay in range

        name = f"scans {op} {label}/{short_name(dtype)}"
        # Eager's CUDA kernels add halves as halves.
        tolerance = TOLERANCE if dtype == torch.float32 else 0.2
        return fused(name, lambda x: getattr(x, op)(dim), inputs, tolerance)

    matrix, floats = size.matrix(), torch.float32
    for dtype in floats, torch.bfloat16:
        for label, dim in {"along rows": 1, "down columns": 0}.items():
            yield (forward := scan("cumsum", label, matrix, dim, dtype))
            yield replace(backward(forward), traffic=arrays(2), tolerance=forward.tolerance)
    yield scan("cumsum", f"over {HEAD}", [size.side**2 // HEAD, HEAD], 1, floats)
    yield scan("cumsum", "over 50257", [matrix[0] // 12, size.scaled(50_257) | 1], 1, floats)
    yield scan("cumsum", "of one row", [size.side**2], 0, floats)
    for op in "cumprod", "logcumsumexp":
        yield (forward := scan(op, "along rows", matrix, 1, floats))
        # Inductor is given a gradient of cumprod whose graph has a step for each position.
        yield replace(backward(forward), compiled=op != "cumprod")
    yield scan("prod", "along rows", matrix, 1, floats)


def look_up_cases(size: Size) -> Iterator[Case]:
    count, width = size.matrix()

    def table_and_tokens(dtype: torch.dtype) -> list[Tensor]:
        return [values(2 * count, width, dtype=dtype), torch.randint(2 * count, [count])]

    for dtype in torch.float32, torch.bfloat16:
        name, inputs = f"look-ups embedding/{short_name(dtype)}", partial(table_and_tokens, dtype)
        embedding = fused(name, lambda table, tokens: F.embedding(tokens, table), inputs)
        # Half as many rows as the table has are read, and written.
        yield replace(embedding, traffic=arrays(1))
        yield replace(backward(embedding), traffic=arrays(3))
    gather = fused(
        "look-ups gather/float32",
        lambda x, indices: x.gather(1, indices),
        lambda: [values(count, width), torch.randint(width, [count, width])],
    )
    yield gather
    yield replace(backward(gather), traffic=arrays(4))
    yield fused(
        "look-ups index_select of columns",
        lambda x, indices: x.index_select(1, indices),
        lambda: [halves(count, width), torch.randperm(width)],
    )


def cases(size: Size) -> Iterator[Case]:
    for group in (move_cases, scan_cases, look_up_cases):
        yield from group(size)

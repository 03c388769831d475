"""Times scans, look-ups, flips and pads by themselves, through te.fuse and in eager PyTorch.

`python -m benchmarks.scans_and_look_ups [--threads N] [--backward] [word ...]` runs the cases whose
names have one of the words, or all of them. Freed memory is kept, so no figure has page faults.
"""

from __future__ import annotations

import argparse
import statistics
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_elemwise as te
from benchmarks.case import Function, channels_last, short_name, values
from benchmarks.measure import agree, as_tensors, difference, interleave
from benchmarks.process import keep_heap
from benchmarks.shape_costs import forward

ROUNDS = 5
Shape = tuple[int, ...]


class Timed(NamedTuple):
    """A function whose first input is the one that may have a gradient."""

    family: str
    variant: str
    function: Function
    inputs: Callable[[], Sequence[Tensor]]


def text_of(shape: Shape, dtype: torch.dtype = torch.float32) -> str:
    return "x".join(map(str, shape)) + f" {short_name(dtype)}" * (dtype != torch.float32)


def near_one(shape: Shape, dtype: torch.dtype) -> list[Tensor]:
    """Gives values whose running products neither overflow nor vanish."""
    return [(1 + values(*shape) / 256).to(dtype)]


def scan(name: str, dim: int) -> Function:
    if name == "cummax":
        return lambda x: torch.cummax(x, dim).values
    op = getattr(torch, name)
    return lambda x: op(x, dim)


def scans() -> Iterator[Timed]:
    for name in ("cumsum", "cumprod", "logcumsumexp", "cummax", "prod"):
        for shape, dim, dtype in (
            ((4, 16), 1, torch.float32),
            ((100_000,), 0, torch.float32),
            ((131, 997), 1, torch.float32),
            ((131, 997), 0, torch.float32),
            ((30_000, 5), 1, torch.float32),
            ((128, 1024), 1, torch.bfloat16),
            ((1024, 2048), 1, torch.float32),
            ((1024, 2048), 0, torch.float32),
        ):
            variant = f"{text_of(shape, dtype)} along {dim}"
            yield Timed(name, variant, scan(name, dim), partial(near_one, shape, dtype))


def table_and_indices(shape: Shape, dim: int, chosen: Shape, dtype: torch.dtype) -> list[Tensor]:
    return [values(*shape, dtype=dtype), torch.randint(shape[dim], chosen)]


def look_up(name: str, dim: int) -> Function:
    if name == "embedding":
        return lambda x, i: F.embedding(i, x)
    op = getattr(torch, name)
    return lambda x, i: op(x, dim, i)


def look_ups() -> Iterator[Timed]:
    for name, shape, dim, chosen, dtype in (
        ("embedding", (100, 64), 0, (1, 4), torch.float32),
        ("embedding", (1000, 64), 0, (32, 128), torch.float32),
        ("embedding", (8000, 768), 0, (8, 512), torch.float32),
        ("embedding", (8000, 768), 0, (8, 512), torch.bfloat16),
        ("index_select", (1000,), 0, (100_000,), torch.float32),
        ("index_select", (20_000, 3), 0, (50_000,), torch.float32),
        ("index_select", (257, 1001), 1, (500,), torch.float32),
        ("gather", (4, 16), 1, (4, 1), torch.float32),
        ("gather", (257, 1001), 1, (257, 500), torch.float32),
        ("gather", (257, 1001), 0, (128, 1001), torch.float32),
        ("gather", (1024, 2048), 1, (1024, 2048), torch.bfloat16),
    ):
        variant = f"{text_of(chosen)} of {text_of(shape, dtype)} along {dim}"
        inputs = partial(table_and_indices, shape, dim, chosen, dtype)
        yield Timed(name, variant, look_up(name, dim), inputs)


def images(shape: Shape, dtype: torch.dtype, is_channels_last: bool) -> list[Tensor]:
    x = values(*shape, dtype=dtype)
    return [channels_last(x) if is_channels_last else x]


MOVES: dict[str, Function] = {
    "flip": lambda x: x.flip(-1),
    "flip * 2": lambda x: x.flip(-1) * 2,
    "flip of channels * 2": lambda x: x.flip(1) * 2,
    "roll": lambda x: x.roll(1, -1),
    "roll + x": lambda x: x.roll(1, -1) + x,
    "pad": lambda x: F.pad(x, (2, 2, 2, 2)),
    "pad by reflection": lambda x: F.pad(x, (2, 2, 2, 2), "reflect"),
}


def moves() -> Iterator[Timed]:
    for name, function in MOVES.items():
        for shape, dtype, is_channels_last in (
            ((1, 3, 32, 32), torch.float32, False),
            ((1, 3, 224, 224), torch.float32, False),
            ((1, 3, 224, 224), torch.float32, True),
            ((1, 3, 224, 224), torch.uint8, False),
            ((1, 3, 224, 224), torch.uint8, True),
            ((16, 3, 255, 255), torch.float32, False),
        ):
            variant = text_of(shape, dtype) + ", channels last" * is_channels_last
            yield Timed(name, variant, function, partial(images, shape, dtype, is_channels_last))


def backward(function: Function, inputs: Sequence[Tensor]) -> Callable[[], object]:
    """Gives a runner of the backward pass alone."""
    leaf = inputs[0].detach().requires_grad_()
    result = function(leaf, *inputs[1:])
    torch.manual_seed(1)
    seed = torch.empty_like(result).copy_(torch.rand(result.shape))
    return partial(torch.autograd.grad, result, leaf, seed, retain_graph=True)


def speedup(case: Timed, inputs: Sequence[Tensor], is_backward: bool) -> float:
    """Checks the case against eager in float64, and prints both times."""
    way = backward if is_backward else forward
    runners = {"eager": way(case.function, inputs), "fused": way(te.fuse(case.function), inputs)}
    # In halves, eager rounds a running product at each step.
    exact = way(case.function, [inputs[0].double(), *inputs[1:]])
    (expected,), (ours,) = as_tensors(exact()), as_tensors(runners["fused"]())
    distance = {torch.float32: 1e-4, torch.bfloat16: 1e-2}.get(ours.dtype)
    if not agree(ours, expected := expected.to(ours.dtype), 0, distance):
        raise SystemExit(f"{case.family}, {case.variant}: {difference(ours, expected)}")
    times, _ = interleave(runners, ROUNDS)
    eager, fused = (statistics.median(x) * 1e6 for x in times.values())
    ratio = statistics.median(a / b for a, b in zip(*times.values(), strict=True))
    label = f"{case.family}, {case.variant}"
    print(f"{label}: eager {eager:.1f} us, fused {fused:.1f} us, {ratio:.2f}x", flush=True)
    return ratio


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--backward", action="store_true", help="time the backward pass alone")
    options = parser.parse_args()
    keep_heap()
    torch.set_num_threads(options.threads)
    found: dict[str, list[float]] = {}
    for case in (*scans(), *look_ups(), *moves()):
        if options.words and not any(word in case.family for word in options.words):
            continue
        torch.manual_seed(0)
        inputs = case.inputs()
        if inputs[0].is_floating_point() or not options.backward:
            found.setdefault(case.family, []).append(speedup(case, inputs, options.backward))
    for family, ratios in found.items():
        mean = statistics.geometric_mean(ratios)
        print(f"{family}: geometric mean {mean:.2f}x, least {min(ratios):.2f}x")


if __name__ == "__main__":
    main()

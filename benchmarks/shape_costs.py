"""Times te.fuse on shapes that keep changing, on small calls, and on functions that are long.

`python -m benchmarks.shape_costs [name ...]` runs the named cases, or all of them, on one thread.
"""

from __future__ import annotations

import itertools
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

import torch_elemwise as te
from benchmarks.case import Function, Runner, values
from benchmarks.flow_cases import rope
from benchmarks.measure import as_tensors, interleave, peak_bytes
from benchmarks.row_cases import layer_norm, rms_norm

Inputs = Callable[[int], Sequence[Tensor]]  # of a length

BY_LENGTH: dict[str, tuple[Function, Inputs]] = {
    "RMSNorm": (rms_norm, lambda n: (values(1, n, 64), values(64))),
    "LayerNorm": (layer_norm, lambda n: (values(1, n, 64), values(64), values(64))),
    "RoPE": (rope, lambda n: (values(1, n, 2, 32).transpose(1, 2), *values(2, n, 32))),
    "softmax over the length": (lambda x: (x * 0.5).softmax(-1), lambda n: (values(4, 1, n),)),
    "cat with a cache": (
        lambda old, new: torch.cat([old, new * 2], 1),
        lambda n: (values(2, n, 32), values(2, 1, 32)),
    ),
    "mean over the length": (lambda x: x.square().mean(1), lambda n: (values(2, n, 32),)),
}


def seconds(run: Runner) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def forward(function: Function, inputs: Sequence[Tensor]) -> Runner:
    return partial(function, *inputs)


def training(function: Function, inputs: Sequence[Tensor]) -> Runner:
    """Gives a runner of the forward and the backward pass."""
    leaves = [x.detach().requires_grad_() for x in inputs]
    seed = torch.ones_like(getattr(function, "__wrapped__", function)(*inputs))
    return lambda: torch.autograd.grad(function(*leaves), leaves, seed)


def compare(label: str, function: Function, inputs: Sequence[Tensor], way: Any = forward) -> None:
    runners = {"eager": way(function, inputs), "fused": way(te.fuse(function), inputs)}
    torch.testing.assert_close(*[as_tensors(x()) for x in runners.values()], rtol=1e-4, atol=1e-4)
    times, _ = interleave(runners, 41)
    eager, fused = (statistics.median(x) * 1e6 for x in times.values())
    ratio = statistics.median(a / b for a, b in zip(*times.values(), strict=True))
    print(f"{label}: eager {eager:.1f} us, fused {fused:.1f} us, {ratio:.2f}x", flush=True)


def lengths() -> None:
    """Prints how much longer the first call at each length takes than a later one."""
    for (name, (function, make)), way in itertools.product(BY_LENGTH.items(), (forward, training)):
        fused, extra = te.fuse(function), []
        planning = seconds(way(fused, make(37)))
        for length in range(38, 300):
            other, run = way(fused, make(37)), way(fused, make(length))
            other()  # making the inputs has left the processor's caches cold
            first, *later = (seconds(run) for _ in range(4))
            extra.append(first - statistics.median(later))
        print(
            f"{name}, {way.__name__}: the very first call {planning * 1e3:.1f} ms, "
            f"the first at a new length {statistics.median(extra) * 1e6:+.1f} us",
            flush=True,
        )


def small() -> None:
    heads = [values(1, 1, count, 64).transpose(1, 2) for count in (9, 3)]
    compare("apply_rotary_pos_emb, one token", apply_rotary_pos_emb, [*heads, *values(2, 1, 1, 64)])
    for width in (768, 4096):
        compare(f"LayerNorm, 1x{width}", layer_norm, [values(1, width), *values(2, width)])
        compare(f"softmax, 1x{width}", lambda x: F.softmax(x, -1), [values(1, width)])
    compare("training LayerNorm, 4x256", layer_norm, [values(4, 256), *values(2, 256)], training)


def stencil(x: Tensor) -> Tensor:
    for _ in range(60):
        x = (x[:-2] + x[1:-1] + x[2:]) / 3
    return x


def recurrence(a: Tensor, b: Tensor) -> Tensor:
    h, states = b[0], []
    for i in range(256):
        states.append(h := torch.addcmul(b[i], a[i], h))
    return torch.stack(states)


def sinkhorn(x: Tensor) -> Tensor:
    for _ in range(40):
        x = x / x.sum(1, keepdim=True)
        x = x / x.sum(0, keepdim=True)
    return x


def doubled_rows(x: Tensor) -> Tensor:
    return torch.stack([row * 2 for row in x.unbind()])


def long() -> None:
    """Prints the time of the first call, of a later one, and the most memory that one holds."""
    for label, function, inputs, way in [
        ("60 steps of a stencil on 16 MB", stencil, [values(1 << 22)], forward),
        ("256 steps of a recurrence", recurrence, torch.rand(2, 256, 16384), forward),
        ("40 rounds of Sinkhorn, 512x512", sinkhorn, [torch.rand(512, 512)], forward),
        ("the gradient of 50 unbound rows", doubled_rows, [values(50, 256)], training),
        ("the gradient of 200 unbound rows", doubled_rows, [values(200, 256)], training),
        ("the first of 4,200 pieces", lambda x: x.split(1)[0] * 2, [values(4200)], forward),
    ]:
        figures = []
        for name, run in (
            ("eager", way(function, inputs)),
            ("fused", way(te.fuse(function), inputs)),
        ):
            first, *later = (seconds(run) * 1e3 for _ in range(6))
            figures.append(
                f"{name} {first:.1f} ms and then {statistics.median(later):.2f} ms, "
                f"{peak_bytes(run) / 1e6:.1f} MB"
            )
        print(f"{label}: {'; '.join(figures)}", flush=True)


CASES: dict[str, Callable[[], None]] = {case.__name__: case for case in (lengths, small, long)}

if __name__ == "__main__":
    torch.set_num_threads(1)
    for name in sys.argv[1:] or CASES:
        torch.manual_seed(0)
        CASES[name]()

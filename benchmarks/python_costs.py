"""Times what fusion spends in Python: a function that runs at each call, and te.optimize."""

from __future__ import annotations

import itertools
import statistics
import time
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

import torch_elemwise as te
from benchmarks.case import Function, values
from benchmarks.chains import cheap_ops, gpt2_gelu, swiglu
from benchmarks.measure import interleave

FUNCTIONS: dict[str, Function] = {
    "one op": lambda x, y: x * y,
    "SwiGLU": swiglu,
    "six cheap ops": cheap_ops,
    "GPT-2 GELU": lambda x, y: gpt2_gelu(x),
}


def counting(function: Function) -> Function:
    """Its side effect keeps te.fuse from skipping the Python."""
    calls = itertools.count()

    def counted(x: Tensor, y: Tensor) -> Tensor:
        next(calls)
        return function(x, y)

    return counted


def time_reruns() -> None:
    print("16 elements, in us:  eager   pure   with a side effect   3 x eager + 20")
    for name, function in FUNCTIONS.items():
        ways = {"eager": counting(function), "pure": te.fuse(function)}
        ways["rerun"] = te.fuse(ways["eager"])
        x, y = values(2, 16)
        times, _ = interleave({way: partial(f, x, y) for way, f in ways.items()}, 41)
        eager, pure, rerun = (statistics.median(times[way]) * 1e6 for way in ways)
        print(f"{name:19} {eager:6.1f} {pure:6.1f} {rerun:20.1f} {3 * eager + 20:16.1f}")


class Chain(torch.nn.Module):
    def __init__(self, nodes: int, returns_all: bool) -> None:
        super().__init__()
        self.nodes, self.returns_all = nodes, returns_all

    def forward(self, x: Tensor) -> Sequence[Tensor]:
        results = [x]
        for i in range(self.nodes):
            results.append(results[-1].tanh() if i % 2 else results[-1] * x)
        return results[1:] if self.returns_all else results[-1:]


def time_optimize() -> None:
    for returns_all, nodes in itertools.product((False, True), (2000, 20000)):
        exported = torch.export.export(Chain(nodes, returns_all), (values(16),))
        start = time.perf_counter()
        te.optimize(exported)
        each = (time.perf_counter() - start) / nodes * 1e3
        outputs = nodes if returns_all else 1
        print(f"te.optimize, {nodes} nodes and {outputs} outputs: {each:.2f} ms a node", flush=True)


if __name__ == "__main__":
    torch.set_num_threads(1)
    time_reruns()
    time_optimize()

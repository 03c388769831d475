"""A row of the benchmark table, and makers of its inputs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

Function = Callable[..., Any]
Runner = Callable[[], Any]

NO_KERNEL = "no kernel"


class Unavailable(Exception):
    """The peer cannot run this case."""


class Call(NamedTuple):
    """A peer's runner, with a way to get its results as tensors that is not timed."""

    run: Runner
    # It is given what the runner returned, and is dropped before the timing.
    read: Callable[[Any], Any] = lambda results: results


@dataclass(frozen=True)
class Case:
    name: str
    inputs: Callable[[], Sequence[Tensor]]
    ours: Function
    # The best single call that a PyTorch user has. Inductor and ONNX Runtime compile it.
    eager: Function
    # The least acceptable ratio of a peer's time to ours, on one thread.
    targets: Mapping[str, float] = field(default_factory=lambda: {"eager": 0.95})
    # False where the case times a way of calling, which a compiler would remove.
    compiled: bool = True
    # The first input is then each result's gradient, and the backward pass is timed too.
    trains: bool = False
    # This many inputs, at the front, are the results' gradients. Only the backward pass is timed.
    seeds: int = 0
    headline: bool = False
    # Dense, large, and with too little arithmetic to matter, so that a copy is its yardstick.
    memory_bound: bool = False
    # For results that eager makes from half intermediates: the distance allowed, over their norm.
    # Of integers, it is the share that may differ.
    tolerance: float | None = None
    # The bytes that a call must read and write, from its inputs. Without it, each input and each
    # result counts once.
    traffic: Callable[[Sequence[Tensor]], int] | None = None
    # Further peers, each made from the inputs. One named "dense" is only a yardstick: a simpler
    # case of our own, with another result.
    rivals: Mapping[str, Callable[[Sequence[Tensor]], Runner | Call]] = field(default_factory=dict)
    # Its name in benchmarks.kernels, if it is one of those that other libraries run too.
    kernel: str | None = None

    def runner(self, function: Function, inputs: Sequence[Tensor]) -> Runner:
        if self.seeds:
            gradients, operands = inputs[: self.seeds], inputs[self.seeds :]
            results, leaves = function(*operands), [x for x in operands if x.requires_grad]
            return lambda: torch.autograd.grad(results, leaves, gradients, retain_graph=True)
        if not self.trains:
            return lambda: function(*inputs)
        gradient, *operands = inputs
        leaves = [x for x in operands if x.requires_grad]

        def step() -> Sequence[Tensor]:
            results = function(*operands)
            count = len(results) if isinstance(results, tuple) else 1
            return torch.autograd.grad(results, leaves, [gradient] * count)

        return step


def values(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Normal floats, or integers that are safe to divide by."""
    if dtype == torch.bool:
        return torch.rand(shape) < 0.5
    if dtype.is_floating_point:
        return torch.randn(shape).to(dtype)
    return torch.randint(1, 100, shape, dtype=dtype)


def channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


def short_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")

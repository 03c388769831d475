"""Times what a warm call on tiny CUDA tensors costs the host."""

from __future__ import annotations

import time
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F

import torch_elemwise as te
from benchmarks.case import Runner, values
from benchmarks.chains import swiglu
from benchmarks.cuda_cases import OUT, X, Y, octets
from benchmarks.flow_cases import rope
from benchmarks.gpu_timing import is_simulated
from benchmarks.row_cases import rms_norm

NAME = "cuda/host cost"
ROUNDS = 25
CALLS = 400  # too few to fill the queue of launches, so the host never waits for the GPU
MARGIN_MICROSECONDS = 1.0
# Each of our calls is held to a call of eager's that launches one kernel.
YARDSTICKS = {
    "te.add": "torch.add",
    "te.qadd": "torch.add",
    "fused SwiGLU": "torch.add",
    "fused RMSNorm": "F.rms_norm",
    "fused RoPE": "torch.add",
}


@dataclass
class HostCost:
    """Holds the host's microseconds for each call."""

    microseconds: dict[str, float]

    def excess(self, name: str) -> float:
        """Gives the microseconds that a call of ours takes beyond its yardstick."""
        return self.microseconds[name] - self.microseconds[YARDSTICKS[name]]


def warm_runners() -> dict[str, Runner]:
    """Gives the calls, each of which has been made once."""
    halves = partial(values, dtype=torch.bfloat16)
    with torch.device("cuda"):
        x, y, weight = halves(4, 128), halves(4, 128), halves(128)
        q, r = octets(4, 128), octets(4, 128)
        heads, cos, sin = halves(1, 4, 1, 128), halves(1, 1, 1, 128), halves(1, 1, 1, 128)
    runners = {
        "torch.add": partial(torch.add, x, y),
        "F.rms_norm": partial(F.rms_norm, x, weight.shape, weight, 1e-6),
        "te.add": partial(te.add, x, y),
        "te.qadd": partial(te.qadd, q, *X, r, *Y, *OUT),
        "fused SwiGLU": partial(te.fuse(swiglu), x, y),
        "fused RMSNorm": partial(te.fuse(rms_norm), x, weight),
        "fused RoPE": partial(te.fuse(rope), heads, cos, sin),
    }
    for run in runners.values():
        run()
    return runners


def microseconds_per_call(run: Runner, calls: int) -> float:
    """Times calls in a row, which start on an idle GPU and do not wait for it."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        run()
    return (time.perf_counter() - start) / calls * 1e6


def measure() -> HostCost:
    """Takes each call's best round, of rounds in which all calls take turns."""
    runners = warm_runners()
    rounds, calls = (1, 2) if is_simulated() else (ROUNDS, CALLS)
    times = [
        {name: microseconds_per_call(run, calls) for name, run in runners.items()}
        for _ in range(rounds)
    ]
    return HostCost({name: min(each[name] for each in times) for name in runners})

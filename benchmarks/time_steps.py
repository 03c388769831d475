"""Times te.fuse on stencils, on loops over time steps and on scans, against eager and Inductor.

`python -m benchmarks.time_steps [filter] [--inductor] [--backend]` runs the cases on one thread and
on two. With `--backend` it times our torch.compile backend in place of te.fuse.
"""

from __future__ import annotations

import argparse
import re
import statistics
from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_elemwise as te
from benchmarks.case import Function
from benchmarks.measure import as_tensors, interleave
from benchmarks.shape_costs import forward, seconds, training


def heat_step(u: Tensor) -> Tensor:
    return u + 0.1 * (u.roll(1, 0) + u.roll(-1, 0) + u.roll(1, 1) + u.roll(-1, 1) - 4 * u)


def ten_heat_steps(u: Tensor) -> Tensor:
    for _ in range(10):
        u = heat_step(u)
    return u


def edge_strength(image: Tensor) -> Tensor:
    x = F.pad(image, (1, 1, 1, 1), "reflect")
    across, down = x[..., 1:-1, 2:] - x[..., 1:-1, :-2], x[..., 2:, 1:-1] - x[..., :-2, 1:-1]
    return (across.square() + down.square() + 1e-6).sqrt()


def causal_filter(x: Tensor, taps: Tensor) -> Tensor:
    padded = F.pad(x, (3, 0))
    y = padded[..., 3:] * taps[3]
    for i in range(3):
        y = y + padded[..., i : i - 3] * taps[i]
    return F.silu(y)


def discounted_returns(rewards: Tensor, goes_on: Tensor) -> Tensor:
    returns, total = torch.zeros_like(rewards), torch.zeros_like(rewards[0])
    for t in reversed(range(len(rewards))):
        total = rewards[t] + 0.99 * goes_on[t] * total
        returns[t] = total
    return returns


def returns_by_cumsum(rewards: Tensor, discounts: Tensor) -> Tensor:
    return (rewards * discounts).flip(-1).cumsum(-1).flip(-1) / discounts


def selective_scan(x: Tensor, delta: Tensor, a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """Runs Mamba's recurrence. `x` is (batch, steps, channels), and `a` is (channels, states)."""
    state, outputs = 0, []
    for t in range(x.shape[1]):
        step = delta[:, t, :, None]
        state = (step * a).exp() * state + step * x[:, t, :, None] * b[:, t, None]
        outputs.append((state * c[:, t, None]).sum(-1))
    return torch.stack(outputs, 1)


def ray_weights(density: Tensor, distance: Tensor) -> Tensor:
    alpha = 1 - (-density * distance).exp()
    return alpha * F.pad(1 - alpha[..., :-1] + 1e-10, (1, 0), value=1.0).cumprod(-1)


def _random(*shapes: Sequence[int]) -> Callable[[], list[Tensor]]:
    return lambda: [torch.rand(*shape) for shape in shapes]


def _mamba(batch: int, steps: int, channels: int) -> Callable[[], list[Tensor]]:
    x, b = (batch, steps, channels), (batch, steps, 16)
    return lambda: [*_random(x, x)(), -torch.rand(channels, 16), *_random(b, b)()]


def _discounts(batch: int, steps: int) -> Callable[[], list[Tensor]]:
    return lambda: [torch.rand(batch, steps), 0.999 ** torch.arange(steps)]


# Each has a function, its inputs, and whether the backward pass is timed too.
CASES: dict[str, tuple[Function, Callable[[], list[Tensor]], bool]] = {
    "heat step with roll, 100x100": (heat_step, _random((100, 100)), False),
    "heat step with roll, 1000x1000": (heat_step, _random((1000, 1000)), False),
    "ten heat steps, 500x500": (ten_heat_steps, _random((500, 500)), False),
    "edges with reflect, 8x3x224x224": (edge_strength, _random((8, 3, 224, 224)), False),
    "edges with reflect, training": (edge_strength, _random((8, 3, 224, 224)), True),
    "causal filter, 4x768x500": (causal_filter, _random((4, 768, 500), (4, 768, 1)), False),
    "returns in a loop, 200 steps": (discounted_returns, _random((200,), (200,)), False),
    "returns in a loop, 128x64": (discounted_returns, _random((128, 64), (128, 64)), False),
    "returns in a loop, 100x4096": (discounted_returns, _random((100, 4096), (100, 4096)), False),
    "returns by cumsum, 512x1000": (returns_by_cumsum, _discounts(512, 1000), False),
    "selective scan, 1x64x256": (selective_scan, _mamba(1, 64, 256), False),
    "selective scan, 4x32x1536": (selective_scan, _mamba(4, 32, 1536), False),
    "selective scan, training": (selective_scan, _mamba(2, 32, 768), True),
    "ray weights, 4096x96": (ray_weights, _random((4096, 96), (4096, 96)), False),
    "ray weights, training": (ray_weights, _random((4096, 96), (4096, 96)), True),
}


def main(pattern: str, has_inductor: bool, is_backend: bool) -> None:
    for threads in (1, 2):
        torch.set_num_threads(threads)
        ratios: dict[str, list[float]] = {}
        for label, (function, make, is_trained) in CASES.items():
            if not re.search(pattern, label):
                continue
            torch.manual_seed(0)
            torch.compiler.reset()
            fuse = partial(torch.compile, backend="elemwise") if is_backend else te.fuse
            forms = {"fused": fuse(function), "eager": function}
            if has_inductor:
                forms["Inductor"] = torch.compile(function, dynamic=False)
            way, inputs = training if is_trained else forward, make()
            runners = {name: way(form, inputs) for name, form in forms.items()}
            first = seconds(runners["fused"])
            results = [as_tensors(runners[name]()) for name in ("fused", "eager")]
            torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)
            times, _ = interleave(runners, 11)
            ours = times.pop("fused")
            line = (
                f"{label}: first call {first * 1e3:.0f} ms, {statistics.median(ours) * 1e6:.0f} us"
            )
            for peer, theirs in times.items():
                ratio = statistics.median(a / b for a, b in zip(theirs, ours, strict=True))
                ratios.setdefault(peer, []).append(ratio)
                line += f", {ratio:.2f}x {peer}"
            print(line, flush=True)
        for peer, found in ratios.items():
            mean = statistics.geometric_mean(found)
            print(f"threads: {threads}; against {peer}: mean {mean:.2f}x, least {min(found):.2f}x")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("filter", nargs="?", default="")
    parser.add_argument("--inductor", action="store_true")
    parser.add_argument("--backend", action="store_true")
    options = parser.parse_args()
    main(options.filter, options.inductor, options.backend)

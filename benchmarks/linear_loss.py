"""Times te.linear_cross_entropy with its backward pass, and measures its peak memory.

`python -m benchmarks.linear_loss [--threads N] [--rounds N] [--device cuda] [name ...]` runs the
named cases, or all of them. The peers are the plain formula and, where PyTorch has it,
`F.linear_cross_entropy` with each of a few options. A time is the median over interleaved rounds.
With `--memory` it gives the peak beyond the gradients instead, also for ten times the tokens.
"""

from __future__ import annotations

import argparse
import functools
import statistics
import timeit
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_elemwise as te
from benchmarks import gpu_timing
from benchmarks.case import Runner
from benchmarks.measure import interleave, peak_bytes

Loss = Callable[[Tensor, Tensor, Tensor], Tensor]
LARGE_WEIGHT = 1 << 20  # from here on, a call is too long to need warming up in each round


@dataclass(frozen=True)
class Head:
    tokens: int
    width: int
    classes: int
    dtype: torch.dtype = torch.float32
    is_autocast: bool = False
    is_frozen: bool = False
    ignored: float = 0.0  # the share of the targets


SMOL = Head(1024, 576, 49152)  # SmolLM2-135M
CASES = {
    "float32": SMOL,
    "bfloat16": replace(SMOL, dtype=torch.bfloat16),
    "autocast": replace(SMOL, is_autocast=True),
    "frozen": replace(SMOL, is_frozen=True),
    "half_ignored": replace(SMOL, ignored=0.5),
    "gpt2": Head(700, 768, 50257),
    "wide": Head(512, 4096, 8191),
    "few_tokens": Head(32, 768, 50257),
    "small": Head(256, 128, 1000),
    "tiny": Head(32, 64, 10),
    "few_classes": Head(20000, 256, 101),
}


def plain(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(x, weight).float(), target)


def losses(head: Head) -> dict[str, Loss]:
    found: dict[str, Loss] = {"ours": te.linear_cross_entropy, "plain": plain}
    if hasattr(F, "linear_cross_entropy") and not head.is_autocast:  # which its chunks ignore
        # Its own choice of rows, 16 in the first case, is far slower than a third of them.
        for name, rows in {"torch": None, "torch in thirds": -(-head.tokens // 3)}.items():
            options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=rows)
            found[name] = functools.partial(F.linear_cross_entropy, options=options)
    return found


def runners(head: Head, device: str) -> dict[str, Runner]:
    """Each runner gives the loss and the gradients."""
    torch.manual_seed(0)
    with torch.device(device):
        x = torch.randn(head.tokens, head.width, dtype=head.dtype, requires_grad=True)
        weight = torch.randn(head.classes, head.width, dtype=head.dtype) * head.width**-0.5
        target = torch.randint(head.classes, (head.tokens,))
        target[torch.rand(head.tokens) < head.ignored] = -100
    leaves = [x] if head.is_frozen else [x, weight.requires_grad_()]

    def run(function: Loss) -> tuple[Tensor, ...]:
        with torch.autocast(device, torch.bfloat16, enabled=head.is_autocast):
            loss = function(x, weight, target)
        return loss.detach(), *torch.autograd.grad(loss, leaves)

    return {name: functools.partial(run, function) for name, function in losses(head).items()}


def check(head: Head, found: dict[str, Runner]) -> None:
    bound = 0.02 if head.is_autocast or head.dtype != torch.float32 else 1e-5
    for ours, theirs in zip(found["ours"](), found["plain"](), strict=True):
        assert (ours.float() - theirs).norm() <= bound * theirs.float().norm()


def in_turns(found: dict[str, Runner], rounds: int) -> dict[str, list[float]]:
    """Times one call of each runner in a round. Of PyTorch's options, only the fastest goes on."""
    options = {x: timeit.timeit(found[x], number=1) for x in found if x.startswith("torch")}
    names = ["ours", "plain", *sorted(options, key=options.__getitem__)[:1]]
    series: dict[str, list[float]] = {name: [] for name in names}
    for _ in range(rounds):
        for name in names:
            series[name].append(timeit.timeit(found[name], number=1))
    return series


def times(head: Head, device: str, rounds: int) -> str:
    found = runners(head, device)
    check(head, found)
    if device == "cuda":
        series = gpu_timing.interleave(found)[0]
    elif head.width * head.classes > LARGE_WEIGHT:
        series = in_turns(found, rounds)
    else:
        series = interleave(found, 3 * rounds)[0]
    ours = series.pop("ours")
    speedups = [
        f"{statistics.median(t / o for t, o in zip(own, ours, strict=True)):.2f}x {name}"
        for name, own in series.items()
    ]
    return f"{statistics.median(ours) * 1e3:.4g} ms, " + ", ".join(speedups)


def megabytes_beyond_gradients(run: Runner) -> float:
    results: list[Tensor] = []
    return (peak_bytes(lambda: results.extend(run())) - sum(x.nbytes for x in results)) / 1e6


def memory(head: Head, device: str) -> str:
    found = runners(head, device)
    chosen = {name: found[name] for name in ("ours", "plain")}
    longer = runners(replace(head, tokens=10 * head.tokens), device)
    chosen["ours with ten times the tokens"] = longer["ours"]
    return ", ".join(f"{megabytes_beyond_gradients(x):.1f} MB {name}" for name, x in chosen.items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="name", help=", ".join(CASES))
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--memory", action="store_true")
    given = parser.parse_args()
    if unknown := set(given.names) - set(CASES):
        parser.error(f"there is no case {min(unknown)}")
    torch.set_num_threads(given.threads)
    for name in given.names or CASES:
        head, device = CASES[name], given.device
        text = memory(head, device) if given.memory else times(head, device, given.rounds)
        print(f"{name}: {text}", flush=True)


if __name__ == "__main__":
    main()

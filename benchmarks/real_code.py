"""Times code from other packages under `te.fuse` with `fallback=True`, against eager and Inductor.

`python -m benchmarks.real_code --help` lists the options.
"""

from __future__ import annotations

import argparse
import statistics
from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import torch

import torch_elemwise as te
from benchmarks.case import Runner
from benchmarks.measure import agree, as_tensors, interleave
from benchmarks.real_code_cases import CASES, RealCode, Wrap

WAYS: dict[str, Wrap] = {
    "ours": partial(te.fuse, fallback=True),
    "eager": lambda function: function,
    "inductor": torch.compile,
}
# A scheduler takes other branches in its first and last steps, and each is compiled or planned.
_FIRST_CALLS = 22
_DISTANCE = 1e-2  # of the norm; rounding a tie otherwise changes an element by a whole step


def runners_of(case: RealCode, size: object, ways: Sequence[str]) -> dict[str, Runner]:
    """Gives a runner for each way, once the first results of ours agree with eager's."""
    runners, results = {}, {}
    for way in ways:
        torch.manual_seed(0)
        runners[way] = case.make(size, WAYS[way])
        results[way] = as_tensors(runners[way]())
        for _ in range(_FIRST_CALLS if "scheduler" in repr(case.make) else 2):
            runners[way]()
    pairs = zip(results["ours"], results["eager"], strict=True)
    assert all(
        agree(ours, its, 0, _DISTANCE if its.is_floating_point() else 0) for ours, its in pairs
    )
    return runners


def speedups(runners: dict[str, Runner], rounds: int) -> tuple[float, dict[str, float]]:
    """Gives eager's microseconds, and the time of each other way over ours."""
    times, _ = interleave(runners, rounds)
    ours = times.pop("ours")
    ratios = {way: statistics.median(map(float.__truediv__, x, ours)) for way, x in times.items()}
    return statistics.median(times["eager"]) * 1e6, ratios


def overhead() -> None:
    """Prints what `fallback=True` adds to functions in which nothing fuses."""
    functions = {"sort": lambda x: x.sort().values, "two ops": lambda x: x.median() + x.mode()[0]}
    for name, function in functions.items():
        for length in (16, 4096):
            x = torch.randn(length)
            runners = {way: partial(WAYS[way](function), x) for way in ("ours", "eager")}
            ours, eager = (statistics.median(x) * 1e6 for x in interleave(runners, 15)[0].values())
            print(
                f"nothing fuses, {name} of {length}: eager {eager:.1f} us, {ours - eager:+.1f} us"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="parts of the names of cases, or 'overhead'")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument(
        "--sizes", nargs="+", choices=["small", "large"], default=["small", "large"]
    )
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--no-inductor", action="store_true")
    options = parser.parse_args()
    ways = list(WAYS)[: 2 if options.no_inductor else 3]
    names = [x for x in CASES if not options.names or any(part in x for part in options.names)]
    found: dict[tuple[int, str, str], list[float]] = defaultdict(list)
    for threads in options.threads:
        torch.set_num_threads(threads)
        for name in names:
            for size in options.sizes:
                torch.compiler.reset()
                runners = runners_of(CASES[name], getattr(CASES[name], size), ways)
                eager, ratios = speedups(runners, options.rounds)
                against = ", ".join(f"{x:.2f}x {way}" for way, x in ratios.items())
                print(
                    f"{name}, {size}, threads {threads}: eager {eager:.0f} us; {against}",
                    flush=True,
                )
                for way, ratio in ratios.items():
                    found[threads, size, way].append(ratio)
    for (threads, size, way), all_ratios in found.items():
        mean, least = statistics.geometric_mean(all_ratios), min(all_ratios)
        print(f"{size}, threads {threads}, against {way}: mean {mean:.2f}x, least {least:.2f}x")
    if not options.names or "overhead" in options.names:
        overhead()


if __name__ == "__main__":
    main()

"""The text that a run of the benchmark prints."""

from __future__ import annotations

import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence

from benchmarks.measure import Measurement

LEAST_RATIO, LEAST_SHARE_OF_COPY = 0.7, 0.9


def describe(m: Measurement) -> str:
    ratios = "  ".join(
        f"{peer} {ratio:5.2f}x" for peer, ratio in m.speedups.items() if peer != "copy"
    )
    missed = "".join(f"  SHORT of {goal}x {peer}" for peer, goal in m.missed.items())
    share = f"{m.speedups['copy']:5.0%} of copy"
    return f"{m.name:58} {m.threads}t {m.microseconds['ours']:9.1f} us {share}  {ratios}{missed}"


def against_fastest(label: str, measurements: Sequence[Measurement]) -> str:
    mean = statistics.geometric_mean(m.against_fastest for m in measurements)
    worst = min(measurements, key=lambda m: m.against_fastest)
    return (
        f"  {label:12} {len(measurements):4} cases: geometric mean {mean:5.2f}x, "
        f"least {worst.against_fastest:5.2f}x ({worst.name}, against {worst.fastest_peer})"
    )


def summarize(measurements: Sequence[Measurement]) -> None:
    """Prints the figures of one thread count, by family and overall, and the cases that lag."""
    print(f"\n{measurements[0].threads} thread(s), against the fastest peer of each case:")
    for family in dict.fromkeys(m.family for m in measurements):
        print(against_fastest(family, [m for m in measurements if m.family == family]))
    print(against_fastest("all", measurements))
    shares = [m.speedups["copy"] for m in measurements if m.memory_bound]
    if shares:
        below = sum(share < LEAST_SHARE_OF_COPY for share in shares)
        print(
            f"{len(shares)} memory-bound cases: geometric mean "
            f"{statistics.geometric_mean(shares):.0%} of the copy rate, "
            f"{below} below {LEAST_SHARE_OF_COPY:.0%}"
        )
    for m in measurements:
        if m.missed or m.against_fastest < LEAST_RATIO:
            print(describe(m))


def list_absences(measurements: Sequence[Measurement]) -> None:
    """Prints a line for each peer that sat out, with its reasons and how often each applied."""
    reasons: dict[str, Counter[str]] = defaultdict(Counter)
    absences = [(m.name, *absence) for m in measurements for absence in m.skipped.items()]
    for _, peer, reason in dict.fromkeys(absences):  # once for all thread counts
        reasons[peer][reason] += 1
    if reasons:
        print("\nPeers that sat out:")
    for peer, counts in reasons.items():
        print(f"  {peer}: " + "; ".join(f"{why} ({n} case(s))" for why, n in counts.items()))

"""The text that a run of the benchmark prints."""

from __future__ import annotations

import statistics
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from benchmarks import host_cost
from benchmarks.measure import Measurement

LEAST_RATIO, LEAST_SHARE_OF_COPY = 0.7, 0.9
GPU_COLUMNS = {"copy": ".0%", "eager": ".2f", "inductor": ".2f"}
MOST_FAILURES_SHOWN = 8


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


def gpu_line(label: str, cells: Sequence[str]) -> str:
    return (f"{label:34}" + "".join(f"{cell:>9}" for cell in cells)).rstrip()


def gpu_cell(m: Measurement, peer: str) -> str:
    if peer not in m.speedups:
        return "- "
    is_unsure = {"ours", peer} & set(m.waited_for_host)
    ratio = format(m.speedups[peer], GPU_COLUMNS[peer])
    return ("~" if is_unsure else "") + ratio + ("*" if peer in m.missed else " ")


def tabulate(measurements: Sequence[Measurement]) -> None:
    """Prints a short line for each GPU case, and the geometric means."""
    print("\nThe peer's time over ours. * misses its target; ~ may include the host's time.")
    print(gpu_line("case", [f"{title} " for title in ("us", *GPU_COLUMNS)]))
    for m in measurements:
        cells = [f"{m.microseconds['ours']:.1f} ", *[gpu_cell(m, peer) for peer in GPU_COLUMNS]]
        others = "".join(
            f" {peer} {ratio:.2f}{'*' * (peer in m.missed)}"
            for peer, ratio in m.speedups.items()
            if peer not in GPU_COLUMNS
        )
        print(gpu_line(m.name.partition("/")[2], cells) + others)
    means, counts = [""], [""]
    for peer, style in GPU_COLUMNS.items():
        timed = [m for m in measurements if peer in m.speedups]
        ratios = [m.speedups[peer] for m in timed]
        means.append(f"{statistics.geometric_mean(ratios):{style}} " if timed else "- ")
        counts.append(f"{sum(peer not in m.missed for m in timed)}/{len(timed)} ")
    print(gpu_line("geometric mean", means))
    print(gpu_line("targets met", counts))


def describe_host_cost(cost: host_cost.HostCost) -> str:
    """Gives a line for each call, with the excess of ours over eager's one kernel."""
    lines = ["The host's microseconds for a warm call:"]
    for name, microseconds in cost.microseconds.items():
        lines.append(f"  {name:14}{microseconds:7.2f}")
        if name in host_cost.YARDSTICKS:
            mark = "*" * (cost.excess(name) > host_cost.MARGIN_MICROSECONDS)
            lines[-1] += f"  {host_cost.YARDSTICKS[name]} {cost.excess(name):+.2f}{mark}"
    return "\n".join(lines)


def describe_failures(failures: Mapping[str, str]) -> str:
    """Names the first cases that failed, and counts the rest."""
    names = list(failures)
    rest = len(names) - MOST_FAILURES_SHOWN
    ending = f" and {rest} more" if rest > 0 else ""
    return f"These cases failed: {', '.join(names[:MOST_FAILURES_SHOWN])}{ending}"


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

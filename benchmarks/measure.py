"""Times one case."""

from __future__ import annotations

import itertools
import random
import resource
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from benchmarks import gpu_timing, libraries, peers
from benchmarks.case import Call, Case, Runner, Unavailable
from benchmarks.process import wait_for_idle_threads

BATCH_SECONDS = 0.004
ROUNDS = 15
WARM_UP_SECONDS = 0.06  # some runners compile themselves once they have run for a while
WARM_UP_CALLS = 3  # the cache takes a few calls to fill with a runner's data
# Timed beside the peers, but none is one.
YARDSTICKS = ("copy", "dense", "one thread")
# On a GPU, Inductor's quotients are approximate. At a tie that changes a block's scale, and so
# its codes, or the upper code of a packed pair.
INDUCTORS_SHARE_OF_OTHER_CODES = 0.05


@dataclass
class Measurement:
    name: str
    threads: int
    microseconds: dict[str, float]  # ours, each peer, and a copy of as many bytes
    speedups: dict[str, float]  # the median over rounds of a peer's time over ours
    page_faults: dict[str, float]  # for each call
    skipped: dict[str, str]
    targets: dict[str, float]
    headline: bool
    memory_bound: bool
    # On a GPU, the runners whose figures may include some of the host's time.
    waited_for_host: list[str] = field(default_factory=list)

    @property
    def family(self) -> str:
        return self.name.partition("/")[0]

    @property
    def fastest_peer(self) -> str:
        return min((x for x in self.speedups if x not in YARDSTICKS), key=self.speedups.__getitem__)

    @property
    def against_fastest(self) -> float:
        return self.speedups[self.fastest_peer]

    @property
    def missed(self) -> dict[str, float]:
        return {
            peer: goal
            for peer, goal in self.targets.items()
            if self.speedups.get(peer, goal) < goal
        }


def as_tensors(result: object) -> list[Tensor]:
    results = result if isinstance(result, (list, tuple)) else [result]
    tensors = [
        x.view(torch.uint8) if x.itemsize == 1 and x.is_floating_point() else x
        for x in map(torch.as_tensor, results)
    ]
    return [x.int_repr() if x.is_quantized else x.clone() for x in tensors]


def agree(ours: Tensor, theirs: Tensor, steps: int, distance: float | None) -> bool:
    """Peers round halves at each step and are less exact near ties, so a few outliers pass.

    Integers may differ by `steps`, for quantized peers that define their rounding otherwise.
    """
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return False
    if not ours.is_floating_point():
        is_off = (ours.long() - theirs.long()).abs() > steps
        return is_off.sum().item() <= (distance or 0) * ours.numel()
    if distance is not None:
        return bool((ours.float() - theirs).norm() <= distance * theirs.float().norm())
    tolerance = max(4 * torch.finfo(ours.dtype).eps, 1e-5)
    close = torch.isclose(ours, theirs, rtol=tolerance, atol=tolerance, equal_nan=True)
    return close.logical_not().sum().item() <= ours.numel() // 1000


def difference(ours: Tensor, theirs: Tensor) -> str:
    """Says how far apart two results are."""
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return f"{ours.dtype} {list(ours.shape)} against {theirs.dtype} {list(theirs.shape)}"
    distance = (ours.float() - theirs).norm() / theirs.float().norm()
    return f"{distance:.2g} of the norm, in {(ours != theirs).sum()} of {ours.numel()} elements"


def copy_of_as_many_bytes(traffic: int, device: torch.device) -> Runner:
    """The copy reads one half of the traffic, and writes the other."""
    source = torch.ones(max(traffic // 8, 1), device=device)
    target = torch.empty_like(source)
    return lambda: target.copy_(source)


def on_one_thread(runner: Runner) -> Runner:
    threads = torch.get_num_threads()

    def run() -> None:
        torch.set_num_threads(1)
        runner()
        torch.set_num_threads(threads)

    return run


def seconds_per_call(runner: Runner, calls: int) -> float:
    for _ in range(min(calls, WARM_UP_CALLS)):
        runner()
    start = time.perf_counter()
    for _ in range(calls):
        runner()
    return (time.perf_counter() - start) / calls


def warm_up(runner: Runner) -> None:
    """Calls the runner at least twice, and then until WARM_UP_SECONDS have passed."""
    seconds_per_call(runner, 1)  # two calls, of which the first may compile for long
    deadline = time.perf_counter() + WARM_UP_SECONDS
    while time.perf_counter() < deadline:
        seconds_per_call(runner, 1)


def page_faults() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


def interleave(
    runners: Mapping[str, Runner], rounds: int
) -> tuple[dict[str, list[float]], dict[str, float]]:
    """Each runner's seconds for a call in every round, and its page faults for a call."""
    calls = {}
    for name, run in runners.items():
        warm_up(run)
        calls[name] = int(BATCH_SECONDS / seconds_per_call(run, 2)) + 1
    times: dict[str, list[float]] = {name: [] for name in runners}
    faults = dict.fromkeys(runners, 0.0)
    order = list(runners)
    shuffle = random.Random(0).shuffle
    for _ in range(rounds):
        shuffle(order)  # so that none always follows the same one
        for name in order:
            wait_for_idle_threads()
            before, made = page_faults(), calls[name] + min(calls[name], WARM_UP_CALLS)
            times[name].append(seconds_per_call(runners[name], calls[name]))
            faults[name] += (page_faults() - before) / made / rounds
    return times, faults


def peak_bytes(run: Runner) -> int:
    """Gives the most memory that the tensors which a call makes hold at once."""
    with torch.profiler.profile(profile_memory=True) as profile:
        run()
    events = [x for x in profile.profiler.kineto_results.events() if x.name() == "[memory]"]
    changes = [x.nbytes() for x in sorted(events, key=lambda x: x.start_ns())]
    return max(itertools.accumulate(changes, initial=0))


def peers_of(
    case: Case, chosen: Sequence[str]
) -> dict[str, Callable[[Sequence[Tensor]], Runner | Call]]:
    """Gives the maker of eager, of each chosen peer that applies, and of the case's own rivals."""
    makers = {"eager": partial(peers.eager, case)}
    for name in chosen:
        if name in peers.COMPILERS and case.compiled:
            makers[name] = partial(peers.COMPILERS[name], case)
        elif name in libraries.PEERS and case.kernel:
            makers[name] = partial(libraries.prepare, name, case)
    return makers | dict(case.rivals)


def contenders(
    case: Case, chosen: Sequence[str], device: str
) -> tuple[dict[str, Runner], dict[str, str]]:
    """Gives the runners whose results agree, with the yardsticks, and why the others sit out."""
    torch.manual_seed(0)
    with torch.device(device):
        inputs = case.inputs()
    # A case may work in place. A backward pass does not, and a write would spoil its graph.
    pristine = [] if case.seeds else [(x.detach(), x.detach().clone()) for x in inputs]
    runners: dict[str, Runner] = {"ours": case.runner(case.ours, inputs)}
    expected = as_tensors(runners["ours"]())
    skipped = {}
    for name, make in peers_of(case, chosen).items():
        for x, original in pristine:
            x.copy_(original)
        is_triton = (name, device) == ("inductor", "cuda")
        try:
            made = make(inputs)
            runner, read = made if isinstance(made, Call) else Call(made)
            results = list(zip(expected, as_tensors(read(runner())), strict=True))
        except Exception as error:
            may_fail = isinstance(error, Unavailable) or name in libraries.PEERS or is_triton
            if not may_fail or isinstance(error, torch.OutOfMemoryError):
                raise
            skipped[name] = libraries.reason_for(error)
            continue
        steps = 1 if name in case.rivals or name in libraries.PEERS or is_triton else 0
        share = INDUCTORS_SHARE_OF_OTHER_CODES if is_triton else case.tolerance
        differences = [
            difference(ours, theirs)
            for ours, theirs in ([] if name == "dense" else results)
            if not agree(ours, theirs, steps, case.tolerance if ours.is_floating_point() else share)
        ]
        if not differences:
            runners[name] = runner
        elif name == "eager":
            raise AssertionError(f"our result differs from eager's: {differences[0]}")
        else:
            skipped[name] = "its result differs from ours and eager's"
    if torch.get_num_threads() > 1:
        runners["one thread"] = on_one_thread(runners["ours"])
    tensors = [*inputs, *expected]
    traffic = case.traffic(inputs) if case.traffic else sum(x.nbytes for x in tensors)
    runners["copy"] = copy_of_as_many_bytes(traffic, tensors[0].device)
    return runners, skipped


def measure(case: Case, chosen: Sequence[str], device: str = "cpu") -> Measurement:
    runners, skipped = contenders(case, chosen, device)
    faults, waited_for_host = {}, []
    if device == "cuda":
        times, waited_for_host = gpu_timing.interleave(runners)
    else:
        times, faults = interleave(runners, ROUNDS)
    return Measurement(
        case.name,
        torch.get_num_threads(),
        {name: statistics.median(series) * 1e6 for name, series in times.items()},
        {
            name: statistics.median(t / o for t, o in zip(series, times["ours"], strict=True))
            for name, series in times.items()
            if name != "ours"
        },
        faults,
        skipped,
        dict(case.targets) if torch.get_num_threads() == 1 else {},
        case.headline,
        case.memory_bound,
        waited_for_host,
    )

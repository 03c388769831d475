"""Times the GPU's work alone, by queuing calls while a kernel keeps the GPU waiting."""

from __future__ import annotations

import random
import time
from collections.abc import Mapping

import torch

from benchmarks.case import Runner

ROUNDS = 7
BATCH_SECONDS = 0.002
MOST_CALLS = 30  # the host stalls once about a thousand launches are queued
SHORTEST_DELAY, LONGEST_DELAY = 0.0003, 0.02
CYCLES_PER_SECOND = 2e9  # a slower clock only lengthens the delay


def is_simulated() -> bool:
    """Tells whether the GPU is the tests' interpreter, whose times mean nothing."""
    return torch.cuda.get_device_name() == "PTX interpreter"


class Batch:
    """Times a run of calls, which are all queued before the GPU starts on the timed ones."""

    def __init__(self, run: Runner) -> None:
        self.run, self.calls, self.delay = run, 1, SHORTEST_DELAY
        self.waited_for_host = False

    def calibrate(self) -> None:
        """Chooses the number of calls, and a delay in which the host can queue them."""
        self.run()
        start = time.perf_counter()
        self.run()
        host_seconds = time.perf_counter() - start
        self.calls = min(int(BATCH_SECONDS / self.attempt()) + 1, MOST_CALLS)
        self.delay = min(SHORTEST_DELAY + 1.5 * host_seconds * (self.calls + 1), LONGEST_DELAY)

    def attempt(self) -> float:
        """Gives the seconds for a call, and notes whether the host may have held them up."""
        first, last = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        if not is_simulated():  # which cannot run PyTorch's kernels
            torch.cuda._sleep(int(self.delay * CYCLES_PER_SECOND))
            self.run()  # so that the first timed call finds the cache as the others do
        first.record()
        for _ in range(self.calls):
            self.run()
        last.record()
        self.waited_for_host = first.query()
        last.synchronize()
        return first.elapsed_time(last) / 1e3 / self.calls

    def seconds_per_call(self) -> float:
        """Tries again with a longer delay if the GPU started before the host had finished."""
        seconds = self.attempt()
        while self.waited_for_host and self.delay < LONGEST_DELAY:
            self.delay *= 2
            seconds = self.attempt()
        return seconds


def interleave(runners: Mapping[str, Runner]) -> tuple[dict[str, list[float]], list[str]]:
    """Gives each runner's seconds for a call in every round, and those that kept the GPU waiting.

    A runner that synchronises is among the latter, since no delay lets it get ahead.
    """
    batches = {name: Batch(run) for name, run in runners.items()}
    if is_simulated():
        return {name: [batch.attempt()] for name, batch in batches.items()}, []
    for batch in batches.values():
        batch.calibrate()
    times: dict[str, list[float]] = {name: [] for name in runners}
    waits = dict.fromkeys(runners, 0)
    sample = random.Random(0).sample
    for _ in range(ROUNDS):
        for name in sample(list(runners), len(runners)):
            times[name].append(batches[name].seconds_per_call())
            waits[name] += batches[name].waited_for_host
    return times, [name for name, count in waits.items() if count > ROUNDS // 2]

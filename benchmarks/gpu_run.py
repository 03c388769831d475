"""Runs the CUDA cases: processes compile them side by side, and then time them one at a time."""

from __future__ import annotations

import functools
import gc
import os
import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

from benchmarks import (
    cuda_cases,
    cuda_move_cases,
    cuda_row_cases,
    cuda_training_cases,
    host_cost,
    process,
)
from benchmarks.case import Case
from benchmarks.host_cost import HostCost
from benchmarks.measure import Measurement, contenders, measure
from benchmarks.worker import Failure, Worker

TABLES = cuda_cases, cuda_move_cases, cuda_row_cases, cuda_training_cases
MOST_WORKERS = 12
BYTES_PER_WORKER = 6 * 2**30  # the largest case takes twice as much, but most take half

Outcome = Measurement | HostCost | Failure
Skipped = dict[str, str]


def cases_of(size: cuda_cases.Size) -> dict[str, Case]:
    """Gives every case by its name."""
    return {case.name: case for table in TABLES for case in table.cases(size)}


@functools.cache
def cases() -> dict[str, Case]:
    """Gives the same functions each time, so that what was compiled for them is found again."""
    return cases_of(cuda_cases.Size.for_this_gpu())


def names() -> list[str]:
    """Gives the name of everything that can be measured."""
    return [*cases(), host_cost.NAME]


def set_up(peers: Sequence[str]) -> None:
    """Readies a worker's process."""
    process.silence()
    torch.set_num_threads(1)
    if "inductor" in peers:
        from torch._dynamo import config as dynamo
        from torch._functorch import config as autograd
        from torch._inductor import config as inductor

        inductor.compile_threads = 1  # the other cores have workers of their own
        dynamo.recompile_limit = len(cases())  # all cases are compiled through one lambda
        autograd.donated_buffer = False  # with which a backward pass could run only once


def release_memory() -> None:
    """Leaves the GPU's memory to the other workers."""
    gc.collect()
    torch.cuda.empty_cache()


def prepare(name: str, peers: Sequence[str]) -> Skipped:
    """Compiles and checks a case's contenders, and gives the reasons of the peers that sit out."""
    try:
        if name == host_cost.NAME:
            host_cost.warm_runners()
            return {}
        return contenders(cases()[name], peers, "cuda")[1]
    except torch.OutOfMemoryError:
        return {}  # it has the GPU to itself when it is timed
    finally:
        release_memory()


def time_case(name: str, peers: Sequence[str], skipped: Skipped) -> Measurement | HostCost:
    """Measures a case, with no second try for the peers that sat out."""
    if name == host_cost.NAME:
        return host_cost.measure()
    measured = measure(cases()[name], [peer for peer in peers if peer not in skipped], "cuda")
    measured.skipped |= skipped
    return measured


def worker_count() -> int:
    """Gives as many workers as the cores and the GPU's memory allow."""
    by_memory = torch.cuda.get_device_properties().total_memory // BYTES_PER_WORKER
    return max(min(MOST_WORKERS, len(os.sched_getaffinity(0)), by_memory), 1)


def outcomes(chosen: Sequence[str], peers: Sequence[str]) -> Iterator[tuple[str, Outcome]]:
    """Yields each name with its outcome. The worker that compiled a case also times it."""
    waiting = deque(chosen)

    def prepare_share(worker: Worker) -> dict[str, Skipped | Failure]:
        share = {}
        while True:
            try:
                name = waiting.pop()  # the last cases take the longest to compile
            except IndexError:
                return share
            share[name] = worker.call(prepare, name, peers)

    count, start = min(worker_count(), len(chosen)), time.monotonic()
    workers = [Worker(functools.partial(set_up, peers)) for _ in range(count)]
    print(f"Compiling {len(chosen)} cases in {count} processes", flush=True)
    threads = ThreadPoolExecutor(count)
    try:
        shares = list(threads.map(prepare_share, workers))
        print(f"Compiled in {time.monotonic() - start:.0f} s", flush=True)
        for worker, share in zip(workers, shares, strict=True):
            for name, prepared in share.items():
                if isinstance(prepared, Failure):
                    yield name, prepared
                else:
                    yield name, worker.call(time_case, name, peers, prepared)
            worker.stop()
    finally:
        waiting.clear()
        for worker in workers:
            worker.stop()
        threads.shutdown()

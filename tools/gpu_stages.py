"""Runs the named stages in turn, or all of them, until ELEMWISE_SECONDS (540) have passed."""

from __future__ import annotations

import argparse
import contextlib
import os
import shlex
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

ROOT = Path(__file__).resolve().parent.parent
PASSED, FAILED, OUT_OF_TIME, NOT_RUN = "passed", "FAILED", "RAN OUT OF TIME", "NOT RUN"
NO_TESTS = 5  # pytest's exit status for an empty share
SECONDS_TO_REPORT = 15  # between the interrupt and the kill
# Without this check, every test would skip and its stage would pass.
HAS_GPU = """
import torch
from torch_elemwise._runtime.extension import HAS_CUDA
assert HAS_CUDA, "the CUDA library is missing; run the stage build"
torch.zeros(1, device="cuda")
"""
# The row kernels come first, since they have the most barriers and shuffles.
ROW_TESTS = "tests/fusion/test_cuda_rows.py tests/fusion/test_row_text.py tests/formats"
MOVE_TESTS = "tests/fusion/test_cuda_scans.py tests/fusion/test_cuda_moves.py"
SANITIZED = (
    "((test_cuda_scans or test_cuda_moves) and not graph and not wait_for)"
    " or test_cuda_rows or test_row_text or formats or any_layout or any_dtypes"
    " or (fused_programs and not every and not most) or (transposed_operand and 131)"
)

# A stage is a list of steps. A step's commands run at the same time, each under a label.
Step = Mapping[str, Sequence[str]]


def in_shares(command: str, count: int, label: str = "share") -> dict[str, list[str]]:
    """Splits a pytest command over processes, since most of its time goes to the CPU."""
    options = "-v -m cuda --tb=short -p no:cacheprovider -p tools.failures_at_once --share"
    return {
        f"{label} {i}": shlex.split(f"env OMP_NUM_THREADS=1 {command} {options} {i} {count}")
        for i in range(count)
    }


def stages_for(folder: Path, cores: int) -> dict[str, list[Step]]:
    """Gives every stage, the most telling first."""

    def tests(paths: str) -> list[Step]:
        # Only these files are collected, because others need more packages.
        return [in_shares(f"python -m pytest {paths}", min(cores, 16))]

    def sanitized(tool: str) -> dict[str, list[str]]:
        # Without the caching allocator, each tensor has bounds of its own.
        command = (
            "PYTORCH_NO_CUDA_MEMORY_CACHING=1 ELEMWISE_EXAMPLES=15 "
            f"compute-sanitizer --tool {tool} --kernel-name kns=elemwise --error-exitcode 1 "
            f"python -m pytest {MOVE_TESTS} {ROW_TESTS} tests/ops -k '{SANITIZED}'"
        )
        return in_shares(command, max(min(cores, 16) // 2, 1), tool)

    benchmark = ["python", "-m", "benchmarks", "--device=cuda"]
    build = f"env MAX_JOBS={cores} python setup.py egg_info build_ext --inplace"
    return {
        "build": [{"build": build.split()}, {"build": ["python", "-m", "torch_elemwise"]}],
        "calls": tests("tests/ops/test_cuda.py tests/fusion/test_cuda_batches.py"),
        "bench": [{"bench": [*benchmark, f"--out={folder}", "--compilers"]}],
        "ops": tests("tests/ops --ignore tests/ops/test_cuda.py"),
        "fused": tests(
            "tests/fusion/test_writes.py tests/fusion/test_fuse_values.py "
            "tests/fusion/test_conversions.py tests/fusion/test_batches.py"
        ),
        "rows": tests(f"{ROW_TESTS} tests/fusion/test_cuda_layouts.py"),
        "moves": tests(
            f"{MOVE_TESTS} tests/fusion/test_flips_and_pads.py tests/fusion/test_scans.py "
            "tests/fusion/test_look_ups.py tests/fusion/test_products.py "
            "tests/fusion/test_same_bits.py tests/fusion/test_ranges.py "
            "tests/fusion/test_bitcasts.py"
        ),
        "training": tests("tests/training/test_adamw_on_gpu.py tests/training/test_loss_on_gpu.py"),
        "compile": tests(
            "tests/integration/test_compile_on_gpu.py tests/integration/test_autocast_on_gpu.py "
            "tests/export/test_tensorrt_on_gpu.py tests/profile/test_profile_on_gpu.py "
            "tests/accelerate/test_on_gpu.py"
        ),
        "sanitize": [sanitized("memcheck") | sanitized("racecheck")],
        "inductor": [{"inductor": [*benchmark, f"--out={folder / 'inductor'}"]}],
    }


class Job:
    """A running command, whose lines go to the log as they come."""

    def __init__(self, label: str, command: Sequence[str], log: BinaryIO) -> None:
        self.last_line = ""
        self._process = subprocess.Popen(
            command,
            cwd=ROOT,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # so that a signal can reach its children too
        )
        self._copier = threading.Thread(target=self._copy, args=(label, log), daemon=True)
        self._copier.start()

    def _copy(self, label: str, log: BinaryIO) -> None:
        with self._process.stdout as output:
            for line in filter(None, map(bytes.rstrip, output)):
                self.last_line = f"[{label}] {line.decode(errors='replace')}"
                log.write(f"{self.last_line}\n".encode())

    def wait(self, deadline: float) -> int | None:
        """Gives the exit status, or None if the command is still running at the deadline."""
        try:
            return self._process.wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            return None

    def wait_for_output(self, deadline: float) -> None:
        self._copier.join(max(deadline - time.monotonic(), 0))

    def send(self, number: int) -> None:
        if self._copier.is_alive() or self._process.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, number)


def stop(jobs: Iterable[Job]) -> None:
    """Interrupts the jobs, which lets pytest report, and then kills what is left of them."""
    for number, seconds in ((signal.SIGINT, SECONDS_TO_REPORT), (signal.SIGKILL, 2)):
        deadline = time.monotonic() + seconds
        for job in jobs:
            job.send(number)
        for job in jobs:
            job.wait(deadline)
            job.wait_for_output(deadline)


def run_step(step: Step, log: BinaryIO, deadline: float) -> str:
    jobs = []
    try:
        for label, command in step.items():
            jobs.append(Job(label, command, log))
        statuses = {job.wait(deadline) for job in jobs}
    finally:
        stop(jobs)
    print(*(job.last_line + "\n" for job in jobs if job.last_line), sep="", end="")
    if statuses - {0, NO_TESTS, None} or statuses == {NO_TESTS}:
        return FAILED
    return OUT_OF_TIME if None in statuses else PASSED


def run_stages(stages: Mapping[str, Sequence[Step]], folder: Path, seconds: float) -> bool:
    """Writes log.txt and summary.txt as it goes, and tells whether every stage passed."""
    deadline, verdicts = time.monotonic() + seconds, dict.fromkeys(stages, NOT_RUN)
    check = {"check": ["python", "-c", HAS_GPU]}
    with open(folder / "log.txt", "ab", buffering=0) as log:

        def note(line: str) -> None:
            print(line, flush=True)
            log.write(f"==== {line}\n".encode())
            with open(folder / "summary.txt", "a") as summary:
                print(line, file=summary)

        is_checked = False
        for name, steps in stages.items():
            if (start := time.monotonic()) >= deadline:
                break
            note(f"{name} started")
            verdict = PASSED
            if name != "build" and not is_checked:
                verdict = run_step(check, log, deadline)
                is_checked = verdict == PASSED
            for step in steps:
                if verdict == PASSED:
                    verdict = run_step(step, log, deadline)
            verdicts[name] = verdict
            note(f"{name} {verdict} in {time.monotonic() - start:.0f} s")
            if verdict != PASSED and (name == "build" or not is_checked):
                break
        if left := [name for name in stages if verdicts[name] in (OUT_OF_TIME, NOT_RUN)]:
            note(f"still to run: {' '.join(left)}")
    return set(verdicts.values()) == {PASSED}


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/on_gpu.sh", description=__doc__)
    parser.add_argument("folder", type=Path, help="where the log and the results go")
    parser.add_argument("stages", nargs="*", help=", ".join(stages_for(Path(), 1)))
    arguments = parser.parse_args()
    folder = arguments.folder.resolve()
    stages = stages_for(folder, len(os.sched_getaffinity(0)))
    if unknown := [name for name in arguments.stages if name not in stages]:
        parser.error(f"unknown stage {unknown[0]}; choose from {', '.join(stages)}")
    seconds = os.environ.get("ELEMWISE_SECONDS", "540")
    if not seconds.isdecimal():
        parser.error(f"ELEMWISE_SECONDS must be a whole number, not {seconds!r}")
    folder.mkdir(parents=True, exist_ok=True)
    os.environ.update(ELEMWISE_CUDA="1", PYTHONUNBUFFERED="1")
    os.environ.setdefault("ELEMWISE_EXAMPLES", "150")
    # The jobs are stopped on the way out. A handler also keeps them from inheriting an ignored
    # interrupt, which a shell gives to what it runs in the background.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    chosen = {name: stages[name] for name in arguments.stages or stages}
    sys.exit(0 if run_stages(chosen, folder, int(seconds)) else 1)


if __name__ == "__main__":
    main()

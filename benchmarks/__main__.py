"""Time torch_elemwise beside its peers: python -m benchmarks [FILTER]"""

from __future__ import annotations

import argparse
import dataclasses
import importlib
import importlib.util
import json
import re
import sys
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from benchmarks import gpu_run, libraries, peers, process, report
from benchmarks.case import Case
from benchmarks.host_cost import HostCost
from benchmarks.measure import Measurement, measure
from benchmarks.worker import Failure
from torch_elemwise._runtime.extension import _C

# Imported only for the CPU, so that a GPU machine needs no ONNX.
CPU_TABLES = [
    "elementwise_cases",
    "quantized_cases",
    "fused_cases",
    "flow_cases",
    "row_cases",
    "format_cases",
    "training_cases",
    "kernel_cases",
]
PEERS = [*peers.COMPILERS, *libraries.PEERS]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "filter", nargs="?", default="", type=re.compile, help="a regular expression for case names"
    )
    parser.add_argument(
        "--threads", type=int, nargs="+", default=sorted({1, torch.get_num_threads()})
    )
    parser.add_argument(
        "--peers",
        "--compilers",
        nargs="*",
        choices=PEERS,
        default=PEERS,
        metavar="PEER",
        help=f"peers besides eager; give none for a quick run (default: {' '.join(PEERS)})",
    )
    parser.add_argument(
        "--without", nargs="+", choices=PEERS, default=[], metavar="PEER", help="peers to leave out"
    )
    parser.add_argument(
        "--keep-heap",
        action="store_true",
        help="let malloc keep freed memory, for a fair race with peers that reuse their outputs",
    )
    parser.add_argument("--out", type=Path, default=Path("benchmarks/results"))
    parser.add_argument("--headline", action="store_true", help="only the cases of the chart")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    arguments = parser.parse_args()
    arguments.peers = [name for name in arguments.peers if name not in arguments.without]
    if arguments.device == "cuda":
        if not torch.cuda.is_available():
            parser.error("--device cuda needs a GPU")
        arguments.threads = [1]
        arguments.peers = [name for name in arguments.peers if name == "inductor"]
    return arguments


def describe_machine(device: str) -> str:
    if device == "cuda":
        return f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    import cpuinfo
    import onnxruntime

    processor = f"{cpuinfo.get_cpu_info()['brand_raw']} ({_C.instruction_set()})"
    return f"{processor}, torch {torch.__version__}, ONNX Runtime {onnxruntime.__version__}"


@dataclasses.dataclass
class Results:
    """Holds what results.json does."""

    machine: str
    libraries: dict[str, str]
    keep_heap: bool
    measurements: list[Measurement] = dataclasses.field(default_factory=list)
    failures: dict[str, str] = dataclasses.field(default_factory=dict)
    host_cost: HostCost | None = None

    def add(self, name: str, outcome: gpu_run.Outcome) -> str:
        """Keeps the outcome, and gives the text that announces it."""
        if isinstance(outcome, Failure):
            self.failures[name] = outcome.text
            return f"{name} FAILED\n{outcome.text}"
        if isinstance(outcome, HostCost):
            self.host_cost = outcome
            return report.describe_host_cost(outcome)
        self.measurements.append(outcome)
        return report.describe(outcome)

    def write(self, folder: Path) -> None:
        """Replaces the file in one step, so that it is whole whenever the run is killed."""
        draft = folder / "results.json.new"
        draft.write_text(json.dumps(dataclasses.asdict(self), indent=1))
        draft.replace(folder / "results.json")


def cpu_cases(arguments: argparse.Namespace) -> list[Case]:
    """Gives the cases that the arguments choose."""
    tables = [importlib.import_module(f"benchmarks.{name}") for name in CPU_TABLES]
    cases = [x for table in tables for x in table.cases() if arguments.filter.search(x.name)]
    return [case for case in cases if case.headline or not arguments.headline]


def cpu_outcomes(
    cases: Sequence[Case], arguments: argparse.Namespace
) -> Iterator[tuple[str, Measurement | Failure]]:
    """Yields each case's name and outcome, for each count of threads."""
    for case in cases:
        for threads in arguments.threads:
            torch.set_num_threads(threads)
            try:
                outcome = measure(case, arguments.peers)
            except Exception:  # the other cases are still worth their time
                outcome = Failure(traceback.format_exc())
            yield case.name, outcome


def summarize(results: Results, device: str) -> None:
    """Prints the figures of the whole run, which come last so that a log's tail has them."""
    measurements = results.measurements
    report.list_absences(measurements)
    if results.libraries:
        print("\nLibraries:", ", ".join(f"{x} {number}" for x, number in results.libraries.items()))
    if results.host_cost:
        print(f"\n{report.describe_host_cost(results.host_cost)}")
    show = report.tabulate if device == "cuda" else report.summarize
    for threads in dict.fromkeys(m.threads for m in measurements):
        show([m for m in measurements if m.threads == threads])
    sys.stdout.flush()


def draw_chart(results: Results, threads: int, path: Path) -> None:
    """Draws the headline cases, if matplotlib is installed."""
    rows = [m for m in results.measurements if m.threads == threads]
    if rows and importlib.util.find_spec("matplotlib"):
        from benchmarks import chart

        subtitle = f"{results.machine}, threads: {threads}"
        chart.draw([m for m in rows if m.headline] or rows[:30], subtitle, path)


def main() -> None:
    arguments = parse_arguments()
    if arguments.keep_heap:
        process.keep_heap()
    if arguments.device == "cuda":
        names, uses_libraries = list(filter(arguments.filter.search, gpu_run.names())), False
        outcomes = gpu_run.outcomes(names, arguments.peers)
    else:
        cases = cpu_cases(arguments)
        names, uses_libraries = [case.name for case in cases], any(case.kernel for case in cases)
        outcomes = cpu_outcomes(cases, arguments)
    if not names:
        raise SystemExit(f"No case name matches {arguments.filter.pattern!r}")
    process.silence()

    versions = libraries.versions(arguments.peers if uses_libraries else [])
    results = Results(describe_machine(arguments.device), versions, arguments.keep_heap)
    arguments.out.mkdir(parents=True, exist_ok=True)
    for number, (name, outcome) in enumerate(outcomes, 1):
        text = results.add(name, outcome)
        results.write(arguments.out)
        print(f"[{number:3}/{len(names) * len(arguments.threads)}] {text}", flush=True)

    results.measurements.sort(key=lambda m: names.index(m.name))  # the workers' order is chance
    results.write(arguments.out)
    print(f"\nResults are in {arguments.out}")
    summarize(results, arguments.device)
    draw_chart(results, arguments.threads[0], arguments.out / "speedup.svg")
    if results.failures:
        raise SystemExit(report.describe_failures(results.failures))


if __name__ == "__main__":
    main()

"""Time torch_elemwise beside its peers: python -m benchmarks [FILTER]"""

from __future__ import annotations

import argparse
import dataclasses
import importlib
import json
import logging
import re
import traceback
import warnings
from pathlib import Path

import torch

from benchmarks import chart, libraries, peers, process, report
from benchmarks.measure import Measurement, measure
from torch_elemwise._runtime.extension import _C

# Imported by device, so that a GPU machine needs no ONNX.
TABLES = {
    "cpu": [
        "elementwise_cases",
        "quantized_cases",
        "fused_cases",
        "flow_cases",
        "row_cases",
        "format_cases",
        "training_cases",
        "kernel_cases",
    ],
    "cuda": ["cuda_cases"],
}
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
    parser.add_argument("--device", choices=list(TABLES), default="cpu")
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


def write_results(
    folder: Path,
    setting: dict[str, object],
    measurements: list[Measurement],
    failures: dict[str, str],
) -> None:
    """Replaces the file in one step, so that it is whole whenever the run is killed."""
    rows = list(map(dataclasses.asdict, measurements))
    draft = folder / "results.json.new"
    draft.write_text(json.dumps(setting | {"measurements": rows, "failures": failures}, indent=1))
    draft.replace(folder / "results.json")


def main() -> None:
    arguments = parse_arguments()
    if arguments.keep_heap:
        process.keep_heap()
    tables = [importlib.import_module(f"benchmarks.{name}") for name in TABLES[arguments.device]]
    cases = [
        case for table in tables for case in table.cases() if arguments.filter.search(case.name)
    ]
    cases = [case for case in cases if case.headline or not arguments.headline]
    if not cases:
        raise SystemExit(f"No case name matches {arguments.filter.pattern!r}")
    # The exporter and compilers would bury the table.
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)

    versions = libraries.versions(arguments.peers if any(case.kernel for case in cases) else [])
    machine, measurements, failures = describe_machine(arguments.device), [], {}
    setting = {"machine": machine, "libraries": versions, "keep_heap": arguments.keep_heap}
    arguments.out.mkdir(parents=True, exist_ok=True)
    for number, case in enumerate(cases, 1):
        for threads in arguments.threads:
            torch.set_num_threads(threads)
            try:
                measurements.append(measure(case, arguments.peers, arguments.device))
                line = report.describe(measurements[-1])
            except Exception:  # the other cases are still worth their time
                failures[case.name] = traceback.format_exc()
                line = f"{case.name} FAILED\n{failures[case.name]}"
            write_results(arguments.out, setting, measurements, failures)
            print(f"[{number:3}/{len(cases)}] {line}", flush=True)

    if first := [m for m in measurements if m.threads == arguments.threads[0]]:
        subtitle = f"{machine}, threads: {arguments.threads[0]}"
        chart.draw(
            [m for m in first if m.headline] or first[:30], subtitle, arguments.out / "speedup.svg"
        )
    for threads in dict.fromkeys(m.threads for m in measurements):
        report.summarize([m for m in measurements if m.threads == threads])
    report.list_absences(measurements)
    if versions:
        print("\nLibraries:", ", ".join(f"{peer} {number}" for peer, number in versions.items()))
    print(f"\nResults are in {arguments.out}")
    if failures:
        raise SystemExit(f"These cases failed: {', '.join(failures)}")


if __name__ == "__main__":
    main()

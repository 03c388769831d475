"""The logic of the CUDA benchmark, as far as it shows with no GPU."""

import json
import os
import sys
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch.overrides import TorchFunctionMode

from benchmarks import __main__ as benchmark
from benchmarks import cuda_cases, gpu_run, gpu_timing, host_cost, measure, report, worker
from benchmarks.case import Case, values

CASES = gpu_run.cases_of(cuda_cases.Size(256))


class DividingAsCuda(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in ("div", "__truediv__") and not isinstance(args[1], torch.Tensor):
            return args[0] * (1 / torch.tensor(args[1], dtype=torch.float32))
        return function(*args, **(kwargs or {}))


def dividing_as_cuda(function):
    def run(*inputs):
        with DividingAsCuda():
            return function(*inputs)

    return run


def test_every_cuda_case_agrees_with_an_eager_that_inverts_numbers():
    for case in CASES.values():
        inverting = replace(case, eager=dividing_as_cuda(case.eager))
        runners, skipped = measure.contenders(inverting, [], "cpu")
        assert "eager" in runners
        assert not skipped


@pytest.mark.parametrize(
    ("name", "bytes_per_element"),
    [
        ("views AdamW step", 28),
        ("training AdamW 8 bits, weights/bfloat16", 10.125),
        ("tril/float32", 6),
        ("add dense/float32", 12),
        ("rows RMSNorm of heads 128", 4),
        ("sum", 2),
        ("formats to fp8 per tensor", 5),
        ("backward SwiGLU", 10),
        ("backward bias add", 2),
        ("backward LayerNorm 4096", 6),
        ("backward add and RMSNorm 4096", 8),
    ],
)
def test_the_copy_moves_as_many_bytes_as_the_case(name, bytes_per_element, monkeypatch):
    seen = []
    monkeypatch.setattr(measure, "copy_of_as_many_bytes", lambda traffic, _: seen.append(traffic))
    measure.contenders(CASES[f"cuda/{name}"], [], "cpu")
    assert seen == [pytest.approx(bytes_per_element * 256 * 256, rel=0.01)]


def test_the_benchmark_writes_each_result_and_outlasts_a_failure(tmp_path, monkeypatch):
    def interrupt(x):
        raise KeyboardInterrupt

    def run(*functions):
        table = [Case(f.__name__, lambda: [values(100)], f, torch.neg) for f in functions]
        monkeypatch.setitem(sys.modules, "benchmarks.table", SimpleNamespace(cases=lambda: table))
        try:
            benchmark.main()
        finally:
            results = json.loads((tmp_path / "results.json").read_text())
            assert [x["name"] for x in results["measurements"]] == ["neg"]
            assert "differs from eager" in results["failures"]["abs"]

    options = [f"--threads={torch.get_num_threads()}", f"--out={tmp_path}", "--compilers"]
    monkeypatch.setattr(sys, "argv", ["benchmarks", *options])
    monkeypatch.setattr(benchmark, "CPU_TABLES", ["table"])
    monkeypatch.setattr(benchmark, "describe_machine", str)
    monkeypatch.setattr(benchmark.process, "silence", str)  # which would outlast the test
    with pytest.raises(KeyboardInterrupt):
        run(torch.abs, torch.neg, interrupt)
    with pytest.raises(SystemExit, match="These cases failed: abs"):
        run(torch.abs, torch.neg)


def test_no_two_cases_share_a_name():
    counts = [len(list(table.cases(cuda_cases.Size(256)))) for table in gpu_run.TABLES]
    assert sum(counts) == len(CASES)


def test_a_backward_case_runs_its_forward_pass_once():
    case, calls = CASES["cuda/backward SwiGLU"], []
    run = case.runner(lambda *x: calls.append(1) or case.ours(*x), case.inputs())
    assert len(run()) == len(run()) == 2
    assert len(calls) == 1


class Timeline:
    """Keeps the clocks of a host and of a GPU that works through a queue."""

    def __init__(self):
        self.host = self.gpu = 0.0

    def launch(self, host_seconds, gpu_seconds):
        self.host += host_seconds
        self.gpu = max(self.gpu, self.host) + gpu_seconds

    def wait(self):
        self.host = max(self.gpu, self.host)

    def event(self, enable_timing):
        def record():
            event.time = max(self.gpu, self.host)

        event = SimpleNamespace(record=record, synchronize=self.wait)
        event.query = lambda: event.time <= self.host
        event.elapsed_time = lambda last: (last.time - event.time) * 1e3
        return event


def test_the_hosts_time_stays_out_of_a_gpus_figure_or_is_reported(monkeypatch):
    line = Timeline()
    monkeypatch.setattr(gpu_timing, "is_simulated", lambda: False)
    monkeypatch.setattr(gpu_timing, "time", SimpleNamespace(perf_counter=lambda: line.host))
    monkeypatch.setattr(torch.cuda, "Event", line.event)
    monkeypatch.setattr(torch.cuda, "_sleep", lambda cycles: line.launch(0, cycles / 2e9))
    delays = iter([5e-6] * 10)
    times, waited = gpu_timing.interleave(
        {
            "quick host": lambda: line.launch(5e-6, 50e-6),
            "slow host": lambda: line.launch(300e-6, 50e-6),
            "slowing host": lambda: line.launch(next(delays, 200e-6), 50e-6),
            "synchronises": lambda: line.launch(5e-6, 50e-6) or line.wait(),
        }
    )
    assert waited == ["synchronises"]
    for name in ("quick host", "slow host", "slowing host"):
        assert times[name] == pytest.approx([50e-6] * gpu_timing.ROUNDS)


def test_a_worker_outlasts_an_error_a_crash_and_a_hang(monkeypatch):
    one = worker.Worker(int)
    try:
        first = one.call(os.getpid)
        assert "ValueError" in one.call(int, "one").text
        assert one.call(os.getpid) == first
        assert "crashed" in one.call(os._exit, 1).text
        assert one.call(os.getpid) != first
        monkeypatch.setattr(worker, "LONGEST_CALL_SECONDS", 0.1)
        assert "no result" in one.call(time.sleep, 60).text
    finally:
        one.stop()


def test_the_last_table_is_short_and_marks_each_miss(capsys):
    results = benchmark.Results("", {}, False)
    ratios = {"copy": 0.8, "eager": 12.0, "inductor": 0.9}
    for name, case in CASES.items():
        arguments = ({"ours": 1234.5}, ratios, {}, {}, dict(case.targets), True, False, ["eager"])
        results.add(name, measure.Measurement(name, 1, *arguments))
    costs = dict.fromkeys(host_cost.YARDSTICKS, 5.5) | {"torch.add": 4.0, "F.rms_norm": 5.0}
    results.add(host_cost.NAME, host_cost.HostCost(costs))
    benchmark.summarize(results, "cuda")
    text = capsys.readouterr().out
    assert len(text + report.describe_failures(dict.fromkeys(CASES, ""))) < 80 * len(CASES)
    lines = [" ".join(line.split()) for line in text.splitlines()]
    assert "sum 1234.5 80%* ~12.00 0.90*" in lines
    assert "geometric mean 80% 12.00 0.90" in lines
    assert "fused SwiGLU 5.50 torch.add +1.50*" in lines
    assert "fused RMSNorm 5.50 F.rms_norm +0.50" in lines

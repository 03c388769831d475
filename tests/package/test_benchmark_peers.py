"""The benchmark's kernels, and what it does about the other libraries that run them."""

import json
import sys
import time
from types import SimpleNamespace

import pytest
import torch

from benchmarks import kernel_cases, libraries, measure, report
from benchmarks.case import Call
from benchmarks.kernels import KERNELS
from tests.support.as_a_user import python


@pytest.fixture
def _untimed(monkeypatch):
    monkeypatch.setattr(measure, "ROUNDS", 1)
    monkeypatch.setattr(measure, "BATCH_SECONDS", 0)
    monkeypatch.setattr(measure, "WARM_UP_SECONDS", 0)


def test_the_table_has_sixteen_kernels_in_two_shapes_and_two_dtypes():
    names = {case.name for case in kernel_cases.cases()}
    assert len(names) == 16 * 2 * 2
    assert "kernels/rms_norm 256x1024/float32" in names


@pytest.mark.usefixtures("_untimed")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", KERNELS)
def test_a_kernel_agrees_with_eager(name, dtype):
    measured = measure.measure(kernel_cases.kernel_case(name, 64, 256, dtype), [])
    assert "eager" in measured.speedups
    assert not measured.skipped


def test_a_missing_peer_sits_out_and_is_reported_once(tmp_path):
    hide = "import sys; sys.modules['jax'] = None; from benchmarks.__main__ import main; main()"
    options = ["^kernels/(gelu|softmax) 256x1024/float32", "--threads", "1", "2", "--keep-heap"]
    options += ["--peers", "jax", "onednn", "onnxruntime-fused", "inductor", "--without=inductor"]
    missing = str(tmp_path / "libdnnl.so")
    output = python("-c", hide, *options, f"--out={tmp_path}", DNNL_LIBRARY=missing).stdout
    assert output.count("jax:") == output.count("onednn:") == 1
    assert "jax: jax is not installed (2 case(s))" in output
    assert f"onednn: does not load: {missing}" in output
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["keep_heap"]
    assert list(results["libraries"]) == ["onnxruntime-fused"]
    for measurement in results["measurements"]:
        peers = set(measurement["speedups"]) - set(measure.YARDSTICKS)
        assert peers == {"eager", "onnxruntime-fused"}
        assert set(measurement["skipped"]) == {"jax", "onednn"}


@pytest.mark.usefixtures("_untimed")
@pytest.mark.parametrize(
    ("run", "reason"), [(torch.neg, "result differs"), (lambda x: 1 / 0, "ZeroDivisionError")]
)
def test_a_wrong_or_failing_peer_is_not_timed(run, reason, monkeypatch):
    module = SimpleNamespace(prepare=lambda _, inputs: Call(lambda: run(*inputs)))
    monkeypatch.setitem(sys.modules, "benchmarks.libraries.faulty", module)
    monkeypatch.setitem(libraries.PEERS, "faulty", ("faulty", {}))
    monkeypatch.setattr(libraries, "load", libraries.load.__wrapped__)
    monkeypatch.setattr(libraries, "ENVIRONMENT", {})
    measured = measure.measure(kernel_cases.kernel_case("gelu", 64, 256, torch.float32), ["faulty"])
    assert "faulty" not in measured.speedups
    assert reason in measured.skipped["faulty"]


def test_the_summary_is_by_family_against_the_fastest_peer(capsys):
    speedups = {
        "a/x": {"eager": 9, "jax": 2, "copy": 0.1},
        "a/y": {"eager": 8},
        "b/z": {"eager": 0.5},
    }
    report.summarize(
        [measure.Measurement(n, 1, {"ours": 1}, {"copy": 1} | x, {}, {}, {}, False, False)
         for n, x in speedups.items()]
    )  # fmt: skip
    output = " ".join(capsys.readouterr().out.split())
    assert "a 2 cases: geometric mean 4.00x, least 2.00x (a/x, against jax)" in output
    assert "b 1 cases: geometric mean 0.50x" in output
    assert "all 3 cases: geometric mean 2.00x, least 0.50x (b/z, against eager)" in output


def test_a_runner_is_warm_before_its_batch_is_sized():
    start = time.perf_counter()
    measure.interleave({"idle": lambda: None}, rounds=0)
    assert time.perf_counter() - start >= measure.WARM_UP_SECONDS

"""The logic of tools/on_gpu.sh, as far as it shows with no GPU."""

import os
import signal
import subprocess
import sys
import time

import pytest

from tests.support.as_a_user import ROOT
from tools import gpu_stages

# It stands in for python and the sanitizer. SHARE says what a share of tests does.
TOOL = f"""#!/bin/sh
case "$1" in
  *gpu_stages.py) exec {sys.executable} "$@" ;;
  -c) case "$2" in *HAS_CUDA*) exit "${{CHECK:-0}}" ;; *) exit 0 ;; esac ;;
  setup.py) exit "${{BUILD:-0}}" ;;
esac
echo "ran $*"
eval "${{SHARE:-}}"
"""


@pytest.fixture
def start(tmp_path):
    for name in ("python", "compute-sanitizer"):
        (tmp_path / name).write_text(TOOL)
        (tmp_path / name).chmod(0o755)

    def start(*stages, **variables):
        environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}", **variables}
        return subprocess.Popen([ROOT / "tools/on_gpu.sh", tmp_path, *stages], env=environment)

    return start


def verdicts(folder):
    lines = (folder / "summary.txt").read_text().splitlines()
    return [line.partition(" in ")[0] for line in lines if not line.endswith("started")]


def test_every_stage_runs_if_none_is_named(start, tmp_path):
    assert start().wait() == 0
    stages = "build calls bench ops fused rows moves training compile sanitize inductor"
    assert verdicts(tmp_path) == [f"{stage} passed" for stage in stages.split()]
    log = (tmp_path / "log.txt").read_text()
    assert f"--out={tmp_path} " in log
    assert f"--out={tmp_path}/inductor\n" in log


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"BUILD": "1"}, ["build FAILED", "still to run: calls rows"]),
        ({"CHECK": "1"}, ["build passed", "calls FAILED", "still to run: rows"]),
        (
            {"SHARE": 'case "$*" in *ops/test_cuda.py*) exit 1; esac'},
            ["build passed", "calls FAILED", "rows passed"],
        ),
    ],
    ids=["of the build", "of the GPU", "of a test"],
)
def test_what_follows_a_failure(variables, expected, start, tmp_path):
    assert start("build", "calls", "rows", **variables).wait() == 1
    assert verdicts(tmp_path) == expected


def test_bad_arguments_run_nothing(start, tmp_path):
    assert start("build", "call").wait() == start(ELEMWISE_SECONDS="9m").wait() == 2
    assert not (tmp_path / "log.txt").exists()


def test_one_limit_covers_all_stages_and_an_interrupted_one_may_report(start, tmp_path):
    share = "trap 'sleep 0.2; echo found so far; exit 2' INT; sleep 60"
    assert start("calls", "rows", SHARE=share, ELEMWISE_SECONDS="2").wait(30) == 1
    assert verdicts(tmp_path) == ["calls RAN OUT OF TIME", "still to run: calls rows"]
    assert "[share 0] found so far" in (tmp_path / "log.txt").read_text()


def test_a_killed_run_keeps_its_log(start, tmp_path):
    # A share ends when nothing reads its output any more.
    script, log = start("calls", SHARE="while echo; do sleep 0.1; done"), tmp_path / "log.txt"
    deadline = time.monotonic() + 30
    while time.monotonic() < deadline and not (log.exists() and "ran -m" in log.read_text()):
        time.sleep(0.05)
    script.kill()
    assert script.wait() == -signal.SIGKILL
    assert "ran -m pytest tests/ops/test_cuda.py" in log.read_text()
    assert (tmp_path / "summary.txt").read_text() == "calls started\n"


def outcome(step, folder, seconds=60):
    with open(folder / "log.txt", "wb", buffering=0) as log:
        verdict = gpu_stages.run_step(step, log, time.monotonic() + seconds)
    return verdict, (folder / "log.txt").read_text()


@pytest.mark.parametrize(
    ("statuses", "verdict"), [((0, 5), "passed"), ((5, 5), "FAILED"), ((0, 5, 1), "FAILED")]
)
def test_some_shares_may_be_empty_but_not_all(statuses, verdict, tmp_path):
    step = {i: ["sh", "-c", f"exit {status}"] for i, status in enumerate(statuses)}
    assert outcome(step, tmp_path)[0] == verdict


def test_a_command_that_ignores_the_interrupt_is_killed(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_stages, "SECONDS_TO_REPORT", 0.1)
    step = {"share": ["sh", "-c", "trap '' INT; printf test_that_hangs; sleep 60"]}
    assert outcome(step, tmp_path, 1) == ("RAN OUT OF TIME", "[share] test_that_hangs\n")


def test_a_failure_is_logged_before_pytest_ends(tmp_path):
    (tests := tmp_path / "test_two.py").write_text(
        "import os\ndef test_first(): assert 6 * 7 == 43\ndef test_second(): os._exit(1)"
    )
    command = [sys.executable, "-m", "pytest", "-p", "tools.failures_at_once", str(tests)]
    assert "assert (6 * 7) == 43" in outcome({"share": command}, tmp_path)[1]


def test_the_sanitizers_take_the_row_kernels(tmp_path):
    (step,) = gpu_stages.stages_for(tmp_path, cores=2)["sanitize"]
    assert list(step) == ["memcheck 0", "racecheck 0"]
    command = step["racecheck 0"]
    command = [sys.executable, *command[command.index("python") + 1 :], "--collect-only"]
    verdict, log = outcome({"share": command}, tmp_path)
    assert verdict == "passed"
    for test in ("own_values_alone[5000]", "own_operands_shape[cuda", "norm_and_a_format"):
        assert test in log

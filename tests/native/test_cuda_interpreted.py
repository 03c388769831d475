"""tools/on_gpu.sh, run over the stand-in for CUDA and with only the packages that it lists."""

import importlib.metadata
import os
import re
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.native import interpreted
from tests.support.as_a_user import ROOT, python

pytestmark = [pytest.mark.native, interpreted.needs_cuda_build]
SCRIPT = ROOT / "tools/on_gpu.sh"
# The interpreter makes the sanitizer's checks itself, so this only starts the tests that it chose.
SANITIZER = """#!/bin/sh
while [ "$1" != python ]; do shift; done
exec "$@" --collect-only
"""


def with_requirements(names):
    found, wanted = {}, [Requirement(name) for name in names]
    for requirement in wanted:
        if (key := (requirement.name, *sorted(requirement.extras))) in found:
            continue
        found[key] = importlib.metadata.distribution(requirement.name)
        for needed in map(Requirement, found[key].requires or []):
            extras = [{"extra": extra} for extra in ("", *requirement.extras)]
            if not needed.marker or any(map(needed.marker.evaluate, extras)):
                wanted.append(needed)
    return found.values()


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    folder = tmp_path_factory.mktemp("listed")
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    listed = re.search(r'^packages="(.*)"', SCRIPT.read_text(), re.MULTILINE)[1].split()
    for distribution in with_requirements(listed):
        for name in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (packages / name).exists():
                (packages / name).symlink_to(distribution.locate_file(name))
    (folder / "bin/compute-sanitizer").write_text(SANITIZER)
    (folder / "bin/compute-sanitizer").chmod(0o755)
    assert subprocess.run([folder / "bin/python", "-c", "import jedi"], capture_output=True).stderr
    return interpreted.environment() | {
        "PATH": f"{folder}/bin:{os.environ['PATH']}",
        "ELEMWISE_EXAMPLES": os.environ.get("ELEMWISE_EXAMPLES", "100"),
        "ELEMWISE_SECONDS": "2400",  # the interpreter is slow
    }


def run_stages(environment, folder, *stages):
    """Gives the script's log."""
    result = subprocess.run([SCRIPT, folder, *stages], env=environment, capture_output=True)
    log = (folder / "log.txt").read_text()
    assert result.returncode == 0, log[-8000:] + result.stdout.decode() + result.stderr.decode()
    return log


def count(word, log):
    return sum(map(int, re.findall(rf"(\d+) {word}", log)))


def test_the_cuda_tests_pass(environment, tmp_path):
    stages = "calls", "ops", "fused", "rows", "moves", "training", "compile"
    log = run_stages(environment, tmp_path, *stages)
    examples = {"ELEMWISE_EXAMPLES": environment["ELEMWISE_EXAMPLES"]}
    everywhere = python("-m", "pytest", "-q", "--collect-only", "-m", "cuda", **examples).stdout
    marked = int(re.search(r"(\d+)/\d+ tests collected", everywhere)[1])
    assert count("passed", log) + count("skipped", log) == marked, "the script misses some tests"
    assert count("passed", log) > 0.95 * marked


def test_the_benchmark_and_the_sanitizers_start(environment, tmp_path):
    log = run_stages(environment, tmp_path, "bench", "sanitize")
    assert "PTX interpreter" in (tmp_path / "results.json").read_text()
    assert (tmp_path / "speedup.svg").exists()
    for test in ("any_layout", "any_dtypes", "fused_programs", "transposed_operand"):
        assert test in log


def test_the_interpreter_itself():
    options = ["-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/native/interpreter_checks.py"]
    assert "skipped" not in python(*options, **interpreted.environment()).stdout

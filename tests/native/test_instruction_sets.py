"""Every instruction set is right, and all give the same bits."""

import functools
import os
import platform
import shutil
import subprocess
import sys

import pytest

from tests.support import native_build
from tests.support.as_a_user import ROOT

pytestmark = pytest.mark.native
# The values of ATEN_CPU_CAPABILITY that select each set.
SETS = {
    "x86_64": {"baseline": "default", "avx2": "avx2", "avx512": "avx512"},
    "aarch64": {"baseline": "default", "neon": "neon"},
}
HOST = platform.machine()
FOREIGN = "aarch64" if HOST == "x86_64" else "x86_64"
DIGEST = "tests/native/digest.cpp"


def python(capability, *arguments):
    # Torch warns of values that it does not know, so NEON is selected by leaving it unset.
    environment = {k: v for k, v in os.environ.items() if k != "ATEN_CPU_CAPABILITY"}
    if capability != "neon":
        environment["ATEN_CPU_CAPABILITY"] = capability
    return subprocess.run(
        [sys.executable, *arguments],
        env=environment,
        cwd=ROOT,
        capture_output=True,
        text=True,
    )


def digests(*command):
    name, *lines = subprocess.check_output(command, text=True).splitlines()
    assert len(lines) > 1000
    return name, lines


@functools.cache
def host_program():
    return native_build.build(
        "digest", [DIGEST], built=native_build.built_objects(native_build.ENGINE)
    )


@functools.cache
def reference():
    return digests(host_program(), "default")[1]


def need(*tools):
    missing = [tool for tool in tools if shutil.which(tool) is None]
    if missing:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {' and '.join(missing)}")


@pytest.mark.parametrize("name", SETS[HOST])
def test_on_this_processor(name):
    from torch_elemwise._runtime.extension import _C

    selected, lines = digests(host_program(), SETS[HOST][name])
    if selected != name:
        pytest.skip(f"this processor has no {name}")
    assert lines == reference()
    assert f"instruction set: {name}\n" in python(SETS[HOST][name], "-m", "torch_elemwise").stdout
    if name != _C.instruction_set():
        result = python(
            SETS[HOST][name], "-m", "pytest", "-q", "-x", "-m", "kernels", "-p", "no:cacheprovider"
        )
        assert result.returncode == 0, result.stdout[-4000:]


@pytest.mark.parametrize("name", [name for name in SETS[FOREIGN] if name != "avx512"])
def test_under_emulation(name):
    compiler, emulator = f"{FOREIGN}-linux-gnu-g++", f"qemu-{FOREIGN}"
    need(compiler, emulator)
    program = native_build.build(
        f"digest-{FOREIGN}", [DIGEST, *native_build.ENGINE], compiler, ["-static"]
    )
    assert digests(emulator, "-cpu", "max", program, SETS[FOREIGN][name]) == (name, reference())


@pytest.mark.skipif(HOST != "x86_64", reason="about x86-64 builds")
def test_no_wide_instruction_leaks_into_shared_code():
    need("qemu-x86_64")
    assert digests("qemu-x86_64", "-cpu", "core2duo", host_program()) == ("baseline", reference())

"""Every instruction set is right, and all give the same bits."""

import functools
import os
import platform
import re
import subprocess
import sys
import tempfile

import pytest

from tests.support import native_build
from tests.support.as_a_user import ROOT
from torch_elemwise._runtime import jit

pytestmark = pytest.mark.native
# The values of ATEN_CPU_CAPABILITY that select each set.
SETS = {
    "x86_64": {"baseline": "default", "avx2": "avx2", "avx512": "avx512"},
    "aarch64": {"baseline": "default", "neon": "neon"},
}
HOST = platform.machine()
FOREIGN = "aarch64" if HOST == "x86_64" else "x86_64"
WIDEST = "neon"  # as a capability, it sets no limit
# An Arm model with no SVE is quicker to emulate.
FOREIGN_CPU = {"aarch64": "neoverse-n1", "x86_64": "max"}[FOREIGN]
DIGEST = "tests/native/digest.cpp"


def python(capability, *arguments, **variables):
    # Torch warns of values that it does not know, so NEON is selected by leaving it unset.
    environment = {k: v for k, v in os.environ.items() if k != "ATEN_CPU_CAPABILITY"}
    if capability != "neon":
        environment["ATEN_CPU_CAPABILITY"] = capability
    return subprocess.run(
        [sys.executable, *arguments],
        env=environment | variables,
        cwd=ROOT,
        capture_output=True,
        text=True,
    )


def digests(*command):
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-300:] + result.stderr
    name, *lines = result.stdout.splitlines()
    assert len(lines) > 1000
    return name, lines


def digests_of_generated_code(*command):
    """Compiles for the other architecture on behalf of an emulated program."""
    from llvmlite import binding as llvm

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple(f"{FOREIGN}-unknown-linux-gnu")
    machine = target.create_target_machine(opt=2, reloc="pic", codemodel="small")
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE}
    with tempfile.TemporaryFile("w+") as output:
        with subprocess.Popen([*command, "-"], stdout=output, **pipes) as program:
            while length := program.stderr.readline():
                code = machine.emit_object(
                    llvm.parse_assembly(program.stderr.read(int(length)).decode())
                )
                program.stdin.write(b"%d\n%s" % (len(code), code))
                program.stdin.flush()
        output.seek(0)
        name, *lines = output.read().splitlines()
    assert program.returncode == 0, lines[-1]
    return name, lines


@functools.cache
def host_program():
    return native_build.build(
        "digest", [DIGEST], built=native_build.built_objects(native_build.ENGINE)
    )


@functools.cache
def reference():
    return digests(host_program(), "default")[1]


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


@pytest.mark.parametrize("name", [name for name in SETS[HOST] if name != "baseline"])
def test_generated_code_on_this_processor(name):
    selected, lines = digests(host_program(), SETS[HOST][name], jit.llvm_library())
    if selected != name:
        pytest.skip(f"this processor has no {name}")
    assert lines == reference()


def test_the_kernel_tests_in_generated_code():
    arguments = ["-m", "pytest", "-q", "-x", "-m", "kernels", "-p", "no:cacheprovider"]
    result = python(WIDEST, *arguments, ELEMWISE_JIT="always", ELEMWISE_EXAMPLES="100")
    assert result.returncode == 0, result.stdout[-4000:]


def test_with_the_oldest_llvmlite():
    version = re.search(r"llvmlite>=([\d.]+)", (ROOT / "setup.py").read_text())[1]
    folder = ROOT / "build" / "native" / f"llvmlite-{version}"
    if not folder.exists():
        pip = [sys.executable, "-m", "pip", "install", "-qq", "--target", folder]
        # It has no wheel for a later Python, and only its C library is used.
        options = ["--python-version", "3.12", "--only-binary", ":all:"]
        subprocess.run([*pip, *options, f"llvmlite=={version}"], check=True)
    library = folder / "llvmlite" / "binding" / "libllvmlite.so"
    assert digests(host_program(), WIDEST, library)[1] == reference()


@pytest.mark.parametrize("name", [name for name in SETS[FOREIGN] if name != "avx512"])
def test_under_emulation(name):
    compiler, emulator = f"{FOREIGN}-linux-gnu-g++", f"qemu-{FOREIGN}"
    native_build.need(compiler, emulator, native_build.CLANG)
    # Clang takes a quarter of the time, and so both compilers have to give the host's bits.
    by_clang = "csrc/cpu/isa/baseline*.cpp", f"{native_build.CLANG} --target={FOREIGN}-linux-gnu"
    sources = [DIGEST, *native_build.ENGINE]
    program = native_build.build(
        f"digest-{FOREIGN}", sources, compiler, libraries=["-static"], compilers=[by_clang]
    )
    command = [emulator, "-cpu", FOREIGN_CPU, program, SETS[FOREIGN][name]]
    assert digests(*command) == (name, reference())
    if name != "baseline":
        assert digests_of_generated_code(*command) == (name, reference())


@pytest.mark.skipif(HOST != "x86_64", reason="about x86-64 builds")
def test_no_wide_instruction_leaks_into_shared_code():
    native_build.need("qemu-x86_64")
    assert digests("qemu-x86_64", "-cpu", "core2duo", host_program()) == ("baseline", reference())

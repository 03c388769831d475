"""Builds the CUDA planning and kernels for the host under sanitizers, and runs Python over them."""

import functools
import hashlib
import json

from tests.support import native_build
from tests.support.as_a_user import ROOT

SOURCES = [
    "csrc/cuda/*.cu",
    "csrc/cuda/layout.cpp",
    "csrc/cuda/program.cpp",
    "csrc/cuda/quantized.cpp",
    "csrc/cuda/fused/recipe.cpp",
    "csrc/cuda/fused/run.cpp",
    "csrc/cuda/fused/source.cpp",
    "csrc/passes/*.cpp",
    "csrc/ir/loop.cpp",
    "csrc/ir/number.cpp",
    "tests/native/emulator.cpp",
]
FLAGS = [
    "-Og",
    "-fno-schedule-insns",
    "-fPIC",
    "-shared",
    *native_build.SANITIZERS,
    "-I../../../tests/native/emulated",
]


@functools.cache
def emulator():
    return native_build.build("cuda-on-host", SOURCES, flags=FLAGS)


def python(library, *arguments, **variables):
    return native_build.python_under_sanitizers(
        *arguments, ELEMWISE_EMULATOR=str(library), **variables
    )


def run_fused_cases(**variables):
    result = python(emulator(), "-m", "tests.native.emulated_cuda", **variables)
    assert result.returncode == 0, result.stderr[:6000]
    return json.loads(result.stdout)


@functools.cache
def generated_sources():
    """The sources that each fused case asks for: with 64-bit indices, and then with 32."""
    return {name: report["sources"] for name, report in run_fused_cases().items()}


def symbol_of(source):
    return f"generated_{hashlib.sha256(source.encode()).hexdigest()[:16]}"


def build_generated(sources):
    """One library of them all, from two files: the kernels in a file share most of their code."""
    folder = ROOT / "build/native/generated"
    folder.mkdir(parents=True, exist_ok=True)
    halves = [['#include "cuda/generated.h"'] for _ in range(2)]
    for i, source in enumerate(sources):
        symbol = symbol_of(source)
        halves[i % 2] += [f"#define elemwise_fused {symbol}", f"namespace of_{symbol} {{"]
        halves[i % 2] += [source, "}", "#undef elemwise_fused"]
    for i, lines in enumerate(halves):
        native_build.write_if_changed(folder / f"half{i}.cpp", "\n".join(lines) + "\n")
    # These run for much less time than optimising them would take.
    flags = [*FLAGS, "-O0", "-Wno-unused-parameter"]
    return native_build.build("generated", ["build/native/generated/half?.cpp"], flags=flags)

"""The CUDA launch planning and kernel bodies, run on the host under AddressSanitizer and UBSan."""

import os
import re
import subprocess
import sys

import pytest

from tests import native_build
from tests.native_build import ROOT

SOURCES = [
    "csrc/cuda/*.cu",
    "csrc/cuda/layout.cpp",
    "csrc/cuda/program.cpp",
    "csrc/plan/*.cpp",
    "tests/native/emulator.cpp",
]
FLAGS = [
    "-O1",
    "-fno-schedule-insns",
    "-fPIC",
    "-shared",
    "-fsanitize=address,undefined,float-cast-overflow",
    "-fno-sanitize-recover=all",
    "-I../../../tests/native/emulated",
]


@pytest.fixture(scope="module")
def emulator():
    return native_build.build("cuda-on-host", SOURCES, flags=FLAGS)


def run_tests(library, *arguments):
    runtimes = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    environment = os.environ | {
        "ELEMWISE_EMULATOR": str(library),
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0",  # Python frees little at exit
        "CUDA_VISIBLE_DEVICES": "",
    }
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-qxs",
        "-p",
        "tests.emulated_cuda",
        "-p",
        "no:cacheprovider",
        *arguments,
    ]
    return subprocess.run(
        command,
        cwd=ROOT,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def test_kernel_tests_give_the_cpus_bits(emulator):
    result = run_tests(emulator, "-m", "kernels")
    assert result.returncode == 0, result.stdout[-6000:]
    assert int(re.search(r"(\d+) emulated calls", result.stdout)[1]) > 10_000


@pytest.mark.parametrize(
    ("name", "original", "planted", "symptom"),
    [
        (
            "overrun",
            "lesser(end, shape.count)",
            "end",
            "AddressSanitizer",
        ),
        (
            "gap",
            "(block * kChunks + chunk + 1)",
            "(block * (kChunks + 1) + chunk + 1)",
            "the CUDA kernel with",
        ),
    ],
    ids=["overrun", "gap"],
)
def test_a_planted_indexing_error_is_caught(emulator, name, original, planted, symptom):
    source = (ROOT / "csrc/cuda/kernels/grid.h").read_text()
    assert source.count(original) == 1
    overlay = ROOT / "build/native" / f"planted-{name}/cuda/kernels/grid.h"
    overlay.parent.mkdir(parents=True, exist_ok=True)
    overlay.write_text(source.replace(original, planted))
    # Only trilu is rebuilt; the library's other symbols come from the sound one.
    library = native_build.build(
        f"planted-{name}",
        ["csrc/cuda/triangle.cu", "tests/native/emulator.cpp"],
        flags=[*FLAGS, "-I."],
        libraries=[emulator],
    )
    result = run_tests(
        library,
        "tests/test_triangle.py::test_every_diagonal",
        "tests/test_triangle.py::test_overlapping_operands",
    )
    assert result.returncode != 0
    assert symptom in result.stdout

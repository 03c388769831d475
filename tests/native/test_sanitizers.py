"""The whole extension, built with AddressSanitizer and UBSan, under the property tests.

Clang builds it, which takes less time than g++, and keeps the sources working with both.
"""

import functools
import os
import platform
import re
import subprocess
import sys
import sysconfig

import pytest
import torch
from torch.utils import cpp_extension

from tests.support import native_build
from tests.support.as_a_user import ROOT
from tests.support.native_build import CLANG
from torch_elemwise._runtime.extension import _C

pytestmark = pytest.mark.native
PROPERTY_TESTS = ["-m", "hypothesis and not cuda"]
# Those of the parts that no property test reaches.
OTHERS = [
    *(f"tests/ops/test_{name}.py" for name in ("errors", "known_faults", "quantized_calls")),
    "tests/fusion/test_fuse_values.py",
    "tests/fusion/test_same_bits.py",
    "tests/fusion/test_machine_code.py::test_any_shape_and_layout",
    "tests/fusion/test_any_shape.py::test_rows_of_every_kind_in_turn",
    *(
        f"tests/fusion/test_move_text.py::test_{x}"
        for x in ("every_statement", "a_move_that_does_not_fit_raises")
    ),
    "tests/integration/test_generated_flows.py::test_generated_flows[fused-400]",
]

# An AVX-512 processor runs some steps on the AVX2 kernels, and most other machines run only those.
SETS = ["avx512", "avx2"] if _C.instruction_set() == "avx512" else [_C.instruction_set()]


@functools.cache
def library():
    """The instruction sets that will not run are linked as they are."""
    native_build.need(CLANG)
    sources = [
        "csrc/python/all.cpp",
        *(f"csrc/cpu/isa/{name}*.cpp" for name in SETS),
        *(f"csrc/{x}/*.cpp" for x in ("torch", "cpu", "cpu/jit", "passes", "ir")),
    ]
    unused = native_build.built_objects(["csrc/cpu/isa/*.cpp"])
    headers = [*cpp_extension.include_paths(), sysconfig.get_path("include")]
    flags = [
        *("-std=c++20", "-O0", "-fPIC"),
        *native_build.SANITIZERS,
        "-fno-sanitize=vptr",  # torch does not export all of its type information
        "-fno-sanitize=function",  # it reads a prefix, which generated kernels lack
        "-D__SANITIZE_ADDRESS__",  # as g++ does, so that the kernels are not all inlined
        "-fvisibility=hidden",
        "-DTORCH_EXTENSION_NAME=_C",
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        "-D_GLIBCXX_ASSERTIONS",
        *(f"-isystem{path}" for path in headers),
    ]
    libraries = [f"-L{path}" for path in cpp_extension.library_paths()]
    return native_build.build(
        "sanitized",
        sources,
        CLANG,
        flags,
        libraries=[
            "-shared",
            "-shared-libsan",
            *libraries,
            "-lc10",
            "-ltorch_cpu",
            "-ltorch_python",
        ],
        built=[path for path in unused if path.stem.partition("_")[0] not in SETS],
    )


def run(instruction_set, *arguments):
    command = [sys.executable, "-m", "tests.native.sanitized", library()]
    runtimes = [
        subprocess.check_output([CLANG, f"-print-file-name={name}"], text=True).strip()
        for name in (f"libclang_rt.asan-{platform.machine()}.so", "libstdc++.so")
    ]
    environment = os.environ | {
        "LD_PRELOAD": " ".join(runtimes),
        # Python frees little at exit.
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0:allow_addr2line=1",
        "CUDA_VISIBLE_DEVICES": "",
        "ELEMWISE_EXAMPLES": os.environ.get("ELEMWISE_EXAMPLES", "60"),
    }
    if instruction_set != SETS[0]:
        environment["ATEN_CPU_CAPABILITY"] = instruction_set
    result = subprocess.run(
        [*command, "-qxs", "-p", "no:cacheprovider", *arguments],
        cwd=ROOT,
        env=environment,
        capture_output=True,
        text=True,
    )
    return result.returncode, result.stdout + result.stderr


@pytest.mark.parametrize(
    ("instruction_set", "tests"),
    [*[(name, PROPERTY_TESTS) for name in SETS], (SETS[0], OTHERS)],
    ids=[*SETS, "others"],
)
def test_under_sanitizers(instruction_set, tests):
    status, output = run(instruction_set, *tests)
    assert status == 0, output[-6000:]
    assert int(re.search(r"(\d+) passed", output)[1]) > 5


@pytest.mark.parametrize("instruction_set", SETS)
def test_a_read_past_the_end_is_caught(instruction_set, tmp_path):
    (test := tmp_path / "test_overrun.py").write_text("""
import torch, torch_elemwise as te
def test():
    x = torch.ones(1000)
    x.untyped_storage().resize_(3000)
    te.neg(x)
""")
    status, output = run(instruction_set, test)
    assert status != 0
    # A 64-byte read that is partly inside is reported under another name than narrower ones.
    report = r"AddressSanitizer: .*\nREAD of size \d+.*\n(.*__asan_memcpy.*\n)?.*elemwise::"
    assert re.search(report, output)

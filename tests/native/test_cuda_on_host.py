"""The CUDA launch planning and kernel bodies, run on the host under AddressSanitizer and UBSan."""

import os
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.native import emulator_build
from tests.native.emulator_build import FLAGS, emulator, generated_sources
from tests.support import fused_cases, native_build
from tests.support.as_a_user import ROOT

pytestmark = pytest.mark.native


def run_tests(library, *arguments):
    options = ["-qxs", "-p", "tests.native.emulated_cuda", "-p", "no:cacheprovider"]
    result = emulator_build.python(library, "-m", "pytest", *options, *arguments)
    return result.returncode, result.stdout + result.stderr


def test_kernel_tests_give_the_cpus_bits():
    library, parts = emulator(), min(len(os.sched_getaffinity(0)), 4)

    def replay(part):
        status, output = run_tests(library, "-m", "kernels", "--share", str(part), str(parts))
        assert status == 0, output[-6000:]
        return int(re.search(r"(\d+) emulated calls", output)[1])

    with ThreadPoolExecutor(parts) as pool:
        assert sum(pool.map(replay, range(parts))) > 10_000


@pytest.fixture(scope="module")
def fused_reports():
    sources = [source for pair in generated_sources().values() for source in pair]
    library = emulator_build.build_generated(sources)
    return emulator_build.run_fused_cases(ELEMWISE_GENERATED=str(library))


@pytest.mark.parametrize("name", fused_cases.GENERATED)
def test_generated_kernels_give_the_cpus_bits(fused_reports, name):
    report = fused_reports[name]
    assert report["error"] == ""
    assert report["launches"] >= 2 * len(fused_cases.CASES[name].layouts)
    assert report["skipped"] == 0


@pytest.mark.parametrize("name", fused_cases.GENERATED)
def test_shapes_layouts_and_numbers_share_one_kernel_for_each_index_width(name):
    assert len(generated_sources()[name]) == 2


@pytest.mark.parametrize("name", fused_cases.SINGLE_OPS)
def test_a_program_of_one_op_needs_no_compiler(fused_reports, name):
    assert (fused_reports[name]["error"], fused_reports[name]["launches"]) == ("", 0)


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
def test_a_planted_indexing_error_is_caught(name, original, planted, symptom):
    source = (ROOT / "csrc/cuda/kernels/grid.h").read_text()
    assert source.count(original) == 1
    overlay = ROOT / "build/native" / f"planted-{name}/cuda/kernels/grid.h"
    overlay.parent.mkdir(parents=True, exist_ok=True)
    native_build.write_if_changed(overlay, source.replace(original, planted))
    # Only trilu is rebuilt; the library's other symbols come from the sound one.
    library = native_build.build(
        f"planted-{name}",
        ["csrc/cuda/triangle.cu"],
        flags=[*FLAGS, "-I."],
        libraries=[emulator()],
    )
    status, output = run_tests(
        library,
        "tests/ops/test_triangle.py::test_every_diagonal",
        "tests/ops/test_triangle.py::test_overlapping_operands",
    )
    assert status != 0
    assert symptom in output


def test_each_kind_of_call_takes_its_own_kernel():
    status, output = run_tests(emulator(), "tests/native/cuda_plans.py")
    assert status == 0, output[-6000:]

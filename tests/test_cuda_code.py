"""What nvcc makes of the hot kernels for sm_90."""

import os
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest
import torch

from tests.native_build import ROOT
from torch_elemwise._extension import HAS_CUDA

pytestmark = pytest.mark.skipif(shutil.which("nvcc") is None, reason="needs nvcc")
SOURCES = ["quantized", "step_float32", "step_int8", "triangle"]
# Not hot: the kernels for any mix of dtypes, and Group::kLibrary, whose sin and cos need a stack.
COLD = re.compile(r"MixedBody|UniformBody<[^>]*Group\)2|QuantizedBody<2, 0, 0, 0")


class Compiled(NamedTuple):
    ptx: str
    local_bytes: int


def compile_source(name, folder):
    flags = (ROOT / "csrc/cuda/compile_flags.txt").read_text().split()
    source = ROOT / f"csrc/cuda/{name}.cu"
    command = [
        "nvcc",
        "-std=c++17",
        "-arch=sm_90",
        *flags,
        f"-I{ROOT / 'csrc'}",
        "-Xptxas=-v",
        "--keep",
        "-cubin",
        source,
    ]
    report = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr
    entries = dict(
        re.findall(r"\.entry (\w+)\((.*?)\n}\n", (folder / f"{name}.ptx").read_text(), re.DOTALL)
    )
    usage = r"properties for (\w+)\n *(\d+) bytes stack frame, (\d+) bytes spill.*\n.*Used"
    kernels = {}
    for symbol, stack, spills in re.findall(usage, report):
        readable = subprocess.check_output(["c++filt", "-p", symbol], text=True).strip()
        kernels[readable] = Compiled(entries[symbol], int(stack) + int(spills))
    assert len(kernels) == len(entries)
    return kernels


@pytest.fixture(scope="module")
def hot_kernels(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ptx")
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        found = pool.map(lambda name: compile_source(name, folder), SOURCES)
    hot = {
        name: code for kernels in found for name, code in kernels.items() if not COLD.search(name)
    }
    assert len(hot) > 60
    return hot


@pytest.mark.skipif(not torch.version.cuda, reason="this torch has no CUDA")
@pytest.mark.skipif(os.environ.get("ELEMWISE_CUDA") == "0", reason="ELEMWISE_CUDA=0")
def test_the_library_is_built_and_loads():
    assert HAS_CUDA


def test_no_spills_and_no_local_memory(hot_kernels):
    assert [name for name, code in hot_kernels.items() if code.local_bytes] == []


def test_16_byte_loads_and_stores(hot_kernels):
    def count(operation, code):
        return len(re.findall(rf"{operation}\.global(\.nc)?\.(v4\.[ubf]32|v2\.[ubf]64)", code.ptx))

    for name, code in hot_kernels.items():
        if "ElementParameters" in name or re.search(r"QuantizedBody<\d, (\d), 1, (?!\1)", name):
            # Chunks are sized for the widest operand, which may be a parameter.
            assert count("ld", code) + count("st", code) >= 1, name
        else:
            assert count("ld", code) >= 2, name
            gives_bool = "Group)3" in name
            assert gives_bool or count("st", code) >= 1, name


def test_no_generic_addressing(hot_kernels):
    # It appears when nvcc cannot tell parameters or shared memory from global memory.
    assert [
        name for name, code in hot_kernels.items() if re.search(r"\bld\.(v\d\.)?[usbf]\d", code.ptx)
    ] == []


def test_no_index_division(hot_kernels):
    for name, code in hot_kernels.items():
        assert not re.search(r"\b(div|rem)\.[us](32|64)", code.ptx), name


def test_no_contraction_or_approximation(hot_kernels):
    # Without a rounding mode, ptxas would be free to fuse a product and a sum.
    for name, code in hot_kernels.items():
        assert not re.search(r"\b(mul|add|sub)\.f32|\.approx|\.ftz", code.ptx), name

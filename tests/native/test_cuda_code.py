"""What nvcc made of the hot kernels for sm_90, and what NVRTC makes of generated ones."""

import functools
import json
import os
import re
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest
import torch

from tests.native import interpreted
from tests.native.interpreted import cuobjdump, needs_cuda_build
from tests.support import fused_cases
from tests.support.as_a_user import python
from torch_elemwise._runtime import extension
from torch_elemwise._runtime.extension import HAS_CUDA

pytestmark = pytest.mark.native
# Not hot: the kernels for any mix of dtypes, and Group::kLibrary, whose sin and cos need a stack.
COLD = re.compile(r"MixedBody|UniformBody<[^>]*Group\)2|QuantizedBody<2, 0, 0, 0")
HOT = re.compile(r"UniformBody<(float|signed char)|QuantizedBody|TableBody|TriangleBody")
# Without a rounding mode, ptxas would be free to fuse a product and a sum.
UNROUNDED = r"\b(mul|add|sub)\.f(32|64)"
# The longest program that there can be takes NVRTC a minute.
COMPILED = [name for name in fused_cases.GENERATED if name != "most-constants"]


class Compiled(NamedTuple):
    ptx: str
    local_bytes: int  # spills included
    cpu_seconds: float = 0


@functools.cache
def generated_sources():
    wide = [f"{name}-wide" for name in [*fused_cases.HOT, "most-operands"]]
    arguments = ["-m", "tests.native.print_sources", *COMPILED, *wide]
    return json.loads(python(*arguments, **interpreted.environment()).stdout)


def local_bytes(path):
    usage = cuobjdump("--dump-resource-usage", "-arch=sm_90", path)
    found = re.findall(r"Function (\w+):\n.*STACK:(\d+) .*LOCAL:(\d+)", usage)
    return {symbol: int(stack) + int(local) for symbol, stack, local in found}


def compile_generated(source, path):
    start = time.thread_time()
    path.write_bytes(extension._C.compile_for_cuda(source, 90))
    seconds = time.thread_time() - start
    ptx = extension._C.compile_for_cuda(source, 91)  # which the stand-in has asked for already
    return Compiled(ptx.decode(), local_bytes(path)["elemwise_fused"], seconds)


@pytest.fixture(scope="module")
def built_kernels():
    local = local_bytes(extension.CUDA_LIBRARY)
    if not local:
        pytest.skip("needs a build for sm_90")
    entries = dict(re.findall(r"\.entry (\w+)\((.*?)\n}\n", interpreted.library_ptx(), re.DOTALL))
    assert entries.keys() <= local.keys()
    names = subprocess.check_output(["c++filt", "-p", *entries], text=True).splitlines()
    hot = {
        name: Compiled(ptx, local[symbol])
        for name, (symbol, ptx) in zip(names, entries.items(), strict=True)
        if HOT.search(name) and not COLD.search(name)
    }
    assert len(hot) > 60
    return hot


@pytest.fixture(scope="module")
def generated_kernels(tmp_path_factory):
    folder, wanted = tmp_path_factory.mktemp("cubins"), generated_sources()
    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(2) as pool:
        patch.setenv("ELEMWISE_CACHE", interpreted.environment()["ELEMWISE_CACHE"])
        compiled = pool.map(lambda name: compile_generated(wanted[name], folder / name), wanted)
        return dict(zip(wanted, compiled, strict=True))


@pytest.fixture(scope="module", params=["built", "generated"])
def hot_kernels(request):
    if not HAS_CUDA:
        pytest.skip("needs a build with CUDA")
    kernels = request.getfixturevalue(f"{request.param}_kernels")
    if request.param == "built":
        return kernels
    return {name + end: kernels[name + end] for name in fused_cases.HOT for end in ("", "-wide")}


def count_16_byte(operation, code):
    return len(re.findall(rf"{operation}\.global(\.nc)?\.(v4\.[ubf]32|v2\.[ubf]64)", code.ptx))


@pytest.mark.skipif(shutil.which("nvcc") is None, reason="needs nvcc")
@pytest.mark.skipif(not torch.version.cuda, reason="this torch has no CUDA")
@pytest.mark.skipif(os.environ.get("ELEMWISE_CUDA") == "0", reason="ELEMWISE_CUDA=0")
def test_the_library_is_built_and_loads():
    assert HAS_CUDA
    assert extension._C.compile_for_cuda('extern "C" __global__ void nothing() {}', 90)


def test_no_spills_and_no_local_memory(hot_kernels):
    assert [name for name, code in hot_kernels.items() if code.local_bytes] == []


@needs_cuda_build
def test_16_byte_loads_and_stores(built_kernels):
    for name, code in built_kernels.items():
        loads, stores = count_16_byte("ld", code), count_16_byte("st", code)
        if "ElementParameters" in name or re.search(r"QuantizedBody<\d, (\d), 1, (?!\1)", name):
            # Chunks are sized for the widest operand, which may be a parameter.
            assert loads + stores >= 1, name
        else:
            assert loads >= 2, name
            gives_bool = "Group)3" in name
            assert gives_bool or stores >= 1, name


@needs_cuda_build
@pytest.mark.parametrize("name", fused_cases.HOT)
def test_16_byte_loads_and_stores_in_hot_chains(generated_kernels, name):
    source = generated_sources()[name]
    elements = int(re.search(r"kElements = (\d+)", source)[1])
    for operation, operands in [("ld", "Inputs"), ("st", "Outputs")]:
        sizes = re.search(rf"{operands} = Chunks<kElements, (.*)>", source)[1].split(",")
        chunks = [elements * int(size) for size in sizes]
        # Only bytes beside float32 have shorter chunks.
        assert min(chunks) >= (8 if name in ("image", "mixed-residual") else 16)
        for code in (generated_kernels[name], generated_kernels[f"{name}-wide"]):
            assert count_16_byte(operation, code) >= sum(chunk // 16 for chunk in chunks)


def test_no_generic_addressing(hot_kernels):
    # It appears when nvcc cannot tell parameters or shared memory from global memory.
    assert [
        name for name, code in hot_kernels.items() if re.search(r"\bld\.(v\d\.)?[usbf]\d", code.ptx)
    ] == []


def test_no_index_division(hot_kernels):
    for name, code in hot_kernels.items():
        assert not re.search(r"\b(div|rem)\.[us](32|64)", code.ptx), name


def test_no_contraction_or_approximation(hot_kernels):
    for name, code in hot_kernels.items():
        assert not re.search(rf"{UNROUNDED}|\.approx|\.ftz", code.ptx), name


@needs_cuda_build
@pytest.mark.parametrize("name", COMPILED)
def test_nvrtc_compiles_with_every_product_and_sum_rounded(generated_kernels, name):
    code = generated_kernels[name]
    print(f"\n{name}: {code.cpu_seconds:.2f} CPU seconds, {code.local_bytes} local bytes")
    assert ".target sm_90" in code.ptx
    assert not re.search(UNROUNDED, code.ptx)


@needs_cuda_build
@pytest.mark.parametrize("name", fused_cases.HOT)
def test_hot_chains_stay_quick_to_compile(generated_kernels, name):
    # The time follows the length, which unlike it does not depend on the machine's load.
    assert generated_kernels[name].ptx.count(";") < 3000

"""What NVRTC makes of the generated kernels."""

import functools
import json
import os
import re
import shutil

import pytest
import torch

from tests.native import hot_calls, interpreted
from tests.native.interpreted import needs_cuda_build
from tests.support import fused_cases
from tests.support.as_a_user import python
from torch_elemwise._runtime import extension
from torch_elemwise._runtime.extension import HAS_CUDA

pytestmark = [pytest.mark.native, pytest.mark.xdist_group("sources")]
# Without a rounding mode, ptxas would be free to fuse a product and a sum.
UNROUNDED = r"\b(mul|add|sub)\.f(32|64)"
HOT = [f"{name}/large" for name in [*hot_calls.CALLS, *fused_cases.HOT]]
# The loss and the optimizer seldom have so many elements in one pass.
HOT += [
    f"{name}/huge"
    for name in [*hot_calls.CALLS, *fused_cases.HOT]
    if name not in hot_calls.TRAINING
]
SMALL = [f"{name}/small" for name in fused_cases.HOT]
# The longest program that there can be takes NVRTC a minute.
OTHERS = [
    f"{name}/small"
    for name in fused_cases.GENERATED
    if name not in [*fused_cases.HOT, "most-constants"]
]
# Between them, these reach every part of the headers that depends on the architecture.
PORTABLE = ["SwiGLU", "qadd", "table", "softmax", "RMSNorm backward", "to MXFP8", "from MXFP8"]
PORTABLE += ["cumsum of one row", "embedding backward", "AdamW with 32 bits, float32"]


@pytest.fixture(autouse=True)
def _with_the_stand_ins_cache(monkeypatch):
    monkeypatch.setenv("ELEMWISE_CACHE", str(interpreted.CACHE))


@functools.cache
def sources():
    arguments = ["-m", "tests.native.print_sources", *HOT, *SMALL, *OTHERS]
    found = json.loads(python(*arguments, **interpreted.environment()).stdout)
    assert all(found.values())
    return found


def ptx_of(name):
    """Gives the PTX of each of a case's kernels, which the stand-in has asked for already."""
    return [extension._C.compile_for_cuda(source, 91).decode() for source in sources()[name]]


@pytest.mark.skipif(shutil.which("nvcc") is None, reason="needs the CUDA toolkit")
@pytest.mark.skipif(not torch.version.cuda, reason="this torch has no CUDA")
@pytest.mark.skipif(os.environ.get("ELEMWISE_CUDA") == "0", reason="ELEMWISE_CUDA=0")
def test_the_library_is_built_and_loads():
    assert HAS_CUDA
    assert extension._C.compile_for_cuda('extern "C" __global__ void nothing() {}', 90)


@needs_cuda_build
@pytest.mark.parametrize("name", HOT + SMALL)
class TestHotKernels:
    def test_no_spills_and_no_local_memory(self, name):
        assert not any(interpreted.usage_of(source).local_bytes for source in sources()[name])

    def test_no_generic_addressing(self, name):
        # It appears when NVRTC cannot tell parameters or shared memory from global memory.
        assert not re.findall(r"\b(?:ld|st)\.(?:v\d\.)?[usbf]\d.*", "".join(ptx_of(name)))

    def test_no_index_division(self, name):
        assert not re.findall(r"\b(?:div|rem)\.[us](?:32|64).*", "".join(ptx_of(name)))

    def test_no_contraction_or_approximation(self, name):
        found = re.search(rf"({UNROUNDED}|\w+\.approx|\w+\.ftz).*", "".join(ptx_of(name)))
        assert found is None

    def test_they_stay_quick_to_compile(self, name):
        # The time follows the length, which unlike it does not depend on the machine's load.
        assert max(ptx.count(";") for ptx in ptx_of(name)) < 3000


def usual_width(operation, ptx):
    """Gives the most bytes such that accesses of that width or more move 4/5 of a kernel's data."""
    found = re.findall(rf"\b{operation}\.global(?:\.nc)?(?:\.v(\d))?\.[usbf](\d+)", ptx)
    widths = [int(count or 1) * int(bits) // 8 for count, bits in found]
    usual = (w for w in widths if 5 * sum(x for x in widths if x >= w) >= 4 * sum(widths))
    return max(usual, default=0)


# The bytes of a load and of a store, where they are not 16.
NARROW = {
    # These have few results.
    "cross entropy": (16, 2),
    "sum": (16, 2),
    # Each lane takes a column.
    "sum of columns": (2, 2),
    # An index is loaded beside each packet of the table.
    "embedding": (8, 16),
    # A thread's run is sized for the wider side.
    "from MXFP8": (8, 16),
    "to NVFP4": (16, 8),
    "from NVFP4": (4, 16),
    "mixed-residual": (16, 8),
    "AdamW with 32 bits, bfloat16": (8, 16),
    "AdamW with 16 bits, float32": (8, 8),
    "AdamW with 8 bits, float32": (4, 4),
    "AdamW with 8 bits, bfloat16": (8, 8),
}


@needs_cuda_build
@pytest.mark.parametrize("name", HOT)
def test_16_byte_loads_and_stores(name):
    for operation, least in zip(
        ["ld", "st"], NARROW.get(name.split("/")[0], (16, 16)), strict=True
    ):
        # The other kernels of a call handle only partial results.
        assert max(usual_width(operation, ptx) for ptx in ptx_of(name)) >= least, operation


@needs_cuda_build
@pytest.mark.parametrize("name", OTHERS)
def test_every_product_and_sum_is_rounded(name):
    (ptx,) = ptx_of(name)
    assert ".target sm_90" in ptx
    assert re.search(UNROUNDED, ptx) is None


@needs_cuda_build
@pytest.mark.parametrize("architecture", [75, 80, 89, 100, 120])
@pytest.mark.parametrize("name", PORTABLE)
def test_other_architectures_compile_with_no_spills(name, architecture):
    for source in sources()[f"{name}/large"]:
        assert interpreted.usage_of(source, architecture).local_bytes == 0

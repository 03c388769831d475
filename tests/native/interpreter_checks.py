"""The interpreter catches each kind of fault, and passes kernels that have none.

test_cuda_interpreted.py runs this over the stand-in.
"""

import ctypes
import re

import pytest
import torch
import torch.nn.functional as F

import torch_elemwise as te
from tests.native import budgets
from tests.support import on_device
from tests.support.as_a_user import ROOT
from torch_elemwise._runtime import extension

stand_in = ctypes.CDLL(None)
fused = te.fuse(lambda x, y: x * y + 1)
centred = te.fuse(lambda x, y: x - x.amax(-1, keepdim=True) + y)


def ptx_of(source):
    return extension._C.compile_for_cuda(source, 91)


def with_headers(source, seen):
    """The source, with the text of our headers in place of their names."""

    def text_of(match):
        if match[1] in seen:
            return ""
        seen.add(match[1])
        text = (ROOT / "csrc" / match[1]).read_text()
        return with_headers(text.replace("#pragma once", ""), seen)

    return re.sub(r'#include "(.+)"', text_of, source)


def dense():
    # The last run is short, and the last block has threads with nothing to do.
    return fused, torch.randn(9997), torch.randn(9997)


def long_rows():
    return centred, torch.randn(3, 3000), torch.randn(3000)


def check(function, *inputs):
    with on_device.as_if_of(on_device.LARGE):
        result = function(*map(on_device.Mirror("cuda"), inputs))
    assert torch.equal(result.cpu(), function(*inputs))


# Each with a call, some text of its kernel, what takes the place of that, and the symptom.
PLANTED = {
    "bounds": (long_rows, " && position < given.length", "", "out of bounds"),
    "short-run": (
        dense,
        "own.has(i) ? *own.address(i) : 0);",
        "*own.address(i));",
        "out of bounds",
    ),
    "alignment": (dense, "kCount - 1 : 0), run)", "kCount - 1 : 1), run)", "misaligned"),
    "missed-store": (
        dense,
        "if (own.is_whole()) return",
        "if (threadIdx.x == 77) return; if (own.is_whole()) return",
        "unwritten.*global",
    ),
    "unwritten": (long_rows, "slot < thread.given.filled_slots", "true", "unwritten.*shared"),
    "race": (long_rows, "slots[thread.slot]", "slots[0]", "race: another thread has written"),
    "no-barrier": (long_rows, "__syncthreads();", "", "race|unwritten.*shared"),
    "unknown": (long_rows, "__syncthreads();", "__nanosleep(5);", "unknown instruction `nanosleep"),
}


@pytest.mark.parametrize("name", PLANTED)
def test_a_fault_planted_in_our_kernel_is_caught(name):
    make, original, planted, symptom = PLANTED[name]
    with on_device.generated_sources() as sources:
        check(*make())
    source = with_headers(*sources, seen=set())
    assert source.count(original) == 1
    try:
        stand_in.stand_in_substitute(ptx_of(source))
        check(*make())
        stand_in.stand_in_substitute(ptx_of(source.replace(original, planted)))
        with pytest.raises(RuntimeError, match=symptom):
            check(*make())
    finally:
        stand_in.stand_in_substitute(None)


# A real GPU could not be used again after one of these. Each has a valid operand and a bad value.
CHECKED = {
    # The zeros that threads read past the end of the target would fail this one.
    "probability": (
        lambda x, t: F.binary_cross_entropy(x, t - 1, reduction="none"),
        lambda shape: torch.rand(shape) + 1,
        255,
    ),
    "mean": (lambda x, t: F.binary_cross_entropy(x, t - 1), lambda s: torch.rand(s) + 1, -1),
    "index": (lambda x, i: x.gather(1, i - 1), lambda s: torch.ones(s[0], 1).long(), 0),
    "row": (lambda x, i: F.embedding(i, x.t()), lambda s: torch.randint(s[1], s[:1]), 2**32),
    "element": (lambda x, i: x.gather(0, i), lambda s: torch.randint(s[0], s), -1),
    "class": (lambda x, i: F.cross_entropy(x, i - 1), lambda s: torch.ones(s[0]).long(), 2**32 + 1),
}


@pytest.mark.parametrize("shape", [(3, 7), (37, 301)])
@pytest.mark.parametrize("name", CHECKED)
def test_a_check_is_a_device_side_assertion(name, shape):
    function, make, bad = CHECKED[name]
    x, given, ours = torch.rand(shape), make(shape), te.fuse(function)
    torch.testing.assert_close(ours(x.cuda(), given.cuda()).cpu(), function(x, given))
    given.view(-1)[-1] = bad
    with pytest.raises(RuntimeError, match="device-side assert"):
        ours(x.cuda(), given.cuda())


def launch(body, threads=128):
    """Runs a kernel on two blocks. Each thread `i` starts with `v = i * i`, and gives its `v`."""
    source = f"""extern "C" __global__ void kernel(int* out) {{
      __shared__ int shared[128];
      const int i = threadIdx.x, lane = i % 32;
      const unsigned all = 0xffffffff;
      int v = i * i;
      {body}
      out[blockIdx.x * blockDim.x + i] = v;
    }}"""

    def check(status):
        message = ctypes.c_char_p()
        stand_in.cuGetErrorString(status, ctypes.byref(message))
        if status != 0:
            raise RuntimeError(message.value.decode())

    out = torch.full((2, threads), -1, dtype=torch.int32, device="cuda")
    library, kernel, address = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_void_p(out.data_ptr())
    check(stand_in.cuLibraryLoadData(ctypes.byref(library), ptx_of(source), *[None] * 6))
    check(stand_in.cuLibraryGetKernel(ctypes.byref(kernel), library, b"kernel"))
    arguments = ctypes.pointer(ctypes.pointer(address))
    check(stand_in.cuLaunchKernel(kernel, 2, 1, 1, threads, 1, 1, 0, None, arguments, None))
    first, second = out.tolist()
    assert first == second
    return first


WARP_SUM = "for (int by = 16; by != 0; by /= 2) v += __shfl_xor_sync(all, v, by);"
# Each with the threads whose squares thread i gives the sum of.
SOUND = {
    "up": ("v = __shfl_up_sync(all, v, 3);", lambda i: [i - 3 if i % 32 >= 3 else i]),
    "down": ("v = __shfl_down_sync(all, v, 5);", lambda i: [i + 5 if i % 32 < 27 else i]),
    "index": ("v = __shfl_sync(all, v, 31 - lane);", lambda i: [i ^ 31]),
    "up-in-groups": ("v = __shfl_up_sync(all, v, 2, 8);", lambda i: [i - 2 if i % 8 >= 2 else i]),
    "down-in-groups": ("v = __shfl_down_sync(all, v, 2, 8);", lambda i: [i + 2 * (i % 8 < 6)]),
    "index-in-groups": ("v = __shfl_sync(all, v, 9, 8);", lambda i: [i // 8 * 8 + 1]),
    "warp-sum": (WARP_SUM, lambda i: range(i & ~31, (i | 31) + 1)),
    "half-a-warp": (
        "if (lane < 16) v = __shfl_xor_sync(0xffff, v, 1);",
        lambda i: [i ^ 1 if i % 32 < 16 else i],
    ),
    "after-uneven-loops": (
        """shared[i] = v;
           for (int n = 0; n < lane % 5; ++n) {
             v += shared[i];
             asm volatile("" ::: "memory");
           }
           v = __shfl_xor_sync(all, v, 1);""",
        lambda i: [i ^ 1] * (1 + (i ^ 1) % 32 % 5),
    ),
    "block-sum": (
        WARP_SUM
        + """if (lane == 0) shared[i / 32] = v;
             __syncthreads();
             v = shared[0] + shared[1] + shared[2] + shared[3];""",
        lambda i: range(128),
    ),
    "barriers-in-a-loop": (
        """shared[i] = v;
           _Pragma("unroll 1") for (int by = 64; by != 0; by /= 2) {
             __syncthreads();
             if (i < by) shared[i] += shared[i + by];
           }
           __syncthreads();
           v = shared[0];""",
        lambda i: range(128),
    ),
    "warp-barrier": ("shared[i] = v; __syncwarp(); v = shared[i ^ 1];", lambda i: [i ^ 1]),
}


@pytest.mark.parametrize("name", SOUND)
def test_shuffles_and_barriers(name):
    body, sources_of = SOUND[name]
    assert launch(body) == [sum(j * j for j in sources_of(i)) for i in range(128)]


def test_threads_that_have_ended_are_not_waited_for():
    body = "if (i >= 40) return; shared[i] = v; __syncthreads(); v = shared[39 - i];"
    assert launch(body, threads=70) == [(39 - i) ** 2 for i in range(40)] + [-1] * 30


@pytest.mark.parametrize(
    ("index", "sectors"), [("i", 4), ("0", 1), ("i ^ 21", 4), ("lane + 1", 5), ("lane * 4", 16)]
)
def test_a_warps_access_counts_its_sectors(index, sectors):
    with budgets.watched_launches() as launches:
        launch(f"v += (out[{index}] == 7);")
    (counts,) = launches
    assert (counts.blocks, counts.bytes_read, counts.bytes_written) == (2, 8 * 32 * sectors, 1024)


def test_an_instruction_counts_for_a_whole_warp():
    def instructions(turns):
        loop = f'_Pragma("unroll 1") for (int n = 0; n < {turns}; ++n) v = v * v + i;'
        with budgets.watched_launches() as launches:
            launch(loop)
        return launches[0].instructions

    each_turn = (instructions(200) - instructions(100)) / 100 / 256
    assert each_turn in (4, 5)  # the product and sum, the count, its comparison, and the branch
    assert instructions("(lane == 3 ? 200 : 1)") >= instructions(200)


FILLED = "shared[i] = v; __syncthreads();"
FAULTY = {
    "lanes-in-step": ("shared[i] = v; v = shared[i ^ 1];", "race"),
    "write-after-read": (FILLED + "v = shared[(i + 96) % 128]; shared[i] = v;", "race"),
    "write-after-many-reads": (FILLED + "v = shared[0]; if (i == 127) shared[0] = 1;", "has read"),
    "warp-barrier-between-warps": ("shared[i] = v; __syncwarp(); v = shared[lane];", "race"),
    "past-shared-memory": (FILLED + "v = shared[i + 1];", "out of bounds.*shared"),
    "before-a-tensor": ("v = out[i - 1];", "out of bounds"),
    "unwritten-local": ("int own[64]; own[i % 63] = v; v = own[v % 64];", "unwritten.*local"),
    "absent-lane": ("if (lane < 16) v = __shfl_xor_sync(0xffff, v, 16);", "takes no part"),
    "two-barriers": (
        "if (i < 64) { shared[i] = v; __syncthreads(); v = shared[63 - i]; }"
        "else { out[i] = v; __syncthreads(); }",
        "deadlock",
    ),
    "shuffle-beside-a-barrier": (
        "if (lane < 16) v = __shfl_xor_sync(all, v, 1); __syncthreads();",
        "deadlock",
    ),
    "approximation": ("v = __sinf(v) * 100;", "unknown instruction `sin.approx"),
}


@pytest.mark.parametrize("name", FAULTY)
def test_misuse(name):
    body, symptom = FAULTY[name]
    with pytest.raises(RuntimeError, match=symptom):
        launch(body)

"""Prints, for each kind of call, what it leaves behind. It needs a process of its own."""

import contextlib
import ctypes
import gc
import json
import sys

import torch

import torch_elemwise as te

x, y, out = torch.randn(3, 2, 40)
q, weight = te.quantize(x, 0.1), torch.randn(40, requires_grad=True)
number, wrong = 1.25, torch.randn(7)
fused, pair = te.fuse(lambda x, y, s: x * y + s), te.fuse(lambda x, y: (x * y, x + y))
large = torch.randn(1000, 40)
kept = []


def refused(function, *arguments):
    with contextlib.suppress(RuntimeError, TypeError):
        function(*arguments)


KINDS = {
    "tensors": (400_000, lambda: te.add(x, y)),
    "a number": (200_000, lambda: te.mul(number, x)),
    "out=": (100_000, lambda: te.sub(x, y, out=out)),
    "triangle": (50_000, lambda: te.tril(x, 1, fill=number)),
    "quantized": (50_000, lambda: te.qadd(q, number, 0, q, number, 0, number, 0)),
    "fused": (100_000, lambda: fused(x, y, number)),
    "dispatcher": (50_000, lambda: torch.ops.elemwise.add.default(x, y)),
    "recorded in C++": (40_000, lambda: te.mul(x, weight)),
    "recorded in Python": (4_000, lambda: pair(x, weight)),
    "backward": (4_000, lambda: torch.autograd.grad(fused(large, weight, number), weight, large)),
    "wrong shapes": (4_000, lambda: refused(te.add, x, wrong)),
    "a wrong type": (4_000, lambda: refused(te.add, x, "text")),
    "a leak of tensors": (1_000, lambda: kept.append(te.add(x, y))),
    "a leak of references": (1_000, lambda: kept.extend((x, x))),
}


class MallocInfo(ctypes.Structure):
    _fields_ = [("counts", ctypes.c_size_t * 10)]


mallinfo = ctypes.CDLL(None).mallinfo2
mallinfo.restype = MallocInfo
MAPPED_BYTES, USED_BYTES, SMALLEST_BLOCK = 4, 7, 32


def holdings():
    """Blocks of the C heap and of Python's, and references to each argument."""
    gc.collect()
    counts = mallinfo().counts
    arguments = (x, y, out, q, weight, number, wrong, large, None, NotImplemented)
    blocks = (counts[MAPPED_BYTES] + counts[USED_BYTES]) / SMALLEST_BLOCK
    return [blocks, sys.getallocatedblocks(), *map(sys.getrefcount, arguments)]


def growth(calls, call):
    for _ in range(200):  # caches fill
        call()
    before = holdings()
    for _ in range(calls):
        call()
    most = max(now - then for now, then in zip(holdings(), before, strict=True))
    return {"calls": calls, "most": most / calls}


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(json.dumps({name: growth(*kind) for name, kind in KINDS.items()}))

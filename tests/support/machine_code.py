"""Runs calls in generated code and in precompiled kernels, on memory that ends at guard pages."""

import ctypes
import mmap

import pytest
import torch
from torch.utils._pytree import tree_leaves

from tests.support.checks import assert_same_bits
from torch_elemwise._runtime import jit
from torch_elemwise._runtime.extension import _C

GENERATES = _C.instruction_set() != "baseline"
needs_generator = pytest.mark.skipif(not GENERATES, reason="this set has no generated code")


def guarded(x, at_end):
    """Copies a tensor, with its strides, so that it begins or ends at a page that faults."""
    count = 1 + sum((n - 1) * stride for n, stride in zip(x.shape, x.stride(), strict=True))
    size, page = count * x.itemsize, mmap.PAGESIZE
    inner = -(-size // page) * page
    pages = mmap.mmap(-1, inner + 2 * page)
    start = ctypes.addressof(ctypes.c_char.from_buffer(pages))
    for guard in (start, start + page + inner):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(guard), page, 0) == 0
    offset = page + (inner - size if at_end else 0)
    flat = torch.frombuffer(pages, dtype=torch.uint8, count=size, offset=offset).view(x.dtype)
    flat.copy_(x.detach().as_strided((count,), (1,)))
    return flat.as_strided(x.shape, x.stride()).requires_grad_(x.requires_grad)


def _as_numbers(x):
    if x.dtype == torch.float4_e2m1fn_x2:
        return x.view(torch.uint8)
    return x.float() if x.is_floating_point() and x.itemsize == 1 else x


def _outcome(function, inputs, mode, at_end):
    own = [guarded(x, at_end) if isinstance(x, torch.Tensor) else x for x in inputs]
    tensors = [x for x in own if isinstance(x, torch.Tensor)]
    with jit.using(mode):
        results = tree_leaves(function(*own))
        trained = [x for x in results if x.requires_grad]
        if trained:
            generator = torch.Generator().manual_seed(0)
            seeds = [torch.randn(x.shape, generator=generator).to(x.dtype) for x in trained]
            leaves = [x for x in tensors if x.requires_grad]
            results += torch.autograd.grad(trained, leaves, seeds, materialize_grads=True)
    found = [x.detach() for x in results + tensors]
    return [_as_numbers(x) for x in found]


def assert_same_both_ways(function, *inputs):
    """Compares the results, the gradients and what the function wrote to its inputs."""
    expected = _outcome(function, inputs, jit.Mode.NEVER, True)
    for at_end in (True, False):
        found = _outcome(function, inputs, jit.Mode.ALWAYS, at_end)
        for ours, theirs in zip(found, expected, strict=True):
            assert_same_bits(ours, theirs)
    assert not jit.statistics().failure

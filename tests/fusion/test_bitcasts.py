"""A computed word is seen as another dtype within its pass."""

import pytest
import torch

import torch_elemwise as te
from tests.support.checks import NO_GPU, assert_same_bits, random_values, short_name
from tests.support.machine_code import assert_same_both_ways

INTEGERS = {torch.float32: torch.int32, torch.float64: torch.int64}


def bits_of(x):
    return x.view(INTEGERS[x.dtype])


def truncated(x, mask):
    return (bits_of(x.abs()) & mask).view(x.dtype)


FUNCTIONS = {
    "exponent": lambda x: (bits_of(x.abs()) >> 23) - 127,
    "there and back": lambda x: (bits_of(-x) ^ 1).view(x.dtype).clamp(-1, 1),
    "of a half": lambda x: bits_of(x.nan_to_num().bfloat16().to(x.dtype)) + 1,
    "to a half": lambda x: (bits_of(x) + 0x4000).view(x.dtype).bfloat16(),
    "exact half": lambda x: truncated(x, -(2**16)).bfloat16(),
    "inexact half": lambda x: truncated(x, -(2**15)).bfloat16(),
    "exact half beside floats": lambda x: (truncated(x, -(2**17)).bfloat16(), -x, x.abs()),
    "of a row": lambda x: x.view(INTEGERS[x.dtype]) - bits_of(x.nan_to_num().abs().amax(-1, True)),
    "transposed": lambda x: bits_of(x.abs()).t() + 1,
    "one": lambda x: bits_of(x) + bits_of(x[0, 0].nan_to_num().abs()),
}


@pytest.mark.parametrize("dtype", INTEGERS, ids=short_name)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_bits(name, dtype):
    x, fused = random_values(dtype, 9 * 75).view(9, 75), te.fuse(FUNCTIONS[name])
    torch.testing.assert_close(fused(x), FUNCTIONS[name](x), atol=0, rtol=0, equal_nan=True)
    assert "pass 1 of 1" in str(fused)
    assert_same_both_ways(fused, x)


@pytest.mark.cuda
@pytest.mark.skipif(bool(NO_GPU), reason=NO_GPU)
@pytest.mark.parametrize("dtype", INTEGERS, ids=short_name)
@pytest.mark.parametrize("name", ["of a half", "to a half", "of a row"])
def test_on_cuda(name, dtype):
    x, function = random_values(dtype, 9 * 75).view(9, 75), FUNCTIONS[name]
    assert_same_bits(te.fuse(function)(x.cuda()).cpu(), function(x))

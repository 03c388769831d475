"""Blocks and their scales are updated in place, and each step reads the old values."""

import pytest
import torch

import torch_elemwise as te
from tests.support.checks import assert_same_bits
from torch_elemwise._runtime import jit


def rescaled(data, scales, length):
    blocks = data.view(-1, length)
    real = blocks * scales[:, None]
    largest = real.abs().amax(-1)
    blocks.copy_(real / largest[:, None])
    scales.copy_(largest)


def reads_its_old_scale(data, scales, length):
    blocks = data.view(-1, length)
    largest = (blocks * scales[:, None]).amax(-1)
    blocks.mul_(largest[:, None] - scales[:, None])
    scales.add_(largest)


def reads_its_old_data(data, scales, length):
    blocks = data.view(-1, length)
    largest = blocks.amax(-1)
    scales.copy_(largest + blocks[:, 0])
    blocks.sub_(largest[:, None])


@pytest.mark.parametrize("function", [rescaled, reads_its_old_scale, reads_its_old_data])
@pytest.mark.parametrize("length", [2, 8, 32, 128, 200, 2400])
@pytest.mark.parametrize("rows", [1, 3, 70])
def test_blocks_and_their_scales_in_place(function, length, rows):
    given = torch.randn(rows * length // 2, 2), torch.randn(rows)
    expected = [x.clone() for x in given]
    function(*expected, length)
    for mode in (jit.Mode.NEVER, jit.Mode.ALWAYS):
        found, fused = [x.clone() for x in given], te.fuse(function)
        with jit.using(mode):
            fused(*found, length)
        for ours, theirs in zip(found, expected, strict=True):
            assert_same_bits(ours, theirs)

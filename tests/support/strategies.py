"""Hypothesis strategies for shapes, layouts and numbers."""

import math

import torch
from hypothesis import strategies as st

from tests.support.checks import random_values
from tests.support.oracle import DTYPES

dtypes = st.sampled_from(DTYPES)
# Around the vector, block and tile sizes of every instruction set.
SIZES = [
    1,
    2,
    3,
    4,
    5,
    7,
    8,
    9,
    15,
    16,
    17,
    31,
    32,
    33,
    49,
    63,
    64,
    65,
    67,
    100,
    128,
    130,
    257,
    1030,
]

numbers = st.one_of(
    st.booleans(),
    st.integers(-4, 4),
    st.sampled_from(
        [127, 128, 255, 256, -129, 2**31, 2**53 + 1, 2**63 - 1, -(2**63), 2**63, 2**64 - 1]
    ),
    st.sampled_from([0.5, -0.5, 2.0, 3.0, -1.0, -2.0, -0.0, 0.1, 131072.0]),
    st.floats(),
)


@st.composite
def shapes(draw, max_elements, min_rank=0, max_rank=5):
    shape = []
    for _ in range(draw(st.integers(min_rank, max_rank))):
        room = max_elements // max(math.prod(shape), 1)
        shape.append(draw(st.sampled_from([size for size in SIZES if size <= room])))
    if shape and draw(st.integers(0, 29)) == 29:
        shape[0] = 0
    return draw(st.permutations(shape))


@st.composite
def broadcastable(draw, shape):
    if draw(st.booleans()):
        return shape
    kept = shape[draw(st.integers(0, len(shape))) :] if draw(st.booleans()) else shape
    return [size if draw(st.booleans()) else 1 for size in kept]


@st.composite
def tensors(draw, shape, dtype, expanded=True):
    """Contiguous, permuted, gapped, misaligned or expanded."""
    order, stride, offset = range(len(shape) - 1, -1, -1), 1, 0
    if draw(st.booleans()):
        order = draw(st.permutations(order))
    irregular = draw(st.booleans())
    strides = [0] * len(shape)
    for dim in order:
        if irregular:
            if expanded and draw(st.integers(0, 5)) == 5:
                continue
            stride = draw(
                st.sampled_from([stride, stride, stride * 2, stride + 1, stride + 2, stride + 4])
            )
            offset = draw(st.integers(0, 3))
        strides[dim] = stride
        stride *= max(shape[dim], 1)
    # The storage ends with the last element, so that a sanitizer sees any overrun.
    length = (
        offset + 1 + sum(max(size - 1, 0) * step for size, step in zip(shape, strides, strict=True))
    )
    storage = random_values(dtype, length, seed=draw(st.integers(0, 999)))
    return storage.as_strided(shape, strides, offset)


@st.composite
def operands(draw, count, max_elements, dtype=None, with_numbers=True):
    shape = draw(shapes(max_elements))
    if dtype is None and draw(st.booleans()):
        dtype = draw(dtypes)
    return [
        draw(numbers)
        if with_numbers and draw(st.integers(0, 4)) == 4
        else draw(tensors(draw(broadcastable(shape)), dtype or draw(dtypes)))
        for _ in range(count)
    ]


def dense(operand, shape):
    """A contiguous copy, broadcast in memory, that promotes as `operand` does."""
    if not isinstance(operand, torch.Tensor) or operand.dim() == 0:
        return operand
    return operand.expand(shape).clone(memory_format=torch.contiguous_format)

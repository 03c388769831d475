"""The format in which a moment takes one byte for each element. Saved state holds it.

The *level* of a float32 is its exponent and the first 3 bits of its mantissa, read as one number.
Each *block* of 128 elements, in the order of their indices, has a *base*. An element's *code* is
its level less that base, so the codes cover a window that ends at the block's largest value. The
window moves by whole levels, and so a value that stays the same is never rounded again. Under a
scale that followed the largest value exactly, the errors of a thousand steps would add up.

A signed code has the sign in bit 7, and is 0 below its window. An unsigned code stays at the low
end of its window instead, since Adam divides by it.
"""

import torch
from torch import Tensor

from torch_elemwise._training.rounding import QUIET_NAN, high_bits

BLOCK = 128
# In place of a random word, this rounds to nearest.
TO_NEAREST = -(2**31)

_DROPPED = 20  # bits of float32's mantissa


def block_count(count: int) -> int:
    """Gives the number of blocks for so many elements. The last may be short."""
    return -(-count // BLOCK)


def decoded(codes: Tensor, bases: Tensor, *, is_signed: bool) -> Tensor:
    """Gives the float32 values of some blocks, each of which is a row."""
    if not is_signed:
        return ((codes.int() + bases) << _DROPPED).view(torch.float32)
    signed = codes.to(torch.int8).int()
    sizes = signed & 127
    bits = torch.where(sizes == 0, 0, (sizes + bases) << _DROPPED)
    return (bits | (signed & -(2**31))).view(torch.float32)


def _magnitude_bits(x: Tensor) -> Tensor:
    """Gives the bits without the sign, and for any NaN ones that a carry leaves a NaN."""
    return (x.view(torch.int32) & 0x7FFFFFFF).clamp(max=QUIET_NAN)


def encode(codes: Tensor, bases: Tensor, x: Tensor, words: Tensor, *, is_signed: bool) -> None:
    """Writes float32 values to some blocks, and rounds them by a random word for each."""
    largest = (x.abs() if is_signed else x).amax(-1, keepdim=True)
    top = (_magnitude_bits(largest) >> _DROPPED) + 1  # the largest may be rounded up
    new_bases = (top - (127 if is_signed else 255)).clamp(min=0)
    bits = _magnitude_bits(x) if is_signed else x.view(torch.int32)
    levels = (bits + high_bits(words, _DROPPED)) >> _DROPPED
    sizes = (levels - new_bases).clamp(min=0)
    codes.copy_(sizes | (x.view(torch.int32) >> 24 & 128) if is_signed else sizes)
    bases.copy_(new_bases)


def parts_of(count: int) -> list[tuple[int, int, int]]:
    """Divides elements into whole blocks and a short one, each as (first block, count, length)."""
    whole, rest = count // BLOCK, count % BLOCK
    parts = []
    if whole > 0:
        parts.append((0, whole, BLOCK))
    if rest > 0:
        parts.append((whole, 1, rest))
    return parts


def elements_in(x: Tensor, part: tuple[int, int, int]) -> Tensor:
    """Gives a part of a contiguous tensor, as a view with a row for each block."""
    first, blocks, length = part
    return x.view(-1).narrow(0, first * BLOCK, blocks * length).view(blocks, length)


def bases_in(bases: Tensor, part: tuple[int, int, int]) -> Tensor:
    """Gives the bases of a part, as a view with one column."""
    return bases.view(-1, 1).narrow(0, part[0], part[1])

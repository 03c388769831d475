"""Stochastic rounding, with random bits that a kernel computes from each element's position.

A value is rounded up with a chance in proportion to its distance from the lower neighbour. So the
result is right on average, and an update that is smaller than the last place is not lost.
"""

import torch
from torch import Tensor

# Positions begin below this, so that most kernels can count them in 32 bits.
START_LIMIT = 2**30
QUIET_NAN = 0x7FC00000  # as the bits of a float32

_WORD = 2**64


def key_of(seed: int) -> int:
    """Hashes a seed to an int32, by the mixing function of SplitMix64."""
    x = seed * 0x9E3779B97F4A7C15 % _WORD
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % _WORD
    x = (x ^ x >> 27) * 0x94D049BB133111EB % _WORD
    return (x >> 32) - 2**31


def random_words(like: Tensor, start: int, key: int) -> Tensor:
    """Gives an int32 for each element, whose high bits are random.

    Every step can be undone, so each word is uniform if the key is. The elements are counted from
    `start` in the order of their indices, so neither strides nor threads change the words.
    """
    counter = torch.arange(start, start + like.numel(), device=like.device).view(like.shape).int()
    mixed = (counter ^ key) * 0x7FEB352D
    return (mixed ^ (mixed >> 16 & 0xFFFF)) * 0x2C1B3C6D


def high_bits(words: Tensor, count: int) -> Tensor:
    """Gives so many of each word's high bits, as a number that is not negative."""
    return words >> (32 - count) & (2**count - 1)


def store_rounded(target: Tensor, x: Tensor, words: Tensor) -> None:
    """Writes values to a tensor, and rounds them stochastically if that is a half.

    Float16 is still rounded to nearest within its subnormals' last place, which is 6e-8.
    """
    if target.element_size() == 2:
        dropped = 16 if target.dtype == torch.bfloat16 else 13  # of float32's mantissa
        # A carry could turn a NaN into 0.
        bits = torch.where(x == x, x.view(torch.int32) + high_bits(words, dropped), QUIET_NAN)
        x = (bits & -(2**dropped)).view(torch.float32)
    target.copy_(x)

"""Primitives that TensorRT and ONNX Runtime lack, or compute inexactly, made of those they have."""

import math

import torch

from torch_elemwise._ir.terms import Term, where

# `fmod` is exact for quotients below 2 to this power.
FMOD_QUOTIENT_BITS = 48
_DIGIT_BITS = 12  # a product of two such digits is exact in float32


def wrapped(x: Term, dtype: torch.dtype) -> Term:
    """`x` modulo the size of a narrower dtype. A narrowing cast in TensorRT need not wrap."""
    limits = torch.iinfo(dtype)
    span = 1 << limits.bits
    rest = x - x.trunc_divide(span) * span
    rest = where(rest < limits.min, rest + span, rest)
    return where(rest > limits.max, rest - span, rest) if dtype.is_signed else rest


def integer_power(x: Term, y: Term, exponent_bits: int) -> Term:
    """By squaring. The runtimes' own power goes through floats."""
    if y.is_constant and y.value >= 0:
        power = x if y.value else x * 0 + 1
        for bit in f"{y.value:b}"[1:]:
            power = power * power * x if bit == "1" else power * power
        return power
    factors, square, rest = [], x, y
    for position in range(exponent_bits):
        square = square * square if position else square
        half = rest.trunc_divide(2)
        factors.append(where(half + half == rest, 1, square))
        rest = half
    power = math.prod(factors[1:], start=factors[0])
    return where((y < 0) & (x != 1) & (x != -1), 0, power)


def fmod(x: Term, y: Term, beyond: Term) -> Term:
    """Of float32 values, by long division. It gives `beyond` where the quotient is too large.

    Every product is exact, so it does not matter which of them a compiler contracts into FMAs.
    """
    size, divisor = x.abs(), y.abs()
    # Near the top of the range, a digit that is rounded up would overflow.
    shrink = where(size > 2.0**100, 2.0**-16, x.constant(1))
    rest, step = size * shrink, divisor * shrink
    spread = step * 2.0**_DIGIT_BITS + step
    high = spread - (spread - step)
    low = step - high
    for shift in range(FMOD_QUOTIENT_BITS - _DIGIT_BITS, -1, -_DIGIT_BITS):
        digit = (rest / step * 2.0**-shift).round() * 2.0**shift
        rest = rest - digit * high - digit * low
    rest = where(rest < 0, rest + step, rest) / shrink
    rest = where(size / divisor < 2.0**FMOD_QUOTIENT_BITS, where(x < 0, -rest, rest), beyond)
    return where(size < divisor, x, rest)

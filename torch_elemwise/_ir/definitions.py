"""The definitions that are too long for their entries in _ops. They keep our special values."""

import math

import torch

from torch_elemwise._ir.table import CODED_DTYPES
from torch_elemwise._ir.terms import Term, apply, where


def add(x: Term, y: Term) -> Term:
    return x | y if x.dtype == torch.bool else x + y


def mul(x: Term, y: Term) -> Term:
    return x & y if x.dtype == torch.bool else x * y


def _is_minus_zero(value: float) -> bool:
    return value == 0 and math.copysign(1, value) < 0


def _is_ordered_constant(x: Term) -> bool:
    return x.is_constant and not math.isnan(x.value)


def minimum(x: Term, y: Term) -> Term:
    if not x.is_float:
        return x & y if x.dtype == torch.bool else where(x > y, y, x)
    if x.nondifferentiable and not y.is_constant:
        x, y = y, x
    if _is_ordered_constant(y):
        return where(x >= y if _is_minus_zero(y.value) else x > y, y, x)
    # What is left is two zeros or a NaN, and a sum settles both. A number comes first in it, and
    # it is written as a difference, because compilers drop an added or subtracted zero.
    return where(x < y, x, where((x > y) | ((x == y) & (x != 0)), y, -(-y - x)))


def maximum(x: Term, y: Term) -> Term:
    if not x.is_float:
        return x | y if x.dtype == torch.bool else where(x < y, y, x)
    if x.nondifferentiable and not y.is_constant:
        x, y = y, x
    if _is_ordered_constant(y):
        return where(x < y if _is_minus_zero(y.value) else x <= y, y, x)
    return where(x > y, x, where((x < y) | ((x == y) & (x != 0)), y, y - -x))


def clamp(x: Term, low: Term | None, high: Term | None) -> Term:
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


def _truncated_division(x: Term, y: Term) -> tuple[Term, Term]:
    """Of integers. The minimum over -1 would trap, so -1 takes a way of its own."""
    if not x.dtype.is_signed or (y.is_constant and y.value != -1):
        quotient = x.trunc_divide(y)
    else:
        quotient = where(y == -1, -x, x.trunc_divide(where(y == -1, 1, y)))
    return quotient, x - quotient * y


def _is_short(rest: Term, y: Term) -> Term:
    """Whether truncation has rounded the quotient up."""
    return (rest != 0) & ((rest < 0) ^ (y < 0))


def remainder(x: Term, y: Term) -> Term:
    rest = x.fmod(y) if x.is_float else _truncated_division(x, y)[1]
    rest = where(_is_short(rest, y), rest + y, rest)
    return where(rest == 0, where(y < 0, -0.0, y.constant(0)), rest) if x.is_float else rest


def floor_divide(x: Term, y: Term) -> Term:
    if not x.is_float:
        quotient, rest = _truncated_division(x, y)
        return where(_is_short(rest, y), quotient - 1, quotient)
    # As CPython: the floor of a rounded quotient may be one too many.
    rest = x.fmod(y)
    quotient = (x - rest) / y
    quotient = where(_is_short(rest, y), quotient - 1, quotient)
    floored = quotient.floor()
    floored = where(quotient - floored > 0.5, floored + 1, floored)
    plain = x / y
    return where(y == 0, plain, where(quotient == 0, plain * 0, floored))


def sign(x: Term) -> Term:
    return where(x > 0, 1, where(x < 0, -1, x.constant(0)))


def shift_count(y: Term) -> Term:
    """A number, such that it stays past the width in any dtype that it lies outside."""
    if y.is_constant:
        return y if 0 <= y.value <= 64 else y.constant(64)
    return where((y < 0) | (y > 64), 64, y)


def _shifted(x: Term, y: Term, op: str, limit: int, emptied: Term) -> Term:
    if y.is_constant and 0 <= y.value < limit:
        return apply(op, x, y)
    is_inside = (y >= 0) & (y < limit)
    return where(is_inside, apply(op, x, where(is_inside, y, 0)), emptied)


def left_shift(x: Term, y: Term) -> Term:
    return _shifted(x, y, "bitwise_left_shift", torch.iinfo(x.dtype).bits, x.constant(0))


def right_shift(x: Term, y: Term) -> Term:
    emptied = where(x < 0, -1, x.constant(0)) if x.dtype.is_signed else x.constant(0)
    return _shifted(x, y, "bitwise_right_shift", torch.iinfo(x.dtype).max.bit_length(), emptied)


def pow(x: Term, y: Term) -> Term:
    if x.dtype == torch.bool:
        return x | ~y
    if y.is_constant and y.value in (1, 2, 3):
        return x if y.value == 1 else x * x if y.value == 2 else x * x * x
    return x.pow(y)


def log1p_of_fraction(x: Term) -> Term:
    """For x from 0 to 1. The second term puts back what the sum has rounded away."""
    total = x + 1
    return total.log() + (x - (total - 1)) / total


def _floored(x: Term, floor: float) -> Term:
    """Keeps minus infinity from meeting a gate of 0."""
    return where(x < floor, floor, x)


def silu(x: Term) -> Term:
    return _floored(x, -1000) * x.sigmoid()


def gelu(x: Term) -> Term:
    return _floored(x, -1000) * (((x * math.sqrt(0.5)).erf() + 1) * 0.5)


def gelu_tanh(x: Term) -> Term:
    linear = 2 * math.sqrt(2 / math.pi)
    return _floored(x, -1000) * (x * (x * x * (linear * 0.044715) + linear)).sigmoid()


def hardswish(x: Term) -> Term:
    x = _floored(x, -3)
    return x * (where(x > 3, 6, x + 3) * (1 / 6))


def cast(x: Term, dtype: torch.dtype) -> Term:
    if x.dtype != dtype and (x.dtype in CODED_DTYPES or dtype in CODED_DTYPES):
        x = x.to(torch.float32)
        if dtype == torch.float8_e4m3fn:  # which not every target saturates
            x = where(x > 448, 448, where(x < -448, -448, x))
    if dtype == torch.bool:
        return x if x.dtype == dtype else x != 0
    if not x.is_float or dtype.is_floating_point:
        return x.to(dtype)
    limits = torch.iinfo(dtype)
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    too_large = x >= limits.max + 1
    inside = where(x < limits.min, limits.min, where(too_large | (x != x), 0, x))
    return where(too_large, limits.max, inside.to(dtype))

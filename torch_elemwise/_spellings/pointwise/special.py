"""PyTorch's mathematical functions that have no op of their own."""

import functools
import math
from typing import Any

import torch

from torch_elemwise._ir.terms import Term, where
from torch_elemwise._runtime import torch_private
from torch_elemwise._spellings.pointwise.formula import spelled, table_of, with_slopes
from torch_elemwise._spellings.speller import Speller, Unfusable

_LN2 = math.log(2)


@functools.cache
def _turns_negative_zero() -> bool:
    """Releases of PyTorch differ in the angle of -0."""
    with torch_private.unobserved():
        return bool(torch.tensor(-0.0).angle())


def angle(input: Term) -> Term:
    is_negative = (input.constant(1).copysign(input) if _turns_negative_zero() else input) < 0
    # Through `sign`, the result needs a gradient if the input does, and passes on 0.
    return where(input.isnan(), math.nan, where(is_negative, math.pi, input.sign() * 0))


def hypot(input: Term, other: Term) -> Term:
    a, b = input.abs(), other.abs()
    high, low = a.maximum(b), a.minimum(b)
    ratio = where(high == 0, 0, low / high)
    value = where(input.isinf() | other.isinf(), math.inf, high * ratio.mul_add(ratio, 1).sqrt())
    length = where(high == 0, 1, value)
    return with_slopes(value, (input, input / length), (other, other / length))


def ldexp(input: Term, other: Term) -> Term:
    """The power alone could overflow, or be 0, where the product is neither."""
    limit = 2200 if input.dtype == torch.float64 else 300
    exponent = other.clamp(-limit, limit)
    third = (exponent / 3).trunc()
    return input * (exponent - third * 2).exp2() * third.exp2() * third.exp2()


def logaddexp2(input: Term, other: Term) -> Term:
    gap = (input - other) * _LN2
    value = where(input == other, 1, (-gap.abs()).softplus() / _LN2) + input.maximum(other)
    return with_slopes(value, (input, gap.sigmoid()), (other, (-gap).sigmoid()))


def logit_slope(x: Term, eps: Term | None) -> Term:
    slope = ((1 - x) * x).abs().reciprocal()
    if eps is None:
        return where((x < 0) | (x > 1), math.nan, slope)
    return where((x < eps) | (x > 1 - eps), 0, slope)


def logit(input: Term, eps: Term | None = None) -> Term:
    x = input if eps is None else where(input < eps, eps, where(input > 1 - eps, 1 - eps, input))
    return with_slopes((x / (1 - x)).log(), (input, logit_slope(input, eps)))


def sinc(input: Term) -> Term:
    turned = where(input == 0, 1, input) * math.pi
    return where(input == 0, 1, turned.sin() / turned)


def special_entr(input: Term) -> Term:
    log = input.log()
    value = where(input == 0, 0, where(input < 0, -math.inf, -input * log))
    return with_slopes(value, (input, -1 - log))


def special_ndtr(input: Term) -> Term:
    return ((input * math.sqrt(0.5)).erf() + 1) * 0.5


def _times_log(x: Term, y: Term, log: Term, argument: Term) -> Term:
    """x times the logarithm of `argument`, which is y or y + 1."""
    value = where((x == 0) & ~y.isnan(), 0, x * log)
    return with_slopes(value, (x, where((x == 0) & (argument <= 0), 0, log)), (y, x / argument))


def xlogy(input: Term, other: Term) -> Term:
    return _times_log(input, other, other.log(), other)


def special_xlog1py(input: Term, other: Term) -> Term:
    return _times_log(input, other, other.log1p(), other + 1)


def _round_to_decimals(input: Term, decimals: Term) -> Term:
    if decimals.is_constant:
        scale = decimals.constant(10.0 ** abs(decimals.value))
        return (
            (input / scale).round() * scale
            if decimals.value < 0
            else (input * scale).round() / scale
        )
    scale = decimals.constant(10).pow(decimals.abs())
    return where(decimals < 0, (input / scale).round() * scale, (input * scale).round() / scale)


def _round(op: Speller, input: Any, *, decimals: Any = 0) -> Any:
    return op("round", input) if decimals == 0 else spelled(_round_to_decimals)(op, input, decimals)


def _isclose(
    op: Speller, input: Any, other: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False
) -> Any:
    if input.dtype not in (torch.float32, torch.float64) or op.may_be_autocast:
        raise Unfusable("only float32 and float64 are sure to compare as in PyTorch")
    x, y = (Term(op, value, input.dtype) for value in (input, other))
    gap, allowed = (x - y).abs(), op("add", op("abs", op("mul", other, rtol)), atol)
    is_close = (x == y) | (gap.isfinite() & (gap <= Term(op, allowed, input.dtype)))
    return (is_close | (x.isnan() & y.isnan()) if equal_nan else is_close).value


SPELLINGS = table_of(angle, hypot, ldexp, logaddexp2, logit, sinc, xlogy)
SPELLINGS |= table_of(special_entr, special_ndtr, special_xlog1py)
SPELLINGS |= {"round": _round, "isclose": _isclose}

"""The derivatives that are too long for their entries in _ops."""

import math
from collections.abc import Callable

import torch

from torch_elemwise._ir.terms import Term, polynomial, where

# Past this, every gate below is 0 or 1 in float64 too. Clamping to it keeps infinity times zero
# out of the derivatives.
_SATURATED = 1000
# The Bernoulli numbers of even index, from the second on.
BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)


def passed(g: Term, *_: Term) -> Term:
    return g


def given_slope(position: int) -> Callable[..., Term]:
    """The operand at `position`. Times a gradient of 0 it is 0, even where it is not finite."""

    def partial(g: Term, result: Term, *operands: Term | None) -> Term:
        slope = operands[position]
        return g * (0 if slope is None else where((g != 0) | slope.isfinite(), slope, 0))

    return partial


def unless(loses: Term, g: Term, x: Term, y: Term) -> Term:
    """The share of one operand of minimum or maximum. A tie is split."""
    return where(loses, 0, where(x == y, g * 0.5, g))


def clamp_value(g: Term, result: Term, x: Term, low: Term | None, high: Term | None) -> Term:
    g = g if low is None else where(x >= low, g, 0)
    return g if high is None else where(x <= high, g, 0)


def clamp_min(g: Term, result: Term, x: Term, low: Term, high: Term | None) -> Term:
    return where(x < low if high is None else (x < low) & (low <= high), g, 0)


def clamp_max(g: Term, result: Term, x: Term, low: Term | None, high: Term) -> Term:
    return where(x > high if low is None else (x > high) | (low > high), g, 0)


def open_clamp_value(g: Term, result: Term, x: Term, low: Term | None, high: Term | None) -> Term:
    g = g if low is None else where(x > low, g, 0)
    return g if high is None else where(x < high, g, 0)


def split_clamp_value(g: Term, result: Term, x: Term, low: Term, high: Term) -> Term:
    is_tie = ((x == low) | (x == high)) & (low < high)
    return where((x < low) | (x > high), 0, where(is_tie, g * 0.5, g))


def split_clamp_min(g: Term, result: Term, x: Term, low: Term, high: Term) -> Term:
    return where((x == low) & (low < high), g * 0.5, clamp_min(g, result, x, low, high))


def split_clamp_max(g: Term, result: Term, x: Term, low: Term, high: Term) -> Term:
    return where((x == high) & (low < high), g * 0.5, clamp_max(g, result, x, low, high))


def pow_base(g: Term, result: Term, x: Term, y: Term) -> Term:
    if y.nondifferentiable:
        return g * (y * x.pow(where(y == 0, 0, y - 1)))
    # Where the plain formula would meet 0 times infinity, in this or a higher derivative, the base
    # is replaced. Masking the result instead would lose the mixed derivative 1 / x at y = 0.
    vertical = (x == 0) & (y > 0) & (y != y.floor()) & ((y < 1) | (g == 0))
    level = (y == 0) & ~(x.reciprocal().abs() < math.inf)
    slope = y * where(vertical | level, 1, x).pow(y - 1)
    return g * where(vertical, where(g == 0, 0, g.constant(math.inf)), slope)


def pow_exponent(g: Term, result: Term, x: Term, y: Term) -> Term:
    if x.nondifferentiable:
        return g * where(x == 0, _at_zero(y), result * where(x == 0, 1, x).log())
    base = where((x == 0) & (y >= 0), 1, x)
    return g * (base.pow(y) * base.log())


def _at_zero(y: Term) -> Term:
    return where(y >= 0, 0, y.constant(-math.inf))


def silu(g: Term, result: Term, x: Term) -> Term:
    x = x.clamp(-_SATURATED, _SATURATED)
    gate = x.sigmoid()
    return g * gate * x.mul_add(1 - gate, 1)


def gelu(g: Term, result: Term, x: Term) -> Term:
    x = x.clamp(-_SATURATED, _SATURATED)
    scaled = x * math.sqrt(0.5)
    below = scaled.erf().mul_add(0.5, 0.5)
    density = (-scaled).mul_add(scaled, -math.log(2 * math.pi) / 2).exp()
    return g * x.mul_add(density, below)


def gelu_tanh(g: Term, result: Term, x: Term) -> Term:
    linear = 2 * math.sqrt(2 / math.pi)
    cubic = linear * 0.044715
    x = x.clamp(-_SATURATED, _SATURATED)
    square = x * x
    gate = (x * square.mul_add(cubic, linear)).sigmoid()
    return g * gate * (x * square.mul_add(3 * cubic, linear)).mul_add(1 - gate, 1)


def hardswish(g: Term, result: Term, x: Term) -> Term:
    return where(x <= -3, 0, g * where(x >= 3, 1, x.mul_add(1 / 3, 0.5)))


def mish(g: Term, result: Term, x: Term) -> Term:
    """With tanh(softplus(x)) = n / (n + 2). Past 20 the slope rounds to 1."""
    x = x.clamp(-_SATURATED, 20)
    e = x.exp()
    n = e.mul_add(e, e * 2)
    inverse = (n + 2).reciprocal()
    return g * ((x * 4 * e.mul_add(e, e)).mul_add(inverse, n) * inverse)


def over_squared_radius(numerator: Term, x: Term, y: Term) -> Term:
    """It is 0 at the origin."""
    square = x.mul_add(x, y * y)
    return numerator / where(square == 0, 1, square)


def copysign(g: Term, result: Term, x: Term, y: Term) -> Term:
    one = x.constant(1)
    return g * where(x == 0, 0, one.copysign(x) * one.copysign(y))


def trigamma(x: Term) -> Term:
    """The recurrence leads to where the asymptotic series holds. All of its terms are positive."""
    shift, count = (12, 8) if x.dtype == torch.float64 else (5, 4)
    a = where(x < 0, 1 - x, x)
    t = (a + shift).reciprocal()
    total = t * t.mul_add(t.mul_add(polynomial(t * t, BERNOULLI[:count]), 0.5), 1)
    for k in reversed(range(shift)):
        total = total + (a + k).pow(-2)
    gap = where(x < 0, x - x.round(), 0.5)
    return where(x < 0, (math.pi / (gap * math.pi).sin()).pow(2) - total, total)


def tangent_of_sum(t: Term, result: Term, x: Term) -> Term:
    """The operand lends its shape to a tangent that was broadcast."""
    return where(x.constant(True, torch.bool), t, x).sum()


def tangent_of_extreme(t: Term, result: Term, x: Term) -> Term:
    return where(x == result, t, 0).sum() / (x == result).to(x.dtype).sum()

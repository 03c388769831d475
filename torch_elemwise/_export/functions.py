"""The float functions that a network has no accurate layer for, made of those that it has.

None relies on a rounding error, so a runtime that contracts or reorders the steps does no harm.
"""

import math
from collections.abc import Callable

import torch

from torch_elemwise._ir.derivatives import BERNOULLI
from torch_elemwise._ir.terms import Term, polynomial, where

_GAMMA_SHIFT = 8  # Stirling's series holds from here on


def _by_precision(x: Term, for_float32: int, for_float64: int) -> int:
    return for_float64 if x.dtype == torch.float64 else for_float32


def copysign(x: Term, y: Term) -> Term:
    return where((y < 0) | (1 / y < 0), -x.abs(), x.abs())


def _odd(x: Term, of_magnitude: Term) -> Term:
    return where(x == 0, x, where(x < 0, -of_magnitude, of_magnitude))


def expm1(x: Term) -> Term:
    series = [1 / math.factorial(k + 1) for k in range(_by_precision(x, 11, 19))]
    return where(x.abs() < 1, x * polynomial(x, series), x.exp() - 1)


def log1p(x: Term) -> Term:
    """Near 0 it is 2 atanh(s), with s = x / (x + 2)."""
    s = x / (x + 2)
    series = [2 / (2 * k + 3) for k in range(_by_precision(x, 7, 16))]
    return where(x.abs() < 0.5, x - s * (x - s * s * polynomial(s * s, series)), (x + 1).log())


def _logarithm(base: int) -> Callable[[Term], Term]:
    def logarithm(x: Term) -> Term:
        result = x.log() * (1 / math.log(base))
        nearest = result.round()
        is_power = (x.constant(base).pow(nearest) == x) & ((result - nearest).abs() < 1e-4)
        return where(is_power, nearest, result)

    return logarithm


def _half_exp(a: Term, ordinary: Term) -> Term:
    """e^a / 2 where e^a may overflow, and elsewhere `ordinary`."""
    root = (a * 0.5).exp()
    return where(a > 80, root * 0.5 * root, ordinary)


def sinh(x: Term) -> Term:
    t = expm1(x.abs())
    return _odd(x, _half_exp(x.abs(), (t + t / (t + 1)) * 0.5))


def cosh(x: Term) -> Term:
    e = x.abs().exp()
    return _half_exp(x.abs(), e * 0.5 + 0.5 / e)


def _gaussian(x: Term) -> Term:
    """e^(-x^2), of which the larger part has an exact square."""
    high = (x * 64).floor() * (1 / 64)
    return (-high * high).exp() * ((high - x) * (high + x)).exp()


def _erfc_tail(x: Term) -> Term:
    """From 1/2 on: the trapezoidal rule on its integral, with the residue of the nearest pole."""
    step, count = _by_precision(x, 10, 7) / 16, _by_precision(x, 6, 14)
    x = where(x > 28, 28, x)
    square = x * x
    total = 0.5 / square
    terms = [math.exp(-((k * step) ** 2)) / (square + (k * step) ** 2) for k in range(count, 0, -1)]
    total = sum(terms[1:], terms[0]) + total
    residue = where(x < math.pi / step, 2 / ((x * (2 * math.pi / step)).exp() - 1), 0)
    return total * x * (2 * step / math.pi) * _gaussian(x) - residue


def erfc(x: Term) -> Term:
    return where(x < 0.5, 1 - x.erf(), _erfc_tail(x))


def erfinv(x: Term) -> Term:
    """Halley's method, from Winitzki's estimate."""
    a, scale = x.abs(), math.sqrt(math.pi) / 2
    w = -((1 - a) * (1 + a)).log()
    b = 2 / (math.pi * 0.147) - w * 0.5
    y = where(a < 0.1, a * scale, ((b * b + w / 0.147).sqrt() - b).sqrt())
    for _ in range(_by_precision(x, 2, 3)):
        excess = where(a < 0.55, y.erf() - a, 1 - a - _erfc_tail(y))
        step = excess * scale * (y * y).exp()
        y = y - step / (1 + y * step)
    return _odd(x, where(a == 1, math.inf, where(a < 1e-20, a * scale, y)))


def _positive_lgamma(a: Term) -> Term:
    """Below the shift, the recurrence leads to the Taylor series at 2."""
    n = a.round()
    t, powers = a - n, range(2, _by_precision(a, 13, 28))
    tails = torch.special.zeta(torch.tensor(powers, dtype=torch.float64, device="cpu"), 2).tolist()
    series = [0.42278433509846713, *[(-1) ** k * z / k for k, z in zip(powers, tails, strict=True)]]
    factors = [where(n > k, t + k, 1) for k in range(2, _GAMMA_SHIFT)]
    product = where(n == 0, a, math.prod(factors[1:], start=factors[0])).log()
    near = t * polynomial(t, series) + where(n == 0, -product, product) - where(n < 2, log1p(t), 0)
    stirling = [b / ((2 * k + 2) * (2 * k + 1)) for k, b in enumerate(BERNOULLI)]
    rest = polynomial(1 / (a * a), stirling) / a + (math.log(2 * math.pi) - 1) / 2
    return where(n <= _GAMMA_SHIFT, near, (a - 0.5) * (a.log() - 1) + rest)


def lgamma(x: Term) -> Term:
    a = x.abs()
    gap, positive = (a - a.round()).abs(), _positive_lgamma(a)
    reflected = -(((gap * math.pi).sin() * (1 / math.pi)).log() + a.log() + positive)
    return where(x < 0, where(gap > 0, reflected, math.inf), positive)


def digamma(x: Term) -> Term:
    a = where(x < 0, 1 - x, x)
    far = a + _GAMMA_SHIFT
    series = [b / (2 * k + 2) for k, b in enumerate(BERNOULLI)]
    total = 0.5 / far + polynomial(1 / (far * far), series) / (far * far)
    for k in reversed(range(1, _GAMMA_SHIFT)):
        total = total + 1 / (a + k)
    positive, angle = far.log() - total - 1 / a, (x - x.round()) * math.pi
    cotangent = where(angle == 0, math.nan, angle.cos() / angle.sin())
    return where(x < 0, positive - math.pi * cotangent, positive)


FUNCTIONS: dict[str, Callable[..., Term]] = {
    "copysign": copysign,
    "expm1": expm1,
    "log1p": log1p,
    "log2": _logarithm(2),
    "log10": _logarithm(10),
    "exp2": lambda x: x.constant(2).pow(x),
    "sinh": sinh,
    "cosh": cosh,
    "erfc": erfc,
    "erfinv": erfinv,
    "lgamma": lgamma,
    "digamma": digamma,
}

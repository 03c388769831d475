"""The float64 functions for which ONNX Runtime has no kernel."""

import math

import torch

from torch_elemwise._ir.terms import Term, where

_ERF_SATURATES = 5.93  # from here on, erf rounds to 1
_ERF_TERMS = 100
# The first two are short enough for exact products.
_PI_PARTS = (3.141592651605606, 1.9841871583270443e-09, 1.034036596358821e-18)


def _refined(rough: Term, sine: Term, cosine: Term) -> Term:
    """The angle of a sine and cosine, from a float32 estimate."""
    angle = rough.to(torch.float64)
    error = sine * angle.cos() - cosine * angle.sin()  # the sine of what is missing
    return angle + (error + error * error * error / 6)


def _other_side(x: Term) -> Term:
    return ((1 - x) * (1 + x)).sqrt()


def asin(x: Term) -> Term:
    return _refined(x.to(torch.float32).asin(), x, _other_side(x))


def acos(x: Term) -> Term:
    return _refined(x.to(torch.float32).acos(), _other_side(x), x)


def atan(x: Term) -> Term:
    bounded = where(x.abs() > 1e20, where(x < 0, -1e20, x.constant(1e20)), x)
    cosine = 1 / (bounded * bounded + 1).sqrt()
    return where(x.abs() < 1e-20, x, _refined(x.to(torch.float32).atan(), bounded * cosine, cosine))


def tan(x: Term) -> Term:
    """The runtime's cosine has only an absolute bound, so near its zeros a sine stands in."""
    turns = (x * (1 / math.pi) - 0.5).round() + 0.5
    gap = x - turns * _PI_PARTS[0] - turns * _PI_PARTS[1] - turns * _PI_PARTS[2]
    return where((gap.abs() < 0.5) & (x.abs() < 2**20), -gap.cos() / gap.sin(), x.sin() / x.cos())


def erf(x: Term) -> Term:
    """2 / sqrt(pi) * exp(-x^2) * x * sum((2 x^2)^n / (2n + 1)!!), in which nothing cancels."""
    square = x * x
    series = x.constant(0)
    for n in reversed(range(_ERF_TERMS)):
        series = series * square + 2**n / math.prod(range(1, 2 * n + 2, 2))
    value = x * (series * (-square).exp() * (2 / math.sqrt(math.pi)))
    is_high, is_low = (x > _ERF_SATURATES) | (value > 1), (x < -_ERF_SATURATES) | (value < -1)
    return where(is_high, 1, where(is_low, -1, value))


FUNCTIONS = {
    "asin": asin,
    "acos": acos,
    "atan": atan,
    "erf": erf,
    "tan": tan,
}

"""The statements that encode and decode floats of 8 and 4 bits, in exact arithmetic for export."""

import math

from torch_elemwise._ir.terms import Term, where

_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_POWERS = (64, 32, 16, 8, 4, 2, 1)


def encode_e2m1(x: Term) -> Term:
    size, code = x.abs(), x.constant(0)
    for above in range(1, len(_E2M1)):
        tie = (_E2M1[above - 1] + _E2M1[above]) / 2
        code = where(size > tie if above % 2 else size >= tie, x.constant(above), code)
    return where((x < 0) | (1 / x < 0), code + 8, code)


def decode_e2m1(code: Term) -> Term:
    is_negative = code >= 8
    rest = where(is_negative, code - 8, code)
    size = where(rest <= 4, rest / 2, where(rest == 7, 6, rest - 2))
    return size * where(is_negative, code.constant(-1), 1)


def encode_e8m0(x: Term) -> Term:
    """Halves the range of exponents seven times, on the side of 1 where `x` lies."""
    size = x.abs()
    is_small = size < 1
    rest, code = where(is_small, size * 2.0**127, size), where(is_small, x.constant(0), 127)
    for power in _POWERS:
        reaches = rest >= 2.0**power
        rest, code = where(reaches, rest * 2.0**-power, rest), where(reaches, code + power, code)
    return where(size < math.inf, code, 255)


def decode_e8m0(code: Term) -> Term:
    is_small = code < 127
    rest, size = (code - 127).abs(), code.constant(1)
    for power in _POWERS:
        reaches = rest >= power
        rest, size = (
            where(reaches, rest - power, rest),
            size * where(reaches, code.constant(2.0**power), 1),
        )
    return where(code == 255, math.nan, where(is_small, 1 / size, size))

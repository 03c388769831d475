"""The formulas of the block formats in terms, for flows and for export.

A *code* is a stored element, before any packing. Its *level* is the number that it stands for, less
the zero point. The real value is the level times the block's *unit*.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from torch_elemwise._ir.formats import Format
from torch_elemwise._ir.terms import Term, where

_FLOAT = torch.float32
_E4M3, _E8M0, _E2M1 = torch.float8_e4m3fn, torch.float8_e8m0fnu, torch.float4_e2m1fn_x2
# Midway between the largest value and the next that more exponent bits would give, and whether
# such a tie rounds down.
_LAST_TIES = {_E4M3: (464, True), torch.float8_e5m2: (61440, False), _E2M1: (7, False)}


class Scale(NamedTuple):
    value: Term  # in float32
    is_power_of_two: bool = False


class Formulas:
    def __init__(
        self,
        format: Format,
        zero_point: Term | None,
        tensor_scale: Term | None,
        call: Callable[..., Term],
    ) -> None:
        """`call` makes the op of a name, for those that are not every target's primitives."""
        self.format, self._call = format, call
        self._zero_point = None if zero_point is None else zero_point.to(_FLOAT)
        self._tensor_scale = None
        if tensor_scale is not None:
            wide = tensor_scale.to(_FLOAT)
            self._tensor_scale = where(wide < 2.0**-120, 2.0**-120, wide)

    def computed_scale(self, amax: Term) -> tuple[Scale, Term]:
        """Also gives it as it is stored, but with E8M0 as a byte."""
        format, is_finite = self.format, amax < math.inf
        if format.scale_dtype == _E8M0:
            code = self._call("encode_e8m0", amax) - math.floor(math.log2(format.largest))
            code = where(is_finite, where(code < 0, 0, code), 255)
            return Scale(self._call("decode_e8m0", code), True), code.to(torch.uint8)
        scale = amax / format.largest
        scale = scale if self._tensor_scale is None else scale / self._tensor_scale
        least = 2.0**-6 if format.has_tensor_scale else 2.0**-126
        scale = where(is_finite, where(scale < least, least, scale), math.nan)
        stored = scale.to(format.scale_dtype)
        return Scale(stored.to(_FLOAT)), stored

    def unit(self, scale: Scale) -> Term:
        return scale.value if self._tensor_scale is None else self._tensor_scale * scale.value

    def multiplier(self, scale: Scale) -> Term | None:
        """What takes the place of dividing by the unit, if anything does."""
        if self._tensor_scale is not None:
            return 1 / self._tensor_scale / scale.value
        return 1 / scale.value if scale.is_power_of_two or self.format.has_tensor_scale else None

    def scaled(self, x: Term, scale: Scale) -> Term:
        multiplier = self.multiplier(scale)
        return x / scale.value if multiplier is None else x * multiplier

    def codes(self, scaled: Term) -> Term:
        format = self.format
        if format.dtype == _E2M1:
            return self._call("encode_e2m1", scaled).to(torch.uint8)
        if format.dtype == _E4M3:
            return self._call("cast", scaled, format.dtype)
        if format.is_integer:
            scaled = scaled.round()
            if self._zero_point is not None:
                scaled = where(scaled == scaled, scaled, 0) + self._zero_point
        if format.dtype != torch.int8:  # whose cast saturates
            limits = map(scaled.constant, (format.least, format.largest))
            scaled = self._call("clamp", scaled, *limits)
        return self._call("cast", scaled, torch.int8 if format.is_integer else format.dtype)

    def levels(self, codes: Term) -> Term:
        numbers = codes.to(_FLOAT)
        if self.format.dtype == _E2M1:
            return self._call("decode_e2m1", numbers)
        return numbers if self._zero_point is None else numbers - self._zero_point

    def is_inside(self, scaled: Term) -> Term:
        """Whether a value, once rounded, lies within the range."""
        if self.format.is_integer:
            code = scaled.round() if self._zero_point is None else scaled.round() + self._zero_point
            return (code >= self.format.least) & (code <= self.format.largest)
        tie, rounds_down = _LAST_TIES[self.format.dtype]
        return scaled.abs() <= tie if rounds_down else scaled.abs() < tie

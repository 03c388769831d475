"""The formula of docs/reference/quantization.md in terms, for gradients and for export."""

from collections.abc import Mapping
from typing import Any

import torch

from torch_elemwise._ir.terms import Term, where


def limits_of(dtype: torch.dtype, options: Mapping[str, Any]) -> tuple[int, int]:
    widest = torch.iinfo(dtype)
    return options.get("quant_min", widest.min), options.get("quant_max", widest.max)


def _is_zero(zero_point: Term | None) -> bool:
    return zero_point is None or (zero_point.is_constant and zero_point.value == 0)


def _bounded(x: Term, low: int, high: int) -> Term:
    return where(x < low, low, where(x > high, high, x))


def scaled(x: Term, scale: Term) -> Term:
    return x.to(torch.float32) * (1 / scale.to(torch.float32))


def rounded(x: Term, rounding: str) -> Term:
    if rounding == "half_even":
        return x.round()
    # Adding the float just below 1/2 leaves the values just below a tie alone.
    size = (x.abs() + (0.5 - 2**-25)).floor()
    return where(x < 0, -size, size)


def centred(q: Term, zero_point: Term | None, exact: torch.dtype) -> Term:
    """A stored value less its zero point, which are subtracted in `exact`."""
    return q if zero_point is None or _is_zero(zero_point) else q.to(exact) - zero_point.to(exact)


def dequantize(q: Term, scale: Term, zero_point: Term | None) -> Term:
    """In float32."""
    exact = torch.float32 if q.dtype.itemsize < 4 or q.is_float else torch.int64
    return centred(q, zero_point, exact).to(torch.float32) * scale.to(torch.float32)


def quantize(
    x: Term,
    scale: Term,
    zero_point: Term | None,
    dtype: torch.dtype,
    limits: tuple[int, int],
    rounding: str,
) -> Term:
    level = scaled(x, scale)
    level = rounded(where(level == level, level, 0), rounding)
    if dtype == torch.int32:  # float32 cannot hold the sum
        level = _bounded(level, -(2**62), 2**62).to(torch.int64)
    if zero_point is not None and not _is_zero(zero_point):
        level = level + zero_point.to(level.dtype)
    return _bounded(level, *limits).to(dtype)

"""PyTorch's divisions and remainders.

Where the result jumps, it matters that PyTorch first rounds the operands to a common half.
"""

from typing import Any

import torch

from torch_elemwise._ir.table import compute_type
from torch_elemwise._spellings.speller import Speller, Spelling, Unfusable, is_tensor


def _is_scalar(value: Any) -> bool:
    return not (is_tensor(value) and value.has_dims)


def _rounded(op: Speller, value: Any, other: Any) -> Any:
    """Gives an operand the dtype that it has in common with the other, if that is a half."""
    if any(type(x) in (bool, int) and abs(x) <= 256 for x in (value, other)):
        return value  # nothing is promoted, and both halves hold such a number
    dtype = op.common_dtype(value, other)
    if dtype == compute_type(dtype) or (is_tensor(value) and value.dtype == dtype):
        return value
    # A cast refuses a number that is too large, and makes a tensor infinite.
    tensor = value if is_tensor(value) else op("cast", value, dtype=torch.float64)
    return op("cast", tensor, dtype=dtype)


def _quotients_operands(op: Speller, input: Any, other: Any) -> tuple[Any, Any]:
    """A scalar divisor is the one operand that PyTorch keeps in float32."""
    return _rounded(op, input, other), other if _is_scalar(other) else _rounded(op, other, input)


def _floor_divide(op: Speller, input: Any, other: Any) -> Any:
    return op("floor_divide", *_quotients_operands(op, input, other))


def _trunc_divide(op: Speller, input: Any, other: Any) -> Any:
    if op.common_dtype(input, other).is_floating_point:
        quotient = op("div", *_quotients_operands(op, input, other))
        return op("trunc", quotient if _is_scalar(other) else op.rounded(quotient))
    floored = op("floor_divide", input, other)
    inexact = op("logical_and", op("lt", floored, 0), op("remainder", input, other))
    return op("add", floored, inexact)


def _div(op: Speller, input: Any, other: Any, *, rounding_mode: str | None = None) -> Any:
    if rounding_mode is None:
        return op("div", input, other)
    if rounding_mode not in ("floor", "trunc"):
        raise Unfusable(f"rounding_mode is {rounding_mode!r}")
    return (_floor_divide if rounding_mode == "floor" else _trunc_divide)(op, input, other)


def _remainder(name: str) -> Spelling:
    return lambda op, input, other: op(name, _rounded(op, input, other), _rounded(op, other, input))


SPELLINGS: dict[str, Spelling] = {
    "div": _div,
    "floor_divide": _floor_divide,
    "remainder": _remainder("remainder"),
    "fmod": _remainder("fmod"),
}

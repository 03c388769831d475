"""PyTorch's activations that have parameters, or no op of their own."""

from typing import Any

from torch_elemwise._ir.table import compute_type
from torch_elemwise._ir.terms import Term, where
from torch_elemwise._spellings.pointwise.direct import checked_number, in_layout
from torch_elemwise._spellings.pointwise.formula import spelled, table_of
from torch_elemwise._spellings.speller import Speller, Unfusable, Value

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def _scaled_elu(input: Term, alpha: Term, scale: Term, input_scale: Term) -> Term:
    # The side that is not chosen must stay finite, or its gradient would be 0 times infinity.
    below = (where(input > 0, 0, input) * input_scale).expm1()
    return where(input > 0, input * scale, below * (alpha * scale))


def _elu(op: Speller, input: Any, alpha: Any = 1, scale: Any = 1, input_scale: Any = 1) -> Any:
    if alpha == scale == input_scale == 1:
        return op("elu", input)
    return spelled(_scaled_elu)(op, input, alpha, scale, input_scale)


def celu(input: Term, alpha: Any = 1) -> Term:
    return _scaled_elu(input, alpha, alpha.constant(1), 1 / alpha)


def _replaced_up_to(input: Term, threshold: Term, value: Term) -> Term:
    return where(input <= threshold, value, input)


def _threshold(op: Speller, input: Any, threshold: Any, value: Any, inplace: bool = False) -> Any:
    threshold = checked_number(op, threshold, compute_type(input.dtype))
    return spelled(_replaced_up_to)(op, input, threshold, checked_number(op, value, input.dtype))


def softshrink(input: Term, lambd: Any = 0.5) -> Term:
    return where(input.abs() <= lambd, 0, where(input < 0, input + lambd, input - lambd))


def shrunk(op: Speller, value: Value, input: Value, lambd: Any) -> Value:
    """`value`, or 0 where `input` is near 0. Like ATen's, this comparison rounds the bound."""
    return op("where", op("le", op("abs", input), lambd), 0, value)


def _hardshrink(op: Speller, input: Any, lambd: Any = 0.5) -> Any:
    return shrunk(op, input, input, lambd)


def _rrelu(
    op: Speller,
    input: Any,
    lower: Any = 1 / 8,
    upper: Any = 1 / 3,
    training: bool = False,
    generator: None = None,
) -> Any:
    if training:
        raise Unfusable("in training it draws a random slope for each negative element")
    return in_layout(op, spelled(_with_mean_slope)(op, input, lower, upper))


def _with_mean_slope(input: Term, lower: Term, upper: Term) -> Term:
    return _prelu_kernel(input, (lower + upper) / 2)


def _prelu_kernel(input: Term, weight: Term) -> Term:
    return where(input > 0, input, input * weight)


SPELLINGS = table_of(celu, softshrink, _prelu_kernel)
SPELLINGS |= {
    "elu": _elu,
    "selu": lambda op, input: _elu(op, input, _SELU_ALPHA, _SELU_SCALE),
    "threshold": _threshold,
    "hardshrink": _hardshrink,
    "rrelu": _rrelu,
}

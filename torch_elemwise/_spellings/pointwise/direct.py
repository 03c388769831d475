"""The spellings that are one of our ops, or a few, in whatever dtypes the operands have."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from torch_elemwise._ir.table import STEPS, compute_type
from torch_elemwise._runtime import torch_private
from torch_elemwise._spellings.speller import (
    Speller,
    Spelling,
    Unfusable,
    Value,
    is_tensor,
    may_be_float,
)


def _is_one(alpha: Any) -> bool:
    return isinstance(alpha, (int, float)) and alpha == 1


def _checked(op: Speller, value: Value, dtype: torch.dtype) -> Value:
    """Gives the value, and fails the call where PyTorch would not convert it to `dtype`."""
    wide = op("cast", value, dtype=torch.float64)
    if dtype.is_floating_point:
        fits = op("le", op("abs", wide), torch.finfo(dtype).max)
        fits = op("logical_or", fits, op("logical_not", op("isfinite", wide)))
    else:
        limits = torch.iinfo(dtype)
        # A negative integer may wrap to an unsigned one.
        least = limits.min if dtype.is_signed or value.dtype.is_floating_point else -limits.max
        fits = op("logical_and", op("ge", wide, least), op("lt", wide, limits.max + 1.0))
    return op("where", op("check_conversion", fits), value, value)


def _checked_for_float16(op: Speller, value: Any) -> Any:
    """Checks a number that varies, which under torch.compile only the program gets to see."""
    if not isinstance(value, Value) or is_tensor(value) or op.dtype != torch.float16:
        return value
    return op("cast", _checked(op, value, op.dtype), dtype=op.dtype)


def checked_number(op: Speller, value: Any, dtype: torch.dtype) -> Any:
    """Checks a number that PyTorch converts to `dtype`, or a 0-dim tensor that stands for one."""
    if not is_tensor(value):
        return _checked_for_float16(op, value) if dtype == torch.float16 else value
    fits = torch.promote_types(value.dtype, dtype) == dtype != torch.float16
    return value if fits or dtype in (torch.bool, value.dtype) else _checked(op, value, dtype)


def _factor(op: Speller, value: Any) -> Any:
    """Checks a factor such as `alpha`, which PyTorch converts to the compute type."""
    if not is_tensor(value) or op.dtype.is_floating_point:
        return value
    return checked_number(op, value, op.dtype)


def _add_product(op: Speller, input: Any, x: Any, y: Any) -> Any:
    """The first operand has most say in the strides, so the order may have to be PyTorch's."""
    return op("add_mul", input, x, y) if op.graph.follows_strides else op("mul_add", x, y, input)


def _add(op: Speller, input: Any, other: Any, *, alpha: Any = 1) -> Any:
    if _is_one(alpha):
        return op("add", input, other)
    return _add_product(op, input, other, _factor(op, alpha))


def _sub(op: Speller, input: Any, other: Any, *, alpha: Any = 1) -> Any:
    if isinstance(alpha, Value):
        return _add_product(op, input, op("neg", op.promoted(other)), _factor(op, alpha))
    return op("sub", input, other) if _is_one(alpha) else _add_product(op, input, other, -alpha)


def _gelu(op: Speller, input: Any, approximate: str = "none") -> Any:
    if approximate not in ("none", "tanh"):
        raise Unfusable(f"approximate is {approximate!r}")
    return op("gelu" if approximate == "none" else "gelu_tanh", input)


def in_layout(op: Speller, input: Any, memory_format: Any = torch.contiguous_format) -> Any:
    if memory_format == torch.channels_last:
        return op("channels_last", input)
    if memory_format == torch.contiguous_format:
        return op("contiguous", input) if op.graph.follows_strides else input
    if memory_format not in (None, torch.preserve_format):
        raise Unfusable(f"{memory_format} is not supported")
    return input


def _to(op: Speller, input: Any, *_: Any, memory_format: Any = None, **__: Any) -> Any:
    """The other arguments only choose the dtype, or name the device that the input is on."""
    return in_layout(op, op("cast", input, dtype=op.dtype), memory_format)


def _type(op: Speller, input: Any, dtype: Any, non_blocking: bool = False) -> Any:
    if not isinstance(dtype, torch.dtype):
        raise Unfusable("it is not given a dtype")
    return op("cast", input, dtype=dtype)


def _tensor(op: Speller, data: Any, *, dtype: Any = None) -> Any:
    return op("cast", op("detach", data) if is_tensor(data) else data, dtype=op.dtype)


@functools.cache
def _share_at_a_tie(function: Callable[..., Any], has_tensor_bounds: bool, *bounds: int) -> float:
    """Releases of PyTorch differ in how much of the gradient an operand gets at a bound."""
    with torch_private.unobserved(), torch.enable_grad():
        x = torch.zeros(1, requires_grad=True)
        others = [torch.full_like(x, y) if has_tensor_bounds else y for y in bounds]
        return torch_private.first_partial(function(x, *others), x)


def _clamp_below(min: torch.Tensor, input: torch.Tensor, max: torch.Tensor) -> torch.Tensor:
    """Some releases give `min` no gradient where it equals `max`."""
    return torch.clamp(input, min, max)


@functools.cache
def _ignores_distant_bounds() -> bool:
    """Older releases wrap a number that is outside the integers' dtype, or raise an error."""
    with torch_private.unobserved():
        return torch.zeros((), dtype=torch.uint8).clamp(min=-1).item() == 0


def _within(dtype: torch.dtype, low: Any, high: Any) -> tuple[Any, Any]:
    """The bounds of a clamp of integers."""
    if dtype == torch.bool or not _ignores_distant_bounds():
        return low, high
    limits = torch.iinfo(dtype)
    return (
        max(low, limits.min) if type(low) in (int, float) else low,
        min(high, limits.max) if type(high) in (int, float) else high,
    )


def clamp(op: Speller, input: Any, min: Any = None, max: Any = None) -> Any:
    if not op.dtype.is_floating_point:
        return op("clamp", input, *_within(op.dtype, min, max))
    share = _share_at_a_tie(torch.clamp, is_tensor(min) or is_tensor(max), 0, 1)
    name = {1: "clamp", 0.5: "clamp_split", 0: "clamp_open"}[share]
    if op.dtype != compute_type(op.dtype):  # the gradient is decided against the rounded bounds
        min, max = (_checked_for_float16(op, x) for x in (min, max))
        min, max = (None if x is None else op("cast", x, dtype=op.dtype) for x in (min, max))
    if name == "clamp_split" and (min is None or max is None):
        return op("minimum", input, max) if min is None else op("maximum", input, min)
    if is_tensor(min) and is_tensor(max) and not _share_at_a_tie(_clamp_below, True, -1, 0):
        # A needless cast would hold the result to this dtype under a later autocast.
        min, max = (x if x.dtype == op.dtype else op("cast", x, dtype=op.dtype) for x in (min, max))
        min = op("where", op("eq", min, max), op("detach", min), min)
    return op(name, input, min, max)


def _hardtanh(
    op: Speller, input: Any, min_val: Any = -1, max_val: Any = 1, inplace: bool = False
) -> Any:
    if input.dtype.is_floating_point:
        return op("clamp_open", input, min_val, max_val)
    bounds = [checked_number(op, x, input.dtype) for x in _within(input.dtype, min_val, max_val)]
    return op("clamp", input, *[op("cast", x, dtype=input.dtype) for x in bounds])


def _hardsigmoid(op: Speller, input: Any, inplace: bool = False) -> Any:
    return op("div", op("add", op("clamp_open", input, -3, 3), 3), 6)


def _masked_fill(op: Speller, input: Any, mask: Any, value: Any) -> Any:
    value = checked_number(op, value, input.dtype)
    if not (input.dtype.is_floating_point and (input.has_dims or not is_tensor(value))):
        value = op("cast", value, dtype=input.dtype)
    return in_layout(op, op("where", mask, value, input))


def _is_infinity(infinity: float) -> Spelling:
    return lambda op, input: (
        op("eq", input, infinity) if input.dtype.is_floating_point else op("isinf", input)
    )


def _signbit(op: Speller, input: Any) -> Any:
    return op("lt", op("copysign", 1, input) if input.dtype.is_floating_point else input, 0)


def _ignoring_nan(name: str, comparison: str) -> Spelling:
    def spelling(op: Speller, input: Any, other: Any) -> Any:
        if not op.dtype.is_floating_point:
            return op(name, input, other)
        if _share_at_a_tie(torch.fmax, True, 0) == 0.5:
            first = op("where", op("isnan", input), other, input)
            return op(name, first, op("where", op("isnan", other), input, other))
        is_first = op("logical_or", op(comparison, input, other), op("isnan", other))
        return op("where", is_first, input, other)

    return spelling


def _heaviside(op: Speller, input: Any, values: Any) -> Any:
    return op("where", op("eq", input, 0), values, op("gt", input, 0))


def _nan_to_num(
    op: Speller, input: Any, nan: Any = None, posinf: Any = None, neginf: Any = None
) -> Any:
    if not op.dtype.is_floating_point:
        return op("cast", input, dtype=op.dtype)
    value = op("where", op("isnan", input), 0 if nan is None else nan, input)
    # A comparison rounds to the dtype, so a bound that is too large for it is replaced in turn.
    may_be_half = op.may_be_autocast and op.dtype == torch.float32
    dtypes = (op.dtype, torch.bfloat16, torch.float16) if may_be_half else (op.dtype,)
    for sign, given in ((1, posinf), (-1, neginf)):
        tested = input
        for bound in [sign * torch.finfo(x).max for x in dtypes] if given is None else [given]:
            value = tested = op("where", op("eq", tested, sign * math.inf), bound, value)
    return value


def _pow(op: Speller, input: Any, exponent: Any) -> Any:
    power = op("pow", input, exponent)
    return power if is_tensor(input) else in_layout(op, power)


def _float_power(op: Speller, input: Any, exponent: Any) -> Any:
    wide = (op("cast", x, dtype=torch.float64) if is_tensor(x) else x for x in (input, exponent))
    return _pow(op, *wide)


def _log_sigmoid(op: Speller, input: Any) -> Any:
    return in_layout(op, op("logsigmoid", input)) if op.is_on_cpu else op("logsigmoid", input)


def _full_like(
    op: Speller,
    input: Any,
    fill_value: Any,
    *,
    dtype: torch.dtype | None = None,
    memory_format: Any = None,
    **others: Any,
) -> Any:
    if named := [key for key, value in others.items() if value not in (None, False, torch.strided)]:
        raise Unfusable(f"with {named[0]}= it is not among the ops that can be fused")
    # The input lends only its shape.
    dtype = dtype or input.dtype
    fill = op("cast", checked_number(op, fill_value, dtype), dtype=dtype)
    return in_layout(op, op("where", op("logical_not", input), fill, fill), memory_format)


def _leaky_relu(op: Speller, input: Any, negative_slope: Any = 0.01, inplace: bool = False) -> Any:
    return op("where", op("gt", input, 0), input, op("mul", input, negative_slope))


def _softplus(op: Speller, input: Any, beta: Any = 1, threshold: Any = 20) -> Any:
    # Past PyTorch's own threshold, the function is x to within 1e-10.
    if _is_one(beta) and isinstance(threshold, (int, float)) and threshold >= 20:
        return op("softplus", input)
    scaled = op("mul", input, beta)
    return op("where", op("gt", scaled, threshold), input, op("div", op("softplus", scaled), beta))


def _addcmul(op: Speller, input: Any, tensor1: Any, tensor2: Any, *, value: Any = 1) -> Any:
    is_of_integers = op.expected is not None and not op.expected.is_floating_point
    if is_of_integers and may_be_float(value) and not (_is_one(value) or is_tensor(value)):
        raise Unfusable("PyTorch would truncate its value to an integer")
    scaled = tensor1 if _is_one(value) else op("mul", op.promoted(tensor1), _factor(op, value))
    return _add_product(op, input, scaled, tensor2)


def _addcdiv(op: Speller, input: Any, tensor1: Any, tensor2: Any, *, value: Any = 1) -> Any:
    scaled = op.promoted(tensor1) if _is_one(value) else op("mul", op.promoted(tensor1), value)
    return op("add", input, op("div", scaled, tensor2))


def _lerp(op: Speller, input: Any, end: Any, weight: Any) -> Any:
    """From whichever end is nearer, so that the weights 0 and 1 give the ends exactly."""
    if not input.dtype.is_floating_point:  # a 0-dim weight promotes it
        input, end = op.promoted(input), op.promoted(end)
    difference, given = op("sub", end, input), weight
    if not isinstance(weight, Value) and abs(weight) < 0.5:
        return _add_product(op, input, difference, weight)
    if not is_tensor(weight):
        weight = op("cast", weight, dtype=compute_type(op.dtype))
    is_near = op("lt", op("abs", weight), 0.5)
    factor = op("where", is_near, weight, op("sub", weight, 1))
    value = _add_product(op, op("where", is_near, input, end), difference, factor)
    if op.graph.follows_strides and is_tensor(given):
        return op.like_a_sum(value, input, end, given)
    return value if value.dtype == op.dtype else op("cast", value, dtype=op.dtype)


def _copy(op: Speller, input: Any, src: Any, non_blocking: bool = False) -> Any:
    # The input lends its shape, and gets a gradient of 0.
    return op("where", True, op("cast", src, dtype=input.dtype), input)


def _of_two_tensors(name: str) -> Spelling:
    def spelling(op: Speller, input: Any, other: Any = None) -> Any:
        if not is_tensor(other):
            raise Unfusable("it is a reduction")
        return op(name, input, other)

    return spelling


def _same_as(name: str) -> Spelling:
    if name in ("relu", "silu", "hardswish"):
        return lambda op, input, inplace=False: op(name, input)
    if STEPS[name].arity == 1:
        return lambda op, input: op(name, input)
    return lambda op, input, other: op(name, input, other)


def _cast_to(dtype: torch.dtype) -> Spelling:
    return lambda op, input: op("cast", input, dtype=dtype)


_FAMILIES = ("arithmetic", "comparison", "logic", "unary", "activation", "function", "test", "bits")
SPELLINGS: dict[str, Spelling] = {
    name: _same_as(name)
    for name, op in STEPS.items()
    if op.family in _FAMILIES and name not in ("logsigmoid", "with_slopes")
}
SPELLINGS |= {
    "add": _add,
    "sub": _sub,
    "rsub": lambda op, input, other, alpha=1: _sub(op, other, input, alpha=alpha),
    "pow": _pow,
    "square": lambda op, input: op("pow", input, 2),
    "addcmul": _addcmul,
    "addcdiv": _addcdiv,
    "lerp": _lerp,
    "copy": _copy,
    "fill": lambda op, input, value: _copy(op, input, _checked_for_float16(op, value)),
    "zero": lambda op, input: _copy(op, input, 0),
    "log_sigmoid": _log_sigmoid,
    "float_power": _float_power,
    "frac": lambda op, input: op("sub", input, op("trunc", input)),
    "deg2rad": lambda op, input: op("mul", input, math.pi / 180),
    "rad2deg": lambda op, input: op("mul", input, 180 / math.pi),
    "fmin": _ignoring_nan("minimum", "le"),
    "fmax": _ignoring_nan("maximum", "ge"),
    "heaviside": _heaviside,
    "nan_to_num": _nan_to_num,
    "signbit": _signbit,
    "min": _of_two_tensors("minimum"),
    "max": _of_two_tensors("maximum"),
    "clamp": clamp,
    "clamp_min": lambda op, input, min: clamp(op, input, min=min),
    "clamp_max": lambda op, input, max: clamp(op, input, max=max),
    "gelu": _gelu,
    "hardtanh": _hardtanh,
    "relu6": lambda op, input, inplace=False: _hardtanh(op, input, 0, 6),
    "hardsigmoid": _hardsigmoid,
    "leaky_relu": _leaky_relu,
    "softplus": _softplus,
    "where": lambda op, condition, input, other: op("where", condition, input, other),
    "where_else": lambda op, input, condition, other: op("where", condition, input, other),
    "masked_fill": _masked_fill,
    "isposinf": _is_infinity(math.inf),
    "isneginf": _is_infinity(-math.inf),
    "isreal": lambda op, input: op("logical_or", input, True),
    "full_like": _full_like,
    "zeros_like": lambda op, input, **options: _full_like(op, input, 0, **options),
    "ones_like": lambda op, input, **options: _full_like(op, input, 1, **options),
    "to": _to,
    "type": _type,
    "tensor": _tensor,
    "clone": lambda op, input, *, memory_format=None: _to(op, input, memory_format=memory_format),
    "contiguous": in_layout,
    "detach": lambda op, input: op("detach", input),
    "positive": lambda op, input: input,
    "cpu": lambda op, input: input,
}
CASTS = {
    "bool": torch.bool,
    "byte": torch.uint8,
    "char": torch.int8,
    "short": torch.int16,
    "int": torch.int32,
    "long": torch.int64,
    "half": torch.float16,
    "bfloat16": torch.bfloat16,
    "float": torch.float32,
    "double": torch.float64,
}
SPELLINGS |= {name: _cast_to(dtype) for name, dtype in CASTS.items()}

"""What PyTorch's functions, tensor methods and ATen ops come to in our ops.

They share their names and arguments, so one table serves te.fuse and te.optimize. An entry gets a
Speller, which makes one of our ops, and then the call's arguments.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from torch_elemwise._ir.speller import Speller, Value, is_tensor
from torch_elemwise._ir.table import OPS, compute_type
from torch_elemwise._runtime import torch_private

Spelling = Callable[..., Any]
_WIDENED = {"acos", "arccos", "asin", "arcsin", "exp", "log", "softplus", "rsqrt"}
_WIDENED |= {"pow", "rpow", "square", "reciprocal", "rdiv", "rtruediv"}


def is_widened_by_autocast(name: str) -> bool:
    """Whether CUDA's autocast runs a spelling in float32. The CPU's changes none of them."""
    return name.removeprefix("__").removesuffix("__") in _WIDENED


class Unfusable(NotImplementedError):
    """This form of a known op has no match among ours."""


def _is_one(alpha: Any) -> bool:
    return isinstance(alpha, (int, float)) and alpha == 1


def _add_product(op: Speller, input: Any, x: Any, y: Any) -> Any:
    """The first operand has most say in the strides, so the order may have to be PyTorch's."""
    return op("add_mul", input, x, y) if op.graph.follows_strides else op("mul_add", x, y, input)


def _add(op: Speller, input: Any, other: Any, *, alpha: Any = 1) -> Any:
    return op("add", input, other) if _is_one(alpha) else _add_product(op, input, other, alpha)


def _sub(op: Speller, input: Any, other: Any, *, alpha: Any = 1) -> Any:
    if isinstance(alpha, Value):
        return _add_product(op, input, op("neg", op.promoted(other)), alpha)
    return op("sub", input, other) if _is_one(alpha) else _add_product(op, input, other, -alpha)


def _div(op: Speller, input: Any, other: Any, *, rounding_mode: str | None = None) -> Any:
    if rounding_mode is None:
        return op("div", input, other)
    if rounding_mode == "floor":
        return op("floor_divide", input, other)
    if rounding_mode != "trunc":
        raise Unfusable(f"rounding_mode is {rounding_mode!r}")
    floored = op("floor_divide", input, other)
    if floored.dtype.is_floating_point:
        return _trunc(op, op("div", input, other))
    inexact = op("logical_and", op("lt", floored, 0), op("remainder", input, other))
    return op("add", floored, inexact)


def _trunc(op: Speller, input: Any) -> Any:
    return op("where", op("lt", input, 0), op("ceil", input), op("floor", input))


def _gelu(op: Speller, input: Any, approximate: str = "none") -> Any:
    if approximate not in ("none", "tanh"):
        raise Unfusable(f"approximate is {approximate!r}")
    return op("gelu" if approximate == "none" else "gelu_tanh", input)


def _contiguous(op: Speller, input: Any, memory_format: Any = torch.contiguous_format) -> Any:
    if memory_format == torch.channels_last:
        return op("channels_last", input)
    if memory_format == torch.contiguous_format:
        return op("contiguous", input) if op.graph.follows_strides else input
    if memory_format not in (None, torch.preserve_format):
        raise Unfusable(f"{memory_format} is not supported")
    return input


def _to(op: Speller, input: Any, *_: Any, memory_format: Any = None, **__: Any) -> Any:
    """The other arguments only choose the dtype, or name the device that the input is on."""
    return _contiguous(op, op("cast", input, dtype=op.dtype), memory_format)


def _type(op: Speller, input: Any, dtype: Any, non_blocking: bool = False) -> Any:
    if not isinstance(dtype, torch.dtype):
        raise Unfusable("it is not given a dtype")
    return op("cast", input, dtype=dtype)


def _tensor(op: Speller, data: Any, *, dtype: Any = None) -> Any:
    return op("cast", op("detach", data) if is_tensor(data) else data, dtype=op.dtype)


@functools.cache
def _clamp_like_pytorchs(has_tensor_bounds: bool) -> str:
    """Releases of PyTorch differ in how much of the gradient an operand gets at a bound."""
    with torch_private.unobserved(), torch.enable_grad():
        x = torch.zeros(1, requires_grad=True)
        result = x.clamp(torch.zeros(1), torch.ones(1)) if has_tensor_bounds else x.clamp(0, 1)
        share = torch_private.first_partial(result)
    return {1: "clamp", 0.5: "clamp_split", 0: "clamp_open"}[share]


def _clamp(op: Speller, input: Any, min: Any = None, max: Any = None) -> Any:
    if not op.dtype.is_floating_point:
        return op("clamp", input, min, max)
    name = _clamp_like_pytorchs(is_tensor(min) or is_tensor(max))
    if op.dtype != compute_type(op.dtype):  # the gradient is decided against the rounded bounds
        min, max = (None if x is None else op("cast", x, dtype=op.dtype) for x in (min, max))
    if name == "clamp_split" and (min is None or max is None):
        return op("minimum", input, max) if min is None else op("maximum", input, min)
    return op(name, input, min, max)


def _hardtanh(
    op: Speller, input: Any, min_val: Any = -1, max_val: Any = 1, inplace: bool = False
) -> Any:
    if input.dtype.is_floating_point:
        return op("clamp_open", input, min_val, max_val)
    return op("clamp", input, *[op("cast", x, dtype=input.dtype) for x in (min_val, max_val)])


def _hardsigmoid(op: Speller, input: Any, inplace: bool = False) -> Any:
    return op("div", op("add", op("clamp_open", input, -3, 3), 3), 6)


def _masked_fill(op: Speller, input: Any, mask: Any, value: Any) -> Any:
    if not (input.dtype.is_floating_point and (input.has_dims or not is_tensor(value))):
        value = op("cast", value, dtype=input.dtype)
    return _contiguous(op, op("where", mask, value, input))


def _isinf(op: Speller, input: Any) -> Any:
    return (
        op("eq", op("abs", input), math.inf)
        if input.dtype.is_floating_point
        else op("ne", input, input)
    )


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
    fill = op("cast", fill_value, dtype=dtype or input.dtype)
    return _contiguous(op, op("where", op("logical_not", input), fill, fill), memory_format)


def _leaky_relu(op: Speller, input: Any, negative_slope: Any = 0.01, inplace: bool = False) -> Any:
    return op("where", op("gt", input, 0), input, op("mul", input, negative_slope))


def _softplus(op: Speller, input: Any, beta: Any = 1, threshold: Any = 20) -> Any:
    # Past PyTorch's own threshold, the function is x to within 1e-10.
    if _is_one(beta) and isinstance(threshold, (int, float)) and threshold >= 20:
        return op("softplus", input)
    scaled = op("mul", input, beta)
    return op("where", op("gt", scaled, threshold), input, op("div", op("softplus", scaled), beta))


def _addcmul(op: Speller, input: Any, tensor1: Any, tensor2: Any, *, value: Any = 1) -> Any:
    scaled = tensor1 if _is_one(value) else op("mul", op.promoted(tensor1), value)
    return _add_product(op, input, scaled, tensor2)


def _addcdiv(op: Speller, input: Any, tensor1: Any, tensor2: Any, *, value: Any = 1) -> Any:
    scaled = op.promoted(tensor1) if _is_one(value) else op("mul", op.promoted(tensor1), value)
    return op("add", input, op("div", scaled, tensor2))


def _lerp(op: Speller, input: Any, end: Any, weight: Any) -> Any:
    """From whichever end is nearer, so that the weights 0 and 1 give the ends exactly."""
    difference = op("sub", end, input)
    if not isinstance(weight, Value) and abs(weight) < 0.5:
        return _add_product(op, input, difference, weight)
    if not is_tensor(weight):
        weight = op("cast", weight, dtype=compute_type(op.dtype))
    is_near = op("lt", op("abs", weight), 0.5)
    factor = op("where", is_near, weight, op("sub", weight, 1))
    value = _add_product(op, op("where", is_near, input, end), difference, factor)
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


def _on_bools(name: str) -> Spelling:
    def spelling(op: Speller, input: Any, other: Any = None) -> Any:
        operands = (input, other)[: OPS[name].arity]
        if not all(isinstance(x, bool) or getattr(x, "dtype", 0) == torch.bool for x in operands):
            raise Unfusable("bitwise ops fuse only on bool")
        return op(name, *operands)

    return spelling


def _same_as(name: str) -> Spelling:
    if name in ("relu", "silu", "hardswish"):
        return lambda op, input, inplace=False: op(name, input)
    if OPS[name].arity == 1:
        return lambda op, input: op(name, input)
    return lambda op, input, other: op(name, input, other)


def _cast_to(dtype: torch.dtype) -> Spelling:
    return lambda op, input: op("cast", input, dtype=dtype)


def _reflected(spelling: Spelling) -> Spelling:
    return lambda op, input, other, **options: spelling(op, other, input, **options)


SPELLINGS: dict[str, Spelling] = {
    name: _same_as(name)
    for name, op in OPS.items()
    if op.family in ("arithmetic", "comparison", "logic", "unary", "activation")
}
SPELLINGS |= {
    "add": _add,
    "sub": _sub,
    "rsub": lambda op, input, other, alpha=1: _sub(op, other, input, alpha=alpha),
    "div": _div,
    "pow": lambda op, input, exponent: op("pow", input, exponent),
    "square": lambda op, input: op("pow", input, 2),
    "addcmul": _addcmul,
    "addcdiv": _addcdiv,
    "lerp": _lerp,
    "copy": _copy,
    "fill": lambda op, input, value: _copy(op, input, value),
    "zero": lambda op, input: _copy(op, input, 0),
    "trunc": _trunc,
    "min": _of_two_tensors("minimum"),
    "max": _of_two_tensors("maximum"),
    "clamp": _clamp,
    "clamp_min": lambda op, input, min: _clamp(op, input, min=min),
    "clamp_max": lambda op, input, max: _clamp(op, input, max=max),
    "gelu": _gelu,
    "hardtanh": _hardtanh,
    "relu6": lambda op, input, inplace=False: _hardtanh(op, input, 0, 6),
    "hardsigmoid": _hardsigmoid,
    "leaky_relu": _leaky_relu,
    "softplus": _softplus,
    "where": lambda op, condition, input, other: op("where", condition, input, other),
    "where_else": lambda op, input, condition, other: op("where", condition, input, other),
    "masked_fill": _masked_fill,
    "isnan": lambda op, input: op("ne", input, input),
    "isinf": _isinf,
    "full_like": _full_like,
    "zeros_like": lambda op, input, **options: _full_like(op, input, 0, **options),
    "ones_like": lambda op, input, **options: _full_like(op, input, 1, **options),
    "to": _to,
    "type": _type,
    "tensor": _tensor,
    "clone": lambda op, input, *, memory_format=None: _to(op, input, memory_format=memory_format),
    "contiguous": _contiguous,
    "detach": lambda op, input: op("detach", input),
    "positive": lambda op, input: input,
    "cpu": lambda op, input: input,
}
SPELLINGS |= {f"bitwise_{x}": _on_bools(f"logical_{x}") for x in ("and", "or", "xor", "not")}
SPELLINGS |= {
    name: _cast_to(dtype)
    for name, dtype in {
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
    }.items()
}

# Python's binary operators, by their names without underscores.
_OPERATORS = {
    "add": "add",
    "sub": "sub",
    "mul": "mul",
    "truediv": "div",
    "div": "div",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "pow": "pow",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
}
_ALIASES = {
    "absolute": "abs",
    "arccos": "acos",
    "arcsin": "asin",
    "clip": "clamp",
    "divide": "div",
    "fix": "trunc",
    "greater": "gt",
    "greater_equal": "ge",
    "less": "lt",
    "less_equal": "le",
    "multiply": "mul",
    "negative": "neg",
    "not_equal": "ne",
    "special_erf": "erf",
    "special_expit": "sigmoid",
    "subtract": "sub",
    "true_divide": "div",
    "as_tensor": "to",
    "type_as": "to",
}
SPELLINGS |= {alias: SPELLINGS[name] for alias, name in _ALIASES.items()}
# Apart from the others, or torch.rand would pass for the reflected `&`.
_DUNDERS = {name: SPELLINGS[name] for name in ("gt", "ge", "lt", "le", "eq", "ne", "neg", "abs")}
_DUNDERS |= {"invert": SPELLINGS["bitwise_not"], "pos": SPELLINGS["positive"]}
for _operator, _name in _OPERATORS.items():
    _DUNDERS[_operator] = _DUNDERS[f"i{_operator}"] = SPELLINGS[_name]
    _DUNDERS[f"r{_operator}"] = _reflected(SPELLINGS[_name])


def look_up(name: str) -> tuple[Spelling | None, bool]:
    """The entry for a function, method or ATen op of this name, and whether it works in place."""
    if name == "detach_":  # it changes a tensor's history, and not its values
        return None, True
    if not name.startswith("__"):
        return SPELLINGS.get(name.removesuffix("_")), name.endswith("_")
    name = name.strip("_")
    return _DUNDERS.get(name), name.startswith("i") and name[1:] in _OPERATORS

"""What PyTorch's functions, tensor methods and ATen ops come to in our ops.

They share their names and arguments, so one table serves te.fuse and te.optimize. An entry gets
`op`, which makes one of our ops, and then the call's arguments. Values have a `dtype`.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

from torch_elemwise._ir.table import OPS

Make = Callable[..., Any]
Spelling = Callable[..., Any]


class Unfusable(NotImplementedError):
    """This form of a known op has no match among ours."""


def _is_one(alpha: Any) -> bool:
    return isinstance(alpha, (int, float)) and alpha == 1


def _add(op: Make, input: Any, other: Any, *, alpha: Any = 1) -> Any:
    return op("add", input, other) if _is_one(alpha) else op("mul_add", other, alpha, input)


def _sub(op: Make, input: Any, other: Any, *, alpha: Any = 1) -> Any:
    return op("sub", input, other) if _is_one(alpha) else op("mul_add", other, -alpha, input)


def _div(op: Make, input: Any, other: Any, *, rounding_mode: str | None = None) -> Any:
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


def _trunc(op: Make, input: Any) -> Any:
    return op("where", op("lt", input, 0), op("ceil", input), op("floor", input))


def _gelu(op: Make, input: Any, approximate: str = "none") -> Any:
    if approximate not in ("none", "tanh"):
        raise Unfusable(f"approximate is {approximate!r}")
    return op("gelu" if approximate == "none" else "gelu_tanh", input)


def _to(op: Make, input: Any, dtype: Any = None, *_: bool, **options: Any) -> Any:
    dtype = getattr(dtype, "dtype", dtype)  # a tensor stands for its dtype
    if not isinstance(dtype, torch.dtype) or options.get("device") is not None:
        raise Unfusable("only the dtype can change")
    return op("cast", input, dtype=dtype)


def _masked_fill(op: Make, input: Any, mask: Any, value: Any) -> Any:
    return op("where", mask, op("cast", value, dtype=input.dtype), input)


def _full_like(op: Make, input: Any, fill_value: Any, *, dtype: torch.dtype | None = None) -> Any:
    # The input lends only its shape.
    fill = op("cast", fill_value, dtype=dtype or input.dtype)
    return op("where", op("logical_not", input), fill, fill)


def _leaky_relu(op: Make, input: Any, negative_slope: Any = 0.01) -> Any:
    return op("where", op("gt", input, 0), input, op("mul", input, negative_slope))


def _softplus(op: Make, input: Any, beta: Any = 1, threshold: Any = 20) -> Any:
    # Past PyTorch's own threshold, the function is x to within 1e-10.
    if _is_one(beta) and isinstance(threshold, (int, float)) and threshold >= 20:
        return op("softplus", input)
    scaled = op("mul", input, beta)
    return op("where", op("gt", scaled, threshold), input, op("div", op("softplus", scaled), beta))


def _addcmul(op: Make, input: Any, tensor1: Any, tensor2: Any, *, value: Any = 1) -> Any:
    return op("mul_add", tensor1 if _is_one(value) else op("mul", tensor1, value), tensor2, input)


def _of_two_tensors(name: str) -> Spelling:
    def spelling(op: Make, input: Any, other: Any = None) -> Any:
        if other is None or isinstance(other, int):
            raise Unfusable("it is a reduction")
        return op(name, input, other)

    return spelling


def _on_bools(name: str) -> Spelling:
    def spelling(op: Make, input: Any, other: Any = None) -> Any:
        operands = (input, other)[: OPS[name].arity]
        if not all(isinstance(x, bool) or getattr(x, "dtype", 0) == torch.bool for x in operands):
            raise Unfusable("bitwise ops fuse only on bool")
        return op(name, *operands)

    return spelling


def _same_as(name: str) -> Spelling:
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
    "trunc": _trunc,
    "min": _of_two_tensors("minimum"),
    "max": _of_two_tensors("maximum"),
    "clamp": lambda op, input, min=None, max=None: op("clamp", input, min, max),
    "clamp_min": lambda op, input, min: op("maximum", input, min),
    "clamp_max": lambda op, input, max: op("minimum", input, max),
    "gelu": _gelu,
    "hardtanh": lambda op, input, min_val=-1, max_val=1: op("clamp", input, min_val, max_val),
    "relu6": lambda op, input: op("clamp", input, 0, 6),
    "hardsigmoid": lambda op, input: op("div", op("clamp", op("add", input, 3), 0, 6), 6),
    "leaky_relu": _leaky_relu,
    "softplus": _softplus,
    "where": lambda op, condition, input, other: op("where", condition, input, other),
    "masked_fill": _masked_fill,
    "isnan": lambda op, input: op("ne", input, input),
    "isinf": lambda op, input: op("eq", op("abs", input), math.inf),
    "full_like": _full_like,
    "zeros_like": lambda op, input, **options: _full_like(op, input, 0, **options),
    "ones_like": lambda op, input, **options: _full_like(op, input, 1, **options),
    "to": _to,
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
OPERATORS = {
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
    "invert": "bitwise_not",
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
    "type": "to",
    "type_as": "to",
}
SPELLINGS |= {alias: SPELLINGS[name] for alias, name in (OPERATORS | _ALIASES).items()}
SPELLINGS = {f"r{x}": _reflected(SPELLINGS[name]) for x, name in OPERATORS.items()} | SPELLINGS


def look_up(name: str) -> tuple[Spelling | None, bool]:
    """The entry for a function, method or ATen op of this name, and whether it works in place."""
    if not name.startswith("__"):
        return SPELLINGS.get(name.removesuffix("_")), name.endswith("_")
    name = name.strip("_")
    in_place = name.startswith("i") and name[1:] in OPERATORS
    return SPELLINGS.get(name[1:] if in_place else name), in_place

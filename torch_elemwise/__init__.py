"""Fast, exact elementwise, triangle and quantized ops, also registered as torch.ops.elemwise."""

import typing as _typing

from torch_elemwise import _registration
from torch_elemwise._elementwise import (
    abs,
    acos,
    add,
    add_hardswish,
    add_relu,
    add_sigmoid,
    add_tanh,
    asin,
    cast,
    ceil,
    clamp,
    cos,
    div,
    eq,
    erf,
    exp,
    floor,
    floor_divide,
    ge,
    gelu,
    gelu_tanh,
    gt,
    hardswish,
    le,
    log,
    logical_and,
    logical_not,
    logical_or,
    logical_xor,
    lt,
    maximum,
    minimum,
    mul,
    mul_add,
    ne,
    neg,
    pow,
    reciprocal,
    relu,
    remainder,
    round,
    rsqrt,
    sigmoid,
    silu,
    sin,
    sqrt,
    sub,
    tanh,
    where,
)
from torch_elemwise._fusion.function import fuse
from torch_elemwise._lowering.decompose import decompose
from torch_elemwise._operations import (
    ElementWiseOperation,
    elementwise_binary,
    floordiv,
    op_and,
    op_or,
    op_xor,
)
from torch_elemwise._optimize.entry import optimize
from torch_elemwise._quantized import QUANTIZED_FORMS as _QUANTIZED_FORMS
from torch_elemwise._quantized import dequantize, fake_quantize, quantize
from torch_elemwise._tensorrt.report import tensorrt_support
from torch_elemwise._triangle import tril, trilu, triu

__all__ = [
    "ElementWiseOperation",
    "abs",
    "acos",
    "add",
    "add_hardswish",
    "add_relu",
    "add_sigmoid",
    "add_tanh",
    "asin",
    "cast",
    "ceil",
    "clamp",
    "cos",
    "decompose",
    "dequantize",
    "div",
    "elementwise_binary",
    "eq",
    "erf",
    "exp",
    "fake_quantize",
    "floor",
    "floor_divide",
    "floordiv",
    "fuse",
    "ge",
    "gelu",
    "gelu_tanh",
    "gt",
    "hardswish",
    "le",
    "log",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "lt",
    "maximum",
    "minimum",
    "mul",
    "mul_add",
    "ne",
    "neg",
    "op_and",
    "op_or",
    "op_xor",
    "optimize",
    "pow",
    "quantize",
    "reciprocal",
    "relu",
    "remainder",
    "round",
    "rsqrt",
    "sigmoid",
    "silu",
    "sin",
    "sqrt",
    "sub",
    "tanh",
    "tensorrt_support",
    "tril",
    "trilu",
    "triu",
    "where",
]

globals().update(_QUANTIZED_FORMS)
__all__ += _QUANTIZED_FORMS

if _typing.TYPE_CHECKING:
    # Type checkers cannot see the functions that are made from the op table.
    def __getattr__(name: str) -> _typing.Any: ...


_registration.register(globals())

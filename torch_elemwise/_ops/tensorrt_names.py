"""Binary ops under the names that TensorRT and TensorRT-LLM give them."""

import enum

from torch import Tensor

from torch_elemwise._ops import elementwise as ops
from torch_elemwise._ops.elementwise import Operand


class ElementWiseOperation(enum.IntEnum):
    """The members and values of TensorRT's enum of this name."""

    SUM = 0
    PROD = 1
    MAX = 2
    MIN = 3
    SUB = 4
    DIV = 5
    POW = 6
    FLOOR_DIV = 7
    AND = 8
    OR = 9
    XOR = 10
    EQUAL = 11
    GREATER = 12
    LESS = 13


_FUNCTIONS = {
    "SUM": ops.add,
    "PROD": ops.mul,
    "MAX": ops.maximum,
    "MIN": ops.minimum,
    "SUB": ops.sub,
    "DIV": ops.div,
    "POW": ops.pow,
    "FLOOR_DIV": ops.floor_divide,
    "AND": ops.logical_and,
    "OR": ops.logical_or,
    "XOR": ops.logical_xor,
    "EQUAL": ops.eq,
    "GREATER": ops.gt,
    "LESS": ops.lt,
}


def elementwise_binary(
    left: Operand, right: Operand, op: object, *, out: Tensor | None = None
) -> Tensor:
    """Apply ``op``: an ``ElementWiseOperation``, ours or TensorRT's, or a member's name.

    ``DIV`` is true division, for integers too.
    """
    if isinstance(op, str):
        name = op.upper()
    elif type(op).__name__ == "ElementWiseOperation":  # by name, so as not to import TensorRT
        name = op.name  # type: ignore[attr-defined]
    else:
        raise TypeError(
            "elemwise.elementwise_binary: op must be an ElementWiseOperation or its name, "
            f"not {type(op).__name__}"
        )
    if name not in _FUNCTIONS:
        raise ValueError(
            f"elemwise.elementwise_binary: unknown op {op!r}; choose from {', '.join(_FUNCTIONS)}"
        )
    return _FUNCTIONS[name](left, right, out=out)


floordiv = ops.floor_divide
op_and = ops.logical_and
op_or = ops.logical_or
op_xor = ops.logical_xor

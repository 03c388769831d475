"""The elementwise ops.

Operands broadcast, and any of them may be a number. ``out`` takes a tensor of the result's shape
and dtype, which may be an input.
"""

from typing import SupportsFloat

import torch
from torch import Tensor

from torch_elemwise._dispatch import call

# Python's and NumPy's numbers, symbolic ones included.
Number = SupportsFloat | torch.SymInt | torch.SymFloat | torch.SymBool
Operand = Tensor | Number


def add(x: Operand, y: Operand, *, out: Tensor | None = None) -> Tensor:
    """``x + y``. Integers wrap."""
    return call("add", out, x, y)


def sub(x: Operand, y: Operand, *, out: Tensor | None = None) -> Tensor:
    """``x - y``. Integers wrap."""
    return call("sub", out, x, y)


def mul(x: Operand, y: Operand, *, out: Tensor | None = None) -> Tensor:
    """``x * y``. Integers wrap."""
    return call("mul", out, x, y)


def div(x: Operand, y: Operand, *, out: Tensor | None = None) -> Tensor:
    """True division. Integers give the default float dtype."""
    return call("div", out, x, y)


def floor_divide(x: Operand, y: Operand, *, out: Tensor | None = None) -> Tensor:
    """Python's ``x // y``. An integer zero divisor raises on CPU."""
    return call("floor_divide", out, x, y)


def remainder(x: Operand, y: Operand, *, out: Tensor | None = None) -> Tensor:
    """Python's ``x % y``, with the sign of ``y``. An integer zero divisor raises on CPU."""
    return call("remainder", out, x, y)


def pow(x: Operand, y: Operand, *, out: Tensor | None = None) -> Tensor:
    """``x ** y``, with C99's special values."""
    return call("pow", out, x, y)


def minimum(x: Operand, y: Operand, *, out: Tensor | None = None) -> Tensor:
    """The lesser of ``x`` and ``y``. NaN is passed on, and -0 is below +0."""
    return call("minimum", out, x, y)


def maximum(x: Operand, y: Operand, *, out: Tensor | None = None) -> Tensor:
    """The greater of ``x`` and ``y``. NaN is passed on, and +0 is above -0."""
    return call("maximum", out, x, y)


def gt(x: Operand, y: Operand, *, out: Tensor | None = None) -> Tensor:
    """``x > y``. Integers compare by their exact values."""
    return call("gt", out, x, y)


def ge(x: Operand, y: Operand, *, out: Tensor | None = None) -> Tensor:
    """``x >= y``. Integers compare by their exact values."""
    return call("ge", out, x, y)


def lt(x: Operand, y: Operand, *, out: Tensor | None = None) -> Tensor:
    """``x < y``. Integers compare by their exact values."""
    return call("lt", out, x, y)


def le(x: Operand, y: Operand, *, out: Tensor | None = None) -> Tensor:
    """``x <= y``. Integers compare by their exact values."""
    return call("le", out, x, y)


def eq(x: Operand, y: Operand, *, out: Tensor | None = None) -> Tensor:
    """``x == y``. Integers compare by their exact values."""
    return call("eq", out, x, y)


def ne(x: Operand, y: Operand, *, out: Tensor | None = None) -> Tensor:
    """``x != y``. Integers compare by their exact values."""
    return call("ne", out, x, y)


def logical_and(x: Operand, y: Operand, *, out: Tensor | None = None) -> Tensor:
    """True where both ``x`` and ``y`` are nonzero."""
    return call("logical_and", out, x, y)


def logical_or(x: Operand, y: Operand, *, out: Tensor | None = None) -> Tensor:
    """True where ``x`` or ``y`` is nonzero."""
    return call("logical_or", out, x, y)


def logical_xor(x: Operand, y: Operand, *, out: Tensor | None = None) -> Tensor:
    """True where exactly one of ``x`` and ``y`` is nonzero."""
    return call("logical_xor", out, x, y)


def add_relu(x: Operand, y: Operand, *, out: Tensor | None = None) -> Tensor:
    """``relu(x + y)`` in one pass."""
    return call("add_relu", out, x, y)


def add_sigmoid(x: Operand, y: Operand, *, out: Tensor | None = None) -> Tensor:
    """``sigmoid(x + y)`` in one pass."""
    return call("add_sigmoid", out, x, y)


def add_tanh(x: Operand, y: Operand, *, out: Tensor | None = None) -> Tensor:
    """``tanh(x + y)`` in one pass."""
    return call("add_tanh", out, x, y)


def add_hardswish(x: Operand, y: Operand, *, out: Tensor | None = None) -> Tensor:
    """``hardswish(x + y)`` in one pass."""
    return call("add_hardswish", out, x, y)


def logical_not(x: Operand, *, out: Tensor | None = None) -> Tensor:
    """True where ``x`` is zero."""
    return call("logical_not", out, x)


def neg(x: Operand, *, out: Tensor | None = None) -> Tensor:
    """``-x``. Integers wrap."""
    return call("neg", out, x)


def abs(x: Operand, *, out: Tensor | None = None) -> Tensor:
    """``|x|``. The minimum of a signed integer dtype stays as it is."""
    return call("abs", out, x)


def reciprocal(x: Operand, *, out: Tensor | None = None) -> Tensor:
    """``1 / x``."""
    return call("reciprocal", out, x)


def sqrt(x: Operand, *, out: Tensor | None = None) -> Tensor:
    """The square root, correctly rounded."""
    return call("sqrt", out, x)


def rsqrt(x: Operand, *, out: Tensor | None = None) -> Tensor:
    """``1 / sqrt(x)``."""
    return call("rsqrt", out, x)


def exp(x: Operand, *, out: Tensor | None = None) -> Tensor:
    """``e ** x``."""
    return call("exp", out, x)


def log(x: Operand, *, out: Tensor | None = None) -> Tensor:
    """The natural logarithm."""
    return call("log", out, x)


def sin(x: Operand, *, out: Tensor | None = None) -> Tensor:
    """The sine of ``x`` radians."""
    return call("sin", out, x)


def cos(x: Operand, *, out: Tensor | None = None) -> Tensor:
    """The cosine of ``x`` radians."""
    return call("cos", out, x)


def asin(x: Operand, *, out: Tensor | None = None) -> Tensor:
    """The arcsine, in radians."""
    return call("asin", out, x)


def acos(x: Operand, *, out: Tensor | None = None) -> Tensor:
    """The arccosine, in radians."""
    return call("acos", out, x)


def erf(x: Operand, *, out: Tensor | None = None) -> Tensor:
    """The error function."""
    return call("erf", out, x)


def ceil(x: Operand, *, out: Tensor | None = None) -> Tensor:
    """The least integer that is not below ``x``, in its dtype."""
    return call("ceil", out, x)


def floor(x: Operand, *, out: Tensor | None = None) -> Tensor:
    """The greatest integer that is not above ``x``, in its dtype."""
    return call("floor", out, x)


def round(x: Operand, *, out: Tensor | None = None) -> Tensor:
    """The nearest integer, with ties to even, in the dtype of ``x``."""
    return call("round", out, x)


def relu(x: Operand, *, out: Tensor | None = None) -> Tensor:
    """``maximum(x, 0)``."""
    return call("relu", out, x)


def sigmoid(x: Operand, *, out: Tensor | None = None) -> Tensor:
    """``1 / (1 + exp(-x))``."""
    return call("sigmoid", out, x)


def tanh(x: Operand, *, out: Tensor | None = None) -> Tensor:
    """The hyperbolic tangent."""
    return call("tanh", out, x)


def silu(x: Operand, *, out: Tensor | None = None) -> Tensor:
    """``x * sigmoid(x)``."""
    return call("silu", out, x)


def gelu(x: Operand, *, out: Tensor | None = None) -> Tensor:
    """``x * (1 + erf(x / sqrt(2))) / 2``."""
    return call("gelu", out, x)


def gelu_tanh(x: Operand, *, out: Tensor | None = None) -> Tensor:
    """GELU's tanh approximation, as ``F.gelu(x, approximate="tanh")``."""
    return call("gelu_tanh", out, x)


def hardswish(x: Operand, *, out: Tensor | None = None) -> Tensor:
    """``x * clamp(x + 3, 0, 6) / 6``."""
    return call("hardswish", out, x)


def where(condition: Operand, x: Operand, y: Operand, *, out: Tensor | None = None) -> Tensor:
    """``x`` where ``condition`` is true, and ``y`` elsewhere."""
    return call("where", out, condition, x, y)


def clamp(
    x: Operand, min: Operand | None = None, max: Operand | None = None, *, out: Tensor | None = None
) -> Tensor:
    """``minimum(maximum(x, min), max)``. One bound may be left out."""
    return call("clamp", out, x, min, max)


def mul_add(x: Operand, y: Operand, z: Operand, *, out: Tensor | None = None) -> Tensor:
    """``x * y + z``, rounded once."""
    return call("mul_add", out, x, y, z)


def cast(x: Operand, dtype: torch.dtype, *, out: Tensor | None = None) -> Tensor:
    """A copy in ``dtype``. Floats that become integers truncate and saturate, and NaN gives 0."""
    return call("cast", out, x, dtype)

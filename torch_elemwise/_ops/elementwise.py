"""The elementwise ops: for each, its function, its derivatives and its definition.

Operands broadcast, and any of them may be a number. ``out`` takes a tensor of the result's shape
and dtype, which may be an input.
"""

import math
from typing import SupportsFloat

import torch
from torch import Tensor

from torch_elemwise._ir import definitions
from torch_elemwise._ir import derivatives as d
from torch_elemwise._ir.rules import rule, rule_of_sum
from torch_elemwise._ir.terms import where as select
from torch_elemwise._ops.dispatch import call

# Python's and NumPy's numbers, symbolic ones included.
Number = SupportsFloat | torch.SymInt | torch.SymFloat | torch.SymBool
Operand = Tensor | Number
ON_CUDA = ("cuda",)
# Triton's division is approximate, and its floor and ceiling take a subnormal for 0.
ON_CPU = ("cpu",)


@rule(d.passed, d.passed, definition=definitions.add, linear_in=[(1, 1)], may_wrap=True)
def add(x: Operand, y: Operand, *, out: Tensor | None = None) -> Tensor:
    """``x + y``. Integers wrap."""
    return call("add", out, x, y)


@rule(d.passed, lambda g, *_: -g, linear_in=[(1, 1)], may_wrap=True)
def sub(x: Operand, y: Operand, *, out: Tensor | None = None) -> Tensor:
    """``x - y``. Integers wrap."""
    return call("sub", out, x, y)


@rule(
    lambda g, r, x, y: g * y,
    lambda g, r, x, y: g * x,
    definition=definitions.mul,
    linear_in=[(1, 0), (0, 1)],
    may_wrap=True,
)
def mul(x: Operand, y: Operand, *, out: Tensor | None = None) -> Tensor:
    """``x * y``. Integers wrap."""
    return call("mul", out, x, y)


@rule(
    lambda g, r, x, y: g / y,
    lambda g, r, x, y: -(g * (x / y / y)),
    inlined_on=ON_CPU,
    linear_in=[(1, 0)],
)
def div(x: Operand, y: Operand, *, out: Tensor | None = None) -> Tensor:
    """True division. Integers give the default float dtype."""
    return call("div", out, x, y)


@rule(None, None, definition=definitions.floor_divide, inlined_on=(), may_wrap=True)
def floor_divide(x: Operand, y: Operand, *, out: Tensor | None = None) -> Tensor:
    """Python's ``x // y``. An integer zero divisor raises on CPU."""
    return call("floor_divide", out, x, y)


@rule(
    d.passed,
    lambda g, r, x, y: -(g * x.floor_divide(y)),
    definition=definitions.remainder,
    inlined_on=(),
)
def remainder(x: Operand, y: Operand, *, out: Tensor | None = None) -> Tensor:
    """Python's ``x % y``, with the sign of ``y``. An integer zero divisor raises on CPU."""
    return call("remainder", out, x, y)


@rule(d.pow_base, d.pow_exponent, definition=definitions.pow, inlined_on=ON_CUDA, may_wrap=True)
def pow(x: Operand, y: Operand, *, out: Tensor | None = None) -> Tensor:
    """``x ** y``, with C99's special values."""
    return call("pow", out, x, y)


@rule(
    lambda g, r, x, y: d.unless(x > y, g, x, y),
    lambda g, r, x, y: d.unless(x < y, g, x, y),
    definition=definitions.minimum,
)
def minimum(x: Operand, y: Operand, *, out: Tensor | None = None) -> Tensor:
    """The lesser of ``x`` and ``y``. NaN is passed on, and -0 is below +0."""
    return call("minimum", out, x, y)


@rule(
    lambda g, r, x, y: d.unless(x < y, g, x, y),
    lambda g, r, x, y: d.unless(x > y, g, x, y),
    definition=definitions.maximum,
)
def maximum(x: Operand, y: Operand, *, out: Tensor | None = None) -> Tensor:
    """The greater of ``x`` and ``y``. NaN is passed on, and +0 is above -0."""
    return call("maximum", out, x, y)


@rule()
def gt(x: Operand, y: Operand, *, out: Tensor | None = None) -> Tensor:
    """``x > y``. Integers compare by their exact values."""
    return call("gt", out, x, y)


@rule()
def ge(x: Operand, y: Operand, *, out: Tensor | None = None) -> Tensor:
    """``x >= y``. Integers compare by their exact values."""
    return call("ge", out, x, y)


@rule()
def lt(x: Operand, y: Operand, *, out: Tensor | None = None) -> Tensor:
    """``x < y``. Integers compare by their exact values."""
    return call("lt", out, x, y)


@rule()
def le(x: Operand, y: Operand, *, out: Tensor | None = None) -> Tensor:
    """``x <= y``. Integers compare by their exact values."""
    return call("le", out, x, y)


@rule()
def eq(x: Operand, y: Operand, *, out: Tensor | None = None) -> Tensor:
    """``x == y``. Integers compare by their exact values."""
    return call("eq", out, x, y)


@rule()
def ne(x: Operand, y: Operand, *, out: Tensor | None = None) -> Tensor:
    """``x != y``. Integers compare by their exact values."""
    return call("ne", out, x, y)


@rule()
def logical_and(x: Operand, y: Operand, *, out: Tensor | None = None) -> Tensor:
    """True where both ``x`` and ``y`` are nonzero."""
    return call("logical_and", out, x, y)


@rule()
def logical_or(x: Operand, y: Operand, *, out: Tensor | None = None) -> Tensor:
    """True where ``x`` or ``y`` is nonzero."""
    return call("logical_or", out, x, y)


@rule()
def logical_xor(x: Operand, y: Operand, *, out: Tensor | None = None) -> Tensor:
    """True where exactly one of ``x`` and ``y`` is nonzero."""
    return call("logical_xor", out, x, y)


@rule_of_sum("relu", reads_only_sign=True)
def add_relu(x: Operand, y: Operand, *, out: Tensor | None = None) -> Tensor:
    """``relu(x + y)`` in one pass."""
    return call("add_relu", out, x, y)


@rule_of_sum("sigmoid", inlined_on=ON_CUDA)
def add_sigmoid(x: Operand, y: Operand, *, out: Tensor | None = None) -> Tensor:
    """``sigmoid(x + y)`` in one pass."""
    return call("add_sigmoid", out, x, y)


@rule_of_sum("tanh", inlined_on=ON_CUDA)
def add_tanh(x: Operand, y: Operand, *, out: Tensor | None = None) -> Tensor:
    """``tanh(x + y)`` in one pass."""
    return call("add_tanh", out, x, y)


@rule_of_sum("hardswish")
def add_hardswish(x: Operand, y: Operand, *, out: Tensor | None = None) -> Tensor:
    """``hardswish(x + y)`` in one pass."""
    return call("add_hardswish", out, x, y)


@rule()
def logical_not(x: Operand, *, out: Tensor | None = None) -> Tensor:
    """True where ``x`` is zero."""
    return call("logical_not", out, x)


@rule(lambda g, *_: -g, linear_in=[(1,)], may_wrap=True)
def neg(x: Operand, *, out: Tensor | None = None) -> Tensor:
    """``-x``. Integers wrap."""
    return call("neg", out, x)


@rule(lambda g, r, x: select(x > 0, g, select(x < 0, -g, 0)), may_wrap=True)
def abs(x: Operand, *, out: Tensor | None = None) -> Tensor:
    """``|x|``. The minimum of a signed integer dtype stays as it is."""
    return call("abs", out, x)


@rule(lambda g, r, x: -(g * (r * r)), definition=lambda x: 1 / x, inlined_on=ON_CPU)
def reciprocal(x: Operand, *, out: Tensor | None = None) -> Tensor:
    """``1 / x``."""
    return call("reciprocal", out, x)


@rule(lambda g, r, x: g / (r + r))
def sqrt(x: Operand, *, out: Tensor | None = None) -> Tensor:
    """The square root, correctly rounded."""
    return call("sqrt", out, x)


@rule(lambda g, r, x: g * (r.pow(3) * -0.5), definition=lambda x: 1 / x.sqrt())
def rsqrt(x: Operand, *, out: Tensor | None = None) -> Tensor:
    """``1 / sqrt(x)``."""
    return call("rsqrt", out, x)


@rule(lambda g, r, x: g * r, inlined_on=ON_CUDA)
def exp(x: Operand, *, out: Tensor | None = None) -> Tensor:
    """``e ** x``."""
    return call("exp", out, x)


@rule(lambda g, r, x: g / x, inlined_on=ON_CUDA)
def log(x: Operand, *, out: Tensor | None = None) -> Tensor:
    """The natural logarithm."""
    return call("log", out, x)


@rule(lambda g, r, x: g * x.cos(), inlined_on=ON_CUDA)
def sin(x: Operand, *, out: Tensor | None = None) -> Tensor:
    """The sine of ``x`` radians."""
    return call("sin", out, x)


@rule(lambda g, r, x: -(g * x.sin()), inlined_on=ON_CUDA)
def cos(x: Operand, *, out: Tensor | None = None) -> Tensor:
    """The cosine of ``x`` radians."""
    return call("cos", out, x)


@rule(lambda g, r, x: g / (-x).mul_add(x, 1).sqrt(), inlined_on=ON_CUDA)
def asin(x: Operand, *, out: Tensor | None = None) -> Tensor:
    """The arcsine, in radians."""
    return call("asin", out, x)


@rule(lambda g, r, x: -g / (-x).mul_add(x, 1).sqrt(), inlined_on=ON_CUDA)
def acos(x: Operand, *, out: Tensor | None = None) -> Tensor:
    """The arccosine, in radians."""
    return call("acos", out, x)


@rule(lambda g, r, x: g * (2 / math.sqrt(math.pi)) * (-x * x).exp(), inlined_on=ON_CUDA)
def erf(x: Operand, *, out: Tensor | None = None) -> Tensor:
    """The error function."""
    return call("erf", out, x)


@rule(None, inlined_on=ON_CPU)
def ceil(x: Operand, *, out: Tensor | None = None) -> Tensor:
    """The least integer that is not below ``x``, in its dtype."""
    return call("ceil", out, x)


@rule(None, inlined_on=ON_CPU)
def floor(x: Operand, *, out: Tensor | None = None) -> Tensor:
    """The greatest integer that is not above ``x``, in its dtype."""
    return call("floor", out, x)


@rule(None)
def round(x: Operand, *, out: Tensor | None = None) -> Tensor:
    """The nearest integer, with ties to even, in the dtype of ``x``."""
    return call("round", out, x)


@rule(
    lambda g, r, x: select(r <= 0, 0, g),
    definition=lambda x: select(x <= 0, 0, x),
    reads_only_sign=True,
)
def relu(x: Operand, *, out: Tensor | None = None) -> Tensor:
    """``maximum(x, 0)``."""
    return call("relu", out, x)


@rule(lambda g, r, x: g * ((1 - r) * r), inlined_on=ON_CUDA)
def sigmoid(x: Operand, *, out: Tensor | None = None) -> Tensor:
    """``1 / (1 + exp(-x))``."""
    return call("sigmoid", out, x)


@rule(lambda g, r, x: g * (-r).mul_add(r, 1), inlined_on=ON_CUDA)
def tanh(x: Operand, *, out: Tensor | None = None) -> Tensor:
    """The hyperbolic tangent."""
    return call("tanh", out, x)


@rule(d.silu, definition=definitions.silu, inlined_on=ON_CUDA)
def silu(x: Operand, *, out: Tensor | None = None) -> Tensor:
    """``x * sigmoid(x)``."""
    return call("silu", out, x)


@rule(d.gelu, definition=definitions.gelu, inlined_on=ON_CUDA)
def gelu(x: Operand, *, out: Tensor | None = None) -> Tensor:
    """``x * (1 + erf(x / sqrt(2))) / 2``."""
    return call("gelu", out, x)


@rule(d.gelu_tanh, definition=definitions.gelu_tanh, inlined_on=ON_CUDA)
def gelu_tanh(x: Operand, *, out: Tensor | None = None) -> Tensor:
    """GELU's tanh approximation, as ``F.gelu(x, approximate="tanh")``."""
    return call("gelu_tanh", out, x)


@rule(d.hardswish, definition=definitions.hardswish)
def hardswish(x: Operand, *, out: Tensor | None = None) -> Tensor:
    """``x * clamp(x + 3, 0, 6) / 6``."""
    return call("hardswish", out, x)


@rule(
    lambda g, r, x: g * x.sigmoid(),
    definition=lambda x: (
        select(x <= 0, 0, x) + definitions.log1p_of_fraction(select(x > 0, -x, x).exp())
    ),
    inlined_on=ON_CUDA,
)
def softplus(x: Operand, *, out: Tensor | None = None) -> Tensor:
    """``log(1 + exp(x))``, accurate over the whole range, and so with no threshold."""
    return call("softplus", out, x)


@rule(None, lambda g, r, c, x, y: select(c, g, 0), lambda g, r, c, x, y: select(c, 0, g))
def where(condition: Operand, x: Operand, y: Operand, *, out: Tensor | None = None) -> Tensor:
    """``x`` where ``condition`` is true, and ``y`` elsewhere."""
    return call("where", out, condition, x, y)


@rule(d.clamp_value, d.clamp_min, d.clamp_max, definition=definitions.clamp)
def clamp(
    x: Operand, min: Operand | None = None, max: Operand | None = None, *, out: Tensor | None = None
) -> Tensor:
    """``minimum(maximum(x, min), max)``. One bound may be left out."""
    return call("clamp", out, x, min, max)


@rule(
    lambda g, r, x, y, z: g * y,
    lambda g, r, x, y, z: g * x,
    d.passed,
    definition=lambda x, y, z: definitions.add(definitions.mul(x, y), z),
    may_wrap=True,
)
def mul_add(x: Operand, y: Operand, z: Operand, *, out: Tensor | None = None) -> Tensor:
    """``x * y + z``, rounded once."""
    return call("mul_add", out, x, y, z)


@rule(d.passed)
def cast(x: Operand, dtype: torch.dtype, *, out: Tensor | None = None) -> Tensor:
    """A copy in ``dtype``. Floats that become integers truncate and saturate, and NaN gives 0."""
    return call("cast", out, x, dtype)

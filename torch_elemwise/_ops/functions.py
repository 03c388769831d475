"""The elementwise ops that have no quantized form. They are written as those of elementwise.py."""

import math

from torch import Tensor

from torch_elemwise._ir import definitions
from torch_elemwise._ir import derivatives as d
from torch_elemwise._ir.rules import rule
from torch_elemwise._ir.terms import where as select
from torch_elemwise._ops.dispatch import call
from torch_elemwise._ops.elementwise import ON_CPU, ON_CUDA, Operand


@rule(lambda g, r, x: g * x.exp(), inlined_on=ON_CUDA)
def expm1(x: Operand, *, out: Tensor | None = None) -> Tensor:
    """``exp(x) - 1``, accurate near 0 too."""
    return call("expm1", out, x)


@rule(lambda g, r, x: g / (x + 1), inlined_on=ON_CUDA)
def log1p(x: Operand, *, out: Tensor | None = None) -> Tensor:
    """``log(1 + x)``, accurate near 0 too."""
    return call("log1p", out, x)


@rule(lambda g, r, x: g / (x * math.log(2)), inlined_on=ON_CUDA)
def log2(x: Operand, *, out: Tensor | None = None) -> Tensor:
    """The logarithm to base 2. It is exact for a power of 2."""
    return call("log2", out, x)


@rule(lambda g, r, x: g / (x * math.log(10)), inlined_on=ON_CUDA)
def log10(x: Operand, *, out: Tensor | None = None) -> Tensor:
    """The logarithm to base 10. It is exact for a power of 10."""
    return call("log10", out, x)


@rule(lambda g, r, x: g * (r * math.log(2)), inlined_on=ON_CUDA)
def exp2(x: Operand, *, out: Tensor | None = None) -> Tensor:
    """``2 ** x``. It is exact for an integer."""
    return call("exp2", out, x)


@rule(lambda g, r, x: g * r.mul_add(r, 1), inlined_on=ON_CUDA)
def tan(x: Operand, *, out: Tensor | None = None) -> Tensor:
    """The tangent of ``x`` radians."""
    return call("tan", out, x)


@rule(lambda g, r, x: g / x.mul_add(x, 1), inlined_on=ON_CUDA)
def atan(x: Operand, *, out: Tensor | None = None) -> Tensor:
    """The arctangent, in radians."""
    return call("atan", out, x)


@rule(lambda g, r, x: g * x.cosh(), inlined_on=ON_CUDA)
def sinh(x: Operand, *, out: Tensor | None = None) -> Tensor:
    """The hyperbolic sine."""
    return call("sinh", out, x)


@rule(lambda g, r, x: g * x.sinh(), inlined_on=ON_CUDA)
def cosh(x: Operand, *, out: Tensor | None = None) -> Tensor:
    """The hyperbolic cosine."""
    return call("cosh", out, x)


@rule(lambda g, r, x: g / x.mul_add(x, 1).sqrt(), inlined_on=ON_CUDA)
def asinh(x: Operand, *, out: Tensor | None = None) -> Tensor:
    """The inverse of ``sinh``."""
    return call("asinh", out, x)


@rule(lambda g, r, x: g / x.mul_add(x, -1).sqrt(), inlined_on=ON_CUDA)
def acosh(x: Operand, *, out: Tensor | None = None) -> Tensor:
    """The inverse of ``cosh``."""
    return call("acosh", out, x)


@rule(lambda g, r, x: g / (-x).mul_add(x, 1), inlined_on=ON_CUDA)
def atanh(x: Operand, *, out: Tensor | None = None) -> Tensor:
    """The inverse of ``tanh``."""
    return call("atanh", out, x)


@rule(lambda g, r, x: g * (-2 / math.sqrt(math.pi)) * (-x * x).exp(), inlined_on=ON_CUDA)
def erfc(x: Operand, *, out: Tensor | None = None) -> Tensor:
    """``1 - erf(x)``, accurate for a large ``x`` too."""
    return call("erfc", out, x)


@rule(lambda g, r, x: g * (math.sqrt(math.pi) / 2) * (r * r).exp(), inlined_on=ON_CUDA)
def erfinv(x: Operand, *, out: Tensor | None = None) -> Tensor:
    """The inverse of ``erf``."""
    return call("erfinv", out, x)


@rule(None, definition=definitions.sign)
def sign(x: Operand, *, out: Tensor | None = None) -> Tensor:
    """-1, 0 or 1, in the dtype of ``x``. NaN gives 0, as in PyTorch."""
    return call("sign", out, x)


@rule(None, definition=lambda x: select(x < 0, x.ceil(), x.floor()), inlined_on=ON_CPU)
def trunc(x: Operand, *, out: Tensor | None = None) -> Tensor:
    """``x`` without its fraction, in its dtype."""
    return call("trunc", out, x)


@rule(
    lambda g, r, x, y: g * d.over_squared_radius(y, x, y),
    lambda g, r, x, y: g * d.over_squared_radius(-x, x, y),
    inlined_on=ON_CUDA,
)
def atan2(x: Operand, y: Operand, *, out: Tensor | None = None) -> Tensor:
    """The angle, from -pi to pi, whose tangent is ``x / y``."""
    return call("atan2", out, x, y)


@rule(d.passed, lambda g, r, x, y: -(g * (x / y).trunc()), inlined_on=())
def fmod(x: Operand, y: Operand, *, out: Tensor | None = None) -> Tensor:
    """C's remainder, with the sign of ``x``. An integer zero divisor raises on CPU."""
    return call("fmod", out, x, y)


@rule(
    lambda g, r, x, y: g * (x - y).sigmoid(),
    lambda g, r, x, y: g * (y - x).sigmoid(),
    inlined_on=ON_CUDA,
)
def logaddexp(x: Operand, y: Operand, *, out: Tensor | None = None) -> Tensor:
    """``log(exp(x) + exp(y))``, without overflow."""
    return call("logaddexp", out, x, y)


@rule(lambda g, r, x: g * (-x).sigmoid(), inlined_on=ON_CUDA)
def logsigmoid(x: Operand, *, out: Tensor | None = None) -> Tensor:
    """``log(sigmoid(x))``, accurate over the whole range."""
    return call("logsigmoid", out, x)


@rule(d.mish, inlined_on=ON_CUDA)
def mish(x: Operand, *, out: Tensor | None = None) -> Tensor:
    """``x * tanh(softplus(x))``."""
    return call("mish", out, x)


@rule(lambda g, r, x: g * select(x > 0, 0, x).exp(), inlined_on=ON_CUDA)
def elu(x: Operand, *, out: Tensor | None = None) -> Tensor:
    """``x`` where it is positive, and ``expm1(x)`` elsewhere."""
    return call("elu", out, x)


@rule()
def isnan(x: Operand, *, out: Tensor | None = None) -> Tensor:
    """True where ``x`` is NaN."""
    return call("isnan", out, x)


@rule()
def isinf(x: Operand, *, out: Tensor | None = None) -> Tensor:
    """True where ``x`` is plus or minus infinity."""
    return call("isinf", out, x)


@rule()
def isfinite(x: Operand, *, out: Tensor | None = None) -> Tensor:
    """True where ``x`` is neither NaN nor infinite."""
    return call("isfinite", out, x)


@rule()
def bitwise_and(x: Operand, y: Operand, *, out: Tensor | None = None) -> Tensor:
    """``x & y``, of integers or bools."""
    return call("bitwise_and", out, x, y)


@rule()
def bitwise_or(x: Operand, y: Operand, *, out: Tensor | None = None) -> Tensor:
    """``x | y``, of integers or bools."""
    return call("bitwise_or", out, x, y)


@rule()
def bitwise_xor(x: Operand, y: Operand, *, out: Tensor | None = None) -> Tensor:
    """``x ^ y``, of integers or bools."""
    return call("bitwise_xor", out, x, y)


@rule()
def bitwise_not(x: Operand, *, out: Tensor | None = None) -> Tensor:
    """``~x``, of integers or bools."""
    return call("bitwise_not", out, x)


@rule(definition=definitions.left_shift, may_wrap=True)
def bitwise_left_shift(x: Operand, y: Operand, *, out: Tensor | None = None) -> Tensor:
    """``x << y``. A count that is negative, or no less than the width, gives 0."""
    return call("bitwise_left_shift", out, x, y)


@rule(definition=definitions.right_shift)
def bitwise_right_shift(x: Operand, y: Operand, *, out: Tensor | None = None) -> Tensor:
    """``x >> y``. A count that is negative, or no less than the width, gives 0 or -1."""
    return call("bitwise_right_shift", out, x, y)

"""What each op should give, worked out without our code and without torch's float32 kernels.

Integers use Python's, correctly rounded float ops use NumPy or fractions, and the other functions
use float64 for float32 results and mpmath for float64 ones. Torch only supplies the result's dtype.
"""

import functools
import math
import operator
from fractions import Fraction

import mpmath
import numpy as np
import scipy.special
import torch
import torch.nn.functional as F

INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
HALVES = [torch.float16, torch.bfloat16]
FLOATS = [*HALVES, torch.float32, torch.float64]
DTYPES = [torch.bool, *INTEGERS, *FLOATS]
MAX_ULP = 4
COMPARISONS = {name: getattr(operator, name) for name in ["gt", "ge", "lt", "le", "eq", "ne"]}
LOGIC = ["logical_and", "logical_or", "logical_xor", "logical_not"]
TESTS = ["isnan", "isinf", "isfinite"]
SHIFTS = ["bitwise_left_shift", "bitwise_right_shift"]
BITS = ["bitwise_and", "bitwise_or", "bitwise_xor", *SHIFTS]
WRAPPING = ["add", "sub", "mul", "mul_add", "add_relu", *BITS]
DIVIDING = ["floor_divide", "remainder", "fmod"]


def to_numpy(tensor):
    """The exact values; bfloat16 becomes float32."""
    tensor = tensor.detach().cpu()
    if tensor.dtype == torch.bfloat16:
        return (tensor.view(torch.int16).numpy().astype(np.int32) << 16).view(np.float32)
    return tensor.numpy()


def numpy_dtype(dtype):
    return to_numpy(torch.empty(0, dtype=dtype)).dtype


def round_to(values, dtype):
    """Round values of the compute type to a float dtype."""
    if dtype != torch.bfloat16:
        return values.astype(numpy_dtype(dtype))
    spacing = np.ldexp(1.0, np.maximum(np.frexp(values)[1], -125) - 8)
    return (np.rint(values / spacing) * spacing).astype(np.float32)


def result_dtype(name, operands):
    """The dtype that the matching PyTorch op gives. Raises where it is not defined."""
    if name in COMPARISONS or name in LOGIC or name in TESTS:
        return torch.bool
    common = common_dtype(operands[1:] if name == "where" else operands)
    if name in ("where", "clamp", "mul_add", "pow"):
        return common
    one = torch.ones(1, dtype=common)
    if name == "sub":
        for operand in operands:
            torch.sub(one, operand if np.isscalar(operand) else one.to(operand.dtype))
    name = name.removeprefix("add_")
    if name in ("silu", "gelu", "gelu_tanh", "hardswish", "softplus", "logsigmoid", "mish", "elu"):
        name = "sigmoid"
    if name in ("atan2", "logaddexp"):
        name = "div"
    function = F.relu if name == "relu" else getattr(torch, name)
    return function(*[one] * (2 if name in BINARY else 1)).dtype


def common_dtype(operands):
    """torch.result_type, for any number of operands."""

    def merged(rank, dtypes):
        return [torch.ones([1] * rank, dtype=functools.reduce(torch.promote_types, dtypes))]

    tensors = [x for x in operands if isinstance(x, torch.Tensor)]
    groups = []
    for rank in (1, 0):
        dtypes = [x.dtype for x in tensors if min(x.dim(), 1) == rank]
        groups += merged(rank, dtypes) if dtypes else []
    first, *rest = groups + [type(x)(1) for x in operands if not isinstance(x, torch.Tensor)]
    for operand in rest:
        first = torch.mul(first, operand)
    return torch.result_type(first, first)


BINARY = ["add", "sub", "mul", "div", "floor_divide", "remainder", "minimum", "maximum", "fmod"]
BINARY += BITS


def exact_values(operand):
    return to_numpy(operand) if isinstance(operand, torch.Tensor) else np.array(operand)


def wrap(values, dtype):
    if dtype == torch.bool:
        return np.asarray(values != 0, dtype=bool)
    unsigned = np.asarray(np.asarray(values, dtype=object) % 2**64, dtype=np.uint64)
    return unsigned.astype(numpy_dtype(dtype))


def python_integers(values):
    return (values.astype(np.int64) if values.dtype == bool else values).astype(object)


def each(function, dtype, *arrays):
    return np.asarray(np.frompyfunc(function, len(arrays), 1)(*arrays), dtype=dtype)


def integer_power(x, y):
    return pow(x, y, 2**64) if y >= 0 else x ** (y % 2) if abs(x) == 1 else 0


INTEGER_FORMULAS = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "pow": integer_power,
    "minimum": min,
    "maximum": max,
    "neg": operator.neg,
    "abs": abs,
    "ceil": int,
    "floor": int,
    "round": int,
    "trunc": int,
    "sign": lambda x: (x > 0) - (x < 0),
    "fmod": lambda x, y: abs(x) % abs(y) * (-1 if x < 0 else 1),
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "bitwise_not": operator.invert,
    "bitwise_left_shift": lambda x, y: x << (y if 0 <= y < 64 else 64),
    "bitwise_right_shift": lambda x, y: x >> (y if 0 <= y < 64 else 64),
    "relu": lambda x: max(x, 0),
    "clamp": lambda x, low, high: min(max(x, low), high),
    "mul_add": lambda x, y, z: x * y + z,
    "where": lambda condition, x, y: x if condition else y,
}


def integer_result(name, arrays, dtype):
    if name == "add_relu":
        return np.maximum(integer_result("add", arrays, dtype), 0)
    if (name, dtype) == ("bitwise_not", torch.bool):
        return ~arrays[0]
    arrays = [python_integers(wrap(python_integers(array), dtype)) for array in arrays]
    return wrap(each(INTEGER_FORMULAS[name], object, *arrays), dtype)


def minimum(x, y):
    return np.where((x == y) & np.signbit(x), x, np.where(x == y, y, np.minimum(x, y)))


def maximum(x, y):
    return -minimum(-x, -y)


def fused_multiply_add(x, y, z):
    info = np.finfo(x.dtype)

    def one(a, b, c):
        if not (math.isfinite(a) and math.isfinite(b)):
            return a * b + c
        if not math.isfinite(c):
            return c
        exact = Fraction(a) * Fraction(b) + Fraction(c)
        if exact == 0:
            return a * b + c if a == 0 or b == 0 else 0.0
        exponent = exact.numerator.bit_length() - exact.denominator.bit_length()
        exponent -= abs(exact) < Fraction(2) ** exponent
        spacing = Fraction(2) ** (max(exponent, info.minexp) - info.nmant)
        rounded = abs(round(exact / spacing) * spacing)
        return (float(rounded) if rounded < 2**info.maxexp else math.inf) * (1 if exact > 0 else -1)

    return each(one, x.dtype, x, y, z)


# NumPy's floor_divide and remainder are CPython's algorithm in the array's own precision.
EXACT_FORMULAS = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "floor_divide": np.floor_divide,
    "remainder": np.remainder,
    "minimum": minimum,
    "maximum": maximum,
    "neg": np.negative,
    "abs": np.abs,
    "reciprocal": np.reciprocal,
    "sqrt": np.sqrt,
    "ceil": np.ceil,
    "floor": np.floor,
    "round": np.rint,
    "trunc": np.trunc,
    "sign": lambda x: (x > 0).astype(x.dtype) - (x < 0),
    "fmod": np.fmod,
    "relu": lambda x: maximum(x, np.zeros_like(x)),
    "clamp": lambda x, low, high: minimum(maximum(x, low), high),
    "mul_add": fused_multiply_add,
    "where": np.where,
}


def gated(x, gate):
    return np.where(np.isneginf(x), -0.0, x * gate)


def tanh_argument(x, sqrt, pi, cubic):
    return 2 * sqrt(2 / pi) * (x + cubic * x**3)


IN_FLOAT64 = {
    "pow": np.frompyfunc(lambda x, y: np.float64(x) ** np.float64(y), 2, 1),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "exp": np.exp,
    "log": np.log,
    "sin": np.sin,
    "cos": np.cos,
    "asin": np.arcsin,
    "acos": np.arccos,
    "erf": scipy.special.erf,
    "sigmoid": scipy.special.expit,
    "tanh": np.tanh,
    "silu": lambda x: gated(x, scipy.special.expit(x)),
    "gelu": lambda x: gated(x, scipy.special.ndtr(x)),
    "gelu_tanh": lambda x: gated(
        x, scipy.special.expit(tanh_argument(x, np.sqrt, np.pi, 0.044715))
    ),
    "hardswish": lambda x: gated(x, np.clip(x + 3, 0, 6) / 6),
    "softplus": lambda x: np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x))),
    **{name: getattr(np, name) for name in ["expm1", "log1p", "log2", "log10", "exp2", "tan"]},
    **{name: getattr(np, name) for name in ["sinh", "cosh", "logaddexp"]},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ["tan", "tan2", "sinh", "cosh", "tanh"]},
    "erfc": np.vectorize(math.erfc, otypes=[np.float64]),
    "erfinv": lambda x: np.copysign(scipy.special.erfinv(x), x),
    "logsigmoid": lambda x: -IN_FLOAT64["softplus"](-x),
    "mish": lambda x: gated(x, np.tanh(IN_FLOAT64["softplus"](x))),
    "elu": lambda x: np.where(x > 0, x, np.expm1(x)),
}
OF_TWO = ["pow", "atan2", "logaddexp"]


def mp_sigmoid(x):
    return 1 / (1 + mpmath.exp(-max(min(x, 10_000), -10_000)))


IN_MPMATH = {
    **{
        name: getattr(mpmath, name)
        for name in ["exp", "log", "sin", "cos", "asin", "acos", "erf", "tanh"]
    },
    **{
        name: getattr(mpmath, name) for name in ["log1p", "log10", "tan", "atan", "atan2", "erfinv"]
    },
    **{name: getattr(mpmath, name) for name in ["sinh", "cosh", "asinh", "acosh", "atanh"]},
    "expm1": lambda x: mpmath.expm1(max(x, -10_000)),
    "log2": lambda x: mpmath.log(x, 2),
    "exp2": lambda x: mpmath.power(2, x),
    "erfc": lambda x: mpmath.erfc(max(x, -100)),
    "logaddexp": lambda x, y: max(x, y) + IN_MPMATH["softplus"](-abs(x - y)),
    "logsigmoid": lambda x: -IN_MPMATH["softplus"](-x),
    "mish": lambda x: x * mpmath.tanh(min(IN_MPMATH["softplus"](x), 100)),
    "elu": lambda x: x if x > 0 else IN_MPMATH["expm1"](x),
    "pow": mpmath.power,
    "rsqrt": lambda x: 1 / mpmath.sqrt(x),
    "sigmoid": mp_sigmoid,
    "silu": lambda x: x * mp_sigmoid(x),
    "gelu": lambda x: x * mpmath.ncdf(min(x, 100)),
    "gelu_tanh": lambda x: (
        x * mp_sigmoid(tanh_argument(x, mpmath.sqrt, mpmath.pi, mpmath.mpf("0.044715")))
    ),
    "hardswish": lambda x: x * min(x + 3, 6) / 6,
    "softplus": lambda x: max(x, 0) + mpmath.log1p(mpmath.exp(-min(abs(x), 10_000))),
}


def true_values(name, arrays):
    """The true result as a float64 estimate and that estimate's own error."""
    wide = np.broadcast_arrays(*[array.astype(np.float64) for array in arrays])
    estimate = np.asarray(IN_FLOAT64[name](*wide), dtype=np.float64)

    def error(guess, *point):
        if guess == 0 or not all(map(math.isfinite, (guess, *point))) or 0 in point:
            return 0.0
        with mpmath.workprec(120):
            return float(IN_MPMATH[name](*map(mpmath.mpf, point)) - mpmath.mpf(guess))

    if arrays[0].dtype == np.float32:
        return estimate, np.zeros_like(estimate)
    return estimate, each(error, np.float64, estimate, *wide)


def ulp(values, dtype):
    info = np.finfo(dtype)
    exponent = np.frexp(np.clip(np.abs(values), info.tiny, info.max))[1]
    return np.ldexp(1.0, exponent - 1 - info.nmant)


def absolute_allowance(name, x, true):
    if name in ("sigmoid", "silu", "mish"):
        return 1e-35
    if name == "logaddexp":
        return (np.abs(true) < 0.5) * 2.0 ** (-22 if x.dtype == np.float32 else -51)
    if name in ("gelu", "gelu_tanh"):
        return np.clip(-x.astype(np.float64), 0, 4) * 2.0 ** (-22 if x.dtype == np.float32 else -51)
    return 0.0


def float_bounds(name, arrays):
    """The least and greatest acceptable results, in the compute type."""
    if name.startswith("add_"):
        name, arrays = name.removeprefix("add_"), [np.asarray(arrays[0] + arrays[1])]
    if name in EXACT_FORMULAS:
        exact = np.asarray(EXACT_FORMULAS[name](*arrays))
        return exact, exact
    compute = arrays[0].dtype
    estimate, error = true_values(name, arrays)
    slack = np.maximum(
        MAX_ULP * ulp(estimate, compute), absolute_allowance(name, arrays[0], estimate)
    )
    # Limits at zero and infinity are exact, signs of zero included.
    special = np.any(np.broadcast_arrays(*[np.isinf(array) for array in arrays]), axis=0)
    special = special | (estimate == 0) & (arrays[0] == 0) | np.isinf(estimate)

    def bound(direction):
        offset = error + direction * slack
        rounded = np.asarray(estimate + offset).astype(compute)
        outside = (direction * (rounded - estimate - offset) > 0) & np.isfinite(rounded)
        inward = np.nextafter(rounded, compute.type(-direction * np.inf))
        return np.where(special, estimate.astype(compute), np.where(outside, inward, rounded))

    return bound(-1), bound(1)


def compute_dtype(dtype):
    return np.float64 if dtype == torch.float64 else np.float32


@np.errstate(all="ignore")
def cast(operand, dtype):
    values = exact_values(operand)
    if dtype.is_floating_point:
        return round_to(values.astype(compute_dtype(dtype)), dtype)
    if values.dtype.kind != "f" or dtype == torch.bool:
        return wrap(values if values.dtype.kind == "f" else python_integers(values), dtype)
    low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    return each(lambda x: 0 if x != x else int(min(max(x, low), high)), numpy_dtype(dtype), values)


@np.errstate(all="ignore")
def bounds(name, operands):
    """The result's dtype, and the least and greatest acceptable values."""
    dtype = result_dtype(name, operands)
    arrays = [exact_values(operand) for operand in operands]
    if name in SHIFTS and not isinstance(operands[1], torch.Tensor):  # such a count does not wrap
        arrays[1] = np.array(operands[1] if 0 <= operands[1] < 64 else 64)
    if name in TESTS:
        exact = getattr(np, name)(cast(operands[0], common_dtype(operands)))
    elif name in LOGIC:
        exact = getattr(np, name)(*[array != 0 for array in arrays])
    elif name in COMPARISONS:
        common = common_dtype(operands)
        if common.is_floating_point:
            exact = COMPARISONS[name](*[cast(operand, common) for operand in operands])
        else:
            exact = COMPARISONS[name](*map(python_integers, arrays))
    elif dtype.is_floating_point:
        low, high = float_bounds(name, [array.astype(compute_dtype(dtype)) for array in arrays])
        return dtype, round_to(low, dtype), round_to(high, dtype)
    else:
        exact = integer_result(name, arrays, dtype)
    exact = np.asarray(exact, dtype=numpy_dtype(dtype))
    return dtype, exact, exact

"""The calls that the ONNX and TensorRT tests export, many to a graph."""

import itertools
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import torch
import torch.nn.functional as F

import torch_elemwise as te
from tests.support.checks import (
    ELEMENTWISE,
    INF,
    NAN,
    edge_values,
    is_defined,
    make_legal,
    random_values,
    short_name,
)
from tests.support.export_models import Lambda
from tests.support.oracle import BITS, DIVIDING, DTYPES, FLOATS, IN_FLOAT64, INTEGERS
from torch_elemwise._ir.table import OPS

# Those whose float results depend on a runtime's own approximations or on an FMA.
APPROXIMATE = {*IN_FLOAT64, "mul_add", "add_sigmoid", "add_tanh", "add_hardswish"}


class Call(NamedTuple):
    label: str
    function: Callable
    inputs: tuple[torch.Tensor, ...]
    op: str = ""
    expected: list | None = None  # where the right answer is known without running eager


def call(op, *operands, expected=None, **options):
    """The tensors among the operands become inputs of the graph."""

    def function(*tensors):
        given = iter(tensors)
        arguments = [next(given) if isinstance(x, torch.Tensor) else x for x in operands]
        return getattr(te, op)(*arguments, **options)

    def word(x):
        return f"{short_name(x.dtype)}{list(x.shape)}" if isinstance(x, torch.Tensor) else repr(x)

    words = [*map(word, operands), *(f"{key}={value}" for key, value in options.items())]
    tensors = tuple(x for x in operands if isinstance(x, torch.Tensor))
    return Call(f"{op}({', '.join(words)})", function, tensors, op, expected)


def samples(dtype, seed=0):
    return torch.cat([edge_values(dtype), random_values(dtype, 24, seed)])


def of_one_dtype(dtype):
    """Every op on every pair of sample values, with operands of three ranks."""
    x, y, z = samples(dtype)[:, None], samples(dtype, 1), random_values(dtype, 2, 2)[:, None, None]
    for op in ELEMENTWISE:
        operands = [x, y, z][: OPS[op].arity]
        if op in DIVIDING:
            operands[1] = y.clone()
        # TensorRT takes long to build the hundreds of layers of each, so one of them will do.
        is_long = (
            op in BITS[:3]
            and dtype.itemsize > 2
            and op != ("bitwise_xor" if dtype.itemsize == 8 else "bitwise_or")
        )
        if is_defined(op, *[dtype] * len(operands)) and not is_long:
            yield call(op, *make_legal(op, operands))
    for target in DTYPES:
        yield call("cast", y, target)
    matrices = random_values(dtype, 24).view(2, 3, 4)
    yield call("tril", matrices, 1, fill=-INF if dtype.is_floating_point else 1)
    yield call("triu", matrices)


def with_numbers():
    f32, f16, bf16, i64, i32, i8, u8, flags = (
        samples(getattr(torch, name))
        for name in ("float32", "float16", "bfloat16", "int64", "int32", "int8", "uint8", "bool")
    )
    for op in ("add", "sub", "mul", "div", "pow", "minimum", "maximum", "ge", "ne", "logical_and"):
        yield from (call(op, f32, 2.5), call(op, 3, f16), call(op, i32, 0.1), call(op, 2, i8))
    yield from (call("floor_divide", f32, 0.3), call("remainder", bf16, -0.7))
    for divisor in (-1, 3):
        yield from (call("floor_divide", i64, divisor), call("remainder", i8, divisor))
    for exponent in (0, 1, 13):
        yield from (call("pow", i64, exponent), call("pow", f32, exponent))
    yield from (call("pow", f32, -1), call("pow", f32, 0.5), call("pow", i32, torch.tensor(-3)))
    yield from (call("add", u8, 300), call("mul", i32, 2**40 + 3), call("add", i64, 2**53 + 1))
    yield from (call("eq", f16, 0.1), call("lt", bf16, 0.1), call("le", i64, 2**63))
    yield from (call("gt", 2**63, i8), call("add", f32, 2**63), call("add", flags, True))
    yield from (call("where", flags, 1.5, 0), call("where", True, i32, 7), call("mul", f32, NAN))
    yield from (call("clamp", f16, -1, 1), call("clamp", i32, None, 2.5), call("clamp", u8, 3))
    yield from (call("mul_add", i8, 3, -2), call("maximum", f32, -0.0), call("add", f32, 1e300))
    yield from (call("where", flags, 2, 2), call("where", flags, 0.0, -0.0))
    for x, mask in itertools.product((u8, i8, i32, i64), (0x0F, 0xF0, -16, 0x5A, 2**31 - 1, -1)):
        yield from (call(f"bitwise_{op}", x, mask) for op in ("and", "or", "xor"))
    for x, count in itertools.product((u8, i8, i32, i64), (0, 4, 7, 31, 63, 256, -1)):
        yield from (call(f"bitwise_{way}_shift", x, count) for way in ("left", "right"))
    yield from (call("bitwise_left_shift", 1, i32), call("fmod", i32, -3), call("fmod", f32, 0.3))
    f64 = samples(torch.float64)
    yield from (call("add", f64, 1e-60), call("mul", f64, 1 + 1e-12), call("div", f64, 1 + 1e-12))


def quotients():
    """Divisors that TensorRT would invert: numbers, weights, and inputs that broadcast."""
    x, weights = samples(torch.float32), samples(torch.float32, 1)
    for divisor in (0.3, 3e38, 1e-40, 2.0**127, 2.0**-128, 0.0, INF, torch.tensor(0.3)):
        yield call("div", x, divisor)
    small = torch.tensor([0, 2e-38, -3e-37])
    yield from (call(op, small, 1e-40) for op in ("remainder", "floor_divide"))
    yield Call("by weights", lambda a: te.div(a, weights.to(a.device)), (x[:, None].clone(),))
    yield Call("of weights", lambda a: te.div(weights.to(a.device), a), (torch.tensor([0.3]),))
    yield Call("fused quotient", te.fuse(lambda a: a / 0.3 - a), (x,))


def of_mixed_dtypes():
    dtypes = [dtype for dtype in DTYPES if dtype not in (torch.int16, torch.float64)]
    values = {dtype: samples(dtype) for dtype in dtypes}
    columns = {dtype: x[:, None].clone() for dtype, x in values.items()}
    scalars = {dtype: random_values(dtype, 1, 3)[0] for dtype in dtypes}
    ops = itertools.cycle(["add", "lt", "mul", "maximum", "div"])
    for first, second in itertools.permutations(dtypes, 2):
        other = columns if dtypes.index(first) < dtypes.index(second) else scalars
        yield call(next(ops), values[first], other[second])
    for dtype in (torch.uint8, torch.int8, torch.float16):
        yield call("mul", scalars[dtype], scalars[dtype])
    yield from (call("relu", scalars[torch.float32]), call("ceil", scalars[torch.int32]))
    yield call("add", torch.ones(0, 3), torch.ones(3))
    yield call("add", torch.ones([2] * 8), torch.ones(2))


def triangles():
    x = random_values(torch.float32, 120).view(2, 3, 4, 5)
    for diagonal in (0, -2, 7, torch.tensor(1), torch.tensor([[[[[-1]]]]], dtype=torch.int32)):
        yield from (call("triu", x, diagonal), call("tril", x, diagonal, fill=-INF))
    yield call("trilu", x, torch.tensor([[1], [-1]]), upper=False, fill=NAN)
    yield call("trilu", x, torch.tensor([[0, 1, 2]], dtype=torch.int8))
    yield call("tril", x.half(), fill=0.1)
    yield call("triu", torch.ones(1, 1))
    yield call("triu", torch.ones(2, 0, 3))


def quantized():
    real = torch.cat([samples(torch.float32), torch.arange(-40, 40) * 0.125])
    codes = {dtype: samples(dtype) for dtype in INTEGERS if dtype != torch.int64}
    q = torch.arange(-128, 128).to(torch.int8)
    other = q[::17, None].clone()
    for op in OPS:
        if OPS[op].family == "quantized" and op != "requantize":
            second = [other, 0.11, -5] if OPS[op].arity == 8 else []
            yield call(op, q, 0.03, 19, *second, 0.07, -3)
    for dtype, x in codes.items():
        yield from (call("quantize", real, 0.25, 3, dtype), call("dequantize", x, 0.1, 3))
        yield call("requantize", q, 0.1, 0, 0.3, 1, out_dtype=dtype)
    yield call("quantize", real, 0.25, rounding="half_away")
    yield call("quantize", real, 0.3, quant_min=-8, quant_max=7)
    yield call("fake_quantize", real.half(), 0.3, 128, torch.uint8)
    yield call("dequantize", q, 0.1, 0, torch.bfloat16)
    yield call("qadd", real, 1.0, 0, codes[torch.uint8][:, None], 0.1, 128, 0.2, 7)
    yield call("quantize", torch.tensor(1.7), 0.1)
    grid, scales = (
        torch.randn(3, 4, 2, generator=torch.Generator().manual_seed(0)),
        real[1:5].clone(),
    )
    yield call("quantize", grid, scales, torch.tensor([0, 1, -1, 9]), axis=1)
    yield call("fake_quantize", grid, scales[:3, None, None] * grid.abs()[:, :, :1] / 9, 1)


def symmetric_int8():
    """The forms that become Q/DQ layers. Scales are powers of 2, so dividing by them is exact."""
    real = torch.cat([torch.arange(-45, 45) * 0.125, torch.tensor([INF, -INF, 1e10, -1e10, 0, 99])])
    q = torch.arange(-128, 128).to(torch.int8)
    for shape in ((-1,), (2, -1), (2, 2, -1), (2, 2, 2, -1), (1, 2, 2, 2, -1)):
        yield call("quantize", real.view(shape).clone(), 0.25)
        yield call("dequantize", q.view(shape).clone(), 0.1)
    yield from (call("fake_quantize", real.half(), 0.5), call("requantize", q, 0.25, 0, 0.5, 0))
    for op in ("qadd", "qadd_relu", "qmul"):
        yield call(op, q, 0.25, 0, q[:, None].clone(), 0.125, 0, 0.5, 0)
    yield call("qrelu", q, 0.25, 0, 0.125, 0)


def per_channel_activations():
    """Symmetric int8 with constant scales, which would be Q/DQ layers if they were weights."""
    scales = torch.tensor([0.25, 0.1, 3.0, 0.007])
    real, q = torch.linspace(-9, 9, 64).view(-1, 4), torch.arange(-128, 128).to(torch.int8)
    for op, x in (("quantize", real), ("fake_quantize", real), ("dequantize", q.view(-1, 4))):
        function = getattr(te, op)
        yield Call(
            f"{op} by channel", lambda a, f=function: f(a, scales.to(a.device), axis=1), (x,)
        )


def fused():
    x, y = torch.linspace(-4, 4, 33), torch.linspace(-3, 5, 7)[:, None]
    counts, q = torch.arange(33, dtype=torch.int32), torch.arange(-16, 17).to(torch.int8)
    several = te.fuse(lambda a, b, n, s: (a * s + b, a > 0, n // 3, te.cast(a, a.dtype), b * 2))
    for i in range(5):
        yield Call(f"output {i}", lambda *a, i=i: several(*a, 0.5)[i], (x, y, counts))
    swiglu = te.fuse(lambda gate, up: F.silu(gate) * up)
    yield Call("swiglu", swiglu, (x.bfloat16(), y.bfloat16()), "silu")
    yield Call("unrounded half", te.fuse(lambda a: a * 30000 / 20000), (x.half(),))
    yield Call("rounded half", te.fuse(lambda a: (a / 3).half().float() * 3), (x,))
    yield Call("inner int16", te.fuse(lambda n: (n.to(torch.int16) * 3000).int()), (counts,))
    residual = te.fuse(lambda a, b: te.quantize(te.add_relu(a, te.dequantize(b, 0.1, 19)), 0.1, 5))
    yield Call("residual", residual, (x, q))
    yield Call("0-dim output", lambda a, s: te.fuse(lambda a, s: (a + s, -s))(a, s)[1], (x, x[3]))
    codes = samples(torch.uint8)
    yield Call("uint8 between nodes", lambda a: te.mul(te.add(a, 200), a), (codes,))
    yield Call("int8 between nodes", lambda a: te.dequantize(te.add(a, 120), 0.5), (q,))
    yield Call("numbers alone", lambda a: te.add(a, te.mul(3, 0.1)), (x,))


def known_faults():
    def row(op, *operands, expected, dtype=torch.float32, **options):
        tensors = [torch.tensor(x, dtype=dtype) if isinstance(x, list) else x for x in operands]
        return call(op, *tensors, expected=expected, **options)

    i32, i64, i8 = torch.int32, torch.int64, torch.int8
    yield row("floor_divide", [1.0], [0.1], expected=[9])
    yield row("floor_divide", [1.0, 0.05], 0.1, expected=[9, 0])
    yield row("floor_divide", [8388609.0, 1.0], 0.3, expected=[27962028, 3])
    yield from (row(op, [3.4e38], expected=[3.4e38]) for op in ("gelu", "gelu_tanh"))
    yield row("remainder", [2.0**127], [0.25], expected=[0])
    yield row("minimum", [NAN, 2], [2, NAN], expected=[NAN, NAN])
    yield row("minimum", [NAN], 2, expected=[NAN])
    yield row("clamp", [NAN], 0, 6, expected=[NAN])
    yield row("mul", [3], 0.5, dtype=i32, expected=[1.5])
    yield row("floor_divide", [7], 2, dtype=i32, expected=[3])
    yield row("div", [7], [2], dtype=i64, expected=[3.5])
    yield row("remainder", [2**31 - 1], 32, dtype=i32, expected=[31])
    yield row("floor_divide", [-(2**63)], [-1], dtype=i64, expected=[-(2**63)])
    yield row("remainder", [-(2**31)], [-1], dtype=i32, expected=[0])
    yield row("floor_divide", [5, -5], [0, 0], dtype=i32, expected=[0, 0])
    yield row("mul", torch.tensor(131072.0), [0.25], dtype=torch.float16, expected=[32768])
    yield row("lt", [5], 256, dtype=torch.uint8, expected=[True])
    yield row("gt", [5], -1, dtype=torch.uint8, expected=[True])
    yield row("triu", [[1, 1]], 2**63 - 1, expected=[[0, 0]])
    yield row("triu", [[1, 1]], -(2**63), expected=[[1, 1]])
    yield row("tril", [[1, NAN, INF]], fill=2, expected=[[1, 2, 2]])
    yield row("qadd", [1, 3, 5], 0.5, 0, [0], 0.5, 0, 1.0, 1, dtype=i8, expected=[1, 3, 3])
    yield row("qmul", [100], 1.0, 0, [100], 1.0, 0, 1e-6, 0, dtype=i8, expected=[127])
    yield row("quantize", [INF, 1e10], 1.0, expected=[127, 127])
    for x, expected in (([0.0], [1e-9]), (torch.tensor(0.0), 1e-9)):
        yield row("add", x, 1e-9, expected=expected)
    yield row("sub", [0.0], 1e-9, expected=[-1e-9])
    yield row("mul", [1.0], 1.000001, expected=[1.000001])
    yield row("div", [1.000001], 1.000001, expected=[1])


# Each graph costs seconds whatever its size, so there are few.
_GROUPS = {
    "integers": [partial(of_one_dtype, dtype) for dtype in (torch.bool, *INTEGERS)],
    "floats": [partial(of_one_dtype, dtype) for dtype in FLOATS],
    "numbers and mixed dtypes": [with_numbers, quotients, of_mixed_dtypes, known_faults],
    "quantized": [quantized, symmetric_int8, per_channel_activations],
    "triangles and fused": [triangles, fused],
}
WITHOUT_TENSORRT = "int16 and float64"
WIDE_BITS = "bitwise nodes"  # TensorRT's ONNX parser has none
TENSORRT_GROUPS = [*_GROUPS, WIDE_BITS]


def result_dtype(call):
    return call.function(*[x.to("meta") for x in call.inputs]).dtype


@cache
def _grouped():
    groups = {name: [] for name in (*TENSORRT_GROUPS, WITHOUT_TENSORRT)}
    for name, sources in _GROUPS.items():
        for call in itertools.chain.from_iterable(source() for source in sources):
            dtypes = {result_dtype(call), *(x.dtype for x in call.inputs)}
            is_apart = dtypes & {torch.int16, torch.float64}
            has_bitwise_node = call.op in BITS[:3] and len(call.inputs) == 2
            has_bitwise_node &= result_dtype(call).itemsize > 1
            groups[
                WITHOUT_TENSORRT if is_apart else WIDE_BITS if has_bitwise_node else name
            ].append(call)
    return groups


@cache
def exported_group(name):
    """The calls, their inputs, and a program with one output for each call."""
    return _exported(_grouped()[name])


@cache
def exported_parts(name, length=48):
    """Gives the same in parts, since the time of ONNX's optimizer grows as a graph's square."""
    calls = _grouped()[name]
    count = -(-len(calls) // length)
    return [_exported(calls[first::count]) for first in range(count)]


def _exported(calls):
    inputs = tuple({id(x): x for call in calls for x in call.inputs}.values())
    position = {id(x): i for i, x in enumerate(inputs)}

    def all_calls(*given):
        return tuple(
            call.function(*[given[position[id(x)]] for x in call.inputs]) for call in calls
        )

    return calls, inputs, torch.export.export(Lambda(all_calls), inputs)

"""A few dozen fused programs that between them cover the generated CUDA kernels.

Each costs a compile, so one program computes many ops, and an input says which of them an element
of the output shows.
"""

import itertools
import os
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import bfloat16, float16, float32, float64, int8, int16, int32, int64, uint8

import torch_elemwise as te
from benchmarks import chains
from tests.support import oracle
from tests.support.checks import ELEMENTWISE, is_defined, random_values, short_name
from tests.support.fuse_graphs import Value, random_expression
from torch_elemwise._ir.table import OPS

ROWS, COLS = 37, 80


def strided(x):
    return torch.stack([x, x], -1)[..., 0]


def misaligned(x, by):
    return torch.cat([x.flatten()[:by], x.flatten()])[by:].view(x.shape)


def many_dimensions(x, i):
    # No two can be merged.
    return x.as_strided([2] * 17, [(dim * dim + i) % 23 for dim in range(17)])


# How input number i is made from a dense matrix.
LAYOUTS = {
    "dense": lambda x, i: x,
    "ragged": lambda x, i: x.flatten()[:1031].clone(),
    "misaligned": lambda x, i: misaligned(x, i + 1),
    "first transposed": lambda x, i: x.t().contiguous().t() if i == 0 else x,
    "others transposed": lambda x, i: x if i == 0 else x.t().contiguous().t(),
    "strided": lambda x, i: strided(x) if i % 2 else x,
    "rows and columns": lambda x, i: [x, x[0].clone(), x[:, :1].clone()][i % 3],
    "short rows": lambda x, i: (x[0, :3] if i else x.flatten()[:2100].view(-1, 3)).clone(),
    "one element": lambda x, i: x[:1, :1].clone() if i else x,
}


class Case(NamedTuple):
    function: Callable
    # For each argument a dtype, or a function from a seed to a dense matrix or a number.
    arguments: list
    layouts: dict = LAYOUTS

    def inputs(self, layout, seed):
        for i, kind in enumerate(self.arguments):
            x = kind(100 * seed + i) if callable(kind) else matrix(kind, 100 * seed + i)
            yield layout(x, i) if isinstance(x, torch.Tensor) else x

    def run(self):
        fused = te.fuse(self.function)
        for seed, layout in enumerate(self.layouts.values()):
            fused(*self.inputs(layout, seed))


def matrix(dtype, seed):
    return random_values(dtype, ROWS * COLS, seed).view(ROWS, COLS)


def selector(seed):
    return torch.randint(128, (ROWS, COLS), generator=torch.Generator().manual_seed(seed)).byte()


def scale(seed):
    return 0.02 + seed / 4096


def zero_point(seed):
    return seed % 101


def choose(which, results):
    assert len(results) <= 128
    which = which % len(results)
    chosen = results[0]
    for i, result in enumerate(results):
        chosen = te.where(which == i, result, chosen)
    return chosen


def by_dtype(which, results):
    """An output for each dtype among the results."""
    dtypes = dict.fromkeys(result.dtype for result in results)
    return tuple(choose(which, [x for x in results if x.dtype == dtype]) for dtype in dtypes)


def every_op(dtype):
    def apply(name, x, y, z):
        if name == "where":
            return te.where(x > y, y, z)
        if name in ("floor_divide", "remainder", "fmod") and not dtype.is_floating_point:
            y = te.where(y == 0, 1, y)
        if name in ("sin", "cos", "tan"):  # larger angles go to a library, which differs on a GPU
            x = te.clamp(te.cast(x, dtype if dtype.is_floating_point else float32), -1e5, 1e5)
        return getattr(te, name)(*[x, y, z][: OPS[name].arity])

    names = [name for name in ELEMENTWISE if is_defined(name, *[dtype] * OPS[name].arity)]
    exponents = [1, 2, 3, -1, -2, 0.5, -0.5] if dtype.is_floating_point else [1, 2, 3]

    def function(which, x, y, z):
        results = [apply(name, x, y, z) for name in names]
        results += [x**exponent for exponent in exponents] + [te.clamp(x, 0, 1), x * y > z]
        # Widening again is exact, and keeps the outputs within their limit.
        casts = [te.cast(x, to) for to in oracle.DTYPES]
        results += [te.cast(x, float64 if x.dtype.is_floating_point else int64) for x in casts]
        return by_dtype(which, results)

    return Case(function, [selector, dtype, dtype, dtype])


def every_quantized_dtype(parameters, *kinds):
    def function(which, x, half, double, *rest):
        integers, (s, z) = rest[:4], parameters(*rest[4:])
        results = [te.dequantize(q, s, z, to) for q in integers for to in (float32, float16)]
        results += [te.dequantize(integers[0], s, z, to) for to in (bfloat16, float64)]
        for q, rounding in itertools.product(integers, ["half_even", "half_away"]):
            results += [
                te.quantize(x, s, z, q.dtype, rounding=rounding),
                te.quantize(half, s, z, q.dtype, quant_min=3, quant_max=120, rounding=rounding),
                te.qadd(q, s, z, double, s, 0, s, z, rounding=rounding),
                te.fake_quantize(x, s, z, q.dtype, rounding=rounding),
            ]
        return by_dtype(which, results)

    return Case(function, [selector, float32, bfloat16, float64, int8, uint8, int16, int32, *kinds])


def int8_residual(x, y, s, z):
    return te.quantize(torch.relu(te.dequantize(x, s, z) + te.dequantize(y, 0.03, -128)), s, 19)


# The chains of real models, whose kernels must be fast and quick to compile.
HOT = {
    "gelu": Case(chains.gpt2_gelu, [float32]),
    "swiglu": Case(chains.swiglu, [bfloat16, bfloat16]),
    "rmsnorm": Case(
        lambda x, variance, weight, eps: weight * (x * torch.rsqrt(variance + eps)).to(bfloat16),
        [float32, float32, bfloat16, scale],
    ),
    "rope": Case(chains.rope, [bfloat16] * 4),
    "add-relu": Case(lambda x, y: torch.relu(x + y), [float32, float32]),
    "int8-residual": Case(int8_residual, [int8, int8, scale, zero_point]),
    "mixed-residual": Case(
        lambda x, q, s, z: te.quantize(torch.relu(x + te.dequantize(q, s, z)), s, z, uint8),
        [float32, uint8, scale, zero_point],
    ),
    "masked-scores": Case(lambda x, mask, s: x * s + mask, [float32, float32, scale]),
    "image": Case(chains.normalised, [uint8, float32, float32]),
    "table": Case(
        lambda q, s, z: te.quantize(F.gelu(te.dequantize(q, s, z)) * 2, s, z),
        [int8, scale, zero_point],
    ),
}


def most_operands(*inputs):
    values = [te.cast(x, float64) * y for x, y in zip(inputs[:8], inputs[8:], strict=True)]
    sums = list(itertools.accumulate(values))
    return tuple(
        te.cast(sums[-1] - x, dtype) for x, dtype in zip(sums, oracle.DTYPES[2:], strict=True)
    )


def most_constants(q):
    for i in range(511):
        q = te.qadd(q, 0.5 + i / 4096, i % 7, i % 5 - 2, 0.25, 1, 0.5 + i / 2048, i % 3)
    return te.neg(q)


def outputs_in_two_layouts(x, y):
    first = torch.relu(y * 3)
    return x * first, first, first > 1, x


# Each is one detail away from the form of a quantized op.
NEAR_MISSES = {
    "other-parameters": Case(lambda x: te.dequantize(te.quantize(x, 0.1, 3), 0.2, 5), [float32]),
    "rounded-between": Case(
        lambda q: te.quantize(te.dequantize(q, 0.013, 3).half(), 0.007), [int16]
    ),
    "computed-scale": Case(lambda x, s: te.quantize(x, s.abs()), [float32, float32]),
    "second-output": Case(
        lambda q: (te.quantize(real := te.dequantize(q, 0.1, 3), 0.3), real), [int8]
    ),
}

GENERATED = {
    **HOT,
    **NEAR_MISSES,
    **{f"every-op-{short_name(dtype)}": every_op(dtype) for dtype in oracle.DTYPES},
    "number-parameters": every_quantized_dtype(lambda s, z: (s, z), scale, zero_point),
    "tensor-parameters": every_quantized_dtype(lambda s, z: (s, z), float32, int64),
    "step-parameters": every_quantized_dtype(lambda s, z: (s / 8, z + z), float16, int16),
    "most-operands": Case(most_operands, oracle.DTYPES + oracle.DTYPES[1:7]),
    "most-constants": Case(most_constants, [int16]),
    "two-layouts": Case(
        outputs_in_two_layouts,
        [float16, int8],
        {
            name: LAYOUTS[name]
            for name in [
                "dense",
                "ragged",
                "misaligned",
                "first transposed",
                "others transposed",
                "strided",
            ]
        },
    ),
    "bool-table": Case(lambda q: torch.sigmoid(q / 16) > 0.3, [uint8]),
    "many-dimensions": Case(
        lambda x, y: (x * y + 1, x < y), [int8, int8], {"many dimensions": many_dimensions}
    ),
}


def random_graphs():
    """Inputs keep their random strides but get one shape, so that a graph runs as one kernel."""
    for seed in itertools.count():
        expression = random_expression(seed, max_steps=40)
        inputs, steps = expression.inputs, expression.steps
        shapes = {i: x.shape for i, x in enumerate(inputs) if getattr(x, "ndim", 0)}
        varying, unused = set(shapes), set()
        for position, (_, operands, _) in enumerate(steps, len(inputs)):
            sources = {x.position for x in operands if isinstance(x, Value)}
            if sources & varying:
                varying.add(position)
                unused = (unused - sources) | {position}
        outputs = sorted(unused | (set(expression.outputs) & varying))[-8:]
        if len(varying) >= 20 and len(outputs) > 1:
            shape = torch.broadcast_shapes(*shapes.values())
            arguments = [x.expand(shape) if i in shapes else x for i, x in enumerate(inputs)]
            makers = [lambda _, x=x: x for x in arguments]
            yield Case(expression._replace(outputs=outputs), makers, {"its own": lambda x, i: x})


GRAPH_COUNT = int(os.environ.get("ELEMWISE_GRAPHS", "10"))
RANDOM = {f"random-{i}": case for i, case in zip(range(GRAPH_COUNT), random_graphs(), strict=False)}
GENERATED |= RANDOM

# These have the form of one op, with what only a fused program can give it.
SINGLE_OPS = {
    "square": Case(lambda x: x * x, [bfloat16]),
    "half-comparison": Case(lambda x, s: x > s, [float16, scale]),
    "rounded-product": Case(lambda x, y: (x * y).half(), [float32, int8]),
    "qadd": Case(lambda x, s: te.qadd(x, s, 3, x, s, 1, 0.1, 2), [int8, float32]),
    "fake-quantize": Case(lambda x, s, z: te.fake_quantize(x, s, z), [float16, float32, int8]),
}
CASES = GENERATED | SINGLE_OPS
# These differ in how they move data, and not only in arithmetic. Each layout costs them a compile.
OF_LAYOUTS = [*HOT, *RANDOM, *SINGLE_OPS, "most-operands", "two-layouts", "many-dimensions"]
# The width of an index does not meet the arithmetic, so these few cover the ways to index.
OF_INDICES = ["rope", "image", "table", "qadd", "most-operands", "two-layouts", "many-dimensions"]

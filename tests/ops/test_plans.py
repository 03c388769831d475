"""Each fast path of the precompiled kernels is taken.

A lost one would otherwise show only in a benchmark.
"""

import re

import pytest
import torch
import torch.nn.functional as F

import torch_elemwise as te
from torch_elemwise._runtime.extension import _C
from torch_elemwise._runtime.plans import plan_of

pytestmark = pytest.mark.usefixtures("precompiled")
x = torch.randn(64, 256)
q = torch.ones(64, 256, dtype=torch.int8)
channel = torch.ones(64, 1)


def kernels(function, *arguments):
    return re.findall(r"v\d+: \w+ = (.*?) of ", plan_of(function, *arguments))


def test_a_plan_goes_from_the_program_down_to_the_kernels():
    plan = plan_of(te.fuse(lambda a, b: F.silu(a) * b), x[:2], x[0])
    assert plan.splitlines() == [
        "program",
        "  n0: float32 = operand 1",
        "  n1: float32 = operand 2",
        "  n2: float32 = silu in float32 of n0",
        "  n3: float32 = mul in float32 of n2 n1",
        "  outputs n3",
        "loop",
        "  sizes 2 256",
        "  operand 0 has byte strides 1024 4",
        "  operand 1 has byte strides 1024 4",
        "  operand 2 has byte strides 0 4",
        f"kernels for {_C.instruction_set()}",
        "  v0: float32 = operand 1",
        "  v1: float32 = map(silu) of v0",
        "  v2: float32 = operand 2",
        "  v3: float32 = map(mul) of v1 v2, into operand 0",
        "tiles of 2 by 256",
    ]


@pytest.mark.parametrize(
    ("function", "arguments", "expected"),
    [
        (te.add, (x.half(), q), ["map(add)"]),  # converted as they are loaded
        (te.add, (q.int(), q.long()), ["map(add)"]),
        (te.mul, (x, x.double()), ["map(mul)"]),
        (te.add, (q.short(), q.long()), ["convert", "map(add)"]),
        (te.where, (x > 0, q.long(), 3), ["map(where)"]),
        (te.where, (x > 0, x.half(), 0.1), ["raw(where)"]),
        (te.isfinite, (q.long(),), ["fill"]),
        (te.pow, (x, 2), ["map(square)"]),
        (te.pow, (x, -0.5), ["map(inverse_root)"]),
        (te.clamp, (x, 0, 6), ["map(bound)"]),
        (te.abs, (x.bfloat16(),), ["sign bit(bitwise_and)"]),
        (te.cast, (x.half(), torch.float16), ["copy"]),
        (te.quantize, (x, 0.1, 3), ["quantized"]),
        (te.dequantize, (q, channel, channel.long()), ["convert", "dequantize"]),
        (te.qadd_relu, (q, 0.1, 0, q, 0.2, 3, 0.3, 1), ["quantized(add_relu)"]),
        (te.qmul, (q, channel, 0, x, 1, 0, channel, 1), ["map(reciprocal)", "quantized(mul)"]),
        (te.qgelu, (q, 0.1, 0, 0.2, 0), ["table"]),
        (te.fuse(lambda a: F.gelu(a * 0.1).tanh()), (q,), ["table"]),
        (te.fuse(lambda a: (a.exp() * a).half()), (x,), ["map(exp)", "map(mul)"]),
        (te.fuse(lambda a, b: (-a, -b)), (x.half(), x.half()), ["sign bit(add)"] * 2),
    ],
)
def test_the_kernels_that_are_chosen(function, arguments, expected):
    assert kernels(function, *arguments) == expected


@pytest.mark.parametrize(
    ("function", "arguments", "expected"),
    [
        (te.add, (x, x), "no tiles"),
        (te.add, (x, x.t().contiguous().t()), r"through a buffer\n.*\ntransposed tiles"),
        (te.add, (torch.ones(999, 3), torch.ones(3)), r"kept for later tiles\n.*\nflattened tiles"),
        (te.fuse(lambda a, b: a * b.exp()), (x, x[0]), r"map\(exp\) of v1, kept for later tiles"),
        (te.tril, (x,), "triangle of whole rows"),
        (te.tril, (x.t(),), "triangle of blocks"),
        (te.tril, (torch.ones(500, 3, 3),), r"map\(where\)"),
    ],
)
def test_the_way_through_memory(function, arguments, expected):
    assert re.search(expected, plan_of(function, *arguments))


def test_a_broadcast_gradient_is_summed_as_it_is_computed():
    weight = torch.ones(256, requires_grad=True)
    result = te.mul(torch.ones(512, 256), weight)
    assert "summed into operand 0" in plan_of(result.backward, torch.ones(512, 256))


@pytest.mark.skipif(_C.instruction_set() != "avx512", reason="needs AVX-512")
def test_a_lone_cheap_step_that_streams_takes_narrower_vectors():
    large = torch.ones(1 << 20)
    assert "kernels for avx2" in plan_of(te.neg, large)
    for op in (te.exp, te.sqrt, te.reciprocal):
        assert "kernels for avx512" in plan_of(op, large)


def test_plans_are_kept_only_on_request():
    te.neg(x)
    assert plan_of(int) == ""

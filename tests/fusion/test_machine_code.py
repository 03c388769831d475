"""Generated code has the bits of the precompiled kernels, and stays within its tensors."""

import functools
import math
import random
import re

import pytest
import torch
import torch.nn.functional as F

import torch_elemwise as te
from benchmarks import kernels
from tests.support.checks import assert_same_bits, edge_values, random_values
from tests.support.machine_code import assert_same_both_ways, needs_generator
from tests.support.row_functions import FUNCTIONS, inputs, norm_and_rope, rms_norm
from torch_elemwise._runtime import jit
from torch_elemwise._runtime.plans import plan_of

pytestmark = [pytest.mark.kernels, pytest.mark.cpu_only, needs_generator]
FLOATS = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
LENGTHS = [2, 3, 8, 16, 24, 32, 33, 48, 64, 100, 128, 576, 1000, 1024, 1056, 2050, 4096]


def laid_out(x, rng):
    kind = rng.choice(["dense", "dense", "dense", "padded", "columns", "permuted", "every other"])
    if kind == "padded":
        return F.pad(x, (0, 3))[..., :-3]
    if kind == "columns":
        return x.movedim(-1, 0).contiguous().movedim(0, -1)
    if kind == "permuted":
        return x.transpose(0, 1).contiguous().transpose(0, 1)
    return torch.stack([x, x], -1)[..., 0] if kind == "every other" else x


def updated(x, y, w):
    x.sub_(x.mean(-1, keepdim=True)).mul_(w)
    y.add_(x.abs().sqrt())
    return ()


OF_ANY_SHAPE = {
    "rms_norm": lambda x, y, w: rms_norm(x, w),
    "add and rms_norm": lambda x, y, w: (rms_norm(h := x + y, w), h),
    "layer_norm": lambda x, y, w: F.layer_norm(x, w.shape, w, w * 2),
    "group_norm": lambda x, y, w: F.silu(F.group_norm(x, 1, y[0, :, 0], y[0, :, 1])),
    "softmax": lambda x, y, w: (x * 8 + w.log()).softmax(-1),
    "extremes": lambda x, y, w: (x.amax(-1), x.abs().amax(-1), (x * 0).amin(-1), x.argmax(-1)),
    "integers": lambda x, y, w: ((x * 99).long().sum(-1), (x * 9).char().amin(-1), (x > y).any(-1)),
    "down columns": lambda x, y, w: (x / x.exp().sum(1, keepdim=True), (x * y).amax((0, 1))),
    "of all": lambda x, y, w: F.mse_loss(x, y),
    "cross_entropy": lambda x, y, w: F.cross_entropy(x[0], (y[0, :, 0] > 0).long()),
    "broadcasts": lambda x, y, w: x * w.sigmoid() + y[..., :1].exp() / (y[:, :1] + 3),
    "rare paths": lambda x, y, w: x.log() + (y * 1e5).sin() + x.pow(w) + x % y,
    "mixed dtypes": lambda x, y, w: ((x.double() * y).half(), (x * 300).to(torch.uint8) // 3),
    "triangle": lambda x, y, w: (x * w).tril(5) + y,
    "in place": updated,
}


@pytest.mark.parametrize("name", OF_ANY_SHAPE)
def test_any_shape_and_layout(name, set_threads):
    fused, rng = te.fuse(OF_ANY_SHAPE[name]), random.Random(name)
    for length in rng.sample(LENGTHS, 9):
        set_threads(rng.choice([1, 2]))
        rows = rng.choice([1, 5, 37, 160] if length > 128 else [1, 8, 37, 300, 1100])
        shape, dtype = (rng.choice([1, 3]), rows, length), rng.choice([*FLOATS, *FLOATS[:2]])
        x, y = (
            laid_out(torch.randn(shape).to(dtype), random.Random(length + i))
            for i in (0, rng.randrange(2))
        )
        w = torch.randn(length).relu().to(dtype)
        if rng.random() < 0.3:
            x[0, 0, -1] = rng.choice([math.nan, math.inf, -0.0])
        trains = name not in ("in place", "integers", "mixed dtypes") and rng.random() < 0.5
        assert_same_both_ways(fused, *(v.requires_grad_(trains) for v in (x, y, w)))


@pytest.mark.parametrize("dtype", FLOATS[:3])
@pytest.mark.parametrize("length", [255, 256, 321, 4200])
def test_costly_steps_on_long_rows(length, dtype):
    """These take blocks of four registers."""
    x, y = (random_values(dtype, 3 * length).view(3, length) for _ in "xy")
    codes = torch.randint(256, (3, length // 2), dtype=torch.uint8)
    for function in (
        lambda x, y, _: F.gelu(x) * y[0].flip(0).log() + (x * 1e5).sin() / y[:, :1],
        lambda x, y, _: (x.exp() > y, (y.tanh() * 99).char() // 3),
        lambda x, y, _: y.mul_(x.sigmoid()),
        lambda x, y, codes: (codes.repeat_interleave(2, 1) * x[:, : length // 2 * 2]).exp(),
    ):
        assert_same_both_ways(te.fuse(function), x, y, codes)


def test_each_range_of_quantization_has_its_own_code():
    x = torch.cat([torch.arange(-300, 300) / 2, edge_values(torch.float32)])
    for dtype, zero_point in [(torch.int8, -3), (torch.uint8, 0), (torch.uint8, 200)]:
        for options in [{}, {"quant_min": 1}, {"quant_max": 90}, {"rounding": "half_away"}]:
            quantize = functools.partial(te.quantize, dtype=dtype, **options)
            assert_same_both_ways(quantize, x, 1.0, zero_point)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_function_of_rows(name):
    dtype = random.Random(name).choice(FLOATS)
    assert_same_both_ways(te.fuse(FUNCTIONS[name]), *(x.requires_grad_() for x in inputs(dtype)))


@pytest.mark.parametrize("dtype", FLOATS[:2])
@pytest.mark.parametrize("format", ["int8", "int4", "fp8_e4m3", "mxfp8", "mxfp4", "nvfp4"])
def test_block_formats(format, dtype):
    block = {"int8": 64, "int4": 32, "fp8_e4m3": -1}.get(format)

    @te.fuse
    def there_and_back(x, w):
        data, scale = te.quantize_blocks(rms_norm(x, w), format, block)
        return data, scale, te.quantize_blocks(x, format, block)

    for rows, length in [(1, 64), (37, 192), (5, 2048)]:
        x = random_values(dtype, rows * length).view(rows, length)
        x[rows // 2 :] = torch.randn(rows - rows // 2, length)
        assert_same_both_ways(there_and_back, x, torch.randn(length).to(dtype))
        assert_same_both_ways(
            lambda data, scale: te.dequantize_blocks(data, scale, format, block, dtype=dtype),
            *te.quantize_blocks(x, format, block),
        )


@pytest.mark.parametrize(("channels", "side"), [(64, 32), (320, 64), (96, 7), (32, 32)])
def test_channels_last_group_norm(channels, side):
    x = torch.randn(2, channels, side, side).contiguous(memory_format=torch.channels_last)
    operands = [v.requires_grad_() for v in (x, *torch.randn(2, channels))]
    assert_same_both_ways(te.fuse(kernels.group_norm_silu), *operands)


@pytest.mark.parametrize("flushes", [False, True])
def test_dividing_by_one_value_is_correctly_rounded(flushes, set_threads):
    set_threads(1)
    edges = edge_values(torch.float32)
    exponents = torch.arange(-149.0, 128).exp2()
    # A wrong lane sends its whole block to the divider, so each block has one size.
    x = (torch.rand(277, 64) + 1) * exponents[:, None] * torch.randn(277, 64).sign()
    x = torch.cat([x.flatten(), edges.repeat_interleave(32), torch.randn(1 << 14)])
    divisors = torch.cat([edges, (torch.rand(277) + 1) * exponents, 2 - exponents[120:130]])
    fused = te.fuse(lambda x, y: (x / y, (x / y).round(), te.cast(x / y, torch.float8_e5m2)))
    rounded = te.fuse(lambda x, y: (x / y).round())
    with jit.using(jit.Mode.ALWAYS):
        torch.set_flush_denormal(flushes)
        try:
            expected = x / divisors[:, None]
            assert torch.equal(
                rounded(x, divisors[:, None]).nan_to_num().view(torch.int32),
                expected.round().nan_to_num().view(torch.int32),
            )
            found = fused(x, divisors[:, None])[0]
        finally:
            torch.set_flush_denormal(False)
    assert_same_bits(found, expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_copy_keeps_every_bit(dtype):
    x = torch.arange(-(2**15), 2**15).short().view(2, -1).view(dtype)
    with jit.using(jit.Mode.ALWAYS):
        swapped = te.fuse(lambda x: torch.cat([x[1], x[0]]))(x)
    assert torch.equal(swapped.view(torch.int16), x.view(torch.int16).flip(0).flatten())


@pytest.mark.parametrize("length", [5, 64, 77])
def test_only_elements_of_the_tensor_can_fail(length):
    fused, x = te.fuse(lambda x, y: (x + 1) // y), torch.arange(1, length + 1)
    with jit.using(jit.Mode.ALWAYS):
        assert torch.equal(fused(x, x), (x + 1) // x)
        with pytest.raises(RuntimeError, match="ZeroDivisionError"):
            fused(x, x - length)


@pytest.mark.parametrize("dtype", FLOATS)
def test_each_call_has_its_own_numbers(dtype):
    @te.fuse
    def steps(x, rate, power, count):
        normal = x * (x.square().mean(-1, keepdim=True) + rate).rsqrt()
        levels = te.quantize(x, rate + 0.01, count)
        return normal.clamp(-rate, 2).pow(power) * rate, (x * 99).int() << count, levels

    x, rng = torch.randn(40, 100).to(dtype), random.Random(0)
    for _ in range(25):
        rate, power = rng.choice([0.0, 1.0, rng.random(), rng.random()]), rng.choice([2, 3, 4, 5])
        assert_same_both_ways(steps, x, rate, power, rng.randrange(3))


def sweeps(function, *operands):
    with jit.using(jit.Mode.ALWAYS):
        plan = plan_of(te.fuse(function), *operands)
    assert "kernels for" not in plan
    assert "phase" not in plan
    return re.findall(r"generated for \w+, (.*)", plan), plan


@pytest.mark.parametrize(
    ("function", "shapes", "count", "expected"),
    [
        (lambda x: (x.exp() * x + 1).half(), [(16, 256)], 1, "rows of 4096"),
        (rms_norm, [(64, 768), (768,)], 2, "rows of 768"),
        (rms_norm, [(640, 64), (64,)], 3, "rows of 32,"),  # the roots are taken across rows
        (norm_and_rope, [(3, 4, 40), (40,)], 3, "rows of 20,"),
        (lambda x: x.softmax(-1), [(64, 768)], 3, r"\A(?:.*?exp){2}(?!.*exp)"),
        (lambda x: x / x.sum(0), [(100, 256)], 2, "across rows"),
        (lambda x, w: x * w.exp(), [(64, 256), (256,)], 2, r"\[buffer at 0\] \[operand 2\]"),
        (lambda x: te.quantize_blocks(x, "int4", 32), [(64, 256)], 3, "operand 0 doubled"),
    ],
)
def test_the_sweeps_that_are_chosen(function, shapes, count, expected):
    found, plan = sweeps(function, *map(torch.randn, shapes))
    assert len(found) == count
    assert re.search(expected, plan, re.DOTALL)


def test_norms_over_channels_gather_nothing():
    x = torch.randn(2, 64, 32, 32)
    assert "across rows" in sweeps(lambda x: x / x.square().mean(1, keepdim=True), x)[1]
    assert (
        "across rows"
        in sweeps(lambda x: F.group_norm(x, 8), x.to(memory_format=torch.channels_last))[1]
    )


def test_an_operand_that_is_gathered_still_meets_generated_code():
    x = torch.randn(64, 256)
    with jit.using(jit.Mode.ALWAYS):
        plan = plan_of(te.fuse(lambda x, y: (x * y).tanh() + x), x, x.t().contiguous().t())
    assert re.search(r"through a buffer\n.*= generated of .*\ntransposed tiles", plan)


def test_halves_of_heads_are_read_where_they_lie():
    heads = torch.ones(100, 9, 64)
    found, plan = sweeps(
        lambda a, b, cos, sin: (a * cos - b * sin, b * cos + a * sin),
        *heads.chunk(2, -1),
        *heads[:, :1].chunk(2, -1),
    )
    assert len(found) == 1
    assert "buffer" not in plan


def test_a_backward_pass_is_one_sweep_that_adds_to_the_sums():
    inputs = [torch.ones(shape, requires_grad=True) for shape in [(512, 256), (256,), (256,)]]
    result = te.fuse(lambda a, gain, bias: (a * gain + bias).tanh() * a)(*inputs)
    with jit.using(jit.Mode.ALWAYS):
        plan = plan_of(result.backward, torch.ones(512, 256))
    assert plan.count("generated for") == 1
    assert plan.count(" summed]") == 2
    assert "buffer" not in plan


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8], ids=str)
@pytest.mark.parametrize("shape", [(2**19,), (2**19 + 4096 + 37,), (61, 9001)], ids=str)
def test_a_large_kernel_that_alternates_takes_each_element_once(dtype, shape):
    x, y = (torch.randn(shape).mul(9).to(dtype) for _ in range(2))
    assert_same_both_ways(te.fuse(lambda x, y: x * 3 + y), x, y[0])
    assert_same_both_ways(te.fuse(lambda x, y: x.mul_(3).add_(y)), x, y)

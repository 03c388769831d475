"""Quantized ops equal the formula bit for bit."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torch_elemwise as te
from tests.support import oracle, strategies
from tests.support import quantized_oracle as formula
from tests.support.checks import (
    INF,
    NAN,
    assert_same_bits,
    assert_within,
    random_values,
    short_name,
)
from tests.support.quantized_oracle import QUANTIZED, ROUNDINGS
from torch_elemwise._ir.table import OPS

pytestmark = pytest.mark.kernels
i8, u8, i16, i32 = QUANTIZED
FORMS = [name for name, op in OPS.items() if op.family == "quantized"]
BINARY = [name for name in FORMS if OPS[name].arity == 8]
UNARY = [name for name in FORMS if name not in BINARY]
# x, y and out: ordinary, exact ties, and extreme ratios.
SCALES = [
    (0.0213, 0.0377, 0.0491),
    (0.5, 0.25, 0.5),
    (1.0, 1.0, 2.0),
    (1.0, 1.0, 1e-6),
    (1e-7, 3.0, 1.3),
    (3e37, 3e37, 1e37),
    (1e-38, 2e-38, 3e-38),
]


@np.errstate(all="ignore")
def real_result(name, reals):
    """NumPy's float32 where the op is exact; otherwise the formula names our float op."""
    if name == "requantize":
        return reals[0]
    op = name[1:]
    if op in oracle.EXACT_FORMULAS or op == "add_relu":
        return oracle.float_bounds(op, reals)[0]
    return getattr(te, op)(*map(torch.tensor, reals)).numpy()


def check(name, *operands, axis=None, out_dtype=None, **options):
    result = getattr(te, name)(*operands, axis=axis, out_dtype=out_dtype, **options)
    values = [formula.along(x, axis, result.dim()) for x in operands]
    reals = [
        formula.dequantize(oracle.exact_values(operands[i]), *values[i + 1 : i + 3])
        for i in range(0, len(operands) - 2, 3)
    ]
    dtype = out_dtype or next(
        x.dtype for x in operands[::3] if getattr(x, "dtype", None) in QUANTIZED
    )
    expected = formula.quantize(real_result(name, reals), *values[-2:], dtype, **options)
    assert result.dtype == dtype
    assert_within(result, expected, expected)
    return result


def every_byte(dtype):
    return torch.arange(256).to(dtype)


def zero_points(dtype):
    return (19, -128, 0) if dtype == i8 else (255, 3, 128)


def test_a_form_for_every_arithmetic_unary_and_activation_op():
    families = ("arithmetic", "add_activation", "unary", "activation")
    assert set(FORMS) == {"requantize"} | {
        f"q{n}" for n, op in OPS.items() if op.family in families
    }


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("name", BINARY)
def test_every_pair_of_bytes(name, rounding):
    for (sx, sy, so), (left, right) in zip(
        SCALES * 2, itertools.cycle([(i8, i8), (u8, u8), (i8, u8), (u8, i8)])
    ):
        x, y = every_byte(left).repeat_interleave(256), every_byte(right).repeat(256)
        zx, zy, zo = zero_points(left)[0], zero_points(right)[1], zero_points(left)[2]
        check(name, x, sx, zx, y, sy, zy, so, zo, rounding=rounding)


@pytest.mark.also_as_if("large")
@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("dtype", [i8, u8], ids=short_name)
@pytest.mark.parametrize("name", UNARY)
def test_every_byte_with_and_without_the_table(name, dtype, rounding):
    zx, _, zo = zero_points(dtype)
    for scale, _, out_scale in SCALES:
        short = check(name, every_byte(dtype), scale, zx, out_scale, zo, rounding=rounding)
        long = check(
            name, every_byte(dtype).repeat(17)[3:], scale, zx, out_scale, zo, rounding=rounding
        )
        assert torch.equal(long[-256:], short)


@pytest.mark.also_as_if("large")
@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("name", ["qadd", "qsub", "qmul", "qadd_relu", "qrelu", "requantize"])
def test_single_pass_kernels_equal_the_general_path(name, rounding):
    """Wide dtypes with the same values and range take neither the 8-bit kernels nor the table."""
    count = (OPS[name].arity - 2) // 3
    for first, shape in itertools.product([i8, u8, torch.float32], [(), (1,), (70, 1), (131,)]):
        narrow, wide = [], []
        for seed, dtype in enumerate([first, i8][:count]):
            x = random_values(dtype, 70 * 131, seed).view(70, 131)
            scale = torch.rand(shape) + 0.01
            zero_point = 0 if dtype.is_floating_point else torch.randint(100, shape)
            narrow += [x, scale, zero_point]
            wide += [x.double() if dtype.is_floating_point else x.int(), scale, zero_point]
        out = [torch.rand(shape) + 0.5, torch.randint(-100, 100, shape)]
        options = {"quant_min": -127, "quant_max": 120, "rounding": rounding}
        fast = check(name, *narrow, *out, out_dtype=i8, **options)
        assert torch.equal(fast.int(), check(name, *wide, *out, out_dtype=i32, **options))


@st.composite
def parameters(draw, shape, axis, dtype):
    def tensor_shape():
        if axis is not None and draw(st.booleans()):
            return [shape[axis]]
        broadcastable = draw(strategies.broadcastable(shape))
        return (
            shape
            if axis is not None and len(broadcastable) == 1
            else broadcastable or [1] * len(shape)
        )

    scale = draw(
        st.sampled_from([0.02, 0.5, 1, 3.7, 1e-5, torch.tensor(0.11, dtype=torch.float64)])
    )
    if shape and draw(st.booleans()):  # unchecked, so they may hold anything
        scale = draw(strategies.tensors(tensor_shape(), draw(st.sampled_from(oracle.FLOATS))))
    if dtype.is_floating_point:
        return scale, 0
    info = torch.iinfo(dtype)
    zero_point = draw(st.sampled_from([0, 5, info.min, info.max]))
    if shape and draw(st.booleans()):
        zero_point = draw(strategies.tensors(tensor_shape(), draw(st.sampled_from(QUANTIZED))))
        if draw(st.booleans()):
            zero_point = zero_point.to(i8).long()
    return scale, zero_point


@st.composite
def geometry(draw):
    shape = draw(strategies.shapes(20_000, max_rank=4))
    return shape, draw(st.none() | st.integers(-len(shape), len(shape) - 1)) if shape else None


@st.composite
def range_options(draw, dtype):
    options = {"rounding": draw(st.sampled_from(ROUNDINGS))}
    if draw(st.booleans()):
        options.update(
            quant_min=draw(st.integers(torch.iinfo(dtype).min, 7)),
            quant_max=draw(st.integers(7, 127)),
        )
    return options


stored_dtypes = st.sampled_from([i8, u8, i8, u8, i16, i32, *oracle.FLOATS])


@pytest.mark.also_as_if("large")
@pytest.mark.parametrize(
    "names", [["qadd", "qmul", "qadd_relu"], BINARY, UNARY], ids=["single pass", "binary", "unary"]
)
@given(data=st.data())
def test_any_dtypes_layouts_and_parameters(names, data):
    name = data.draw(st.sampled_from(names))
    shape, axis = data.draw(geometry())
    operands = []
    for index in range((OPS[name].arity - 2) // 3):
        dtype = data.draw(stored_dtypes)
        own_shape = data.draw(strategies.broadcastable(shape)) if index else shape
        operands += [
            data.draw(strategies.tensors(own_shape, dtype)),
            *data.draw(parameters(shape, axis, dtype)),
        ]
    dtype = data.draw(st.sampled_from([i8, u8, *QUANTIZED]))
    operands += data.draw(parameters(shape, axis, dtype))
    check(name, *operands, axis=axis, out_dtype=dtype, **data.draw(range_options(dtype)))


@pytest.mark.also_as_if("large")
@given(data=st.data())
def test_quantize_dequantize_and_fake_quantize(data):
    shape, axis = data.draw(geometry())
    real_dtype, dtype = (
        data.draw(st.sampled_from(oracle.FLOATS)),
        data.draw(st.sampled_from(QUANTIZED)),
    )
    x = data.draw(strategies.tensors(shape, real_dtype))
    scale, zero_point = data.draw(parameters(shape, axis, dtype))
    options = data.draw(range_options(dtype))
    placed = [formula.along(parameter, axis, len(shape)) for parameter in (scale, zero_point)]

    q = te.quantize(x, scale, zero_point, dtype, axis=axis, **options)
    expected = formula.quantize(oracle.to_numpy(x), *placed, dtype, **options)
    assert q.dtype == dtype
    assert_within(q, expected, expected)

    real = te.dequantize(q, scale, zero_point, real_dtype, axis=axis)
    expected = oracle.cast(torch.tensor(formula.dequantize(expected, *placed)), real_dtype)
    assert real.dtype == real_dtype
    assert_within(real, expected, expected)
    assert_same_bits(te.fake_quantize(x, scale, zero_point, dtype, axis=axis, **options), real)


@pytest.mark.parametrize("position", [0, 64])
def test_zero_point_is_added_after_rounding(position):
    x = torch.zeros(67, dtype=i8)
    x[position : position + 3] = torch.tensor([1, 3, 5])
    for rounding, expected in [("half_even", [1, 3, 3]), ("half_away", [2, 3, 4])]:
        result = te.qadd(x, 0.25, 0, x, 0.25, 0, 1.0, 1, rounding=rounding)
        assert result[position : position + 3].tolist() == expected


@pytest.mark.also_as_if("large")
@pytest.mark.parametrize("dtype", QUANTIZED, ids=short_name)
def test_saturation_and_nan(dtype):
    info = torch.iinfo(dtype)
    x = torch.tensor([INF, 1e10, -INF, -1e10, NAN, 0.49999997]).repeat(12)[:67]
    for rounding in ROUNDINGS:
        expected = ([info.max] * 2 + [info.min] * 2 + [3] * 2) * 12
        assert te.quantize(x, 1.0, 3, dtype, rounding=rounding).tolist() == expected[:67]
    hundreds = torch.full((67,), 100, dtype=dtype)
    assert (te.qmul(hundreds, 1, 0, hundreds, 1, 0, 1e-6, 0) == info.max).all()


def test_int32_zero_points_are_exact():
    q = torch.tensor([2**31 - 1, 2**31 - 2, -(2**31)], dtype=i32)
    assert te.dequantize(q, 1, 2**31 - 1).tolist() == [0, -1, -(2.0**32)]
    assert te.quantize(torch.tensor([-1.0, 1.0]), 1, 2**31 - 1, i32).tolist() == [
        2**31 - 2,
        2**31 - 1,
    ]
    huge = torch.tensor([2**40 + 1])
    assert te.quantize(torch.tensor([-(2.0**40)]), 1, huge).tolist() == [1]


def test_numbers_as_operands():
    x = every_byte(i8).repeat(9)
    check("qadd", x, 0.1, 3, 2.5, 1.0, 0, 0.2, -1)
    assert check("qsub", 7, 0.5, 1, x, 0.1, 3, 0.2, -1).dtype == i8
    assert_same_bits(te.quantize(1.26, 0.1), torch.tensor(13, dtype=i8))
    assert_same_bits(te.fake_quantize(1.26, 0.5), torch.tensor(1.5))


@pytest.mark.also_as_if("large", "huge")
def test_layout_follows_the_operand_and_out_works_in_place():
    x = (
        random_values(i8, 2 * 70 * 7 * 7)
        .view(2, 70, 7, 7)
        .contiguous(memory_format=torch.channels_last)
    )
    scale = torch.rand(70) + 0.1
    expected = check("qadd", x, scale, 1, x, 0.1, 2, scale, 3, axis=1)
    assert expected.stride() == te.dequantize(x, scale, axis=1).stride() == x.stride()
    assert torch.equal(te.qadd(x, scale, 1, x, 0.1, 2, scale, 3, axis=1, out=x), expected)
    expected = te.qtanh(x, 0.02, 0, 0.01, 0)
    assert torch.equal(te.qtanh(x, 0.02, 0, 0.01, 0, out=x), expected)


@pytest.mark.also_as_if("large")
def test_a_table_does_not_invent_a_zero_divisor():
    divisors = torch.arange(5000).remainder(100).add(1).to(i8)
    assert torch.equal(te.floor_divide(100, divisors), 100 // divisors)


@pytest.mark.also_as_if("large", "huge")
@pytest.mark.parametrize("dtype", [i8, u8], ids=short_name)
def test_equals_pt2e_reference(dtype):
    import torch.ao.quantization.fx._decomposed

    reference = torch.ops.quantized_decomposed
    limits = (torch.iinfo(dtype).min, torch.iinfo(dtype).max, dtype)
    x, y = every_byte(dtype).repeat_interleave(256), every_byte(dtype).repeat(256)
    zx, zy, zo = zero_points(dtype)
    for scales in SCALES[:5]:
        sx, sy, so = torch.tensor(scales).tolist()  # float32 values
        real = reference.dequantize_per_tensor(
            x, sx, zx, *limits
        ) + reference.dequantize_per_tensor(y, sy, zy, *limits)
        expected = reference.quantize_per_tensor(real, so, zo, *limits)
        assert torch.equal(te.qadd(x, sx, zx, y, sy, zy, so, zo), expected)
        assert torch.equal(te.quantize(real, so, zo, dtype), expected)

    scale, zero_point = torch.rand(16) + 0.01, torch.randint(0, 100, (16,))
    for axis in range(3):
        real = torch.randn(16, 16, 16) * 30
        q = reference.quantize_per_channel(real, scale, zero_point, axis, *limits)
        assert torch.equal(te.quantize(real, scale, zero_point, dtype, axis=axis), q)
        expected = reference.dequantize_per_channel(q, scale, zero_point, axis, *limits)
        assert torch.equal(te.dequantize(q, scale, zero_point, axis=axis), expected)

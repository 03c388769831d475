"""Every op and dtype against the oracle."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torch_elemwise as te
from tests.support import oracle, strategies
from tests.support.checks import (
    ELEMENTWISE,
    UNARY,
    assert_same_bits,
    assert_within,
    check,
    edge_values,
    is_defined,
    make_legal,
    random_values,
    short_name,
)
from tests.support.oracle import DTYPES, HALVES
from torch_elemwise._ir.table import OPS

pytestmark = pytest.mark.kernels
OPS_AND_DTYPES = [
    (name, dtype) for name in ELEMENTWISE for dtype in DTYPES if is_defined(name, dtype, dtype)
]


@pytest.mark.parametrize(("name", "dtype"), OPS_AND_DTYPES, ids=short_name)
def test_edge_and_random_values(name, dtype):
    arity = OPS[name].arity
    edges = edge_values(dtype)
    if arity == 3 and dtype.is_floating_point:
        edges = edges[[0, 3, 14, 15, 17, 20, 23, 34, 35, 40]]
    grid = torch.cartesian_prod(*[edges] * arity).reshape(-1, arity)
    operands = [torch.cat([grid[:, i], random_values(dtype, 700, seed=i)]) for i in range(arity)]
    check(name, *make_legal(name, operands))


@pytest.mark.parametrize("dtype", HALVES, ids=short_name)
@pytest.mark.parametrize("name", UNARY)
def test_every_half_input(name, dtype):
    check(name, torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8], ids=short_name)
@pytest.mark.parametrize("name", ["floor_divide", "remainder", "pow", "mul"])
def test_every_pair_of_bytes(name, dtype):
    values = torch.arange(256).to(dtype)
    check(name, values[:, None], values[1:])


@pytest.mark.parametrize(
    "name", ["add", "div", "maximum", "lt", "eq", "logical_xor", "floor_divide"]
)
def test_every_pair_of_dtypes(name):
    for left, right in itertools.product(DTYPES, DTYPES):
        if is_defined(name, left, right):
            x, y = random_values(left, 131), random_values(right, 131, seed=1)
            check(name, *make_legal(name, [x, y]))
            check(name, *make_legal(name, [x, y[0]]))


@pytest.mark.parametrize(
    ("source", "target"), list(itertools.product(DTYPES, DTYPES)), ids=short_name
)
def test_cast(source, target):
    limits = [
        sign * 2.0**bits + nudge
        for sign in (1, -1)
        for bits in (7, 8, 15, 31, 63)
        for nudge in (-1, -0.5, 0, 0.5)
    ]
    x = torch.cat([edge_values(source), random_values(source, 2000)])
    if source.is_floating_point:
        x = torch.cat([x, torch.tensor(limits, dtype=torch.float64).to(source)])
    for view in (x, x[:5], x[::3], x[:40, None].expand(40, 70)):
        result = te.cast(view, target)
        assert result.dtype == target
        assert result.data_ptr() != view.data_ptr()
        assert_within(result, *[oracle.cast(view, target)] * 2, [view])
    for scalar in x[:60]:
        assert_within(te.cast(scalar, target), *[oracle.cast(scalar, target)] * 2, [scalar])


@pytest.mark.parametrize("dtype", HALVES, ids=short_name)
def test_rounding_to_half_at_every_tie(dtype):
    below = torch.arange(2**15 - 1, dtype=torch.int16).view(dtype).double()
    above = torch.arange(1, 2**15, dtype=torch.int16).view(dtype).double()
    ties = ((below + above) / 2).float().view(torch.int32)
    x = torch.cat([ties - 1, ties, ties + 1]).view(torch.float32)
    x = torch.cat([x, -x, torch.tensor([65519.996, 65520.0, 3.3961775e38])])
    assert_within(te.cast(x, dtype), *[oracle.cast(x, dtype)] * 2, [x])


def test_a_bfloat16_op_rounds_as_a_cast_does():
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16)
    for factor in (1, 1.5, 1 + 2**-8, 1 + 2**-8 + 2**-23, 1 - 2**-9, 3 * 2**-130):
        assert_same_bits(te.mul(x, factor), te.cast(te.mul(x.float(), factor), x.dtype))
    assert_same_bits(te.add(x, x.roll(999)), te.cast(te.add(x.float(), x.roll(999)), x.dtype))
    # NaNs that a carry would turn into 0, and that have no payload in their high half.
    for bits in (0x7FFFFFFF, -1, 0x7F800001):
        nan = torch.tensor(bits, dtype=torch.int32).view(torch.float32)
        for op in (te.add, te.maximum):
            assert op(x, nan).isnan().all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=short_name)
def test_floor_divide_next_to_whole_quotients(dtype):
    bits = 24 if dtype == torch.float32 else 53
    quotients = (2 ** torch.linspace(-2, bits + 2, 4000, dtype=dtype)).round()
    y = torch.randn(4000, dtype=dtype)
    for x in (quotients * y, -quotients * y):
        for near in (x, x.nextafter(x * 2), x.nextafter(x * 0)):
            check("floor_divide", near, y)


@pytest.mark.also_as_if("large")
@pytest.mark.parametrize("dtype", DTYPES, ids=short_name)
def test_where_by_bools_of_any_byte(dtype):
    x, y = random_values(dtype, 3 * 131).view(3, -1), random_values(dtype, 131, seed=1)
    mask = (torch.randint(256, x.shape) * (torch.rand(x.shape) < 0.5)).byte()
    for part in (mask, mask[:, :1], mask[0]):
        for other in (y, y[:1], part.bool()):
            expected = torch.where(part != 0, x, other)
            assert_same_bits(te.where(part.view(torch.bool), x, other), expected)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int8, torch.bool], ids=short_name)
def test_integers_are_finite_in_any_layout_and_inside_a_program(dtype):
    x = random_values(dtype, 70 * 131).view(70, 131)

    def function(x, y):
        return torch.where(x.isfinite(), y, 0), x.isinf() | (y > 0), x.isnan()

    for view in (x, x.t(), x[:, ::3], x[:, :1], x[0], x[:3, :5]):
        y = torch.randn(70, 131) if view.shape in ((70, 1), (131,)) else torch.randn(view.shape)
        assert_same_bits(te.isfinite(view), view.isfinite())
        for result, expected in zip(te.fuse(function)(view, y), function(view, y), strict=True):
            assert_same_bits(result, expected)


def is_refused(name, operands):
    """Whether the contract makes this call an error on account of an integer number."""
    dtype = oracle.result_dtype(name, operands)
    if dtype not in oracle.INTEGERS or name in oracle.WRAPPING:
        return False
    if name == "pow" and type(operands[1]) is int and operands[1] < 0:
        return True
    info = torch.iinfo(dtype)
    return any(type(x) is int and not info.min <= x <= info.max for x in operands)


@pytest.mark.parametrize("family", sorted({OPS[name].family for name in ELEMENTWISE}))
@given(data=st.data())
def test_any_shapes_strides_dtypes_and_numbers(family, data):
    name = data.draw(st.sampled_from([name for name in ELEMENTWISE if OPS[name].family == family]))
    operands = make_legal(name, data.draw(strategies.operands(OPS[name].arity, max_elements=600)))
    try:
        refused = is_refused(name, operands)
    except RuntimeError:
        refused = True
    if refused:
        with pytest.raises(RuntimeError, match=f"elemwise.{name}: "):
            getattr(te, name)(*operands)
    else:
        check(name, *operands)


@pytest.mark.parametrize("dtype", [*oracle.FLOATS, torch.int32], ids=short_name)
@pytest.mark.parametrize("exponent", [0, 1, 2, 3, 4, -1.0, -2.0, -3.0, 0.5, -0.5, 1.7])
def test_number_exponent_equals_tensor_exponent(dtype, exponent):
    x = torch.cat([edge_values(dtype), random_values(dtype, 500)])
    result = check("pow", x, exponent)
    if isinstance(exponent, int) or dtype not in HALVES or exponent != 1.7:
        assert_same_bits(te.pow(x, torch.full(x.shape, exponent, dtype=result.dtype)), result)


@pytest.mark.also_as_if("large")
def test_bool_views_of_other_bytes_count_as_true():
    odd = torch.tensor([0, 2, 128, 255] * 20, dtype=torch.uint8).view(torch.bool)
    clean = torch.tensor([False, True, True, True] * 20)
    assert te.eq(odd, clean).all()
    for dtype in DTYPES:
        assert_same_bits(te.mul(odd, torch.ones(80, dtype=dtype)), clean.to(dtype))

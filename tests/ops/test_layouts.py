"""Results do not depend on position, layout or threads, and have PyTorch's strides."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torch_elemwise as te
from tests.support import strategies
from tests.support.checks import (
    ELEMENTWISE,
    assert_same_bits,
    make_legal,
    random_values,
    short_name,
)
from tests.support.oracle import DTYPES, FLOATS
from torch_elemwise._ir.table import OPS

pytestmark = pytest.mark.kernels


@pytest.mark.also_as_if("large", "huge")
@given(data=st.data())
def test_same_bits_in_any_layout(data):
    name = data.draw(
        st.sampled_from(["add", "mul_add", "where", "lt", "logical_or", "sigmoid", "div"])
    )
    operands = make_legal(
        name, data.draw(strategies.operands(OPS[name].arity, 150_000, with_numbers=False))
    )
    function = getattr(te, name)
    result = function(*operands)
    assert_same_bits(result, function(*[strategies.dense(x, result.shape) for x in operands]))
    out = data.draw(strategies.tensors(result.shape, result.dtype, expanded=False))
    storage = torch.empty(0, dtype=out.dtype).set_(out.untyped_storage())
    expected = storage.clone()
    expected.as_strided(out.shape, out.stride(), out.storage_offset()).copy_(result)
    function(*operands, out=out)
    assert_same_bits(storage, expected)


@pytest.mark.parametrize("dtype", [*FLOATS, torch.int64], ids=short_name)
@pytest.mark.parametrize("name", ELEMENTWISE)
def test_same_bits_at_any_position_and_length(name, dtype):
    operands = make_legal(
        name, [random_values(dtype, 400, seed) for seed in range(OPS[name].arity)]
    )
    function = getattr(te, name)
    whole = function(*operands)
    for start, length in [(0, 1), (1, 3), (2, 17), (3, 33), (5, 67), (7, 393)]:
        part = slice(start, start + length)
        assert_same_bits(function(*(x[part] for x in operands)), whole[part])
    order = torch.randperm(400, generator=torch.Generator().manual_seed(0))
    assert_same_bits(function(*(x[order] for x in operands)), whole[order])


@pytest.mark.parametrize("name", ["add", "pow", "add_tanh", "ge"])
def test_same_bits_on_any_number_of_threads(name, set_threads):
    x = random_values(torch.float32, 701 * 303).view(701, 303)
    others = [x.flip(0), x[0], x[:, :1], x.t().contiguous().t(), x.half(), 1.5]
    set_threads(1)
    expected = [getattr(te, name)(x, y) for y in others]
    for threads in (2, 3, 7):
        set_threads(threads)
        for y, serial in zip(others, expected, strict=True):
            assert_same_bits(getattr(te, name)(x, y), serial)


@pytest.mark.also_as_if("large", "huge")
@pytest.mark.parametrize("dtype", DTYPES, ids=short_name)
@pytest.mark.parametrize(
    "shape", [(64, 64), (131, 67), (17, 300), (300, 17), (3, 5000), (1100, 1100)], ids=str
)
def test_transposed_operand(dtype, shape):
    x = random_values(dtype, shape[0] * shape[1]).view(shape[::-1]).t()
    assert_same_bits(te.cast(x, dtype, out=torch.empty(shape, dtype=dtype)), x.contiguous())


@pytest.mark.also_as_if("large")
@pytest.mark.parametrize(
    "dtype", [torch.uint8, torch.bfloat16, torch.float32, torch.float64], ids=short_name
)
def test_every_short_row_length(dtype):
    for cols in range(1, 140):
        wide = random_values(dtype, 37 * (cols + 3)).view(37, cols + 3)
        x = wide[:, :cols].contiguous()
        for y in (wide[:, 3:], wide[0, :cols], wide[:, :1], wide[:, 0].contiguous()[:, None]):
            expected = te.sub(x, y.expand_as(x).contiguous())
            assert_same_bits(te.sub(x, y), expected)
            updated = x.clone()
            assert_same_bits(te.sub(updated, y, out=updated), expected)


@given(data=st.data())
def test_strides_are_pytorchs(data):
    x, y, z = data.draw(strategies.operands(3, 200, torch.float32, with_numbers=False))
    for ours, theirs in [
        (te.add(x, y), torch.add(x, y)),
        (te.lt(x, y), torch.lt(x, y)),
        (te.mul(x, 2), torch.mul(x, 2)),
        (te.pow(x, 2), torch.pow(x, 2)),
        (te.clamp(x, 0, 1), torch.clamp(x, 0, 1)),
        (te.neg(x), torch.neg(x)),
        (te.mul_add(x, y, z), torch.addcmul(x, y, z)),
        (te.cast(x, torch.float64), x.double()),
    ]:
        assert ours.shape == theirs.shape
        assert ours.stride() == theirs.stride() or ours.numel() == 0


@pytest.mark.also_as_if("large")
def test_channels_last_stays_channels_last():
    x = torch.randn(2, 8, 5, 5).contiguous(memory_format=torch.channels_last)
    for result in (te.add(x, torch.randn(8, 1, 1)), te.gelu(x), te.mul(2, x), te.add(x.half(), x)):
        assert result.stride() == x.stride()


@pytest.mark.also_as_if("large", "huge")
def test_high_rank():
    x = torch.randn([2] * 14).permute(*range(13, -1, -1))
    y = torch.randn([2, 1] * 7)
    assert torch.equal(te.add(x, y), x + y)
    assert te.add(torch.ones([1] * 69 + [3]), 1).shape == (1,) * 69 + (3,)


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_empty(name):
    for dtype in (torch.float32, torch.int8):
        operands = make_legal(name, [torch.ones(0, 3, dtype=dtype)] * OPS[name].arity)
        assert getattr(te, name)(*operands).shape == (0, 3)

"""Inputs on which other libraries have gone wrong, in a vector body and in a tail."""

import pytest
import torch

import torch_elemwise as te
from tests.support.checks import assert_same_bits
from tests.support.known_faults import CASES, at, f16, i32, u8

pytestmark = pytest.mark.kernels


@pytest.fixture(params=[0, 66])
def position(request):
    return request.param


@pytest.mark.parametrize(("name", "dtype", "values", "expected"), CASES, ids=str)
def test_value(name, dtype, values, expected, position):
    tensors = [at(position, value, dtype) for value in values]
    for operands in (tensors, [tensors[0], *values[1:]], [values[0], *tensors[1:]]):
        assert_same_bits(
            getattr(te, name)(*operands)[position], torch.tensor(expected, dtype=dtype)
        )


@pytest.mark.parametrize("scale", [131072, 131072.0, torch.tensor(131072.0)], ids=repr)
def test_scalar_is_not_narrowed(scale, position):
    x = at(position, 0.25, f16)
    for result in (te.mul(x, scale), te.mul(scale, x)):
        assert_same_bits(result[position], torch.tensor(32768, dtype=f16))


@pytest.mark.parametrize("box", [int, torch.tensor])
def test_compared_scalar_is_not_wrapped(box, position):
    x = at(position, 5, u8)
    assert te.lt(x, box(256)).all()
    assert te.gt(x, box(-1)).all()
    assert not te.eq(x, box(261)).any()
    assert te.logical_and(x, box(256)).all()


def test_numbers_past_int64_compare_exactly():
    largest = torch.tensor([2**63 - 1])
    assert te.lt(largest, 2**63)
    assert te.ne(2**63, largest)
    assert te.lt(2**63, 2**63 + 1)


def test_scalar_is_not_cast_to_the_tensors_dtype(position):
    assert_same_bits(te.mul(at(position, 3, i32), 0.5)[position], torch.tensor(1.5))


def test_integer_number_is_rounded_once():
    # Through a double this would land on a float32 tie, and round down.
    assert te.add(torch.zeros(1), 2**60 + 2**36 + 1).item() == 2**60 + 2**37


@pytest.mark.parametrize("name", ["sigmoid", "pow"])
def test_together_and_one_at_a_time(name):
    x = torch.rand(2048, generator=torch.Generator().manual_seed(0)) * 8
    operands = [x] if name == "sigmoid" else [x, x.flip(0)]
    function = getattr(te, name)
    singly = [function(*(operand[i : i + 1] for operand in operands)) for i in range(2048)]
    assert_same_bits(torch.cat(singly), function(*operands))

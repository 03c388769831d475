"""Sweeps of the functions that are not correctly rounded."""

import math

import numpy as np
import pytest
import torch

import torch_elemwise as te
from tests.support import oracle
from tests.support.checks import check, short_name

pytestmark = pytest.mark.kernels
FUNCTIONS = [name for name in oracle.IN_FLOAT64 if name != "pow"]
PRECISIONS = [torch.float32, torch.float64]


def uniform(count, low, high, seed=0):
    return torch.from_numpy(np.random.default_rng(seed).uniform(low, high, count))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_float32_sweep(name):
    check(name, torch.arange(-(2**31), 2**31, 8191).int().view(torch.float32))
    check(name, uniform(200_000, -6, 6).float())


@pytest.mark.parametrize("name", FUNCTIONS)
def test_float64_sweep(name):
    scales = torch.tensor([1e-200, 1e-8, 0.3, 1, 1, 3, 7, 40, 750, 1e9], dtype=torch.float64)
    check(name, uniform((400, 1), -1, 1) * scales)


@pytest.mark.parametrize("dtype", PRECISIONS, ids=short_name)
@pytest.mark.parametrize("name", ["sin", "cos"])
def test_next_to_multiples_of_half_pi(name, dtype):
    count = 100_000 if dtype == torch.float32 else 1000
    multiples = torch.cat([torch.arange(count), uniform(1000, 0, 2**30).long()])
    result = check(name, (multiples.double() * (math.pi / 2)).to(dtype))
    assert result.abs().max() == 1


@pytest.mark.parametrize("dtype", PRECISIONS, ids=short_name)
def test_pow_up_to_overflow_and_underflow(dtype):
    # The logarithm's error counts most for bases near 1 with the largest exponents.
    count = 30_000 if dtype == torch.float32 else 2000
    reach = math.log(torch.finfo(dtype).max)
    for spread in (1e-4, 0.4, 5, reach):
        base = uniform(count, -spread, spread).exp().to(dtype)
        exponent = uniform(count, -1.2 * reach, 1.02 * reach, seed=1) / base.double().log()
        check("pow", base, exponent.to(dtype))


@pytest.mark.parametrize("dtype", PRECISIONS, ids=short_name)
def test_bounded_functions_stay_in_range(dtype):
    x = torch.linspace(-30, 30, 1_000_001, dtype=dtype)
    for name in ("tanh", "erf", "sigmoid", "sin", "cos"):
        assert getattr(te, name)(x).abs().max() <= 1


@pytest.mark.parametrize("dtype", PRECISIONS, ids=short_name)
def test_exact_points(dtype):
    zero, one = torch.zeros(1, dtype=dtype), torch.ones(1, dtype=dtype)
    assert te.exp(zero) == te.cos(zero) == 2 * te.sigmoid(zero) == 1
    assert te.log(one) == te.acos(one) == 0
    assert te.pow(2, torch.arange(-120, 121, dtype=dtype)).tolist() == [
        2.0**k for k in range(-120, 121)
    ]
    assert te.pow(10, torch.arange(11, dtype=dtype)).tolist() == [10.0**k for k in range(11)]


def test_python_is_the_definition_of_float64_floor_division():
    x, y = uniform(3000, -50, 50).round(decimals=1), uniform(3000, -2, 2, seed=1).round(decimals=1)
    y[y == 0] = 1e-300
    pairs = list(zip(x.tolist(), y.tolist(), strict=True))
    assert te.floor_divide(x, y).tolist() == [a // b for a, b in pairs]
    assert te.remainder(x, y).tolist() == [a % b for a, b in pairs]

"""Sweeps of the functions that are not correctly rounded."""

import math

import mpmath
import numpy as np
import pytest
import torch
from sympy import sqrt_mod

import torch_elemwise as te
from tests.support import oracle
from tests.support.checks import check, short_name

pytestmark = pytest.mark.kernels
FUNCTIONS = [name for name in oracle.IN_FLOAT64 if name not in oracle.OF_TWO]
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
@pytest.mark.parametrize("name", ["sin", "cos", "tan"])
def test_next_to_multiples_of_half_pi(name, dtype):
    count = 100_000 if dtype == torch.float32 else 1000
    multiples = torch.cat([torch.arange(count), uniform(1000, 0, 2**30).long()])
    result = check(name, (multiples.double() * (math.pi / 2)).to(dtype))
    assert name == "tan" or result.abs().max() == 1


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
@pytest.mark.parametrize("name", ["atan2", "logaddexp"])
def test_functions_of_two(name, dtype):
    count = 50_000 if dtype == torch.float32 else 500
    scales = torch.tensor([[1e-20], [1e-3], [1], [1], [40], [1e20]])
    x, y = (uniform((6, count), -1, 1, seed) for seed in (0, 1))
    for other in (scales, scales.roll(1)):
        check(name, (x * scales).to(dtype), (y * other).to(dtype))


@pytest.mark.parametrize("dtype", PRECISIONS, ids=short_name)
def test_next_to_the_ends_of_a_domain(dtype):
    info, count = torch.finfo(dtype), 5000 if dtype == torch.float32 else 300
    gaps = uniform(count, math.log(info.eps), 0).exp()
    for name, x in [("erfinv", 1 - gaps), ("atanh", gaps - 1), ("acosh", 1 + gaps)]:
        check(name, x.to(dtype))
    check("log1p", (gaps - 1).to(dtype))
    reach = math.log(info.max)
    for name in ("sinh", "cosh", "expm1"):
        check(name, uniform(count, reach - 2, reach + 1).to(dtype))
    for name in ("asinh", "acosh", "log1p", "log2", "log10", "atan"):
        check(name, uniform(count, 0, reach).exp().to(dtype))
    check("erfc", uniform(count, 0, math.sqrt(1.2 * reach)).to(dtype))


@pytest.mark.parametrize("dtype", PRECISIONS, ids=short_name)
@pytest.mark.parametrize(("name", "true"), [("lgamma", "loggamma"), ("digamma", "digamma")])
def test_gamma_functions(name, true, dtype):
    """Below 0 they are differences of larger terms, and cross zero between every two poles."""
    x = torch.cat([uniform(400, -9, 9), uniform(300, 0.9, 3.2), uniform(300, -60, 60).exp()])
    x = x.to(dtype)
    with mpmath.workprec(120):
        exact = [mpmath.re(getattr(mpmath, true)(value)) for value in x.tolist()]
        found = te.fuse(getattr(torch, name))(x).tolist()
        errors = np.array([float(abs(a - b)) for a, b in zip(found, exact, strict=True)])
    sizes = np.maximum(np.abs(np.array(exact, dtype=float)), np.where(x.numpy() < 0, 4, 0))
    assert (errors <= oracle.MAX_ULP * oracle.ulp(sizes, oracle.numpy_dtype(dtype))).all()


def test_float64_roots_are_correctly_rounded():
    """If z^2 is nearly a multiple of 2^54, the root of that multiple is nearly a tie."""
    near_ties = [
        float(z * z - gap)
        for gap in range(-799, 800, 8)
        for bits in (54, 55)
        for z in sqrt_mod(gap, 2**bits, all_roots=True)
    ]
    powers = torch.arange(-1074.0, 1024, 7, dtype=torch.float64).exp2()
    beside = [powers.nextafter(powers * factor) for factor in (0, 1, 2)]
    x = torch.cat([torch.tensor(near_ties, dtype=torch.float64), *beside])
    x = torch.cat([x, uniform(20_000, -1074, 1023).exp2()])
    x = x.repeat_interleave(8)  # one doubtful lane sends its whole vector the slow way
    assert te.sqrt(x).equal(torch.from_numpy(np.sqrt(x.numpy())))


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
    exponents = torch.arange(-140, 121, dtype=dtype)
    assert te.exp2(exponents).tolist() == [2.0**k for k in exponents.tolist()]
    assert te.log2(te.exp2(exponents)).equal(exponents)
    assert te.log10(torch.tensor([10.0**k for k in range(11)], dtype=dtype)).tolist() == [
        *range(11)
    ]
    assert te.pow(10, torch.arange(11, dtype=dtype)).tolist() == [10.0**k for k in range(11)]


def test_python_is_the_definition_of_float64_floor_division():
    x, y = uniform(3000, -50, 50).round(decimals=1), uniform(3000, -2, 2, seed=1).round(decimals=1)
    y[y == 0] = 1e-300
    pairs = list(zip(x.tolist(), y.tolist(), strict=True))
    assert te.floor_divide(x, y).tolist() == [a // b for a, b in pairs]
    assert te.remainder(x, y).tolist() == [a % b for a, b in pairs]

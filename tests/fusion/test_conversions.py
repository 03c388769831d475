"""PyTorch's ops convert and check their operands as PyTorch does, by every route."""

import itertools
import operator

import pytest
import torch
import torch.nn.functional as F

import torch_elemwise as te
from tests.support.checks import INF, NAN, assert_same_bits, random_values, short_name
from tests.support.routes import fused_and_compiled, on_every_route, through_the_backend

NARROW = [torch.uint8, torch.int8, torch.int16]
HALVES = [torch.bfloat16, torch.float16]
OUTSIDE = torch.tensor([-3.0, -0.9, 200.7, -129.0, 300.0, 40000.0, -65000.0, 0.0] * 9)


@pytest.mark.parametrize("dtype", NARROW, ids=short_name)
@pytest.mark.parametrize("source", [*HALVES, torch.float32, torch.float64], ids=short_name)
def test_a_cast_to_an_integer_wraps(source, dtype):
    def function(x):
        written = torch.zeros_like(x, dtype=dtype)
        written[::2] = x[1::2]
        widened = x.to(dtype).float() * 2
        return x.round().to(dtype), widened, written, x.view(9, 8).sum(-1, dtype=dtype)

    x = OUTSIDE.to(source)
    torch.testing.assert_close(te.fuse(function)(x), function(x), rtol=0, atol=0)


@on_every_route
def test_the_bits_of_a_wrapped_cast(route):
    def function(x):
        return x.round().to(torch.uint8).view(torch.int8), torch.empty_like(x).char().copy_(x * 1)

    torch.testing.assert_close(route(function, OUTSIDE)(OUTSIDE), function(OUTSIDE))


def test_our_cast_saturates():
    assert te.fuse(lambda x: te.cast(x, torch.uint8) & 255)(OUTSIDE[:5]).tolist() == [
        0,
        0,
        200,
        0,
        255,
    ]


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", NARROW[:2], ids=short_name)
@pytest.mark.parametrize("source", [torch.bfloat16, torch.float32], ids=short_name)
@pytest.mark.parametrize("use", ["t1", "t2"])
def test_a_chain_that_wraps_gives_the_bits_of_its_steps(source, dtype, use):
    text = f"""version 1 inputs x0 t0 = cast(x0, dtype=int32)
        t1 = cast(t0, dtype={short_name(dtype)}) t2 = mul(t1, 0.5) return {use}"""
    edges = torch.tensor([2.0**31, -(2.0**31), 2.0**31 - 128, 2.0**24 + 2, -(2.0**24) - 130])
    x = torch.cat([random_values(source, 999), random_values(source, 999) * 99, edges.to(source)])
    expected = te.cast(te.cast(x, torch.int32), dtype)
    assert_same_bits(
        torch.ops.elemwise.fused([x], text)[0], expected * 0.5 if use == "t2" else expected
    )


JUMPS = [
    *(torch.Tensor.long, torch.Tensor.float, torch.Tensor.double, torch.Tensor.bool),
    *(torch.floor, torch.ceil, torch.round, torch.trunc, torch.frac, torch.logical_not),
    *(te.floor, te.ceil, lambda y: te.cast(y, torch.int32), lambda y: te.quantize(y, 0.5)),
    *(lambda y: y % 1, lambda y: y // 1, lambda y: 7 % y, lambda y: y.fmod(1), lambda y: 7 // y),
    lambda y: torch.div(y, 1, rounding_mode="floor"),
    lambda y: torch.div(y, 1, rounding_mode="trunc"),
    lambda y: y - y.detach().floor(),
    lambda y: y >= torch.full_like(y, 7, dtype=torch.float32),
    lambda y: F.threshold(y, 7, 0.0),
    lambda y: y[1:].floor(),
    lambda y: y[1:].long(),
    lambda y: y.argmax(),
    lambda y: y.sum(dtype=torch.int64),
    lambda y: torch.cat([y, torch.zeros_like(y, dtype=torch.float32)]),
    lambda y: torch.zeros_like(y, dtype=torch.int32).copy_(y),
]


@pytest.mark.parametrize("dtype", HALVES, ids=short_name)
@pytest.mark.parametrize("jump", JUMPS)
def test_a_half_is_rounded_before_a_result_that_jumps(jump, dtype):
    x = (torch.arange(1, 100) / 10).to(dtype)
    x = torch.cat([x, x.nextafter(x * 2)])
    found, expected = te.fuse(lambda x: jump(x * 10))(x), jump(x * 10)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", HALVES, ids=short_name)
@pytest.mark.parametrize("mode", ["%", "fmod", "floor", "trunc"])
def test_the_other_operand_of_a_division_that_jumps(mode, dtype):
    def function(a, b):
        if mode in ("floor", "trunc"):
            return torch.div(a, b, rounding_mode=mode)
        return a % b if mode == "%" else torch.fmod(a, b)

    x, fused = (torch.arange(1, 640) / 10).to(dtype), te.fuse(function)
    for other in (0.7, 2049, torch.tensor(0.7).double(), torch.arange(2049, 2688), x.flip(0) / 7):
        for given in [(x, other), (other, x)][: 1 + torch.is_tensor(other)]:
            expected = function(*given)
            if mode == "floor" and torch.is_tensor(given[1]) and given[1].dim():
                # There PyTorch rounds each step to the half, and misses the floor of its operands.
                operands = [torch.as_tensor(y).to(dtype).double() for y in given]
                expected = function(*operands).to(dtype)
            torch.testing.assert_close(fused(*given), expected, rtol=0, atol=0)


def test_a_wider_divisor_of_an_in_place_op_is_not_rounded():
    def function(x, y):
        return (x * 2).remainder_(y)

    given = torch.arange(100.0).bfloat16(), torch.full((100,), 0.7)
    torch.testing.assert_close(te.fuse(function)(*given), function(*given), rtol=0, atol=0)


def test_a_float16_that_underflows_is_zero():
    def function(x):
        return (x * 1e-4).sign(), torch.logical_and(x * 1e-4, x)

    x = torch.tensor([1e-4, 1.0], dtype=torch.float16)
    torch.testing.assert_close(te.fuse(function)(x), function(x), rtol=0, atol=0)


def test_a_half_stays_in_float32_between_arithmetic_ops():
    x = torch.ones(3, dtype=torch.bfloat16)
    assert te.fuse(lambda x: x + 2**-10 - x)(x).tolist() == [2**-10] * 3


def outcome(function, *arguments):
    try:
        return function(*arguments)
    except (RuntimeError, ValueError) as error:
        return type(error)


def assert_same_outcome(found, expected):
    if isinstance(expected, type) or isinstance(found, type):
        assert found is expected
    else:
        torch.testing.assert_close(found, expected, equal_nan=True)


ON_INTEGERS = [
    *(operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge),
    *(operator.floordiv, operator.mod, torch.fmod, operator.lshift, operator.rshift),
    *(operator.add, operator.mul, operator.and_, lambda x, n: n // (x | 1), lambda x, n: n << x),
    lambda x, n: torch.div(x, n, rounding_mode="trunc"),
]


@pytest.mark.parametrize("dtype", [*NARROW, torch.int32], ids=short_name)
@pytest.mark.parametrize("function", ON_INTEGERS)
def test_an_integer_outside_the_dtype_is_converted_as_in_pytorch(function, dtype):
    x = torch.tensor([-128, -1, 0, 1, 5, 127]).to(dtype)
    varying = te.fuse(function)
    for number in (0x80, -1, 257, 65537, -129, 2**32 + 5, 3):
        for given in (number, torch.tensor(number)):
            expected = outcome(function, x, given)
            assert_same_outcome(outcome(varying, x, given), expected)
        assert_same_outcome(outcome(te.fuse(lambda x, n=number: function(x, n)), x), expected)


@on_every_route
def test_integers_are_compared_as_in_pytorch(route):
    def function(x, wide):
        return (x == 0x80) | (x < 300), torch.logical_and(x + 1, wide) | (x >= wide)

    given = torch.tensor([-128, -1, 0, 100], dtype=torch.int8), torch.tensor(256)
    torch.testing.assert_close(route(function, *given)(*given), function(*given))


def test_our_comparison_is_exact():
    assert not te.fuse(lambda x: te.eq(x, 0x80))(torch.tensor([-128], dtype=torch.int8))


WITH_A_NUMBER = [
    lambda x, n: x.masked_fill(x > 1, n),
    lambda x, n: torch.where(x > 1, x, n),
    lambda x, n: x.clone().fill_(n),
    lambda x, n: torch.full_like(x, n),
    lambda x, n: x.clamp(min=n),
    lambda x, n: torch.add(x, x, alpha=n).sign(),
    lambda x, n: F.hardtanh(x, n, 5),
    lambda x, n: F.softshrink(x, n),
    lambda x, n: F.celu(x, n).sign(),
    lambda x, n: F.huber_loss(x, x * 2, delta=n).sign(),
    lambda x, n: x[1:].masked_fill(x[1:] > 1, n),
    lambda x, n: x**n > 0,
]


@pytest.mark.parametrize("is_pure", [True, False])
@pytest.mark.parametrize("function", WITH_A_NUMBER)
def test_a_number_is_checked_each_time_that_it_changes(function, is_pure):
    log = []
    fused = te.fuse(function if is_pure else lambda x, n: log.append(n) or function(x, n))
    floats = [-1e4, -1e3, 2.0, -1e9, 0.0, 3.0, 7e4, 1e39, -INF, 1.0]
    for dtype, numbers in [
        (torch.float16, floats),
        (torch.float32, floats),
        (torch.uint8, [1, 2, 3, 300, -2, 0, 4]),
    ]:
        x = torch.tensor([1, 2, 3], dtype=dtype)
        refused = [isinstance(outcome(function, x, number), type) for number in numbers]
        for number, is_refused in zip(numbers, refused, strict=True):
            found = outcome(fused, x, number)
            if is_refused or dtype.is_floating_point:
                assert isinstance(found, type) == is_refused, (dtype, number)


@pytest.mark.parametrize("route", [fused_and_compiled, through_the_backend])
@pytest.mark.parametrize("function", [*WITH_A_NUMBER[:5], WITH_A_NUMBER[-2]])
def test_a_number_that_grows_past_float16(function, route):
    x = torch.tensor([1, 2, 3], dtype=torch.float16)
    ours = route(function, x, 1.0)
    for number in (-1e4, -1e3, -1e2, -INF, -1e9):
        assert_same_outcome(outcome(ours, x, number), outcome(function, x, number))


@on_every_route
def test_a_constant_that_overflows_raises(route):
    def function(x):
        return (x * 2).masked_fill(x > 0, -1e9) + 1

    x = torch.ones(3, dtype=torch.float16)
    with pytest.raises(RuntimeError, match="without overflow"):
        route(function, x)(x)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, *NARROW[:2]], ids=short_name)
@pytest.mark.parametrize(
    "function",
    [
        lambda x, value: x.masked_fill(x > 0, value),
        lambda x, value: torch.full_like(x, value),
        lambda x, value: F.threshold(x, 0, value),
        lambda x, value: torch.add(
            x.short(), x.short(), alpha=value.nan_to_num(0, 0).clamp(-7e4, 7e4).int()
        ),
    ],
)
def test_a_tensor_that_stands_for_a_number_is_checked(function, dtype):
    fused, x = te.fuse(function), torch.tensor([0, 1], dtype=dtype)
    edge = 127.5 if torch.__version__ >= "2.14" else 126.5  # 2.11 checks before it truncates
    for value in (3.0, -3.0, 300.0, edge, -1e9, 1e300, INF, NAN, 3, -3, -256, 70000):
        value = torch.tensor(value, dtype=torch.float64 if type(value) is float else None)
        assert_same_outcome(outcome(fused, x, value), outcome(function, x, value))


def test_operands_of_unusual_types():
    def function(x, n, weight):
        return torch.xlogy(x, True), torch.lerp(n, -n, weight)

    given = torch.ones(2), torch.tensor([100, -100], dtype=torch.int8), torch.tensor(0.25)
    torch.testing.assert_close(te.fuse(function)(*given), function(*given))


@on_every_route
@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_binary_cross_entropy_checks_its_operands(route, reduction):
    def function(x, target):
        return F.binary_cross_entropy(x * 1, target, reduction=reduction) * 2

    good = torch.linspace(0, 1, 70)
    ours = route(function, good, good.clone())
    torch.testing.assert_close(ours(good, good.flip(0)), function(good, good.flip(0)))
    for value, position, at in itertools.product([255, -1e-9, NAN, INF], (0, 1), (0, 69)):
        given = [good.clone(), good.clone()]
        given[position][at] = value
        with pytest.raises(RuntimeError, match="between 0 and 1"):
            ours(*given)


def test_a_failed_check_writes_nothing():
    @te.fuse
    def function(total, x, target):
        total += F.binary_cross_entropy(x, target, reduction="none")

    total, x = torch.zeros(50_000), torch.rand(50_000)
    with pytest.raises(RuntimeError, match="between 0 and 1"):
        function(total, x, torch.arange(50_000) / 49_000)
    assert not total.any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=short_name)
@pytest.mark.parametrize("size", [1e-36, 1e-24, 1e-10, 1.0, 1e12, 1e19, 1e30, 5e37])
def test_std_and_var_hold_wherever_pytorchs_do(size, dtype):
    def function(x):
        return x / x.std(-1, keepdim=True), x.var(-1), x.std(), *torch.std_mean(x.abs(), 0)

    x = (torch.randn(6, 100, dtype=torch.float64) * size).to(dtype)
    precision = {"rtol": 4 * torch.finfo(dtype).eps, "atol": 1e-44}
    expected = list(function(x))
    if expected[2].isnan():  # PyTorch's own overflows
        expected[2] = x.double().std().to(dtype)
    torch.testing.assert_close(te.fuse(function)(x), expected, **precision)


@pytest.mark.parametrize("size", [1e-24, 1e19])
@pytest.mark.parametrize("function", [torch.std, torch.var])
def test_the_gradients_of_std_and_var_hold_too(function, size):
    x = (torch.randn(100) * size).requires_grad_()
    (found,) = torch.autograd.grad(te.fuse(function)(x), x)
    (expected,) = torch.autograd.grad(function(wide := x.double()), wide)
    torch.testing.assert_close(found.double(), expected, rtol=1e-4, atol=0)

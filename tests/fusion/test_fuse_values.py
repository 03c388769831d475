"""Fused functions give the bits of the unfused ops."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import settings

import torch_elemwise as te
from tests.support.checks import assert_same_bits, random_values, short_name
from tests.support.fuse_graphs import HALVES, random_expression

pytestmark = pytest.mark.kernels


def check(function, *inputs):
    fused = te.fuse(function)
    results, expected = fused(*inputs), function(*inputs)
    for result, unfused in zip(results, expected, strict=True):
        try:
            assert_same_bits(result, unfused)
        except AssertionError as error:
            raise AssertionError(f"{error}\n{fused}") from None
    return results


@pytest.mark.parametrize("first_seed", range(0, 1500, 100))
def test_random_graphs(first_seed, device):
    # On CUDA each takes a compile.
    count = 100 if device == "cpu" else min(settings().max_examples // 10, 100)
    for seed in range(first_seed, first_seed + count):
        expression = random_expression(seed)
        check(expression, *expression.inputs)


@pytest.mark.parametrize("threads", [1, 2])
def test_long_graphs_over_many_tiles(threads, set_threads):
    set_threads(threads)
    for seed in range(20):
        expression = random_expression(seed, max_steps=80, max_elements=150_000)
        check(expression, *expression.inputs)


@pytest.mark.parametrize("dtype", HALVES, ids=short_name)
def test_half_intermediates_stay_in_float32(dtype):
    def chain(x, y):
        return te.mul(te.silu(te.mul_add(x, 1000, y)), te.div(y, 999))

    x, y = random_values(dtype, 999), random_values(dtype, 999, seed=1)
    assert_same_bits(te.fuse(chain)(x, y), te.cast(chain(x.float(), y.float()), dtype))


def test_a_half_output_that_is_also_an_intermediate():
    x = torch.tensor([300.0], dtype=torch.float16)
    square, back, rounded_back = te.fuse(lambda x: (x * x, x * x / x, (x * x).half() / x))(x)
    assert (square.item(), back.item(), rounded_back.item()) == (float("inf"), 300, float("inf"))


def test_outputs_of_shapes_that_do_not_broadcast_together():
    a, b, c = torch.randn(5), torch.randn(7), torch.randn(3, 1)
    results = check(
        lambda a, b, c: (te.mul(a, te.exp(c)), te.add(b, te.exp(c)), te.exp(c)), a, b, c
    )
    assert [x.shape for x in results] == [(3, 5), (3, 7), (3, 1)]


def test_an_empty_output_beside_a_full_one():
    check(lambda a, b: (te.add(a, b), te.neg(b)), torch.randn(0, 3), torch.randn(3))


def test_an_input_is_returned_itself_and_equal_results_are_apart():
    x = torch.randn(70)
    results = check(lambda x: (x, te.exp(x), te.exp(x), x), x)
    assert results[0] is results[3] is x
    assert len({tensor.data_ptr() for tensor in results}) == 3


@pytest.mark.also_as_if("large")
@pytest.mark.parametrize(
    ("large", "small"),
    [
        ((40, 3000), (3000,)),
        ((3000, 40), (3000, 1)),
        ((5, 7, 1100), (5, 1, 1100)),
        ((9000, 3), (3,)),
    ],
)
def test_work_on_a_broadcast_operand(large, small, set_threads):
    def chain(x, w):
        return (te.mul_add(x, te.exp(te.sin(w)), te.tanh(w)),)

    for threads in (1, 2):
        set_threads(threads)
        check(chain, torch.randn(large), torch.randn(small))


@pytest.mark.parametrize("compare", [te.gt, te.ge, te.lt, te.le, te.eq, te.ne])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8], ids=short_name)
@pytest.mark.parametrize("shape", [(5, 200), (200,), (5, 1)])
def test_choices_between_a_value_and_a_constant(compare, dtype, shape):
    def choices(x, y):
        shared = compare(x, -1)
        return (
            te.where(compare(x, 1), y, -0.0),
            te.where(compare(x, 0), 2.5, te.where(compare(y, 2), te.mul(y, 3), 7)),
            te.where(compare(y, -2), te.where(shared, te.neg(y), 4), te.add(y, shared)),
        )

    specials = torch.tensor([-2, -1, -0.0, 0, 1, 2, torch.nan, torch.inf])
    x = specials[torch.randint(8 if dtype.is_floating_point else 6, shape)].to(dtype)
    check(choices, x, specials[torch.randint(8, (5, 200))])


@pytest.mark.also_as_if("large")
@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8], ids=short_name)
@pytest.mark.parametrize(
    "result", [torch.int8, torch.bfloat16, torch.float32, torch.float64], ids=short_name
)
def test_a_chain_over_one_byte_input(dtype, result):
    def chain(q):
        x = te.dequantize(q, 0.05, 3)
        real = te.add(te.gelu(x), te.sigmoid(x))
        return (te.quantize(real, 0.03, -9) if result == torch.int8 else te.cast(real, result),)

    q = random_values(dtype, 6700).view(100, 67)
    for view in (q, q.t(), q[:, 3:], q[:, :1].expand(100, 67), q[:1].expand(100, 67), q[:, ::2]):
        check(chain, view)


@pytest.mark.also_as_if("large")
@pytest.mark.parametrize("axis", [0, 1, -1, -3])
def test_parameters_along_an_axis(axis):
    def chain(q, scale, zero_point):
        x = te.add(te.dequantize(q, scale, zero_point, axis=axis), scale)
        return te.quantize(x, te.mul(scale, 2), zero_point, axis=axis), te.neg(scale)

    q = random_values(torch.int8, 125).view(5, 5, 5)
    check(chain, q, torch.rand(5) + 0.1, torch.arange(5))
    check(chain, q, torch.rand(5, 1) + 0.1, torch.tensor(3))


def test_the_limits_themselves():
    def widest(*inputs):
        totals = list(inputs[:8])
        for step in range(512):
            totals[step % 8] = te.mul_add(
                totals[step % 8], 0.5 + step / 2048, inputs[step * 5 % 16]
            )
        return totals

    check(widest, *[torch.randn(3, 700) if i % 3 else torch.randn(700) for i in range(16)])


def test_the_layout_of_the_leftmost_operand_is_kept():
    x = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    result = te.fuse(lambda y, x: x + F.relu(y * 2))(torch.randn(2, 3, 4, 5), x)
    assert result.stride() == x.stride()

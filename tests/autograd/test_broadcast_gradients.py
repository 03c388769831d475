"""Gradients that the CPU engine sums over broadcast dimensions as it computes them."""

import hypothesis
import pytest
import torch
from hypothesis import strategies as st

import torch_elemwise as te
from tests.support.checks import INF, assert_same_bits

pytestmark = [pytest.mark.kernels, pytest.mark.cpu_only]
SHAPES = [
    (70_001, 3),
    (3, 70_001),
    (517, 263),
    (2, 131, 257),
    (9, 130, 64),
    (4, 33, 31, 35),
    (7, 5, 11, 13, 19),
    (140_003,),
]
fused = te.fuse(lambda x, y, z: x * y + z * z * x)


def small_integers(shape, generator, dtype=torch.float32):
    """Their products and sums are exact, so every order of adding gives the same bits."""
    return torch.randint(-2, 3, shape, generator=generator).to(dtype)


@st.composite
def operands(draw):
    shape = draw(st.sampled_from(SHAPES))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))

    def one(may_broadcast):
        sizes = [1 if may_broadcast and draw(st.booleans()) else size for size in shape]
        while may_broadcast and sizes and sizes[0] == 1 and draw(st.booleans()):
            del sizes[0]
        order = draw(st.permutations(range(len(sizes))))
        dtype = draw(st.sampled_from([torch.float32, torch.float32, torch.bfloat16]))
        x = small_integers([sizes[dim] for dim in order], generator, dtype)
        return x.permute([order.index(dim) for dim in range(len(sizes))])

    inputs = draw(st.permutations([one(False), one(True), one(True)]))
    return inputs, one(True).expand(shape)


@hypothesis.given(operands(), st.sampled_from([1, 2, 3]))
@hypothesis.settings(max_examples=hypothesis.settings().max_examples // 4)
def test_any_layout_and_thread_count(set_threads, drawn, threads):
    inputs, upstream = drawn
    set_threads(threads)
    inputs = [x.requires_grad_() for x in inputs]
    result = fused(*inputs)
    found = torch.autograd.grad(result, inputs, upstream.to(result.dtype))
    x, y, z = wide = [x.detach().double().requires_grad_() for x in inputs]
    expected = torch.autograd.grad(x * y + z * z * x, wide, upstream.double())
    for gradient, exact, x in zip(found, expected, inputs, strict=True):
        assert_same_bits(gradient + 0, exact.to(x.dtype) + 0)


@pytest.mark.parametrize("shape", [(4096,), (64, 1), ()])
def test_sums_are_rounded_once(shape):
    x = torch.rand(64, 4096, generator=torch.Generator().manual_seed(0))
    weight = torch.ones(shape, requires_grad=True)
    te.mul(x, weight).backward(torch.ones_like(x))
    assert_same_bits(weight.grad, x.double().sum_to_size(shape).float())


def test_special_values_stay_in_their_own_sums():
    x = torch.ones(512, 128)
    x[7, 1], x[500, 2], x[3, 2] = INF, INF, -INF
    weight = torch.ones(128, requires_grad=True)
    te.mul(x, weight).sum().backward()
    assert_same_bits(weight.grad, x.sum(0))


def test_one_value_that_is_the_gradient_of_two_shapes():
    x = small_integers((512, 128), torch.Generator().manual_seed(0))
    row, column = torch.ones(128, requires_grad=True), torch.ones(512, 1, requires_grad=True)
    te.fuse(lambda x, a, b: x * (a + b))(x, row, column).sum().backward()
    assert torch.equal(row.grad, x.sum(0))
    assert torch.equal(column.grad, x.sum(1, keepdim=True))


def test_a_second_derivative():
    x = small_integers((512, 128), torch.Generator().manual_seed(0)).requires_grad_()
    weight = torch.ones(128, requires_grad=True)
    (first,) = torch.autograd.grad(te.mul(x, weight).sum(), weight, create_graph=True)
    (second,) = torch.autograd.grad(first.sum(), x)
    assert torch.equal(second, torch.ones_like(x))

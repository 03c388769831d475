"""torch.func, torch.fx and tensor subclasses."""

import pytest
import torch
import torch.nn.functional as F
from torch import func
from torch.testing._internal.two_tensor import TwoTensor

import torch_elemwise as te
from tests.support.checks import ELEMENTWISE, assert_same_bits, random_values
from tests.support.differentiable import DIFFERENTIABLE, smooth_inputs
from tests.support.fuse_graphs import random_expression

# The fallback, which loops over the batch, warns.
pytestmark = pytest.mark.filterwarnings("error:There is a performance drop")


def as_tuple(result):
    return tuple(result) if isinstance(result, (tuple, list)) else (result,)


def check_vmap(function, inputs, dims):
    """Each mapped input is a batch of its own elements, rolled."""
    samples = [
        [
            x if dim is None else x.flatten().roll(i).view(x.shape)
            for x, dim in zip(inputs, dims, strict=True)
        ]
        for i in range(3)
    ]
    batched = [
        x if dim is None else torch.stack([sample[i] for sample in samples], dim)
        for i, (x, dim) in enumerate(zip(inputs, dims, strict=True))
    ]
    expected = zip(*[as_tuple(function(*sample)) for sample in samples], strict=True)
    for result, parts in zip(
        as_tuple(func.vmap(function, tuple(dims))(*batched)), expected, strict=True
    ):
        assert_same_bits(result, torch.stack(parts))


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_vmap_of_every_op(name):
    inputs = [x.detach() for x in smooth_inputs(name)]
    for mapped in range(1, 2 ** len(inputs)):
        dims = [[0, -1][i % 2] if mapped >> i & 1 else None for i in range(len(inputs))]
        check_vmap(getattr(te, name), inputs, dims)


def test_vmap_of_random_graphs():
    checked = 0
    for seed in range(250):
        expression = random_expression(seed, max_elements=40)
        dims = [
            [None, 0, -1][(seed + i) % 3] if isinstance(x, torch.Tensor) else None
            for i, x in enumerate(expression.inputs)
        ]
        divides = any(name in ("floor_divide", "remainder") for name, *_ in expression.steps)
        if any(dim is not None for dim in dims) and not divides:  # rolling may bring up a zero
            check_vmap(expression, expression.inputs, dims)
            check_vmap(te.fuse(expression), expression.inputs, dims)
            checked += 1
    assert checked > 100


def test_a_batch_of_0_dim_tensors_promotes_as_they_do():
    result = func.vmap(te.mul, (0, None))(torch.tensor([131072.0, 4]), torch.tensor([0.25]).half())
    assert_same_bits(result, torch.tensor([[32768], [1]]).half())


@pytest.mark.parametrize("dims", [(0, None), (None, 0), (-1, 0)])
@pytest.mark.parametrize("diagonal", [1, [-1], [0, 2]])
def test_vmap_of_a_triangle(dims, diagonal):
    inputs = [torch.randn(2, 3, 4), torch.tensor(diagonal)]
    check_vmap(lambda x, d: te.tril(x, d, fill=7), inputs, dims)


@pytest.mark.parametrize("dims", [(0, None), (None, 0), (1, 1)])
@pytest.mark.parametrize("axis", [0, -2, 2])
def test_vmap_with_an_axis(dims, axis):
    inputs = [random_values(torch.int8, 27).view(3, 3, 3), torch.rand(3) + 0.1]
    check_vmap(lambda q, s: te.qadd(q, s, 1, q[0, 0], 0.5, 0, s, 2, axis=axis), inputs, dims)


def test_vmap_with_out():
    x, out = torch.randn(2, 3), torch.empty(2, 3)
    func.vmap(lambda row, into: te.mul(row, 2, out=into))(x, out)
    assert out.equal(x * 2)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_all_ways_to_a_second_derivative_agree(name):
    first, *others = [x.detach() for x in smooth_inputs(name)]

    def loss(x):
        operands = [first, x, x * x] if name == "where" else [x, *[y + x / 64 for y in others]]
        return te.sin(getattr(te, name)(*operands)).sum()

    x = others[0] if name == "where" else first
    expected = torch.autograd.functional.hessian(loss, x)
    torch.testing.assert_close(func.grad(loss)(x), torch.autograd.functional.jacobian(loss, x))
    for outer in (func.jacrev, func.jacfwd):
        for inner in (func.jacrev, func.jacfwd):
            torch.testing.assert_close(outer(inner(loss))(x), expected)


def test_third_derivatives_and_per_sample_gradients_follow_pytorchs():
    def stock(x):
        return (F.gelu(x, approximate="tanh") * x.sigmoid()).tril().sum()

    def ours(x):
        return te.tril(te.fuse(lambda x: F.gelu(x, approximate="tanh") * x.sigmoid())(x)).sum()

    x = torch.randn(2, 2, dtype=torch.float64)
    torch.testing.assert_close(
        func.jacfwd(func.hessian(ours))(x), func.jacfwd(func.hessian(stock))(x)
    )
    batch = torch.randn(5, 2, 2)
    torch.testing.assert_close(
        func.vmap(func.grad(ours))(batch), func.vmap(func.grad(stock))(batch)
    )


@pytest.mark.parametrize("mul", [te.mul, torch.ops.elemwise.mul, te.fuse(lambda x, s: x * s)])
def test_jvp_is_not_silently_zero(mul):
    def tangent(x):
        return func.jvp(lambda x: mul(x, 2), (x,), (torch.ones(3),))[1]

    assert tangent(torch.randn(3)).tolist() == [2, 2, 2]
    compiled = torch.compile(tangent, backend="aot_eager", fullgraph=True)
    assert compiled(torch.randn(3)).tolist() == [2, 2, 2]


def test_functionalize():
    def function(x):
        return te.add(te.mul(x, 2, out=x[:]), 1)

    assert func.functionalize(function)(torch.ones(2)).tolist() == [3, 3]


class Traceable(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(3))

    @te.fuse
    def gate(self, x, s):
        return F.silu(x) * self.weight, x * (1 - s)

    def forward(self, x, s):
        a, b = self.gate(te.tril(x, x.shape[1] - 3, fill=-1), s)
        narrowed = keeping_dtype(te.mul(a, s))
        return te.qadd(
            narrowed, 0.1, 0, torch.ops.elemwise.sub(1, b), 1, 0, 0.05, 0, out_dtype=torch.int8
        )


@te.fuse
def keeping_dtype(x):
    return x.double().exp().to(x.dtype)


def test_symbolic_trace():
    module = Traceable()
    traced = torch.fx.symbolic_trace(module)
    targets = {node.target for node in traced.graph.nodes}
    assert {torch.ops.elemwise.fused, torch.ops.elemwise.tril, torch.ops.elemwise.qadd} <= targets
    for x, s in [(torch.randn(3, 3), 0.5), (torch.randn(5, 3).double(), 2)]:
        assert_same_bits(traced(x, s), module(x, s))


class Tagged(torch.Tensor):
    pass


def test_tensor_subclasses():
    x, gate = torch.randn(3), te.fuse(lambda a, s: a.sigmoid() * s)
    for function in (te.mul, gate):
        result = function(x.as_subclass(Tagged), 2)
        assert type(result) is Tagged
        assert result.equal(function(x, 2))
        pair = TwoTensor(x, -x).requires_grad_()
        result = function(pair, 2)
        assert result.b.equal(function(-x, 2))
        (gradient,) = torch.autograd.grad(result.sum(), pair)
        assert gradient.a.equal(func.grad(lambda x, f=function: f(x, 2).sum())(x))

"""Reductions in fused functions, against eager."""

import math
import os
import random

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

import torch_elemwise as te
from tests.support.checks import INF, NAN, assert_same_bits, short_name
from tests.support.row_functions import FUNCTIONS, IN_ONE_PASS, add_rms_norm, inputs, rms_norm
from torch_elemwise._runtime.plans import plan_of


def floats_of(results):
    return [x for x in tree_leaves(results) if x.is_floating_point()]


@pytest.mark.parametrize("is_turned", [False, True])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=short_name)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_dtypes_and_strides(name, dtype, is_turned):
    function, (x, w) = FUNCTIONS[name], inputs(dtype)
    x = x.permute(2, 0, 1).contiguous().permute(1, 2, 0) if is_turned else x
    fused = te.fuse(function)
    results, expected = (tree_leaves(run(x, w)) for run in (fused, function))
    tolerance = {torch.float64: 1e-11, torch.float32: 2e-5, torch.bfloat16: 2e-2}[dtype]
    wide = tree_leaves(function(x.double(), w.double())) if name != "integers" else expected
    for result, eager, true in zip(results, expected, wide, strict=True):
        assert (result.dtype, result.shape) == (eager.dtype, eager.shape)
        assert result.squeeze().stride() == eager.squeeze().stride() or not result.numel()
        if (name, dtype) != ("rms_norm", torch.bfloat16):  # whose eps goes by the dtype
            torch.testing.assert_close(
                result.double(), true.double(), rtol=tolerance, atol=tolerance
            )
    assert ("pass 1 of 1" in str(fused)) or name not in IN_ONE_PASS


@pytest.mark.parametrize("name", FUNCTIONS)
def test_gradients_of_two_orders_and_tangents(name):
    function, found = FUNCTIONS[name], []
    for run in (te.fuse(function), function):
        leaves = [x.requires_grad_() for x in inputs()]
        total = sum(x.sin().sum() for x in floats_of(run(*leaves))) + sum(x.sum() for x in leaves)
        first = torch.autograd.grad(total, leaves, create_graph=True)
        again = sum((g * x).sin().sum() for g, x in zip(first, leaves, strict=True))
        given = tuple(inputs())
        tangents = torch.func.jvp(lambda *x, f=run: [*floats_of(f(*x)), x[0]], given, given)[1]
        found.append((first, torch.autograd.grad(again, leaves), tangents))
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_vmap_and_grad(name):
    x, w = inputs()
    batch, found = torch.stack([x, x * 2], 1), []
    for run in (te.fuse(FUNCTIONS[name]), FUNCTIONS[name]):

        def total(x, w, run=run):
            return sum(y.sin().sum() for y in floats_of(run(x, w))) + x.sum()

        gradient = torch.func.grad_and_value(total, (0, 1))
        found.append([gradient(batch[:, i], w) for i in range(2)][1])
        if run is not FUNCTIONS[name]:
            mapped = torch.vmap(gradient, (1, None))(batch, w)
            found.append(([g[1] for g in mapped[0]], mapped[1][1]))
    torch.testing.assert_close(found[:2], [found[2]] * 2)


def error_of(result, true):
    return (result.double() - true).abs().max().item()


@pytest.mark.parametrize("length", [5, 64, 1000, 1025, 70_001, 2**21 + 3])
def test_errors_are_no_worse_than_twice_pytorchs(length):
    x = torch.randn(2, length, generator=torch.Generator().manual_seed(length)) + 3
    for function in [
        lambda x: x.sum(-1),
        lambda x: x.var(-1),
        lambda x: x.norm(dim=-1),
        lambda x: x.logsumexp(-1),
        lambda x: x.softmax(-1),
        lambda x: F.layer_norm(x, x.shape[-1:]),
    ]:
        true = function(x.double())
        ulp = true.abs().max().item() * 2**-23
        assert error_of(te.fuse(function)(x), true) <= 2 * error_of(function(x), true) + 4 * ulp


def test_inputs_that_break_other_kernels():
    norm = te.fuse(lambda x: F.layer_norm(x, x.shape[-1:]))
    far = torch.randn(3, 768, generator=torch.Generator().manual_seed(0)) + 1e6
    assert error_of(norm(far), F.layer_norm(far.double(), (768,))) < 2e-6
    assert not norm(torch.full((2, 777), 1234.567)).any()
    halves = torch.full((2, 4096), 512, dtype=torch.float16)
    assert te.fuse(rms_norm)(halves, 1.0).eq(1).all()
    assert te.fuse(rms_norm)(torch.ones(0, 8), 1.0).shape == (0, 8)

    masked = torch.tensor([[0, -INF, 1], [-INF, -INF, -INF], [INF, 0, 1], [NAN, 0, 1], [2, 2, 1]])
    for name in ("softmax", "log_softmax", "logsumexp", "amax", "amin", "argmax", "var", "sum"):
        for x in (masked, masked.repeat(1, 500)):
            torch.testing.assert_close(
                te.fuse(getattr(torch, name))(x, -1), getattr(torch, name)(x, -1), equal_nan=True
            )


def test_ties_and_zeros_have_pytorchs_gradients():
    for function in [
        lambda x: x.amax(-1) + x.max() + x.min(-1).values,
        lambda x: x.norm(dim=-1) + x.std(-1) + x.norm(math.inf, -1),
    ]:
        x = torch.tensor([[2.0, 2.0, -1.0, -1.0], [0.0, 0.0, 0.0, 0.0]], requires_grad=True)
        found = [torch.autograd.grad(run(x).sum(), x) for run in (te.fuse(function), function)]
        torch.testing.assert_close(*found)


@pytest.mark.parametrize("length", [7, 64, 1500, 66_000, 140_001])
def test_a_row_depends_on_its_own_values_alone(length, set_threads):
    fused = te.fuse(lambda x: (x.softmax(-1), F.layer_norm(x, x.shape[-1:]), (x * 3).sum(-1)))
    x = torch.randn(5, length, generator=torch.Generator().manual_seed(0))
    set_threads(1)
    expected = fused(x)
    gapped = torch.zeros(5, 2, length * 2)[:, 1, ::2].copy_(x)
    for threads in (1, 3):
        set_threads(threads)
        for rows, given in [
            (slice(3, 4), x[3:4]),
            (slice(5), x.t().contiguous().t()),
            (slice(5), gapped),
        ]:
            for result, whole in zip(fused(given), expected, strict=True):
                assert_same_bits(result, whole[rows])


@pytest.mark.parametrize("shape", [(2, 3, 5, 7), (2, 9, 101, 173)])
def test_a_row_of_several_dimensions_has_the_order_of_its_positions(shape):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    fused = te.fuse(lambda x: x.exp().sum((1, 2, 3)))
    expected = te.fuse(lambda x: x.exp().sum(1))(x.flatten(1))
    for given in (x, x.contiguous(memory_format=torch.channels_last), F.pad(x, (0, 1))[..., :-1]):
        assert_same_bits(fused(given), expected)


def test_values_that_choose_a_kernel_may_differ_between_rows():
    q = torch.randint(-128, 128, (3, 20_000), dtype=torch.int8)
    zero_points = torch.tensor([[0], [5], [2**20]], dtype=torch.int32)
    for function in [
        lambda q: (q.float() / q.float().amin(-1, True) / q[:, :1].abs().clamp(min=1)).tanh().exp(),
        lambda q: te.dequantize(q, 0.5, zero_points).amax(-1),
    ]:
        torch.testing.assert_close(te.fuse(function)(q), function(q))


def test_a_residual_is_updated_in_place_in_the_same_pass():
    def function(x, residual, statistic):
        residual += x
        square = residual.square().mean(-1, keepdim=True)
        x.copy_(residual * (square + statistic).rsqrt())
        statistic.lerp_(square, 0.1)

    fused, given = (
        te.fuse(function),
        [torch.rand(300, 100), torch.rand(300, 100), torch.rand(300, 1)],
    )
    expected = [x.clone() for x in given]
    fused(*given)
    function(*expected)
    torch.testing.assert_close(given, expected)
    assert "pass 1 of 1" in str(fused)


def test_a_weights_gradient_is_summed_as_it_is_computed(set_threads):
    x, w = torch.randn(500, 256, requires_grad=True), torch.randn(256, requires_grad=True)
    seed = torch.ones(()).expand(500, 256)
    for threads in (1, 2):
        set_threads(threads)
        result = te.fuse(rms_norm)(x, w)
        assert "summed" in plan_of(lambda y=result: torch.autograd.grad(y, (x, w), seed, True))
        expected = torch.autograd.grad(rms_norm(x.double(), w.double()), (x, w), seed.double())
        torch.testing.assert_close(
            torch.autograd.grad(result, (x, w), seed), expected, rtol=1e-4, atol=1e-4
        )


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=short_name)
@pytest.mark.parametrize("length", [5, 32, 45, 1024, 2500, 140_001])
def test_reductions_that_share_a_sweep_have_the_bits_of_those_that_do_not(length, dtype):
    x, y = torch.randn(2, 11, length).to(dtype)
    wide = torch.promote_types(dtype, torch.float32)
    total = te.fuse(lambda x: x.sum(-1))
    found = te.fuse(lambda x, y: ((x.to(wide) * y.to(wide).exp()).sum(-1), *moments(x.to(wide))))
    expected = te.mul(x.to(wide), te.exp(y.to(wide))), x.to(wide), x.to(wide).square()
    for result, terms in zip(found(x, y), expected, strict=True):
        assert_same_bits(result, total(terms))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=short_name)
def test_the_exponential_of_a_distance_from_the_largest_has_the_bits_of_any_other(dtype):
    x = torch.cat([torch.linspace(-800, 0, 40_000), -(2 ** torch.linspace(-140, 120, 9000))])
    x = torch.stack([x, x + 3, x, x, x]).to(dtype)
    x[2:, 7] = torch.tensor([-INF, INF, NAN])
    fused = te.fuse(lambda x: (x - x.amax(-1, keepdim=True)).exp())
    assert "exp_up_to_zero" in plan_of(fused, x)
    assert_same_bits(fused(x), te.exp(x - x.amax(-1, keepdim=True)))


def moments(x):
    return x.sum(-1), (x * x).sum(-1)


def saved_by(function, *arguments):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        return function(*arguments), [tuple(x.shape) for x in saved]


@pytest.mark.parametrize(
    ("function", "count"),
    [
        (lambda x: rms_norm(x, 2), 1),
        (lambda x: F.layer_norm(x, (64,)), 3),
        (lambda x: x.softmax(-1), 0),
        (lambda x: x.logsumexp(-1).mean(), 2),
    ],
)
def test_the_backward_pass_reads_the_rows_reductions(function, count):
    x = torch.randn(9, 64, requires_grad=True)
    fused = te.fuse(function)
    result, shapes = saved_by(fused, x)
    assert shapes == [(9, 64), *[(9, 1)] * count]
    assert f"pass 1 of {1 + (result.dim() == 0)}" in str(fused)
    seed = torch.randn_like(result)
    plan = plan_of(lambda: torch.autograd.grad(result, x, seed, retain_graph=True))
    assert not any(name in plan for name in ("largest", "squares", "moments"))
    # With a graph, the reductions are computed again.
    kept, again = (torch.autograd.grad(result, x, seed, True, graph)[0] for graph in (False, True))
    assert_same_bits(kept, again.detach())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=short_name)
def test_a_residuals_gradient_is_stored_once(dtype):
    a, b = (torch.randn(9, 64, dtype=dtype, requires_grad=True) for _ in "ab")
    normal, hidden = te.fuse(lambda a, b: (rms_norm(hidden := a + b, 2), hidden))(a, b)
    seed = torch.randn_like(hidden)
    assert all(x is seed for x in torch.autograd.grad(hidden, (a, b), seed, retain_graph=True))
    first, second = torch.autograd.grad(normal, (a, b), seed, retain_graph=True)
    assert first is second
    normal.backward(seed)
    assert a.grad.data_ptr() != b.grad.data_ptr()
    assert torch.equal(a.grad, first)


def test_the_gradient_of_a_loss_at_a_certain_prediction():
    x, target = torch.tensor([0.0, 0, 1, 1], requires_grad=True), torch.tensor([0.0, 1, 0, 1])
    functions = te.fuse(F.binary_cross_entropy), F.binary_cross_entropy
    torch.testing.assert_close(*[torch.autograd.grad(f(x, target), x) for f in functions])


@pytest.mark.usefixtures("precompiled")
def test_plans():
    x, w = torch.randn(100, 512).bfloat16(), torch.randn(512).bfloat16()
    assert "sum of squares of operand" in plan_of(te.fuse(rms_norm), x, w)
    assert "sum of squares of buffer 0" in plan_of(te.fuse(add_rms_norm), x, w)
    assert plan_of(te.fuse(torch.softmax), x, -1).count("exp") == 2  # the program, and one phase
    assert "exp_up_to_zero" in plan_of(te.fuse(torch.log_softmax), x, -1)
    assert "buffer" not in plan_of(te.fuse(lambda x: F.layer_norm(x, (512,))), x)
    assert "moments of operand 1 less" in plan_of(te.fuse(lambda x: F.layer_norm(x, (512,))), x)
    assert "sum of operand 1 times buffer 0" in plan_of(te.fuse(lambda x: (x.exp() * x).sum(1)), x)
    assert "in pieces" in plan_of(te.fuse(torch.sum), torch.ones(2**18))


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x: x.sum(3), IndexError, "out of range"),
        (lambda x: x.sum((0, -2)), RuntimeError, "named twice"),
        (lambda x: x[:, :0].amax(1), IndexError, "no elements"),
        (lambda x: x.long().mean(), RuntimeError, "takes floats"),
        (lambda x: F.layer_norm(x, (5,)), RuntimeError, r"does not end in \[5\]"),
        (lambda x: F.layer_norm(x, (4,), x), RuntimeError, "parameter's shape"),
        (lambda x: F.group_norm(x, 3), RuntimeError, "groups"),
        (lambda x: x.gather(1, x[:, :1].long() + 3), IndexError, "index is out of range"),
        (lambda x: F.cross_entropy(x, -x[:, 0].long()), IndexError, "index is out of range"),
        (lambda x: x.gather(1, x.long(), sparse_grad=True), NotImplementedError, "sparse"),
        (lambda x: x.norm("nuc"), NotImplementedError, "its order is not a number"),
    ],
)
def test_errors(function, error, message):
    with pytest.raises(error, match=message):
        te.fuse(function)(torch.ones(3, 4))


def test_autocast_gives_pytorchs_dtypes():
    x, w = inputs(torch.bfloat16)
    with torch.autocast("cpu"):
        for name, function in FUNCTIONS.items():
            found = [[y.dtype for y in tree_leaves(f(x, w))] for f in (te.fuse(function), function)]
            assert found[0] == found[1], name


def random_function(rng):
    """Reductions over any dimensions, among views, cat and broadcasts."""

    def step():
        dim, other, keep = rng.randrange(-3, 0), rng.randrange(-3, 0), rng.random() < 0.5
        dims = rng.choice([dim, dim, tuple({dim, other})])
        return rng.choice(
            [
                lambda a, b: a * b.mean(dims, True) if keep else a.sum(dim).unsqueeze(dim) + b,
                lambda a, b: a - a.amax(dims, True) * b.var(dims, keepdim=True, correction=0),
                lambda a, b: a.softmax(dim) + b.sum(),
                lambda a, b: a.logsumexp(dims, True),
                lambda a, b: (a + b).tanh(),
                lambda a, b: a.transpose(dim, other).sin().sum(dim, True).transpose(dim, other),
                lambda a, b: torch.cat(
                    [a.narrow(dim, 1, a.shape[dim] - 1), a.narrow(dim, 0, 1) * 2], dim
                ),
                lambda a, b: a.flatten().softmax(0).view(a.shape) * b,
                lambda a, b: a.reshape(-1, 2 - a.numel() % 2).softmax(int(keep)).view(a.shape),
            ]
        )

    steps = [(step(), rng.randrange(2 + i), rng.randrange(2 + i)) for i in range(rng.randint(1, 6))]
    outputs = rng.sample(range(2, 2 + len(steps)), rng.randint(1, min(3, len(steps))))

    def function(*given):
        values = list(given)
        for compute, a, b in steps:
            values.append(compute(values[a], values[b]))
        return [values[i] for i in outputs]

    return function


def test_generated_functions():
    for seed in range(int(os.environ.get("ELEMWISE_MODELS", "1")) * 150):
        rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
        function, shape = random_function(rng), [rng.choice([1, 2, 4, 4, 6, 35]) for _ in range(3)]
        shapes = shape, [rng.choice([size, size, 1]) for size in shape]
        leaves = [
            torch.randn(x[::-1], generator=generator).double().permute(2, 1, 0) for x in shapes
        ]
        leaves = [(x.contiguous() if rng.random() < 0.6 else x).requires_grad_() for x in leaves]
        found = []
        for run in (te.fuse(function), function):
            results = run(*leaves)
            total = sum(x.sin().sum() for x in results)
            found.append((results, torch.autograd.grad(total, leaves, materialize_grads=True)))
        torch.testing.assert_close(
            *found, rtol=1e-6, atol=1e-6, msg=lambda x, s=seed: f"seed {s}: {x}"
        )

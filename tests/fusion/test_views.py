"""Views, cat and made tensors in fused functions: their results, passes and gradients."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import torch_elemwise as te
from benchmarks.flow_cases import FUNCTIONS, chunked_swiglu, lstm_gates, rope, rope_inputs
from tests.support.checks import allocated_by, assert_same_bits
from tests.support.generated_flows import SHAPES, view_of
from torch_elemwise._runtime.plans import plan_of
from torch_elemwise._spellings.calls import SHAPED


def passes_of(function, *inputs):
    function(*inputs)
    return plan_of(function, *inputs).count("program\n")


def test_each_view_gives_pytorchs_result_or_its_error():
    rng, raised = random.Random(0), 0
    for _ in range(1500):
        shape = rng.choice([*SHAPES, (), (0, 3), (1,), (5, 7)])
        a = torch.randn(shape[::-1]).permute(list(range(len(shape)))[::-1])
        a = a if rng.random() < 0.5 else a.contiguous()
        text = view_of(rng, shape).format(a="a", b="b")
        function = eval(f"lambda a, b: {text}", {"torch": torch})
        b = torch.randn(rng.choice([shape, shape, (2, *shape), (3,)]))
        try:
            expected = function(a, b)
        except (RuntimeError, IndexError, ValueError):
            raised += 1
            with pytest.raises((RuntimeError, IndexError, ValueError)):
                te.fuse(function)(a, b)
            continue
        found = te.fuse(function)(a, b)
        assert (found.shape, found.tolist()) == (expected.shape, expected.tolist()), text
        if found.numel():
            shares = [x.untyped_storage().data_ptr() == a.data_ptr() for x in (found, expected)]
            assert shares[0] == shares[1], text
    assert 100 < raised < 600


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_one_pass_each_way_and_no_memory_but_the_results(name, dtype):
    function, make, count = FUNCTIONS[name]
    inputs, fused = make(5, dtype), te.fuse(function)
    leaves = [x.requires_grad_() for x in inputs[:count]]

    def results_of(run, *given):
        found = run(*given)
        return found if isinstance(found, tuple) else (found,)

    results, exact = results_of(fused, *inputs), results_of(function, *[x.double() for x in inputs])
    seeds = [torch.randn_like(x) for x in results]

    def backward():
        return torch.autograd.grad(results, leaves, seeds, retain_graph=True)

    expected = torch.autograd.grad(exact, leaves, [x.double() for x in seeds])
    torch.testing.assert_close([*results, *backward()], [x.to(dtype) for x in (*exact, *expected)])
    assert [x.stride() for x in results] == [x.stride() for x in results_of(function, *inputs)]
    assert (passes_of(fused, *inputs), passes_of(backward)) == (1, 1)
    # The backward pass reads copies of the tables that are broadcast.
    assert allocated_by(lambda: fused(*inputs)) == sum(
        x.nbytes for x in (*results, *inputs[count:])
    )
    with torch.no_grad():
        fused(*inputs)
        assert allocated_by(lambda: fused(*inputs)) == sum(x.nbytes for x in results)
    assert allocated_by(backward) == sum(x.nbytes for x in leaves)
    assert "pass 1 of 1" in str(fused)


@pytest.mark.parametrize(
    ("function", "count"),
    [
        (lambda x: (x * 2).t()[1:, ::2].exp(), 1),
        (lambda x: (x * 2).flatten() + 1, 1),
        (lambda x: x.view(-1)[3:17] * 2, 1),
        (lambda x: x.t().reshape(-1) * 2, 1),
        (lambda x: x[:, :3].repeat_interleave(2, 1) * x, 1),
        (lambda x: torch.cat([x.exp().flatten(), -x.t().flatten()]), 2),
        (lambda x: (x * 2).t().reshape(4, 6) + x, 2),  # no strides say that
        (lambda x: (x.view(torch.int32) + 1).view(torch.float32), 1),
        (lambda x: (x * 2).view(torch.int32) + 1, 1),
        (lambda x: (x * 2).half().view(torch.int16) + 1, 2),
    ],
)
def test_the_number_of_passes(function, count):
    x, fused = torch.randn(4, 6), te.fuse(function)
    torch.testing.assert_close(fused(x), function(x))
    assert passes_of(fused, x) == count
    assert f"pass {count} of {count}" in str(fused)


def test_a_half_intermediate_stays_in_float32_through_views_and_memory():
    def function(x):
        square = (x * x).t().reshape(4, 6)
        return torch.cat([square[:2], square[2:]]) / 1024

    x = torch.full((4, 6), 512.0, dtype=torch.float16)
    assert te.fuse(function)(x).unique().tolist() == [256]
    assert torch.vmap(te.fuse(function))(x[None]).unique().tolist() == [256]


@pytest.mark.parametrize(
    "function",
    [
        chunked_swiglu,
        lambda x: lstm_gates(x, x[:, 1:3]),
        lambda x: rope(x, x[0], x[1, :1]),
        lambda x: (x.sin().t().reshape(3, 8) * x[:, 2:3].expand(3, 8)).repeat(2, 1)[1::2],
    ],
)
def test_derivatives_in_both_modes_and_to_the_second_order(function):
    x = torch.randn(3, 8, dtype=torch.float64, requires_grad=True)
    options = {"check_batched_grad": True}
    assert torch.autograd.gradcheck(te.fuse(function), (x,), check_forward_ad=True, **options)
    assert torch.autograd.gradgradcheck(te.fuse(function), (x,), check_fwd_over_rev=True, **options)


def test_transforms_and_checkpoints():
    fused, x = te.fuse(chunked_swiglu), torch.randn(3, 5, 8)
    assert_same_bits(torch.vmap(fused, 1, 1)(x), fused(x))
    torch.testing.assert_close(torch.func.jacrev(fused)(x), torch.func.jacrev(chunked_swiglu)(x))
    x.requires_grad_()
    expected = torch.autograd.grad(fused(x).sum(), x)
    found = torch.autograd.grad(checkpoint(fused, x, use_reentrant=False).sum(), x)
    assert_same_bits(*found, *expected)


def test_each_result_has_a_history_of_its_own():
    function = te.fuse(lambda q, k, cos, sin: (rope(q, cos, sin), rope(k, cos, sin), cos[0] * 2))
    q, cos, sin = rope_inputs(3, torch.float32)
    k = q.clone().requires_grad_()
    first, second, third = function(q.requires_grad_(), k, cos, sin)
    first.sum().backward()
    assert k.grad is None
    second.sum().backward()
    assert torch.equal(q.grad, k.grad)
    assert not third.requires_grad


def test_new_shapes_and_numbers_give_new_results():
    def function(x, count):
        parts = x.split(2)
        return parts[-1].squeeze() * len(parts) + x[:count].flatten()[-1] / x.shape[-1]

    fused = te.fuse(function)
    for rows, columns, count in [(4, 3, 1), (5, 3, 1), (5, 3, 2), (6, 1, 9), (4, 3, 1), (5, 3, 2)]:
        x = torch.randn(rows, columns)
        torch.testing.assert_close(fused(x, count), function(x, count))


def test_a_captured_tensor_of_another_shape():
    class Scale(torch.nn.Module):
        @te.fuse
        def forward(self, x):
            return x / self.weight.shape[0] + self.weight.chunk(3)[-1][0]

    module = Scale()
    for size in (2, 6, 4, 2):
        module.weight = torch.arange(float(size))
        expected = Scale.forward.__wrapped__(module, torch.ones(3))
        assert torch.equal(module(torch.ones(3)), expected)


def test_a_pure_function_with_views_skips_its_python(monkeypatch):
    fused, inputs = te.fuse(rope), [rope_inputs(tokens, torch.float32) for tokens in range(1, 9)]
    for given in inputs:
        fused(*given)
    monkeypatch.setattr("torch_elemwise._fusion.function.Trace", None)
    for given in inputs:
        assert torch.equal(fused(*given), rope(*given))


def test_the_metadata_of_intermediates():
    def function(x):
        h = (x * 2).t()
        return h, h.is_contiguous(), h.stride(), h[1:].shape, h.numel(), (x + 1).is_contiguous()

    for x in (torch.randn(3, 4), torch.randn(4, 3).t()):
        assert te.fuse(function)(x)[1:] == function(x)[1:]


def test_cat_promotes_and_keeps_channels_last():
    x = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    for other in (x.half(), x.long(), x.double(), x.contiguous(), torch.empty(0)):
        found, expected = (
            f(lambda a, b: torch.cat([a * 2, b], 1))(x, other) for f in (te.fuse, same)
        )
        torch.testing.assert_close(found, expected, check_stride=True)


def same(function):
    return function


def drop_path(x):
    keep = x.new_empty((x.shape[0],) + (1,) * (x.ndim - 1)).bernoulli_(0.7)
    return (x + 1) * keep.div_(0.7)


def filled_in_halves(x):
    out = torch.empty_like(x)
    out[:, :3], out[:, 3:] = x[:, 3:] * 2, x[:, :3].exp()
    return out


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.dropout(x.exp().t(), 0.3) + 1,
        lambda x: F.dropout(x * 2, 0.3, inplace=True),
        lambda x: F.dropout(x * 2, 0.3, training=False) + torch.dropout(x, 0.0, True),
        lambda x: torch.randn_like((x * 2).t()) * x.t() + torch.rand(4),
        lambda x: torch.cat([(x + 1).new_zeros(4, 2), x], 1),
        lambda x: F.dropout2d(x[None, :, None], 0.5) + F.alpha_dropout(x.cpu()[:, None], 0.5),
        lambda x: torch.dropout(x, 0.3, train=True) + torch.dropout(x * 2, 0.3, False),
        lambda x: x * torch.zeros_like(x.detach(), memory_format=torch.preserve_format).normal_(),
        drop_path,
        filled_in_halves,
    ],
)
@pytest.mark.parametrize("is_compiled", [False, True])
def test_made_tensors_are_made_at_each_call(function, is_compiled):
    torch.compiler.reset()
    fused, x = te.fuse(function), torch.randn(4, 6, requires_grad=True)
    if is_compiled:  # Dynamo hides an assignment from us, and so runs that call uncompiled
        fused = torch.compile(fused, backend="eager", fullgraph=function is not filled_in_halves)
    for seed in range(3):
        found = []
        for run in (fused, function):
            torch.manual_seed(seed)
            result = run(x)
            found.append((result, torch.autograd.grad(result.sum(), x), torch.rand(1)))
        torch.testing.assert_close(*found)


def test_gradients_that_are_enabled_inside_no_grad():
    def function(x):
        outside = x * 3
        with torch.enable_grad():
            inside = x * outside
        return inside, inside * 2

    x = torch.randn(5, requires_grad=True)
    with torch.no_grad():
        inside, after = te.fuse(function)(x)
    assert not after.requires_grad
    assert torch.equal(*torch.autograd.grad(inside.sum(), x), x * 3)


def test_views_do_not_count_against_the_limits():
    def function(x):
        total = 0
        for i, row in enumerate(x.unbind()):
            total = total + row * i
        return total, torch.stack(x.unbind(1)[::-1])

    x = torch.randn(40, 30)
    torch.testing.assert_close(te.fuse(function)(x), function(x))


def test_a_stencil_does_not_grow_without_bound():
    def function(x):
        for _ in range(24):
            x = torch.cat([x[1:], x[:1]]).t() + x[:, :1] / 2
        return x

    x = torch.randn(7, 7)
    torch.testing.assert_close(te.fuse(function)(x), function(x))


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (
            lambda x: (x * 2).view(5, -1),
            RuntimeError,
            r"view, the shape \[5, -1\] is invalid for 24",
        ),
        (lambda x: (x * 2).t().view(-1), RuntimeError, "use reshape"),
        (lambda x: x[4], IndexError, "index 4 is out of bounds"),
        (lambda x: x.chunk(2, 2), IndexError, "dimension 2"),
        (lambda x: x[:3] + x[:2], RuntimeError, r"add, the shapes \[3, 6\] and \[2, 6\]"),
        (lambda x: torch.cat([x, x.t()]), RuntimeError, "differ beside dimension 0"),
    ],
)
def test_an_error_names_the_op_and_the_line(function, error, message):
    with pytest.raises(error, match=f"(?s){message}.*test_views.py"):
        te.fuse(function)(torch.ones(4, 6))


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize(
    "alias",
    [
        torch.Tensor.contiguous,
        torch.flatten,
        lambda x: torch.broadcast_tensors(x, x)[0],
        lambda x: x.to(memory_format=torch.contiguous_format),
    ],
)
def test_what_gives_back_its_operand_under_no_grad_keeps_the_gradient(alias, is_compiled):
    def function(x):
        with torch.no_grad():
            same = alias(x)
            size = same.abs()
        return x * size + same

    torch.compiler.reset()
    fused, x = te.fuse(function), torch.randn(5, requires_grad=True)
    fused = torch.compile(fused, backend="eager", fullgraph=True) if is_compiled else fused
    assert torch.equal(*torch.autograd.grad(fused(x).sum(), x), x.abs() + 1)


def test_a_function_may_catch_the_error_of_a_view():
    def function(x):
        try:
            return (x * 2).view(-1)
        except RuntimeError:
            return torch.cat([x, x], axis=1, out=None).repeat_interleave(2, 0, output_size=8)

    fused = te.fuse(function)
    for x in (torch.randn(4, 3), torch.randn(3, 4).t(), torch.randn(4, 3)):
        assert torch.equal(fused(x), function(x))


def test_a_split_is_worked_out_once_for_all_of_its_parts(monkeypatch):
    calls, unbind = [], SHAPED["unbind"]
    monkeypatch.setitem(SHAPED, "unbind", lambda *x: calls.append(0) or unbind(*x))
    x = torch.randn(600, 2)
    assert torch.equal(te.fuse(lambda x: torch.stack(x.unbind(0)[::-1]))(x), x.flip(0))
    assert len(calls) <= 3


def test_a_backward_of_its_own_is_not_lost_behind_a_made_tensor():
    class Noise(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.new_ones(2)

        @staticmethod
        def backward(ctx, grad):
            return -grad

    with pytest.raises(NotImplementedError, match="Noise"):
        te.fuse(lambda x: Noise.apply(x * 2) + x)(torch.ones(2, requires_grad=True))

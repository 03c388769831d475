"""The results of an add and its norm have a node each, and still take one backward pass."""

import gc

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import torch_elemwise as te
from torch_elemwise._runtime.plans import plan_of


def add_and_norm(x, residual, weight):
    hidden = x + residual
    return F.rms_norm(hidden, weight.shape, weight, 1e-6), hidden


class Blocking(torch.autograd.Function):
    """Passes no gradient on."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, seed):
        return None


def leaves():
    torch.manual_seed(0)
    return [torch.randn(x, dtype=torch.float64, requires_grad=True) for x in ((5, 32), (5, 32), 32)]


def loss_of(out, hidden):
    return (out.sin() + hidden.cos()).sum()


def both(out, hidden, given):
    loss_of(out, hidden).backward()


def only_hidden(out, hidden, given):
    hidden.cos().sum().backward()


def only_out(out, hidden, given):
    out.sin().sum().backward()


def one_after_the_other(out, hidden, given):
    only_hidden(out, hidden, given)
    only_out(out, hidden, given)


def twice(out, hidden, given):
    out.sum().backward(retain_graph=True)
    loss_of(out, hidden).backward(retain_graph=True)
    loss_of(out, hidden).backward()


def for_some_inputs(out, hidden, given):
    loss_of(out, hidden).backward(inputs=given[2:], retain_graph=True)
    loss_of(out, hidden).backward(inputs=given[:1])


def with_no_seed_for_out(out, hidden, given):
    loss_of(Blocking.apply(out), hidden).backward()


def with_a_hook(out, hidden, given):
    hidden.register_hook(lambda gradient: gradient * 3)
    both(out, hidden, given)


def of_second_order(out, hidden, given):
    first = torch.autograd.grad(loss_of(out, hidden), given, create_graph=True)
    sum(x.square().sum() for x in first).backward()


USES = [
    both,
    only_hidden,
    only_out,
    one_after_the_other,
    twice,
    for_some_inputs,
    with_no_seed_for_out,
    with_a_hook,
    of_second_order,
]


def gradients(function, use):
    given = leaves()
    use(*function(*given), given)
    return [x.grad for x in given]


@pytest.mark.parametrize("use", USES)
def test_gradients_are_eagers(use):
    torch.testing.assert_close(gradients(te.fuse(add_and_norm), use), gradients(add_and_norm, use))


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_layers_in_a_checkpoint(is_reentrant):
    def stacked(layer):
        def function(x, hidden, weight):
            for _ in range(3):
                x, hidden = layer(x.tanh(), hidden, weight)
            return x, hidden

        return lambda *given: checkpoint(function, *given, use_reentrant=is_reentrant)

    found, wanted = (gradients(stacked(x), both) for x in (te.fuse(add_and_norm), add_and_norm))
    torch.testing.assert_close(found, wanted)


def test_the_sum_keeps_its_gradient_when_the_norm_is_gone():
    fused, given = te.fuse(add_and_norm), leaves()
    hidden = fused(*given)[1]
    gc.collect()
    others = [fused(*given)[0] for _ in range(20)]  # one of their nodes may get the same address
    (hidden + 0 * sum(others)).sum().backward()
    assert given[0].grad.eq(1).all()


def test_one_pass_and_no_adds():
    given = leaves()
    results = te.fuse(add_and_norm)(*given)
    seeds = [torch.ones_like(x) for x in results]

    def backward():
        torch.autograd.grad(results, given, seeds, retain_graph=True)

    assert plan_of(backward).count("program\n") == 1
    with torch.autograd.profiler.profile() as profile:
        backward()
    assert not {"aten::add", "aten::add_"} & {x.name for x in profile.function_events}


def test_the_sum_is_saved_in_place_of_its_terms():
    def run(written):
        x, residual, weight = leaves()
        terms = x * 1, residual * 1
        out, hidden = te.fuse(add_and_norm)(*terms, weight)
        written(terms, hidden).add_(1)
        return torch.autograd.grad(out.sin().sum(), x)[0]

    torch.testing.assert_close(run(lambda terms, _: terms[0]), gradients(add_and_norm, only_out)[0])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        run(lambda _, hidden: hidden)


@pytest.mark.parametrize("hooks", ["checkpoint", "offload"])
def test_second_derivatives_under_hooks_on_saved_tensors(hooks):
    fused = te.fuse(add_and_norm)

    def hooked(*given):
        if hooks == "checkpoint":
            return checkpoint(fused, *given, use_reentrant=False)
        with torch.autograd.graph.save_on_cpu():
            return fused(*given)

    found, wanted = (gradients(x, of_second_order) for x in (hooked, add_and_norm))
    torch.testing.assert_close(found, wanted)


# In each, the sum as it is returned would give a wrong gradient.
COARSE = {
    "largest": (torch.bfloat16, lambda h: (h.amax(-1), h)),
    "scaled by the largest": (torch.bfloat16, lambda h: (h / h.abs().amax(-1, keepdim=True), h)),
    "logsumexp": (torch.bfloat16, lambda h: (h.logsumexp(-1), h)),
    "centred": (torch.bfloat16, lambda h: (F.layer_norm(h, (32,)), h)),
    "narrowed": (torch.float32, lambda h: (F.rms_norm(h, (32,)), h.bfloat16())),
}


@pytest.mark.parametrize("name", COARSE)
def test_returning_the_sum_changes_no_other_gradient(name):
    def gradient(count):
        x = (given[0] + 100).to(dtype).requires_grad_()
        out = te.fuse(lambda x, y: rest(x + y)[:count])(x, given[1].to(dtype))[0]
        return torch.autograd.grad(out, x, torch.arange(out.numel()).view(out.shape).to(dtype))

    (dtype, rest), given = COARSE[name], [x.detach() for x in leaves()]
    torch.testing.assert_close(gradient(2), gradient(1), rtol=0, atol=0)

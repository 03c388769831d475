"""The `torch._foreach_*` ops in fused functions."""

import pytest
import torch

import torch_elemwise as te
from tests.support.routes import fused, fused_and_compiled
from torch_elemwise._fusion.lists import LIST_REWRITES
from torch_elemwise._runtime.plans import plan_of

SHAPES = (3, 4), (5,), (), (3, 4)
NUMBERS = [0.5, 2, 0.25, 1.5]


def tensors():
    """Gives multiples of a quarter, among which there are ties."""
    return [torch.randint(1, 4, shape).double() / 4 for shape in SHAPES]


def forms():
    a, b = tensors(), tensors()
    others = [
        (),
        (0.5,),
        (NUMBERS,),
        (a,),
        (a[2],),
        (a[0],),
        (a[:2],),
        (a, b),
        (a, 0.5),
        (a, NUMBERS),
    ]
    yield from ((x, {}) for x in (*others, (a, b, 0.5), (a, b, NUMBERS)))
    yield from [((a,), {"alpha": 2}), ((a, b), {"value": 3}), ((), {"other": a}), ((), {"ord": 1})]


def outcome(call, first, has_gradients):
    leaves = [x.clone().requires_grad_(has_gradients) for x in first]
    results = list(call([x * 1 for x in leaves]))
    total = sum(x.square().sum() for x in results)
    return results, torch.autograd.grad(total, leaves) if has_gradients else ()


@pytest.mark.parametrize("name", LIST_REWRITES)
def test_each_form_gives_pytorchs_results_and_gradients(name):
    first, ran = tensors(), 0
    has_gradients = name not in ("_foreach_copy_", "_foreach_maximum_", "_foreach_minimum_")
    for args, kwargs in forms():

        def function(given, args=args, kwargs=kwargs):
            results = getattr(torch, name)(given, *args, **kwargs)
            return given if name.endswith("_") else results

        try:
            expected = outcome(function, first, has_gradients)
        except (TypeError, RuntimeError):
            with pytest.raises((TypeError, RuntimeError)):
                outcome(te.fuse(function), first, has_gradients)
            continue
        shares_a_tensor = any(isinstance(x, torch.Tensor) for x in args)
        fused_function = te.fuse(function, fallback=shares_a_tensor)
        torch.testing.assert_close(outcome(fused_function, first, has_gradients), expected)
        ran += 1
    assert ran


@pytest.mark.parametrize("name", ["add", "sub", "pow", "mul", "div"])
def test_a_shared_tensor_promotes_as_in_pytorch(name):
    function = getattr(torch, f"_foreach_{name}")
    given = [torch.tensor(3.0), torch.tensor([1, 2], dtype=torch.int32)], torch.tensor(2.0).double()
    torch.testing.assert_close(te.fuse(function, fallback=True)(*given), function(*given))


@pytest.mark.parametrize("name", ["add_", "sub_", "mul_", "pow_"])
def test_a_shared_tensor_that_is_in_the_list(name):
    def function(a, b):
        return getattr(torch, f"_foreach_{name}")([a, b], a)

    found, expected = (
        run(torch.tensor(2.0), torch.full((2,), 3.0)) for run in (te.fuse(function), function)
    )
    torch.testing.assert_close(found, expected)


def test_a_float_factor_of_integers_is_truncated():
    def function(a, b):
        return torch._foreach_addcmul_([a], [b], [b], 2.5)

    for run in (function, te.fuse(function, fallback=True)):
        assert run(torch.tensor([1]), torch.tensor([2]))[0].tolist() == [9]


def momentum_step(parameters, gradients, momenta):
    torch._foreach_mul_(momenta, 0.9)
    torch._foreach_add_(momenta, gradients)
    torch._foreach_sub_(parameters, torch._foreach_sign(momenta), alpha=0.1)


@pytest.mark.parametrize("route", [fused, fused_and_compiled])
def test_a_step_writes_what_eagers_does(route):
    ours = [tensors() for _ in range(3)]
    its = [[x.clone() for x in some] for some in ours]
    route(momentum_step)(*ours)
    momentum_step(*its)
    torch.testing.assert_close(ours, its)


def test_many_tensors_of_one_shape_take_a_pass_each():
    given = [[torch.randn(8, 8) for _ in range(40)] for _ in range(3)]
    step = te.fuse(momentum_step)
    step(*given)
    assert plan_of(step, *given).count("loop\n") == 40

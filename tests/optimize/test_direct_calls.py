"""An optimized module skips export's checks for a known geometry, and still acts as its graph."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.export import Dim, export

import torch_elemwise as te
from tests.support.checks import HAS_TORCHSCRIPT
from tests.support.graphs import Of
from torch_elemwise._runtime.plans import plan_of


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(64))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x, y):
        self.calls += 1
        return (x + y).softmax(-1) * self.weight


def warmed(module, *inputs):
    for _ in range(3):
        module(*inputs)
    return module


@pytest.fixture
def case():
    model, inputs = Scale(), (torch.randn(3, 64), torch.randn(3, 64))
    rows = {0: Dim("rows", max=9)}
    module = te.optimize(export(copy.deepcopy(model), inputs, dynamic_shapes=[rows, rows]))[0]
    return warmed(module, *inputs), model, *inputs


def test_only_a_known_geometry_skips_the_checks(case):
    module, model, x, y = case
    checks, guards = [], module._guards_fn.forward
    module._guards_fn.forward = lambda *inputs: checks.append(guards(*inputs))
    torch.testing.assert_close(module(y, x), model(y, x))
    assert (len(checks), module.calls) == (0, 4)
    warmed(module, x[:2], y[:2])
    assert len(checks) == 1
    for _ in range(2):
        with pytest.raises(AssertionError, match="Guard failed"):
            module(x, y[:2])
        for args, kwargs in [((x,), {}), ((x, [y]), {}), ((x,), {"y": y})]:
            with pytest.raises(ValueError, match=r"tree spec|keyword mismatch"):
                module(*args, **kwargs)


def test_weights_and_gradients_follow_changes(case):
    module, model, x, y = case
    changes = [
        lambda each: each.requires_grad_(False),
        lambda each: setattr(each, "weight", nn.Parameter(torch.full((64,), 2.0))),
        lambda each: each.double(),
    ]
    for change in changes:
        change(warmed(module, x, y))
        change(model)
        found, expected = module(x, y), model(x, y)
        torch.testing.assert_close(found, expected)
        assert found.requires_grad == expected.requires_grad
    found.sum().backward()
    torch.testing.assert_close(module.weight.grad, (x + y).softmax(-1).sum(0).double())


def _negate_output(module):
    output = module.graph.output_node()
    with module.graph.inserting_before(output):
        output.args = ([module.graph.call_function(torch.neg, (output.all_input_nodes[0],))],)
    module.recompile()


def _wrap_forward(module):
    forward = module.forward
    module.forward = lambda *inputs: -forward(*inputs)


def _hook_in_a_new_dict(module):
    module._forward_hooks = copy.copy(module._forward_hooks)
    module.register_forward_hook(lambda _, inputs, result: -result)


@pytest.mark.parametrize(
    "negate",
    [
        lambda module: module.register_forward_hook(lambda _, inputs, result: -result),
        _hook_in_a_new_dict,
        _negate_output,
        _wrap_forward,
        lambda module: setattr(module, "_compiled_call_impl", lambda *x: -module._call_impl(*x)),
    ],
)
def test_a_later_change_to_the_call_counts(case, negate):
    module, model, x, y = case
    copied, expected = warmed(copy.deepcopy(module), x, y), model(x, y)
    negate(module)
    for _ in range(3):
        torch.testing.assert_close((module(x, y), copied(x, y)), (-expected, expected))


def test_global_hooks_and_export_see_a_known_call(case):
    module, model, x, y = case
    seen = []
    with nn.modules.module.register_module_forward_pre_hook(lambda each, _: seen.append(each)):
        module(x, y)
    assert seen[0] is module
    torch.testing.assert_close(export(module, (x, y)).module()(y, x), model(y, x))


def test_numbers_and_structures():
    x = torch.randn(5)
    for function, inputs in [
        (lambda a, b: {"sum": a + b, "both": [a * b, None]}, (x, x + 1)),
        (lambda a: (a.exp() + 1,), (x,)),
        (lambda pair: pair[0] * pair[1], ([x, x + 1],)),
        (lambda a, factor: a.exp() * factor, (x, 3)),
    ]:
        module = warmed(te.optimize(export(Of(function), inputs))[0], *inputs)
        found, expected = module(*inputs), function(*inputs)
        torch.testing.assert_close(found, expected)
        assert type(found) is type(expected)
    with pytest.raises(AssertionError, match="Guard failed"):
        module(x, 4)


@pytest.mark.parametrize(
    "make",
    [
        lambda model, x: te.optimize(export(model, (x,)))[0],
        lambda model, x: torch.compile(lambda given: model(given), backend="elemwise"),
    ],
)
def test_linear_layers_take_our_kernel_for_inference(make):
    model, x = nn.Linear(300, 260), torch.randn(1, 2, 300)
    with torch.no_grad():
        module = warmed(make(model, x), x)
        assert " weights, rows 2" in plan_of(module, x)
        torch.testing.assert_close(module(x), model(x))
    gradients = [torch.autograd.grad(f(x).square().sum(), model.weight) for f in (module, model)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_tracers_and_transforms_see_a_known_call():
    model, x = nn.Sequential(nn.Linear(300, 260), nn.Softmax(-1), nn.SiLU()), torch.randn(2, 300)
    model.requires_grad_(False)
    module, y = warmed(te.optimize(export(model, (x,)))[0], x), torch.randn(2, 300)
    halved = {name: value / 2 for name, value in model.named_parameters()}
    for way in [
        lambda f: torch.compile(f, backend="eager", fullgraph=True)(y),
        lambda f: torch.compile(lambda given: f(given), backend="eager", fullgraph=True)(y),
        *[lambda f: torch.jit.trace(f, x, check_trace=False)(y)] * HAS_TORCHSCRIPT,
        lambda f: torch.vmap(f)(torch.stack([x, y])),
        lambda f: torch.func.functional_call(f, halved, y),
        lambda f: f(y),
    ]:
        torch.testing.assert_close(way(module), way(model))


def test_modes_change_between_calls_and_threads(case):
    module, _, x, y = case
    plain = copy.deepcopy(module)

    def observe(mode):
        with mode():
            found, expected = module(x, y), type(plain).forward(plain, x, y)
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
        assert found.requires_grad == expected.requires_grad
        assert found.is_inference() == expected.is_inference()

    modes = torch.enable_grad, torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(observe, modes * 6))

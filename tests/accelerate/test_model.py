"""An accelerated model is still the model that it was, to its user and to other libraries."""

import contextlib
import copy
import functools
import gc
import inspect
import io
import pickle
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import torch_elemwise as te
from tests.support import live_models
from tests.support.as_a_user import ROOT
from tests.support.checks import HAS_TORCHSCRIPT
from tests.support.live_models import (
    WIDTH,
    Gate,
    Layer,
    Model,
    Scale,
    assert_trains_alike,
    is_accelerated,
    python_of,
    tokens_of,
    turn,
    with_gradients,
    with_twin,
)

pytestmark = pytest.mark.usefixtures("any_size")


def test_each_part_is_fused_at_each_length():
    ours, stock = with_twin(Model())
    for length in (7, 1, 2, 30):
        assert_trains_alike(ours, stock, tokens_of(length))
    assert is_accelerated(ours)
    assert not is_accelerated(stock)


def test_nothing_else_changes():
    model = Model()

    def state():
        scopes = (Model, Layer, Scale, nn.Linear, nn.Module, live_models)
        modules = [(type(x), x.forward, inspect.signature(x.forward)) for x in model.modules()]
        tensors = [(name, id(x), x.data_ptr()) for name, x in model.named_parameters()]
        return [dict(vars(x)) for x in scopes], modules, tensors, [*model.state_dict()], str(model)

    before = state()
    assert te.accelerate(model) is model
    with_gradients(model, tokens_of())
    assert state() == before


def test_a_second_call_keeps_what_was_learned_and_takes_new_modules():
    ours, stock = with_twin(Model())
    x = tokens_of()
    expected = ours(x)
    assert te.accelerate(ours)(x).equal(expected)
    stock.layers[1] = Layer()
    ours.layers[1] = copy.deepcopy(stock.layers[1])
    assert_trains_alike(te.accelerate(ours), stock, x)
    assert "Scale" not in python_of(ours.layers[1].scale, torch.ones(WIDTH))


@pytest.mark.parametrize("other", [lambda x: x, None, [nn.ReLU()]])
def test_only_a_module_is_taken(other):
    with pytest.raises(TypeError, match=f"takes an nn.Module, not {type(other).__name__}"):
        te.accelerate(other)


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    assert b"torch_elemwise._" not in file.getvalue()
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize(
    "make_copy", [copy.deepcopy, saved_and_loaded, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_copy_is_accelerated_and_has_its_own_weights(make_copy):
    ours, stock = with_twin(Model())
    x = tokens_of()
    before = ours(x)
    twin = make_copy(ours)
    for model in (twin, stock):
        model.layers[0].scale.eps = 0.5
        nn.init.ones_(model.layers[1].scale.weight)
    assert_trains_alike(twin, stock, x)
    assert is_accelerated(twin)
    assert ours(x).equal(before)


def test_a_stored_model_opens():
    model = torch.load(ROOT / "tests/saved/accelerated.pt", weights_only=False)
    x = torch.linspace(-2, 2, 4)
    torch.testing.assert_close(model(x), x * x.sigmoid() * 2 + 1)
    assert "SiLU" not in python_of(model, x)


class Doubled(Scale):
    def forward(self, x):
        return super().forward(x) * 2


def adopted(module):
    other = Doubled.__new__(Doubled)
    vars(other).update(vars(module))
    return other


@pytest.mark.parametrize("share", [copy.copy, nn.Module._replicate_for_data_parallel, adopted])
def test_an_object_with_copied_attributes_runs_as_itself(share):
    x, results = torch.randn(3, WIDTH), []
    for module in with_twin(Scale()):
        module(x)
        other = share(module)
        other._parameters, other.eps = {"weight": torch.arange(WIDTH)}, 2.0
        results += [[other(x), copy.deepcopy(other)(x)]]
    torch.testing.assert_close(*results)


class CopiedWithoutMemo(Scale):
    def __deepcopy__(self, memo):
        other = type(self).__new__(type(self))
        vars(other).update({name: copy.deepcopy(x) for name, x in vars(self).items()})
        return other


def test_modules_that_copy_themselves():
    parametrized = Scale()
    parametrize.register_parametrization(parametrized, "weight", nn.Softplus())
    for stock in (CopiedWithoutMemo(), parametrized, te.fuse(Scale()), nn.GRUCell(WIDTH, WIDTH)):
        ours = copy.deepcopy(with_twin(stock)[0])
        assert_trains_alike(ours, stock, torch.randn(3, WIDTH))
    for stock in (nn.LSTM(WIDTH, 4), torch.fx.symbolic_trace(Scale()), te.fuse(Scale())):
        x = torch.randn(3, WIDTH)
        torch.testing.assert_close(saved_and_loaded(with_twin(stock)[0])(x), stock(x))


def test_a_model_is_freed_with_its_last_reference():
    model = te.accelerate(Model())
    with_gradients(model, tokens_of())
    gc.collect()
    gc.disable()
    try:
        with_gradients(model, tokens_of())
        weights = [weakref.ref(x) for x in model.parameters()]
        del model
        assert not any(x() is not None for x in weights)
    finally:
        gc.enable()


def test_a_first_call_keeps_no_tensor():
    model, x = te.accelerate(nn.TransformerEncoderLayer(WIDTH, 4)), torch.randn(5, WIDTH)
    gc.disable()
    try:
        kept = [weakref.ref(x), weakref.ref(model(x))]
        del x
        assert not any(x() is not None for x in kept)
    finally:
        gc.enable()


def add_hooks(model, seen):
    gate = model.layers[0].gate
    return [
        gate.activation.register_forward_hook(lambda _, x, y: seen.append(y.detach()) or y * 2),
        gate.first.register_forward_pre_hook(lambda _, x: x[0] + 1),
        gate.second.register_full_backward_hook(lambda _, x, y: seen.append(x[0])),
        model.layers[1].register_forward_hook(lambda _, x, y: seen.append(y.detach())),
        model.layers[1].scale.register_forward_hook(lambda _, x, y: y + 1),
    ]


def test_hooks_run_from_when_they_are_added_until_they_are_removed():
    (ours, stock), x, seen = with_twin(Model()), tokens_of(), ([], [])
    ours(x)
    handles = add_hooks(ours, seen[0]) + add_hooks(stock, seen[1])
    assert_trains_alike(ours, stock, x)
    torch.testing.assert_close(*seen, rtol=1e-4, atol=1e-4)
    names = python_of(ours, x)
    assert (names["Gate"], names["Scale"], names["turn"]) == (1, 0, 0)
    for handle in handles:
        handle.remove()
    assert_trains_alike(ours, stock, x)
    assert is_accelerated(ours)


def test_global_hooks_see_each_module():
    seen = []
    for model in with_twin(Model()):
        model(x := tokens_of())
        with nn.modules.module.register_module_forward_hook(lambda x, *_: seen.append(type(x))):
            model(x)
    assert seen[: len(seen) // 2] == seen[len(seen) // 2 :]
    assert nn.SiLU in seen


CHANGES = {
    "number": lambda model: setattr(model.layers[0].scale, "eps", 3.0),
    "submodule": lambda model: setattr(model.layers[0].gate, "activation", nn.Tanh()),
    "unfusable": lambda model: setattr(model.layers[0].gate, "activation", nn.MaxPool1d(1)),
    "forward": lambda model: setattr(model.layers[1].scale, "forward", torch.sin),
    "class": lambda model: setattr(model.layers[1].scale, "__class__", Doubled),
    "dtype": nn.Module.double,
    "frozen": lambda model: model.layers[0].requires_grad_(False),
    "data": lambda model: model.layers[0].scale.weight.data.mul_(3),
    "pruned": lambda model: nn.utils.parametrizations.weight_norm(model.layers[0].gate.first),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_later_change_to_the_model_counts(change):
    (ours, stock), x = with_twin(Model()), tokens_of()
    for model in (ours, stock):
        with_gradients(model, x)
        CHANGES[change](model)
    assert_trains_alike(ours, stock, x)


def test_a_submodule_is_looked_up_as_python_does(monkeypatch):
    (ours, stock), x = with_twin(Model()), tokens_of()
    for name, hider in [
        ("gate", property(lambda self: torch.sin)),
        ("__getattr__", lambda self, name: torch.cos),
    ]:
        with monkeypatch.context() as patch:
            patch.setattr(Layer, name, hider, raising=False)
            torch.testing.assert_close(ours(x), stock(x))
    for model in (ours, stock):
        vars(model.layers[0])["gate"] = torch.tanh
    torch.testing.assert_close(ours(x), stock(x))
    del ours.layers[1].gate
    with pytest.raises(AttributeError, match="'Layer' object has no attribute 'gate'"):
        ours(x)


def test_a_later_patch_of_a_class_or_a_global_counts(monkeypatch):
    (ours, stock), x = with_twin(Model()), tokens_of()
    ours(x)
    monkeypatch.setattr(live_models, "turn", lambda x, angles: x * angles.tanh() + 1)
    assert_trains_alike(ours, stock, x)
    monkeypatch.setattr(Gate, "forward", lambda self, x: self.second(x).relu())
    assert_trains_alike(ours, stock, x)


def test_disabled_runs_the_plain_model():
    (ours, stock), x = with_twin(Model()), tokens_of()
    with te.disabled():
        assert ours(x).equal(stock(x))
        assert python_of(ours, x)["Scale"] == 2
    assert is_accelerated(ours)


def test_a_profile_names_the_users_functions():
    ours = te.accelerate(Model())
    with te.profile() as report, torch.profiler.profile() as profile:
        ours(tokens_of())
    events = " ".join(x.name for x in profile.events())
    for name in ("Scale.forward", "Gate.forward", "turn"):
        assert name in str(report)
        assert name in events
    assert "scaled_dot_product_attention" in str(report)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpoints(use_reentrant):
    ours, stock = with_twin(Model())
    for layer in ours.layers:
        layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=use_reentrant)
    for length in (7, 3):
        assert_trains_alike(ours, stock, tokens_of(length))
    assert "Scale" not in python_of(with_gradients, ours, tokens_of())


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.activation = nn.SiLU()

    def forward(self, x, y):
        return self.activation(x * 2) * y


@contextlib.contextmanager
def hooked(model):
    with model.activation.register_forward_hook(lambda *_: None):
        yield


def counted(model):
    return FlopCounterMode(display=False)


def offloaded(model):
    return torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().clone(), lambda x: x)


def unchanged(model):
    return contextlib.nullcontext()


def gradient_through_checkpoint(model, x, around_forward, around_backward, is_one_tensor=False):
    with around_forward(model):
        y = checkpoint(model, x, x if is_one_tensor else x + 1, use_reentrant=False)
    with around_backward(model):
        return torch.autograd.grad(y.sum(), x)


@pytest.mark.parametrize("is_one_tensor", [False, True])
@pytest.mark.parametrize("around", [hooked, counted, offloaded, lambda _: te.disabled()])
def test_a_checkpoint_repeats_the_routes_of_its_first_run(around, is_one_tensor):
    x = torch.randn(3, WIDTH, requires_grad=True)
    found, expected = (
        gradient_through_checkpoint(model, x, around, unchanged, is_one_tensor)
        for model in with_twin(Twice())
    )
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("around", [hooked, counted])
def test_a_checkpoint_that_cannot_repeat_a_fused_part_says_so(around):
    x = torch.randn(3, WIDTH, requires_grad=True)
    with pytest.raises(RuntimeError, match="cannot repeat a fused part"):
        gradient_through_checkpoint(te.accelerate(Twice()), x, unchanged, around)


class Caching(nn.Module):
    table = None

    def forward(self, x):
        if self.table is None:
            self.table = turn(torch.ones(WIDTH), torch.arange(WIDTH) / 9)
        return turn(x * self.table, self.table).sin()


def test_a_checkpoint_may_fill_a_cache_in_its_first_run():
    x = torch.randn(3, WIDTH, requires_grad=True)
    results = (checkpoint(model, x, use_reentrant=False) for model in with_twin(Caching()))
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in results))


class InPlace(nn.Module):
    def __init__(self, block):
        super().__init__()
        self.block = block

    def forward(self, x):
        x = x.sin()
        x += self.block(x)
        return x


class Wave(nn.Module):
    def forward(self, x):
        return (x * 2 + 1).sin()


@pytest.mark.parametrize(
    ("block", "dtype", "is_autocast"),
    [
        (Scale(), torch.bfloat16, False),
        (Wave(), torch.float32, False),
        (Gate(), torch.float32, True),
    ],
)
def test_a_residual_may_be_added_in_place_wherever_pytorch_allows_it(block, dtype, is_autocast):
    x, gradients = torch.randn(20, WIDTH, dtype=dtype, requires_grad=True), []
    for model in with_twin(InPlace(block).to(dtype)):
        with torch.autocast("cpu", enabled=is_autocast):
            assert gradients or type(block).__name__ not in python_of(model, x)
            y = model(x)
        gradients += torch.autograd.grad(y.sum(), x)
    assert (gradients[0] - gradients[1]).norm() < 0.01 * gradients[1].norm()


class CallsExplicitly(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.gate = Scale(), Gate()

    def forward(self, x):
        return self.gate.__call__(self.scale(x))


@pytest.mark.parametrize("in_place", [False, True])
def test_a_compiler_sees_the_stock_model(in_place):
    graphs, x = [], torch.randn(3, WIDTH)

    def backend(graph, _):
        graphs.append([str(x.target) for x in graph.graph.nodes if x.op != "placeholder"])
        return graph

    results = []
    for model in with_twin(CallsExplicitly()):
        model(x)
        torch.compiler.reset()
        if in_place:
            model.compile(backend=backend, fullgraph=True)
        results += [
            (model if in_place else torch.compile(model, backend=backend, fullgraph=True))(x)
        ]
    assert results[0].equal(results[1])
    assert len(graphs) == 2
    assert graphs[0] == graphs[1]


def test_a_submodule_that_is_compiled_runs_compiled():
    (ours, stock), x, runs = with_twin(Twice()), torch.randn(3, WIDTH), []
    torch.compiler.reset()
    ours.activation, stock.activation = Wave(), Wave()
    ours(x, x)
    ours.activation.compile(backend=lambda graph, _: lambda *x: runs.append(1) or graph(*x))
    torch.testing.assert_close(ours(x, x), stock(x, x))
    assert runs == [1]


def test_a_compiler_follows_an_object_with_copied_attributes():
    x, results = torch.randn(3, WIDTH), []
    for model in with_twin(CallsExplicitly()):
        model.gate = adopted(model.scale)
        torch.compiler.reset()
        results += [torch.compile(model, backend="eager")(x)]
    torch.testing.assert_close(*results)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "capture",
    [
        lambda model, x: torch.export.export(model, (x,)).graph,
        lambda model, x: torch.export.export(model, (x,), strict=True).graph,
        lambda model, x: torch.fx.symbolic_trace(model).graph,
        *[lambda model, x: torch.jit.trace(model, x).code] * HAS_TORCHSCRIPT,
        *[lambda model, x: torch.jit.script(model).code] * HAS_TORCHSCRIPT,
    ],
)
def test_a_tracer_sees_the_stock_model(capture):
    x = torch.randn(3, WIDTH)
    ours, stock = with_twin(nn.Sequential(Scale(), Gate()))
    ours(x)
    assert str(capture(ours, x)) == str(capture(stock, x))


def test_transforms_and_other_parameters():
    (ours, stock), x = with_twin(nn.Sequential(Scale(), Gate())), torch.randn(3, WIDTH)
    other = {name: torch.randn_like(weight) / 8 for name, weight in stock.named_parameters()}
    for run in (
        lambda model: torch.func.functional_call(model, other, x),
        lambda model: torch.func.vmap(torch.func.grad(lambda row: model(row).sum()))(x),
        lambda model: torch.func.jvp(model, (x,), (x,)),
        lambda model: torch.autograd.functional.hvp(lambda y: model(y).square().sum(), x, x),
        lambda model: te.fuse(model)(x),
    ):
        torch.testing.assert_close(run(ours), run(stock), rtol=1e-4, atol=1e-4)


def test_autocast():
    (ours, stock), x = with_twin(nn.Sequential(Scale(), Gate())), torch.randn(20, WIDTH)
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode(), torch.autocast("cpu"):
            torch.testing.assert_close(ours(x), stock(x), rtol=0.02, atol=0.01)


def test_threads_share_a_model():
    ours, stock = with_twin(Model())
    inputs = [tokens_of(1 + i % 5) for i in range(20)]
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            results = list(pool.map(ours, inputs))
    finally:
        sys.setswitchinterval(before)
    torch.testing.assert_close(results, list(map(stock, inputs)))

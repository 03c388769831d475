"""Which parts are fused, and that all others run as they did."""

import importlib.util
import linecache
import sys
import traceback

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_elemwise as te
from benchmarks.measure import peak_bytes
from tests.support.live_models import (
    WIDTH,
    Gate,
    Layer,
    Model,
    Scale,
    assert_trains_alike,
    python_of,
    tokens_of,
    with_gradients,
    with_twin,
)
from torch_elemwise._accelerate import router
from torch_elemwise._execute.function import PlannedFunction


def is_fused(module, *args):
    return type(module).__name__ not in python_of(te.accelerate(module), *args)


@pytest.mark.parametrize(
    ("module", "shape", "in_inference", "in_training"),
    [
        (Scale(), (1, WIDTH), True, True),
        (nn.SiLU(), (16,), False, False),
        (nn.SiLU(), (512, 1024), True, True),
        (nn.ReLU(), (512, 1024), False, False),
        (nn.SiLU(inplace=True), (512, 1024), False, False),
        (nn.LayerNorm(1024), (512, 1024), True, False),
        (nn.Linear(1024, 1024), (1, 1024), True, None),
        (nn.Linear(8, 8), (1, 8), True, False),
        (nn.Flatten(), (64, 64, 64), False, False),
    ],
    ids=str,
)
def test_the_rule(module, shape, in_inference, in_training):
    with torch.no_grad():
        assert is_fused(module, torch.randn(shape)) == in_inference
    assert in_training is None or is_fused(module, torch.randn(shape)) == in_training


def test_the_bits_of_a_call_depend_on_no_earlier_one(set_threads):
    inputs = [torch.randn(2**power + 3) for power in range(4, 20)]
    first, second = te.accelerate(nn.SiLU()), te.accelerate(nn.SiLU())
    rising = list(map(first, inputs))
    set_threads(1)
    falling = list(map(second, inputs[::-1]))[::-1]
    assert all(map(torch.equal, rising, falling))
    assert rising[0].equal(F.silu(inputs[0]))
    assert not rising[-1].equal(F.silu(inputs[-1]))


def test_layers_and_lengths_share_their_routes(monkeypatch):
    model, proofs = te.accelerate(Model()), []
    model(tokens_of(300))
    monkeypatch.setattr(router, "prove", lambda *args: proofs.append(args))
    model.layers.append(Layer())
    te.accelerate(model)
    for length in range(301, 320):
        model(tokens_of(length))
    assert not proofs


def test_layers_with_equal_options_share_a_case(any_size):
    model = te.accelerate(nn.ModuleList(nn.LayerNorm(8) for _ in range(100)))
    assert all(is_fused(layer, torch.ones(8)) for layer in model)


def test_a_number_that_keeps_changing_is_given_up(any_size, monkeypatch):
    monkeypatch.setattr(router, "_CASES_FOR_A_KEY", 3)
    (ours, stock), x = with_twin(Scale()), torch.randn(3, WIDTH)
    for step in range(6):
        ours.eps = stock.eps = step + 0.5
        torch.testing.assert_close(ours(x), stock(x))
    assert "Scale" in python_of(ours, x)


class Named(Scale):
    def forward(self, x, name):
        return super().forward(x)


def test_a_string_that_keeps_changing_is_given_up(monkeypatch):
    monkeypatch.setattr(router, "_KEYS_FOR_A_CODE", 3)
    (ours, stock), x = with_twin(Named()), torch.randn(3, WIDTH)
    for name in "abc":
        ours(x, name)
    monkeypatch.setattr(router, "prove", None)
    assert ours(x, "d").equal(stock(x, "d"))


class Recursive(nn.Module):
    def descend(self, depth, x):
        self.depth = depth
        return x if depth == 0 else self.descend(depth - 1, x)

    def forward(self, depth):
        return self.descend(depth, torch.ones(1))


@pytest.mark.skipif(sys.version_info < (3, 11), reason="each call of Python takes C's stack there")
def test_deep_recursion():
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(10**5)
    try:
        assert te.accelerate(Recursive())(50_000) == 1
    finally:
        sys.setrecursionlimit(limit)


def test_training_takes_no_more_memory(any_size):
    x = tokens_of(200)
    ours, stock = (lambda model=model: with_gradients(model, x) for model in with_twin(Model()))
    ours(), stock()
    assert peak_bytes(ours) <= peak_bytes(stock)


class Rounded(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, g):
        return g * 3


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.scale, self.function, self.count = Scale(), function, 0

    def forward(self, x):
        return self.function(self, self.scale(x) * 2)


def counting(self, x):
    self.count += 1
    return x.sin() * self.count


def stepping(self, x):
    total = x[0]
    for i in range(100):
        total = total.tanh() + x[i % len(x)]
    return total


UNFUSABLE = {
    "sort": lambda _, x: (x.exp() + 1).sort().values,
    "branch": lambda _, x: x.sin() + 1 if x.sum() > 0 else x.cos() - 1,
    "item": lambda _, x: x.sin() * x.max().item(),
    "random": lambda _, x: F.dropout(x.sin() + 1) + torch.rand_like(x),
    "function": lambda _, x: Rounded.apply(x * 5) + 1,
    "complex": lambda _, x: torch.fft.fft(x * 2).abs() + 1,
    "numpy": lambda _, x: x * torch.from_numpy(x.detach().numpy() + 1),
    "counter": counting,
    "long": stepping,
}


@pytest.mark.parametrize("name", UNFUSABLE)
def test_what_cannot_be_fused_runs_once_in_pytorch(name, any_size):
    ours, stock = with_twin(Calls(UNFUSABLE[name]))
    for x in torch.randn(3, 5, WIDTH):
        results = []
        for model in (ours, stock):
            torch.manual_seed(1)
            results += [[*with_gradients(model, x), torch.rand(3), model.count]]
        torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)
    assert "Scale" not in python_of(ours, x)


@pytest.mark.parametrize(
    ("module", "good", "bad"),
    [
        (Gate(), [torch.ones(2, WIDTH)], [torch.ones(2, 5)]),
        (Gate(), [torch.ones(2, WIDTH)], [torch.ones(2, WIDTH).double()]),
        (Scale(), [torch.ones(2, WIDTH)], ["text"]),
        (Scale(), [torch.ones(2, WIDTH)], []),
        (nn.CrossEntropyLoss(), [torch.ones(5), torch.tensor(1)], [torch.ones(5), torch.tensor(9)]),
    ],
)
@pytest.mark.parametrize("is_warm", [False, True])
def test_a_bad_call_gets_pytorchs_error_and_spoils_nothing(module, good, bad, is_warm, any_size):
    ours, stock = with_twin(module)
    if is_warm:
        ours(*good)
    with pytest.raises((RuntimeError, IndexError, AttributeError, TypeError)) as expected:
        stock(*bad)
    with pytest.raises(expected.type) as found:
        ours(*bad)
    assert str(found.value) == str(expected.value)
    assert is_fused(ours, *good)


def test_a_part_that_cannot_be_planned_is_left_to_pytorch(any_size, monkeypatch):
    tries = []

    def fail(*_):
        tries.append(1)
        raise NotImplementedError

    monkeypatch.setattr(PlannedFunction, "_plan", fail)
    (ours, stock), x = with_twin(Scale()), torch.randn(3, WIDTH)
    assert all(ours(x).equal(stock(x)) for _ in range(3))
    assert len(tries) == 1


def test_other_devices_and_subclasses(any_size):
    class Counted(torch.Tensor):
        pass

    model = te.accelerate(Scale())
    assert type(model(torch.ones(3, WIDTH).as_subclass(Counted))) is Counted
    assert model.to("meta")(torch.ones(3, WIDTH, device="meta")).shape == (3, WIDTH)


SOURCE = """
from __future__ import annotations
import functools
import torch
from torch import nn

calls = 0

def helper(x, *, factor=2.0):
    return (x * factor).sin() + 1

def logged(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        global calls
        calls += 1
        return function(*args, **kwargs)
    return wrapper

class Base(nn.Module):
    def forward(self, x):
        self.order = []
        return helper(x)

class Odd(Base):
    def __private(self, x, tag):
        self.order.append(tag)
        return helper(x, **{"factor": 3.0})

    @logged
    @torch.no_grad()
    def forward(self, x, shift=1, *, fail: Missing = False):
        x = super().forward(x)
        is_itself = self.kept is helper
        inner = lambda y: helper(y) + shift
        parts = [helper(y) for y in (self.__private(x, 1), self.__private(x, 2))]
        if fail:
            raise KeyError(helper(x))
        return inner(sum(parts)), is_itself, sorted(locals()), self.order
"""


@pytest.fixture
def odd(tmp_path):
    (path := tmp_path / "odd.py").write_text(SOURCE)
    spec = importlib.util.spec_from_file_location("odd", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    module.Odd.kept = staticmethod(module.helper)
    return module


def test_python_keeps_its_meaning_where_helpers_are_fused(odd, any_size):
    (ours, stock), x = with_twin(odd.Odd()), torch.randn(5)
    for kwargs in ({}, {"shift": 4}):
        found, expected = ours(x, **kwargs), stock(x, **kwargs)
        torch.testing.assert_close(found[0], expected[0])
        assert found[1:] == expected[1:]
    assert odd.calls == 4
    assert "helper" not in python_of(ours, x)
    places = []
    for model in (ours, stock):
        with pytest.raises(KeyError) as raised:
            model(x, fail=True)
        places += [traceback.extract_tb(raised.tb)[-1][:]]
    assert places[0] == places[1]


def test_helpers_are_fused_behind_a_renamed_wrapper(odd, any_size):
    wrapper = odd.Odd.forward
    wrapper.__code__ = wrapper.__code__.replace(co_name="logged_call")
    (ours, stock), x = with_twin(odd.Odd()), torch.randn(5)
    torch.testing.assert_close(ours(x)[0], stock(x)[0])
    assert "helper" not in python_of(ours, x)


@pytest.mark.parametrize("text", [SOURCE.replace("3.0", "4.0"), "\n" + SOURCE, "def (", ""])
def test_a_source_that_has_changed_is_not_used(odd, text, any_size):
    (ours, stock), x = with_twin(odd.Odd()), torch.randn(5)
    with open(odd.__file__, "w") as file:
        file.write(text)
    linecache.clearcache()
    torch.testing.assert_close(ours(x)[0], stock(x)[0])
    assert python_of(ours, x)["helper"] > 1


def test_a_model_with_no_source_has_its_modules_fused(any_size):
    names = {"nn": nn}
    exec("class Outer(nn.Sequential):\n def forward(self, x): return self[0](x).sort()[0]", names)
    ours, stock = with_twin(names["Outer"](Scale()))
    assert_trains_alike(ours, stock, x := torch.randn(3, WIDTH))
    assert "Scale" not in python_of(ours, x)

"""te.optimize and the backend keep PyTorch's meaning, since their user never chose ours."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.export import export

import torch_elemwise as te
from tests.support.graphs import Of, ours
from torch_elemwise._optimize import translate


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    torch.compiler.reset()


def optimized(model, *inputs):
    model = model if isinstance(model, nn.Module) else Of(model)
    return te.optimize(export(model, tuple(x.detach().clone() for x in inputs)))


def both_ways(function, *inputs):
    module, _ = optimized(function, *inputs)
    assert ours(module)
    return module, torch.compile(function, backend="elemwise", fullgraph=True)


def assert_identical(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, check_stride=True)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16, torch.int32], ids=str)
def test_casts_wrap(dtype):
    def function(w):
        return (
            (w / 0.5).round().to(dtype),
            (w * 1).clamp(-8, 7).to(dtype),
            w.half().clamp(0, 127).to(dtype),
        )

    w = torch.tensor([-1, -300.7, 0.4, 127.6, 40000, -1e9])
    for run in both_ways(function, w):
        assert_identical(run(w), function(w))


def test_each_node_rounds_its_half():
    def function(total, step):
        lost = torch.zeros_like(total)
        for _ in range(64):
            corrected = step - lost
            new = (total + corrected).to(total.dtype)
            total, lost = new, (new - total) - corrected
        return total, lost

    inputs = torch.ones(3).bfloat16(), torch.full((3,), 2**-10).bfloat16()
    for run in both_ways(function, *inputs):
        assert_identical(run(*inputs), function(*inputs))


@pytest.mark.parametrize(
    "function",
    [
        lambda q, big: (q + 1 < 256) ^ (q * 1 == 300) ^ (q + 0 > -1),
        lambda q, big: (q + 1 < big) ^ torch.logical_and(q * 2, big),
        lambda q, big: torch.addcmul(q.float(), q, q * 3.0, value=-1).long(),
    ],
)
def test_integer_results_are_identical(function):
    inputs = torch.tensor([0, 43, 44, 255], dtype=torch.uint8), torch.tensor(256)
    for run in both_ways(function, *inputs):
        assert_identical(run(*inputs), function(*inputs))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.hardtanh(x, -0.9, 0.9) * 2,
        lambda x: x.clamp(0, 0.9) * 2 + x.clamp_min(0.1) * 4,
        lambda x: x.clamp(x * 0, x * 0 + 3) * 2,
        lambda x: F.hardsigmoid(x) * 6 + F.relu6(x),
    ],
)
def test_gradients_at_bounds(function, dtype):
    x = torch.tensor([-3, -0.9, 0, 0.1, 0.9, 3, 6], dtype=dtype, requires_grad=True)
    for run in both_ways(function, x):
        torch.testing.assert_close(*[torch.autograd.grad(f(x).sum(), x) for f in (run, function)])


class Residual(nn.Linear):
    def forward(self, x):
        hidden = super().forward(x)
        hidden += F.relu(hidden) * 0.5
        return hidden.tanh() * 2


class Tracking(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(4))
        self.register_buffer("average", torch.zeros(3, 4))

    def forward(self, x):
        hidden = x * 2
        result = hidden * self.weight
        self.average.copy_(self.average * 0.9 + hidden)
        return result


@pytest.mark.parametrize("make", [lambda: Residual(4, 4), Tracking])
def test_models_that_write_in_place_train(make):
    def train(convert):
        torch.manual_seed(0)
        model = convert(make())
        for _ in range(3):
            model(torch.randn(3, 4)).square().sum().backward()
        return [x.grad for x in model.parameters()], [(x, x.requires_grad) for x in model.buffers()]

    expected = train(lambda model: model)
    torch.testing.assert_close(train(lambda model: optimized(model, torch.ones(3, 4))[0]), expected)
    torch.testing.assert_close(train(lambda m: torch.compile(m, backend="elemwise")), expected)


def test_the_report_says_why_a_group_before_a_write_stays():
    def function(x):
        total = (x * 2).sin().sum()
        x.add_(1)
        return total

    _, report = optimized(function, torch.ones(3, 4))
    assert "a later write would change a tensor that our backward pass reads" in str(report)


def through_an_unsafe_view(x):
    hidden = x * 2
    torch.ops.aten._unsafe_view(hidden, [-1]).add_(1).relu_()
    return hidden * 3 + 1


def test_aliases_stay_aliases():
    x = torch.randn(2, 3, 4, 5)
    assert_identical(optimized(through_an_unsafe_view, x)[0](x), through_an_unsafe_view(x))

    def function(a):
        hidden = a * 2 + 1
        same = a.to(memory_format=torch.contiguous_format), a.float(), hidden.to(a.dtype)
        return hidden, same, same[2] * 3

    hidden, same, _ = optimized(function, x)[0](x)
    assert [y.data_ptr() for y in same] == [x.data_ptr(), x.data_ptr(), hidden.data_ptr()]


def test_a_returned_value_keeps_its_place_in_autograds_graph():
    def function(x):
        hidden = x.exp() * 2
        narrow = x.bfloat16().float()
        return hidden.float(), hidden * 3 + 1, narrow, narrow * 5 + 1

    x = torch.ones(2, requires_grad=True)
    hidden, tripled, narrow, fivefold = optimized(function, x)[0](x)
    gradients = torch.autograd.grad((tripled + fivefold).sum(), (hidden, narrow))
    assert [g.tolist() for g in gradients] == [[3, 3], [5, 5]]


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: (x * 2).masked_fill(x > 0, 1).view(-1),
        lambda x, y: ((y[0] + y[:, :1]) * x).view(-1),
        lambda x, y: (torch.add(y, x, alpha=2) * 2).view(-1),
        lambda x, y: (y * 2).masked_fill_(x > 0, 1).view(-1),
        lambda x, y: x.exp() * y,
    ],
)
def test_other_strides_than_at_export(function):
    x, y = torch.randn(4, 4), torch.randn(4, 4)
    module, _ = optimized(function, x, y)
    torch.testing.assert_close(module(x.t(), y), function(x.t(), y), check_stride=True)


class Mixed(nn.Linear):
    def forward(self, x):
        hidden = super().forward(x)
        total = super().forward(x)
        total += x
        masked = (hidden * 3).masked_fill(x > 0, 2)
        return total.relu(), masked, (hidden + 256) - 256, (x * 2).type_as(hidden), hidden.exp() * x


def test_autocast_at_run_time():
    model, x = Mixed(4, 4), torch.randn(3, 4)
    exported = export(model, (x,))
    module, report = te.optimize(exported)
    assert report.groups >= 3
    with torch.autocast("cpu"):
        torch.testing.assert_close(module(x), model(x))


@pytest.mark.skipif(not torch.version.cuda, reason="needs fake CUDA tensors")
def test_cudas_autocast_at_run_time(monkeypatch):
    monkeypatch.setattr(translate, "HAS_CUDA", True)
    with FakeTensorMode(), torch.no_grad():
        x = torch.empty(4, 4, device="cuda")
        function = Of(lambda a: ((a @ a) * 2).exp() + 1)
        module, _ = te.optimize(export(function, (x,)))
        assert len(ours(module)) == 1
        torch.set_autocast_enabled("cuda", True)
        try:
            assert module(x).dtype == function(x).dtype == torch.float32
        finally:
            torch.set_autocast_enabled("cuda", False)


def test_an_update_is_never_cut_from_its_op():
    def function(x, y):
        kept = []
        for _ in range(40):
            x = torch.sigmoid(x)
            x = (x * 2).addcmul_(y, y, value=2)
            kept.append((x * 3).sum())
        return torch.stack(kept)

    x, y = torch.randn(5), torch.randn(5)
    torch.testing.assert_close(optimized(function, x, y)[0](x, y), function(x, y))


def test_the_backend_warns_once_of_each_setting_that_it_ignores():
    x = torch.ones(2)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for settings in [{"mode": "max-autotune"}, {"options": {"epilogue_fusion": True}}] * 2:
            torch.compiler.reset()
            assert torch.compile(lambda a: a * 2 + 1, backend="elemwise", **settings)(x).equal(
                x * 3
            )
    said = [str(x.message).partition("ignores ")[2] for x in caught if "elemwise" in str(x.message)]
    assert said == ["mode='max-autotune'", "the option 'epilogue_fusion'"]

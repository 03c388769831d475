"""A fused function does what the plain one does: its effects, aliases, gradients and layouts."""

import copy
import dataclasses
import io
import itertools
import math
import pickle
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.nn.utils import parametrize

import torch_elemwise as te
from tests.support.checks import assert_same_bits, short_name
from tests.support.oracle import DTYPES
from tests.support.spellings import x, y


def test_python_runs_at_each_call_of_a_function_with_effects():
    class Average(nn.Module):
        scale = 1.0

        @te.fuse
        def forward(self, a):
            result = a * self.scale
            self.scale = 0.9 * self.scale + 1
            return result

    module = Average()
    assert [module(torch.ones(1)).item() for _ in range(3)] == pytest.approx([1, 1.9, 2.71])


@pytest.mark.parametrize(
    "function", [lambda a: a + np.random.rand(), lambda a: a + torch.rand(6) * torch.randn(())]
)
def test_random_draws_are_made_at_each_call(function):
    def three(called):
        np.random.seed(0)
        torch.manual_seed(0)
        return [called(x) for _ in range(3)]

    torch.testing.assert_close(three(te.fuse(function)), three(function))


def test_arguments_are_what_they_are():
    def function(a, b, flag, s, log):
        log.append(type(s))
        hidden = a * 2
        assert torch.is_tensor(hidden)
        total = (
            hidden + b if isinstance(b, torch.Tensor) and isinstance(hidden, torch.Tensor) else a
        )
        return total * math.sqrt(s) if flag is True and isinstance(s, float) else total + max(s, 1)

    fused, log = te.fuse(function), []
    for b, flag, s in itertools.product((y, None), (True, False, 1), (0.25, 4.0, 9)):
        assert_same_bits(fused(x, b, flag, s, log), function(x, b, flag, s, []))
    assert log == [float, float, int] * 6


def test_metadata():
    def function(a, b):
        hidden = a * b
        assert (hidden.device, hidden.ndim, hidden.is_cuda) == (a.device, 2, False)
        return hidden / hidden.shape[0] + hidden.size(-1) + a.numel() + len(hidden)

    fused = te.fuse(function)
    for rows in (2, 5):
        assert_same_bits(fused(x, y[:rows, None]), function(x, y[:rows, None]))


@pytest.mark.parametrize(
    "alias",
    [
        lambda h: h.to(h.dtype),
        lambda h: h.float(),
        lambda h: h.to("cpu"),
        lambda h: h.type_as(y),
        lambda h: +h,
        torch.as_tensor,
        lambda h: h.to(h.dtype, copy=True),
        lambda h: h.clone(),
        lambda h: h.double(),
    ],
)
def test_a_write_reaches_what_it_would_have(alias):
    def function(a):
        hidden = a * 2
        other = alias(hidden)
        other += 1
        return hidden, other

    torch.testing.assert_close(te.fuse(function)(x), function(x))


def test_a_cast_to_the_same_half_rounds():
    def kahan(total, step, lost):
        step = (step - lost).to(total.dtype)
        new = (total + step).to(total.dtype)
        return new, ((new - total).to(total.dtype) - step).to(total.dtype)

    state = expected = torch.ones(3).bfloat16(), torch.zeros(3).bfloat16()
    fused, step = te.fuse(kahan), torch.full((3,), 2**-10).bfloat16()
    for _ in range(64):
        state, expected = fused(state[0], step, state[1]), kahan(expected[0], step, expected[1])
    assert state[0].tolist() == expected[0].tolist() == [1.0625] * 3


def test_a_tensor_that_is_kept_becomes_real():
    @dataclasses.dataclass
    class Result:
        value: torch.Tensor

    class Observer(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("average", torch.zeros(6))

        @te.fuse
        def forward(self, a):
            self.average = 0.5 * self.average + a.detach()
            self.first, self.last = a, a * 2
            self.last.tag = "kept"
            return self.last, {"total": self.last + 1, "count": 3}, Result(-a)

    module, a = Observer(), x.clone().requires_grad_()
    for _ in range(2):
        last, rest, result = module(a)
    assert (last is module.last, module.first is a, last.tag) == (True, True, "kept")
    assert {type(t) for t in (last, module.average, result.value)} == {torch.Tensor}
    assert (rest["count"], rest["total"].tolist()) == (3, (x * 2 + 1).tolist())
    assert module.average.equal(x * 1.5)
    assert torch.autograd.grad((last + result.value).sum(), a)[0].eq(1).all()


def test_what_was_stored_before_an_error_has_its_values():
    kept = []
    with pytest.raises(NotImplementedError, match="sort"):
        te.fuse(lambda a: kept.append(a * 2) or a.sort())(x)
    assert kept[0].equal(x * 2)


def test_a_module_stays_a_module():
    class Gate(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.act = nn.Parameter(y.clone()), nn.SiLU()

        def forward(self, a):
            return self.act(a) * self.weight if self.training else a + 0

    module, seen = Gate(), []
    module.register_forward_hook(lambda _, __, result: seen.append(result.sum()))
    fused = te.fuse(module)
    fused.register_forward_pre_hook(lambda _, args: args[0] + 1)
    assert isinstance(fused, Gate)
    assert [*fused.parameters()] == [module.weight]
    assert nn.Sequential(fused).state_dict().keys() == nn.Sequential(module).state_dict().keys()
    assert_same_bits(fused(x).detach(), te.silu(x + 1) * y)
    assert len(seen) == 1
    assert "silu(x0)" in str(fused)
    assert fused.eval().double()(x).equal(x + 1)
    assert (module.training, module.weight.dtype) == (False, torch.float64)
    twin = copy.deepcopy(fused.train())
    assert twin.weight is not fused.weight
    assert twin(x).equal(fused(x))


class Counted(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.calls = nn.Parameter(y.clone()), 0
        self.register_forward_hook(self.count)

    def count(self, *_):
        self.calls += 1

    def forward(self, a):
        return a * self.weight + 1


def reloaded(module):
    return pickle.loads(pickle.dumps(module))


@pytest.mark.parametrize("copied", [copy.deepcopy, reloaded])
def test_the_hooks_of_a_copy_act_on_the_copy(copied):
    fused = te.fuse(Counted())
    fused.register_forward_pre_hook(fused.count)
    twin = copied(copied(fused))
    twin(x)
    assert (twin.calls, fused.calls) == (2, 0)
    assert "mul(x0, x1)" in str(twin)
    if copied is copy.deepcopy:
        assert all(hook.__self__ is twin for hook in twin._forward_hooks.values())


@pytest.mark.parametrize("on_the_original", [True, False])
def test_a_parametrization_that_is_added_later(on_the_original):
    module = Counted()
    fused = te.fuse(module)
    fused(x)
    owner = module if on_the_original else fused
    parametrize.register_parametrization(owner, "weight", nn.Tanh())
    for called in (fused, copy.deepcopy(fused)):
        torch.testing.assert_close(called(x), x * y.tanh() + 1)
    torch.testing.assert_close(fused.weight, y.tanh())
    parametrize.remove_parametrizations(owner, "weight", leave_parametrized=False)
    torch.testing.assert_close(fused(x), x * y + 1)


def test_a_replay_follows_the_dtype_of_autocast():
    fused, weight = te.fuse(lambda a, w: F.prelu(a, w)), torch.ones(1)
    for dtype in (torch.bfloat16, torch.float16, torch.bfloat16):
        with torch.autocast("cpu", dtype):
            assert fused(x, weight).dtype == F.prelu(x, weight).dtype == dtype


@pytest.mark.parametrize(
    ("method", "read"),
    [
        ("__len__", lambda a, m: a / len(m)),
        ("__len__", lambda a, m: a * 2 if m else a * 3),
        ("__float__", lambda a, m: a * float(m)),
        ("__neg__", lambda a, m: a * -m),
    ],
)
def test_a_replay_follows_the_special_methods_of_a_module(method, read):
    value = lambda self: float(self.count) if method == "__float__" else self.count  # noqa: E731
    experts, fused = type("Experts", (nn.Identity,), {method: value})(), te.fuse(read)
    for experts.count in (2, 2, 0, 4):
        torch.testing.assert_close(fused(x, experts), read(x, experts), equal_nan=True)


def test_a_fused_module_is_saved_compiled_and_exported():
    fused, file = te.fuse(nn.Sequential(nn.SiLU(), nn.Hardtanh())), io.BytesIO()
    torch.save(fused, file)
    file.seek(0)
    exported = torch.export.export(fused, (x,))
    assert torch.ops.elemwise.fused.default in {node.target for node in exported.graph.nodes}
    compiled = torch.compile(fused, backend="aot_eager", fullgraph=True)
    for module in (torch.load(file, weights_only=False), exported.module(), compiled):
        assert_same_bits(module(x), te.silu(x).clamp(-1, 1))


def test_a_hook_of_a_submodule_runs_from_when_it_is_added():
    inner = nn.ReLU()
    fused = te.fuse(lambda a: inner(a) + 1)
    assert fused(x).equal(x.relu() + 1)
    with inner.register_forward_hook(lambda _, __, result: result * 3):
        assert fused(x).equal(x.relu() * 3 + 1)
    with nn.modules.module.register_module_forward_hook(lambda _, __, result: -result):
        assert fused(x).equal(1 - x.relu())


def test_only_results_that_depend_on_a_parameter_need_a_gradient():
    def function(a, v, w):
        return a * v, a.exp() * w, a + 1, (v > 0) * a, v.detach() * 2

    v, w = (torch.ones(6, requires_grad=True) for _ in range(2))
    results = te.fuse(function)(x, v.exp(), w.exp())
    assert [result.requires_grad for result in results] == [True, True, False, False, False]
    results[0].sum().backward()
    assert w.grad is None
    results[1].sum().backward()
    torch.testing.assert_close((v.grad, w.grad), (x * math.e, (x + 1).exp()))
    assert not te.fuse(lambda a, b: (b > 0) * a)(x, v).requires_grad


def test_results_that_share_costly_work_share_a_backward_pass():
    def function(a):
        gate = a.sigmoid()
        return gate * a, gate + 1, a + 1

    first, second, third = te.fuse(function)(x.clone().requires_grad_())
    assert first.grad_fn is second.grad_fn is not third.grad_fn


def without_gradient(a):
    with torch.no_grad():
        error = a.round() - a
    return a + error


def copied(a):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.tensor(a) + a


KINKS = torch.tensor([-4, -3, -1, -0.9, 0, 0.1, 0.5, 0.9, 1, 3, 6, 7])
AT_KINKS = [
    lambda a: ((a - 1) ** 2).clamp_min(0).sqrt(),
    lambda a: a.clamp(0, 1) + a.clamp(min=0.1) * 2 + a.clamp_max(0.9) * 4 + a.clip(1, 1) * 8,
    lambda a: a.clamp(torch.zeros_like(a), torch.ones_like(a)) + a.clamp(a * 0 + 3, a * 0 + 3) * 2,
    lambda a: a.clamp_min(a * 2 - 1) + a.clamp(max=a * 2 - 3) * 4 + a.clamp(a * 2, a * 0 + 6) * 16,
    lambda a: F.hardtanh(a, -0.9, 0.9) + F.relu6(a) * 2 + F.hardtanh(a) * 4,
    F.hardsigmoid,
    F.hardswish,
    lambda a: F.relu(a) + a.abs() * 2 + F.leaky_relu(a, 0.5) * 4 + torch.maximum(a, -a) * 8,
    lambda a: a + (a.round() - a).detach(),
    without_gradient,
    copied,
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=short_name)
@pytest.mark.parametrize("function", AT_KINKS)
def test_gradients_at_kinks_are_the_installed_pytorchs(function, dtype):
    a = KINKS.to(dtype).requires_grad_()
    found, expected = (torch.autograd.grad(f(a).sum(), a) for f in (te.fuse(function), function))
    torch.testing.assert_close(found, expected, equal_nan=True)


def test_our_ops_keep_their_own_gradient_at_a_bound():
    a = torch.zeros(1, requires_grad=True)
    assert torch.autograd.grad(te.fuse(lambda b: te.clamp(b, 0, 1) * 2)(a), a)[0] == 2


def test_detach_holds_in_forward_mode_and_in_second_derivatives():
    def function(a):
        return (a * a * a.detach()).sum()

    fused = te.fuse(lambda a: a * a * a.detach())
    for derivative in (torch.func.jacfwd, torch.func.hessian):
        torch.testing.assert_close(derivative(lambda a: fused(a).sum())(x), derivative(function)(x))
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="lets tangents pass"):
        te.fuse(without_gradient)(forward_ad.make_dual(x, y))


UNARY = [
    *(getattr(torch, name) for name in ("isinf", "isnan", "trunc", "square", "neg", "exp", "abs")),
    *(F.hardtanh, F.relu6, F.hardsigmoid, F.leaky_relu, F.softplus, F.gelu, torch.ones_like),
    lambda a: F.hardtanh(a, 0.5, 2.5),
    lambda a: a.clamp(0.5, 2),
    lambda a: 1 - a,
    lambda a: a.masked_fill(a > 1, 2.5),
]
BINARY = [
    lambda a, b: torch.addcmul(a, b, a, value=-1),
    lambda a, b: torch.addcmul(a, b, b, value=100),
    lambda a, b: torch.sub(a, b, alpha=3),
    lambda a, b: torch.div(a, b + 1, rounding_mode="trunc"),
    lambda a, b: (a * 1).add_(b),
    lambda a, b: a.clamp(min=b),
    lambda a, b: torch.where(a > 1, a, b),
]


@pytest.mark.parametrize("function", UNARY + BINARY)
def test_every_dtype_gives_pytorchs_result_or_its_error(function):
    fused, worked = te.fuse(function), 0
    for dtypes in itertools.product(DTYPES, repeat=1 if function in UNARY else 2):
        operands = [torch.tensor([0, 1, 3]).to(dtype) for dtype in dtypes]
        try:
            expected = function(*operands)
        except (RuntimeError, TypeError) as error:
            with pytest.raises(type(error)):
                fused(*operands)
            continue
        try:
            torch.testing.assert_close(fused(*operands), expected)
            worked += 1
        except NotImplementedError:
            assert torch.bool in dtypes
    assert worked >= 4


def test_an_alpha_that_changes():
    fused = te.fuse(lambda a, b, alpha: torch.sub(a, b, alpha=alpha))
    for alpha in (0.1, 1.0, 3.0):
        torch.testing.assert_close(fused(x, y.byte(), alpha), torch.sub(x, y.byte(), alpha=alpha))


def test_a_branch_on_autocast():
    fused = te.fuse(lambda a: a.bfloat16() * 2 if torch.is_autocast_enabled("cpu") else a * 2)
    assert fused(x).dtype == torch.float32
    with torch.autocast("cpu"):
        assert fused(x).dtype == torch.bfloat16


image = torch.randn(2, 3, 4, 5)
turned = image.contiguous(memory_format=torch.channels_last)
ROW, COLUMN = torch.randn(2, 1, 1, 5), torch.randn(1, 3, 4, 1)


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: a.to(memory_format=torch.channels_last) * 2,
        lambda a, b: (b * 2).to(memory_format=torch.contiguous_format),
        lambda a, b: (b * 2).contiguous() + b,
        lambda a, b: b.masked_fill(b > 0, 1),
        lambda a, b: (b * 2).masked_fill_(a > 0, 1),
        lambda a, b: torch.add(b, a, alpha=2),
        lambda a, b: torch.addcmul(b, a, a, value=2),
        lambda a, b: (ROW + COLUMN) * b,
    ],
)
def test_results_have_eagers_strides(function):
    found, expected = te.fuse(function)(image, turned), function(image, turned)
    torch.testing.assert_close(found, expected, check_stride=True)


def test_python_turns_a_comparison_round_which_changes_only_its_layout():
    def function(a, b):
        return a > b * 2

    a, b = torch.arange(9.0).view(3, 3).t(), torch.ones(3, 3)
    result = te.fuse(function)(a, b)
    assert result.equal(function(a, b))
    assert result.stride() == (b * 2 < a).stride()

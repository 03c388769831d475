"""One plan serves many shapes, and its guards keep it from serving any that it does not fit."""

import math
import operator
import os
import random

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

import torch_elemwise as te
from tests.support.generated_flows import function_of
from tests.support.row_functions import FUNCTIONS
from torch_elemwise._execute.function import PlannedFunction
from torch_elemwise._ir.sizes import SizeSteps, Symbols, example_of
from torch_elemwise._runtime.extension import _C

SCALE = int(os.environ.get("ELEMWISE_MODELS", "1"))


@pytest.fixture
def plans(monkeypatch):
    """Gives a list, which gets an item whenever Python makes a plan."""
    made, plan = [], PlannedFunction._plan
    monkeypatch.setattr(PlannedFunction, "_plan", lambda *args: made.append(1) or plan(*args))
    return made


def with_gradients(function, inputs):
    leaves = [x.detach().requires_grad_() for x in inputs if isinstance(x, torch.Tensor)]
    results = tree_leaves(function(*leaves, *inputs[len(leaves) :]))
    floats = [x for x in results if x.requires_grad]
    seeds = [torch.arange(x.numel()).view(x.shape).remainder(3).to(x.dtype) for x in floats]
    found = torch.autograd.grad(floats, leaves, seeds, materialize_grads=True) if floats else ()
    return results, found


def rope(x, table, start):
    half, rows = x.shape[-1] // 2, table[start : start + x.shape[1]]
    return x * rows + torch.cat([-x[..., half:], x[..., :half]], -1) * rows.sin()


ONCE = {
    "rms_norm": lambda x, t, n: F.rms_norm(x, x.shape[-1:], t[0]),
    "layer_norm": lambda x, t, n: F.layer_norm(x, (x.size(2),), t[0], t[1]),
    "softmax over the length": lambda x, t, n: (x * 0.5).softmax(1),
    "mean over the length": lambda x, t, n: x.mean(1) * x.shape[1] ** -0.5,
    "rope": rope,
    "cat": lambda x, t, n: torch.cat([x, t[:n].expand(len(x), -1, -1)], 1) * 2,
    "heads": lambda x, t, n: x.view(*x.shape[:2], 2, -1).transpose(1, 2).tanh().flatten(2),
    "argmax": lambda x, t, n: (x + t[0]).argmax(1),
    "causal mask": lambda x, t, n: x.tril(n).exp(),
}


@pytest.mark.parametrize("reruns", [False, True])
@pytest.mark.parametrize("name", ONCE)
def test_new_sizes_need_no_new_plan(name, reruns, plans):
    function, calls = ONCE[name], []
    fused = te.fuse((lambda *x: calls.append(0) or function(*x)) if reruns else function)
    table, counts = torch.randn(400, 32).double(), []
    for i, length in enumerate([37, 41, *range(20, 320, 23)]):
        inputs = torch.randn(3 + i % 4, length, 32).double(), table, 5 + i
        torch.testing.assert_close(with_gradients(fused, inputs), with_gradients(function, inputs))
        counts.append(len(plans))
    # The first call takes the start for a constant, and so may the second's shapes.
    assert counts[-1] == counts[2] <= 6


def test_more_shapes_than_any_cache_holds(plans):
    fused = te.fuse(lambda x: x[1:].softmax(-1))
    for length in range(20, 320):
        torch.testing.assert_close(fused(x := torch.randn(5, length)), x[1:].softmax(-1))
    assert len(plans) == 1


def laid_out(rng, shape):
    x = torch.randint(-4, 5, shape).double()
    if (choice := rng.random()) < 0.2:
        return x.transpose(0, -1).contiguous().transpose(0, -1)
    if choice < 0.3:
        return torch.stack([x, x], -1)[..., 1]
    return x[:1].expand(shape) if choice < 0.35 else x


def agrees(fused, function, inputs):
    """Says whether PyTorch takes the inputs. If it does not, we must not either."""
    try:
        expected = with_gradients(function, inputs)
    except (RuntimeError, IndexError, ValueError, ZeroDivisionError):
        with pytest.raises((RuntimeError, IndexError, ValueError, ZeroDivisionError)):
            with_gradients(fused, inputs)
        return False
    found = with_gradients(fused, inputs)
    torch.testing.assert_close(found, expected, equal_nan=True)
    for ours, its in zip(found[0], expected[0], strict=True):
        strides = zip(its.shape, ours.stride(), its.stride(), strict=True)
        assert not its.numel() or all(a == b for size, a, b in strides if size > 1)
    return True


LINES = """{a} * {b} - 1
{a} + {a}.shape[-1] * s
{a}[1:]
{a}[..., :-1]
{a}[..., s:]
{a}[:s]
{a}[-s:]
{a}[::2]
{a}[..., 1::3]
{a}[s - 1]
{a}[..., {a}.shape[-1] // 2 :]
{a}.narrow(0, {a}.size(0) % 2, {a}.size(0) // 2)
{a}.transpose(0, -1)
{a}.reshape(-1)
{a}.reshape(-1, 2)
{a}.reshape({a}.shape[-1], -1)
{a}.flatten(-2)
{a}.contiguous()
{a}.unsqueeze(1).expand(-1, s, *{a}.shape[1:])
{a}.squeeze(0)
{a}.chunk(2, -1)[-1]
{a}.split(s)[0]
torch.cat([{a}, {b}], -1)
torch.cat([{a}[1:], -{a}[:1]])
torch.stack([{a}, {a} * 2], -1)
{a}.sum(-1, keepdim=True) + {a}
{a}.sum(0)
{a} - {a}.amax(0)
{a}.mean(-1) * 3
{a}.tril(s - 2)
{a} if {a}.shape[0] > 3 else -{a}
{a} * ({a}.numel() % 3)
{a}.clone(); v{n}[1:] += {a}[:-1]
{a} * 2; v{n}[..., ::2] = s""".splitlines()


def test_generated_functions_on_many_shapes(plans):
    agreed = 0
    for seed in range(60 * SCALE):
        rng, names, lines = random.Random(seed), ["x", "y"], []
        for n in range(rng.randint(2, 5)):
            line = rng.choice(LINES).format(a=names[-1], b=rng.choice(names), n=n)
            lines.append(f"    v{n} = {line}\n")
            names.append(f"v{n}")
        text = f"def function(x, y, s):\n{''.join(lines)}    return {names[-1]} + 1"
        function = function_of(text)
        fused = te.fuse(function if seed % 4 else lambda *x, f=function: next(f(*x) for _ in "1"))
        for _ in range(12):
            shape = [rng.choice([0, 1, 2, 3, *[4, 5, 6, 7, 8, 9] * 3]) for _ in range(3)]
            inputs = laid_out(rng, shape), laid_out(rng, shape), rng.randint(1, 4)
            try:
                agreed += agrees(fused, function, inputs)
            except BaseException as error:
                given = [(x.shape, x.stride()) for x in inputs[:2]], inputs[2]
                raise AssertionError(f"seed {seed} on {given}:\n{text}") from error
    assert agreed > 400 * SCALE


@pytest.mark.parametrize("name", ["add and rms_norm", "softmax across", "variances", "two ways"])
def test_rows_of_every_kind_in_turn(name):
    rng, fused = random.Random(0), te.fuse(FUNCTIONS[name])
    for width in (40, 3, 15, 16, 17, 40, 3000, 64, 5):
        inputs = torch.randn(rng.randint(2, 5), rng.randint(2, 5), width), torch.randn(width)
        inputs = [x.double() for x in inputs]
        found, expected = (with_gradients(f, inputs) for f in (fused, FUNCTIONS[name]))
        torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("reruns", [False, True])
def test_integers_at_the_ends_of_int64(reruns):
    def function(x, n):
        return x.tril(n), x.triu(n), x[:n] * 2, x[n:].sum(0), x.long() + math.floor(n)

    x, calls = torch.rand(5, 6), []
    fused = te.fuse((lambda *x: calls.append(0) or function(*x)) if reruns else function)
    for n in (3, 4, 2**31 - 1, 2**31, 2**53 + 1, 2**62, 2**63 - 1, -(2**63) + 1, -(2**63), -2):
        diagonal = max(-9, min(n, 9))  # PyTorch's own triangles overflow
        expected = *function(x, diagonal)[:2], *function(x, n)[2:]
        torch.testing.assert_close(fused(x, n), expected)


def test_long_integer_arithmetic_stays_quick():
    def function(x, s):
        total = 0
        for i in range(1000):
            s = s * s // 100 % 10000 + 1
            total += s % (i + 2)
        return x[: total % 3 + 1] * total

    x, fused = torch.ones(3), te.fuse(function)
    for s in (5735, 1234, 5735):
        assert fused(x, s).equal(function(x, s))


def test_the_second_derivative_by_an_input_that_overlaps_itself():
    def second_derivative(function):
        x = torch.ones(3, 3, requires_grad=True)
        y = torch.arange(5.0).unfold(0, 3, 1).requires_grad_()
        (first,) = torch.autograd.grad(function(x, y).sum(), x, create_graph=True)
        return torch.autograd.grad(first.sum(), y)

    def function(x, y):
        return x * y[0].sin()

    torch.testing.assert_close(second_derivative(te.fuse(function)), second_derivative(function))


def test_formulas_hold_wherever_their_guards_do():
    arithmetic = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod]
    tests = [min, max, operator.lt, operator.eq, lambda a, b: abs(a) + b]
    served = 0

    def computed(seed, values):
        rng, values = random.Random(seed), list(values)
        for _ in range(6):
            a, b = rng.choice(values), rng.choice([*values, rng.randint(-3, 4)])
            values.append(rng.choice([*arithmetic * 2, *tests])(a, b) + 0)
        return values

    for seed in range(300):
        rng, symbols = random.Random(-seed), Symbols()
        try:
            sizes = computed(seed, [symbols.number(i, rng.randint(-9, 30)) for i in range(2)])
        except ZeroDivisionError:
            continue
        steps = SizeSteps(symbols)
        slots = steps.slots_of(sizes)
        guards = _C.make_guards(steps.steps, slots)
        own = tuple(map(example_of, sizes))
        assert _C.guarded_sizes(guards, own[:2]) == own
        for given in [(rng.randint(-9, 30), rng.randint(-9, 30)) for _ in range(30)]:
            if (found := _C.guarded_sizes(guards, given)) is not None:
                assert list(found) == computed(seed, given)
                served += 1
    assert served > 1000

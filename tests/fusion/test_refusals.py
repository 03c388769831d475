"""What cannot be fused raises an error that names the op, the user's line, and a way out."""

import contextlib
import re
import sys

import pytest
import torch
import torch.nn.functional as F

import torch_elemwise as te
from tests.support.custom_gradients import Reversed, Rounded
from tests.support.spellings import x, y


def assign_by_index(a, b):
    a[b.long()] = 0


@torch.library.custom_op("another_library::relu", mutates_args=())
def another_relu(a: torch.Tensor) -> torch.Tensor:
    return a + 1


REFUSALS = [
    (lambda a, b: a.sort(), "torch.Tensor.sort"),
    (lambda a, b: torch.topk(a * 2, 1), "torch.topk"),
    (lambda a, b: F.interpolate(a[None, None], 3), "torch.nn.functional.interpolate"),
    (lambda a, b: a[[0, 1]], "indexing: only integers"),
    (lambda a, b: a[a > 0], "indexing"),
    (lambda a, b: a.repeat_interleave(b.long()), "repeat_interleave: it is given a tensor"),
    (lambda a, b: a.view(torch.int8), "view: it would read"),
    (lambda a, b: a.resize_(2), "resize_"),
    (lambda a, b: torch.mm(a[None], b[:, None], out_dtype=a.dtype), "torch.mm"),
    (lambda a, b: a * y.median(), "median"),
    (lambda a, b: a.bernoulli_(b), "bernoulli_: it reads the values"),
    (lambda a, b: F.alpha_dropout(a, training=True), "alpha_dropout"),
    (lambda a, b: torch.zeros_like(a, requires_grad=True), "zeros_like: with requires_grad="),
    (lambda a, b: a * (a * 2).requires_grad, "requires_grad"),
    (lambda a, b: F.rrelu(a, training=True), "draws a random slope"),
    (lambda a, b: a.to("meta"), "another device"),
    (lambda a, b: a.to(torch.complex64), "complex64 is not supported"),
    (lambda a, b: a * 1j, "complex"),
    (lambda a, b: torch.add(a, b, out=y[1:]), "torch.add: out= has another shape"),
    (lambda a, b: torch.sum(a, 0, out=y[0].double()), "torch.sum: out= has another dtype"),
    (lambda a, b: torch.ops.another_library.relu(a), "another_library.relu"),
    (assign_by_index, "an assignment to an index"),
    (lambda a, b: a if a > 0 else -a, "a branch on a tensor"),
    (lambda a, b: a * b.item(), "item"),
]


@pytest.mark.parametrize(("function", "message"), REFUSALS)
def test_what_cannot_be_fused_is_named(function, message):
    before = x.clone(), y.clone()
    with pytest.raises(NotImplementedError, match=f"te.fuse cannot fuse .*{message}") as caught:
        te.fuse(function)(x, y)
    _, place, source, advice = str(caught.value).splitlines()
    file, line = re.search(r'File "(.*)", line (\d+)', place).groups()
    assert file == __file__
    assert 0 <= int(line) - function.__code__.co_firstlineno <= 3
    assert source.strip()
    assert "fallback=True" in advice
    assert not re.search(
        r"StandIn|Speller|<lambda>\(|elemwise\.|\bx\d", str(caught.value).split("\n")[0]
    )
    assert not torch.overrides.has_torch_function((x,))  # the trace has ended
    torch.testing.assert_close((x, y), before)


def grows(a, s):
    hidden = a * s
    hidden += COLUMN
    return hidden


PAIR, COLUMN = torch.ones(2), torch.ones(3, 1)


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda a, s: te.add(a, "1"), TypeError, "y must be a tensor or a number"),
        (lambda a, s: te.cast(a, "half"), TypeError, "dtype must be dtype"),
        (lambda a, s: te.quantize(a, s, rounding="up"), ValueError, "rounding"),
        (lambda a, s: te.quantize(a, -s), RuntimeError, "scale is -2"),
        (lambda a, s: te.quantize(a, s, axis=1), IndexError, "axis is 1"),
        (lambda a, s: (a > 0) - a, RuntimeError, "Subtraction"),
        (lambda a, s: a.int().add_(s), RuntimeError, "can't be cast"),
        (lambda a, s: a * 2 + PAIR, RuntimeError, r"\[6\] and \[2\] do not broadcast.\n.*refusals"),
        (grows, RuntimeError, "broadcast"),
    ],
)
def test_errors(function, error, message):
    with pytest.raises(error, match=message):
        te.fuse(function)(x, 2.0)


def test_an_in_place_op_is_checked_at_each_call():
    fused = te.fuse(lambda a, b: (a * 2).add_(b))
    assert fused(torch.ones(3, 2), torch.ones(1, 2)).shape == (3, 2)
    with pytest.raises(
        RuntimeError, match=r"add_, the shapes \[1, 2\] and \[3, 2\] would broadcast to more"
    ):
        fused(torch.ones(1, 2), torch.ones(3, 2))


@pytest.mark.parametrize("handler", [lambda a: a + 1, lambda a: {}["another error"]])
def test_a_refusal_cannot_be_caught_by_the_function(handler):
    def function(a):
        try:
            return a.median()
        except Exception:
            return handler(a)

    with pytest.raises(NotImplementedError, match="median"):
        te.fuse(function)(x)


def test_an_error_of_pytorchs_can_be():
    def function(a):
        with contextlib.suppress(RuntimeError):
            return a.int().mul_(0.5)
        return a * 3

    assert te.fuse(function)(x).equal(x * 3)


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (lambda a: Rounded.apply(a) * 2, "Rounded"),
        (lambda a: Rounded.apply(a * 1) * 2, "Rounded"),
        (lambda a: Rounded.apply(y, a * 1) * a, "Rounded"),
        (lambda a: Reversed.apply(a * 2), "Reversed"),
    ],
)
def test_an_autograd_function_is_refused_by_name_where_a_gradient_is_needed(function, name):
    fused, a = te.fuse(function), x.clone().requires_grad_()
    if name == "Rounded":
        assert fused(x).equal(function(x))
        with torch.no_grad():
            assert fused(a).equal(function(x))
    # One that returns its argument has ended before we see it, and only the source line names it.
    named = "fuse Rounded: an autograd.Function" if name == "Rounded" else "(?s)Function.*Reversed"
    with pytest.raises(NotImplementedError, match=named):
        fused(a)
    with pytest.raises((NotImplementedError, RuntimeError)):
        torch.func.grad(lambda b: fused(b).sum())(x)


class Doubling(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        return super().__torch_function__(func, types, args, kwargs)


class Saturating(torch.Tensor):
    def __add__(self, other):
        return torch.add(self, other).clamp(max=1)


@pytest.mark.parametrize("kind", [Doubling, Saturating])
def test_a_subclass_with_behaviour_of_its_own(kind):
    fused = te.fuse(lambda a: a * 2 + 1)
    fused(x)
    with pytest.raises(NotImplementedError, match=f"a {kind.__name__}: .* has its own __"):
        fused(x.as_subclass(kind))


def test_a_write_that_the_trace_cannot_see():
    def function(a):
        hidden = a * 2
        with torch._C.DisableTorchFunction():
            a.zero_()
        return hidden

    with pytest.raises(NotImplementedError, match="has changed a tensor in place"):
        te.fuse(function)(x.clone())


def test_an_interrupt_at_any_point_leaves_pytorch_as_it_was():
    def function(a):
        return F.gelu(1 - a) if str(1) else a  # str keeps it from being proved pure

    def interrupt_at(count):
        def watch(frame, event, _):
            nonlocal count
            count -= event == "call" and torch._C._len_torch_function_stack() + depth() > 0
            if count == 0:
                raise KeyboardInterrupt

        return watch

    def depth():
        frame = sys._getframe()
        while frame and frame.f_code is not function.__code__:
            frame = frame.f_back
        return frame is not None

    fused, interrupted = te.fuse(function), 0
    fused(x)
    for count in range(1, 200):
        sys.settrace(interrupt_at(count))
        try:
            fused(x)
        except KeyboardInterrupt:
            interrupted += 1
        finally:
            sys.settrace(None)
        assert x.sum() == 0.25
        assert fused(x).equal(te.gelu(1 - x))
    assert interrupted > 10
    assert torch._C._len_torch_function_stack() == 0

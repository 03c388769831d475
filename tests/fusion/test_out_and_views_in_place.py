"""`out=`, in-place views, and other calls whose meaning depends on their place in a function."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import torch_elemwise as te
from tests.support.checks import runs_python
from tests.support.fallbacks import assert_like_eager
from tests.support.graphs import Of, passes_of

X, Y = torch.randn(2, 4, 6, generator=torch.Generator().manual_seed(0))


def function_of(body):
    scope = {"torch": torch, "F": F, "te": te}
    exec(f"def function(a, b):\n    {body}", scope)
    return scope["function"]


def compiled(function):
    fused = te.fuse(function)
    return torch.compile(lambda a, b: fused(a, b), backend="aot_eager", fullgraph=True)


WITH_OUT = [
    "return torch.add(a * 2, b, alpha=3, out=b)",
    "return torch.mul(a, b, out=a * 2) + torch.sin(a, out=torch.empty_like(a))",
    "torch.maximum(b[0], a[1] + 1, out=b[0]); return b * 2",
    "torch.sum(a.exp(), 0, out=b[1])",
    "torch.cat([a[:1] * 2, a[1:]], out=b)",
    "return torch.max(a * 2, 1, out=(b[:, 0], a[:, 0].long())).indices",
    "return te.silu(a + 1, out=b)",
]


@pytest.mark.parametrize(
    "body",
    [
        *WITH_OUT,
        "return torch.gt(a, 0, out=b), torch.add(a.half(), 1, out=a.double())",
        "return torch.neg(a.t() * 2, out=torch.empty(0))",
    ],
)
def test_out(body):
    function = function_of(body)
    assert_like_eager(te.fuse(function), function, X, Y)


@pytest.mark.parametrize("body", WITH_OUT[::3])
def test_out_in_graphs(body):
    function = function_of(body)
    exported = torch.export.export(Of(te.fuse(function)), (X.clone(), Y.clone())).module()
    for way in (compiled(function), exported):
        assert_like_eager(way, function, X, Y, calls=1)


def test_out_takes_one_pass_and_no_python():
    function = function_of(WITH_OUT[0])
    fused, b = te.fuse(function), Y.clone()
    assert fused(X, b) is b
    assert passes_of(fused, X, b) == (1,)
    assert not runs_python(function, lambda: fused(X, b))


@pytest.mark.parametrize(
    ("body", "needs_gradient", "message"),
    [
        ("torch.add(a, 1, out=b)", True, "automatic differentiation"),
        ("return torch.add(b, 1, out=a * 2)", True, "automatic differentiation"),
        ("torch.add(a, 1, out=b.long())", False, "can't be cast"),
        ("te.add(a, 1, out=b.double())", False, "dtype"),
    ],
)
def test_out_raises_where_eager_does(body, needs_gradient, message):
    function, a, b = function_of(body), X.clone().requires_grad_(needs_gradient), Y.clone()
    for way in (function, te.fuse(function)):
        with pytest.raises((RuntimeError, TypeError), match=message):
            way(a, b)
    assert b.equal(Y)


VIEWS_IN_PLACE = [
    "h = a * 2; h.unsqueeze_(0); return h + h.dim(), h",
    "h = a * 2; v = h[1:]; h.t_(); v += 1; return h * b.t(), v",
    "h = (a * b)[:1]; h.squeeze_().unsqueeze_(1).transpose_(0, 1); return h.softmax(1)",
]


@pytest.mark.parametrize(
    "body",
    [
        *VIEWS_IN_PLACE,
        "b.unsqueeze_(1); return a * b",
        "h = a * 2; v = h.contiguous(); h.t_(); return v + 1, h.contiguous().unsqueeze_(0)",
        "h = a + b; b.t_(); return h.t() + b, b, b.shape[0]",
        "b.mul_(2); b.swapdims_(0, 1)[0].add_(1); b.unsqueeze_(0); return b + a.t()",
    ],
)
@pytest.mark.parametrize("needs_gradient", [False, True])
def test_views_in_place(body, needs_gradient):
    function = function_of(body)
    assert_like_eager(te.fuse(function), function, X.clone().requires_grad_(needs_gradient), Y)


@pytest.mark.parametrize("body", VIEWS_IN_PLACE[::2])
def test_views_in_place_in_graphs(body):
    function = function_of(body)
    exported = torch.export.export(Of(te.fuse(function)), (X, Y)).module()
    assert_like_eager(exported, function, X, Y, calls=1)
    if torch.__version__ >= "2.14" or "dim()" not in body:  # Dynamo 2.11 keeps the former rank
        assert_like_eager(compiled(function), function, X, Y, calls=1)


def test_a_reshaped_argument_is_returned_itself():
    a = X.clone()
    assert te.fuse(lambda a: a.add_(1).t_())(a) is a
    assert a.equal(X.t() + 1)


@pytest.mark.parametrize("way", [te.fuse, compiled])
@pytest.mark.parametrize("is_on_outside", [False, True])
def test_a_product_keeps_the_autocast_of_its_place(way, is_on_outside):
    def function(a, b):
        with torch.autocast("cpu", enabled=not is_on_outside):
            inner = (a * 2) @ b.t()
        return inner + 1, a @ b.t()

    with torch.autocast("cpu", enabled=is_on_outside):
        found, expected = way(function)(X, Y), function(X, Y)
    torch.testing.assert_close(found, expected, rtol=0.02, atol=0.1)


def test_an_index_and_named_results_under_dynamo():
    function = function_of("return a[(b[0] > 0).long(), 1:] * 2, a.cummax(0).values")
    assert_like_eager(compiled(function), function, X, Y, calls=1)


def test_a_tensor_that_numpy_shares_is_read_twice_under_export():
    table = torch.from_numpy(np.ones(6, dtype=np.float32))
    fused = te.fuse(lambda a: a * table + table)
    assert torch.export.export(Of(fused), (X,)).module()(X).equal(X + 1)

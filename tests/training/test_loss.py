"""te.linear_cross_entropy gives what its plain formula gives."""

import itertools
import pickle

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import torch_elemwise as te
from tests.support.checks import INF, NAN, short_name
from tests.support.linear_losses import (
    assert_as_accurate,
    assert_as_plain,
    head,
    outcome,
    plain,
    small_parts,
)
from torch_elemwise._runtime import processor
from torch_elemwise._spellings.pointwise import direct

REDUCTIONS = ["mean", "sum", "none"]
on_each_reduction = pytest.mark.parametrize("reduction", REDUCTIONS)


@pytest.fixture(autouse=True)
def _in_small_parts():
    with small_parts():
        yield


@pytest.fixture(params=["native", "widened"])
def products(request, monkeypatch):
    monkeypatch.setattr(
        processor, "is_slow_in", lambda dtype: request.param == "widened" and dtype.itemsize == 2
    )
    return request.param


@settings(max_examples=120)
@given(data=st.data())
def test_any_options_in_float64(data):
    def choose(*values):
        return data.draw(st.sampled_from(values))

    torch.manual_seed(data.draw(st.integers(0, 99)))
    batch, classes = choose((37,), (3, 11), (2, 3, 6), (1,), (), (0,), (4, 0)), choose(70, 33, 1)
    x, matrix, bias, target = head(
        batch, choose(9, 1, 0), classes, torch.float64, ignored=choose(0.3, 0, 1)
    )
    ignore_index = choose(-100, 0, classes)
    target[target == -100] = ignore_index
    assert_as_plain(
        x.requires_grad_(choose(True, False)),
        matrix.requires_grad_(choose(True, False)),
        choose(bias, bias.detach(), None),
        target,
        weight=choose(None, torch.rand(classes, dtype=torch.float64)),
        reduction=choose(*REDUCTIONS),
        ignore_index=ignore_index,
        label_smoothing=choose(0.0, 0.2, 1.0),
        softcap=choose(None, 1.5),
    )


@on_each_reduction
def test_any_strides(reduction):
    x, matrix, bias, target = head((5, 9))
    x, target = x.transpose(0, 1)[:-1], target.t()[1:]
    transposed = matrix.t().contiguous().t()
    for layout in (transposed, matrix.repeat(2, 2)[::2, ::2], matrix[:1].expand_as(matrix)):
        assert_as_plain(x, layout, bias.repeat(2)[::2], target, reduction=reduction)
    _, of_matrix = outcome(te.linear_cross_entropy, x.detach(), transposed, None, target)
    assert of_matrix.stride() == transposed.stride()


def test_targets_in_uint8():
    x, matrix, bias, target = head(classes=200, ignored=0)
    target[3] = 256 - 100
    assert_as_plain(x, matrix, bias, target.byte())


@on_each_reduction
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_special_values(reduction, smoothing):
    options = {"reduction": reduction, "label_smoothing": smoothing}
    x, matrix, bias, target = head()
    target[:2] = torch.tensor([-100, 40])
    masked = bias.masked_fill(torch.arange(75) % 40 < 35, -INF)  # a whole block, and the target 40
    assert_as_plain(x, matrix, masked, target, **options)
    assert_as_plain(x, matrix, masked, target, softcap=4.0, **options)
    for row, value in itertools.product((0, 1), (NAN, INF)):
        spoiled = x.index_put((torch.tensor(row), torch.tensor(2)), torch.tensor(value))
        assert_as_plain(spoiled, matrix, bias, target, **options)
    assert_as_plain(x, matrix, bias, target, weight=torch.zeros(75), **options)
    assert_as_plain(x, matrix, bias, torch.full_like(target, -100), seed=NAN, **options)


def test_an_ignored_row_takes_no_gradient():
    x, matrix, bias, target = head()
    seed = torch.where(target == -100, INF, 1.0)
    assert_as_plain(x, matrix, bias, target, seed=seed, reduction="none")


@on_each_reduction
def test_huge_logits(reduction):
    x, matrix, bias, target = head(dtype=torch.float64)
    assert_as_plain(x, matrix, bias + 1e6, target, reduction=reduction)
    assert_as_plain(x * 1e4, matrix, bias, target, reduction=reduction)


@pytest.mark.parametrize("is_autocast", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=short_name)
def test_halves_are_as_accurate_as_the_plain_formula(dtype, is_autocast, products):
    stored, autocast = (torch.float32, dtype) if is_autocast else (dtype, None)
    x, matrix, bias, target = head((600,), 32, 150, stored)
    assert_as_accurate(x, matrix, bias, target, autocast)
    assert_as_accurate(x.to(dtype), matrix.detach(), bias, target, autocast)
    options = {"weight": torch.rand(150), "label_smoothing": 0.1, "softcap": 5.0}
    assert_as_accurate(x, matrix, bias, target, autocast, reduction="none", **options)


def test_a_confident_model_in_bfloat16(products):
    _, matrix, bias, target = head((300,), 64, 150, torch.bfloat16, ignored=0)
    assert_as_accurate((3 * matrix[target]).detach().requires_grad_(), matrix, bias, target)


@pytest.mark.parametrize("is_autocast", [False, True])
def test_a_scaled_loss_does_not_underflow_in_float16(is_autocast):
    stored, autocast = (torch.float32, torch.float16) if is_autocast else (torch.float16, None)
    x, matrix, bias, target = head((300,), dtype=stored)
    options = {"seed": 2.0**20, "weight": torch.full((75,), 1e-7), "reduction": "sum"}
    assert_as_accurate(x, matrix, bias, target, autocast, **options)


def test_autocast_leaves_float64_alone():
    assert_as_plain(*head(dtype=torch.float64), autocast=torch.bfloat16)


def test_a_backward_pass_under_autocast():
    x, matrix, _, target = head()
    ours, theirs = (
        f(x, matrix, target, reduction="none") for f in (te.linear_cross_entropy, plain)
    )
    expected = torch.autograd.grad(theirs.sum(), (x, matrix))
    with torch.autocast("cpu"):
        torch.testing.assert_close(torch.autograd.grad(ours.sum(), (x, matrix)), expected)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@on_each_reduction
def test_the_route_through_onednn(reduction, monkeypatch):
    monkeypatch.setattr(processor, "prefers_onednn", lambda: True)
    arguments = head((320,), 256, 640, ignored=0)
    with small_parts(160, 320), torch.profiler.profile() as profile:
        assert_as_accurate(*arguments, reduction=reduction, slack=2)
    assert any(x.name == "_elemwise::multiply_by_onednn" for x in profile.events())


@on_each_reduction
def test_a_retained_graph_and_writes_to_the_results(reduction):
    x, matrix, bias, target = head()
    found = []
    for function in (te.linear_cross_entropy, plain):
        loss = function(x, matrix, target, linear_bias=bias, reduction=reduction)
        loss /= 2
        for factor, retains in ((2, True), (3, True), (5, False)):
            (loss.sum() * factor).backward(retain_graph=retains)
        found.append([y.grad for y in (x, matrix, bias)])
        x.grad = matrix.grad = bias.grad = None
        with pytest.raises(RuntimeError, match="a second time"):
            loss.sum().backward()
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("position", range(5))
def test_a_write_before_the_backward_pass_raises(position):
    x, matrix, bias, target = tensors = head()
    weight = torch.ones(75)
    loss = te.linear_cross_entropy(x, matrix, target, linear_bias=bias, weight=weight)
    (*tensors, weight)[position].detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_higher_derivatives_raise(reduction):
    x, matrix, bias, target = head()
    scale = torch.ones((), requires_grad=True)
    loss = te.linear_cross_entropy(x, matrix, target, linear_bias=bias, reduction=reduction)
    firsts = torch.autograd.grad(loss.sum() * scale, (x, matrix, bias), create_graph=True)
    expected = outcome(plain, x, matrix, bias, target, 1.0, reduction=reduction)[1:]
    torch.testing.assert_close(firsts, expected)
    for first, leaf in itertools.product(firsts, (x, matrix, bias, scale)):
        with pytest.raises(NotImplementedError, match="higher derivatives"):
            torch.autograd.grad(first.square().sum(), leaf, allow_unused=True)


def test_the_first_fused_clamp_may_be_in_a_backward_pass():
    direct._share_at_a_tie.cache_clear()
    x = torch.ones(2, requires_grad=True)
    y = x * 3
    y.register_hook(te.fuse(lambda gradient: gradient.clamp(max=0.5)))
    assert torch.autograd.grad(y.sum(), x)[0].tolist() == [1.5, 1.5]
    assert direct._share_at_a_tie.cache_info().misses


def test_transforms():
    x, matrix, _, target = (y.detach() for y in head())

    def loss(x, matrix=matrix, function=te.linear_cross_entropy):
        return function(x, matrix, target)

    gradient = torch.func.grad(loss, (0, 1))
    torch.testing.assert_close(gradient(x, matrix), gradient(x, matrix, plain))
    with pytest.raises(NotImplementedError, match="higher derivatives"):
        torch.func.grad(lambda x: torch.func.grad(loss)(x).sum())(x)
    with pytest.raises(NotImplementedError, match="does not support vmap"):
        torch.vmap(loss)(x[None])
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(loss, (x,), (x,))
    with torch.autograd.forward_ad.dual_level():
        assert loss(x).isfinite()
        with pytest.raises(NotImplementedError, match="forward-mode"):
            loss(torch.autograd.forward_ad.make_dual(x, x))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(mode):
    x, matrix, _, target = head()
    weight = torch.rand(75, requires_grad=True)
    with mode():
        loss = te.linear_cross_entropy(x, matrix, target, weight=weight)
        torch.testing.assert_close(loss, plain(x, matrix, target, weight=weight))
    assert not loss.requires_grad


@on_each_reduction
def test_disabled(reduction):
    with te.disabled():
        assert_as_plain(*head(), reduction=reduction, softcap=3.0, label_smoothing=0.1)
        assert_as_accurate(*head((300,), dtype=torch.bfloat16), reduction=reduction)


@pytest.mark.parametrize("value", [75, -1, -99, 2**32])
def test_a_class_out_of_range_raises(value):
    x, matrix, _, target = head()
    target[-1] = value
    with pytest.raises(IndexError, match=f"target {value} is out of bounds for 75 classes"):
        te.linear_cross_entropy(x, matrix, target)


ONES = torch.ones(4, 3)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"softcap": 0}, ValueError, "softcap must be positive"),
        ({"softcap": INF}, ValueError, "softcap must be positive"),
        ({"softcap": NAN}, ValueError, "softcap must be positive"),
        ({"softcap": torch.ones(())}, TypeError, "softcap must be a number or None"),
        ({"reduction": "avg"}, ValueError, "reduction is 'avg'"),
        ({"label_smoothing": 1.5}, RuntimeError, "between 0.0 and 1.0"),
        ({"label_smoothing": -0.1}, RuntimeError, "between 0.0 and 1.0"),
        ({"ignore_index": 1.0}, TypeError, "ignore_index must be an int"),
        ({"target": [0, 1]}, TypeError, "target must be a tensor, not list"),
        ({"target": torch.ones(2, 4)}, RuntimeError, "must be class indices"),
        ({"target": torch.ones(2).int()}, RuntimeError, "target is torch.int32"),
        ({"target": torch.ones(2, 1).long()}, RuntimeError, r"shape \[2, 1\], not \[2\]"),
        ({"input": torch.ones(())}, RuntimeError, "input has no dimensions"),
        ({"input": ONES[:2].long()}, RuntimeError, "input is torch.int64"),
        ({"input": ONES[:2].to_sparse()}, NotImplementedError, "must be a dense tensor"),
        ({"linear_weight": ONES.t()}, RuntimeError, r"shape \[3, 4\], not \[3, 3\]"),
        ({"linear_weight": ONES[0]}, RuntimeError, "must have 2 dimensions"),
        ({"linear_weight": ONES[:0]}, RuntimeError, "has no classes"),
        ({"linear_weight": ONES.half()}, RuntimeError, "float16, but must be torch.float32"),
        ({"linear_weight": ONES.to("meta")}, RuntimeError, "is on meta, but input on cpu"),
        ({"linear_bias": torch.ones(1)}, RuntimeError, r"linear_bias has the shape \[1\]"),
        ({"linear_bias": torch.ones(4).double()}, RuntimeError, "linear_bias is torch.float64"),
        ({"weight": torch.ones(3)}, RuntimeError, r"weight has the shape \[3\], not \[4\]"),
        ({"weight": torch.ones(4).double()}, RuntimeError, "weight is torch.float64"),
        ({"weight": torch.ones(4, requires_grad=True)}, RuntimeError, "not differentiable"),
    ],
)
def test_bad_arguments(change, error, message):
    good = {"input": ONES[:2], "linear_weight": ONES, "target": torch.tensor([0, 1])}
    with pytest.raises(error, match=f"te.linear_cross_entropy.*{message}"):
        te.linear_cross_entropy(**good | change)


def test_meta_tensors():
    arguments = head((3, 5), dtype=torch.bfloat16, device="meta")
    found = outcome(te.linear_cross_entropy, *arguments, reduction="none")
    expected = [((3, 5), torch.float32), *[(y.shape, y.dtype) for y in arguments[:3]]]
    assert [(y.shape, y.dtype) for y in found] == expected


def test_the_function_can_be_pickled():
    stored = pickle.dumps(te.linear_cross_entropy)
    assert pickle.loads(stored) is te.linear_cross_entropy
    assert b"_training" not in stored


def test_gradients_that_are_wanted_outside_a_transform():
    def gradients(loss):
        x, matrix, target = torch.ones(9, 8).cumsum(1).sin(), torch.eye(20, 8), torch.arange(9)
        nested = torch.func.grad(lambda w: torch.func.grad_and_value(loss)(x, w, target)[1])(matrix)
        value = torch.func.grad_and_value(loss)(x, matrix.requires_grad_(), target)[1]
        return nested, torch.autograd.grad(value, matrix)

    expected = gradients(lambda x, w, target: F.cross_entropy(F.linear(x, w), target))
    torch.testing.assert_close(gradients(te.linear_cross_entropy), expected)

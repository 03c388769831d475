"""Derivatives, in both modes and to higher orders."""

import contextlib
import math

import pytest
import torch
import torch.nn.functional as F
from torch import func
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.utils.checkpoint import checkpoint

import torch_elemwise as te
from tests.support.checks import INF, assert_same_bits, short_name
from tests.support.differentiable import DIFFERENTIABLE, smooth_inputs
from tests.support.fuse_graphs import HALVES

f64 = torch.float64


class Observer(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


@pytest.fixture(autouse=True, params=["short cut", "dispatcher"])
def route(request):
    """Plain calls are recorded in C++, and all others in Python."""
    with Observer() if request.param == "dispatcher" else contextlib.nullcontext():
        yield


def check_derivatives(function, inputs):
    assert gradcheck(
        function,
        inputs,
        check_forward_ad=True,
        check_batched_grad=True,
        check_batched_forward_grad=True,
    )
    assert gradgradcheck(function, inputs, check_fwd_over_rev=True, check_batched_grad=True)


def gradients(function, *inputs, upstream=None):
    inputs = [x.detach().requires_grad_() for x in inputs]
    result = function(*inputs)
    return torch.autograd.grad(
        result, inputs, torch.ones_like(result) if upstream is None else upstream
    )


def values(*numbers, dtype=f64):
    return torch.tensor(numbers, dtype=dtype)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_every_op_against_finite_differences(name):
    inputs = smooth_inputs(name)
    check_derivatives(getattr(te, name), inputs)
    for position in range(name == "where", len(inputs) if len(inputs) > 1 else 0):
        with_number = [1.3 if i == position else x for i, x in enumerate(inputs)]
        check_derivatives(getattr(te, name), with_number)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: te.tril(x, -1, fill=3),
        lambda x: te.triu(x, torch.tensor([1, -1])),
        lambda x: torch.ops.elemwise.trilu.default(x, upper=False),
        lambda x: te.clamp(x, max=x[0] * 0.9),
        lambda x: te.clamp(x, 0.1),
        lambda x: te.clamp(x, x[0] + 0.1, x[1] - 0.1),
        lambda x: te.cast(x, f64),
        lambda x: te.mul(x, x),
        lambda x: te.mul(x, torch.arange(3)),
        lambda x: te.pow(x, 3),
        lambda x: te.add(x[0, 0, 0], x[1]),
    ],
)
def test_other_forms(function):
    torch.manual_seed(0)
    check_derivatives(function, [torch.randn(2, 3, 3, dtype=f64, requires_grad=True)])


def several_outputs(x, scale, shift, power):
    gain = torch.rsqrt(scale * scale + 1)
    y = F.gelu(x * gain) ** power + shift
    return y, gain, torch.where(x > 0, y, x.floor()), shift, gain * shift, (y > 0).double()


def test_a_fused_function_with_outputs_of_several_shapes():
    torch.manual_seed(0)
    inputs = [torch.randn(shape, dtype=f64, requires_grad=True) for shape in [(2, 3), (2, 1), (3,)]]
    check_derivatives(te.fuse(several_outputs), [*inputs, 2])


def test_a_backward_pass_that_is_past_the_limits_of_one_program():
    def widest(*inputs):
        totals = list(inputs[:8])
        for step in range(256):
            totals[step % 8] = te.mul_add(te.sin(totals[step % 8]), inputs[step * 5 % 16], 0.5)
        return totals

    torch.manual_seed(0)
    inputs = [torch.rand(3, dtype=f64, requires_grad=True) for _ in range(16)]
    upstream = [torch.randn(3, dtype=f64) for _ in range(8)]
    found, expected = (
        torch.autograd.grad(f(*inputs), inputs, upstream) for f in (te.fuse(widest), widest)
    )
    torch.testing.assert_close(found, expected)
    tangents = tuple(torch.randn_like(x) for x in inputs)
    torch.testing.assert_close(
        *(func.jvp(f, tuple(inputs), tangents) for f in (te.fuse(widest), widest))
    )


@pytest.mark.parametrize(
    ("function", "inputs", "expected"),
    [
        (te.relu, [[0, -0.0]], [[0, 0]]),
        (te.abs, [[0, -2]], [[0, -1]]),
        (te.minimum, [[1, 1], [1, 2]], [[0.5, 1], [0.5, 0]]),
        (te.maximum, [[1, 1], [1, 2]], [[0.5, 0], [0.5, 1]]),
        (te.clamp, [[0, 6, 7], [0, 0, 0], [6, 6, 6]], [[1, 1, 0], [0, 0, 0], [0, 0, 1]]),
        (te.floor_divide, [[7], [2]], [[0], [0]]),
        (te.round, [[0.5]], [[0]]),
        (te.pow, [[0, 0, 0, math.nan], [0, 0.5, 2, 0]], [[0, INF, 0, 0], [0, 0, 0, math.nan]]),
        (lambda x: te.pow(x, 0), [[0, INF]], [[0, 0]]),
        (lambda y: te.pow(0, y), [[0, 2, -1]], [[0, 0, -INF]]),
        *[
            (f, [[-INF, INF, 1e200]], [[0, 1, 1]])
            for f in (te.silu, te.gelu, te.gelu_tanh, te.hardswish)
        ],
        (lambda x: te.where(x > 0, x, 0), [[math.nan, 1]], [[0, 1]]),
    ],
)
def test_corners(function, inputs, expected):
    found = gradients(function, *[values(*x) for x in inputs])
    torch.testing.assert_close(
        found, [values(*x) for x in expected], equal_nan=True, rtol=0, atol=0
    )


@pytest.mark.parametrize("outer", [func.jacrev, func.jacfwd])
@pytest.mark.parametrize("inner", [func.jacrev, func.jacfwd])
def test_second_derivatives_of_pow_at_its_corners(outer, inner):
    def hessian(x, y):
        return outer(inner(lambda pair: te.pow(pair[0], pair[1])))(values(x, y))

    assert hessian(0, 2).tolist() == [[2, 0], [0, 0]]
    assert hessian(0, 3).tolist() == [[0, 0], [0, 0]]
    torch.testing.assert_close(hessian(4, 0), values([0, 0.25], [0.25, math.log(4) ** 2]))
    for exponent in (0, 0.5, 1, 1.5):
        assert not hessian(0, exponent).isnan().any(), exponent


def test_sums_over_broadcast_dimensions_are_rounded_once():
    one, row = values(1, dtype=torch.float16), values(300, -300, dtype=torch.float16)
    found = gradients(te.mul, one, row, upstream=torch.full_like(row, 300))
    assert (found[0].dtype, found[0].item()) == (torch.float16, 0)


@pytest.mark.parametrize("dtype", HALVES, ids=short_name)
@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_half_gradients_are_float32_ones_rounded(name, dtype):
    inputs = [x.detach().to(dtype) for x in smooth_inputs(name)[name == "where" :]]
    function = getattr(te, name) if name != "where" else lambda x, y: te.where(x > 1, x, y)
    upstream = torch.full_like(function(*inputs), 0.3)
    expected = gradients(function, *[x.float() for x in inputs], upstream=upstream.float())
    for found, wide in zip(gradients(function, *inputs, upstream=upstream), expected, strict=True):
        assert_same_bits(found, wide.to(dtype))


def test_mixed_dtypes_and_an_expanded_upstream_gradient():
    x = torch.randn(70, 3).half().requires_grad_()
    scale = torch.tensor(131072.0, dtype=f64, requires_grad=True)
    te.cast(te.mul(te.mul(x, 2**-16), scale), f64).sum().backward()
    assert (x.grad.dtype, scale.grad.dtype) == (torch.float16, f64)
    torch.testing.assert_close(scale.grad, te.mul(x, 2**-16).detach().double().sum())


def test_dequantize():
    q, zero_point = torch.tensor([[10, 20], [30, 40]], dtype=torch.int8), torch.tensor([1, 2])
    (found,) = gradients(lambda s: te.dequantize(q, s, zero_point, axis=0), values(0.5, 2))
    assert found.tolist() == [9 + 19, 28 + 38]
    assert gradients(lambda x: te.dequantize(x, 0.25), values(3))[0].item() == 0.25


@pytest.mark.parametrize("rounding", ["half_even", "half_away"])
def test_fake_quantize_is_straight_through_with_lsq_for_the_scale(rounding):
    x = values(-9, -4.6, -4.4, 0.1, 0.25, 2.9, 3.2, 3.3, INF, dtype=torch.float32)

    def fake(x, scale):
        return te.fake_quantize(x, scale, 1, quant_min=-8, quant_max=7, rounding=rounding)

    for function in (fake, te.fuse(fake)):
        of_x, of_scale = gradients(function, x, torch.full_like(x, 0.5))
        assert of_x.tolist() == [0, 1, 1, 1, 1, 1, 1, 0, 0]
        tie = -0.5 if rounding == "half_even" else 0.5
        torch.testing.assert_close(
            of_scale, torch.tensor([-9, 0.2, -0.2, -0.2, tie, 0.2, -0.4, 6, 6])
        )


def test_fake_quantize_per_channel_follows_pytorchs_learnable_op():
    torch.manual_seed(0)
    x, scale, zero_point = torch.randn(4, 5, 6) * 9, torch.rand(5) / 8, torch.arange(5)
    stock = torch._fake_quantize_learnable_per_channel_affine
    expected = gradients(lambda x, s: stock(x, s, zero_point.float(), 1, -128, 127), x, scale)
    found = gradients(lambda x, s: te.fake_quantize(x, s, zero_point, axis=1), x, scale)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-3)


def saved_by(function, *inputs):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        result = function(*inputs)
    names = {x.data_ptr(): name for x, name in zip((result, *inputs), "rxyz", strict=False)}
    return "".join(sorted(names[x.data_ptr()] for x in saved))


def test_only_what_the_derivative_needs_is_saved():
    x, y = torch.rand(3, requires_grad=True), torch.rand(3, requires_grad=True)
    assert saved_by(te.add, x, y) == saved_by(te.floor, x) == saved_by(te.tril, x[None]) == ""
    assert saved_by(te.mul, x, y) == "xy"
    assert saved_by(te.mul, x, y.detach()) == "y"
    assert saved_by(te.sigmoid, x) == saved_by(te.add_relu, x, y) == "r"
    assert saved_by(te.fuse(lambda a, b: a.exp().sigmoid().tanh() * b), x, y) == "xy"
    assert saved_by(te.fuse(lambda a, b: a.exp().tanh() + b), x, y) == "x"


def test_a_changed_input_is_noticed():
    x = torch.rand(3, requires_grad=True) * 1
    result = te.log(x)
    with torch.no_grad():
        te.add(x, 1, out=x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_results_can_be_changed_in_place():
    x = torch.rand(3, requires_grad=True)
    te.add(x, 1).mul_(2).sum().backward()
    assert x.grad.tolist() == [2, 2, 2]
    with forward_ad.dual_level():
        tangent = torch.ones(3)
        result = te.add(forward_ad.make_dual(x.detach(), tangent), 1).mul_(2)
        assert (forward_ad.unpack_dual(result).tangent.tolist(), tangent.tolist()) == (
            [2] * 3,
            [1] * 3,
        )


def test_calls_that_need_no_gradient_record_nothing():
    weight = torch.nn.Parameter(torch.ones(2))
    results = [te.gt(weight, 0), te.cast(weight, torch.int32), te.quantize(weight, 0.1)]
    results += te.fuse(lambda w: (w.int().float(), w > 0))(weight)
    with torch.no_grad():
        results.append(te.add(weight, 1))
    with torch.inference_mode():
        results.append(torch.ops.elemwise.exp.default(weight))
    assert not any(result.requires_grad for result in results)


def test_an_input_of_an_unused_output_gets_no_gradient():
    x, y = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)
    te.fuse(lambda a, b: (a * 2, b * 3))(x, y)[0].sum().backward()
    assert (x.grad.tolist(), y.grad) == ([2, 2], None)


def test_what_has_no_gradient_raises():
    number = torch.tensor(2.0, dtype=f64, requires_grad=True)
    with pytest.raises(NotImplementedError, match="fill is a number, and has no gradient"):
        te.tril(torch.ones(2, 2), fill=number)
    with pytest.raises(NotImplementedError, match="fill is a number, and has no gradient"):
        func.jvp(lambda s: te.tril(torch.ones(2, 2), fill=s), (number,), (number,))
    with pytest.raises(NotImplementedError, match="marks a number"):
        torch.ops.elemwise.mul.default(torch.ones(2), number, weak=2)
    with pytest.raises(NotImplementedError, match="marks a number"):
        func.jvp(lambda s: torch.ops.elemwise.mul.default(s, s, weak=2), (number,), (number,))


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_and_autocast(reentrant):
    gate = te.fuse(lambda a, b: F.silu(a) * b)
    weight = torch.randn(4, 4, requires_grad=True)

    def layer(x):
        return te.tril(te.gelu(gate(x @ weight, x)), fill=1)

    found = []
    for run in (layer, lambda x: checkpoint(layer, x, use_reentrant=reentrant)):
        x = torch.linspace(-2, 2, 16).view(4, 4).requires_grad_()
        with torch.autocast("cpu", dtype=torch.bfloat16):
            run(x).sum().backward()
        found.append(x.grad)
    assert found[0].abs().sum() > 0
    assert_same_bits(*found)


def test_meta_tensors():
    x = torch.empty(2, 3, device="meta", requires_grad=True)
    te.tril(te.mul_add(te.gelu(x), 2, x[0])).sum().backward()
    assert (x.grad.shape, x.grad.device.type) == (x.shape, "meta")


def test_an_observer_may_change_a_scale_before_the_backward_pass():
    x, scale = (
        torch.tensor([1.0, 20.0], requires_grad=True),
        torch.tensor([0.1], requires_grad=True),
    )
    zero_point = torch.zeros(1, dtype=torch.int32)
    expected = torch.autograd.grad(te.fake_quantize(x, scale, zero_point).sum(), (x, scale))
    result = te.fake_quantize(x, scale, zero_point)
    with torch.no_grad():
        scale.mul_(10), zero_point.add_(5)
    assert expected[0].tolist() == [1, 0]
    torch.testing.assert_close(torch.autograd.grad(result.sum(), (x, scale)), expected)


def test_out_refuses_a_tangent():
    x = torch.ones(2)
    with pytest.raises(RuntimeError, match="but one of the arguments has a tangent"):
        torch.func.jvp(lambda a: te.exp(a, out=torch.empty(2)), (x,), (x,))

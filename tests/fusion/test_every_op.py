"""Each pointwise op, activation and loss fuses as PyTorch runs it, or is listed as refused."""

import fnmatch
import inspect
import math

import pytest
import torch
import torch.nn.functional as F

import torch_elemwise as te
from tests.support.checks import short_name
from tests.support.every_op import (
    FUNCTIONAL,
    ORDINARY,
    SPECIAL,
    aten_calls,
    functional_calls,
    operands,
    refused_names,
)

CALLS = [*aten_calls(), *functional_calls()]
REFUSED = {x.name for x in CALLS if any(fnmatch.fnmatch(x.name, p) for p in refused_names())}
FUSED = sorted({x.name for x in CALLS} - REFUSED)
TOLERANCES = {torch.float64: 1e-12, torch.float32: 4e-6, torch.bfloat16: 2**-7}
GRADIENT_TOLERANCE = 1e-6  # some of PyTorch's have float32 constants
# Where PyTorch's formula meets 0 times infinity, or the like, these give the limit.
WITH_LIMITS = {"silu", "gelu", "hardswish", "mish", "ldexp", "soft_margin_loss"}
WITH_LIMITS |= {"binary_cross_entropy_with_logits"}


def calls_of(name):
    return [call for call in CALLS if call.name == name]


def by_pytorch(function, *args):
    try:
        return function(*args)
    except (RuntimeError, TypeError):
        return None


def assert_alike(call, result, expected, inputs, tolerance=0):
    assert (result.dtype, result.shape) == (expected.dtype, expected.shape), call.label
    tolerance = tolerance or TOLERANCES.get(result.dtype, 0)
    wrong = ~torch.isclose(result, expected, tolerance, tolerance, equal_nan=True)
    if call.name.removesuffix("_backward") in WITH_LIMITS:
        wrong &= ~(expected.isnan() | result.isnan() & ~sum(inputs).isfinite())
    if wrong.any():
        at = tuple(wrong.nonzero()[0].tolist())
        given = [x[at].item() for x in inputs if x.shape == wrong.shape]
        pytest.fail(f"{call.label} of {given} gave {result[at]}, not {expected[at]}: {wrong.sum()}")


def test_the_walk_finds_them():
    assert len(FUSED) > 150
    assert {"mish", "huber_loss", "kl_div", "prelu", "softmin"} <= set(FUNCTIONAL)


@pytest.mark.parametrize(
    "dtype", [*TOLERANCES, torch.int32, torch.uint8, torch.bool], ids=short_name
)
@pytest.mark.parametrize("name", FUSED)
def test_values_and_gradients(name, dtype):
    accepted = 0
    for call in calls_of(name):
        inputs = operands(call, dtype)
        if name in ("div", "floor_divide", "remainder", "fmod") and not dtype.is_floating_point:
            inputs = [torch.where(x == 0, 1, x).to(dtype) for x in inputs]
        if (expected := by_pytorch(call.function, *inputs)) is None:
            continue
        accepted += 1
        fused = te.fuse(call.function)
        if (
            ("loss" in name or name == "kl_div")
            and "gaussian" not in name
            and not dtype.is_floating_point
        ):
            with pytest.raises(NotImplementedError, match="not a float"):
                fused(*inputs)
            continue
        result = fused(*inputs)
        assert result.squeeze().stride() == expected.squeeze().stride(), call.label
        if dtype == torch.bfloat16:  # PyTorch's own steps may round
            wide = [x.float() if x.is_floating_point() else x for x in inputs]
            expected = call.function(*wide).to(expected.dtype)
        is_rough = name == "hardsigmoid_backward" and dtype == torch.float64
        assert_alike(call, result, expected, inputs, GRADIENT_TOLERANCE * is_rough)
        # PyTorch does not record a logical op that is done in place.
        if dtype != torch.float64 or name.startswith("logical"):
            continue
        for leaf in (x for x in inputs if x.is_floating_point()):
            leaf.requires_grad_()
            expected, seed = by_pytorch(call.function, *inputs), torch.full_like(result, 1.5)
            gradient = by_pytorch(torch.autograd.grad, expected, leaf, seed)
            if expected is not None and not expected.requires_grad:
                assert not fused(*inputs).requires_grad, call.label
            if gradient is not None:
                (ours,) = torch.autograd.grad(fused(*inputs), leaf, seed)
                # Outside a function's domain, and at a pole, either may have no number.
                is_defined = expected.isfinite() if expected.shape == leaf.shape else True
                is_defined &= ~gradient[0].isnan()
                ours = torch.where(is_defined, ours, gradient[0])
                assert_alike(call, ours, gradient[0], inputs, GRADIENT_TOLERANCE)
            leaf.requires_grad_(False)
    assert (
        accepted or dtype != torch.float64 or "shift" in name or "bitwise" in name or "__" in name
    )


@pytest.mark.parametrize("name", FUSED)
def test_special_values(name):
    for call in calls_of(name):
        inputs = operands(call, torch.float32, [*ORDINARY[::3], *SPECIAL])
        if (expected := by_pytorch(call.function, *inputs)) is not None:
            assert_alike(call, te.fuse(call.function)(*inputs), expected, inputs)


@pytest.mark.parametrize("name", FUSED)
def test_a_sum_after_it_leaves_the_gradients_as_they_are(name):
    for call in calls_of(name):
        inputs = operands(call, torch.float64, [*ORDINARY[::3], 0, 1, -1, math.inf])
        leaves = [x.requires_grad_() for x in inputs if x.is_floating_point()]
        if by_pytorch(call.function, *inputs) is None:
            continue
        if not (alone := te.fuse(call.function)(*inputs)).requires_grad:
            continue
        summed = te.fuse(lambda *given, call=call: call.function(*given).sum(-1))(*inputs)
        found = [
            torch.autograd.grad(x.sum(), leaves, materialize_grads=True) for x in (summed, alone)
        ]
        torch.testing.assert_close(*found, equal_nan=True, msg=lambda x, call=call: call.label + x)


@pytest.mark.parametrize("bounds", [(-1, 300), (-1, None), (2, 256), (None, -1), (-1000, 7)])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8], ids=short_name)
def test_bounds_outside_an_integer_dtype(dtype, bounds):
    x = torch.arange(256).to(dtype)
    for function in (torch.clamp, F.hardtanh):
        if (expected := by_pytorch(function, x, *bounds)) is None:
            continue
        fused = te.fuse(lambda x, function=function: function(x, *bounds))
        if torch.__version__ >= "2.16":
            assert torch.equal(fused(x), expected)
        elif (result := by_pytorch(fused, x)) is not None:  # PyTorch wraps the bound
            assert torch.equal(result, expected)


@pytest.mark.parametrize("name", sorted(REFUSED))
def test_what_the_manual_lists_is_refused(name):
    call = calls_of(name)[0]
    function, inputs = call.function, operands(call, torch.float32)
    if name in FUNCTIONAL:  # it is refused before its other arguments are looked at
        parameters = inspect.signature(getattr(F, name)).parameters.values()
        function, inputs = getattr(F, name), [inputs[0] for x in parameters if x.default is x.empty]
    with pytest.raises(NotImplementedError, match=name):
        te.fuse(function)(*inputs)


@pytest.mark.skipif(torch.__version__ < "2.14", reason="the manual names newer ops too")
def test_the_manual_lists_nothing_else():
    assert all(fnmatch.filter(REFUSED, pattern) for pattern in refused_names())

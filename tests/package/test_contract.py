"""Known faults by every route, and promises that only a combination of calls puts to the test."""

import pytest
import torch
from torch.export import Dim

import torch_elemwise as te
import torch_elemwise.onnx
from tests.support.checks import assert_same_bits, short_name
from tests.support.export_cases import known_faults
from tests.support.export_checks import assert_agree
from tests.support.export_models import Lambda, assert_equal
from tests.support.known_faults import CASES, at
from tests.support.onnx_runtime import run
from tests.support.tensorrt_setup import engines_recorded, needs_rtx


@pytest.mark.parametrize(("name", "dtype", "values", "expected"), CASES, ids=str)
def test_known_faults_through_the_dispatcher_and_fused(name, dtype, values, expected):
    tensors = [at([0, 66], value, dtype) for value in values]
    function, op = getattr(te, name), getattr(torch.ops.elemwise, name)
    for result in (
        op.default(*tensors),
        op(tensors[0], *values[1:]),
        te.fuse(function)(*tensors),
        te.fuse(function)(tensors[0], *values[1:]),
        te.fuse(lambda x: function(x, *values[1:]))(tensors[0]),
    ):
        assert_same_bits(result[[0, 66]], torch.full((2,), expected, dtype=dtype))


def test_known_faults_after_decompose():
    # On the CPU, ATen raises for an integer zero divisor as eager does.
    calls = [call for call in known_faults() if call.expected != [0, 0]]
    model = Lambda(lambda *given: [c.function(*x) for c, x in zip(calls, given, strict=True)])
    inputs = tuple(call.inputs for call in calls)
    decomposed = te.decompose(torch.export.export(model, inputs))
    assert_agree(calls, decomposed.module()(*inputs), signed_zeros=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("function", [te.add, te.mul, te.fuse(lambda x, y: te.silu(x) * y)])
def test_an_expanded_upstream_gradient_is_as_if_dense(function, dtype):
    x = torch.linspace(-3, 3, 3 * 67, dtype=dtype).view(3, 67).requires_grad_()
    y = torch.linspace(1, 2, 67, dtype=dtype).requires_grad_()
    upstream = torch.tensor(0.3, dtype=dtype).expand(3, 67)
    expanded, dense = (
        torch.autograd.grad(function(x, y), (x, y), g) for g in (upstream, upstream.contiguous())
    )
    for found, expected in zip(expanded, dense, strict=True):
        assert_same_bits(found, expected)


def test_onnx_runtime_keeps_both_scales_of_values_that_are_quantized_twice(tmp_path):
    def twice(x):
        return (
            te.fake_quantize(te.fake_quantize(x, 2.0), 0.25),
            te.fake_quantize(te.fake_quantize(x, 4.0).clone(), 0.25),
            te.fake_quantize(te.fake_quantize(x, 8.0).view(5, 8).view(40), 0.25),
            te.fake_quantize(te.fake_quantize(x.view(5, 8), 16.0).t().t()[None][0], 0.25),
            te.dequantize(te.requantize(te.quantize(x, 1.0), 1.0, 0, 0.125, 0), 0.125),
        )

    x, path = torch.arange(-20, 20) * 0.25, tmp_path / "model.onnx"
    te.onnx.export(Lambda(twice), (x,), path, verbose=False)
    assert_equal(run(path, [x]), twice(x))


@needs_rtx
def test_tensorrt_negates_integers_without_a_unary_layer(tmp_path):
    x = torch.tensor([-(2**31), -5, 0, 2**31 - 1], dtype=torch.int32)
    with engines_recorded() as networks:
        te.tensorrt.export_engine(Lambda(te.neg), (x,), tmp_path / "model.engine")
        assert "UNARY" not in networks[0].kinds
        assert_equal(networks[0](x), [te.neg(x)])


@needs_rtx
def test_an_engine_is_not_built_for_a_range_without_the_example(tmp_path):
    args = (torch.ones(5000),)
    exported = torch.export.export(Lambda(te.neg), args, dynamic_shapes=(({0: Dim("n")},),))
    with engines_recorded(), pytest.raises(ValueError, match=r"Dim\(name, max="):
        te.tensorrt.export_engine(exported, args, tmp_path / "model.engine")


@pytest.mark.parametrize("dtype", [torch.complex64, torch.uint16, torch.float8_e5m2fnuz], ids=str)
def test_a_fused_cast_names_a_dtype_that_is_not_supported(dtype):
    with pytest.raises(NotImplementedError, match=f"{short_name(dtype)}, which is not supported"):
        te.fuse(lambda x: te.cast(x, dtype))(torch.ones(2))


def test_the_inputs_of_a_fused_call_are_a_list():
    with pytest.raises(TypeError, match="inputs must be a list, not Tensor"):
        torch.ops.elemwise.fused(torch.ones(1, 2), "version 1 inputs x0 t0 = neg(x0) return t0")


def test_an_option_of_a_foreign_type_is_named_in_full():
    with pytest.raises(TypeError, match=r"upper must be bool, not numpy\.bool"):
        te.trilu(torch.ones(2, 2), upper=torch.tensor(True).numpy()[()])

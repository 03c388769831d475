"""The quantized ops' routes and errors."""

import pickle

import pytest
import torch

import torch_elemwise as te
from tests.support.checks import INF, NAN

x = torch.ones(2, 3)
q = torch.ones(2, 3, dtype=torch.int8)


def test_dispatcher_route_and_schema_defaults():
    ops, scale = torch.ops.elemwise, torch.tensor([0.5, 0.25])
    arguments = (q, scale, 1, 3, 0.5, 0, 0.5, 2)
    options = {"axis": 0, "out_dtype": torch.uint8, "quant_max": 4, "rounding": "half_away"}
    expected = te.qadd(*arguments, **options)
    with torch.device("cpu"):  # any active mode sends calls through the dispatcher
        assert torch.equal(ops.qadd(*arguments, **options), expected)
        assert torch.equal(te.qadd(*arguments, **options, out=torch.empty_like(expected)), expected)
    assert torch.equal(ops.quantize.default(x, scale[0]), q * 2)
    assert torch.equal(ops.dequantize.default(q, scale[0]), x / 2)


def test_generated_functions_pickle():
    assert pickle.loads(pickle.dumps(te.qgelu)) is te.qgelu


@pytest.mark.parametrize("box", [float, lambda value: torch.tensor(value, dtype=torch.float64)])
@pytest.mark.parametrize("scale", [0.0, -1.0, INF, NAN, 1e-40, 1e39])
def test_bad_scale(scale, box):
    with pytest.raises(RuntimeError, match=r"elemwise.quantize: scale is .*positive and finite"):
        te.quantize(x, box(scale))
    with pytest.raises(RuntimeError, match=r"elemwise.qadd: y_scale is"):
        te.qadd(q, 1, 0, q, box(scale), 0, 1, 0)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: te.quantize(x, 1, 128),
            RuntimeError,
            "zero_point is 128, which lies outside int8",
        ),
        (lambda: te.quantize(x, 1, torch.tensor(-1), torch.uint8), RuntimeError, "outside uint8"),
        (lambda: te.qrelu(q, 1, 0, 1, 200), RuntimeError, "out_zero_point is 200"),
        (lambda: te.qrelu(x, 1, 1, 1, 0, out_dtype=torch.int8), RuntimeError, "must be 0"),
        (lambda: te.quantize(x, 1, 0.0), TypeError, "zero_point must be an integer"),
        (lambda: te.dequantize(q, 1, torch.zeros(3)), TypeError, "not float32"),
        (lambda: te.qrelu(x, 1, 0, 1, 0), RuntimeError, "out_dtype is required"),
        (lambda: te.qrelu(q, 1, 0, 1, 0, out_dtype=torch.int64), RuntimeError, "out_dtype must be"),
        (lambda: te.qrelu(q.long(), 1, 0, 1, 0), RuntimeError, "x must be int8.*not int64"),
        (lambda: te.qadd(q, 1, 0, 2**31, 1, 0, 1, 0), RuntimeError, "y is 2147483648"),
        (lambda: te.quantize(x, 1, 0, torch.qint8), NotImplementedError, "qint8"),
        (lambda: te.quantize(x, 1, 0, torch.float16), RuntimeError, "dtype must be int8"),
        (lambda: te.dequantize(q, 1, 0, torch.int32), RuntimeError, "must be a float dtype"),
        (lambda: te.fake_quantize(q, 1), RuntimeError, "x must have a float dtype"),
        (lambda: te.quantize(x, 1, quant_min=-129), RuntimeError, "quant_min -129"),
        (lambda: te.quantize(x, 1, quant_min=3, quant_max=2), RuntimeError, "in order"),
        (lambda: te.quantize(x, 1, axis=1.0), TypeError, "axis must be int, not float"),
        (lambda: te.quantize(x, 1, rounding="up"), ValueError, "not 'up'"),
        (lambda: te.quantize(x, torch.ones(3), axis=2), IndexError, "axis is 2"),
        (
            lambda: te.quantize(x, torch.ones(3), axis=0),
            RuntimeError,
            r"\[2, 3\] and scale of shape \[3\]",
        ),
        (lambda: te.quantize(x, torch.ones(2)), RuntimeError, "do not broadcast"),
        (lambda: te.qrelu(q, 1, None, 1, 0), TypeError, "x_zero_point must be"),
    ],
)
def test_bad_call(call, error, message):
    with pytest.raises(error, match=rf"elemwise\.\w+: .*{message}"):
        call()

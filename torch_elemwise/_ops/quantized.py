"""The quantized ops, on plain tensors with a scale and a zero point.

A scale or zero point is a number or a tensor that broadcasts like any operand; with ``axis``, each
1-D one lies along that dimension of the result.
"""

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor

from torch_elemwise._ir.table import OPS
from torch_elemwise._ops.dispatch import call
from torch_elemwise._ops.elementwise import Operand

Rounding = Literal["half_even", "half_away"]


def quantize(
    x: Operand,
    scale: Operand,
    zero_point: Operand = 0,
    dtype: torch.dtype = torch.int8,
    *,
    axis: int | None = None,
    quant_min: int | None = None,
    quant_max: int | None = None,
    rounding: Rounding = "half_even",
    out: Tensor | None = None,
) -> Tensor:
    """``clamp(round(x * (1 / scale)) + zero_point, quant_min, quant_max)`` in ``dtype``.

    The range defaults to that of ``dtype``. Infinity saturates, and NaN gives the zero point.
    """
    return call("quantize", out, x, scale, zero_point, dtype, axis, quant_min, quant_max, rounding)


def dequantize(
    q: Operand,
    scale: Operand,
    zero_point: Operand = 0,
    dtype: torch.dtype = torch.float32,
    *,
    axis: int | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """``scale * (q - zero_point)``, computed in float32 and returned in ``dtype``."""
    return call("dequantize", out, q, scale, zero_point, dtype, axis)


def fake_quantize(
    x: Operand,
    scale: Operand,
    zero_point: Operand = 0,
    quant_dtype: torch.dtype = torch.int8,
    *,
    axis: int | None = None,
    quant_min: int | None = None,
    quant_max: int | None = None,
    rounding: Rounding = "half_even",
    out: Tensor | None = None,
) -> Tensor:
    """``dequantize(quantize(x))`` in one pass, in the dtype of ``x``."""
    options = (axis, quant_min, quant_max, rounding)
    return call("fake_quantize", out, x, scale, zero_point, quant_dtype, *options)


def _with_one_operand(name: str) -> Callable[..., Tensor]:
    def function(
        x: Operand,
        x_scale: Operand,
        x_zero_point: Operand,
        out_scale: Operand,
        out_zero_point: Operand,
        *,
        out_dtype: torch.dtype | None = None,
        axis: int | None = None,
        quant_min: int | None = None,
        quant_max: int | None = None,
        rounding: Rounding = "half_even",
        out: Tensor | None = None,
    ) -> Tensor:
        options = (out_dtype, axis, quant_min, quant_max, rounding)
        return call(name, out, x, x_scale, x_zero_point, out_scale, out_zero_point, *options)

    return function


def _with_two_operands(name: str) -> Callable[..., Tensor]:
    def function(
        x: Operand,
        x_scale: Operand,
        x_zero_point: Operand,
        y: Operand,
        y_scale: Operand,
        y_zero_point: Operand,
        out_scale: Operand,
        out_zero_point: Operand,
        *,
        out_dtype: torch.dtype | None = None,
        axis: int | None = None,
        quant_min: int | None = None,
        quant_max: int | None = None,
        rounding: Rounding = "half_even",
        out: Tensor | None = None,
    ) -> Tensor:
        operands = (x, x_scale, x_zero_point, y, y_scale, y_zero_point, out_scale, out_zero_point)
        return call(name, out, *operands, out_dtype, axis, quant_min, quant_max, rounding)

    return function


def _quantized_form(name: str) -> Callable[..., Tensor]:
    is_binary = any(parameter.name == "y" for parameter in OPS[name].parameters)
    function = _with_two_operands(name) if is_binary else _with_one_operand(name)
    real = "dequantize(x), dequantize(y)" if is_binary else "dequantize(x)"
    if name != "requantize":
        real = f"{name[1:]}({real})"
    function.__name__ = function.__qualname__ = name
    function.__module__ = "torch_elemwise"
    function.__doc__ = (
        f"``quantize({real})`` in one pass, with float32 in between.\n\n"
        "``out_dtype`` defaults to that of the first integer tensor operand."
    )
    return function


# requantize and each qNAME.
QUANTIZED_FORMS = {
    name: _quantized_form(name) for name, op in OPS.items() if op.family == "quantized"
}

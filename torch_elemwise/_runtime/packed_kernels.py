"""The kernels for packed weights that PyTorch keeps for Inductor. None of them is a public API.

Each function here packs a weight for inputs of a shape, and gives a kernel that takes any shape. A
window is a convolution's stride, padding, dilation and groups, and an activation is oneDNN's name
for it with its numbers.
"""

import functools
import math
import platform
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

_ops: Any = torch.ops
Kernel = Callable[..., Tensor]


def has_float_kernels(dtype: torch.dtype) -> bool:
    if not (torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled):
        return False
    if dtype == torch.bfloat16:
        return _ops.mkldnn._is_mkldnn_bf16_supported()
    return dtype == torch.float32 or (
        dtype == torch.float16 and _ops.mkldnn._is_mkldnn_fp16_supported()
    )


def has_int8_kernels() -> bool:
    """Elsewhere oneDNN may take a reference kernel, which is far slower than float32."""
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    return is_x86 and has_float_kernels(torch.float32) and hasattr(_ops.onednn, "qconv_pointwise")


def convolution(
    weight: Tensor, bias: Tensor | None, window: Any, activation: Any, shape: list[int]
) -> Kernel:
    stride, padding, dilation, groups = window
    settings, (name, numbers) = (padding, stride, dilation, groups), activation
    packed = _ops.mkldnn._reorder_convolution_weight(weight, *settings, shape)
    op, after_sum = _ops.mkldnn._convolution_pointwise, None if name == "none" else name

    def kernel(x: Tensor, residual: Tensor | None = None) -> Tensor:
        if residual is None:
            return op.default(x, packed, bias, *settings, name, numbers, "")
        return op.binary(x, residual, packed, bias, *settings, "add", 1.0, after_sum, numbers, "")

    return kernel


def linear(weight: Tensor, bias: Tensor | None, shape: list[int]) -> Kernel:
    rows = math.prod(shape[:-1])
    if weight.dtype == torch.float32 and torch.backends.mkl.is_available():
        packed, op = _ops.mkl._mkl_reorder_linear_weight(weight, rows), _ops.mkl._mkl_linear.default
        return lambda x: op(x, packed, weight, bias, rows)
    packed, op = (
        _ops.mkldnn._reorder_linear_weight(weight, rows),
        _ops.mkldnn._linear_pointwise.default,
    )
    return lambda x: op(x, packed, bias, "none", [], "")


def int8_layer(
    weight: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    window: Any,
    activation: Any,
    shape: list[int],
    given: Sequence[Any],
    result: Sequence[Any] | None,
) -> Kernel:
    """`given` and `result` are each a scale and a zero point. Without a window it is linear."""
    if window is None:
        packed, op = (
            _ops.onednn.qlinear_prepack(weight, shape),
            _ops.onednn.qlinear_pointwise.default,
        )
    else:
        packed = _ops.onednn.qconv_prepack(weight, scales, *given, *window, shape)
        op = _ops.onednn.qconv_pointwise.default
    output = (1.0, 0, torch.float32) if result is None else (*result, None)
    zero_points = torch.zeros(len(scales), dtype=torch.int64, device="cpu")
    rest = packed, scales, zero_points, bias, *(window or ()), *output, *activation, ""
    return lambda x, scale, zero_point: op(x, float(scale), int(zero_point), *rest)


@functools.cache
def int8_sums_saturate() -> bool:
    """Without VNNI, oneDNN adds each two products in 16 bits."""
    weight = torch.full((16, 64), 127, dtype=torch.int8, device="cpu")
    x, scales = (
        torch.full((16, 64), 255, dtype=torch.uint8, device="cpu"),
        torch.ones(16, dtype=torch.float32, device="cpu"),
    )
    kernel = int8_layer(weight, scales, None, None, ("none", []), [16, 64], (1.0, 0), None)
    return bool((kernel(x, 1.0, 0) != 64 * 127 * 255).any())

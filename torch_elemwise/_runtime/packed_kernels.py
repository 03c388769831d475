"""The kernels for packed weights: ours, and the private ones that PyTorch keeps for Inductor.

Each function here packs a weight for inputs of a shape, and gives a kernel that takes other shapes
too. An activation is oneDNN's name for it with its numbers.
"""

import functools
import math
import platform
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_elemwise._runtime import processor
from torch_elemwise._runtime.extension import _C

_ops: Any = torch.ops
Kernel = Callable[..., Tensor]
# Packs a linear layer's weight and bias for a number of rows.
Packing = Callable[[Tensor, Tensor | None, int], Kernel]

_FEWEST_OUTPUTS = 16  # that csrc/torch/convolution.cpp takes
_UNBOUNDED = -math.inf, math.inf
# The multiplications from which a packed weight repays its memory, and a call of oneDNN its 20 us.
_FEWEST_PRODUCTS, _FEWEST_PRODUCTS_FOR_ONEDNN = 1 << 18, 1 << 21
_FEWEST_ROWS_FOR_MKL = 64  # with fewer, and AVX-512, panels are faster


class Window(NamedTuple):
    """The geometry of a convolution or a pool. Each list has a height and a width."""

    size: list[int]
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    groups: int = 1

    def result_size(self, shape: Sequence[int]) -> list[int]:
        """The height and width of the result, for an input of this shape."""
        sides = zip(shape[-2:], *self[:4], strict=True)
        return [
            (n + 2 * pad - (size - 1) * gap - 1) // step + 1 for n, size, step, pad, gap in sides
        ]

    def always_meets(self, shape: Sequence[int]) -> bool:
        """Whether there is a result, and each of its elements reads more than padding."""
        sides = zip(shape[-2:], self.result_size(shape), *self[:4], strict=True)
        return all(
            count > 0
            and all(
                any(0 <= i * step - pad + tap * gap < n for tap in range(size))
                for i in range(count)
            )
            for n, count, size, step, pad, gap in sides
        )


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


def why_unsafe(
    weight: Tensor, window: Window, shape: Sequence[int], packed_for: Sequence[int]
) -> str | None:
    """Why a packed convolution cannot be trusted with an input of this shape, or None if it can.

    Each reason stands for a fault of oneDNN 3.12's channels-last kernels, with a margin around the
    shapes that have shown it.
    """
    inputs, outputs = weight.shape[1], len(weight) // window.groups  # of one group
    if not window.always_meets(shape):  # elements stay unwritten, or the process crashes
        return "a window lies wholly in the padding"
    rows, columns = window.result_size(shape)
    if columns == 1 and window.stride[1] > 1:  # wrong values
        return "it has a stride, and a result of one column"
    if columns == 1 and rows > 1 and any(window.padding) and weight.dtype == torch.int8:
        # Some numbers of threads give wrong values, or corrupt the heap.
        return "it has padding, and a result of one column"
    is_depthwise = window.groups > 1 and inputs == outputs == 1
    if weight.dtype.itemsize == 2 and inputs % 2 and not is_depthwise:
        # Channels are read in pairs, so a NaN or an infinity spreads to the neighbouring results.
        return "it has an odd number of 16-bit channels"
    if weight.dtype == torch.int8 and window.groups > 1 and outputs > 16:  # wrong values
        if inputs == 1:
            return "it makes more than 16 int8 channels from each one"
        if list(shape) != list(packed_for):
            return "its wide int8 groups were packed for another shape"
    return None


def _has_wide_vectors() -> bool:
    """Says whether our kernels run on an instruction set on which they are known to gain."""
    return _C.instruction_set() in ("avx2", "avx512")


def has_own_convolution(weight: Tensor, window: Window) -> bool:
    return _has_wide_vectors() and _C.PackedConvolution.takes(weight, window)


def own_convolution(weight: Tensor, bias: Tensor | None, window: Window, activation: Any) -> Kernel:
    """The kernel may also take a tensor, which it adds before the activation."""
    name, bounds = activation
    least, most = (0, math.inf) if name == "relu" else bounds or _UNBOUNDED
    return _C.PackedConvolution(weight, bias, window, least, most, name == "hardswish").run


def onednn_convolution(
    weight: Tensor, bias: Tensor | None, window: Window, shape: list[int], has_hardswish: bool
) -> Kernel:
    """It offers no other activation, since oneDNN's relu and clamp turn NaN into a number."""
    activation = "hardswish" if has_hardswish else "none"
    settings = window.padding, window.stride, window.dilation, window.groups
    packed = _ops.mkldnn._reorder_convolution_weight(weight, *settings, shape)
    op = _ops.mkldnn._convolution_pointwise.default
    return lambda x: op(x, packed, bias, *settings, activation, [], "")


def linear_packing(weight: Tensor, rows: int, are_rows_fixed: bool) -> Packing | None:
    """Chooses the packed kernel for a linear layer, or None if the layer is too small to gain."""
    products = rows * weight.numel()
    if not has_float_kernels(weight.dtype) or products < _FEWEST_PRODUCTS:
        return None
    if weight.dtype == torch.float32:
        vectors = torch.backends.cpu.get_cpu_capability()
        has_fast_mkl = torch.backends.mkl.is_available() and not processor.prefers_onednn()
        suits_mkl = are_rows_fixed and (rows >= _FEWEST_ROWS_FOR_MKL or vectors != "AVX512")
        if has_fast_mkl and suits_mkl:
            return mkl_linear
        if _has_wide_vectors():
            return panel_linear
    return onednn_linear if products >= _FEWEST_PRODUCTS_FOR_ONEDNN else None


def mkl_linear(weight: Tensor, bias: Tensor | None, rows: int) -> Kernel:
    """For any other number of rows, the kernel reads the weight that is not packed."""
    packed = _ops.mkl._mkl_reorder_linear_weight(weight.contiguous(), rows)
    op = _ops.mkl._mkl_linear.default
    return lambda x: op(x, packed, weight, bias, rows)


def panel_linear(weight: Tensor, bias: Tensor | None, rows: int) -> Kernel:
    """Packs float32 as a pointwise convolution, in one way for any rows and threads."""
    outputs = len(weight)
    if outputs < _FEWEST_OUTPUTS:
        repeats = torch.arange(_FEWEST_OUTPUTS, device="cpu") % outputs
        wider = panel_linear(weight[repeats], bias if bias is None else bias[repeats], rows)
        return lambda x: wider(x)[..., :outputs].clone(memory_format=torch.contiguous_format)
    point = Window([1, 1], [1, 1], [0, 0], [1, 1])
    packed = _C.PackedConvolution(weight[..., None, None], bias, point, *_UNBOUNDED, False)
    return packed.run_on_rows


def onednn_linear(weight: Tensor, bias: Tensor | None, rows: int) -> Kernel:
    packed = _ops.mkldnn._reorder_linear_weight(weight.contiguous(), rows)
    op = _ops.mkldnn._linear_pointwise.default
    return lambda x: op(x, packed, bias, "none", [], "")


def int8_layer(
    weight: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    window: Window | None,
    activation: Any,
    shape: list[int],
    given: Sequence[Any],
    result: Sequence[Any] | None,
) -> Kernel:
    """`given` and `result` are each a scale and a zero point. Without a window it is linear."""
    settings, weight = () if window is None else window[1:], weight.contiguous()
    if window is None:
        packed, op = (
            _ops.onednn.qlinear_prepack(weight, shape),
            _ops.onednn.qlinear_pointwise.default,
        )
    else:
        packed = _ops.onednn.qconv_prepack(weight, scales, *given, *settings, shape)
        op = _ops.onednn.qconv_pointwise.default
    output = (1.0, 0, torch.float32) if result is None else (*result, None)
    zero_points = torch.zeros(len(scales), dtype=torch.int64, device="cpu")
    rest = packed, scales, zero_points, bias, *settings, *output, *activation, ""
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

"""Convolutions and linear layers on PyTorch's kernels for weights that were packed in advance."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torch_elemwise._optimize.region import Submodule
from torch_elemwise._runtime import packed_kernels
from torch_elemwise._runtime.extension import _C

_ops = torch.ops.elemwise


def both_sides(sizes: Sequence[int]) -> list[int]:
    """One number may stand for the height and the width."""
    return [*sizes, *sizes][:2]


class Window(NamedTuple):
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    groups: int


class Activation(NamedTuple):
    """By oneDNN's name, which torch.nn.functional has too."""

    name: str = "none"
    bounds: Sequence[float] = ()


class Quantization(NamedTuple):
    """Of a uint8 tensor."""

    scale: float
    zero_point: int
    least: int = 0
    most: int = 255


class Layer(Submodule):
    """Without a window it is linear. Where the kernel cannot serve, as under export and for a
    gradient, it computes the same in ordinary ops."""

    weight: Tensor
    bias: Tensor | None
    _dtype: torch.dtype  # of the input
    _kernel: tuple[int, Any] = 0, None

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None,
        window: Window | None,
        activation: Activation,
        shape: list[int],
    ) -> None:
        """`shape` is that of the input for which to pack."""
        super().__init__()
        self.register_buffer("weight", weight, persistent=False)
        self.register_buffer("bias", bias, persistent=False)
        self.window, self.activation, self._shape = window, activation, shape

    def _packed(self) -> Any:
        """The kernel, as a function of `forward`'s arguments."""
        raise NotImplementedError

    def _ordinary(self, x: Tensor, *others: Any) -> Tensor:
        raise NotImplementedError

    def kernel(self) -> Any:
        """The best packing depends on the number of threads, and with another oneDNN would
        rearrange the weight at each call."""
        threads, kernel = self._kernel
        if threads != torch.get_num_threads():
            self._kernel = _, kernel = torch.get_num_threads(), self._packed()
        return kernel

    def __getstate__(self) -> dict[str, Any]:
        """What is packed suits one processor, and cannot be copied."""
        return {key: value for key, value in vars(self).items() if key != "_kernel"}

    def forward(self, x: Tensor, *others: Any) -> Tensor:
        if is_dynamo_compiling() or _C.plain_geometry_of((x,)) is None:
            return self._ordinary(x, *others)
        needs_gradient = torch.is_grad_enabled() and any(
            getattr(y, "requires_grad", False) for y in (x, *others)
        )
        if (
            needs_gradient
            or x.dtype != self._dtype
            or not x.is_cpu
            or not x.numel()
            or torch.is_autocast_enabled("cpu")
        ):
            return self._ordinary(x, *others)
        return self.kernel()(x, *others)

    def _applied(self, x: Tensor, weight: Tensor, residual: Tensor | None = None) -> Tensor:
        if self.window is None:
            y = F.linear(x, weight, self.bias)
        else:
            y = F.conv2d(x, weight, self.bias, *self.window).contiguous(
                memory_format=torch.channels_last
            )
        y = y if residual is None else y + residual
        name, bounds = self.activation
        return y if name == "none" else getattr(F, name)(y, *bounds)


class FloatLayer(Layer):
    """A convolution may take a tensor to add before its activation."""

    def __init__(self, weight: Tensor, *others: Any) -> None:
        super().__init__(weight, *others)
        self._dtype = weight.dtype

    def _packed(self) -> Any:
        if self.window is None:
            return packed_kernels.linear(self.weight, self.bias, self._shape)
        return packed_kernels.convolution(
            self.weight, self.bias, self.window, self.activation, self._shape
        )

    def _ordinary(self, x: Tensor, *others: Any) -> Tensor:
        return self._applied(x, self.weight, *others)


class Int8Layer(Layer):
    """It takes uint8 values with their scale and zero point. Without `result` it gives floats."""

    scales: Tensor
    _dtype = torch.uint8

    def __init__(
        self, scales: Tensor, given: Quantization, result: Quantization | None, *others: Any
    ) -> None:
        super().__init__(*others)
        self.register_buffer("scales", scales, persistent=False)
        self._given, self.result = given, result

    def _packed(self) -> Any:
        activation, result = self.activation, self.result
        if result is not None and (result.least, result.most) != (0, 255):
            ends = [(end - result.zero_point) * result.scale for end in (result.least, result.most)]
            low, high = activation.bounds or (0 if activation.name == "relu" else ends[0], ends[1])
            activation = Activation(
                "hardtanh", [min(max(x, ends[0]), ends[1]) for x in (low, high)]
            )
        parameters = self.weight, self.scales, self.bias, self.window, activation, self._shape
        return packed_kernels.int8_layer(*parameters, self._given[:2], result and result[:2])

    def _ordinary(self, x: Tensor, *others: Any) -> Tensor:
        y = self._applied(
            _ops.dequantize(x, *others), _ops.dequantize(self.weight, self.scales, axis=0)
        )
        if self.result is None:
            return y
        scale, zero_point, least, most = self.result
        return _ops.quantize(y, scale, zero_point, torch.uint8, quant_min=least, quant_max=most)


class CodePool(Submodule):
    """max_pool2d of uint8, which PyTorch refuses for all but the smallest channels-last images."""

    def __init__(
        self, size: list[int], stride: list[int], padding: list[int], dilation: list[int]
    ) -> None:
        super().__init__()
        self._padding = [padding[1]] * 2 + [padding[0]] * 2
        self._sides = list(zip((2, 3), size, stride, dilation, strict=True))

    def forward(self, x: Tensor) -> Tensor:
        x = F.pad(x.contiguous(memory_format=torch.channels_last), self._padding)
        for dim, size, stride, dilation in self._sides:
            taps = x.unfold(dim, (size - 1) * dilation + 1, stride)[..., ::dilation]
            x = functools.reduce(_ops.maximum, taps.unbind(-1))
        return x

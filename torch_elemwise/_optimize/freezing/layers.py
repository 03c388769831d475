"""Convolutions and linear layers on kernels for weights that were packed in advance."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from torch_elemwise._optimize.freezing.weights import inner_tensors
from torch_elemwise._optimize.region import MAX_GEOMETRIES, Submodule
from torch_elemwise._runtime import packed_kernels, torch_sizes
from torch_elemwise._runtime.extension import _C
from torch_elemwise._runtime.packed_kernels import Kernel, Window

_ops = torch.ops.elemwise
_LAST, _FIRST = torch.channels_last, torch.contiguous_format


def in_format(x: Tensor, memory_format: torch.memory_format) -> Tensor:
    """The tensor with the usual strides of a memory format, copied only if it has others."""
    # `contiguous` keeps the strides of dimensions of size 1, and `to` keeps gaps.
    return x.contiguous(memory_format=memory_format).to(memory_format=memory_format)


def both_sides(sizes: Sequence[int]) -> list[int]:
    """One number may stand for the height and the width."""
    return [*sizes, *sizes][:2]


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


class Original(nn.Module):
    """The nodes that a layer has replaced, with the constants that they take after its inputs."""

    def __init__(self, nodes: nn.Module, constants: Sequence[Tensor]) -> None:
        super().__init__()
        self.nodes, self.constants = nodes, list[Any](constants)
        for i, x in enumerate(constants):
            if inner_tensors(x):  # export takes such a tensor only as a module's state
                self.constants[i] = name = f"wrapper_{i}"
                self.register_buffer(name, x.detach(), persistent=False)

    def forward(self, *inputs: Any) -> Tensor:
        constants = [getattr(self, x) if isinstance(x, str) else x for x in self.constants]
        return self.nodes(*inputs, *constants)


class _Choice(NamedTuple):
    """How a layer serves inputs of one geometry."""

    uses_kernel: bool = False
    memory_format: torch.memory_format | None = None  # of the original's result, if that is certain


def _certain_format(x: Tensor) -> torch.memory_format | None:
    """None for an image that is in both formats, or in neither."""
    found = [each for each in (_FIRST, _LAST) if x.is_contiguous(memory_format=each)]
    return found[0] if len(found) == 1 else None


class Layer(Submodule):
    """Runs a kernel where that is sure to be right, and otherwise the nodes that it has replaced.

    So those are what gradients, autocast, transforms, compilers and export see. A layer without a
    window is linear.
    """

    _kernel: tuple[int, Any] = 0, None

    def __init__(
        self, original: Original, window: Window | None, dtype: torch.dtype, weight: Tensor | None
    ) -> None:
        """`dtype` is that of the input."""
        super().__init__()
        self.original, self.window, self.weight, self._dtype = original, window, weight, dtype
        self._choices: dict[bytes, _Choice] = {}

    def _new_kernel(self) -> Kernel:
        """It takes `forward`'s inputs, and gives images channels-last."""
        raise NotImplementedError

    def _images(self, inputs: Sequence[Any]) -> Sequence[Tensor]:
        """The inputs that are not quantization parameters."""
        return inputs

    def _takes_shape(self, window: Window, shape: Sequence[int]) -> bool:
        raise NotImplementedError

    def _takes_values(self, inputs: Sequence[Any]) -> bool:
        return True

    def kernel(self) -> Kernel:
        """The best packing depends on the number of threads, and with another oneDNN would
        rearrange the weight at each call."""
        threads, kernel = self._kernel
        if threads != torch.get_num_threads():
            self._kernel = _, kernel = torch.get_num_threads(), self._new_kernel()
        return kernel

    def __getstate__(self) -> dict[str, Any]:
        """What is packed suits one processor, and cannot be copied."""
        return {key: value for key, value in vars(self).items() if key != "_kernel"}

    def _choose(self, x: Tensor, *residuals: Tensor) -> _Choice:
        if torch.is_autocast_enabled("cpu") or not all(
            y.dtype == self._dtype
            and y.is_cpu
            and y.numel()
            and not (y.requires_grad and torch.is_grad_enabled())
            for y in (x, *residuals)
        ):
            return _Choice()
        if self.window is None:
            return _Choice(True, _FIRST)
        if x.dim() != 4 or not self._takes_shape(self.window, x.shape):
            return _Choice()
        channels = x.shape[1] if self.weight is None else len(self.weight)
        shape = (len(x), channels, *self.window.result_size(x.shape))
        if any(y.shape != shape for y in residuals):
            return _Choice()
        is_last = self.weight is not None and torch_sizes.suggested_format(self.weight) == _LAST
        formats = {_LAST if is_last else _certain_format(x), *map(_certain_format, residuals)}
        is_certain = len(formats) == 1 and channels > 1 and math.prod(shape[2:]) > 1
        return _Choice(True, formats.pop() if is_certain else None)

    def _cached_plan(self, inputs: tuple[Any, ...]) -> _Choice:
        if (geometry := _C.plain_geometry_of(inputs)) is None:
            return _Choice()
        if (choice := self._choices.get(geometry)) is None:
            if len(self._choices) >= MAX_GEOMETRIES:
                self._choices.clear()
            choice = self._choices[geometry] = self._choose(*self._images(inputs))
        return choice

    def forward(self, *inputs: Any, any_layout: bool = False) -> Tensor:
        """Without `any_layout`, the result has the strides that the original nodes give it."""
        choice = _Choice() if is_dynamo_compiling() else self._cached_plan(inputs)
        if choice.uses_kernel and self._takes_values(inputs):
            if any_layout:
                return self.kernel()(*inputs)
            if choice.memory_format is not None:
                return self.kernel()(*inputs).contiguous(memory_format=choice.memory_format)
        x, *others = inputs
        if any_layout and self.window is not None:
            # PyTorch's own channels-last convolutions have the faults of the packed ones.
            x = in_format(x, _FIRST)
        return self.original(x, *others)


class _WeightedLayer(Layer):
    weight: Tensor

    def __init__(
        self,
        original: Original,
        window: Window | None,
        weight: Tensor,
        bias: Tensor | None,
        activation: Activation,
        shape: list[int],
    ) -> None:
        """`shape` is that of the input for which to pack."""
        dtype = weight.dtype if weight.is_floating_point() else torch.uint8
        super().__init__(original, window, dtype, weight)
        self.bias, self.activation, self._shape = bias, activation, shape

    def _takes_shape(self, window: Window, shape: Sequence[int]) -> bool:
        return not packed_kernels.why_unsafe(self.weight, window, shape, self._shape)


class FloatLayer(_WeightedLayer):
    """A convolution, which may take a tensor to add before its activation."""

    window: Window

    def _new_kernel(self) -> Kernel:
        name, bounds = self.activation
        parts = self.weight, self.bias, self.window
        if packed_kernels.has_own_convolution(self.weight, self.window):
            return packed_kernels.own_convolution(*parts, self.activation)
        convolve = packed_kernels.onednn_convolution(*parts, self._shape, name == "hardswish")

        def kernel(x: Tensor, residual: Tensor | None = None) -> Tensor:
            y = convolve(x)
            if residual is not None:
                return (_ops.add_relu if name == "relu" else _ops.add)(y, residual, out=y)
            if name == "hardtanh":
                return F.hardtanh_(y, *bounds)
            return y.relu_() if name == "relu" else y

        return kernel

    def function_for(self, inputs: tuple[Any, ...]) -> Callable[..., Tensor]:
        """Our own kernel is right for any sizes, so it needs no check of each call's."""
        is_ours = packed_kernels.has_own_convolution(self.weight, self.window)
        if not (is_ours and self._cached_plan(inputs).uses_kernel):
            return self.forward
        kernel, forward = self.kernel(), self.forward
        return lambda *given, any_layout=False: (kernel if any_layout else forward)(*given)


class Int8Layer(_WeightedLayer):
    """It takes uint8 values with their scale and zero point. Without `result` it gives floats."""

    def __init__(
        self, scales: Tensor, given: Quantization, result: Quantization | None, *others: Any
    ) -> None:
        """It packs for inputs that are quantized as `given`."""
        super().__init__(*others)
        self.scales, self._given, self.result = scales, given, result
        largest_sum = 255 * max(128 * self.weight[0].numel() * float(scales.max()), 1)
        self._largest_scale = torch.finfo(torch.float32).max / largest_sum

    def _images(self, inputs: Sequence[Any]) -> Sequence[Tensor]:
        return inputs[:1]

    def _takes_values(self, inputs: Sequence[Any]) -> bool:
        """A dynamic scale carries its input's NaN or infinity, which the kernel would lose."""
        _, scale, zero_point = inputs
        return 0 < float(scale) < self._largest_scale and 0 <= int(zero_point) <= 255

    def _new_kernel(self) -> Kernel:
        activation, result = self.activation, self.result
        if result is not None and (result.least, result.most) != (0, 255):
            ends = [(end - result.zero_point) * result.scale for end in (result.least, result.most)]
            low, high = activation.bounds or (0 if activation.name == "relu" else ends[0], ends[1])
            activation = Activation(
                "hardtanh", [min(max(x, ends[0]), ends[1]) for x in (low, high)]
            )
        parameters = self.weight, self.scales, self.bias, self.window, activation, self._shape
        return packed_kernels.int8_layer(*parameters, self._given[:2], result and result[:2])


class CodePool(Layer):
    """max_pool2d of uint8, which PyTorch refuses for all but the smallest channels-last images."""

    window: Window

    def __init__(self, original: Original, window: Window) -> None:
        super().__init__(original, window, torch.uint8, None)

    def _takes_shape(self, window: Window, shape: Sequence[int]) -> bool:
        return window.always_meets(shape)

    def _new_kernel(self) -> Kernel:
        sizes, strides, (rows, columns), dilations, _ = self.window

        def kernel(x: Tensor) -> Tensor:
            x = F.pad(x.contiguous(memory_format=_LAST), [columns, columns, rows, rows])
            for dim, size, stride, dilation in zip((2, 3), sizes, strides, dilations, strict=True):
                taps = x.unfold(dim, (size - 1) * dilation + 1, stride)[..., ::dilation]
                x = functools.reduce(_ops.maximum, taps.unbind(-1))
            return x

        return kernel

"""The lowering's layers, on TensorRT's network API.

torch-tensorrt's own helpers are avoided because they promote otherwise than PyTorch does.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch_tensorrt
from torch import Tensor
from torch_tensorrt.dynamo.conversion.converter_utils import create_constant

# isort: split
import tensorrt as trt  # importing torch_tensorrt has pointed this name at its own flavour

from torch_elemwise._export.moves import Size
from torch_elemwise._export.network import UINT8_CARRIER, Shape, Wire, is_known, known_tensor
from torch_elemwise._export.portable import Scale
from torch_elemwise._export.tensorrt.rules import TensorRT
from torch_elemwise._ir.formats import FORMATS, Format
from torch_elemwise._ir.terms import Term

_BINARY = {
    "add": trt.ElementWiseOperation.SUM,
    "sub": trt.ElementWiseOperation.SUB,
    "mul": trt.ElementWiseOperation.PROD,
    "div": trt.ElementWiseOperation.DIV,
    "trunc_divide": trt.ElementWiseOperation.DIV,
    "pow": trt.ElementWiseOperation.POW,
    "gt": trt.ElementWiseOperation.GREATER,
    "lt": trt.ElementWiseOperation.LESS,
    "eq": trt.ElementWiseOperation.EQUAL,
    "logical_and": trt.ElementWiseOperation.AND,
    "logical_or": trt.ElementWiseOperation.OR,
    "logical_xor": trt.ElementWiseOperation.XOR,
}
_ACTIVATIONS = {
    "relu": trt.ActivationType.RELU,
    "sigmoid": trt.ActivationType.SIGMOID,
    "tanh": trt.ActivationType.TANH,
    "gelu": trt.ActivationType.GELU_ERF,
    "gelu_tanh": trt.ActivationType.GELU_TANH,
}
_STRICT = {"ge": "gt", "le": "lt"}


def _type_of(format: Format) -> Any:
    by_dtype = {torch.int8: trt.int8, torch.uint8: trt.int4, torch.float8_e4m3fn: trt.fp8}
    return by_dtype.get(format.dtype, trt.fp4)


class Layers(TensorRT):
    def __init__(self, context: Any, name: str) -> None:
        super().__init__()
        self._context, self._net, self._name, self._count = context, context.net, name, 0

    def _next_name(self, kind: str) -> str:
        self._count += 1
        return f"[elemwise]-[{self._name}]-[{self._count}_{kind}]"

    def _output(self, layer: Any, kind: str) -> Any:
        layer.name = self._next_name(kind)
        return layer.get_output(0)

    def result_dtype(self, dtype: torch.dtype) -> torch.dtype:
        # Only an engine's inputs and outputs may be uint8, and torch-tensorrt casts the outputs.
        return UINT8_CARRIER if dtype == torch.uint8 else dtype

    def add_layer(self, op: str, handles: Sequence[Any], dtype: torch.dtype) -> Any:
        if op in _STRICT:
            either = [self.add_layer(part, handles, dtype) for part in (_STRICT[op], "eq")]
            return self.add_layer("logical_or", either, torch.bool)
        if op in _BINARY:
            layer = self._net.add_elementwise(*handles, _BINARY[op])
        elif op in _ACTIVATIONS:
            layer = self._net.add_activation(*handles, _ACTIVATIONS[op])
        elif op == "where":
            layer = self._net.add_select(*handles)
        elif op == "identity":
            layer = self._net.add_identity(*handles)
        else:
            operation = getattr(trt.UnaryOperation, op.removeprefix("logical_").upper())
            layer = self._net.add_unary(*handles, operation)
        return self._output(layer, op)

    def add_reduction(self, op: str, handle: Any, axis: int) -> Any:
        operation = getattr(trt.ReduceOperation, op.removeprefix("a").upper())
        return self._output(self._net.add_reduce(handle, operation, 1 << axis, True), op)

    def add_softmax(self, handle: Any, axis: int) -> Any:
        layer = self._net.add_softmax(handle)
        layer.axes = 1 << axis
        return self._output(layer, "softmax")

    def add_norm(self, op: str, handles: Sequence[Any], axis: int, eps: float) -> Any:
        x, *parameters = handles
        parameters = [self.add_reshape(p, [*[1] * axis, -1]) for p in parameters]
        layer = self._net.add_normalization(x, *parameters, 1 << axis)
        layer.epsilon = eps
        return self._output(layer, op)

    def add_constant(self, tensor: Tensor) -> Any:
        if tensor.dtype == torch.float8_e4m3fn:
            return self.add_codes(tensor, FORMATS["fp8_e4m3"], tensor.shape)
        # This keeps the memory alive until the engine is built, and records it for refitting.
        return create_constant(self._context, tensor, self._next_name("constant"), None)

    def add_codes(self, data: Tensor, format: Format, shape: Sequence[Any]) -> Any:
        data = data.contiguous()
        weights = trt.Weights(_type_of(format), data.data_ptr(), math.prod(shape))
        layer = self._net.add_constant(tuple(shape), weights)
        handle = self._output(layer, "codes")
        self._context.record_weight(f"{layer.name} CONSTANT", data)
        return handle

    def add_cast(self, wire: Wire, dtype: torch.dtype) -> Any:
        if torch.float8_e4m3fn in (wire.dtype, dtype):  # which only these layers convert
            unit = Scale(Term(self, 1.0, torch.float32), None, FORMATS["fp8_e4m3"])
            if dtype == torch.float8_e4m3fn:
                return self.add_quantize(self._converted(wire, torch.float32), unit)
            wide = Wire(
                self.add_dequantize(wire.handle, unit), torch.float32, wire.rank, wire.shape
            )
            return self._converted(wide, dtype)
        target = torch_tensorrt.dtype._from(dtype).to(trt.DataType)
        return self._output(self._net.add_cast(wire.handle, target), "cast")

    def _integers(self, values: int | list[int]) -> Any:
        return self.add_constant(torch.tensor(values, dtype=torch.int64, device="cpu"))

    def add_unsqueeze(self, handle: Any, axes: list[int]) -> Any:
        return self._output(self._net.add_unsqueeze(handle, self._integers(axes)), "unsqueeze")

    def add_reshape(self, handle: Any, sizes: list[int]) -> Any:
        layer = self._net.add_shuffle(handle)
        layer.reshape_dims = sizes
        return self._output(layer, "reshape")

    def add_gather(self, handle: Any, indices: Any, axis: int) -> Any:
        return self._output(self._net.add_gather(handle, indices, axis), "gather")

    def add_scalar(self, handle: Any) -> Any:
        return self.add_reshape(handle, [])

    def add_size(self, handle: Any, dim: int) -> Size:
        shape = self._output(self._net.add_shape(handle), "shape")
        return self.add_gather(shape, self._integers([dim]), 0)

    def add_range(self, count: Size) -> Any:
        layer = self._net.add_fill((1,), trt.FillOperation.LINSPACE, trt.int64)
        for i, handle in enumerate([self.vector([count]), self._integers(0), self._integers([1])]):
            layer.set_input(i, handle)
        return self._output(layer, "range")

    def add_concat(self, handles: Sequence[Any], axis: int) -> Any:
        layer = self._net.add_concatenation(list(handles))
        layer.axis = axis
        return self._output(layer, "concat")

    def add_permute(self, handle: Any, order: Sequence[int]) -> Any:
        layer = self._net.add_shuffle(handle)
        layer.first_transpose = tuple(order)
        return self._output(layer, "permute")

    def add_view(self, handle: Any, shape: Sequence[Size]) -> Any:
        layer = self._net.add_shuffle(handle)
        layer.zero_is_placeholder = False
        layer.set_input(1, self.vector(shape))
        return self._output(layer, "view")

    def _strided(self, handle: Any, *bounds: Sequence[Size]) -> Any:
        """Adds a slice layer, from the starts, the counts and the steps of all dimensions."""
        fixed = [[size if isinstance(size, int) else 1 for size in sizes] for sizes in bounds]
        layer = self._net.add_slice(handle, *fixed)
        for i, sizes in enumerate(bounds, 1):
            if not all(isinstance(size, int) for size in sizes):
                layer.set_input(i, self.vector(sizes))
        return self._output(layer, "slice")

    def add_expand(self, handle: Any, own: Shape, shape: Sequence[Size]) -> Any:
        return self._strided(handle, [0] * len(own), shape, [int(size != 1) for size in own])

    def add_slice(self, handle: Any, own: Shape, dim: int, bounds: Sequence[Size]) -> Any:
        rows = [
            bounds if i == dim else (0, self.add_size(handle, i) if size is None else size, 1)
            for i, size in enumerate(own)
        ]
        return self._strided(handle, *zip(*rows, strict=True))

    def _scaled(self, add: Any, handle: Any, scale: Scale, dtype: Any, kind: str) -> Any:
        if is_known(scale.term):
            values = self.add_constant(known_tensor(scale.term).float().reshape(scale.sizes()))
        else:
            values = scale.term.value.handle
        layer = add(handle, values, dtype)
        if scale.axis is not None:
            layer.axis = scale.axis
        return self._output(layer, kind)

    def add_quantize(self, handle: Any, scale: Scale) -> Any:
        return self._scaled(
            self._net.add_quantize, handle, scale, _type_of(scale.format), "quantize"
        )

    def add_dequantize(self, handle: Any, scale: Scale) -> Any:
        return self._scaled(self._net.add_dequantize, handle, scale, trt.float32, "dequantize")

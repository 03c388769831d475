"""The lowering's layers, on TensorRT's network API.

torch-tensorrt's own helpers are avoided because they promote otherwise than PyTorch does.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch_tensorrt
from torch import Tensor
from torch_tensorrt.dynamo.conversion.converter_utils import create_constant

# isort: split
import tensorrt as trt  # importing torch_tensorrt has pointed this name at its own flavour

from torch_elemwise._export.network import UINT8_CARRIER, Wire, known_tensor
from torch_elemwise._export.portable import Portable, Scale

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


class Layers(Portable):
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

    def add_constant(self, tensor: Tensor) -> Any:
        # This keeps the memory alive until the engine is built, and records it for refitting.
        return create_constant(self._context, tensor, self._next_name("constant"), None)

    def add_cast(self, wire: Wire, dtype: torch.dtype) -> Any:
        target = torch_tensorrt.dtype._from(dtype).to(trt.DataType)
        return self._output(self._net.add_cast(wire.handle, target), "cast")

    def _integers(self, values: int | list[int]) -> Any:
        return self.add_constant(torch.tensor(values, dtype=torch.int64, device="cpu"))

    def add_unsqueeze(self, handle: Any, axes: list[int]) -> Any:
        return self._output(self._net.add_unsqueeze(handle, self._integers(axes)), "unsqueeze")

    def add_scalar(self, handle: Any) -> Any:
        layer = self._net.add_shuffle(handle)
        layer.reshape_dims = ()
        return self._output(layer, "scalar")

    def add_positions(self, wire: Wire, dim: int) -> Any:
        shape = self._output(self._net.add_shape(wire.handle), "shape")
        size = self._output(self._net.add_gather(shape, self._integers([dim]), 0), "size")
        layer = self._net.add_fill((1,), trt.FillOperation.LINSPACE, trt.int64)
        for index, handle in enumerate([size, self._integers(0), self._integers([1])]):
            layer.set_input(index, handle)
        return self._output(layer, "positions")

    def _scaled(self, add: Any, handle: Any, scale: Scale, dtype: Any, kind: str) -> Any:
        values = known_tensor(scale.term).float().reshape(() if scale.axis is None else -1)
        layer = add(handle, self.add_constant(values), dtype)
        if scale.axis is not None:
            layer.axis = scale.axis
        return self._output(layer, kind)

    def add_quantize(self, handle: Any, scale: Scale) -> Any:
        return self._scaled(self._net.add_quantize, handle, scale, trt.int8, "quantize")

    def add_dequantize(self, handle: Any, scale: Scale) -> Any:
        return self._scaled(self._net.add_dequantize, handle, scale, trt.float32, "dequantize")

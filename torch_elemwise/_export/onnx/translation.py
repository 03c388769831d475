"""The functions that torch.onnx.export calls for our ops, and for a few of PyTorch's."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from onnxscript import ir
from onnxscript.function_libs.torch_lib.ops import core, quantized_decomposed
from onnxscript.onnx_opset import opset18
from torch import Tensor

from torch_elemwise._export.blocks import BlockCall, lower_blocks
from torch_elemwise._export.network import (
    Wire,
    shape_of,
)
from torch_elemwise._export.onnx import dynamic
from torch_elemwise._export.onnx.graph import DTYPES, NUMBER, Graph
from torch_elemwise._export.portable import with_trailing
from torch_elemwise._ir.terms import Term
from torch_elemwise._ops.calls import read_call

_op: Any = opset18


def translation(name: str, opset_version: int) -> Callable[..., Any]:
    def translate(*args: Any, **kwargs: Any) -> Any:
        graph = Graph(opset_version)
        return graph.call(read_call(name, args, kwargs, DTYPES.get).map(graph.term))

    translate.__name__ = f"elemwise_{name}"
    return translate


def dequantize_per_tensor(
    q: Any, scale: Any, zero_point: Any, *_: Any, out_dtype: int | None = None, **__: Any
) -> Any:
    """Translates PT2E's op where its parameters are tensors, on which the stock one fails."""
    dtype = ir.DataType.FLOAT if out_dtype in (None, -1) else out_dtype
    return translation("dequantize", _op.version)(q, scale, zero_point, dtype)


def dequantize_per_channel(
    q: Any, scales: Any, zero_points: Any, axis: int, *others: Any, **options: Any
) -> Any:
    """Translates PT2E's op as the exporter does, and notes the weights of a linear layer."""
    result = quantized_decomposed.quantized_decomposed_dequantize_per_channel(
        q, scales, zero_points, axis, *others, **options
    )
    if result.producer().op_type == "DequantizeLinear" and (len(q.shape), axis) == (2, 0):
        graph = Graph(_op.version)
        codes, scale = graph.term(q), with_trailing(graph.term(scales), 1)
        shift = None if zero_points is None else with_trailing(graph.term(zero_points), 1)
        real = Term(graph, Wire(result, torch.float32, 2, shape_of(codes)), torch.float32)
        dynamic.note_dequantized(real, codes, scale, shift, graph.is_weights(scale))
    return result


def layer_norm(
    input: Any, shape: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5, *_: Any
) -> Any:
    """Translates aten.layer_norm as ours, where it follows an integer product and a sum.

    Such a model is for the CPU. There the runtime would fuse the sum and the norm into a kernel
    that takes several times as long as they do.
    """
    if input.dtype == ir.DataType.FLOAT and len(shape) == 1 and dynamic.adds_a_product(input):
        graph, given = Graph(_op.version), {"x": input, "weight": weight, "bias": bias}
        terms = {name: graph.term(value) for name, value in given.items() if value is not None}
        terms["length"] = Term(graph, shape[0], torch.int64)
        terms["eps"] = Term(graph, eps, torch.float64)
        if (result := graph.formula("layer_norm", torch.float32, **terms)) is not None:
            return result.value.handle
    return core.aten_layer_norm(input, shape, weight, bias, eps)


def block_translation(
    name: str, opset_version: int, weights: Mapping[str, Tensor]
) -> Callable[..., Any]:
    """`weights` has the values of the graph's inputs of these names, which the exporter hides."""

    def translate(*args: Any, **kwargs: Any) -> Any:
        graph, call = Graph(opset_version), BlockCall.of(name, args, kwargs)

        def term(value: Any) -> Term:
            origin = value
            while origin.producer() is not None and origin.producer().op_type == "Identity":
                origin = origin.producer().inputs[0]
            is_weights = origin.producer() is None and origin.name in weights
            return graph.known(weights[origin.name]) if is_weights else graph.term(value)

        return lower_blocks(graph, call.map(term)._replace(dtype=DTYPES.get(call.dtype)))

    translate.__name__ = f"elemwise_{name}"
    return translate


def scalar_tensor(number: Any, dtype: int = -1, **_: Any) -> Any:
    """aten.scalar_tensor, which boxes our numbers. The stock translation rounds them to float32."""
    onnx_type = ir.DataType.FLOAT if dtype == -1 else ir.DataType(dtype)
    if isinstance(number, ir.Value):
        return _op.Cast(number, to=onnx_type)
    if isinstance(number, float):
        exact = torch.float64
    else:
        exact = torch.uint64 if number >= 2**63 else torch.int64
    tensor = torch.tensor(number, dtype=exact, device="cpu")
    value = _op.Cast(_op.Constant(value=ir.tensor(tensor.numpy())), to=onnx_type)
    value.meta[NUMBER] = tensor.to(DTYPES.get(onnx_type, exact))
    return value

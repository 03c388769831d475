"""Registers our ops with torch-tensorrt's Dynamo front end."""

import operator
from typing import Any

import torch
import torch_tensorrt
from torch import fx
from torch_tensorrt.dynamo.conversion import ConverterPriority, dynamo_tensorrt_converter
from torch_tensorrt.dynamo.lowering.constant_fold_exclusions import (
    register_constant_fold_exclusion_rule,
)

from torch_elemwise._execute import block_ops
from torch_elemwise._export.network import Shape, Wire, static_shape
from torch_elemwise._export.tensorrt.frontend import leaves
from torch_elemwise._export.tensorrt.layers import Layers
from torch_elemwise._export.tensorrt.rules import (
    Rules,
    boxes_symbolic_float,
    dtype_at,
    lower,
    results_of,
)
from torch_elemwise._ir.terms import Term
from torch_elemwise._ops.calls import OVERLOADS


def _is_network_tensor(value: Any) -> bool:
    """Otherwise it is a number, a constant tensor, or an array from a stock evaluator."""
    return hasattr(value, "is_network_input")


def _wire(handle: Any, shape: Shape) -> Wire:
    # Stock converters do not always keep the graph's types: a size is int32 and of rank 1.
    dtype = torch_tensorrt.dtype._from(handle.dtype).to(torch.dtype)
    return Wire(handle, dtype, len(handle.shape), shape)


def _convert(context: Any, target: Any, args: Any, kwargs: Any, name: str) -> Any:
    node, layers = context.current_node, Layers(context, name)
    values = dict(zip(leaves((node.args, node.kwargs)), leaves((args, kwargs)), strict=True))

    def term_of(source: fx.Node) -> Term:
        value = values[source]
        if not _is_network_tensor(value):
            return layers.known(torch.as_tensor(value).to(source.meta["val"].dtype))
        return Term(layers, _wire(value, static_shape(source.meta["val"].shape)), dtype_at(source))

    return lower(layers, node, term_of)


def _convert_box(context: Any, target: Any, args: Any, kwargs: Any, name: str) -> Any:
    return args[1]


def _convert_float_of_sizes(context: Any, target: Any, args: Any, kwargs: Any, name: str) -> Any:
    """float(size) has no stock converter, and the one for size / size divides as integers."""
    layers = Layers(context, name)
    terms = [
        Term(layers, _wire(x, ()), torch.float32)
        if _is_network_tensor(x)
        else Term(layers, float(x), torch.float32)
        for x in args
    ]
    result = terms[0] / terms[1] if target is operator.truediv else terms[0]
    return layers.handle(result, torch.float32, 1)


def _leads_to_a_box(node: fx.Node, settings: Any = None) -> bool:
    return isinstance(node.meta.get("val"), torch.SymFloat) and any(
        boxes_symbolic_float(user) or _leads_to_a_box(user) for user in node.users
    )


def _converts(node: fx.Node, settings: Any = None) -> bool:
    return Rules().verdict(node).refusal is None


def _is_convertible_box(node: fx.Node, settings: Any) -> bool:
    return boxes_symbolic_float(node) and all(map(_converts, node.users))


def _quantized_weights(node: fx.Node) -> list[fx.Node]:
    if not Rules().keeps_weights_quantized(node):
        return []
    # TensorRT-RTX fails to build an int8 convolution, so there a filter is folded to float.
    is_filter = any(result.dim() > 2 for result in results_of(node))
    return [] if is_filter and torch_tensorrt.ENABLED_FEATURES.tensorrt_rtx else [node]


def register() -> None:
    for overload in (*OVERLOADS.values(), *block_ops.OVERLOADS.values()):
        dynamo_tensorrt_converter(
            overload,
            capability_validator=_converts,
            supports_dynamic_shapes=True,
        )(_convert)
    dynamo_tensorrt_converter(
        torch.ops.aten.mul.Tensor,
        capability_validator=_is_convertible_box,
        priority=ConverterPriority.HIGH,
        supports_dynamic_shapes=True,
    )(_convert_box)
    for target in (torch.sym_float, operator.truediv):
        dynamo_tensorrt_converter(
            target,
            capability_validator=_leads_to_a_box,
            priority=ConverterPriority.HIGH,
            supports_dynamic_shapes=True,
        )(_convert_float_of_sizes)
    register_constant_fold_exclusion_rule("elemwise_quantized_weights")(_quantized_weights)

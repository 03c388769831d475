"""Finds the nodes of an exported graph whose dtypes no one program gives under every autocast."""

import torch
from torch import Tensor, fx
from torch.fx import Node

from torch_elemwise._ir.table import compute_type
from torch_elemwise._optimize.nodes import CASTS, named_arguments, op_name, value_of
from torch_elemwise._spellings.pointwise import is_widened_by_autocast

MAY_BE_HALF = "elemwise_may_be_half"  # in a node's metadata
# CUDA's autocast gives these their widest operand's dtype, even if that operand is 0-dim.
_PROMOTED = {"aten::addcdiv", "aten::addcmul", "aten::atan2", "aten::arctan2"}


def is_half(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype != compute_type(dtype)


def may_read_a_half(node: Node) -> bool:
    return any(x.meta.get(MAY_BE_HALF) for x in node.all_input_nodes)


def _may_make_a_half(node: Node) -> bool:
    """Says whether a node reads a subgraph, whose values are not followed."""
    return any(x.op == "get_attr" and value_of(x) is None for x in node.all_input_nodes)


def mark_possible_halves(graph: fx.Graph) -> None:
    """Marks the halves, and the values that may be float32 only because autocast widened one."""
    for node in graph.nodes:
        value = value_of(node)
        is_stated = op_name(node) in CASTS and named_arguments(node).get("dtype") is not None
        if isinstance(value, Tensor) and (is_stated or value.dtype != torch.float32):
            node.meta[MAY_BE_HALF] = is_half(value.dtype)
        elif node.op != "placeholder":
            node.meta[MAY_BE_HALF] = may_read_a_half(node) or _may_make_a_half(node)


def is_widened(node: Node) -> bool:
    """Says whether autocast runs a pointwise node in float32."""
    return is_widened_by_autocast(op_name(node).removeprefix("aten::"), value_of(node).device.type)


def depends_on_autocast(node: Node) -> bool:
    """Says whether a pointwise node's dtype may differ by autocast, for the same operands."""
    if op_name(node) in _PROMOTED:
        tensors = [x for x in map(value_of, node.all_input_nodes) if isinstance(x, Tensor)]
        return any(x.is_cuda and not x.dim() for x in tensors) and value_of(node).dim() > 0
    return node.meta.get(MAY_BE_HALF, False) and is_widened(node)

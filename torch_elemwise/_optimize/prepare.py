"""Exact rewrites that clear the way for fusion, and what is known of mutation."""

from collections.abc import Container

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from torch_elemwise._ir.table import compute_type
from torch_elemwise._optimize.translate import (
    CASTS,
    is_pointwise,
    named_arguments,
    op_name,
    value_of,
)
from torch_elemwise._runtime import torch_private

_METADATA_CHECK = "aten::_assert_tensor_metadata"


def _returns_its_input(node: Node) -> bool:
    name = op_name(node)
    if name == "aten::dropout":
        named = named_arguments(node)
        return not named["train"] or named["p"] == 0
    if name not in ("aten::to", "aten::type_as"):
        return False
    named, result, source = named_arguments(node), value_of(node), value_of(node.args[0])
    if (
        not isinstance(source, Tensor)
        or result is None
        or named.get("copy")
        or named.get("memory_format")
    ):
        return False
    return (result.dtype, result.device, result.layout) == (
        source.dtype,
        source.device,
        source.layout,
    )


def remove_identities(graph: Graph) -> int:
    """Also removes checks of intermediates' dtypes, which would keep them in memory.

    Returns the number of casts that went.
    """
    casts = 0
    for node in graph.nodes:
        if _returns_its_input(node):
            casts += op_name(node) in CASTS
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)
        elif op_name(node) == _METADATA_CHECK and is_pointwise(node.args[0]):
            graph.erase_node(node)
    return casts


def mutates(node: Node) -> bool:
    schema = torch_private.schema_of(node.target)
    if schema is not None:
        return schema.is_mutable or "batch_norm" in schema.name or "instance_norm" in schema.name
    # Of modules, subgraphs and Python functions nothing is known, unless they deal only in sizes.
    is_call = node.op.startswith("call") and getattr(node.target, "__name__", "") != "getitem"
    return is_call and any(isinstance(value_of(x), Tensor) for x in node.all_input_nodes)


def gives_new_memory(node: Node) -> bool:
    """Whether a node only reads its operands, and returns no view of them."""
    schema = torch_private.schema_of(node.target)
    if schema is None or schema.is_mutable or any(result.alias_info for result in schema.returns):
        return False
    # A composite op may return its input, or a view of it, without saying so.
    always_new = ("conv", "linear", "matmul", "batch_norm", "layer_norm", "group_norm")
    is_new = schema.name.removeprefix("aten::").startswith(always_new)
    return is_new or not torch_private.is_composite(node.target)


def owns_its_operand(node: Node, functional: Container[Node]) -> bool:
    """Whether nothing else can see what an in-place node overwrites."""
    target = node.args[0]
    if not isinstance(target, Node) or len(target.users) != 1:
        return False
    return target in functional or gives_new_memory(target)


def is_cheaper_to_repeat(node: Node) -> bool:
    """Whether reading its operand again takes less memory traffic than reading its result."""
    if op_name(node) == "quantized_decomposed::dequantize_per_tensor":
        return True
    if op_name(node) not in CASTS:
        return False
    source = value_of(node.args[0]).dtype
    return source != torch.float32 and compute_type(source) == value_of(node).dtype


def private_copy(module: GraphModule) -> GraphModule:
    """With a graph of its own, and the same parameters and children."""
    graph = Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    return GraphModule(module, graph)

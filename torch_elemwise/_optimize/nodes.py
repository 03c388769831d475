"""Reads and makes the nodes of an ATen graph."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx import Node

from torch_elemwise._ir.table import compute_type
from torch_elemwise._runtime import torch_private, torch_sizes

CASTS = ("aten::to", "aten::_to_copy", "aten::type_as")
SIZE_QUERIES = ("aten::sym_size", "aten::sym_numel")


def value_of(node: Any) -> Any:
    return node.meta.get("val") if isinstance(node, Node) else node


def bytes_of(node: Node) -> int:
    value = value_of(node)
    if not isinstance(value, Tensor):
        return 0
    # What is expanded is read once.
    sizes = zip(value.shape, value.stride(), strict=True)
    count = math.prod(
        torch_sizes.example_number(n) for n, step in sizes if torch_sizes.example_number(step)
    )
    return count * value.element_size()


def has_same_shape(a: Tensor, b: Tensor) -> bool:
    """Says whether two examples have one shape, as far as that shows without a guard."""
    return a.dim() == b.dim() and all(map(torch_sizes.known_equal, a.shape, b.shape))


def op_name(node: Node) -> str:
    """Such as "aten::add_", or "" for a node that is not an op of the dispatcher."""
    schema = torch_private.schema_of(node.target)
    return schema.name if schema else ""


def named_arguments(node: Node) -> dict[str, Any]:
    names = [argument.name for argument in torch_private.schema_of(node.target).arguments]
    given = dict(zip(names, node.args, strict=False)) | dict(node.kwargs)
    return {"input" if name == "self" else name: value for name, value in given.items()}


def all_arguments(node: Node) -> dict[str, Any]:
    """With the defaults too, in the schema's order."""
    named, arguments = named_arguments(node), torch_private.schema_of(node.target).arguments
    names = ["input" if x.name == "self" else x.name for x in arguments]
    return {
        name: named.get(name, x.default_value) for name, x in zip(names, arguments, strict=True)
    }


def sole_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def add_call(graph: fx.Graph, op: Any, *args: Any, **kwargs: Any) -> Node:
    """A new node, with its example."""
    node = graph.call_function(op, args, kwargs)
    node.meta["val"] = op(*fx.node.map_arg(args, value_of), **fx.node.map_arg(kwargs, value_of))
    return node


def operands_of(nodes: Collection[Node]) -> list[Node]:
    """Gives the other nodes that these read."""
    return [*dict.fromkeys(x for node in nodes for x in node.all_input_nodes if x not in nodes)]


def call_submodule(
    before: Node, name: str, submodule: nn.Module, inputs: Sequence[Any], example: Any
) -> Node:
    """Adds a submodule under a name that is free, and a node that calls it."""
    graph, count = before.graph, 0
    assert graph.owning_module is not None
    while hasattr(graph.owning_module, free := f"{name}_{count}" if count else name):
        count += 1
    graph.owning_module.add_submodule(free, submodule)
    with graph.inserting_before(before):
        call = graph.call_module(free, tuple(inputs))
    call.meta["val"] = example
    return call


def splice(node: Node, steps: fx.Graph, inputs: Sequence[Any]) -> None:
    """Puts the nodes of another graph in the place of one."""
    given = dict(zip(steps.find_nodes(op="placeholder"), inputs, strict=True))
    with node.graph.inserting_before(node):
        results: Any = node.graph.graph_copy(steps, given)
    if isinstance(results, Node):
        node.replace_all_uses_with(results)
    for user in list(node.users):
        user.replace_all_uses_with(results[user.args[1]])
        node.graph.erase_node(user)
    node.graph.erase_node(node)


def is_idle_cast(node: Node) -> bool:
    """Whether it returned its operand at export. Under autocast it may yet convert."""
    if op_name(node) not in ("aten::to", "aten::type_as") or named_arguments(node).get("copy"):
        return False
    source, result = value_of(node.args[0]), value_of(node)
    return isinstance(source, Tensor) and result is not None and source.dtype == result.dtype


def is_quantization(node: Node) -> bool:
    name = op_name(node)
    return name.startswith(("quantized_decomposed::", "torchao::")) or "fake_quantize_per" in name


def is_cheaper_to_repeat(node: Node) -> bool:
    """Whether reading its operand again takes no more memory traffic than reading its result."""
    if op_name(node) == "quantized_decomposed::dequantize_per_tensor":
        return True
    if op_name(node) not in CASTS:
        return False
    source = value_of(node.args[0]).dtype
    is_widening = source != torch.float32 and compute_type(source) == value_of(node).dtype
    return is_widening or is_idle_cast(node)

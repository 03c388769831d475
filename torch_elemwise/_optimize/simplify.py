"""Prepares a graph for partitioning, by removing or moving the nodes that would be in the way."""

from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import Node

from torch_elemwise._optimize.accumulation import add_in_place
from torch_elemwise._optimize.autocast import is_widened
from torch_elemwise._optimize.linear import restore_linear_layers
from torch_elemwise._optimize.memory import Writes, mutates
from torch_elemwise._optimize.moves import moves_elements, reduces
from torch_elemwise._optimize.nodes import (
    CASTS,
    SIZE_QUERIES,
    add_call,
    named_arguments,
    op_name,
    value_of,
)
from torch_elemwise._optimize.partition import partition
from torch_elemwise._optimize.translate import is_pointwise
from torch_elemwise._runtime import torch_private, torch_sizes

aten = torch.ops.aten
_COPY = "aten::copy"


def _source_of_dtype(node: Node) -> Node | None:
    """Finds the stored value whose dtype a node has under any autocast, if there is just one."""
    while is_pointwise(node) or moves_elements(node):
        tensors = [x for x in node.all_input_nodes if isinstance(value_of(x), Tensor)]
        chooses = op_name(node) in CASTS or reduces(node) or not isinstance(value_of(node), Tensor)
        if chooses or len(tensors) != 1 or is_widened(node):
            return None
        if value_of(tensors[0]).dtype != value_of(node).dtype:
            return None
        node = tensors[0]
    return node if node.op == "call_function" and value_of(node).is_floating_point() else None


def _check_source_instead(check: Any) -> None:
    """Removes a check of an intermediate, but keeps its effect where autocast would break it.

    A model may turn autocast off only if it is on, as the rotary embeddings of transformers do.
    Exported without it, that part would run in halves, and the check is all that shows this.
    """
    graph, dtype = check.graph, named_arguments(check).get("dtype")
    if dtype is not None and (source := _source_of_dtype(check.args[0])) is not None:
        with graph.inserting_before(source.next):
            graph.call_function(torch_private.check_metadata, (source,), {"dtype": dtype})
    graph.erase_node(check)


def remove_idle_nodes(graph: fx.Graph) -> None:
    """Removes dropout that is off, and export's checks of intermediates, which would store them."""
    node: Any
    for node in graph.nodes:
        if op_name(node) == "aten::dropout":
            named = named_arguments(node)
            if not named["train"] or named["p"] == 0:
                node.replace_all_uses_with(node.args[0])
                graph.erase_node(node)
        elif node.target is torch_private.check_metadata and (
            is_pointwise(node.args[0]) or moves_elements(node.args[0])
        ):
            _check_source_instead(node)


def _remove_unused_arithmetic(graph: fx.Graph) -> None:
    """Removes the pointwise ops on floats whose results nothing reads. They check no values."""
    for node in reversed(graph.nodes):
        is_tagged = torch.Tag.pointwise in getattr(node.target, "tags", ())
        is_unused = is_tagged and not node.users and is_pointwise(node) and not mutates(node)
        if is_unused and value_of(node).is_floating_point():
            graph.erase_node(node)


def _read_sizes_from_inputs(graph: fx.Graph) -> None:
    """Computes each size of an intermediate from those of the inputs, so that it is not stored."""
    known: dict[Any, Node] = {}
    dimensions: dict[Any, tuple[Node, int]] = {}
    for node in list(graph.nodes):
        value = value_of(node)
        if node.op == "placeholder" and isinstance(value, Tensor) and not value.is_nested:
            sizes = [(x, dim) for dim, x in enumerate(value.shape) if isinstance(x, torch.SymInt)]
            dimensions |= {torch_sizes.formula_of(x): (node, dim) for x, dim in sizes}
        if not isinstance(value, torch.SymInt):
            continue
        formula = torch_sizes.formula_of(value)
        is_query = op_name(node) in SIZE_QUERIES and node.all_input_nodes[0].op != "placeholder"
        needed = {formula} if formula in known or formula in dimensions else formula.free_symbols
        if not (is_query and needed and all(x in known or x in dimensions for x in needed)):
            known.setdefault(formula, node)
            continue
        with graph.inserting_before(node):
            for missing in [x for x in needed if x not in known]:
                known[missing] = add_call(graph, aten.sym_size.int, *dimensions[missing])
            if formula not in known:
                known[formula] = torch_sizes.compute_formula(formula, known)
                known[formula].meta["val"] = value
        node.replace_all_uses_with(known[formula])
        graph.erase_node(node)


def _spell_conversions(graph: fx.Graph) -> None:
    """Replaces the casts with which Dynamo turns a float that may vary into an operand."""
    node: Any
    target = torch.ops.prims.convert_element_type.default
    for node in reversed(graph.find_nodes(op="call_function", target=target)):
        source, dtype = node.args
        if value_of(source).dtype == dtype and all(map(is_pointwise, node.users)):
            node.replace_all_uses_with(source)
            graph.erase_node(node)
        elif not value_of(source).dim():  # or the two ops might choose other strides
            node.target, node.args, node.kwargs = torch_private.convert, (source,), {"dtype": dtype}


def _hoist_writes(graph: fx.Graph) -> None:
    """Moves each write that ends a functional graph up to the group that computes its value.

    It stays behind every reader of its operands. It can then be fused with that group.
    """
    writes_back = graph.find_nodes(op="call_function", target=aten.copy_.default)
    if not (copies := {x for x in writes_back if x.all_input_nodes[0].op == "placeholder"}):
        return
    nodes = list(graph.nodes)
    positions, writes = {node: i for i, node in enumerate(nodes)}, Writes(nodes, ())
    members = {x for x in nodes if is_pointwise(x) or moves_elements(x) or op_name(x) == _COPY}
    ends = {x: positions[group[-1]] for group in partition(nodes, members, (), ()) for x in group}
    last_use: dict[Node, int] = {}  # of each memory
    followers = list(nodes)  # the last of the nodes that now stand at each position
    for node in nodes:
        memories = [writes.memory_of(x) for x in (node, *node.all_input_nodes)]
        position = ends.get(node, positions[node])
        if node in copies:
            earliest = max(last_use[x] for x in memories)
            if earliest < position and nodes[earliest].op != "placeholder":
                followers[earliest].append(node)
                followers[earliest], position = node, earliest
        last_use.update({x: max(position, last_use.get(x, 0)) for x in memories})


def simplify(graph: fx.Graph, is_final: bool) -> None:
    """Applies each rewrite in turn. `is_final` is as for `rewrite`."""
    remove_idle_nodes(graph)
    _remove_unused_arithmetic(graph)
    _read_sizes_from_inputs(graph)
    if is_final:
        _spell_conversions(graph)
        restore_linear_layers(graph)
        _hoist_writes(graph)
        add_in_place(graph)

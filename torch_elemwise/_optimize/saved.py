"""Makes a compiled graph save copies of the inputs that may change before the backward pass.

The partitioner saves a graph's inputs and computes from them again. It misses a write that the
graph itself makes to a buffer, and those of _execute/snapshots.py.
"""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from torch_elemwise._execute.snapshots import needing_snapshots
from torch_elemwise._ir.reading import results_for
from torch_elemwise._ops.calls import PROGRAM_SCHEMA, ProgramCall, read_call
from torch_elemwise._optimize.memory import is_view
from torch_elemwise._optimize.nodes import add_call, has_same_shape, op_name, value_of
from torch_elemwise._optimize.translate import is_pointwise, is_program
from torch_elemwise._runtime import torch_compilers, torch_sizes


def _base_of(node: Node) -> Node:
    while is_view(node):
        node = node.all_input_nodes[0]
    return node


def _broadcasts(node: Node, operand: Node) -> bool:
    if not is_program(node):
        spreads = is_pointwise(node) or op_name(node) == "aten::expand"
        return spreads and not has_same_shape(value_of(operand), value_of(node))
    call = read_call(PROGRAM_SCHEMA, *map_arg((node.args, node.kwargs), value_of))
    if isinstance(call, ProgramCall) and call.program.has_moves:
        paths = needing_snapshots([x for x, _ in results_for(call.program, call.inputs)], ())
        return any(call.inputs[path[0].detail] is value_of(operand) for path in paths)
    # The results of a program may be smaller than its inputs.
    own, others = value_of(operand), [value_of(x) for x in node.all_input_nodes]
    return any(
        torch_sizes.example_number(x.numel()) > torch_sizes.example_number(own.numel())
        for x in others
        if isinstance(x, Tensor)
    )


def _read_by_pointwise_ops(graph: Graph) -> tuple[set[Node], set[Node]]:
    """Gives the nodes that such ops read, through views too, and those that they broadcast."""
    read, broadcast = set[Node](), set[Node]()
    for node in reversed(graph.nodes):
        if is_pointwise(node) or is_program(node) or (is_view(node) and node in read):
            operands = [x for x in node.all_input_nodes if isinstance(value_of(x), Tensor)]
            read.update(operands)
            broadcast.update(x for x in operands if node in broadcast or _broadcasts(node, x))
    return read, broadcast


def _save_copies(forward: Graph, backward: Graph, count: int, buffers: Collection[int]) -> None:
    """`count` is that of the forward graph's results, after which come the saved values."""
    inputs, output = forward.find_nodes(op="placeholder"), forward.output_node()
    writes = forward.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    written = {_base_of(node.args[0]) for node in writes}
    state = {inputs[i] for i in buffers}
    read, broadcast = ({x.name for x in nodes} for nodes in _read_by_pointwise_ops(backward))
    results: Any = output.args[0]
    results = list(results)
    for i, node in enumerate(results[count:], count):
        base = _base_of(node)
        may_change = node.name in broadcast or (base in state and node.name in read)
        if base.op == "placeholder" and (base in written or may_change):
            with forward.inserting_after(inputs[-1] if node is base else node):
                results[i] = add_call(forward, torch.ops.aten.clone.default, node)
    output.args = (tuple(results),)


def partition(joint: GraphModule, inputs: Any, **options: Any) -> tuple[GraphModule, GraphModule]:
    """Cuts a joint graph into its forward and its backward graph."""
    for node in joint.graph.nodes:
        is_slice = op_name(node) in ("aten::slice", "aten::select")
        if is_slice and _base_of(node).op == "placeholder":
            torch_compilers.forbid_recomputing(node)  # or all of a long table would be copied
    forward, backward = torch_compilers.partition_by_min_cut(joint, inputs, **options)
    # These are the module's parameters and buffers.
    static = options.get("static_lifetime_input_indices") or ()
    buffers = [i for i in static if not inputs[0][i].requires_grad]
    _save_copies(forward.graph, backward.graph, options["num_fwd_outputs"], buffers)
    forward.recompile()
    return forward, backward

"""Outlines each group with views, cat, reductions or writes into a region, which runs as one call.

The group's views are made again for the nodes after it, so aliases stay aliases.
"""

import contextlib
import operator
from collections.abc import Callable, Container, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import GraphModule, Node

from torch_elemwise._ir.layouts import dense_layout
from torch_elemwise._ir.table import DTYPES
from torch_elemwise._optimize.memory import IS_BUFFER, Writes, is_buffer, mutates, owns_its_operand
from torch_elemwise._optimize.moves import (
    is_alias,
    moves_elements,
    reduces,
    spelling_name,
    why_not_fast,
)
from torch_elemwise._optimize.nodes import (
    CASTS,
    bytes_of,
    call_submodule,
    is_idle_cast,
    op_name,
    operands_of,
    value_of,
)
from torch_elemwise._optimize.partition import partition
from torch_elemwise._optimize.region import Region
from torch_elemwise._optimize.report import Report
from torch_elemwise._optimize.subgraph import Subgraph
from torch_elemwise._optimize.translate import (
    Skip,
    Translation,
    check_tensors,
    is_pointwise,
    is_program,
    is_result_of_a_program,
    translate,
    translate_copy,
)
from torch_elemwise._runtime import torch_private, torch_sizes
from torch_elemwise._runtime.extension import _C
from torch_elemwise._spellings.tensors import input_value
from torch_elemwise._spellings.views import RESHAPES


def _has_example(value: Any) -> bool:
    """Says whether we take a value's type, and its sizes do not depend on data."""
    if isinstance(value, (list, tuple)):
        return all(map(_has_example, value))
    if isinstance(value, Tensor):
        return value.dtype in DTYPES and _has_example((*value.shape, *value.stride()))
    return torch_sizes.has_example(value)


def _example(node: Node) -> Any:
    """Gives a node's value at the example's sizes, so that reading it adds no guard."""
    value = value_of(node)
    if not isinstance(value, Tensor):
        return torch_sizes.example_number(value) if torch_sizes.has_example(value) else None
    if all(isinstance(x, int) for x in (*value.shape, *value.stride())):
        return value
    shape, strides = torch_sizes.example_layout_of(value)
    with torch_private.computing_examples(torch_private.fake_mode_of([value])):
        return value.new_empty_strided(shape, strides)


def _translation(node: Node, is_final: bool) -> Translation | None:
    """Gives a node's program, or None for a view, a cat, a reduction or a call of a program.

    Raises Skip for a node that cannot be in a region.
    """
    if not all(_has_example(value_of(x)) for x in (node, *node.all_input_nodes)):
        raise Skip
    if reduces(node) and why_not_fast(node):
        raise Skip
    if moves_elements(node) or is_idle_cast(node) or is_program(node):
        check_tensors(node)
        return None
    if op_name(node) in ("aten::copy", "aten::copy_"):
        return translate_copy(node)
    is_filled = op_name(node) in ("aten::zeros_like", "aten::ones_like", "aten::full_like")
    is_known = is_pointwise(node) or is_result_of_a_program(node) or is_filled
    if not is_known or op_name(node).startswith("quantized_decomposed"):
        raise Skip
    return translate(node, is_final)


class _Group:
    """Holds the nodes of one group with their translations, and the other nodes that they read."""

    def __init__(self, nodes: dict[Node, Translation | None]) -> None:
        self.nodes = nodes
        # A translation reads the number behind a tensor that only boxes it.
        numbers = [x for own in nodes.values() if own for x in own.inputs if x not in nodes]
        self.inputs = list(dict.fromkeys([*operands_of(nodes), *numbers]))

    def memory_of(self, node: Any) -> Node:
        while node in self.nodes and is_alias(node) and isinstance(node.args[0], Node):
            node = node.args[0]
        return node

    def hides(self, write: Any) -> bool:
        """Says whether a write goes to a tensor that the group made and nothing else reads."""
        target = write.args[0]
        while target in self.nodes and len(target.users) == 1:
            if not is_alias(target):
                return True
            if spelling_name(target) not in ("view", "reshape"):
                break
            target = target.args[0]
        return False

    def is_read_later(self, node: Node) -> bool:
        return not node.users.keys() <= self.nodes.keys()

    def work(self) -> list[Node]:
        """Gives the nodes that make a pass over memory."""
        return [x for x, own in self.nodes.items() if own or not (is_alias(x) or is_program(x))]

    def gains(self) -> bool:
        """Says whether it saves a pass that fusing only its pointwise nodes would not."""
        work = self.work()
        if len(work) < 2 or not any(self.nodes.values()):
            return False
        for node in work:
            own = self.nodes[node]
            reads = own.inputs if own else node.all_input_nodes
            sources = [x for x in reads if self.memory_of(x) in self.nodes]
            crosses = any(map(moves_elements, sources)) or (not own and bool(sources))
            is_write = mutates(node) and not owns_its_operand(node, self.nodes)
            if crosses or is_write or op_name(node) == "aten::copy_":
                return True
        return False

    def as_module(self, results: Sequence[Node]) -> tuple[GraphModule, dict[Node, Node]]:
        """Gives a module that runs the nodes, and its copy of each."""
        graph, copies = fx.Graph(), dict[Node, Node]()
        for node in self.inputs:
            copies[node] = graph.placeholder(f"x{len(copies)}")
            copies[node].meta |= {"val": value_of(node), IS_BUFFER: is_buffer(node)}
        for node in self.nodes:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output(tuple([copies[x] for x in results]))
        return GraphModule(torch.nn.Module(), graph), copies


def _replace(module: GraphModule, group: _Group, results: Sequence[Node], region: Region) -> None:
    graph, last = module.graph, next(reversed(group.nodes))
    examples = [value_of(x) for x in results]
    call = call_submodule(last, f"region_{last.name}", region, group.inputs, examples)
    with graph.inserting_before(last):
        moved = {x: graph.call_function(operator.getitem, (call, i)) for i, x in enumerate(results)}
        for old, new in moved.items():
            new.meta["val"] = value_of(old)

        def again(node: Any) -> Node:
            if node in group.nodes and node not in moved:
                moved[node] = again(node.args[0]) if mutates(node) else graph.node_copy(node, again)
            return moved.get(node, node)

        for node in [x for x in group.nodes if group.is_read_later(x)]:
            node.replace_all_uses_with(again(node), lambda user: user not in group.nodes)
    for node in reversed(group.nodes):
        graph.erase_node(node)


def _groups(nodes: Sequence[Node], stored: Container[Node], is_final: bool) -> list[_Group]:
    members: dict[Node, Translation | None] = {}
    functional, barriers = set[Node](), set[Node]()
    for node in (x for x in nodes if x.op.startswith("call")):
        if node.target is operator.getitem and node.args[0] not in members:
            continue
        with contextlib.suppress(Skip):
            members[node] = _translation(node, is_final)
        if mutates(node) and not (node in members and owns_its_operand(node, functional)):
            barriers.add(node)
        elif members.get(node) and op_name(node) not in CASTS:  # a cast may give its operand
            functional.add(node)
    groups = partition(nodes, members, barriers, stored, _C.max_ops)
    return [_Group({node: members[node] for node in group}) for group in groups]


def outline_regions(
    module: GraphModule,
    report: Report,
    is_final: bool,
    stored: Container[Node],
    rewrite: Callable[[GraphModule, Sequence[Node]], None],
) -> None:
    """Puts a region in the place of each group that gains by it.

    `rewrite` fuses the pointwise nodes of a module, given those that are written later.
    """
    nodes = list(module.graph.nodes)
    writes, chosen = Writes(nodes, ()), []
    for group in (x for x in _groups(nodes, stored, is_final) if x.gains()):
        last = next(reversed(group.nodes))
        has_writes = any(map(mutates, group.nodes))
        results = _results_of(group)
        if results is not None and (subgraph := _checked_subgraph(group, results)):
            # Our backward pass computes from the inputs again, where PyTorch's may not read them.
            later = [x for x in (*group.inputs, *group.nodes) if writes.come_after(last, x)]
            meets_a_write = has_writes or any(x in group.inputs for x in later)
            chosen.append((group, results, subgraph, later, not meets_a_write))
    # From the last, so that the inputs of each are still in the graph.
    for group, results, subgraph, later, allows_gradients in reversed(chosen):
        apart, copies = group.as_module(results)
        rewrite(apart, [copies[x] for x in later])
        report.groups += 1
        report.replaced += sum(is_pointwise(x) or reduces(x) for x in group.nodes)
        before = sum(bytes_of(x) for node in group.work() for x in {node, *node.all_input_nodes})
        report.bytes_saved += max(before - sum(map(bytes_of, (*group.inputs, *results))), 0)
        dtypes = [getattr(value_of(x), "dtype", None) for x in group.inputs]
        _replace(module, group, results, Region(subgraph, apart, dtypes, allows_gradients))


def _checked_subgraph(group: _Group, results: Sequence[Node]) -> Subgraph | None:
    """Gives the subgraph if its results have the examples' layouts, on which later views rely."""
    examples = list(map(_example, group.inputs))
    if any(isinstance(value_of(x), (list, tuple)) for x in (*group.inputs, *results)):
        return None  # the group was cut between a node and the picking of its results
    subgraph = Subgraph(list(group.inputs), group.nodes, results)
    try:
        with torch.no_grad():
            values = subgraph.build([input_value(i, x) for i, x in enumerate(examples)])
    except RuntimeError:
        return None
    for value, example in zip(values, map(_example, results), strict=True):
        layout = dense_layout(value.view, value.dtype)
        is_alike = (layout.shape, layout.dtype) == (example.shape, example.dtype)
        if not (is_alike and layout.has_strides_of(example)):
            return None
    return subgraph


def _results_of(group: _Group) -> list[Node] | None:
    """Gives the new tensors that later nodes read, or None if a view cannot be made again."""
    results: dict[Node, None] = {}
    pending = [x for x in group.nodes if group.is_read_later(x)]
    has_writes = any(mutates(x) and not group.hides(x) for x in group.nodes)
    for node in pending:
        if not is_alias(node) or (mutates(node) and group.hides(node)):
            results[node] = None
        elif has_writes and (spelling_name(node) in RESHAPES or is_idle_cast(node)):
            return None  # for other strides or dtypes it is a copy, of the values at its own time
        elif has_writes and spelling_name(node) == "detach":
            return None  # a write may give it a history, which a new one would lack
        else:
            sources = node.all_input_nodes[:1] if mutates(node) else node.all_input_nodes
            pending += [x for x in sources if x in group.nodes]
    return list(results)

"""Opens the subgraphs that export makes of `no_grad` blocks, so that their nodes can be frozen."""

from collections.abc import Container
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import GraphModule, Node

from torch_elemwise._optimize.memory import Writes, subgraphs_of
from torch_elemwise._optimize.nodes import call_submodule, splice, value_of
from torch_elemwise._optimize.region import Submodule
from torch_elemwise._optimize.report import Report
from torch_elemwise._runtime import torch_private


class StopGradient(Submodule):
    """Gives a tensor as `no_grad` sees it: with its tangent, which `detach` would drop."""

    def forward(self, x: Tensor) -> Tensor:
        is_hidden = torch.compiler.is_compiling() or torch_private.transforms_are_active()
        if not (is_hidden or x.requires_grad or torch_private.hides_derivatives()):
            return x
        with torch.no_grad():
            return x.clone()


def _may_be_differentiable(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.is_floating_point() or value.is_complex()
    return isinstance(value, (list, tuple))


def _may_need_gradients(graph: fx.Graph, blocks: Container[Node]) -> set[Node]:
    """The nodes that a float input may reach, directly or by a write outside the blocks."""
    writes, found = Writes(list(graph.nodes), blocks), set[Node]()
    for node in (x for x in graph.nodes if _may_be_differentiable(value_of(x))):
        if node.op == "placeholder" or writes.reach(node) or found & {*node.all_input_nodes}:
            found.add(node)
    return found


def _why_closed(block: Node, child: GraphModule, tracked: list[Node]) -> str | None:
    """`tracked` are the subgraph's inputs that may need a gradient."""
    if child.graph.find_nodes(op="get_attr"):
        return "it holds another subgraph"
    if tracked and block.args[0]:
        return "it turns gradients on"
    writes = Writes(list(child.graph.nodes), ())
    if any(writes.reach(x) or writes.is_returned(x) for x in tracked):
        return "it writes to, or returns a view of, a tensor that may need a gradient"
    return None


def open_grad_modes(module: GraphModule, report: Report) -> None:
    """An opened block reads its operands without their gradients, and so records nothing."""
    graph = module.graph
    blocks = [x for x in graph.nodes if torch_private.sets_grad_mode(x.target)]
    may_need = _may_need_gradients(graph, blocks) if blocks else set()
    # From the last, so that the operands of each are still the nodes that were examined.
    for block in reversed(blocks):
        (child,) = subgraphs_of(block).values()
        arguments: Any = block.args
        operands = dict(zip(child.graph.find_nodes(op="placeholder"), arguments[2:], strict=True))
        tracked = [inner for inner, outer in operands.items() if outer in may_need]
        if reason := _why_closed(block, child, tracked):
            report.skipped["set_grad_enabled", reason] += 1
            continue
        for inner in tracked:
            x = operands[inner]
            operands[inner] = call_submodule(block, "no_grad", StopGradient(), [x], value_of(x))
        splice(block, child.graph, [*operands.values()])
        graph.erase_node(arguments[1])

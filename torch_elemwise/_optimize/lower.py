"""Turns a final graph into the function that runs it, with as little Python as it can."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.fx import GraphModule

from torch_elemwise._ops import FUNCTIONS
from torch_elemwise._ops.dispatch import call_fused
from torch_elemwise._optimize.origins import prepare_final_graph
from torch_elemwise._optimize.products import route_products
from torch_elemwise._optimize.region import Region

aten = torch.ops.aten
# These take the op's arguments as they are, and skip the boxing that costs an overload 1 to 2 us.
_BINDINGS: dict[Any, Any] = {
    aten.add.Tensor: torch.add,
    aten.addmm.default: torch.addmm,
    aten.bmm.default: torch.bmm,
    aten.cat.default: torch.cat,
    aten.linear.default: torch.nn.functional.linear,
    aten.mm.default: torch.mm,
    aten.mul.Tensor: torch.mul,
    aten.permute.default: torch.permute,
    aten.reshape.default: torch.reshape,
    aten.scaled_dot_product_attention.default: torch.nn.functional.scaled_dot_product_attention,
    aten.sub.Tensor: torch.sub,
    aten.t.default: torch.t,
    aten.transpose.int: torch.transpose,
    aten.unsqueeze.default: torch.unsqueeze,
}
# A packet's hash changes when it is routed to its function.
_OUR_BINDINGS = {id(getattr(torch.ops.elemwise, name)): x for name, x in FUNCTIONS.items()}
_METHODS: dict[Any, str] = {aten.expand.default: "expand", aten.view.default: "view"}


def call_ops_directly(graph: fx.Graph) -> None:
    """Calls PyTorch's commonest ops by their Python bindings, and ours without their wrappers."""
    route_products(graph)
    node: Any
    for node in graph.nodes:
        if node.target in _BINDINGS:
            node.target = _BINDINGS[node.target]
        elif id(node.target) in _OUR_BINDINGS:
            node.target = _OUR_BINDINGS[id(node.target)]
        elif node.target in _METHODS:
            node.op, node.target = "call_method", _METHODS[node.target]
        elif node.target is torch.ops.elemwise.fused:
            node.target, node.args = call_fused, (tuple(node.args[0]), node.args[1])


def _call_regions_directly(graph: fx.Graph, owner: GraphModule) -> None:
    regions = {name: x for name, x in owner.named_children() if isinstance(x, Region)}
    node: Any
    for node in graph.nodes:
        if node.op == "call_module" and node.target in regions:
            node.op, node.target = "call_function", regions[node.target].as_final_function()


def _take_inputs_from_a_list(graph: fx.Graph) -> None:
    """Makes the graph empty the list of its inputs, so that each is freed after its last use."""
    inputs = graph.find_nodes(op="placeholder")
    with graph.inserting_before(next(iter(graph.nodes))):
        given = graph.placeholder("inputs")
        items = {
            x: graph.call_function(operator.getitem, (given, i))
            for i, x in enumerate(inputs)
            if x.users
        }
        graph.call_method("clear", (given,))
    for node in inputs:
        if node in items:
            node.replace_all_uses_with(items[node])
        graph.erase_node(node)


def lower(module: GraphModule) -> Callable[[list[Any]], Any]:
    """Gives a function that takes the list of the graph's inputs, and empties it."""
    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    prepare_final_graph(graph)
    call_ops_directly(graph)
    _call_regions_directly(graph, module)
    _take_inputs_from_a_list(graph)
    return GraphModule(module, graph).forward

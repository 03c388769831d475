"""Turns a final graph into the function that runs it, with as little Python as it can."""

import operator
from collections.abc import Callable
from typing import Any

from torch import fx
from torch.fx import GraphModule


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
    """Gives a function of the list of the graph's inputs. The module is of no other use after."""
    _take_inputs_from_a_list(module.graph)
    module.recompile()
    return module.forward

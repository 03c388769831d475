"""The steps of freezing, in their order."""

import torch
from torch import fx
from torch.fx import GraphModule, Node

from torch_elemwise._optimize.freezing.constants import Constants
from torch_elemwise._optimize.freezing.grad_modes import open_grad_modes
from torch_elemwise._optimize.freezing.layouts import correct_examples, follow_layouts
from torch_elemwise._optimize.freezing.masks import share_masks
from torch_elemwise._optimize.freezing.packing import Packer
from torch_elemwise._optimize.freezing.pairs import prepare_pairs
from torch_elemwise._optimize.freezing.weights import detach_parameters, guard_weights
from torch_elemwise._optimize.memory import Writes, owns_its_operand
from torch_elemwise._optimize.nodes import op_name
from torch_elemwise._optimize.report import Report
from torch_elemwise._optimize.translate import is_pointwise
from torch_elemwise._runtime import torch_private


def _from_inputs(graph: fx.Graph) -> set[Node]:
    found = set[Node]()
    for node in graph.nodes:
        if node.op == "placeholder" or not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


def _remove_checks(graph: fx.Graph) -> None:
    """Removes export's checks, which would keep each value that they read in memory.

    Those of inputs stay, and so do those of products of inputs, whose dtype autocast may change.
    """
    from_inputs = _from_inputs(graph)
    for node in graph.find_nodes(op="call_function", target=torch_private.check_metadata):
        is_product = op_name(node.args[0]) in ("aten::matmul", "aten::bmm") and node in from_inputs
        if node.args[0].op != "placeholder" and not is_product:
            graph.erase_node(node)


def _unseen_writes(graph: fx.Graph) -> set[Node]:
    """The in-place nodes whose target is made anew at each call, and read by nothing else."""
    from_inputs, unseen = _from_inputs(graph), set[Node]()
    for node in graph.nodes:
        is_in_place = op_name(node).endswith("_") and is_pointwise(node)
        if is_in_place and node.args[0] in from_inputs and owns_its_operand(node, unseen):
            unseen.add(node)
    return unseen


def freeze_weights(module: GraphModule, report: Report) -> None:
    graph = module.graph
    detach_parameters(module)
    open_grad_modes(module, report)
    _remove_checks(graph)
    unseen = _unseen_writes(graph)
    writes = Writes(list(graph.nodes), unseen)
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        correct_examples(graph)
        constants = Constants(module, writes)
        pools = prepare_pairs(graph, constants, writes)
        packer = Packer(graph, constants, writes, unseen, report)
        packer.run()
        report._folded += constants.fold()
        writes = Writes(list(graph.nodes), unseen)
        follow_layouts(graph, packer.layers | pools, writes)
        share_masks(graph, writes)
    if names := constants.frozen_names():
        guard_weights(module, names)

"""The steps of freezing, in their order."""

from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import GraphModule, Node

from torch_elemwise._optimize.freezing.constants import Constants
from torch_elemwise._optimize.freezing.layouts import follow_layouts
from torch_elemwise._optimize.freezing.packing import Packer
from torch_elemwise._optimize.freezing.pairs import prepare_pairs
from torch_elemwise._optimize.memory import Writes, mutates, owns_its_operand, subgraphs_of
from torch_elemwise._optimize.nodes import all_arguments, op_name, sole_user, splice, value_of
from torch_elemwise._optimize.report import Report
from torch_elemwise._runtime import torch_private

aten = torch.ops.aten
_OUT_OF_PLACE = {
    aten.relu_.default: aten.relu.default,
    aten.relu6_.default: aten.relu6.default,
    aten.hardtanh_.default: aten.hardtanh.default,
    aten.hardswish_.default: aten.hardswish.default,
    aten.hardsigmoid_.default: aten.hardsigmoid.default,
    aten.silu_.default: aten.silu.default,
    aten.leaky_relu_.default: aten.leaky_relu.default,
    aten.add_.Tensor: aten.add.Tensor,
    aten.mul_.Tensor: aten.mul.Tensor,
}


def _open_grad_modes(graph: fx.Graph) -> None:
    """Inference has no use for the subgraphs that export makes of `no_grad`."""
    for node in [x for x in graph.nodes if torch_private.sets_grad_mode(x.target)]:
        (child,) = subgraphs_of(node).values()
        holder: Any = node.args[1]
        if not child.graph.find_nodes(op="get_attr"):
            splice(node, child.graph, node.args[2:])
            graph.erase_node(holder)


def _remove_checks(graph: fx.Graph) -> None:
    """Of what is not an input. They would keep each value that they read in memory."""
    for node in graph.find_nodes(op="call_function", target=torch_private.check_metadata):
        if node.args[0].op != "placeholder":
            graph.erase_node(node)


def _remove_unseen_writes(graph: fx.Graph) -> None:
    for node in graph.nodes:
        if node.target in _OUT_OF_PLACE and owns_its_operand(node, ()):
            functional, target = _OUT_OF_PLACE[node.target], value_of(node)
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), value_of)
            result = functional(*args, **kwargs)
            same_strides = map(torch_private.known_equal, result.stride(), target.stride())
            if result.dtype == target.dtype and all(same_strides):
                node.target = functional


def _fold_batch_norm(node: Node, constants: Constants) -> bool:
    """Into the convolution before it."""
    named = all_arguments(node)
    convolution = named.pop("input")
    if (
        op_name(convolution) != "aten::conv2d"
        or sole_user(convolution) is not node
        or mutates(node)
    ):
        return False
    own = all_arguments(convolution)
    parts = [
        own["weight"],
        own["bias"],
        *[named[x] for x in ("weight", "bias", "running_mean", "running_var")],
    ]
    is_plain = value_of(node).dim() == 4 and "quantize" not in op_name(own["weight"])
    if not (is_plain and all(x in constants for x in parts)):
        return False
    weight, bias, gain, shift, mean, variance = (
        default if x is None else constants[x].double()
        for x, default in zip(parts, (1, 0, 1, 0, 0, 1), strict=True)
    )
    factor: Tensor = gain / (variance + named["eps"]) ** 0.5
    dtype = value_of(own["weight"]).dtype
    folded = weight * factor.view(-1, 1, 1, 1), (bias - mean) * factor + shift
    own["weight"], own["bias"] = (constants.new_node(x.to(dtype), convolution) for x in folded)
    convolution.args, convolution.kwargs = tuple(own.values()), {}
    node.replace_all_uses_with(convolution)
    node.graph.erase_node(node)
    return True


def freeze_weights(module: GraphModule, report: Report) -> None:
    graph = module.graph
    _open_grad_modes(graph)
    _remove_checks(graph)
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        _remove_unseen_writes(graph)
        writes = Writes(list(graph.nodes), ())
        constants = Constants(module, writes)
        for node in graph.find_nodes(op="call_function", target=aten.batch_norm.default):
            report._folded += not writes.reach(node) and _fold_batch_norm(node, constants)
        pools = prepare_pairs(graph, constants, writes)
        packer = Packer(module, constants, writes, report)
        packer.run()
        report._folded += constants.fold()
        follow_layouts(graph, packer.convolutions | pools, writes)
    read = {node.target for node in graph.find_nodes(op="get_attr")}
    for name, _ in list(module.named_buffers(recurse=False)):
        if name.startswith("frozen_") and name not in read:
            delattr(module, name)

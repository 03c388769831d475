"""Keeps images channels-last from one packed convolution to the next.

A node that may depend on its operand's strides, as a view does, gets the original ones back.
"""

from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import Node

from torch_elemwise._optimize.memory import Writes, gives_new_memory, mutates
from torch_elemwise._optimize.nodes import add_call, op_name, value_of
from torch_elemwise._optimize.translate import is_pointwise

_LAST, _FIRST = torch.channels_last, torch.contiguous_format
_TAKE_ANY_LAYOUT = {
    f"aten::{name}"
    for name in (
        "max_pool2d",
        "avg_pool2d",
        "adaptive_avg_pool2d",
        "mean",
        "cat",
        "batch_norm",
        "upsample_nearest2d",
        "upsample_bilinear2d",
        "pad",
    )
}


def _format_of(x: Any) -> torch.memory_format | None:
    if not isinstance(x, Tensor) or x.is_contiguous():
        return _FIRST if isinstance(x, Tensor) else None
    return _LAST if x.dim() == 4 and x.is_contiguous(memory_format=_LAST) else None


def has_usual_layout(node: Node) -> bool:
    return _format_of(value_of(node)) is not None


def _takes_any_layout(node: Node, writes: Writes) -> bool:
    if not has_usual_layout(node) or mutates(node) or writes.reach(node):
        return False
    return is_pointwise(node) or op_name(node) in _TAKE_ANY_LAYOUT


def follow_layouts(graph: fx.Graph, channels_last: set[Node], writes: Writes) -> None:
    """Nothing writes to the results of `channels_last`, so a copy is as good as one."""
    formats: dict[Node, Any] = {}  # the original ones, of the nodes that may have another now
    restored: dict[Node, Node] = {}
    for node in list(graph.nodes):
        turned, original = [x for x in node.all_input_nodes if x in formats], value_of(node)
        if node in channels_last:
            formats[node] = _format_of(original)
            node.meta["val"] = original.contiguous(memory_format=_LAST)
        elif turned and _takes_any_layout(node, writes):
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), value_of)
            formats[node], node.meta["val"] = _format_of(original), node.target(*args, **kwargs)
        elif turned and not (node.op == "call_module" and gives_new_memory(node)):
            for x in turned:
                if x not in restored:
                    with graph.inserting_before(node):
                        contiguous = torch.ops.aten.contiguous.default
                        restored[x] = add_call(graph, contiguous, x, memory_format=formats[x])
                node.replace_input_with(x, restored[x])

"""Finds the inputs that may change before the backward pass without autograd's noticing.

PyTorch does not count a write through `.data` or by a batch norm. Such writes go to the buffers of
modules and to inputs that are broadcast, so a backward pass reads a *snapshot*, or copy, of those.
"""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torch_elemwise._ir.layouts import known_same_shape
from torch_elemwise._ir.nodes import Node, in_order
from torch_elemwise._ir.table import REDUCTIONS
from torch_elemwise._runtime.extension import _C
from torch_elemwise._runtime.torch_sizes import is_known

_REAL = (Tensor, torch.nn.Parameter)
_VIEWS = ("slice", "permute", "reshape", "bitcast", "detach")


def path_from_input(node: Node) -> list[Node] | None:
    """Lists the nodes from an input to its last slice, if this node is only a view of an input."""
    views: list[Node] = []
    while node.op in _VIEWS:
        if views or node.op == "slice":
            views.append(node)
        node = node.operands[0]
    return [node, *reversed(views)] if node.op == "input" else None


def _read_by(node: Node) -> list[Node]:
    """Lists what a node's gradient may read. That of a product reads the weight's formula."""
    return node.sources if node.op == "product" else node.needed()


def _spreads(node: Node, operand: Node) -> bool:
    """Says whether a node broadcasts an operand, or looks it up more often than it has entries.

    A single index counts too, since it may be a step counter.
    """
    if node.op == "gather" and operand is node.operands[0]:
        return is_known(operand.shape[node.detail] < node.shape[node.detail])
    if node.op == "gather" and is_known(operand.count == 1):
        return True
    may_spread = node.is_step or node.op in ("expand", "gather")
    return may_spread and not known_same_shape(operand.shape, node.shape)


def needing_snapshots(outputs: Sequence[Node], always: Collection[int]) -> list[list[Node]]:
    """Gives such a path for each snapshot. Inputs at `always` need one even if not broadcast."""
    broadcast, found = set[Node](), {}
    for node in reversed(in_order(outputs, _read_by)):
        for operand in _read_by(node):
            is_broadcast = node.op not in REDUCTIONS and (
                _spreads(node, operand) or node in broadcast
            )
            if is_broadcast:
                broadcast.add(operand)
            path = None if node.op in _VIEWS else path_from_input(operand)
            if path and (is_broadcast or path[0].detail in always):
                found[path[-1]] = path
    return list(found.values())


def snapshot_of_buffer(buffer: Tensor, *operands: Any) -> Tensor:
    """Gives what a program is to read of a buffer. One that is broadcast is copied later."""
    if is_dynamo_compiling() or not torch.is_grad_enabled() or type(buffer) not in _REAL:
        return buffer
    tensors = [x for x in operands if type(x) in _REAL]
    is_recorded = any(x.requires_grad for x in tensors)
    is_whole = is_recorded and all(x.numel() <= buffer.numel() for x in tensors)
    return _C.snapshot(buffer) if is_whole else buffer

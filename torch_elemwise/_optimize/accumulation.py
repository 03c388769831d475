"""Keeps the sums of gradients in a final graph from taking more memory than eager PyTorch's.

Autograd adds each term as it arrives, in place if it can. A fused sum would hold them all.
"""

from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import Node

from torch_elemwise._optimize.memory import gives_new_memory, is_view
from torch_elemwise._optimize.moves import moves_elements
from torch_elemwise._optimize.nodes import CASTS, bytes_of, op_name, sole_user, value_of
from torch_elemwise._optimize.translate import is_pointwise
from torch_elemwise._runtime.torch_sizes import known_equal

aten = torch.ops.aten
_LARGE = 1 << 18  # bytes


def _large_sums(graph: fx.Graph) -> list[Node]:
    sums = graph.find_nodes(op="call_function", target=aten.add.Tensor)
    return [x for x in sums if len(x.all_input_nodes) == 2 and bytes_of(x) >= _LARGE]


def _is_made_by_pytorch(node: Node) -> bool:
    """Says whether a node is a new tensor from one of ATen's ops that we do not fuse."""
    is_fusible = is_pointwise(node) or moves_elements(node)
    return op_name(node).startswith("aten::") and gives_new_memory(node) and not is_fusible


def _origin(node: Node) -> Node:
    while is_view(node) or op_name(node) in (*CASTS, "aten::_unsafe_view"):
        node = node.all_input_nodes[0]
    return node


def partial_sums(graph: fx.Graph) -> set[Node]:
    """Gives the sums that are to be stored while PyTorch computes their next term."""
    sums, found = set(_large_sums(graph)), set()
    for node in sums:
        for total, term in (node.all_input_nodes, node.all_input_nodes[::-1]):
            is_later = _is_made_by_pytorch(_origin(term)) and _origin(term) > total
            if total in sums and sole_user(total) and is_later:
                found.add(total)
    return found


def _has_same_layout(a: Any, b: Tensor) -> bool:
    if not isinstance(a, Tensor) or (a.dtype, a.device, a.dim()) != (b.dtype, b.device, b.dim()):
        return False
    return all(map(known_equal, (*a.shape, *a.stride()), (*b.shape, *b.stride())))


def add_in_place(graph: fx.Graph) -> None:
    """Writes each sum that the graph returns over a term which nothing else reads."""
    output = graph.output_node()
    for node in (x for x in _large_sums(graph) if sole_user(x) is output):
        for term in node.all_input_nodes:
            is_spare = sole_user(term) and _is_made_by_pytorch(term)
            if is_spare and _has_same_layout(value_of(term), value_of(node)):
                with graph.inserting_after(node):
                    write = graph.call_function(aten.copy_.default, (term, node))
                write.meta["val"] = value_of(term)
                output.replace_input_with(node, write)
                break

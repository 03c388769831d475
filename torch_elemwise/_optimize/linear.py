"""Makes one call of the views and the product into which tracing has split a linear layer."""

from typing import Any

import torch
from torch import fx
from torch.fx import Node

from torch_elemwise._ir.layouts import dense_strides
from torch_elemwise._optimize.memory import Writes
from torch_elemwise._optimize.nodes import sole_user, value_of
from torch_elemwise._runtime import torch_private, torch_sizes

aten = torch.ops.aten
_RESHAPES = (aten.view.default, torch_private.unsafe_view)


def _unflattened(rows: Any, product: Node) -> tuple[Node, Node] | None:
    """Gives the operand and the result of a product for which batch dimensions were flattened."""
    result = sole_user(product)
    if result is None or rows.target not in _RESHAPES or result.target not in _RESHAPES:
        return None
    x, y = value_of(rows.args[0]), value_of(result)
    found = (*x.shape, *x.stride(), y.shape[-1])
    wanted = (*y.shape[:-1], value_of(rows).shape[1], *dense_strides(x.shape))
    wanted += (value_of(product).shape[1],)
    fits = x.dim() == y.dim() > 2 and all(map(torch_sizes.known_equal, found, wanted))
    return (rows.args[0], result) if fits else None


def restore_linear_layers(graph: fx.Graph) -> None:
    """Rewrites a final graph, in which each of those nodes would be a call from Python."""
    writes = Writes(list(graph.nodes), ())
    node: Any
    for node in [x for x in graph.nodes if x.target in (aten.mm.default, aten.addmm.default)]:
        *bias, rows, transposed = node.args
        if node.kwargs or transposed.target is not aten.t.default:
            continue
        weight = transposed.args[0]
        # With a bias and a batch it gives a view, to which autograd would not let the caller write.
        may_unflatten = all(value_of(x).dim() == 1 and not writes.is_returned(node) for x in bias)
        x, result = (may_unflatten and _unflattened(rows, node)) or (rows, node)
        node.target, node.args = aten.linear.default, (x, weight, *bias)
        if result is not node:
            result.replace_all_uses_with(node)
            node.meta["val"] = value_of(result)
            graph.erase_node(result)
        for unused in [x for x in dict.fromkeys((rows, transposed)) if not x.users]:
            graph.erase_node(unused)

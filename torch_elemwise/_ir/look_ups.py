"""The nodes that look elements up by indices, and that add terms to the elements which those name.

Each is the other's gradient. Their second operand has the indices, which broadcast to the shape of
the elements or terms. Their detail is the dimension of the table that the indices run along.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_elemwise._ir import nodes
from torch_elemwise._ir.layouts import Shape, resized
from torch_elemwise._ir.nodes import Move, Node
from torch_elemwise._ir.terms import where
from torch_elemwise._runtime.torch_sizes import known_equal


def gathered(table: Node, dim: int, indices: Node) -> Node:
    """Takes indices of the table's rank, whose other sizes are the table's or 1."""
    shape = resized(table.shape, dim, indices.shape[dim])
    return Node("gather", [table, indices], dim, shape, table.dtype, table.device)


def taken(table: Node, dim: int, indices: Node) -> Node:
    """Gives the table with the dimensions of `indices` in place of one, as `index_select` does."""
    column = resized((1,) * len(table.shape), dim, indices.count)
    flat = nodes.moved(nodes.reshaped(indices, column), Move("expand", column), table.device)
    return nodes.reshaped(gathered(table, dim, flat), resized(table.shape, dim, *indices.shape))


def from_either_end(indices: Node, size: Any) -> Node:
    """Makes the negative indices count from the end, as they do in Python."""
    given = nodes.term(indices).to(torch.int64)
    return where(given < 0, given + nodes.operand_term(size, torch.int64), given).value


def _scattered(terms: Node, dim: int, indices: Node, shape: Shape) -> Node:
    return Node("scatter_add", [terms, indices], dim, shape, terms.dtype, terms.device)


def shares(node: Node, seed: Node) -> Iterator[tuple[Node, Node]]:
    """Gives what the gradient of either node adds to that of its first operand."""
    (first, indices), dim = node.operands, node.detail
    if node.op == "gather":
        yield first, _scattered(seed, dim, indices, first.shape)
    else:
        yield first, gathered(seed, dim, indices)


def by_pytorch(node: Node, operands: Sequence[Tensor]) -> Tensor:
    """Computes either with PyTorch's op, for compilers, export, transforms and subclasses."""
    (first, indices), dim = operands, node.detail
    is_one_list = all(known_equal(size, 1) for size in resized(tuple(indices.shape), dim))
    if node.op == "gather" and is_one_list:
        return first.index_select(dim, indices.reshape(indices.shape[dim]))
    if node.op == "gather":
        return first.gather(dim, indices.long().expand(node.shape))
    return first.new_zeros(node.shape).scatter_add(dim, indices.long().expand(first.shape), first)

"""The graph of nodes, which says what a function computes for inputs of given dtypes and ranks.

Nodes share no memory, and their sizes may be symbolic. There are these kinds:

    leaf       input, number (an input that is no tensor), size, iota (0, 1, 2...), zeros
    step       an op of the table; one that is a reduction takes the last dimension
    move       slice, flip, permute, reshape, expand, bitcast and cat, which compute nothing
    sum_to     the sum that undoes broadcasting
    standalone scan, gather, scatter_add and product, each of which takes a pass of its own

With PyTorch's own symbolic sizes, `scatter` stands for a cat that puts a slice back.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from torch_elemwise._ir.layouts import CPU, Shape, broadcast, resized, same_shape
from torch_elemwise._ir.program import Kind, kind_of
from torch_elemwise._ir.sizes import Size, map_sizes
from torch_elemwise._ir.table import REDUCTIONS, STEPS
from torch_elemwise._ir.terms import Term

_T = TypeVar("_T")


class Move(NamedTuple):
    op: str  # one of MOVES
    shape: Shape  # of the result
    # (dimension, start, step) to slice, the dimension to flip, the order to permute, or a dtype
    detail: Any = None


# The moves that have one operand, and that strides can stand for.
MOVES = ("slice", "flip", "permute", "reshape", "expand", "bitcast")
STANDALONE = ("scan", "gather", "scatter_add", "product")


class Node:
    """One value. A step's operands have its compute type or are numbers, so none is promoted."""

    __slots__ = (
        "_links",
        "_starts",
        "detail",
        "device",
        "dtype",
        "encoding",
        "is_differentiable",
        "op",
        "operands",
        "requires_grad",
        "shape",
        "sources",
    )

    def __init__(
        self,
        op: str,
        operands: Sequence[Any],
        detail: Any,
        shape: Sequence[Any],
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        """`detail` is an input's position, a size, a step's options, or that of a move."""
        self.op, self.operands, self.detail = op, tuple(operands), detail
        self.shape, self.dtype, self.device = tuple(shape), dtype, device
        self.sources: list[Node] = [x for x in operands if type(x) is Node]  # all but literals
        # Whether it comes from a float tensor at all, and from one that may need a gradient.
        self.is_differentiable: bool = op == "input" and dtype.is_floating_point
        self.requires_grad: bool = False
        self._links = 0
        self._starts: list[Any] = []
        self.encoding: Any = None  # how a dequantized weight is stored; see products.py
        for source in self.differentiable():
            self.is_differentiable = True
            self.requires_grad |= source.requires_grad
            self._links |= source.links

    @property
    def is_step(self) -> bool:
        return self.op in STEPS

    @property
    def is_number(self) -> bool:
        return self.op in ("number", "size")

    @property
    def is_cast_of_a_tensor(self) -> bool:
        return self.op == "cast" and bool(self.sources) and not self.sources[0].is_number

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def kind(self) -> Kind:
        return self.dtype, bool(self.shape), self.is_number

    @property
    def may_require_grad(self) -> bool:
        """Says whether it needs a gradient, or is being exported and so may need one later."""
        return self.requires_grad or (self.is_differentiable and torch.compiler.is_exporting())

    @property
    def links(self) -> int:
        """Gives a bit for each input that may need a gradient, and would get one from this node."""
        if self.op != "input":
            return self._links
        return self.may_require_grad << (self.detail + 1 if type(self.detail) is int else 0)

    def starts(self) -> list[Any]:
        """Lists where each part of a cat starts, and then where the last one ends."""
        if not self._starts:
            sizes = (part.shape[self.detail] for part in self.operands)
            self._starts = list(itertools.accumulate(sizes, initial=0))
        return self._starts

    def as_move(self) -> Move:
        return Move(self.op, self.shape, self.detail)

    def needed(self) -> list["Node"]:
        """Lists the operands whose values it needs. A copy is spelled `where(True, new, old)`."""
        if self.op == "where" and self.operands[0] is True:
            new = self.operands[1]
            if isinstance(new, Node) and not new.is_number:
                return [new]
        if self.op == "product" and self.detail[0]:
            return self.sources[:-1]  # it reads the weight as that is stored
        return self.sources

    def differentiable(self) -> list["Node"]:
        """Lists the operands to which it passes a gradient."""
        if not self.dtype.is_floating_point or self.op in ("detach", "bitcast"):
            return []
        return [x for x in self.sources if x.is_differentiable]


def post_order(roots: Iterable[_T], operands_of: Callable[[_T], Sequence[_T]]) -> list[_T]:
    """Lists the roots and all that they are made from, each after its operands."""
    found: dict[_T, None] = {}
    pending = [(node, False) for node in list(roots)[::-1]]
    while pending:
        node, is_ready = pending.pop()
        if is_ready:
            found[node] = None
        elif node not in found:
            pending += [(node, True), *[(x, False) for x in operands_of(node)[::-1]]]
    return list(found)


def in_order(
    roots: Iterable[Node], operands_of: Callable[[Node], Sequence[Node]] = lambda x: x.sources
) -> list[Node]:
    """Lists nodes in post-order, by default with all their sources."""
    return post_order(roots, operands_of)


def copied(
    roots: Sequence[Node],
    changes: Mapping[Node, Node],
    size_of: Callable[[Size], Any] = lambda size: size,
) -> dict[Node, Node]:
    """Maps each node behind the roots to a copy, with some nodes and all sizes replaced."""
    found = dict(changes)
    for node in in_order(roots, lambda x: [] if x in changes else x.sources):
        if node not in changes:
            operands = [found[x] if isinstance(x, Node) else x for x in node.operands]
            detail, shape = map_sizes(size_of, (node.detail, node.shape))
            found[node] = Node(node.op, operands, detail, shape, node.dtype, node.device)
            found[node].requires_grad |= node.op == "input" and node.requires_grad
    return found


def with_equal_steps_merged(roots: Sequence[Node]) -> list[Node]:
    """Gives the roots, with one node for all that make the same steps on the same operands."""
    first: dict[Node, Node] = {}
    by_key: dict[Any, Node] = {}
    for node in in_order(roots):
        atoms = [first[x] if isinstance(x, Node) else repr(x) for x in node.operands]
        key = (node.op, node.dtype, *atoms, *node.detail.items()) if node.is_step else node
        first[node] = by_key.setdefault(key, node)
    return [first[x] for x in roots]


def input_node(position: int, value: Any, shape: Shape | None = None) -> Node:
    """Makes the node of a tensor, which has `shape` if that is given, or of a number."""
    if not isinstance(value, torch.Tensor):
        return Node("number", [], position, (), kind_of(value)[0], CPU)
    return Node(
        "input", [], position, value.shape if shape is None else shape, value.dtype, value.device
    )


def zeros(shape: Shape, dtype: torch.dtype, device: torch.device) -> Node:
    return Node("zeros", [], None, shape, dtype, device)


def zeros_like(node: Node, dtype: torch.dtype) -> Node:
    return zeros(node.shape, dtype, node.device)


def iota(count: Any, dtype: torch.dtype, device: torch.device, start: Any = 0) -> Node:
    """Makes `count` positions from `start` on, in float32, float64 or int64."""
    return Node("iota", [], start, (count,), dtype, device)


def size(value: Any) -> Node:
    """Makes a size into an integer number that steps can read."""
    return Node("size", [], value, (), torch.int64, CPU)


def moved(node: Node, move: Move, device: torch.device | None = None) -> Node:
    """Applies a move. `device` is for a 0-dim CPU value that is expanded."""
    if move.op == "reshape" and node.op == "reshape":
        node = node.operands[0]
    dtype, device = move.detail if move.op == "bitcast" else node.dtype, device or node.device
    if node.op == "zeros":
        return zeros(move.shape, dtype, device)
    is_idle = move.op in ("reshape", "expand", "bitcast") and same_shape(move.shape, node.shape)
    if is_idle and (dtype, device) == (node.dtype, node.device):
        return node
    return Node(move.op, [node], move.detail, move.shape, dtype, device)


def sliced(node: Node, dim: int, start: Any, count: Any, step: Any = 1) -> Node:
    return moved(node, Move("slice", resized(node.shape, dim, count), (dim, start, step)))


def flipped(node: Node, dim: int) -> Node:
    if node.op == "flip" and node.detail == dim:
        return node.operands[0]
    return moved(node, Move("flip", node.shape, dim))


def filled(shape: Shape, value: bool | int | float, model: Node) -> Node:
    """Makes a constant with the dtype and the device of `model`."""
    if repr(value) in ("0", "0.0", "False"):
        return zeros(shape, model.dtype, model.device)
    constant = step("cast", [value], {"dtype": model.dtype}, model.dtype)
    return moved(constant, Move("expand", shape), model.device)


def reshaped(node: Node, shape: Shape) -> Node:
    return moved(node, Move("reshape", shape))


def permuted(node: Node, order: Sequence[int]) -> Node:
    if list(order) == sorted(order):
        return node
    return moved(node, Move("permute", tuple([node.shape[i] for i in order]), tuple(order)))


def expanded_like(node: Node, model: Node) -> Node:
    return moved(node, Move("expand", model.shape), model.device)


def cat(parts: Sequence[Node], dim: int) -> Node:
    first, total = parts[0], sum(part.shape[dim] for part in parts)
    if len(parts) == 1:
        return first
    return Node("cat", parts, dim, resized(first.shape, dim, total), first.dtype, first.device)


def step(op: str, operands: Sequence[Any], options: Mapping[str, Any], dtype: torch.dtype) -> Node:
    sources = [x for x in operands if isinstance(x, Node)]
    if op == "cast" and sources and not sources[0].is_number and sources[0].dtype == dtype:
        return sources[0]
    shape = (
        sources[0].shape
        if len(sources) == 1
        else tuple(broadcast("fused", [x.shape for x in sources]))
    )
    shape = (*shape[:-1], 1) if op in REDUCTIONS else shape
    device = next((x.device for x in sources if x.device != CPU), CPU)
    return Node(op, operands, options, shape, dtype, device)


def cast(node: Node, dtype: torch.dtype) -> Node:
    return step("cast", [node], {"dtype": dtype}, dtype)


def detached(node: Node) -> Node:
    return step("detach", [node], {}, node.dtype) if node.may_require_grad else node


class _Nodes:
    """The target with which terms make nodes."""

    def emit(self, op: str, operands: Sequence[Term], dtype: torch.dtype) -> Node:
        values, first = [term.value for term in operands], int(op == "where")
        if op == "cast":
            return step(op, values, {"dtype": dtype}, dtype)
        if all(term.is_constant for term in operands[first:]):  # they would give the default dtype
            values[first] = self.emit("cast", operands[first : first + 1], operands[first].dtype)
        return step(op, values, {}, dtype)


def term(node: Node) -> Term:
    return Term(_Nodes(), node, node.dtype, not node.is_differentiable)


def operand_term(operand: Any, dtype: torch.dtype) -> Term:
    """Gives a node, a literal or a size as a term of `dtype`."""
    if isinstance(operand, (bool, int, float)):
        return Term(_Nodes(), 0, dtype).constant(operand)
    return term(cast(operand if isinstance(operand, Node) else size(operand), dtype))

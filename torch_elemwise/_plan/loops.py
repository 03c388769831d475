"""Writes the program of one loop: the steps that give some nodes at some places.

A reduction is done in the loop that reads it, if the axes along which it stays the same there
make up its row, or a span of that; see csrc/passes/rounds.h. Otherwise it is stored.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from torch_elemwise._ir.nodes import Node, in_order, zeros_like
from torch_elemwise._ir.program import Graph
from torch_elemwise._ir.table import REDUCTIONS
from torch_elemwise._plan import places
from torch_elemwise._plan.passes import Access, Source
from torch_elemwise._plan.places import AddAxis, Axes, Cut, Divide, Place, Store, UseRow
from torch_elemwise._runtime.extension import _C

# Past this, storing a value is cheaper than computing it at so many places.
_MOST_PLACES = 4
# A part of a row is computed in the pass that reduces the row, unless it is a smaller share.
_MOST_PARTS = 4


class Loop:
    """The steps that run over some axes, on one device."""

    def __init__(
        self, axes: Axes, device: torch.device, row: Axes, accesses: Mapping[Node, Access]
    ) -> None:
        """`row` has the positions of the axes that reductions run over."""
        self.axes, self.device, self.row, self._accesses = axes, device, row, accesses
        self.graph = Graph()
        self.visits = 0  # of nodes, which measures the time that it has taken to write
        self.outputs: list[tuple[Access, str]] = []
        self.inputs: dict[str, Access] = {}
        self.dtypes: dict[str, torch.dtype] = {}
        self._input_names: dict[Access, str] = {}
        self._names: dict[tuple[Node, Place], str] = {}
        self._zeros: set[str] = set()
        self._reductions: dict[Node, Axes] = {}  # the axes that each runs over

    def name_of(self, root: Node, place: Place) -> str:
        """Gives the step that computes a node at a place, or raises if this loop cannot."""
        visits: Counter[Node] = Counter()
        pending: list[tuple[Node, Place, Any]] = [(root, place, None)]
        while pending:
            node, where, operands = pending.pop()
            if (node, where) in self._names:
                continue
            if node in self._accesses:
                self._names[node, where] = self._input(self._accesses[node].at(where, self.axes))
            elif node.op in REDUCTIONS:
                self._names[node, where] = self._reduction(node, where)
            elif operands is not None:
                self._names[node, where] = self._step(node, [self._names[x] for x in operands])
            else:
                self.visits += 1
                visits[node] += node.op != "zeros"
                if visits[node] > _MOST_PLACES:
                    raise Store(node)
                operands = places.operands_at(node, where, self.axes)
                pending += [(node, where, operands), *[(*x, None) for x in operands[::-1]]]
        return self._names[root, place]

    def _reduction(self, node: Node, place: Place) -> str:
        (operand,) = node.operands
        length, free = operand.shape[-1], places.free_axes(place, self.axes)
        if node.device != self.device:
            raise Store(node)
        if length <= 1:
            return self.name_of(operand if length else zeros_like(node, node.dtype), place)
        count = math.prod(self.axes[axis] for axis in free)
        is_its_row = count == length
        if not self.row and is_its_row:
            raise UseRow(node, free)
        if not self.row and (
            not free or any(count * n == length for n in range(2, _MOST_PARTS + 1))
        ):
            raise AddAxis(node, length // count)
        if not is_its_row:
            raise Store(node)
        if free != self.row and not self._has_span(node, free, self.row):
            if all(self._has_span(*x, free) for x in self._reductions.items()) and self._reductions:
                raise UseRow(node, free)
            raise Store(node)
        self._reductions[node] = free
        try:
            terms = self.name_of(operand, places.along_row(place, self.axes, free))
        except Cut as cut:
            raise Store(operand) if cut.axis in self.row else cut from None
        except Store as wanted:
            # As for the mean of a loss: the terms are values of other rows, and so are few.
            is_of_rows = wanted.node.op in REDUCTIONS and wanted.node.count == operand.count
            raise Store(operand) if is_of_rows else wanted from None
        options = {} if free == self.row else {"span": int(length)}
        self.dtypes[name := self.graph.add(node.op, [terms], options)] = node.dtype
        return name

    def computed(self) -> set[Node]:
        return {node for node, _ in self._names if node.is_step and node not in self._accesses}

    def reductions(self) -> list[Node]:
        return list(self._reductions)

    def _has_span(self, reduction: Node, own: Axes, row: Axes) -> bool:
        """Says whether a reduction over some axes can run within that row."""
        length = reduction.operands[0].shape[-1]
        is_short = math.prod(self.axes[axis] for axis in row) <= _C.longest_spanned_row
        is_inner = len(own) < len(row) and own == row[-len(own) :]
        return is_inner and reduction.op != "sum" and is_short and _C.longest_span % length == 0

    def _place_of(self, root: Node) -> Place | None:
        """Finds a place that covers a node, if it is a pointwise function of one that is here."""
        count, ends = root.count, [(), *self._reductions.values()]

        def alike(node: Node) -> list[Node]:
            is_plain = node.op in ("reshape", "bitcast") or (
                node.is_step and node.op not in REDUCTIONS
            )
            return [x for x in node.needed() if is_plain and x.count == count]

        behind = set(in_order([root], alike))
        for node, place in self._names:
            is_computed = node in behind and node not in self._accesses
            if is_computed and places.free_axes(place, self.axes) in ends:
                return places.covering(node.shape, place, self.axes, root.shape)
        return None

    def try_adding(self, node: Node, target: Access) -> bool:
        """Makes a node one more output, if the loop computes its values already."""
        place = self._place_of(node) if node.device == self.device else None
        if place is None or (target.source is Source.SUMS and places.free_axes(place, self.axes)):
            return False
        try:
            self.outputs.append((target.at(place, self.axes), self.name_of(node, place)))
        except (AddAxis, Cut, Divide, Store, UseRow):
            return False
        return True

    def fits(self, outputs: Sequence[tuple[Access, str]]) -> bool:
        """Says whether one program can give these outputs."""
        if len(outputs) > _C.max_outputs:
            return False
        inputs, steps = self.graph.reach([name for _, name in outputs])
        reductions = sum(self.graph.steps[x].op in REDUCTIONS for x in steps)
        has_room = len(inputs) + len(outputs) + reductions <= _C.max_operands
        return has_room and len(inputs) <= _C.max_inputs and len(steps) <= 4 * _C.max_ops

    def _input(self, access: Access) -> str:
        if access not in self._input_names:
            name = self._input_names[access] = self.graph.input()
            self.inputs[name], self.dtypes[name] = access, access.dtype
        return self._input_names[access]

    def _step(self, node: Node, names: list[str]) -> str:
        if node.op == "zeros":
            self._zeros.add(name := self.graph.add("cast", [0], {"dtype": node.dtype}))
        elif node.op == "bitcast":
            name = self.graph.add("bitcast", names, {"dtype": node.dtype})
        elif not node.is_step or node.op == "detach" or len(names) < len(node.sources):
            return names[0]
        elif node.op == "add" and len(names) == 2 and not self._zeros.isdisjoint(names):
            return names[names[0] in self._zeros]  # as where a gradient has several parts
        else:
            sources = iter(names)
            atoms = [next(sources) if isinstance(x, Node) else x for x in node.operands]
            name = self.graph.add(node.op, atoms, node.detail)
        self.dtypes[name] = node.dtype
        return name

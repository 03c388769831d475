"""Groups the nodes that are to be written into loops, which end where a cat's parts do."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from torch_elemwise._ir.nodes import Node, in_order
from torch_elemwise._ir.table import REDUCTIONS
from torch_elemwise._plan import places
from torch_elemwise._plan.loops import Loop
from torch_elemwise._plan.passes import Access, Source
from torch_elemwise._plan.places import AddAxis, Axes, Cut, Divide, Place, Store, UseRow

# Past this many loops more than its cats have parts, a value is cheaper to store.
_MOST_LOOPS = 256

_Loops = dict[tuple[Axes, torch.device], dict[Axes, Loop]]  # by their axes, and then by their rows


class TooLong(Exception):
    """The function is too long to compute its values again in each loop that needs them."""


class Grouping:
    """Makes the loops of one function."""

    def __init__(self, accesses: Mapping[Node, Access], most_visits: float) -> None:
        """`accesses` has the nodes in memory. Past `most_visits` of nodes, it raises TooLong."""
        self._accesses, self.visits_left = accesses, most_visits

    def loops_for(
        self, targets: Sequence[tuple[Node, Access]], behind: Sequence[Node]
    ) -> list[Loop]:
        """Gives the loops that write some nodes, for which those `behind` are still to compute."""
        loops: _Loops = {}
        reductions: dict[Node, int] = {}  # a bit for each one that a node needs
        count = 0
        for node in behind:
            bits = (node.op in REDUCTIONS) << count
            count += node.op in REDUCTIONS
            for operand in node.needed():
                bits |= reductions.get(operand, 0)
            reductions[node] = bits

        def order(target: tuple[Node, Access]) -> tuple[Any, ...]:
            """Those with fewer reductions or elements come later, and may join an earlier loop."""
            needed = reductions.get(target[0], 0).bit_count()
            return -needed, -target[0].count if needed else 0

        for node, target in sorted(targets, key=order):
            with_rows = (
                x for alike in loops.values() for x in alike.values() if x.row and x.outputs
            )
            if 0 not in node.shape and not any(x.try_adding(node, target) for x in with_rows):
                self._add(loops, node, target, bool(reductions.get(node)))
        return [loop for alike in loops.values() for loop in alike.values() if loop.outputs]

    def _name_in(self, loop: Loop, node: Node, place: Place) -> str:
        if self.visits_left < 0:
            raise TooLong
        self.visits_left += loop.visits
        try:
            return loop.name_of(node, place)
        finally:
            self.visits_left -= loop.visits

    def _cats_behind(self, root: Node) -> list[Node]:
        found = in_order([root], lambda x: [] if x in self._accesses else x.needed())
        return [x for x in found if x.op == "cat" and x not in self._accesses]

    def _add(self, loops: _Loops, node: Node, target: Access, reduces: bool) -> None:
        """Makes a node an output of one loop, or of one for each of its parts."""
        pending: list[Any] = [(*places.everywhere(node.shape), ())]
        is_summed, changes, most_changes = target.source is Source.SUMS, 0, _MOST_LOOPS
        while pending:
            axes, place, row = pending.pop()
            alike = loops.setdefault((axes, node.device), {})
            if not reduces:
                row = next((x.row for x in alike.values() if x.outputs), row)
            loop = alike.get(row) or alike.setdefault(
                row, Loop(axes, node.device, row, self._accesses)
            )
            try:
                name = self._name_in(loop, node, place)
            except UseRow as wanted:
                pending.append((axes, place, wanted.row))
            except AddAxis as wanted:
                if is_summed:
                    raise Store(wanted.node) from None
                pending.append((*places.extended(axes, place, wanted.size), ()))
            except (Cut, Divide) as change:
                if is_summed and isinstance(change, Cut):
                    raise Store(node) from None
                if (changes := changes + 1) == _MOST_LOOPS:
                    cats = self._cats_behind(node)
                    most_changes += sum(len(x.operands) for x in cats)
                # A cat needs a loop for each part, but cats that cross each other multiply them.
                if changes == most_changes and len(cats) > 1:
                    raise Store(cats[0]) from None
                parts = places.changed(axes, place, change)[::-1]
                if isinstance(change, Cut):  # a part may have no reduction
                    parts = [places.without_free_axes(*part) for part in parts]
                pending += [(*part, ()) for part in parts]
            else:
                output = target.at(place, axes)
                if loop.inputs.get(name) != output:  # or else this part is in its place already
                    loop.outputs.append((output, name))

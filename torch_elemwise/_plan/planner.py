"""Plans the passes over memory that compute some nodes.

Moves are pushed back to the inputs, where they are only strides. So a slice of a result is the same
steps on slices of the inputs, and the parts of a cat are loops that write parts of one tensor.
Loops of one shape then share a pass, which reads their common inputs once.

A node is stored only where no loop can compute it, and the rest is computed again by each pass that
needs it. That would make the work grow with the square of a long function's length. Such a function
is planned again, with each value stored that is read twice.
"""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from torch_elemwise._ir.layouts import CPU, Shape, dense_strides, expanded_strides, reshaped_strides
from torch_elemwise._ir.nodes import MOVES, STANDALONE, Node, in_order, zeros_like
from torch_elemwise._ir.table import HALVES, REDUCTIONS
from torch_elemwise._plan.grouping import Grouping, TooLong
from torch_elemwise._plan.limits import passes_of
from torch_elemwise._plan.loops import Loop
from torch_elemwise._plan.passes import Access, Buffer, Pass, Source, may_write_at_once
from torch_elemwise._plan.places import Store
from torch_elemwise._plan.standalone import direct_target, plan_standalone

# A function is long if a step is computed more often than this, or more stores wait on each other.
_MOST_REPEATS = 5
# It is also long once loops have visited its nodes this often on average, beyond a first allowance.
_MOST_VISITS, _FREE_VISITS = 8, 8000
# In a long function, no more steps than this follow each other without a store.
_LONGEST_CHAIN = 32

_Target = tuple[Node, Access]


class Passes(NamedTuple):
    buffers: dict[int, Buffer]  # the new ones, by position. The first are the results
    passes: list[Pass]
    saved: dict[Node, int]  # the buffer of each node that was saved


def _behind_bitcast(target: _Target) -> _Target:
    """Gives a bitcast's operand, which can be written to the same bytes."""
    node, access = target
    if node.op != "bitcast":
        return target
    return node.operands[0], access._replace(dtype=node.operands[0].dtype)


def _parts_of(target: _Target) -> list[_Target]:
    """Gives the operands of a cat or a reshape with their places, if strides can say those."""
    node, access = target
    if node.op == "cat":
        stride, starts = access.strides[node.detail], node.starts()
        offsets = (access.offset + start * stride for start in starts)
        return [
            (x, access._replace(offset=y)) for x, y in zip(node.operands, offsets, strict=False)
        ]
    if node.op != "reshape":
        return []
    strides = reshaped_strides(node.shape, access.strides, node.operands[0].shape)
    return [] if strides is None else [(node.operands[0], access._replace(strides=strides))]


def _in_parts(targets: Sequence[_Target]) -> list[_Target]:
    """Gives what was written through views, each part in the shape that it was computed in."""
    found, pending = [], list(targets)[::-1]
    while pending:
        parts = _parts_of(target := pending.pop())
        pending += parts[::-1]
        found += [] if parts else [target]
    return found


def _is_by_value(node: Node) -> bool:
    return not node.shape and node.device == CPU


class _Planner:
    def __init__(
        self,
        buffers: Sequence[Buffer | None],
        input_count: int,
        node_count: int,
        to_save: Collection[Node],
    ) -> None:
        """Takes the buffers of the inputs and the results, with None for a number."""
        self.buffers, self.passes = list(buffers), list[Pass]()
        self.saved: dict[Node, int] = {}
        self._input_count, self._to_save = input_count, to_save
        self._accesses: dict[Node, Access] = {}  # of the nodes that lie in memory
        self._homes: dict[Node, Access] = {}  # in a result, for a node that is a part of it
        self._storing: set[Node] = set()
        self._repeats: Counter[Node] = Counter()
        self._depth, self._is_long = 0, False
        self._grouping = Grouping(self._accesses, _FREE_VISITS + _MOST_VISITS * node_count)

    def whole(self, position: int, dtype: torch.dtype) -> Access:
        buffer = self.buffers[position]
        if buffer is None or (
            position < self._input_count and not buffer.shape and buffer.device == CPU
        ):
            return Access(Source.VALUE, position, dtype, 0, ())
        return Access(Source.MEMORY, position, dtype, 0, buffer.strides)

    def new(self, shape: Shape, dtype: torch.dtype, device: torch.device) -> Access:
        self.buffers.append(Buffer(shape, tuple(dense_strides(shape)), dtype, device))
        return self.whole(len(self.buffers) - 1, dtype)

    def find_homes(self, result: Node, access: Access) -> None:
        """Notes where the parts of a result lie, so that one which is stored need not be copied."""
        pending = [(result, access)]
        while pending:
            node, home = pending.pop()
            if self._homes.setdefault(node, home) is home:
                pending += _parts_of((node, home))

    def _room_for(self, node: Node) -> Access:
        """Gives the memory to store a node in. If it is stored again, that is contiguous."""
        self._storing.add(node)
        if node in self._homes and node not in self._to_save and node not in self._accesses:
            return self._homes[node]
        access = self.new(node.shape, node.dtype, node.device)
        if node in self._to_save:
            self.saved[node] = access.buffer
        return access

    def store(self, *nodes: Node) -> None:
        """Computes some nodes, which are read from memory from then on."""
        accesses = {x: self._room_for(x) for x in nodes}
        self._depth += 1
        if self._depth > _MOST_REPEATS and not self._is_long:
            raise TooLong
        self.compute(list(accesses.items()))
        self._depth -= 1
        self._accesses.update(accesses)

    def is_in_memory(self, node: Node) -> bool:
        self._find_accesses([node])
        access = self._accesses.get(node)
        if access is None:
            return False
        is_tensor = access.source is Source.VALUE and self.buffers[access.buffer] is not None
        if is_tensor and node.device == CPU:
            self._accesses[node] = access = access._replace(source=Source.MEMORY)
        return access.source is Source.MEMORY

    def _before_views(self, node: Node) -> Node:
        """Gives the node to store for one, where strides can make it of that with no waste."""
        while node.op in ("permute", "reshape", "expand", "flip", "detach"):
            (source,) = node.operands
            if source in self._accesses or _is_by_value(source):
                break
            node = source
        return node

    def in_memory(self, *nodes: Node) -> list[Access]:
        for choose in (self._before_views, lambda node: node):
            if missing := [choose(x) for x in nodes if not self.is_in_memory(x)]:
                self.store(*missing)
        return [self._accesses[x] for x in nodes]

    def store_shared_values(self, roots: Sequence[Node]) -> None:
        """Stores, from the inputs on, each value that several steps read."""
        self._is_long, self._grouping.visits_left = True, math.inf
        found = in_order(roots, Node.needed)
        readers, lengths = Counter(roots), dict[Node, int]()
        for node in reversed(found):
            for operand in dict.fromkeys(node.needed()):
                readers[operand] += readers[node] if node.op in (*MOVES, "detach") else 1
        for node in found:
            lengths[node] = 1 + max([lengths[x] for x in node.needed()], default=0)
            is_computed = bool(node.sources) and node.op not in (*MOVES, "detach")
            # A few steps on single values, or a widening, cost nothing to compute again.
            is_free = lengths[node] <= (
                _LONGEST_CHAIN if _is_by_value(node) else 2 if node.op == "cast" else 0
            )
            is_worth_it = (
                readers[node] > 1 or lengths[node] > _LONGEST_CHAIN or node.op in STANDALONE
            )
            if node.op == "sum_to" or (is_computed and is_worth_it and not is_free):
                if node not in self._accesses:
                    self._sum([node], []) if node.op == "sum_to" else self.store(node)
                lengths[node] = 1

    def _behind(self, roots: Sequence[Node]) -> list[Node]:
        """Lists what is still to be computed for some nodes."""
        found = in_order(roots, lambda x: [] if x in self._accesses else x.needed())
        return [x for x in found if x not in self._accesses]

    def _with_kin(self, node: Node, roots: Sequence[Node]) -> list[Node]:
        """Reductions of one shape are stored together, since they read the same values."""
        if node.op not in REDUCTIONS or node in self._storing:
            return [node]
        kin = (x for x in self._behind(roots) if x.op in REDUCTIONS and x not in self._storing)
        return [x for x in kin if x.operands[0].shape == node.operands[0].shape] or [node]

    def _find_accesses(self, roots: Sequence[Node]) -> None:
        known = self._accesses
        for node in self._behind(roots):
            if node.op in ("input", "number"):
                known[node] = self.whole(node.detail, node.dtype)
            elif node.op == "size":
                known[node] = Access(Source.SIZE, 0, node.dtype, node.detail, ())
            elif node.op == "iota":
                known[node] = Access(Source.IOTA, 0, node.dtype, node.detail, (1,))
            elif node.op in (*MOVES, "detach") and (source := known.get(node.operands[0])):
                found = source.moved(node)
                if found:
                    known[node] = found

    def _run_standalone_ops(self, targets: Sequence[_Target]) -> list[_Target]:
        """Plans those that some targets need, and gives the targets that are still to write."""
        roots = [node for node, _ in targets]
        behind = self._behind(roots)
        if not (found := [x for x in behind if x.op in STANDALONE]):
            return list(targets)
        readers = Counter([*roots, *[x for node in behind for x in node.needed()]])
        direct: dict[Node, tuple[int, Access]] = {}
        for i, (root, target) in enumerate(targets):
            if target.buffer >= self._input_count and (own := direct_target(root, target)):
                node, access = own
                is_wanted_elsewhere = node in self._to_save and node not in self._storing
                if not is_wanted_elsewhere and (access.dtype == node.dtype or readers[node] == 1):
                    direct.setdefault(node, (i, access))
        left = dict(enumerate(targets))
        for node in (x for x in found if x not in self._accesses):
            if node not in direct:
                self.store(node)
                continue
            i, access = direct[node]
            plan_standalone(node, access, self)
            self._accesses.update([left.pop(i)])
            if access.dtype == node.dtype:
                self._accesses[node] = access
        return list(left.values())

    def compute(self, targets: Sequence[_Target]) -> None:
        """Writes each node to its target. What needs no sum shares the passes of the first sums."""
        targets = self._run_standalone_ops(targets)
        while True:
            waits: dict[Node, bool] = {}  # for a sum that is not stored yet
            sums = []
            for node in self._behind([node for node, _ in targets]):
                waits[node] = any(waits.get(x) for x in node.needed())
                if node.op == "sum_to":
                    sums += [] if waits[node] else [node]
                    waits[node] = True
            if not sums:
                return self._write(targets)
            ready = [x for x in targets if not waits.get(x[0])]
            targets = [x for x in targets if waits.get(x[0])]
            rounded = self._rounded_sums(sums, targets)
            self._sum([x for x in sums if x not in rounded], ready, rounded)

    def _rounded_sums(self, sums: Sequence[Node], targets: list[_Target]) -> dict[Node, Access]:
        """Takes out the targets that only round a sum, since CUDA does that as it finishes one."""
        found = {}
        for target in list(targets):
            (rounded, access), others = target, [x for x in targets if x is not target]
            if rounded.op != "cast" or rounded.device == CPU or rounded.dtype not in HALVES:
                continue
            node = rounded.operands[0]
            strides: Any = access.strides
            if node.op == "reshape":
                strides = reshaped_strides(node.shape, strides, node.operands[0].shape)
                node = node.operands[0]
            is_plain = node in sums and node.dtype == torch.float32 and strides is not None
            if is_plain and node not in self._behind([x for x, _ in others]):
                found[node], targets[:] = access._replace(strides=strides), others
        return found

    def _sum(
        self,
        sums: Sequence[Node],
        others: Sequence[_Target],
        rounded: Mapping[Node, Access] | None = None,
    ) -> None:
        accesses, targets = {x: self._room_for(x) for x in sums}, list(others)
        for node, access in {**accesses, **(rounded or {})}.items():
            (terms,) = node.operands
            if 0 in terms.shape:
                targets.append((zeros_like(node, access.dtype), access))
            else:
                strides = expanded_strides(node.shape, access.strides, terms.shape)
                targets.append((terms, access._replace(source=Source.SUMS, strides=strides)))
        self._write(targets)
        self._accesses.update(accesses)

    def _write(self, targets: Sequence[_Target]) -> None:
        targets = [x if x[1].source is Source.SUMS else _behind_bitcast(x) for x in targets]
        roots = [node for node, _ in targets]
        while True:
            self._find_accesses(roots)
            try:
                loops = self._grouping.loops_for(targets, self._behind(roots))
                break
            except Store as wanted:
                self.store(*self._with_kin(wanted.node, roots))
        computed = [x for x in set[Node]().union(*map(Loop.computed, loops)) if not _is_by_value(x)]
        self._repeats.update(computed)
        if not self._is_long and any(self._repeats[x] > _MOST_REPEATS for x in computed):
            raise TooLong
        for loop in loops:
            self._save_reductions_of(loop)
            self._pass_by_value(loop)
            self.passes += passes_of(loop, self._input_count, self.new)

    def _pass_by_value(self, loop: Loop) -> None:
        """Makes a GPU's loop take by value each element that it reads from the CPU's memory."""
        for name, access in loop.inputs.items():
            buffer = self.buffers[access.buffer] if access.source is Source.MEMORY else None
            if buffer and buffer.device != loop.device:
                if buffer.device != CPU or any(access.strides):
                    raise NotImplementedError("te.fuse: a stored value is on another device")
                loop.inputs[name] = access._replace(source=Source.VALUE)

    def _save_reductions_of(self, loop: Loop) -> None:
        """Stores those that the backward pass could read, where that takes no further pass."""
        for node in loop.reductions():
            if node in self.saved or node not in self._to_save:
                continue
            access, outputs = self.new(node.shape, node.dtype, node.device), list(loop.outputs)
            if loop.try_adding(node, access) and loop.fits(loop.outputs):
                self.saved[node] = access.buffer
            else:
                loop.outputs = outputs
                self.buffers.pop()


def plan_passes(
    inputs: Sequence[Buffer | None],
    results: Sequence[tuple[Node, Sequence[Any]]],
    writes: Mapping[int, Node],
    to_save: Collection[Node] = (),
) -> Passes:
    """Plans some results, each with its strides, and the new values of some inputs.

    A node in `to_save` is left in a contiguous buffer, if that costs next to nothing.
    """
    count = len(inputs)
    buffers = [*inputs, *[Buffer(x.shape, tuple(y), x.dtype, x.device) for x, y in results]]
    found = in_order([*[node for node, _ in results], *writes.values()])
    # Rows of a view, such as blocks of a flattened matrix, may fit no loop over the input's shape.
    updates_rows = not results and any(x.op in REDUCTIONS for x in found)

    def planned(is_at_once: bool, is_long: bool = False) -> _Planner:
        planner = _Planner(buffers, count, len(found), to_save)
        new = [(x, planner.whole(i, x.dtype)) for i, (x, _) in enumerate(results, count)]
        written = [(x, planner.whole(i, x.dtype)) for i, x in writes.items()]
        for target in new:
            planner.find_homes(*target)
        try:
            if is_long:
                planner.store_shared_values([node for node, _ in (*new, *written)])
            if is_at_once:
                planner.compute(_in_parts(written) if updates_rows else [*new, *written])
                return planner
            # Each gets a node of its own, since its value may be a part of an input.
            written = [(Node("detach", [x], {}, x.shape, x.dtype, x.device), y) for x, y in written]
            for node, _ in written:
                planner.store(node)
            planner.compute(new)
            planner.compute(written)
        except TooLong:
            return planned(is_at_once, is_long=True)
        return planner

    planner = planned(is_at_once=True)
    if not may_write_at_once(planner.passes, count):
        planner = planned(is_at_once=False)
    made: Any = planner.buffers[count:]
    return Passes(dict(enumerate(made, count)), planner.passes, planner.saved)

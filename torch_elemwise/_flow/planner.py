"""Plans the passes over memory that compute a flow.

Moves are pushed back to the inputs, where they are only strides. So a slice of a result is the same
steps on slices of the inputs, and the parts of a cat are loops that write parts of one tensor.
Loops of one shape then share a pass, which reads their common inputs once.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from torch_elemwise._flow import places
from torch_elemwise._flow.loops import Loop, fits, joins, pass_of
from torch_elemwise._flow.nodes import CPU, MOVES, Node, in_order, resized, zeros_like
from torch_elemwise._flow.passes import Access, Buffer, Pass, may_write_at_once
from torch_elemwise._flow.places import Axes, Cut, Divide, Rows, Store
from torch_elemwise._flow.tensors import expanded_strides, reshaped_strides
from torch_elemwise._ir.stages import split
from torch_elemwise._ir.table import REDUCTIONS
from torch_elemwise._ops.fake import dense_strides

# Past this, storing a value is cheaper than computing it in so many loops.
_MOST_LOOPS = 256


class Plan(NamedTuple):
    buffers: list[Buffer | None]  # the new ones, of which the first are the results
    passes: list[Pass]
    kept: dict[Node, int]  # the position of a reduction's buffer among those


def _moved(access: Access | None, node: Node) -> Access | None:
    """Where a move's elements lie, if its operand's are in memory and strides can say it."""
    if access is None or node.op == "detach":
        return access
    before, strides = node.operands[0].shape, access.strides
    if node.op == "narrow":
        dim, start, step = node.detail
        access = access._replace(offset=access.offset + start * strides[dim])
        return access._replace(strides=resized(strides, dim, strides[dim] * step))
    if node.op == "permute":
        return access._replace(strides=tuple([strides[dim] for dim in node.detail]))
    if node.op == "bitcast":
        return access._replace(dtype=node.dtype)
    found = (expanded_strides if node.op == "expand" else reshaped_strides)(
        before, strides, node.shape
    )
    return None if found is None else access._replace(strides=found)


def _behind_bitcast(target: tuple[Node, Access]) -> tuple[Node, Access]:
    """Its operand can be written to the same bytes."""
    node, access = target
    if node.op != "bitcast":
        return target
    return node.operands[0], access._replace(dtype=node.operands[0].dtype)


class _Planner:
    def __init__(
        self,
        buffers: Sequence[Buffer | None],
        input_count: int,
        given: Mapping[Node, int],
        worth_keeping: Collection[Node],
    ) -> None:
        """A number has no buffer. The other arguments are those of plan_passes."""
        self.buffers, self.passes = list(buffers), list[Pass]()
        self._input_count = input_count
        self._accesses = {node: self.whole(i, node.dtype) for node, i in given.items()}
        self._storing: set[Node] = set()
        self._worth_keeping = worth_keeping
        self.kept: dict[Node, Access] = {}
        self._homes: dict[Node, Access] = {}  # of the totals that are summed straight into a result

    def whole(self, position: int, dtype: torch.dtype) -> Access:
        buffer = self.buffers[position]
        is_by_value = buffer is None or (
            position < self._input_count and not buffer.shape and buffer.device == CPU
        )
        return Access(position, dtype, 0, buffer.strides if buffer else (), is_by_value)

    def _new(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Access:
        self.buffers.append(Buffer(tuple(shape), tuple(dense_strides(shape)), dtype, device))
        return self.whole(len(self.buffers) - 1, dtype)

    def _contiguous(self, node: Node) -> Access:
        return self._homes.get(node) or self._new(node.shape, node.dtype, node.device)

    def target(self, result: Node, position: int) -> tuple[Node, Access]:
        access, total = self.whole(position, result.dtype), result
        total = total.operands[0] if total.op == "reshape" else total
        if total.op == "total" and access.strides == tuple(dense_strides(result.shape)):
            self._homes.setdefault(
                total, access._replace(strides=tuple(dense_strides(total.shape)))
            )
        return result, access

    def store(self, *nodes: Node) -> None:
        """From now on they are read from contiguous buffers. All are totals, or none is."""
        accesses = {x: self._contiguous(x) for x in nodes}
        self.kept.update({x: y for x, y in accesses.items() if x in self._worth_keeping})
        self._storing.update(nodes)
        if nodes[0].op != "total":
            self.compute(list(accesses.items()))
        elif nodes[0].operands[0].count == 0:
            self.compute([(zeros_like(x, x.dtype), access) for x, access in accesses.items()])
        else:
            shape, targets = nodes[0].operands[0].shape, []
            for x, access in accesses.items():
                strides = expanded_strides(x.shape, access.strides, shape)
                targets.append((x.operands[0], access._replace(strides=strides)))
            self.compute(targets, is_summed=True)
        self._accesses.update(accesses)

    def _behind(self, roots: Sequence[Node]) -> list[Node]:
        """What is still to be computed for them."""
        found = in_order(roots, lambda x: [] if x in self._accesses else x.needed())
        return [x for x in found if x not in self._accesses]

    def _with_kin(self, node: Node, roots: Sequence[Node]) -> list[Node]:
        """Totals, or reductions, of one shape are stored together, since they read the same."""
        kinds = REDUCTIONS if node.op in REDUCTIONS else ["total"]
        if node.op not in kinds or node in self._storing:
            return [node]
        kin = (x for x in self._behind(roots) if x.op in kinds and x not in self._storing)
        return [x for x in kin if x.operands[0].shape == node.operands[0].shape]

    def _find_accesses(self, roots: Sequence[Node]) -> None:
        known = self._accesses
        for node in in_order(roots, lambda x: [] if x in known else x.sources()):
            if node in known:
                continue
            if node.op in ("input", "number"):
                known[node] = self.whole(node.detail, node.dtype)
            elif node.op in (*MOVES, "detach") and (
                found := _moved(known.get(node.operands[0]), node)
            ):
                known[node] = found

    def compute(self, targets: Sequence[tuple[Node, Access]], is_summed: bool = False) -> None:
        targets = list(map(_behind_bitcast, targets))
        roots = [node for node, _ in targets]
        while True:
            self._find_accesses(roots)
            try:
                loops = self._loops_for(targets, is_summed)
                break
            except Store as wanted:
                self.store(*self._with_kin(wanted.node, roots))
        for loop in loops:
            self._keep_reductions_of(loop)
        made = [x for loop in loops for x in self._passes_of(loop, is_summed)]
        self.passes += made

    def _keep_reductions_of(self, loop: Loop) -> None:
        """Stores those that are worth keeping, where that takes no further pass."""
        for node in self._worth_keeping:
            if node in self.kept or not loop.outputs or not loop.reduces(node):
                continue
            access = self._new(node.shape, node.dtype, node.device)
            outputs = list(loop.outputs)
            if joins(loop, node, access) and fits(loop.graph, [name for _, name in loop.outputs]):
                self.kept[node] = access
            else:
                loop.outputs = outputs
                self.buffers.pop()

    def _loops_for(self, targets: Sequence[tuple[Node, Access]], is_summed: bool) -> list[Loop]:
        loops: dict[tuple[Axes, torch.device, Axes], Loop] = {}
        reduces = {x: sum(y.op in REDUCTIONS for y in self._behind([x])) for x, _ in targets}
        # Those with fewer reductions or elements come later, and may join the loop of an earlier.
        for node, target in sorted(
            targets, key=lambda x: (-reduces[x[0]], -x[0].count * bool(reduces[x[0]]))
        ):
            if any(
                joins(loop, node, target) for loop in loops.values() if loop.row and loop.outputs
            ):
                continue
            pending: list[Any] = [(*places.everywhere(node.shape), ())] * (0 not in node.shape)
            count = 0
            while pending:
                axes, place, row = pending.pop()
                key = axes, node.device, row
                if not reduces[node]:
                    key = next((x for x in loops if x[:2] == key[:2] and loops[x].outputs), key)
                loop = loops.get(key) or loops.setdefault(key, Loop(*key, self._accesses))
                try:
                    name = loop.name_of(node, place)
                except Rows as wanted:
                    if is_summed:
                        raise Store(wanted.node) from None
                    if not wanted.row:
                        axes, place = places.extended(
                            axes, place, wanted.node.operands[0].shape[-1]
                        )
                    pending.append((axes, place, wanted.row))
                except (Cut, Divide) as change:
                    if is_summed and isinstance(change, Cut):
                        raise Store(node) from None
                    if (count := count + 1) == _MOST_LOOPS:
                        self._store_a_cat_behind(node)
                    parts = places.changed(axes, place, change)[::-1]
                    if isinstance(change, Cut):  # a part may have no reduction
                        parts = [places.without_free_axes(*part) for part in parts]
                    pending += [(*part, ()) for part in parts]
                else:
                    output = target.at(place, axes)
                    if loop.inputs.get(name) != output:  # or else this part is not written
                        loop.outputs.append((output, name))
        return list(loops.values())

    def _store_a_cat_behind(self, root: Node) -> None:
        """Cats that cross each other multiply the loops. One alone needs one for each part."""
        cats = [x for x in self._behind([root]) if x.op == "cat"]
        if len(cats) > 1:
            raise Store(cats[0])

    def _passes_of(self, loop: Loop, is_summed: bool) -> list[Pass]:
        groups: list[list[tuple[Access, str]]] = []
        for output in loop.outputs:
            if groups and fits(loop.graph, [name for _, name in (*groups[-1], output)]):
                groups[-1].append(output)
            else:
                groups.append([output])
        return [x for group in groups for x in self._passes_of_group(loop, group, is_summed)]

    def _passes_of_group(
        self, loop: Loop, group: Sequence[tuple[Access, str]], is_summed: bool
    ) -> list[Pass]:
        """Several only for a result that alone is past the limits of a program."""
        names, accesses, found = [name for _, name in group], dict(loop.inputs), []
        if not fits(loop.graph, names):
            for text, reads, results in split(loop.graph, names):
                for name in results:
                    accesses[name] = self._new(loop.axes, loop.dtypes[name], loop.device)
                found.append(
                    pass_of(
                        loop, text, [accesses[x] for x in results], [accesses[x] for x in reads]
                    )
                )
        text, inputs = loop.graph.write(names, given=accesses)
        last = pass_of(loop, text, [x for x, _ in group], [accesses[x] for x in inputs])
        found.append(last._replace(is_summed=is_summed))
        for access in (x for made in found for x in made.inputs if not x.is_by_value):
            if getattr(self.buffers[access.buffer], "device", None) != loop.device:
                raise NotImplementedError("te.fuse: a value that is stored is on another device")
        return found


def plan_passes(
    inputs: Sequence[Buffer | None],
    results: Sequence[tuple[Node, Sequence[int]]],
    writes: Mapping[int, Node],
    given: Mapping[Node, int],
    worth_keeping: Collection[Node] = (),
) -> Plan:
    """Each of the `results` has its strides.

    `given` has the nodes that lie among the inputs without being any. A reduction that is
    `worth_keeping` is left in a contiguous buffer, if that costs next to nothing.
    """
    count = len(inputs)
    buffers = [*inputs, *[Buffer(x.shape, tuple(y), x.dtype, x.device) for x, y in results]]
    for is_at_once in (True, False):
        planner = _Planner(buffers, count, given, worth_keeping)
        new = [planner.target(x, count + i) for i, (x, _) in enumerate(results)]
        written = [(x, planner.whole(i, x.dtype)) for i, x in writes.items()]
        if is_at_once:
            planner.compute([*new, *written])
        else:
            # Under a name of its own, since the node may be part of an input.
            written = [(Node("detach", [x], {}, x.shape, x.dtype, x.device), y) for x, y in written]
            for node, _ in written:
                planner.store(node)
            planner.compute(new)
            planner.compute(written)
        if may_write_at_once(planner.passes, count):
            break
    kept = {node: access.buffer - count for node, access in planner.kept.items()}
    return Plan(planner.buffers[count:], planner.passes, kept)

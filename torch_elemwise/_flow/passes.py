"""Plans the passes over memory that compute a flow, for csrc/torch/passes.cpp.

Moves are pushed back to the inputs, where they are only strides. So a slice of a result is the same
steps on slices of the inputs, and the parts of a cat are loops that write parts of one tensor.
Loops of one shape then share a pass, which reads their common inputs once.

A reduction is done in the loop that reads it, if the axes along which it stays the same there
make up its row, or a span of that; see csrc/passes/rounds.h. Otherwise it is stored.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from torch_elemwise._flow import places
from torch_elemwise._flow.nodes import CPU, MOVES, Node, in_order, resized, zeros_like
from torch_elemwise._flow.places import Axes, Cut, Divide, Place, Rows, Store
from torch_elemwise._flow.tensors import expanded_strides, reshaped_strides
from torch_elemwise._ir.program import Graph
from torch_elemwise._ir.stages import split
from torch_elemwise._ir.table import REDUCTIONS
from torch_elemwise._ops.fake import dense_strides
from torch_elemwise._runtime.extension import _C

# Past these, storing a value is cheaper than computing it at so many places, or in so many loops.
_MOST_PLACES, _MOST_LOOPS = 4, 256


class Buffer(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


class Access(NamedTuple):
    """Some elements of a buffer. Its strides go with a node's dimensions, or with a loop's axes."""

    buffer: int
    dtype: torch.dtype
    offset: int
    strides: tuple[int, ...]
    is_by_value: bool = False

    def at(self, place: Place, axes: Axes) -> "Access":
        offset, *strides = places.flattened(place, self.strides, axes, self.offset)
        return self._replace(offset=offset, strides=tuple(strides))


class Pass(NamedTuple):
    """See Pass in csrc/torch/passes.h."""

    text: str
    axes: Axes
    outputs: list[Access]
    inputs: list[Access]
    row_rank: int = 0
    is_summed: bool = False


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


def _count(node: Node) -> int:
    return math.prod(node.shape)


class _Loop:
    """The steps that run over some axes, on one device."""

    def __init__(
        self, axes: Axes, device: torch.device, row: Axes, accesses: Mapping[Node, Access]
    ) -> None:
        """`row` has the positions of the axes that reductions run over."""
        self.axes, self.device, self.row, self._accesses = axes, device, row, accesses
        self.graph = Graph()
        self.outputs: list[tuple[Access, str]] = []
        self.inputs: dict[str, Access] = {}
        self.dtypes: dict[str, torch.dtype] = {}
        self._input_names: dict[Access, str] = {}
        self._names: dict[tuple[Node, Place], str] = {}
        self._zeros: set[str] = set()
        self._reductions: dict[Node, Axes] = {}  # the axes that each runs over

    def name_of(self, root: Node, place: Place) -> str:
        """Raises if the node cannot be computed at that place in this loop."""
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
                visits[node] += node.op != "zeros"
                if visits[node] > _MOST_PLACES:
                    raise Store(node)
                operands = places.operands_at(node, where, self.axes)
                pending += [(node, where, operands), *[(*x, None) for x in operands[::-1]]]
        return self._names[root, place]

    def _reduction(self, node: Node, place: Place) -> str:
        (operand,) = node.operands
        length, free = operand.shape[-1], places.free_axes(place, self.axes)
        if length <= 1:
            return self.name_of(operand if length else zeros_like(node, node.dtype), place)
        fits = math.prod(self.axes[axis] for axis in free) == length
        if not self.row and (fits or not free):
            raise Rows(node, free)
        if not fits:
            raise Store(node)
        if free != self.row and not self._has_span(node, free, self.row):
            if all(self._has_span(*x, free) for x in self._reductions.items()) and self._reductions:
                raise Rows(node, free)
            raise Store(node)
        self._reductions[node] = free
        try:
            terms = self.name_of(operand, places.along_row(place, self.axes, free))
        except Cut as cut:
            raise Store(operand) if cut.axis in self.row else cut from None
        except Store as wanted:
            # As for the mean of a loss: the terms are values of other rows, and so are few.
            is_of_rows = wanted.node.op in REDUCTIONS and _count(wanted.node) == _count(operand)
            raise Store(operand) if is_of_rows else wanted from None
        options = {} if free == self.row else {"span": length}
        self.dtypes[name := self.graph.add(node.op, [terms], options)] = node.dtype
        return name

    def _has_span(self, reduction: Node, own: Axes, row: Axes) -> bool:
        """Whether a reduction over some axes can run within that row."""
        length = reduction.operands[0].shape[-1]
        is_short = math.prod(self.axes[axis] for axis in row) <= _C.longest_spanned_row
        is_inner = len(own) < len(row) and own == row[-len(own) :]
        return is_short and is_inner and reduction.op != "sum" and _C.longest_span % length == 0

    def place_of(self, root: Node) -> Place | None:
        """A place that covers a node, if it follows element by element from one that is here."""
        count, ends = _count(root), [(), *self._reductions.values()]

        def alike(node: Node) -> list[Node]:
            is_plain = node.op in ("reshape", "bitcast") or (
                node.is_step and node.op not in REDUCTIONS
            )
            return [x for x in node.needed() if is_plain and _count(x) == count]

        behind = set(in_order([root], alike))
        for node, place in self._names:
            is_computed = node in behind and node not in self._accesses
            if is_computed and places.free_axes(place, self.axes) in ends:
                return places.covering(node.shape, place, self.axes, root.shape)
        return None

    def _input(self, access: Access) -> str:
        if access not in self._input_names:
            name = self._input_names[access] = self.graph.input()
            self.inputs[name], self.dtypes[name] = access, access.dtype
        return self._input_names[access]

    def _step(self, node: Node, names: list[str]) -> str:
        if node.op == "zeros":
            self._zeros.add(name := self.graph.add("cast", [0], {"dtype": node.dtype}))
        elif not node.is_step or node.op == "detach" or len(names) < len(node.sources()):
            return names[0]
        elif node.op == "add" and len(names) == 2 and not self._zeros.isdisjoint(names):
            return names[names[0] in self._zeros]  # as where a gradient has several parts
        else:
            sources = iter(names)
            atoms = [next(sources) if isinstance(x, Node) else x for x in node.operands]
            name = self.graph.add(node.op, atoms, node.detail)
        self.dtypes[name] = node.dtype
        return name


class _Planner:
    def __init__(
        self, buffers: Sequence[Buffer | None], input_count: int, given: Mapping[Node, int]
    ) -> None:
        """A number has no buffer. `given` has the nodes, other than inputs, that have one."""
        self.buffers, self.passes = list(buffers), list[Pass]()
        self._input_count = input_count
        self._accesses = {node: self.whole(i, node.dtype) for node, i in given.items()}
        self._storing: set[Node] = set()

    def whole(self, position: int, dtype: torch.dtype) -> Access:
        buffer = self.buffers[position]
        is_by_value = buffer is None or (
            position < self._input_count and not buffer.shape and buffer.device == CPU
        )
        return Access(position, dtype, 0, buffer.strides if buffer else (), is_by_value)

    def _new(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Access:
        self.buffers.append(Buffer(tuple(shape), tuple(dense_strides(shape)), dtype, device))
        return self.whole(len(self.buffers) - 1, dtype)

    def store(self, *nodes: Node) -> None:
        """From now on they are read from contiguous buffers. All are totals, or none is."""
        accesses = {x: self._new(x.shape, x.dtype, x.device) for x in nodes}
        self._storing.update(nodes)
        if nodes[0].op != "total":
            self.compute(list(accesses.items()))
        elif _count(nodes[0].operands[0]) == 0:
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
        made = [x for loop in loops for x in self._passes_of(loop, is_summed)]
        self.passes += made

    def _loops_for(self, targets: Sequence[tuple[Node, Access]], is_summed: bool) -> list[_Loop]:
        loops: dict[tuple[Axes, torch.device, Axes], _Loop] = {}
        reduces = {x: sum(y.op in REDUCTIONS for y in self._behind([x])) for x, _ in targets}
        # Those with fewer reductions or elements come later, and may join the loop of an earlier.
        for node, target in sorted(
            targets, key=lambda x: (-reduces[x[0]], -_count(x[0]) * bool(reduces[x[0]]))
        ):
            if any(
                _joins(loop, node, target) for loop in loops.values() if loop.row and loop.outputs
            ):
                continue
            pending: list[Any] = [(*places.everywhere(node.shape), ())] * (0 not in node.shape)
            count = 0
            while pending:
                axes, place, row = pending.pop()
                key = axes, node.device, row
                if not reduces[node]:
                    key = next((x for x in loops if x[:2] == key[:2] and loops[x].outputs), key)
                loop = loops.get(key) or loops.setdefault(key, _Loop(*key, self._accesses))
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

    def _passes_of(self, loop: _Loop, is_summed: bool) -> list[Pass]:
        groups: list[list[tuple[Access, str]]] = []
        for output in loop.outputs:
            if groups and _fits(loop.graph, [name for _, name in (*groups[-1], output)]):
                groups[-1].append(output)
            else:
                groups.append([output])
        return [x for group in groups for x in self._passes_of_group(loop, group, is_summed)]

    def _passes_of_group(
        self, loop: _Loop, group: Sequence[tuple[Access, str]], is_summed: bool
    ) -> list[Pass]:
        """Several only for a result that alone is past the limits of a program."""
        names, accesses, found = [name for _, name in group], dict(loop.inputs), []
        if not _fits(loop.graph, names):
            for text, reads, results in split(loop.graph, names):
                for name in results:
                    accesses[name] = self._new(loop.axes, loop.dtypes[name], loop.device)
                found.append(
                    _pass_of(
                        loop, text, [accesses[x] for x in results], [accesses[x] for x in reads]
                    )
                )
        text, inputs = loop.graph.write(names, given=accesses)
        last = _pass_of(loop, text, [x for x, _ in group], [accesses[x] for x in inputs])
        found.append(last._replace(is_summed=is_summed))
        for access in (x for made in found for x in made.inputs if not x.is_by_value):
            if getattr(self.buffers[access.buffer], "device", None) != loop.device:
                raise NotImplementedError("te.fuse: a value that is stored is on another device")
        return found


def _joins(loop: _Loop, node: Node, target: Access) -> bool:
    """Makes a node one more output of a loop, if that computes its values already."""
    place = loop.place_of(node) if node.device == loop.device else None
    if place is None:
        return False
    try:
        loop.outputs.append((target.at(place, loop.axes), loop.name_of(node, place)))
    except (Cut, Divide, Rows, Store):
        return False
    return True


def _fits(graph: Graph, outputs: Sequence[str]) -> bool:
    """Whether one program can give them."""
    inputs, steps = graph.reach(outputs)
    operands = len(inputs) + len(outputs) + sum(graph.steps[x].op in REDUCTIONS for x in steps)
    has_room = len(inputs) <= _C.max_inputs and len(outputs) <= _C.max_outputs
    return has_room and operands <= _C.max_operands and len(steps) <= 4 * _C.max_ops


def _pass_of(loop: _Loop, text: str, outputs: Sequence[Access], inputs: Sequence[Access]) -> Pass:
    """With the row's axes last."""
    order = [*[axis for axis in range(len(loop.axes)) if axis not in loop.row], *loop.row]

    def ordered(values: Sequence[int]) -> tuple[int, ...]:
        return tuple([values[axis] for axis in order])

    written, read = ([x._replace(strides=ordered(x.strides)) for x in y] for y in (outputs, inputs))
    return Pass(text, ordered(loop.axes), written, read, len(loop.row))


def _clashes(write: Access, axes: Axes, read: Access, read_axes: Axes) -> bool:
    size = write.dtype.itemsize
    extents = ((x.offset * size, y, x.strides, size) for x, y in ((write, axes), (read, read_axes)))
    return write.buffer == read.buffer and not read.is_by_value and _C.may_overlap(*extents)


def _may_write_at_once(passes: Sequence[Pass], input_count: int) -> bool:
    """Whether no input is read after it was written, and no pass can fail after a write."""
    writes: list[tuple[Access, Axes]] = []
    for made in passes:
        own = [(x, made.axes) for x in made.outputs if x.buffer < input_count]
        for read in made.inputs:
            # A pass reads an element before it writes the same one.
            others = [x for x in own if (x[0].offset, x[0].strides) != (read.offset, read.strides)]
            if any(_clashes(*write, read, made.axes) for write in (*writes, *others)):
                return False
        writes += own
        may_divide_by_zero = any(
            f"{x}(" in made.text for x in ("floor_divide", "remainder", "fmod")
        )
        if writes and may_divide_by_zero:
            return False
    return True


def plan_passes(
    inputs: Sequence[Buffer | None],
    results: Sequence[tuple[Node, Sequence[int]]],
    writes: Mapping[int, Node],
    given: Mapping[Node, int],
) -> tuple[list[Buffer | None], list[Pass]]:
    """The new buffers, of which the first are the `results` with their strides, and the passes.

    `given` has the nodes that lie among the inputs without being any.
    """
    count = len(inputs)
    buffers = [*inputs, *[Buffer(x.shape, tuple(y), x.dtype, x.device) for x, y in results]]
    for is_at_once in (True, False):
        planner = _Planner(buffers, count, given)
        new = [(x, planner.whole(count + i, x.dtype)) for i, (x, _) in enumerate(results)]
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
        if _may_write_at_once(planner.passes, count):
            break
    return planner.buffers[count:], planner.passes


def described(passes: Sequence[Pass]) -> str:
    def title(number: int, made: Pass) -> str:
        row = math.prod(made.axes[len(made.axes) - made.row_rank :])
        how = ", summed" if made.is_summed else f" in rows of {row}" if made.row_rank else ""
        return f"pass {number} of {len(passes)}, over {math.prod(made.axes)} elements{how}"

    return "\n".join(f"{title(i, x)}\n{x.text}" for i, x in enumerate(passes, 1))

"""Plans the passes over memory that compute a flow, for csrc/torch/passes.cpp.

Moves are pushed back to the inputs, where they are only strides. So a slice of a result is the same
steps on slices of the inputs, and the parts of a cat are loops that write parts of one tensor.
Loops of one shape then share a pass, which reads their common inputs once.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from torch_elemwise._flow import places
from torch_elemwise._flow.nodes import CPU, MOVES, Node, in_order, resized
from torch_elemwise._flow.places import Axes, Cut, Divide, Place, Store
from torch_elemwise._flow.tensors import expanded_strides, reshaped_strides
from torch_elemwise._ir.program import Graph
from torch_elemwise._ir.stages import split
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
    text: str  # empty for a sum
    axes: Axes
    outputs: list[Access]
    inputs: list[Access]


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


class _Loop:
    """The steps that run over some axes, on one device."""

    def __init__(self, axes: Axes, device: torch.device, accesses: Mapping[Node, Access]) -> None:
        self.axes, self.device, self._accesses = axes, device, accesses
        self.graph = Graph()
        self.outputs: list[tuple[Access, str]] = []
        self.inputs: dict[str, Access] = {}
        self.dtypes: dict[str, torch.dtype] = {}
        self._input_names: dict[Access, str] = {}
        self._names: dict[tuple[Node, Place], str] = {}
        self._zeros: set[str] = set()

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
            elif operands is not None:
                self._names[node, where] = self._step(node, [self._names[x] for x in operands])
            else:
                visits[node] += node.op != "zeros"
                if visits[node] > _MOST_PLACES:
                    raise Store(node)
                operands = places.operands_at(node, where, self.axes)
                pending += [(node, where, operands), *[(*x, None) for x in operands[::-1]]]
        return self._names[root, place]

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
    def __init__(self, buffers: Sequence[Buffer | None], input_count: int) -> None:
        """A number has no buffer."""
        self.buffers, self.passes = list(buffers), list[Pass]()
        self._input_count = input_count
        self._accesses: dict[Node, Access] = {}

    def whole(self, position: int, dtype: torch.dtype) -> Access:
        buffer = self.buffers[position]
        is_by_value = buffer is None or (
            position < self._input_count and not buffer.shape and buffer.device == CPU
        )
        return Access(position, dtype, 0, buffer.strides if buffer else (), is_by_value)

    def _new(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Access:
        self.buffers.append(Buffer(tuple(shape), tuple(dense_strides(shape)), dtype, device))
        return self.whole(len(self.buffers) - 1, dtype)

    def store(self, node: Node) -> None:
        """From now on the node is read from a contiguous buffer."""
        access = self._new(node.shape, node.dtype, node.device)
        if node.op == "sum":
            (operand,) = node.operands
            terms = self._new(operand.shape, operand.dtype, operand.device)
            self.compute([(operand, terms)])
            self.passes.append(Pass("", (), [access], [terms]))
        else:
            self.compute([(node, access)])
        self._accesses[node] = access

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

    def compute(self, targets: Sequence[tuple[Node, Access]]) -> None:
        while True:
            self._find_accesses([node for node, _ in targets])
            try:
                loops = self._loops_for(targets)
                break
            except Store as wanted:
                self.store(wanted.node)
        made = [x for loop in loops for x in self._passes_of(loop)]
        self.passes += made

    def _loops_for(self, targets: Sequence[tuple[Node, Access]]) -> list[_Loop]:
        loops: dict[tuple[Axes, torch.device], _Loop] = {}
        for node, target in targets:
            pending, count = [places.everywhere(node.shape)] * (0 not in node.shape), 0
            while pending:
                axes, place = pending.pop()
                key = axes, node.device
                loop = loops.get(key) or loops.setdefault(key, _Loop(*key, self._accesses))
                try:
                    name = loop.name_of(node, place)
                except (Cut, Divide) as change:
                    if (count := count + 1) == _MOST_LOOPS:
                        self._store_a_cat_behind(node)
                    pending += places.changed(axes, place, change)[::-1]
                    continue
                output = target.at(place, axes)
                if loop.inputs.get(name) != output:  # or else this part is not written
                    loop.outputs.append((output, name))
        return list(loops.values())

    def _store_a_cat_behind(self, root: Node) -> None:
        """Cats that cross each other multiply the loops. One alone needs one for each part."""
        behind = in_order([root], lambda x: [] if x in self._accesses else x.sources())
        cats = [x for x in behind if x.op == "cat" and x not in self._accesses]
        if len(cats) > 1:
            raise Store(cats[0])

    def _passes_of(self, loop: _Loop) -> list[Pass]:
        groups: list[list[tuple[Access, str]]] = []
        reads: set[str] = set()
        for output in loop.outputs:
            own = set(loop.graph.reach([output[1]])[0])
            if groups and len(groups[-1]) < _C.max_outputs and len(reads | own) <= _C.max_inputs:
                groups[-1].append(output)
                reads |= own
            else:
                groups.append([output])
                reads = own
        return [x for group in groups for x in self._passes_of_group(loop, group)]

    def _passes_of_group(self, loop: _Loop, group: Sequence[tuple[Access, str]]) -> list[Pass]:
        """Several only for a result that alone is past the limits of a program."""
        names, accesses, found = [name for _, name in group], dict(loop.inputs), []
        inputs, steps = loop.graph.reach(names)
        if len(inputs) > _C.max_inputs or len(steps) > 4 * _C.max_ops:
            for text, reads, results in split(loop.graph, names):
                for name in results:
                    accesses[name] = self._new(loop.axes, loop.dtypes[name], loop.device)
                operands = ([accesses[x] for x in some] for some in (results, reads))
                found.append(Pass(text, loop.axes, *operands))
        text, inputs = loop.graph.write(names, given=accesses)
        found.append(Pass(text, loop.axes, [x for x, _ in group], [accesses[x] for x in inputs]))
        for access in (x for made in found for x in made.inputs if not x.is_by_value):
            if getattr(self.buffers[access.buffer], "device", None) != loop.device:
                raise NotImplementedError("te.fuse: a value that is stored is on another device")
        return found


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
) -> tuple[list[Buffer | None], list[Pass]]:
    """The new buffers, of which the first are the `results` with their strides, and the passes."""
    count = len(inputs)
    buffers = [*inputs, *[Buffer(x.shape, tuple(y), x.dtype, x.device) for x, y in results]]
    for is_at_once in (True, False):
        planner = _Planner(buffers, count)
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
    titles = [
        f"pass {i} of {len(passes)}, over {math.prod(x.axes)} elements" if x.text else "a sum"
        for i, x in enumerate(passes, 1)
    ]
    return "\n".join(f"{title}\n{x.text}" for title, x in zip(titles, passes, strict=True))

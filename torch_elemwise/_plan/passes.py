"""The passes over memory that compute some nodes, with sizes that may be symbolic."""

import enum
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch

from torch_elemwise._ir.layouts import (
    Shape,
    expanded_strides,
    may_overlap,
    reshaped_strides,
    resized,
)
from torch_elemwise._ir.nodes import Node
from torch_elemwise._ir.program import Program
from torch_elemwise._ir.sizes import example_of
from torch_elemwise._plan import places
from torch_elemwise._plan.places import Axes, Place


class Buffer(NamedTuple):
    """A tensor that passes read or write. A call's inputs come first, and then those it makes."""

    shape: Shape
    strides: Shape
    dtype: torch.dtype
    device: torch.device


class Source(enum.IntEnum):
    """What an operand of a pass is. These are the values of Access::Kind in csrc/torch/plan.h."""

    MEMORY = 0
    SUMS = 1
    VALUE = 2
    SIZE = 3
    IOTA = 4


class Access(NamedTuple):
    """Some elements of a buffer. Its strides go with a node's dimensions, or with a loop's axes."""

    source: Source
    buffer: int
    dtype: torch.dtype
    offset: Any
    strides: Shape

    def at(self, place: Place, axes: Axes) -> "Access":
        """Gives the same elements as a loop visits them."""
        offset, *strides = places.flattened(place, self.strides, axes, self.offset)
        return self._replace(offset=offset, strides=tuple(strides))

    def flipped(self, dim: int, size: Any) -> "Access":
        stride = self.strides[dim]
        return self._replace(
            offset=self.offset + (size - 1) * stride, strides=resized(self.strides, dim, -stride)
        )

    def moved(self, node: Node) -> "Access | None":
        """Gives where a move of these elements lies, if strides can say that."""
        if node.op == "detach":
            return self
        if node.op == "slice":
            dim, start, step = node.detail
            strides = resized(self.strides, dim, self.strides[dim] * step)
            return self._replace(offset=self.offset + start * self.strides[dim], strides=strides)
        if node.op == "flip":
            return self.flipped(node.detail, node.shape[node.detail])
        if node.op == "permute":
            return self._replace(strides=tuple([self.strides[dim] for dim in node.detail]))
        if node.op == "bitcast":
            return None if self.source is Source.IOTA else self._replace(dtype=node.dtype)
        strides_for = expanded_strides if node.op == "expand" else reshaped_strides
        found = strides_for(node.operands[0].shape, self.strides, node.shape)
        return None if found is None else self._replace(strides=found)


class Kernel(enum.IntEnum):
    """What runs a standalone op. These are the values of Standalone in csrc/torch/standalone.h."""

    SCAN = 0
    GATHER = 1
    SCATTER_ADD = 2
    PRODUCT = 3


class Standalone(NamedTuple):
    """What a pass runs in place of a program. Its operands all lie in memory."""

    kernel: Kernel
    integers: tuple[Any, ...]  # which csrc/torch/standalone.h explains
    text: str  # for the printed function

    @property
    def may_fail(self) -> bool:
        return self.kernel in (Kernel.GATHER, Kernel.SCATTER_ADD)


class Pass(NamedTuple):
    """One loop over memory. Its reductions run over the last `row_rank` axes."""

    program: Program | Standalone
    axes: Axes
    outputs: list[Access]
    inputs: list[Access]
    row_rank: int
    device: torch.device

    def title(self) -> str:
        """Describes it, at the sizes of the call that it was planned for."""
        sizes = list(map(example_of, self.axes))
        words = f"over {math.prod(sizes)} elements"
        if self.row_rank:
            words += f" in rows of {math.prod(sizes[-self.row_rank :])}"
        return words + (", summed" if any(x.source is Source.SUMS for x in self.outputs) else "")

    def repeats(self, output: Access) -> bool:
        """Says whether an output is only a part of the row, which the pass computes repeatedly."""
        row = output.strides[len(self.axes) - self.row_rank :]
        return any(row) and not row[0]


class Storage(Protocol):
    """What the planner does for a standalone op."""

    passes: list[Pass]

    def is_in_memory(self, node: Node) -> bool:
        """Says whether a node is a view of a buffer as it is."""

    def in_memory(self, *nodes: Node) -> list[Access]:
        """Gives where some nodes lie, after it has stored those that are no views of a buffer."""

    def compute(self, targets: Sequence[tuple[Node, Access]]) -> None:
        """Writes each node to its target."""

    def new(self, shape: Shape, dtype: torch.dtype, device: torch.device) -> Access:
        """Gives a contiguous temporary buffer."""


def _clashes(write: Access, axes: Axes, read: Access, read_axes: Axes) -> bool:
    return may_overlap((write.offset, axes, write.strides), (read.offset, read_axes, read.strides))


def may_write_at_once(passes: Sequence[Pass], input_count: int) -> bool:
    """Says whether no input is read after it was written, and no pass can fail after a write."""
    writes: dict[int, list[tuple[Access, Axes]]] = {}  # by buffer
    for made in passes:
        own = [x for x in made.outputs if x.buffer < input_count]
        for read in (x for x in made.inputs if x.source is Source.MEMORY):
            # A pass reads an element before it writes the same one.
            others = [
                (x, made.axes)
                for x in own
                if x.buffer == read.buffer
                and (x._replace(dtype=read.dtype) != read or made.repeats(read))
            ]
            earlier = writes.get(read.buffer, ())
            if any(_clashes(x, axes, read, made.axes) for x, axes in (*earlier, *others)):
                return False
        # A pass takes its values before any pass runs, unless one of them is still to be computed.
        values = [x.buffer for x in made.inputs if x.source is Source.VALUE]
        if max(values, default=0) >= input_count and not writes.keys().isdisjoint(values):
            return False
        for output in own:
            writes.setdefault(output.buffer, []).append((output, made.axes))
        if writes and made.program.may_fail:
            return False
    return True

"""Which element of a node each position of a loop stands for.

The loop's dimensions are its *axes*. An *index* is an offset and then a factor for each axis, and a
*place* has an index for each dimension of a node. Where no place can describe a node's elements,
the loop has to change, and one of the exceptions here says how.
"""

import bisect
import contextlib
import itertools
import math
from collections.abc import Sequence
from typing import Any

from torch_elemwise._ir.layouts import dense_strides, resized
from torch_elemwise._ir.nodes import STANDALONE, Node

Axes = tuple[Any, ...]  # their sizes, of which none is 1
Index = tuple[Any, ...]
Place = tuple[Index, ...]


class Cut(Exception):
    """Run the positions before `at` along an axis apart from the others."""

    def __init__(self, axis: int, at: int) -> None:
        self.axis, self.at = axis, at


class Divide(Exception):
    """Make two axes of one, the second of which has the size `inner`."""

    def __init__(self, axis: int, inner: int) -> None:
        self.axis, self.inner = axis, inner


class Store(Exception):
    """Compute a node in passes of its own, and read it from memory."""

    def __init__(self, node: Node) -> None:
        self.node = node


class UseRow(Exception):
    """Run reductions over these axes."""

    def __init__(self, node: Node, row: Axes) -> None:
        self.node, self.row = node, row


class AddAxis(Exception):
    """Add an axis of this size, which a reduction's row needs."""

    def __init__(self, node: Node, size: int) -> None:
        self.node, self.size = node, size


def free_axes(place: Place, axes: Axes) -> Axes:
    """Gives the positions of the axes along which the place stays the same."""
    return tuple([axis for axis in range(len(axes)) if not any(index[axis + 1] for index in place)])


def extended(axes: Axes, place: Place, length: int) -> tuple[Axes, Place]:
    """Adds an axis along which the place stays the same. It is outside any others of that kind."""
    at = min(free_axes(place, axes), default=len(axes))
    return (*axes[:at], length, *axes[at:]), tuple([(*x[: at + 1], 0, *x[at + 1 :]) for x in place])


def without_free_axes(axes: Axes, place: Place) -> tuple[Axes, Place]:
    free = free_axes(place, axes)
    return _without_unit_axes([1 if axis in free else n for axis, n in enumerate(axes)], place)


def along_row(place: Place, axes: Axes, row: Axes) -> Place:
    """Gives where the operand of a reduction at `place` is read."""
    units = dict(zip(row, dense_strides([axes[axis] for axis in row]), strict=True))
    return (*place[:-1], (0, *[units.get(axis, 0) for axis in range(len(axes))]))


def _without_unit_axes(axes: Sequence[int], place: Sequence[Index]) -> tuple[Axes, Place]:
    kept = [True, *[size != 1 for size in axes]]
    indices = [tuple(itertools.compress(index, kept)) for index in place]
    return tuple(itertools.compress(axes, kept[1:])), tuple(indices)


def everywhere(shape: Sequence[int]) -> tuple[Axes, Place]:
    dims = range(len(shape))
    return _without_unit_axes(shape, [(0, *[int(i == dim) for i in dims]) for dim in dims])


def changed(axes: Axes, place: Place, change: Cut | Divide) -> list[tuple[Axes, Place]]:
    """Gives the loops that take the place of one, each with the place that it covers."""
    axis, size = change.axis, axes[change.axis]
    if isinstance(change, Divide):
        inner = change.inner
        indices = [resized(x, axis + 1, x[axis + 1] * inner, x[axis + 1]) for x in place]
        return [(resized(axes, axis, size // inner, inner), tuple(indices))]
    later = [(x[0] + change.at * x[axis + 1], *x[1:]) for x in place]
    return [
        _without_unit_axes(resized(axes, axis, change.at), place),
        _without_unit_axes(resized(axes, axis, size - change.at), later),
    ]


def flattened(place: Place, strides: Sequence[int], axes: Axes, offset: int = 0) -> Index:
    """Gives the position in memory."""
    total = [offset, *[0] * len(axes)]
    for index, stride in zip(place, strides, strict=True):
        total = [
            sum_ + term * stride if term else sum_ for sum_, term in zip(total, index, strict=True)
        ]
    return tuple(total)


def _bounds(index: Index, axes: Axes) -> tuple[Any, Any]:
    """Gives the least and the greatest value that an index takes."""
    least = most = index[0]
    for factor, size in zip(index[1:], axes, strict=True):
        if factor < 0:
            least += factor * (size - 1)
        elif factor:
            most += factor * (size - 1)
    return least, most


def _broadcast(place: Place, shape: Sequence[int], axes: Axes) -> Place:
    zero = (0,) * (1 + len(axes))
    own = zip(shape, place[len(place) - len(shape) :], strict=True)
    return tuple([zero if size == 1 else index for size, index in own])


def _in_a_part(node: Node, place: Place, axes: Axes) -> tuple[Node, Place]:
    dim, index, starts = node.detail, place[node.detail], node.starts()
    position = bisect.bisect_right(starts, index[0], lo=1, hi=len(starts) - 1) - 1
    start, (least, most) = starts[position], _bounds(index, axes)
    below, above = start - least, most - (starts[position + 1] - 1)
    if below <= 0 and above <= 0:
        return node.operands[position], resized(place, dim, (index[0] - start, *index[1:]))
    axis = max(range(len(axes)), key=lambda axis: abs(index[axis + 1]))
    ahead, behind = (above, below) if index[axis + 1] > 0 else (below, above)
    raise Cut(axis, 1 if behind > 0 else max(axes[axis] + ahead // -abs(index[axis + 1]), 1))


def _digit(term: Any, unit: Any, size: Any) -> Any:
    return term and (-(-term // unit % size) if term < 0 else term // unit % size)


def _in_shape(position: Index, shape: Sequence[int], axes: Axes) -> Place | None:
    """Writes a position among all elements as a number whose digits are a shape's indices."""
    found = []
    for size, unit in zip(shape[::-1], dense_strides(shape)[::-1], strict=True):
        found.append(index := tuple([_digit(term, unit, size) for term in position]))
        least, most = _bounds(index, axes)
        if least >= 0 and most < size:
            continue
        for axis, (factor, extent) in enumerate(zip(map(abs, position[1:]), axes, strict=True)):
            inner = unit * size // factor if index[axis + 1] else 0  # the steps until it carries
            if 1 < inner < extent and extent % inner == 0 and inner * factor == unit * size:
                raise Divide(axis, inner)
        return None
    return tuple(found[::-1])


def covering(own: Sequence[int], place: Place, axes: Axes, shape: Sequence[int]) -> Place | None:
    """Gives the same place in another shape, if it has each element once along its varying axes."""
    position, unit = flattened(place, dense_strides(own), axes), 1
    for factor, size in sorted(x for x in zip(position[1:], axes, strict=True) if x[0]):
        if factor != unit:
            return None
        unit *= size
    with contextlib.suppress(Divide):
        return _in_shape(position, shape, axes) if unit == math.prod(own) else None
    return None


def operands_at(node: Node, place: Place, axes: Axes) -> list[tuple[Node, Place]]:
    """Lists what a node reads to give its elements at a place."""
    if node.op == "cat":
        return [_in_a_part(node, place, axes)]
    # Kernels hold a narrower value widened, or in a code, and so not with its own bits.
    if node.op == "bitcast" and node.dtype.itemsize < 4:
        raise Store(node.operands[0])
    if node.op in STANDALONE:
        raise Store(node)
    if node.op in ("slice", "flip"):
        dim, start, step = (
            node.detail if node.op == "slice" else (node.detail, node.shape[node.detail] - 1, -1)
        )
        offset, *factors = (term * step for term in place[dim])
        place = resized(place, dim, (start + offset, *factors))
    elif node.op == "permute":
        place = tuple([place[node.detail.index(dim)] for dim in range(len(place))])
    elif node.op == "reshape":
        position = flattened(place, dense_strides(node.shape), axes)
        if (before := _in_shape(position, node.operands[0].shape, axes)) is None:
            raise Store(node.operands[0])
        place = before
    return [(x, _broadcast(place, x.shape, axes)) for x in node.needed()]

"""Puts new values in place of a part of a node, as a write through a view does, and reads them."""

import bisect
from typing import Any

import torch

from torch_elemwise._ir.layouts import resized
from torch_elemwise._ir.nodes import Move, Node, cat, flipped, moved, reshaped, sliced
from torch_elemwise._ir.sizes import example_of
from torch_elemwise._runtime.torch_sizes import known_equal

_MOST_PARTS = 32


def _narrowed(node: Node, dim: int, start: Any, count: Any) -> Node:
    """Slices a node, or else the one that it is a slice of, so that slices do not nest."""
    if node.op == "slice" and node.detail[0] == dim:
        _, first, step = node.detail
        return sliced(node.operands[0], dim, first + start * step, count, step)
    return sliced(node, dim, start, count)


def _parts_of(node: Node, dim: int, start: Any, end: Any) -> list[Node]:
    """Gives a slice as parts of a cat. A cat is taken apart, so a write adds no level to it."""
    found, first = [], 0
    for part in node.operands if node.op == "cat" and node.detail == dim else [node]:
        length = part.shape[dim]
        low, high = max(start - first, 0), min(end - first, length)
        if low < high:
            found.append(part if high - low == length else _narrowed(part, dim, low, high - low))
        first += length
    return found


def _grouped(parts: list[Node], dim: int) -> list[Node]:
    """Nests the shortest run of too many parts, so that a write takes a bounded time."""
    if len(parts) <= _MOST_PARTS:
        return parts
    lengths, count = [example_of(x.shape[dim]) for x in parts], _MOST_PARTS // 2
    first = min(range(len(parts) - count + 1), key=lambda i: sum(lengths[i : i + count]))
    return [*parts[:first], cat(parts[first : first + count], dim), *parts[first + count :]]


def read_back(whole: Node, move: Move) -> Node:
    """Makes a move. A slice within one part of a cat then reads only that part.

    So a loop that reads what it wrote a step before does not depend on all that it has written.
    """
    if move.op != "slice" or whole.op != "cat" or whole.detail != move.detail[0]:
        return moved(whole, move)
    (dim, start, step), count, starts = move.detail, move.shape[whole.detail], whole.starts()
    if not all(type(x) is int for x in (start, step, count, *starts[:-1])):
        return moved(whole, move)  # which needs no guards
    position = bisect.bisect_right(starts, start, hi=len(starts) - 1) - 1
    part, is_last = whole.operands[position], position == len(whole.operands) - 1
    is_inside = is_last or start + (count - 1) * step < starts[position + 1]
    if not is_inside or part.links != whole.links:  # the other inputs get gradients of 0
        return moved(whole, move)
    if known_equal(part.shape[dim], count):
        return part
    return read_back(part, move._replace(detail=(dim, start - starts[position], step)))


def put_back(whole: Node, move: Move, part: Node) -> Node:
    """Gives `whole` with `part` in place of the elements that a move, not an expand, takes."""
    if move.op == "permute":
        order = sorted(range(len(move.detail)), key=move.detail.__getitem__)
        return moved(part, Move("permute", whole.shape, tuple(order)))
    if move.op == "flip":
        return flipped(part, move.detail)
    if move.op != "slice":
        return moved(part, Move(move.op, whole.shape, whole.dtype if move.detail else None))
    dim, start, stride = move.detail
    length, count = whole.shape[dim], move.shape[dim]
    if any(isinstance(x, torch.SymInt) for x in (length, count, start, stride)):
        # The cases below would add guards, which export does not allow.
        return Node("scatter", [whole, part], move.detail, whole.shape, whole.dtype, whole.device)
    if stride == 1 or count <= 1:
        before, after = (
            _parts_of(whole, dim, 0, start),
            _parts_of(whole, dim, start + count, length),
        )
        return cat(_grouped([*before, part, *after], dim), dim)
    if count * stride > length:  # the last element's block would be cut short
        for first, taken in ((0, count - 1), (count - 1, 1)):
            some = sliced(part, dim, first, taken)
            detail = dim, start + first * stride, stride
            whole = put_back(whole, Move("slice", some.shape, detail), some)
        return whole
    # Every n-th element is one column of a matrix with n.
    first = min(start, length - count * stride)
    window = sliced(whole, dim, first, count * stride)
    matrix = reshaped(window, resized(window.shape, dim, count, stride))
    column = reshaped(part, resized(part.shape, dim, count, 1))
    matrix = put_back(matrix, Move("slice", column.shape, (dim + 1, start - first, 1)), column)
    return put_back(
        whole, Move("slice", window.shape, (dim, first, 1)), reshaped(matrix, window.shape)
    )

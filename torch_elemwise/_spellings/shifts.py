"""PyTorch's ops that move elements along a dimension: flip, roll and pad."""

import math
from collections.abc import Callable
from typing import Any

import torch

from torch_elemwise._ir import nodes
from torch_elemwise._ir.layouts import CPU, Shape, dense_strides, resized
from torch_elemwise._ir.nodes import Move, Node
from torch_elemwise._runtime import torch_private
from torch_elemwise._runtime.torch_sizes import assumed, is_known
from torch_elemwise._spellings import rows
from torch_elemwise._spellings.arguments import demand, dim_of, sizes_of
from torch_elemwise._spellings.copies import cat, copy_like
from torch_elemwise._spellings.tensors import Value
from torch_elemwise._spellings.views import Spelling, along, flatten, narrow

# Gives the elements that come before a node, or else after it, along a dimension.
_Border = Callable[[Node, int, Any, bool], Node]


def _flip(input: Value, *given: Any, dims: Any = None, grad_enabled: bool) -> Value:
    chosen = [dim_of(x, input.rank) for x in sizes_of(given or [dims])]
    demand(len(set(chosen)) == len(chosen), "a dimension is named twice")
    node = input.read(grad_enabled)
    for dim in (x for x in chosen if input.rank and not assumed(input.shape[x] <= 1)):
        node = nodes.flipped(node, dim)
    return copy_like(node, input)


def _flip_along(dim: int) -> Spelling:
    def spelling(input: Value, *, grad_enabled: bool) -> Value:
        demand(input.rank > dim, "the tensor has fewer than {} dimensions", dim + 1)
        return _flip(input, dim, grad_enabled=grad_enabled)

    return spelling


def _roll(input: Value, shifts: Any, dims: Any = (), *, grad_enabled: bool) -> Value:
    shifts, dims = sizes_of([shifts]), sizes_of([() if dims is None else dims])
    demand(len(shifts) == max(len(dims), 1), "there are {} shifts for {}", len(shifts), dims)
    if not dims:
        flat = _roll(
            flatten(input, grad_enabled=grad_enabled), shifts, 0, grad_enabled=grad_enabled
        )
        return Value.of(nodes.reshaped(flat.read(), input.shape), None, input.dtype)
    for shift, given in zip(shifts, dims, strict=True):
        if assumed(math.prod(input.shape) == 0):
            return copy_like(input.read(grad_enabled), input)
        dim, size = along(input, given)
        # A shift within the size needs no division, which keeps the formulas short.
        if is_known(shift > 0) and is_known(shift <= size):
            start = size - shift
        else:
            start = -shift if is_known(shift <= 0) and is_known(-shift < size) else -shift % size
        parts = [input.sliced(dim, start, size - start), input.sliced(dim, 0, start)]
        input = cat(parts, dim, grad_enabled=grad_enabled)
    return input if input.view.device == CPU else Value.of(input.read(), None, input.dtype)


def _pairs(input: Value, pad: Any) -> list[tuple[int, Any, Any]]:
    """Gives each padded dimension, with the counts of elements to add before it and after it."""
    counts = sizes_of([pad])
    fits = len(counts) % 2 == 0 and len(counts) <= 2 * input.rank
    demand(fits, "{} are not pairs of counts for {} dimensions", counts, input.rank)
    return [(input.rank - 1 - i // 2, counts[i], counts[i + 1]) for i in range(0, len(counts), 2)]


def _cropped(node: Node, dim: int, before: Any, after: Any) -> Node:
    """Takes away the elements that negative counts stand for."""
    first, last = (-count if assumed(count < 0) else 0 for count in (before, after))
    if not (first or last):
        return node
    count = node.shape[dim] - first - last
    demand(count >= 0, "it would take more elements from dimension {} than it has", dim)
    return nodes.sliced(node, dim, first, count)


def _bordered(node: Node, dim: int, before: Any, after: Any, border: _Border) -> Node:
    """Adds the elements that positive counts stand for."""
    first, last = (
        [border(node, dim, count, is_after)] if assumed(count > 0) else []
        for count, is_after in ((before, False), (after, True))
    )
    return nodes.cat([*first, node, *last], dim)


def _suggested_strides(input: Value, shape: Shape) -> list[Any]:
    is_turned = input.is_like_channels_last()
    return dense_strides(shape, (0, *range(2, input.rank), 1) if is_turned else None)


def _constant_pad(input: Value, pad: Any, value: Any = 0, *, grad_enabled: bool) -> Value:
    pairs, node = _pairs(input, pad), input.read(grad_enabled)
    if not any(assumed(count > 0) for _, *counts in pairs for count in counts):
        for dim, before, after in pairs:
            demand(input.shape[dim] + before + after >= 0, "dimension {} is too short", dim)
            input = narrow(input, dim, -before, input.shape[dim] + before + after)
        return copy_like(input.read(grad_enabled), input)
    if isinstance(value, Value):
        raise NotImplementedError("its value is a tensor")
    with torch_private.unobserved():  # PyTorch rounds the value, and checks it for several elements
        number = value if isinstance(value, (bool, int, float)) else float(value)
        fill = torch.empty(2, dtype=input.dtype, device=CPU).fill_(number)[0].item()

    def border(x: Node, dim: int, count: Any, _: bool) -> Node:
        return nodes.filled(resized(x.shape, dim, count), fill, x)

    for dim, *counts in pairs:
        node = _bordered(_cropped(node, dim, *counts), dim, counts[0], counts[1], border)
    return Value.of(node, _suggested_strides(input, node.shape), input.dtype)


def _reflection(x: Node, dim: int, count: Any, is_after: bool) -> Node:
    size = x.shape[dim]
    demand(count < size, "it would reflect {} elements of a dimension of size {}", count, size)
    part = nodes.sliced(x, dim, size - 1 - count if is_after else 1, count)
    return part if assumed(count == 1) else nodes.flipped(part, dim)


def _replication(x: Node, dim: int, count: Any, is_after: bool) -> Node:
    edge = nodes.sliced(x, dim, x.shape[dim] - 1 if is_after else 0, 1)
    return nodes.moved(edge, Move("expand", resized(x.shape, dim, count)))


def _wrapping(x: Node, dim: int, count: Any, is_after: bool) -> Node:
    demand(count <= x.shape[dim], "it would wrap around dimension {} more than once", dim)
    return nodes.sliced(x, dim, 0 if is_after else x.shape[dim] - count, count)


def _image_pairs(input: Value, pad: Any) -> list[tuple[int, Any, Any]]:
    pairs = _pairs(input, pad)
    fits = 1 <= len(pairs) <= 3 and input.rank - len(pairs) in (1, 2)
    demand(fits, "it does not pad {} of {} dimensions in this mode", len(pairs), input.rank)
    return pairs


def _circular_pad(input: Value, pad: Any, *, grad_enabled: bool) -> Value:
    node = input.read(grad_enabled)
    for dim, before, after in _image_pairs(input, pad):
        node = _bordered(_cropped(node, dim, before, after), dim, before, after, _wrapping)
    return Value.of(node, None, input.dtype)


def _edge_pad(name: str, border: _Border) -> Spelling:
    def spelling(input: Value, padding: Any, *, grad_enabled: bool) -> Value:
        pairs = _image_pairs(input, padding)
        demand(input.dtype != torch.bool, "it takes no bools in this mode")
        image = input.shape[-len(pairs) - 1 :]
        demand(math.prod(image) != 0, "the shape {} is empty", input.shape)
        dtype = rows.widened(f"{name}{len(pairs)}d", input)
        node = input.read_as(dtype, grad_enabled)
        for dim, before, after in pairs:
            node = _cropped(_bordered(node, dim, before, after, border), dim, before, after)
            demand(node.shape[dim] != 0, "it would leave nothing of dimension {}", dim)
        keeps_format = input.view.device == CPU and input.rank == len(pairs) + 2
        return Value.of(
            node, _suggested_strides(input, node.shape) if keeps_format else None, dtype
        )

    return spelling


_EDGES = {"reflection_pad": _reflection, "replication_pad": _replication}
_MODES = {
    "reflect": _edge_pad("reflection_pad", _reflection),
    "replicate": _edge_pad("replication_pad", _replication),
    "circular": _circular_pad,
}


def _pad(
    input: Value, pad: Any, mode: str = "constant", value: Any = None, *, grad_enabled: bool
) -> Value:
    if mode == "constant":
        # ATen takes the value as a double here.
        value = value if isinstance(value, Value) else float(0 if value is None else value)
        return _constant_pad(input, pad, value, grad_enabled=grad_enabled)
    demand(mode in _MODES, "there is no mode {!r}", mode)
    demand(value is None or value == 0, "the mode {!r} takes no value", mode)
    return _MODES[mode](input, pad, grad_enabled=grad_enabled)


SPELLINGS: dict[str, Spelling] = {
    **{f"{x}{rank}d": _edge_pad(x, border) for x, border in _EDGES.items() for rank in (1, 2, 3)},
    "constant_pad_nd": _constant_pad,
    "flip": _flip,
    "fliplr": _flip_along(1),
    "flipud": _flip_along(0),
    "pad": _pad,
    "roll": _roll,
}

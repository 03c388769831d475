"""PyTorch's ops that copy elements into a new tensor: cat, repeat, and the scatters of views."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_elemwise._ir import nodes
from torch_elemwise._ir.layouts import Shape, dense_layout, dense_strides, resized, same_shape
from torch_elemwise._ir.nodes import Move, Node
from torch_elemwise._ir.table import compute_type
from torch_elemwise._runtime.torch_sizes import assumed
from torch_elemwise._spellings.arguments import demand, integer, sizes_of
from torch_elemwise._spellings.tensors import Value
from torch_elemwise._spellings.views import Spelling, along, flatten, select, slice_of, unsqueeze


def copy_like(node: Node, model: Value) -> Value:
    """Makes a new tensor of a node, with the dtype and strides that a clone of `model` has."""
    return Value.of(node, dense_layout(model.view, model.dtype).strides, model.dtype)


def _repeated(input: Value, counts: Shape, are_inner: bool, grad_enabled: bool) -> Value:
    """Makes a copy in which each dimension, or else each element along it, comes so many times."""
    demand(not any(assumed(count < 0) for count in counts), "a count in {} is negative", counts)
    shape = (*[1] * (len(counts) - input.rank), *input.shape)

    def paired(others: Sequence[Any]) -> Shape:
        pairs = zip(shape, others, strict=True) if are_inner else zip(others, shape, strict=True)
        return tuple(itertools.chain(*pairs))

    node = nodes.reshaped(input.read(grad_enabled), paired([1] * len(shape)))
    node = nodes.moved(node, Move("expand", paired(counts)))
    whole = tuple([size * count for size, count in zip(shape, counts, strict=True)])
    return Value.of(nodes.reshaped(node, whole), None, input.dtype)


def _repeat(input: Value, *sizes: Any, repeats: Any = None, grad_enabled: bool) -> Value:
    counts = sizes_of(sizes or [repeats])
    demand(len(counts) >= input.rank, "{} has fewer counts than there are dimensions", counts)
    return _repeated(input, counts, False, grad_enabled)


def _repeat_interleave(
    input: Value, repeats: Any, dim: Any = None, *, output_size: Any = None, grad_enabled: bool
) -> Value:
    if dim is None:
        input, dim = flatten(input, grad_enabled=grad_enabled), 0
    dim, size = along(input, dim)
    counts = resized((1,) * input.rank, dim, integer(repeats))
    demand(output_size is None or output_size == size * repeats, "output_size is wrong")
    return _repeated(input, counts, True, grad_enabled)


def cat(tensors: Sequence[Value], dim: Any = 0, *, grad_enabled: bool) -> Value:
    demand(len(tensors) != 0, "there are no tensors")
    dtype = functools.reduce(torch.promote_types, [x.dtype for x in tensors])
    # A vector with no elements goes with any shape.
    values = [x for x in tensors if not same_shape(x.shape, (0,))] or tensors
    first = values[0]
    dim, _ = along(first, dim)
    for x in values:
        fits = x.rank == first.rank and same_shape(*[resized(y.shape, dim) for y in (x, first)])
        demand(fits, "the shapes {} and {} differ beside dimension {}", first.shape, x.shape, dim)
        demand(x.view.device == first.view.device, "the tensors are on different devices")
    parts = [x.read_as(dtype, grad_enabled) for x in values]
    held = dtype if all(x.dtype == dtype for x in parts) else compute_type(dtype)
    node = nodes.cat([nodes.cast(x, held) for x in parts], dim)
    order = (
        (0, *range(2, first.rank), 1) if all(map(Value.is_like_channels_last, tensors)) else None
    )
    return Value.of(node, dense_strides(node.shape, order), dtype)


def _stack(tensors: Sequence[Value], dim: Any = 0, *, grad_enabled: bool) -> Value:
    for x in tensors:
        first = tensors[0].shape
        demand(same_shape(x.shape, first), "the shapes {} and {} differ", first, x.shape)
    return cat([unsqueeze(x, dim) for x in tensors], dim, grad_enabled=grad_enabled)


def _scatter(view: Callable[..., Value]) -> Callable[..., Value]:
    """Spells ATen's op that gives a copy of its input with `src` in place of that view."""

    def scatter(input: Value, src: Value, *args: Any, grad_enabled: bool, **kwargs: Any) -> Value:
        copy = copy_like(input.read(grad_enabled), input)
        part = view(copy, *args, **kwargs)
        demand(same_shape(part.shape, src.shape), "src has the shape {}", src.shape)
        part.write(src.read(grad_enabled), grad_enabled=True)
        return copy

    return scatter


def _backward(view: Callable[..., Value]) -> Callable[..., Value]:
    """Spells ATen's op for that view's gradient."""

    def backward(grad_output: Value, input_sizes: Any, *args: Any, grad_enabled: bool) -> Value:
        dtype, device = grad_output.dtype, grad_output.view.device
        zeros = Value.of(nodes.zeros(tuple(input_sizes), dtype, device), None, dtype)
        return _scatter(view)(zeros, grad_output, *args, grad_enabled=grad_enabled)

    return backward


SPELLINGS: dict[str, Spelling] = {
    **dict.fromkeys(("cat", "concat", "concatenate"), cat),
    "repeat": _repeat,
    "repeat_interleave": _repeat_interleave,
    "select_backward": _backward(select),
    "select_scatter": _scatter(select),
    "slice_backward": _backward(slice_of),
    "slice_scatter": _scatter(slice_of),
    "stack": _stack,
}

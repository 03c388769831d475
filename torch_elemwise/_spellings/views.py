"""PyTorch's views, by the names that they share with ATen's ops."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_elemwise._ir.layouts import Shape, broadcast, resized
from torch_elemwise._runtime.torch_sizes import assumed
from torch_elemwise._spellings.arguments import demand, dim_of, integer, sizes_of
from torch_elemwise._spellings.tensors import Value

# Each piece of a split takes some time to record, so a longer split is refused at once.
MOST_PIECES = 1 << 16


def along(x: Value, dim: Any) -> tuple[int, Any]:
    demand(x.rank != 0, "the tensor has no dimensions")
    return dim_of(dim, x.rank), x.shape[dim_of(dim, x.rank)]


def _inferred(shape: Shape, count: Any) -> Shape:
    """Gives the shape with a size in place of -1."""
    free = [i for i, size in enumerate(shape) if assumed(size == -1)]
    known = math.prod(size for i, size in enumerate(shape) if i not in free)
    fault = "the shape {} is invalid for {} elements"
    is_negative = any(assumed(size < -1) for size in shape)
    demand(not is_negative and len(free) <= (not assumed(known == 0)), fault, shape, count)
    full = resized(shape, free[0], count // known) if free else shape
    demand(math.prod(full) == count, fault, shape, count)
    return full


def view(input: Value, *sizes: Any, size: Any = None, dtype: Any = None) -> Value:
    if isinstance(dtype := dtype or (sizes[0] if sizes else None), torch.dtype):
        if dtype.itemsize != input.dtype.itemsize or dtype == torch.bool != input.dtype:
            raise NotImplementedError(f"it would read {input.dtype} as {dtype}")
        return input.as_dtype(dtype)
    shape = _inferred(sizes_of(sizes or [size]), math.prod(input.shape))
    found = input.viewed(shape)
    fault = "the shape {} and the strides {} have no view as {}; use reshape"
    demand(found is not None, fault, input.shape, input.strides, shape)
    assert found is not None
    return found


def _reshape(input: Value, *sizes: Any, shape: Any = None, grad_enabled: bool) -> Value:
    return input.reshaped(
        _inferred(sizes_of(sizes or [shape]), math.prod(input.shape)), grad_enabled
    )


def flatten(input: Value, start_dim: Any = 0, end_dim: Any = -1, *, grad_enabled: bool) -> Value:
    start, end = dim_of(start_dim, input.rank), dim_of(end_dim, input.rank) + 1
    demand(start < end, "start_dim comes after end_dim")
    shape = input.shape
    return input.reshaped((*shape[:start], math.prod(shape[start:end]), *shape[end:]), grad_enabled)


def _unflatten(input: Value, dim: Any, sizes: Any) -> Value:
    dim, size = along(input, dim)
    demand(len(sizes) != 0, "there are no sizes")
    return input.reshaped(resized(input.shape, dim, *_inferred(sizes_of([sizes]), size)))


def _squeeze(input: Value, *dims: Any, dim: Any = None) -> Value:
    named = sizes_of(dims or [dim]) if dims or dim is not None else range(input.rank)
    chosen = [dim_of(x, input.rank) for x in named]
    demand(len(set(chosen)) == len(chosen), "a dimension is named twice")
    return _without(input, [i for i in chosen if input.rank and assumed(input.shape[i] == 1)])


def _without(x: Value, dims: Sequence[int]) -> Value:
    """Drops dimensions of size 1. Any that remain keep their say in a later result's layout."""
    shape, strides = (
        tuple([n for i, n in enumerate(y) if i not in dims]) for y in (x.shape, x.strides)
    )
    return x.reshaped(shape)._replace(strides=strides)


def unsqueeze(input: Value, dim: Any) -> Value:
    dim, shape, strides = dim_of(dim, input.rank + 1), input.shape, input.strides
    own = shape[dim] * strides[dim] if dim < input.rank else 1
    found = input.reshaped((*shape[:dim], 1, *shape[dim:]))
    return found._replace(strides=(*strides[:dim], own, *strides[dim:]))


def _permute(input: Value, *order: Any, dims: Any = None) -> Value:
    found = [dim_of(x, input.rank) for x in sizes_of(order or [dims])]
    demand(sorted(found) == list(range(input.rank)), "{} does not order all dimensions", found)
    return input.permuted(found)


def _transpose(input: Value, dim0: Any, dim1: Any) -> Value:
    a, b = dim_of(dim0, input.rank), dim_of(dim1, input.rank)
    return input.permuted([{a: b, b: a}.get(dim, dim) for dim in range(input.rank)])


def _t(input: Value) -> Value:
    demand(input.rank <= 2, "the tensor has more than 2 dimensions")
    return _transpose(input, 0, -1)


def _transpose_matrices(input: Value) -> Value:
    demand(input.rank != 1, "the tensor is a vector")
    return _transpose(input, -2, -1) if input.rank else input


def _movedim(input: Value, source: Any, destination: Any) -> Value:
    sources, places = (
        [dim_of(x, input.rank) for x in sizes_of([y])] for y in (source, destination)
    )
    counts = {len(sources), len(places), len(set(sources)), len(set(places))}
    demand(len(counts) == 1, "{} and {} do not pair distinct dimensions", sources, places)
    rest, taken = (x for x in range(input.rank) if x not in sources), dict(zip(places, sources))  # noqa: B905
    return input.permuted([taken[i] if i in taken else next(rest) for i in range(input.rank)])


def _expand(input: Value, *sizes: Any, size: Any = None, implicit: bool = False) -> Value:
    given = sizes_of(sizes or [size])
    fault, new = "the shape {} does not expand to {}", len(given) - input.rank
    demand(new >= 0, fault, input.shape, given)
    shape = list(given)
    for dim, own in enumerate(input.shape, new):
        shape[dim] = own if assumed(given[dim] == -1) else given[dim]
        demand(assumed(own == 1) or shape[dim] == own, fault, input.shape, given)
    demand(not any(assumed(x < 0) for x in shape), fault, input.shape, given)
    return input.expanded(tuple(shape))


def _broadcast_tensors(*tensors: Any) -> list[Value]:
    values = tensors[0] if tensors and not isinstance(tensors[0], Value) else tensors
    shape = tuple(broadcast("fused", [x.shape for x in values]))
    return [x.expanded(shape) for x in values]


def narrow(input: Value, dim: Any, start: Any, length: Any) -> Value:
    dim, size = along(input, dim)
    first = start + size if assumed(integer(start) < 0) else start
    for holds in (first >= 0, integer(length) >= 0, first + length <= size):
        demand(holds, "{} elements from {} on do not lie within {}", length, start, size)
    return input.sliced(dim, first, length)


def select(input: Value, dim: Any, index: Any) -> Value:
    dim, size = along(input, dim)
    if assumed(integer(index) >= size) or assumed(index < -size):
        raise IndexError(f"index {index} is out of bounds for dimension {dim} with size {size}")
    return _without(narrow(input, dim, index, 1), [dim])


def slice_of(
    input: Value, dim: Any = 0, start: Any = None, end: Any = None, step: Any = 1
) -> Value:
    dim, size = along(input, dim)
    if assumed(integer(step) <= 0):
        raise ValueError("the step must be greater than zero")

    def bound(index: Any, least: Any) -> Any:
        index = index + size if assumed(integer(index) < 0) else index
        is_far = isinstance(index, int) and index >= 2**63 - 1  # ATen's word for the end
        if is_far or assumed(index > size):
            return size
        return least if assumed(index < least) else index

    first = 0 if start is None else bound(start, 0)
    last = size if end is None else bound(end, first)
    return input.sliced(dim, first, (last - first + step - 1) // step, step)


def _split_with_sizes(input: Value, split_sizes: Any, dim: Any = 0) -> list[Value]:
    (dim, size), sizes = along(input, dim), sizes_of([split_sizes])
    demand(sum(sizes) == size, "the sizes {} do not add up to {}", sizes, size)
    starts = itertools.accumulate(sizes, initial=0)
    return [narrow(input, dim, start, count) for start, count in zip(starts, sizes, strict=False)]


def _piece_count(count: Any) -> int:
    if (count := int(count)) > MOST_PIECES:
        raise ValueError(f"it gives {count} tensors, and the limit is {MOST_PIECES}")
    return count


def _in_pieces(input: Value, length: Any, count: int, dim: int) -> list[Value]:
    last = input.shape[dim] - length * (count - 1)
    return _split_with_sizes(input, [*[length] * (count - 1), last], dim)


def _split(
    input: Value, split_size: Any = None, dim: Any = 0, split_size_or_sections: Any = None
) -> list[Value]:
    length = split_size_or_sections if split_size is None else split_size
    if isinstance(length, (list, tuple)):
        return _split_with_sizes(input, length, dim)
    dim, size = along(input, dim)
    if assumed(size == 0) and assumed(integer(length) >= 0):
        return [input]
    demand(integer(length) > 0, "the size of a piece is {}", length)
    return _in_pieces(input, length, _piece_count((size + length - 1) // length), dim)


def _chunk(input: Value, chunks: Any, dim: Any = 0) -> list[Value]:
    dim, size = along(input, dim)
    demand(integer(chunks) > 0, "the number of chunks is {}", chunks)
    length = (size + chunks - 1) // chunks
    count = chunks if assumed(size == 0) else (size + length - 1) // length
    return _in_pieces(input, length, _piece_count(count), dim)


def _unbind(input: Value, dim: Any = 0) -> list[Value]:
    return [select(input, dim, i) for i in range(_piece_count(along(input, dim)[1]))]


Spelling = Callable[..., Any]

SPLITS: dict[str, Spelling] = {
    "broadcast_tensors": _broadcast_tensors,
    "chunk": _chunk,
    "split": _split,
    "split_with_sizes": _split_with_sizes,
    "unbind": _unbind,
}
# These copy where no strides give the shape.
RESHAPES: dict[str, Spelling] = {
    "flatten": flatten,
    "reshape": _reshape,
    "reshape_as": lambda input, other, *, grad_enabled: _reshape(
        input, other.shape, grad_enabled=grad_enabled
    ),
}
VIEWS: dict[str, Spelling] = {
    **SPLITS,
    **dict.fromkeys(("view", "_unsafe_view"), view),
    **dict.fromkeys(("expand", "broadcast_to"), _expand),
    **dict.fromkeys(("transpose", "swapdims", "swapaxes"), _transpose),
    **dict.fromkeys(("movedim", "moveaxis"), _movedim),
    "T": lambda input: input.permuted(range(input.rank)[::-1]),
    "alias": lambda input: input,
    "data": lambda input: input._replace(is_detached=True, is_versioned=False),
    "expand_as": lambda input, other: _expand(input, other.shape),
    "mT": _transpose_matrices,
    "narrow": narrow,
    "permute": _permute,
    "select": select,
    "slice": slice_of,
    "squeeze": _squeeze,
    "t": _t,
    "unflatten": _unflatten,
    "unsqueeze": unsqueeze,
    "view_as": lambda input, other: view(input, other.shape),
}

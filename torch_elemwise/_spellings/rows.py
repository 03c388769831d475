"""A tensor seen as rows, whose elements are those of the dimensions that are reduced."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from torch_elemwise._ir import nodes
from torch_elemwise._ir.table import compute_type
from torch_elemwise._ir.terms import Term, where
from torch_elemwise._runtime import torch_private, torch_sizes
from torch_elemwise._runtime.torch_sizes import assumed
from torch_elemwise._spellings.arguments import demand, dim_of, sizes_of
from torch_elemwise._spellings.tensors import Value


def widened(op: str, x: Value) -> torch.dtype:
    """Gives the dtype in which ATen's op of this name gets `x`, under autocast or not."""
    is_half = x.dtype != compute_type(x.dtype)
    return torch.float32 if is_half and torch_private.autocasts(op, x.view.device) else x.dtype


def read(x: Value, dtype: torch.dtype, grad_enabled: bool) -> Term:
    """Gives `x` as it is after a conversion to `dtype`, in the type that this is reduced in."""
    node = x.read_as(dtype, grad_enabled)
    return nodes.term(node).to(compute_type(dtype) if dtype.is_floating_point else torch.int64)


def as_compared(x: Value, grad_enabled: bool) -> Value:
    """Rounds a half, as it is before it is compared."""
    return Value.of(nodes.cast(x.read(grad_enabled), x.dtype), None, x.dtype)


def reshaped(x: Term, shape: Sequence[Any]) -> Term:
    return nodes.term(nodes.reshaped(x.value, tuple(shape)))


def result(x: Term, dtype: torch.dtype, strides: Sequence[Any] | None = None) -> Value:
    """Makes a tensor of `dtype`. A half is not rounded yet."""
    return Value.of(x.to(compute_type(dtype)).value, strides, dtype)


def length_of(x: Term, dtype: torch.dtype | None = None) -> Term:
    """Gives the size of the last dimension."""
    return nodes.operand_term(x.value.shape[-1], dtype or x.dtype)


def positions(count: Any, largest: Any, device: torch.device) -> Term:
    """Gives 0 to `count` as floats, which compare fastest. They hold integers up to `largest`."""
    dtype = torch.float32 if torch_sizes.is_known(largest <= 2**24) else torch.float64
    return nodes.term(nodes.iota(count, dtype, device))


def mean(x: Term) -> Term:
    return x.sum() / length_of(x)


def detached(x: Term) -> Term:
    return nodes.term(nodes.detached(x.value))


def root(x: Term) -> Term:
    """Gives the square root, with a gradient of 0 at 0, as PyTorch's norms have."""
    return where(x == 0, 0, where(x == 0, 1, x).sqrt())


def centred(x: Term) -> tuple[Term, Term, Term]:
    """Gives the mean, the distances from it, and the sum of their squares.

    The distances from a first, rounded mean are exact, and their own mean corrects it.
    """
    rough = detached(mean(x))
    near = x - rough
    correction = mean(near)
    excess = (correction * correction * length_of(x)).minimum(torch.finfo(x.dtype).max)
    squares = (near * near).sum() - excess  # which overflows to infinity, and not to NaN
    return rough + correction, near - correction, where(squares < 0, 0, squares)


class RowView:
    """A tensor with its reduced dimensions joined into the last one."""

    def __init__(self, x: Value, dims: Any, dtype: torch.dtype, grad_enabled: bool) -> None:
        """None and an empty list stand for all dimensions."""
        named = [] if dims is None else [dim_of(dim, x.rank) for dim in sizes_of([dims])]
        demand(len(set(named)) == len(named), "a dimension is named twice")
        self._shape = x.shape
        self._reduced = [dim for dim in range(x.rank) if dim in named or not named]
        kept = [dim for dim in range(x.rank) if dim not in self._reduced]
        self._order = [*kept, *self._reduced]
        self.length = math.prod(x.shape[dim] for dim in self._reduced)
        self.shape = (*[x.shape[dim] for dim in kept], self.length)
        self.terms = self.like(read(x, dtype, grad_enabled))

    @property
    def is_empty(self) -> bool:
        return assumed(self.length == 0)

    def like(self, other: Term) -> Term:
        """Gives another tensor of the same shape as rows."""
        return reshaped(nodes.term(nodes.permuted(other.value, self._order)), self.shape)

    def collapsed(self, totals: Term, keepdim: bool, dtype: torch.dtype) -> Value:
        """Makes the tensor of one value for each row."""
        kept = [1 if dim in self._reduced else size for dim, size in enumerate(self._shape)]
        return result(reshaped(totals, kept if keepdim else self.shape[:-1]), dtype)

    def restored(self, elements: Term) -> Term:
        """Gives rows the tensor's own shape."""
        turned = reshaped(elements, [self._shape[dim] for dim in self._order])
        back = sorted(range(len(self._order)), key=self._order.__getitem__)
        return nodes.term(nodes.permuted(turned.value, back))

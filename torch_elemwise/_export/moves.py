"""A program's sizes, views and cat as layers of a network."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_elemwise._export.network import (
    Network,
    Shape,
    Unexportable,
    Wire,
    held_as,
    is_known,
    known_tensor,
    shape_of,
)
from torch_elemwise._ir.terms import Term

Size = Any  # an integer, or the handle of an int64 tensor with the shape (1,)


def _static(sizes: Sequence[Term]) -> Shape:
    return tuple(size.value if size.is_constant else None for size in sizes)


def _moved_now(op: str, tensors: Sequence[Tensor], sizes: Any) -> Tensor:
    if op == "cat":
        return torch.cat(list(tensors), sizes[0])
    if op == "slice":
        dim, start, count, step = sizes
        return torch.ops.aten.slice(tensors[0], dim, start, start + count * step, step)
    return getattr(tensors[0], op)(sizes)


class Moving(Network):
    """A back end supplies the methods that add layers. A shape has one size for each dimension."""

    def add_size(self, handle: Any, dim: int) -> Size:
        """Reads the size of a dimension at run time."""
        raise NotImplementedError

    def add_range(self, count: Size) -> Any:
        """Makes 0, 1, 2... as a 1-D int64 tensor."""
        raise NotImplementedError

    def add_concat(self, handles: Sequence[Any], axis: int) -> Any:
        raise NotImplementedError

    def add_permute(self, handle: Any, order: Sequence[int]) -> Any:
        raise NotImplementedError

    def add_view(self, handle: Any, shape: Sequence[Size]) -> Any:
        """Reshapes a tensor. Here a size of 0 stands for itself."""
        raise NotImplementedError

    def add_expand(self, handle: Any, own: Shape, shape: Sequence[Size]) -> Any:
        """Broadcasts a tensor from its own shape to another of the same rank."""
        raise NotImplementedError

    def add_slice(self, handle: Any, own: Shape, dim: int, bounds: Sequence[Size]) -> Any:
        """Slices a tensor, whose shape is `own`. The bounds are the start, count and step."""
        raise NotImplementedError

    def vector(self, sizes: Sequence[Size]) -> Any:
        """Joins sizes into a 1-D int64 tensor."""
        if all(isinstance(size, int) for size in sizes):
            return self.add_constant(torch.tensor(sizes, dtype=torch.int64, device="cpu"))
        parts = [self.vector([size]) if isinstance(size, int) else size for size in sizes]
        return parts[0] if len(parts) == 1 else self.add_concat(parts, 0)

    def size(self, x: Term, dim: int) -> Term:
        if (size := shape_of(x)[dim]) is not None:
            return Term(self, size, torch.int64)
        handle = self.add_size(x.value.handle, dim % len(shape_of(x)))
        return Term(self, Wire(handle, torch.int64, 1, ()), torch.int64, nondifferentiable=True)

    def _sizes(self, sizes: Sequence[Term]) -> list[Size]:
        return [x.value if x.is_constant else self.handle(x, torch.int64, 1) for x in sizes]

    def positions(self, count: Term) -> Term:
        """Makes 0, 1, 2... at run time, so that a mask is not stored in full."""
        handle = self.add_range(*self._sizes([count]))
        return Term(self, Wire(handle, torch.int64, 1, _static([count])), torch.int64)

    def move(self, op: str, parts: list[Term], sizes: list[Term], dtype: torch.dtype) -> Term:
        if op == "iota":
            return self.positions(sizes[0]).to(dtype)
        x, static = parts[0], _static(sizes)
        if op == "bitcast":
            return self._bitcast(x, dtype)
        if op == "sum_to":
            return self._summed(x, sizes)
        if op != "expand" and None not in static and all(map(is_known, parts)):
            return self.known(_moved_now(op, list(map(known_tensor, parts)), static))
        if dtype == torch.float4_e2m1fn_x2:
            raise Unexportable(f"pairs of {dtype} cannot be moved; dequantize them first")
        if not sizes:  # the result has one element and no dimensions
            return self._without_dimensions(x)
        # Quantized values stay int8 on their way to a dequantize layer.
        is_int8 = op != "expand" and all(
            not is_known(p) and p.value.dtype == torch.int8 for p in parts
        )
        held = torch.int8 if is_int8 else held_as(dtype)
        handle, shape = self._moved(op, parts, sizes, held)
        wire = Wire(handle, held, len(shape), shape)
        wire.cast_from = None if op == "cat" or is_known(x) else x.value.cast_from
        return Term(self, wire, dtype)

    def _without_dimensions(self, x: Term) -> Term:
        held = held_as(x.dtype)
        handle = self.add_view(self.handle(x, held, max(len(shape_of(x)), 1)), [1])
        return Term(self, Wire(handle, held, 1, ()), x.dtype)

    def _moved(
        self, op: str, parts: Sequence[Term], sizes: Sequence[Term], held: torch.dtype
    ) -> tuple[Any, Shape]:
        own, given, static = shape_of(parts[0]), self._sizes(sizes), _static(sizes)
        rank = len(sizes) if op == "expand" else max(len(own), 1)
        handles = [self.handle(x, held, rank) for x in parts]
        if op == "reshape":
            return self.add_view(handles[0], given), static
        if op == "expand":
            return self.add_expand(handles[0], (1,) * (rank - len(own)) + own, given), static
        if op == "permute":
            return self.add_permute(handles[0], given), tuple(own[dim] for dim in given)
        dim = given[0]
        if op == "slice":
            handle, length = self.add_slice(handles[0], own, dim, given[1:]), static[2]
        else:
            lengths: list[Any] = [shape_of(x)[dim] for x in parts]
            handle, length = (
                self.add_concat(handles, dim),
                None if None in lengths else sum(lengths),
            )
        return handle, (*own[:dim], length, *own[dim + 1 :])

    def _bitcast(self, x: Term, dtype: torch.dtype) -> Term:
        if is_known(x):
            return self.known(known_tensor(x).view(dtype))
        if x.dtype == dtype or {x.dtype, dtype} <= {torch.bool, torch.uint8, torch.int8}:
            return x.to(dtype)
        raise Unexportable(f"no layer reads the bits of {x.dtype} as {dtype}")

    def _summed(self, x: Term, sizes: list[Term]) -> Term:
        if is_known(x):
            x = self.wired(x)
        own = shape_of(x)
        for dim, size in enumerate((1,) * (len(own) - len(sizes)) + _static(sizes)):
            if size == 1 and own[dim] != 1:
                x = self.reduced("sum", x, dim)
        return x if len(own) == len(sizes) else self.move("reshape", [x], sizes, x.dtype)

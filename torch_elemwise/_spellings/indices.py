"""The ops that take or give the index of an element within its row."""

from typing import Any

import torch

from torch_elemwise._ir.terms import Term, where
from torch_elemwise._spellings import rows
from torch_elemwise._spellings.arguments import demand, integer
from torch_elemwise._spellings.reductions import Spelling, not_empty
from torch_elemwise._spellings.rows import RowView
from torch_elemwise._spellings.tensors import Value


def _in_row(x: Term) -> Term:
    return rows.positions(x.value.shape[-1], x.value.shape[-1], x.value.device)


def compared_with(index: Term, x: Term) -> tuple[Term, Term]:
    """Gives whether each position is the index, and a check that the index lies in the row."""
    is_inside = (index >= 0) & (index < rows.length_of(x, torch.int64))
    positions = _in_row(x)
    return positions == index.to(positions.dtype), is_inside.check_index()


def picked(x: Term, is_chosen: Term, is_inside: Term) -> Term:
    return where(is_inside, where(is_chosen, x, 0).sum(), torch.nan if x.is_float else 0)


def _first_extreme(x: Term, op: str) -> tuple[Term, Term]:
    """Gives the extreme of a row and its first position. NaN counts as the extreme."""
    extreme = getattr(rows.detached(x), op)()
    is_extreme = (x == extreme) | x.isnan()
    return extreme, where(is_extreme, _in_row(x), torch.inf).amin()


def _with_indices(op: str) -> Spelling:
    def spelling(
        input: Value, dim: Any, keepdim: bool = False, *, grad_enabled: bool
    ) -> list[Value]:
        x = not_empty(
            RowView(rows.as_compared(input, grad_enabled), integer(dim), input.dtype, grad_enabled)
        )
        extreme, first = _first_extreme(x.terms, op)
        if x.terms.value.may_require_grad:  # that element alone gets the gradient
            extreme = where(_in_row(x.terms) == first, x.terms, 0).sum()
        return [
            x.collapsed(extreme, keepdim, input.dtype),
            x.collapsed(first, keepdim, torch.int64),
        ]

    return spelling


def _index_of(op: str) -> Spelling:
    def spelling(
        input: Value, dim: Any = None, keepdim: bool = False, *, grad_enabled: bool
    ) -> Value:
        demand(input.dtype != torch.bool, "it takes no bools")
        input = rows.as_compared(input, grad_enabled)
        x = not_empty(
            RowView(input, dim if dim is None else integer(dim), input.dtype, grad_enabled)
        )
        return x.collapsed(_first_extreme(x.terms, op)[1], keepdim, torch.int64)

    return spelling


WITH_INDICES = {"max.dim": _with_indices("amax"), "min.dim": _with_indices("amin")}
SPELLINGS: dict[str, Spelling] = {
    **WITH_INDICES,
    "argmax": _index_of("amax"),
    "argmin": _index_of("amin"),
}

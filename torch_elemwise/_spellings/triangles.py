"""The ops that keep the elements on one side of a diagonal."""

from typing import Any

import torch

from torch_elemwise._ir import nodes
from torch_elemwise._ir.sizes import Size
from torch_elemwise._ir.table import compute_type
from torch_elemwise._ir.terms import where
from torch_elemwise._spellings import rows
from torch_elemwise._spellings.arguments import demand, integer
from torch_elemwise._spellings.reductions import Spelling
from torch_elemwise._spellings.tensors import Value


def _as_operand(fill: Any) -> Any:
    return nodes.size(fill) if isinstance(fill, (Size, torch.SymInt)) else fill or 0


def _trilu(
    x: Value, diagonal: Any = None, *, upper: bool = True, fill: Any = None, grad_enabled: bool
) -> Value:
    demand(x.rank >= 2, "the tensor has fewer than 2 dimensions")
    height, width = x.shape[-2:]
    diagonal = 0 if diagonal is None else integer(diagonal)
    largest = height + width + abs(diagonal)
    row, column = (rows.positions(size, largest, x.view.device) for size in (height, width))
    edge = rows.reshaped(row, (height, 1)) + nodes.operand_term(diagonal, row.dtype)
    if isinstance(fill, Value):
        raise NotImplementedError("its fill is a tensor")
    values = nodes.term(x.read(grad_enabled))
    filling = nodes.term(nodes.step("cast", [_as_operand(fill)], {"dtype": x.dtype}, x.dtype))
    wide = compute_type(x.dtype)
    masked = where(column >= edge if upper else column <= edge, values.to(wide), filling.to(wide))
    return Value.of(masked.value, None, x.dtype)


def _triangle(upper: bool) -> Spelling:
    return lambda input, diagonal=None, *, fill=None, grad_enabled: _trilu(
        input, diagonal, upper=upper, fill=fill, grad_enabled=grad_enabled
    )


SPELLINGS: dict[str, Spelling] = {
    "tril": _triangle(False),
    "triu": _triangle(True),
    "trilu": _trilu,
}

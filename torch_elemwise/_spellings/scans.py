"""PyTorch's scans, and `prod`, which is the last value of one."""

from typing import Any

import torch

from torch_elemwise._ir import nodes
from torch_elemwise._ir.layouts import resized
from torch_elemwise._ir.scans import Scan, is_new_extreme, row_product, scanned
from torch_elemwise._ir.terms import Term, where
from torch_elemwise._runtime.torch_sizes import assumed
from torch_elemwise._spellings import rows
from torch_elemwise._spellings.arguments import demand, dim_of, integer
from torch_elemwise._spellings.reductions import Spelling, floats
from torch_elemwise._spellings.rows import RowView
from torch_elemwise._spellings.tensors import Value


def _along(op: Scan, x: Term, dim: Any) -> Term:
    dim = dim_of(dim, len(x.value.shape))
    return scanned(op, dim, x) if x.value.shape else x


def _accumulating_dtype(op: str, input: Value, dtype: Any) -> torch.dtype:
    return dtype or (rows.widened(op, input) if input.dtype.is_floating_point else torch.int64)


def _accumulation(op: Scan) -> Spelling:
    def spelling(input: Value, dim: Any, *, dtype: Any = None, grad_enabled: bool) -> Value:
        dtype = _accumulating_dtype(op.name, input, dtype)
        demand(dtype != torch.bool, "it gives no bools")
        return rows.result(_along(op, rows.read(input, dtype, grad_enabled), dim), dtype)

    return spelling


def _logcumsumexp(input: Value, dim: Any, *, grad_enabled: bool) -> Value:
    x = rows.read(input, floats(input.dtype), grad_enabled)
    return rows.result(_along(Scan.logcumsumexp, x, dim), input.dtype)


def _running_extreme(op: Scan) -> Spelling:
    def spelling(input: Value, dim: Any, *, grad_enabled: bool) -> list[Value]:
        x = rows.read(rows.as_compared(input, grad_enabled), input.dtype, grad_enabled)
        extremes, dim, device = _along(op, x, dim), dim_of(dim, input.rank), input.view.device
        indices = nodes.term(nodes.zeros((), torch.int64, device))
        if input.rank:
            positions = nodes.term(nodes.iota(input.shape[dim], torch.int64, device))
            positions = rows.reshaped(positions, resized((1,) * input.rank, dim, input.shape[dim]))
            indices = scanned(Scan.cummax, dim, where(is_new_extreme(x, extremes), positions, 0))
        return [rows.result(extremes, input.dtype), rows.result(indices, torch.int64)]

    return spelling


def _prod(
    input: Value, dim: Any = None, keepdim: bool = False, *, dtype: Any = None, grad_enabled: bool
) -> Value:
    dtype = _accumulating_dtype("prod", input, dtype)
    x = RowView(input, dim if dim is None else integer(dim), dtype, grad_enabled)
    if x.is_empty:
        return x.collapsed(x.terms.sum() + 1, keepdim, dtype)
    return x.collapsed(x.terms if assumed(x.length == 1) else row_product(x.terms), keepdim, dtype)


WITH_INDICES = {op.name: _running_extreme(op) for op in (Scan.cummax, Scan.cummin)}
SPELLINGS: dict[str, Spelling] = {
    **WITH_INDICES,
    "cumprod": _accumulation(Scan.cumprod),
    "cumsum": _accumulation(Scan.cumsum),
    "logcumsumexp": _logcumsumexp,
    "prod": _prod,
}

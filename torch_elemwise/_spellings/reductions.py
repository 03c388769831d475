"""PyTorch's reductions."""

import math
from collections.abc import Callable
from typing import Any

import torch

from torch_elemwise._ir.terms import Term, where
from torch_elemwise._runtime.torch_sizes import is_known
from torch_elemwise._spellings import rows
from torch_elemwise._spellings.arguments import demand, integer, sizes_of
from torch_elemwise._spellings.rows import RowView
from torch_elemwise._spellings.tensors import Value

Spelling = Callable[..., Any]


def floats(dtype: torch.dtype) -> torch.dtype:
    demand(dtype.is_floating_point, "it takes floats, and is given {}", dtype)
    return dtype


def _sum(
    input: Value, dim: Any = None, keepdim: bool = False, *, dtype: Any = None, grad_enabled: bool
) -> Value:
    is_float = input.dtype.is_floating_point
    dtype = dtype or (rows.widened("sum", input) if is_float else torch.int64)
    x = RowView(input, dim, dtype, grad_enabled)
    return x.collapsed(x.terms.sum(), keepdim, dtype)


def _mean(
    input: Value, dim: Any = None, keepdim: bool = False, *, dtype: Any = None, grad_enabled: bool
) -> Value:
    x = RowView(input, dim, dtype := floats(dtype or input.dtype), grad_enabled)
    return x.collapsed(rows.mean(x.terms), keepdim, dtype)


def not_empty(x: RowView) -> RowView:
    if x.is_empty:
        raise IndexError("the dimensions that it reduces have no elements")
    return x


def _extreme(op: str) -> Spelling:
    def spelling(
        input: Value, dim: Any = (), keepdim: bool = False, *, grad_enabled: bool
    ) -> Value:
        x = not_empty(RowView(input, dim, input.dtype, grad_enabled))
        return x.collapsed(getattr(x.terms, op)(), keepdim, input.dtype)

    return spelling


def _quantifier(is_any: bool) -> Spelling:
    def spelling(
        input: Value, dim: Any = None, keepdim: bool = False, *, grad_enabled: bool
    ) -> Value:
        if isinstance(dim, (list, tuple)) and not dim:
            raise NotImplementedError("it is given no dimension")
        # Counted in floats, whose kernels are the fastest. Only whether it is 0 matters.
        wide = torch.promote_types(input.dtype, torch.float32)
        x = RowView(rows.as_compared(input, grad_enabled), dim, wide, grad_enabled)
        count = (x.terms != 0 if is_any else x.terms == 0).to(torch.float32).sum()
        dtype = torch.uint8 if input.dtype == torch.uint8 else torch.bool
        return x.collapsed(count != 0 if is_any else count == 0, keepdim, dtype)

    return spelling


def largest(x: RowView) -> Term:
    """Gives what is subtracted before an exponential. The result does not depend on it."""
    return x.terms.constant(0) if x.is_empty else rows.detached(x.terms.amax())


def _logsumexp(input: Value, dim: Any, keepdim: bool = False, *, grad_enabled: bool) -> Value:
    is_float = input.dtype.is_floating_point
    dtype = rows.widened("logsumexp", input) if is_float else torch.get_default_dtype()
    x = RowView(input, dim, dtype, grad_enabled)
    shift = largest(x)
    shift = shift if x.is_empty else where(shift.isinf(), 0, shift)
    return x.collapsed((x.terms - shift).exp().sum().log() + shift, keepdim, dtype)


def _scale_for_squares(x: RowView, takes_root: bool) -> Term:
    """Gives a power of 2 for each row, by which its sum and its squares stay within range.

    A variance has the range of a square, so it needs room only for the sums.
    """
    scale = x.terms.constant(1)
    if x.is_empty:
        return scale
    largest = rows.detached(x.terms).abs().amax()
    unit = 25 if x.terms.dtype == torch.float32 else 200
    if not takes_root:
        return where(largest > 2.0 ** (2 * unit), 2.0**-32, scale)
    for bound in (unit, 3 * unit):
        factor = 2.0 ** (bound + unit)
        scale = where(largest > 2.0**bound, 1 / factor, where(largest < 2.0**-bound, factor, scale))
    return scale


def _spread(takes_root: bool, gives_mean: bool) -> Spelling:
    def spelling(
        input: Value,
        dim: Any = None,
        unbiased: bool = True,
        keepdim: bool = False,
        *,
        correction: Any = None,
        grad_enabled: bool,
    ) -> Any:
        dim, unbiased = (None, dim) if isinstance(dim, bool) else (dim, unbiased)
        x = RowView(input, dim, floats(input.dtype), grad_enabled)
        scale = _scale_for_squares(x, takes_root)
        mean, _, squares = rows.centred(x.terms * scale)
        lost = float(unbiased if correction is None else correction)
        count = rows.length_of(x.terms, torch.float64)
        freedom = (
            max(count.value - lost, 0)
            if count.is_constant
            else (count - lost).maximum(0).to(squares.dtype)
        )
        spread = rows.root(squares / freedom) if takes_root else squares / freedom / scale
        results = [x.collapsed(term / scale, keepdim, input.dtype) for term in (spread, mean)]
        return results if gives_mean else results[0]

    return spelling


def _power(x: Term, exponent: float) -> Term:
    """Gives the power of a magnitude, with a gradient of 0 at 0, as PyTorch's norms have."""
    return where(x == 0, 0 if exponent > 0 else math.inf, where(x == 0, 1, x).pow(exponent))


def _norm_of_rows(x: Term, order: float) -> Term:
    if order != 0 and is_known(x.value.shape[-1] == 1):  # whose power might overflow
        return x.abs()
    if order == 2:
        return rows.root((x * x).sum())
    if math.isinf(order):
        return x.abs().amax() if order > 0 else x.abs().amin()
    if order == 0:
        return where(x == 0, x * 0, 1).sum()
    return x.abs().sum() if order == 1 else _power(_power(x.abs(), order).sum(), 1 / order)


def _vector_norm(
    x: Value,
    ord: Any = 2,
    dim: Any = None,
    keepdim: bool = False,
    *,
    dtype: Any = None,
    grad_enabled: bool,
) -> Value:
    if isinstance(ord, (str, Value)):
        raise NotImplementedError("its order is not a number")
    dtype, order = dtype or rows.widened("linalg_vector_norm", x), float(ord)
    demand(torch.promote_types(floats(x.dtype), dtype) == dtype, "it would narrow to {}", dtype)
    found = RowView(
        rows.as_compared(x, grad_enabled) if order == 0 else x, dim, dtype, grad_enabled
    )
    terms = (not_empty(found) if order < 0 or order == math.inf else found).terms
    return found.collapsed(_norm_of_rows(terms, order), keepdim, dtype)


def _linalg_norm(
    input: Value | None = None,
    ord: Any = None,
    dim: Any = None,
    keepdim: bool = False,
    *,
    A: Any = None,
    dtype: Any = None,
    grad_enabled: bool,
) -> Value:
    x = input or A
    count = x.rank if dim is None else len(sizes_of([dim]))
    demand(count in (1, 2) or (ord is None and dim is None), "it takes 1 or 2 dimensions")
    if ord is not None and (count == 2) != (ord == "fro"):
        raise NotImplementedError("it is neither a vector's norm nor the Frobenius norm")
    order = 2 if ord is None or ord == "fro" else ord
    return _vector_norm(x, order, dim, keepdim, dtype=dtype, grad_enabled=grad_enabled)


def _aminmax(
    input: Value, *, dim: Any = None, keepdim: bool = False, grad_enabled: bool
) -> list[Value]:
    dim = dim if dim is None else integer(dim)
    return [_extreme(op)(input, dim, keepdim, grad_enabled=grad_enabled) for op in ("amin", "amax")]


def _norm(
    input: Value,
    p: Any = "fro",
    dim: Any = None,
    keepdim: bool = False,
    dtype: Any = None,
    *,
    grad_enabled: bool,
) -> Value:
    order = 2 if p in ("fro", None) else p
    return _vector_norm(input, order, dim, keepdim, dtype=dtype, grad_enabled=grad_enabled)


WITH_SEVERAL_RESULTS = {
    "var_mean": _spread(False, True),
    "std_mean": _spread(True, True),
    "aminmax": _aminmax,
}
SPELLINGS: dict[str, Spelling] = {
    **WITH_SEVERAL_RESULTS,
    "sum": _sum,
    "mean": _mean,
    "amax": _extreme("amax"),
    "amin": _extreme("amin"),
    "any": _quantifier(True),
    "all": _quantifier(False),
    "var": _spread(False, False),
    "std": _spread(True, False),
    "logsumexp": _logsumexp,
    "special_logsumexp": _logsumexp,
    "norm": _norm,
    "linalg_norm": _linalg_norm,
    "linalg_vector_norm": _vector_norm,
}

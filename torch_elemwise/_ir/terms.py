"""The language in which derivatives and definitions are written: typed values with operators."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

from torch_elemwise._ir.table import STEPS

Number = bool | int | float


class Target(Protocol):
    def emit(self, op: str, operands: Sequence["Term"], dtype: torch.dtype) -> Any:
        """Makes the value of `op`, which has `dtype`."""


def wrapped(value: Number, dtype: torch.dtype) -> int:
    """Gives the integer of this dtype that has the value's low bits."""
    limits = torch.iinfo(dtype)
    return (int(value) - limits.min) % (1 << limits.bits) + limits.min


def _operator(op: str, reflected: bool = False) -> Callable[..., "Term"]:
    if reflected:
        return lambda self, other: apply(op, other, self)
    return lambda self, *others: apply(op, self, *others)


class Term:
    """A value of a target, or a constant. ``x.exp()`` is the op of that name, and so on.

    Nothing is promoted: operands have one dtype, which numbers take too.
    """

    def __init__(
        self, target: Target, value: Any, dtype: torch.dtype, nondifferentiable: bool = False
    ) -> None:
        self.target = target
        self.value = value
        self.dtype = dtype
        # No derivative is ever taken with respect to it: it comes from numbers and integers.
        self.nondifferentiable = nondifferentiable or self.is_constant

    @property
    def is_constant(self) -> bool:
        return isinstance(self.value, (bool, int, float))

    @property
    def is_float(self) -> bool:
        return self.dtype.is_floating_point

    def constant(self, value: Number, dtype: torch.dtype | None = None) -> "Term":
        dtype = dtype or self.dtype
        if dtype == torch.bool:
            value = bool(value)
        elif dtype.is_floating_point:
            value = float(value)
        else:
            value = wrapped(value, dtype)
        return Term(self.target, value, dtype)

    def to(self, dtype: torch.dtype) -> "Term":
        """A plain conversion. A float must lie within the range of an integer dtype."""
        if dtype == self.dtype:
            return self
        if self.is_constant and self.dtype in (torch.bool, torch.int64, torch.float64):
            return self.constant(self.value, dtype)
        nondifferentiable = self.nondifferentiable or not self.is_float
        return Term(self.target, self.target.emit("cast", [self], dtype), dtype, nondifferentiable)

    def __getattr__(self, op: str) -> Callable[..., "Term"]:
        if op.startswith("_"):
            raise AttributeError(op)
        return functools.partial(apply, op, self)

    def __bool__(self) -> bool:
        raise TypeError("a term has no truth value until run time")

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __neg__ = _operator("neg")
    __gt__, __ge__, __lt__, __le__ = map(_operator, ("gt", "ge", "lt", "le"))
    __eq__, __ne__ = _operator("eq"), _operator("ne")  # type: ignore[assignment]
    __and__, __or__, __xor__, __invert__ = (
        _operator(f"logical_{name}") for name in ("and", "or", "xor", "not")
    )


def apply(op: str, *operands: Term | Number) -> Term:
    model = next(x for x in operands[op == "where" :] if isinstance(x, Term))
    terms = [x if isinstance(x, Term) else model.constant(x) for x in operands]
    dtype = torch.bool if op in STEPS and STEPS[op].gives_bool else model.dtype
    nondifferentiable = dtype == torch.bool or all(term.nondifferentiable for term in terms)
    return Term(model.target, model.target.emit(op, terms, dtype), dtype, nondifferentiable)


def where(condition: Term, x: Term | Number, y: Term | Number) -> Term:
    """One of `x` and `y` is a term."""
    return apply("where", condition, x, y)


def polynomial(x: Term, coefficients: Sequence[float]) -> Term:
    """Of two or more coefficients, from the lowest power up."""
    total = x * coefficients[-1] + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        total = total * x + coefficient
    return total

"""Reads and compares PyTorch's symbolic sizes, mostly through its private APIs."""

from typing import Any

import torch


def known_equal(a: Any, b: Any) -> bool:
    """Says whether two sizes are equal, as far as that shows without a guard of PyTorch's."""
    return is_known(a == b)


def is_known(condition: Any) -> bool:
    """Says whether a condition on sizes holds, as far as that shows without such a guard."""
    if isinstance(condition, bool):
        return condition
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)


def assumed(condition: Any) -> bool:
    """Decides a condition on sizes, with a guard. One that depends on data counts as false."""
    if isinstance(condition, bool):
        return condition
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    return guard_or_false(condition)


def formula_of(size: Any) -> Any:
    """Gives the SymPy expression of one of PyTorch's symbolic sizes."""
    return size.node.expr


def require(condition: Any, message: str) -> None:
    """Raises now, or at run time if the condition depends on data."""
    torch._check(condition, lambda: message)


def example_number(value: Any) -> Any:
    """Gives a number's value for the example inputs, with no guard, or 1 if it depends on data."""
    if isinstance(value, (bool, int, float)):
        return value
    return value.node.pytype(1 if value.node.hint is None else value.node.hint)


def has_example(value: Any) -> bool:
    """Says whether a value is a number that does not depend on data."""
    if isinstance(value, (torch.SymBool, torch.SymInt, torch.SymFloat)):
        return value.node.hint is not None
    return isinstance(value, (bool, int, float))


def compute_formula(formula: Any, known: dict[Any, torch.fx.Node]) -> Any:
    """Adds the nodes that compute a formula from those of its symbols, and gives the last."""
    from torch.utils._sympy.interp import sympy_interp
    from torch.utils._sympy.reference import PythonReferenceAnalysis

    symbols = {x: torch.fx.Proxy(known[x]) for x in formula.free_symbols}
    found = sympy_interp(PythonReferenceAnalysis, symbols, formula)
    return found.node if isinstance(found, torch.fx.Proxy) else found


def example_layout_of(tensor: torch.Tensor) -> tuple[list[int], list[int]]:
    """Gives a tensor's shape and strides, with the example's value for each symbolic one."""
    return [*map(example_number, tensor.shape)], [*map(example_number, tensor.stride())]


def suggested_format(tensor: torch.Tensor) -> torch.memory_format:
    """The memory format that a convolution sees in a tensor's strides, at the example's sizes."""
    from torch._prims_common import suggest_memory_format

    shape, strides = example_layout_of(tensor)
    return suggest_memory_format(torch.empty_strided(shape, strides, device="meta"))

"""Reads the sizes and dimensions among a call's arguments, and raises as PyTorch would."""

from collections.abc import Sequence
from typing import Any

import torch

from torch_elemwise._ir.layouts import Shape
from torch_elemwise._ir.sizes import Size
from torch_elemwise._runtime.torch_sizes import assumed
from torch_elemwise._spellings.tensors import Value


def demand(holds: Any, fault: str, *facts: Any) -> None:
    if not (holds if isinstance(holds, bool) else not assumed(torch.sym_not(holds))):
        raise RuntimeError(fault.format(*[list(x) if type(x) is tuple else x for x in facts]))


def integer(value: Any) -> Any:
    if isinstance(value, bool) or not isinstance(value, (int, Size, torch.SymInt)):
        given = "tensor" if isinstance(value, Value) else type(value).__name__
        raise NotImplementedError(f"it is given a {given} where only an integer can be fused")
    return value


def sizes_of(given: Sequence[Any]) -> Shape:
    """Reads sizes from separate arguments, or from one sequence."""
    is_one = len(given) == 1 and type(given[0]) in (list, tuple)
    return tuple(map(integer, given[0] if is_one else given))


def dim_of(dim: Any, rank: int) -> int:
    rank = max(rank, 1)
    if not -rank <= (dim := int(integer(dim))) < rank:
        raise IndexError(f"dimension {dim} is out of the range from {-rank} to {rank - 1}")
    return dim % rank

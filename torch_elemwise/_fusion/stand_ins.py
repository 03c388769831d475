"""What a fused function is handed in place of each tensor that it computes."""

import sys
import threading
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from torch_elemwise._ops.dispatch import recording
from torch_elemwise._runtime import torch_private, torch_tracing


def _reached(function: Any) -> NoReturn:
    if recording.trace is not None:
        recording.trace.refuse_hidden(function)
    raise RuntimeError(
        "te.fuse: this tensor has no values. It was made inside a fused function that is still "
        "running on another thread, or that raised an error."
    )


class StandIn(Tensor):
    """A tensor to Python, with no memory. The trace's mode answers every call on it."""

    @classmethod
    def __torch_function__(cls, func: Any, *_: Any, **__: Any) -> NoReturn:
        _reached(func)

    @classmethod
    def __torch_dispatch__(cls, func: Any, *_: Any, **__: Any) -> NoReturn:  # type: ignore[override]
        _reached(func)


class _Spare(threading.local):
    """Stand-ins that nothing refers to any more. Making one takes as long as a small op."""

    def __init__(self) -> None:
        self.stand_ins: list[StandIn] = []


_spare = _Spare()


def take_stand_in() -> StandIn:
    if spare := _spare.stand_ins:
        return spare.pop()
    with torch_private.unobserved():
        return torch_tracing.tensor_without_memory(StandIn)


def give_back(stand_ins: Sequence[StandIn]) -> None:
    for stand_in in stand_ins:
        stand_in.__dict__.clear()
    _spare.stand_ins += stand_ins


def _reference_counts(items: Sequence[Any]) -> list[int]:
    return list(map(sys.getrefcount, items))


_UNREFERENCED = _reference_counts([object()])[0]


def still_referenced(stand_ins: Sequence[StandIn]) -> list[int]:
    """The positions of those that something besides this list refers to."""
    counts = _reference_counts(stand_ins)
    if max(counts, default=0) <= _UNREFERENCED:
        return []
    return [i for i, count in enumerate(counts) if count > _UNREFERENCED]


def make_real(stand_in: StandIn, tensor: Tensor) -> None:
    """Afterwards the object that was the stand-in is the tensor, wherever it is kept."""
    attributes = vars(stand_in)
    try:
        with torch_tracing.no_torch_functions():
            torch.utils.swap_tensors(stand_in, tensor)
    except RuntimeError:
        raise NotImplementedError(
            "te.fuse cannot fuse a function that keeps a tensor which it computed, as in "
            "self.last = x * 2, while PyTorch is tracing it or a weak reference to that tensor "
            "exists. Return the tensor, and keep it outside the function."
        ) from None
    vars(stand_in).update(attributes)

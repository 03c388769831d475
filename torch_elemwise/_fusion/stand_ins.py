"""What a fused function is handed in place of each tensor that it computes."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from torch_elemwise._ops.dispatch import recording
from torch_elemwise._runtime import torch_private, torch_tracing
from torch_elemwise._runtime.extension import _C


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


def add_spare() -> None:
    """Stand-ins are used again once nothing refers to them: making one takes as long as an op."""
    with torch_private.unobserved():
        _C.spare_stand_ins.append(torch_tracing.tensor_without_memory(StandIn))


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

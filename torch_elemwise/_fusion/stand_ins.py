"""What a fused function is handed in place of each tensor that it computes."""

from typing import Any

import torch
from torch import Tensor

from torch_elemwise._ops.dispatch import recording
from torch_elemwise._runtime import torch_tracing
from torch_elemwise._runtime.extension import _C


def _reached(function: Any, args: Any, kwargs: Any) -> Any:
    """Takes a call on a stand-in that has got past the mode."""
    if recording.trace is not None:
        recording.trace.give_values(function)
        leaves, _ = torch_tracing.flatten((args, kwargs))
        if StandIn not in map(type, leaves):
            return function(*args, **(kwargs or {}))
    raise RuntimeError(
        "te.fuse: this tensor has no values. It was made inside a fused function that is still "
        "running on another thread, or that raised an error."
    )


class StandIn(Tensor):
    """A tensor to Python, with no memory. The trace's mode answers every call on it."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _reached(func, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _reached(func, args, kwargs)


_C.set_stand_in_class(StandIn)


def make_real(stand_in: StandIn, tensor: Tensor) -> None:
    """Afterwards the object that was the stand-in is the tensor, wherever it is kept."""
    if _C.are_plain((tensor,)) or (type(tensor) is Tensor and tensor.is_meta):
        _C.become(stand_in, tensor)
        return
    attributes = vars(stand_in)
    try:
        with torch_tracing.no_torch_functions():
            torch.utils.swap_tensors(stand_in, tensor)
    except RuntimeError:
        raise NotImplementedError(
            "te.fuse cannot fuse a function that keeps a tensor which it computed, as in "
            "self.last = x * 2, while PyTorch is tracing it. Return the tensor and keep it "
            "outside the function, or pass fallback=True to te.fuse."
        ) from None
    vars(stand_in).update(attributes)

"""Lets a function write to a tensor that a fused backward pass reads, though eager's would not.

The segments of a call save their tensors through these hooks. Before a later op of that call writes
to one, the backward pass gets a copy.
"""

import weakref

from torch import Tensor

from torch_elemwise._runtime import torch_private
from torch_elemwise._runtime.extension import _C

# By their memory.
SavedTensors = dict[int, list["weakref.ref[Saved]"]]


class Saved:
    """Holds a tensor for the backward pass, or a copy of it once it is about to be written."""

    def __init__(self, known: SavedTensors, tensor: Tensor) -> None:
        # Autograd links it to its history again, and a result would keep its own node alive.
        self._tensor, self._version = tensor.detach(), torch_private.version_of(tensor)
        known.setdefault(_C.memory_of(tensor), []).append(weakref.ref(self))

    def _is_unchanged(self) -> bool:
        return torch_private.version_of(self._tensor) == self._version

    def copy(self) -> None:
        if self._is_unchanged():
            self._tensor = _C.snapshot(self._tensor)
            self._version = torch_private.version_of(self._tensor)

    def unpack(self) -> Tensor:
        """Gives the tensor, after the check that autograd leaves out where there are hooks."""
        if not self._is_unchanged():
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: a fused function saved a tensor of {list(self._tensor.shape)}"
            )
        return self._tensor


def protect(known: SavedTensors, tensor: Tensor) -> None:
    """Copies what has been saved of a tensor's memory."""
    for reference in known.pop(_C.memory_of(tensor), ()):
        if saved := reference():
            saved.copy()

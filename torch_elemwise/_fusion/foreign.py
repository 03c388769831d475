"""Follows the changes that a function makes to its inputs through NumPy.

Recorded ops run when the function ends, but each must read what its operands held at its own time.
So an input in *foreign* memory, which something besides PyTorch can write to, is copied when it is
first read. If a later read finds other values, the earlier ops get the copy, and the tensor becomes
a new input.
"""

from collections.abc import Sequence

from torch import Tensor

from torch_elemwise._fusion.refusals import refusal
from torch_elemwise._fusion.tape import Entry, memory_of
from torch_elemwise._runtime import torch_private
from torch_elemwise._runtime.extension import _C

_ADVICE = "Copy the array, or change it outside the function."


def _have_same_bits(tensor: Tensor, copy: Tensor) -> bool:
    with torch_private.unobserved():
        return _C.have_same_bits(tensor, copy)


class ForeignInputs:
    def __init__(self, tape: Sequence[Entry]) -> None:
        self._tape = tape
        self._watched: dict[int, tuple[Tensor, Tensor]] = {}  # each with its copy, by slot
        self.replaced: dict[int, Tensor] = {}  # the copies of those that have changed

    def add(self, slot: int, tensor: Tensor) -> None:
        with torch_private.unobserved():  # under export the copy would be fake
            self._watched[slot] = tensor, _C.snapshot(tensor)

    def is_current(self, slot: int) -> bool:
        """Says whether an input still holds what it held when it was first read."""
        if slot in self._watched and not _have_same_bits(*self._watched[slot]):
            writes = (i for i, entry in enumerate(self._tape) if entry.returns == "written")
            if any(memory_of(self._tape, i) == slot for i in writes):
                cause = "it writes to one tensor both through PyTorch and through NumPy"
                raise refusal("this function", cause, _ADVICE)
            self.replaced[slot] = self._watched.pop(slot)[1]
        return slot not in self.replaced

    def check_view(self, slot: int) -> None:
        """Raises for a view that was made before its memory changed, and would show old values."""
        if not self.is_current(memory_of(self._tape, slot)):
            cause = "it changes a tensor through NumPy while it holds a view of that tensor"
            raise refusal("this function", cause, _ADVICE)

    def check_all(self) -> None:
        for slot in list(self._watched):
            self.is_current(slot)

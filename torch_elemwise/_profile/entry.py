"""te.profile, and the report that it gives."""

import torch

from torch_elemwise._profile.text import text_of
from torch_elemwise._profile.totals import totals_of
from torch_elemwise._runtime.extension import _C

_UNTIMED_GPU = (
    "Work on a GPU is timed only by its launches, since CUDA was not in use when the block began "
    "or torch_elemwise was built without it."
)


class Report:
    """Counts and times the calls in a `with` block. Printing it shows them."""

    def __init__(self) -> None:
        self._profile: _C.Profile | None = None
        self._has_ended = self._has_used_cuda = False

    def __enter__(self) -> "Report":
        if self._profile is not None:
            raise RuntimeError("te.profile: a report serves one block. Call te.profile() again.")
        self._profile = _C.Profile.start(torch.cuda.is_initialized())
        return self

    def __exit__(self, *_: object) -> None:
        if self._profile is not None:
            self._profile.stop()
        self._has_ended, self._has_used_cuda = True, torch.cuda.is_initialized()

    def __repr__(self) -> str:
        if self._profile is None:
            return "te.profile: nothing was recorded. Use `with te.profile() as report:`."
        remarks = [] if self._has_ended else ["The block has not ended yet."]
        has_used_cuda = self._has_used_cuda if self._has_ended else torch.cuda.is_initialized()
        if has_used_cuda and not self._profile.is_on_gpu:
            remarks.append(_UNTIMED_GPU)
        return text_of(totals_of(self._profile), self._profile.is_on_gpu, remarks)


def profile() -> Report:
    """Show where the time of a block goes, and what fusing has done in it.

    Write ``with te.profile() as report:``, and then ``print(report)``. The report divides the time
    among matrix products, attention, fused passes and the rest. It lists each fused function, and
    says what was left to PyTorch and why. It follows the current thread and its backward passes.
    """
    return Report()

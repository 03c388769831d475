"""Writes a function's results to its inputs with `copy_`, where passes cannot write in place."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_elemwise._runtime import torch_private
from torch_elemwise._runtime.extension import _C
from torch_elemwise._runtime.torch_sizes import example_number
from torch_elemwise._spellings.tensors import Memory


def _may_share_memory(*tensors: Tensor) -> bool:
    a, b = map(torch_private.without_wrappers, tensors)
    has_addresses = all(type(x) in (Tensor, torch.nn.Parameter) and not x.is_meta for x in (a, b))
    if not (has_addresses or torch_private.share_storage(a, b)):
        return False
    extents = []
    for x in (a, b):
        start = x.data_ptr() if has_addresses else x.storage_offset() * x.itemsize
        shape, strides = (list(map(example_number, y)) for y in (x.shape, x.stride()))
        extents.append((example_number(start), shape, strides, x.itemsize))
    return not any(0 in extent[1] for extent in extents) and _C.may_overlap(*extents)


def _check_writes(inputs: Sequence[Any], written: Mapping[int, Memory]) -> None:
    """Raises whatever copying into some inputs would, so that a bad call writes nothing."""
    for i, memory in written.items():
        others = (x for j, x in enumerate(inputs) if j != i and isinstance(x, Tensor))
        if any(_may_share_memory(inputs[i], other) for other in others):
            raise RuntimeError(f"te.fuse: {_C.shares_memory}")
        is_recorded = memory.has_recorded_write and torch.is_grad_enabled()
        if cause := torch_private.why_not_writable(inputs[i], is_recorded):
            raise RuntimeError(f"te.fuse: the function writes to {cause}. Nothing was written.")


def compute_and_copy(
    compute: Callable[[tuple[Any, ...]], Sequence[Tensor]],
    inputs: Sequence[Any],
    written: Mapping[int, Memory],
    has_gradients: bool,
) -> Sequence[Tensor]:
    """Gives the results of `compute`, but for its last, which it copies into the written inputs."""
    _check_writes(inputs, written)
    # The backward pass computes from the old values again.
    old = [x.clone() if has_gradients and i in written else x for i, x in enumerate(inputs)]
    results = compute(tuple(old))
    count = len(results) - len(written)
    # A compiler would not see a write through `data`.
    is_plain = bool(written) and _C.are_plain(tuple(inputs))
    for (i, memory), new in zip(written.items(), results[count:], strict=True):
        target = inputs[i].data if is_plain and not memory.has_new_version else inputs[i]
        with torch.set_grad_enabled(torch.is_grad_enabled() and memory.has_recorded_write):
            is_seen = memory.has_recorded_write or not torch_private.hides_derivatives()
            (target if is_seen else target.detach()).copy_(new)
    return results[:count]

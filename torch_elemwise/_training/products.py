"""The matrix products of the loss, which write to given memory and sum halves in float32."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from torch_elemwise._fusion.function import fuse
from torch_elemwise._ir.products import Route, route_of
from torch_elemwise._runtime import processor


def operand_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """Gives the dtype in which to store the operands of products of `dtype`."""
    if device.type == "cpu":
        # The CPU's products of float16 give float16, whose range is too narrow for our sums.
        is_widened = dtype == torch.float16 or processor.is_slow_in(dtype)
    else:
        is_bfloat16 = (
            dtype == torch.bfloat16 and device.type == "cuda" and torch.cuda.is_available()
        )
        is_widened = is_bfloat16 and torch.cuda.get_device_capability(device) < (8, 0)
    return torch.float32 if is_widened else dtype


def multiply(out: Tensor, left: Tensor, right: Tensor, added: Tensor | None) -> None:
    """Sets `out` to `left @ right + added`, where all have one dtype."""
    if processor.prefers_onednn() and route_of(left, right) == Route.ONEDNN:
        torch.ops._elemwise.multiply_by_onednn(out, left, right, added)
    elif added is None:
        torch.mm(left, right, out=out)
    else:
        torch.addmm(added, left, right, out=out)


@fuse
def _add_to(sums: Tensor, halves: Tensor) -> None:
    """PyTorch would first copy the halves to float32."""
    sums.add_(halves)


def add_product(
    sums: Tensor, left: Tensor, right: Tensor, largest: Callable[[], Sequence[Tensor]]
) -> None:
    """Adds `left @ right` to sums, which may be float32 beside halves.

    `largest` gives the rows and the columns of the few largest elements of `left`, which this may
    then set to zero.
    """
    if sums.dtype == left.dtype:
        multiply(sums, left, right, sums)
    elif sums.is_cuda:
        torch.addmm(sums, left, right, out_dtype=sums.dtype, out=sums)
    else:
        # The CPU rounds the product to a half, so the terms that would suffer most go around it.
        rows, columns = largest()
        sums.index_add_(0, rows, left[rows, columns, None].float() * right[columns])
        left[rows, columns] = 0
        _add_to(sums, left @ right)

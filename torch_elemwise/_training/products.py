"""The matrix products of the loss, which write to given memory and sum halves in float32."""

import torch
from torch import Tensor

from torch_elemwise._ir.products import Route, route_of
from torch_elemwise._runtime import processor


def operand_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """Gives the dtype in which to store the operands of products of `dtype`."""
    if device.type == "cpu":
        # The CPU gives no float32 result for float16, whose range is too narrow for a part of a sum.
        is_widened = dtype == torch.float16 or processor.is_slow_in(dtype)
    else:
        is_bfloat16 = (
            dtype == torch.bfloat16 and device.type == "cuda" and torch.cuda.is_available()
        )
        is_widened = is_bfloat16 and torch.cuda.get_device_capability(device) < (8, 0)
    return torch.float32 if is_widened else dtype


def multiply(out: Tensor, left: Tensor, right: Tensor, added: Tensor | None) -> None:
    """Sets `out` to `left @ right + added`. It may be float32 beside halves if it is `added`."""
    if out.dtype != left.dtype:
        if out.is_cuda:
            torch.addmm(out, left, right, out_dtype=out.dtype, out=out)
        else:
            out.add_(left @ right)
    elif processor.prefers_onednn() and route_of(left, right) == Route.ONEDNN:
        torch.ops._elemwise.multiply_by_onednn(out, left, right, added)
    elif added is None:
        torch.mm(left, right, out=out)
    else:
        torch.addmm(added, left, right, out=out)

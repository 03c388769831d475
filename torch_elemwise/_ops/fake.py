"""The results of our ops without their values, for fake and meta tensors."""

from typing import Any

import torch
from torch import Tensor

from torch_elemwise._ir.layouts import (
    Layout,
    View,
    broadcast,
    common_device,
    dense_strides,
    layouts_for,
    same_shape,
)
from torch_elemwise._ir.program import Boxed, kinds_of, unboxed
from torch_elemwise._ir.reading import results_for
from torch_elemwise._ops.calls import ProgramCall, TriangleCall, read_call
from torch_elemwise._runtime.torch_sizes import assumed


def _view(tensor: Tensor, trailing: int = 0) -> View:
    return View(
        tensor.device, (*tensor.shape, *[1] * trailing), (*tensor.stride(), *[0] * trailing)
    )


def travels_by_value(tensor: Tensor) -> bool:
    return tensor.dim() == 0 and tensor.device.type == "cpu"


def _stride_rule(call: ProgramCall) -> str:
    if call.op is None or call.op.is_quantized:
        return "tensors only"
    for value in call.inputs:
        # PyTorch keeps the numbers of these two ops out of its iterator.
        is_apart = isinstance(value, Boxed) and call.name in ("pow", "clamp")
        if travels_by_value(unboxed(value)) and not is_apart:
            return "beside a scalar"
    return "copy" if call.name == "cast" else "tensors only"


def triangle_layout(call: TriangleCall) -> Layout:
    name, x, diagonal, fill, _ = call.map(unboxed)
    prefix = f"elemwise.{name}:"
    if x.dim() < 2:
        raise RuntimeError(
            f"{prefix} x must have at least 2 dimensions, but has shape {list(x.shape)}"
        )
    if fill is not None and fill.dim() != 0:
        raise TypeError(f"{prefix} fill must be a number, not a tensor of shape {list(fill.shape)}")
    if diagonal is not None:
        if diagonal.is_floating_point() or diagonal.dtype == torch.bool:
            raise TypeError(
                f"{prefix} diagonal must be an integer or an integer tensor, not {diagonal.dtype}"
            )
        batch = x.shape[:-2]
        if not assumed(diagonal.numel() == 1) and (
            diagonal.dim() != x.dim() - 2
            or not same_shape(broadcast(name, [batch, diagonal.shape]), batch)
        ):
            raise RuntimeError(
                f"{prefix} diagonal has shape {list(diagonal.shape)}, but must have one element, "
                f"or the rank of x's batch shape {list(batch)} and broadcast to it"
            )
    order = range(x.dim())
    device = common_device(
        name, [_view(t) for t in (x, diagonal) if t is not None and not travels_by_value(t)]
    )
    return Layout(x.shape, dense_strides(x.shape, order), order, x.dtype, device)


def layouts_of(call: ProgramCall) -> list[Layout]:
    """Gives the layouts of a call's results. Inputs may be numbers."""
    if call.program.has_moves:
        return [layout for _, layout in results_for(call.program, call.inputs)]
    inputs = enumerate(zip(map(unboxed, call.inputs), call.trailing(), strict=True))
    views = {
        i: _view(x, trailing)
        for i, (x, trailing) in inputs
        if isinstance(x, Tensor) and not travels_by_value(x)
    }
    if call.op:  # data operands come before any scale
        views = dict(sorted(views.items(), key=lambda item: call.along_axis[item[0]]))
    return layouts_for(call.name, call.program, kinds_of(call.inputs), views, _stride_rule(call))


def fake_call(name: str, /, *args: Any, **kwargs: Any) -> Any:
    call = read_call(name, args, kwargs)
    if isinstance(call, TriangleCall):
        return triangle_layout(call).empty()
    return call.packed([layout.empty() for layout in layouts_of(call)])

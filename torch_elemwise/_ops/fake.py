"""Results without values, for fake and meta tensors.

This restates layout.cpp and follow_strides.cpp of csrc/torch for symbolic sizes, and a test holds
them together.
"""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_elemwise._ir.program import Boxed, Kind, Program, infer_types, kinds_of, parse, unboxed
from torch_elemwise._ir.table import REDUCTIONS
from torch_elemwise._ops.calls import ProgramCall, TriangleCall, read_call
from torch_elemwise._runtime.torch_private import assumed, known_equal, require


class Layout(NamedTuple):
    shape: Sequence[Any]
    strides: Sequence[Any]
    order: Sequence[int]  # the dimensions, from the outermost in
    dtype: torch.dtype
    device: torch.device

    def empty(self) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)

    def has_strides_of(self, tensor: Tensor) -> bool:
        """As far as that shows without a guard. Those of dimensions of size 1 do not matter."""
        strides = zip(self.shape, self.strides, tensor.stride(), strict=True)
        return all(known_equal(size, 1) or known_equal(ours, its) for size, ours, its in strides)

    def given_to(self, value: Tensor, is_shared: bool = False) -> Tensor:
        """`value` in memory of its own, with these strides: later views rely on them."""
        if self.has_strides_of(value) and not is_shared:
            return value
        order = list(self.order)
        copy = value.permute(order).clone(memory_format=torch.contiguous_format)
        return copy.permute(sorted(range(len(order)), key=order.__getitem__))


class View(NamedTuple):
    device: torch.device
    shape: tuple[Any, ...]
    strides: tuple[Any, ...]


def _view(tensor: Tensor, trailing: int = 0) -> View:
    return View(
        tensor.device, (*tensor.shape, *[1] * trailing), (*tensor.stride(), *[0] * trailing)
    )


def travels_by_value(tensor: Tensor) -> bool:
    return tensor.dim() == 0 and tensor.device.type == "cpu"


def _device(name: str, views: Iterable[View]) -> torch.device:
    devices = list(dict.fromkeys(view.device for view in views))
    if len(devices) > 1:
        raise RuntimeError(
            f"elemwise.{name}: expected all tensors to be on the same device, but found "
            f"{devices[0]} and {devices[1]}"
        )
    return devices[0] if devices else torch.device("cpu")


def broadcast(name: str, shapes: Sequence[Sequence[Any]]) -> list[Any]:
    shape: list[Any] = [1] * max(map(len, shapes), default=0)
    for own in shapes:
        for dim, size in enumerate(own, len(shape) - len(own)):
            if assumed(shape[dim] == 1):
                shape[dim] = size
            elif not (assumed(size == 1) or known_equal(size, shape[dim])):
                listed = " and ".join(str(list(x)) for x in shapes)
                require(
                    size == shape[dim], f"elemwise.{name}: the shapes {listed} do not broadcast"
                )
    return shape


def same_shape(a: Sequence[Any], b: Sequence[Any]) -> bool:
    return len(a) == len(b) and all(assumed(x == y) for x, y in zip(a, b, strict=True))


def dense_strides(shape: Sequence[Any], order: Sequence[int] | None = None) -> list[Any]:
    """`order` lists the dimensions from the outermost in. Without one they are contiguous."""
    strides, stride = [0] * len(shape), 1
    for dim in reversed(order or range(len(shape))):
        strides[dim], size = stride, shape[dim]
        stride = stride * (size or 1 if isinstance(size, int) else torch.sym_max(size, 1))
    return strides


def is_dense(view: View, order: Sequence[int] | None) -> bool:
    # From the innermost, where a difference most often shows without a guard.
    dense, dims = dense_strides(view.shape, order), reversed(order or range(len(view.shape)))
    return all(assumed(view.shape[i] == 1) or assumed(view.strides[i] == dense[i]) for i in dims)


def _stride_order(shape: Sequence[Any], views: Sequence[View]) -> list[int]:
    def stride(view: View, dim: int) -> Any:
        own = dim - len(shape) + len(view.shape)
        is_broadcast = own < 0 or (assumed(view.shape[own] == 1) and not assumed(shape[dim] == 1))
        return 0 if is_broadcast else view.strides[own]

    def belongs_outside(a: int, b: int) -> bool | None:
        for view in views:
            along_a, along_b = stride(view, a), stride(view, b)
            if assumed(along_a == 0) or assumed(along_b == 0):
                continue
            if not assumed(along_a == along_b):
                return assumed(along_a > along_b)
            if assumed(shape[a] > shape[b]):
                return True
        return None

    order = list(reversed(range(len(shape))))
    for moving in range(1, len(order)):
        for other in reversed(range(moving)):
            outside = belongs_outside(order[other], order[moving])
            if outside is False:
                break
            if outside:
                order[other], order[moving] = order[moving], order[other]
                moving = other
    return order[::-1]


def _strides(shape: Sequence[Any], views: Sequence[View], rule: str) -> tuple[Any, Sequence[int]]:
    """`rule` is a StrideRule of layout.h."""
    rank = len(shape)
    alike = all(same_shape(view.shape, shape) for view in views)
    if rule == "tensors only" and alike:
        is_empty = any(assumed(size == 0) for size in shape)
        if is_empty or all(is_dense(view, range(rank)) for view in views):
            return dense_strides(shape, range(rank)), range(rank)
        if rank == 4 and all(is_dense(view, (0, 2, 3, 1)) for view in views):
            return dense_strides(shape, (0, 2, 3, 1)), (0, 2, 3, 1)
    order = _stride_order(shape, views)
    if rule != "beside a scalar" and alike and views:
        first = views[0]

        def compare(a: int, b: int) -> int:
            return -1 if assumed(first.strides[a] > first.strides[b]) else 1

        own_order = sorted(range(rank), key=functools.cmp_to_key(compare))
        if all(same_shape(view.strides, first.strides) for view in views) and is_dense(
            first, own_order
        ):
            return first.strides, own_order
    return dense_strides(shape, order), order


def dense_layout(view: View, dtype: torch.dtype) -> Layout:
    """That of a copy."""
    return Layout(view.shape, *_strides(view.shape, [view], "copy"), dtype, view.device)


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
    device = _device(
        name, [_view(t) for t in (x, diagonal) if t is not None and not travels_by_value(t)]
    )
    return Layout(x.shape, dense_strides(x.shape, order), order, x.dtype, device)


def _followed(program: Program, inputs: Mapping[int, View]) -> dict[str, Any]:
    """The shape, strides and order of each step, as if they ran one by one."""
    views = {program.inputs[i]: view for i, view in inputs.items()}
    found: dict[str, Any] = {}
    for name, step in program.steps.items():
        operands = [views[x] for x in step.names() if x in views]
        shape = broadcast("fused", [x.shape for x in operands])
        if step.op == "update":
            operands = [views[x] for x in step.names()[:1] if x in views]
            before = operands[0].shape if operands else ()
            message = f"elemwise.fused: an update would broadcast a value of shape {list(before)}"
            require(len(before) == len(shape), message)
            for old, new in zip(before, shape, strict=True):
                require(old == new, message)
        if step.op in REDUCTIONS:
            require(len(shape) != 0, f"elemwise.fused: the operand of {step.op} has no dimensions")
            shape = [*shape[:-1], 1]
        if not operands:
            continue
        is_contiguous = step.op == "contiguous" or step.op in REDUCTIONS
        order = range(len(shape)) if is_contiguous else (0, 2, 3, 1) * (step.op == "channels_last")
        if order and len(order) == len(shape):
            found[name] = shape, dense_strides(shape, order), order
        else:
            found[name] = shape, *_strides(shape, operands, "tensors only")
        views[name] = View(operands[0].device, tuple(shape), tuple(found[name][1]))
    return found


def layouts_of(call: ProgramCall) -> list[Layout]:
    """Inputs may be numbers."""
    inputs = enumerate(zip(map(unboxed, call.inputs), call.trailing(), strict=True))
    views = {
        i: _view(x, trailing)
        for i, (x, trailing) in inputs
        if isinstance(x, Tensor) and not travels_by_value(x)
    }
    if call.op:  # data operands come before any scale
        views = dict(sorted(views.items(), key=lambda item: call.along_axis[item[0]]))
    return layouts_for(call.name, call.text, kinds_of(call.inputs), views, _stride_rule(call))


def layouts_for(
    name: str,
    text: str,
    kinds: Sequence[Kind],
    views: Mapping[int, View],
    rule: str = "tensors only",
) -> list[Layout]:
    """`views` has the inputs that do not travel by value, by position."""
    program, types = parse(text), infer_types(text, kinds)
    _device(name, views.values())
    followed = _followed(program, views) if program.follows_strides else {}
    # The short cut of follow_strides.cpp, which shows in the strides of dimensions of size 1.
    is_turned = any(step.op == "channels_last" for step in program.steps.values())
    stays = bool(followed) and not is_turned
    stays = stays and all(is_dense(x, range(len(x.shape))) for x in views.values())
    layouts = []
    for output in program.outputs:
        sources = [view for i, view in views.items() if i in program.sources[output]]
        shape = (
            followed[output][0]
            if output in followed
            else broadcast(name, [x.shape for x in sources])
        )
        if output in followed and not stays:
            _, strides, order = followed[output]
        elif program.has_reductions:
            strides, order = dense_strides(shape), range(len(shape))
        else:
            strides, order = _strides(shape, sources, rule)
        layouts.append(Layout(shape, strides, order, types[output].result, _device(name, sources)))
    return layouts


def fake_call(name: str, /, *args: Any, **kwargs: Any) -> Any:
    call = read_call(name, args, kwargs)
    if isinstance(call, TriangleCall):
        return triangle_layout(call).empty()
    return call.packed([layout.empty() for layout in layouts_of(call)])

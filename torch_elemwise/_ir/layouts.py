"""PyTorch's rules for shapes and strides, on sizes that may be symbolic.

This restates layout.cpp and follow_strides.cpp of csrc/torch, and a test holds them together.
"""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_elemwise._ir.program import Kind, Program, infer_types
from torch_elemwise._ir.table import REDUCTIONS
from torch_elemwise._runtime.torch_sizes import assumed, known_equal, require

Shape = tuple[Any, ...]  # of ints, our symbolic sizes or PyTorch's
CPU = torch.device("cpu")


class ShapeError(RuntimeError):
    """Some shapes do not broadcast."""


def _require(condition: Any, message: str) -> None:
    if condition is False:
        raise ShapeError(message)
    require(condition, message)


class Layout(NamedTuple):
    shape: Sequence[Any]
    strides: Sequence[Any]
    order: Sequence[int]  # the dimensions, from the outermost in
    dtype: torch.dtype
    device: torch.device

    def empty(self) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)

    def has_strides_of(self, tensor: Tensor) -> bool:
        """Says whether it is known to have these strides, in the dimensions longer than 1."""
        strides = zip(self.shape, self.strides, tensor.stride(), strict=True)
        return all(known_equal(size, 1) or known_equal(ours, its) for size, ours, its in strides)

    def given_to(self, value: Tensor, is_shared: bool = False) -> Tensor:
        """Gives `value` memory of its own, with these strides, on which later views rely."""
        if self.has_strides_of(value) and not is_shared:
            return value
        order = list(self.order)
        copy = value.permute(order).clone(memory_format=torch.contiguous_format)
        return copy.permute(sorted(range(len(order)), key=order.__getitem__))


class View(NamedTuple):
    device: torch.device
    shape: tuple[Any, ...]
    strides: tuple[Any, ...]


def common_device(name: str, views: Iterable[View]) -> torch.device:
    devices = list(dict.fromkeys(view.device for view in views))
    if len(devices) > 1:
        raise RuntimeError(
            f"elemwise.{name}: expected all tensors to be on the same device, but found "
            f"{devices[0]} and {devices[1]}"
        )
    return devices[0] if devices else CPU


def broadcast(name: str, shapes: Sequence[Sequence[Any]]) -> list[Any]:
    shape: list[Any] = [1] * max(map(len, shapes), default=0)
    for own in shapes:
        for dim, size in enumerate(own, len(shape) - len(own)):
            if assumed(shape[dim] == 1):
                shape[dim] = size
            elif not (assumed(size == 1) or known_equal(size, shape[dim])):
                listed = " and ".join(str(list(x)) for x in shapes)
                _require(
                    size == shape[dim], f"elemwise.{name}: the shapes {listed} do not broadcast"
                )
    return shape


def same_shape(a: Sequence[Any], b: Sequence[Any]) -> bool:
    return len(a) == len(b) and all(assumed(x == y) for x, y in zip(a, b, strict=True))


def known_same_shape(a: Sequence[Any], b: Sequence[Any]) -> bool:
    """Says whether two shapes are equal, as far as that shows without a guard of PyTorch's."""
    return len(a) == len(b) and all(map(known_equal, a, b))


def resized(shape: Shape, dim: int, *sizes: Any) -> Shape:
    """Gives a shape with these sizes in place of one."""
    return (*shape[:dim], *sizes, *shape[dim + 1 :])


def dense_strides(shape: Sequence[Any], order: Sequence[int] | None = None) -> list[Any]:
    """`order` lists the dimensions from the outermost in. Without one they are contiguous."""
    strides: list[Any] = [0] * len(shape)
    stride: Any = 1
    for dim in reversed(order or range(len(shape))):
        strides[dim], size = stride, shape[dim]
        stride = stride * (torch.sym_max(size, 1) if isinstance(size, torch.SymInt) else size or 1)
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
    """Gives a result's strides and their order. `rule` is a StrideRule of layout.h."""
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
    """Gives the layout of a copy."""
    return Layout(view.shape, *_strides(view.shape, [view], "copy"), dtype, view.device)


def elementwise_strides(shape: Sequence[Any], views: Sequence[View]) -> Sequence[Any]:
    """Gives the strides of what an elementwise op makes of these operands."""
    return _strides(shape, views, "tensors only")[0]


def has_strides_of_a_copy(view: View) -> bool:
    """Says whether a tensor's elements fill their memory, with no gaps and no overlap."""
    is_empty = any(assumed(size == 0) for size in view.shape)
    return is_empty or is_dense(view, _strides(view.shape, [view], "copy")[1])


def expanded_strides(shape: Shape, strides: Shape, wanted: Shape) -> Shape:
    own = zip(shape, strides, wanted[len(wanted) - len(shape) :], strict=True)
    kept = [stride if assumed(size == new) else 0 for size, stride, new in own]
    return (*[0] * (len(wanted) - len(shape)), *kept)


def reshaped_strides(shape: Shape, strides: Shape, wanted: Shape) -> Shape | None:
    """Gives the strides of a view with another shape, or None if there is no such view."""
    if assumed(math.prod(shape) == 0):
        return tuple(dense_strides(wanted))
    runs: list[list[Any]] = []  # the count and the stride of each, from the innermost
    for size, stride in zip(shape[::-1], strides[::-1], strict=True):
        if assumed(size == 1):
            continue
        if runs and assumed(stride == runs[-1][0] * runs[-1][1]):
            runs[-1][0] *= size
        else:
            runs.append([size, stride])
    found: list[Any] = []
    (count, stride), taken = runs.pop(0) if runs else (1, 1), 1
    for size in wanted[::-1]:
        if runs and not assumed(size == 1) and assumed(taken == count):
            (count, stride), taken = runs.pop(0), 1
        found.append(stride * taken)
        taken *= size
    return tuple(found[::-1]) if not runs and assumed(taken == count) else None


def may_overlap(a: tuple[Any, Shape, Shape], b: tuple[Any, Shape, Shape]) -> bool:
    """Says whether two views may share an element. Each is (offset, shape, strides)."""
    # They share one if the gap between their offsets is a sum of multiples of the strides.
    multiples: dict[Any, tuple[Any, Any]] = {}
    for (_, shape, strides), is_first in ((a, True), (b, False)):
        for size, stride in zip(shape, strides, strict=True):
            if size != 1 and stride != 0:
                least, most = multiples.get(abs(stride), (0, 0))
                multiples[abs(stride)] = (
                    (least, most + size - 1)
                    if is_first == (stride > 0)
                    else (least - size + 1, most)
                )

    def reaches(gap: Any, strides: Sequence[Any]) -> bool:
        if not strides:
            return gap == 0
        stride, (least, most) = strides[0], multiples[strides[0]]
        low, high = (sum(multiples[x][end] * x for x in strides[1:]) for end in (0, 1))
        first, last = max(least, -((high - gap) // stride)), min(most, (gap - low) // stride)
        return first <= last and (
            last - first > 1 or any(reaches(gap - n * stride, strides[1:]) for n in {first, last})
        )

    return reaches(b[0] - a[0], sorted(multiples, reverse=True))


def _followed(program: Program, inputs: Mapping[int, View]) -> dict[str, Any]:
    """Gives the shape, strides and order of each step, as if they ran one by one."""
    views = {program.inputs[i]: view for i, view in inputs.items()}
    found: dict[str, Any] = {}
    for name, step in program.steps.items():
        operands = [views[x] for x in step.names() if x in views]
        shape = broadcast("fused", [x.shape for x in operands])
        if step.op == "update":
            operands = [views[x] for x in step.names()[:1] if x in views]
            before = operands[0].shape if operands else ()
            message = f"elemwise.fused: an update would broadcast a value of shape {list(before)}"
            _require(len(before) == len(shape), message)
            for old, new in zip(before, shape, strict=True):
                _require(old == new, message)
        if step.op in REDUCTIONS:
            _require(len(shape) != 0, f"elemwise.fused: the operand of {step.op} has no dimensions")
            shape = [*shape[:-1], 1]
        if not operands:
            continue
        is_contiguous = step.op == "contiguous" or step.op in REDUCTIONS
        order: Sequence[int] = (0, 2, 3, 1) if step.op == "channels_last" else ()
        if is_contiguous:
            order = tuple(range(len(shape)))
        if order and len(order) == len(shape):
            found[name] = shape, dense_strides(shape, order), order
        else:
            found[name] = shape, *_strides(shape, operands, "tensors only")
        views[name] = View(operands[0].device, tuple(shape), tuple(found[name][1]))
    return found


def layouts_for(
    name: str,
    program: Program,
    kinds: Sequence[Kind],
    views: Mapping[int, View],
    rule: str = "tensors only",
) -> list[Layout]:
    """Gives the layouts of a program's results. `views` has the inputs not passed by value."""
    types = infer_types(program, kinds)
    common_device(name, views.values())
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
        layouts.append(
            Layout(shape, strides, order, types[output].result, common_device(name, sources))
        )
    return layouts

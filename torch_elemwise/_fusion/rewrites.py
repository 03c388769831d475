"""Calls that come down to others, or that PyTorch runs itself. Dynamo follows this code too."""

from collections.abc import Callable
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor

_ALPHA_DROPOUTS = (
    torch.alpha_dropout,
    torch.feature_alpha_dropout,
    torch.nn.functional.alpha_dropout,
    torch.nn.functional.feature_alpha_dropout,
)


class Tracer(Protocol):
    def apply(self, func: Any, *args: Any) -> Any:
        """Records a call."""

    def make(self, func: Any, *args: Any, **kwargs: Any) -> Any:
        """Has PyTorch make a tensor now. It is then an input like any other."""

    def likeness(self, value: Any, name: str = "empty") -> Any:
        """A real tensor with the value's metadata."""

    def refuse(self, func: Any, cause: str) -> NoReturn: ...


def _assign(trace: Tracer, func: Any, x: Any, index: Any, value: Any) -> None:
    rank = trace.likeness(value, "dim").dim() if isinstance(value, Tensor) else 0
    if not isinstance(index, Tensor):
        target = trace.apply(Tensor.__getitem__, x, index)
        for _ in range(rank - trace.likeness(target, "dim").dim()):
            value = trace.apply(Tensor.squeeze, value, 0)
        trace.apply(Tensor.copy_ if isinstance(value, Tensor) else Tensor.fill_, target, value)
        return
    mask, whole = trace.likeness(index, "shape"), trace.likeness(x, "shape")
    if mask.dtype != torch.bool or rank != 0:
        trace.refuse(func, "a tensor as the index must be a mask, and the value one number")
    if mask.shape != whole.shape[: mask.dim()]:
        raise IndexError(f"te.fuse: the mask {list(mask.shape)} does not fit {list(whole.shape)}")
    for _ in range(whole.dim() - mask.dim()):
        index = trace.apply(Tensor.unsqueeze, index, -1)
    trace.apply(Tensor.masked_fill_, x, index, value)


def _dropout(
    trace: Tracer,
    func: Any,
    input: Any,
    p: Any = 0.5,
    training: bool | None = None,
    inplace: bool = False,
    *,
    train: bool = True,
) -> Any:
    training = func not in _ALPHA_DROPOUTS if training is None else training
    if (not (training and train) and 0 <= p <= 1) or p == 0:
        return input
    if func in _ALPHA_DROPOUTS:
        trace.refuse(func, "it can be fused only where it is off")
    # What PyTorch makes of ones is the scaled mask that it would have drawn for the input.
    mask = trace.make(func, trace.make(torch.ones_like, trace.likeness(input)), float(p), True)
    is_in_place = inplace or func is torch.dropout_
    return trace.apply(Tensor.mul_ if is_in_place else Tensor.mul, input, mask)


def _take_no_values(trace: Tracer, func: Any, args: Any, kwargs: Any) -> None:
    for value in (*args, *kwargs.values()):
        for item in value if isinstance(value, (list, tuple)) else [value]:
            if isinstance(item, Tensor):
                trace.refuse(func, "it reads the values of a tensor")


def _make_like(trace: Tracer, func: Any, input: Any, *args: Any, **kwargs: Any) -> Any:
    _take_no_values(trace, func, args, kwargs)
    return trace.make(func, trace.likeness(input), *args, **kwargs)


def _draw_into(trace: Tracer, func: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    _take_no_values(trace, func, args, kwargs)
    model = trace.likeness(x)
    fresh = trace.make(Tensor.new_empty_strided, model, model.shape, model.stride())
    return trace.apply(Tensor.copy_, x, trace.make(func, fresh, *args, **kwargs))


_FACTORIES = "empty_like rand_like randn_like randint_like new_empty new_full new_ones new_zeros"
_DRAWS = "bernoulli_ cauchy_ exponential_ geometric_ log_normal_ normal_ random_ uniform_"
_DROPOUTS = "dropout dropout_ dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout"
_NAMES: dict[Callable[..., Any], str] = {
    _assign: "__setitem__",
    _dropout: _DROPOUTS,
    _make_like: f"{_FACTORIES} new_tensor",
    _draw_into: _DRAWS,
}
REWRITES = {name: rewrite for rewrite, names in _NAMES.items() for name in names.split()}

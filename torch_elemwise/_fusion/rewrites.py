"""Calls that come down to others, or that PyTorch runs itself. Dynamo follows this code too.

A rewrite gives NotImplemented for a form that has a spelling.
"""

import inspect
import math
import types
from collections.abc import Callable
from typing import Any, NoReturn, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_elemwise._fusion.lists import LIST_REWRITES
from torch_elemwise._runtime import torch_private
from torch_elemwise._spellings.pointwise import losses

_ALPHA_DROPOUTS = (
    torch.alpha_dropout,
    torch.feature_alpha_dropout,
    F.alpha_dropout,
    F.feature_alpha_dropout,
)


class Tracer(Protocol):
    def apply(self, func: Any, *args: Any, **kwargs: Any) -> Any:
        """Records a call."""

    def make(self, func: Any, *args: Any, **kwargs: Any) -> Any:
        """Has PyTorch make a tensor now. It is then an input like any other."""

    def example(self, value: Any, name: str = "empty") -> Any:
        """Gives a real tensor with the value's metadata."""

    def shape_of(self, value: Any) -> Any:
        """Gives a value's shape, whose sizes may be symbolic."""

    def enter(self, function: Any, args: Any, kwargs: Any) -> Any:
        """Runs a Python function, and records its calls."""

    def refuse(self, func: Any, cause: str) -> NoReturn: ...


def _assign(trace: Tracer, func: Any, x: Any, index: Any, value: Any) -> None:
    rank = trace.example(value, "dim").dim() if isinstance(value, Tensor) else 0
    if isinstance(index, tuple) and any([isinstance(x, Tensor) for x in index]):  # noqa: C419
        trace.refuse(func, "a tensor as the index must be a mask, and stand alone")
    if not isinstance(index, Tensor):
        target = trace.apply(Tensor.__getitem__, x, index)
        for _ in range(rank - trace.example(target, "dim").dim()):
            value = trace.apply(Tensor.squeeze, value, 0)
        trace.apply(Tensor.copy_ if isinstance(value, Tensor) else Tensor.fill_, target, value)
        return
    mask, whole = trace.shape_of(index), trace.shape_of(x)
    if trace.example(index, "dtype").dtype != torch.bool or rank != 0:
        trace.refuse(func, "a tensor as the index must be a mask, and the value one number")
    if mask != whole[: len(mask)]:
        raise IndexError(f"te.fuse: the mask {list(mask)} does not fit {list(whole)}")
    for _ in range(len(whole) - len(mask)):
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
    mask = trace.make(func, trace.make(torch.ones_like, trace.example(input)), float(p), True)
    is_in_place = inplace or func is torch.dropout_
    return trace.apply(Tensor.mul_ if is_in_place else Tensor.mul, input, mask)


def _take_no_values(trace: Tracer, func: Any, args: Any, kwargs: Any) -> None:
    for value in (*args, *kwargs.values()):
        for item in value if isinstance(value, (list, tuple)) else [value]:
            if isinstance(item, Tensor):
                trace.refuse(func, "it reads the values of a tensor")


def _make_like(trace: Tracer, func: Any, input: Any, *args: Any, **kwargs: Any) -> Any:
    _take_no_values(trace, func, args, kwargs)
    return trace.make(func, trace.example(input), *args, **kwargs)


def _draw_into(trace: Tracer, func: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    _take_no_values(trace, func, args, kwargs)
    model = trace.example(x)
    fresh = trace.make(Tensor.new_empty_strided, model, model.shape, model.stride())
    return trace.apply(Tensor.copy_, x, trace.make(func, fresh, *args, **kwargs))


def _broadcast(trace: Tracer, func: Any, *tensors: Any) -> Any:
    """Like PyTorch, it gives back a tensor that has the shape already, and so needs no view."""
    tensors = tensors if isinstance(tensors[0], Tensor) else tensors[0]
    shapes = [trace.shape_of(x) for x in tensors]
    if all([own == shapes[0] for own in shapes]):  # noqa: C419  (Dynamo runs this too)
        return tuple(tensors)
    shape = torch.broadcast_shapes(*shapes)
    pairs = zip(tensors, shapes)  # noqa: B905
    return tuple([x if own == shape else trace.apply(Tensor.expand, x, shape) for x, own in pairs])


def _prelu(trace: Tracer, func: Any, input: Any, weight: Any) -> Any:
    x, count = trace.example(input, "dim"), math.prod(trace.shape_of(weight))
    channels = trace.shape_of(input)[1] if x.dim() > 1 else 1
    if trace.example(weight, "dim").dim() > 1 or count not in (1, channels):
        raise RuntimeError(f"te.fuse: prelu takes a row of 1 or {channels} weights, not {count}")
    if x.dim() == 0 or (x.dim() > 2 and count > 1):
        weight = trace.apply(Tensor.reshape, weight, [count, *[1] * (x.dim() - 2)][: x.dim()])
    device = trace.example(input, "device").device.type
    if torch.is_autocast_enabled(device) and x.dtype != torch.float64:
        dtype = torch.get_autocast_dtype(device)
        input, weight = trace.apply(Tensor.to, input, dtype), trace.apply(Tensor.to, weight, dtype)
    return trace.apply(torch_private.prelu_kernel, input, weight)


def _glu(trace: Tracer, func: Any, input: Any, dim: int = -1) -> Any:
    if trace.shape_of(input)[dim] % 2:
        raise RuntimeError(f"te.fuse: glu halves dimension {dim}, whose size is odd")
    value, gate = trace.apply(Tensor.chunk, input, 2, dim)
    return trace.apply(Tensor.mul, value, trace.apply(Tensor.sigmoid, gate))


def _diff(
    trace: Tracer,
    func: Any,
    input: Any,
    n: int = 1,
    dim: int = -1,
    prepend: Any = None,
    append: Any = None,
) -> Any:
    model = trace.example(input, "dim")
    if n < 0 or not -model.dim() <= dim < model.dim():
        raise RuntimeError(
            f"te.fuse: diff has no order {n} along {dim} of {model.dim()} dimensions"
        )
    if n == 0:
        return trace.apply(Tensor.clone, input)
    if prepend is not None or append is not None:
        input = trace.apply(torch.cat, [x for x in (prepend, input, append) if x is not None], dim)
    is_bool = trace.example(input, "dtype").dtype == torch.bool
    before = (slice(None),) * (dim % model.dim())
    for _ in range(n):
        later = trace.apply(Tensor.__getitem__, input, (*before, slice(1, None)))
        earlier = trace.apply(Tensor.__getitem__, input, (*before, slice(None, -1)))
        input = trace.apply(Tensor.logical_xor if is_bool else Tensor.sub, later, earlier)
    return input


def _scan_in_place(method: Any) -> Callable[..., Any]:
    def rewrite(trace: Tracer, func: Any, x: Any, dim: int, *, dtype: Any = None) -> Any:
        own = trace.example(x, "dtype").dtype
        if dtype is not None and dtype != own:
            raise RuntimeError(f"te.fuse: a tensor of {own} cannot be scanned in place as {dtype}")
        return trace.apply(Tensor.copy_, x, trace.apply(method, x, dim, dtype=own))

    return rewrite


def _extreme(name: str) -> Callable[..., Any]:
    of_all, with_indices = getattr(torch, f"a{name}"), getattr(torch.ops.aten, name).dim
    pair = getattr(torch.return_types, name)

    def rewrite(trace: Tracer, func: Any, *given: Any, **kwargs: Any) -> Any:
        input, args = given[0] if given else kwargs.get("input", kwargs.get("self")), given[1:]
        dim = args[0] if args else kwargs.get("dim", kwargs.get("axis"))
        if isinstance(dim, Tensor) or "other" in kwargs or kwargs.get("out") is not None:
            return NotImplemented
        if dim is None:
            return trace.apply(of_all, input)
        keepdim = args[1] if args[1:] else kwargs.get("keepdim", kwargs.get("keepdims", False))
        return pair(trace.apply(with_indices, input, dim, keepdim))

    return rewrite


def _loss(position: int) -> Callable[..., Any]:
    """`position` is that of ATen's argument for the reduction: 0 for none, 1 for the mean."""

    def rewrite(trace: Tracer, func: Any, *args: Any, **kwargs: Any) -> Any:
        reduction = args[position] if args[position:] else kwargs.get("reduction", 1)
        if reduction == 0:
            return NotImplemented
        if args[position:]:
            args = (*args[:position], 0, *args[position + 1 :])
        else:
            kwargs = {**kwargs, "reduction": 0}
        return trace.apply(
            Tensor.mean if reduction == 1 else Tensor.sum, trace.apply(func, *args, **kwargs)
        )

    return rewrite


def _entering(function: Any) -> Callable[..., Any]:
    """Runs a function of torch.nn.functional past the test that hands it to a mode as a whole.

    Its own checks of shapes then run, and it comes down to calls with ATen's arguments.
    """
    tests = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")
    names = {**function.__globals__, **dict.fromkeys(tests, _never)}
    del names["__name__"]  # or Dynamo would look the names up in the module
    body = types.FunctionType(function.__code__, names, None, function.__defaults__)
    return lambda trace, func, *args, **kwargs: trace.enter(body, args, kwargs)


def _never(*operands: Any) -> bool:
    return False


_ACTIVATIONS = """celu elu glu mish rrelu selu softsign tanhshrink threshold softmax softmin
log_softmax layer_norm rms_norm group_norm batch_norm normalize embedding"""
_LOSSES = """binary_cross_entropy binary_cross_entropy_with_logits gaussian_nll_loss
hinge_embedding_loss huber_loss kl_div l1_loss margin_ranking_loss mse_loss poisson_nll_loss
smooth_l1_loss soft_margin_loss cross_entropy nll_loss multilabel_soft_margin_loss"""
# They share their names with ATen's ops, but not their arguments.
FUNCTIONALS = {getattr(F, name): f"F.{name}" for name in f"{_ACTIVATIONS} {_LOSSES}".split()}
_FACTORIES = "empty_like rand_like randn_like randint_like new_empty new_full new_ones new_zeros"
_DRAWS = "bernoulli_ cauchy_ exponential_ geometric_ log_normal_ normal_ random_ uniform_"
_DROPOUTS = "dropout dropout_ dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout"
_NAMES: dict[Callable[..., Any], str] = {
    _assign: "__setitem__",
    _broadcast: "broadcast_tensors",
    _prelu: "prelu",
    _glu: "glu",
    _diff: "diff",
    _dropout: _DROPOUTS,
    _make_like: f"{_FACTORIES} new_tensor",
    _draw_into: _DRAWS,
}
REWRITES = {name: rewrite for rewrite, names in _NAMES.items() for name in names.split()}
REWRITES |= {name: _entering(function) for function, name in FUNCTIONALS.items()}
REWRITES |= LIST_REWRITES
REWRITES |= {f"{x}_": _scan_in_place(getattr(Tensor, x)) for x in ("cumsum", "cumprod")}
REWRITES |= {name: _extreme(name) for name in ("max", "min")}
REWRITES |= {
    name: _loss(list(inspect.signature(spelling).parameters).index("reduction") - 1)
    for name, spelling in losses.SPELLINGS.items()
}

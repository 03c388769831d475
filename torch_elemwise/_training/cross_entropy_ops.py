"""The op of te.linear_cross_entropy, with its checks and its place in autograd.

Export stores the op `elemwise::linear_cross_entropy`. Where a gradient is needed, that calls two
private ops, one in each pass, so that a compiler sees neither their loops nor their sizes.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from torch_elemwise._fusion.function import fuse
from torch_elemwise._ops.dispatch import recording
from torch_elemwise._runtime import torch_checkpoints, torch_private, torch_tracing
from torch_elemwise._runtime.extension import _C
from torch_elemwise._runtime.torch_sizes import require
from torch_elemwise._training import cross_entropy_chunks as chunks
from torch_elemwise._training.cross_entropy_chunks import Call

NAME = "te.linear_cross_entropy"
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_TENSORS, _ARGUMENTS = 5, len(Call._fields)

_PARAMETERS = (
    "Tensor input, Tensor linear_weight, Tensor target, Tensor? linear_bias, Tensor? weight, "
    "str reduction, int ignore_index, float label_smoothing, float? softcap, ScalarType? autocast"
)
_public = torch.library.Library("elemwise", "FRAGMENT")
_private = torch.library.Library("_elemwise", "FRAGMENT")
_TAGS = [torch.Tag.pt2_compliant_tag]
_public.define(f"linear_cross_entropy({_PARAMETERS}) -> Tensor", tags=_TAGS)
# Both give an empty tensor in the place of a gradient that they do not make.
_private.define(
    f"cross_entropy_by_chunks({_PARAMETERS}, bool[] needs, bool sums_layer)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    tags=_TAGS,
)
_private.define(
    f"cross_entropy_by_blocks({_PARAMETERS}, Tensor statistics, Tensor seed, bool[] needs)"
    " -> (Tensor, Tensor)",
    tags=_TAGS,
)
OP = torch.ops.elemwise.linear_cross_entropy.default
_BY_CHUNKS = torch.ops._elemwise.cross_entropy_by_chunks.default
_BY_BLOCKS = torch.ops._elemwise.cross_entropy_by_blocks.default


def _check_tensors(call: Call) -> None:
    for name, x in zip(Call._fields, call, strict=True):
        if not isinstance(x, Tensor):
            continue
        if torch_private.dispatches_in_python(x) and not torch_tracing.is_traced(x):
            raise NotImplementedError(
                f"{NAME}: {name} is a {type(x).__name__}, but must be a plain tensor"
            )
        if x.layout != torch.strided or x.is_nested:
            raise NotImplementedError(f"{NAME}: {name} must be a dense tensor")
        if x.device != call.input.device:
            raise RuntimeError(f"{NAME}: {name} is on {x.device}, but input on {call.input.device}")
    if call.input.device.type not in ("cpu", "cuda", "meta"):
        raise NotImplementedError(f"{NAME} does not run on {call.input.device.type}")


def _check_dtypes(call: Call) -> None:
    def demand(name: str, x: Tensor | None, holds: Callable[[Tensor], bool], wanted: Any) -> None:
        if x is not None and not holds(x):
            raise RuntimeError(f"{NAME}: {name} is {x.dtype}, but must be {wanted}")

    dtype = call.logit_dtype
    demand("input", call.input, lambda x: x.dtype in _FLOATS, "a float of 16, 32 or 64 bits")
    demand("linear_weight", call.linear_weight, lambda x: call.dtype_of(x) == dtype, dtype)
    demand("linear_bias", call.linear_bias, lambda x: call.dtype_of(x) == dtype, dtype)
    indices = torch.int64, torch.uint8
    demand("target", call.target, lambda x: x.dtype in indices, "class indices in torch.int64")
    demand("weight", call.weight, lambda x: x.dtype in (dtype, call.loss_dtype), call.loss_dtype)


def _check_shapes(call: Call) -> None:
    def demand(name: str, x: Tensor | None, shape: Sequence[Any]) -> None:
        if x is None:
            return
        fits: Any = x.dim() == len(shape)
        for found, wanted in zip(x.shape, shape, strict=False):
            fits &= found == wanted
        if fits is not True:
            require(fits, f"{NAME}: {name} has the shape {list(x.shape)}, not {list(shape)}")

    require(call.input.dim() > 0, f"{NAME}: input has no dimensions")
    require(call.linear_weight.dim() == 2, f"{NAME}: linear_weight must have 2 dimensions")
    classes = call.linear_weight.shape[0]
    require(classes > 0, f"{NAME}: linear_weight has no classes")
    demand("linear_weight", call.linear_weight, (classes, call.input.shape[-1]))
    demand("linear_bias", call.linear_bias, (classes,))
    demand("weight", call.weight, (classes,))
    demand("target", call.target, call.input.shape[:-1])


def _checked(*arguments: Any) -> Call:
    call = Call(*arguments)
    if call.reduction not in ("mean", "sum", "none"):
        raise ValueError(f"{NAME}: reduction is {call.reduction!r}, not 'mean', 'sum' or 'none'")
    if not 0 <= call.label_smoothing <= 1:
        raise RuntimeError(
            f"{NAME}: label_smoothing must be between 0.0 and 1.0, but is {call.label_smoothing}"
        )
    if call.softcap is not None and not 0 < call.softcap < math.inf:
        raise ValueError(f"{NAME}: softcap must be positive and finite, but is {call.softcap}")
    _check_tensors(call)
    _check_dtypes(call)
    _check_shapes(call)
    return call


@contextlib.contextmanager
def _outside_any_trace() -> Iterator[None]:
    """Lets the formulas run fused where `fallback=True` has left the op to PyTorch."""
    trace = recording.trace
    try:
        if not torch_tracing.function_mode_is_on():
            recording.trace = None
        yield
    finally:
        recording.trace = trace


def _kernel(compute: Callable[..., Sequence[Tensor | None]]) -> Callable[..., tuple[Tensor, ...]]:
    """Gives a private op's kernel, from a function that takes a call and the further arguments."""

    def kernel(*arguments: Any) -> tuple[Tensor, ...]:
        call = Call(*arguments[:_ARGUMENTS])
        with torch.no_grad(), torch_private.no_autocast(), _outside_any_trace():
            results = compute(call, *arguments[_ARGUMENTS:])
        return tuple([call.input.new_empty(0) if x is None else x for x in results])

    torch_tracing.never_compile_alone(kernel)
    return kernel


def _shapes_by_blocks(call: Call, *rest: Any) -> list[Tensor | None]:
    weight, (needs_weight, needs_bias) = call.linear_weight, rest[-1]
    bias_sums = weight.new_empty(weight.shape[0], dtype=call.loss_dtype) if needs_bias else None
    return [torch.empty_like(weight) if needs_weight else None, bias_sums]


def _shapes_by_chunks(call: Call, needs: Sequence[bool], sums_layer: bool) -> list[Tensor | None]:
    def new(*shape: Any) -> Tensor:
        return call.input.new_empty(shape, dtype=call.loss_dtype)

    return [
        new(*call.target.shape) if call.reduction == "none" else new(),
        new(call.target.numel(), 3),
        new(*call.input.shape) if needs[0] else None,
        *_shapes_by_blocks(call, [x and sums_layer for x in needs[1:]]),
    ]


_empty_by_chunks, _empty_by_blocks = _kernel(_shapes_by_chunks), _kernel(_shapes_by_blocks)


@fuse
def _scaled(gradient: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    return (gradient * factor).to(dtype)


def _finished(gradient: Tensor, factor: Tensor, like: Tensor, may_write: bool) -> Tensor:
    """Scales a gradient that the forward pass has made."""
    if not (may_write and gradient.dtype == like.dtype):
        return _scaled(gradient, factor, like.dtype)
    return gradient if factor.is_cpu and (factor == 1).all() else gradient.mul_(factor)


def _refuse(what: str) -> NoReturn:
    raise NotImplementedError(f"{NAME} does not support {what}. Use the plain formula for that.")


class _FirstOrder(torch.autograd.Function):
    """A function that raises for every transform but one reverse pass."""

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *seeds: Any) -> Any:
        _refuse("higher derivatives")

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        _refuse("forward-mode derivatives")

    @staticmethod
    def vmap(info: Any, in_dims: Any, *arguments: Any) -> Any:
        _refuse("vmap")


class _Gradients(_FirstOrder):
    """The backward pass. It takes all the call's tensors, so that a derivative by any raises."""

    @staticmethod
    def forward(*arguments: Any) -> tuple[Tensor | None, ...]:
        call = Call(*arguments[:_ARGUMENTS])
        statistics, made, seed, needs, sums_layer, may_write = arguments[_ARGUMENTS:]
        operands: Any = call.input, call.linear_weight, call.linear_bias
        found: list[Tensor | None] = [None] * 3
        # Ignored rows pass on no gradient, not even NaN.
        is_counted = call.target.long() != call.ignore_index
        if needs[0]:
            factor = torch.where(is_counted, seed, 0)[..., None]
            found[0] = _finished(made[0], factor, call.input, may_write)
            made[0] = None  # a half's gradient in float32 makes room for the weight's
        if sums_layer:
            factor = torch.where(is_counted.any(), seed, 0)
            for i in (i for i in (1, 2) if needs[i]):
                found[i] = _finished(made[i], factor, operands[i], may_write)
        elif any(needs[1:]):
            sums = _BY_BLOCKS(*call, statistics, seed, needs[1:])
            for i in (i for i in (1, 2) if needs[i]):
                found[i] = sums[i - 1].to(operands[i].dtype)
        return tuple(found)


class _Loss(_FirstOrder):
    @staticmethod
    def forward(*arguments: Any) -> tuple[Tensor, ...]:
        call, hooks = arguments[:_ARGUMENTS], torch_checkpoints.saved_tensor_hooks()
        if not (hooks and torch_checkpoints.checkpoint_of(hooks) and _C.are_plain(call[:_TENSORS])):
            return _BY_CHUNKS(*arguments)
        # A checkpoint's first run keeps only the shapes of what is saved.
        unread = _empty_by_chunks(*arguments)[2:]
        return *_BY_CHUNKS(*call, [False] * 3, False)[:2], *unread

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.mark_non_differentiable(*output[1:])
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs[:_TENSORS], *output[1:])
        ctx.options, (ctx.needs, ctx.sums_layer) = inputs[_TENSORS:_ARGUMENTS], inputs[_ARGUMENTS:]

    @staticmethod
    def backward(ctx: Any, *seeds: Any) -> Any:
        if seeds[0] is None:
            return (None,) * (_ARGUMENTS + 2)
        made = list(ctx.saved_tensors)
        torch_private.release_saved_tensors(ctx)
        is_recorded = torch.is_grad_enabled() or torch_private.hides_derivatives()
        is_last_use = not (is_recorded or torch_private.keeps_graph())
        may_write = is_last_use and _C.are_plain((*made, seeds[0]))
        *tensors, statistics = [made.pop(0) for _ in range(_TENSORS + 1)]
        of_input, of_weight, of_bias = (_Gradients.apply if is_recorded else _Gradients.forward)(
            *tensors, *ctx.options, statistics, made, seeds[0], ctx.needs, ctx.sums_layer, may_write
        )
        return of_input, of_weight, None, of_bias, *[None] * (_ARGUMENTS - 2)


def _needs_gradient(x: Tensor | None) -> bool:
    return x is not None and torch.is_grad_enabled() and torch_private.requires_grad_at_any_level(x)


def with_autograd(*arguments: Any) -> Tensor:
    """Computes the loss, with what its backward pass needs."""
    call = _checked(*arguments)
    needs = tuple(map(_needs_gradient, (call.input, call.linear_weight, call.linear_bias)))
    if _needs_gradient(call.weight):
        raise RuntimeError(f"{NAME} is not differentiable with respect to weight. Detach that.")
    if not (any(needs) or torch_private.hides_derivatives()):
        with torch_private.below_autograd():
            return OP(*call)
    return _Loss.apply(*call, needs, chunks.sums_layer_in_forward(call, needs))[0]


def _without_autograd(*arguments: Any) -> Tensor:
    return _BY_CHUNKS(*_checked(*arguments), [False] * 3, False)[0]


torch_tracing.never_compile_alone(with_autograd)
torch_tracing.never_compile_alone(_without_autograd)
_public.impl(OP, with_autograd, "Autograd")
_public.impl(OP, _without_autograd, "CompositeExplicitAutograd")
torch.library.register_fake(OP, _without_autograd, lib=_public)
_private.impl(_BY_CHUNKS, _kernel(chunks.by_chunks), "CompositeExplicitAutograd")
_private.impl(_BY_BLOCKS, _kernel(chunks.by_blocks), "CompositeExplicitAutograd")
torch.library.register_fake(_BY_CHUNKS, _empty_by_chunks, lib=_private)
torch.library.register_fake(_BY_BLOCKS, _empty_by_blocks, lib=_private)

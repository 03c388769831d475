"""Softmax and the norms, with ATen's arguments."""

import functools
import math
from typing import Any

import torch

from torch_elemwise._ir.layouts import dense_layout, dense_strides, same_shape
from torch_elemwise._ir.table import compute_type
from torch_elemwise._ir.terms import Term
from torch_elemwise._runtime import torch_private
from torch_elemwise._spellings import rows
from torch_elemwise._spellings.arguments import demand, integer, sizes_of
from torch_elemwise._spellings.reductions import Spelling, floats, largest
from torch_elemwise._spellings.rows import RowView
from torch_elemwise._spellings.speller import Unfusable
from torch_elemwise._spellings.tensors import Value


def log_probabilities(x: RowView) -> tuple[Term, Term]:
    """Gives two terms whose difference is the log-softmax. The second is the same along a row."""
    shifted = x.terms - largest(x)
    return shifted, shifted.exp().sum().log()


def _softmax(input: Value, dim: Any, dtype: Any = None, *, grad_enabled: bool) -> Value:
    dtype = floats(dtype or rows.widened("softmax.int", input))
    x = RowView(input, integer(dim), dtype, grad_enabled)
    powers = (x.terms - largest(x)).exp()
    return rows.result(x.restored(powers * powers.sum().reciprocal()), dtype)


def _log_softmax(input: Value, dim: Any, dtype: Any = None, *, grad_enabled: bool) -> Value:
    dtype = floats(dtype or rows.widened("log_softmax.int", input))
    x = RowView(input, integer(dim), dtype, grad_enabled)
    shifted, log = log_probabilities(x)
    return rows.result(x.restored(shifted - log), dtype)


def _in_graphs(spelling: Spelling) -> Spelling:
    return lambda input, dim, half_to_float, *, grad_enabled: spelling(
        input, dim, torch.float32 if half_to_float else None, grad_enabled=grad_enabled
    )


def _softmax_backward(
    g: Value, output: Value, dim: Any, dtype: Any, *, grad_enabled: bool
) -> Value:
    y = RowView(output, dim, output.dtype, grad_enabled)
    seed = y.like(rows.read(g, output.dtype, grad_enabled))
    return rows.result(y.restored((seed - (seed * y.terms).sum()) * y.terms), dtype)


def _log_softmax_backward(
    g: Value, output: Value, dim: Any, dtype: Any, *, grad_enabled: bool
) -> Value:
    y = RowView(output, dim, output.dtype, grad_enabled)
    seed = y.like(rows.read(g, output.dtype, grad_enabled))
    return rows.result(y.restored(seed - y.terms.exp() * seed.sum()), dtype)


def _last_dims(
    input: Value, normalized_shape: Any, dtype: torch.dtype, grad_enabled: bool
) -> RowView:
    shape = sizes_of([normalized_shape])
    fits = 0 < len(shape) <= input.rank and same_shape(input.shape[-len(shape) :], shape)
    demand(fits, "the shape {} does not end in {}", input.shape, shape)
    return RowView(input, list(range(-len(shape), 0)), floats(dtype), grad_enabled)


def _parameter(
    value: Value, dtype: torch.dtype, shape: Any, laid_out: Any, grad_enabled: bool
) -> Term:
    demand(same_shape(value.shape, shape), "a parameter's shape is {}, not {}", value.shape, shape)
    return rows.reshaped(rows.read(value, value.dtype, grad_enabled).to(dtype), laid_out)


def _affine(x: Term, weight: Any, bias: Any, shape: Any, laid_out: Any, grad_enabled: bool) -> Term:
    """Scales and shifts. The parameters have `shape`, and meet `x` as `laid_out`."""

    def parameter(value: Value) -> Term:
        return _parameter(value, x.dtype, shape, laid_out, grad_enabled)

    if weight is not None and bias is not None:
        return x.mul_add(parameter(weight), parameter(bias))
    return (
        x * parameter(weight) if weight is not None else x if bias is None else x + parameter(bias)
    )


def _check_parameters(op: str, input: Value, *parameters: Value | None) -> None:
    """Batch norm, and any norm on the CPU, takes float32 parameters beside a half. No other mix."""
    dtype = rows.widened(op, input)
    dtypes = {rows.widened(op, x) for x in parameters if x is not None}
    may_mix = op == "batch_norm" or input.view.device.type != "cuda"
    fits = dtypes <= {dtype} or (may_mix and dtypes == {compute_type(dtype)})
    demand(fits, "the input is {}, and the parameters are {}", dtype, tuple(dtypes))


def _standardized(x: Term, eps: Any) -> tuple[Term, Term, Term]:
    """Gives the standardized rows, their means and the reciprocals of their deviations."""
    mean, distances, squares = rows.centred(x)
    scale = (squares / rows.length_of(x) + float(eps)).rsqrt()
    return distances * scale, mean, scale


def native_layer_norm(
    input: Value, normalized_shape: Any, weight: Any, bias: Any, eps: Any, *, grad_enabled: bool
) -> list[Value]:
    dtype, shape = rows.widened("layer_norm", input), sizes_of([normalized_shape])
    _check_parameters("layer_norm", input, weight, bias)
    x = _last_dims(input, shape, dtype, grad_enabled)
    normal, *statistics = _standardized(x.terms, eps)
    y = x.restored(_affine(normal, weight, bias, shape, [x.length], grad_enabled))
    has_own_dtype = (
        input.view.device.type == "cpu" and getattr(weight or bias, "dtype", dtype) == dtype
    )
    wide = dtype if has_own_dtype else compute_type(dtype)
    return [rows.result(y, dtype), *[x.collapsed(rows.detached(s), True, wide) for s in statistics]]


def _layer_norm(
    input: Value,
    normalized_shape: Any,
    weight: Any = None,
    bias: Any = None,
    eps: Any = 1e-5,
    cudnn_enable: bool = True,
    *,
    grad_enabled: bool,
) -> Value:
    return native_layer_norm(input, normalized_shape, weight, bias, eps, grad_enabled=grad_enabled)[
        0
    ]


def _by_root_mean_square(
    input: Value, normalized_shape: Any, weight: Any, eps: Any, dtype: Any, grad_enabled: bool
) -> tuple[Term, Value]:
    """Gives the RMS norm, and the factor by which each row was scaled."""
    shape = sizes_of([normalized_shape])
    x = _last_dims(input, shape, dtype, grad_enabled)
    eps = torch.finfo(x.terms.dtype).eps if eps is None else float(eps)
    scale = (rows.mean(x.terms * x.terms) + eps).rsqrt()
    y = x.restored(_affine(x.terms * scale, weight, None, shape, [x.length], grad_enabled))
    return y, x.collapsed(rows.detached(scale), True, compute_type(dtype))


def _fused_rms_norm(
    input: Value, normalized_shape: Any, weight: Any, eps: Any, *, grad_enabled: bool
) -> list[Value]:
    """Spells what a compiled graph for CUDA holds in the place of `rms_norm`."""
    y, scale = _by_root_mean_square(input, normalized_shape, weight, eps, input.dtype, grad_enabled)
    return [rows.result(y, input.dtype), scale]


def _rms_norm(
    input: Value, normalized_shape: Any, weight: Any = None, eps: Any = None, *, grad_enabled: bool
) -> Value:
    dtype = rows.widened("rms_norm", input)
    y, _ = _by_root_mean_square(input, normalized_shape, weight, eps, dtype, grad_enabled)
    is_turned = input.is_like_channels_last()
    # CUDA's own kernel, whose result is contiguous, leaves these cases to the CPU's formula.
    is_mixed = weight is not None and rows.widened("rms_norm", weight) != dtype
    is_composite = input.view.device.type == "cpu" or is_turned or is_mixed
    keeps_layout = is_composite and _rms_norm_keeps(is_turned)
    return rows.result(y, dtype, dense_layout(input.view, dtype).strides if keeps_layout else None)


@functools.cache
def _rms_norm_keeps(is_channels_last: bool) -> bool:
    """Whether PyTorch's formula gives the input's layout, in which releases of PyTorch differ."""
    with torch_private.unobserved():
        x = torch.ones(2, 2, 2, 2).permute((0, 3, 1, 2) if is_channels_last else (3, 2, 1, 0))
        return torch.rms_norm(x, [2]).stride() == x.stride()


def _group_norm(
    input: Value,
    num_groups: Any,
    weight: Any = None,
    bias: Any = None,
    eps: Any = 1e-5,
    cudnn_enabled: bool = True,
    *,
    grad_enabled: bool,
) -> Value:
    dtype, shape = floats(rows.widened("group_norm", input)), input.shape
    fault = "the shape {} has no {} groups of channels"
    demand(input.rank >= 2 and integer(num_groups) > 0, fault, shape, num_groups)
    demand(shape[1] % num_groups == 0, fault, shape, num_groups)
    _check_parameters("group_norm", input, weight, bias)
    grouped = (shape[0], num_groups, shape[1] // num_groups * math.prod(shape[2:]))
    normal, _, _ = _standardized(rows.reshaped(rows.read(input, dtype, grad_enabled), grouped), eps)
    by_channel = (shape[1], *[1] * (input.rank - 2))
    y = _affine(rows.reshaped(normal, shape), weight, bias, shape[1:2], by_channel, grad_enabled)
    is_turned = input.view.device.type == "cpu" and input.is_like_channels_last()
    return rows.result(
        y, dtype, dense_strides(shape, (0, *range(2, input.rank), 1)) if is_turned else None
    )


def _batch_norm(
    input: Value,
    weight: Any,
    bias: Any,
    running_mean: Any,
    running_var: Any,
    training: bool,
    momentum: Any,
    eps: Any,
    cudnn_enabled: bool,
    *,
    grad_enabled: bool,
) -> Value:
    if training or running_mean is None or running_var is None:
        raise Unfusable("only the inference form, with running statistics, can be fused")
    dtype, shape = floats(input.dtype), input.shape
    demand(input.rank >= 2, "the shape {} has no channels", shape)
    _check_parameters("batch_norm", input, weight, bias, running_mean, running_var)
    x, by_channel = rows.read(input, dtype, grad_enabled), (shape[1], *[1] * (input.rank - 2))
    mean, variance = (
        _parameter(value, x.dtype, shape[1:2], by_channel, grad_enabled)
        for value in (running_mean, running_var)
    )
    scale = (variance + float(eps)).rsqrt()
    scale = _affine(scale, weight, None, shape[1:2], by_channel, grad_enabled)
    y = _affine((x - mean) * scale, None, bias, shape[1:2], by_channel, grad_enabled)
    is_turned = input.is_like_channels_last()
    return rows.result(
        y, dtype, dense_strides(shape, (0, *range(2, input.rank), 1)) if is_turned else None
    )


SPELLINGS: dict[str, Spelling] = {
    "softmax": _softmax,
    "special_softmax": _softmax,
    "_softmax": _in_graphs(_softmax),
    "_softmax_backward_data": _softmax_backward,
    "log_softmax": _log_softmax,
    "special_log_softmax": _log_softmax,
    "_log_softmax": _in_graphs(_log_softmax),
    "_log_softmax_backward_data": _log_softmax_backward,
    "layer_norm": _layer_norm,
    "native_layer_norm": native_layer_norm,
    "rms_norm": _rms_norm,
    "_fused_rms_norm": _fused_rms_norm,
    "group_norm": _group_norm,
    "batch_norm": _batch_norm,
}

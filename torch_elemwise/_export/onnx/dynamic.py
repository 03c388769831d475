"""Dynamic quantization, in the nodes that ONNX Runtime runs on its integer kernels.

DynamicQuantizeLinear is not among them, since it has no least scale and may pass over a NaN.
"""

from typing import Any, NamedTuple

import torch
from onnxscript import ir
from onnxscript.function_libs.torch_lib.ops.nn import aten_linear
from onnxscript.onnx_opset import opset18

from torch_elemwise._export.network import Network, Wire, is_known, known_tensor, shape_of
from torch_elemwise._ir.terms import Term
from torch_elemwise._runtime.packed_kernels import has_int8_kernels, int8_sums_saturate

_op: Any = opset18
_TYPES = {torch.uint8: ir.DataType.UINT8, torch.int8: ir.DataType.INT8}
# Keys of ir.Value.meta: the 8-bit scalar that a zero point was cast from, with its dtype; and the
# Dequantized that a value is.
_ZERO_POINT, _DEQUANTIZED = "elemwise.zero_point", "elemwise.dequantized"
_PRODUCT = "elemwise.product"  # and a mark on the result of an integer linear layer
_LONGEST_ROW = 2**31 // 255**2  # whose sum of products fits int32


class _Dequantized(NamedTuple):
    codes: Term
    scale: Term
    zero_point: Term | None
    has_constant_scale: bool


def _is_single(x: Term | None) -> bool:
    return x is None or all(size == 1 for size in shape_of(x))


def _limits(dtype: torch.dtype, least: Term, most: Term) -> tuple[int, int] | None:
    """Gives the limits of the codes, if they are known to be a range within the dtype."""
    codes = range(torch.iinfo(dtype).min, torch.iinfo(dtype).max + 1)
    if not all(x.is_constant and x.value in codes for x in (least, most)):
        return None
    return (int(least.value), int(most.value)) if least.value < most.value else None


def _scalar(network: Network, value: float, dtype: torch.dtype) -> Any:
    return network.add_constant(torch.tensor(value, dtype=dtype, device="cpu"))


def _clipped(network: Network, handle: Any, dtype: torch.dtype, limits: tuple[int, int]) -> Any:
    if limits == (torch.iinfo(dtype).min, torch.iinfo(dtype).max):
        return handle
    return _op.Clip(handle, *[_scalar(network, n, dtype) for n in limits])


def chosen_zero_point(
    network: Network, x: Term, scale: Term, least: Term, most: Term, length: Term, eps: Term
) -> Term | None:
    """Makes PT2E's zero point for the least value `x`, as the code of -x."""
    dtype = torch.int8 if least.is_constant and least.value < 0 else torch.uint8
    limits = _limits(dtype, least, most)
    if limits is None or is_known(x) or shape_of(x) != (1,) or shape_of(scale) != (1,):
        return None
    if not (length.is_constant and length.value >= 1 and eps.is_constant and eps.value > 2**-126):
        return None
    distance, step = (network.add_scalar(network.handle(v, torch.float32, 1)) for v in (-x, scale))
    code = _op.QuantizeLinear(distance, step, _scalar(network, limits[0], dtype))
    code = _clipped(network, code, dtype, limits)
    wide = _op.Cast(network.add_reshape(code, [1]), to=ir.DataType.INT32)
    wide.meta[_ZERO_POINT] = code, dtype
    return Term(network, Wire(wide, torch.int32, 1, (1,)), torch.int32)


def follow_cast(source: Any, result: Any, dtype: torch.dtype) -> None:
    """Notes that a chosen zero point is still one after a cast to a wide dtype."""
    if _ZERO_POINT in source.meta and dtype.itemsize >= 4:
        result.meta[_ZERO_POINT] = source.meta[_ZERO_POINT]


def _chosen(zero_point: Term | None, dtype: torch.dtype) -> Any:
    """Gives the scalar behind a zero point that was chosen for codes of this dtype, or None."""
    if zero_point is None or is_known(zero_point) or shape_of(zero_point) != (1,):
        return None
    code, own = zero_point.value.handle.meta.get(_ZERO_POINT, (None, None))
    return code if own == dtype else None


def rounded_to_codes(
    network: Network, dtype: torch.dtype, x: Term, zero_point: Term, least: Term, most: Term
) -> Term | None:
    """Rounds, shifts and clamps in one node, whose scale of 1 leaves every tie as it is."""
    shape, limits, shift = shape_of(x), _limits(dtype, least, most), _chosen(zero_point, dtype)
    if limits is None or shift is None or not shape:
        return None
    levels = network.handle(x.to(torch.float32), torch.float32, len(shape))
    codes = _op.QuantizeLinear(levels, _scalar(network, 1, torch.float32), shift)
    return Term(
        network, Wire(_clipped(network, codes, dtype, limits), dtype, len(shape), shape), dtype
    )


def note_dequantized(
    result: Term, codes: Term, scale: Term, zero_point: Term | None, has_constant_scale: bool
) -> None:
    """Records what a value was dequantized from, for a linear layer that reads it."""
    if codes.dtype in _TYPES and not is_known(codes) and shape_of(result) == shape_of(codes) != ():
        found = _Dequantized(codes, scale, zero_point, has_constant_scale)
        result.value.handle.meta[_DEQUANTIZED] = found


def _handle(x: Term) -> Any:
    """Gives a term's tensor as it is, since a dequantize node would keep weights from folding."""
    network: Any = x.target
    return network.add_constant(known_tensor(x)) if is_known(x) else x.value.handle


def _flat(handle: Any) -> Any:
    return _op.Reshape(handle, _op.Constant(value_ints=[-1]))


def _shifted(handle: Any, source: torch.dtype, dtype: torch.dtype) -> Any:
    """Moves values from the range of one 8-bit dtype to that of another, in float32."""
    wide = _op.Cast(handle, to=ir.DataType.FLOAT)
    shift = torch.iinfo(dtype).min - torch.iinfo(source).min
    return _op.Add(wide, _op.Constant(value_float=float(shift))) if shift else wide


def _operand(x: _Dequantized, codes: Any, dtype: torch.dtype, is_flat: bool) -> tuple[Any, ...]:
    """Gives the codes and the zero points in the dtype, and the scales."""
    source, scale = x.codes.dtype, _op.Cast(_handle(x.scale), to=ir.DataType.FLOAT)
    scale = _flat(scale) if is_flat else scale
    if (source, x.codes.value.dtype) != (dtype, dtype):
        codes = _op.Cast(_shifted(codes, source, dtype), to=_TYPES[dtype])
    if source == dtype and (chosen := _chosen(x.zero_point, dtype)) is not None:
        return codes, chosen, scale
    given = _op.Constant(value_int=0) if x.zero_point is None else _handle(x.zero_point)
    wide = _flat(_shifted(given, source, dtype))
    zero_point = _op.Cast(wide, to=_TYPES[dtype])
    # A zero point outside its dtype is a mistake that nothing has checked, so it must show.
    fits = _op.Equal(_op.Cast(zero_point, to=ir.DataType.FLOAT), wide)
    return codes, zero_point, _op.Where(fits, scale, _op.Constant(value_float=torch.nan))


def _suits(x: _Dequantized, weight: _Dequantized) -> bool:
    """Tells whether the input is quantized dynamically, in a form that MatMulInteger takes."""
    shape = shape_of(weight.codes)
    if x.has_constant_scale or not weight.has_constant_scale or len(shape) != 2:
        return False
    if shape[1] is None or not 0 < shape[1] <= _LONGEST_ROW or not shape[0]:
        return False
    varying = [p for p in (weight.scale, weight.zero_point) if p is not None and not _is_single(p)]
    is_by_channel = all(shape_of(p) == (shape[0], 1) for p in varying)
    return is_by_channel and _is_single(x.zero_point) and shape_of(x.scale)[-1:] in ((), (1,))


def weight_dtype() -> torch.dtype:
    """Chooses int8, which is faster, unless this processor's sums of such products saturate."""
    return torch.uint8 if has_int8_kernels() and int8_sums_saturate() else torch.int8


def linear(input: Any, weight: Any, bias: Any = None) -> Any:
    """Translates aten.linear, to a product of integers if its input is quantized dynamically."""
    x, w = input.meta.get(_DEQUANTIZED), weight.meta.get(_DEQUANTIZED)
    if x is None or w is None or not _suits(x, w):
        return aten_linear(input, weight, bias)
    rows, x_zero_point, x_scale = _operand(x, _handle(x.codes), torch.uint8, _is_single(x.scale))
    turned = _op.Transpose(_handle(w.codes), perm=[1, 0])
    columns, w_zero_point, w_scale = _operand(w, turned, weight_dtype(), is_flat=True)
    # The runtime's kernel wants as many zero points as scales.
    w_zero_point = _op.Expand(w_zero_point, _op.Shape(w_scale))
    sums = _op.MatMulInteger(rows, columns, x_zero_point, w_zero_point)
    product = _op.Mul(_op.Cast(sums, to=ir.DataType.FLOAT), _op.Mul(x_scale, w_scale))
    result = product if bias is None else _op.Add(product, bias)
    result.meta[_PRODUCT] = True
    return result


def adds_a_product(value: Any) -> bool:
    """Tells whether a value is the sum of an integer linear layer's result and something else."""
    if (source := value.producer()) is None or source.op_type != "Add":
        return False
    for operand in source.inputs:
        while (step := operand.producer()) is not None and step.op_type in ("Identity", "Dropout"):
            operand = step.inputs[0]
        if _PRODUCT in operand.meta:
            return True
    return False

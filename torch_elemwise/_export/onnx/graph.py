"""The lowering's layers, as nodes of the graph that torch.onnx.export is building."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from onnxscript import ir
from onnxscript.onnx_opset import opset18, opset19, opset20, opset21, opset23, opset24
from torch import Tensor

from torch_elemwise._export import emulations
from torch_elemwise._export.aten import reduced
from torch_elemwise._export.moves import Size
from torch_elemwise._export.network import (
    UINT8_CARRIER,
    Shape,
    Unexportable,
    Wire,
    is_known,
    known_tensor,
    shape_of,
    static_shape,
)
from torch_elemwise._export.onnx import doubles, dynamic, integers
from torch_elemwise._export.portable import Portable, Scale
from torch_elemwise._ir.formats import Format
from torch_elemwise._ir.program import Step
from torch_elemwise._ir.table import OPS
from torch_elemwise._ir.terms import Term, where

_op: Any = opset18  # the oldest that torch.onnx.export builds graphs in
_TYPES = {
    torch.bool: ir.DataType.BOOL,
    torch.uint8: ir.DataType.UINT8,
    torch.int8: ir.DataType.INT8,
    torch.int16: ir.DataType.INT16,
    torch.int32: ir.DataType.INT32,
    torch.int64: ir.DataType.INT64,
    torch.float16: ir.DataType.FLOAT16,
    torch.bfloat16: ir.DataType.BFLOAT16,
    torch.float32: ir.DataType.FLOAT,
    torch.float64: ir.DataType.DOUBLE,
    torch.float8_e4m3fn: ir.DataType.FLOAT8E4M3FN,
    torch.float8_e5m2: ir.DataType.FLOAT8E5M2,
    torch.float8_e8m0fnu: ir.DataType.FLOAT8E8M0,
    torch.float4_e2m1fn_x2: ir.DataType.FLOAT4E2M1,
}
# The first opset with each of the later dtypes, and that with blocks and integers of 4 bits.
OPSET_OF_DTYPE: dict[torch.dtype, Any] = {
    torch.float8_e4m3fn: opset19,
    torch.float8_e5m2: opset19,
    torch.float4_e2m1fn_x2: opset23,
    torch.float8_e8m0fnu: opset24,
}
OPSET_OF_BLOCKS: Any = opset21
DTYPES = {int(onnx_type): dtype for dtype, onnx_type in _TYPES.items()}
# The other ops have their own name, capitalized.
_RENAMED = {
    "trunc_divide": "Div",
    "gt": "Greater",
    "ge": "GreaterOrEqual",
    "lt": "Less",
    "le": "LessOrEqual",
    "eq": "Equal",
    "isnan": "IsNaN",
    "bitwise_and": "BitwiseAnd",
    "bitwise_or": "BitwiseOr",
    "bitwise_xor": "BitwiseXor",
}
# Keys of ir.Value.meta: the tensor that a boxed number is, and what a uint8 result is cast from.
NUMBER, _WIDE = "elemwise.number", "elemwise.wide"
# ONNX Runtime fuses Q/DQ nodes into kernels that overflow int32 before they saturate.
_MAX_STEPS = 2**30

# The nodes that pass their first input's values on unchanged, or may be found to.
_ONLY_MOVE = {"Identity", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten", "Expand"}
_ONLY_MOVE |= {"Slice", "Gather", "Split", "Tile", "Cast", "Dropout"}
# How torch.export names parameters, buffers and constants, which the exporter shows as inputs.
_WEIGHT_PREFIXES = ("p_", "b_", "c_")


def _type_of(format: Format) -> ir.DataType:
    return {"int4": ir.DataType.INT4, "uint4": ir.DataType.UINT4}.get(format.name) or _TYPES[
        format.dtype
    ]


def _opset_of(scale: Scale) -> Any:
    if scale.format.dtype == torch.float4_e2m1fn_x2:
        return opset23
    is_later = scale.block or scale.format.is_packed
    return OPSET_OF_BLOCKS if is_later else OPSET_OF_DTYPE.get(scale.format.dtype, _op)


class Graph(Portable):
    def __init__(self, opset_version: int) -> None:
        super().__init__()
        self._opset_version = opset_version
        self.activations = Portable.activations if opset_version >= 20 else ("relu",)
        # TensorRT's parser makes LogSoftmax the logarithm of a softmax, which underflows.
        self.formulas = ["softmax", "layer_norm", "zero_point", "codes"]
        if opset_version >= 23:
            self.formulas.append("rms_norm")
        self._may_quantize = True

    def term(self, value: Any) -> Term:
        if NUMBER in value.meta:
            return self.known(value.meta[NUMBER])
        dtype, shape = DTYPES[value.dtype], static_shape(value.shape)
        self._opset_with(dtype)
        if dtype == torch.float4_e2m1fn_x2:  # ONNX counts each element of a pair
            shape = (*shape[:-1], shape[-1] and shape[-1] // 2)
        # TensorRT's parser allows uint8 only at the model's inputs and outputs.
        handle, held = (value.meta[_WIDE], UINT8_CARRIER) if _WIDE in value.meta else (value, dtype)
        return Term(self, Wire(handle, held, len(shape), shape), dtype)

    def _opset_with(self, dtype: torch.dtype) -> Any:
        opset = OPSET_OF_DTYPE.get(dtype, _op)
        if opset.version > max(self._opset_version, _op.version):
            raise Unexportable(f"{dtype} needs an opset_version of {opset.version} or more")
        return opset

    def add_layer(self, op: str, handles: Sequence[Any], dtype: torch.dtype) -> Any:
        if op in ("gelu", "gelu_tanh"):
            return opset20.Gelu(handles[0], approximate="none" if op == "gelu" else "tanh")
        if op == "fmod":
            return _op.Mod(*handles, fmod=1)
        return getattr(_op, _RENAMED.get(op, op.removeprefix("logical_").capitalize()))(*handles)

    def add_reduction(self, op: str, handle: Any, axis: int) -> Any:
        reduce = getattr(_op, f"Reduce{op.removeprefix('a').capitalize()}")
        return reduce(handle, _op.Constant(value_ints=[axis]), keepdims=1)

    def add_softmax(self, handle: Any, axis: int) -> Any:
        return _op.Softmax(handle, axis=axis)

    def add_norm(self, op: str, handles: Sequence[Any], axis: int, eps: float) -> Any:
        if op == "rms_norm":
            return opset23.RMSNormalization(*handles, axis=axis, epsilon=eps)
        return _op.LayerNormalization(*handles, axis=axis, epsilon=eps)[0]

    def add_constant(self, tensor: Tensor) -> Any:
        return self._raw(tensor, tensor.dtype, _TYPES[tensor.dtype], tensor.shape)

    def add_codes(self, data: Tensor, format: Format, shape: Sequence[Any]) -> Any:
        return self._raw(data, format.dtype, _type_of(format), shape)

    def _raw(
        self, tensor: Tensor, dtype: torch.dtype, kind: ir.DataType, shape: Sequence[int]
    ) -> Any:
        """Makes a constant of the bytes, since ONNX lays out every dtype as we do, pairs too."""
        data = tensor.contiguous().flatten().view(torch.uint8).numpy()
        value = (
            ir.PackedTensor(data, kind, shape=shape)
            if kind.bitwidth < 8
            else ir.tensor(data.view(kind.numpy()).reshape(tuple(shape)))
        )
        return self._opset_with(dtype).Constant(value=value)

    def add_cast(self, wire: Wire, dtype: torch.dtype) -> Any:
        handle, source = wire.handle, wire.handle.producer()
        may_be_weights = source is None or source.op_type not in ("Cast", "QuantizeLinear")
        if wire.dtype == torch.int8 and wire.rank and may_be_weights:
            # The only node that TensorRT lets read int8 weights.
            handle = self.add_dequantize(handle, Scale(Term(self, 1.0, torch.float32), None))
        opset = max(map(self._opset_with, (wire.dtype, dtype)), key=lambda x: x.version)
        overflows = {"saturate": 0} if dtype in (torch.float8_e5m2, torch.float8_e8m0fnu) else {}
        result = opset.Cast(handle, to=_TYPES[dtype], **overflows)
        if (wire.dtype, dtype) == (UINT8_CARRIER, torch.uint8):
            result.meta[_WIDE] = handle
        dynamic.follow_cast(handle, result, dtype)
        return result

    def add_unsqueeze(self, handle: Any, axes: list[int]) -> Any:
        return _op.Unsqueeze(handle, _op.Constant(value_ints=axes))

    def add_reshape(self, handle: Any, sizes: list[int]) -> Any:
        return _op.Reshape(handle, _op.Constant(value_ints=sizes))

    def add_gather(self, handle: Any, indices: Any, axis: int) -> Any:
        return _op.Gather(handle, indices, axis=axis)

    def add_scalar(self, handle: Any) -> Any:
        return _op.Reshape(handle, self.add_constant(torch.zeros(0, dtype=torch.int64)))

    def add_size(self, handle: Any, dim: int) -> Size:
        return _op.Shape(handle, start=dim, end=dim + 1)

    def add_range(self, count: Size) -> Any:
        end = self.add_scalar(self.vector([count]))
        return _op.Range(_op.Constant(value_int=0), end, _op.Constant(value_int=1))

    def add_concat(self, handles: Sequence[Any], axis: int) -> Any:
        return _op.Concat(*handles, axis=axis)

    def add_permute(self, handle: Any, order: Sequence[int]) -> Any:
        return _op.Transpose(handle, perm=list(order))

    def add_view(self, handle: Any, shape: Sequence[Size]) -> Any:
        return _op.Reshape(handle, self.vector(shape), allowzero=1)

    def add_expand(self, handle: Any, own: Shape, shape: Sequence[Size]) -> Any:
        return _op.Expand(handle, self.vector(shape))

    def add_slice(self, handle: Any, own: Shape, dim: int, bounds: Sequence[Size]) -> Any:
        start, count, step = (self.vector([size]) for size in bounds)
        if all(isinstance(size, int) for size in bounds):
            end = self.vector([bounds[0] + bounds[1] * bounds[2]])
        else:
            end = _op.Add(start, _op.Mul(count, step))
        return _op.Slice(handle, start, end, self.vector([dim]), step)

    def _scales(self, scale: Scale) -> Any:
        term, sizes = scale.term, scale.sizes()
        if is_known(term):
            return self.add_constant(known_tensor(term).float().reshape(sizes))
        if scale.block:
            return self.handle(term, torch.float32, len(sizes))
        values = _op.Cast(term.value.handle, to=ir.DataType.FLOAT)
        return _op.Reshape(values, self.add_constant(torch.tensor(sizes, dtype=torch.int64)))

    def _zero_points(self, scale: Scale) -> Any:
        """Makes the zero points. With none, ONNX Runtime may take a layer's data for uint8."""
        sizes, format = scale.sizes(), scale.format
        if scale.zero_point is None and (scale.block or -1 in sizes or not format.is_integer):
            return None
        values = torch.zeros(()) if scale.zero_point is None else known_tensor(scale.zero_point)
        codes = values.to(torch.int8).expand(scale.term.value.shape if sizes else values.shape)
        if format.is_packed:
            codes = torch.nn.functional.pad(codes.flatten(), (0, codes.numel() % 2))
            codes = reduced("pack", codes.view(-1, 2))
        return self.add_codes(codes, format, sizes)

    def add_quantize(self, handle: Any, scale: Scale) -> Any:
        zero_points, opset = self._zero_points(scale), _opset_of(scale)
        options: dict[str, Any] = {"block_size": scale.block} if scale.block else {}
        if zero_points is None:
            opset = max(opset, OPSET_OF_BLOCKS, key=lambda x: x.version)
            options["output_dtype"] = int(_type_of(scale.format))
        return opset.QuantizeLinear(
            handle, self._scales(scale), zero_points, axis=scale.axis, **options
        )

    def add_dequantize(self, handle: Any, scale: Scale) -> Any:
        options = {"block_size": scale.block} if scale.block else {}
        parameters = self._scales(scale), self._zero_points(scale)
        return _opset_of(scale).DequantizeLinear(handle, *parameters, axis=scale.axis, **options)

    def takes_blocks(self, x: Term, scale: Scale, quantizes: bool) -> bool:
        if scale.zero_point is not None and -1 in scale.sizes():
            return False
        is_offered = self._opset_version >= max(_opset_of(scale).version, OPSET_OF_BLOCKS.version)
        return is_offered and (not quantizes or is_known(x) or self.takes_quantize_layer(x))

    def suits_layer(self, scale: Term) -> bool:
        if is_known(scale):
            return super().suits_layer(scale)
        # The exporter shows a module's buffers as inputs, without their values.
        return scale.is_float and scale.value.handle.producer() is None

    def is_weights(self, x: Term) -> bool:
        pending, seen = [] if is_known(x) else [x.value.handle], set()
        while pending:
            value = pending.pop()
            source = value.producer()
            if source is None and not value.name.startswith(_WEIGHT_PREFIXES):
                return False
            if source is not None and source not in seen:
                seen.add(source)
                pending += [operand for operand in source.inputs if operand is not None]
        return True

    def broadcast_integer(self, single: Term, other: Term) -> Term:
        if is_known(single) or not (self.is_weights(single) and self.is_weights(other)):
            return super().broadcast_integer(single, other)
        # The exporter hides its value, so it is repeated along one dimension in any case.
        shape = shape_of(other)
        size = max(size or 0 for size in shape)
        rank = max(len(shape), len(shape_of(single)))
        if size <= 1:
            return single
        firsts = torch.zeros(size, dtype=torch.int64, device="cpu")
        return self.gathered(single, firsts, shape.index(size) + rank - len(shape), rank)

    def reduced(self, op: str, x: Term, dim: int) -> Term:
        reduce = functools.partial(super().reduced, op, dim=dim)
        if op != "sum" and x.dtype == torch.float32 and len(shape_of(x)) == 1:
            return self._extreme_of_all(op, x)
        if x.dtype != torch.int64:
            return reduce(x)
        bits = integers.magnitude_bits(x.value.cast_from or x.dtype)
        if op == "sum":
            return integers.exact_sum(x, bits, shape_of(x)[dim], reduce)
        return integers.exact_extreme(op, x, bits, reduce)

    def _extreme_of_all(self, op: str, x: Term) -> Term:
        """Looks for NaN in one walk, since a sum of magnitudes is NaN only if one of them is."""
        handles = [self.add_reduction(kind, self._floats(x), 0) for kind in ("l1", op)]
        total, extreme = (Term(self, Wire(h, x.dtype, 1, (1,)), x.dtype) for h in handles)
        return where(total != total, total, extreme)

    def formula(self, name: str, dtype: torch.dtype, **operands: Term) -> Term | None:
        if name == "zero_point":
            return dynamic.chosen_zero_point(self, **operands)
        if name != "codes":
            return super().formula(name, dtype, **operands)
        may_quantize = self.takes_quantize_layer(operands["x"])
        return dynamic.rounded_to_codes(self, dtype, **operands) if may_quantize else None

    def dequantize(self, q: Term, scale: Term, zero_point: Term | None) -> Term:
        result = super().dequantize(q, scale, zero_point)
        dynamic.note_dequantized(result, q, scale, zero_point, self.is_weights(scale))
        return result

    def wide_gelu(self, op: str, x: Term) -> Term:
        """Writes the exact GELU as the formula that ONNX Runtime fuses, which halves first.

        The runtime drops the product with 1. TensorRT-RTX keeps it, and so does not put its own
        GELU in the formula's place.
        """
        if op != "gelu":
            return super().wide_gelu(op, x)
        rank = max(len(shape_of(x)), 1)
        handle = self.handle(x, x.dtype, rank)
        half, one, root = (_op.Constant(value_floats=[n]) for n in (0.5, 1.0, math.sqrt(2)))
        gate = _op.Add(_op.Erf(_op.Div(handle, root)), one)
        result = _op.Mul(_op.Mul(_op.Mul(handle, half), one), gate)
        return Term(self, Wire(result, x.dtype, rank, shape_of(x)), x.dtype)

    def fmod(self, x: Term, y: Term) -> Term:
        # Mod is exact in ONNX Runtime, but TensorRT's parser turns it into x - trunc(x / y) * y.
        native = self.layer("fmod", [x, y], x.dtype)
        if x.dtype == torch.float64:
            return native
        return emulations.fmod(x, y, where(native.abs() < y.abs(), native, (x - x) / y))

    def bitwise(self, op: str, x: Term, y: Term, dtype: torch.dtype) -> Term:
        # TensorRT's parser has no bitwise nodes, so they are used only where arithmetic is long.
        if x.is_constant or y.is_constant or dtype.itemsize == 1:
            return super().bitwise(op, x, y, dtype)
        return self.layer(op, [x, y], x.dtype)

    def primitive(self, op: str, operands: Sequence[Term], dtype: torch.dtype) -> Term:
        x = operands[0]
        if dtype == torch.float64 and op in doubles.FUNCTIONS:
            return doubles.FUNCTIONS[op](x)
        if op == "div" and x.is_constant and x.value == 1:
            # ONNX Runtime would turn a product with 1 / y into a quotient, which rounds otherwise.
            return -(-1 / operands[1])
        if dtype == torch.float64 and op in ("add", "sub", "mul", "div"):
            return self._undroppable(op, *operands)
        return super().primitive(op, operands, dtype)

    def _undroppable(self, op: str, x: Term, y: Term) -> Term:
        """Makes a step that ONNX Runtime keeps, even if its constant has no effect in float32."""
        if op in ("add", "sub"):
            return self.layer("sum", [x, y if op == "add" else -y], x.dtype)
        if any(is_known(v) and (known_tensor(v).float() == 1).all() for v in (x, y)):
            return self.layer(op, [-x, -y], x.dtype)
        return self.layer(op, [x, y], x.dtype)

    def _quantized_step(self, step: Step, dtype: torch.dtype, operands: list[Any]) -> Term:
        self._may_quantize = OPS[step.op].family == "quantization" or _survives_fusion(
            operands[1:-2:3], operands[-2]
        )
        return super()._quantized_step(step, dtype, operands)

    def takes_quantize_layer(self, x: Term) -> bool:
        if not (self._may_quantize and super().takes_quantize_layer(x)):
            return False
        # ONNX Runtime would merge two Q/DQ pairs in a row into one, with a third scale. It
        # first removes any views between them that cancel.
        source = x.value.handle.producer()
        while source is not None and source.op_type in _ONLY_MOVE:
            source = source.inputs[0].producer()
        return source is None or source.op_type != "DequantizeLinear"


def _survives_fusion(scales: Sequence[Term], out_scale: Term) -> bool:
    """Says whether ONNX Runtime's optimizer keeps the meaning of a qNAME between Q/DQ nodes."""
    if not all(map(is_known, (*scales, out_scale))):
        return True
    peaks = [128 * known_tensor(scale).max().item() for scale in scales]
    return max(sum(peaks), math.prod(peaks)) < _MAX_STEPS * known_tensor(out_scale).min().item()

"""Whole calls of our ops as layers: the choices that the TensorRT and ONNX back ends share."""

import dataclasses
import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_elemwise._export import emulations
from torch_elemwise._export.moves import Moving
from torch_elemwise._export.network import (
    NARROW,
    Wire,
    broadcast,
    held_as,
    is_known,
    known_tensor,
    shape_of,
)
from torch_elemwise._ir.formats import FORMATS, Format
from torch_elemwise._ir.program import Boxed, unboxed
from torch_elemwise._ir.table import STEPS
from torch_elemwise._ir.terms import Term, where
from torch_elemwise._ops.calls import ProgramCall, TriangleCall

_GELU_IS_IDENTITY = 16  # above this, both kinds round to their operand
_LEAST_EPS = torch.finfo(torch.float32).tiny  # a norm's layer may refuse 0, or flush a subnormal


class Scale(NamedTuple):
    """That of a quantize or dequantize layer."""

    term: Term
    axis: int | None  # None for one scale for the whole tensor
    format: Format = FORMATS["int8"]
    zero_point: Term | None = None  # which is known, and broadcasts to the scale
    block: int = 0  # if not 0, the scale has the operand's shape but along the axis

    def sizes(self) -> list[int]:
        """The shape in which layers take it, with -1 for a size that is not known."""
        sizes = [-1 if size is None else size for size in shape_of(self.term)]
        return sizes if self.block else [] if self.axis is None else [math.prod(sizes)]


def with_trailing(x: Term, count: int) -> Term:
    """Gives the term with more dimensions of size 1 at its end, and adds no layer."""
    if not (count and shape_of(x)):
        return x
    shape = (*shape_of(x), *[1] * count)
    if is_known(x):
        return Term(x.target, x.value.reshape(shape), x.dtype)
    return Term(
        x.target, dataclasses.replace(x.value, shape=shape, trailing=count, forms={}), x.dtype
    )


class Portable(Moving):
    # Those that the back end has as one layer, which its optimizer can fuse with a convolution or
    # a matrix product.
    activations: Collection[str] = ("relu", "gelu", "gelu_tanh")

    def add_softmax(self, handle: Any, axis: int) -> Any:
        """Adds the layer for a softmax along the axis."""
        raise NotImplementedError

    def add_norm(self, op: str, handles: Sequence[Any], axis: int, eps: float) -> Any:
        """Adds the layer for a norm over the last axis. After its operand come 1-D parameters."""
        raise NotImplementedError

    def add_quantize(self, handle: Any, scale: Scale) -> Any:
        """From float32 to the scale's format."""
        raise NotImplementedError

    def add_dequantize(self, handle: Any, scale: Scale) -> Any:
        """From the scale's format to float32."""
        raise NotImplementedError

    def add_codes(self, data: Tensor, format: Format, shape: Sequence[Any]) -> Any:
        """A constant for a dequantize layer. `shape` counts each element of a pair."""
        raise NotImplementedError

    def takes_blocks(self, x: Term, scale: Scale, quantizes: bool) -> bool:
        """Whether there is such a layer for an op of the block formats."""
        raise NotImplementedError

    def suits_layer(self, scale: Term) -> bool:
        """Whether a quantize or dequantize layer takes this scale's values."""
        if not is_known(scale):
            return False
        values = known_tensor(scale).float()
        return bool((values.isfinite() & (1 / values).isfinite() & (values > 0)).all())

    def is_weights(self, x: Term) -> bool:
        """Whether no input of the model has a part in it."""
        return is_known(x)

    def result_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """The dtype in which a call's result is handed on."""
        return dtype

    def takes_quantize_layer(self, x: Term) -> bool:
        return not is_known(x)  # weights are quantized now, by our own formula

    def formula(self, name: str, dtype: torch.dtype, **operands: Term) -> Term | None:
        x = operands.pop("x")
        shape = shape_of(x)
        if is_known(x) or not shape or 0 in shape:
            return None
        if name.endswith("_norm"):
            handle = self._norm(name, x, **operands)
        else:
            handle = self.add_softmax(self._floats(x), len(shape) - 1)
        if handle is None:
            return None
        return Term(self, Wire(handle, torch.float32, len(shape), shape), torch.float32)

    def _floats(self, x: Term) -> Any:
        return self.handle(x.to(torch.float32), torch.float32, len(shape_of(x)))

    def _norm(self, op: str, x: Term, length: Term, eps: Term, **given: Term) -> Any:
        """Gives the handle of a norm, or None if the layer does not take these operands."""
        size = shape_of(x)[-1]
        if size is None or not (length.is_constant and length.value == size):
            return None
        if not (eps.is_constant and _LEAST_EPS <= eps.value <= torch.finfo(torch.float32).max):
            return None
        if any(shape_of(parameter) != (size,) for parameter in given.values()):
            return None
        ones, x = torch.ones(size, dtype=torch.float32, device="cpu"), x.to(torch.float32)
        operands = [x, given.get("weight", self.known(ones))]
        if op == "layer_norm":
            # Like our kernel, it starts from the distances from a rough mean. A large mean then
            # costs no accuracy, and ONNX Runtime's slow SkipLayerNormalization stays out.
            near = x - x.sum() * (1 / size)
            operands = [near, operands[1], given.get("bias", self.known(ones * 0))]
        axis = len(shape_of(x)) - 1
        return self.add_norm(op, list(map(self._floats, operands)), axis, float(eps.value))

    def call(self, call: ProgramCall | TriangleCall) -> Any:
        """The handles of what the call's schema returns. The operands are terms."""
        if isinstance(call, TriangleCall):
            return self.handles_of([self._triangle(*call[1:])], call[1:4])[0]
        inputs = list(map(unboxed, call.inputs))
        terms = list(map(with_trailing, inputs, call.trailing([len(shape_of(x)) for x in inputs])))
        kinds = [
            (x.dtype, shape_of(x) != (), isinstance(given, Boxed))
            for x, given in zip(terms, call.inputs, strict=True)
        ]
        return call.packed(
            self.handles_of(self.run(call.program, [x.value for x in terms], kinds), inputs)
        )

    def handles_of(self, results: Sequence[Term], inputs: Sequence[Any]) -> list[Any]:
        taken = [x.value.handle for x in inputs if x is not None and not is_known(x)]
        for result in results:
            taken.append(self._finished(result, taken))
        return taken[-len(results) :]

    def _finished(self, x: Term, taken: Sequence[Any]) -> Any:
        """A handle of its own, with the dtype and rank of `x`."""
        shape = shape_of(x)
        if is_known(x) and x.dtype == torch.float4_e2m1fn_x2:
            return self.add_codes(x.value, FORMATS["mxfp4"], (*shape[:-1], x.value.shape[-1] * 2))
        if is_known(x) or (not shape and x.value.rank):
            dtype = held_as(x.dtype)
            if is_known(x):
                handle = self.handle(x, dtype, len(shape))
            else:
                handle = self.add_scalar(self.handle(x, dtype, 1))
            x = Term(self, Wire(handle, dtype, len(shape), shape), x.dtype)
        handle = self.handle(x, self.result_dtype(x.dtype), len(shape))
        is_taken = any(handle is other for other in taken)
        return self.add_layer("identity", [handle], x.dtype) if is_taken else handle

    def _triangle(self, x: Term, diagonal: Term | None, fill: Term | None, upper: bool) -> Term:
        shape, zero = shape_of(x), Term(self, 0, torch.int64)
        dtype = held_as(x.dtype)
        x = Term(self, Wire(self.handle(x, dtype, len(shape)), dtype, len(shape), shape), x.dtype)
        rows, columns = (self.positions(self.size(x, dim)) for dim in (-2, -1))
        return self.triangle(
            x,
            columns - with_trailing(rows, 1),
            zero if diagonal is None else self._diagonal(diagonal),
            upper,
            zero if fill is None else fill,
        )

    def _diagonal(self, diagonal: Term) -> Term:
        if set(shape_of(diagonal)) != {1}:
            return with_trailing(diagonal, 2)
        # One element, whose rank may be above that of the result.
        if is_known(diagonal):
            return self.known(diagonal.value.reshape(()))
        handle = self.add_scalar(self.handle(diagonal, torch.int64, len(shape_of(diagonal))))
        return Term(self, Wire(handle, torch.int64, 0, ()), torch.int64)

    def elementwise(self, op: str, operands: Sequence[Term]) -> Term:
        if op == "add_mul":
            return self.elementwise("mul_add", [*operands[1:], operands[0]])
        if op.startswith("add_"):
            return self.elementwise(op.removeprefix("add_"), [self.elementwise("add", operands)])
        x = operands[0]
        if op in self.activations and x.dtype == torch.float32 and not is_known(x):
            is_safe = op == "relu" or x.value.cast_from == torch.float16
            return self.layer(op, operands, x.dtype) if is_safe else self.wide_gelu(op, x)
        if (
            not (STEPS[op].rule.may_wrap or op == "remainder")
            or x.is_float
            or x.dtype == torch.bool
        ):
            return super().elementwise(op, operands)
        result = self._integer(op, [operand.to(held_as(x.dtype)) for operand in operands], x.dtype)
        if op == "remainder" and x.dtype in NARROW and not is_known(result):
            return Term(self, result.value, x.dtype)  # it fits, so there is nothing to wrap
        return result.to(x.dtype)

    def wide_gelu(self, op: str, x: Term) -> Term:
        """Makes a GELU for all of float32. TensorRT-RTX's halves last, so it may overflow."""
        result = self.layer(op, [x], x.dtype)
        return where(x > _GELU_IS_IDENTITY, x, result)

    def _integer(self, op: str, operands: Sequence[Term], dtype: torch.dtype) -> Term:
        """The operands hold values of `dtype` in int32 or int64, and so does the result."""
        x, y = operands[0], operands[-1]
        if op == "pow":
            return emulations.integer_power(x, y, torch.iinfo(dtype).max.bit_length())
        if op in ("floor_divide", "remainder") and not (y.is_constant and y.value != 0):
            # A zero divisor gives 0, as on CUDA; it could stop the runtime.
            is_zero = y == 0
            return where(is_zero, 0, super().elementwise(op, [x, where(is_zero, 1, y)]))
        return super().elementwise(op, operands)

    def _layer_scale(self, x: Term, scale: Term, zero_point: Term | None) -> Scale | None:
        """The layers take no zero point, and one scale or one for each index of a dimension."""
        shape = shape_of(x)
        if zero_point is not None and (not is_known(zero_point) or known_tensor(zero_point).any()):
            return None
        parameters = [shape_of(p) for p in (scale, zero_point) if p is not None]
        varying = [
            dim
            for dim, size in enumerate(shape_of(scale), len(shape) - len(shape_of(scale)))
            if size != 1
        ]
        fits = shape and 0 not in shape and broadcast(shape, *parameters) == shape
        if not fits or len(varying) > 1 or None in shape_of(scale) or not self.suits_layer(scale):
            return None
        if not varying:
            return Scale(scale, None)
        # TensorRT allows activations only one scale.
        return Scale(scale, varying[0]) if self.is_weights(x) else None

    def dequantize(self, q: Term, scale: Term, zero_point: Term | None) -> Term:
        found = self._layer_scale(q, scale, zero_point) if q.dtype == torch.int8 else None
        if found is None:
            return super().dequantize(q, scale, zero_point)
        shape = shape_of(q)
        handle = self.add_dequantize(self.handle(q, torch.int8, len(shape)), found)
        return Term(self, Wire(handle, torch.float32, len(shape), shape), torch.float32)

    def quantize(
        self,
        x: Term,
        scale: Term,
        zero_point: Term | None,
        dtype: torch.dtype,
        limits: tuple[int, int],
        rounding: str,
    ) -> Term:
        is_standard = (dtype, limits, rounding) == (torch.int8, (-128, 127), "half_even")
        found = self._layer_scale(x, scale, zero_point) if is_standard else None
        if found is None or not self.takes_quantize_layer(x):
            return super().quantize(x, scale, zero_point, dtype, limits, rounding)
        shape = shape_of(x)
        handle = self.add_quantize(self.handle(x, torch.float32, len(shape)), found)
        return Term(self, Wire(handle, dtype, len(shape), shape), dtype)

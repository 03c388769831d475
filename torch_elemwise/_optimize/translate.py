"""Turns one node of an ATen graph into a program, or says why it must stay as it is."""

import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from torch_elemwise._fusion.trace import Trace
from torch_elemwise._ir.program import Program, infer_types, kind_of, parse
from torch_elemwise._ir.rules import differentiate
from torch_elemwise._ir.spellings import Make, look_up
from torch_elemwise._ir.table import OPS, compute_type
from torch_elemwise._ir.terms import Term
from torch_elemwise._runtime import torch_private
from torch_elemwise._runtime.extension import HAS_CUDA

CASTS = ("aten::to", "aten::_to_copy", "aten::type_as")
PER_CHANNEL = tuple(f"quantized_decomposed::{x}_per_channel" for x in ("quantize", "dequantize"))
_PER_TENSOR = tuple(f"quantized_decomposed::{x}_per_tensor" for x in ("quantize", "dequantize"))


class Skip(Exception):
    """The reason why a node is left alone."""


class Translation(NamedTuple):
    program: Program
    inputs: list[Node]


def value_of(node: Any) -> Any:
    return node.meta.get("val") if isinstance(node, Node) else node


def op_name(node: Node) -> str:
    """Such as "aten::add_", or "" for a node that is not an op of the dispatcher."""
    schema = torch_private.schema_of(node.target)
    return schema.name if schema else ""


def named_arguments(node: Node) -> dict[str, Any]:
    names = [argument.name for argument in torch_private.schema_of(node.target).arguments]
    given = dict(zip(names, node.args, strict=False)) | dict(node.kwargs)
    return {"input" if name == "self" else name: value for name, value in given.items()}


def is_pointwise(node: Node) -> bool:
    name = op_name(node)
    namespace, _, base = name.partition("::")
    if not isinstance(value_of(node), Tensor) or name == "aten::clone" or base.endswith("_like"):
        return False
    if name in (*CASTS, *PER_CHANNEL, *_PER_TENSOR) or (namespace == "elemwise" and base in OPS):
        return not (base in OPS and OPS[base].is_triangle)
    if namespace != "aten" or (base in ("min", "max") and "other" not in named_arguments(node)):
        return False
    is_tagged = torch.Tag.pointwise in node.target.tags  # type: ignore[union-attr]
    return is_tagged or look_up(base)[0] is not None or base in _BACKWARD


def check_tensors(node: Node) -> None:
    values = [value_of(x) for x in (node, *node.all_input_nodes)]
    if any(value is None for value in values):
        raise Skip("an operand's dtype is not known")
    for value in (x for x in values if isinstance(x, Tensor)):
        if value.layout != torch.strided or value.is_nested:
            raise Skip("a tensor is not dense")
        if value.device.type != "cpu" and not (value.is_cuda and HAS_CUDA):
            raise Skip(f"this build has no kernels for {value.device.type}")


class _Terms:
    """Lets the table of derivatives write into a trace."""

    def __init__(self, make: Make) -> None:
        self._make = make

    def emit(self, op: str, operands: Sequence[Term], dtype: torch.dtype) -> Any:
        return self._make(op, *[term.value for term in operands])


def _backward(name: str, op: Make, gradient: Any, saved: Any) -> Any:
    """`saved` is the op's operand or its result, whichever ATen and our table both use."""
    target, dtype = _Terms(op), compute_type(gradient.dtype)
    g, x = (Term(target, op("cast", value, dtype=dtype), dtype) for value in (gradient, saved))
    return op("cast", differentiate(name, g, x, x).value, dtype=gradient.dtype)


_BACKWARD: dict[str, Callable[..., Any]] = {
    "threshold_backward": lambda op, g, x, limit: op("where", op("le", x, limit), 0, g),
    "hardtanh_backward": lambda op, g, x, low, high: op(
        "where", op("logical_or", op("le", x, low), op("ge", x, high)), 0, g
    ),
    "gelu_backward": lambda op, g, x, approximate="none": _backward(
        "gelu" if approximate == "none" else "gelu_tanh", op, g, x
    ),
    **{
        f"{name}_backward": lambda op, g, x, name=name: _backward(name, op, g, x)
        for name in ("sigmoid", "tanh", "silu", "hardswish")
    },
}


def _to_float32(number: float) -> float:
    return struct.unpack("f", struct.pack("f", number))[0]


def _per_tensor(trace: Trace, name: str, named: dict[str, Any]) -> Any:
    x, scale, zero_point = named["input"], named["scale"], named["zero_point"]
    is_number = isinstance(scale, (int, float))
    if not is_number and scale.dtype != torch.float32 and name == "quantize":
        raise Skip("its scale is not float32, so the result might differ")
    if name == "dequantize":
        if named.get("out_dtype") not in (None, torch.float32):
            raise Skip("it computes in another dtype than float32")
        return trace.make(name, x, scale, zero_point, dtype=torch.float32)
    if is_number and _to_float32(1 / scale) != _to_float32(1 / _to_float32(scale)):
        raise Skip("its scale is not a float32 number, so the result might differ")
    limits = {key: named[key] for key in ("quant_min", "quant_max")}
    return trace.make(
        name, x, scale, zero_point, dtype=named["dtype"], rounding="half_even", **limits
    )


def _unboxed(node: Node) -> dict[str, Any]:
    """The arguments of one of our ops, with numbers as numbers."""
    named = named_arguments(node)
    weak = named.pop("weak", 0)
    for i, parameter in enumerate(OPS[op_name(node).partition("::")[2]].parameters):
        if weak >> i & 1:
            if op_name(named[parameter.name]) != "aten::scalar_tensor":
                raise Skip("it is ours already")
            named[parameter.name] = named[parameter.name].args[0]
    return named


def _record(trace: Trace, node: Node, named: dict[str, Any]) -> Any:
    name, result = op_name(node), value_of(node)
    namespace, _, base = name.partition("::")
    if namespace == "elemwise":
        return trace.call_ours(base, (), named)
    if name in _PER_TENSOR:
        return _per_tensor(trace, base.partition("_")[0], named)
    if name in CASTS:
        if result.device != value_of(node.args[0]).device:
            raise Skip("it moves data between devices")
        return trace.make("cast", named["input"], dtype=result.dtype)
    if base in _BACKWARD:
        return _BACKWARD[base](trace.make, *named.values())
    spelling, in_place = look_up(base)
    if spelling is None or "out" in named:
        raise Skip("we have no such op")
    value = spelling(trace.make, **named)
    is_narrowed = in_place and value.dtype != result.dtype
    return trace.make("cast", value, dtype=result.dtype) if is_narrowed else value


def translate(node: Node) -> Translation:
    """Of the functional form, for an in-place node. Raises Skip."""
    check_tensors(node)
    trace, sources = Trace(), {}

    def traced(argument: Any) -> Any:
        if not isinstance(argument, Node):
            return argument
        value = trace.argument(value_of(argument))
        sources[trace.atom(value)] = argument
        return value

    named = _unboxed(node) if op_name(node).startswith("elemwise::") else named_arguments(node)
    try:
        result = _record(trace, node, {key: traced(value) for key, value in named.items()})
        if trace.derived:
            raise Skip("it needs work besides the elementwise pass")
        text, inputs = trace.graph.write([str(trace.atom(result))])
        types = infer_types(text, [kind_of(trace.values[name]) for name in inputs])
    except (TypeError, ValueError, RuntimeError) as error:
        raise Skip(str(error).partition("\n")[0].rpartition(": ")[2]) from None
    program = parse(text)
    if types[program.outputs[0]].result != value_of(node).dtype:
        raise Skip("our op would give another dtype")
    return Translation(program, [sources[name] for name in inputs])


def per_channel_call(node: Node) -> tuple[str, tuple[Any, ...], dict[str, Any]]:
    """Our op for a per-channel quantize or dequantize node, and its arguments. Raises Skip."""
    check_tensors(node)
    named = named_arguments(node)
    if value_of(named["scales"]).dtype != torch.float32:
        raise Skip("its scales are not float32, so the result might differ")
    if named["dtype"] not in (torch.int8, torch.uint8, torch.int16, torch.int32):
        raise Skip(f"{named['dtype']} is not supported")
    zero_points = named["zero_points"]
    if zero_points is not None and value_of(zero_points).is_floating_point():
        raise Skip("its zero points are floats")
    operands = (named["input"], named["scales"], zero_points, value_of(node).dtype)
    keys = ("axis", "quant_min", "quant_max") if op_name(node) == PER_CHANNEL[0] else ("axis",)
    return (
        op_name(node).partition("::")[2].partition("_")[0],
        operands,
        {key: named[key] for key in keys},
    )

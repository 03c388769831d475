"""Turns one node of an ATen graph into a program, or says why it must stay as it is.

The graph's author never chose our rules, so a node is translated only where it keeps PyTorch's.
"""

import functools
import operator
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from torch_elemwise._fusion.checks import sample
from torch_elemwise._ir.program import Boxed, Program, infer_types, kind_of
from torch_elemwise._ir.table import NARROW_INTEGERS, OPS, compute_type
from torch_elemwise._ops.calls import PROGRAM_SCHEMA, ProgramCall, read_call
from torch_elemwise._optimize.autocast import depends_on_autocast, is_half, is_widened
from torch_elemwise._optimize.nodes import CASTS, named_arguments, op_name, value_of
from torch_elemwise._runtime import torch_private
from torch_elemwise._runtime.extension import HAS_CUDA
from torch_elemwise._spellings.pointwise import SPELLINGS, look_up
from torch_elemwise._spellings.pointwise.losses import MEAN
from torch_elemwise._spellings.speller import Speller, Value, is_tensor

PER_CHANNEL = tuple(f"quantized_decomposed::{x}_per_channel" for x in ("quantize", "dequantize"))
PER_TENSOR = tuple(f"quantized_decomposed::{x}_per_tensor" for x in ("quantize", "dequantize"))
_FMA = "prims::fma"  # Dynamo writes addcmul_ and its kin with this
# They have spellings, for te.fuse, but in a graph they save no pass.
_WITHOUT_ARITHMETIC = {"clone", "contiguous", "copy", "cpu", "detach", "fill", "positive", "zero"}
_WITHOUT_ARITHMETIC |= {"conj", "conj_physical", "_conj_physical", "resolve_conj", "resolve_neg"}


class Skip(Exception):
    """The reason why a node is left alone."""


class Translation(NamedTuple):
    program: Program
    inputs: list[Node]


def is_pointwise(node: Node) -> bool:
    name = op_name(node)
    namespace, _, base = name.partition("::")
    if (
        not isinstance(value_of(node), Tensor)
        or base.removesuffix("_") in _WITHOUT_ARITHMETIC
        or base.endswith("_like")
    ):
        return False
    if namespace == "elemwise":
        return base in OPS and not OPS[base].is_triangle
    if name in (*CASTS, *PER_CHANNEL, *PER_TENSOR, _FMA):
        return True
    if namespace != "aten" or (base in ("min", "max") and "other" not in named_arguments(node)):
        return False
    is_tagged = torch.Tag.pointwise in node.target.tags  # type: ignore[union-attr]
    return is_tagged or look_up(base)[0] is not None


def is_program(node: Node) -> bool:
    return op_name(node) == f"elemwise::{PROGRAM_SCHEMA}"


def is_result_of_a_program(node: Any) -> bool:
    return node.target is operator.getitem and is_program(node.args[0])


def check_tensors(node: Node) -> None:
    values = [value_of(x) for x in (node, *node.all_input_nodes)]
    if any(value is None for value in values):
        raise Skip("an operand's dtype is not known")
    for value in (x for x in values if isinstance(x, Tensor)):
        if value.layout != torch.strided or value.is_nested:
            raise Skip("a tensor is not dense")
        if value.device.type != "cpu" and not (value.is_cuda and HAS_CUDA):
            raise Skip(f"this build has no kernels for {value.device.type}")


def _to_float32(number: float) -> float:
    return struct.unpack("f", struct.pack("f", number))[0]


def _per_tensor(op: Speller, name: str, named: dict[str, Any]) -> Any:
    x, scale, zero_point = named["input"], named["scale"], named["zero_point"]
    is_number = isinstance(scale, (int, float))
    if not is_number and scale.dtype != torch.float32 and name == "quantize":
        raise Skip("its scale is not float32, so the result might differ")
    if name == "dequantize":
        if named.get("out_dtype") not in (None, torch.float32):
            raise Skip("it computes in another dtype than float32")
        return op(name, x, scale, zero_point, dtype=torch.float32)
    if is_number and _to_float32(1 / scale) != _to_float32(1 / _to_float32(scale)):
        raise Skip("its scale is not a float32 number, so the result might differ")
    limits = {key: named[key] for key in ("quant_min", "quant_max")}
    return op(name, x, scale, zero_point, dtype=named["dtype"], rounding="half_even", **limits)


def _is_clamped_to(node: Any, dtype: torch.dtype) -> bool:
    if (
        op_name(node) in ("aten::view", "aten::reshape")
        and len(node.users) == len(node.args[0].users) == 1
    ):
        node = node.args[0]
    if op_name(node) != "aten::clamp":
        return False
    bounds, limits = [named_arguments(node).get(x) for x in ("min", "max")], torch.iinfo(dtype)
    is_exact = dtype.itemsize == 1 or value_of(node).dtype.itemsize > 2  # a half rounds its bounds
    return is_exact and all(
        isinstance(x, (int, float)) and limits.min <= x <= limits.max for x in bounds
    )


def _cast(op: Speller, node: Node, x: Value) -> Value:
    named, dtype = named_arguments(node), value_of(node).dtype
    if value_of(node).device != value_of(node.args[0]).device:
        raise Skip("it moves data between devices")
    if named.get("memory_format") not in (None, torch.preserve_format):
        raise Skip("it chooses a memory format")
    other: Any = named.get("other")
    is_computed = other is not None and other.op == "call_function"
    if op.may_be_autocast and is_computed and op_name(other) not in CASTS[:2]:
        raise Skip("it follows a dtype that autocast may change")
    # What cannot wrap is exported with fewer layers.
    stays_inside = dtype in NARROW_INTEGERS and _is_clamped_to(node.args[0], dtype)
    return (op.ours if stays_inside else op)("cast", x, dtype=dtype)


@functools.lru_cache(maxsize=1024)
def _objection(op: Any, arguments: tuple[tuple[str, type, Any], ...]) -> str | None:
    """Has PyTorch run an op on tiny tensors, each given as its dtype and rank."""
    with torch_private.unobserved():
        given = {name: sample(*x) if kind is Tensor else x for name, kind, x in arguments}
        try:
            op(**given)
        except (RuntimeError, ValueError) as error:
            return str(error).partition("\n")[0]
    return None


def _check_numbers(node: Node) -> None:
    """Leaves a node alone if PyTorch may refuse one of its numbers. Tracing does not show that."""
    names = [argument.name for argument in torch_private.schema_of(node.target).arguments]
    given = dict(zip(names, map(value_of, node.args), strict=False))
    given |= {name: value_of(x) for name, x in node.kwargs.items() if name != "device"}
    if not any(type(x) in (int, float, torch.SymInt, torch.SymFloat) for x in given.values()):
        return
    arguments: list[Any] = []
    for name, x in given.items():
        # A size that varies is tried with a large value.
        x = 2**31 - 1 if isinstance(x, torch.SymInt) else x
        x = 1.0 if isinstance(x, torch.SymFloat) else x
        arguments.append(
            (name, Tensor, (x.dtype, x.dim())) if isinstance(x, Tensor) else (name, type(x), x)
        )
    if objection := _objection(node.target, tuple(arguments)):
        raise Skip(f"PyTorch may refuse it: {objection}")


def _ours(op: Speller, node: Any, operand: Callable[[Any], Any]) -> Value:
    node, output = node.args if is_result_of_a_program(node) else (node, 0)
    call = read_call(op_name(node).partition("::")[2], node.args, node.kwargs)
    assert isinstance(call, ProgramCall)
    boxes = [x.tensor for x in call.inputs if isinstance(x, Boxed)]
    if call.axis is not None or any(op_name(x) != "aten::scalar_tensor" for x in boxes):
        raise Skip("it is ours already")
    inputs = [operand(x.tensor.args[0] if isinstance(x, Boxed) else x) for x in call.inputs]
    return op.inline(call.program, inputs)[output]


def _share_of_each(op: Speller, gradient: Value, result: Tensor) -> Value:
    """From the gradient of a loss's mean."""
    if not isinstance(result.numel(), int):
        raise Skip("the gradient of a mean depends on the number of elements")
    return op("div", op("cast", gradient, dtype=compute_type(gradient.dtype)), result.numel())


def _spell(op: Speller, node: Node, operand: Callable[[Any], Any]) -> Value:
    name, result = op_name(node), value_of(node)
    namespace, _, base = name.partition("::")
    if namespace == "elemwise" or is_result_of_a_program(node):
        return _ours(op, node, operand)
    named = {key: operand(value) for key, value in named_arguments(node).items()}
    if name in PER_TENSOR:
        return _per_tensor(op, base.partition("_")[0], named)
    if name in CASTS:
        return _cast(op, node, named["input"])
    if name == _FMA and result.is_floating_point():
        return op("mul_add", *named.values())
    if base.endswith("_backward") and "target" in named and named.get("reduction", MEAN) == MEAN:
        named |= {"grad_output": _share_of_each(op, named["grad_output"], result), "reduction": 0}
    spelling, in_place = look_up(base)
    if spelling is None or "out" in named:
        raise Skip("we have no such op")
    if op.may_be_autocast and depends_on_autocast(node):
        raise Skip("autocast would change its dtype")
    if is_widened(node) and result.dtype == torch.float32:
        named = {
            k: op("cast", x, dtype=result.dtype)
            if is_tensor(x) and (op.may_be_autocast or is_half(x.dtype))
            else x
            for k, x in named.items()
        }
    value = spelling(op, **named)
    _check_numbers(node)
    # Without an update, one op on the target and numbers already has its dtype and strides.
    may_change = op.may_be_autocast and result.is_floating_point()
    keeps_dtype = not may_change or len(node.all_input_nodes) == 1
    is_plain = len(op.graph.steps) == 1 and value.dtype == result.dtype and keeps_dtype
    return op.updated(named["input"], value) if in_place and not is_plain else value


def translate(node: Node, has_fixed_dtypes: bool) -> Translation:
    """Of the functional form, for an in-place node. Raises Skip.

    Without `has_fixed_dtypes`, the program also serves when autocast changes its operands' dtypes.
    """
    check_tensors(node)
    speller, sources = Speller(), {}
    speller.expected, speller.may_be_autocast = value_of(node).dtype, not has_fixed_dtypes
    speller.is_on_cpu = value_of(node).device.type == "cpu"

    def operand(argument: Any) -> Any:
        if not isinstance(argument, Node):
            return argument
        value = speller.input(kind_of(value_of(argument)))
        sources[value.name] = argument
        return value

    try:
        result = _spell(speller, node, operand)
        program, inputs = speller.graph.write([result.name])
        infer_types(
            program, [kind_of(value_of(sources[name])) for name in inputs]
        )  # checks numbers
    except (TypeError, ValueError, RuntimeError) as error:
        raise Skip(str(error).partition("\n")[0].rpartition(": ")[2]) from None
    if result.dtype != value_of(node).dtype:
        raise Skip("our op would give another dtype")
    return Translation(program, [sources[name] for name in inputs])


def translate_copy(node: Node) -> Translation:
    """Of copy or copy_, which only a run takes. Raises Skip."""
    check_tensors(node)
    target, source = (value_of(x) for x in node.args[:2])
    if not isinstance(source, Tensor):
        raise Skip("it copies a number")
    if source.device != target.device:
        raise Skip("it moves data between devices")
    speller = Speller()
    operands = {speller.input(kind_of(value_of(x))): x for x in node.args[:2]}
    program, names = speller.graph.write([SPELLINGS["copy"](speller, *operands).name])
    sources: dict[str, Any] = {value.name: x for value, x in operands.items()}
    return Translation(program, [sources[name] for name in names])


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

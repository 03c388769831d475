"""The way from a public function to its kernel."""

import numbers
import sys
import threading
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import handle_torch_function

from torch_elemwise._ir.program import Boxed, Step, unboxed
from torch_elemwise._ir.stages import Stage
from torch_elemwise._ir.table import OPS, REDUCTIONS, STEPS
from torch_elemwise._runtime import torch_private, torch_tracing
from torch_elemwise._runtime.extension import _C

_call_directly = _C.call
_call_fused_directly = _C.call_fused
_OPTION_TYPES: dict[str, tuple[type, ...]] = {
    "ScalarType": (torch.dtype,),
    "bool": (bool,),
    "int": (int, numbers.Integral),
    "str": (str,),
}
SYMBOLIC_NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool)

# Each op's packet, and the names of its keyword-only parameters.
_PACKETS = {
    name: (getattr(torch.ops.elemwise, name), [x.name for x in op.parameters if x.keyword_only])
    for name, op in OPS.items()
}


class _Recording(threading.local):
    trace: Any = None  # of the fused function that this thread is running


recording = _Recording()


def _is_recorded(values: Sequence[Any]) -> bool:
    """Whether a tracer wants the call as it was written, with its numbers unboxed."""
    if recording.trace is not None and torch_tracing.function_mode_is_on():
        return True
    # As torch.fx does, it may have put its own object in an argument's place.
    return any(not isinstance(x, Tensor) and hasattr(type(x), "__torch_function__") for x in values)


def call(name: str, out: Tensor | None, *arguments: object) -> Tensor:
    """Run an op on all of its arguments, given in the order of its schema."""
    if is_dynamo_compiling():
        # Dynamo records the call as it is. Numbers are boxed later, once symbolic ones show.
        positional, keywords = _arrange(name, arguments)
        result = getattr(torch.ops.elemwise, name)(*positional, **keywords)
        return result if out is None else _copied(name, result, out)
    result = _call_directly(name, out, arguments)
    return _call_observed(name, out, arguments) if result is NotImplemented else result


def _call_observed(name: str, out: Tensor | None, arguments: tuple[object, ...]) -> Tensor:
    trace = recording.trace
    if trace is not None and out is None and torch_tracing.function_mode_is_on():
        # The general way to the trace's mode takes several times as long as the op would.
        packet, names = _PACKETS[name]
        count = len(arguments) - len(names)
        named = dict(zip(names, arguments[count:], strict=True)) if names else None
        if (result := trace.known_step(packet, arguments[:count], named)) is not None:
            return result
    return call_through_dispatcher(name, out, arguments)


def call_fused(inputs: tuple[Any, ...], program: str) -> Sequence[Tensor]:
    """Run a fused program on tensors and numbers, which may be boxed."""
    if not is_dynamo_compiling():
        results = _call_fused_directly(inputs, program, 0)
        if results is not NotImplemented:
            return results
    return fused([unboxed(value) for value in inputs], program, weak=_boxed_among(inputs))


def fused(inputs: Sequence[Any], program: str, *, weak: int = 0) -> list[Tensor]:
    """What ``torch.ops.elemwise.fused(...)`` calls."""
    if not isinstance(inputs, (list, tuple)):
        raise TypeError(f"elemwise.fused: inputs must be a list, not {type(inputs).__name__}")
    packet = torch.ops.elemwise.fused
    if is_dynamo_compiling():
        return packet(list(inputs), program, weak=weak)
    results = _call_fused_directly(tuple(inputs), program, weak)
    if results is not NotImplemented:
        return list(results)
    if _is_recorded(inputs):
        return handle_torch_function(packet, inputs, list(inputs), program, weak=weak)
    tensors = [_as_tensor("fused", f"x{i}", value) for i, value in enumerate(inputs)]
    weak |= sum(1 << i for i, value in enumerate(inputs) if not isinstance(value, Tensor))
    return packet.default(tensors, program, weak=weak)


def _boxed_among(values: Sequence[Any]) -> int:
    return sum([1 << i for i, value in enumerate(values) if isinstance(value, Boxed)])


def run_stages(stages: Sequence[Stage], values: MutableMapping[str, Any]) -> None:
    """Adds each stage's outputs to `values`."""
    for program, inputs, outputs in stages:
        results = call_fused(tuple([values[name] for name in inputs]), program.text)
        values.update(zip(outputs, results, strict=True))


def run_step(step: Step, values: Mapping[str, Any]) -> Tensor:
    """Runs a step that needs no promotion as a single op. Any clamp becomes the public one."""
    operands: list[Any] = [values[x] if isinstance(x, str) else x for x in step.operands]
    if step.op == "detach":
        return operands[0].detach()
    if step.op == "with_slopes" or STEPS[step.op].family == "check":  # a forward pass has checked
        return operands[0]
    if step.op not in OPS and not step.op.startswith("clamp"):  # PyTorch has these by their names
        tensors = [x if isinstance(x, Tensor) else torch.tensor(unboxed(x)) for x in operands]
        function = getattr(torch, step.op)
        return function(*tensors, -1, True) if step.op in REDUCTIONS else function(*tensors)
    op = OPS["clamp" if step.op.startswith("clamp") else step.op]
    options = [step.options.get(x.name, x.default) for x in op.parameters[op.arity :]]
    return call_through_dispatcher(op.name, None, [*operands, *options])


@torch_tracing.constant_under_dynamo
def _keywords_of(name: str) -> str:
    # As one constant, because Dynamo would check each part of the table at every call.
    return " ".join(_PACKETS[name][1])


def _arrange(name: str, arguments: Sequence[Any]) -> tuple[Sequence[Any], dict[str, Any]]:
    keywords = _keywords_of(name).split()
    count = len(arguments) - len(keywords)
    return arguments[:count], dict(zip(keywords, arguments[count:], strict=True))


def call_through_dispatcher(name: str, out: Tensor | None, arguments: Sequence[Any]) -> Tensor:
    weak, arguments = _boxed_among(arguments), [unboxed(value) for value in arguments]
    if _is_recorded((*arguments, out)):
        positional, keywords = _arrange(name, arguments)
        keywords |= {} if out is None else {"out": out}
        packet = getattr(torch.ops.elemwise, name)
        return handle_torch_function(packet, (*arguments, out), *positional, **keywords)

    checked, position = [], 0
    for parameter, value in zip(OPS[name].parameters, arguments, strict=True):
        kind = parameter.type.rstrip("?")
        if value is None and kind != parameter.type:
            pass
        elif kind != "Tensor":
            _check_option(name, parameter.name, kind, value)
        else:
            weak |= 0 if isinstance(value, Tensor) else 1 << position
            value = _as_tensor(name, parameter.name, value)
        position += kind == "Tensor"
        checked.append(value)
    positional, keywords = _arrange(name, checked)
    if weak:
        keywords["weak"] = weak

    if out is not None:
        if not isinstance(out, Tensor):
            raise TypeError(f"elemwise.{name}: out must be a tensor, not {type(out).__name__}")
        tensors = [x for x in (_as_tensor(name, "out", out), *checked) if isinstance(x, Tensor)]
        is_plain = all(type(x) in (Tensor, torch.nn.Parameter) for x in tensors)
        if is_plain and not torch_private.transforms_are_active():
            getattr(torch.ops.elemwise, f"_{name}_out").default(out, *positional, **keywords)
            return out
    result = getattr(torch.ops.elemwise, name).default(*positional, **keywords)
    return result if out is None else _copied(name, result, out)


def _copied(name: str, result: Tensor, out: Tensor) -> Tensor:
    """`out=` for compilers, transforms and tensor subclasses, which all know copy_."""
    if out.shape != result.shape or out.dtype != result.dtype:
        raise RuntimeError(
            f"elemwise.{name}: out has shape {list(out.shape)} and dtype {out.dtype}, but the "
            f"result has shape {list(result.shape)} and dtype {result.dtype}"
        )
    if torch.is_grad_enabled() and (result.requires_grad or out.requires_grad):
        raise RuntimeError(
            f"elemwise.{name}: functions with out=... arguments don't support automatic "
            "differentiation, but one of the arguments requires grad"
        )
    if not is_dynamo_compiling() and any(map(torch_private.has_tangent, (result, out))):
        raise RuntimeError(
            f"elemwise.{name}: functions with out=... arguments don't support automatic "
            "differentiation, but one of the arguments has a tangent"
        )
    out.copy_(result)
    return out


def _check_option(op: str, parameter: str, kind: str, value: object) -> None:
    # The dispatcher would raise RuntimeError, and take any integer for a dtype.
    expected = _OPTION_TYPES[kind]
    if not isinstance(value, expected):
        given = f"{type(value).__module__}.{type(value).__name__}".removeprefix("builtins.")
        raise TypeError(f"elemwise.{op}: {parameter} must be {expected[0].__name__}, not {given}")


def is_number(value: object) -> bool:
    if isinstance(value, (int, float, numbers.Real, *SYMBOLIC_NUMBERS)):
        return True
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(value, numpy.bool_)


def as_number(op: str, parameter: str, value: Any) -> Any:
    """A Python or symbolic number that a tensor can hold."""
    if not is_number(value):
        if isinstance(value, numbers.Complex):
            raise NotImplementedError(
                f"elemwise.{op}: {parameter} is the complex number {value}, which is not supported"
            )
        raise TypeError(
            f"elemwise.{op}: {parameter} must be a tensor or a number, not {type(value).__name__}"
        )
    if isinstance(value, (bool, *SYMBOLIC_NUMBERS)):
        return value
    if not isinstance(value, numbers.Integral):
        return float(value) if isinstance(value, numbers.Real) else bool(value)
    value = int(value)
    if not -(2**63) <= value < 2**64:
        raise OverflowError(
            f"elemwise.{op}: {parameter} is an integer of {value.bit_length()} bits, "
            "which neither int64 nor uint64 holds"
        )
    return value


def _as_tensor(op: str, parameter: str, value: Any) -> Tensor:
    """A tensor as it is, or a number as a 0-dim CPU tensor that holds it exactly."""
    if isinstance(value, Tensor):
        # A jagged tensor would otherwise take the call over, and not say why it fails.
        if value.is_nested:
            raise NotImplementedError(
                f"elemwise.{op}: {parameter} is a nested tensor, which is not supported"
            )
        return value
    value = as_number(op, parameter, value)
    if isinstance(value, torch.SymFloat):
        # The one form that torch.compile keeps as a run-time value.
        return torch.ones((), dtype=torch.float64, device="cpu").mul(value)
    if isinstance(value, (bool, torch.SymBool)):
        dtype = torch.bool
    elif isinstance(value, float):
        dtype = torch.float64
    else:
        dtype = torch.uint64 if isinstance(value, int) and value >= 2**63 else torch.int64
    return torch.scalar_tensor(value, dtype=dtype, device="cpu")

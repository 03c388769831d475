"""The way from a public function to its kernel."""

import numbers
import sys
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torch_elemwise._extension import _C
from torch_elemwise._table import OPS

_call_directly = _C.call
_OPTION_TYPES: dict[str, tuple[type, ...]] = {
    "ScalarType": (torch.dtype,),
    "bool": (bool,),
    "int": (int, numbers.Integral),
    "str": (str,),
}


def call(name: str, out: Tensor | None, *arguments: object) -> Tensor:
    """Run an op on all of its arguments, given in the order of its schema."""
    if not is_dynamo_compiling():
        result: Tensor = _call_directly(name, out, arguments)
        if result is not NotImplemented:
            return result
    return _call_through_dispatcher(name, out, arguments)


def _call_through_dispatcher(name: str, out: Tensor | None, arguments: tuple[Any, ...]) -> Tensor:
    positional: list[object] = []
    keywords: dict[str, object] = {}
    weak, position = 0, 0
    for parameter, value in zip(OPS[name].parameters, arguments, strict=True):
        kind = parameter.type.rstrip("?")
        if value is None and kind != parameter.type:
            pass
        elif kind != "Tensor":
            _check_option(name, parameter.name, kind, value)
        elif isinstance(value, Tensor):
            _refuse_nested(name, parameter.name, value)
        else:
            value = _box(name, parameter.name, value)
            weak |= 1 << position
        position += kind == "Tensor"
        if parameter.keyword_only:
            keywords[parameter.name] = value
        else:
            positional.append(value)
    if weak:
        keywords["weak"] = weak

    if out is None:
        result: Tensor = getattr(torch.ops.elemwise, name).default(*positional, **keywords)
        return result
    if not isinstance(out, Tensor):
        raise TypeError(f"elemwise.{name}: out must be a tensor, not {type(out).__name__}")
    _refuse_nested(name, "out", out)
    getattr(torch.ops.elemwise, f"_{name}_out").default(out, *positional, **keywords)
    return out


def _check_option(op: str, parameter: str, kind: str, value: object) -> None:
    # The dispatcher would raise RuntimeError, and take any integer for a dtype.
    expected = _OPTION_TYPES[kind]
    if not isinstance(value, expected):
        raise TypeError(
            f"elemwise.{op}: {parameter} must be {expected[0].__name__}, not {type(value).__name__}"
        )


def _refuse_nested(op: str, parameter: str, tensor: Tensor) -> None:
    # A jagged tensor would otherwise take the call over, and not say why it fails.
    if tensor.is_nested:
        raise NotImplementedError(
            f"elemwise.{op}: {parameter} is a nested tensor, which is not supported"
        )


def _box(op: str, parameter: str, value: Any) -> Tensor:
    """A number as a 0-dim CPU tensor that holds it exactly."""
    numpy = sys.modules.get("numpy")
    if numpy is not None and isinstance(value, numpy.bool_):
        value = bool(value)
    if isinstance(value, (bool, torch.SymBool)):
        dtype = torch.bool
    elif isinstance(value, torch.SymInt):
        dtype = torch.int64
    elif isinstance(value, torch.SymFloat):
        dtype = torch.float64
    elif isinstance(value, numbers.Integral):
        value = int(value)
        if not -(2**63) <= value < 2**64:
            raise OverflowError(
                f"elemwise.{op}: {parameter} is an integer of {value.bit_length()} bits, "
                "which neither int64 nor uint64 holds"
            )
        dtype = torch.int64 if value < 2**63 else torch.uint64
    elif isinstance(value, numbers.Real):
        value, dtype = float(value), torch.float64
    elif isinstance(value, numbers.Complex):
        raise NotImplementedError(
            f"elemwise.{op}: {parameter} is the complex number {value}, which is not supported"
        )
    else:
        raise TypeError(
            f"elemwise.{op}: {parameter} must be a tensor or a number, not {type(value).__name__}"
        )
    return torch.scalar_tensor(value, dtype=dtype, device="cpu")

"""What a fused function is handed in place of its tensors and numbers."""

import operator
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from torch_elemwise._ir.spellings import OPERATORS, look_up
from torch_elemwise._ops.dispatch import is_number


def refuse(what: str, cause: str = "it is not among the elementwise ops") -> NoReturn:
    raise NotImplementedError(f"te.fuse cannot fuse {what}: {cause}")


class Traced:
    def __init__(self, trace: Any, name: str) -> None:
        self._trace = trace
        self._name = name

    def __repr__(self) -> str:
        return f"<traced value {self._name}>"

    def __pos__(self) -> "Traced":
        return self

    def __hash__(self) -> int:
        return id(self)

    @classmethod
    def __torch_function__(cls, *_: object) -> NoReturn:
        # While a trace runs, its mode takes every call first.
        raise RuntimeError("te.fuse: a traced value was used after its function had returned")

    def __bool__(self) -> NoReturn:
        raise RuntimeError(
            "te.fuse cannot branch on a traced value, which is known only at run time. Use where(),"
            " or let the function capture the flag instead of taking it as an argument"
        )

    def __float__(self) -> NoReturn:
        raise RuntimeError(
            "te.fuse cannot turn a traced value into a Python number, since it is known only at run"
            " time. Use operators such as ** 0.5 in place of math's functions"
        )

    __int__ = __index__ = __float__


class TracedTensor(Traced):
    @property
    def dtype(self) -> torch.dtype:
        return self._trace.dtype_of(self._name)

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point

    def where(self, condition: Any, other: Any) -> Any:
        return self._trace.call_torch("where", (condition, self, other), {})

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_") or not hasattr(torch.Tensor, name):
            raise AttributeError(f"a tensor has no attribute {name!r}")
        if look_up(name)[0] is None:
            if not callable(getattr(torch.Tensor, name)):
                refuse(f"Tensor.{name}", "one program serves every shape and device")
            refuse(f"Tensor.{name}")
        return lambda *args, **kwargs: self._trace.call_torch(name, (self, *args), kwargs)


class TracedNumber(Traced):
    """Operators between numbers stay Python's, and run before each call."""


def _tensor_operator(name: str) -> Callable[..., Any]:
    return lambda self, *others: self._trace.call_torch(name, (self, *others), {})


def _number_operator(name: str, function: Callable[..., Any], reflected: bool) -> Any:
    def method(self: TracedNumber, *others: Any) -> Any:
        if all(isinstance(other, TracedNumber) or is_number(other) for other in others):
            return self._trace.derive_number(
                function, (*others, self) if reflected else (self, *others)
            )
        return self._trace.call_torch(name, (self, *others), {})

    return method


for _base in (*OPERATORS, "gt", "ge", "lt", "le", "eq", "ne", "neg", "abs", "invert"):
    if _base == "div":
        continue
    _function = getattr(operator, f"__{_base}__")
    for _prefix in ("", "r", "i") if _base in OPERATORS else ("",):
        _name = f"__{_prefix}{_base}__"
        setattr(TracedTensor, _name, _tensor_operator(_name))
        if _prefix != "i":
            setattr(TracedNumber, _name, _number_operator(_name, _function, _prefix == "r"))
for _base in ("getitem", "setitem", "len", "iter", "matmul", "rmatmul", "lshift", "rshift"):
    setattr(TracedTensor, f"__{_base}__", _tensor_operator(f"__{_base}__"))

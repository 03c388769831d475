"""Finds what a function reads besides its arguments, so that each call can read it afresh.

The survey starts from the function and follows closures, globals, defaults, short containers, and
those attributes whose names occur in the code that it meets.
"""

import inspect
import operator
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torch_elemwise._ops.dispatch import SYMBOLIC_NUMBERS, is_number

_MAX_PLACES = 512
_MAX_ITEMS = 64
_SEQUENCES = (tuple, list, nn.Sequential, nn.ModuleList, nn.ParameterList)
_MAPPINGS = (dict, nn.ModuleDict, nn.ParameterDict)
_CONSTANTS = (str, type(None), torch.dtype, type, types.FunctionType, types.BuiltinFunctionType)
# Through these, calling an object reaches code or data that no name in the caller leads to.
_CALL_ATTRIBUTES = {"forward", "__call__", "__wrapped__", "__self__", "__func__"}
_CALL_ATTRIBUTES |= {"func", "args", "keywords"}
_LIBRARIES = {"torch", "torch_elemwise", "numpy", *sys.stdlib_module_names} - {"__main__"}
_MISSING = object()


class Place(NamedTuple):
    """`read(values[parent], key)`, or `read(holder, key)` for a place with no parent."""

    parent: int | None
    holder: Any
    read: Callable[[Any, Any], Any]
    key: Any


def is_constant(value: Any) -> bool:
    return isinstance(value, _CONSTANTS) or (
        is_number(value) and not isinstance(value, SYMBOLIC_NUMBERS)
    )


def fingerprint(value: Any) -> Any:
    """What a trace may have taken from a value. If this changes, so may the program."""
    if isinstance(value, Tensor):
        return value.dtype
    if is_constant(value):
        return (type(value), value or str(value))  # as text, -0.0 differs from 0.0
    return (type(value), len(value) if isinstance(value, _SEQUENCES + _MAPPINGS) else None)


def read_places(places: Sequence[Place], roots: Sequence[Any]) -> list[Any]:
    """The roots, and then the value at each place."""
    values = [*roots]
    for parent, holder, read, key in places:
        try:
            values.append(read(holder if parent is None else values[parent], key))
        except (AttributeError, LookupError, TypeError, ValueError):
            values.append(_MISSING)
    return values


def _is_library(module: str | None) -> bool:
    # Layers such as nn.Hardtanh and nn.PReLU read their own attributes.
    is_layer = module and module.startswith("torch.nn.modules") and not module.endswith(".module")
    return (module or "").partition(".")[0] in _LIBRARIES and not is_layer


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


class _Survey:
    def __init__(self, function: Any, roots: Sequence[Any], names: set[str]) -> None:
        self.places: list[Place] = []
        self.names = set(names)
        self._values = [*roots]
        self._seen: set[int] = set()
        self._enter(function, None)
        for position, root in enumerate(roots):
            self._enter(root, position)

    def _add(self, parent: int | None, holder: Any, read: Callable[..., Any], key: Any) -> None:
        place = Place(parent, holder if parent is None else None, read, key)
        value = read_places([Place(None, holder, read, key)], ())[0]
        if isinstance(value, types.ModuleType) and _is_library(value.__name__):
            return
        if value is not _MISSING and len(self.places) < _MAX_PLACES:
            self.places.append(place)
            self._values.append(value)
            self._enter(value, len(self._values) - 1)

    def _enter(self, value: Any, position: int | None) -> None:
        if id(value) in self._seen or isinstance(value, (Tensor, torch.fx.Proxy, str, type)):
            return
        self._seen.add(id(value))
        if isinstance(value, types.FunctionType):
            self._enter_function(value)
        elif isinstance(value, _SEQUENCES + _MAPPINGS):
            keys = value.keys() if isinstance(value, _MAPPINGS) else range(len(value))
            for key in keys if len(value) <= _MAX_ITEMS else ():
                self._add(position, value, operator.getitem, key)
            self.names.update(getattr(value, "_fields", ()))
        elif not isinstance(value, _CONSTANTS) and not is_number(value):
            self._enter_object(value, position)

    def _enter_function(self, function: types.FunctionType) -> None:
        if _is_library(function.__module__):
            return
        names = dict.fromkeys(_names_in(function.__code__))
        self.names.update(names)
        for cell in function.__closure__ or ():
            self._add(None, cell, getattr, "cell_contents")
        for name in names:
            self._add(None, function.__globals__, operator.getitem, name)
        for default in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            self._enter(default, None)

    def _enter_object(self, value: Any, position: int | None) -> None:
        for name in sorted(self.names):
            found = inspect.getattr_static(value, name, _MISSING)
            if isinstance(found, property):
                self._enter(found.fget, None)
            elif isinstance(found, types.FunctionType) and found is getattr(type(value), name, 0):
                self._enter(found, None)  # a method
            elif inspect.ismemberdescriptor(found) or not hasattr(type(found), "__get__"):
                # A module keeps its parameters, buffers and children behind __getattr__.
                if found is not _MISSING or isinstance(value, nn.Module):
                    self._add(position, value, getattr, name)
            elif name in getattr(value, "__dict__", ()):
                self._add(position, value, getattr, name)


def survey(function: Any, roots: Sequence[Any]) -> list[Place]:
    """`roots` are the arguments that are neither tensors nor numbers."""
    names: set[str] = _CALL_ATTRIBUTES
    while True:
        found = _Survey(function, roots, names)
        if found.names == names:
            return found.places
        names = found.names

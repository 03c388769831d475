"""Numbers that record what is done with them, so that a kept trace can serve other values.

Only a function that purity.py has proved gets these, and so none can leave the function.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple


class Derived(NamedTuple):
    """A value that Python computes from earlier ones before each call."""

    position: int
    function: Callable[..., Any]
    operands: Sequence[int]
    type: type


class Values:
    """The arguments, then the watched values, and then constants and what is derived from those."""

    def __init__(self, given: Sequence[Any]) -> None:
        self.given, self.now = tuple(given), list(given)
        self.derived: list[Derived] = []
        # The positions of the values that have chosen the program, each with the value it had.
        self.pinned: list[tuple[int, Any]] = []

    def constant(self, value: Any) -> int:
        self.now.append(value)
        return len(self.now) - 1

    def derive(self, function: Callable[..., Any], *operands: int) -> int:
        self.now.append(function(*[self.now[i] for i in operands]))
        self.derived.append(Derived(len(self.now) - 1, function, operands, type(self.now[-1])))
        return len(self.now) - 1

    def pin(self, position: int) -> Any:
        value = self.now[position]
        # As text, since -0.0 equals 0.0 and NaN equals nothing.
        position = self.derive(repr, position) if isinstance(value, float) else position
        self.pinned.append((position, self.now[position]))
        return value


class Symbol:
    """An int or a float. It is no subclass, or C code could read it without our knowing."""

    def __init__(self, values: Values, position: int) -> None:
        self.values, self.position = values, position
        self.value = values.now[position]

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.value)

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> Any:
        # Having this gets a symbol through PyTorch's argument parser, to the trace's mode.
        return NotImplemented

    def apply(self, function: Callable[..., Any], *operands: Any) -> Any:
        if not all(isinstance(x, (int, float)) for x in operands):
            return NotImplemented
        values = self.values
        positions = [x.position if type(x) is Symbol else values.constant(x) for x in operands]
        position = values.derive(function, *positions)
        is_number = type(values.now[position]) in (int, float)
        return Symbol(values, position) if is_number else values.pin(position)

    def __bool__(self) -> bool:
        return self.apply(bool, self)

    def __index__(self) -> int:
        return operator.index(self.values.pin(self.position))


def _define(name: str, function: Callable[..., Any], is_reflected: bool = False) -> None:
    def method(self: Symbol, *others: Any) -> Any:
        return self.apply(function, *((*others, self) if is_reflected else (self, *others)))

    setattr(Symbol, name, method)


def _define_pinning(name: str, function: Callable[..., Any]) -> None:
    setattr(Symbol, name, lambda self, *others: function(self.values.pin(self.position), *others))


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    _define(f"__{_name}__", getattr(operator, _name))
    _define(f"__r{_name}__", getattr(operator, _name), is_reflected=True)
for _name in ("neg", "pos", "abs", "gt", "ge", "lt", "le", "eq", "ne"):
    _define(f"__{_name}__", getattr(operator, _name))
_define("__round__", round)
for _function in (float, int, hash, repr, str, format):
    _define_pinning(f"__{_function.__name__}__", _function)


def pinned(value: Any) -> Any:
    """An argument of a view, with the integers that its symbols stand for."""
    kind = type(value)
    if kind is slice:
        return slice(*pinned((value.start, value.stop, value.step)))
    if kind is list or kind is tuple:
        return kind(map(pinned, value))
    return value.values.pin(value.position) if kind is Symbol else value

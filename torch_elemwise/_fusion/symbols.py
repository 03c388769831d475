"""Numbers that record what is done with them, so that a kept trace can serve other values.

Only a function that purity.py has proved gets these, and so none can leave the function.
Arithmetic on sizes and integers stays a formula, which the extension evaluates. Python computes
anything else before each call.
"""

import enum
import math
import operator
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_elemwise._fusion.watches import is_tensor
from torch_elemwise._ir.layouts import View, is_dense
from torch_elemwise._ir.sizes import Size, Symbols, bits_of, is_small

_ON_SIZES: set[Any] = {operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod}
_ON_SIZES |= {operator.neg, operator.abs, bool}
_ON_SIZES |= {operator.gt, operator.ge, operator.lt, operator.le, operator.eq, operator.ne}


class NotRepeatable(Exception):
    """A trace cannot serve later calls."""


class Numbers(enum.Enum):
    """What a trial gets for numbers and sizes. PyTorch does not take a symbol for every number."""

    SYMBOLS = enum.auto()
    # Symbols whose sizes pass only as integers, as the first of `torch.zeros(rows, columns)` must.
    INDICES = enum.auto()
    PLAIN = enum.auto()  # they then choose the replay


class Derived(NamedTuple):
    """A value that Python computes from earlier ones before each call."""

    position: int
    function: Callable[..., Any]
    operands: Sequence[int]
    type: type


class Values:
    """The arguments, then the watched values, and then constants and what is derived from those."""

    def __init__(self, given: Sequence[Any], kind: Numbers) -> None:
        self.symbols, self.kind, self.is_symbolic = Symbols(), kind, kind is not Numbers.PLAIN
        self.sizes: dict[int, Size] = {}  # the formulas of the values at some positions
        # The position of each formula. A Symbol here would make a cycle that keeps the tensors.
        self._by_size: dict[int, int] = {}
        # The values that C code has read as integers, each after the frame and the instruction.
        self.indexed: list[tuple[int, int, int]] = []
        self.given, self.now = tuple(given), list(given)
        self._tensors = {id(x): i for i, x in reversed(list(enumerate(given)))}
        self.derived: list[Derived] = []
        # A loop asks for the same constants and derived values at each turn, and they are shared.
        self._positions: dict[tuple[Any, ...], int] = {}
        # The positions of the values that have chosen the program, each with the value it had.
        self.pinned: dict[int, Any] = {}
        self.has_guarded_floats = False

    def forget_parsing(self, caller: types.FrameType, arguments: Sequence[Any]) -> None:
        """Takes back the reads with which PyTorch has just checked a call that it hands to us."""
        items = [x for y in arguments for x in (y if isinstance(y, (list, tuple)) else [y])]
        probes = {(id(caller), caller.f_lasti, x.position) for x in items if type(x) is Symbol}
        while self.indexed and self.indexed[-1] in probes:
            self.indexed.pop()

    def twins(self) -> list[tuple[int, int]]:
        """Lists the pairs of positions that hold one tensor."""
        tensors = ((i, self._tensors[id(x)]) for i, x in enumerate(self.given) if is_tensor(x))
        return [(first, i) for i, first in tensors if first != i]

    def position_of(self, tensor: Tensor) -> int:
        if id(tensor) not in self._tensors:
            raise NotRepeatable
        return self._tensors[id(tensor)]

    def argument(self, position: int) -> Any:
        """Gives what the function is to get for an argument that is a number."""
        value = self.given[position]
        if not self.is_symbolic:
            return self.pin(position)
        if not is_small(value):
            return Symbol(self, position)
        size = self.sizes[position] = self.symbols.number(position, value)
        return Symbol(self, self._by_size.setdefault(id(size), position))

    def number_for(self, size: Any) -> Any:
        """Gives what the function is to get for a size."""
        if type(size) is not Size:
            return size
        if not self.is_symbolic:
            return int(size)
        if id(size) not in self._by_size:
            self.sizes[position := self._add(size.value)] = size
            self._by_size[id(size)] = position
        return Symbol(self, self._by_size[id(size)])

    def metadata(self, name: str, view: View, found: Any, dim: Any) -> Any:
        """Gives what a tensor's method is to return, where it returns `found` for this call."""
        if name == "is_contiguous":
            is_dense(view, None)  # for their guards
            is_dense(view, (0, *range(2, len(view.shape)), 1) if len(view.shape) > 2 else None)
            return found
        sizes = view.strides if name == "stride" else view.shape
        if name in ("numel", "nelement"):
            return self.number_for(math.prod(sizes))
        if isinstance(found, int):
            return self.number_for(sizes[dim or 0])
        numbers = map(self.number_for, sizes)
        return (
            SymbolicShape(numbers)
            if name != "stride" and self.is_symbolic
            else type(found)(numbers)
        )

    def _add(self, value: Any) -> int:
        self.now.append(value)
        return len(self.now) - 1

    def constant(self, value: Any) -> int:
        if (key := (type(value), repr(value))) not in self._positions:
            self._positions[key] = self._add(value)
        return self._positions[key]

    def derive(self, function: Callable[..., Any], *operands: int) -> int:
        if (key := (function, operands)) not in self._positions:
            value = function(*[self.now[i] for i in operands])
            self._positions[key] = position = self._add(value)
            self.derived.append(Derived(position, function, operands, type(value)))
        return self._positions[key]

    def pin(self, position: int) -> Any:
        """Gives a value, and makes the replay hold only while it stays the same."""
        if position in self.sizes:
            return int(self.sizes[position])
        value = self.now[position]
        if type(value) is float and position < len(self.given):  # the extension reads its bits
            self.has_guarded_floats = True
            int(self.symbols.number(position, bits_of(value)))
            return value
        # As text, since -0.0 equals 0.0 and NaN equals nothing.
        position = self.derive(repr, position) if isinstance(value, float) else position
        self.pinned[position] = self.now[position]
        return value


class _PastTheParser:
    """A `__torch_function__`, which gets a symbol through PyTorch's parser to the trace's mode."""

    def __get__(self, symbol: "Symbol | None", kind: type) -> Any:
        if symbol is not None and symbol.values.kind is Numbers.INDICES and symbol.size is not None:
            raise AttributeError("__torch_function__")
        return types.MethodType(lambda *_, **__: NotImplemented, kind)


class Symbol:
    """An int or a float. It is no subclass, or C code could read it without our knowing."""

    def __init__(self, values: Values, position: int) -> None:
        self.values, self.position = values, position
        self.value = values.now[position]

    @property
    def size(self) -> Any:
        """Gives its formula if it has one, or else None."""
        return self.values.sizes.get(self.position)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.value)

    __torch_function__ = _PastTheParser()

    def apply(self, function: Callable[..., Any], *operands: Any) -> Any:
        if not all(isinstance(x, (int, float)) for x in operands):
            return NotImplemented
        values = self.values
        sizes: list[Any] = [x.size if type(x) is Symbol else x for x in operands]
        if function in _ON_SIZES and all(map(is_small, sizes)):
            return values.number_for(function(*sizes))
        positions = [x.position if type(x) is Symbol else values.constant(x) for x in operands]
        position = values.derive(function, *positions)
        is_number = type(values.now[position]) in (int, float)
        return Symbol(values, position) if is_number else values.pin(position)

    def __bool__(self) -> bool:
        return self.apply(bool, self)

    def __index__(self) -> int:
        caller = sys._getframe(1)
        self.values.indexed.append((id(caller), caller.f_lasti, self.position))
        return operator.index(self.value)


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
for _rounding in (round, math.floor, math.ceil, math.trunc):
    _define(f"__{_rounding.__name__}__", _rounding)
for _function in (float, int, hash, repr, str, format):
    _define_pinning(f"__{_function.__name__}__", _function)


class SymbolicShape(tuple[Any, ...]):
    """What stands for a `torch.Size`, which would turn its symbols into plain integers."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return torch.Size

    def __getitem__(self, index: Any) -> Any:
        found = tuple.__getitem__(self, index)
        return SymbolicShape(found) if type(found) is tuple else found

    def __add__(self, other: Any) -> Any:
        return SymbolicShape(tuple.__add__(self, other))

    def __radd__(self, other: Any) -> Any:
        return SymbolicShape(tuple.__add__(other, self))

    def numel(self) -> Any:
        return math.prod(self)


def pinned(value: Any, keeps_sizes: bool = False) -> Any:
    """Gives an argument with plain numbers for its symbols, or for those that are no sizes."""
    kind = type(value)
    if kind is slice:
        return slice(*pinned((value.start, value.stop, value.step), keeps_sizes))
    if kind in (list, tuple, SymbolicShape):
        return (list if kind is list else tuple)([pinned(x, keeps_sizes) for x in value])
    if kind is not Symbol or (keeps_sizes and value.size is not None):
        return value
    return value.values.pin(value.position)

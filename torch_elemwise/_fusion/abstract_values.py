"""What the proof of purity knows of each value on a function's stack and in its variables."""

import dataclasses
import enum
from typing import Any, TypeAlias


class Unproved(Exception):
    """The function may have an effect, or read something that is not watched."""


class Unknown(enum.Enum):
    """A value of which only the kind is known."""

    # A tensor, a constant, a known function, or what those compute. It holds no unwatched state.
    DATA = enum.auto()
    TEXT = enum.auto()  # an f-string, or an exception with one, which may only be raised
    NULL = enum.auto()  # the filler that CPython pushes on either side of a callee


@dataclasses.dataclass(frozen=True)
class Constant:
    """A value that is the same at each call. A slice is kept as a tuple, which can be hashed."""

    kind: type  # it keeps 1, 1.0 and True apart
    value: Any


@dataclasses.dataclass(frozen=True)
class Reference:
    """An argument or a watched value."""

    position: int


@dataclasses.dataclass(frozen=True)
class Keywords:
    """A dict that the function has made, as `**kwargs` is. Nothing is allowed to change it."""

    items: tuple[tuple[str, "Value"], ...]


@dataclasses.dataclass(frozen=True)
class Getter:
    """The method `get` of a dict or a context variable."""

    owner: "Value"


@dataclasses.dataclass(frozen=True)
class Super:
    """What `super()` gives, or with a `method`, that function bound to the instance."""

    start: Reference  # the class at which the search for a method starts
    instance: Reference
    method: Reference | None = None


@dataclasses.dataclass(frozen=True)
class NewList:
    """A list that is being built. Once anything else can change it, it is only data."""

    items: tuple["Value", ...]


@dataclasses.dataclass(frozen=True)
class Iteration:
    """The iterator of a `for` loop, with the items that remain, or None for any amount of data."""

    items: tuple["Value", ...] | None


Value: TypeAlias = (
    Unknown
    | Constant
    | Reference
    | Keywords
    | Getter
    | Super
    | NewList
    | Iteration
    | tuple["Value", ...]
)
DATA = Unknown.DATA


def literal(value: Any) -> Value:
    """Gives the abstract value of a constant."""
    if type(value) is tuple:
        return tuple(map(literal, value))
    if type(value) is slice:
        return Constant(slice, (value.start, value.stop, value.step))
    return Constant(type(value), value)


NONE = literal(None)

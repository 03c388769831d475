"""Reads calls of our schemas. All but the triangles are programs, so one rule can serve them."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from torch_elemwise._program import Graph
from torch_elemwise._table import OPS


class ProgramCall(NamedTuple):
    text: str
    inputs: tuple[Any, ...]
    weak: int  # bit i says that input i is a tensor that boxes a number
    # For each input, the dimensions of size 1 that `axis` puts after it; () if there are none.
    trailing: tuple[int, ...] = ()

    def laid_out(self) -> tuple[Any, ...]:
        """The inputs, as views that broadcast with no axis."""
        if not self.trailing:
            return self.inputs
        return tuple(map(with_trailing, self.inputs, self.trailing))


def with_trailing(value: Any, count: int) -> Any:
    return value.view(*value.shape, *[1] * count) if count and rank_of(value) else value


def rank_of(value: Any) -> int:
    return value.dim() if isinstance(value, torch.Tensor) else 0


def trailing_dimensions(op: str, axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise IndexError(
            f"elemwise.{op}: axis is {axis}, which is out of range for a result of {rank} "
            "dimensions"
        )
    return rank - 1 - axis % rank


def bind(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[list[Any], int]:
    """All arguments of a call of an op's schema but `weak`, in order; and `weak`."""
    if name == "fused":
        parameters = [("inputs", None), ("program", None)]
    else:
        parameters = [(parameter.name, parameter.default) for parameter in OPS[name].parameters]
    rest = [kwargs.get(key, default) for key, default in parameters[len(args) :]]
    return [*args, *rest], kwargs.get("weak", 0)


def triangle_arguments(name: str, arguments: Sequence[Any]) -> tuple[Any, Any, Any, bool]:
    """x, diagonal, fill and upper."""
    x, diagonal, fill = arguments[:3]
    return x, diagonal, fill, arguments[3] if name == "trilu" else name == "triu"


def as_program(
    name: str, arguments: Sequence[Any], weak: int, ranks: Sequence[int] | None = None
) -> ProgramCall:
    """`ranks` are those of the inputs, where they are not tensors that know their own."""
    if name == "fused":
        return ProgramCall(arguments[1], tuple(arguments[0]), weak)
    op = OPS[name]
    if op.has_only_operands:
        return ProgramCall(_text_of_call(name, (True,) * op.arity, ())[0], tuple(arguments), weak)
    operands = arguments[: op.arity]
    present = tuple([operand is not None for operand in operands])
    text, axis = _text_of_call(name, present, tuple(arguments[op.arity :]))
    positions = [i for i in range(op.arity) if present[i]]
    inputs = tuple([operands[i] for i in positions])
    if weak and len(positions) < op.arity:
        weak = sum((weak >> position & 1) << i for i, position in enumerate(positions))
    if axis is None:
        return ProgramCall(text, inputs, weak)
    ranks = ranks or list(map(rank_of, inputs))
    count = trailing_dimensions(name, axis, max(ranks))
    trailing = [
        count if rank == 1 and op.parameters[position].follows_axis else 0
        for position, rank in zip(positions, ranks, strict=True)
    ]
    return ProgramCall(text, inputs, weak, tuple(trailing))


@functools.lru_cache(maxsize=512)
def _text_of_call(
    name: str, present: tuple[bool, ...], values: tuple[Any, ...]
) -> tuple[str, int | None]:
    parameters = OPS[name].parameters[len(present) :]
    options = {parameter.name: value for parameter, value in zip(parameters, values, strict=True)}
    axis = options.pop("axis", None)
    graph = Graph()
    result = graph.add(name, [graph.input() if given else None for given in present], options)
    return graph.write([result])[0], axis

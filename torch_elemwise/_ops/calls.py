"""The boundary at which a call of one of our schemas becomes a program, or a triangle.

Only this module and dispatch.py know of the `fused` schema, and of the `weak` argument that marks
the tensors which box numbers.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from torch_elemwise._ir.program import Boxed, Graph, Program, parse, unboxed
from torch_elemwise._ir.table import OPS, Op

PROGRAM_SCHEMA = "fused"
OVERLOADS = {name: getattr(torch.ops.elemwise, name).default for name in (*OPS, PROGRAM_SCHEMA)}


class TriangleCall(NamedTuple):
    name: str
    x: Any
    diagonal: Any
    fill: Any
    upper: bool

    def map(self, function: Callable[[Any], Any]) -> "TriangleCall":
        """With each operand replaced, and none boxed."""
        x, diagonal, fill = (None if x is None else function(unboxed(x)) for x in self[1:4])
        return TriangleCall(self.name, x, diagonal, fill, self.upper)


class ProgramCall(NamedTuple):
    program: Program
    inputs: tuple[Any, ...]
    op: Op | None = None  # where the call was that of a single op
    axis: int | None = None
    along_axis: tuple[bool, ...] = ()  # for each input, whether it follows the axis if it is 1-D

    @property
    def name(self) -> str:
        return self.op.name if self.op else PROGRAM_SCHEMA

    def map(self, function: Callable[[Any], Any]) -> "ProgramCall":
        """With each input replaced. What was boxed stays so."""
        inputs = [
            Boxed(function(x.tensor)) if isinstance(x, Boxed) else function(x) for x in self.inputs
        ]
        return self._replace(inputs=tuple(inputs))

    def trailing(self, ranks: Sequence[int] | None = None) -> list[int]:
        """For each input, the dimensions of size 1 that the axis puts after it."""
        if self.axis is None:
            return [0] * len(self.inputs)
        ranks = ranks or list(map(rank_of, self.inputs))
        count = trailing_dimensions(self.name, self.axis, max(ranks))
        return [count * (own == 1 and along) for own, along in zip(ranks, self.along_axis)]  # noqa: B905

    def laid_out(self) -> tuple[Any, ...]:
        """The inputs, as views that broadcast with no axis."""
        if self.axis is None:
            return self.inputs
        return tuple(map(with_trailing, self.inputs, self.trailing()))

    def packed(self, results: Sequence[Any]) -> Any:
        """As the schema returns them."""
        return results[0] if self.op else list(results)

    def unpacked(self, result: Any) -> tuple[Any, ...]:
        return (result,) if self.op else tuple(result)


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


def _marked(operands: Sequence[Any], weak: int) -> Sequence[Any]:
    if not weak:
        return operands
    return [Boxed(x) if weak >> i & 1 and x is not None else x for i, x in enumerate(operands)]


def read_call(
    name: str,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    as_dtype: Callable[[Any], Any] | None = None,
) -> ProgramCall | TriangleCall:
    """Operands may be anything that stands for them. `as_dtype` reads dtypes of another kind."""
    weak = kwargs.get("weak", 0)
    if name == PROGRAM_SCHEMA:
        inputs, text = *args, *[kwargs[key] for key in ("inputs", "program")[len(args) :]]
        return ProgramCall(parse(text), tuple(_marked(inputs, weak)))
    op = OPS[name]
    arguments = [*args, *[kwargs.get(x.name, x.default) for x in op.parameters[len(args) :]]]
    operands, options = _marked(arguments[: op.arity], weak), arguments[op.arity :]
    if op.is_triangle:
        x, diagonal, fill = operands
        return TriangleCall(name, x, diagonal, fill, options[0] if options else name == "triu")
    if as_dtype:
        kinds = zip(op.parameters[op.arity :], options, strict=True)
        options = [as_dtype(x) if p.type.startswith("ScalarType") else x for p, x in kinds]
    program, axis, along = _program_of(
        name, tuple([x is not None for x in operands]), tuple(options)
    )
    return ProgramCall(program, tuple([x for x in operands if x is not None]), op, axis, along)


@functools.lru_cache(maxsize=512)
def _program_of(
    name: str, present: tuple[bool, ...], values: tuple[Any, ...]
) -> tuple[Program, int | None, tuple[bool, ...]]:
    parameters = OPS[name].parameters
    pairs = zip(parameters[len(present) :], values, strict=True)
    options = {p.name: x for p, x in pairs if x is not None}
    axis = options.pop("axis", None)
    graph = Graph()
    result = graph.add(name, [graph.input() if given else None for given in present], options)
    along = tuple(p.follows_axis for p, given in zip(parameters, present, strict=False) if given)
    return graph.write([result])[0], axis, along

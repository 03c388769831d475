"""Fused programs as Python data: reading their text, and writing it from a graph of steps."""

import functools
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from torch_elemwise._ir.table import OPS
from torch_elemwise._runtime.extension import _C

# The name of a value, a number, or None for an operand that is left out.
Atom = str | bool | int | float | None
# All that promotion asks of an input: its dtype, whether it has dimensions, and whether it stands
# for a number. A number that is known may be given as it is.
Kind = tuple[torch.dtype, bool, bool] | bool | int | float


class Boxed:
    """A number in a 0-dim tensor, as the schemas take it. It still promotes as a number."""

    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor


def unboxed(value: Any) -> Any:
    return value.tensor if isinstance(value, Boxed) else value


class Step(NamedTuple):
    op: str
    operands: tuple[Atom, ...]
    options: Mapping[str, Any]

    def names(self) -> list[str]:
        return [operand for operand in self.operands if isinstance(operand, str)]


class Program(NamedTuple):
    inputs: tuple[str, ...]
    steps: Mapping[str, Step]
    outputs: tuple[str, ...]
    # For each value, the positions of the inputs that it is computed from and has the shape of.
    sources: Mapping[str, Sequence[int]]


class Types(NamedTuple):
    compute: torch.dtype  # what the step converts its operands to
    result: torch.dtype


@functools.lru_cache(maxsize=512)
def parse(text: str) -> Program:
    count, statements, outputs, masks = _C.parse(text)
    inputs = tuple(f"x{i}" for i in range(count))
    steps = {f"t{i}": Step(*statement) for i, statement in enumerate(statements)}
    positions = {mask: [i for i in range(count) if mask >> i & 1] for mask in set(masks)}
    sources = dict(zip([*inputs, *steps], map(positions.__getitem__, masks), strict=True))
    return Program(inputs, steps, tuple(outputs), sources)


def infer_types(text: str, kinds: Sequence[Kind]) -> dict[str, Types]:
    """The types of each input and step. Raises as a call on such inputs would."""
    program = parse(text)
    found = _C.infer_types(text, kinds)
    return dict(zip([*program.inputs, *program.steps], map(Types._make, found), strict=True))


def kind_of(value: Any) -> tuple[torch.dtype, bool, bool]:
    if isinstance(value, torch.Tensor):
        return (value.dtype, value.dim() != 0, False)
    if isinstance(value, Boxed):
        dtype = value.tensor.dtype  # uint64 boxes the integers past int64
        return (torch.int64 if dtype == torch.uint64 else dtype, value.tensor.dim() != 0, True)
    if isinstance(value, (bool, torch.SymBool)):
        return (torch.bool, False, True)
    return (torch.int64 if isinstance(value, (int, torch.SymInt)) else torch.float64, False, True)


def kinds_of(inputs: Iterable[Any]) -> tuple[tuple[torch.dtype, bool, bool], ...]:
    return tuple(map(kind_of, inputs))


def _call_text(step: Step, names: Mapping[str, str] | None = None) -> str:
    words = [names[x] if names and isinstance(x, str) else str(x) for x in step.operands]
    for parameter in OPS[step.op].parameters:
        if step.options.get(parameter.name) is not None:
            value = str(step.options[parameter.name]).removeprefix("torch.")
            words.append(f"{parameter.name}={value}")
    return f"{step.op}({', '.join(words)})"


class Graph:
    """Steps of any number, in which equal ones are shared."""

    def __init__(self) -> None:
        self.steps: dict[str, Step] = {}
        self._by_text: dict[str, str] = {}
        self._input_count = 0

    def input(self) -> str:
        self._input_count += 1
        return f"x{self._input_count - 1}"

    def add(self, op: str, operands: Iterable[Atom], options: Mapping[str, Any]) -> str:
        step = Step(op, tuple(operands), options)
        text = _call_text(step)  # unlike the step, it tells 1 from 1.0 and 0.0 from -0.0
        if text not in self._by_text:
            self._by_text[text] = f"t{len(self.steps)}"
            self.steps[self._by_text[text]] = step
        return self._by_text[text]

    def inline(self, program: Program, inputs: Sequence[Atom]) -> list[Atom]:
        values: dict[str, Atom] = dict(zip(program.inputs, inputs, strict=True))
        for name, step in program.steps.items():
            operands = [values[x] if isinstance(x, str) else x for x in step.operands]
            values[name] = self.add(step.op, operands, step.options)
        return [values[name] for name in program.outputs]

    def reach(
        self, outputs: Sequence[str], given: Collection[str] = ()
    ) -> tuple[list[str], list[str]]:
        """The inputs and the steps that `outputs` need, if the steps in `given` count as inputs.

        Inputs come leftmost first, because the first has most say in a result's strides.
        """
        seen: dict[str, bool] = {}
        pending = list(outputs)[::-1]
        while pending:
            name = pending.pop()
            if name not in seen:
                seen[name] = name in self.steps and name not in given
                if seen[name]:
                    pending.extend(self.steps[name].names()[::-1])
        inputs = [name for name in seen if not seen[name]]
        return inputs, [name for name in self.steps if seen.get(name)]

    def write(self, outputs: Sequence[str], given: Collection[str] = ()) -> tuple[str, list[str]]:
        """The text of the program that computes `outputs`, and its inputs."""
        inputs, steps = self.reach(outputs, given)
        names = {name: f"x{i}" for i, name in enumerate(inputs)}
        lines = [f"version {_C.version}", f"inputs {', '.join(names.values())}".rstrip()]
        for i, name in enumerate(steps):
            lines.append(f"t{i} = {_call_text(self.steps[name], names)}")
            names[name] = f"t{i}"
        lines.append(f"return {', '.join([names[name] for name in outputs])}")
        return "\n".join(lines), inputs

"""Fused programs as Python data: reading their text, and writing it from a graph of steps."""

import dataclasses
import functools
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from torch_elemwise._ir.table import CODED_DTYPES, REDUCTIONS, STEPS
from torch_elemwise._runtime.extension import _C

# The name of a value, a number, or None for an operand that is left out.
Atom = str | bool | int | float | None
# All that promotion asks of an input: its dtype, whether it has dimensions, and whether it stands
# for a number.
Kind = tuple[torch.dtype, bool, bool]

SIZE_KIND: Kind = (torch.int64, False, True)
_MOST_STEP_TYPES = 4096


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
        """Lists the inputs and the results of other steps that it reads."""
        return [x for x in self.operands if isinstance(x, str) and x[0] != "s"]

    def key(self) -> tuple[Any, ...]:
        """Gives what tells it from other steps. `==` would take 1 for 1.0, or 0 for -0."""
        atoms = [x if type(x) is str else (type(x), x if x else repr(x)) for x in self.operands]
        return self.op, *atoms, *[x for x in self.options.items() if x[1] is not None]

    def __str__(self) -> str:
        words = list(map(str, self.operands))
        for name in [x.name for x in STEPS[self.op].parameters] if self.op in STEPS else ["dtype"]:
            if self.options.get(name) is not None:
                words.append(f"{name}={str(self.options[name]).removeprefix('torch.')}")
        return f"{self.op}({', '.join(words)})"


@dataclasses.dataclass(eq=False)
class Program:
    """The statements of docs/reference/program-text.md. Each call gives dtypes and shapes."""

    inputs: tuple[str, ...]
    steps: Mapping[str, Step]
    outputs: tuple[str, ...]
    version: int
    sizes: Mapping[str, Step] = dataclasses.field(default_factory=dict)

    @property
    def follows_strides(self) -> bool:
        """Says whether its results have the strides that its steps would give one by one."""
        return self.version >= 2

    @functools.cached_property
    def has_reductions(self) -> bool:
        return any(step.op in REDUCTIONS for step in self.steps.values())

    @property
    def may_fail(self) -> bool:
        """Says whether some values of its inputs make it raise."""
        return any(STEPS[x.op].may_fail for x in self.steps.values() if x.op in STEPS)

    @functools.cached_property
    def has_moves(self) -> bool:
        """Says whether it has statements that need shapes, as sizes do too."""
        return bool(self.sizes) or any(step.op not in STEPS for step in self.steps.values())

    @functools.cached_property
    def sources(self) -> Mapping[str, Sequence[int]]:
        """Gives, for each value, the positions of the inputs that it is computed from."""
        found = {name: [i] for i, name in enumerate(self.inputs)}
        for name, step in self.steps.items():
            found[name] = sorted({i for operand in step.names() for i in found[operand]})
        return found

    @functools.cached_property
    def text(self) -> str:
        lines = [f"version {self.version}", f"inputs {', '.join(self.inputs)}".rstrip()]
        lines += [f"{name} = {step}" for name, step in (*self.sizes.items(), *self.steps.items())]
        return "\n".join([*lines, f"return {', '.join(self.outputs)}"])

    @functools.cached_property
    def script(self) -> Any:
        """Gives the same statements in the extension's form. No move but `bitcast` is allowed."""
        return _C.script_of(len(self.inputs), list(self.steps.values()), self.outputs)


class Types(NamedTuple):
    compute: torch.dtype  # what the step converts its operands to
    result: torch.dtype


@functools.lru_cache(maxsize=512)
def parse(text: str) -> Program:
    count, sizes, statements, outputs, version = _C.parse(text)
    steps = {f"t{i}": Step(*statement) for i, statement in enumerate(statements)}
    named = {f"s{i}": Step(*size) for i, size in enumerate(sizes)}
    return Program(tuple(f"x{i}" for i in range(count)), steps, tuple(outputs), version, named)


def infer_types(program: Program, kinds: Sequence[Kind | bool | int | float]) -> dict[str, Types]:
    """Gives the types of each input and step, or raises as a call would. A number may be given."""
    if program.has_moves:
        known: dict[str, Any] = dict(zip(program.inputs, kinds, strict=True))
        known |= dict.fromkeys(program.sizes, SIZE_KIND)
        dtypes = {name: (x if type(x) is tuple else kind_of(x))[0] for name, x in known.items()}
        types = {name: Types(dtype, dtype) for name, dtype in dtypes.items()}
        for name, step in program.steps.items():
            types[name], known[name] = typed(step, known)
        return types
    found = _C.infer_types(program.script, kinds)
    return dict(zip([*program.inputs, *program.steps], map(Types._make, found), strict=True))


_step_types: dict[tuple[Any, ...], Types] = {}


def types_of(op: str, operands: Sequence[Any], options: Mapping[str, Any]) -> Types:
    """Gives the types of one step. Each operand is a kind, a number or None."""
    kinds = [x for x in operands if type(x) is tuple]
    names = (f"x{i}" for i in range(len(kinds)))
    step = Step(op, tuple([next(names) if type(x) is tuple else x for x in operands]), options)
    key = step.key(), *kinds, torch.get_default_dtype()
    if (found := _step_types.get(key)) is None:
        if len(_step_types) >= _MOST_STEP_TYPES:
            _step_types.clear()
        types = _C.infer_types(_C.script_of(len(kinds), [step], ()), kinds)
        found = _step_types[key] = Types._make(types[-1])
    return found


def typed(step: Step, kinds: Mapping[str, Any]) -> tuple[Types, Kind]:
    """Gives the types of a step or a move, and the kind of its result."""
    operands: list[Any] = [kinds[x] if isinstance(x, str) else x for x in step.operands]
    if step.op in STEPS:
        types = types_of(step.op, operands, step.options)
        read = operands[: 1 if step.op == "with_slopes" else None]
        return types, (types.result, any(x[1] for x in read if type(x) is tuple), False)
    dtype = step.options.get("dtype") or operands[0][0]
    # The integers of a move follow its tensors, and without any the result has no dimensions.
    has_dims = operands[0][1] if step.op == "bitcast" else len(operands) > len(step.names())
    return Types(dtype, dtype), (dtype, has_dims, False)


def kind_of(value: Any) -> Kind:
    if isinstance(value, torch.Tensor):
        return (value.dtype, value.dim() != 0, False)
    if isinstance(value, Boxed):
        dtype = value.tensor.dtype  # uint64 boxes the integers past int64
        return (torch.int64 if dtype == torch.uint64 else dtype, value.tensor.dim() != 0, True)
    if isinstance(value, (bool, torch.SymBool)):
        return (torch.bool, False, True)
    return (torch.int64 if isinstance(value, (int, torch.SymInt)) else torch.float64, False, True)


def kinds_of(inputs: Iterable[Any]) -> tuple[Kind, ...]:
    return tuple(map(kind_of, inputs))


class Graph:
    """Steps of any number, in which equal ones are shared."""

    def __init__(self, follows_strides: bool = False) -> None:
        self.follows_strides = follows_strides
        self.steps: dict[str, Step] = {}
        self._positions: dict[str, int] = {}
        self._by_key: dict[tuple[Any, ...], str] = {}
        self._input_count = 0

    def input(self) -> str:
        self._input_count += 1
        return f"x{self._input_count - 1}"

    def add(self, op: str, operands: Iterable[Atom], options: Mapping[str, Any]) -> str:
        step = Step(op, tuple(operands), options)
        if (key := step.key()) not in self._by_key:
            self._by_key[key] = self.append(step)
        return self._by_key[key]

    def append(self, step: Step) -> str:
        """Adds a step even if there is an equal one."""
        name = f"t{len(self.steps)}"
        self._positions[name], self.steps[name] = len(self.steps), step
        return name

    def inline(
        self, program: Program, inputs: Sequence[Atom], is_apart: bool = False
    ) -> list[Atom]:
        """A program that is kept apart shares no step with what is there."""
        values: dict[str, Atom] = dict(zip(program.inputs, inputs, strict=True))
        for name, step in program.steps.items():
            operands = [values[x] if isinstance(x, str) else x for x in step.operands]
            step = Step(step.op, tuple(operands), step.options)
            values[name] = self.append(step) if is_apart else self.add(*step)
        return [values[name] for name in program.outputs]

    def reach(
        self, outputs: Sequence[str], given: Collection[str] = ()
    ) -> tuple[list[str], list[str]]:
        """Lists the inputs and the steps that `outputs` need. Steps in `given` count as inputs.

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
        return inputs, sorted(
            [name for name in seen if seen[name]], key=self._positions.__getitem__
        )

    def write(
        self, outputs: Sequence[str], given: Collection[str] = ()
    ) -> tuple[Program, list[str]]:
        """Gives the program that computes `outputs`, and the names here of its inputs."""
        inputs, steps = self.reach(outputs, given)
        names = {name: f"x{i}" for i, name in enumerate(inputs)}
        ops = {self.steps[name].op for name in steps}
        is_plain = len(steps) <= _C.max_ops
        is_plain &= not any(self.steps[x].options.get("dtype") in CODED_DTYPES for x in steps)
        # The versions give the same strides where there is only one step or one input.
        is_plain &= not (self.follows_strides and min(len(steps), len(inputs)) > 1)
        version = max([1 if is_plain else 2, *[STEPS[x].version if x in STEPS else 3 for x in ops]])
        own_inputs, own_steps = tuple(names.values()), {}
        for i, name in enumerate(steps):
            op, operands, options = self.steps[name]
            atoms = tuple([names[x] if isinstance(x, str) else x for x in operands])
            names[name] = f"t{i}"
            own_steps[names[name]] = Step(op, atoms, options)
        return Program(own_inputs, own_steps, tuple([names[x] for x in outputs]), version), inputs

"""The chain rule: turns a program into the programs of its gradients and tangents."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from torch_elemwise._ir import quantization, stages
from torch_elemwise._ir.program import Kind, Step
from torch_elemwise._ir.table import CODED_DTYPES, STEPS, compute_type
from torch_elemwise._ir.terms import Term, where
from torch_elemwise._ir.typed import TypedGraph

# The name under which a single op's result may be saved, if that is cheaper than computing it.
RESULT = "result"
# In place of a derivative that is 0 everywhere, which is not the same as there being none.
ZERO = "zero"


class Typing(NamedTuple):
    """All that a program's dtypes follow from."""

    kinds: tuple[Kind, ...]
    default_dtype: torch.dtype


class Plan(NamedTuple):
    """The stages read the program's inputs, RESULT, and the seeds: given gradients or tangents."""

    stages: Sequence[stages.Stage]
    seeds: tuple[str, ...]
    results: tuple[str | None, ...]  # names or ZERO
    saved: tuple[tuple[str, int], ...]  # each name that is read, and its place in (*inputs, result)


def as_gradient(g: Term, dtype: torch.dtype) -> Term:
    """Of a value of `dtype`. PyTorch rounds it to that, which is too coarse to skip in 8 bits."""
    return g.to(dtype).to(torch.float32) if dtype in CODED_DTYPES else g


class _Chain(TypedGraph):
    def __init__(self, text: str, typing: Typing) -> None:
        super().__init__(text, typing.kinds)
        self.follows_strides = False  # autograd gives each gradient the strides that it needs
        self._places = {name: i for i, name in enumerate(self.program.inputs)}
        self._seeds: dict[str, Term] = {}
        steps = self.program.steps
        if len(steps) == 1 and self.program.outputs == ("t0",):
            dtype = self.types["t0"].result
            # A half result is too coarse to take a derivative from, except for its sign.
            if dtype == compute_type(dtype) or STEPS[steps["t0"].op].rule.reads_only_sign:
                self.terms[RESULT] = Term(self, self.input(), dtype)
                self._places[self.terms[RESULT].value] = len(typing.kinds)

    def seed(self, dtype: torch.dtype) -> Term:
        name = self.input()
        return self._seeds.setdefault(name, Term(self, name, dtype))

    def varying_operands(self, name: str) -> Iterator[tuple[int, str]]:
        if not self.terms[name].fixed:
            for i, atom in enumerate(self.program.steps[name].operands):
                if isinstance(atom, str) and not self.terms[atom].fixed:
                    yield i, atom

    def times_partial(self, g: Term | None, name: str, position: int) -> Term | None:
        """None stands for 0, in `g` and in the result."""
        step = self.program.steps[name]
        if g is None:
            return None
        dtype = compute_type(self.types[name].result)
        op = STEPS[step.op]
        if op.is_quantized:
            return self._quantization_partial(g.to(dtype), step, position)
        partial = op.rule.partials[position]
        if partial is None:
            return None
        if op.family == "conversion":
            return as_gradient(g, self.types[str(step.operands[position])].result)
        operands = [
            None
            if atom is None
            else self.operand(atom, torch.bool if op.reads(i) == "truth" else dtype)
            for i, atom in enumerate(step.operands)
        ]
        result = self.terms.get(RESULT, self.terms[name])
        return partial(g.to(dtype), result.to(dtype), *operands)

    def _quantization_partial(self, g: Term, step: Step, position: int) -> Term:
        # These ops compute in float32 whatever their dtype, and zero points need float64.
        x, scale = (self.operand(atom, torch.float32) for atom in step.operands[:2])
        zero_point = self.operand(step.operands[2], torch.float64)
        if step.op == "dequantize":
            if position == 0:
                return g * scale.to(g.dtype)
            stored = self.operand(step.operands[0], torch.float64)
            return g * quantization.centred(stored, zero_point, torch.float64).to(g.dtype)
        limits = quantization.limits_of(step.options.get("quant_dtype", torch.int8), step.options)
        low, high = ((limit - zero_point).to(torch.float32) for limit in limits)
        scaled = quantization.scaled(x, scale)
        rounded = quantization.rounded(scaled, step.options["rounding"])
        inside = (rounded >= low) & (rounded <= high)
        if position == 0:
            return where(inside, g, 0)
        # LSQ: the level that was chosen, less the straight-through part.
        slope = where(
            inside, rounded - scaled, where(scaled == scaled, rounded, 0).clamp(low, high)
        )
        return g * slope.to(g.dtype)

    def rounded(self, term: Term, dtype: torch.dtype) -> str:
        """A value that has only been widened goes back to what it was."""
        step = self.steps.get(term.value)
        seed = self._seeds.get(str(step.operands[0])) if step and step.op == "cast" else None
        if seed is not None and seed.dtype == dtype and dtype.itemsize < term.dtype.itemsize:
            term = seed
        return str(term.to(dtype).value)

    def plan(self, results: Iterable[str | None]) -> Plan:
        results = tuple(results)
        names = [name for name in results if name and name != ZERO]
        read = set(self.reach(names)[0])
        saved = tuple((name, place) for name, place in self._places.items() if name in read)
        return Plan(stages.split(self, names), tuple(self._seeds), results, saved)


def _accumulate(totals: dict[str, Term | None], name: str, term: Term | None) -> None:
    total = totals.get(name)
    if total is not None and term is not None:
        dtype = torch.promote_types(compute_type(total.dtype), compute_type(term.dtype))
        term = total.to(dtype) + term.to(dtype)
    totals[name] = total if term is None else term


@functools.lru_cache(maxsize=1024)
def gradients(
    text: str,
    typing: Typing,
    outputs: tuple[int, ...],
    wanted: tuple[int, ...],
    summed: tuple[int, ...],
) -> Plan:
    """The gradients of the `wanted` inputs, from those of some `outputs` that have one shape.

    They have that shape too. Those that are yet to be `summed` stay in the compute type.
    """
    chain = _Chain(text, typing)
    program = chain.program
    needed = {program.inputs[i] for i in wanted}
    for name in program.steps:
        if any(operand in needed for _, operand in chain.varying_operands(name)):
            needed.add(name)
    totals: dict[str, Term | None] = {}
    for name in (program.outputs[i] for i in outputs):
        _accumulate(totals, name, chain.seed(chain.types[name].result))
    for name in reversed(list(program.steps)):
        for position, operand in chain.varying_operands(name) if name in totals else ():
            if operand in needed:
                _accumulate(totals, operand, chain.times_partial(totals[name], name, position))

    def finish(name: str, is_summed: bool) -> str | None:
        if name not in totals or name not in needed:
            return None
        total, dtype = totals[name], chain.types[name].result
        if total is None:
            return ZERO
        return chain.rounded(total, compute_type(total.dtype) if is_summed else dtype)

    return chain.plan(finish(name, i in summed) for i, name in enumerate(program.inputs))


@functools.lru_cache(maxsize=1024)
def tangents(text: str, typing: Typing, dtypes: tuple[torch.dtype | None, ...]) -> Plan:
    """The outputs' tangents, from those of the inputs that have one, of these `dtypes`."""
    chain = _Chain(text, typing)
    program = chain.program
    totals: dict[str, Term | None] = {
        name: chain.seed(dtype)
        for name, dtype in zip(program.inputs, dtypes, strict=True)
        if dtype is not None
    }
    for name in program.steps:
        for position, operand in chain.varying_operands(name):
            _accumulate(totals, name, chain.times_partial(totals.get(operand), name, position))

    def finish(name: str) -> str:
        total = totals.get(name)
        return ZERO if total is None else chain.rounded(total, chain.types[name].result)

    return chain.plan(map(finish, program.outputs))

"""Rewrites a program so that no dtype in it is left to promotion."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from torch_elemwise._ir.program import Atom, Graph, Kind, Step, Types, infer_types, parse
from torch_elemwise._ir.table import STEPS, compute_type
from torch_elemwise._ir.terms import Term


class TypedGraph(Graph):
    """A program's steps, each on operands of its compute type; and a target for further terms.

    Half intermediates have become float32 ones, so cutting the graph loses no precision.
    """

    def __init__(self, text: str, kinds: Sequence[Kind], held: Sequence[torch.dtype] = ()) -> None:
        """`held` has the inputs' true dtypes, where some halves are float32 already."""
        self.program = parse(text)
        super().__init__(self.program.follows_strides)
        self.types = infer_types(text, kinds)
        self.terms: dict[str, Term] = {}
        self.numbers = set()
        held = held or [kind[0] for kind in kinds]
        for name, dtype, (*_, is_number) in zip(self.program.inputs, held, kinds, strict=True):
            self.terms[name] = Term(
                self, self.input(), dtype, is_number or not dtype.is_floating_point
            )
            if is_number:
                self.numbers.add(name)
        for name, step in self.program.steps.items():
            self.terms[name] = self._replay(step, self.types[name])

    def emit(self, op: str, operands: Sequence[Term], dtype: torch.dtype) -> str:
        atoms = [term.value for term in operands]
        if op == "cast":
            return self.add(op, atoms, {"dtype": dtype})
        # Numbers alone would give the default dtype.
        first = int(op == "where")
        if all(term.is_constant for term in operands[first:]):
            atoms[first] = self.add("cast", [atoms[first]], {"dtype": operands[first].dtype})
        return self.add(op, atoms, {})

    def operand(self, atom: Atom, dtype: torch.dtype) -> Term:
        """An operand of one of the program's steps, in a float or bool dtype. None gives 0."""
        if not isinstance(atom, str):
            return Term(self, 0, dtype).constant(0 if atom is None else atom)
        term = self.terms[atom]
        if atom in self.numbers:  # a number of the right dtype would still promote as a number
            return Term(self, self.emit("cast", [term], dtype), dtype, fixed=True)
        return term.to(dtype)

    def _replay(self, step: Step, types: Types) -> Term:
        options: Mapping[str, Any] = step.options
        if step.op in ("contiguous", "channels_last"):
            return self.terms[str(step.operands[0])]
        if step.op in ("rounded", "update"):
            step = Step("cast", step.operands[-1:], options := {"dtype": types.result})
        if step.op == "add_mul":
            step = Step("mul_add", (*step.operands[1:], step.operands[0]), options)
        if step.op == "detach":
            source = self.terms[str(step.operands[0])]
            return Term(self, self.add("detach", [source.value], {}), source.dtype, fixed=True)
        if step.op == "dequantize":
            options = {"dtype": compute_type(types.result)}
        atoms = []
        for i, atom in enumerate(step.operands):
            term = self.terms[atom] if isinstance(atom, str) else None
            if term is None or atom in self.numbers:
                pass  # beside an operand of the compute type, a number takes that type
            elif STEPS[step.op].reads(i) == "promoted":
                term = term.to(types.compute)
            elif (step.op, i) == ("fake_quantize", 0):
                term = term.to(compute_type(term.dtype))
            atoms.append(atom if term is None else term.value)
        dtype = types.result if step.op == "cast" else compute_type(types.result)
        fixed = not dtype.is_floating_point or all(self.terms[x].fixed for x in step.names())
        return Term(self, self.add(step.op, atoms, options), dtype, fixed)

    def results(self) -> list[str]:
        return [self.terms[x].to(self.types[x].result).value for x in self.program.outputs]

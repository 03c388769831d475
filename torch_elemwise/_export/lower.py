"""Expands a program into primitives, for a back end to make.

The primitives take operands of one dtype, never a half, and broadcast:

    add sub mul neg abs pow              on floats and integers, which wrap
    div sqrt exp log sin cos asin acos   on floats
    erf sigmoid tanh ceil floor round    on floats; round is to even
    expm1 log1p log2 log10 exp2 tan atan on floats
    sinh cosh erfc erfinv                on floats
    lgamma digamma copysign              on floats
    bitwise_and, _or, _xor               on integers
    bitwise_left_shift, _right_shift     on integers; the count is below the width, and a right
                                         shift leaves more than the sign
    fmod                                 on floats: C's, exact
    trunc_divide                         on integers; the quotient fits
    gt ge lt le eq ne                    on any dtype
    logical_and, _or, _xor, _not         on bool
    sum amax amin                        over the last dimension, which stays; on floats and int64
    pack                                 likewise, on pairs of uint8
    where                                a bool, and two values
    cast                                 between any dtypes; a float fits the integer dtype
"""

from collections.abc import Collection, Sequence
from typing import Any

import torch

from torch_elemwise._export.patterns import find_matches
from torch_elemwise._ir import definitions, quantization
from torch_elemwise._ir.program import Atom, Kind, Program, Step, Types, infer_types, kind_of
from torch_elemwise._ir.rules import define
from torch_elemwise._ir.table import STEPS, compute_type
from torch_elemwise._ir.terms import Term, apply, where
from torch_elemwise._runtime.extension import _C


def _steps_with_values(program: Program) -> list[tuple[str, Step]]:
    """Without those that only give a slope, a dtype or a layout."""
    needed, steps = set(program.outputs), []
    for name, step in reversed(list(program.steps.items())):
        if name in needed:
            step = step._replace(operands=step.operands[:1]) if step.op == "with_slopes" else step
            if step.op == "update":
                step = step._replace(operands=step.operands[1:])
            needed.update(step.names())
            steps.append((name, step))
    return steps[::-1]


class Lowering:
    """A back end supplies `emit`, and overrides any other method that it can do better."""

    # The composites that are primitives of this back end, for floats.
    whole_ops: Collection[str] = ("fmod",)
    # The formulas of patterns.py that are offered to `formula`.
    formulas: Collection[str] = ()

    def emit(self, op: str, operands: Sequence[Term], dtype: torch.dtype) -> Any:
        """A primitive. Any operand may be a constant, whose value is yet to be rounded."""
        raise NotImplementedError

    def formula(self, name: str, dtype: torch.dtype, **operands: Term) -> Term | None:
        """Makes a whole formula, or gives None where only its steps keep its meaning."""
        raise NotImplementedError

    def size(self, x: Term, dim: int) -> Term:
        """Gives the size of a dimension, in int64."""
        raise NotImplementedError

    def move(self, op: str, parts: list[Term], sizes: list[Term], dtype: torch.dtype) -> Term:
        """Makes a statement that is no step, of its tensors and its integers."""
        raise NotImplementedError

    def run(self, program: Program, inputs: Sequence[Any], kinds: Sequence[Kind]) -> list[Term]:
        """Inputs are the back end's values, or Python numbers for 0-dim ones that are known.

        An output may be an input or a constant.
        """
        terms = {
            name: Term(self, value, kind[0], nondifferentiable=kind[2])
            for name, value, kind in zip(program.inputs, inputs, kinds, strict=True)
        }
        known = [
            x.value if x.is_constant and kind[2] and x.value < 2**63 else kind
            for x, kind in zip(terms.values(), kinds, strict=True)
        ]
        types = infer_types(program, known)
        steps = dict(_steps_with_values(program))
        matches = find_matches(steps, types, self.formulas)

        def lowered(name: str) -> Term:
            if size := program.sizes.get(name):
                a, b = map(term_of, size.operands)
                is_read = size.op == "size"
                return self.size(a, b.value) if is_read else self.elementwise(size.op, [a, b])
            if (step := steps[name]).op not in STEPS:
                # A half is rounded before it is moved.
                parts = [term_of(x).to(types[x].result) for x in step.names()]
                sizes = list(map(term_of, step.operands[len(parts) :]))
                return self.move(step.op, parts, sizes, types[name].result)
            for formula, atoms, _ in matches.get(name, ()):
                operands = {key: term_of(atom) for key, atom in atoms.items()}
                if (whole := self.formula(formula, types[name].result, **operands)) is not None:
                    return whole
            return self._step(step, types[name], list(map(term_of, step.operands)))

        def term_of(atom: Atom) -> Any:
            if not isinstance(atom, str):
                return None if atom is None else Term(self, atom, kind_of(atom)[0])
            if atom not in terms:
                terms[atom] = lowered(atom)
            return terms[atom]

        # A step within a formula waits until something reads it, which may be never.
        inner = {x for name in matches for match in matches[name] for x in match.steps - {name}}
        for name in (x for x in steps if x not in inner):
            term_of(name)
        return [term_of(name).to(types[name].result) for name in program.outputs]

    def elementwise(self, op: str, operands: Sequence[Term]) -> Term:
        """One of our ops, on operands of its compute type. A bound of clamp may be None."""
        x = operands[0]
        if x.is_float and op in self.whole_ops:
            return apply(op, *operands)
        values = list(operands)
        for entry in _C.steps_of(op, x.dtype):
            if isinstance(entry, float):
                values.append(x.constant(entry))
            elif entry[0] == "cast":
                values.append(x)
            else:
                values.append(self.elementwise(entry[0], [values[i] for i in entry[1]]))
        return values[-1] if len(values) > len(operands) else define(op, *operands)

    def detached(self, x: Term) -> Term:
        return x

    def dequantize(self, q: Term, scale: Term, zero_point: Term | None) -> Term:
        """In float32."""
        return quantization.dequantize(q, scale, zero_point)

    def quantize(
        self,
        x: Term,
        scale: Term,
        zero_point: Term | None,
        dtype: torch.dtype,
        limits: tuple[int, int],
        rounding: str,
    ) -> Term:
        return quantization.quantize(x, scale, zero_point, dtype, limits, rounding)

    def triangle(self, x: Term, offsets: Term, diagonal: Term, upper: bool, fill: Term) -> Term:
        """`offsets` is column - row, in int64. `diagonal` broadcasts against `x`."""
        diagonal = diagonal.to(torch.int64)
        return where(offsets >= diagonal if upper else offsets <= diagonal, x, fill.to(x.dtype))

    def _step(self, step: Step, types: Types, operands: list[Any]) -> Term:
        op = STEPS[step.op]
        if op.is_quantized:
            return self._quantized_step(step, types.result, operands)
        if step.op == "detach":
            return self.detached(operands[0])
        if step.op in ("contiguous", "channels_last", "with_slopes"):
            return operands[0]
        if op.family == "conversion":
            return definitions.cast(operands[-1], types.result)
        if (
            step.op.endswith("_shift")
            and operands[1].nondifferentiable
            and operands[1].dtype == torch.int64
        ):
            operands[1] = definitions.shift_count(operands[1])
        converted = []
        for i, operand in enumerate(operands):
            if op.reads(i) == "truth":
                operand = definitions.cast(operand.to(compute_type(operand.dtype)), torch.bool)
            elif operand is not None:
                # Only a comparison has a half as its type, and rounds to it first.
                operand = operand.to(types.compute).to(compute_type(types.compute))
            converted.append(operand)
        return self.elementwise(step.op, converted)

    def _quantized_step(self, step: Step, dtype: torch.dtype, operands: list[Any]) -> Term:
        if step.op == "dequantize":
            return self.dequantize(*operands)
        if step.op in ("quantize", "fake_quantize"):
            real = operands[0]
        else:
            reals = [self.dequantize(*operands[i : i + 3]) for i in range(0, len(operands) - 2, 3)]
            real = reals[0] if step.op == "requantize" else self.elementwise(step.op[1:], reals)
        if step.op == "fake_quantize":
            dtype = step.options.get("quant_dtype", torch.int8)
        limits = quantization.limits_of(dtype, step.options)
        scale, zero_point = operands[-2:]
        q = self.quantize(real, scale, zero_point, dtype, limits, step.options["rounding"])
        return self.dequantize(q, scale, zero_point) if step.op == "fake_quantize" else q

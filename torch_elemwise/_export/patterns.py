"""Finds the formulas in a program that a target may have as one op.

The patterns of softmax and the norms are the nodes that their spellings build.
"""

import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from torch_elemwise._ir import nodes
from torch_elemwise._ir.layouts import CPU
from torch_elemwise._ir.nodes import Node
from torch_elemwise._ir.program import Atom, Step, Types
from torch_elemwise._ir.terms import Term
from torch_elemwise._spellings import norms
from torch_elemwise._spellings.tensors import Value

_FLOAT = torch.float32
# A pattern is built with these numbers, which no formula has of its own, and takes any there.
_LENGTH, _EPS, _LEAST, _MOST = 77, 0.0625, 11, 22
_VARIABLES = {_LENGTH: "length", _EPS: "eps", _LEAST: "least", _MOST: "most"}
# These differ from their first operand, or from clamp, only in gradients or strides.
_TRANSPARENT = ("detach", "with_slopes", "contiguous", "channels_last")
_CLAMPS = ("clamp_open", "clamp_split")
_Bindings = dict[Node | str, Atom]  # for a pattern's nodes, and for its variables by name


class Match(NamedTuple):
    """An occurrence of a formula, which computes in the dtypes of its pattern."""

    formula: str
    operands: Mapping[str, Atom]  # by the names of the variables, but for those with a `_`
    steps: frozenset[str]


def _variable(name: str, *shape: int) -> Node:
    return Node("input", [], name, shape, _FLOAT, CPU)


def _spelled(op: str, *arguments: Any) -> Node:
    x = Value.of(_variable("x", 2, _LENGTH), None, _FLOAT)
    return norms.SPELLINGS[op](x, *arguments, grad_enabled=False).read(False)


def _named(name: str, x: Term) -> Term:
    """Makes a step an operand of the match too."""
    return nodes.term(Node("named", [x.value], name, x.value.shape, x.dtype, CPU))


def _clamped(x: Term, least: float | None, most: float | None) -> Term:
    return nodes.term(nodes.step("clamp", [x.value, least, most], {}, x.dtype))


def _zero_point() -> Node:
    """Gives the zero point that PT2E chooses from the extremes, as te.optimize inlines it."""
    least, most = (nodes.term(_variable(name, 1)) for name in ("_amin", "_amax"))
    low, high = _named("x", _clamped(least, None, 0)), _clamped(most, 0, None)
    scale = _named("scale", _clamped((high - low) / _LENGTH, _EPS, None))
    return (_LEAST - (low / scale).round().to(torch.int32)).clamp(_LEAST, _MOST).value


def _codes() -> Iterator[Node]:
    """Gives the last steps of PT2E's quantizer, for each dtype and each way to cast to it."""
    x, zero_point = (nodes.term(_variable(name, 1)) for name in ("x", "zero_point"))
    codes = (x.round() + zero_point).clamp(_LEAST, _MOST)
    for dtype in (torch.uint8, torch.int8):
        yield from (codes.to(dtype).value, codes.to(torch.int32).to(dtype).value)


@functools.cache
def _patterns() -> dict[str, list[Node]]:
    """Gives the patterns of each formula, the largest first."""
    weight, bias = (Value.of(_variable(x, _LENGTH), None, _FLOAT) for x in ("weight", "bias"))
    affine = [(weight, bias), (weight, None), (None, None)]
    return {
        "softmax": [_spelled("softmax", -1)],
        "layer_norm": [_spelled("layer_norm", [_LENGTH], *pair, _EPS) for pair in affine],
        "rms_norm": [_spelled("rms_norm", [_LENGTH], x, _EPS) for x in (weight, None)],
        "zero_point": [_zero_point()],
        "codes": list(_codes()),
    }


class _Matcher:
    def __init__(self, steps: Mapping[str, Step], types: Mapping[str, Types]) -> None:
        self._types = types
        self._aliases: dict[Atom, Atom] = {}
        self.steps: dict[str, Step] = {}
        for name, (op, atoms, options) in steps.items():
            operands = tuple(self._aliases.get(x, x) for x in atoms)
            if self._changes_nothing(op, name, operands):
                self._aliases[name] = operands[0]
            elif op == "pow" and operands[1] == 2:
                self.steps[name] = Step("mul", operands[:1] * 2, options)
            else:
                self.steps[name] = Step("clamp" if op in _CLAMPS else op, operands, options)

    def _changes_nothing(self, op: str, name: str, operands: Sequence[Atom]) -> bool:
        if op not in ("cast", "rounded", *_TRANSPARENT) or operands[0] not in self._types:
            return False
        ends = {self._types[x].result for x in (name, str(operands[0]))}
        return op in _TRANSPARENT or ends == {_FLOAT}

    def bindings(self, pattern: Any, atom: Atom, bound: _Bindings) -> Iterator[_Bindings]:
        """Yields each way to extend `bound` so that the pattern stands for the atom."""
        key: Node | str | None
        if not isinstance(pattern, Node):
            key = _VARIABLES.get(pattern)
        else:
            key = pattern.detail if pattern.op in ("input", "named") else pattern
        if key is None or key in bound:
            if atom == (pattern if key is None else bound[key]):
                yield bound
            return
        bound = bound | {key: atom}
        if isinstance(key, str):
            if atom is not None:
                yield from self._all(getattr(pattern, "operands", ()), [atom], bound)
        elif isinstance(atom, str) and self._has_op_of(pattern, atom):
            operands = self.steps[atom].operands
            yield from self._all(pattern.operands, operands, bound)
            if pattern.op in ("add", "mul") and operands[0] != operands[1]:
                yield from self._all(pattern.operands, operands[::-1], bound)

    def _has_op_of(self, pattern: Node, name: str) -> bool:
        if name not in self.steps or self.steps[name].op != pattern.op:
            return False
        if pattern.op == "cast":
            return self._types[name].result == pattern.dtype
        return self._types[name].compute == (
            _FLOAT if pattern.dtype == torch.bool else pattern.dtype
        )

    def _all(
        self, patterns: Sequence[Any], atoms: Sequence[Atom], bound: _Bindings
    ) -> Iterator[_Bindings]:
        if not patterns:
            yield bound
            return
        for extended in self.bindings(patterns[0], atoms[0], bound):
            yield from self._all(patterns[1:], atoms[1:], extended)

    def match(self, formula: str, bound: _Bindings) -> Match:
        inner = {atom for key, atom in bound.items() if isinstance(key, Node)}
        aliases = {name for name, source in self._aliases.items() if source in inner}
        operands = {
            key: atom for key, atom in bound.items() if isinstance(key, str) and key[0] != "_"
        }
        return Match(formula, operands, frozenset(map(str, inner | aliases)))


def find_matches(
    steps: Mapping[str, Step], types: Mapping[str, Types], formulas: Collection[str]
) -> dict[str, list[Match]]:
    """Maps each step at which one of the formulas ends to its matches, the largest first."""
    if not formulas:
        return {}
    matcher, found = _Matcher(steps, types), dict[str, list[Match]]()
    for formula in formulas:
        for pattern in _patterns()[formula]:
            for name in (x for x, step in matcher.steps.items() if step.op == pattern.op):
                for bound in matcher.bindings(pattern, name, {}):
                    found.setdefault(name, []).append(matcher.match(formula, bound))
    return found

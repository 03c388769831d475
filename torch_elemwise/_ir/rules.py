"""What the Python layer knows of each elementwise op. The entries are in _ops."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch_elemwise._ir.table import STEPS, Formula, Rule
from torch_elemwise._ir.terms import Term

_Function = TypeVar("_Function", bound=Callable[..., object])


def rule(
    *partials: Formula | None,
    definition: Formula | None = None,
    inlined_on: tuple[str, ...] = ("cpu", "cuda"),
    **traits: Any,
) -> Callable[[_Function], _Function]:
    """Decorates an op's public function.

    Args:
        partials: For each operand, (g, result, *operands) -> g times the partial derivative, in our
            ops and in the compute type. That is both the operand's gradient and its share of the
            result's tangent. None stands for a derivative of 0; an op that gives bool has none.
            With g as the last factor, the rest is computed only once for a broadcast operand.
        definition: The op in the primitives of _export/lower.py, unless it is one of them or a
            composite.
        inlined_on: The devices on which Inductor gets that definition, to fuse with its neighbours.
            Elsewhere it calls our kernel, which is faster or is right where its own code is not.
        linear_in: The sets of operands in which the op is linear, each with a 1 for its members.
        may_wrap: An integer result may lie outside the dtype of the operands.
        reads_only_sign: The derivative needs no more of the result, so a rounded one will do.
    """

    def record(function: _Function) -> _Function:
        STEPS[function.__name__].rule = Rule(partials, definition, inlined_on, **traits)
        return function

    return record


def define(name: str, *operands: Term) -> Term:
    definition = STEPS[name].rule.definition
    return definition(*operands) if definition else getattr(operands[0], name)(*operands[1:])


def differentiate(name: str, g: Term, result: Term, x: Term) -> Term:
    """The partial derivative of an op with one operand, times `g`."""
    (partial,) = STEPS[name].rule.partials
    return partial(g, result, x) if partial else g.constant(0)


def rule_of_sum(name: str, **traits: Any) -> Callable[[_Function], _Function]:
    """The rule of ``name(x + y)``."""

    def partial(g: Term, result: Term, x: Term, y: Term) -> Term:
        return differentiate(name, g, result, x + y)

    def definition(x: Term, y: Term) -> Term:
        return define(name, define("add", x, y))

    return rule(partial, partial, definition=definition, **traits)

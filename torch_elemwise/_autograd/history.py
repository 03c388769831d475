"""Which results of a program need a gradient, and which of them share a node of autograd's graph.

Each result is linked only to the inputs that it has a derivative by. Results share a node only if
they share costly work, whose saved tensors PyTorch too would free at the first backward pass.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from torch_elemwise._autograd.chain_rule import Typing
from torch_elemwise._ir.program import Graph
from torch_elemwise._ir.table import STEPS, Op
from torch_elemwise._ir.typed import TypedGraph


class Part(NamedTuple):
    text: str  # the program of these outputs alone
    outputs: tuple[int, ...]
    inputs: tuple[int, ...]
    linked: frozenset[int]  # the inputs by which they have a derivative


def is_costly(op: Op) -> bool:
    return not op.is_cheap and any(op.rule.partials)


def grouped(outputs: Sequence[tuple[frozenset[int], int]]) -> list[list[int]]:
    """Each output has the inputs that it is linked to, and a bit for each costly step behind it."""
    groups: list[list[int]] = []
    for i, (linked, costly) in enumerate(outputs):
        if linked:
            shared = (x for x in groups if outputs[x[0]][0] == linked and outputs[x[0]][1] & costly)
            group = next(shared, None)
            groups.append([i]) if group is None else group.append(i)
    return groups


@functools.lru_cache(maxsize=1024)
def parts_of(text: str, typing: Typing, wanted: tuple[bool, ...]) -> list[Part]:
    """An output that is in no part needs no gradient."""
    typed = TypedGraph(text, typing.kinds)
    program = typed.program
    linked = {name: frozenset([i] * wanted[i]) for i, name in enumerate(program.inputs)}
    costly = dict.fromkeys(program.inputs, 0)  # a bit for each such step behind a value
    for position, (name, step) in enumerate(program.steps.items()):
        varying = [x for x in step.names() if not (typed.terms[x].fixed or typed.terms[name].fixed)]
        linked[name] = frozenset().union(*[linked[x] for x in varying])
        own = (is_costly(STEPS[step.op]) and bool(linked[name])) << position
        costly[name] = functools.reduce(int.__or__, [costly[x] for x in varying], own)

    groups = grouped(
        [(frozenset() if typed.terms[x].fixed else linked[x], costly[x]) for x in program.outputs]
    )
    graph = Graph()
    inputs = [graph.input() for _ in program.inputs]
    outputs = graph.inline(program, inputs)
    parts = []
    for group in groups:
        own_text, reads = text, inputs
        if len(group) < len(outputs):
            own_text, reads = graph.write([str(outputs[i]) for i in group])
        links = linked[program.outputs[group[0]]]
        parts.append(Part(own_text, tuple(group), tuple(map(inputs.index, reads)), links))
    return parts

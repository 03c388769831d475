"""Which results of a program need a gradient, and which of them share a node of autograd's graph.

Each result is linked only to the inputs that it has a derivative by. Results share a node only if
they share costly work, whose saved tensors PyTorch too would free at the first backward pass.
"""

import functools
from typing import NamedTuple

from torch_elemwise._autograd.chain_rule import Typing
from torch_elemwise._ir.program import Graph
from torch_elemwise._ir.table import STEPS
from torch_elemwise._ir.typed import TypedGraph


class Part(NamedTuple):
    text: str  # the program of these outputs alone
    outputs: tuple[int, ...]
    inputs: tuple[int, ...]
    linked: frozenset[int]  # the inputs by which they have a derivative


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
        op = STEPS[step.op]
        own = (not op.is_cheap and any(op.rule.partials) and bool(linked[name])) << position
        costly[name] = functools.reduce(int.__or__, [costly[x] for x in varying], own)

    groups: list[list[int]] = []
    for i, name in enumerate(program.outputs):
        if linked[name] and not typed.terms[name].fixed:
            leaders = ((group, program.outputs[group[0]]) for group in groups)
            shared = (
                x for x, y in leaders if linked[y] == linked[name] and costly[y] & costly[name]
            )
            group = next(shared, None)
            groups.append([i]) if group is None else group.append(i)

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

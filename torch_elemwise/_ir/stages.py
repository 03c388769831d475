"""Cuts a graph of any size into fused programs that are within the limits."""

import math
from collections.abc import Container, Sequence
from typing import NamedTuple

from torch_elemwise._ir.program import Graph
from torch_elemwise._ir.table import REDUCTIONS
from torch_elemwise._runtime.extension import _C


class Stage(NamedTuple):
    text: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


def split(
    graph: Graph, outputs: Sequence[str], uncut: Container[str] = (), most_steps: int = _C.max_ops
) -> list[Stage]:
    """Each stage is the longest run of the remaining steps that fits, and ends at no `uncut` step.

    Inputs need no stage.
    """
    _, steps = graph.reach(outputs)
    last_use: dict[str, float] = {
        name: i for i, step in enumerate(steps) for name in graph.steps[step].names()
    }
    last_use.update(dict.fromkeys(outputs, math.inf))
    stages, start = [], 0
    while start < len(steps):
        inputs: set[str] = set()
        live: dict[str, None] = {}
        stop, lasting, reductions = min(start + most_steps, len(steps)), 0, 0
        for end in range(start, stop):
            operands = dict.fromkeys(graph.steps[steps[end]].names())
            inputs.update(name for name in operands if name not in live)
            lasting += last_use[steps[end]] >= stop  # these are outputs wherever the cut falls
            reductions += graph.steps[steps[end]].op in REDUCTIONS
            if len(inputs) > _C.max_inputs or lasting > _C.max_outputs:
                break
            for name in (x for x in operands if last_use[x] == end):
                live.pop(name, None)
            live[steps[end]] = None
            has_room = len(inputs) + len(live) + reductions <= _C.max_operands
            if has_room and len(live) <= _C.max_outputs and steps[end] not in uncut:
                cut, results = end + 1, tuple(live)
        text, names = graph.write(results, given=inputs)
        stages.append(Stage(text, tuple(names), results))
        start = cut
    return stages

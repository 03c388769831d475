"""Cuts a graph of any size into fused programs that are within the limits."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch_elemwise._ir.program import Graph
from torch_elemwise._runtime.extension import _C


class Stage(NamedTuple):
    text: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


def split(graph: Graph, outputs: Sequence[str]) -> list[Stage]:
    """Each stage is the longest run of the remaining steps that fits. Inputs need no stage."""
    _, steps = graph.reach(outputs)
    last_use: dict[str, float] = {
        name: i for i, step in enumerate(steps) for name in graph.steps[step].names()
    }
    last_use.update(dict.fromkeys(outputs, math.inf))
    stages, start = [], 0
    while start < len(steps):
        inputs: set[str] = set()
        made: set[str] = set()
        live: dict[str, None] = {}
        for end in range(start, min(start + _C.max_ops, len(steps))):
            operands = graph.steps[steps[end]].names()
            inputs.update(name for name in operands if name not in made)
            if len(inputs) > _C.max_inputs:
                break
            made.add(steps[end])
            live = {name: None for name in (*live, steps[end]) if last_use[name] > end}
            if len(live) <= _C.max_outputs:
                cut, results = end + 1, tuple(live)
        text, names = graph.write(results, given=inputs)
        stages.append(Stage(text, tuple(names), results))
        start = cut
    return stages

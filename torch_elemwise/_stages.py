"""Cuts a graph of any size into fused programs that are within the limits."""

import math
from collections.abc import MutableMapping, Sequence
from typing import Any, NamedTuple

from torch_elemwise._dispatch import call_fused
from torch_elemwise._extension import _C
from torch_elemwise._program import Graph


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


def run(stages: Sequence[Stage], values: MutableMapping[str, Any], weak: Sequence[str]) -> None:
    """Adds each stage's outputs to `values`. `weak` names the tensors that stand for numbers."""
    for text, inputs, outputs in stages:
        mask = sum(1 << i for i, name in enumerate(inputs) if name in weak) if weak else 0
        results = call_fused(tuple([values[name] for name in inputs]), text, mask)
        values.update(zip(outputs, results, strict=True))

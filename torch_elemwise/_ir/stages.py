"""Cuts a graph of any size into fused programs that are within the limits."""

import math
from collections.abc import Container, Sequence
from typing import NamedTuple

from torch_elemwise._ir.nodes import post_order
from torch_elemwise._ir.program import Graph, Program
from torch_elemwise._ir.table import REDUCTIONS
from torch_elemwise._runtime.extension import _C


class Stage(NamedTuple):
    program: Program
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


def _deepest_first(graph: Graph, steps: Sequence[str], outputs: Sequence[str]) -> list[str]:
    """Orders steps so that few values wait for their readers, as a cast of an input would."""
    operands: dict[str, list[str]] = {}
    depths: dict[str, int] = {}
    for name in steps:
        computed = [x for x in graph.steps[name].names() if x in depths]
        operands[name] = sorted(computed, key=depths.__getitem__, reverse=True)
        depths[name] = 1 + max(map(depths.__getitem__, computed), default=0)
    roots = sorted([x for x in outputs if x in depths], key=depths.__getitem__)
    return post_order(roots, operands.__getitem__)


def split(
    graph: Graph, outputs: Sequence[str], uncut: Container[str] = (), most_steps: int = _C.max_ops
) -> list[Stage]:
    """Cuts the steps that `outputs` need into stages, none of which ends at an `uncut` step.

    A stage is as long as fits, unless one of over half that length hands fewer values on.
    """
    _, steps = graph.reach(outputs)
    if not uncut:  # or a stage might end at a cast between steps that must stay together
        steps = _deepest_first(graph, steps, outputs)
    last_use: dict[str, float] = {
        name: i for i, step in enumerate(steps) for name in graph.steps[step].names()
    }
    last_use.update(dict.fromkeys(outputs, math.inf))
    stages, start = [], 0
    while start < len(steps):
        inputs: set[str] = set()
        live: dict[str, None] = {}
        stop, lasting, reductions = min(start + most_steps, len(steps)), 0, 0
        cut, fewest = start, 0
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
                handed_on = sum(last_use[name] != math.inf for name in live)
                if handed_on <= fewest or end + 1 - start > 2 * (cut - start):
                    cut, fewest, results = end + 1, handed_on, tuple(live)
        program, names = graph.write(results, given=inputs)
        stages.append(Stage(program, tuple(names), results))
        start = cut
    return stages

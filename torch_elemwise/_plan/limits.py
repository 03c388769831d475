"""Turns a loop into passes, of which it takes several if it is past the limits of a program."""

from collections.abc import Callable, Mapping, Sequence

import torch

from torch_elemwise._ir.layouts import Shape
from torch_elemwise._ir.program import Program
from torch_elemwise._ir.stages import split
from torch_elemwise._plan.loops import Loop
from torch_elemwise._plan.passes import Access, Pass, Source
from torch_elemwise._runtime.extension import _C

# A longer chain of steps on single values is not computed again by each pass that needs it.
_MOST_REPEATED_STEPS = 16

_NewBuffer = Callable[[Shape, torch.dtype, torch.device], Access]


def _pass(
    loop: Loop, program: Program, outputs: Sequence[Access], inputs: Sequence[Access]
) -> Pass:
    """Makes a pass, with the row's axes last."""
    order = [*[axis for axis in range(len(loop.axes)) if axis not in loop.row], *loop.row]

    def ordered(values: Shape) -> Shape:
        return tuple([values[axis] for axis in order])

    written, read = ([x._replace(strides=ordered(x.strides)) for x in y] for y in (outputs, inputs))
    return Pass(program, ordered(loop.axes), written, read, len(loop.row), loop.device)


def _pass_for(
    loop: Loop, outputs: Sequence[tuple[Access, str]], known: Mapping[str, Access]
) -> Pass:
    program, inputs = loop.graph.write([name for _, name in outputs], given=known)
    return _pass(loop, program, [target for target, _ in outputs], [known[x] for x in inputs])


def _independent_outputs(loop: Loop) -> list[list[tuple[Access, str]]]:
    """Groups the outputs that read a common tensor, as those of one parameter's update do."""
    leaders: dict[str, str] = {x: x for x, y in loop.inputs.items() if any(y.strides)}

    def leader_of(name: str) -> str:
        while leaders[name] != name:
            leaders[name] = name = leaders[leaders[name]]
        return name

    depths: dict[str, int] = {}  # of the steps that read only single values, such as a rate
    for name, step in loop.graph.steps.items():
        found = [leader_of(x) for x in step.names() if x in leaders]
        depths[name] = 1 + max([depths.get(x, 0) for x in step.names()], default=0)
        if found or depths[name] > _MOST_REPEATED_STEPS:
            leaders.update(dict.fromkeys([*found, name], found[0] if found else name))
    groups: dict[str, list[tuple[Access, str]]] = {}
    for output in loop.outputs:
        groups.setdefault(leader_of(output[1]) if output[1] in leaders else "", []).append(output)
    return list(groups.values())


def passes_of(loop: Loop, input_count: int, new_buffer: _NewBuffer) -> list[Pass]:
    """Gives a loop's passes."""
    if loop.fits(loop.outputs):
        return [_pass_for(loop, loop.outputs, loop.inputs)] if loop.outputs else []
    passes = []
    for outputs in _independent_outputs(loop):
        if loop.fits(outputs):
            passes.append(_pass_for(loop, outputs, loop.inputs))
        else:
            passes += _in_stages(loop, outputs, input_count, new_buffer)
    return passes


def _in_stages(
    loop: Loop, wanted: Sequence[tuple[Access, str]], input_count: int, new_buffer: _NewBuffer
) -> list[Pass]:
    """Gives passes of which a later one reads a step from its target, or from a new buffer."""
    targets: dict[str, list[Access]] = {}
    for target, name in wanted:
        targets.setdefault(name, []).append(target)
    stages = split(loop.graph, list(targets))
    read = {name for stage in stages for name in stage.inputs}
    known, passes = dict(loop.inputs), []
    for program, inputs, outputs in stages:
        for name in outputs:
            own = targets.get(name, [])
            is_read_again = name in read or len(own) > 1
            can_be_read = (
                bool(own) and own[-1].source is Source.MEMORY and own[-1].buffer >= input_count
            )
            if own and (can_be_read or not is_read_again):
                known[name] = own.pop()
            else:
                known[name] = new_buffer(loop.axes, loop.dtypes[name], loop.device)
        passes.append(_pass(loop, program, [known[x] for x in outputs], [known[x] for x in inputs]))
    copies = [(target, name) for name, own in targets.items() for target in own]
    for first in range(0, len(copies), _C.max_outputs):
        passes.append(_pass_for(loop, copies[first : first + _C.max_outputs], known))
    return passes

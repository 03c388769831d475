"""A plan as plain data, in the form that csrc/python/plans.cpp reads.

Each size in it is a *slot*: the position among `steps` of the one that computes it.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from torch_elemwise._ir.program import Program
from torch_elemwise._ir.sizes import SizeStep, SizeSteps
from torch_elemwise._plan.passes import Access, Buffer, Pass, Standalone


class Plan(NamedTuple):
    """Specialisation in csrc/python/plans.h explains the fields."""

    steps: list[SizeStep]
    buffers: list[tuple[Any, ...]]
    passes: list[tuple[Any, ...]]
    writes: list[tuple[int, bool]]
    results: Sequence[int]
    backwards: Sequence[tuple[Any, ...]]
    finish: Callable[..., Any] | None
    finish_sizes: list[int]


def make_plan(
    steps: SizeSteps,
    results: Sequence[int],
    *,
    buffers: Mapping[int, Buffer] | None = None,
    passes: Sequence[Pass] = (),
    saved: Collection[int] = (),
    writes: Mapping[int, bool] | None = None,
    backwards: Sequence[tuple[Any, ...]] = (),
    finish: Callable[..., Any] | None = None,
    finish_sizes: Sequence[Any] = (),
) -> Plan:
    """Takes the new buffers by position. Those that are neither results nor saved are temporary."""
    slots, lasting = steps.slots_of, {*results, *saved}

    def rows(accesses: Sequence[Access]) -> list[tuple[Any, ...]]:
        return [(*x[:3], steps.slot_of(x.offset), slots(x.strides)) for x in accesses]

    buffer_rows = [
        (slots(x.shape), slots(x.strides), x.dtype, x.device, i not in lasting)
        for i, x in (buffers or {}).items()
    ]

    def work(program: Program | Standalone) -> tuple[Any, ...]:
        if isinstance(program, Program):
            return program.script, 0, ()
        return None, program.kernel, slots(program.integers)

    pass_rows = [
        (*work(x.program), slots(x.axes), rows(x.outputs), rows(x.inputs), x.row_rank, x.device)
        for x in passes
    ]
    wanted = slots(finish_sizes)
    return Plan(
        steps.steps,
        buffer_rows,
        pass_rows,
        list((writes or {}).items()),
        results,
        backwards,
        finish,
        wanted,
    )

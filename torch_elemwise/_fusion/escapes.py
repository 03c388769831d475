"""Gives values to the stand-ins that outlive their function, as in `self.last = x * 2`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from torch_elemwise._fusion.refusals import refusal
from torch_elemwise._fusion.stand_ins import StandIn, make_real
from torch_elemwise._fusion.tape import Entry, may_share_memory, memory_of
from torch_elemwise._spellings.views import RESHAPES


def _views_behind(tape: Sequence[Entry], slot: int) -> tuple[int, int, list[int]]:
    """Gives the slot that made a tensor's memory, one for all of it, and the views since."""
    whole, views = slot, list[int]()
    while may_share_memory(tape[slot]):
        entry, operand = tape[slot], tape[slot].operands()[0]
        if entry.returns == "shared":
            whole, views = operand, [slot, *views]
            may_copy = entry.name in (*RESHAPES, "contiguous", "to")
            is_stale = may_copy and any(x.returns == "written" for x in tape[slot:])
            if is_stale or len(entry.operands()) > 1:
                cause = "the function keeps its result, which may or may not be a view"
                raise refusal(entry.function, cause, place=entry.place)
        slot = operand
    return slot, whole, views


def results_beside(
    escaped: Mapping[int, StandIn],
    outputs: Sequence[int],
    tape: Sequence[Entry],
    inputs: Mapping[int, Tensor],
    numbers: Sequence[Any],
    run: Callable[[tuple[int, ...]], Sequence[Tensor]],
) -> list[Tensor]:
    """Gives the outputs, and makes escaped stand-ins real. A view stays one, for later writes."""
    memories = {memory_of(tape, slot) for slot in escaped}.difference(inputs)
    sharing = [*escaped, *[slot for slot in outputs if memory_of(tape, slot) in memories]]
    origins = {slot: _views_behind(tape, slot) for slot in sharing}
    # Of each memory, the slot whose tensor it is to be.
    owners = {memory: slot for slot, (memory, _, views) in origins.items() if not views}
    for memory, whole, _ in origins.values():
        owners.setdefault(memory, memory if memory in inputs else whole)
    slots = [slot for slot in outputs if slot not in origins]
    slots += [slot for slot in owners.values() if slot not in inputs]
    tensors = {**inputs, **dict(zip(slots, run(tuple(slots)), strict=True))}
    for slot in (x for x in owners.values() if x in escaped):
        make_real(escaped[slot], tensors.pop(slot))
        tensors[slot] = escaped[slot]
    for slot, (memory, _, views) in origins.items():
        tensor = base = tensors[owners[memory]]
        for view in views:
            tensor = tape[view].called({tape[view].operands()[0]: tensor}.__getitem__, numbers)
        if views and slot in escaped:
            make_real(escaped[slot], tensor.view_as(tensor) if tensor is base else tensor)
        tensors[slot] = escaped.get(slot, tensor)
    return [tensors[slot] for slot in outputs]

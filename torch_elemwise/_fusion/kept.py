"""Gives values to the stand-ins that a function has kept, as in `self.last = x * 2`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_elemwise._flow.views import COPIES, MAY_COPY, SPLITS
from torch_elemwise._fusion.refusals import refusal
from torch_elemwise._fusion.stand_ins import StandIn, make_real
from torch_elemwise._fusion.tape import Entry


def _views_behind(tape: Sequence[Entry], slot: int) -> tuple[int, int, list[int]]:
    """The slot that made a tensor's memory, one that stands for all of it, and the views since."""
    whole, views = slot, list[int]()
    while tape[slot].returns != "new" and (
        tape[slot].name not in COPIES or tape[slot].name in MAY_COPY
    ):
        entry, operand = tape[slot], tape[slot].operands()[0]
        if entry.returns == "shared":
            whole, views = operand, [slot, *views]
            may_copy = entry.name in (*MAY_COPY, "contiguous", "to")
            is_stale = may_copy and any(x.returns == "written" for x in tape[slot:])
            if is_stale or len(entry.operands()) > 1:
                cause = "the function keeps its result, which may or may not be a view"
                raise refusal(entry.function, cause, place=entry.place)
        slot = operand
    return slot, whole, views


def _view_again(entry: Entry, tensor: Tensor, numbers: Sequence[Any]) -> Tensor:
    args, kwargs = entry.arguments(lambda _: tensor, numbers.__getitem__)
    with torch.set_grad_enabled(
        entry.is_enabled or (torch.is_grad_enabled() and not entry.is_detached)
    ):
        found = entry.function(*args, **kwargs)
    return found[entry.output] if entry.name in SPLITS else found


def results_beside(
    kept: Mapping[int, StandIn],
    outputs: Sequence[int],
    tape: Sequence[Entry],
    inputs: Mapping[int, Tensor],
    numbers: Sequence[Any],
    run: Callable[[Sequence[int]], Sequence[Tensor]],
) -> list[Tensor]:
    """`kept` are by slot, and `run` computes slots. A kept view stays a view, for later writes."""
    origins = {slot: _views_behind(tape, slot) for slot in kept}
    # Of each memory, the slot whose tensor it is to be.
    owners = {memory: slot for slot, (memory, _, views) in origins.items() if not views}
    for memory, whole, _ in origins.values():
        owners.setdefault(memory, memory if memory in inputs else whole)
    slots = [slot for slot in outputs if slot not in kept]
    count = len(slots)
    slots += [slot for slot in owners.values() if slot not in inputs]
    computed = run(slots)
    results = iter(computed[:count])
    tensors = {**inputs, **dict(zip(slots[count:], computed[count:], strict=True))}
    del computed
    for slot in (x for x in owners.values() if x in kept):
        make_real(kept[slot], tensors.pop(slot))
        tensors[slot] = kept[slot]
    for slot, (memory, _, views) in origins.items():
        tensor = base = tensors[owners[memory]]
        for view in views:
            tensor = _view_again(tape[view], tensor, numbers)
        if views:
            make_real(kept[slot], tensor.view_as(tensor) if tensor is base else tensor)
    return [kept[slot] if slot in kept else next(results) for slot in outputs]

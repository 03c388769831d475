"""Makes the calls of a tape in PyTorch, one by one."""

from collections.abc import Collection, Container, Mapping, Sequence
from typing import Any

from torch import Tensor

from torch_elemwise._fusion.stand_ins import StandIn, make_real
from torch_elemwise._fusion.tape import Entry, origins_of
from torch_elemwise._runtime.torch_private import base_of


def make_calls(
    tape: Sequence[Entry],
    calls: Mapping[int, Sequence[int]],
    values: dict[int, Tensor],
    numbers: Sequence[Any],
    stand_ins: Mapping[int, StandIn],
    rebased: Container[int] = (),
) -> None:
    """Adds the tensor of each slot of `calls` to `values`, and then drops those that it lists.

    One of `stand_ins` becomes that tensor at once, so that later calls make views of it. The views
    at `rebased` pass their gradients straight to their base, as those do that a write has followed.
    """
    start = -1
    results: Sequence[Tensor] = ()
    for slot, unneeded in calls.items():
        entry = tape[slot]
        if slot - entry.output != start:  # the entries of one call follow each other
            start, results = slot - entry.output, entry.called(values.__getitem__, numbers)
        tensor = results[entry.output]
        if slot in rebased and tensor.requires_grad and (base := base_of(tensor)) is not None:
            tensor = base.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        if slot in stand_ins:
            is_operand = any(tensor is values[x] for x in entry.operands())
            make_real(stand_ins[slot], tensor.view_as(tensor) if is_operand else tensor)
        values[slot] = stand_ins.get(slot, tensor)
        for x in unneeded:
            del values[x]


def run_unfused(
    tape: Sequence[Entry],
    inputs: Mapping[int, Tensor],
    numbers: Sequence[Any],
    outputs: Collection[int],
    escaped: Mapping[int, StandIn],
) -> list[Tensor]:
    """Runs a whole tape, gives the outputs, and makes the escaped stand-ins real."""
    calls: dict[int, list[int]] = {slot: [] for slot, entry in enumerate(tape) if entry.name}
    last_uses = {x: slot for slot in calls for x in (slot, *tape[slot].operands())}
    for x in last_uses.keys() - outputs:
        calls[last_uses[x]].append(x)
    origins, values = origins_of(tape), dict(inputs)
    make_calls(tape, calls, values, numbers, {origins[x]: y for x, y in escaped.items()})
    return [values[slot] for slot in outputs]

"""Gives values to the stand-ins that outlive their tape, as in `self.last = x * 2`."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from torch_elemwise._fusion.refusals import refusal
from torch_elemwise._fusion.stand_ins import StandIn, make_real
from torch_elemwise._fusion.tape import Entry, may_share_memory, memories_of, origins_of
from torch_elemwise._fusion.unfused import make_calls
from torch_elemwise._spellings.views import RESHAPES


def _check_view(entry: Entry, is_written_later: bool) -> None:
    may_copy = entry.name in (*RESHAPES, "contiguous", "to")
    if (may_copy and is_written_later) or len(entry.operands()) > 1:
        cause = "the function keeps its result, which may or may not be a view"
        raise refusal(entry.function, cause, place=entry.place)


class Escapes:
    """Says which slots of a tape to compute, and makes the others of those, as PyTorch's views.

    An escaped view so stays one, for later writes.
    """

    def __init__(
        self, tape: Sequence[Entry], outputs: Sequence[int], escaped: Sequence[int]
    ) -> None:
        memories, origins = memories_of(tape), origins_of(tape)
        # The last slot that stands for each tensor, and the last write to each memory.
        latest = {origin: slot for slot, origin in enumerate(origins)}
        written = {memories[i]: i for i, entry in enumerate(tape) if entry.returns == "written"}
        kept = {memories[slot] for slot in escaped if tape[memories[slot]].name}
        views: dict[int, Entry] = {}
        owners: dict[int, None] = {}
        for slot in (*escaped, *[x for x in outputs if memories[x] in kept]):
            slot = origins[slot]
            while may_share_memory(entry := tape[slot]) and slot not in views:
                _check_view(entry, written.get(memories[slot], -1) > slot)
                views[slot], slot = entry, origins[entry.operands()[0]]
            if memories[slot] in kept:
                owners[memories[slot]] = None
        self._tape, self._outputs = list(tape), [origins[x] for x in outputs]
        self._escaped = [origins[slot] for slot in escaped]
        self._views = dict.fromkeys(sorted(views), ())
        self._sources = {slot: origins[slot] for x in views.values() for slot in x.operands()}
        others = [x for x in outputs if origins[x] not in views and origins[x] not in owners]
        self.computed = (*others, *[latest[x] for x in owners])
        self._owners = owners
        self._origins = [origins[slot] for slot in self.computed]

    def finish(
        self,
        computed: Sequence[Tensor],
        stand_ins: Sequence[StandIn],
        inputs: Mapping[int, Tensor],
        numbers: Sequence[Any],
    ) -> list[Tensor]:
        """Takes the tensors of `self.computed`, makes the stand-ins real, and gives the outputs."""
        escaped = dict(zip(self._escaped, stand_ins, strict=True))
        values = dict(zip(self._origins, computed, strict=True))
        for slot in self._owners:
            if slot in escaped:
                make_real(escaped[slot], values[slot])
                values[slot] = escaped[slot]
        if self._views:
            values = _ByOrigin(self._sources, {**inputs, **values})
            make_calls(self._tape, self._views, values, numbers, escaped)
        return [values[slot] for slot in self._outputs]


class _ByOrigin(dict[int, Tensor]):
    """Holds tensors by the slots that made them, and finds them by later slots too."""

    def __init__(self, origins: Mapping[int, int], values: Mapping[int, Tensor]) -> None:
        super().__init__(values)
        self._origins = origins

    def __missing__(self, slot: int) -> Tensor:
        return self[self._origins[slot]]

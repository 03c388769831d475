"""Gives values to the stand-ins that outlive their tape, as in `self.last = x * 2`."""

from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

from torch import Tensor

from torch_elemwise._fusion.links import Links
from torch_elemwise._fusion.refusals import refusal
from torch_elemwise._fusion.stand_ins import StandIn, make_real
from torch_elemwise._fusion.tape import Entry, may_share_memory, memories_of, origins_of
from torch_elemwise._fusion.unfused import make_calls
from torch_elemwise._spellings.views import RESHAPES


def _check_view(entry: Entry, is_written_later: bool, steady: Container[int]) -> None:
    """Raises unless PyTorch can make the view at the end, from the inputs at `steady` too."""
    may_copy = entry.name in (*RESHAPES, "contiguous", "to")
    if (may_copy and is_written_later) or any(x not in steady for x in entry.operands()[1:]):
        cause = "the function keeps its result, which may or may not be a view"
        raise refusal(entry.function, cause, place=entry.place)


class Escapes:
    """Says which slots of a tape to compute, and makes the others of those, as PyTorch's views.

    An escaped view so stays one, for later writes. Tensors go by the slots that made them.
    """

    def __init__(
        self, tape: Sequence[Entry], outputs: Sequence[int], escaped: Sequence[int], has_links: bool
    ) -> None:
        self._tape, self._outputs, self._escaped = list(tape), outputs, escaped
        self._memories, self._origins = memories, origins = memories_of(tape), origins_of(tape)
        written = {memories[i]: i for i, entry in enumerate(tape) if entry.returns == "written"}
        kept = dict.fromkeys(memories[slot] for slot in escaped if tape[memories[slot]].name)
        wanted = [origins[x] for x in (*escaped, *[x for x in outputs if memories[x] in kept])]
        steady = {i for i, entry in enumerate(tape) if not entry.name and i not in written}
        views = set[int]()
        for slot in wanted:
            while may_share_memory(entry := tape[slot]) and slot not in views:
                _check_view(entry, written.get(memories[slot], -1) > slot, steady)
                views.add(slot)
                slot = origins[entry.operands()[0]]
        self._views: dict[int, dict[int, Sequence[int]]] = {}  # the calls, by their memory
        for slot in sorted(views):
            self._views.setdefault(memories[slot], {})[slot] = ()
        self._rebased = {x for x in views if written.get(memories[x], -1) > x}
        latest = {origin: slot for slot, origin in enumerate(origins)}
        others = [x for x in outputs if origins[x] not in views and origins[x] not in kept]
        self._computed = (*others, *[latest[x] for x in kept])
        links = Links(tape, self._computed, views.intersection(wanted)) if has_links else None
        self._links = links if links and links.fed else None

    def run(
        self,
        compute: Callable[[tuple[int, ...]], Sequence[Tensor]],
        stand_ins: Sequence[StandIn],
        inputs: Mapping[int, Tensor],
        numbers: Sequence[Any],
    ) -> list[Tensor]:
        """Has some slots computed, makes the stand-ins real, and gives the outputs."""
        origins, links = self._origins, self._links
        if links:
            links.check_count(inputs.values())
        old_values = links.old_values(inputs) if links else {}
        escaped = {origins[slot]: x for slot, x in zip(self._escaped, stand_ins, strict=True)}
        values = _ByOrigin(inputs)
        values.origins = origins
        for slot, tensor in zip(self._computed, compute(self._computed), strict=True):
            if (stand_in := escaped.get(origins[slot])) is not None:
                make_real(stand_in, tensor)
            values[origins[slot]] = tensor if stand_in is None else stand_in
        unmade = dict(self._views)

        def view_at(slot: int) -> Tensor:
            calls = unmade.pop(self._memories[slot], {})
            make_calls(self._tape, calls, values, numbers, escaped, self._rebased)
            return values[slot]

        if links:
            linked = links.add(
                [values[x] for x in self._computed], inputs, old_values, numbers, view_at
            )
            values.update(zip(map(origins.__getitem__, self._computed), linked, strict=True))
        for memory in list(unmade):
            view_at(memory)
        return [values[slot] for slot in self._outputs]


class _ByOrigin(dict[int, Tensor]):
    """Holds tensors by the slots that made them, and finds them by their later slots too."""

    origins: Sequence[int]

    def __missing__(self, slot: int) -> Tensor:
        return super().get(self.origins[slot])  # type: ignore[return-value]

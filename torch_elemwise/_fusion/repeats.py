"""Returns an argument, or one result twice, around a program that needs no plan."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from torch_elemwise._fusion.executable import Executable, Source
from torch_elemwise._fusion.tape import Entry


def _tensor_of(tape: Sequence[Entry], slot: int) -> int:
    """Gives the slot of the input that this slot is, or else the slot itself."""
    first = slot
    while tape[first].returns == "same":
        first = tape[first].operands()[0]
    return slot if tape[first].name else first


def computed_among(tape: Sequence[Entry], outputs: Sequence[int]) -> list[int]:
    """Lists the outputs that are not inputs, each once."""
    return [slot for slot in dict.fromkeys(outputs) if tape[_tensor_of(tape, slot)].name]


def with_repeats(
    executable: Executable, tape: Sequence[Entry], outputs: Sequence[int]
) -> Executable:
    """Makes the executable of the computed outputs give all the outputs."""
    computed = computed_among(tape, outputs)
    if len(computed) == len(outputs):
        return executable
    given = {x: Source(True, _tensor_of(tape, x)) for x in outputs if x not in computed}
    extended, count = executable.also_reading(given.values()), len(executable.sources)
    indices = dict(zip(given, extended.indices_of(given.values()), strict=True))
    places = [(True, indices[x]) if x in given else (False, computed.index(x)) for x in outputs]

    def run(inputs: tuple[Any, ...], text: str) -> Sequence[Tensor]:
        results = executable.run(inputs[:count], text)
        return [inputs[i] if is_input else results[i] for is_input, i in places]

    return extended._replace(run=run)

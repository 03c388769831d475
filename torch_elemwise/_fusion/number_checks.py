"""Raises PyTorch's errors for numbers that an op does not take, as for -1e9 beside float16.

A known op is recorded without PyTorch's seeing its numbers, and a replay records nothing. So each
executable has PyTorch judge its numbers, and later ones too unless they lie in a range that it
accepts.
"""

from collections import ChainMap
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from torch_elemwise._fusion.checks import Rejected, sample_call
from torch_elemwise._fusion.executable import Executable
from torch_elemwise._fusion.tape import OURS, Entry
from torch_elemwise._runtime.torch_sizes import example_number
from torch_elemwise._spellings.calls import SHAPED

# The largest magnitudes of the dtypes, to which PyTorch may convert a number.
_LIMITS = {int: (2**63 - 1, 2**31 - 1, 32767, 127), float: (1e308, 3e38, 65504.0, 127.0)}
# The positions of the numbers that a call reads, and what has PyTorch make it with some.
_Call = tuple[list[int], Callable[[Any], Any]]


def _judge(call: Callable[[Any], Any], numbers: Any) -> None:
    try:
        call(numbers)
    except Rejected as rejected:
        raise rejected.error from None


def _calls_with_numbers(tape: Sequence[Entry]) -> list[_Call]:
    """Views and our own ops check their numbers themselves."""
    entries = [x for x in tape if x.function and x.dtype and x.name not in SHAPED]
    entries = [x for x in entries if not x.name.startswith(OURS) and x.numbers()]
    return [(x.numbers(), sample_call(tape, x)) for x in entries]


def check_numbers(
    tape: Sequence[Entry], numbers: Sequence[Any], unknown: Collection[int] = ()
) -> None:
    """Raises what PyTorch would for the numbers of one run, but for the `unknown` positions."""
    skipped = set(unknown)
    for positions, call in _calls_with_numbers(tape):
        if skipped.isdisjoint(positions):
            _judge(call, numbers)


def _accepted_range(
    call: Callable[[Any], Any], numbers: dict[int, Any], position: int
) -> tuple[Any, Any] | None:
    """Finds a range of one number that PyTorch accepts, 0 aside. None says that it accepts any."""
    kind = type(numbers[position])

    def accepts(*values: Any) -> bool:
        try:
            for value in values:
                call(ChainMap({position: kind(value)}, numbers))
        except Rejected:
            return False
        return True

    if kind not in _LIMITS or accepts(_LIMITS[kind][0], -_LIMITS[kind][0], 1, -1, 0):
        return None
    most = next((x for x in _LIMITS[kind] if accepts(x, 1)), 0)
    return -most if most and accepts(-most, -1) else 0, most


class _Guard(NamedTuple):
    index: int  # type: ignore[assignment]  # of the number, among the executable's inputs
    least: Any
    most: Any


class CheckedRun:
    """The `run` of an executable, which first checks the numbers among its inputs."""

    def __init__(
        self,
        executable: Executable,
        numbers: Mapping[int, Any],
        indices: Mapping[int, int],
        guards: Mapping[_Guard, Sequence[_Call]],
    ) -> None:
        self.unchecked, self._numbers, self._indices = executable.run, numbers, indices
        self._guards = [(*guard, calls) for guard, calls in guards.items()]
        read = (at for calls in guards.values() for positions, _ in calls for at in positions)
        self.checked = tuple({indices[at] for at in read if at in indices})  # among the inputs

    def __call__(self, inputs: tuple[Any, ...], text: str) -> Sequence[Tensor]:
        self.check(inputs)
        return self.unchecked(inputs, text)

    def check(self, inputs: tuple[Any, ...]) -> None:
        """Raises what PyTorch would for these numbers."""
        for index, least, most, calls in self._guards:
            number = inputs[index]
            if type(number) in _LIMITS and not (least <= number <= most and number):
                for positions, call in calls:
                    _judge(call, {at: self._number_at(at, inputs) for at in positions})

    def _number_at(self, position: int, inputs: Sequence[Any]) -> Any:
        index = self._indices.get(position)
        return self._numbers[position] if index is None else inputs[index]


def with_number_checks(
    executable: Executable,
    tape: Sequence[Entry],
    numbers: Sequence[Any],
    varying: Sequence[Sequence[int]],
) -> Executable:
    """Makes an executable check the numbers that are its inputs."""
    indices = executable.number_inputs(varying)
    examples = dict(enumerate(map(example_number, numbers)))
    guards: dict[_Guard, list[_Call]] = {}
    for positions, call in _calls_with_numbers(tape) if indices else ():
        for position in (x for x in positions if x in indices):
            if accepted := _accepted_range(call, examples, position):
                guards.setdefault(_Guard(indices[position], *accepted), []).append(
                    (positions, call)
                )
    return (
        executable._replace(run=CheckedRun(executable, examples, indices, guards))
        if guards
        else executable
    )

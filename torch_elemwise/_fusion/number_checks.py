"""Raises PyTorch's errors for numbers that an op does not take, as for -1e9 beside float16.

A known op is recorded without PyTorch's seeing its numbers, and a replay records nothing. So each
executable has PyTorch judge its numbers, and later ones too unless they lie in a range that it
accepts.
"""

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


def _judge(call: Callable[[Any], Any], numbers: Any) -> None:
    try:
        call(numbers)
    except Rejected as rejected:
        raise rejected.error from None


def _calls_with_numbers(tape: Sequence[Entry]) -> list[tuple[list[int], Callable[[Any], Any]]]:
    """Views and our own ops check their numbers themselves."""
    entries = [x for x in tape if x.function and x.dtype and x.name not in SHAPED]
    entries = [x for x in entries if not x.name.startswith(OURS) and x.numbers()]
    return [(x.numbers(), sample_call(tape, x)) for x in entries]


def check_numbers(
    tape: Sequence[Entry], numbers: Sequence[Any], unknown: Collection[int] = ()
) -> None:
    """Raises what PyTorch would for the numbers of one run, but for the `unknown` positions."""
    examples = list(map(example_number, numbers))
    for positions, call in _calls_with_numbers(tape):
        if not any(position in unknown for position in positions):
            _judge(call, examples)


def _accepted_range(
    call: Callable[[Any], Any], numbers: Sequence[Any], position: int
) -> tuple[Any, Any] | None:
    """Finds a range of one number that PyTorch accepts, 0 aside. None says that it accepts any."""
    kind = type(numbers[position])

    def accepts(*values: Any) -> bool:
        try:
            for value in values:
                call(dict(enumerate(numbers)) | {position: kind(value)})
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
    call: Callable[[Any], Any]


class _Guarded:
    def __init__(
        self,
        executable: Executable,
        numbers: Sequence[Any],
        indices: Mapping[int, int],
        guards: list[_Guard],
    ) -> None:
        self._run, self._numbers, self._indices, self._guards = (
            executable.run,
            numbers,
            indices,
            guards,
        )

    def run(self, inputs: tuple[Any, ...], text: str) -> Sequence[Tensor]:
        for index, least, most, call in self._guards:
            number = inputs[index]
            if type(number) in _LIMITS and not (least <= number <= most and number):
                varying = {at: example_number(inputs[i]) for at, i in self._indices.items()}
                _judge(call, dict(enumerate(self._numbers)) | varying)
        return self._run(inputs, text)


def with_number_checks(
    executable: Executable,
    tape: Sequence[Entry],
    numbers: Sequence[Any],
    varying: Sequence[Sequence[int]],
) -> Executable:
    """Makes an executable check the numbers that are its inputs."""
    indices = executable.number_inputs(varying)
    examples, guards = list(map(example_number, numbers)), []
    for positions, call in _calls_with_numbers(tape) if indices else ():
        for position in (x for x in positions if x in indices):
            if accepted := _accepted_range(call, examples, position):
                guards.append(_Guard(indices[position], *accepted, call))
    return (
        executable._replace(run=_Guarded(executable, examples, indices, guards).run)
        if guards
        else executable
    )

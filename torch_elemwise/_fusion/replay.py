"""A trace of a proved function, kept so that later calls can skip the function's Python."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch_elemwise._fusion.executable import Executable, Source
from torch_elemwise._fusion.number_checks import CheckedRun
from torch_elemwise._fusion.symbols import Derived, Values
from torch_elemwise._fusion.trace import Trace
from torch_elemwise._fusion.watches import Watch
from torch_elemwise._ir.sizes import SizeSteps
from torch_elemwise._runtime.extension import _C

# It takes what a call is given, and gives the inputs of a replay. It gives None if the function
# might now do something else.
InputReader = Callable[[tuple[Any, ...]], Any]


class Replay(NamedTuple):
    """csrc/python/replays.h reads the fields by position."""

    inputs: InputReader
    run: Callable[[tuple[Any, ...], str], Any]  # of the inputs and the text
    text: str
    pack: Any  # it makes the function's result of the program's
    # Unless these are None, `run` does no more than call `check` and run one of the plans.
    plans: object
    check: Callable[[tuple[Any, ...]], None] | None
    checked: tuple[int, ...]  # the inputs that `check` reads


class _Reading(NamedTuple):
    """What csrc/python/input_reader.cpp makes a reader of. The integers are positions of Values."""

    given_count: int
    watches: tuple[Watch, ...]
    later: tuple[Any, ...]  # the values that follow the watched ones, as far as they are constant
    guards: object
    sized: Sequence[int]  # they take the results of the guards
    derived: tuple[Derived, ...]
    pinned: tuple[tuple[int, Any], ...]
    twins: Sequence[tuple[int, int]]  # the trace could not tell these apart, so they must stay one
    positions: Sequence[int]  # of the inputs


def _position_of(source: Source, values: Values, trace: Trace) -> int:
    if source.is_tensor:
        position = values.position_of(trace.inputs[source.index])
        is_plain = not (source.trailing or source.is_boxed)
        return position if is_plain else values.derive(source.passed, position)
    if source.index in trace.symbols:
        return trace.symbols[source.index].position
    return values.constant(trace.numbers[source.index])


def input_reader(
    watches: tuple[Watch, ...], values: Values, trace: Trace, executable: Executable
) -> InputReader:
    """Makes what tests a call against a trial, and finds the executable's inputs."""
    positions = [_position_of(x, values, trace) for x in executable.sources]
    for symbol in () if executable.takes_numbers else trace.symbols.values():
        values.pin(symbol.position)
    for *_, position in values.indexed:
        values.pin(position)
    count = len(values.given)
    read = {*positions, *[x for derived in values.derived for x in derived.operands]}
    sized, guards = [x for x in values.sizes if x >= count and x in read], None
    if trace.reads_shapes or values.sizes or values.has_guarded_floats:
        steps = SizeSteps(values.symbols)
        slots = steps.slots_of([values.sizes[x] for x in sized])
        guards = _C.make_guards(steps.steps, slots)
    derived = {x.position for x in values.derived}  # they may be views of a caller's tensors
    later = [None if i in derived else x for i, x in enumerate(values.now[count:], count)]
    reading = _Reading(
        count - len(watches),
        watches,
        tuple(later),
        guards,
        sized,
        tuple(values.derived),
        tuple(values.pinned.items()),
        values.twins(),
        positions,
    )
    return _C.make_input_reader(reading)


def make_replay(inputs: InputReader, executable: Executable, pack: Any) -> Replay:
    """Makes a replay, and finds out whether the extension can do all that its `run` does."""
    run, check, checked = executable.run, None, tuple[int, ...]()
    if isinstance(run, CheckedRun):
        check, checked, run = run.check, run.checked, run.unchecked
    function = executable.function
    plans = function.plans if function and run is function.run else None
    return Replay(inputs, executable.run, executable.text, pack, plans, check, checked)

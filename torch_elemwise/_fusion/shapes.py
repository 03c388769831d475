"""Answers a running function's questions about the shapes and strides of its values.

Following a tape takes long, so each answer is kept with the guards under which it holds.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_elemwise._fusion.checks import Rejected
from torch_elemwise._fusion.follower import Follower
from torch_elemwise._fusion.refusals import place_in_users_code, refusal
from torch_elemwise._fusion.symbols import Symbol, Values
from torch_elemwise._fusion.tape import Entry
from torch_elemwise._ir.sizes import SizeSteps, Symbols, is_small, map_sizes
from torch_elemwise._ir.table import DTYPES
from torch_elemwise._ops.dispatch import SYMBOLIC_NUMBERS
from torch_elemwise._runtime.extension import _C
from torch_elemwise._spellings.tensors import Number, input_value

# Gives something that the guards fix, and some sizes.
Answer = Callable[[Follower], tuple[Any, tuple[Any, ...]]]
Form = tuple[torch.dtype, int, torch.device]  # what an entry says of its value

# An answer holds for other values of a run's first integers. Guards on all would take too long.
_SYMBOLIC_NUMBERS = 64


def _operand(numbers: Sequence[Any], position: int) -> Any:
    number = numbers[position]
    return Number(position, number) if isinstance(number, SYMBOLIC_NUMBERS) else number


def concrete_follower(
    tape: Sequence[Entry], inputs: Mapping[int, Tensor], numbers: Sequence[Any]
) -> Follower:
    """Gives a follower with the inputs' own sizes."""
    return Follower(
        tape,
        lambda slot: input_value(slot, inputs[slot]),
        functools.partial(_operand, numbers),
        numbers.__getitem__,
    )


def trial_follower(
    tape: Sequence[Entry],
    inputs: Mapping[int, Tensor],
    numbers: Sequence[Any],
    values: Values,
    symbols: Mapping[int, Symbol],
) -> Follower:
    """Gives a follower whose guards are those of a replay. `symbols` are by position."""
    return Follower(
        tape,
        lambda slot: input_value(values.position_of(inputs[slot]), inputs[slot], values.symbols),
        numbers.__getitem__,
        lambda at: symbols[at].size if at in symbols else numbers[at],
    )


class Answers:
    """Works out and keeps the answers for one run of a function."""

    def __init__(
        self, tape: Sequence[Entry], inputs: Mapping[int, Tensor], numbers: Sequence[Any]
    ) -> None:
        # These refer to the run's own containers, which grow, and not to this object.
        self._inputs, self._numbers = inputs, numbers
        self._concrete = concrete_follower(tape, inputs, numbers)
        self._symbols = symbols = Symbols()
        self._symbolic = Follower(
            tape,
            lambda slot: input_value(list(inputs).index(slot), inputs[slot], symbols),
            numbers.__getitem__,
            lambda at: (
                symbols.number(~at, numbers[at]) if _is_symbolic(at, numbers[at]) else numbers[at]
            ),
        )

    def work_out(self, answer: Answer) -> tuple[Any, tuple[Any, ...], Any]:
        """Gives an answer and its guards, or None in their place for unusual inputs."""
        is_plain = all(type(_C.describe(x)) is int for x in self._inputs.values())
        if not is_plain or any(isinstance(x, SYMBOLIC_NUMBERS) for x in self._numbers):
            return *answer(self._concrete), None
        facts, sizes = answer(self._symbolic)
        steps = SizeSteps(self._symbols, lambda x: x if x >= 0 else len(self._inputs) + ~x)
        slots = steps.slots_of(sizes)
        return facts, map_sizes(lambda size: size.value, sizes), _C.make_guards(steps.steps, slots)


def _is_symbolic(position: int, number: Any) -> bool:
    return position < _SYMBOLIC_NUMBERS and is_small(number)


def key_of(question: Any, numbers: Sequence[Any], read: Sequence[int]) -> tuple[Any, ...]:
    """Gives the key of a question's answers. `read` has the numbers that shaped ops have read."""
    facts = (numbers[at] for at in read if not _is_symbolic(at, numbers[at]))
    return question, *[None if isinstance(x, SYMBOLIC_NUMBERS) else x for x in facts]


def find_answer(
    known: Sequence[tuple[Any, Any]], inputs: Mapping[int, Tensor], numbers: Sequence[Any]
) -> tuple[Any, tuple[Any, ...]] | None:
    """Finds a kept answer whose guards hold."""
    values = (*inputs.values(), *numbers[:_SYMBOLIC_NUMBERS])
    for facts, guards in known:
        if (sizes := _C.guarded_sizes(guards, values)) is not None:
            return facts, sizes
    return None


def layout_at(slot: int, follower: Follower) -> tuple[None, tuple[Any, ...]]:
    """Answers with a value's shape, followed by its strides."""
    value = follower.value_at(slot)
    return None, (*value.shape, *value.strides)


def forms_of(entry: Entry, follower: Follower) -> tuple[tuple[Form, ...], tuple[()]]:
    """Answers with the form of each result of a shaped op that is not on the tape yet."""
    follower.catch_up()
    try:
        values = follower.results_of(entry._replace(place=place_in_users_code()))
    except (RuntimeError, IndexError, TypeError, ValueError) as error:
        raise error if isinstance(error, NotImplementedError) else Rejected(error) from None
    if any(x.dtype not in DTYPES for x in values):
        raise refusal(entry.function, f"{values[0].dtype} is not supported")
    return tuple([(x.dtype, x.rank, x.view.device) for x in values]), ()

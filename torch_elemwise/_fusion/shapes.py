"""Answers a running function's questions about the shapes and strides of its values.

Following a tape takes long, so each answer is kept with the guards under which it holds. It is kept
under the answer before it, and has only the guards that are new since then.
"""

import dataclasses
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
from torch_elemwise._fusion.tape_cache import Prefix, TapeCache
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


def _is_symbolic(position: int, number: Any) -> bool:
    return position < _SYMBOLIC_NUMBERS and is_small(number)


@dataclasses.dataclass(eq=False, slots=True)
class _Kept:
    facts: Any
    guards: Any
    sources: Sequence[int]  # what the guards read: an input's slot, or ~ a number's position


class Answers:
    """Finds, or works out and keeps, the answers for one run of a function."""

    def __init__(
        self,
        cache: TapeCache,
        tape: Sequence[Entry],
        inputs: Mapping[int, Tensor],
        numbers: Sequence[Any],
    ) -> None:
        # These are the run's own containers, which grow.
        self._cache, self._tape, self._inputs, self._numbers = cache, tape, inputs, numbers
        self._last: _Kept | None = None
        self.start_again()

    def start_again(self) -> None:
        """Forgets what has been followed, since the numbers of a call have been taken back."""
        self._concrete: Follower | None = None
        self._symbolic: tuple[Follower, Symbols] | None = None

    def for_unusual_inputs(self, answer: Answer) -> tuple[Any, tuple[Any, ...]]:
        """Gives an answer, and does not keep it."""
        if self._concrete is None:
            self._concrete = concrete_follower(self._tape, self._inputs, self._numbers)
        return answer(self._concrete)

    def to(
        self, node: Prefix, question: Any, read: Sequence[int], answer: Answer
    ) -> tuple[Any, tuple[Any, ...]]:
        """Answers a question at a node, for which an op reads the numbers at `read`."""
        inputs, numbers = self._inputs, self._numbers
        fixed = [numbers[at] for at in read if not _is_symbolic(at, numbers[at])]
        key = question, self._last, *fixed
        for kept in node.answers.get(key, ()):
            values = tuple([inputs[x] if x >= 0 else numbers[~x] for x in kept.sources])
            if (sizes := _C.guarded_sizes(kept.guards, values)) is not None:
                self._last = kept
                return kept.facts, sizes
        follower, symbols = self._symbolic = self._symbolic or self._symbolic_follower()
        facts, sizes = answer(follower)
        sources: dict[int, int] = {}
        steps = SizeSteps(symbols, lambda source: sources.setdefault(source, len(sources)))
        slots = steps.slots_of(sizes)
        symbols.guards.clear()
        self._last = _Kept(facts, _C.make_guards(steps.steps, slots), list(sources))
        self._cache.add_answer(node, key, self._last)
        return facts, map_sizes(lambda size: size.value, sizes)

    def _symbolic_follower(self) -> tuple[Follower, Symbols]:
        inputs, numbers, symbols = self._inputs, self._numbers, Symbols()

        def size_at(at: int) -> Any:
            is_symbolic = _is_symbolic(at, numbers[at])
            return symbols.number(~at, numbers[at]) if is_symbolic else numbers[at]

        def input_at(slot: int) -> Any:
            return input_value(slot, inputs[slot], symbols)

        return Follower(self._tape, input_at, numbers.__getitem__, size_at), symbols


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

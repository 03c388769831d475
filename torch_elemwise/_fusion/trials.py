"""Traces a function that is proved pure, to make a replay of it. Such a run is a *trial*."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from torch_elemwise._fusion.executable import Executable
from torch_elemwise._fusion.finish import executable_for
from torch_elemwise._fusion.refusals import MOST_TENSORS, check_limit
from torch_elemwise._fusion.replay import InputReader, Replay, input_reader, make_replay
from torch_elemwise._fusion.symbols import Numbers, Values
from torch_elemwise._fusion.tape_cache import TapeCache
from torch_elemwise._fusion.trace import Trace
from torch_elemwise._fusion.watches import Watch
from torch_elemwise._runtime import torch_tracing

_FIRST = operator.itemgetter(0)


def _packed(structure: Any, others: Mapping[int, Any], results: Sequence[Tensor]) -> Any:
    tensors, count = iter(results), len(results) + len(others)
    leaves = [others[i] if i in others else next(tensors) for i in range(count)]
    return torch_tracing.unflatten(leaves, structure)


def _nothing(results: Sequence[Tensor]) -> None:
    return None


def outputs_of(trace: Trace, result: Any) -> tuple[tuple[int, ...], Callable[[Any], Any]]:
    """Gives the slots of the tensors in a result, and what makes it of the real ones."""
    if isinstance(result, Tensor):
        return (trace.slot_of(result),), _FIRST
    if result is None:
        return (), _nothing
    pack: Callable[[Any], Any] = type(result)
    if pack not in (tuple, list) or not all(isinstance(x, Tensor) for x in result):
        leaves, structure = torch_tracing.flatten(result)
        result = [x for x in leaves if isinstance(x, Tensor)]
        others = {i: x for i, x in enumerate(leaves) if not isinstance(x, Tensor)}
        pack = functools.partial(_packed, structure, others)
        trace.is_repeatable &= not others
    check_limit(len(result), MOST_TENSORS, "returned tensors")
    return tuple(map(trace.slot_of, result)), pack


class Trial:
    """One run of a proved function. It has no effects, so it may fail unseen."""

    outputs: tuple[int, ...]  # the slots of the result's tensors

    def __init__(self, cache: TapeCache, watched: Sequence[Any], kind: Numbers) -> None:
        """`watched` has what the call is given, and then the values of the proof's watches."""
        self.trace, self.values = Trace(cache), Values(watched, kind)
        self.trace.make_trial(self.values)

    def run(self, given: Sequence[Any], keywords: Sequence[str]) -> None:
        """`given` has the positional arguments, those of the `keywords`, and then the function."""
        *arguments, function = given
        for i, x in enumerate(arguments):
            arguments[i] = self.values.argument(i) if type(x) in (int, float) else x
        count = len(arguments) - len(keywords)
        named = dict(zip(keywords, arguments[count:], strict=True))
        try:
            result = self.trace.observe(function, arguments[:count], named)
        finally:
            self.trace.refused = None  # through its traceback it would keep each caller's tensors
        self.outputs, self._pack = outputs_of(self.trace, result)

    def replay(self, watches: tuple[Watch, ...]) -> Replay:
        """Makes the replay. With no watches, it takes a call's watched values."""
        executable = executable_for(self.trace, self.outputs)
        inputs = input_reader(watches, self.values, self.trace, executable)
        return make_replay(inputs, executable, self._pack)

    def conditions(self) -> InputReader:
        """Gives a test of watched values, which gives None unless a trial would go as this did."""
        nothing, self.trace.reads_shapes = Executable("", (), True, ()), True
        return input_reader((), self.values, self.trace, nothing)

"""A finished trace, and how it is run on later arguments."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_elemwise._fusion.captures import Place, fingerprint, is_constant, read_places
from torch_elemwise._fusion.trace import Trace
from torch_elemwise._fusion.traced import TracedTensor
from torch_elemwise._ir.program import kind_of
from torch_elemwise._ops.dispatch import call_fused
from torch_elemwise._runtime.extension import _C


def _check_limit(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise ValueError(f"te.fuse: the function has {count} {what}, and the limit is {limit}")


class Recording:
    """Its sources are the traced arguments, the captured values, and what is derived from them."""

    def __init__(self, trace: Trace, argument_count: int, result: Any) -> None:
        is_sequence = isinstance(result, (tuple, list))
        results = list(result) if is_sequence else [result]
        for value in results or [result]:
            if not isinstance(value, (TracedTensor, Tensor)):
                raise TypeError(
                    "te.fuse: the function must return a tensor or a tuple of tensors, "
                    f"not {type(value).__name__.removeprefix('Traced')}"
                )
        outputs = [str(trace.atom(value)) for value in results]
        self.text, inputs = trace.graph.write(outputs)
        _check_limit(len(inputs), _C.max_inputs, "inputs")
        _check_limit(len(outputs), _C.max_outputs, "outputs")
        _check_limit(len(trace.graph.reach(outputs)[1]), _C.max_ops, "ops")

        names = [*list(trace.values)[:argument_count], *trace.captured]
        names += [derived.name for derived in trace.derived]
        self.position = {name: i for i, name in enumerate(names)}
        self.inputs = [self.position[name] for name in inputs]
        self._takes_all = self.inputs == list(range(len(names)))
        self.derived = trace.derived
        self.output_count = len(outputs)
        self.container: Any = type(result) if is_sequence else None

    def sources(self, given: Sequence[Any]) -> list[Any]:
        values = [*given]
        for _, function, atoms in self.derived:
            operands = [values[self.position[x]] if isinstance(x, str) else x for x in atoms]
            values.append(function(*operands))
        return values

    def run(self, sources: Sequence[Any]) -> Any:
        if not self._takes_all:
            sources = [sources[i] for i in self.inputs]
        results = call_fused(tuple(sources), self.text)
        if self.container is None:
            return results[0]
        results = [results[i] for i in range(self.output_count)]  # a torch.fx proxy has no length
        return getattr(self.container, "_make", self.container)(results)


def _promotion_of(sources: Sequence[Any]) -> tuple[object, ...]:
    return (torch.get_default_dtype(), *map(kind_of, sources))


class Replay:
    """A recording, with the conditions under which it holds for another call."""

    def __init__(
        self,
        recording: Recording,
        trace: Trace,
        sources: Sequence[Any],
        places: Sequence[Place],
        before: Sequence[Any],
        roots: Sequence[Any],
    ) -> None:
        """`before` has the fingerprints of the roots and places from before the trace."""
        self.recording = recording
        self._places = places
        values = read_places(places, roots)
        # What the function itself changes, such as a count of its calls, cannot be a condition.
        self._expected = [
            (i, values[i] if is_constant(values[i]) else self, before[i])
            for i in range(len(roots), len(values))
            if fingerprint(values[i]) == before[i]
        ]
        self._readers: list[Callable[[Sequence[Any]], Any]] = []
        self._aliases: list[tuple[int, int]] = []
        self.is_reusable = True
        for value in (trace.values[name] for name in trace.captured):
            found = [i for i, other in enumerate(values) if other is value]
            self._aliases += [(found[0], i) for i in found[1:]]
            if found:
                self._readers.append(lambda values, i=found[0]: values[i])  # type: ignore[misc]
            else:
                self._readers.append(lambda _, held=value: held)  # type: ignore[misc]
                # A compiler's stand-in for a tensor must not outlive its compilation.
                self.is_reusable &= type(value) in (Tensor, torch.nn.Parameter)
        self._promotion: tuple[object, ...] | None = None
        if trace.saw_promotion:
            self._promotion = _promotion_of(sources)
        self._is_only_watching = not (self._readers or recording.derived or self._promotion)

    def sources(self, arguments: Sequence[Any], roots: Sequence[Any]) -> Sequence[Any] | None:
        """None if the function might now do something else."""
        if self._is_only_watching and not self._places:
            return arguments
        values = read_places(self._places, roots)
        for position, constant, expected in self._expected:
            if values[position] is not constant and fingerprint(values[position]) != expected:
                return None
        if self._is_only_watching:
            return arguments
        for first, second in self._aliases:
            if values[first] is not values[second]:
                return None
        sources = self.recording.sources([*arguments, *[read(values) for read in self._readers]])
        if self._promotion and _promotion_of(sources) != self._promotion:
            return None
        return sources

"""A trace of a proved function, kept so that later calls can skip the function's Python."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from torch_elemwise._fusion.plan import Plan
from torch_elemwise._fusion.purity import Watch
from torch_elemwise._fusion.symbols import Values
from torch_elemwise._fusion.trace import Trace
from torch_elemwise._runtime.extension import _C

_geometry_of, _read_watched = _C.geometry_of, _C.read_watched


class NotRepeatable(Exception):
    pass


class Replay:
    def __init__(
        self, watches: tuple[Watch, ...], values: Values, trace: Trace, plan: Plan, pack: Any
    ) -> None:
        """`pack` makes the function's result of the program's."""
        self.run, self.text, self.pack, self._watches = plan.run, plan.text, pack, watches
        self.reads_shapes = trace.reads_shapes
        geometry = _geometry_of(values.given) if trace.reads_shapes else None
        if self.reads_shapes and geometry is None:
            raise NotRepeatable
        # A replay is looked up by its arguments' shapes, so only other tensors' need a check.
        watched = values.given[len(values.given) - len(watches) :]
        self._geometry = geometry if any(isinstance(x, Tensor) for x in watched) else None
        places: dict[int, list[int]] = {}
        for position, value in enumerate(values.now):
            if isinstance(value, Tensor):
                places.setdefault(id(value), []).append(position)
        # The trace could not tell these apart, so they must stay one tensor.
        self._twins = [(group[0], other) for group in places.values() for other in group[1:]]
        positions = []
        for source in plan.sources:
            if source.is_tensor and id(trace.inputs[source.index]) not in places:
                raise NotRepeatable
            if source.is_tensor:
                position = places[id(trace.inputs[source.index])][0]
                is_plain = not (source.trailing or source.is_boxed)
                positions.append(position if is_plain else values.derive(source.passed, position))
            elif source.index in trace.symbols:
                positions.append(trace.symbols[source.index].position)
            else:
                positions.append(values.constant(trace.numbers[source.index]))
        for symbol in () if plan.takes_numbers else trace.symbols.values():
            values.pin(symbol.position)
        self._derived, self._pinned = values.derived, values.pinned
        # The constants, and room for the derived values, which may be views of a caller's tensors.
        derived, count = {x.position for x in values.derived}, len(values.given)
        self._later = [None if i in derived else x for i, x in enumerate(values.now[count:], count)]
        self._positions = tuple(positions)
        # Takes what a call is given, and gives the program's inputs, or None if the function might
        # now do something else.
        self.inputs: Callable[[tuple[Any, ...]], Any] = self._derive_inputs
        if not (self._twins or self._later or self._pinned or self._geometry):
            self.inputs = functools.partial(_read_watched, watches, self._positions)

    def _derive_inputs(self, given: tuple[Any, ...]) -> tuple[Any, ...] | None:
        found = _read_watched(self._watches, None, given)
        if found is None or (self._geometry and _geometry_of(found) != self._geometry):
            return None
        values = [*found, *self._later]
        read = values.__getitem__
        try:
            for position, function, operands, kind in self._derived:
                values[position] = value = function(*map(read, operands))
                if type(value) is not kind:
                    return None
        except (ArithmeticError, TypeError, ValueError):  # the function may not have got this far
            return None
        for position, expected in self._pinned:
            if values[position] != expected:
                return None
        if self._twins and any(
            values[first] is not values[second] for first, second in self._twins
        ):
            return None
        return tuple(map(read, self._positions))

"""Decides which tensors a call must compute, and how its results are views of them or of inputs."""

from collections import Counter
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from torch_elemwise._execute.composite import apply_move
from torch_elemwise._ir.layouts import has_strides_of_a_copy
from torch_elemwise._ir.nodes import Move, Node
from torch_elemwise._ir.sizes import Size, map_sizes
from torch_elemwise._spellings.tensors import SELECT_BY, Memory, Value


class _Result(NamedTuple):
    # That of the tensor which it is a view of: an input, a computed tensor or an earlier result.
    position: int
    view: Value | None  # with the moves from that tensor; None if it is that very tensor


def _viewed(
    tensor: Tensor, view: Value, size_of: Callable[[Size], Any], indices: Mapping[Node, Tensor]
) -> Tensor:
    if view.is_detached:
        tensor = tensor.detach() if view.is_versioned else tensor.data
    elif not view.moves:
        return tensor.view_as(tensor)
    for move in view.moves:
        if move.op == SELECT_BY:
            dim, index = move.detail
            whole: list[Any] = [slice(None)] * dim
            tensor = tensor[(*whole, indices[index])]
        else:
            tensor = apply_move(tensor, Move(*map_sizes(size_of, tuple(move))))
    return tensor


def _depth(value: Value) -> int:
    count = 0
    while value.source is not None:
        value, count = value.source, count + 1
    return count


def _nearest_among(value: Value, ids: Container[int]) -> Value | None:
    """Finds the nearest of some tensors through which a view passes its gradient."""
    source = value.source
    # A write links the views before it straight to their base.
    if source is None or value.is_detached or value.earlier_writes != value.memory.write_count:
        return None
    return source if id(source) in ids else _nearest_among(source, ids)


class Results:
    """Gives a function's results the aliases and the strides that they have in eager PyTorch."""

    def __init__(self, inputs: Sequence[Any], values: Sequence[Value]) -> None:
        # A view comes after the tensor that it is made from.
        distinct = sorted({id(x): x for x in values}.values(), key=_depth)
        sharers = Counter(x.memory for x in distinct)
        positions: dict[Memory, int] = {
            x.memory: i for i, x in enumerate(inputs) if isinstance(x, Value)
        }
        self.computed: list[Value] = []
        self._results: list[_Result] = []
        for value in distinct:
            base = value.memory.base
            if value.memory not in positions:
                positions[value.memory] = len(inputs) + len(self.computed)
                if sharers[value.memory] == 1 and has_strides_of_a_copy(value.view):
                    base = value  # nothing can tell a copy from the view, which may be far smaller
                is_detached = all(x.is_detached for x in distinct if x.memory is value.memory)
                self.computed.append(base._replace(is_detached=is_detached))
            self._results.append(_Result(positions[value.memory], None if value is base else value))
        moves = (move for _, view in self._results if view for move in view.moves)
        self._indices: dict[Node, int] = {}  # the position of each that selects a view
        for index in dict.fromkeys(x.detail[1] for x in moves if x.op == SELECT_BY):
            self._indices[index] = len(inputs) + len(self.computed)
            self.computed.append(Value.of(index, None, index.dtype))
        first = len(inputs) + len(self.computed)
        places = {id(x): i for i, x in enumerate(distinct, first)}
        for i, value in enumerate(distinct):
            if self._results[i].view and (source := _nearest_among(value, places)):
                view = value._replace(moves=value.moves[len(source.moves) :])
                self._results[i] = _Result(places[id(source)], view)
        self._order = [places[id(x)] for x in values]
        # If no result is a view, these are their positions among the inputs and computed tensors.
        self.positions: list[int] | None = None
        if all(x.view is None for x in self._results):
            self.positions = [self._results[i - first].position for i in self._order]
        sizes: dict[int, Size] = {}
        for move in (x for _, view in self._results if view for x in view.moves):
            map_sizes(lambda size: sizes.setdefault(id(size), size), tuple(move))
        self.sizes = list(sizes.values())  # those that the views read

    def made_of(
        self, inputs: Sequence[Any], computed: Sequence[Tensor], sizes: Sequence[int] = ()
    ) -> list[Tensor]:
        """Gives a call's results. `sizes` has that call's value for each of `self.sizes`."""
        tensors, values = [*inputs, *computed], dict(zip(map(id, self.sizes), sizes, strict=False))
        indices = {node: tensors[position] for node, position in self._indices.items()}
        for position, view in self._results:
            tensor = tensors[position]
            tensors.append(
                tensor if view is None else _viewed(tensor, view, lambda x: values[id(x)], indices)
            )
        return [tensors[i] for i in self._order]

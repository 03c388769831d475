"""Follows a tape for given inputs, which gives each of its values a shape, strides and a node."""

import functools
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from torch_elemwise._execute.function import PlannedFunction
from torch_elemwise._fusion.executable import Executable, Source, kind_of_entry, plain_slots, spell
from torch_elemwise._fusion.refusals import shown, written_as
from torch_elemwise._fusion.tape import NO_GRADIENTS_WITH_OUT, Entry, operands_to_round, write_out
from torch_elemwise._ir.layouts import Shape, ShapeError, broadcast, is_dense, same_shape
from torch_elemwise._runtime.extension import _C
from torch_elemwise._spellings.calls import SHAPED, apply_program, apply_shaped, write
from torch_elemwise._spellings.errors import cannot_fuse
from torch_elemwise._spellings.speller import Speller
from torch_elemwise._spellings.tensors import Number, Value

_ORDERS = {torch.contiguous_format: None, torch.channels_last: (0, 2, 3, 1)}


def _explained(entry: Entry, function: Callable[..., Any], *args: Any) -> Any:
    """Calls a function, and makes its errors name the entry's op and line."""
    try:
        return function(*args)
    except (RuntimeError, IndexError, TypeError, ValueError) as error:
        op, place = written_as(entry.function or entry.name), shown(entry.place)
        if isinstance(error, NotImplementedError):
            raise cannot_fuse(op, str(error), place) from None
        cause = re.sub(r"^elemwise\.\w+: ", "", str(error)).rstrip(".")
        raise type(error)(f"te.fuse: in {op}, {cause}.{place}") from None


def _check_target(shapes: Sequence[Shape]) -> None:
    """Raises unless an in-place op's operands broadcast to the shape of the first."""
    if not same_shape(broadcast("fused", shapes), shapes[0]):
        listed = " and ".join(str(list(shape)) for shape in shapes)
        raise ShapeError(
            f"the shapes {listed} would broadcast to more than the tensor that is written to"
        )


def _stays_as_it_is(entry: Entry, x: Value) -> bool:
    """Says whether `contiguous` or `to` gives its operand, and not a copy in another layout."""
    given = [x[1] for x in (*entry.args, *dict(entry.kwargs).values()) if not isinstance(x, int)]
    default = None if entry.name == "to" else torch.contiguous_format
    layout: Any = next((x for x in given if isinstance(x, torch.memory_format)), default)
    if entry.name != "to":
        return layout not in _ORDERS or is_dense(x.view, _ORDERS[layout])
    # `to` asks only whether a tensor is like channels-last.
    is_like = x.is_like_channels_last()
    stays = layout not in _ORDERS or (_ORDERS[layout] is not None) == is_like
    return stays and not (is_like and x.rank == 5)


class Follower:
    """Keeps the value of each entry of a tape, which may still grow."""

    def __init__(
        self,
        tape: Sequence[Entry],
        input_at: Callable[[int], Value],
        operand_at: Callable[[int], Any],
        size_at: Callable[[int], Any],
        is_under_no_grad: bool = False,
    ) -> None:
        """`input_at` takes a slot. The others give a number as steps and shaped ops read it."""
        self._tape, self._values = tape, list[Value]()
        self._input_at, self._operand_at, self._size_at = input_at, operand_at, size_at
        self._is_under_no_grad = is_under_no_grad  # but for the entries that enable gradients
        self._keeps_blocks_whole = torch.compiler.is_exporting() and not _C.are_plain(())
        self._results: list[Value] = []  # of the last shaped op, whose entries follow each other

    def value_at(self, slot: int) -> Value:
        """Follows the whole tape so far, and gives one value."""
        self.catch_up()
        return self._values[slot]

    def catch_up(self) -> None:
        for slot in range(len(self._values), len(self._tape)):
            entry = self._tape[slot]
            if entry.name in SHAPED:
                if not entry.output:
                    self._results = self.results_of(entry)
                self._values.append(self._results[entry.output])
            else:
                self._values.append(self._step(entry) if entry.name else self._input_at(slot))

    def _grad_enabled(self, entry: Entry) -> bool:
        return entry.is_enabled or not (self._is_under_no_grad or entry.is_detached)

    def results_of(self, entry: Entry) -> list[Value]:
        """Applies a shaped op to values that have been followed."""
        args, kwargs = entry.arguments(self._values.__getitem__, self._size_at)
        flags = self._grad_enabled(entry), self._keeps_blocks_whole
        return entry.in_its_autocast(
            _explained, entry, apply_shaped, entry.name, args, kwargs, *flags
        )

    def _step(self, entry: Entry) -> Value:
        speller, read = Speller(), dict[str, Value | Number]()
        inputs: dict[int, Any] = {}

        def input_for(value: Value | Number, kind: Any) -> Any:
            if id(value) not in inputs:
                inputs[id(value)] = speller.input(kind)
                read[inputs[id(value)].name] = value
            return inputs[id(value)]

        def tensor(slot: int, form: tuple[int, bool]) -> Any:
            value, (trailing, is_boxed) = self._values[slot], form
            if is_boxed:
                raise NotImplementedError("weak= marks a tensor; pass the number itself")
            if trailing and value.rank:
                value = value.reshaped((*value.shape, *[1] * trailing))
            return input_for(value, kind_of_entry(self._tape[slot]))

        def number(position: int) -> Any:
            found = self._operand_at(position)
            return input_for(found, found.node.kind) if isinstance(found, Number) else found

        for slot in operands_to_round(self._tape, entry):
            self._values[slot].round()
        result = spell(speller, self._tape, entry, tensor, number)
        operands = [self._values[slot] for slot in entry.operands()]
        if entry.returns == "same":
            if speller.graph.steps:
                operands[0].round()
            return operands[0]
        if entry.name == "detach":
            return operands[0]._replace(is_detached=True)
        program, names = speller.graph.write([result.name])
        grad_enabled = self._grad_enabled(entry)
        if (
            entry.function is write_out
            and grad_enabled
            and any(x.read().requires_grad for x in operands)
        ):
            raise RuntimeError(f"te.fuse: {NO_GRADIENTS_WITH_OUT}.{shown(entry.place)}")
        if entry.returns == "written":
            _explained(entry, _check_target, [x.shape for x in operands])
        (new,) = _explained(entry, apply_program, program, [read[x] for x in names], grad_enabled)
        if entry.returns == "written":
            return _explained(entry, write, operands[0], new, operands[1:], grad_enabled)
        if entry.returns == "new" or not _stays_as_it_is(entry, operands[0]):
            return new
        if entry.name == "to":
            operands[0].round()
        return operands[0]


def _with_gradients(run: Callable[..., Any], inputs: tuple[Any, ...], _: str) -> Any:
    with torch.enable_grad():
        return run(inputs)


def planned(
    tape: Sequence[Entry],
    outputs: Sequence[int],
    numbers: Sequence[Any],
    varying: Sequence[Sequence[int]],
    *,
    has_writes: bool = True,
    buffers: Collection[int] = (),
) -> Executable:
    """Makes a planned function of a tape. `buffers` has the slots of the buffers of modules."""
    tape, numbers = list(tape), list(numbers)
    slots = [slot for slot, entry in enumerate(tape) if not entry.name]
    sources = (*[Source(True, x) for x in slots], *[Source(False, group[0]) for group in varying])
    inputs = {at: i for i, group in enumerate(varying, len(slots)) for at in group}
    constants = [None if at in inputs else x for at, x in enumerate(numbers)]
    enables_gradients = any(entry.is_enabled for entry in tape)

    def build(values: Sequence[Any]) -> list[Value]:
        follower = Follower(
            tape,
            dict(zip(slots, values, strict=False)).__getitem__,
            lambda at: values[inputs[at]] if at in inputs else constants[at],
            lambda at: values[inputs[at]].value if at in inputs else constants[at],
            enables_gradients,
        )
        follower.catch_up()
        return list(map(follower.value_at, outputs))

    function = PlannedFunction(
        build, buffers={i for i, slot in enumerate(slots) if slot in buffers}, has_writes=has_writes
    )
    run = functools.partial(_with_gradients, function.run) if enables_gradients else function.run
    return Executable("", sources, True, plain_slots(sources), run, function)


def with_shape_checks(
    executable: Executable, tape: Sequence[Entry], numbers: Sequence[Any], varying: Any
) -> Executable:
    """Makes a call raise, as in PyTorch, if an op that no result needs cannot broadcast."""
    check = planned(tape, (), numbers, varying, has_writes=False)
    wider = executable.also_reading(check.sources)
    positions = wider.indices_of(check.sources)

    def run(inputs: tuple[Any, ...], text: str) -> Any:
        check.run(tuple([inputs[i] for i in positions]), text)
        return executable.run(inputs[: len(executable.sources)], text)

    return wider._replace(run=run)

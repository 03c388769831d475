"""Follows some nodes of an ATen graph for given inputs, as a planned function needs."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import fx
from torch.fx import Node

from torch_elemwise._ir.program import Program
from torch_elemwise._optimize.memory import is_buffer, mutates
from torch_elemwise._optimize.moves import COMPUTING, is_part, spelling_name
from torch_elemwise._optimize.nodes import is_idle_cast
from torch_elemwise._optimize.translate import Translation, is_program
from torch_elemwise._spellings.calls import (
    WITH_SEVERAL_RESULTS,
    apply_program,
    apply_shaped,
    write,
)
from torch_elemwise._spellings.tensors import Number, Value


class _Earlier:
    """Stands for the value at a position among the inputs and then the calls."""

    def __init__(self, position: int) -> None:
        self.position = position


class _Call(NamedTuple):
    op: str | Program  # a shaped op's name, "getitem", "cast" for one that is idle, or a program
    args: Any
    kwargs: Any = None
    is_write: bool = False  # to its first argument, which a program does not read as such


class Subgraph:
    """A copy of the nodes that does not refer to their graph. Each half is rounded at its node."""

    def __init__(
        self,
        inputs: Sequence[Node],
        nodes: Mapping[Node, Translation | None],
        results: Sequence[Node],
    ) -> None:
        earlier = {node: _Earlier(i) for i, node in enumerate(inputs)}
        self.buffers = [i for i, node in enumerate(inputs) if is_buffer(node)]
        self._calls: list[_Call] = []
        for node, translation in nodes.items():
            if translation:
                operands = [*(node.args[:1] if mutates(node) else ()), *translation.inputs]
                call = _Call(translation.program, operands, {}, mutates(node))
            elif is_program(node):
                continue  # each of its results has a translation
            elif is_idle_cast(node):
                call = _Call("cast", node.args[:1], {})
            else:
                call = _Call(
                    "getitem" if is_part(node) else spelling_name(node), node.args, node.kwargs
                )
            args, kwargs = fx.node.map_arg((call.args, call.kwargs), earlier.__getitem__)  # type: ignore[arg-type]
            earlier[node] = _Earlier(len(earlier))
            self._calls.append(call._replace(args=args, kwargs=kwargs))
        self._results = [earlier[node].position for node in results]

    def build(self, inputs: Sequence[Any]) -> list[Value]:
        values = list(inputs)
        for call in self._calls:
            values.append(_applied(call, values))
        return [values[i] for i in self._results]


def _resolved(argument: Any, values: Sequence[Any]) -> Any:
    """Gives an argument of a shaped op."""
    if isinstance(argument, (list, tuple)):
        return [_resolved(x, values) for x in argument]
    value = values[argument.position] if isinstance(argument, _Earlier) else argument
    return value.value if isinstance(value, Number) else value


def _applied(call: _Call, values: Sequence[Any]) -> Any:
    if isinstance(call.op, Program):
        operands = [values[x.position] for x in call.args]
        (new,) = apply_program(call.op, operands[call.is_write :])
        if call.is_write:
            return write(operands[0], new, [x for x in operands[1:] if isinstance(x, Value)])
        new.round()
        return new
    args = _resolved(call.args, values)
    if call.op == "getitem":
        return args[0][args[1]]
    if call.op == "detach":
        return args[0]._replace(is_detached=True)
    if call.op == "cast":
        args[0].round()
        return args[0]
    results = apply_shaped(call.op, args, {k: _resolved(x, values) for k, x in call.kwargs.items()})
    if call.op in COMPUTING:
        for result in results:
            result.round()
    return results if call.op in WITH_SEVERAL_RESULTS else results[0]

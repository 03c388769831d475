"""What is worked out once for each program that is called as an op: its plans and derivatives."""

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from torch_elemwise._execute.backward import Backward, backwards_of
from torch_elemwise._execute.function import (
    MOST_UNPLANNED,
    PlannedFunction,
    key_of_unplanned,
    row_of,
)
from torch_elemwise._ir.chain_rule import tangents
from torch_elemwise._ir.gradients import groups_of
from torch_elemwise._ir.nodes import Node
from torch_elemwise._ir.program import Program, parse
from torch_elemwise._ir.reading import results_of
from torch_elemwise._ir.sizes import SizeSteps, Symbols
from torch_elemwise._plan.plan import make_plan
from torch_elemwise._runtime.extension import _C
from torch_elemwise._spellings.tensors import Value, input_value


def _sources(values: Sequence[Any]) -> list[Node]:
    return [x.memory.node if isinstance(x, Value) else x.node for x in values]


class Derivatives:
    """The backward pass and the tangents of some results of a call that has no plan."""

    def __init__(
        self, program: Program, outputs: list[int], linked: list[int], backward: Backward | None
    ) -> None:
        self.outputs, self.linked, self.backward = outputs, linked, backward
        keeps_moves = program.has_moves
        self.gradients = backward and PlannedFunction(backward.build, keeps_moves=keeps_moves)
        # It takes the call's inputs, and then a tangent or None for each that is linked.
        self.tangents = PlannedFunction(
            functools.partial(_tangents, program, outputs, linked), keeps_moves=keeps_moves
        )


def _tangents(
    program: Program, outputs: Sequence[int], linked: Sequence[int], values: Sequence[Any]
) -> list[Value]:
    inputs, given = _sources(values[: len(program.inputs)]), values[len(program.inputs) :]
    seeds = {inputs[i]: x.memory.node for i, x in zip(linked, given, strict=True) if x}
    results = results_of(program, inputs)
    found = tangents([results[i][0] for i in outputs], seeds)
    return [Value.of(x, None, x.dtype) for x in found]


class CalledProgram:
    """The plans of one program, and what records its calls for autograd."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._is_one_op = len(program.steps) == 1 and program.outputs == ("t0",)
        self.recording_plans = _C.new_plans()
        self._unplanned: dict[Any, list[Derivatives]] = {}

    @functools.cached_property
    def function(self) -> PlannedFunction:
        """Gives the function that runs a program with moves."""
        return PlannedFunction(functools.partial(_results, self._program), keeps_moves=False)

    def _outputs(self, values: Sequence[Any]) -> list[Node]:
        return [node for node, _ in results_of(self._program, _sources(values))]

    def record_plain(self, inputs: tuple[Any, ...], results: Sequence[Tensor]) -> Sequence[Tensor]:
        """Gives the results of a call on plain tensors their history."""
        if (recorded := _C.record_by_plan(self.recording_plans, inputs, results)) is not None:
            return recorded
        symbols = Symbols()
        values = [input_value(i, x, symbols) for i, x in enumerate(inputs)]
        backwards = backwards_of(values, self._outputs(values), symbols, (), self._is_one_op)
        steps, positions = SizeSteps(symbols), range(len(inputs), len(inputs) + len(results))
        plan = make_plan(steps, list(positions), backwards=[row_of(x, steps) for x in backwards])
        return _C.add_and_run(self.recording_plans, plan, inputs, results)

    def derivatives(self, inputs: Sequence[Any], has_tangents: bool) -> list[Derivatives]:
        """Gives those of each node that any other call adds to autograd's graph."""
        key = key_of_unplanned(inputs)
        if (found := self._unplanned.get((key, has_tangents))) is None:
            found = self._derive(inputs, has_tangents)
            if len(self._unplanned) >= MOST_UNPLANNED:
                self._unplanned = {}
            if key is not None:
                self._unplanned[key, has_tangents] = found
        return found

    def _derive(self, inputs: Sequence[Any], has_tangents: bool) -> list[Derivatives]:
        values = [input_value(i, x) for i, x in enumerate(inputs)]
        sources, outputs = _sources(values), self._outputs(values)
        with_gradient = [
            x for x, y in zip(sources, inputs, strict=True) if getattr(y, "requires_grad", False)
        ]
        found = []
        for group, linked in groups_of(outputs, set(sources if has_tangents else with_gradient)):
            backward = None
            if wanted := [x for x in linked if x in with_gradient]:
                own = {len(inputs) + i: outputs[i] for i in group}
                backward = Backward(values, own, wanted, None, (), self._is_one_op)
            found.append(Derivatives(self._program, group, [x.detail for x in linked], backward))
        return found


def _results(program: Program, values: Sequence[Any]) -> list[Value]:
    results = results_of(program, _sources(values))
    return [Value.of(node, layout.strides, layout.dtype) for node, layout in results]


called_program = functools.lru_cache(maxsize=1024)(CalledProgram)


def run_with_moves(text: str, inputs: Sequence[Any], weak: int) -> Sequence[Tensor]:
    """Runs a program that has moves, for a call of `elemwise::fused` that autograd does not see."""
    if weak:
        boxed = [weak >> i & 1 and isinstance(x, Tensor) for i, x in enumerate(inputs)]
        inputs = [x.item() if is_boxed else x for x, is_boxed in zip(inputs, boxed, strict=True)]
    return called_program(parse(text)).function.run(tuple(inputs))

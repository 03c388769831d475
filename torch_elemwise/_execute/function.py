"""Runs a function of nodes: by a plan on plain tensors, or else through ops that others see."""

import functools
from collections import deque
from collections.abc import Callable, Collection, Sequence
from typing import Any

from torch import Tensor

from torch_elemwise._execute.backward import Backward, backwards_of
from torch_elemwise._execute.composite import Composite
from torch_elemwise._execute.results import Results
from torch_elemwise._execute.snapshots import snapshot_of_buffer
from torch_elemwise._execute.writes import compute_and_copy
from torch_elemwise._ir import nodes
from torch_elemwise._ir.layouts import Layout, dense_layout
from torch_elemwise._ir.nodes import MOVES, Node, in_order
from torch_elemwise._ir.program import Program, kind_of
from torch_elemwise._ir.sizes import SizeSteps, Symbols, map_sizes
from torch_elemwise._ir.writing import program_of
from torch_elemwise._ops.dispatch import SYMBOLIC_NUMBERS, call_fused
from torch_elemwise._plan.passes import Buffer, Standalone
from torch_elemwise._plan.plan import Plan, make_plan
from torch_elemwise._plan.planner import plan_passes
from torch_elemwise._runtime import torch_private, torch_tracing
from torch_elemwise._runtime.extension import _C
from torch_elemwise._spellings.errors import cannot_fuse
from torch_elemwise._spellings.tensors import Value, input_value

# Takes a Value, a Number or None for each input, and gives the Values of the results.
Build = Callable[[Sequence[Any]], Sequence[Value]]

MOST_UNPLANNED = 64


def key_of_unplanned(inputs: Sequence[Any]) -> Any:
    """Gives what tells calls apart that have no plan, or None where a size is symbolic."""
    key: list[Any] = [_C.ambient(), torch_private.hides_derivatives()]
    for x in inputs:
        if isinstance(x, Tensor):
            key += [x.dtype, x.device, x.requires_grad, *x.shape, None, *x.stride()]
        else:
            key += [x] if x is None or isinstance(x, SYMBOLIC_NUMBERS) else [kind_of(x)]
    return None if any(isinstance(x, SYMBOLIC_NUMBERS) for x in key) else tuple(key)


def _result_of(value: Value, grad_enabled: bool = True) -> tuple[Node, Layout]:
    return nodes.cast(value.read(grad_enabled), value.dtype), dense_layout(value.view, value.dtype)


class _Call:
    """What a function computes and writes, for the inputs of one call."""

    def __init__(
        self, build: Build, inputs: Sequence[Any], has_writes: bool, symbols: Symbols | None = None
    ) -> None:
        self.inputs = [input_value(i, x, symbols) for i, x in enumerate(inputs)]
        self.results = Results(self.inputs, build(self.inputs))
        tensors = {i: x for i, x in enumerate(self.inputs) if isinstance(x, Value)}
        written = {i: x for i, x in tensors.items() if x.memory.write_count and has_writes}
        self.written = {i: x.memory for i, x in written.items()}
        try:
            self.computed = list(map(_result_of, self.results.computed))
        except NotImplementedError as error:
            raise cannot_fuse("this function", str(error), "") from None
        # The results, and then the new values of the inputs that are written to.
        self.all_values = self.computed + [
            _result_of(x, x.memory.has_recorded_write) for x in written.values()
        ]
        self.has_gradients = any(x.has_recorded_write for x in self.written.values()) or any(
            node.requires_grad for node, _ in self.computed
        )

    @functools.cached_property
    def composite(self) -> Composite:
        return Composite(self.all_values)

    def as_one_op(self, inputs: Sequence[Any]) -> Sequence[Tensor]:
        """Computes all the values with one call of ours, if they have moves and one program can."""
        ops = {x.op for x in in_order([node for node, _ in self.all_values])}
        has_moves = not ops.isdisjoint((*MOVES, "cat", "scatter", "iota"))
        if not has_moves or not (found := program_of(self.all_values, inputs)):
            return self.composite(inputs)
        results = call_fused(tuple(found[1]), found[0].text)
        return [layout.given_to(x) for x, (_, layout) in zip(results, self.all_values, strict=True)]

    def without_writes(self, symbols: Symbols) -> Build:
        """Gives a function of the inputs and the free sizes, which returns all the values."""
        count, roots = len(self.inputs), [node for node, _ in self.all_values]

        def build(values: Sequence[Any]) -> list[Value]:
            size_of = symbols.substitution([x.value for x in values[count:]])
            pairs = zip(self.inputs, values, strict=False)
            changes = {x.memory.first_node: y.memory.node for x, y in pairs if isinstance(x, Value)}
            new = nodes.copied(roots, changes, size_of)
            return [
                Value.of(new[x], map_sizes(size_of, tuple(y.strides)), x.dtype)
                for x, y in self.all_values
            ]

        return build


class PlannedFunction:
    """A function of tensors and numbers, which is planned once for all sizes that pass some guards.

    `run(inputs)` takes a tuple and gives the results. With a plan that fits, it runs no Python.
    """

    def __init__(
        self,
        build: Build,
        *,
        buffers: Collection[int] = (),
        has_writes: bool = True,
        keeps_moves: bool = True,
    ) -> None:
        """`buffers` has the positions of the inputs that are buffers of a module.

        Without `has_writes`, the inputs are left as they are. With `keeps_moves`, a graph that is
        being traced gets one op that holds the moves, and otherwise it gets PyTorch's views.
        """
        self._build, self._buffers = build, buffers
        self._has_writes, self._keeps_moves = has_writes, keeps_moves
        self.plans = _C.new_plans()
        self.run: Callable[..., Sequence[Tensor]] = functools.partial(
            _C.run_plans, self.plans, self._run_without_plan
        )
        self._unplanned: dict[Any, _Call] = {}
        self._planned: deque[Callable[[], list[str]]] = deque(maxlen=_C.max_plans)

    def texts(self) -> list[str]:
        """Describes the passes of each plan."""
        return [text for describe in self._planned for text in describe()]

    def _run_without_plan(self, inputs: tuple[Any, ...]) -> Sequence[Tensor]:
        if _C.are_plain(inputs):
            return _C.add_and_run(self.plans, self._plan(inputs), inputs, None)
        if any(map(torch_tracing.is_traced, inputs)):
            call = _Call(self._build, inputs, self._has_writes)
            compute = call.as_one_op if self._keeps_moves else call.composite
        else:
            call = self._unplanned_call(inputs)
            compute = functools.partial(self._with_snapshots, call.composite)
        computed = compute_and_copy(compute, inputs, call.written, call.has_gradients)
        return call.results.made_of(inputs, computed)

    def _with_snapshots(self, compute: Composite, inputs: Sequence[Any]) -> Sequence[Tensor]:
        return compute(
            [
                snapshot_of_buffer(x, *inputs) if i in self._buffers else x
                for i, x in enumerate(inputs)
            ]
        )

    def _unplanned_call(self, inputs: Sequence[Any]) -> _Call:
        key = key_of_unplanned(inputs)
        call = self._unplanned.get(key)
        numbers = zip(call.inputs if call else (), inputs, strict=False)
        if call is None or not all(
            x.stands_for(y) for x, y in numbers if x and not isinstance(x, Value)
        ):
            call = _Call(self._build, inputs, self._has_writes)
            if len(self._unplanned) >= MOST_UNPLANNED:
                self._unplanned = {}
            if key is not None:
                self._unplanned[key] = call
        return call

    def _plan(self, inputs: Sequence[Any]) -> Plan:
        symbols = Symbols()
        call = _Call(self._build, inputs, self._has_writes, symbols)
        if call.written and call.has_gradients:
            return self._plan_of_recorded_writes(call, symbols)
        outputs, results = [node for node, _ in call.computed], call.results
        backwards = backwards_of(call.inputs, outputs, symbols, self._buffers)
        buffers, passes, saved = plan_passes(
            [
                Buffer(x.shape, x.strides, x.dtype, x.view.device) if isinstance(x, Value) else None
                for x in call.inputs
            ],
            [(node, layout.strides) for node, layout in call.computed],
            {i: memory.node for i, memory in call.written.items()},
            dict.fromkeys(x for backward in backwards for x in backward.intermediates),
        )
        for backward in backwards:
            backward.save_intermediates(saved)
        self._planned.append(
            functools.partial(_described, [(x.title(), x.program) for x in passes])
        )
        steps, has_views = SizeSteps(symbols), results.positions is None
        return make_plan(
            steps,
            list(buffers)[: len(outputs)] if results.positions is None else results.positions,
            buffers=buffers,
            passes=passes,
            saved=saved.values(),
            writes={i: memory.has_new_version for i, memory in call.written.items()},
            backwards=[row_of(x, steps) for x in backwards],
            finish=results.made_of if has_views else None,
            finish_sizes=results.sizes,
        )

    def _plan_of_recorded_writes(self, call: _Call, symbols: Symbols) -> Plan:
        """Makes a plan that calls Python, since autograd has to see each write as a `copy_`."""
        pure = PlannedFunction(call.without_writes(symbols), buffers=self._buffers)
        self._planned.append(pure.texts)
        count = len(call.results.sizes)

        def finish(inputs: tuple[Any, ...], _: object, sizes: list[int]) -> Sequence[Tensor]:
            computed = compute_and_copy(
                lambda old: pure.run((*old, *sizes[count:])), inputs, call.written, True
            )
            return call.results.made_of(inputs, computed, sizes)

        sizes = [*call.results.sizes, *symbols.free]
        return make_plan(SizeSteps(symbols), (), finish=finish, finish_sizes=sizes)


def _described(passes: Sequence[tuple[str, Program | Standalone]]) -> list[str]:
    numbered = enumerate(passes, 1)
    return [
        "\n".join(f"pass {i} of {len(passes)}, {title}\n{x.text}" for i, (title, x) in numbered)
    ]


def row_of(backward: Backward, steps: SizeSteps) -> tuple[Any, ...]:
    """Gives a backward pass as a plan holds it."""
    function = PlannedFunction(backward.build)
    return backward.as_row(steps, function.plans, function.run)

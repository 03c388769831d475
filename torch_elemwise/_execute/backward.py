"""Works out what a backward pass reads of its forward pass, and what it computes."""

import enum
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from torch_elemwise._execute.snapshots import needing_snapshots
from torch_elemwise._ir import nodes, standalone
from torch_elemwise._ir.gradients import exponent_of_softmax, gradients, groups_of
from torch_elemwise._ir.layouts import View, dense_layout, has_strides_of_a_copy, same_shape
from torch_elemwise._ir.nodes import Node, in_order
from torch_elemwise._ir.sizes import Size, SizeSteps, Symbols, map_sizes
from torch_elemwise._ir.table import HALVES, REDUCTIONS, STEPS
from torch_elemwise._ir.updates import put_back
from torch_elemwise._plan.passes import Access, Source
from torch_elemwise._runtime.torch_sizes import is_known, known_equal
from torch_elemwise._spellings.tensors import Number, Value

# The backward pass reads a row's reductions, in place of computing them again, from this length on.
_SHORTEST_SAVED_ROW = 16
_SCALING = {
    "mul",
    "div",
    "pow",
    "reciprocal",
    "sqrt",
    "rsqrt",
    "sum",
    "cast",
    "detach",
    *nodes.MOVES,
}


class SaveMode(enum.IntEnum):
    """Says how a tensor is saved, with the values of Saved::Kind in csrc/python/plans.h."""

    AS_IT_IS = 0
    SNAPSHOT = 1
    SNAPSHOT_OF_VIEW = 2


class Saved(NamedTuple):
    node: Node
    buffer: int  # its position among the call's inputs, and then its new tensors
    how: SaveMode = SaveMode.AS_IT_IS
    view: Access | None = None


def _before_moves(node: Node) -> Node:
    while node.op in ("reshape", "permute"):
        node = node.operands[0]
    return node


def _before_rounding(output: Node) -> Node:
    node = _before_moves(output)
    is_rounded = node.op == "cast" and node.dtype in HALVES
    return _before_moves(node.operands[0]) if is_rounded else node


def _is_residual(output: Node, outputs: Iterable[Node]) -> bool:
    """Says whether an output is a sum of two tensors like itself, which an RMSNorm scales.

    The forward pass reads that sum before it is rounded. So only products, roots and their sums may
    follow it, in which the rounding stays a small relative error.
    """
    node = _before_rounding(output)
    terms = {x.sources[0] if x.op == "cast" and x.sources else x for x in node.sources}
    is_alike = all(x.dtype == output.dtype and same_shape(x.shape, node.shape) for x in terms)
    if node.op != "add" or len(terms) != 2 or not is_alike:
        return False
    after = {node}
    for x in in_order(outputs):
        if not after.isdisjoint(x.sources):
            adds_epsilon = x.op == "add" and sum(bool(y.shape) for y in x.sources) == 1
            is_float = x.dtype.is_floating_point
            if not (is_float and (x.op in _SCALING or (adds_epsilon and x.count != node.count))):
                return False
            after.add(x)
    ops = {x.op for x in after}
    return "sum" in ops and not ops.isdisjoint(("rsqrt", "sqrt"))


def _saved_form(output: Node, is_one_op: bool) -> Node | None:
    """Finds the step that an output stands for, if PyTorch too would save that output."""
    node = _before_moves(output)
    if exponent_of_softmax(step := _before_rounding(output)):
        return step
    if not is_one_op or not node.is_step:
        return None
    if node.op != "cast":
        return node
    # A half result is too coarse to take a derivative from, except for its sign.
    (source,) = node.sources
    return source if source.is_step and STEPS[source.op].rule.reads_only_sign else None


def _restored(output: Node, step: Node, value: Node) -> Node:
    """Gives a step's value from that of the output which stands for it."""
    while output is not step:
        if output.op != "cast":
            value = put_back(output.operands[0], output.as_move(), value)
        output = output.operands[0]
    return nodes.cast(value, step.dtype)


def _node_of(value: Value, model: Node) -> Node:
    """Gives the node of a saved tensor or a gradient, which must have its model's shape."""
    if not same_shape(value.shape, model.shape):
        shapes = f"{list(value.shape)} in place of {list(model.shape)}"
        raise RuntimeError(f"the backward pass got a tensor of the shape {shapes}")
    return value.memory.node


class Backward:
    """The backward pass of the outputs that share a node of autograd's graph.

    It is a function of the saved tensors, the numbers, the free sizes of the forward pass and the
    outputs' gradients, in that order. It gives the gradients of the linked inputs.
    """

    def __init__(
        self,
        inputs: Sequence[Any],
        outputs: dict[int, Node],
        linked: list[Node],
        symbols: Symbols | None,
        buffers: Collection[int] = (),
        is_one_op: bool = False,
        giver: tuple[int, dict[int, Node]] | None = None,
    ) -> None:
        """`outputs` are by buffer, and `buffers` are the inputs that are buffers of a module.

        `giver` has the position and the outputs of another Backward, which this one also serves.
        """
        self._giver, given = giver or (-1, {})
        self._own, outputs = list(outputs), outputs | given
        self.outputs, self.linked, self._symbols = outputs, linked, symbols
        self._free = list(symbols.free) if symbols else []
        self._strides = {x.detail: inputs[x.detail].memory.base.strides for x in linked}
        seeds = [(x, Node("input", [], -1, x.shape, x.dtype, x.device)) for x in outputs.values()]
        roots = gradients(seeds, linked)
        known = self._snapshots(inputs, buffers)
        self._saved_outputs: dict[Node, Node] = {}  # by the step that each stands for
        for buffer, output in outputs.items():
            step = _saved_form(output, is_one_op)
            # A residual is one tensor to keep and to read, where its terms are two.
            if buffer in given and _is_residual(output, outputs.values()):
                step = _before_rounding(output)
            if step:
                known[step], self._saved_outputs[step] = Saved(step, buffer), output
        read = in_order(roots, lambda x: [] if x in known else x.sources)
        tensors = [x for x in read if x in known or (x.op == "input" and x.detail >= 0)]
        self.saved = [known.get(x) or Saved(x, x.detail) for x in tensors]
        self.numbers = [x for x in read if x.op == "number"]
        forward = set(in_order(outputs.values()))

        def is_worth_saving(node: Node) -> bool:
            if node not in forward or node in known:
                return False
            if node.op in standalone.RULES:
                return standalone.RULES[node.op].is_worth_saving
            is_reduction = node.op in REDUCTIONS
            return is_reduction and is_known(node.operands[0].shape[-1] >= _SHORTEST_SAVED_ROW)

        needed = in_order(roots, lambda x: [] if x in known or is_worth_saving(x) else x.needed())
        # The reductions, scans and products that it reads if the forward pass has stored them.
        self.intermediates = list(filter(is_worth_saving, needed))

    def _snapshots(self, inputs: Sequence[Any], buffers: Collection[int]) -> dict[Node, Saved]:
        """Finds what to copy. Of an input that is sliced, a planned call copies only the slice."""
        read = (x.detail for x in in_order(self.outputs.values()) if x.op == "input")
        strides = {i: inputs[i].memory.base.strides for i in read}
        expanded = [i for i, own in strides.items() if any(known_equal(x, 0) for x in own)]
        found = {}
        for first, *views in needing_snapshots(list(self.outputs.values()), {*buffers, *expanded}):
            access: Access | None = Access(
                Source.MEMORY, first.detail, first.dtype, 0, strides[first.detail]
            )
            for view in views:
                access = access and access.moved(view)
            is_plain = first.detail not in expanded and all(x.op != "bitcast" for x in views)
            if views and access and is_plain and self._may_restride(inputs[first.detail]):
                found[views[-1]] = Saved(views[-1], first.detail, SaveMode.SNAPSHOT_OF_VIEW, access)
            else:
                found[first] = Saved(first, first.detail, SaveMode.SNAPSHOT)
        return found

    def _may_restride(self, x: Value) -> bool:
        """Says whether `as_strided` may take a view. Its gradient needs elements that lie apart."""
        has_gradient = x.memory.first_node.requires_grad
        return self._symbols is not None and (not has_gradient or has_strides_of_a_copy(x.view))

    def save_intermediates(self, buffers: dict[Node, int]) -> None:
        """Takes the buffers in which the forward pass leaves some intermediates."""
        self.saved += [Saved(x, buffers[x]) for x in self.intermediates if x in buffers]

    def _substitution(
        self, sizes: Sequence[Number], seeds: Iterable[tuple[Node, Value | None]]
    ) -> Callable[[Size], Any]:
        """Gives this call's form of the forward pass's sizes. A gradient has some in its shape."""
        if self._symbols is None:
            return lambda size: size
        own = {
            id(a): b for x, seed in seeds if seed for a, b in zip(x.shape, seed.shape, strict=True)
        }
        pairs = zip(self._free, sizes, strict=True)
        return self._symbols.substitution([own.get(id(x), y.value) for x, y in pairs])

    def build(self, values: Sequence[Any]) -> list[Value]:
        """Gives the gradients, for a call of the backward pass on these tensors and numbers."""
        rest = iter(values)
        tensors, numbers, sizes, seeds = (
            [next(rest) for _ in x] for x in (self.saved, self.numbers, self._free, self.outputs)
        )
        outputs = list(self.outputs.values())
        size_of = self._substitution(sizes, zip(outputs, seeds, strict=True))
        new = nodes.copied(outputs, {}, size_of)
        given = {_node_of(x, new[y]): (x, new[y]) for x, y in zip(seeds, outputs, strict=True) if x}
        found = gradients([(y, x) for x, (_, y) in given.items()], [new[x] for x in self.linked])
        changes = {new[x]: number.node for x, number in zip(self.numbers, numbers, strict=True)}
        changes |= {x: x for x in given}
        intermediates = set(self.intermediates)
        for (node, *_), value in zip(self.saved, tensors, strict=True):
            if output := self._saved_outputs.get(node):
                changes[new[node]] = _restored(new[output], new[node], _node_of(value, new[output]))
            elif node not in intermediates or not torch.is_grad_enabled():
                # A second derivative has to pass through the intermediates.
                changes[new[node]] = _node_of(value, new[node])
        found = nodes.with_equal_steps_merged(found)
        final = nodes.copied(found, changes)
        results: list[Value] = []
        for linked, gradient in zip(self.linked, map(final.__getitem__, found), strict=True):
            view = View(
                gradient.device, gradient.shape, map_sizes(size_of, self._strides[linked.detail])
            )
            strides = tuple(dense_layout(view, gradient.dtype).strides)
            # As in PyTorch, a gradient may be a seed itself, and equal ones may be one tensor.
            equal = (
                x for x in results if x.memory.node is gradient and same_shape(x.strides, strides)
            )
            own = given[gradient][0] if gradient in given else next(equal, None)
            results.append(own or Value.of(gradient, strides, gradient.dtype))
        return results

    def as_row(self, steps: SizeSteps, plans: Any, function: Callable[..., Any]) -> tuple[Any, ...]:
        """Gives the fields of Backward in csrc/python/plans.h."""
        saved = []
        for node, buffer, how, view in self.saved:
            shape, strides, offset = (
                (node.shape, view.strides, view.offset) if view else ((), (), 0)
            )
            saved.append(
                (how, buffer, steps.slots_of(shape), steps.slots_of(strides), steps.slot_of(offset))
            )
        linked, numbers = ([x.detail for x in y] for y in (self.linked, self.numbers))
        return (
            self._own,
            linked,
            saved,
            numbers,
            steps.slots_of(self._free),
            plans,
            function,
            self._giver,
        )


def _giver_for(taker: Backward, givers: dict[int, Backward]) -> int | None:
    for position, giver in givers.items():
        devices = {x.device for x in (*taker.outputs.values(), *giver.outputs.values())}
        if len(devices) == 1 and {*giver.linked} <= {*taker.linked}:
            return position
    return None


def backwards_of(
    inputs: Sequence[Any],
    outputs: Sequence[Node],
    symbols: Symbols | None,
    buffers: Collection[int] = (),
    is_one_op: bool = False,
) -> list[Backward]:
    """Gives a Backward for each node that a call adds to autograd's graph.

    One that saves tensors also serves the outputs of one that saves none and leads to no other
    inputs; see csrc/python/handover.h. Those come first, since the other may save their outputs.
    """

    def backward_of(own: dict[int, Node], linked: list[Node], giver: Any = None) -> Backward:
        return Backward(inputs, own, linked, symbols, buffers, is_one_op, giver)

    firsts = [x.memory.first_node for x in inputs if isinstance(x, Value)]
    found = [
        backward_of({len(inputs) + i: outputs[i] for i in group}, linked)
        for group, linked in groups_of(outputs, {x for x in firsts if x.requires_grad})
    ]
    found.sort(key=lambda x: bool(x.saved))
    givers = {i: x for i, x in enumerate(found) if not x.saved}
    for i, taker in list(enumerate(found))[len(givers) :]:
        if (position := _giver_for(taker, givers)) is not None:
            giver = position, givers.pop(position).outputs
            found[i] = backward_of(taker.outputs, taker.linked, giver)
    return found

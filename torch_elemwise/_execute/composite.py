"""Computes nodes with PyTorch's own views and cat, between programs of ours that have no moves.

Whatever follows PyTorch's ops can follow these: compilers, export, transforms and subclasses.
"""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_elemwise._ir import standalone
from torch_elemwise._ir.layouts import Layout, known_same_shape
from torch_elemwise._ir.nodes import Move, Node, in_order
from torch_elemwise._ir.program import Graph
from torch_elemwise._ir.reading import results_for
from torch_elemwise._ir.stages import Stage, split
from torch_elemwise._ops.calls import ProgramCall
from torch_elemwise._ops.dispatch import run_stages
from torch_elemwise._runtime import torch_sizes


def _slice_of(x: Tensor, move: Move) -> tuple[int, Any, Any, Any]:
    """Gives the dimension, start, end and step of a move that slices `x`."""
    dim, start, step = move.detail
    count = move.shape[dim]
    # An end that may lie past the last element would add a guard on a symbolic size.
    is_open = torch_sizes.known_equal(count, (x.shape[dim] - start + step - 1) // step)
    return dim, start, sys.maxsize if is_open else start + count * step, step


def apply_move(x: Tensor, move: Move) -> Tensor:
    """Makes the move with PyTorch's op, which gives a view wherever strides allow it."""
    if move.op == "slice":
        return torch.ops.aten.slice(x, *_slice_of(x, move))
    if move.op == "flip":
        return x.flip(move.detail)
    if move.op == "permute":
        return x.permute(move.detail)
    if move.op == "bitcast":
        return x.view(move.detail)
    return x.reshape(move.shape) if move.op == "reshape" else x.expand(move.shape)


def _zeros(node: Node, inputs: Sequence[Any]) -> Tensor:
    """Makes them from the last input, so that a gradient has the class of its seed."""
    model = next((x for x in reversed(inputs) if isinstance(x, Tensor)), None)
    make = torch.zeros if model is None else model.new_zeros
    return make((), dtype=node.dtype, device=node.device).expand(node.shape)


def _apply(node: Node, operands: Sequence[Tensor]) -> Any:
    if node.op == "size":
        return node.detail
    if node.op == "iota":
        return torch.arange(
            node.detail, node.detail + node.shape[0], dtype=node.dtype, device=node.device
        )
    if node.op == "cat":
        return torch.cat(list(operands), node.detail)
    if node.op == "call":
        return node.detail(*operands)
    if node.op in standalone.RULES:
        return standalone.RULES[node.op].by_pytorch(node, operands)
    x = operands[0]
    if node.op == "result":
        return x[node.detail]
    if node.op == "scatter":
        part = Move("slice", node.operands[1].shape, node.detail)
        return torch.ops.aten.slice_scatter(*operands, *_slice_of(x, part))
    x = x.sum_to_size(node.shape) if node.op == "sum_to" else x
    x = x if x.device == node.device else x.to(node.device)
    return x if node.op == "sum_to" else apply_move(x, node.as_move())


def _is_a_sum(node: Node) -> bool:
    return node.op == "sum_to" and not known_same_shape(node.shape, node.operands[0].shape)


def _memory_of(node: Node) -> Node | None:
    """Finds the node of whose new tensor this one is the whole, if there is one."""
    while node.op in ("permute", "reshape", "bitcast"):
        node = node.operands[0]
    is_new = node.is_step or node.op in ("cat", "flip", "result", *standalone.RULES)
    return node if is_new or _is_a_sum(node) else None


def _in_turns(roots: Sequence[Node]) -> list[tuple[list[Node], list[Node]]]:
    """Lists turns, each with steps and then the other nodes that need no later step."""
    turns: list[tuple[list[Node], list[Node]]] = []
    turn_of: dict[Node, int] = {}
    for node in in_order(roots):
        earliest = [turn_of[x] + (node.is_step and not x.is_step) for x in node.sources]
        turn = turn_of[node] = max(earliest, default=0)
        if turn == len(turns):
            turns.append(([], []))
        turns[turn][not node.is_step].append(node)
    return turns


class Composite:
    """The calls that compute some results, each in memory of its own and with its layout."""

    def __init__(self, results: Sequence[tuple[Node, Layout]]) -> None:
        self._results, self._names = results, dict[Node, str]()
        self._calls: list[Node | list[Stage]] = []
        graph, names, known = Graph(), self._names, set[str]()

        def compute(wanted: Sequence[Node]) -> None:
            """Those that are asked for together share their work."""
            if missing := list(dict.fromkeys(names[x] for x in wanted if names[x] not in known)):
                self._calls.append(split(graph, missing))
                known.update(missing)

        roots = [node for node, _ in results]
        for steps, others in _in_turns(roots):
            for node in steps:
                atoms = [names[x] if isinstance(x, Node) else x for x in node.operands]
                names[node] = graph.add(node.op, atoms, node.detail)
            read = {x for node in others for x in node.operands}
            compute([x for x in steps if x in read])
            for node in others:
                compute(node.operands)
                self._calls.append(node)
                known.add(names.setdefault(node, graph.input()))
        compute(roots)

    def __call__(self, inputs: Sequence[Any]) -> list[Tensor]:
        names, values = self._names, dict[str, Any]()
        for call in self._calls:
            if not isinstance(call, Node):
                run_stages(call, found := dict(values))
                values = found | values  # a value that two calls give is the first one's
            elif call.op in ("input", "number"):
                values[names[call]] = inputs[call.detail]
            elif call.op == "zeros":
                values[names[call]] = _zeros(call, inputs)
            else:
                values[names[call]] = _apply(call, [values[names[x]] for x in call.operands])
        tensors, taken = [], {None}
        for node, layout in self._results:
            memory: Any = names.get(_memory_of(node))  # type: ignore[arg-type]
            tensors.append(layout.given_to(values[names[node]], is_shared=memory in taken))
            taken.add(memory)
        return tensors


def call_with_views(call: ProgramCall) -> list[Tensor]:
    """Gives the results of a program that has moves, with PyTorch's ops in place of those."""
    return Composite(results_for(call.program, call.inputs))(call.inputs)

"""Turns a program's statements into nodes, for inputs whose dtypes and shapes are known."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from torch_elemwise._ir import nodes
from torch_elemwise._ir.layouts import (
    CPU,
    Layout,
    View,
    broadcast,
    common_device,
    dense_strides,
    resized,
    same_shape,
)
from torch_elemwise._ir.nodes import Move, Node
from torch_elemwise._ir.program import SIZE_KIND, Kind, Program, Step, Types, typed
from torch_elemwise._ir.table import REDUCTIONS, STEPS, compute_type
from torch_elemwise._runtime.torch_sizes import example_number, require

_ON_SIZES: dict[str, Callable[[Any, Any], Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "maximum": lambda a, b: (torch.sym_max if torch.SymInt in (type(a), type(b)) else max)(a, b),
}


def _typed_step(op: str, operands: list[Any], options: Mapping[str, Any], types: Types) -> Node:
    """Makes a statement's step, with a cast for each operand that it promotes."""
    if op in ("contiguous", "channels_last"):
        return operands[0]
    if op == "update" and operands[0].links & ~operands[1].links:
        # As after a copy, the inputs behind the old value get a gradient of 0.
        wide = compute_type(types.result)
        old, new = (nodes.cast(nodes.cast(x, types.result), wide) for x in operands)
        return nodes.cast(nodes.step("where", [True, new, old], {}, wide), types.result)
    if op in ("rounded", "update"):
        return nodes.cast(operands[-1], types.result)
    if op == "detach":
        return nodes.step(op, operands, {}, operands[0].dtype)
    if op == "add_mul":
        op, operands = "mul_add", [*operands[1:], operands[0]]
    if op == "dequantize":
        options = {"dtype": compute_type(types.result)}
    for i, operand in enumerate(operands):
        if not isinstance(operand, Node) or operand.is_number:
            continue  # beside an operand of the compute type, a number takes that type
        if STEPS[op].reads(i) == "promoted":
            operands[i] = nodes.cast(operand, types.compute)
        elif (op, i) == ("fake_quantize", 0):
            operands[i] = nodes.cast(operand, compute_type(operand.dtype))
    return nodes.step(
        op, operands, options, types.result if op == "cast" else compute_type(types.result)
    )


def _check(condition: Any, op: str, cause: str) -> None:
    """Raises unless it holds. The kernel checks it again, so a graph needs no guard for it."""
    if not example_number(condition):
        require(condition, f"elemwise.fused: in {op}, {cause}")


def _moved(op: str, x: Node, sizes: tuple[Any, ...], dtype: Any, device: torch.device) -> Node:
    """Makes a move that has one operand, or raises if its sizes do not fit."""
    fault = f"{list(sizes)} does not fit the shape {list(x.shape)}"
    if op == "bitcast":
        _check(dtype.itemsize == x.dtype.itemsize, op, "the size of an element would change")
        return nodes.moved(x, Move(op, x.shape, dtype))
    if op == "permute":
        _check(sorted(sizes) == list(range(len(x.shape))), op, fault)
        return nodes.permuted(x, sizes)
    if op == "reshape":
        _check(math.prod(sizes) == x.count, op, fault)
        return nodes.reshaped(x, sizes)
    if op == "slice":
        dim, start, count, step = sizes
        _check(dim < len(x.shape) and step > 0, op, fault)
        _check(start <= x.shape[dim], op, fault)
        _check(start + (count - 1) * step < x.shape[dim], op, fault)
        return nodes.sliced(x, dim, start, count, step)
    larger = sizes if op == "expand" else x.shape
    _check(same_shape(broadcast("fused", [x.shape, sizes]), larger), op, fault)
    if op == "expand":
        return nodes.moved(x, Move(op, sizes), device)
    _check(
        x.dtype == compute_type(x.dtype) and x.dtype.is_floating_point,
        op,
        "x must be float32 or float64",
    )
    return Node(op, [x], None, sizes, x.dtype, x.device)


class _Reader:
    def __init__(self, program: Program, inputs: Sequence[Node], kinds: Sequence[Kind]) -> None:
        self._inputs = inputs
        self.values: dict[str, Any] = dict(zip(program.inputs, inputs, strict=True))
        # What each value counts as in promotion. The node of a half may be float32.
        self.kinds = dict(zip(program.inputs, kinds or [x.kind for x in inputs], strict=True))
        for name, size in program.sizes.items():
            self.values[name], self.kinds[name] = self._size(size), SIZE_KIND
        for name, step in program.steps.items():
            types, self.kinds[name] = typed(step, self.kinds)
            self.values[name] = self._step(step, types) if step.op in STEPS else self._move(step)

    def _operands(self, step: Step) -> list[Any]:
        return [self.values[x] if isinstance(x, str) else x for x in step.operands]

    def _size(self, step: Step) -> Any:
        a, b = self._operands(step)
        if step.op == "size":
            _check(-len(a.shape) <= b < len(a.shape), "size", f"there is no dimension {b}")
            return a.shape[b]
        if step.op in ("floor_divide", "remainder"):
            _check(b != 0, step.op, "a size is divided by 0")
        return _ON_SIZES[step.op](a, b)

    def _step(self, step: Step, types: Types) -> Node:
        operands = [
            nodes.size(value) if isinstance(atom, str) and atom[0] == "s" else value
            for atom, value in zip(step.operands, self._operands(step), strict=True)
        ]
        if step.op in REDUCTIONS:
            self._check_rows(step.op, getattr(operands[0], "shape", ()))
        return _typed_step(step.op, operands, step.options, types)

    @staticmethod
    def _check_rows(op: str, shape: Sequence[Any]) -> None:
        require(len(shape) != 0, f"elemwise.fused: the operand of {op} has no dimensions")
        if op != "sum":
            require(shape[-1] != 0, f"elemwise.fused: the rows of {op} are empty")
        if op == "pack":
            require(shape[-1] == 2, "elemwise.fused: the rows of pack must have 2 elements")

    def rounded(self, name: str) -> Node:
        return nodes.cast(self.values[name], self.kinds[name][0])

    def _move(self, step: Step) -> Node:
        op, names, dtype = step.op, step.names(), step.options.get("dtype")
        if any(self.kinds[name][2] for name in names):
            raise TypeError(f"elemwise.fused: the operand of {op} must not be a number")
        parts, sizes = list(map(self.rounded, names)), tuple(self._operands(step)[len(names) :])
        for size in sizes:
            _check(size >= 0, op, "the integers must not be negative")
        tensors = [x for x in self._inputs if x.shape or x.device != CPU]
        device = common_device("fused", [View(x.device, (), ()) for x in tensors])
        if op == "iota":
            return nodes.iota(sizes[0], step.options["dtype"], device)
        if op == "cat":
            dim, first = sizes[0], parts[0]
            for x in parts:
                _check(x.dtype == first.dtype, op, "the operands must have one dtype")
                fits = dim < len(x.shape) == len(first.shape)
                fits = fits and same_shape(resized(x.shape, dim), resized(first.shape, dim))
                _check(fits, op, f"the shapes {list(first.shape)} and {list(x.shape)} do not fit")
            return nodes.cat(parts, dim)
        return _moved(op, parts[0], sizes, dtype, device)


def nodes_of(program: Program, inputs: Sequence[Node], kinds: Sequence[Kind] = ()) -> list[Node]:
    """Gives a program's results. One that is a half is float32 here, unless the program rounds it.

    `kinds` are what the inputs count as in promotion, where that is not what they are.
    """
    values = _Reader(program, inputs, kinds).values
    return [values[name] for name in program.outputs]


def results_for(
    program: Program, inputs: Sequence[Any], kinds: Sequence[Kind] = ()
) -> list[tuple[Node, Layout]]:
    """Gives what `results_of` does, for inputs that are tensors and numbers."""
    return results_of(program, [nodes.input_node(i, x) for i, x in enumerate(inputs)], kinds)


def results_of(
    program: Program, inputs: Sequence[Node], kinds: Sequence[Kind] = ()
) -> list[tuple[Node, Layout]]:
    """Gives a program's results in their own dtypes, with their layouts if it has moves."""
    reader, results = _Reader(program, inputs, kinds), []
    for name in program.outputs:
        node, last = reader.rounded(name), program.steps.get(name)
        order = list(range(len(node.shape)))
        if last is not None and last.op == "permute":
            order.sort(key=last.operands[1:].__getitem__)  # type: ignore[arg-type]
        strides = dense_strides(node.shape, order)
        results.append((node, Layout(node.shape, strides, order, node.dtype, node.device)))
    return results

"""Turns nodes into one program with moves, for a graph that export or torch.compile is tracing."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from torch_elemwise._ir import nodes
from torch_elemwise._ir.layouts import CPU, Layout
from torch_elemwise._ir.nodes import STANDALONE, Node, in_order
from torch_elemwise._ir.program import Atom, Program, Step
from torch_elemwise._runtime import torch_sizes
from torch_elemwise._runtime.extension import _C

# By the names of SymPy's classes.
_ON_SIZES = {"Add": "add", "Mul": "mul", "FloorDiv": "floor_divide", "CleanDiv": "floor_divide"}
_ON_SIZES |= {"Mod": "remainder", "PythonMod": "remainder", "Max": "maximum"}
_MOST_STATEMENTS = 8192


class _NoFormula(Exception):
    """A size does not follow from those of the inputs."""


class _Writer:
    def __init__(self, inputs: Sequence[Any], device: torch.device) -> None:
        self._given, self._device = inputs, device
        self.inputs: list[Any] = []
        self.sizes: dict[str, Step] = {}
        self.steps: dict[str, Step] = {}
        self.names: dict[Node, str] = {}
        self._input_names: dict[int, str] = {}
        self._size_names: dict[Any, Atom] = {}  # by formula
        self._dimensions = {
            torch_sizes.formula_of(size): (position, dim)
            for position, x in reversed(list(enumerate(inputs)))
            if isinstance(x, torch.Tensor)
            for dim, size in enumerate(x.shape)
            if isinstance(size, torch.SymInt)
        }

    def input(self, position: int) -> str:
        if position not in self._input_names:
            self._input_names[position] = self._new_input(self._given[position])
        return self._input_names[position]

    def _new_input(self, value: Any) -> str:
        self.inputs.append(value)
        return f"x{len(self.inputs) - 1}"

    def _size_step(self, op: str, a: Atom, b: Atom) -> str:
        self.sizes[name := f"s{len(self.sizes)}"] = Step(op, (a, b), {})
        return name

    def _formula(self, formula: Any) -> Atom:
        if formula.is_Integer:
            return int(formula)
        if formula not in self._size_names:
            if formula in self._dimensions:
                position, dim = self._dimensions[formula]
                name: Atom = self._size_step("size", self.input(position), dim)
            else:
                op, operands = _ON_SIZES.get(type(formula).__name__), formula.args
                if formula.is_Pow and formula.exp.is_Integer and formula.exp > 0:
                    op, operands = "mul", [formula.base] * int(formula.exp)
                if op is None:
                    raise _NoFormula
                atoms = list(map(self._formula, operands))
                name = functools.reduce(functools.partial(self._size_step, op), atoms)
            self._size_names[formula] = name
        return self._size_names[formula]

    def size(self, size: Any) -> Atom:
        if isinstance(size, int):
            return size
        formula = torch_sizes.formula_of(size)
        try:
            return self._formula(formula)
        except _NoFormula:
            torch_sizes.require(size >= 0, "a size is negative")
            # An expanded element brings the size in. TensorRT cannot make an empty tensor.
            carrier = self._new_input(torch.zeros(1, device=self._device).expand(size))
            return self._size_names.setdefault(formula, self._size_step("size", carrier, 0))

    def add(
        self, op: str, operands: Sequence[Atom], sizes: Sequence[Any] = (), **options: Any
    ) -> str:
        step = Step(op, (*operands, *map(self.size, sizes)), options)
        self.steps[name := f"t{len(self.steps)}"] = step
        return name

    def _atom(self, operand: Any) -> Atom:
        if not isinstance(operand, Node):
            return operand
        if operand.op != "size":
            return self.names[operand]
        try:
            size = operand.detail
            return size if isinstance(size, int) else self._formula(torch_sizes.formula_of(size))
        except _NoFormula:
            return self._new_input(operand.detail)

    def write(self, node: Node) -> str:
        op, operands = node.op, list(map(self._atom, node.operands))
        if op in ("input", "number"):
            return self.input(node.detail)
        if node.is_step:
            return self.add(op, operands, **node.detail)
        if op == "zeros":
            zero = self.add("cast", [0], dtype=node.dtype)
            return self.add("expand", [zero], node.shape) if node.device == self._device else zero
        if op == "bitcast":
            return self.add(op, operands, dtype=node.dtype)
        if op == "iota":
            from_zero = self.add(op, [], node.shape, dtype=node.dtype)
            if torch_sizes.known_equal(node.detail, 0):
                return from_zero
            return self.add("add", [from_zero, self._atom(nodes.size(node.detail))])
        if op in ("cat", "permute"):
            return self.add(op, operands, [node.detail] if op == "cat" else node.detail)
        if op == "slice":
            dim, start, step = node.detail
            return self.add(op, operands, (dim, start, node.shape[dim], step))
        if op == "scatter":
            dim, start, _ = node.detail
            end = start + node.operands[1].shape[dim]
            before, after = (
                []
                if torch_sizes.known_equal(count, 0)
                else [self.add("slice", operands[:1], (dim, first, count, 1))]
                for first, count in ((0, start), (end, node.shape[dim] - end))
            )
            return self.add("cat", [*before, operands[1], *after], [dim])
        return self.add(op, operands, node.shape)

    def result(self, node: Node, layout: Layout) -> str:
        """Gives the statement of a result. It is contiguous, unless a permute of one that is."""
        name, order = self.names[node], list(layout.order)
        if order != sorted(order):
            name = self.add("permute", [name], order)
            return self.add("permute", [name], sorted(range(len(order)), key=order.__getitem__))
        return self.add("permute", [name], order) if node.op == "permute" else name


def _can_write(node: Node, device: torch.device) -> bool:
    if node.op == "scatter" and not torch_sizes.known_equal(node.detail[2], 1):
        return False
    # Beside the tensors of one device, a program has only values that are passed by value.
    is_by_value = not node.shape and (node.is_step or not node.sources)
    has_statement = node.op not in ("call", "flip", *STANDALONE)
    return has_statement and (node.device == device or (node.device == CPU and is_by_value))


def program_of(
    results: Sequence[tuple[Node, Layout]], inputs: Sequence[Any]
) -> tuple[Program, list[Any]] | None:
    """Gives the program of some results and its inputs, or None if no program can hold them."""
    found = in_order([node for node, _ in results])
    device = next((x.device for x in found if x.device != CPU), CPU)
    has_device = device == CPU or any(x.op == "input" and x.device == device for x in found)
    if not (has_device and all(_can_write(x, device) for x in found)):
        return None
    writer = _Writer(inputs, device)
    for node in (x for x in found if x.op != "size"):
        writer.names[node] = writer.write(node)
    outputs = tuple([writer.result(*result) for result in results])
    if (
        not 0 < len(writer.inputs) <= _C.max_inputs
        or len(outputs) > _C.max_outputs
        or len(found) > _MOST_STATEMENTS
    ):
        return None
    names = tuple([f"x{i}" for i in range(len(writer.inputs))])
    return Program(names, writer.steps, outputs, 3, writer.sizes), writer.inputs

"""The tapes that a fused function has made so far, as a tree, with a program for each.

A run walks down the tree, one step for each op, so a known op costs one look-up.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch_elemwise._fusion.plan import Plan, make_plan
from torch_elemwise._fusion.tape import Entry

# Past either of these, a function forgets what it knows and begins again.
MAX_ENTRIES, MAX_PROGRAMS = 1 << 14, 256


class Program:
    """A number is written into the text until it is seen to change. Then it becomes an input."""

    def __init__(self, numbers: Sequence[Any]) -> None:
        # The plan, and the numbers that it has in its text. One attribute, for other threads' sake.
        self.state: tuple[Plan | None, list[int], list[Any]] = (
            None,
            list(range(len(numbers))),
            list(numbers),
        )

    def plan(
        self,
        tape: Sequence[Entry],
        outputs: Sequence[int],
        numbers: Sequence[Any],
        symbolic: Mapping[Any, Sequence[int]],
        follows_strides: bool,
    ) -> Plan:
        """`symbolic` has the positions of each number that must be an input from the start."""
        plan, positions, values = self.state
        if plan is not None and (not positions or [numbers[i] for i in positions] == values):
            return plan
        varying = list(symbolic.values())
        unknown = {position for group in varying for position in group}
        fixed = {i: x for i, x in zip(positions, values, strict=True) if i not in unknown}
        fixed = {i: x for i, x in fixed.items() if numbers[i] == x or numbers[i] is x}
        varying += [[i] for i in range(len(numbers)) if i not in fixed and i not in unknown]
        plan = make_plan(tape, outputs, numbers, varying, follows_strides)
        if plan is None:  # there is no room, so this call gets a text of its own
            written = [float(x) if hasattr(x, "node") and x.node.is_float() else x for x in numbers]
            written = [int(x) if hasattr(x, "node") else x for x in written]
            plan = make_plan(tape, outputs, written, (), follows_strides)
            assert plan is not None
            fixed = dict(enumerate(written))
        self.state = plan, list(fixed), list(fixed.values())
        return plan


class Node(NamedTuple):
    """csrc/python/walk.cpp reads the first four fields."""

    next: dict[Any, "Node"]
    entry: Entry
    is_new: bool  # the step gives a new stand-in
    # It is under no_grad or in an autograd.Function, so each run must look at its operands.
    hides_gradients: bool
    programs: dict[Any, Program]  # of the tape that ends here, by its outputs


class Known:
    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self.roots: dict[Any, Node] = {}  # by the thread's state when the function was called
        self._programs: list[Program] = []
        self._count = 0

    def add(
        self, siblings: dict[Any, Node], key: Any, entry: Entry, hides_gradients: bool = False
    ) -> Node:
        self._count += 1
        if self._count > MAX_ENTRIES:
            self.forget()
        is_new = entry.returns in ("new", "shared")
        node = siblings[key] = Node({}, entry, is_new, hides_gradients, {})
        return node

    def add_program(self, node: Node, key: Any, numbers: Sequence[Any]) -> Program:
        if len(self._programs) >= MAX_PROGRAMS:
            self.forget()
        self._programs.append(program := Program(numbers))
        node.programs[key] = program
        return program

    def texts(self) -> list[str]:
        plans = [program.state[0] for program in self._programs]
        return list(dict.fromkeys(plan.text for plan in plans if plan))

"""The tapes that a fused function has made so far, as a tree, with a program for each.

A run walks down the tree, one step for each op, so a known op costs one look-up.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch_elemwise._fusion.plan import Plan
from torch_elemwise._fusion.tape import Entry

# Past either of these, a function forgets what it knows and begins again.
MAX_ENTRIES, MAX_PROGRAMS = 1 << 14, 256
_MOST_ANSWERS = 64  # to one question


class Program:
    """A number is written into the text until it is seen to change. Then it becomes an input."""

    def __init__(self, numbers: Sequence[Any]) -> None:
        # The plan, and the numbers that it has in its text. One attribute, for other threads' sake.
        self.state: tuple[Plan | None, list[int], list[Any]] = (
            None,
            list(range(len(numbers))),
            list(numbers),
        )

    def kept_plan(self, numbers: Sequence[Any]) -> Plan | None:
        plan, positions, values = self.state
        return plan if not positions or [numbers[i] for i in positions] == values else None

    def new_plan(
        self,
        numbers: Sequence[Any],
        symbolic: Mapping[Any, Sequence[int]],
        make_plan: Callable[[Sequence[Any], Sequence[Sequence[int]]], Plan | None],
    ) -> Plan:
        """Makes a plan that also takes the numbers which differ from those of the last.

        `symbolic` has the positions of each number that must be an input from the start.
        """
        _, positions, values = self.state
        varying = list(symbolic.values())
        unknown = {position for group in varying for position in group}
        fixed = {i: x for i, x in zip(positions, values, strict=True) if i not in unknown}
        fixed = {i: x for i, x in fixed.items() if numbers[i] == x or numbers[i] is x}
        varying += [[i] for i in range(len(numbers)) if i not in fixed and i not in unknown]
        plan = make_plan(numbers, varying)
        if plan is None:  # there is no room, so this call gets a text of its own
            written = [float(x) if hasattr(x, "node") and x.node.is_float() else x for x in numbers]
            written = [int(x) if hasattr(x, "node") else x for x in written]
            plan = make_plan(written, ())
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
    # Where that tape needs shapes, the positions of the numbers that its views read.
    sizes: tuple[int, ...] | None
    answers: dict[Any, list[Any]]  # about the shapes of its values; see shapes.py
    call_count: int  # of its ops, however many results each has


class Known:
    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self.roots: dict[Any, Node] = {}  # by the thread's state when the function was called
        self._programs: list[Program] = []
        self._count = 0

    def add(
        self,
        parent: Node | None,
        key: Any,
        entry: Entry,
        hides_gradients: bool = False,
        needs_shapes: bool = False,
    ) -> Node:
        self._count_one()
        sizes = parent.sizes if parent else None
        sizes = (
            tuple({*(sizes or ()), *entry.sizes()}) if needs_shapes and not entry.output else sizes
        )
        count = (parent.call_count if parent else 0) + bool(entry.name and not entry.output)
        node = Node(
            {}, entry, entry.returns in ("new", "shared"), hides_gradients, {}, sizes, {}, count
        )
        (parent.next if parent else self.roots)[key] = node
        return node

    def add_answer(self, node: Node, question: Any, answer: Any) -> None:
        self._count_one()
        node.answers[question] = [answer, *node.answers.get(question, ())[: _MOST_ANSWERS - 1]]

    def _count_one(self) -> None:
        self._count += 1
        if self._count > MAX_ENTRIES:
            self.forget()

    def add_program(self, node: Node, key: Any, numbers: Sequence[Any]) -> Program:
        if len(self._programs) >= MAX_PROGRAMS:
            self.forget()
        self._programs.append(program := Program(numbers))
        node.programs[key] = program
        return program

    def texts(self) -> list[str]:
        texts: list[str] = []
        for plan in filter(None, [program.state[0] for program in self._programs]):
            texts += plan.function.texts() if plan.function else [plan.text]
        return list(dict.fromkeys(texts))

"""Caches the tapes that a fused function has made, as a tree, with the executables of each.

A run walks down the tree, one step for each op, so a known op costs one look-up.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from torch_elemwise._fusion.executable import Executable
from torch_elemwise._fusion.tape import Entry, computes

# Past either of these, a function forgets what it knows and begins again.
MAX_ENTRIES, MAX_VARIANTS = 1 << 14, 256
_MOST_ANSWERS = 64  # to one question
# A long function may keep this many entries more for each of its own.
_ROOM_FOR_LENGTH = 8
# Past this many, the integers that views read are constants until they are seen to change.
MOST_SIZES = 64
_Kept = TypeVar("_Kept")


class Variants:
    """Holds the executable of one tape, where a number is constant until it is seen to change."""

    def __init__(self, numbers: Sequence[Any]) -> None:
        # The executable and its constant numbers are one attribute, for other threads' sake.
        self.state: tuple[Executable | None, list[int], list[Any]] = (
            None,
            list(range(len(numbers))),
            list(numbers),
        )

    def cached(self, numbers: Sequence[Any]) -> Executable | None:
        executable, positions, values = self.state
        return executable if not positions or [numbers[i] for i in positions] == values else None

    def make_another(
        self,
        numbers: Sequence[Any],
        symbolic: Mapping[Any, Sequence[int]],
        make_executable: Callable[[Sequence[Any], Sequence[Sequence[int]]], Executable],
    ) -> Executable:
        """Makes an executable that also takes the numbers which differ from those of the last.

        `symbolic` has the positions of each number that must be an input from the start.
        """
        _, positions, values = self.state
        varying = list(symbolic.values())
        unknown = {position for group in varying for position in group}
        constants = {i: x for i, x in zip(positions, values, strict=True) if i not in unknown}
        constants = {i: x for i, x in constants.items() if numbers[i] == x or numbers[i] is x}
        varying += [[i] for i in range(len(numbers)) if i not in constants and i not in unknown]
        executable = make_executable(numbers, varying)
        self.state = executable, list(constants), list(constants.values())
        return executable


class Prefix(NamedTuple):
    """The start of some tapes. csrc/python/walk.cpp reads the first four fields."""

    next: dict[Any, "Prefix"]
    entry: Entry
    stand_in: tuple[torch.dtype, torch.device] | None  # if the step gives a new one
    # It is under no_grad or in an autograd.Function, so each run must look at its operands.
    hides_gradients: bool
    variants: dict[Any, Variants]  # of the tape that ends here, by its outputs
    # Where that tape needs shapes, the positions of the first numbers that its views read.
    sizes: tuple[int, ...] | None
    answers: dict[Any, Any]  # about the shapes of its values, as in shapes.py, and the like
    op_count: int
    has_writes: bool


class TapeCache:
    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self.roots: dict[Any, Prefix] = {}  # by the thread's state when the function was called
        self._variants: list[Variants] = []
        self._count = self._longest = 0

    def add(
        self,
        parent: Prefix | None,
        key: Any,
        entry: Entry,
        length: int = 0,
        hides_gradients: bool = False,
        needs_shapes: bool = False,
    ) -> Prefix:
        """Adds a step to a tape that has `length` entries."""
        self._longest = max(self._longest, length)
        self._count_one()
        sizes = parent.sizes if parent else None
        if needs_shapes and not entry.output and len(sizes or ()) <= MOST_SIZES:
            sizes = (*(sizes or ()), *entry.sizes())
        count = (parent.op_count if parent else 0) + computes(entry)
        has_writes = entry.returns == "written" or bool(parent and parent.has_writes)
        form = entry.dtype or torch.float32, entry.device or torch.device("cpu")
        stand_in = form if entry.returns in ("new", "shared") else None
        node = Prefix({}, entry, stand_in, hides_gradients, {}, sizes, {}, count, has_writes)
        (parent.next if parent else self.roots)[key] = node
        return node

    def add_answer(self, node: Prefix, question: Any, answer: Any) -> None:
        self._count_one()
        node.answers[question] = [answer, *node.answers.get(question, ())[: _MOST_ANSWERS - 1]]

    def remembered(self, node: Prefix, key: Any, work_out: Callable[[], _Kept]) -> _Kept:
        """Gives something that follows from a tape and a key alone, and works it out once."""
        if (found := node.answers.get(key)) is None:
            self._count_one()
            found = node.answers[key] = work_out()
        return found

    def _count_one(self) -> None:
        self._count += 1
        if self._count > MAX_ENTRIES + _ROOM_FOR_LENGTH * self._longest:
            self.forget()

    def add_variants(self, node: Prefix, key: Any, numbers: Sequence[Any]) -> Variants:
        if len(self._variants) >= MAX_VARIANTS:
            self.forget()
        self._variants.append(variants := Variants(numbers))
        node.variants[key] = variants
        return variants

    def texts(self) -> list[str]:
        texts: list[str] = []
        for executable in filter(None, [variants.state[0] for variants in self._variants]):
            texts += executable.function.texts() if executable.function else [executable.text]
        return list(dict.fromkeys(texts))

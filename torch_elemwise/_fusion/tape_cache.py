"""Caches the tapes that a fused function has made, as a tree, with the executables of each.

A run walks down the tree, one step for each op, so a known op costs one look-up.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch_elemwise._fusion.executable import Executable
from torch_elemwise._fusion.tape import Entry

# Past either of these, a function forgets what it knows and begins again.
MAX_ENTRIES, MAX_VARIANTS = 1 << 14, 256
_MOST_ANSWERS = 64  # to one question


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
        make_executable: Callable[[Sequence[Any], Sequence[Sequence[int]]], Executable | None],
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
        if executable is None:  # there is no room, so this call gets a text of its own
            written = [float(x) if hasattr(x, "node") and x.node.is_float() else x for x in numbers]
            written = [int(x) if hasattr(x, "node") else x for x in written]
            executable = make_executable(written, ())
            assert executable is not None
            constants = dict(enumerate(written))
        self.state = executable, list(constants), list(constants.values())
        return executable


class Prefix(NamedTuple):
    """The start of some tapes. csrc/python/walk.cpp reads the first four fields."""

    next: dict[Any, "Prefix"]
    entry: Entry
    is_new: bool  # the step gives a new stand-in
    # It is under no_grad or in an autograd.Function, so each run must look at its operands.
    hides_gradients: bool
    variants: dict[Any, Variants]  # of the tape that ends here, by its outputs
    # Where that tape needs shapes, the positions of the numbers that its views read.
    sizes: tuple[int, ...] | None
    answers: dict[Any, list[Any]]  # about the shapes of its values; see shapes.py
    call_count: int  # of its ops, however many results each has


class TapeCache:
    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self.roots: dict[Any, Prefix] = {}  # by the thread's state when the function was called
        self._variants: list[Variants] = []
        self._count = 0

    def add(
        self,
        parent: Prefix | None,
        key: Any,
        entry: Entry,
        hides_gradients: bool = False,
        needs_shapes: bool = False,
    ) -> Prefix:
        self._count_one()
        sizes = parent.sizes if parent else None
        sizes = (
            tuple({*(sizes or ()), *entry.sizes()}) if needs_shapes and not entry.output else sizes
        )
        count = (parent.call_count if parent else 0) + bool(entry.name and not entry.output)
        node = Prefix(
            {}, entry, entry.returns in ("new", "shared"), hides_gradients, {}, sizes, {}, count
        )
        (parent.next if parent else self.roots)[key] = node
        return node

    def add_answer(self, node: Prefix, question: Any, answer: Any) -> None:
        self._count_one()
        node.answers[question] = [answer, *node.answers.get(question, ())[: _MOST_ANSWERS - 1]]

    def _count_one(self) -> None:
        self._count += 1
        if self._count > MAX_ENTRIES:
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

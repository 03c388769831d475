"""Controls the generation of machine code for fused programs on the CPU."""

import contextlib
import enum
import importlib.util
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from torch_elemwise._runtime.extension import _C


class Mode(enum.IntEnum):
    """Says when a program is compiled, as csrc/cpu/jit/policy.h does."""

    NEVER = 0
    WHEN_HOT = 1
    ALWAYS = 2


class Statistics(NamedTuple):
    """Counts the kernels that this process has compiled, and says why it has stopped, if it has."""

    compiled: int
    seconds: float
    failure: str


def llvm_library() -> Path | None:
    """Finds the shared library of llvmlite, without importing that."""
    spec = importlib.util.find_spec("llvmlite")
    return Path(spec.origin).parent / "binding" / "libllvmlite.so" if spec and spec.origin else None


def statistics() -> Statistics:
    return Statistics(*_C.jit_statistics())


@contextlib.contextmanager
def using(mode: Mode) -> Iterator[None]:
    """Sets the mode of all threads within a block."""
    before = _C.exchange_jit_mode(mode)
    try:
        yield
    finally:
        _C.exchange_jit_mode(before)


def enable() -> None:
    """Tells the extension where LLVM is. It is loaded only when the first kernel is compiled."""
    if library := llvm_library():
        _C.use_llvm(str(library))

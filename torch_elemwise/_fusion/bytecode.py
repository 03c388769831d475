"""What a function's code reads, if it does nothing but read, compute and call.

An instruction that is not listed here, as a later Python may bring, only means that the function's
Python is run at each call.
"""

import dis
import functools
import types
from typing import NamedTuple

_STACK = "RESUME NOP POP_TOP PUSH_NULL COPY SWAP DUP_TOP ROT_TWO ROT_THREE COPY_FREE_VARS NOT_TAKEN"
_VALUES = """LOAD_CONST LOAD_SMALL_INT BUILD_TUPLE BUILD_LIST BUILD_SLICE UNPACK_SEQUENCE
    LIST_APPEND LIST_EXTEND LIST_TO_TUPLE TO_BOOL COMPARE_OP CONTAINS_OP STORE_SUBSCR STORE_SLICE"""
_CALLS = """PRECALL KW_NAMES CALL CALL_KW CALL_FUNCTION CALL_FUNCTION_KW CALL_METHOD
    RETURN_VALUE RETURN_CONST RAISE_VARARGS LOAD_ASSERTION_ERROR"""
_HARMLESS = frozenset(f"{_STACK} {_VALUES} {_CALLS}".split())
_OPERATORS_AND_JUMPS = ("BINARY_", "INPLACE_", "UNARY_", "POP_JUMP_", "JUMP_")


class Path(NamedTuple):
    """A variable, and the attributes that are read of it at once, as in `self.config.eps`."""

    scope: str  # "local", "free" or "global"
    variable: str
    attributes: list[str]


class Reads(NamedTuple):
    paths: list[Path]
    attributes: set[str]  # those that are read of a computed value
    assigned: set[str]


def _is_singleton(instruction: dis.Instruction) -> bool:
    value = instruction.argval
    return instruction.opname == "LOAD_CONST" and (value is None or isinstance(value, bool))


@functools.lru_cache(maxsize=1024)
def reads_of(code: types.CodeType) -> Reads | None:
    reads = Reads([], set(), set())
    path: Path | None = None  # the one that the previous instruction has left on the stack
    previous = None
    for instruction in dis.get_instructions(code):
        name, argument = instruction.opname, instruction.argval
        if instruction.is_jump_target:
            path = previous = None
        if name == "EXTENDED_ARG":
            continue
        if name in ("LOAD_ATTR", "LOAD_METHOD"):
            path.attributes.append(argument) if path else reads.attributes.add(argument)
            previous = instruction
            continue
        path = None
        if name.startswith(("LOAD_FAST", "STORE_FAST")):
            # From Python 3.13, one instruction may load or store two variables.
            actions = [word for word in name.split("_") if word in ("LOAD", "STORE")]
            for action, variable in zip(
                actions, argument if actions[1:] else [argument], strict=True
            ):
                path = Path("local", variable, []) if action == "LOAD" else None
                reads.paths.append(path) if path else reads.assigned.add(variable)
        elif name in ("LOAD_GLOBAL", "LOAD_DEREF"):
            path = Path("global" if name == "LOAD_GLOBAL" else "free", argument, [])
            reads.paths.append(path)
        elif name == "IS_OP":  # whether two tensors are one object is not part of any key
            if previous is None or not _is_singleton(previous):
                return None
        elif name not in _HARMLESS and not name.startswith(_OPERATORS_AND_JUMPS):
            return None
        previous = instruction
    return None if code.co_cellvars else reads

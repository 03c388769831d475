"""The op table: the extension's rows, each with the rule that its function in _ops gives it."""

import ast
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import torch

from torch_elemwise._runtime.extension import _C

Formula = Callable[..., Any]  # from terms to a term


class Parameter(NamedTuple):
    name: str
    type: str  # as in the schema
    keyword_only: bool
    default: Any

    @property
    def is_operand(self) -> bool:
        return self.type.startswith("Tensor")

    @property
    def follows_axis(self) -> bool:
        return self.name.endswith(("scale", "zero_point"))


class Rule(NamedTuple):
    """See `rule` in rules.py."""

    partials: tuple[Formula | None, ...] = ()
    definition: Formula | None = None
    inlined_on: tuple[str, ...] = ()
    linear_in: Sequence[tuple[int, ...]] = ()
    may_wrap: bool = False
    reads_only_sign: bool = False


@dataclasses.dataclass
class Op:
    name: str
    family: str
    domain: str  # the dtypes that it takes; see csrc/math/op_table.h
    is_cheap: bool  # bound by memory
    may_fail: bool  # for some values of its operands
    version: int  # the first of program text that has it
    parameters: tuple[Parameter, ...]
    rule: Rule = Rule()  # noqa: RUF009

    def __post_init__(self) -> None:
        self.arity = sum(parameter.is_operand for parameter in self.parameters)
        self.has_only_operands = all(parameter.type == "Tensor" for parameter in self.parameters)
        self.gives_bool = self.family in ("comparison", "logic", "test", "check")
        self.is_quantized = self.family in ("quantization", "quantized")
        self.is_reduction = self.family == "reduction"
        self.is_triangle = self.family == "triangle"

    def reads(self, position: int) -> Literal["truth", "promoted", "as it is"]:
        """How the op takes an operand: as zero or not, in its compute type, or in any dtype."""
        if self.family == "logic" or self.parameters[position].name == "condition":
            return "truth"
        return "as it is" if self.is_quantized or self.family == "conversion" else "promoted"


def _op(parameters: list[tuple[str, str, bool, str | None]], **columns: Any) -> Op:
    found = [Parameter(*row[:3], ast.literal_eval(row[3] or "None")) for row in parameters]
    return Op(parameters=tuple(found), **columns)


OPS = {row["name"]: _op(**row) for row in _C.table}
# Also the ops that only program text has.
STEPS = OPS | {row["name"]: _op(**row) for row in _C.statement_table}
REDUCTIONS = frozenset(name for name, op in STEPS.items() if op.is_reduction)
# The floats of 8 and 4 bits, which can be cast and moved, but have no arithmetic.
CODED_DTYPES = tuple(_C.coded_dtypes)
_COMPUTE_TYPES = _C.compute_types | dict.fromkeys(CODED_DTYPES, torch.float32)
DTYPES = tuple(_COMPUTE_TYPES)
HALVES = (torch.float16, torch.bfloat16)
# PyTorch casts a float to these by way of int32, so that a value outside them wraps.
NARROW_INTEGERS = (torch.uint8, torch.int8, torch.int16)


def compute_type(dtype: torch.dtype) -> torch.dtype:
    return _COMPUTE_TYPES.get(dtype, dtype)

"""Writes the steps of calls into a graph, keeping track of their dtypes."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_elemwise._ir.program import Atom, Graph, Kind, Program, infer_types, kind_of, types_of
from torch_elemwise._ir.table import NARROW_INTEGERS, STEPS, compute_type
from torch_elemwise._ir.terms import Term, wrapped

Spelling = Callable[..., Any]  # takes a Speller, and then a call's arguments
_FOLDED: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "div": operator.truediv,
}
# Our ops of these names take an integer by its exact value, or refuse one that is too large.
_UNWRAPPED = {name for name, op in STEPS.items() if op.family in ("comparison", "logic")}
_UNWRAPPED |= {"floor_divide", "remainder", "fmod", "bitwise_left_shift", "bitwise_right_shift"}


class UnknownDType(Exception):
    """torch.fx.symbolic_trace does not know dtypes."""


class Unfusable(NotImplementedError):
    """This form of a known op has no match among ours."""


class Value:
    """An input or a step. A number that is known is not a Value, and stands as it is."""

    def __init__(self, name: str, kind: Kind | None) -> None:
        self.name, self.kind = name, kind

    @property
    def dtype(self) -> torch.dtype:
        if self.kind is None:
            raise UnknownDType
        return self.kind[0]

    @property
    def has_dims(self) -> bool:
        return self.kind is None or self.kind[1]


def is_tensor(value: Any) -> bool:
    return isinstance(value, Value) and not (value.kind and value.kind[2])


def _atom(value: Any) -> Atom:
    return value.name if isinstance(value, Value) else value


def may_be_float(value: Any) -> bool:
    if isinstance(value, Value):
        return value.kind is None or value.dtype.is_floating_point
    return type(value) is float


def _fits_every_integer_dtype(value: Any) -> bool:
    return type(value) in (bool, float) or (type(value) is int and 0 <= value <= 127)


class Speller:
    """What a spelling calls to make one of our ops."""

    def __init__(self, follows_strides: bool = True) -> None:
        """Strides need not be followed where every input is contiguous."""
        self.graph = Graph(follows_strides)
        self.expected: torch.dtype | None = None
        self.is_on_cpu = True
        self.may_be_autocast = False  # a float32 value may be a half when the program runs

    @property
    def dtype(self) -> torch.dtype:
        """What PyTorch gives for the call that is being spelled."""
        if self.expected is None:
            raise UnknownDType
        return self.expected

    def input(self, kind: Kind | None) -> Value:
        return Value(self.graph.input(), kind)

    def __call__(self, op: str, *operands: Any, **options: Any) -> Value:
        """Makes one of our ops, on operands that are converted as PyTorch converts them."""
        if op == "cast" and options["dtype"] in NARROW_INTEGERS and may_be_float(operands[0]):
            operands = (self.ours(op, *operands, dtype=torch.int32),)  # from there it wraps
        elif op in _UNWRAPPED and not any(map(_fits_every_integer_dtype, operands)):
            operands = self._in_common_dtype(op, operands)
        return self.ours(op, *operands, **options)

    @staticmethod
    def common_dtype(x: Any, y: Any) -> torch.dtype:
        """Gives the dtype to which two operands are promoted."""
        scratch = Speller()
        operands = [scratch.input(z.kind) if isinstance(z, Value) else z for z in (x, y)]
        return scratch.ours("add", *operands).dtype

    def _in_common_dtype(self, op: str, operands: Sequence[Any]) -> tuple[Any, ...]:
        """Converts the numbers and 0-dim tensors that the other operand's dtype may not hold."""
        if len(operands) == 1:
            return tuple(operands)
        common = self.common_dtype(*operands)
        if common == torch.bool or (common.is_floating_point and STEPS[op].family != "logic"):
            return tuple(operands)

        def converted(x: Any) -> Any:
            if not isinstance(x, Value):
                return x if common.is_floating_point else wrapped(x, common)
            if torch.promote_types(x.dtype, common) == common:
                return x
            # A cast refuses a number that is too large, and wraps a tensor.
            tensor = x if is_tensor(x) else self.ours("cast", x, dtype=x.dtype)
            return self.ours("cast", tensor, dtype=common)

        return tuple(map(converted, operands))

    def ours(self, op: str, *operands: Any, **options: Any) -> Value:
        """Makes one of our ops, by our own rules."""
        kinds = [
            x.kind if isinstance(x, Value) else x if x is None else kind_of(x) for x in operands
        ]
        kind = None
        if all(x.kind for x in operands if isinstance(x, Value)):
            kind = types_of(op, kinds, options).result, any(x[1] for x in kinds if x), False
        return Value(self.graph.add(op, map(_atom, operands), options), kind)

    def inline(self, program: Program, inputs: Sequence[Any]) -> list[Value]:
        """Makes the steps of a program, and gives its results."""
        if program.has_moves:
            raise Unfusable("its program has moves")
        kinds: list[Any] = [x.kind if isinstance(x, Value) else kind_of(x) for x in inputs]
        names = self.graph.inline(program, list(map(_atom, inputs)))
        if None in kinds:
            return [Value(str(name), None) for name in names]
        types = infer_types(program, kinds)
        return [
            Value(str(name), (types[x].result, any(kinds[i][1] for i in program.sources[x]), False))
            for name, x in zip(names, program.outputs, strict=True)
        ]

    def emit(self, op: str, operands: Sequence[Term], dtype: torch.dtype) -> Any:
        """A speller is also a target for terms."""
        values = [term.value for term in operands]
        first = int(op == "where")
        if all(term.is_constant for term in operands[first:]):
            if op in _FOLDED and dtype.is_floating_point and (op != "div" or values[1]):
                return _FOLDED[op](*values)
            # Numbers alone would give the default dtype.
            values[first] = self("cast", values[first], dtype=operands[first].dtype)
        return self(op, *values)

    def rounded(self, value: Value) -> Value:
        """Gives a computed float16 or bfloat16 value the precision of its dtype."""
        step = self.graph.steps.get(value.name)
        is_wide = value.kind is not None and value.dtype == compute_type(value.dtype)
        if step is None or step.op in ("cast", "rounded", "update") or is_wide:
            return value
        return self.ours("rounded", value)

    def updated(self, old: Value, new: Value) -> Value:
        """What an in-place op leaves in its target."""
        return Value(self.graph.add("update", [old.name, new.name], {}), old.kind)

    def like_a_sum(self, value: Value, *operands: Any) -> Value:
        """`value` in the result's dtype, with the shape and strides of the operands' sum."""
        # The sum is never computed.
        model = functools.reduce(functools.partial(self, "add"), filter(is_tensor, operands))
        if model.dtype != self.dtype:
            model = self("cast", model, dtype=self.dtype)
        return self.updated(model, value)

    def promoted(self, value: Any) -> Any:
        """In the result's dtype, so that a step before the last does not compute in a narrower."""
        if is_tensor(value) and compute_type(value.dtype) == compute_type(self.dtype):
            return value
        return self("cast", value, dtype=self.dtype)

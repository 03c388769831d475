"""A tape is the list of what one run of a function did with tensors, an entry for each value.

An entry refers to an argument in one of these ways:

    3                       the tensor of entry 3
    ("float", 0)            the first number that the run used; "int" and "bool" are alike
    ("is", torch.int8)      anything else, which is part of the call's form
    ("list", (3, 4))        a list of such references; "tuple" and "slice" are alike
"""

import functools
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from torch_elemwise._flow.recipe import resolved, slots_in
from torch_elemwise._flow.views import VIEWS
from torch_elemwise._fusion.refusals import Place, shown, written_as
from torch_elemwise._fusion.rewrites import FUNCTIONALS, REWRITES
from torch_elemwise._ir.formats import BLOCK_OPS
from torch_elemwise._ir.program import parse
from torch_elemwise._ir.spellings import is_bitwise, look_up
from torch_elemwise._ir.table import OPS
from torch_elemwise._ops.calls import OVERLOADS, PROGRAM_SCHEMA, ProgramCall, read_call
from torch_elemwise._runtime import torch_private

OURS = "elemwise."
_PYTORCHS_MODULES = ("torch._tensor", "torch.functional", "torch.nn.functional")
# What a function may read of a tensor. The first kind is part of the key of a kept trace.
KEYED_METADATA = {"dtype", "ndim", "dim", "ndimension", "device", "is_cpu", "is_cuda", "is_meta"}
KEYED_METADATA |= {"is_floating_point", "is_complex", "is_nested", "is_sparse", "layout"}
KEYED_METADATA |= {"element_size", "itemsize", "result_type"}
SHAPE_METADATA = {"shape", "size", "numel", "nelement", "__len__"}
STRIDE_METADATA = {"is_contiguous", "stride"}
INPUT_METADATA = {"requires_grad", "is_leaf", "grad"}
METADATA = KEYED_METADATA | SHAPE_METADATA | STRIDE_METADATA | INPUT_METADATA
# Our ops' integers that are written into the program, unlike operands.
OPTIONS = ("axis", "quant_min", "quant_max", "weak")


class Entry(NamedTuple):
    name: str = ""  # of a spelling, or of one of our ops after OURS; an input has none
    args: tuple[Any, ...] = ()
    kwargs: tuple[tuple[str, Any], ...] = ()
    # Of the value. These are None under torch.fx.symbolic_trace.
    dtype: torch.dtype | None = None
    rank: int | None = None
    device: torch.device | None = None
    # What the call returns: a new tensor, or else its first argument, which it has left alone or
    # written to, or a tensor that may share that argument's memory.
    returns: Literal["new", "same", "written", "shared"] = "new"
    is_detached: bool = False  # it was made under no_grad
    is_widened: bool = False  # autocast ran it in float32
    output: int = 0  # which of several results it is
    is_enabled: bool = False  # it was made under enable_grad, in a call under no_grad
    wraps_casts: bool = False  # see with_wrapping_casts
    function: Any = None  # with `place`, for errors
    place: Place | None = None

    def operands(self) -> list[int]:
        return slots_in([*self.args, *[value for _, value in self.kwargs]])

    def arguments(
        self, tensor: Callable[[int], Any], number: Callable[[int], Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        def read(reference: Any) -> Any:
            return resolved(reference, lambda x: tensor(x) if isinstance(x, int) else number(x[1]))

        return list(map(read, self.args)), {key: read(value) for key, value in self.kwargs}

    def sizes(self) -> list[int]:
        """The positions of the numbers that a view reads."""
        found: list[int] = []
        if self.name in VIEWS:
            self.arguments(int, found.append)
        return found


def reach(tape: Sequence[Entry], slots: Iterable[int]) -> list[int]:
    """The entries that these are computed from, themselves included, in order."""
    found, pending = set(), list(slots)
    while pending:
        if (slot := pending.pop()) not in found:
            found.add(slot)
            pending += tape[slot].operands()
    return sorted(found)


def _memory_of(tape: Sequence[Entry], slot: int) -> int:
    while tape[slot].returns != "new" and tape[slot].name not in VIEWS:
        slot = tape[slot].operands()[0]
    return slot


def _works_on_bits(entry: Entry) -> bool:
    if entry.name != OURS + PROGRAM_SCHEMA:
        return is_bitwise(entry.name.removeprefix(OURS))
    args, kwargs = entry.arguments(int, int)
    steps = parse(args[1] if args[1:] else kwargs["program"]).steps
    return any(is_bitwise(step.op) for step in steps.values())


def with_wrapping_casts(tape: Sequence[Entry]) -> list[Entry]:
    """Marks the entries whose integers reach a bitwise op through integer ops, views or writes.

    That is how bits are packed, and the code counts on a cast that wraps.
    """
    memories: list[int] = []
    for slot, entry in enumerate(tape):
        is_own = entry.returns == "new" or entry.name in ("cat", "stack")
        memories.append(slot if is_own else memories[entry.operands()[0]])
    marked, packed = list(tape), set[int]()
    for slot, entry in reversed(list(enumerate(tape))):
        is_integer = entry.dtype not in (None, torch.bool) and not entry.dtype.is_floating_point
        if is_integer and entry.name and (memories[slot] in packed or _works_on_bits(entry)):
            marked[slot] = entry._replace(wraps_casts=True)
            packed.update(memories[x] for x in entry.operands())
    return marked


def needs_shapes(tape: Sequence[Entry], entry: Entry) -> bool:
    """Whether the entry that comes next needs a recipe, since no program can say what it does."""
    # Under no_grad, `contiguous` keeps the gradient only if it need not copy.
    may_detach = entry.is_detached and entry.returns == "shared" and entry.name != "detach"
    if entry.name in VIEWS or entry.is_enabled or may_detach:
        return True
    if entry.returns != "written":
        return False
    memory = _memory_of(tape, entry.operands()[0])
    shares = (i for i in range(memory, len(tape)) if tape[i].returns == "shared")
    is_seen = not tape[memory].name or any(_memory_of(tape, i) == memory for i in shares)
    return is_seen or entry.is_detached


def _is_pytorchs(function: Any) -> bool:
    """Another library's op may have the name of one of PyTorch's, and another meaning."""
    if isinstance(function, types.FunctionType):
        return function.__globals__["__name__"] in _PYTORCHS_MODULES
    if isinstance(function, types.MethodDescriptorType | types.WrapperDescriptorType):
        return issubclass(Tensor, function.__objclass__)
    if not isinstance(function, types.BuiltinFunctionType):
        return False
    return (function.__module__ or "").partition(".")[0] == "torch"


def is_known(name: str) -> bool:
    return name in METADATA or name in VIEWS or name in REWRITES or bool(look_up(name)[0])


def name_of(function: Any) -> str:
    """That of a spelling, a view, one of our ops, or metadata. Any other function has none."""
    if (name := torch_private.name_if_ours(function)) is not None:
        if name in BLOCK_OPS or (name in OPS and OPS[name].is_triangle):
            return name
        return OURS + name if name in OVERLOADS else ""
    if isinstance(function, types.MethodWrapperType) and function.__name__ == "__get__":
        name = getattr(function.__self__, "__name__", "")
        return name if name in METADATA or name in VIEWS else ""
    if isinstance(function, types.FunctionType) and function in FUNCTIONALS:
        return FUNCTIONALS[function]
    name = torch_private.name_if_aten(function) or (
        function.__name__ if _is_pytorchs(function) else ""
    )
    if name in ("max", "min") and function is getattr(torch.ops.aten, name).dim:
        return f"{name}.dim"
    if function is Tensor.where:  # its arguments have an order of their own
        return "where_else"
    return name if is_known(name) else ""


cached_name_of = functools.lru_cache(maxsize=1024)(name_of)


def is_made_by_pytorch(name: str, args: Sequence[Any], kwargs: Any) -> bool:
    """Whether a call of torch.tensor or its kin makes more than a plain constant or a copy."""
    if name not in ("tensor", "as_tensor"):
        return False
    is_number = bool(args) and isinstance(args[0], (bool, int, float))
    return not (args and isinstance(args[0], Tensor)) and not (
        is_number and set(kwargs) <= {"dtype"}
    )


def has_tensors(value: Any) -> bool:
    if isinstance(value, (tuple, list)):
        return any([has_tensors(item) for item in value])  # noqa: C419  (Dynamo runs this too)
    return isinstance(value, Tensor)


def effect_of(name: str, kwargs: Any, gives_operand: bool) -> str:
    """Entry.returns, for a call that did or did not give back its first argument."""
    if name in ("detach", "contiguous", *VIEWS) or (
        name == "to" and "memory_format" in kwargs and gives_operand
    ):
        return "shared"
    if not gives_operand:
        return "new"
    spelling, in_place = look_up(name)
    return "written" if in_place or spelling in _TAKE_INPLACE else "same"


_TAKE_INPLACE = [
    look_up(name)[0]
    for name in ("relu", "relu6", "silu", "hardswish", "hardsigmoid", "leaky_relu", "hardtanh")
]


def shapes_of(tape: Sequence[Entry], inputs: Mapping[int, Any]) -> list[torch.Size]:
    """Raises RuntimeError, with the op and its place in the user's code, where they do not fit."""
    shapes: list[torch.Size] = []
    for slot, entry in enumerate(tape):
        given = [shapes[x] for x in entry.operands()] if entry.name else [inputs[slot].shape]
        if entry.name in ("to", "type_as"):
            given = given[:1]
        elif entry.name.startswith(OURS):
            given = _shapes_read(entry, shapes)
        try:
            shape, cause = torch.broadcast_shapes(*given), ""
        except (RuntimeError, ValueError):
            cause = "do not broadcast"
        if not cause and entry.returns == "written" and shape != given[0]:
            cause = "broadcast to more than the tensor that is written to"
        if cause:
            listed = " and ".join(str(list(shape)) for shape in given)
            what = written_as(entry.function)
            raise RuntimeError(
                f"te.fuse: in {what}, the shapes {listed} {cause}.{shown(entry.place)}"
            )
        shapes.append(shape)
    return shapes


def _shapes_read(entry: Entry, shapes: Sequence[torch.Size]) -> list[torch.Size]:
    """By one of our ops, which may lay some along an axis, or read only some for a result."""
    call = read_call(entry.name.removeprefix(OURS), *entry.arguments(shapes.__getitem__, int))
    assert isinstance(call, ProgramCall)
    given = [x if isinstance(x, torch.Size) else torch.Size() for x in call.inputs]
    trailing, program = call.trailing(list(map(len, given))), parse(call.text)
    sources = program.sources[program.outputs[entry.output]]
    return [torch.Size([*given[i], *[1] * trailing[i]]) for i in sources]

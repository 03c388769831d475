"""A tape is the list of what one run of a function did with tensors, an entry for each value.

An entry refers to an argument in one of these ways:

    3                       the tensor of entry 3
    ("float", 0)            the first number that the run used; "int" and "bool" are alike
    ("is", torch.int8)      anything else, which is part of the call's form
    ("list", (3, 4))        the inputs of a fused program
"""

import functools
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from torch_elemwise._fusion.refusals import Place, shown, written_as
from torch_elemwise._ir.program import parse
from torch_elemwise._ir.spellings import look_up
from torch_elemwise._ir.table import OPS
from torch_elemwise._ops.calls import OVERLOADS, ProgramCall, read_call
from torch_elemwise._runtime import torch_private

OURS = "elemwise."
# What a function may read of a tensor. The first kind is part of the key of a kept trace.
KEYED_METADATA = {"dtype", "ndim", "dim", "ndimension", "device", "is_cpu", "is_cuda", "is_meta"}
KEYED_METADATA |= {"is_floating_point", "is_complex", "is_nested", "is_sparse", "layout"}
KEYED_METADATA |= {"element_size", "itemsize", "result_type"}
SHAPE_METADATA = {"shape", "size", "numel", "nelement", "__len__"}
INPUT_METADATA = {"requires_grad", "is_leaf", "is_contiguous", "stride"}
METADATA = KEYED_METADATA | SHAPE_METADATA | INPUT_METADATA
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
    output: int = 0  # which of a fused program's results it is
    function: Any = None  # with `place`, for errors
    place: Place | None = None

    def operands(self) -> list[int]:
        found: list[int] = []
        for reference in (*self.args, *[value for _, value in self.kwargs]):
            items = reference[1] if _is_list(reference) else [reference]
            found += [item for item in items if isinstance(item, int)]
        return found

    def arguments(
        self, tensor: Callable[[int], Any], number: Callable[[int], Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        def read(reference: Any) -> Any:
            if isinstance(reference, int):
                return tensor(reference)
            if _is_list(reference):
                return list(map(read, reference[1]))
            return reference[1] if reference[0] == "is" else number(reference[1])

        return list(map(read, self.args)), {key: read(value) for key, value in self.kwargs}


def _is_list(reference: Any) -> bool:
    return isinstance(reference, tuple) and reference[0] == "list"


def reach(tape: Sequence[Entry], slots: Iterable[int]) -> list[int]:
    """The entries that these are computed from, themselves included, in order."""
    found, pending = set(), list(slots)
    while pending:
        if (slot := pending.pop()) not in found:
            found.add(slot)
            pending += tape[slot].operands()
    return sorted(found)


def _memory_of(tape: Sequence[Entry], slot: int) -> int:
    while tape[slot].returns != "new":
        slot = tape[slot].operands()[0]
    return slot


def why_not_writable(tape: Sequence[Entry], slot: int) -> str | None:
    memory = _memory_of(tape, slot)
    if not tape[memory].name:
        return "it would change an argument or a captured tensor in place"
    shares = (i for i in range(memory, len(tape)) if tape[i].returns == "shared")
    if any(_memory_of(tape, i) == memory for i in shares):
        return "it would change in place a tensor that may share its memory with another"
    return None


def _is_pytorchs(function: Any) -> bool:
    """Another library's op may have the name of one of PyTorch's, and another meaning."""
    if isinstance(function, types.FunctionType):
        return function.__globals__["__name__"] in ("torch._tensor", "torch.nn.functional")
    if isinstance(function, types.MethodDescriptorType | types.WrapperDescriptorType):
        return issubclass(Tensor, function.__objclass__)
    if not isinstance(function, types.BuiltinFunctionType):
        return False
    return (function.__module__ or "").partition(".")[0] == "torch"


def name_of(function: Any) -> str:
    """That of a spelling, of one of our ops, or of metadata. Any other function has none."""
    if (name := torch_private.name_if_ours(function)) is not None:
        is_fusable = name in OVERLOADS and not (name in OPS and OPS[name].is_triangle)
        return OURS + name if is_fusable else ""
    if isinstance(function, types.MethodWrapperType) and function.__name__ == "__get__":
        name = getattr(function.__self__, "__name__", "")
        return name if name in METADATA else ""
    name = torch_private.name_if_aten(function) or (
        function.__name__ if _is_pytorchs(function) else ""
    )
    if function is Tensor.where:  # its arguments have an order of their own
        return "where_else"
    return name if name and (name in METADATA or look_up(name)[0]) else ""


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
    if name in ("detach", "contiguous") or (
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

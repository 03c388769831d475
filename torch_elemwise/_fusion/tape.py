"""A tape is the list of what one run of a function did with tensors, an entry for each value.

An entry refers to an argument in one of these ways:

    3                       the tensor of entry 3
    ("float", 0)            the first number that the run used; "int" and "bool" are alike
    ("is", torch.int8)      anything else, which is part of the call's form
    ("list", (3, 4))        a list of such references; "tuple" and "slice" are alike
"""

import functools
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from torch_elemwise._fusion.autocasts import Autocast, current_autocast, under_autocast
from torch_elemwise._fusion.quantized_weights import dequantize_tiles
from torch_elemwise._fusion.refusals import Place
from torch_elemwise._fusion.rewrites import FUNCTIONALS, REWRITES
from torch_elemwise._ir.formats import BLOCK_OPS
from torch_elemwise._ir.table import OPS
from torch_elemwise._ops.calls import OVERLOADS, PROGRAM_SCHEMA
from torch_elemwise._runtime import torch_private
from torch_elemwise._runtime.extension import _C
from torch_elemwise._spellings.calls import ALIASING, SHAPED
from torch_elemwise._spellings.pointwise import casts, compares, jumps, look_up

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
IN_PLACE_VIEWS = {"squeeze_", "swapaxes_", "swapdims_", "t_", "transpose_", "unsqueeze_"}
NO_GRADIENTS_WITH_OUT = "functions with out=... arguments don't support automatic differentiation"
_MAYBE_HALVES = (torch.float16, torch.bfloat16, None)
_CONTAINERS: dict[Any, Callable[[Any], Any]] = {
    "list": list,
    "tuple": tuple,
    "slice": lambda x: slice(*x),
}


def resolved(reference: Any, look_up: Callable[[Any], Any]) -> Any:
    """Gives an argument. `look_up` takes any reference but a constant or a container."""
    kind = None if isinstance(reference, int) else reference[0]
    if kind in _CONTAINERS:
        return _CONTAINERS[kind]([resolved(item, look_up) for item in reference[1]])
    return reference[1] if kind == "is" else look_up(reference)


def slots_in(references: Sequence[Any]) -> list[int]:
    found: list[int] = []
    for reference in references:
        if isinstance(reference, int):
            found.append(reference)
        elif reference[0] in _CONTAINERS:
            found += slots_in(reference[1])
    return found


def write_out(out: Tensor, result: Tensor) -> Tensor:
    """Does what `out=` does with a result. On a tape it is a `copy_` that refuses gradients."""
    if torch.is_grad_enabled() and (out.requires_grad or result.requires_grad):
        raise RuntimeError(f"te.fuse: {NO_GRADIENTS_WITH_OUT}")
    return out.copy_(result)


def arange_beside(model: Tensor, start: int, end: int, step: int) -> Tensor:
    """Gives `torch.arange` on the device of a tensor, since each op of a tape has an operand."""
    return torch.arange(start, end, step, device=model.device)


def _renumbered(reference: Any, slots: dict[int, int], positions: list[int]) -> Any:
    if isinstance(reference, int):
        return slots.setdefault(reference, len(slots))
    kind, value = reference
    if kind in _CONTAINERS:
        return kind, tuple([_renumbered(item, slots, positions) for item in value])
    if kind == "is":
        return reference
    positions.append(value)
    return kind, len(positions) - 1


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
    function: Any = None  # what was called
    autocast: Autocast | None = None
    place: Place | None = None

    def operands(self) -> list[int]:
        return slots_in([*self.args, *[value for _, value in self.kwargs]])

    def arguments(
        self, tensor: Callable[[int], Any], number: Callable[[int], Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        def read(reference: Any) -> Any:
            return resolved(reference, lambda x: tensor(x) if isinstance(x, int) else number(x[1]))

        return list(map(read, self.args)), {key: read(value) for key, value in self.kwargs}

    def numbers(self) -> list[int]:
        """Lists the positions of the numbers that it reads."""
        found: list[int] = []
        self.arguments(int, found.append)
        return found

    def sizes(self) -> list[int]:
        """Lists the positions of the numbers that a shaped op reads."""
        return self.numbers() if self.name in SHAPED else []

    def alone(self) -> tuple["Entry", list[int], list[int]]:
        """Gives the call with its tensors and numbers counted from 0, which equal calls share.

        It also lists the slots and the positions that those have on the tape.
        """
        slots: dict[int, int] = {}
        positions: list[int] = []
        args = tuple([_renumbered(x, slots, positions) for x in self.args])
        kwargs = tuple([(key, _renumbered(x, slots, positions)) for key, x in self.kwargs])
        return Entry(self.name, args, kwargs, *self[3:-1]), list(slots), positions

    def as_operand(self) -> "Entry":
        """Gives only what a call reads of an operand's entry."""
        return Entry(self.name and "computed", (), (), self.dtype, self.rank, self.device)

    def in_its_autocast(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Calls a function under the autocast that this entry's call had."""
        if self.autocast is None or self.autocast == current_autocast():
            return function(*args, **kwargs)
        with under_autocast(self.autocast):
            return function(*args, **kwargs)

    def called(self, tensor: Callable[[int], Tensor], numbers: Any) -> Sequence[Tensor]:
        """Makes the call again on real tensors, in the state that it had, and lists its results."""
        args, kwargs = self.arguments(tensor, numbers.__getitem__)
        args = [self.device if isinstance(x, torch.device) else x for x in args]
        if self.is_enabled or self.is_detached:
            with torch.set_grad_enabled(self.is_enabled):
                found = self.in_its_autocast(self.function, *args, **kwargs)
        else:
            found = self.in_its_autocast(self.function, *args, **kwargs)
        return found if isinstance(found, (list, tuple)) else [found]


def reach(tape: Sequence[Entry], slots: Iterable[int]) -> list[int]:
    """Lists the entries that these are computed from, themselves included, in order."""
    found, pending = set(), list(slots)
    while pending:
        if (slot := pending.pop()) not in found:
            found.add(slot)
            pending += tape[slot].operands()
    return sorted(found)


def computes(entry: Entry) -> bool:
    """Says whether the entry stands for a call that computes or copies values."""
    is_idle = entry.returns != "written" and may_share_memory(entry)
    return bool(entry.name) and not (entry.output or is_idle)


def may_share_memory(entry: Entry) -> bool:
    """Says whether the entry's tensor may be its first operand, or a view of that."""
    return entry.returns != "new" and (entry.name not in SHAPED or entry.name in ALIASING)


def memory_of(tape: Sequence[Entry], slot: int) -> int:
    """Finds the input or the new tensor whose memory a slot may have."""
    while may_share_memory(tape[slot]):
        slot = tape[slot].operands()[0]
    return slot


def memories_of(tape: Sequence[Entry]) -> list[int]:
    """Gives `memory_of` for every slot."""
    found: list[int] = []
    for slot, entry in enumerate(tape):
        found.append(found[entry.operands()[0]] if may_share_memory(entry) else slot)
    return found


def origins_of(tape: Sequence[Entry]) -> list[int]:
    """Gives, for every slot, the slot of the call that made its tensor."""
    found: list[int] = []
    for slot, entry in enumerate(tape):
        found.append(found[entry.operands()[0]] if entry.returns in ("same", "written") else slot)
    return found


def has_aliases(tape: Sequence[Entry], outputs: Sequence[int]) -> bool:
    """Says whether an output may share its memory with another, or with an input."""
    memories = {memory_of(tape, slot) for slot in outputs}
    return len(memories) < len(outputs) or not all(tape[slot].name for slot in memories)


def skips_broadcasts(tape: Sequence[Entry], outputs: Sequence[int]) -> bool:
    """Says whether an op that no output needs could fail to broadcast."""
    skipped = set(range(len(tape))).difference(reach(tape, outputs))
    return any(len(set(tape[slot].operands())) > 1 for slot in skipped)


def operands_to_round(tape: Sequence[Entry], entry: Entry) -> list[int]:
    """Lists the computed halves that the entry must read with their own dtype's precision."""
    name, operands = entry.name.removeprefix(OURS), entry.operands()
    dtypes = {tape[slot].dtype for slot in operands}
    if casts(name):
        rounds = len(dtypes | {entry.dtype}) > 1 or entry.dtype is None
    elif compares(name):  # within one dtype, a comparison rounds by itself
        rounds = len(dtypes) > 1 or (None in dtypes and len(operands) > 1)
    elif entry.name.startswith(OURS) and (name == PROGRAM_SCHEMA or OPS[name].is_quantized):
        rounds = True
    else:
        rounds = jumps(name) or dict(entry.kwargs).get("rounding_mode", ("is", None))[1] is not None
    return [x for x in operands if rounds and tape[x].name and tape[x].dtype in _MAYBE_HALVES]


def needs_shapes(tape: Sequence[Entry], entry: Entry) -> bool:
    """Says whether the next entry depends on shapes or on aliases, or is past one program."""
    if len(tape) > _C.max_inputs + _C.max_ops or entry.function is write_out:
        return True
    # Under no_grad, `contiguous` keeps the gradient only if it need not copy.
    may_detach = entry.is_detached and entry.returns == "shared" and entry.name != "detach"
    # Unlike `contiguous`, this leaves a transposed tensor as it is.
    may_stay = entry.name == "to" and ("is", torch.contiguous_format) in dict(entry.kwargs).values()
    if entry.name in SHAPED or entry.is_enabled or may_detach or may_stay:
        return True
    if entry.returns != "written":
        return False
    memory = memory_of(tape, entry.operands()[0])
    shares = (i for i in range(memory, len(tape)) if tape[i].returns == "shared")
    is_seen = not tape[memory].name or any(memory_of(tape, i) == memory for i in shares)
    return is_seen or entry.is_detached


def is_pytorchs(function: Any) -> bool:
    """Another library's op may have the name of one of PyTorch's, and another meaning."""
    if isinstance(function, types.FunctionType):
        return function.__globals__.get("__name__") in _PYTORCHS_MODULES
    if isinstance(function, types.MethodDescriptorType | types.WrapperDescriptorType):
        return issubclass(Tensor, function.__objclass__)
    if not isinstance(function, types.BuiltinFunctionType):
        return False
    return (function.__module__ or "").partition(".")[0] == "torch"


def is_known(name: str) -> bool:
    tables = METADATA, SHAPED, REWRITES, IN_PLACE_VIEWS
    return any(name in table for table in tables) or bool(look_up(name)[0])


def is_elementwise(name: str) -> bool:
    return (
        name not in SHAPED
        and name not in REWRITES
        and (name.startswith(OURS) or bool(look_up(name)[0]))
    )


def name_of(function: Any) -> str:
    """Gives the name of a spelling, one of our ops, or metadata. Any other function has none."""
    if (name := torch_private.name_if_ours(function)) is not None:
        if name in BLOCK_OPS or (name in OPS and OPS[name].is_triangle):
            return name
        return OURS + name if name in OVERLOADS else ""
    if isinstance(function, types.MethodWrapperType) and function.__name__ == "__get__":
        name = getattr(function.__self__, "__name__", "")
        return name if name in METADATA or name in SHAPED else ""
    if function is write_out:
        return "copy_"
    if function is dequantize_tiles or function is arange_beside:
        return function.__name__
    if isinstance(function, types.FunctionType) and function in FUNCTIONALS:
        return FUNCTIONALS[function]
    name = torch_private.name_if_aten(function) or (
        function.__name__ if is_pytorchs(function) else ""
    )
    if name in ("max", "min") and function is getattr(torch.ops.aten, name).dim:
        return f"{name}.dim"
    if function is Tensor.where:  # its arguments have an order of their own
        return "where_else"
    return name if is_known(name) else ""


cached_name_of = functools.lru_cache(maxsize=1024)(name_of)


def is_made_by_pytorch(name: str, args: Sequence[Any], kwargs: Any) -> bool:
    """Says whether a call of torch.tensor or its kin makes more than a constant or a copy."""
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
    """Gives Entry.returns for a call that did or did not give back its first argument."""
    if (
        name in SHAPED
        or name in ("detach", "contiguous")
        or (name == "to" and "memory_format" in kwargs and gives_operand)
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

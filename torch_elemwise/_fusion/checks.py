"""Turns a call into an entry of a tape, or refuses it.

PyTorch itself says what the call gives, on tiny tensors. So a dtype is never guessed, and
a call that PyTorch rejects raises PyTorch's error.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_elemwise._fusion.executable import kind_of_entry, spell
from torch_elemwise._fusion.refusals import place_in_users_code, refusal, shown, written_as
from torch_elemwise._fusion.tape import OURS, Entry, effect_of
from torch_elemwise._ir.table import DTYPES, compute_type
from torch_elemwise._runtime import torch_private, torch_tracing
from torch_elemwise._runtime.extension import _C
from torch_elemwise._runtime.torch_sizes import example_number
from torch_elemwise._spellings.pointwise import is_widened_by_autocast, look_up
from torch_elemwise._spellings.pointwise.formula import FOR_FLOATS
from torch_elemwise._spellings.speller import Speller

_CPU = torch.device("cpu")
_UNSAFE_TO_AUTOCAST = (
    "binary_cross_entropy is unsafe to autocast on CUDA, so PyTorch refuses it. Use "
    "binary_cross_entropy_with_logits."
)


class Rejected(Exception):
    """Carries an error that the plain function would have met too, and so may catch."""

    def __init__(self, error: Exception) -> None:
        self.error = error


def by_pytorch(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    try:
        return function(*args, **kwargs)
    except Exception as error:
        raise Rejected(error) from None


def check_subclass(kind: type) -> None:
    if torch_tracing.has_own_torch_function(kind):
        raise refusal(f"a {kind.__name__}", "that tensor subclass has its own __torch_function__")
    if torch_tracing.sees_torch_functions(kind):
        own = [name for base in kind.__mro__[: kind.__mro__.index(Tensor)] for name in vars(base)]
        if redefined := [name for name in own if look_up(name)[0]]:
            raise refusal(f"a {kind.__name__}", f"that tensor subclass has its own {redefined[0]}")


def check_input(tensor: Tensor) -> None:
    check_subclass(type(tensor))
    if tensor.dtype not in DTYPES:
        raise refusal("this op", f"an operand has the dtype {tensor.dtype}, which is not supported")
    if tensor.is_nested or tensor.layout != torch.strided:
        raise refusal("this op", "an operand is a sparse or nested tensor")


def _device_of(tape: Sequence[Entry], entry: Entry) -> torch.device:
    return next((x for slot in entry.operands() if (x := tape[slot].device or _CPU) != _CPU), _CPU)


def _without_device(tape: Sequence[Entry], entry: Entry) -> Entry:
    """Drops the arguments that name a device, which must be the one that the tensor is on."""
    slots = entry.operands()
    moves = entry.name in ("to", "type_as")
    device = tape[slots[0]].device if slots else _CPU
    named = [value for key, value in entry.kwargs if key == "device"]
    if entry.name == "to" and entry.args[1:] and not isinstance(entry.args[1], int):
        named += [] if isinstance(entry.args[1][1], torch.dtype | bool) else [entry.args[1]]
    devices = [tape[slot].device for slot in slots if moves]
    for kind, value in named:
        found = None if kind != "is" else device if value is None else torch.device(value)
        is_current = found is not None and found.type == "cuda" and found.index is None
        devices.append(torch.device("cuda", torch.cuda.current_device()) if is_current else found)
    if any(other != device for other in devices) or (entry.name == "cpu" and device != _CPU):
        raise refusal(entry.function, "it may move a tensor to another device")
    args = [("is", _CPU) if moves and x in named else x for x in entry.args]
    kwargs = [item for item in entry.kwargs if item[0] != "device"]
    return entry._replace(args=tuple(args), kwargs=tuple(kwargs))


def sample(dtype: torch.dtype, rank: int, length: int = 2) -> Tensor:
    """Makes a tensor to try an op on. With one element, PyTorch would skip some checks."""
    return torch.ones([*[1] * (rank - 1), length][:rank], dtype=dtype)


@functools.lru_cache(maxsize=4096)
def _sample_result(
    call: Entry, operands: tuple[tuple[int, Any, Any], ...], numbers: tuple[Any, ...], ambient: int
) -> tuple[torch.dtype, int, bool] | None:
    """Gives the result's dtype and rank, and whether it is the first argument, if it is a tensor.

    `ambient` stands for the state that PyTorch's ops read.
    """
    is_autocast = call.device == _CPU and torch.is_autocast_enabled("cpu")
    autocast = torch.autocast("cpu", torch.get_autocast_dtype("cpu"), is_autocast)
    with torch_private.unobserved(), autocast:
        length = 1 if call.name.startswith(OURS) else 2  # ours may lay operands along an axis
        samples = {slot: sample(dtype, rank, length) for slot, dtype, rank in operands}
        args, kwargs = call.arguments(samples.__getitem__, lambda at: numbers[at][1])
        result = by_pytorch(call.function, args, kwargs)
        if call.name.startswith(OURS) and isinstance(result, list):
            result = result[call.output]
        if not isinstance(result, Tensor):
            return None
        return result.dtype, result.dim(), bool(operands) and result is samples[operands[0][0]]


def _sample_operands(tape: Sequence[Entry], entry: Entry) -> tuple[tuple[int, Any, Any], ...]:
    """Gives the slot, dtype and rank of each tensor operand, as PyTorch's kernel gets it."""
    operands = []
    for slot in entry.operands():
        dtype: Any = tape[slot].dtype
        operands.append((slot, compute_type(dtype) if entry.is_widened else dtype, tape[slot].rank))
    return tuple(operands)


def _typed(numbers: Any, positions: Sequence[int]) -> tuple[tuple[type, Any], ...]:
    """Gives some numbers as a key, in which 1 differs from 1.0."""
    return tuple([(type(x), x) for x in [example_number(numbers[at]) for at in positions]])


def sample_call(tape: Sequence[Entry], entry: Entry) -> Callable[[Any], Any]:
    """Gives a function that has PyTorch make the entry's call with some numbers, by position.

    That function raises Rejected if PyTorch raises.
    """
    call, slots, positions = entry.alone()
    operands = _sample_operands([tape[slot] for slot in slots], call)

    def ask(numbers: Any) -> Any:
        return _sample_result(call, operands, _typed(numbers, positions), _C.ambient())

    return ask


def _with_result(tape: Sequence[Entry], entry: Entry, numbers: Sequence[Any]) -> Entry:
    device = _device_of(tape, entry)
    is_autocast = device.type == "cuda" and torch.is_autocast_enabled("cuda")
    if is_autocast and entry.name == "binary_cross_entropy":
        raise Rejected(
            RuntimeError(f"te.fuse: {_UNSAFE_TO_AUTOCAST}{shown(place_in_users_code())}")
        )
    is_widened = is_autocast and is_widened_by_autocast(entry.name, "cuda")
    entry = entry._replace(device=device, is_widened=is_widened)
    operands = _sample_operands(tape, entry)
    if look_up(entry.name)[1] and any((x[2] or 0) > (operands[0][2] or 0) for x in operands):
        cause = "an operand has more dimensions than its target, and would broadcast it"
        raise Rejected(
            RuntimeError(
                f"te.fuse: in {written_as(entry.function)}, {cause}.{shown(place_in_users_code())}"
            )
        )
    # Not left to the spelling, since PyTorch may crash by dividing the samples' integers by 0.
    if look_up(entry.name)[0] in FOR_FLOATS and not any(x[1].is_floating_point for x in operands):
        raise refusal(entry.function, "its input is not a float")
    found = sample_call(tape, entry)(numbers)
    if found is None:
        raise refusal(entry.function, "this form of it is not elementwise")
    dtype, rank, gives_operand = found
    if dtype not in DTYPES:
        raise refusal(entry.function, f"{dtype} is not supported")
    if entry.name == "to" and dtype == tape[entry.operands()[0]].dtype:
        # Whether another layout takes a copy does not show on one element.
        flags = [*entry.args, *[value for _, value in entry.kwargs]]
        gives_operand |= "memory_format" in dict(entry.kwargs) and ("is", True) not in flags
    returns: Any = effect_of(entry.name, dict(entry.kwargs), gives_operand)
    return entry._replace(dtype=dtype, rank=rank, returns=returns)


@functools.lru_cache(maxsize=4096)
def _checked_alone(
    call: Entry, operands: tuple[Entry, ...], typed: tuple[tuple[type, Any], ...], ambient: int
) -> Entry:
    """Checks a call whose tape holds only its operands, so that a loop asks once for all turns."""
    numbers = [x for _, x in typed]
    if all(x.dtype for x in operands):
        call = _with_result(operands, call, numbers)
    elif look_up(call.name)[1] or ("inplace", ("is", True)) in call.kwargs:
        call = call._replace(returns="written")
    # Spelled once now, so that a form that we lack is refused where it stands.
    speller = Speller()
    inputs = [speller.input(kind_of_entry(x)) for x in operands]
    spell(speller, operands, call, lambda slot, _: inputs[slot], numbers.__getitem__)
    return call


def checked(tape: Sequence[Entry], entry: Entry, numbers: Sequence[Any]) -> Entry:
    """Gives the entry of a call, of which `entry` has only the name and the arguments."""
    if entry.kwargs:
        entry = entry._replace(kwargs=tuple(item for item in entry.kwargs if item[0] != "out"))
    may_move = entry.kwargs or entry.name in ("to", "type_as", "cpu")
    if may_move and all(tape[slot].dtype for slot in entry.operands()):
        entry = _without_device(tape, entry)
    call, slots, positions = entry.alone()
    operands = tuple([tape[slot].as_operand() for slot in slots])
    found = _checked_alone(call, operands, _typed(numbers, positions), _C.ambient())
    return found._replace(args=entry.args, kwargs=entry.kwargs, place=entry.place)

"""Runs a function on its real arguments, and records its ops instead of running them."""

import contextlib
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torch_elemwise._fusion import tape
from torch_elemwise._fusion.checks import Rejected, by_pytorch, check_input, checked
from torch_elemwise._fusion.known import Known, Node
from torch_elemwise._fusion.plan import Plan
from torch_elemwise._fusion.refusals import (
    USE_WHERE,
    check_limit,
    place_in_users_code,
    refusal,
)
from torch_elemwise._fusion.stand_ins import (
    StandIn,
    give_back,
    make_real,
    still_referenced,
    take_stand_in,
)
from torch_elemwise._fusion.symbols import Symbol
from torch_elemwise._fusion.tape import Entry, cached_name_of
from torch_elemwise._ir.program import parse
from torch_elemwise._ir.speller import UnknownDType
from torch_elemwise._ops.calls import PROGRAM_SCHEMA
from torch_elemwise._ops.dispatch import (
    SYMBOLIC_NUMBERS,
    as_number,
    call_fused,
    is_number,
    recording,
)
from torch_elemwise._runtime import torch_tracing
from torch_elemwise._runtime.extension import _C

# Far past the limits, so that a function which can never fit is refused at once.
_MOST_INPUTS, _MOST_ENTRIES = 256, 4096
_FORMS = (str, bool, type(None), torch.dtype, torch.device, torch.memory_format, torch.layout)
_READ_VALUES = ("__bool__", "__float__", "__int__", "__index__", "item", "tolist", "is_nonzero")
_PROGRAM = tape.OURS + PROGRAM_SCHEMA
_ambient, _describe, _versions, _has_history = _C.ambient, _C.describe, _C.versions, _C.has_history
_OWN_BACKWARD = "an autograd.Function has a backward of its own"
_NO_KEYWORDS: Mapping[str, Any] = {}


class _Unreadable(Exception):
    """An argument is neither a tensor, a number nor a plain option."""


class _Mode(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        trace = recording.trace
        if trace is None:  # an interrupt inside PyTorch's own bookkeeping can leave a mode behind
            return func(*args, **(kwargs or _NO_KEYWORDS))
        try:
            return trace.call(func, args, kwargs or _NO_KEYWORDS)
        except Rejected as rejected:
            error = rejected.error
        except (
            Exception
        ) as ours:  # the plain function would not have met this, so it must not catch it
            trace.refused = trace.refused or ours
            raise
        raise error


_MODE = _Mode()
torch_tracing.never_compile_alone(_Mode.__torch_function__)


class Trace:
    def __init__(self, known: Known) -> None:
        self.known = known
        self.ambient = ambient = _ambient()
        self.node = known.root.next.get(ambient) or known.add(known.root, ambient, Entry())
        self.tape: list[Entry] = []
        self.slots: dict[int, int] = {}  # by the id of an input or a stand-in
        self.inputs: dict[int, Any] = {}  # by slot
        self.numbers: list[Any] = []
        self.symbolic: dict[int, list[int]] = {}  # by the id of a number, its positions
        self.symbols: dict[int, Symbol] = {}  # by position
        self.refused: Exception | None = None
        # Whether the same arguments and watched values would give this tape again.
        self.is_repeatable = True
        self.follows_strides = False
        self._versions = 0
        self._stand_ins: list[StandIn] = []

    def record(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        try:
            recording.trace = self
            torch_tracing.push_function_mode(_MODE)
            return function(*args, **kwargs)
        finally:
            recording.trace = None
            torch_tracing.remove_function_mode(_MODE)

    def call(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        name = cached_name_of(func)
        if name in tape.METADATA:
            return self._metadata(name, func, args, kwargs)
        if not name or ("tensor" in name and tape.is_made_by_pytorch(name, args, kwargs)):
            return self._leave_to_pytorch(func, args, kwargs)
        if name == _PROGRAM:
            count = len(parse(args[1] if args[1:] else kwargs["program"]).outputs)
            return [self._step(name, func, args, kwargs, output) for output in range(count)]
        return self._step(name, func, args, kwargs, 0)

    def _step(self, name: str, func: Any, args: Any, kwargs: Any, output: int) -> Any:
        slots, count = self.slots, len(self.numbers)
        try:
            references = tuple([slots.get(id(x)) or self._reference(x) for x in args])
            named = tuple([self._keyword(*item) for item in kwargs.items()]) if kwargs else ()
            key = (func, references, named, output, _ambient())
            node = self.node.next.get(key) or self._new_step(key, name)
        except BaseException as error:
            self._drop_numbers(count)
            if isinstance(error, _Unreadable):
                raise refusal(func, f"it is given a {error}") from None
            raise
        if node.hides_gradients:
            self._check_gradients(node.entry)
        self.node, entry = node, node.entry
        if entry.returns == "new" or entry.returns == "shared":
            self._stand_ins.append(result := take_stand_in())
        else:
            result = args[0] if args else next(x for x in kwargs.values() if id(x) in slots)
        if type(result) is StandIn:
            slots[id(result)] = len(self.tape)
        self.tape.append(entry)
        return result

    def _drop_numbers(self, count: int) -> None:
        """Those of a call that has failed. A function that goes on has caught the error."""
        del self.numbers[count:]
        for positions in self.symbolic.values():
            positions[:] = [position for position in positions if position < count]
        self.symbolic = {key: positions for key, positions in self.symbolic.items() if positions}

    def stand_in_for(self, proxy: Any) -> StandIn:
        """The operators of a proxy of torch.fx would not reach the mode."""
        self._stand_ins.append(stand_in := take_stand_in())
        self.slots[id(stand_in)] = self.slot_of(proxy)
        return stand_in

    def _keyword(self, key: str, value: Any) -> tuple[str, Any]:
        if key in tape.OPTIONS and is_number(value):
            return key, ("is", value.__index__() if isinstance(value, Symbol) else value)
        return key, self._reference(value)

    def _reference(self, value: Any) -> Any:
        kind = type(value)
        if kind is float or kind is int:
            self.numbers.append(value)
            # As a key of its own, since -0.0 compares equal to 0.0.
            name = kind.__name__ if value or kind is int else repr(value)
            if kind is int and not -(2**63) <= value < 2**63:
                name = f"int{as_number('fuse', 'an operand', value).bit_length()}"
            return name, len(self.numbers) - 1
        if (slot := self.slots.get(id(value))) is not None:
            return slot
        if isinstance(value, _FORMS):
            return "is", value
        if isinstance(value, Tensor):
            return self.input(value)
        if kind is Symbol or isinstance(value, SYMBOLIC_NUMBERS):
            position = len(self.numbers)
            self.symbolic.setdefault(id(value), []).append(position)
            if kind is Symbol:
                self.symbols[position], value = value, value.value
            self.numbers.append(value)
            return f"varying {type(value).__name__}", position
        if is_number(value):
            return self._reference(as_number("fuse", "an operand", value))
        if kind is list or kind is tuple:
            return "list", tuple(map(self._reference, value))
        if isinstance(value, torch.fx.Proxy):
            return self.input(value)
        raise _Unreadable(kind.__name__)

    def input(self, tensor: Any) -> int:
        """Also takes a proxy of torch.fx, of which nothing is known."""
        if type(tensor) is StandIn:
            raise refusal("this op", "an operand has no values, since another call made it")
        code = _describe(tensor)
        key: Any = code
        if type(code) is not int:
            is_tensor = isinstance(tensor, Tensor)
            key = (code, tensor.dtype, tensor.dim(), tensor.device) if is_tensor else code
        self.follows_strides |= type(code) is not int or not code & _C.contiguous_bit
        node = self.node.next.get(("input", key))
        if node is None:
            check_limit(len(self.inputs) + 1, _C.max_inputs, "tensor inputs", _MOST_INPUTS)
            entry = Entry()
            if isinstance(tensor, Tensor):
                check_input(tensor)
                entry = Entry(dtype=tensor.dtype, rank=tensor.dim(), device=tensor.device)
            node = self.known.add(self.node, ("input", key), entry)
        self.node, slot = node, len(self.tape)
        self.slots[id(tensor)], self.inputs[slot] = slot, tensor
        self._versions += _versions((tensor,))
        self.tape.append(node.entry)
        return slot

    def _new_step(self, key: Any, name: str) -> Node:
        check_limit(len(self.tape) - len(self.inputs), _C.max_ops, "ops", _MOST_ENTRIES)
        func, args, kwargs, output, ambient = key
        entry = Entry(name, args, kwargs, output=output, function=func, place=place_in_users_code())
        examples = [torch_tracing.example_number(x) for x in self.numbers]
        entry = checked(self.tape, entry, examples, ambient)
        is_in_function = not ambient & _C.tangents_bit and not torch.is_inference_mode_enabled()
        is_in_function &= bool(self.ambient & _C.tangents_bit)
        if (ambient ^ self.ambient) & _C.gradients_bit and not is_in_function:
            entry = self._in_other_grad_mode(entry)
        node = self.known.add(self.node, key, entry)
        node.hides_gradients = is_in_function or entry.is_detached
        return node

    def _in_other_grad_mode(self, entry: Entry) -> Entry:
        if torch.is_grad_enabled():
            raise refusal(entry.function, "gradients are enabled for it, but not for the function")
        if entry.returns == "written":
            raise refusal(entry.function, "it writes in place while gradients are disabled")
        return entry._replace(is_detached=entry.returns != "same")

    def _check_gradients(self, entry: Entry) -> None:
        if not entry.is_detached:
            self._check_autograd_function()
        elif torch_tracing.is_in_forward_mode():
            raise refusal(entry.function, "it is under no_grad, which lets tangents pass")

    def _check_autograd_function(self) -> None:
        """A Function's forward is all that we see of it, so its backward would be lost."""
        has_tangents = torch_tracing.is_in_forward_mode()
        if not has_tangents and not self.ambient & _C.gradients_bit:
            return
        name, values = torch_tracing.running_autograd_functions(sys._getframe(), _OUTERMOST)
        slots = [self.slots[id(x)] for x in values if id(x) in self.slots]
        behind = tape.reach(self.tape, slots) if name else self.inputs
        tensors = [x for x in (*values, *map(self.inputs.get, behind)) if type(x) is not StandIn]
        if has_tangents or any(isinstance(x, Tensor) and x.requires_grad for x in tensors):
            raise refusal(name or "this op", _OWN_BACKWARD)

    def refuse_hidden(self, func: Any) -> NoReturn:
        """For a call on a stand-in that has got past the mode."""
        self.refused = self.refused or refusal(func, "compiled code calls it")
        raise self.refused

    def _leave_to_pytorch(self, func: Any, args: Any, kwargs: Any) -> Any:
        """What a call with no tensor makes, as torch.rand does, is an input like any other."""
        if tape.has_tensors((*args, *kwargs.values())):
            if getattr(func, "__name__", "") in _READ_VALUES:
                raise refusal(func, "its values are not known until the function ends", USE_WHERE)
            if not _ambient() & _C.tangents_bit and self.ambient & _C.tangents_bit:
                self._check_autograd_function()
            raise refusal(func, "it is not among the ops that can be fused")
        self.is_repeatable &= func is torch.promote_types
        return by_pytorch(func, args, kwargs)

    def _metadata(self, name: str, func: Any, args: Any, kwargs: Any) -> Any:
        self.is_repeatable &= name in tape.KEYED_METADATA
        if StandIn not in map(type, (*args, *kwargs.values())):
            return by_pytorch(func, args, kwargs)
        entry = self.tape[self.slots[id(args[0])]] if id(args[0]) in self.slots else Entry()
        if entry.dtype is None:
            raise UnknownDType
        if name in ("dtype", "device"):
            return entry.dtype if name == "dtype" else entry.device
        if name in tape.INPUT_METADATA or kwargs.keys() - {"dim"}:
            raise refusal(func, "it is not known for a tensor that the function has computed")
        with torch_tracing.no_torch_functions():
            return by_pytorch(func, [self._likeness(x, name) for x in args], kwargs)

    def _likeness(self, value: Any, name: str) -> Any:
        """A tensor of one element's memory that has the metadata of a stand-in."""
        if type(value) is not StandIn:
            return value
        entry = self.tape[self.slots[id(value)]]
        if name in tape.SHAPE_METADATA:
            shape = tape.shapes_of(self.tape, self.inputs)[self.slots[id(value)]]
            return torch.empty((), dtype=entry.dtype, device="cpu").expand(shape)
        return torch.empty([0] * (entry.rank or 0), dtype=entry.dtype, device=entry.device)

    def slot_of(self, result: Any) -> int:
        slot = self.slots.get(id(result))
        return self.input(result) if slot is None else slot

    def plan(self, outputs: tuple[int, ...]) -> Plan:
        key = (self.node, outputs, tuple(map(tuple, self.symbolic.values())))
        program = self.known.program(key, self.numbers)
        return program.plan(self.tape, outputs, self.numbers, self.symbolic, self.follows_strides)

    def run(self, plan: Plan) -> Sequence[Tensor]:
        inputs, numbers = self.inputs, self.numbers
        values = [
            source.passed(inputs[source.index]) if source.is_tensor else numbers[source.index]
            for source in plan.sources
        ]
        if plan.skips_broadcasts and not torch_tracing.is_under_fx():
            tape.shapes_of(self.tape, inputs)
        try:
            return call_fused(tuple(values), plan.text)
        except RuntimeError as error:
            if "broadcast" not in str(error):
                raise
            failure = error
        tape.shapes_of(self.tape, inputs)  # this names the op and the line, and the program cannot
        raise failure

    def check(self) -> None:
        """Raises if what was recorded is not what the function did."""
        if self.refused is not None:
            raise self.refused
        if _has_history(self._stand_ins):
            raise refusal("this function", _OWN_BACKWARD)
        if _versions(self.inputs.values()) != self._versions:
            raise refusal("this function", "code that we cannot see has changed a tensor in place")

    def kept(self) -> list[int]:
        """The slots of the stand-ins that something outside still refers to."""
        return [self.slots[id(self._stand_ins[i])] for i in still_referenced(self._stand_ins)]

    def compute(self, outputs: tuple[int, ...], kept: Sequence[int]) -> Sequence[Tensor]:
        """Gives `outputs`, and makes the `kept` stand-ins real."""
        if not kept:
            results = self.run(self.plan(outputs)) if outputs else ()
            give_back(self._stand_ins)
            return results
        slots = [*outputs, *[slot for slot in kept if slot not in outputs]]
        found: list[Tensor] = []
        for start in range(0, len(slots), _C.max_outputs):
            found += self.run(self.plan(tuple(slots[start : start + _C.max_outputs])))
        for stand_in in self._stand_ins:
            if (slot := self.slots[id(stand_in)]) in kept:
                position = slots.index(slot)
                make_real(stand_in, found[position])
                found[position] = stand_in
        return found[: len(outputs)]

    def abandon(self) -> None:
        """After an error, what the function has stored by then still gets its values."""
        self.known = Known()
        for slot in self.kept()[-_MOST_INPUTS:]:
            with contextlib.suppress(Exception):
                self.compute((), [slot])


_OUTERMOST = Trace.record.__code__

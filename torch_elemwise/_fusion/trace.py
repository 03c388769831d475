"""Runs a function on its real arguments, and records its ops instead of running them."""

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torch_elemwise._fusion import shapes, tape
from torch_elemwise._fusion.checks import Rejected, by_pytorch, check_input, checked
from torch_elemwise._fusion.follower import Follower
from torch_elemwise._fusion.foreign import ForeignInputs
from torch_elemwise._fusion.refusals import (
    USE_WHERE,
    check_limit,
    place_in_users_code,
    refusal,
)
from torch_elemwise._fusion.rewrites import REWRITES
from torch_elemwise._fusion.stand_ins import StandIn, add_spare
from torch_elemwise._fusion.symbols import Symbol, SymbolicShape, Values, pinned
from torch_elemwise._fusion.tape import Entry, cached_name_of
from torch_elemwise._fusion.tape_cache import Prefix, TapeCache
from torch_elemwise._ir.layouts import View
from torch_elemwise._ir.program import parse
from torch_elemwise._ir.sizes import example_of
from torch_elemwise._ops.calls import PROGRAM_SCHEMA
from torch_elemwise._ops.dispatch import (
    SYMBOLIC_NUMBERS,
    as_number,
    is_number,
    recording,
)
from torch_elemwise._runtime import torch_private, torch_sizes, torch_tracing
from torch_elemwise._runtime.extension import _C
from torch_elemwise._spellings.calls import SHAPED, WITH_SEVERAL_RESULTS
from torch_elemwise._spellings.speller import UnknownDType
from torch_elemwise._spellings.views import MOST_PIECES, SPLITS

# Far past the limits, so that a function which can never fit is refused at once.
MOST_INPUTS, _MOST_ENTRIES = 256, 4096
_STEP, _KEYED_METADATA = 1, 2  # the roles of csrc/python/walk.cpp
_READ_VALUES = ("__bool__", "__float__", "__int__", "__index__", "item", "tolist", "is_nonzero")
_PROGRAM = tape.OURS + PROGRAM_SCHEMA
_OWN_BACKWARD = "an autograd.Function has a backward of its own"
_ambient = _C.ambient
_push_mode, _pop_mode = torch_tracing.push_function_mode, torch_tracing.pop_function_mode
_count_modes = torch_tracing.count_function_modes


class _Unreadable(Exception):
    """An argument is neither a tensor, a number nor a plain option."""


class Trace(_C.Walk, TorchFunctionMode):
    # These few are rarely set, and defaults spare each run the time.
    refused: Exception | None = None
    is_repeatable = True  # the same arguments and watched values would give this tape again
    reads_shapes = False  # and so is repeatable only under the guards on them
    has_writes = True
    values: Values | None = None  # of a trial: a run that is to be replayed, and has no effect
    _follower: Follower | None = None  # of a trial
    _answers: shapes.Answers | None = None  # of any other run
    foreign: ForeignInputs | None = None
    symbolic: Mapping[int, list[int]] = {}  # by the id of a number, its positions
    symbols: dict[int, Symbol]  # of a trial, by position

    def __init__(self, cache: TapeCache) -> None:
        self.cache = cache
        self.ambient = ambient = _ambient()
        self.node = cache.roots.get(ambient) or cache.add(None, ambient, Entry())

    @property
    def needs_shapes(self) -> bool:
        return self.node.sizes is not None

    def make_trial(self, values: Values) -> None:
        self.values, self.symbols = values, {}
        self._follower = shapes.trial_follower(
            self.tape, self.inputs, self.numbers, values, self.symbols
        )

    def record(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        depth, self.given = _count_modes(), (function, args, kwargs)
        try:
            recording.trace, self.is_on = self, True
            _push_mode(self)
            return function(*args, **kwargs)
        except KeyboardInterrupt as interrupt:
            torch_tracing.finish_interrupted_mode_switches(interrupt)
            raise
        finally:
            # No Python function is entered here, since an interrupt could land on that.
            recording.trace, self.is_on = None, False
            if _count_modes() > depth and (top := _pop_mode()) is not self:
                _push_mode(top)
                torch_tracing.remove_function_mode(self)

    def call(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None) -> Any:
        """Takes what reaches the mode and is not a known step."""
        if not self.is_on:  # an interrupt inside PyTorch's own bookkeeping can leave a mode behind
            return func(*args, **(kwargs or {}))
        count = len(self.numbers)
        if self.values:
            self.values.forget_parsing(sys._getframe(1), (*args, *(kwargs or {}).values()))
        try:
            return self._call(func, args, kwargs or {})
        except Rejected as rejected:
            error = rejected.error
        except Exception as ours:  # the plain function would not meet this, so it must not catch it
            self.refused = self.refused or ours
            raise
        del self.numbers[count:]
        self._answers = None  # later numbers take those positions
        kept = {key: [x for x in found if x < count] for key, found in self.symbolic.items()}
        self.symbolic = {key: positions for key, positions in kept.items() if positions}
        raise error

    def _call(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        name = cached_name_of(func)
        if name in tape.METADATA:
            return self._metadata(name, func, args, kwargs)
        if not name or tape.is_made_by_pytorch(name, args, kwargs):
            return self._leave_to_pytorch(func, args, kwargs)
        if name in REWRITES:
            result = REWRITES[name](self, func, *args, **kwargs)
            return self._step(name, func, args, kwargs, 0) if result is NotImplemented else result
        if name == "contiguous" and self._is_contiguous(args, kwargs):
            return args[0]
        if name in SHAPED:
            return self._shaped(name, func, args, kwargs)
        if name == _PROGRAM:
            count = len(parse(args[1] if args[1:] else kwargs["program"]).outputs)
            return [self._step(name, func, args, kwargs, output) for output in range(count)]
        if name != "contiguous":
            _C.roles[func] = _STEP
        return self._step(name, func, args, kwargs, 0)

    def _is_contiguous(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        """Says whether `contiguous` gives its operand, which only a function's Python can tell."""
        if self.values or len(args) != 1 or torch_tracing.is_under_fx():
            return False
        self.slot_of(args[0])
        turns = any("memory_format" in dict(x.kwargs) for x in self.tape)
        if not (kwargs or turns or self.follows_strides or self.needs_shapes):
            return True
        return self._metadata("is_contiguous", Tensor.is_contiguous, args, kwargs)

    def _references(self, func: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
        try:
            references = tuple(map(self._reference, args))
            return references, tuple([self._keyword(*item) for item in kwargs.items()])
        except _Unreadable as error:
            raise refusal(func, f"it is given a {error}") from None

    def _step(self, name: str, func: Any, args: Any, kwargs: Any, output: int) -> Any:
        key = (func, *self._references(func, args, kwargs), output, _ambient())
        first = next((x for x in (*args, *kwargs.values()) if id(x) in self.slots), None)
        return self._take(self.node.next.get(key) or self._new_step(key, name), first)

    def _take(self, node: Prefix, first: Any) -> Any:
        if node.hides_gradients:
            self._check_gradients(node.entry)
        while (result := self.take_step(node, first)) is None:
            add_spare()
        if self.watched and tape.memory_of(self.tape, len(self.tape) - 1) in self.watched:
            self.watched.add(len(self.tape) - 1)
        return result

    def _shaped(self, name: str, func: Any, args: Any, kwargs: Any) -> Any:
        args, named = pinned((args, [*kwargs.items()]), keeps_sizes=True)
        call = (func, *self._references(func, args, dict(named)))
        entry = Entry(name, *call[1:], function=func, returns="shared")
        # The tape then holds for other shapes only if they give as many results, of these ranks.
        self.reads_shapes |= name in SPLITS or name == "squeeze"
        forms, _ = self._ask(call, entry.sizes(), functools.partial(shapes.forms_of, entry))
        results, place = [], None
        for output, form in enumerate(forms):
            key = (*call, output, _ambient(), form)
            if (node := self.node.next.get(key)) is None:
                (dtype, rank, device), place = form, place or place_in_users_code()
                node = self._add(
                    key,
                    entry._replace(
                        dtype=dtype, rank=rank, device=device, output=output, place=place
                    ),
                )
            results.append(self._take(node, None))
        return tuple(results) if name in WITH_SEVERAL_RESULTS else results[0]

    def _ask(
        self, question: Any, sizes: Sequence[int], answer: shapes.Answer
    ) -> tuple[Any, tuple[Any, ...]]:
        """Answers a question, for which a shaped op reads the numbers at the positions `sizes`."""
        if self._follower:
            return answer(self._follower)
        if any(self.tape[slot].dtype is None for slot in self.inputs):
            raise UnknownDType
        key = shapes.key_of(question, self.numbers, (*(self.node.sizes or ()), *sizes))
        if found := shapes.find_answer(self.node.answers.get(key, ()), self.inputs, self.numbers):
            return found
        self._answers = self._answers or shapes.Answers(self.tape, self.inputs, self.numbers)
        facts, found_sizes, guards = self._answers.work_out(answer)
        if guards is not None:
            self.cache.add_answer(self.node, key, (facts, guards))
        return facts, found_sizes

    def _layout_of(self, stand_in: StandIn) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """Gives the shape and the strides of a value that the function has computed."""
        slot = self.slot_of(stand_in)
        _, sizes = self._ask(slot, (), functools.partial(shapes.layout_at, slot))
        return sizes[: len(sizes) // 2], sizes[len(sizes) // 2 :]

    def apply(self, func: Any, *args: Any, **kwargs: Any) -> Any:
        return self._call(func, args, kwargs)

    def enter(self, function: Any, args: Any, kwargs: Any) -> Any:
        with self:
            return function(*args, **kwargs)

    def make(self, func: Any, *args: Any, **kwargs: Any) -> Any:
        if self.values:
            raise NotImplementedError("a random draw would be made once too often")
        if self._is_in_autograd_function():
            self._check_autograd_function()
        return by_pytorch(func, args, kwargs)

    def refuse(self, func: Any, cause: str) -> NoReturn:
        raise refusal(func, cause)

    def example(self, value: Any, name: str = "empty") -> Any:
        """Gives a tensor with a stand-in's metadata, as far as the function `name` reads it."""
        if isinstance(value, torch.fx.Proxy):
            raise UnknownDType
        self.reads_shapes |= name not in tape.KEYED_METADATA
        if type(value) is not StandIn:
            return value
        if (entry := self.tape[self.slot_of(value)]).dtype is None:
            raise UnknownDType
        if name in tape.KEYED_METADATA:
            return torch.empty([0] * (entry.rank or 0), dtype=entry.dtype, device=entry.device)
        if name == "empty" and not all(map(torch_tracing.is_ordinary, self.inputs.values())):
            raise refusal("this op", "it would make a tensor of a subclass like an intermediate")
        shape, strides = self._layout_of(value)
        device = "meta" if name in tape.METADATA else entry.device
        return torch.empty_strided(shape, strides, dtype=entry.dtype, device=device)

    def shape_of(self, value: Any) -> Any:
        if isinstance(value, torch.fx.Proxy):
            raise UnknownDType
        return self._metadata("size", Tensor.size, (value,), {})

    def stand_in_for(self, proxy: Any) -> StandIn:
        """The operators of a proxy of torch.fx would not reach the mode."""
        with torch_private.unobserved():
            self.stand_ins.append(stand_in := torch_tracing.tensor_without_memory(StandIn))
        self.slots[id(stand_in)] = self.slot_of(proxy)
        return stand_in

    def _keyword(self, key: str, value: Any) -> tuple[str, Any]:
        if key in tape.OPTIONS and is_number(value):
            return key, ("is", value.__index__() if type(value) is Symbol else value)
        return key, self._reference(value)

    def _reference(self, value: Any) -> Any:
        if (plain := self.reference_to(value)) is not None:
            return plain
        kind, position = type(value), len(self.numbers)
        if isinstance(value, (Tensor, torch.fx.Proxy)):
            return self.slot_of(value)
        if value is ... or isinstance(
            value, (str, torch.device, torch.memory_format, torch.layout)
        ):
            return "is", value
        if kind is Symbol or isinstance(value, SYMBOLIC_NUMBERS):
            self.symbolic = {
                **self.symbolic,
                id(value): [*self.symbolic.get(id(value), ()), position],
            }
            if kind is Symbol:
                self.symbols[position], value = value, value.value
            self.numbers.append(value)
            return f"varying {type(value).__name__}", position
        if kind is int:  # it is past int64
            self.numbers.append(as_number("fuse", "an operand", value))
            return "uint64", position
        if is_number(value):
            return self._reference(as_number("fuse", "an operand", value))
        if kind is slice:
            return "slice", tuple(map(self._reference, (value.start, value.stop, value.step)))
        if kind in (list, tuple, torch.Size, SymbolicShape):
            return "list" if kind is list else "tuple", tuple(map(self._reference, value))
        raise _Unreadable(kind.__name__)

    def _input(self, tensor: Any) -> int:
        """Also takes a proxy of torch.fx, of which nothing is known."""
        if type(tensor) is StandIn:
            raise refusal("this op", "an operand has no values, since another call made it")
        key: Any = _C.describe(tensor)
        if type(key) is not int and isinstance(tensor, Tensor):
            key = (key, tensor.dtype, tensor.dim(), tensor.device)
        node = self.node.next.get(key)
        if node is None:
            check_limit(len(self.inputs) + 1, _C.max_inputs, "tensor inputs", MOST_INPUTS)
            entry = Entry()
            if isinstance(tensor, Tensor):
                check_input(tensor)
                entry = Entry(dtype=tensor.dtype, rank=tensor.dim(), device=tensor.device)
            node = self.cache.add(self.node, key, entry)
        slot = self.add_input(node, tensor)
        if not self.values and _C.is_foreign(tensor):  # a proved function changes nothing
            self.foreign = self.foreign or ForeignInputs(self.tape)
            self.foreign.add(slot, tensor)
            self.watched.add(slot)
        return slot

    def _new_step(self, key: Any, name: str) -> Prefix:
        func, args, kwargs, output, _ = key
        entry = Entry(name, args, kwargs, output=output, function=func, place=place_in_users_code())
        examples = list(map(torch_sizes.example_number, self.numbers))
        return self._add(key, checked(self.tape, entry, examples))

    def _add(self, key: Any, entry: Entry) -> Prefix:
        check_limit(self.node.call_count, _C.max_ops, "ops", _MOST_ENTRIES)
        check_limit(len(self.tape), 2 * MOST_PIECES, "tensors", 2 * MOST_PIECES)
        is_in_function = self._is_in_autograd_function()
        if (_ambient() ^ self.ambient) & _C.gradients_bit and not is_in_function:
            is_on = torch.is_grad_enabled()
            entry = entry._replace(
                is_enabled=is_on, is_detached=not is_on and entry.returns != "same"
            )
        needs_shapes = tape.needs_shapes(self.tape, entry)
        if needs_shapes and entry.dtype is None:
            raise UnknownDType
        hides_gradients = is_in_function or entry.is_detached or entry.is_enabled
        return self.cache.add(self.node, key, entry, hides_gradients, needs_shapes)

    def _is_in_autograd_function(self) -> bool:
        """Besides inference mode, only a Function's forward turns tangents off."""
        was_on, is_on = self.ambient & _C.tangents_bit, _ambient() & _C.tangents_bit
        return bool(was_on and not is_on) and not torch.is_inference_mode_enabled()

    def _check_gradients(self, entry: Entry) -> None:
        if not (entry.is_detached or entry.is_enabled):
            self._check_autograd_function()
        elif torch_tracing.is_in_forward_mode():
            raise refusal(entry.function, "no_grad lets tangents pass, and here it would not")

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
            if self._is_in_autograd_function():
                self._check_autograd_function()
            raise refusal(func, "it is not among the ops that can be fused")
        return (
            by_pytorch(func, args, kwargs)
            if func is torch.promote_types
            else self.make(func, *args, **kwargs)
        )

    def _metadata(self, name: str, func: Any, args: Any, kwargs: Any) -> Any:
        if name in tape.KEYED_METADATA:
            _C.roles[func] = _KEYED_METADATA
        else:
            self.reads_shapes = True
            self.is_repeatable &= name not in ("is_leaf", "grad")
        is_history = name in ("requires_grad", "is_leaf") and self.needs_shapes
        if is_history and any(x.returns == "written" for x in self.tape):
            raise refusal(func, "a write that is still to be made may change it")
        if self.values and name in tape.SHAPE_METADATA | tape.STRIDE_METADATA:
            return self._symbolic_metadata(self.values, name, func, args, kwargs)
        if StandIn not in map(type, (*args, *kwargs.values())):
            return by_pytorch(func, args, kwargs)
        entry = self.tape[self.slots[id(args[0])]] if id(args[0]) in self.slots else Entry()
        if entry.dtype is None:
            raise UnknownDType
        if name in ("dtype", "device"):
            return entry.dtype if name == "dtype" else entry.device
        if name in tape.INPUT_METADATA or kwargs.keys() - {"dim", "memory_format"}:
            raise refusal(func, "it is not known for a tensor that the function has computed")
        with torch_tracing.no_torch_functions():
            return by_pytorch(func, [self.example(x, name) for x in args], kwargs)

    def _symbolic_metadata(
        self, values: Values, name: str, func: Any, args: Any, kwargs: Any
    ) -> Any:
        """Gives a trial the sizes or strides of a tensor as symbols."""
        x, rest, named = args[0], pinned(args[1:]), dict(pinned([*kwargs.items()]))
        if type(x) is StandIn:
            shape, strides = self._layout_of(x)
            x = torch.empty_strided(
                [*map(example_of, shape)], [*map(example_of, strides)], device="meta"
            )
        else:
            position, reads_strides = values.position_of(x), name in tape.STRIDE_METADATA
            shape = values.symbols.shape_of(position, x)
            strides = values.symbols.strides_of(position, x) if reads_strides else ()
        found = by_pytorch(func, [x, *rest], named)
        return values.metadata(
            name, View(x.device, shape, strides), found, rest[0] if rest else named.get("dim")
        )

    def slot_of(self, result: Any) -> int:
        slot = self.slots.get(id(result))
        if self.foreign and slot in self.watched:
            if slot not in self.inputs:
                self.foreign.check_view(slot)
            elif not self.foreign.is_current(slot):
                slot = None
        return self._input(result) if slot is None else slot


_OUTERMOST = Trace.record.__code__
torch_tracing.never_compile_alone(Trace.call)

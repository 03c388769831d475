"""Runs a function on its real arguments, and records its ops instead of running them."""

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_elemwise._fusion import shapes, tape
from torch_elemwise._fusion.autocasts import current_autocast
from torch_elemwise._fusion.checks import Rejected, by_pytorch, check_input, checked
from torch_elemwise._fusion.factories import FACTORIES
from torch_elemwise._fusion.follower import Follower
from torch_elemwise._fusion.foreign import ForeignInputs
from torch_elemwise._fusion.metadata import read_metadata
from torch_elemwise._fusion.out_arguments import with_out
from torch_elemwise._fusion.quantized_weights import linear_for
from torch_elemwise._fusion.recorder import Recorder
from torch_elemwise._fusion.refusals import (
    MOST_ENTRIES,
    MOST_OPS,
    MOST_TENSORS,
    USE_WHERE,
    check_limit,
    place_in_users_code,
    refusal,
)
from torch_elemwise._fusion.rewrites import REWRITES
from torch_elemwise._fusion.stand_ins import StandIn
from torch_elemwise._fusion.symbols import Symbol, SymbolicShape, Values, pinned
from torch_elemwise._fusion.tape import Entry, cached_name_of
from torch_elemwise._fusion.tape_cache import Prefix, TapeCache
from torch_elemwise._ir.program import parse
from torch_elemwise._ops.calls import PROGRAM_SCHEMA
from torch_elemwise._ops.dispatch import (
    SYMBOLIC_NUMBERS,
    as_number,
    is_number,
)
from torch_elemwise._runtime import torch_private, torch_tracing
from torch_elemwise._runtime.extension import _C
from torch_elemwise._spellings.calls import SHAPED, WITH_SEVERAL_RESULTS
from torch_elemwise._spellings.speller import UnknownDType
from torch_elemwise._spellings.tensors import Value
from torch_elemwise._spellings.views import SPLITS

_STEP = 1  # a role of csrc/python/walk.cpp
_READ_VALUES = ("__bool__", "__float__", "__int__", "__index__", "item", "tolist", "is_nonzero")
_MAKE_NO_TENSOR = (torch.promote_types, torch_tracing.set_grad_enabled, torch_tracing.assert_true)
_PROGRAM = tape.OURS + PROGRAM_SCHEMA
_OWN_BACKWARD = "an autograd.Function has a backward of its own"
_ambient = _C.ambient


class _Unreadable(Exception):
    """An argument is neither a tensor, a number nor a plain option."""


class Trace(_C.Walk, Recorder):
    # These few are rarely set, and defaults spare each run the time.
    refused: Exception | None = None
    is_repeatable = True  # the same arguments and watched values would give this tape again
    reads_shapes = False  # and so is repeatable only under the guards on them
    has_writes = True
    is_plain = True  # no input is a subclass, a proxy or a symbolic number
    reshaped_inputs: Sequence[Tensor] = ()  # as by `unsqueeze_`
    copied_inputs: frozenset[int] = frozenset()  # slots; the backward pass reads snapshots of them
    _may_have_twins = False  # two of its tensors may be one object in eager
    values: Values | None = None  # of a trial: a run that is to be replayed, and has no effect
    _follower: Follower | None = None  # of a trial
    _answers: shapes.Answers | None = None  # of any other run
    foreign: ForeignInputs | None = None
    # By the identity of a number, its positions.
    symbolic: dict[int, list[int]] = {}  # noqa: RUF012  (a run that has any makes its own)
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

    def value_at(self, slot: int) -> Value:
        """Gives a value of a trial. To compare its sizes is to add guards to the replay."""
        assert self._follower is not None
        self.reads_shapes = True
        return self._follower.value_at(slot)

    def watch(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        try:
            self.is_on = True
            return function(*args, **kwargs)
        finally:
            self.is_on = False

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
            error = ours
        self._take_back_numbers(count)
        try:
            raise error
        finally:
            del error  # or this frame would keep the function's tensors until the next collection

    def _take_back_numbers(self, count: int) -> None:
        """Forgets the numbers from position `count` on, whose positions later ones will take."""
        del self.numbers[count:]
        if self._answers:
            self._answers.start_again()
        kept = {key: [x for x in found if x < count] for key, found in self.symbolic.items()}
        self.symbolic = {key: positions for key, positions in kept.items() if positions}

    def _call(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        name = cached_name_of(func)
        if name in tape.METADATA:
            return read_metadata(self, name, func, args, kwargs)
        if self.values and func in FACTORIES:
            return FACTORIES[func](self, func, args, kwargs)
        if not name or tape.is_made_by_pytorch(name, args, kwargs):
            return self._leave_to_pytorch(func, args, kwargs)
        if kwargs.get("out") is not None:
            return with_out(self, func, args, kwargs, tape.is_elementwise(name))
        if name in tape.IN_PLACE_VIEWS:
            return self._view_in_place(name, func, args, kwargs)
        if name in REWRITES:
            result = REWRITES[name](self, func, *args, **kwargs)
            return self._step(name, func, args, kwargs, 0) if result is NotImplemented else result
        if name == "contiguous" and self._is_contiguous(args, kwargs):
            return args[0]
        if func is F.linear and args[1:] and (linear := linear_for(type(args[1]))):
            return self._quantized_linear(linear, args, kwargs)
        if name in SHAPED:
            return self._shaped(name, func, args, kwargs)
        if name == _PROGRAM:
            count = len(parse(args[1] if args[1:] else kwargs["program"]).outputs)
            return [self._step(name, func, args, kwargs, output) for output in range(count)]
        if name != "contiguous":
            _C.roles[func] = _STEP
        return self._step(name, func, args, kwargs, 0)

    def _quantized_linear(self, linear: Callable[..., Tensor], args: Any, kwargs: Any) -> Any:
        # In torchao a keyword is lost, and each class has its own dtypes under autocast.
        if kwargs or any(current_autocast()):
            raise refusal(F.linear, "its weight is quantized, and it has keywords or autocast")
        refused = self.refused
        try:
            result = self.enter(linear, args, {})
        except NotImplementedError as error:
            if self.refused is not refused:  # one of its ops has raised this
                raise
            raise refusal(F.linear, str(error)) from None
        # PyTorch counts a write to such a weight, but not to the tensors inside it.
        inside = (self.slots.get(id(x)) for x in vars(args[1]).values() if isinstance(x, Tensor))
        self.copied_inputs |= {slot for slot in inside if slot is not None}
        return result

    def _is_contiguous(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        """Says whether `contiguous` gives its operand, which only a function's Python can tell."""
        if self.values or len(args) != 1 or torch_tracing.is_under_fx():
            return False
        self.slot_of(args[0])
        may_differ = kwargs or self.follows_strides or self.needs_shapes
        if not (may_differ or any("memory_format" in dict(x.kwargs) for x in self.tape)):
            return True
        return read_metadata(self, "is_contiguous", Tensor.is_contiguous, args, kwargs)

    def _references(self, func: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
        try:
            references = tuple(map(self._reference, args))
            return references, tuple([self._keyword(*item) for item in kwargs.items()])
        except _Unreadable as error:
            raise refusal(func, f"it is given a {error}") from None

    def _step(self, name: str, func: Any, args: Any, kwargs: Any, output: int) -> Any:
        key = (func, *self._references(func, args, kwargs), output, _ambient())
        first = next((x for x in (*args, *kwargs.values()) if id(x) in self.slots), None)
        node = self.node.next.get(key) or self._new_step(key, name)
        if node.entry.returns == "shared" and (
            name == "to" or (self.values and name == "contiguous")
        ):
            self._may_have_twins = True
        return self._take(node, first)

    def _take(self, node: Prefix, first: Any) -> Any:
        if node.hides_gradients:
            self._check_gradients(node.entry)
        result = self.take_step(node, first)
        if self.watched and tape.memory_of(self.tape, len(self.tape) - 1) in self.watched:
            self.watched.add(len(self.tape) - 1)
        return result

    def _shaped(self, name: str, func: Any, args: Any, kwargs: Any) -> Any:
        args, named = pinned((args, [*kwargs.items()]), keeps_sizes=True)
        call = (func, *self._references(func, args, dict(named)))
        entry = Entry(name, *call[1:], function=func, returns="shared")
        if name == "__getitem__" and any(self.tape[x].rank for x in entry.operands()[1:]):
            entry = entry._replace(returns="new")  # it is a look-up, and no view
        # The tape then holds for other shapes only if they give as many results, of these ranks.
        self.reads_shapes |= name in SPLITS or name == "squeeze"
        ambient, answer = _ambient(), functools.partial(shapes.forms_of, entry)
        forms, _ = self._ask((call, ambient), entry.sizes(), answer)
        if name == "flatten" and args and forms[0][1] == self.tape[call[1][0]].rank:
            return args[0]  # as PyTorch does
        results, place = [], None
        for output, form in enumerate(forms):
            key = (output, form) if output else (*call, ambient, form)
            if (node := self.node.next.get(key)) is None:
                (dtype, rank, device), place = form, place or place_in_users_code()
                node = self._add(
                    key,
                    entry._replace(
                        dtype=dtype, rank=rank, device=device, output=output, place=place
                    ),
                )
            results.append(self._take(node, None))
        if name not in WITH_SEVERAL_RESULTS:
            return results[0]
        return getattr(torch.return_types, name, tuple)(results)

    def _view_in_place(self, name: str, func: Any, args: Any, kwargs: Any) -> Any:
        """Makes the tensor stand for a view of what it stood for. A real one changes at once."""
        if self._may_have_twins:
            raise refusal(func, "an earlier change of layout may have given the same tensor")
        x, slot = args[0], self.slots.get(id(args[0]))
        if slot is not None or type(x) is StandIn:
            view = self._call(getattr(Tensor, name.removesuffix("_")), args, kwargs)
        if type(x) is not StandIn:
            if slot in self.inputs:
                with torch.enable_grad():
                    self.inputs[slot] = self.make(Tensor.view_as, x, x)
            if self.has_hidden_changes():
                raise refusal(func, "code that we cannot see has changed a tensor in place")
            self.make(func, *args, **kwargs)
            counted = (y for y in self.inputs.values() if not y.is_inference())
            self.versions = sum(map(torch_private.version_of, counted))
            if slot is None:
                return x
            self.reshaped_inputs = [*self.reshaped_inputs, x]
        self.slots[id(x)] = self.slots.pop(id(view))
        return x

    def resize(self, func: Any, target: Tensor, model: Any) -> None:
        """Gives an empty tensor that no op has read yet the layout of another, as `out=` does."""
        if id(target) in self.slots or target.numel():
            raise refusal(func, "out= has another shape than the result")
        model = self.example(model, "stride")
        self.make(Tensor.resize_, target, model.numel())
        self.make(Tensor.as_strided_, target, model.shape, model.stride())

    def _ask(
        self, question: Any, sizes: Sequence[int], answer: shapes.Answer
    ) -> tuple[Any, tuple[Any, ...]]:
        """Answers a question, for which a shaped op reads the numbers at the positions `sizes`."""
        if self._follower:
            return answer(self._follower)
        if self._answers is None:
            self._answers = shapes.Answers(self.cache, self.tape, self.inputs, self.numbers)
        if self.is_plain:
            return self._answers.to(self.node, question, sizes, answer)
        if any(self.tape[slot].dtype is None for slot in self.inputs):
            raise UnknownDType
        return self._answers.for_unusual_inputs(answer)

    def layout_of(self, stand_in: StandIn) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """Gives the shape and the strides of a value that the function has computed."""
        slot = self.slot_of(stand_in)
        _, sizes = self._ask(slot, (), functools.partial(shapes.layout_at, slot))
        return sizes[: len(sizes) // 2], sizes[len(sizes) // 2 :]

    def apply(self, func: Any, *args: Any, **kwargs: Any) -> Any:
        return self._call(func, args, kwargs)

    def make(self, func: Any, *args: Any, **kwargs: Any) -> Any:
        if self.values:
            raise NotImplementedError("PyTorch makes a tensor for it, such as a random mask")
        if self._is_in_autograd_function():
            self._check_autograd_function()
        return by_pytorch(func, args, kwargs)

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
        shape, strides = self.layout_of(value)
        device = "meta" if name in tape.METADATA else entry.device
        return torch.empty_strided(shape, strides, dtype=entry.dtype, device=device)

    def shape_of(self, value: Any) -> Any:
        if isinstance(value, torch.fx.Proxy):
            raise UnknownDType
        return read_metadata(self, "size", Tensor.size, (value,), {})

    def stand_in_for(self, proxy: Any) -> StandIn:
        """The operators of a proxy of torch.fx would not reach the mode."""
        self.stand_ins.append(stand_in := _C.new_stand_in())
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
            self.symbolic = self.symbolic or {}
            identity = ~value.position if kind is Symbol else id(value)
            self.symbolic.setdefault(identity, []).append(position)
            self.is_plain = False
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
        self.is_plain &= type(key) is int
        if type(key) is not int and isinstance(tensor, Tensor):
            key = (key, tensor.dtype, tensor.dim(), tensor.device)
        node = self.node.next.get(key)
        if node is None:
            check_limit(len(self.inputs) + 1, MOST_TENSORS, "input tensors")
            entry = Entry()
            if isinstance(tensor, Tensor):
                check_input(tensor)
                entry = Entry(dtype=tensor.dtype, rank=tensor.dim(), device=tensor.device)
            node = self.cache.add(self.node, key, entry, len(self.tape))
        slot = self.add_input(node, tensor)
        if not self.values and _C.is_foreign(tensor):  # a proved function changes nothing
            self.foreign = self.foreign or ForeignInputs(self.tape)
            self.foreign.add(slot, tensor)
            self.watched.add(slot)
        return slot

    def _new_step(self, key: Any, name: str) -> Prefix:
        func, args, kwargs, output, _ = key
        entry = Entry(name, args, kwargs, output=output, function=func, place=place_in_users_code())
        return self._add(key, checked(self.tape, entry, self.numbers))

    def _add(self, key: Any, entry: Entry) -> Prefix:
        check_limit(self.node.op_count + tape.computes(entry), MOST_OPS, "ops")
        check_limit(len(self.tape), MOST_ENTRIES, "ops and views")
        entry = entry._replace(autocast=current_autocast())
        is_in_function = self._is_in_autograd_function()
        if (_ambient() ^ self.ambient) & _C.gradients_bit and not is_in_function:
            is_on = torch.is_grad_enabled()
            entry = entry._replace(
                is_enabled=is_on, is_detached=not is_on and entry.returns != "same"
            )
        needs_shapes = self.needs_shapes or tape.needs_shapes(self.tape, entry)
        if needs_shapes and entry.dtype is None:
            raise UnknownDType
        hides_gradients = is_in_function or entry.is_detached or entry.is_enabled
        return self.cache.add(self.node, key, entry, len(self.tape), hides_gradients, needs_shapes)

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

    def give_values(self, func: Any) -> NoReturn:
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
        if any(func is x for x in _MAKE_NO_TENSOR):
            return by_pytorch(func, args, kwargs)
        return self.make(func, *args, **kwargs)

    def slot_of(self, result: Any) -> int:
        slot = self.slots.get(id(result))
        if self.foreign and slot in self.watched:
            if slot not in self.inputs:
                self.foreign.check_view(slot)
            elif not self.foreign.is_current(slot):
                slot = None
        return self._input(result) if slot is None else slot


_OUTERMOST = Recorder.observe.__code__
torch_tracing.never_compile_alone(Trace.call)

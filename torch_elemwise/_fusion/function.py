"""A fused function, and the three ways in which a call of it runs.

A function that is proved pure is traced once, and later calls replay that trace. Any other runs its
Python at each call, and the program is looked up by what it recorded. Under torch.compile, Dynamo
runs the Python and makes the guards. With `fallback`, the second way is that of fallback.py, or
else the plain function.
"""

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, overload

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.overrides import handle_torch_function

from torch_elemwise._fusion import printing, tape, traits
from torch_elemwise._fusion.checkpoints import call_as_in_first_run
from torch_elemwise._fusion.compiled import call_under_dynamo
from torch_elemwise._fusion.fallback import (
    CALLS_DYNAMO,
    UNUSUAL_STATE,
    Fallback,
    Knowledge,
    cause_of,
)
from torch_elemwise._fusion.finish import abandon, finish
from torch_elemwise._fusion.labels import Label, printable
from torch_elemwise._fusion.links import TooManyLinks
from torch_elemwise._fusion.modules import with_fused_forward
from torch_elemwise._fusion.purity import prove
from torch_elemwise._fusion.refusals import TooLong
from torch_elemwise._fusion.replay import Replay
from torch_elemwise._fusion.symbols import NotRepeatable, Numbers
from torch_elemwise._fusion.tape_cache import TapeCache
from torch_elemwise._fusion.trace import Trace
from torch_elemwise._fusion.trials import Trial, outputs_of
from torch_elemwise._ops.dispatch import recording
from torch_elemwise._runtime import torch_tracing
from torch_elemwise._runtime.extension import _C
from torch_elemwise._spellings.speller import UnknownDType

MAX_KEYS = 256
# A function that reads shapes takes one replay for each case, such as a batch or a length of 1.
_REPLAYS_FOR_A_KEY = 16
# Where replays keep missing, as they do if a captured number changes, few calls try for another.
_CALLS_BETWEEN_PROOFS = 64
_LONGEST_PAUSE = 4096
_OPS_FOR_A_VIEW = 4
_OMITTED: Any = object()
_is_profiled, _kind_of_call = _C.is_profiled, _C.kind_of_call
_call_by_replay, _note, _fusion = _C.call_by_replay, _C.note, _C.fusion
_is_under_fx, _is_under_jit = torch_tracing.is_under_fx, torch_tracing.is_under_jit
_Given = tuple[Any, ...]
_Function = TypeVar("_Function", bound=Callable[..., Any])

# A profile gives these as reasons.
_UNREPEATABLE = "it returns other things than tensors, or reads something that a replay cannot"
_NO_GAIN = "a replay of it would not be faster"
_CHANGES = "something that it reads keeps changing, so its replays do not fit"
_FAILED_REPLAY = "its replay has raised an error"
_TOO_MANY_LINKS = "too many of its results that need gradients feed each other"
_PAUSED = "fusing it would not pay at these sizes"
_UNDER_FX = "torch.fx is tracing it"


class _Calls:
    """The calls whose arguments have one key: the same dtypes, ranks, devices, flags and types."""

    def __init__(self) -> None:
        self.replays: tuple[Replay, ...] = ()
        self.reason = _CHANGES  # for which a call has no replay
        self._misses = 1

    def counts_miss(self) -> bool:
        """Counts a call that had no replay, and says whether to try for another."""
        self._misses += 1
        return self._misses <= _REPLAYS_FOR_A_KEY or self._misses % _CALLS_BETWEEN_PROOFS == 0


class FusedFunction:
    """A function that runs as one pass over its tensors."""

    __wrapped__: Callable[..., Any]
    _has_fallback = False
    _replay_errors: Any = RuntimeError, TooManyLinks  # a replay that raises has written nothing

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self.__name__ = getattr(function, "__name__", type(function).__name__)
        self._calls: dict[Any, _Calls] = {}
        self._cache: Any = None
        self._label: Any = None
        if not is_dynamo_compiling():
            self._prepare()

        # torch.export and torch.compile expect a method to be made of a real function.
        def method(*args: Any, **kwargs: Any) -> Any:
            return self(*args, **kwargs)

        self._method = functools.update_wrapper(method, function, updated=())

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        function = self.__wrapped__
        if is_dynamo_compiling():
            if _fusion.is_disabled:
                return function(*args, **kwargs)
            return call_under_dynamo(function, args, kwargs)
        # Inside another fused function, it joins that one's program.
        if recording.trace is not None or _fusion.is_disabled or _is_under_jit():
            return function(*args, **kwargs)
        label = self._label or self._prepare()
        return _call_by_replay(self, label, self._calls, function, args, kwargs)

    def _call_each(self, rows: Sequence[_Given]) -> None:
        """Does what `self(*row)` does for each row in turn, and drops the results.

        Where the function only writes to its arguments, the passes of independent rows run
        together; see csrc/python/call_each.cpp.
        """
        is_traced = is_dynamo_compiling() or recording.trace is not None
        if is_traced or _fusion.is_disabled or self._has_fallback:
            for row in rows:
                self(*row)
        else:
            _C.call_each(self, self._label or self._prepare(), self.__wrapped__, tuple(rows))

    def _under_hooks(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Takes a call under hooks for saved tensors, which may be those of a checkpoint."""
        function = self.__wrapped__
        call = functools.partial(_call_by_replay, self, None, self._calls, function)
        return call_as_in_first_run(function, call, args, kwargs)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        if instance is None:
            return self
        # Dynamo in torch 2.11 cannot bind a method.
        if is_dynamo_compiling():
            return functools.partial(self, instance)
        return self._method.__get__(instance)

    def __repr__(self) -> str:
        programs = "\n\n".join(printing.shown(self._cache.texts() if self._cache else ()))
        return f"te.fuse({self.__name__}):\n{programs or '(the first call will trace it)'}"

    def __reduce__(self) -> str | tuple[Any, ...]:
        # As a decorator, it has taken the function's place under that name.
        name = getattr(self, "__qualname__", "")
        found: object = sys.modules.get(self.__module__)
        for part in name.split("."):
            found = getattr(found, part, None)
        return name if found is self else (self._maker(), (self.__wrapped__,))

    def _maker(self) -> Callable[..., Any]:
        return fuse

    def _prepare(self) -> Label:
        """Makes what Dynamo cannot, for a function that was fused while it traced."""
        self._cache, self._label = TapeCache(), Label(self.__wrapped__)
        return self._label

    def _after_miss(self, key: Any, given: _Given, args: _Given, kwargs: Mapping[str, Any]) -> Any:
        """Makes a call that no replay fits. csrc/python/replays.cpp calls this and the next."""
        calls = self._calls.get(key)
        if (calls is None or calls.counts_miss()) and self._learns(key, given, list(kwargs)):
            return _call_by_replay(self, None, self._calls, self.__wrapped__, args, kwargs)
        self._note_python(key)
        return self._run(args, kwargs)

    def _after_failure(
        self, error: type, key: Any, given: _Given, args: _Given, kwargs: Mapping[str, Any]
    ) -> Any:
        """Makes a call whose replay has raised. The function's own run says where the fault is."""
        if error is TooManyLinks:
            return self._run_plain(_TOO_MANY_LINKS, args, kwargs)
        _note(self._label, "python", _FAILED_REPLAY)
        return self._run(args, kwargs)

    def _note_python(self, key: Any) -> None:
        _note(self._label, "python", calls.reason if (calls := self._calls.get(key)) else _CHANGES)

    def _run_plain(self, reason: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        _note(self._label, "unfused", reason)
        return self.__wrapped__(*args, **kwargs)

    def _is_worth_replaying(self, trace: Trace, outputs: Sequence[int]) -> bool:
        return bool(outputs) or trace.needs_shapes

    def _learns(self, key: Any, given: _Given, keywords: Sequence[str]) -> bool:
        """Tries to make a replay for this call, and says whether there now is one."""
        calls = self._calls.get(key)
        if calls is None:
            if len(self._calls) >= MAX_KEYS:
                self._calls = {}
            calls = self._calls[key] = _Calls()
        found = self._replay_for(given, keywords)
        if isinstance(found, str):
            calls.reason = printable(found)
            return False
        calls.replays, calls.reason = (found, *calls.replays[: _REPLAYS_FOR_A_KEY - 1]), _CHANGES
        _note(self._label, "traced", "")
        return True

    def _run(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if _is_under_fx():
            leaves, structure = torch_tracing.flatten((args, kwargs))
            if any(isinstance(leaf, torch.fx.Proxy) for leaf in leaves):
                return self._run_on_proxies(leaves, structure)
        trace = Trace(self._cache)
        try:
            outputs, pack = outputs_of(trace, trace.observe(self.__wrapped__, args, kwargs))
            results = finish(trace, outputs)
        except BaseException as error:
            abandon(trace)
            if trace.refused and trace.refused is not error and isinstance(error, Exception):
                raise trace.refused from None  # the function has caught it
            raise
        return pack(results)

    def _replay_for(self, given: _Given, keywords: Sequence[str]) -> Replay | str:
        """Gives a replay, or says why there is none.

        Tracing a proved function has no effects, so it may run once more, and fail unseen.
        """
        watches, reason = prove(given, keywords)
        found = None if reason else _C.read_watched(watches, given)
        if found is None:
            return reason or _CHANGES
        has_numbers = any(type(x) in (int, float) for x in given)
        was_parsed = False
        for kind in Numbers:
            if kind is Numbers.INDICES and was_parsed:
                continue
            trial = Trial(self._cache, found, kind)
            trace = trial.trace
            try:
                trial.run(given, keywords)
                if not trace.is_repeatable:
                    return _UNREPEATABLE
                is_worth_it = self._is_worth_replaying(trace, trial.outputs)
                return trial.replay(watches) if is_worth_it else _NO_GAIN
            except NotRepeatable:
                return _UNREPEATABLE
            except TooLong as error:
                if not self._has_fallback:
                    raise
                return cause_of(error)
            except Exception as error:
                reason = f"it cannot be fused as a whole: {cause_of(error)}"
                was_parsed = not isinstance(error, TypeError)
                if not (has_numbers or trace.reads_shapes):
                    break
        return reason

    def _run_on_proxies(self, leaves: Sequence[Any], structure: Any) -> Any:
        """torch.fx records the program, or else a call of this function."""
        trace, proxies = Trace(self._cache), [x for x in leaves if isinstance(x, torch.fx.Proxy)]
        given = [trace.stand_in_for(x) if isinstance(x, torch.fx.Proxy) else x for x in leaves]
        try:
            args, kwargs = torch_tracing.unflatten(given, structure)
            outputs, pack = outputs_of(trace, trace.observe(self.__wrapped__, args, kwargs))
            del given, args, kwargs, trace.given  # or their stand-ins would count as kept
            results = finish(trace, outputs)
        except UnknownDType:
            args, kwargs = torch_tracing.unflatten(leaves, structure)
            return handle_torch_function(self, proxies, *args, **kwargs)
        return pack([results[i] for i in range(len(outputs))])  # a proxy has no length


class _Pause:
    """Counts the calls in which something is not tried, which grow in number each time it fails."""

    def __init__(self) -> None:
        self.remaining = self._next = 0
        self.count = 0  # of the tries

    def after(self, has_worked: bool) -> None:
        """Starts the next pause. One failure may be that of a first call, and makes none."""
        self.count += 1
        self.remaining = 0 if has_worked else self._next
        self._next = 0 if has_worked else min(max(self._next, 1) * 16, _LONGEST_PAUSE)


class FunctionWithFallback(FusedFunction):
    """A function in which PyTorch runs whatever cannot be fused, or would not gain by it."""

    _has_fallback = True
    _replay_errors = Exception
    _knowledge: Any = None

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        # By the kind of a call, those of proving and of fusing.
        self._pauses: dict[int, tuple[_Pause, _Pause]] = {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        function = self.__wrapped__
        if is_dynamo_compiling() or recording.trace is not None or _fusion.is_disabled:
            return function(*args, **kwargs)
        label, reason = self._label or self._prepare(), UNUSUAL_STATE
        if (kind := _kind_of_call(args, kwargs)) is not None:
            _, fusing = self._pauses.get(kind) or self._new_pauses(kind)
            if fusing.remaining <= 0:
                return _call_by_replay(self, label, self._calls, function, args, kwargs)
            fusing.remaining -= 1
            reason = _PAUSED
        if _is_profiled():
            return _C.call_labelled(label, self._run_plain, reason, args, kwargs)
        return function(*args, **kwargs)

    def __repr__(self) -> str:
        knowledge = self._knowledge or Knowledge(self.__wrapped__)
        texts = printing.shown(
            [*(self._cache.texts() if self._cache else ()), *knowledge.cache.texts()]
        )
        if left := knowledge.left.replace("\t", ": ").splitlines():
            texts.append("\n  ".join(["left to PyTorch:", *left]))
        if any(fusing.remaining for _, fusing in list(self._pauses.values())):
            texts.append("Some calls run the plain function, since fusing would not pay.")
        empty = "(nothing was fused)" if self._pauses else "(the first call will trace it)"
        return f"te.fuse({self.__name__}, fallback=True):\n" + ("\n\n".join(texts) or empty)

    def _prepare(self) -> Label:
        self._knowledge = Knowledge(self.__wrapped__)
        return super()._prepare()

    def _after_failure(
        self, error: type, key: Any, given: _Given, args: _Given, kwargs: Mapping[str, Any]
    ) -> Any:
        if calls := self._calls.get(key):  # the function may yet work in another way
            calls.replays, calls.reason = (), _FAILED_REPLAY
        return self._after_miss(key, given, args, kwargs)

    def _after_miss(self, key: Any, given: _Given, args: _Given, kwargs: Mapping[str, Any]) -> Any:
        if _is_under_fx() or self._knowledge.calls_dynamo:
            return self._run_plain(_UNDER_FX if _is_under_fx() else CALLS_DYNAMO, args, kwargs)
        kind: Any = _kind_of_call(args, kwargs)
        proving, fusing = self._pauses.get(kind) or self._new_pauses(kind)
        if proving.remaining > 0:
            proving.remaining -= 1
        elif self._learns(key, given, list(kwargs)):
            # Replays that keep missing, as where a captured number changes, count as failures.
            proving.after(proving.count < _REPLAYS_FOR_A_KEY)
            proving.remaining += 1  # the call below must not try again
            return _call_by_replay(self, None, self._calls, self.__wrapped__, args, kwargs)
        else:
            proving.after(False)
        self._note_python(key)
        call = Fallback(self._knowledge)
        try:
            result = call.call(self.__wrapped__, args, kwargs)
        finally:
            _note(self._label, "left", self._knowledge.left)
        fusing.after(call.has_paid())
        return result

    def _maker(self) -> Callable[..., Any]:
        return _WITH_FALLBACK

    def _new_pauses(self, kind: int) -> tuple[_Pause, _Pause]:
        if len(self._pauses) >= MAX_KEYS:
            self._pauses = {}
        pauses = self._pauses[kind] = _Pause(), _Pause()
        return pauses

    def _is_worth_replaying(self, trace: Trace, outputs: Sequence[int]) -> bool:
        """Says whether a replay would be as fast as the plain function."""
        memories = tape.memories_of(trace.tape)
        if trace.ambient & _C.gradients_bit and any(x.requires_grad for x in trace.inputs.values()):
            # A write that autograd records costs two copies, and our node more than one of its own.
            written = {memories[i] for i, x in enumerate(trace.tape) if x.returns == "written"}
            ops = list(filter(tape.computes, trace.tape))
            is_lone = len(ops) == 1 and not traits.is_slow_in_pytorch(ops[0].function)
            if is_lone or not written.isdisjoint(trace.inputs):
                return False
        views = sum(not trace.tape[memories[slot]].name for slot in outputs)  # Python makes those
        return trace.node.op_count > _OPS_FOR_A_VIEW * views


# After a graph break, Dynamo would go on to compile the pieces of a trace.
torch_tracing.never_compile_alone(FusedFunction.__call__)
torch_tracing.never_compile_alone(FusedFunction._call_each)
torch_tracing.never_compile_alone(FunctionWithFallback.__call__)


@overload
def fuse(function: _Function, *, fallback: bool = False) -> _Function: ...


@overload
def fuse(*, fallback: bool = False) -> Callable[[_Function], _Function]: ...


def fuse(function: Any = _OMITTED, *, fallback: bool = False) -> Any:
    """Make a function's ops run together, in few passes over memory.

    The result does what ``function`` does, or raises an error that names the op which cannot be
    fused. Printing it shows its ops and passes. ``fuse`` also serves as a decorator, on methods
    too.

    :param function: A function, a method or a module. A module gives a module with the same
        parameters and hooks.
    :param fallback: If true, PyTorch runs each op that cannot be fused, and what lies between such
        ops is fused.
    """
    if not isinstance(fallback, bool):
        raise TypeError(f"te.fuse: fallback must be a bool, not {type(fallback).__name__}")
    maker = _WITH_FALLBACK if fallback else fuse
    if function is _OMITTED:
        return maker
    if not callable(function):
        raise TypeError(f"te.fuse takes a function, not {type(function).__name__}")
    if isinstance(function, nn.Module):
        return with_fused_forward(function, maker)
    return FunctionWithFallback(function) if fallback else FusedFunction(function)


_WITH_FALLBACK = functools.partial(fuse, fallback=True)

"""A fused function, and the three ways in which a call of it runs.

A function that is proved pure is traced once, and later calls replay that trace. Any other runs its
Python at each call, and the program is looked up by what it recorded. Under torch.compile, Dynamo
runs the Python and makes the guards.
"""

import functools
import operator
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.overrides import handle_torch_function

from torch_elemwise._fusion.compiled import call_under_dynamo
from torch_elemwise._fusion.finish import abandon, executable_for, finish
from torch_elemwise._fusion.modules import with_fused_forward
from torch_elemwise._fusion.purity import prove
from torch_elemwise._fusion.refusals import check_limit
from torch_elemwise._fusion.replay import Replay
from torch_elemwise._fusion.symbols import NotRepeatable, Values
from torch_elemwise._fusion.tape_cache import TapeCache
from torch_elemwise._fusion.trace import Trace
from torch_elemwise._ops.dispatch import recording
from torch_elemwise._runtime import torch_tracing
from torch_elemwise._runtime.extension import _C
from torch_elemwise._spellings.speller import UnknownDType

MAX_KEYS = 256
# A function that reads shapes takes one replay for each case, such as a batch or a length of 1.
_REPLAYS_FOR_A_KEY = 16
# Where replays keep missing, as they do if a captured number changes, few calls try for another.
_CALLS_BETWEEN_PROOFS = 64
_key_of, _read_watched = _C.key_of, _C.read_watched
_is_under_fx = torch_tracing.is_under_fx
_FIRST = operator.itemgetter(0)
_Function = TypeVar("_Function", bound=Callable[..., Any])


class _Calls:
    """The calls whose arguments have one key: the same dtypes, ranks, devices, flags and types."""

    def __init__(self) -> None:
        self.replays: tuple[Replay, ...] = ()
        self._misses = 1

    def counts_miss(self) -> bool:
        """Counts a call that had no replay, and says whether to try for another."""
        self._misses += 1
        return self._misses <= _REPLAYS_FOR_A_KEY or self._misses % _CALLS_BETWEEN_PROOFS == 0


def _packed(structure: Any, others: Mapping[int, Any], results: Sequence[Tensor]) -> Any:
    leaves = list(results)
    for position, value in others.items():
        leaves.insert(position, value)
    return torch_tracing.unflatten(leaves, structure)


def _nothing(results: Sequence[Tensor]) -> None:
    return None


def _outputs_of(trace: Trace, result: Any) -> tuple[tuple[int, ...], Callable[[Any], Any]]:
    """Gives the slots of the tensors in a result, and what makes it of the real ones."""
    if isinstance(result, Tensor):
        return (trace.slot_of(result),), _FIRST
    if result is None:
        return (), _nothing
    pack: Callable[[Any], Any] = type(result)
    if pack not in (tuple, list) or not all(isinstance(x, Tensor) for x in result):
        leaves, structure = torch_tracing.flatten(result)
        result = [x for x in leaves if isinstance(x, Tensor)]
        others = {i: x for i, x in enumerate(leaves) if not isinstance(x, Tensor)}
        pack = functools.partial(_packed, structure, others)
        trace.is_repeatable &= not others
    check_limit(len(result), _C.max_outputs, "outputs")
    return tuple(map(trace.slot_of, result)), pack


class FusedFunction:
    """A function that runs as one pass over its tensors."""

    __wrapped__: Callable[..., Any]

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self.__name__ = getattr(function, "__name__", type(function).__name__)
        self._calls: dict[Any, _Calls] = {}
        self._cache: Any = None if is_dynamo_compiling() else TapeCache()

        # torch.export and torch.compile expect a method to be made of a real function.
        def method(*args: Any, **kwargs: Any) -> Any:
            return self(*args, **kwargs)

        self._method = functools.update_wrapper(method, function, updated=())

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return call_under_dynamo(self.__wrapped__, args, kwargs)
        if recording.trace is not None:
            return self.__wrapped__(*args, **kwargs)  # it joins the caller's program
        key: Any
        if kwargs:
            given = (*args, *kwargs.values(), self.__wrapped__)
            key = (_key_of(given), *kwargs)
        else:
            key = _key_of(given := args + (self.__wrapped__,))  # noqa: RUF005  (faster)
        calls = self._calls.get(key)
        for replay in calls.replays if calls else ():
            if (inputs := replay.inputs(given)) is not None:
                try:
                    return replay.pack(replay.run(inputs, replay.text))
                except RuntimeError:
                    break  # the function's own run says where the fault lies
        else:
            if (calls is None or calls.counts_miss()) and self._learns(key, given, list(kwargs)):
                return self(*args, **kwargs)
        return self._run(args, kwargs)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        if instance is None:
            return self
        # Dynamo in torch 2.11 cannot bind a method.
        if is_dynamo_compiling():
            return functools.partial(self, instance)
        return self._method.__get__(instance)

    def __repr__(self) -> str:
        programs = "\n\n".join(self._cache.texts() if self._cache else ())
        return f"te.fuse({self.__name__}):\n{programs or '(the first call will trace it)'}"

    def __reduce__(self) -> str | tuple[Any, ...]:
        # As a decorator, it has taken the function's place under that name.
        name = getattr(self, "__qualname__", "")
        found: object = sys.modules.get(self.__module__)
        for part in name.split("."):
            found = getattr(found, part, None)
        return name if found is self else (fuse, (self.__wrapped__,))

    def _learns(self, key: Any, given: tuple[Any, ...], keywords: Sequence[str]) -> bool:
        """Tries to make a replay for this call, and says whether there now is one."""
        self._cache = self._cache or TapeCache()
        calls = self._calls.get(key)
        if calls is None:
            if len(self._calls) >= MAX_KEYS:
                self._calls = {}
            calls = self._calls[key] = _Calls()
        if replay := self._replay_for(given, keywords):
            calls.replays = (replay, *calls.replays[: _REPLAYS_FOR_A_KEY - 1])
        return replay is not None

    def _run(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if _is_under_fx():
            leaves, structure = torch_tracing.flatten((args, kwargs))
            if any(isinstance(leaf, torch.fx.Proxy) for leaf in leaves):
                return self._run_on_proxies(leaves, structure)
        trace = Trace(self._cache)
        try:
            outputs, pack = _outputs_of(trace, trace.record(self.__wrapped__, args, kwargs))
            results = finish(trace, outputs)
        except BaseException as error:
            abandon(trace)
            if trace.refused and trace.refused is not error and isinstance(error, Exception):
                raise trace.refused from None  # the function has caught it
            raise
        return pack(results)

    def _replay_for(self, given: tuple[Any, ...], keywords: Sequence[str]) -> Replay | None:
        """Tracing a proved function has no effects, so it may run once more, and fail unseen."""
        watches = prove(given, keywords)
        found = None if watches is None else _read_watched(watches, None, None, given)
        if watches is None or found is None:
            return None
        numbers = [i for i, x in enumerate(given) if type(x) in (int, float)]
        count = len(given) - 1 - len(keywords)
        # PyTorch does not take a symbol for every number. Then the numbers choose the replay.
        for is_symbolic in (True, False):
            trace, arguments = Trace(self._cache), list(given[:-1])
            trace.make_trial(values := Values(found, is_symbolic))
            for i in numbers:
                arguments[i] = values.argument(i)
            try:
                named = dict(zip(keywords, arguments[count:], strict=True))
                result = trace.record(self.__wrapped__, arguments[:count], named)
                outputs, pack = _outputs_of(trace, result)
                has_work = bool(outputs) or trace.needs_shapes
                if not (has_work and trace.is_repeatable):
                    return None
                return Replay(watches, values, trace, executable_for(trace, outputs), pack)
            except NotRepeatable:
                return None
            except Exception:
                if not (numbers or trace.reads_shapes):
                    break
        return None

    def _run_on_proxies(self, leaves: Sequence[Any], structure: Any) -> Any:
        """torch.fx records the program, or else a call of this function."""
        trace, proxies = Trace(self._cache), [x for x in leaves if isinstance(x, torch.fx.Proxy)]
        given = [trace.stand_in_for(x) if isinstance(x, torch.fx.Proxy) else x for x in leaves]
        try:
            args, kwargs = torch_tracing.unflatten(given, structure)
            outputs, pack = _outputs_of(trace, trace.record(self.__wrapped__, args, kwargs))
            del given, args, kwargs, trace.given  # or their stand-ins would count as kept
            results = finish(trace, outputs)
        except UnknownDType:
            args, kwargs = torch_tracing.unflatten(leaves, structure)
            return handle_torch_function(self, proxies, *args, **kwargs)
        return pack([results[i] for i in range(len(outputs))])  # a proxy has no length


# After a graph break, Dynamo would go on to compile the pieces of a trace.
torch_tracing.never_compile_alone(FusedFunction.__call__)


def fuse(function: _Function) -> _Function:
    """Make elementwise ops, views and writes run in one pass, with no intermediate tensors.

    The result does what ``function`` does, or raises an error that names the op which cannot be
    fused. ``function`` may use operators, our ops, and PyTorch's matching functions and methods.
    Printing the result shows the program. ``fuse`` also serves as a decorator, on methods too. A
    module gives a module with the same parameters and hooks.
    """
    if not callable(function):
        raise TypeError(f"te.fuse takes a function, not {type(function).__name__}")
    if isinstance(function, nn.Module):
        return cast(_Function, with_fused_forward(function, fuse))
    return cast(_Function, FusedFunction(function))

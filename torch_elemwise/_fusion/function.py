"""te.fuse, and the cache of traces behind it."""

import functools
import sys
import threading
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import handle_torch_function

from torch_elemwise._fusion.captures import fingerprint, read_places, survey
from torch_elemwise._fusion.recording import Recording, Replay
from torch_elemwise._fusion.trace import Trace, UnknownDType
from torch_elemwise._fusion.traced import Traced
from torch_elemwise._ir.program import kind_of
from torch_elemwise._ops.dispatch import as_number, is_number

# A method has a trace for each instance, so this leaves room for every layer of a deep model.
MAX_TRACES = 256
_lock = threading.Lock()
_Function = TypeVar("_Function", bound=Callable[..., Any])


def _map_leaves(value: Any, function: Callable[[Any], Any]) -> Any:
    if isinstance(value, (tuple, list)):
        items = [_map_leaves(item, function) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, dict):
        return {key: _map_leaves(item, function) for key, item in value.items()}
    return function(value)


def _is_traced(value: Any) -> bool:
    return isinstance(value, (Tensor, torch.fx.Proxy)) or is_number(value)


def _plain(value: Any) -> Any:
    return as_number("fuse", "an argument", value) if is_number(value) else value


def _flat_signature(args: Sequence[Any]) -> tuple[object, ...]:
    return tuple([x.dtype if isinstance(x, Tensor) else type(x) for x in args])


def _signature(value: Any, traced: list[Any], roots: list[Any]) -> object:
    """What a trace depends on in an argument. Its leaves are appended to `traced` or `roots`."""
    if isinstance(value, Tensor):
        traced.append(value)
        return value.dtype
    if isinstance(value, (tuple, list)):
        return (type(value), *[_signature(item, traced, roots) for item in value])
    if isinstance(value, dict):
        return (dict, *[(key, _signature(item, traced, roots)) for key, item in value.items()])
    if _is_traced(value):
        traced.append(_plain(value))
        return type(value) if isinstance(value, torch.fx.Proxy) else kind_of(traced[-1])
    roots.append(value)
    if isinstance(value, (str, torch.dtype, type(None))):
        return (value,)
    if isinstance(value, Traced):
        return None
    if not isinstance(value, Hashable) or not hasattr(value, "__weakref__"):
        return (type(value), id(value))  # the survey watches what the function reads of it
    return weakref.ref(value)


class FusedFunction:
    """A function that runs as one pass over its tensors."""

    __wrapped__: Callable[..., Any]

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self.__name__ = getattr(function, "__name__", type(function).__name__)
        self._replays: dict[object, Replay] = {}

        # torch.export and torch.compile expect a method to be made of a real function.
        def method(*args: Any, **kwargs: Any) -> Any:
            return self(*args, **kwargs)

        self._method = functools.update_wrapper(method, function, updated=())

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return self._call_under_dynamo(args, kwargs)
        if not kwargs:
            # Only calls on nothing but tensors and Python numbers are stored under such a key.
            replay = self._replays.get(_flat_signature(args))
            if replay is not None and (sources := replay.sources(args, ())) is not None:
                return replay.recording.run(sources)
        return self._call_on_anything(args, kwargs)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        if instance is None:
            return self
        # Dynamo in torch 2.11 cannot bind a method.
        return (
            functools.partial(self, instance)
            if is_dynamo_compiling()
            else self._method.__get__(instance)
        )

    def __repr__(self) -> str:
        texts = dict.fromkeys(replay.recording.text for replay in list(self._replays.values()))
        programs = "\n\n".join(texts) or "(the first call will trace it)"
        return f"te.fuse({self.__name__}):\n{programs}"

    def __reduce__(self) -> str | tuple[Any, ...]:
        # As a decorator, it has taken the function's place under that name.
        name = getattr(self, "__qualname__", "")
        found: object = sys.modules.get(self.__module__)
        for part in name.split("."):
            found = getattr(found, part, None)
        return name if found is self else (fuse, (self.__wrapped__,))

    def _trace(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Trace, Recording, list[Any]]:
        trace = Trace()
        args, kwargs = _map_leaves(
            (args, kwargs), lambda x: trace.argument(_plain(x)) if _is_traced(x) else x
        )
        arguments = list(trace.values.values())
        with trace:
            result = self.__wrapped__(*args, **kwargs)
        recording = Recording(trace, len(arguments), result)
        captured = [trace.values[name] for name in trace.captured]
        return trace, recording, recording.sources([*arguments, *captured])

    def _call_under_dynamo(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        # Dynamo follows the trace itself, and so guards on all that the function reads.
        leaves: list[Any] = []
        _map_leaves((args, kwargs), leaves.append)
        if any(isinstance(leaf, Traced) for leaf in leaves):
            return self.__wrapped__(*args, **kwargs)
        _, recording, sources = self._trace(args, kwargs)
        return recording.run(sources)

    def _call_on_anything(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        traced: list[Any] = []
        roots: list[Any] = []
        key = _signature((args, kwargs), traced, roots)
        if any(isinstance(root, Traced) for root in roots):
            return self.__wrapped__(*args, **kwargs)  # it joins the caller's program
        if not kwargs and all(isinstance(x, Tensor) or type(x) in (bool, int, float) for x in args):
            key = _flat_signature(args)
        replay = self._replays.get(key)
        if replay is not None and (sources := replay.sources(traced, roots)) is not None:
            return replay.recording.run(sources)

        places = survey(self.__wrapped__, roots)
        before = list(map(fingerprint, read_places(places, roots)))
        try:
            trace, recording, sources = self._trace(args, kwargs)
        except UnknownDType:
            return handle_torch_function(self, traced, *args, **kwargs)
        replay = Replay(recording, trace, sources, places, before, roots)
        if replay.is_reusable:
            with _lock:
                if key not in self._replays and len(self._replays) == MAX_TRACES:
                    del self._replays[next(iter(self._replays))]
                self._replays[key] = replay
        return recording.run(sources)


def fuse(function: _Function) -> _Function:
    """Make a chain of elementwise ops run in one pass, with no intermediate tensors.

    ``function`` takes tensors and numbers, and returns a tensor or a tuple of them. It may use
    operators, our ops, and PyTorch's matching functions and methods. It is traced once for each
    signature of dtypes; tensors that it captures are read afresh at each call. Printing the result
    shows the program. ``fuse`` also serves as a decorator, on methods too.
    """
    if not callable(function):
        raise TypeError(f"te.fuse takes a function, not {type(function).__name__}")
    return cast(_Function, FusedFunction(function))

"""Chooses how each call in an accelerated model runs. csrc/python/accelerate.cpp then runs it so.

A *case* is the calls of a function that pass the watches of one proof. Within it, a *route* says
what to do with those that pass some guards on sizes. A pure function that gains is replayed. Any
other runs its Python, and what that calls is routed in turn.

Cases and routes are only ever added at the end, so a call that has been seen takes the same route.
"""

import threading
from collections import Counter
from collections.abc import Sequence
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from torch import nn

from torch_elemwise._accelerate.call_sites import routed_code
from torch_elemwise._accelerate.copies import arguments_to_copy
from torch_elemwise._accelerate.gain import gains, why_unfit
from torch_elemwise._fusion.checkpoints import CANNOT_REPEAT, as_in_first_run, may_save
from torch_elemwise._fusion.labels import Label, printable
from torch_elemwise._fusion.purity import Watch, prove
from torch_elemwise._fusion.refusals import TooLong
from torch_elemwise._fusion.replay import InputReader, Replay
from torch_elemwise._fusion.symbols import Numbers
from torch_elemwise._fusion.tape import Entry
from torch_elemwise._fusion.tape_cache import Prefix, TapeCache
from torch_elemwise._fusion.trials import Trial
from torch_elemwise._runtime import torch_tracing
from torch_elemwise._runtime.extension import _C

# A longer function takes long to plan, and its parts gain nearly as much one by one.
_MOST_STEPS, _MOST_ENTRIES = 2500, 128
# These bound the time and the memory that a model spends on calls which are never alike.
_KEYS_FOR_A_CODE, _CASES_FOR_A_KEY, _ROUTES_FOR_A_CASE, _MOST_ROUTES = 128, 64, 32, 4096

# The id of a function's code, the key of the arguments, and their keywords.
Key = tuple[int, tuple[Any, ...], tuple[str, ...] | None]


class Route(NamedTuple):
    """How some calls run. The extension reads the fields by position."""

    inputs: InputReader | None  # it reads the watched values; None takes every call
    label: Label | None  # None leaves the call out of a profile
    reason: str = ""  # why it is not fused
    code: CodeType | None = None  # to run in the place of the function's own
    replay: Replay | None = None


class Case(NamedTuple):
    """The extension reads the first two fields by position."""

    watches: tuple[Watch, ...]
    routes: list[Route]
    code: Any  # it keeps the id in the key from being used again


# With the inputs of its replay. None stands for the function's own code.
Found = tuple[Case, Route, Any] | None


class _ShortTapes(TapeCache):
    """A cache that ends a trial as soon as its tape is too long."""

    def add(
        self, parent: Prefix | None, key: Any, entry: Entry, length: int = 0, *flags: bool
    ) -> Prefix:
        if length >= _MOST_ENTRIES:
            raise TooLong("it is too long to be fused whole")
        return super().add(parent, key, entry, length, *flags)


def _plain(
    inputs: InputReader | None, reason: str, given: Sequence[Any], has_parts: bool = True
) -> Route:
    """Makes a route that runs the function's Python, which without `has_parts` is a single op."""
    module, function, code = given[0], given[-1], None
    if isinstance(module, nn.Module) and isinstance(function, FunctionType):
        code = routed_code(function, module, has_parts)
    # A profile leaves out a decorator and the running of hooks, and lists what they call.
    is_wrapper = hasattr(function, "__wrapped__") or function is torch_tracing.MODULE_CALL_IMPL
    return Route(inputs, None if is_wrapper and code else Label(function), printable(reason), code)


def _after(trial: Trial, given: Sequence[Any]) -> Route:
    """Makes the route for a call whose trial has ended."""
    has_parts = trial.trace.node.op_count > 1
    if reason := why_unfit(trial):
        return _plain(None, reason, given, has_parts)
    if trial.values.twins():  # a checkpoint may hand its second run two tensors in their place
        return _plain(trial.conditions(), "it reaches one tensor in two ways", given, has_parts)
    trial.trace.copied_inputs |= arguments_to_copy(trial.trace, given)
    if not gains(trial):
        return _plain(trial.conditions(), "it would not gain at these sizes", given, has_parts)
    replay = trial.replay(())
    return Route(replay.inputs, Label(given[-1]), "", None, replay)


def _traced(cache: TapeCache, watched: Any, given: Sequence[Any], keywords: Sequence[str]) -> Route:
    """Makes the route for a call that is proved pure."""
    for kind in (Numbers.SYMBOLS, Numbers.INDICES):
        trial = Trial(cache, watched, kind)
        try:
            trial.run(given, keywords)
            return _after(trial, given)
        except TooLong as error:  # a route for each length of a loop would take long to find
            return _plain(None, str(error), given)
        except Exception as error:  # if the call is wrong, PyTorch is about to say so
            reason = str(error).partition("\n")[0].removeprefix("te.fuse").strip(":. ")
            if not isinstance(error, TypeError):
                break
    return _plain(trial.conditions(), reason, given)


class Router:
    """The cases and the routes of one model. A copy starts with none."""

    def __init__(self) -> None:
        self.cases: dict[Key, list[Case]] = {}
        self._caches: dict[int, TapeCache] = {}  # by the id of a code; its cases share plans
        self._keys = Counter[int]()  # by the id of a code
        self._count, self._lock = 0, threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Router, ()

    def add_route(self, key: Key, given: tuple[Any, ...]) -> None:
        """Adds one for a call that has none. `given` has its arguments and then its function."""
        is_new = key not in self.cases
        if self._count >= _MOST_ROUTES or (is_new and self._keys[key[0]] >= _KEYS_FOR_A_CODE):
            return
        with self._lock:
            self._count += 1
            self._keys[key[0]] += is_new
            case = self._case_of(key, given)
            if case.routes and case.routes[-1].inputs is None:
                return
            if len(case.routes) >= _ROUTES_FOR_A_CASE:
                case.routes.append(_plain(None, "its calls are too unlike each other", given))
            elif (watched := _C.read_watched(case.watches, given)) is not None:
                cache = self._caches.setdefault(key[0], _ShortTapes())
                case.routes.append(_traced(cache, watched, given, key[2] or ()))

    def route_under_hooks(self, key: Key, given: tuple[Any, ...], own: Found) -> Found:
        """Gives the route that a call takes under hooks for saved tensors, in the place of its own.

        A checkpoint's second run takes the routes of its first, even if a hook has gone since.
        """
        # A module that is made for one call, as a loss may be, is another object in the second run.
        lasts = isinstance(given[0], nn.Module) and torch_tracing.OWN_CALL in vars(given[0])
        callee = key[0], id(given[0]) if lasts else None
        saves = own is not None and own[1].replay is not None and may_save(own[2])
        first = as_in_first_run(callee, given, own and own[:2], saves)
        if first is None:
            return None
        case, route = first
        if own and own[1] is route:
            return own
        if route.replay is None:
            return case, route, None
        watched = _C.read_watched(case.watches, given)
        if watched is None or (inputs := route.inputs(watched)) is None:
            raise RuntimeError(CANNOT_REPEAT)
        return case, route, inputs

    def stop_replaying(self, case: Case, failed: Route, given: tuple[Any, ...]) -> None:
        """Leaves a route's calls to PyTorch, which has run one that the replay could not."""
        plain = _plain(failed.inputs, "its fused form has raised an error", given)
        with self._lock:
            case.routes[:] = [plain if x is failed else x for x in case.routes]

    def _case_of(self, key: Key, given: tuple[Any, ...]) -> Case:
        """Finds or adds the case of a call. One that cannot be fused has its only route."""

        def fits(watches: tuple[Watch, ...]) -> bool:
            return _C.read_watched(watches, given) is not None

        cases = self.cases.setdefault(key, [])
        if found := next((x for x in cases if fits(x.watches)), None):
            return found
        watches, doubt = prove(given, key[2] or (), _MOST_STEPS)
        if len(cases) >= _CASES_FOR_A_KEY or not fits(watches):
            watches, doubt = (), "what it reads keeps changing"
        routes = [_plain(None, doubt, given)] if doubt else []
        cases.append(Case(watches, routes, getattr(given[-1], "__code__", given[-1])))
        return cases[-1]

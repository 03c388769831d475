"""A fused function under torch.compile. Dynamo follows this code, so it keeps to plain Python.

Each op runs as it would unfused, which gives Dynamo the aliases, the metadata and the side effects.
The fused program then takes the place of the results, and the unfused ops are removed.
"""

import functools
import inspect
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torch_elemwise._fusion import dynamo_graph, tape
from torch_elemwise._fusion.autocasts import current_autocast
from torch_elemwise._fusion.checks import check_subclass
from torch_elemwise._fusion.executable import Source, make_executable
from torch_elemwise._fusion.follower import planned
from torch_elemwise._fusion.number_checks import check_numbers
from torch_elemwise._fusion.out_arguments import with_out
from torch_elemwise._fusion.rewrites import REWRITES
from torch_elemwise._fusion.tape import Entry, slots_in
from torch_elemwise._ir.table import DTYPES
from torch_elemwise._ops.dispatch import SYMBOLIC_NUMBERS, call_fused
from torch_elemwise._runtime import torch_private, torch_tracing
from torch_elemwise._spellings.pointwise import is_widened_by_autocast

# Raising makes Dynamo give the call up. It then runs uncompiled, which says what was wrong.
_REFUSED = (
    "te.fuse cannot fuse this function. Call it outside torch.compile to see the cause. If it "
    "works there, it has an op that Dynamo does not show, such as x[index] = value. With "
    "fallback=True, te.fuse leaves a function to the compiler."
)
_NOTHING = "nothing"  # in place of the text, for a function with no result and no write
_FORMS = (str, bool, type(None), torch.dtype, torch.device, torch.memory_format)
_constant = torch_tracing.constant_under_dynamo


_MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq", "ne": "ne"}


@_constant
def _is_operator(function: Any) -> bool:
    """Strict export shows `a * b` as operator.mul, and not as the method that Python would call."""
    return function is getattr(operator, getattr(function, "__name__", ""), None)


@_constant
def _name_of(function: Any, is_reflected: bool) -> str:
    if _is_operator(function):
        name = function.__name__.rstrip("_")
        if is_reflected:
            name = _MIRRORED.get(name, "r" + name.removeprefix("i"))
        function = getattr(Tensor, f"__{name}__", None)
    name = tape.name_of(function)
    return "metadata" if name in tape.METADATA else name


@_constant
def _is_refused_by_planning(name: str, references: tuple[Any, ...], forms: tuple[Any, ...]) -> bool:
    """Says whether an index or a count cannot be fused, which would show too late for Dynamo.

    `forms` has the dtype and the rank of each tensor in it.
    """
    if name == "repeat_interleave":
        return bool(forms)
    if name != "__getitem__":
        return False
    is_tuple = not isinstance(references[1], int) and references[1][0] == "tuple"
    others = [
        x for x in (references[1][1] if is_tuple else references[1:]) if not isinstance(x, int)
    ]
    return (
        any(x[0] in ("list", "tuple") or slots_in([x]) for x in others)
        or any(dtype not in (torch.int32, torch.int64) for dtype, _ in forms)
        or sum(rank != 0 for _, rank in forms) > 1
    )


@_constant
def _slots_in(references: tuple[Any, ...]) -> tuple[int, ...]:
    return tuple(slots_in(references))


@_constant
def _is_rewritten(name: str) -> bool:
    return name in REWRITES


@_constant
def _is_view_in_place(name: str) -> bool:
    return name in tape.IN_PLACE_VIEWS


@_constant
def _effect_of(name: str, keywords: str, gives_operand: bool) -> str:
    return tape.effect_of(name, keywords.split(), gives_operand)


@_constant
def _is_supported(kind: type, dtype: torch.dtype) -> bool:
    try:
        check_subclass(kind)
    except NotImplementedError:
        return False
    return dtype in DTYPES


@functools.cache
def _known_functions() -> list[Any]:
    holders = (torch, F, torch.linalg, torch.special, torch_private.builtins_of_functional)
    found = (x for holder in holders for x in vars(holder).values() if inspect.isroutine(x))
    return [x for x in found if tape.name_of(x) and tape.name_of(x) not in tape.METADATA]


@_constant
def _show_hidden_functions(is_shown: bool) -> None:
    torch_tracing.show_to_modes_under_dynamo(_known_functions(), is_shown)


@_constant
def _plan(
    rows: Sequence[Any], outputs: Sequence[int], numbers: Sequence[Any], varying: Sequence[int]
) -> tuple[str, bool, tuple[tuple[Any, ...], ...]]:
    """Gives a text, whether it names a planned function, and the sources. No text is a refusal."""
    entries: list[Entry] = []
    needs_shapes, groups = False, [[i] for i in varying]
    for entry in (Entry(*row) for row in rows):
        needs_shapes = needs_shapes or tape.needs_shapes(entries, entry)
        is_widened = entry.is_widened and is_widened_by_autocast(entry.name, "cuda")
        entries.append(entry._replace(is_widened=is_widened))
    try:
        check_numbers(entries, numbers, varying)
    except Exception:  # the uncompiled call raises it again
        return "", False, ()
    try:
        if not (needs_shapes or tape.has_aliases(entries, outputs)):
            if not outputs:
                return _NOTHING, False, ()
            if found := make_executable(entries, outputs, numbers, groups, follows_strides=True):
                return found.text, False, tuple(map(tuple, found.sources))
        found = planned(entries, outputs, numbers, groups)
    except (NotImplementedError, ValueError):
        return "", False, ()
    name = dynamo_graph.register(found, entries, outputs, numbers, groups)
    return name, True, tuple(map(tuple, found.sources))


class _Trace(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.rows: list[tuple[Any, ...]] = []  # the first fields of an Entry
        self.tensors: list[Tensor] = []  # by slot
        self.has_written = False
        self.numbers: list[Any] = []
        self.examples: list[Any] = []  # the numbers, with one of its type for each that varies
        self.varying: list[int] = []
        self.is_refused = False
        self.call = dynamo_graph.begin_call()
        self.records_gradients = torch.is_grad_enabled()

    def refuse(self, func: Any = None, cause: str = "") -> NoReturn:
        self.is_refused = True
        raise NotImplementedError(_REFUSED)

    def apply(self, func: Any, *args: Any, **kwargs: Any) -> Any:
        return self.__torch_function__(func, (), args, kwargs)

    def enter(self, function: Any, args: Any, kwargs: Any) -> Any:
        torch_tracing.harmlessly(self.__enter__)
        try:
            return function(*args, **kwargs)
        finally:
            torch_tracing.harmlessly(self.__exit__, None, None, None)

    def make(self, func: Any, *args: Any, **kwargs: Any) -> Any:
        if dynamo_graph.has_hidden_ops(self.has_written):
            self.refuse()
        result = func(*args, **kwargs)
        dynamo_graph.claim_new_nodes(0)
        return result

    def example(self, value: Any, name: str = "empty") -> Any:
        """Gives a tensor with a value's metadata, which keeps no unfused op in the graph."""
        if name != "empty":
            return value
        options = {"dtype": value.dtype, "device": value.device}
        return torch.empty_strided(value.shape, value.stride(), **options)

    def shape_of(self, value: Any) -> Any:
        return value.shape

    def resize(self, func: Any, target: Any, model: Any) -> NoReturn:
        self.refuse()

    def argument_in(self, result: Any) -> Tensor | None:
        """The input that a result is, if any."""
        for slot, row in enumerate(self.rows):
            if not row[0] and self.tensors[slot] is result:
                return self.tensors[slot]
        return None

    def reference(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            for slot in range(len(self.tensors) - 1, -1, -1):
                if self.tensors[slot] is value:
                    return slot
            if not _is_supported(type(value), value.dtype):
                self.refuse()
            self.tensors.append(value)
            self.rows.append(("", (), (), value.dtype, value.dim(), value.device))
            return len(self.tensors) - 1
        if isinstance(value, (list, tuple)):
            kind = "list" if isinstance(value, list) else "tuple"
            return (kind, tuple([self.reference(item) for item in value]))
        if isinstance(value, slice):
            return (
                "slice",
                tuple([self.reference(x) for x in (value.start, value.stop, value.step)]),
            )
        varies = isinstance(value, SYMBOLIC_NUMBERS) or torch_tracing.varies_under_dynamo(value)
        if not varies and (value is ... or isinstance(value, _FORMS)):
            return ("is", value)
        if not varies and not isinstance(value, (int, float)):
            self.refuse()
        example = value
        if varies:
            self.varying.append(len(self.numbers))
            example = True if isinstance(value, bool) else 2 if isinstance(value, int) else 2.0
        self.numbers.append(value)
        self.examples.append(example)
        return ("number", len(self.numbers) - 1)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_reflected = _is_operator(func) and not isinstance(args[0], Tensor)
        name = _name_of(func, is_reflected)
        if name == "metadata":
            return func(*args, **kwargs)
        if not name or tape.is_made_by_pytorch(name, args, kwargs):
            if tape.has_tensors((*args, *kwargs.values())):
                self.refuse()
            return self.make(func, *args, **kwargs)
        if kwargs.get("out") is not None:
            return with_out(self, func, args, kwargs, False)
        is_view_in_place = _is_view_in_place(name)
        if is_view_in_place and not self.rows[self.reference(args[0])][0]:
            self.refuse()  # the program would read the input with its new shape
        if _is_rewritten(name):
            rewritten = REWRITES[name](self, func, *args, **kwargs)
            if rewritten is not NotImplemented:
                return rewritten
        operands = args[::-1] if is_reflected else args
        references = tuple([self.reference(x) for x in operands])
        named = [
            (key, ("is", x) if key in tape.OPTIONS else self.reference(x))
            for key, x in kwargs.items()
            if key != "device" and (key != "out" or x is not None)
        ]
        first = operands[0] if args else kwargs.get("input")
        if dynamo_graph.has_hidden_ops(self.has_written):
            self.refuse()
        result = func(*args, **kwargs)
        dynamo_graph.claim_new_nodes(self.call)
        if is_view_in_place:
            name, func = name[:-1], getattr(Tensor, name[:-1])
        is_detached = self.records_gradients and not torch.is_grad_enabled()
        is_enabled = torch.is_grad_enabled() and not self.records_gradients
        results = result if isinstance(result, (list, tuple)) else [result]
        for output, value in enumerate(results):
            if not isinstance(value, Tensor):
                self.refuse()
            returns = _effect_of(name, " ".join(kwargs), value is first)
            may_be_known = returns == "shared" and not is_view_in_place
            if may_be_known and any([value is x for x in self.tensors]):  # noqa: C419
                if name != "to":
                    continue  # it is that tensor, with its gradient, even under no_grad
                returns = "same"
            moves = isinstance(first, Tensor) and first.dim() != 0 and first.device != value.device
            forms = tuple([self.rows[slot][3:5] for slot in _slots_in(references[1:])])
            if moves or _is_refused_by_planning(name, references, forms):
                self.refuse()
            is_widened = value.is_cuda and torch.is_autocast_enabled("cuda")
            self.has_written = self.has_written or returns == "written"
            self.tensors.append(value)
            self.rows.append(
                (
                    *(name, references, tuple(named), value.dtype, value.dim(), value.device),
                    *(returns, is_detached and returns != "same", is_widened, output, is_enabled),
                    *(None if _is_operator(func) else func, current_autocast()),
                )
            )
        return result


def call_under_dynamo(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    if _Trace in [type(mode) for mode in torch_tracing.function_modes()]:
        return function(*args, **kwargs)  # it joins the caller's program
    trace = _Trace()
    _show_hidden_functions(True)
    torch_tracing.harmlessly(trace.__enter__)
    try:
        result = function(*args, **kwargs)
    finally:
        torch_tracing.harmlessly(trace.__exit__, None, None, None)
        _show_hidden_functions(False)
    leaves, structure = torch_tracing.flatten(result)
    # An argument is returned as it is, and not through our call: torch 2.14 mixes up the results
    # of a graph that returns one which it has written to.
    given = [trace.argument_in(x) for x in leaves]
    tensors = [x for x, own in zip(leaves, given) if isinstance(x, Tensor) and own is None]  # noqa: B905
    if trace.is_refused or dynamo_graph.has_hidden_ops(trace.has_written):
        trace.refuse()
    outputs = tuple([trace.reference(x) for x in tensors])
    numbers, varying = tuple(trace.examples), tuple(trace.varying)
    text, is_planned, sources = _plan(tuple(trace.rows), outputs, numbers, varying)
    if not text:
        trace.refuse()
    if text == _NOTHING:
        return result
    inputs = [
        Source(*source).passed(trace.tensors[source[1]]) if source[0] else trace.numbers[source[1]]
        for source in sources
    ]
    if is_planned:
        results = list(dynamo_graph.run_planned(text, inputs, tensors, trace.call))[::-1]
    else:
        results = list(call_fused(tuple(inputs), text))[::-1]
    for i, own in enumerate(given):
        if isinstance(leaves[i], Tensor):
            leaves[i] = results.pop() if own is None else own
    return torch_tracing.unflatten(leaves, structure)

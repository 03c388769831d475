"""A fused function under torch.compile. Dynamo follows this code, so it keeps to plain Python.

Each op runs as it would unfused, which gives Dynamo the aliases, the metadata and the side effects.
The fused program then takes the place of the results, and the unfused ops are removed.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torch_elemwise._fusion import dynamo_graph, tape
from torch_elemwise._fusion.checks import check_subclass
from torch_elemwise._fusion.plan import Source, make_plan
from torch_elemwise._fusion.tape import Entry
from torch_elemwise._ir.spellings import is_widened_by_autocast
from torch_elemwise._ir.table import DTYPES
from torch_elemwise._ops.dispatch import SYMBOLIC_NUMBERS, call_fused
from torch_elemwise._runtime import torch_tracing
from torch_elemwise._runtime.extension import _C

# Raising makes Dynamo give the call up. It then runs uncompiled, which says what was wrong.
_REFUSED = "te.fuse cannot fuse this function. Call it outside torch.compile to see the cause."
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
def _effect_of(name: str, keywords: str, gives_operand: bool) -> str:
    return tape.effect_of(name, keywords.split(), gives_operand)


@_constant
def _is_supported(kind: type, dtype: torch.dtype) -> bool:
    try:
        check_subclass(kind)
    except NotImplementedError:
        return False
    return dtype in DTYPES


@_constant
def _show_activations(is_shown: bool) -> None:
    torch_tracing.show_to_modes_under_dynamo(
        (F.hardswish, F.hardsigmoid, F.sigmoid, F.tanh), is_shown
    )


@_constant
def _plan(
    rows: Sequence[Any], outputs: Sequence[int], numbers: Sequence[Any], varying: Sequence[int]
) -> tuple[str, tuple[tuple[Any, ...], ...]]:
    """An empty text says that the function is refused."""
    entries: list[Entry] = []
    for row in rows:
        entry = Entry(*row)
        if entry.returns == "written" and tape.why_not_writable(entries, entry.operands()[0]):
            return "", ()
        is_widened = is_widened_by_autocast(entry.name) and entry.is_widened
        entries.append(entry._replace(is_widened=is_widened))
    try:
        plan = make_plan(entries, outputs, numbers, [[i] for i in varying], follows_strides=True)
    except (NotImplementedError, ValueError):
        return "", ()
    if plan is None or len(outputs) > _C.max_outputs:
        return "", ()
    return plan.text, tuple(map(tuple, plan.sources))


class _Trace(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.rows: list[tuple[Any, ...]] = []  # the first fields of an Entry
        self.tensors: list[Tensor] = []  # by slot
        self.numbers: list[Any] = []
        self.examples: list[Any] = []  # the numbers, with one of its type for each that varies
        self.varying: list[int] = []
        self.is_refused = False
        self.call = dynamo_graph.begin_call()
        self.records_gradients = torch.is_grad_enabled()

    def refuse(self) -> None:
        self.is_refused = True
        raise NotImplementedError(_REFUSED)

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
            return ("list", tuple([self.reference(item) for item in value]))
        varies = isinstance(value, SYMBOLIC_NUMBERS) or torch_tracing.varies_under_dynamo(value)
        if not varies and isinstance(value, _FORMS):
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
            return func(*args, **kwargs)
        operands = args[::-1] if is_reflected else args
        references = tuple([self.reference(x) for x in operands])
        named = [
            (key, ("is", x) if key in tape.OPTIONS else self.reference(x))
            for key, x in kwargs.items()
            if key != "device" and (key != "out" or x is not None)
        ]
        first = operands[0] if args else kwargs.get("input")
        if dynamo_graph.has_hidden_ops():
            self.refuse()
        result = func(*args, **kwargs)
        dynamo_graph.claim_new_nodes(self.call)
        is_detached = torch.is_grad_enabled() != self.records_gradients
        results = result if isinstance(result, list) else [result]
        for output, value in enumerate(results):
            if not isinstance(value, Tensor) or kwargs.get("out") is not None:
                self.refuse()
            returns = _effect_of(name, " ".join(kwargs), value is first)
            moves = isinstance(first, Tensor) and first.dim() != 0 and first.device != value.device
            if moves or (is_detached and (returns == "written" or not self.records_gradients)):
                self.refuse()
            is_widened = value.is_cuda and torch.is_autocast_enabled("cuda")
            self.tensors.append(value)
            self.rows.append(
                (
                    *(name, references, tuple(named), value.dtype, value.dim(), value.device),
                    *(returns, is_detached and returns != "same", is_widened, output),
                )
            )
        return result


def call_under_dynamo(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    if _Trace in [type(mode) for mode in torch_tracing.function_modes()]:
        return function(*args, **kwargs)  # it joins the caller's program
    trace = _Trace()
    _show_activations(True)
    torch_tracing.harmlessly(trace.__enter__)
    try:
        result = function(*args, **kwargs)
    finally:
        torch_tracing.harmlessly(trace.__exit__, None, None, None)
        _show_activations(False)
    leaves, structure = torch_tracing.flatten(result)
    tensors = [x for x in leaves if isinstance(x, Tensor)]
    if trace.is_refused or dynamo_graph.has_hidden_ops():
        trace.refuse()
    if not tensors:
        return result
    outputs = tuple([trace.reference(x) for x in tensors])
    text, sources = _plan(tuple(trace.rows), outputs, tuple(trace.examples), tuple(trace.varying))
    if not text:
        trace.refuse()
    inputs = [
        Source(*source).passed(trace.tensors[source[1]]) if source[0] else trace.numbers[source[1]]
        for source in sources
    ]
    results = list(call_fused(tuple(inputs), text))[::-1]
    leaves = [results.pop() if isinstance(x, Tensor) else x for x in leaves]
    return torch_tracing.unflatten(leaves, structure)

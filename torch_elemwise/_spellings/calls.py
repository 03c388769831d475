"""Applies calls to tensors that stand for nodes: pointwise programs, writes, and shaped ops.

A *shaped* op is one whose meaning depends on its operands' shapes, as that of a view, a cat or a
reduction does. Its spelling takes the call's arguments, with a Value for each tensor, and raises as
PyTorch would where the shapes do not fit. One that may make a new tensor also takes `grad_enabled`.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch_elemwise._ir.layouts import CPU, layouts_for
from torch_elemwise._ir.program import Program
from torch_elemwise._ir.reading import nodes_of
from torch_elemwise._spellings import (
    blocks,
    copies,
    indices,
    int4_tiles,
    look_ups,
    losses,
    norms,
    products,
    ranges,
    reductions,
    scans,
    shifts,
    triangles,
)
from torch_elemwise._spellings.tensors import Number, Value
from torch_elemwise._spellings.views import RESHAPES, SPLITS, VIEWS, Spelling

SHAPED: dict[str, Spelling] = VIEWS | RESHAPES
for _module in (
    blocks,
    copies,
    indices,
    int4_tiles,
    look_ups,
    losses,
    norms,
    products,
    ranges,
    reductions,
    scans,
    shifts,
    triangles,
):
    SHAPED |= _module.SPELLINGS
# The shaped ops whose result may share the memory of their first operand.
ALIASING = frozenset(VIEWS | RESHAPES | look_ups.ALIASING)
WITH_SEVERAL_RESULTS = frozenset(
    [
        *SPLITS,
        *reductions.WITH_SEVERAL_RESULTS,
        *indices.WITH_INDICES,
        *scans.WITH_INDICES,
        *blocks.WITH_SEVERAL_RESULTS,
        "native_layer_norm",
        "_fused_rms_norm",
    ]
)
_KEYWORDS = {"axis": "dim", "keepdims": "keepdim", "self": "input"}


def apply_program(
    program: Program, operands: Sequence[Value | Number], grad_enabled: bool = True
) -> list[Value]:
    """Gives the results of a program that has no moves."""
    sources = [x.read(grad_enabled) if isinstance(x, Value) else x.node for x in operands]
    kinds = [
        (x.dtype, x.rank != 0, False) if isinstance(x, Value) else x.node.kind for x in operands
    ]
    views = {
        i: x.view
        for i, x in enumerate(operands)
        if isinstance(x, Value) and (x.rank or x.view.device != CPU)
    }
    layouts = layouts_for("fused", program, kinds, views)
    results = zip(nodes_of(program, sources, kinds), layouts, strict=True)
    return [Value.of(node, layout.strides, layout.dtype) for node, layout in results]


def write(target: Value, new: Value, operands: Sequence[Value], grad_enabled: bool = True) -> Value:
    """Does what an in-place op does with its result, which was computed from `operands`."""
    if new.view.device != target.view.device:
        raise RuntimeError("the tensors are on different devices")
    if any(map(target.overlaps_in_part, operands)):
        raise RuntimeError("an operand shares memory with the tensor that is written; clone it")
    target.write(new.read(), grad_enabled)
    return target


def _tensors_in(arguments: Sequence[Any]) -> Iterator[Value]:
    for argument in arguments:
        if isinstance(argument, Value):
            yield argument
        elif isinstance(argument, (list, tuple)):
            yield from _tensors_in(argument)


def _as_result(name: str, found: Value, operands: Sequence[Value], grad_enabled: bool) -> Value:
    """Makes a view an object of its own, since results that are one object are one tensor."""
    sources = [x for x in operands if x.memory is found.memory]
    is_itself = name in ("flatten", "broadcast_tensors") and any(found is x for x in sources)
    if is_itself or not sources:
        return found
    source = next((x for x in sources if found.moves[: len(x.moves)] == x.moves), None)
    view = found._replace(source=source, earlier_writes=found.memory.write_count)
    return view if grad_enabled else view._replace(is_detached=True)


def apply_shaped(
    name: str,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    grad_enabled: bool = True,
    keeps_blocks_whole: bool = False,
) -> list[Value]:
    """Gives the results of a shaped op. Export needs an op of the block formats kept whole."""
    named = {_KEYWORDS.get(key, key): x for key, x in kwargs.items()}
    if named.pop("out", None) is not None:
        raise NotImplementedError("it is given out=")
    if name not in VIEWS:
        named["grad_enabled"] = grad_enabled
    try:
        found = SHAPED[name](*args, **named)
    except (TypeError, AttributeError):
        if name in blocks.SPELLINGS:  # whose schemas have no other forms
            raise
        raise NotImplementedError("this form of it cannot be fused") from None
    results = found if name in WITH_SEVERAL_RESULTS else [found]
    if keeps_blocks_whole and name in blocks.SPELLINGS:
        return blocks.as_one_call(name, results, args, named)
    operands = list(_tensors_in([*args, *kwargs.values()]))
    return [_as_result(name, x, operands, grad_enabled) for x in results]

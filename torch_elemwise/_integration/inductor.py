"""Which calls Inductor may expand and fuse with their neighbours, and which run our kernels."""

import functools
import hashlib
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from torch_elemwise._execute.composite import call_with_views
from torch_elemwise._export.aten import ATen, expand
from torch_elemwise._integration.cuda_graphs import capturable_triangle, run_capturably
from torch_elemwise._ir.program import Program, Types, infer_types, kinds_of, unboxed
from torch_elemwise._ir.table import CODED_DTYPES, OPS, STEPS, compute_type
from torch_elemwise._ir.terms import Term, where
from torch_elemwise._ops.calls import (
    OVERLOADS,
    PROGRAM_SCHEMA,
    ProgramCall,
    TriangleCall,
    read_call,
)
from torch_elemwise._ops.dispatch import call_fused
from torch_elemwise._ops.elementwise import ON_CUDA
from torch_elemwise._ops.fake import layouts_of, travels_by_value
from torch_elemwise._runtime import torch_compilers, torch_private
from torch_elemwise._runtime.extension import PACKAGE

# Up to this many elements on the CPU, the cost of one more call outweighs a faster formula.
_SMALL = 1 << 12
_ROUNDING = ("cast", "rounded", "update")


class _ForTriton(ATen):
    def elementwise(self, op: str, operands: Sequence[Term]) -> Term:
        result = super().elementwise(op, operands)
        if op == "mul" and result.is_float:
            # This changes no value, but keeps the product from being contracted into a later sum.
            return where(result == result, result, math.nan)
        return result

    def emit(self, op: str, operands: Sequence[Term], dtype: torch.dtype) -> Tensor:
        if op == "neg" and dtype.is_floating_point:  # Triton 3.6 computes 0 - x, so never -0
            return super().emit("mul", [*operands, operands[0].constant(-1)], dtype)
        return super().emit(op, operands, dtype)


def _rounds_within(program: Program, types: Mapping[str, Types]) -> bool:
    """Whether a step reads a value that was cast to a half. Inductor would skip that cast."""
    read = {name for step in program.steps.values() for name in step.names()}
    casts = [x for x in read & program.steps.keys() if program.steps[x].op in _ROUNDING]
    return any(types[x].result != compute_type(types[x].result) for x in casts)


def _saturates(program: Program, types: Mapping[str, Types]) -> bool:
    """Says whether a step casts floats to integers, which is slow on the CPU when expanded."""
    return any(
        types[source].result.is_floating_point and not types[name].result.is_floating_point
        for name, step in program.steps.items()
        if step.op == "cast" and types[name].result != torch.bool
        for source in step.names()
    )


def _is_inlined(call: ProgramCall) -> bool:
    steps = call.program.steps.values()
    # An expansion would wrap the integers past int64.
    if any(unboxed(x).dtype == torch.uint64 for x in call.inputs) or any(
        isinstance(x, int) and x >= 2**63 for step in steps for x in step.operands
    ):
        return False
    types = infer_types(call.program, kinds_of(call.inputs))
    if _rounds_within(call.program, types) or any(x.result in CODED_DTYPES for x in types.values()):
        return False
    # Quantized ops have no such device: they are exact to the bit, and generated code need not be.
    choices = {STEPS[step.op].rule.inlined_on for step in steps}
    if _saturates(call.program, types):
        choices.add(ON_CUDA)
    for layout in layouts_of(call):
        count = math.prod(layout.shape)
        is_small = layout.device.type == "cpu" and isinstance(count, int) and count <= _SMALL
        if not all(layout.device.type in devices or (devices and is_small) for devices in choices):
            return False
    return True


def _needs_views(call: ProgramCall, is_captured: bool) -> bool:
    """Says whether a program's moves are to be PyTorch's, which Inductor can fuse or capture."""
    if is_captured and any(travels_by_value(unboxed(x)) for x in call.inputs):
        return True
    ops = [STEPS[step.op] for step in call.program.steps.values() if step.op in STEPS]
    layouts = layouts_of(call)
    is_coded = any(x.dtype in CODED_DTYPES for x in (*layouts, *map(unboxed, call.inputs)))
    return not is_coded and all(layouts[0].device.type in op.rule.inlined_on for op in ops)


def _with_dtype_in_text(call: ProgramCall) -> Any:
    if call.op is None or not any(x.type.startswith("ScalarType") for x in call.op.parameters):
        return NotImplemented
    return layouts_of(call)[0].given_to(call_fused(call.laid_out(), call.program.text)[0])


def _expand(name: str, /, *args: Any, **kwargs: Any) -> Any:
    call = read_call(name, args, kwargs)
    is_captured = torch_compilers.inductor_uses_cuda_graphs()
    if isinstance(call, TriangleCall):
        return expand(capturable_triangle(call) if is_captured else call)
    if call.program.has_moves:
        return call_with_views(call) if _needs_views(call, is_captured) else NotImplemented
    # The changed call comes back here.
    if is_captured and (result := run_capturably(call)) is not None:
        return result
    if not _is_inlined(call):
        return (
            _with_dtype_in_text(call)
            if torch_compilers.inductor_misreads_dtypes()
            else NotImplemented
        )
    return expand(call, _ForTriton if any(unboxed(x).is_cuda for x in call.inputs) else ATen)


@functools.cache
def _digest_of_package() -> str:
    sources = b"".join(path.read_bytes() for path in sorted(PACKAGE.rglob("*.py")))
    return hashlib.sha256(sources).hexdigest()[:16]


def _key_suffix(module: GraphModule) -> str:
    """A compiled graph on disk holds our definitions and derivatives, which may have changed."""
    graphs = [child.graph for child in module.modules() if isinstance(child, GraphModule)]
    targets = (node.target for graph in graphs for node in graph.nodes)
    return _digest_of_package() if any(map(torch_private.name_if_ours, targets)) else ""


def register() -> None:
    with_out = [getattr(torch.ops.elemwise, f"_{name}_out").default for name in OPS]
    for overload in (*OVERLOADS.values(), *with_out):
        by_packet = overload is OVERLOADS[PROGRAM_SCHEMA]  # no other packet takes `weak`
        torch_compilers.call_in_inductor(overload, travels_by_value, by_packet)
    for name, overload in OVERLOADS.items():
        torch_compilers.decompose_in_inductor(overload, functools.partial(_expand, name))
    torch_compilers.extend_cache_keys(_key_suffix)

"""The ops on DTensors: operands are brought to one placement, and each rank works on its part."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from torch_elemwise._execute.composite import call_with_views
from torch_elemwise._ir.layouts import Layout
from torch_elemwise._ir.program import infer_types, kinds_of, unboxed
from torch_elemwise._ir.table import STEPS
from torch_elemwise._ops.calls import OVERLOADS, ProgramCall, TriangleCall, read_call
from torch_elemwise._ops.dispatch import call, call_fused
from torch_elemwise._ops.fake import layouts_of, triangle_layout
from torch_elemwise._runtime import torch_private


def _mesh_of(name: str, tensors: Sequence[Tensor]) -> DeviceMesh:
    meshes = [x.device_mesh for x in tensors if isinstance(x, DTensor)]
    if any(mesh != meshes[0] for mesh in meshes):
        raise RuntimeError(f"elemwise.{name}: the operands are on different device meshes")
    is_plain = [not isinstance(x, DTensor) and x.numel() != 1 for x in tensors]
    if any(is_plain) and not torch_private.replicates_implicitly():
        raise RuntimeError(
            f"elemwise.{name}: got mixed torch.Tensor and DTensor; convert each tensor that has "
            "more than one element to a DTensor"
        )
    return meshes[0]


def _placement(tensor: Tensor, mesh_dim: int) -> Placement:
    return tensor.placements[mesh_dim] if isinstance(tensor, DTensor) else Replicate()


def _cut(tensors: Sequence[Tensor], mesh_dim: int) -> int | None:
    """The dimension, counted from the end, along which the largest sharded operand is cut."""
    for tensor in sorted(tensors, key=lambda x: -x.numel()):
        placement = _placement(tensor, mesh_dim)
        if type(placement) is Shard and tensor.shape[placement.dim] != 1:
            return placement.dim - tensor.dim()
    return None


def _following(cut: int | None, shape: Sequence[int]) -> Placement:
    """What is broadcast along the cut is needed whole."""
    is_cut = cut is not None and -cut <= len(shape) and shape[cut] != 1
    return Shard(len(shape) + cut) if cut is not None and is_cut else Replicate()


def _is_linear(program_call: ProgramCall, mesh_dim: int) -> bool:
    """Whether the operands' pending sums can stay pending in every output."""
    program, inputs = program_call.program, program_call.inputs
    placements = [_placement(unboxed(x), mesh_dim) for x in inputs]
    if Partial() not in placements or not set(placements) <= {Partial(), Replicate()}:
        return False
    types = infer_types(program, kinds_of(inputs))
    pending = {x for x, place in zip(program.inputs, placements, strict=True) if place == Partial()}
    for name, step in program.steps.items():
        pattern = tuple(int(operand in pending) for operand in step.operands)
        if any(pattern):
            dtypes = {types[x].result for x in (name, *step.names()) if x in pending or x == name}
            if pattern not in STEPS[step.op].rule.linear_in or len(dtypes) > 1:
                return False
            pending.add(name)
    return pending.issuperset(program.outputs)


def _local(tensor: Tensor, mesh: DeviceMesh, placements: Sequence[Placement]) -> Tensor:
    if not isinstance(tensor, DTensor):
        if tensor.numel() == 1:
            return tensor
        tensor = DTensor.from_local(tensor.detach(), mesh)
    if tensor.placements != tuple(placements):
        detached = cast(DTensor, tensor.detach())  # autograd has been here already
        tensor = detached.redistribute(mesh, placements)
    return tensor.to_local()


def _assemble(
    local: Tensor | None, layout: Layout, mesh: DeviceMesh, placements: Sequence[Placement]
) -> DTensor:
    """`local` is None on a rank outside the mesh."""
    local = torch.empty(0, dtype=layout.dtype, device=layout.device) if local is None else local
    shape, stride = torch.Size(layout.shape), tuple(layout.strides)
    return DTensor.from_local(local, mesh, placements, shape=shape, stride=stride)


def _offset(size: int, mesh: DeviceMesh, is_cut: Sequence[bool]) -> int:
    """Where this rank's part of a dimension begins. Each cut is as torch.chunk's."""
    offset = 0
    for cuts, count, index in zip(is_cut, mesh.shape, mesh.get_coordinate() or (), strict=True):
        if cuts:
            chunk = -(-size // count)
            offset += chunk * index
            size = max(min(chunk, size - chunk * index), 0)
    return offset


def _sharded_triangle(triangle: TriangleCall) -> DTensor:
    name, x, diagonal, fill, upper = triangle.map(unboxed)
    layout = triangle_layout(triangle)
    mesh = _mesh_of(name, [tensor for tensor in (x, diagonal, fill) if tensor is not None])
    cuts = [_cut([x], mesh_dim) for mesh_dim in range(mesh.ndim)]
    placements = [_following(cut, x.shape) for cut in cuts]
    if mesh.get_coordinate() is None:
        return _assemble(None, layout, mesh, placements)
    if diagonal is not None:
        following = [_following(cut, (*diagonal.shape, 1, 1)) for cut in cuts]
        diagonal = _local(diagonal, mesh, following)
    if fill is not None:
        fill = _local(fill, mesh, [Replicate()] * mesh.ndim)
    # A part's diagonal lies elsewhere in it. Past the corners all diagonals are alike, so bounding
    # it first keeps the sum from wrapping.
    row, column = (_offset(x.shape[dim], mesh, [cut == dim for cut in cuts]) for dim in (-2, -1))
    reach = x.shape[-2] + x.shape[-1]
    diagonal = call("cast", None, 0 if diagonal is None else diagonal, torch.int64)
    diagonal = call("add", None, call("clamp", None, diagonal, -reach, reach), row - column)
    local = call("trilu", None, _local(x, mesh, placements), diagonal, fill, upper)
    return _assemble(local, layout, mesh, placements)


@torch.no_grad()
def _sharded_call(name: str, _: object, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    given = read_call(name, args, kwargs)
    if isinstance(given, TriangleCall):
        return _sharded_triangle(given)
    if given.program.has_moves:
        return call_with_views(given)
    layouts, program = layouts_of(given), ProgramCall(given.program, given.laid_out())
    tensors = list(map(unboxed, program.inputs))
    mesh = _mesh_of(name, tensors)
    dims = range(mesh.ndim)
    cuts = [_cut(tensors, dim) for dim in dims]
    if given.program.has_reductions:  # each rank needs whole rows
        cuts = [None if cut == -1 else cut for cut in cuts]
    linear = [_is_linear(program, dim) for dim in dims]
    locals_: Sequence[Tensor | None] = [None] * len(layouts)
    if mesh.get_coordinate() is not None:
        parts = program.map(
            lambda x: _local(
                x,
                mesh,
                [_placement(x, d) if linear[d] else _following(cuts[d], x.shape) for d in dims],
            )
        )
        locals_ = call_fused(parts.inputs, given.program.text)
    results = [
        _assemble(
            local,
            layout,
            mesh,
            [Partial() if linear[d] else _following(cuts[d], layout.shape) for d in dims],
        )
        for local, layout in zip(locals_, layouts, strict=True)
    ]
    return given.packed(results)


def register() -> None:
    for name, overload in OVERLOADS.items():
        torch_private.handle_dtensors(overload, partial(_sharded_call, name))

"""The rules for torch.vmap: each makes one call on all of the batch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_elemwise._execute.composite import Composite, call_with_views
from torch_elemwise._ir.nodes import Node, in_order, input_node
from torch_elemwise._ir.program import Step, infer_types, kinds_of, unboxed
from torch_elemwise._ir.reading import results_for, results_of
from torch_elemwise._ops.calls import ProgramCall, TriangleCall, read_call
from torch_elemwise._ops.dispatch import call_fused, call_through_dispatcher, run_step


def _batch_first(x: Tensor, dim: int | None, rank: int, trailing: int) -> Tensor:
    """Gives it `rank` dimensions after the batch's, so that it broadcasts as its samples would."""
    if dim is None:
        return x[(..., *[None] * trailing)] if trailing else x
    x = x.movedim(dim, 0)
    return x[(slice(None), *[None] * (rank + 1 - x.dim() - trailing), ..., *[None] * trailing)]


def _batched_triangle(call: TriangleCall, size: int, dims: Sequence[Any]) -> Tensor:
    name, x, diagonal, fill, upper = call.map(unboxed)
    x_dim, diagonal_dim, fill_dim = (*dims, None, None)[:3]
    if fill_dim is not None:
        raise TypeError(f"elemwise.{name}: fill must be a number, and cannot be mapped over")
    x = x.expand(size, *x.shape) if x_dim is None else x.movedim(x_dim, 0)
    if x.dim() < 3:
        raise RuntimeError(f"elemwise.{name}: x must have at least 2 dimensions in each sample")
    if diagonal_dim is not None:
        diagonal = diagonal.movedim(diagonal_dim, 0)
        if diagonal.shape[1:].numel() == 1:
            diagonal = diagonal.reshape(size, *[1] * (x.dim() - 3))
    elif diagonal is not None and diagonal.numel() != 1:
        diagonal = diagonal[None]
    return call_through_dispatcher("trilu", None, (x, diagonal, fill, upper))


def _batched_program(call: ProgramCall, dims: Sequence[int | None]) -> tuple[Any, Any]:
    ranks = [unboxed(x).dim() - (dim is not None) for x, dim in zip(call.inputs, dims, strict=True)]
    rank, places = max(ranks), iter(zip(dims, call.trailing(ranks), strict=True))

    def batched(x: Tensor) -> Tensor:
        dim, trailing = next(places)
        return _batch_first(x, dim, rank, trailing)

    program, inputs = call.program, call.map(batched).inputs
    if program.has_reductions and rank == 0:
        raise RuntimeError("elemwise.fused: the operand of a reduction has no dimensions")
    kinds = kinds_of(inputs)
    samples = [(kind[0], own > 0, kind[2]) for kind, own in zip(kinds, ranks, strict=True)]
    values = dict(zip(program.inputs, inputs, strict=True))
    if infer_types(program, kinds) != infer_types(program, samples):
        # A batch of 0-dim tensors must go on promoting as they do.
        results: Sequence[Tensor] = Composite(results_for(program, inputs, samples))(inputs)
    else:
        results = (
            [run_step(program.steps["t0"], values)] if call.op else call_fused(inputs, program.text)
        )
    unpadded, out_dims = [], []
    for result, output in zip(results, program.outputs, strict=True):
        read = program.sources[output]
        is_batched = any(dims[i] is not None for i in read)
        padding = rank - max([ranks[i] for i in read], default=0)
        unpadded.append(result.flatten(0, padding) if is_batched else result)
        out_dims.append(0 if is_batched else None)
    return call.packed(unpadded), call.packed(out_dims)


def _batched_moves(call: ProgramCall, dims: Sequence[int | None]) -> tuple[Any, Any]:
    """Batches a program with moves through PyTorch's views, which have rules of their own."""

    def with_views(*tensors: Tensor) -> list[Tensor]:
        remaining = iter(tensors)
        return call_with_views(call.map(lambda _: next(remaining)))

    results = torch.vmap(with_views, tuple(dims))(*map(unboxed, call.inputs))
    return results, [0] * len(results)


def batched_call(name: str, info: Any, in_dims: Sequence[Any], /, *args: Any, **kwargs: Any) -> Any:
    call = read_call(name, args, kwargs)
    if isinstance(call, TriangleCall):
        return _batched_triangle(call, info.batch_size, in_dims), 0
    given = zip(args, in_dims, strict=True)
    dims = [dim for x, dim in given if isinstance(x, Tensor)] if call.op else in_dims[0]
    if call.program.has_moves:
        return _batched_moves(call, dims)
    return _batched_program(call, dims)


def unfused_call(name: str, /, *args: Any, **kwargs: Any) -> list[Tensor]:
    """Runs a program op by op, for the older vmap behind autograd's `is_grads_batched`."""
    call = read_call(name, args, kwargs)
    assert isinstance(call, ProgramCall)
    if call.program.has_moves:
        return call_with_views(call)
    sources = [input_node(i, x) for i, x in enumerate(call.inputs)]
    # A further cast gives each result memory of its own.
    outputs = [
        Node("cast", [x], {"dtype": x.dtype}, x.shape, x.dtype, x.device)
        for x, _ in results_of(call.program, sources)
    ]
    values = {str(id(node)): x for node, x in zip(sources, call.inputs, strict=True)}
    for node in (x for x in in_order(outputs) if x.is_step):
        atoms = tuple([str(id(x)) if isinstance(x, Node) else x for x in node.operands])
        values[str(id(node))] = run_step(Step(node.op, atoms, node.detail), values)
    return [values[str(id(node))] for node in outputs]

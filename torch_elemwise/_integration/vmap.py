"""The rules for torch.vmap: each makes one call on all of the batch."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from torch_elemwise._ir import stages
from torch_elemwise._ir.program import Boxed, infer_types, kinds_of, parse, unboxed
from torch_elemwise._ir.typed import TypedGraph
from torch_elemwise._ops.calls import ProgramCall, TriangleCall, read_call
from torch_elemwise._ops.dispatch import call_fused, call_through_dispatcher, run_stages, run_step


def _batch_first(x: Tensor, dim: int | None, rank: int, trailing: int) -> Tensor:
    """With `rank` dimensions after the batch's, so that it broadcasts as its samples would."""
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

    program, inputs = parse(call.text), call.map(batched).inputs
    if program.has_reductions and rank == 0:
        raise RuntimeError("elemwise.fused: the operand of a reduction has no dimensions")
    kinds = kinds_of(inputs)
    samples = [(kind[0], own > 0, kind[2]) for kind, own in zip(kinds, ranks, strict=True)]
    values = dict(zip(program.inputs, inputs, strict=True))
    if infer_types(call.text, kinds) != infer_types(call.text, samples):
        # A batch of 0-dim tensors must go on promoting as they do.
        graph = TypedGraph(call.text, samples)
        outputs = graph.results()
        run_stages(stages.split(graph, outputs), values)
        results: Sequence[Tensor] = [values[output] for output in outputs]
    else:
        results = (
            [run_step(program.steps["t0"], values)] if call.op else call_fused(inputs, call.text)
        )

    unpadded, out_dims = [], []
    for result, output in zip(results, program.outputs, strict=True):
        sources = program.sources[output]
        is_batched = any(dims[i] is not None for i in sources)
        padding = rank - max([ranks[i] for i in sources], default=0)
        unpadded.append(result.flatten(0, padding) if is_batched else result)
        out_dims.append(0 if is_batched else None)
    return call.packed(unpadded), call.packed(out_dims)


def batched_call(name: str, info: Any, in_dims: Sequence[Any], /, *args: Any, **kwargs: Any) -> Any:
    call = read_call(name, args, kwargs)
    if isinstance(call, TriangleCall):
        return _batched_triangle(call, info.batch_size, in_dims), 0
    given = zip(args, in_dims, strict=True)
    dims = [dim for x, dim in given if isinstance(x, Tensor)] if call.op else in_dims[0]
    return _batched_program(call, dims)


def unfused_call(name: str, /, *args: Any, **kwargs: Any) -> list[Tensor]:
    """For the older vmap behind autograd's `is_grads_batched`, which loops over single ops only."""
    call = read_call(name, args, kwargs)
    assert isinstance(call, ProgramCall)
    graph = TypedGraph(call.text, kinds_of(call.inputs))
    values: dict[str, Tensor | Boxed] = dict(zip(graph.program.inputs, call.inputs, strict=True))
    outputs = [
        graph.add("cast", [x], {"dtype": graph.types[y].result})
        for x, y in zip(graph.results(), graph.program.outputs, strict=True)
    ]
    for step in graph.reach(outputs)[1]:
        values[step] = run_step(graph.steps[step], values)
    return [unboxed(values[output]) for output in outputs]

"""The rules for torch.vmap: each makes one call on all of the batch."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from torch_elemwise import _stages
from torch_elemwise._calls import as_program, bind, triangle_arguments
from torch_elemwise._dispatch import call_fused, call_through_dispatcher
from torch_elemwise._fake import inputs_of_outputs
from torch_elemwise._program import infer_types, kinds_of
from torch_elemwise._table import OPS, TRIANGLES
from torch_elemwise._typed import TypedGraph


def _batch_first(x: Tensor, dim: int, rank: int, trailing: int = 0) -> Tensor:
    """With `rank` dimensions after the batch's, so that it broadcasts as its samples would."""
    x = x.movedim(dim, 0)
    return x[(slice(None), *[None] * (rank + 1 - x.dim() - trailing), ..., *[None] * trailing)]


def _batched_triangle(
    name: str, size: int, arguments: Sequence[Any], dims: Sequence[Any]
) -> Tensor:
    x, diagonal, fill, upper = triangle_arguments(name, arguments)
    x_dim, diagonal_dim, fill_dim, _ = triangle_arguments(name, dims)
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


def batched_call(name: str, info: Any, in_dims: Sequence[Any], /, *args: Any, **kwargs: Any) -> Any:
    arguments, weak = bind(name, args, kwargs)
    dims: Any = [*in_dims, *[None] * (len(arguments) - len(in_dims))]
    if name in TRIANGLES:
        return _batched_triangle(name, info.batch_size, arguments, dims), 0
    if name == "fused":
        operands, dims = arguments[0], dims[0]
    else:
        operands = [x for x in arguments[: OPS[name].arity] if x is not None]
        dims = [dim for x, dim in zip(arguments, dims, strict=True) if isinstance(x, Tensor)]
    ranks = [x.dim() - (dim is not None) for x, dim in zip(operands, dims, strict=True)]
    call = as_program(name, arguments, weak, ranks)
    trailing = call.trailing or [0] * len(ranks)
    rank = max(ranks)
    inputs = [
        x[(..., *[None] * after)]
        if dim is None and after
        else x
        if dim is None
        else _batch_first(x, dim, rank, after)
        for x, dim, after in zip(operands, dims, trailing, strict=True)
    ]

    kinds = kinds_of(inputs, call.weak)
    sample_kinds = [
        (dtype, own > 0, number) for (dtype, _, number), own in zip(kinds, ranks, strict=True)
    ]
    if infer_types(call.text, kinds) != infer_types(call.text, sample_kinds):
        # A batch of 0-dim tensors must go on promoting as they do.
        graph = TypedGraph(call.text, sample_kinds)
        values = dict(zip(graph.program.inputs, inputs, strict=True))
        outputs = graph.results()
        _stages.run(_stages.split(graph, outputs), values, list(graph.numbers))
        results: Sequence[Tensor] = [values[output] for output in outputs]
    elif name == "fused" or call.trailing or arguments[OPS[name].arity :]:
        results = call_fused(tuple(inputs), call.text, call.weak)
    else:
        given = iter(inputs)
        arguments = [None if x is None else next(given) for x in arguments]
        results = [call_through_dispatcher(name, None, arguments, weak)]

    unpadded, out_dims = [], []
    for result, positions in zip(results, inputs_of_outputs(call.text), strict=True):
        is_batched = any(dims[i] is not None for i in positions)
        padding = rank - max([ranks[i] for i in positions], default=0)
        unpadded.append(result.flatten(0, padding) if is_batched else result)
        out_dims.append(0 if is_batched else None)
    return (unpadded, out_dims) if name == "fused" else (unpadded[0], out_dims[0])


def unfused_call(inputs: Sequence[Tensor], program: str, *, weak: int = 0) -> list[Tensor]:
    """For the older vmap behind autograd's `is_grads_batched`, which loops over single ops only."""
    graph = TypedGraph(program, kinds_of(inputs, weak))
    values: dict[Any, Any] = dict(zip(graph.program.inputs, inputs, strict=True))
    outputs = [
        graph.add("cast", [x], {"dtype": graph.types[y].result})
        for x, y in zip(graph.results(), graph.program.outputs, strict=True)
    ]
    for name in graph.reach(outputs)[1]:
        op, atoms, options = graph.steps[name]
        operands = [values[x] if isinstance(x, str) else x for x in atoms]
        arguments, _ = bind(op, operands, options)
        mask = sum(1 << i for i, atom in enumerate(atoms) if atom in graph.numbers)
        values[name] = call_through_dispatcher(op, None, arguments, mask)
    return [values[name] for name in outputs]

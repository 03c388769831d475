"""The autograd functions. The extension calls `record` with a result that it has computed."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_elemwise import _stages, _torch_private
from torch_elemwise._calls import as_program, triangle_arguments
from torch_elemwise._dispatch import call
from torch_elemwise._gradients import chain
from torch_elemwise._program import kinds_of
from torch_elemwise._table import TRIANGLES


def _run(plan: chain.Plan, known: Sequence[Any], seeds: Sequence[Tensor], weak: int) -> list[Any]:
    """The plan's results. `known` has the inputs and the result, at least where it reads them."""
    values = dict(zip(plan.seeds, seeds, strict=True))
    for name, place in plan.saved:
        values[name] = known[place]
    numbers = [name for name, place in plan.saved if weak >> place & 1] if weak else ()
    _stages.run(plan.stages, values, numbers)
    return [values.get(name, name) for name in plan.results]  # type: ignore[arg-type]


def _same_shape(a: Sequence[Any], b: Sequence[Any]) -> bool:
    """Symbolic sizes count as equal only where that takes no guard."""
    return len(a) == len(b) and all(map(_torch_private.known_equal, a, b))


class Elementwise(_torch_private.SingleLevelFunction):
    """Any program. Its arguments are (text, weak, results, has_tangents), and then the inputs."""

    @staticmethod
    def forward(ctx: Any, call: tuple[str, int, Sequence[Tensor], bool], *inputs: Any) -> Any:
        text, weak, results, has_tangents = call
        ctx.text, ctx.weak = text, weak
        ctx.kinds = kinds = kinds_of(inputs, weak)
        ctx.set_materialize_grads(False)
        varying = chain.varying_outputs(text, kinds)
        if not all(varying):
            ctx.mark_non_differentiable(
                *[x for x, v in zip(results, varying, strict=True) if not v]
            )
        known = (*inputs, results[0])
        ctx.numbers = [None if isinstance(x, Tensor) else x for x in known]
        wanted = ctx.needs_input_grad[1:]
        if has_tangents:
            ctx.results = [
                (x.shape, x.dtype, x.device) if v else None
                for x, v in zip(results, varying, strict=True)
            ]
            ctx.places = [i for i, x in enumerate(known) if isinstance(x, Tensor)]
        elif any(wanted):
            ctx.places = [i for i in _places_read(text, kinds, wanted) if ctx.numbers[i] is None]
        else:
            return tuple(results)
        ctx.inputs = [
            (x.shape, x.dtype, x.device) if w else None for x, w in zip(inputs, wanted, strict=True)
        ]
        saved = [known[i] for i in ctx.places]
        ctx.save_for_backward(*saved)
        if has_tangents:
            ctx.save_for_forward(*saved)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        known = ctx.numbers.copy()
        for place, tensor in zip(ctx.places, ctx.saved_tensors, strict=True):
            known[place] = tensor
        # Gradients of different shapes cannot be added before they are summed.
        groups: list[list[Any]] = []
        for i, grad in enumerate(grads):
            if grad is not None:
                for group in groups:
                    if _same_shape(grads[group[0]].shape, grad.shape):
                        group.append(i)
                        break
                else:
                    groups.append([i])

        totals: list[Any] = [None] * len(ctx.inputs)
        wanted = ctx.needs_input_grad[1:]
        for group in groups:
            seeds: list[Any] = [grads[i] for i in group]
            shape = seeds[0].shape
            summed = tuple(
                [
                    x is not None and (len(groups) > 1 or not _same_shape(x[0], shape))
                    for x in ctx.inputs
                ]
            )
            plan = chain.gradients(ctx.text, ctx.kinds, tuple(group), wanted, summed)
            for i, grad in enumerate(_run(plan, known, seeds, ctx.weak)):
                if grad is None:
                    continue
                size, dtype, device = ctx.inputs[i]
                if grad is chain.ZERO:
                    grad = seeds[0].new_zeros(size, dtype=dtype, device=device)
                elif summed[i]:
                    grad = grad.sum_to_size(size).to(device)
                totals[i] = grad if totals[i] is None else totals[i] + grad
        # The engine rounds each to its input's dtype.
        return None, *totals

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> Any:
        dtypes = tuple([None if x is None else x.dtype for x in tangents])
        plan = chain.tangents(ctx.text, ctx.kinds, dtypes)
        seeds = [x for x in tangents if x is not None]
        outputs: list[Tensor | None] = []
        with _torch_private.outer_tangents_enabled():
            known = ctx.numbers.copy()
            for place, tensor in zip(ctx.places, ctx.saved_tensors, strict=True):
                known[place] = _torch_private.primal(tensor)
            for tangent, result in zip(
                _run(plan, known, seeds, ctx.weak), ctx.results, strict=True
            ):
                if result is None:
                    tangent = None
                elif tangent is chain.ZERO:
                    tangent = torch.zeros(result[0], dtype=result[1], device=result[2])
                elif any(tangent is x for x in (*seeds, *outputs)) or not _same_shape(
                    tangent.shape, result[0]
                ):
                    # A later in-place op on the result must not reach another tensor's tangent.
                    tangent = tangent.to(result[2]).expand(result[0]).clone()
                outputs.append(tangent)
        return tuple(outputs)


@functools.lru_cache(maxsize=1024)
def _places_read(text: str, kinds: chain.Kinds, wanted: tuple[bool, ...]) -> list[int]:
    outputs = tuple(i for i, varies in enumerate(chain.varying_outputs(text, kinds)) if varies)
    return [place for _, place in chain.gradients(text, kinds, outputs, wanted, wanted).saved]


class Triangle(_torch_private.SingleLevelFunction):
    """It is linear in x, so both modes mask what they are given."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Tensor, bool], x: Tensor, diagonal: Any) -> Any:
        result, ctx.upper = call
        ctx.diagonal = None if isinstance(diagonal, Tensor) else diagonal
        if isinstance(diagonal, Tensor):
            ctx.save_for_backward(diagonal)
            ctx.save_for_forward(diagonal)
        return result

    @staticmethod
    def _mask(ctx: Any, x: Tensor) -> Tensor:
        (diagonal,) = ctx.saved_tensors or (ctx.diagonal,)
        return call("trilu", None, x, diagonal, None, ctx.upper)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return None, Triangle._mask(ctx, grad), None

    @staticmethod
    def jvp(ctx: Any, _: None, tangent: Tensor, __: None) -> Any:
        with _torch_private.outer_tangents_enabled():
            return Triangle._mask(ctx, tangent)


def _record_triangle(name: str, arguments: Sequence[Any], result: Tensor) -> Any:
    x, diagonal, fill, upper = triangle_arguments(name, arguments)
    if isinstance(fill, Tensor) and (fill.requires_grad or _torch_private.primal(fill) is not fill):
        raise NotImplementedError(f"elemwise.{name}: fill is a number, and has no gradient")
    return _torch_private.apply(Triangle, (result, upper), x, diagonal)


def record(name: str, arguments: Sequence[Any], weak: int, result: Any, has_tangents: bool) -> Any:
    """Gives `result` the history of a call. Operands may be numbers, or boxed as `weak` says."""
    if name in TRIANGLES:
        return _record_triangle(name, arguments, result)
    program = as_program(name, arguments, weak)
    results = result if name == "fused" else (result,)
    inputs = program.laid_out()
    if program.weak and any(x.requires_grad for i, x in enumerate(inputs) if program.weak >> i & 1):
        raise NotImplementedError(f"elemwise.{name}: weak= marks a number, which has no gradient")
    results = _torch_private.apply(
        Elementwise, (program.text, program.weak, results, has_tangents), *inputs
    )
    return results if name == "fused" else results[0]

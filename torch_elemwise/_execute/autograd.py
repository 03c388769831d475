"""Records the calls of our ops for autograd. The extension calls `record` with their results.

A call on plain tensors gets the node of csrc/python/backward.cpp. Forward mode, torch.func, tracers
and tensor subclasses need an autograd function in Python.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_elemwise._execute.backward import SaveMode
from torch_elemwise._execute.programs import Derivatives, called_program
from torch_elemwise._ir.program import Boxed, unboxed
from torch_elemwise._ops.calls import ProgramCall, TriangleCall, read_call
from torch_elemwise._ops.dispatch import call
from torch_elemwise._runtime import torch_private
from torch_elemwise._runtime.extension import _C


class _Function(torch_private.SingleLevelFunction):
    @staticmethod
    def _compiled_autograd_key(ctx: Any) -> tuple[int]:
        return (ctx._autograd_function_id,)


class Elementwise(_Function):
    """Records a program. It takes the call as one tuple, and then the linked inputs."""

    @staticmethod
    def forward(
        ctx: Any, call: tuple[Derivatives, Sequence[Any], Sequence[Tensor], bool], *_: Tensor
    ) -> Any:
        derivatives, inputs, results, has_tangents = call
        ctx.derivatives, backward = derivatives, derivatives.backward
        ctx.set_materialize_grads(False)
        # Boxed or not, a number is not saved: checkpointing may recompute by the other route.
        ctx.numbers = [None if isinstance(x, Tensor) else x for x in inputs]
        if has_tangents:
            ctx.save_for_forward(*[x for x in inputs if isinstance(x, Tensor)])
        if backward:
            known = (*inputs, *results)
            with torch.enable_grad():  # a second derivative passes through a snapshot
                saved = [
                    known[x.buffer]
                    if x.how is SaveMode.AS_IT_IS or has_tangents
                    else _C.snapshot(known[x.buffer])
                    for x in backward.saved
                ]
            ctx.save_for_backward(*saved)
        return tuple([results[i] for i in derivatives.outputs])

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor | None) -> Any:
        if torch.compiler.is_dynamo_compiling():  # compiled autograd, which cannot follow this
            return torch.compiler.disable(Elementwise.backward)(ctx, *seeds)
        derivatives, found = ctx.derivatives, {}
        if derivatives.backward and any(seed is not None for seed in seeds):
            numbers = [ctx.numbers[x.detail] for x in derivatives.backward.numbers]
            gradients = derivatives.gradients.run((*ctx.saved_tensors, *numbers, *seeds))
            found = dict(
                zip([x.detail for x in derivatives.backward.linked], gradients, strict=True)
            )
        return None, *map(found.get, derivatives.linked)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> Any:
        with torch_private.outer_tangents_enabled():
            tensors = map(torch_private.primal, ctx.saved_tensors)
            inputs = [next(tensors) if x is None else x for x in ctx.numbers]
            return tuple(ctx.derivatives.tangents.run((*inputs, *tangents)))


class Triangle(_Function):
    """A triangle is linear in x, so both modes mask what they are given."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Tensor, bool, bool], x: Tensor, diagonal: Any) -> Any:
        result, ctx.upper, is_number = call
        ctx.diagonal = diagonal if is_number else None
        if not is_number:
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
        with torch_private.outer_tangents_enabled():
            return Triangle._mask(ctx, tangent)


def _record_triangle(triangle: TriangleCall, result: Tensor) -> Any:
    name, x, diagonal, fill, upper = triangle.map(unboxed)
    if isinstance(fill, Tensor) and (fill.requires_grad or torch_private.has_tangent(fill)):
        raise NotImplementedError(f"elemwise.{name}: fill is a number, and has no gradient")
    is_number = not isinstance(triangle.diagonal, Tensor)
    return torch_private.apply(Triangle, (result, upper, is_number), x, diagonal)


def record(name: str, args: Sequence[Any], weak: int, result: Any, has_tangents: bool) -> Any:
    """Gives `result` the history of a call of a schema. Operands may be numbers."""
    given = read_call(name, args, {"weak": weak})
    if isinstance(given, TriangleCall):
        return _record_triangle(given, result)
    inputs = given.laid_out()
    if any(isinstance(x, Boxed) and x.tensor.requires_grad for x in inputs):
        raise NotImplementedError(f"elemwise.{name}: weak= marks a number, which has no gradient")
    if name == "fake_quantize":  # an observer changes these in place before the backward pass
        inputs = (inputs[0], *[x.clone() if isinstance(x, Tensor) else x for x in inputs[1:]])
    program, results = called_program(given.program), given.unpacked(result)
    if not has_tangents and _C.are_plain(inputs):
        return given.packed(program.record_plain(inputs, results))
    recorded = list(results)
    for derivatives in program.derivatives(inputs, has_tangents):
        linked = [inputs[i] for i in derivatives.linked]
        found = torch_private.apply(
            Elementwise, (derivatives, inputs, results, has_tangents), *linked
        )
        for i, tensor in zip(derivatives.outputs, found, strict=True):
            recorded[i] = tensor
    return given.packed(recorded)


def recording_plans(name: str, args: Sequence[Any]) -> Any:
    """Gives the plans with which the extension records such calls by itself."""
    given = read_call(name, args, {})
    assert isinstance(given, ProgramCall)
    return called_program(given.program).recording_plans

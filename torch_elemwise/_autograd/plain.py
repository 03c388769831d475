"""Backward plans for csrc/python/plain_backward.cpp, which asks once for each kind of call."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_elemwise._autograd import chain_rule
from torch_elemwise._ir.program import kinds_of, parse
from torch_elemwise._ops.calls import ProgramCall, read_call

_GRADIENT, _ZEROS, _NOTHING = -1, -2, -3


def plan_backward(
    name: str, arguments: Sequence[Any], result: Tensor
) -> tuple[str, list[int], list[int], list[int]] | None:
    """None leaves the call to the autograd function in Python."""
    call = read_call(name, arguments, {})
    assert isinstance(call, ProgramCall)
    text, inputs = call.text, call.inputs
    if parse(text).has_reductions:
        return None
    tensors = {i: x for i, x in enumerate(inputs) if isinstance(x, Tensor)}
    wanted = tuple(i for i, x in tensors.items() if x.requires_grad)
    summed = tuple(i for i in wanted if tensors[i].shape != result.shape)
    typing = chain_rule.Typing(kinds_of(inputs), torch.get_default_dtype())
    plan = chain_rule.gradients(text, typing, (0,), wanted, summed)
    if len(plan.stages) > 1 or not all(plan.results[i] for i in wanted):
        return None
    program, reads, outputs = plan.stages[0] if plan.stages else ("", (), ())
    positions: dict[str | None, int] = {
        None: _NOTHING,
        chain_rule.ZERO: _ZEROS,
        plan.seeds[0]: _GRADIENT,
    }
    saved = {name: i for i, (name, _) in enumerate(plan.saved)}
    positions |= {name: i for i, name in enumerate(outputs)}
    return (
        program,
        [place for _, place in plan.saved],
        [saved.get(name, _GRADIENT) for name in reads],
        [positions[plan.results[i]] for i in tensors],
    )

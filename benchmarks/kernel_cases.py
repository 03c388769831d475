"""The kernels that other CPU libraries are timed on too, in the cache and far beyond it."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

import torch_elemwise as te
from benchmarks import kernels
from benchmarks.case import Call, Case, Function, short_name
from benchmarks.flow_cases import with_gradients

SHAPES = [(256, 1024), (4096, 4096)]
# Peers round to bfloat16 at different steps.
TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 2e-2}


def returning_state(step: Function) -> Function:
    """Gives the check what an optimizer's step wrote, since the step returns nothing."""

    def run(p: Tensor, grad: Tensor, mean: Tensor, square: Tensor) -> tuple[Tensor, ...]:
        step(p, grad, mean, square)
        return p, mean, square

    return run


def pytorchs_fused_adamw(inputs: Sequence[Tensor]) -> Call:
    """Calls the kernel behind AdamW(fused=True), without the optimizer's Python."""
    p, _, mean, square = inputs
    run = partial(
        torch._fused_adamw_,
        *[[x] for x in inputs],
        [],
        [torch.tensor(float(kernels.STEP))],
        lr=kernels.LR,
        beta1=kernels.BETA1,
        beta2=kernels.BETA2,
        weight_decay=kernels.DECAY,
        eps=kernels.ADAM_EPS,
        amsgrad=False,
        maximize=False,
    )
    return Call(run, lambda _: [p, mean, square])


def kernel_case(name: str, rows: int, length: int, dtype: torch.dtype) -> Case:
    kernel = kernels.KERNELS[name]
    inputs = partial(kernel.operands, rows, length, dtype)
    if kernel.trains:
        inputs = partial(with_gradients, kernel.function, inputs, 1 + kernel.weights)
    case = Case(
        f"kernels/{name} {rows}x{length}/{short_name(dtype)}",
        inputs,
        te.fuse(kernel.function),
        kernel.function,
        trains=kernel.trains,
        tolerance=TOLERANCES[dtype],
        kernel=name,
        headline=(rows, length) == SHAPES[0] and dtype == torch.float32,
    )
    if (name, dtype) == ("train_layer_norm", torch.bfloat16):
        # Eager sums the weights' gradients in bfloat16, and is 8% off over 4096 rows.
        return replace(case, tolerance=0.1)
    if name == "to_int8":
        return replace(case, ours=lambda x: te.quantize_blocks(x, "int8", -1))
    if name == "adamw":
        return replace(
            case,
            ours=returning_state(case.ours),
            eager=returning_state(case.eager),
            rivals={"AdamW(fused=True)": pytorchs_fused_adamw},
        )
    return case


def cases() -> Iterator[Case]:
    for shape, dtype, name in itertools.product(SHAPES, TOLERANCES, kernels.KERNELS):
        yield kernel_case(name, *shape, dtype)

"""The CUDA cases of training in less memory: steps of the optimizer, and the loss's own kernels."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

import torch_elemwise as te
from benchmarks.case import Case, Function, short_name, values
from benchmarks.cuda_cases import HEAD, WIDTH, Size, arrays, case, halves
from torch_elemwise._training.cross_entropy_formulas import losses_of_chunk, to_gradient_of_block

# It is large, so that a wrong update would show in the parameters.
LR = 0.25
LORA_RANK, LORA_TENSORS = 16, 240


class Stepper:
    """Takes parameters and then their gradients, and steps an optimizer that lives as they do."""

    def __init__(self, make: Callable[..., torch.optim.Optimizer]) -> None:
        self.make, self.optimizers = make, WeakIdKeyDictionary()

    def __call__(self, *tensors: Tensor) -> Sequence[Tensor]:
        count = len(tensors) // 2
        if tensors[0] not in self.optimizers:
            parameters = [x.detach() for x in tensors[:count]]
            for p, grad in zip(parameters, tensors[count:], strict=True):
                p.grad = grad
            self.optimizers[tensors[0]] = self.make(parameters, lr=LR)
        self.optimizers[tensors[0]].step()
        return tensors[:count]


def adamw_case(
    size: Size, label: str, shapes: Sequence[tuple[int, int]], dtype: torch.dtype, bits: int
) -> Case:
    """Gives a step against PyTorch's fused one, whose moments have the parameters' dtype."""
    step = case(
        f"training AdamW {bits} bits, {label}/{short_name(dtype)}",
        lambda: [values(*shape, dtype=dtype) for shape in [*shapes, *shapes]],
        Stepper(partial(te.optim.AdamW, state_bits=bits)),
        Stepper(partial(torch.optim.AdamW, foreach=False, fused=size.is_full)),
    )
    # Both moments are read and written, and with 8 bits so are the bases of their blocks.
    of_element = 3 * dtype.itemsize + 4 * (bits / 8 + (bits == 8) * 4 / 128)
    return replace(
        step,
        compiled=False,
        tolerance=1e-5 if dtype == torch.float32 else 1e-2,
        traffic=lambda _: int(of_element * sum(rows * columns for rows, columns in shapes)),
    )


def adamw_cases(size: Size) -> Iterator[Case]:
    count, width = size.matrix()
    for dtype in torch.float32, torch.bfloat16:
        for bits in 32, 16, 8:
            yield adamw_case(size, "weights", [(count // 4, width)] * 4, dtype, bits)
    side = max(size.scaled(WIDTH), HEAD)
    factors = [(LORA_RANK, side), (side, LORA_RANK)] * (LORA_TENSORS // 2 if size.is_full else 2)
    for dtype, bits in (torch.float32, 32), (torch.bfloat16, 8):
        yield adamw_case(size, "LoRA", factors, dtype, bits)


def logits_and_columns(rows: int, classes: int) -> list[Tensor]:
    """Gives logits, and a target and a weight for each row."""
    target = torch.randint(classes, (rows, 1), dtype=torch.int32)
    return [halves(rows, classes).mul_(4), target, torch.rand(rows, 1)]


def of_chunk(function: Function, logits: Tensor, target: Tensor, weight: Tensor) -> list[Tensor]:
    """Calls `losses_of_chunk`, or its formula, as a forward pass that makes gradients does."""
    columns = function(logits, logits.dtype, None, None, target, weight, weight, weight)
    return [logits, *columns]


def of_block(function: Function, logits: Tensor, target: Tensor, weight: Tensor) -> list[Tensor]:
    """Calls `to_gradient_of_block`, or its formula. The weights stand in for the statistics too."""
    function(logits, 16, logits.dtype, None, None, target, *[weight] * 6)
    return [logits]


def loss_cases(size: Size) -> Iterator[Case]:
    """Gives the passes over the logits. The products between them are PyTorch's."""
    for name, call, function, classes in [
        ("a chunk", of_chunk, losses_of_chunk, 49_152),
        ("a chunk", of_chunk, losses_of_chunk, 128_256),
        ("a block", of_block, to_gradient_of_block, WIDTH),
    ]:
        inputs = partial(logits_and_columns, *size.matrix(classes))
        ours, eager = partial(call, function), partial(call, function.__wrapped__)
        one = case(f"training loss of {name} {classes}", inputs, ours, eager, copy=0.75)
        yield replace(one, tolerance=1e-2, traffic=arrays(2))


def cases(size: Size) -> Iterator[Case]:
    yield from adamw_cases(size)
    yield from loss_cases(size)

"""The step of AdamW for one parameter, as plain formulas that `te.fuse` makes one pass of."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from torch_elemwise._fusion.function import FusedFunction
from torch_elemwise._ops.elementwise import sqrt
from torch_elemwise._training.codes import BLOCK, bases_in, decoded, elements_in, encode, parts_of
from torch_elemwise._training.rounding import random_words, store_rounded


def coefficients(group: Mapping[str, Any], step: float) -> tuple[float, ...]:
    """Gives the numbers that `_updated` takes, for a group's parameters at some step."""
    lr, (beta1, beta2) = float(group["lr"]), map(float, group["betas"])
    decay = 1 - lr * float(group["weight_decay"])
    gain1, gain2 = (1 - beta1) * (-1 if group["maximize"] else 1), 1 - beta2
    correction, rate = 1 / math.sqrt(1 - beta2**step), -lr / (1 - beta1**step)
    return decay, beta1, gain1, beta2, gain2, correction, float(group["eps"]), rate


def _updated(
    p: Tensor,
    grad: Tensor,
    mean: Tensor,
    square: Tensor,
    decay: float,
    beta1: float,
    gain1: float,
    beta2: float,
    gain2: float,
    correction: float,
    eps: float,
    rate: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Gives the new parameter and moments, in at least float32."""
    dtype = torch.promote_types(mean.dtype, torch.float32)
    grad = grad.to(dtype)
    mean = mean.to(dtype) * beta1 + grad * gain1
    square = square.to(dtype) * beta2 + grad * gain2 * grad
    # Where this runs unfused, PyTorch's root would not be correctly rounded on every processor.
    change = mean * rate / (sqrt(square) * correction + eps)
    return p.to(torch.promote_types(p.dtype, dtype)) * decay + change, mean, square


@FusedFunction
def adamw_step(
    p: Tensor, grad: Tensor, mean: Tensor, square: Tensor, start: int, key: int, *numbers: float
) -> None:
    """Updates a parameter whose moments are floats.

    One word serves all three roundings, since none of them reads the result of another.
    """
    new, words = _updated(p, grad, mean, square, *numbers), random_words(p, start, key)
    store_rounded(p, new[0], words)
    store_rounded(mean, new[1], words)
    store_rounded(square, new[2], words)


@FusedFunction
def adamw_step_in_blocks(
    p: Tensor,
    grad: Tensor,
    mean_codes: Tensor,
    mean_bases: Tensor,
    square_codes: Tensor,
    square_bases: Tensor,
    start: int,
    key: int,
    *numbers: float,
) -> None:
    """Updates a parameter whose moments are codes. All the tensors are contiguous."""
    if p.shape != mean_codes.shape:
        raise RuntimeError("te.optim.AdamW: a parameter no longer has the shape of its state")
    for part in parts_of(p.numel()):
        own = elements_in(p, part)
        words = random_words(own, start + part[0] * BLOCK, key)
        mean = elements_in(mean_codes, part), bases_in(mean_bases, part)
        square = elements_in(square_codes, part), bases_in(square_bases, part)
        old = decoded(*mean, is_signed=True), decoded(*square, is_signed=False)
        new = _updated(own, elements_in(grad, part), *old, *numbers)
        store_rounded(own, new[0], words)
        encode(*mean, new[1], words, is_signed=True)
        encode(*square, new[2], words, is_signed=False)

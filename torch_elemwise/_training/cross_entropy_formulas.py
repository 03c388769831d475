"""The formulas between the products of te.linear_cross_entropy. Each takes one pass.

A row's loss is the cross entropy of its softmax against the masses `share` on its target and
`spread` on each class, which together are `mass`. `factor` is the gradient of that loss. `spread`
is a row, and the other tensors beside the logits are columns. Logits are first rounded to `dtype`.
"""

import torch
from torch import Tensor

from torch_elemwise._fusion.function import fuse


def _capped(
    logits: Tensor, dtype: torch.dtype, softcap: float | None
) -> tuple[Tensor, Tensor | None]:
    """Gives the scores that the softmax takes, and with a cap their derivative by the logits."""
    scores = logits.to(dtype)
    if dtype != torch.float64:
        scores = scores.float()
    if softcap is None:
        return scores, None
    squashed = torch.tanh(scores / softcap)
    return softcap * squashed, 1 - squashed * squashed


def _is_target(logits: Tensor, first: int, target: Tensor) -> Tensor:
    return torch.arange(first, first + logits.shape[1], device=logits.device).int() == target


def _gradient(
    exponentials: Tensor,
    total: Tensor,
    is_target: Tensor,
    slope: Tensor | None,
    spread: Tensor | None,
    share: Tensor,
    mass: Tensor,
    factor: Tensor,
) -> Tensor:
    """Gives that of the logits. The factor goes into the columns, where it costs nothing."""
    gradient = exponentials * (mass / total * factor)
    gradient = torch.where(is_target, gradient - share * factor, gradient)
    if spread is not None:
        gradient = gradient - spread * factor
    return gradient if slope is None else gradient * slope


@fuse
def losses_of_chunk(
    logits: Tensor,
    dtype: torch.dtype,
    softcap: float | None,
    spread: Tensor | None,
    target: Tensor,
    share: Tensor,
    mass: Tensor,
    factor: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Gives each row's loss and statistics. With a factor, the logits become their gradient."""
    scores, slope = _capped(logits, dtype, softcap)
    largest = scores.amax(-1, keepdim=True)
    shifted = scores - largest
    is_target = _is_target(logits, 0, target)
    picked = torch.where(is_target, shifted, 0).sum(-1, keepdim=True)
    exponentials = shifted.exp()
    total = exponentials.sum(-1, keepdim=True)
    loss = mass * total.log() - share * picked
    if spread is not None:
        loss = loss - (spread * shifted).sum(-1, keepdim=True)
    if factor is not None:
        logits.copy_(_gradient(exponentials, total, is_target, slope, spread, share, mass, factor))
    return loss, largest, total, picked


@fuse
def to_gradient_of_block(
    logits: Tensor,
    first: int,
    dtype: torch.dtype,
    softcap: float | None,
    spread: Tensor | None,
    target: Tensor,
    share: Tensor,
    mass: Tensor,
    factor: Tensor,
    largest: Tensor,
    total: Tensor,
    picked: Tensor,
) -> None:
    """Turns the logits of the classes from `first` on into their gradient, by the statistics."""
    scores, slope = _capped(logits, dtype, softcap)
    is_target = _is_target(logits, first, target)
    # A product of another shape may round a logit otherwise. That must not reach the target's
    # gradient, which is a difference of near values, or lift a logit above the largest.
    shifted = torch.where(is_target, picked, (scores - largest).clamp(max=0))
    logits.copy_(_gradient(shifted.exp(), total, is_target, slope, spread, share, mass, factor))

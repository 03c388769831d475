"""The op of te.linear_cross_entropy in ATen's ops."""

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_elemwise._ir.table import compute_type


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    linear_bias: Tensor | None,
    weight: Tensor | None,
    reduction: str,
    ignore_index: int,
    label_smoothing: float,
    softcap: float | None,
    autocast: torch.dtype | None,
) -> Tensor:
    """Gives the loss by its plain formula, which holds all the logits."""
    dtype = input.dtype if autocast is None or input.dtype == torch.float64 else autocast
    bias = None if linear_bias is None else linear_bias.to(dtype)
    logits = F.linear(input.to(dtype), linear_weight.to(dtype), bias).to(compute_type(dtype))
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    # In a decomposition, PyTorch's own loss takes the mean whatever its reduction is.
    logs, counts = logits.log_softmax(-1), target.long() != ignore_index
    chosen = torch.where(counts, target.long(), 0)
    weights = logs.new_ones(logs.shape[-1]) if weight is None else weight.to(logs.dtype)
    logs = logs * weights
    losses = logs.gather(-1, chosen[..., None])[..., 0] * (label_smoothing - 1)
    if label_smoothing:
        losses = losses - logs.mean(-1) * label_smoothing
    losses = torch.where(counts, losses, 0)
    if reduction == "none":
        return losses
    total = losses.sum()
    return total if reduction == "sum" else total / torch.where(counts, weights[chosen], 0).sum()

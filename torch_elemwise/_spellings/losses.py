"""The losses over classes."""

import math
from typing import Any

import torch

from torch_elemwise._ir.layouts import same_shape
from torch_elemwise._ir.terms import Term, where
from torch_elemwise._spellings import rows
from torch_elemwise._spellings.arguments import demand, integer
from torch_elemwise._spellings.indices import compared_with, picked
from torch_elemwise._spellings.norms import log_probabilities
from torch_elemwise._spellings.reductions import Spelling, floats
from torch_elemwise._spellings.rows import RowView
from torch_elemwise._spellings.tensors import Value

_NONE, _MEAN = 0, 1  # ATen's reductions of a loss


class _ClassLoss:
    """The operands of a loss, with a row for the scores of each sample's classes."""

    def __init__(
        self, input: Value, target: Value, weight: Value | None, grad_enabled: bool
    ) -> None:
        demand(input.rank != 0, "the input has no dimensions")
        self.dtype, self._target, self._grad_enabled = (
            floats(rows.widened("nll_loss", input)),
            target,
            grad_enabled,
        )
        self.scores = RowView(input, int(input.rank > 1), self.dtype, grad_enabled)
        self.weights = None
        if weight is not None:
            demand(
                same_shape(weight.shape, self.scores.shape[-1:]),
                "the weight's shape is {}",
                weight.shape,
            )
            self.weights = rows.detached(rows.read(weight, self.dtype, grad_enabled))

    def weighted(self, x: Term) -> Term:
        return x if self.weights is None else x * self.weights

    def choices(self, ignore_index: Any) -> tuple[Term, Term, Term]:
        """Gives what `compared_with` does for the classes, and which samples count."""
        target, shape = self._target, self.scores.shape
        demand(target.dtype in (torch.int64, torch.uint8), "the target is {}", target.dtype)
        demand(
            same_shape(target.shape, shape[:-1]),
            "the target's shape is {}, not {}",
            target.shape,
            shape[:-1],
        )
        index = rows.reshaped(rows.read(target, torch.int64, self._grad_enabled), (*shape[:-1], 1))
        counts = index != int(integer(ignore_index))
        return *compared_with(where(counts, index, 0), self.scores.terms), counts

    def weight_of(self, is_chosen: Term, counts: Term) -> Term:
        """Gives the weight of each sample."""
        one = self.scores.terms.constant(1)
        return where(
            counts, one if self.weights is None else where(is_chosen, self.weights, 0).sum(), 0
        )

    def reduced(self, losses: Term, weights: Term | None, reduction: Any) -> Value:
        if reduction == _NONE:
            return self.scores.collapsed(losses, False, self.dtype)
        flat = rows.reshaped(losses, [math.prod(losses.value.shape)])
        total = flat.sum()
        if reduction == _MEAN:
            total /= (
                rows.length_of(flat)
                if weights is None
                else rows.reshaped(weights, flat.value.shape).sum()
            )
        return rows.result(rows.reshaped(total, ()), self.dtype)


def _nll_loss(
    input: Value,
    target: Value,
    weight: Any = None,
    reduction: Any = _MEAN,
    ignore_index: Any = -100,
    *,
    grad_enabled: bool,
) -> Value:
    loss = _ClassLoss(input, target, weight, grad_enabled)
    is_chosen, is_inside, counts = loss.choices(ignore_index)
    weights = loss.weight_of(is_chosen, counts)
    losses = where(counts, -picked(loss.scores.terms, is_chosen, is_inside) * weights, 0)
    return loss.reduced(losses, weights, reduction)


def _cross_entropy(
    input: Value,
    target: Value,
    weight: Any = None,
    reduction: Any = _MEAN,
    ignore_index: Any = -100,
    label_smoothing: Any = 0.0,
    *,
    grad_enabled: bool,
) -> Value:
    loss, smoothing = _ClassLoss(input, target, weight, grad_enabled), float(label_smoothing)
    demand(0 <= smoothing <= 1, "label_smoothing is {}", smoothing)
    shifted, log = log_probabilities(loss.scores)
    if same_shape(target.shape, input.shape):
        if target.dtype != input.dtype:
            raise NotImplementedError("the probabilities of the classes have another dtype")
        demand(ignore_index < 0, "ignore_index does not go with probabilities")
        shares = loss.scores.like(rows.read(target, loss.dtype, grad_enabled))
        if smoothing:
            shares = shares * (1 - smoothing) + smoothing / rows.length_of(shares)
        return loss.reduced((loss.weighted(log - shifted) * shares).sum(), None, reduction)
    is_chosen, is_inside, counts = loss.choices(ignore_index)
    weights = loss.weight_of(is_chosen, counts)
    losses = (log - picked(shifted, is_chosen, is_inside)) * weights
    if smoothing:
        losses = losses * (1 - smoothing) + rows.mean(loss.weighted(log - shifted)) * smoothing
    return loss.reduced(where(counts, losses, 0), weights, reduction)


SPELLINGS: dict[str, Spelling] = {"nll_loss_nd": _nll_loss, "cross_entropy_loss": _cross_entropy}

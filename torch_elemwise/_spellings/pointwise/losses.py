"""PyTorch's elementwise losses, with ATen's arguments. A reduction of 0 is none."""

import math
from typing import Any

from torch_elemwise._ir.terms import Term, where
from torch_elemwise._spellings.pointwise.direct import clamp
from torch_elemwise._spellings.pointwise.formula import of_floats, spelled, table_of, with_slopes
from torch_elemwise._spellings.pointwise.special import xlogy
from torch_elemwise._spellings.speller import Speller, Unfusable

MEAN = 1
_LEAST_VARIANCE = 9.999999960041972e-13  # ATen's 1e-12, which is a float32


def _unreduced(loss: Term, reduction: Term) -> Term:
    if not reduction.is_constant or reduction.value != 0:
        raise Unfusable("it reduces its losses")
    return loss


def _not_below_zero(x: Term) -> Term:
    op: Any = x.target
    return Term(op, clamp(op, x.value, min=0), x.dtype)


def mse_loss(input: Term, target: Term, reduction: Any = MEAN) -> Term:
    return _unreduced((input - target).pow(2), reduction)


def l1_loss(input: Term, target: Term, reduction: Any = MEAN) -> Term:
    return _unreduced((input - target).abs(), reduction)


def smooth_l1_slope(gap: Term, beta: Term) -> Term:
    return where(gap <= -beta, -1, where(gap >= beta, 1, gap / beta))


def smooth_l1_loss(input: Term, target: Term, reduction: Any = MEAN, beta: Any = 1) -> Term:
    z, slope = (input - target).abs(), smooth_l1_slope(input - target, beta)
    loss = where(z < beta, z * 0.5 * z / beta, z - beta * 0.5)
    return _unreduced(with_slopes(loss, (input, slope), (target, -slope)), reduction)


def huber_loss(input: Term, target: Term, reduction: Any = MEAN, delta: Any = 1) -> Term:
    z, slope = (input - target).abs(), (input - target).clamp(-delta, delta)
    loss = where(z < delta, z * 0.5 * z, (z - delta * 0.5) * delta)
    return _unreduced(with_slopes(loss, (input, slope), (target, -slope)), reduction)


def soft_margin_loss(input: Term, target: Term, reduction: Any = MEAN) -> Term:
    return _unreduced((-input * target).softplus(), reduction)


def cross_entropy_slope(x: Term, target: Term) -> Term:
    return (x - target) / ((1 - x) * x).maximum(_LEAST_VARIANCE)


def binary_cross_entropy(
    input: Term, target: Term, weight: Term | None = None, reduction: Any = MEAN
) -> Term:
    log, log_of_rest = input.log(), (-input).log1p()
    loss = (target - 1) * log_of_rest.maximum(-100) - target * log.maximum(-100)
    are_probabilities = (input * (1 - input)).minimum(target * (1 - target)) >= 0
    loss = where(are_probabilities.check_probability(), loss, math.nan)
    slopes = (input, cross_entropy_slope(input, target)), (target, log_of_rest - log)
    loss = with_slopes(loss, *slopes)
    return _unreduced(loss if weight is None else loss * weight, reduction)


def binary_cross_entropy_with_logits(
    input: Term,
    target: Term,
    weight: Term | None = None,
    pos_weight: Term | None = None,
    reduction: Any = MEAN,
) -> Term:
    """The linear part is taken out of softplus on either side, so that nothing cancels."""
    tail = (-input.abs()).softplus()
    if pos_weight is None:
        loss = (where(input < 0, 0, input.constant(1)) - target).mul_add(input, tail)
        loss = with_slopes(loss, (input, input.sigmoid() - target), (target, -input))
    else:
        rest, positive = 1 - target, pos_weight * target
        tail = where(input < 0, input, -input).softplus()  # unlike abs, this has a slope at 0
        loss = where(input < 0, -positive, rest).mul_add(input, (rest + positive) * tail)
    return _unreduced(loss if weight is None else loss * weight, reduction)


def kl_div(input: Term, target: Term, reduction: Any = MEAN, *, log_target: bool = False) -> Term:
    loss = target.exp() * (target - input) if log_target else xlogy(target, target) - target * input
    return _unreduced(loss, reduction)


def poisson_nll_loss(
    input: Term, target: Term, log_input: bool, full: bool, eps: Term, reduction: Term
) -> Term:
    loss = input.exp() - target * input if log_input else input - target * (input + eps).log()
    if full:
        stirling = target * target.log() - target + (target * (2 * math.pi)).log() * 0.5
        loss = loss + where(target <= 1, 0, stirling)
    return _unreduced(loss, reduction)


def margin_ranking_loss(
    input1: Term, input2: Term, target: Term, margin: Any = 0, reduction: Any = MEAN
) -> Term:
    return _unreduced(_not_below_zero(-target * (input1 - input2) + margin), reduction)


def hinge_embedding_loss(input: Term, target: Term, margin: Any = 1, reduction: Any = MEAN) -> Term:
    apart = where(target != 1, _not_below_zero(margin - input), 0)
    return _unreduced(apart + where(target != -1, input, 0), reduction)


def _hinge_embedding_loss(
    op: Speller, input: Any, target: Any, margin: Any = 1, reduction: Any = MEAN
) -> Any:
    """The target lends its strides, but gets no gradient."""
    spelling = spelled(hinge_embedding_loss, "target", "input")
    return spelling(op, input, op("detach", target), margin, reduction)


SPELLINGS = table_of(mse_loss, l1_loss, smooth_l1_loss, huber_loss, poisson_nll_loss)
SPELLINGS |= {
    "kl_div": spelled(kl_div, "target", "input"),
    "margin_ranking_loss": spelled(margin_ranking_loss, "target", "input1", "input2"),
    "hinge_embedding_loss": _hinge_embedding_loss,
    "soft_margin_loss": spelled(soft_margin_loss, "input"),
    "binary_cross_entropy": spelled(binary_cross_entropy, "input"),
    "binary_cross_entropy_with_logits": spelled(binary_cross_entropy_with_logits, "target"),
}
SPELLINGS = {name: of_floats(spelling) for name, spelling in SPELLINGS.items()}
# Those that autocast runs in float32. CUDA's refuses binary_cross_entropy.
WIDENED = {"cpu": set(SPELLINGS), "cuda": set(SPELLINGS) - {"binary_cross_entropy"}}

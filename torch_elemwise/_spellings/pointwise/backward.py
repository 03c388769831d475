"""The ops with which ATen computes the gradients of its activations and losses."""

from typing import Any

from torch_elemwise._ir.rules import differentiate
from torch_elemwise._ir.terms import Term, where
from torch_elemwise._spellings.pointwise import losses
from torch_elemwise._spellings.pointwise.activations import shrunk
from torch_elemwise._spellings.pointwise.formula import of_floats, spelled, table_of
from torch_elemwise._spellings.pointwise.special import logit_slope
from torch_elemwise._spellings.speller import Speller, Unfusable


def _from_input(name: str) -> Any:
    return spelled(lambda grad_output, input: differentiate(name, grad_output, input, input))


def _from_output(name: str) -> Any:
    return spelled(lambda grad_output, output: differentiate(name, grad_output, output, output))


def _gelu_backward(op: Speller, grad_output: Any, input: Any, *, approximate: str = "none") -> Any:
    return _from_input("gelu" if approximate == "none" else "gelu_tanh")(op, grad_output, input)


def threshold_backward(grad_output: Term, input: Term, threshold: Term) -> Term:
    return where(input <= threshold, 0, grad_output)


def _hardshrink_backward(op: Speller, grad_out: Any, input: Any, lambd: Any) -> Any:
    return op.like_a_sum(shrunk(op, grad_out, input, lambd), grad_out, input)


def hardtanh_backward(grad_output: Term, input: Term, min_val: Term, max_val: Term) -> Term:
    return where((input <= min_val) | (input >= max_val), 0, grad_output)


def hardsigmoid_backward(grad_output: Term, input: Term) -> Term:
    return where((input > -3) & (input < 3), grad_output * (1 / 6), 0)


def leaky_relu_backward(
    grad_output: Term, input: Term, negative_slope: Term, self_is_result: bool
) -> Term:
    return where(input > 0, grad_output, grad_output * negative_slope)


def elu_backward(
    grad_output: Term,
    alpha: Term,
    scale: Term,
    input_scale: Term,
    is_result: bool,
    self_or_result: Term,
) -> Term:
    below = where(self_or_result < 0, self_or_result, 0)
    height = below + alpha * scale if is_result else (below * input_scale).exp() * (alpha * scale)
    return grad_output * where(self_or_result <= 0, height * input_scale, scale)


def softplus_backward(grad_output: Term, input: Term, beta: Term, threshold: Term) -> Term:
    gate = where(input * beta >= threshold, threshold, input * beta).sigmoid()
    return where(input * beta > threshold, grad_output, grad_output * gate)


def softshrink_backward(grad_output: Term, input: Term, lambd: Term) -> Term:
    return where(input.abs() <= lambd, 0, grad_output)


def logit_backward(grad_output: Term, input: Term, eps: Term | None = None) -> Term:
    slope = logit_slope(input, eps)
    return where(slope == 0, 0, grad_output * slope)


def native_dropout_backward(grad_output: Term, mask: Term, scale: Term) -> Term:
    return grad_output * mask * scale


def _of_a_loss(grad_output: Term, slope: Term, reduction: Term) -> Term:
    if not reduction.is_constant or reduction.value == losses.MEAN:
        raise Unfusable("the gradient of a mean depends on the number of elements")
    return grad_output * slope


def mse_loss_backward(grad_output: Term, input: Term, target: Term, reduction: Term) -> Term:
    return _of_a_loss(grad_output, (input - target) * 2, reduction)


def smooth_l1_loss_backward(
    grad_output: Term, input: Term, target: Term, reduction: Term, beta: Term
) -> Term:
    return _of_a_loss(grad_output, losses.smooth_l1_slope(input - target, beta), reduction)


def huber_loss_backward(
    grad_output: Term, input: Term, target: Term, reduction: Term, delta: Term
) -> Term:
    return _of_a_loss(grad_output, (input - target).clamp_open(-delta, delta), reduction)


def soft_margin_loss_backward(
    grad_output: Term, input: Term, target: Term, reduction: Term
) -> Term:
    return _of_a_loss(grad_output, -target * (-target * input).sigmoid(), reduction)


def binary_cross_entropy_backward(
    grad_output: Term,
    input: Term,
    target: Term,
    weight: Term | None = None,
    reduction: Any = losses.MEAN,
) -> Term:
    slope = losses.cross_entropy_slope(input, target)
    return _of_a_loss(grad_output, slope if weight is None else slope * weight, reduction)


SPELLINGS = table_of(hardtanh_backward, hardsigmoid_backward, elu_backward, softplus_backward)
SPELLINGS |= table_of(softshrink_backward, logit_backward, native_dropout_backward)
SPELLINGS |= {
    formula.__name__: of_floats(spelled(formula, "input"))
    for formula in (
        mse_loss_backward,
        smooth_l1_loss_backward,
        huber_loss_backward,
        soft_margin_loss_backward,
        binary_cross_entropy_backward,
    )
}
SPELLINGS |= {f"{name}_backward": _from_input(name) for name in ("silu", "hardswish", "mish")}
SPELLINGS |= {f"{name}_backward": _from_output(name) for name in ("sigmoid", "tanh")}
SPELLINGS |= {
    "gelu_backward": _gelu_backward,
    "hardshrink_backward": _hardshrink_backward,
    "threshold_backward": spelled(threshold_backward, "input", "grad_output"),
    "leaky_relu_backward": spelled(leaky_relu_backward, "input", "grad_output"),
}

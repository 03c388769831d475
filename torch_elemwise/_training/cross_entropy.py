"""te.linear_cross_entropy."""

import numbers

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torch_elemwise._runtime import torch_private
from torch_elemwise._training.cross_entropy_ops import NAME, OP, with_autograd


def _check_type(name: str, value: object, kinds: tuple[type, ...], wanted: str) -> None:
    if not isinstance(value, (*kinds, torch.fx.Proxy)) or isinstance(value, bool):
        raise TypeError(f"{NAME}: {name} must be {wanted}, not {type(value).__name__}")


def _autocast_dtype(input: Tensor) -> torch.dtype | None:
    device = input.device.type if isinstance(input, Tensor) else None
    if device in ("cpu", "cuda") and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return None


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
) -> Tensor:
    """Compute the cross entropy of a linear layer's logits, without ever holding them all.

    The result is ``F.cross_entropy`` of ``F.linear(input, linear_weight, linear_bias)``, widened to
    at least float32. ``reduction``, ``ignore_index`` and ``label_smoothing`` are those of
    ``F.cross_entropy``. The loss has first derivatives, and raises for higher ones.

    :param input: The layer's input, with any batch dimensions.
    :param linear_weight: The layer's weight, with a row for each class.
    :param target: Class indices, in the shape of ``input`` without its last size.
    :param linear_bias: The layer's bias.
    :param weight: A factor for each class.
    :param softcap: If given, the logits first become ``softcap * tanh(logits / softcap)``.
    """
    tensor, number, absent = (Tensor,), (numbers.Real, torch.SymFloat), type(None)
    _check_type("input", input, tensor, "a tensor")
    _check_type("linear_weight", linear_weight, tensor, "a tensor")
    _check_type("target", target, tensor, "a tensor")
    _check_type("linear_bias", linear_bias, (*tensor, absent), "a tensor or None")
    _check_type("weight", weight, (*tensor, absent), "a tensor or None")
    _check_type("reduction", reduction, (str,), "a str")
    _check_type("ignore_index", ignore_index, (numbers.Integral, torch.SymInt), "an int")
    _check_type("label_smoothing", label_smoothing, number, "a number")
    _check_type("softcap", softcap, (*number, absent), "a number or None")
    # torch.func takes an autograd function only from outside the dispatcher.
    is_transformed = not is_dynamo_compiling() and torch_private.transforms_are_active()
    return (with_autograd if is_transformed else OP)(
        input,
        linear_weight,
        target,
        linear_bias,
        weight,
        reduction,
        ignore_index,
        label_smoothing,
        softcap,
        _autocast_dtype(input),
    )

"""Sixteen kernels of language and image models, as plain PyTorch, with their inputs."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.case import Function, channels_last, values
from benchmarks.flow_cases import rope

NORM_EPS, GROUPS, HEAD, SCORE_SCALE = 1e-5, 32, 128, 0.125
GELU_SCALE, GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715
# The rate is large so that a wrong step shows in the parameter.
LR, BETA1, BETA2, ADAM_EPS, DECAY, STEP = 0.1, 0.9, 0.999, 1e-8, 0.01, 10

Maker = Callable[[int, int, torch.dtype], list[Tensor]]


@dataclass(frozen=True)
class Kernel:
    function: Function
    # Makes the operands from a number of rows, their length and a dtype.
    operands: Maker
    # How many of the last operands are weights, which a peer may hold as constants.
    weights: int = 0
    # The backward pass is timed too, and the result's gradient comes before the operands.
    trains: bool = False

    def split(self, operands: Sequence[Tensor]) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        """Separates the operands that change between calls from the weights."""
        count = len(operands) - self.weights
        return operands[:count], operands[count:]


def gelu(x: Tensor) -> Tensor:
    return 0.5 * x * (1.0 + torch.tanh(GELU_SCALE * (x + GELU_CUBIC * x.pow(3.0))))


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, NORM_EPS)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    hidden = x + residual
    return rms_norm(hidden, weight), hidden


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(x, weight.shape, weight, bias, NORM_EPS)


def group_norm_silu(image: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.silu(F.group_norm(image, GROUPS, weight, bias, NORM_EPS))


def softmax(x: Tensor) -> Tensor:
    return x.softmax(-1)


def masked_softmax(scores: Tensor, mask: Tensor) -> Tensor:
    return (scores * SCORE_SCALE + mask).softmax(-1)


def cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(logits, target)


def to_int8(x: Tensor) -> tuple[Tensor, Tensor]:
    wide = x.float()
    scale = wide.abs().amax(-1, keepdim=True) / 127
    return (wide / scale).round().to(torch.int8), scale


def adamw(p: Tensor, grad: Tensor, mean: Tensor, square: Tensor) -> None:
    p.mul_(1 - LR * DECAY)
    mean.lerp_(grad, 1 - BETA1)
    square.mul_(BETA2).addcmul_(grad, grad, value=1 - BETA2)
    root = square.sqrt() / math.sqrt(1 - BETA2**STEP)
    p.addcdiv_(mean, root.add_(ADAM_EPS), value=-LR / (1 - BETA1**STEP))


def matrices(count: int, weights: int = 0) -> Maker:
    def make(rows: int, length: int, dtype: torch.dtype) -> list[Tensor]:
        shapes = [(rows, length)] * count + [(length,)] * weights
        return [values(*shape, dtype=dtype) for shape in shapes]

    return make


def heads_and_angles(rows: int, length: int, dtype: torch.dtype) -> list[Tensor]:
    angles = values(1, 1, rows, HEAD // 2).tile(2)
    heads = values(1, length // HEAD, rows, HEAD, dtype=dtype)
    return [heads, angles.cos().to(dtype), angles.sin().to(dtype)]


def image_and_weights(rows: int, length: int, dtype: torch.dtype) -> list[Tensor]:
    """Makes a square image with a channel for each row."""
    side = math.isqrt(length)
    return [values(*shape, dtype=dtype) for shape in [(1, rows, side, side), (rows,), (rows,)]]


def channels_last_image_and_weights(rows: int, length: int, dtype: torch.dtype) -> list[Tensor]:
    image, *weights = image_and_weights(rows, length, dtype)
    return [channels_last(image), *weights]


def scores_and_mask(rows: int, length: int, dtype: torch.dtype) -> list[Tensor]:
    """Makes the scores of eight heads, and a causal mask that they share."""
    queries = rows // 8
    mask = torch.full((1, 1, queries, length), -torch.inf, dtype=dtype)
    return [values(1, 8, queries, length, dtype=dtype), mask.triu(length - queries + 1)]


def logits_and_targets(rows: int, length: int, dtype: torch.dtype) -> list[Tensor]:
    return [values(rows, length, dtype=dtype), torch.randint(length, (rows,))]


def adamw_state(rows: int, length: int, dtype: torch.dtype) -> list[Tensor]:
    p, grad = matrices(2)(rows, length, dtype)
    return [p, grad, grad / 2, p.square() + 0.5]


KERNELS = {
    "gelu": Kernel(gelu, matrices(1)),
    "swiglu": Kernel(swiglu, matrices(2)),
    "rope": Kernel(rope, heads_and_angles),
    "rms_norm": Kernel(rms_norm, matrices(1, 1), weights=1),
    "add_rms_norm": Kernel(add_rms_norm, matrices(2, 1), weights=1),
    "layer_norm": Kernel(layer_norm, matrices(1, 2), weights=2),
    "group_norm_silu": Kernel(group_norm_silu, image_and_weights, weights=2),
    "group_norm_silu_nhwc": Kernel(group_norm_silu, channels_last_image_and_weights, weights=2),
    "softmax": Kernel(softmax, matrices(1)),
    "masked_softmax": Kernel(masked_softmax, scores_and_mask),
    "cross_entropy": Kernel(cross_entropy, logits_and_targets),
    "to_int8": Kernel(to_int8, matrices(1)),
    "adamw": Kernel(adamw, adamw_state),
}
KERNELS |= {
    f"train_{name}": replace(KERNELS[name], trains=True)
    for name in ("rms_norm", "layer_norm", "softmax")
}

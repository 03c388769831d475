"""oneDNN, on the kernels that it has primitives for."""

from __future__ import annotations

from collections.abc import Sequence
from ctypes import c_int64

import torch
from torch import Tensor

from benchmarks.case import NO_KERNEL, Call, Unavailable
from benchmarks.kernels import GROUPS, NORM_EPS
from benchmarks.libraries import onednn_api
from benchmarks.libraries.onednn_api import Primitive, followed_by, layout_of

VERSION = onednn_api.VERSION

# From dnnl_types.h: kinds of propagation, algorithms, and the flags of a normalization.
TRAINING, INFERENCE, BACKWARD = 64, 96, 128
GELU_TANH, SWISH, SOFTMAX = 0x2B, 0x2C, 0x30000
SCALE, SHIFT, RMS = 0x2, 0x4, 0x20

# The primitives to run in order, and the tensors that then hold the results.
Plan = tuple[list[Primitive], list[Tensor]]


def gelu(x: Tensor) -> Plan:
    y, layout = torch.zeros_like(x), layout_of(x)
    settings = (INFERENCE, GELU_TANH, layout, layout, 0.0, 0.0, None)
    return [Primitive("eltwise_forward", *settings, src=x, dst=y)], [y]


def softmax(x: Tensor, mode: int = INFERENCE) -> Plan:
    y, layout = torch.zeros_like(x), layout_of(x)
    return [Primitive("softmax_forward", mode, SOFTMAX, layout, layout, 1, None, src=x, dst=y)], [y]


def train_softmax(gradient: Tensor, x: Tensor) -> Plan:
    (forward,), (y,) = softmax(x, TRAINING)
    dx, layout = torch.zeros_like(x), layout_of(x)
    settings = (SOFTMAX, layout, layout, layout, 1, forward.description, None)
    backward = Primitive("softmax_backward", *settings, dst=y, diff_dst=gradient, diff_src=dx)
    return [forward, backward], [dx]


def row_norm(x: Tensor, mode: int, flags: int, **tensors: Tensor) -> Plan:
    y, layout = torch.zeros_like(x), layout_of(x)
    settings = (mode, layout, layout, None, NORM_EPS, flags, None)
    return [Primitive("layer_normalization_forward", *settings, src=x, dst=y, **tensors)], [y]


def rms_norm(x: Tensor, weight: Tensor) -> Plan:
    return row_norm(x, INFERENCE, SCALE | RMS, scale=weight.float())


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Plan:
    return row_norm(x, INFERENCE, SCALE | SHIFT, scale=weight.float(), shift=bias.float())


def train_layer_norm(gradient: Tensor, x: Tensor, weight: Tensor, bias: Tensor) -> Plan:
    shared = {
        "scale": weight.float(),
        "shift": bias.float(),
        "mean": torch.zeros(len(x)),
        "variance": torch.zeros(len(x)),
    }
    (forward,), _ = row_norm(x, TRAINING, SCALE | SHIFT, **shared)
    results = {
        "diff_src": torch.zeros_like(x),
        "diff_scale": torch.zeros(weight.shape),
        "diff_shift": torch.zeros(bias.shape),
    }
    layouts = [layout_of(x)] * 3
    settings = (BACKWARD, *layouts, None, NORM_EPS, SCALE | SHIFT, forward.description, None)
    backward = Primitive(
        "layer_normalization_backward", *settings, src=x, diff_dst=gradient, **shared, **results
    )
    return [forward, backward], list(results.values())


def group_norm_silu_nhwc(image: Tensor, weight: Tensor, bias: Tensor) -> Plan:
    y, layout, silu = torch.zeros_like(image), layout_of(image), followed_by(SWISH, 1.0)
    settings = (INFERENCE, layout, layout, c_int64(GROUPS), NORM_EPS, SCALE | SHIFT, silu)
    tensors = {"src": image, "dst": y, "scale": weight.float(), "shift": bias.float()}
    return [Primitive("group_normalization_forward", *settings, **tensors)], [y]


PLANS = {
    "gelu": gelu,
    "softmax": softmax,
    "train_softmax": train_softmax,
    "rms_norm": rms_norm,
    "layer_norm": layer_norm,
    "train_layer_norm": train_layer_norm,
    "group_norm_silu_nhwc": group_norm_silu_nhwc,
}
LEFT_OUT = {
    "group_norm_silu": "only a reference kernel for GroupNorm with channels first",
    "train_rms_norm": "wrong gradients of RMSNorm in 3.13",
}


def prepare(name: str, operands: Sequence[Tensor]) -> Call:
    if name not in PLANS:
        raise Unavailable(LEFT_OUT.get(name, NO_KERNEL))
    primitives, results = PLANS[name](*operands)

    def run() -> None:
        for primitive in primitives:
            primitive.run()

    # It keeps the gradients of weights in float32.
    return Call(run, lambda _: [x.to(operands[0].dtype) for x in results])

"""Models for CUDA graphs. `s` is a float or a 0-dim CPU tensor, and `n` is an integer."""

import torch
from torch.utils.checkpoint import checkpoint

import torch_elemwise as te


@te.fuse
def _tail(x, s, n):
    return te.quantize(x * s + 1, s, n), te.remainder(x, s)


def inputs():
    x = torch.linspace(-9, 9, 24).view(6, 4).t()
    return x, (x * 12).to(torch.int8), torch.tensor([0.1, 0.2, 0.3, 0.4])


def quantized(x, q, scales, s, n):
    return [
        te.quantize(x, s, n),
        te.quantize(x, scales, n, axis=0),
        te.dequantize(q, s, n, dtype=torch.float16),
        te.fake_quantize(x.half(), s, n, quant_min=-8, quant_max=7),
        te.qadd(q, scales, n, q, s, 0, 0.3, n, axis=0),
        te.qmul(q, s, n, 1.5, 1.0, 0, s, -2, rounding="half_away"),
        te.floor_divide(x, s),
        te.floor_divide(s, x),
        te.remainder(q, n),
        te.remainder(x, True),
        *_tail(x, s, n),
    ]


def mixed(x, q, scales, s, n):
    """PyTorch's ops and expanded ones read the numbers too."""
    return [*quantized(x, q, scales, s, n), x * s, te.maximum(x, s), te.tril(x, n, fill=s)]


def trained(x, s, n):
    hidden = checkpoint(
        lambda a: te.mul(te.remainder(a, 2.5), te.clamp(a, s)), te.mul(x, s), use_reentrant=False
    )
    return te.tril(te.fake_quantize(te.mul(hidden, s * 40), s, n), n - 2)

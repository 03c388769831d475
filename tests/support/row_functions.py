"""Functions with reductions, of x with the shape (3, 4, 40) and a row w of 40."""

import math

import torch
import torch.nn.functional as F

import torch_elemwise as te


def inputs(dtype=torch.float64, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(device, dtype) for shape in ((3, 4, 40), 40)]


def classes(x, *shape, count=40):
    return (torch.arange(math.prod(shape), device=x.device) * 7 % count).view(shape)


def rms_norm(x, w):
    return w * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))


def add_rms_norm(x, w):
    hidden = x + x.sin()
    return rms_norm(hidden, w), hidden


def written_out_layer_norm(x, w):
    mean = x.mean(-1, keepdim=True)
    return (x - mean) / ((x - mean).square().mean(-1, keepdim=True) + 1e-5).sqrt() * w


def norm_and_rope(x, w):
    first, second = rms_norm(x, w).chunk(2, -1)
    return torch.cat([first * w[:20] - second, second * w[20:] + first], -1)


def in_place(x, w):
    y = x * 2
    y -= y.mean(-1, keepdim=True)
    y[0] /= x[0].abs().amax(0)
    return y


# These take one pass.
IN_ONE_PASS = {
    "rms_norm written out": rms_norm,
    "add and rms_norm": add_rms_norm,
    "layer_norm written out": written_out_layer_norm,
    "rms_norm": lambda x, w: F.rms_norm(x, (40,), w),
    "layer_norm": lambda x, w: F.layer_norm(x, (40,), w, w * 2),
    "layer_norm of two dimensions": lambda x, w: F.layer_norm(x, (4, 40), x[0], eps=0.1),
    "group_norm": lambda x, w: F.group_norm(x, 2, w[:4], w[4:8]),
    "normalize": lambda x, w: F.normalize(x * w, dim=1),
    "softmax": lambda x, w: (x * 0.5 + w).softmax(-1),
    "softmax across": lambda x, w: F.softmax(x, dim=0) + F.softmin(x, 0),
    "log_softmax": lambda x, w: F.log_softmax(x, -1, dtype=torch.float64),
    "causal softmax": lambda x, w: x.masked_fill(
        torch.ones_like(x).tril(9) == 0, -math.inf
    ).softmax(2),
    "triangles": lambda x, w: x.triu(2) + te.tril(x * w, -1, fill=3.0) + torch.tril(x),
    "sum": lambda x, w: (x * w).sum(-1),
    "sum of two": lambda x, w: torch.sum(x, dim=(0, 2), keepdim=True),
    "sum of all": lambda x, w: x.sum() + x.mean(),
    "mean and result": lambda x, w: (x.mean(2), x - x.mean(2).unsqueeze(-1)),
    "extremes": lambda x, w: (x.amax(-1) - torch.amin(x * w, 2), x.argmax(-1), x.argmin(2, True)),
    "max of a dimension": lambda x, w: (*x.max(-1), torch.min(x, dim=-1, keepdim=True).values),
    "max of all": lambda x, w: x / x.abs().max() + torch.min(x),
    "variances": lambda x, w: (x.var(-1) + x.std(2, False), *torch.var_mean(x, -1, correction=2)),
    "std of all": lambda x, w: (x.std(), *torch.std_mean(x, False)),
    "logsumexp": lambda x, w: torch.logsumexp(x + w, (1, 2)),
    "norms": lambda x, w: x.norm(dim=-1) + torch.norm(x, 1, 2) + x.norm(math.inf, -1),
    "vector_norm": lambda x, w: torch.linalg.vector_norm(x, dim=0, keepdim=True),
    "any and all": lambda x, w: ((x > 2).any(-1), (x * (x > -2)).all(2, True), (x > w).sum(-1)),
    "integers": lambda x, w: ((x * 8).int().sum(1), (x * 8).char().amax(1), (x > 0).amin(1)),
    "gather": lambda x, w: x.log_softmax(-1).gather(-1, classes(x, 3, 4, 1)),
    "cross_entropy of each": lambda x, w: F.cross_entropy(x[0], classes(x, 4), reduction="none"),
    "mse_loss": lambda x, w: F.mse_loss(x, x.cos()) + F.huber_loss(x, x * w, "sum"),
    "with logits": lambda x, w: F.binary_cross_entropy_with_logits(x, x.cos().abs()),
}
FUNCTIONS = IN_ONE_PASS | {
    "norm and rope": norm_and_rope,
    "in place": in_place,
    "two ways": lambda x, w: x / x.exp().sum(0) / x.exp().sum(-1, keepdim=True) + w / w.norm(),
    "of a cat": lambda x, w: torch.cat([x * 2, x[..., :7]], -1).softmax(-1),
    "of an expansion": lambda x, w: x[..., :1].expand(3, 4, 9).sum(-1) + w.expand(4, 40).sum(),
    "of one element": lambda x, w: (
        x[..., :1].softmax(-1) + x[:1].sum(0) + w[0].sum() + w[1].amax(0)
    ),
    "of nothing": lambda x, w: (
        x[:, :0].sum(1),
        x[:0].softmax(-1),
        x[..., :0].detach().logsumexp(-1).exp(),
    ),
    "cross_entropy": lambda x, w: F.cross_entropy(x.flatten(0, 1), classes(x, 12), ignore_index=7),
    "smoothed and weighted": lambda x, w: F.cross_entropy(
        x, classes(x, 3, 40, count=4), w[:4].abs().detach(), ignore_index=1, label_smoothing=0.1
    ),
    "of probabilities": lambda x, w: F.cross_entropy(x, x.sigmoid(), label_smoothing=0.2),
    "nll_loss": lambda x, w: F.nll_loss(x[1], classes(x, 4), w.abs().detach(), reduction="sum"),
    "kl_div": lambda x, w: F.kl_div(x.log_softmax(-1), (x * w).softmax(-1), reduction="batchmean"),
    "many norms": lambda x, w: [x := F.layer_norm(x.tanh(), (40,), w) for _ in range(9)][-1],
}

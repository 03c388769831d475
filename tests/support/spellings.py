"""Functions that between them use each of PyTorch's spellings of our ops."""

import math

import torch
import torch.nn.functional as F
from torch import nn

import torch_elemwise as te

x = torch.tensor([-7.5, -1.0, 0.0, 0.25, 2.0, 6.5])
y = torch.tensor([2.0, -3.0, 1.0, 0.25, 0.5, 4.0])


def in_place(a, b):
    total = a * 2
    alias = total
    total += b.double()
    total.mul_(3).clamp_(max=20)
    return F.relu(alias, inplace=True) - total / 2


def inverting(a, b):
    return ~(a > b) ^ (1 < b)  # noqa: SIM300


SPELLINGS = [
    lambda a, b: (a + b) * (a - 2) / (3 - b) + 1 / b - -a + abs(+a),
    lambda a, b: a // b + a % b + 7 // b + 7 % b + b**2 + 2**a,
    lambda a, b: ((a > b) & (a != 0)) | (a <= 1) ^ (b == 1) ^ (b < 2) ^ (a >= b),
    inverting,
    lambda a, b: torch.add(a, b, alpha=3) + a.sub(b, alpha=2) + torch.rsub(a, 5, alpha=2),
    lambda a, b: torch.div(a, b, rounding_mode="trunc") + a.div(b, rounding_mode="floor"),
    lambda a, b: torch.div(a.int(), (b * 4).int(), rounding_mode="trunc"),
    lambda a, b: torch.where(a > 0, a, b) + a.where(b > 1, 3.0) + y.where(a > 0, b),
    lambda a, b: a.masked_fill(b > 1, -math.inf),
    lambda a, b: a.long().masked_fill(b > 1, 2),
    lambda a, b: torch.max(a, b) - a.min(b) + a.clamp(0, 1) + torch.clip(a, max=b) + a.clamp_min(1),
    lambda a, b: F.gelu(a) + F.gelu(a, approximate="tanh") + F.silu(a) + F.hardswish(a),
    lambda a, b: F.softplus(a) + F.softplus(a, beta=2) + F.softplus(b, 0.5, 0.25),
    lambda a, b: F.relu6(a) + F.hardtanh(a) + F.hardsigmoid(a) + F.leaky_relu(a, 0.2),
    lambda a, b: nn.ReLU()(a) + nn.Sigmoid()(b) + nn.GELU()(a) + F.tanh(b),
    lambda a, b: torch.addcmul(a, a, b, value=2) + a.square() + b.abs().rsqrt() + a.erf().trunc(),
    lambda a, b: a.to(torch.float64) + b.to(dtype=torch.int8) + a.half().type_as(b) + a.to(y),
    lambda a, b: (a > 0).to(b.dtype) * torch.finfo((a * 2).dtype).eps,
    lambda a, b: torch.where((a / a).isnan(), torch.zeros_like(a), torch.full_like(b, 3)),
    lambda a, b: a * torch.tensor(2.0).sqrt() + torch.sub(input=a, other=b),
    lambda a, b: (1 - y) * a + 2 / y + y**2 + 2**y + (-y).exp(),
    in_place,
]


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(6))
        self.register_buffer("shift", torch.zeros(6))
        self.activation = nn.Hardtanh(-50, 50)
        self.eps = 1.0

    def plain(self, a):
        result = self.activation((1 + self.weight) * a.to(self.weight.dtype) + self.shift)
        return result * self.eps if self.training else result

    forward = te.fuse(plain)

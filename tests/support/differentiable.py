"""Inputs at which every op is smooth."""

import torch

from tests.support.checks import ELEMENTWISE
from torch_elemwise._ir.table import OPS

DIFFERENTIABLE = [
    name for name in ELEMENTWISE if not OPS[name].gives_bool and OPS[name].family != "bits"
]


def smooth_inputs(name, dtype=torch.float64):
    """They broadcast against each other, and the first is transposed."""
    x = torch.tensor([[-3.7, 0.3], [-0.8, 1.45], [0.6, 4.2]], dtype=dtype).t()
    y = torch.tensor([0.45, -1.15, 2.35], dtype=dtype)
    z = torch.tensor([[0.9], [3.1]], dtype=dtype)
    if name in ("sqrt", "rsqrt", "log", "log1p", "log2", "log10", "pow"):
        x = x.abs()
    if name == "acosh":
        x = x.abs() + 1
    if name in ("asin", "acos", "atanh", "erfinv"):
        x = x / 5
    if OPS[name].family == "bits":
        return [(x * 9).int(), (y * 2).int()][: OPS[name].arity]
    inputs = [tensor.requires_grad_() for tensor in (x, y, z)[: OPS[name].arity]]
    return [x > 0, *inputs[1:]] if name == "where" else inputs

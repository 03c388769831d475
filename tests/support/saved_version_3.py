"""The model behind tests/saved/version_3.pt2, and the same in PyTorch.

It has each statement that version 3 added, programs as export writes them, and the loss.
"""

import torch
import torch.nn.functional as F

import torch_elemwise as te
from tests.support import move_statements

CHECKS = ("check_index", "check_probability", "check_conversion", "check_not_nan")
NO_FAULT = len(CHECKS)

# The input x1 is the number of the check that fails.
_CHECKED = "version 3 inputs x0, x1 t0 = ne(x1, {}) t1 = {}(t0) t2 = where(t1, x0, 0) return t2"
# Sizes round as in Python, count as integers, and may come from numbers alone.
_SIZES = """version 3
inputs x0, x1
s0 = size(x0, -3)
s1 = sub(0, s0)
s2 = floor_divide(s1, 2)
s3 = remainder(s1, 7)
s4 = add(2, 3)
s5 = maximum(s2, -3)
t0 = iota(s0, dtype=int64)
t1 = mul_add(t0, s2, s3)
t2 = iota(s4, dtype=float64)
t3 = sub(t2, s5)
t4 = quantize(x0, s0, s5, dtype=int16)
t5 = mul(x0, x1)
t6 = cat(t5, 0)
return t1, t3, t4, t6"""
# A last permute sets the strides. Two reductions and both kinds of sum follow moves.
_ROWS = """version 3
inputs x0
t0 = permute(x0, 2, 0, 1)
t1 = sum(t0)
t2 = amax(x0)
t3 = cast(x0, dtype=float64)
t4 = sum_to(t3)
t5 = bitcast(x0, dtype=int32)
t6 = cast(x0, dtype=float8_e4m3fn)
t7 = bitcast(t6, dtype=uint8)
return t0, t1, t2, t4, t5, t7"""
_WITHOUT_INPUTS = "version 3 inputs t0 = iota(3, dtype=float32) return t0"
_LOSS_OPTIONS = {"reduction": "none", "ignore_index": 1, "label_smoothing": 0.125}


def norm_and_rotation(x, weight):
    first, second = (F.rms_norm(x, (4,), eps=1e-6) * weight[0]).chunk(2, -1)
    return torch.cat((-second, first), -1) * x.shape[1] + x.roll(1, 1).tril(), x[:, 1:].softmax(1)


class Statements(torch.nn.Module):
    def forward(self, x, weight, target, fault):
        run, losses = torch.ops.elemwise.fused, te.linear_cross_entropy
        extras = {"linear_bias": weight[:, 0], "weight": weight[:, 1].detach().abs()}
        under_autocast = None, None, "sum", -100, 0.0, None, torch.bfloat16
        return [
            *(run([x, fault], _CHECKED.format(*check))[0] for check in enumerate(CHECKS)),
            *run([x, weight], move_statements.STATEMENTS),
            *run([x, 0.75], _SIZES),
            *run([x], _ROWS),
            *run([], _WITHOUT_INPUTS),
            *te.fuse(norm_and_rotation)(x, weight),
            losses(x, weight, target),
            losses(x, weight, target, **extras, **_LOSS_OPTIONS, softcap=3.0),
            torch.ops.elemwise.linear_cross_entropy(
                x.detach(), weight.detach(), target, *under_autocast
            ),
        ]


def in_pytorch(x, weight, target, fault):
    rows, start = len(x), max(-len(x) // 2, -3)
    capped = 3 * (F.linear(x, weight, weight[:, 0]) / 3).tanh()
    rounded = F.linear(x.bfloat16(), weight.bfloat16()).detach().float()
    return [
        *[x] * len(CHECKS),
        *(result.contiguous() for result in move_statements.in_pytorch(x, weight)),
        torch.arange(rows) * (-rows // 2) + -rows % 7,
        torch.arange(5, dtype=torch.float64) - start,
        ((x * (1 / rows)).round() + start).short(),
        x * 0.75,
        x.permute(2, 0, 1),
        x.permute(2, 0, 1).sum(-1, keepdim=True),
        x.amax(-1, keepdim=True),
        x.double().sum(),
        x.view(torch.int32),
        x.to(torch.float8_e4m3fn).view(torch.uint8),
        torch.arange(3.0),
        *norm_and_rotation(x, weight),
        F.cross_entropy(F.linear(x, weight).mT, target),
        F.cross_entropy(capped.mT, target, weight[:, 1].detach().abs(), **_LOSS_OPTIONS),
        F.cross_entropy(rounded.mT, target, reduction="sum"),
    ]


def sample(rows=5, columns=7, fault=NO_FAULT):
    """The floats are quarters, so that their products are exact on any processor."""
    x = (torch.arange(rows * columns * 4) * 7 % 23 - 11).view(rows, columns, 4) / 4
    weight = torch.tensor([[0.5, -1, 0.25, 2], [-0.75, 1.5, 1, -0.5]])
    target = (torch.arange(rows * columns) % 3 == 0).long().view(rows, columns)
    return x.requires_grad_(), weight.requires_grad_(), target, torch.tensor(fault)


def export():
    any_size = dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)
    shapes = any_size, None, any_size, None
    return torch.export.export(Statements(), sample(6, 9), dynamic_shapes=shapes)

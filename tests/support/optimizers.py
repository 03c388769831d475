"""Parameters and gradients that the tests of the optimizer share."""

import torch

from tests.support.checks import assert_same_bits

WIDTHS = (32, 16, 8)
# Whole blocks of 128, a short last block, only a short one, no dimensions, and no elements.
SHAPES = [(6, 64), (7, 45), (5,), (), (0, 3)]


def parameters(shapes=SHAPES, dtype=torch.float32, device="cpu"):
    generator = torch.Generator().manual_seed(1)
    values = [torch.randn(shape, generator=generator) for shape in shapes]
    return [torch.nn.Parameter(x.to(device, dtype)) for x in values]


def train(optimizer, steps):
    """Takes steps with gradients that depend only on the step's number and on the shapes."""
    for step in steps:
        generator = torch.Generator().manual_seed(100 + step)
        for group in optimizer.param_groups:
            for p in group["params"]:
                p.grad = torch.randn(p.shape, generator=generator).to(p)
        optimizer.step()
    return optimizer


def tensors_of(optimizer):
    """Lists each parameter, followed by its state."""
    own = [p for group in optimizer.param_groups for p in group["params"]]
    return [x.detach().cpu() for p in own for x in (p, *optimizer.state.get(p, {}).values())]


def assert_same_run(found, expected):
    for ours, theirs in zip(tensors_of(found), tensors_of(expected), strict=True):
        assert_same_bits(ours, theirs)

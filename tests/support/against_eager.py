"""Compares a fused expression with eager PyTorch: its results, layouts, errors and gradients."""

import pytest
import torch
import torch.nn.functional as F

import torch_elemwise as te

ERRORS = AssertionError, RuntimeError, IndexError, ValueError, TypeError


def function_of(text):
    return eval(f"lambda x, i=None: {text}", {"torch": torch, "F": F, "inf": float("inf")})


def tensors_in(result):
    return [result] if isinstance(result, torch.Tensor) else list(result)


def in_some_layout(rng, shape, dtype=torch.float64):
    """Gives a tensor that is contiguous, channels-last, permuted or full of gaps."""
    order, kind = list(range(len(shape))), rng.randrange(4)
    if kind == 1 and len(shape) > 2:
        order = [0, *order[2:], 1]
    elif kind == 2:
        rng.shuffle(order)
    x = torch.randn([*[shape[dim] for dim in order], 1 + (kind == 3)]) * 3
    return x.to(dtype)[..., 0].permute(sorted(range(len(order)), key=order.__getitem__))


def strides_of(x):
    return [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1]


def gradients_of(results, x, order):
    """Gives the derivatives up to an order, each of a fixed random sum of the one before."""
    found, generator = [], torch.Generator().manual_seed(1)
    for remaining in range(order, 0, -1):
        if not (results := [y for y in results if y.requires_grad]):
            found.append(torch.zeros_like(x))
            continue
        seeds = [torch.randn(y.shape, generator=generator).to(y) for y in results]
        results = torch.autograd.grad(
            results, x, seeds, create_graph=remaining > 1, allow_unused=True, materialize_grads=True
        )
        found += results
    return found


def check(function, x, *others, order=1, fused=None, label="", has_strides=True):
    """Says whether eager gave a result. If it raises, the fused function must raise too."""
    fused = fused or te.fuse(function)
    x = x.detach().requires_grad_(x.is_floating_point() and order > 0)
    try:
        expected = tensors_in(function(x, *others))
    except ERRORS:
        with pytest.raises(ERRORS):
            pytest.fail(f"{label} gave {fused(x, *others)}")
        return False
    found = tensors_in(fused(x, *others))
    close = {"equal_nan": True, "msg": lambda text: f"{label} at {x.shape}: {text}"}
    torch.testing.assert_close(found, expected, **close)
    for ours, its in zip(found, expected, strict=True):
        assert ours.requires_grad == its.requires_grad, label
        if has_strides and its.numel():
            assert strides_of(ours) == strides_of(its), (label, x.shape, x.stride())
    if x.requires_grad:
        ours, its = (gradients_of(y, x, order) for y in (found, expected))
        torch.testing.assert_close(ours, its, **close)
    return True

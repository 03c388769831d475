"""The plain formula of te.linear_cross_entropy, inputs for it, and comparisons with it."""

import contextlib
from unittest import mock

import torch
import torch.nn.functional as F

import torch_elemwise as te
from torch_elemwise._training import cross_entropy_chunks as chunks


def plain(x, matrix, target, *, linear_bias=None, softcap=None, **options):
    logits = F.linear(x, matrix, linear_bias)
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    loss = F.cross_entropy(logits.reshape(-1, len(matrix)), target.reshape(-1), **options)
    return loss.view(target.shape) if options.get("reduction") == "none" else loss


def small_parts(rows=16, classes=32):
    """Makes a small call take several chunks and blocks."""
    limits = chunks._Limits(0, 0)
    return mock.patch.multiple(
        chunks,
        _ON_THE_CPU=limits,
        _ON_A_GPU=limits,
        _BYTES_FOR_A_CLASS=0,
        _FEWEST_ROWS=rows,
        _ROWS_BESIDE_A_BLOCK=rows,
        _FEWEST_CLASSES=classes,
    )


def head(batch=(41,), width=24, classes=75, dtype=torch.float32, device="cpu", ignored=0.2):
    """Gives an input, a weight, a bias and targets, of which some are ignored."""
    x, matrix = torch.randn(*batch, width), torch.randn(classes, width) * 0.3
    target = torch.randint(classes, batch).masked_fill(torch.rand(batch) < ignored, -100)
    leaves = [y.to(device, dtype).requires_grad_() for y in (x, matrix, torch.randn(classes))]
    return *leaves, target.to(device)


def outcome(function, x, matrix, bias, target, seed=None, autocast=None, **options):
    """Gives the loss, and the gradient of each tensor that needs one."""
    with torch.autocast(x.device.type, autocast) if autocast else contextlib.nullcontext():
        loss = function(x, matrix, target, linear_bias=bias, **options)
    leaves = [y for y in (x, matrix, bias) if y is not None and y.requires_grad]
    if seed is None:
        seed = torch.linspace(0.7, -1.3, loss.numel()).view(loss.shape)
    seed = torch.as_tensor(seed).to(loss).expand_as(loss)
    return [loss.detach(), *(torch.autograd.grad(loss, leaves, seed) if leaves else ())]


def assert_as_plain(*arguments, function=te.linear_cross_entropy, **options):
    found, expected = (outcome(f, *arguments, **options) for f in (function, plain))
    assert [y.device for y in found] == [y.device for y in expected]
    torch.testing.assert_close(*([y.cpu() for y in x] for x in (found, expected)), equal_nan=True)


def assert_as_accurate(x, matrix, bias, target, autocast=None, slack=1.1, **options):
    """Compares the distances from float64's results, ours and those of the plain formula."""
    ours, theirs = (
        outcome(f, x, matrix, bias, target, autocast=autocast, **options)
        for f in (te.linear_cross_entropy, plain)
    )
    wide = [y.detach().double().requires_grad_(y.requires_grad) for y in (x, matrix, bias)]
    if options.get("weight") is not None:
        options["weight"] = options["weight"].double()
    exact = outcome(plain, *wide, target, **options)
    assert [y.dtype for y in ours] == [y.dtype for y in theirs]
    # The loss is one number, whose error may be small by chance.
    torch.testing.assert_close(ours[0], theirs[0], rtol=2e-3, atol=2e-3)
    for own, other, true in zip(ours[1:], theirs[1:], exact[1:], strict=True):
        assert (own - true).norm() <= slack * (other - true).norm()

"""te.linear_cross_entropy takes little memory, and computes no product that it can do without."""

import functools

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import torch_elemwise as te
from benchmarks.measure import peak_bytes
from tests.support.linear_losses import assert_as_plain, head, outcome, plain, small_parts
from torch_elemwise._runtime import processor
from torch_elemwise._training import cross_entropy_chunks as chunks
from torch_elemwise._training import products


@pytest.fixture
def multiplications(monkeypatch):
    counts, multiply = [], products.multiply

    def counted(out, left, *rest):
        counts.append(out.numel() * left.shape[1])
        multiply(out, left, *rest)

    monkeypatch.setattr(processor, "is_slow_in", lambda dtype: dtype.itemsize == 2)
    for module in (chunks, products):
        monkeypatch.setattr(module, "multiply", counted)
    return counts


def checkpointed(*args, **kwargs):
    return checkpoint(te.linear_cross_entropy, *args, use_reentrant=False, **kwargs)


@pytest.mark.parametrize(
    ("dtype", "trained", "reduction", "function", "count"),
    [
        (torch.float32, "input weight", "mean", te.linear_cross_entropy, 3),
        (torch.float32, "input", "none", te.linear_cross_entropy, 2),
        (torch.float32, "weight", "sum", te.linear_cross_entropy, 2),
        (torch.float32, "", "mean", te.linear_cross_entropy, 1),
        (torch.float32, "input weight", "none", te.linear_cross_entropy, 4),
        (torch.float32, "input weight", "mean", checkpointed, 4),
        (torch.bfloat16, "input weight", "mean", te.linear_cross_entropy, 4),
        (torch.bfloat16, "input", "mean", te.linear_cross_entropy, 2),
    ],
)
def test_the_number_of_products(dtype, trained, reduction, function, count, multiplications):
    x, matrix, _, target = head(dtype=dtype, ignored=0.5)
    x.requires_grad_("input" in trained), matrix.requires_grad_("weight" in trained)
    with small_parts():
        outcome(function, x, matrix, None, target, reduction=reduction)
    assert sum(multiplications) == count * (target != -100).sum() * matrix.numel()


def test_no_grad_takes_one_product(multiplications):
    x, matrix, _, target = head(ignored=0)
    with torch.no_grad():
        te.linear_cross_entropy(x, matrix, target)
    assert sum(multiplications) == len(x) * matrix.numel()


def bytes_beyond_gradients(function, rows, dtype, autocast):
    x, matrix, _, target = head((rows,), 8, 4096, dtype, ignored=0)
    peak = peak_bytes(lambda: outcome(function, x, matrix, None, target, autocast=autocast))
    return peak - x.nbytes - matrix.nbytes


@pytest.mark.parametrize(
    ("dtype", "autocast"),
    [(torch.float32, None), (torch.bfloat16, None), (torch.float32, torch.bfloat16)],
)
def test_memory_is_a_sixth_and_level(dtype, autocast, monkeypatch):
    # What oneDNN takes for a product of halves depends on the processor.
    monkeypatch.setattr(processor, "is_slow_in", lambda dtype: dtype.itemsize == 2)
    measured = functools.partial(bytes_beyond_gradients, dtype=dtype, autocast=autocast)
    short, long = (measured(te.linear_cross_entropy, rows) for rows in (1024, 4096))
    assert short <= measured(plain, 1024) / 6
    assert long <= 1.1 * short


def test_a_half_inputs_gradient_in_float32_is_freed_before_the_weights_is_made(monkeypatch):
    monkeypatch.setattr(processor, "is_slow_in", lambda dtype: dtype.itemsize == 2)
    x, matrix, _, target = head((1024,), 256, 2048, torch.bfloat16, ignored=0)
    run = functools.partial(outcome, te.linear_cross_entropy, x, matrix, None, target)
    with small_parts(64, 128):
        run()
        assert peak_bytes(run) < 3 * x.nbytes + matrix.nbytes


def test_a_function_with_fallback_takes_no_more_memory():
    fused = te.fuse(lambda *args, **_: te.linear_cross_entropy(*args), fallback=True)
    inside, alone = (
        bytes_beyond_gradients(f, 256, torch.float32, None)
        for f in (fused, te.linear_cross_entropy)
    )
    assert inside <= 1.1 * alone


def bytes_held_by(function):
    with torch.profiler.profile(profile_memory=True) as profile:
        _ = function()
    events = profile.profiler.kineto_results.events()
    return sum(x.nbytes() for x in events if x.name() == "[memory]")


def test_few_rows_and_checkpoints_hold_no_gradient_of_the_weight():
    x, matrix, bias, target = head((70,), 128, 8192)
    assert bytes_held_by(lambda: te.linear_cross_entropy(x, matrix, target)) > matrix.nbytes
    assert bytes_held_by(lambda: checkpointed(x, matrix, target)) < x.nbytes
    x, target = x[:8], target[:8]
    assert bytes_held_by(lambda: te.linear_cross_entropy(x, matrix, target)) < 2 * x.nbytes
    assert_as_plain(x, matrix, bias, target)


def test_the_backward_pass_copies_no_gradient():
    x, matrix, _, target = head((70,), 64, 512)
    loss = te.linear_cross_entropy(x, matrix, target) / 3
    assert peak_bytes(loss.backward) < x.nbytes


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_each_formula_is_replayed_in_one_pass(dtype):
    options = {"weight": torch.rand(75), "label_smoothing": 0.1, "softcap": 5.0}
    outcome(te.linear_cross_entropy, *head(dtype=dtype), reduction="none", **options)
    for fused in (chunks.losses_of_chunk, chunks.to_gradient_of_block):
        assert "pass 1 of 1" in str(fused)
        assert "pass 2" not in str(fused)
        assert all(calls.replays for calls in fused._calls.values())

"""Scans on CUDA: their order, and each way in which they are divided among threads."""

import random

import pytest
import torch

import torch_elemwise as te
from tests.support.checks import INF, IS_INTERPRETED, NAN, NO_GPU, assert_same_bits
from tests.support.gpu_layouts import (
    BF16,
    F16,
    F32,
    F64,
    SEEDS,
    any_shape,
    in_any_layout,
    integers,
    laid_out,
    on_gpu,
)
from tests.support.on_device import HUGE, LARGE

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(bool(NO_GPU), reason=NO_GPU)]

SCANS = {
    "cumsum": lambda x, dim: x.cumsum(dim),
    "cumprod": lambda x, dim: x.cumprod(dim),
    "logcumsumexp": lambda x, dim: x.logcumsumexp(dim),
    "cummax": lambda x, dim: x.cummax(dim)[0],
    "cummin": lambda x, dim: x.cummin(dim)[0],
    "prod": lambda x, dim: x.prod(dim),
}


def fused_on_gpu(function, *given, elements=0):
    return on_gpu(te.fuse(function), *given, elements=elements)[0][0]


def prefixes(totals):
    """Gives, along the last dimension, the sums of what comes before, in the documented order."""
    if (length := totals.shape[-1]) == 1:
        return torch.zeros_like(totals)
    even, odd = torch.nn.functional.pad(totals, (0, length % 2)).unflatten(-1, (-1, 2)).unbind(-1)
    before = prefixes(even + odd)
    return torch.stack([before, before + even], -1).flatten(-2)[..., :length]


def ordered_cumsum(x, dim):
    terms = x.to(torch.promote_types(x.dtype, F32)).movedim(dim, -1)
    return (prefixes(terms) + terms).movedim(-1, dim).to(x.dtype)


def gradient_of(function):
    def run(x, seed):
        return torch.autograd.grad(function(x.requires_grad_()), x, seed)

    return run


# Each with a shape, the dimension that is scanned, a dtype and a layout.
DIVISIONS = {
    "one run": ((300, 4), 1, F32, {}),
    "short rows": ((70, 24), 1, BF16, {}),
    "a block for each row": ((3, 3072), 1, BF16, {}),
    "parts": ((2, 60_000), 1, F32, {}),
    "parts of an odd length": ((140_001,), 0, F64, {}),
    "side by side": ((2, 1000, 72), 1, BF16, {}),
    "side by side and short": ((5, 3, 256), 1, F32, {}),
    "side by side and misaligned": ((700, 35), 0, F16, {}),
    "three side by side": ((5000, 3), 0, F32, {}),
    "many parts": ((9000, 32), 0, F32, {}),
    "a transposed input": ((64, 300), 1, F32, {"order": [1, 0]}),
    "a transposed result": ((304, 64), 0, BF16, {"order": [1, 0]}),
}


@pytest.mark.parametrize("name", DIVISIONS)
def test_a_cumsum_and_its_gradient_have_the_documented_order(name):
    shape, dim, dtype, layout = DIVISIONS[name]
    x = laid_out(torch.randn(shape).to(dtype), **layout)
    fused = te.fuse(lambda x: x.cumsum(dim))
    (result,), _ = on_gpu(fused, x, elements=LARGE)
    assert_same_bits(result, ordered_cumsum(x, dim))
    (gradient,), _ = on_gpu(gradient_of(fused), x, x, elements=LARGE)
    assert_same_bits(gradient, ordered_cumsum(x.flip(dim), dim).flip(dim))


@pytest.mark.skipif(IS_INTERPRETED, reason="its blocks run one after the other")
@pytest.mark.parametrize("shape", [(2**24 + 4,), (2**19, 32), (2**14, 2048)])
def test_blocks_that_wait_for_each_other_always_give_the_same_bits(shape):
    fused, x = te.fuse(lambda x: x.cumsum(0)), torch.randn(shape, device="cuda")
    expected = ordered_cumsum(x, 0)
    assert all(torch.equal(fused(x), expected) for _ in range(20))


@pytest.mark.parametrize("seed", SEEDS)
def test_a_row_gives_the_same_bits_in_any_layout(seed):
    rng = random.Random(seed)
    scan, shape = list(SCANS.values())[seed % len(SCANS)], any_shape(rng, 40_000)
    dim, flipped = rng.randrange(len(shape)), [i for i in range(len(shape)) if rng.random() < 0.3]
    x = (torch.randn(shape) / 8 + 1).to(rng.choice([F16, BF16, F32, F64]))
    given = in_any_layout(x.flip(flipped), rng)
    elements = rng.choice([0, LARGE, HUGE])
    result = fused_on_gpu(lambda x: scan(x.flip(flipped), dim), given, elements=elements)
    torch.testing.assert_close(result, scan(x.double(), dim).to(x.dtype))
    rows = x.movedim(dim, -1).contiguous()
    dense = fused_on_gpu(lambda x: scan(x, -1), rows.view(-1, shape[dim]))
    in_rows = result.movedim(dim, -1) if result.dim() == x.dim() else result
    assert_same_bits(in_rows.reshape(dense.shape), dense)


@pytest.mark.parametrize("name", ["cumsum", "cummax", "cummin", "prod"])
def test_integers_are_exact(name):
    x = torch.randint(-(2**62), 2**62, (2, 9001)) | 1
    assert torch.equal(fused_on_gpu(lambda x: SCANS[name](x, 1), x), SCANS[name](x, 1))


@pytest.mark.parametrize("name", ["logcumsumexp", "cummax", "cumprod"])
def test_special_values_pass_from_part_to_part(name):
    x = torch.ones(4, 20_000)
    x[0, 5], x[1, :9000], x[2, 7::5000], x[3, 8191] = NAN, -INF, INF, 0
    result = fused_on_gpu(lambda x: SCANS[name](x, 1), x)
    torch.testing.assert_close(result, SCANS[name](x.double(), 1).float(), equal_nan=True)


def test_a_stretch_of_a_product_may_leave_the_range_of_float32():
    x = torch.tensor([[1e-18, 1e-18, 1e30, 1e30], [0, 1, 1e30, 1e30]])
    x = torch.nn.functional.pad(x, (0, 4), value=1)
    torch.testing.assert_close(fused_on_gpu(lambda x: x.cumprod(1), x), x.cumprod(1))


@pytest.mark.parametrize(("shape", "dim"), [((2, 9000), 1), ((300, 40), 0)])
@pytest.mark.parametrize("name", ["cumprod", "logcumsumexp", "cummax"])
def test_gradients_that_are_recurrences(name, shape, dim):
    def function(x):
        return SCANS[name](x, dim)

    x, seed = torch.randn(shape, dtype=F64) / 100 + 1, integers(*shape, dtype=F64)
    (found,), _ = on_gpu(gradient_of(te.fuse(function)), x, seed)
    torch.testing.assert_close(found, *gradient_of(function)(x.clone(), seed))


def test_a_graph_replays_a_scan_whose_rows_have_parts():
    fused, x = te.fuse(lambda x: x.cumsum(1)), torch.zeros(2, 60_000, device="cuda")
    fused(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = fused(x)
    for _ in range(2):  # the second replay finds the first one's totals in its scratch memory
        x.copy_(terms := integers(*x.shape))
        graph.replay()
        assert torch.equal(result.cpu(), terms.cumsum(1))

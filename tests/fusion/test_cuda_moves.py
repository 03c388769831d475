"""Flips and look-ups on CUDA, in each of the layouts that kernels tell apart."""

import contextlib
import random

import pytest
import torch
import torch.nn.functional as F

import torch_elemwise as te
from tests.support.checks import IS_INTERPRETED, NO_GPU, short_name
from tests.support.gpu_layouts import (
    BF16,
    F32,
    F64,
    SEEDS,
    any_shape,
    in_any_layout,
    integers,
    laid_out,
    on_gpu,
)
from tests.support.on_device import HUGE, LARGE, generated_sources

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(bool(NO_GPU), reason=NO_GPU)]


def check(function, *given, elements=LARGE):
    """The fused function gives on the GPU exactly what the plain one gives on the CPU."""
    (result,), _ = on_gpu(te.fuse(function), *given, elements=elements)
    torch.testing.assert_close(result, function(*given), rtol=0, atol=0)


def check_gradient(function, table, indices, elements=LARGE):
    def gradient_of(run):
        return lambda x, i, seed: torch.autograd.grad(run(x.requires_grad_(), i), x, seed)

    seed = integers(*function(table, indices).shape, dtype=table.dtype)
    (found,), _ = on_gpu(gradient_of(te.fuse(function)), table, indices, seed, elements=elements)
    (expected,) = gradient_of(function)(table.double(), indices, seed.double())
    assert torch.equal(found, expected.to(table.dtype))


@contextlib.contextmanager
def deterministic(is_on=True):
    torch.use_deterministic_algorithms(is_on)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


# Flips


@pytest.mark.parametrize("dtype", [torch.int8, BF16, F32, F64], ids=short_name)
def test_runs_that_go_backwards(dtype):
    # The offsets give each alignment to the end of a row, and the last length leaves a short run.
    for length, offset, gap in (256, 0, 0), (256, 2, 0), (262, 10, 10):
        x = laid_out(torch.randint(100, (5, length)).to(dtype), offset=offset, gap=gap)
        check(lambda x: x.flip(1) - x, x)


FLIPPED = {
    "transposed": lambda x, y: y + x.t().contiguous().flip(0, 1).t() + x.view(64, 48).t().flip(1),
    "pairs": lambda x, y: x[:, ::2].flip(1) - x[:, 1::2].flip(1),
    "shared": lambda x, y: x.view(48, 32, 2) * y[:, :32, None].flip(1),
    "rows": lambda x, y: (x.flip(1) * y).sum(1),
    "columns": lambda x, y: (x.flip(0, 1) * y).sum(0),
    "iota": lambda x, y: x * torch.arange(64, device=x.device).flip(0),
    "picked by an iota": lambda x, y: torch.where(
        torch.arange(64, device=x.device).flip(0) == y[:, :1].long() + 9, x, 0
    ).sum(1),
    "reflected": lambda x, y: F.pad(x[None], (8, 8, 1, 2), "reflect") * 2,
}


@pytest.mark.parametrize("name", FLIPPED)
def test_a_flip_among(name):
    check(FLIPPED[name], integers(48, 64), integers(48, 64))


@pytest.mark.parametrize(("dtype", "shift"), [(BF16, 3), (F32, -6), (torch.int8, 1)])
def test_results_that_start_at_a_misaligned_place(dtype, shift):
    def function(x):
        return torch.where(torch.arange(320, device=x.device) < 99, x, -x).roll(shift, 1) * x.flip(
            1
        )

    check(function, integers(3, 320, dtype=dtype))


@pytest.mark.parametrize("seed", SEEDS)
def test_flips_in_any_layout(seed):
    rng = random.Random(seed)
    shape, dtype = any_shape(rng), rng.choice([torch.int8, BF16, F32, F64])
    first, second = ([i for i in range(len(shape)) if rng.random() < 0.6] for _ in range(2))
    reduced = rng.choice([None, rng.randrange(len(shape))])

    def function(x, y):
        both = x.flip(first) * y.flip(second)
        return both if reduced is None else both.amax(reduced)

    x, y = (in_any_layout(integers(*shape, dtype=dtype), rng) for _ in range(2))
    check(function, x, y, elements=rng.choice([0, LARGE, HUGE]))


def far_apart(rows):
    """Gives a copy on the GPU whose rows lie more than 2^31 elements apart."""
    stride = 2**31 + 64
    memory = torch.empty(stride + rows.shape[1], dtype=rows.dtype, device="cuda")
    copy = memory.as_strided(rows.shape, (stride, 1))
    for target, row in zip(copy, rows, strict=True):
        target.copy_(row)
    return copy


def test_offsets_past_32_bits():
    x, indices = torch.randint(100, (2, 64), dtype=torch.int8), torch.tensor([1, 0, 1])
    for function in (lambda x, i: x.flip(0) + 1, lambda x, i: x[i], lambda x, i: x.flip(0)[i]):
        found = te.fuse(function)(far_apart(x), indices.cuda())
        assert torch.equal(found.cpu(), function(x, indices))


# Look-ups

LOOK_UPS = {
    "whole rows": (lambda x, i: F.embedding(i, x), (50, 64), (7, 9), BF16),
    "odd rows": (lambda x, i: F.embedding(i, x), (50, 7), (70,), F32),
    "flipped rows": (lambda x, i: x.flip(0, 1).index_select(0, i), (50, 16), (33,), F32),
    "elements": (lambda x, i: x.gather(1, i), (5, 50), (5, 300), F32),
    "down columns": (lambda x, i: x.gather(0, i), (50, 6), (71, 6), F64),
    "a middle dimension": (lambda x, i: x.index_select(1, i), (3, 50, 8), (40,), F32),
    "one index": (lambda x, i: x.index_select(1, i), (9, 50), (1,), F32),
}


@pytest.mark.parametrize("name", LOOK_UPS)
def test_a_look_up_and_its_gradient(name):
    function, shape, chosen, dtype = LOOK_UPS[name]
    table, indices = torch.randn(shape).to(dtype), torch.randint(50, chosen)
    check(function, table, indices)
    for is_on in False, True:
        with deterministic(is_on):
            check_gradient(function, table, indices)


@pytest.mark.parametrize("seed", SEEDS)
def test_look_ups_in_any_layout(seed):
    rng = random.Random(seed)
    shape, dtype = any_shape(rng, 4000), rng.choice([torch.bool, BF16, F32, F64])
    dim, flipped = rng.randrange(len(shape)), [i for i in range(len(shape)) if rng.random() < 0.3]
    chosen = [*shape[:dim], rng.choice([1, 5, 16]), *shape[dim + 1 :]]
    if seed % 2:
        look_up, indices = torch.gather, torch.randint(shape[dim], chosen)
    else:
        look_up, indices = torch.index_select, torch.randint(shape[dim], [chosen[dim]]).int()

    def function(x, i):
        return look_up(x.flip(flipped), dim, i.flip(0))

    given = in_any_layout(integers(*shape, dtype=dtype), rng), in_any_layout(indices, rng)
    elements = rng.choice([0, LARGE, HUGE])
    check(function, *given, elements=elements)
    if dtype.is_floating_point:
        with deterministic(rng.random() < 0.4):
            check_gradient(function, *given, elements=elements)


def test_a_deterministic_gradient_takes_no_atomics():
    table = torch.zeros(3, 8, device="cuda", requires_grad=True)
    indices, seed = torch.randint(3, (5000,)).cuda(), torch.randn(5000, 8).cuda()
    result = te.fuse(F.embedding)(indices, table)
    for is_on in False, True:
        with deterministic(is_on), generated_sources() as sources:
            runs = [torch.autograd.grad(result, table, seed, retain_graph=True) for _ in range(3)]
        assert any("scatter_add<" in source for source in sources) != is_on
    assert all(torch.equal(x, runs[0][0]) for (x,) in runs)


@pytest.mark.parametrize("is_deterministic", [False, True])
@pytest.mark.parametrize("name", ["elements", "whole rows"])
def test_a_graph_replays_a_look_up_and_its_gradient(name, is_deterministic):
    if IS_INTERPRETED and (is_deterministic or name == "whole rows"):
        pytest.skip("it needs PyTorch's ops, which a graph of the simulated GPU cannot hold")
    function, shape, chosen, _ = LOOK_UPS[name]
    table, indices = integers(*shape), torch.randint(50, chosen)
    seed = integers(*function(table, indices).shape)

    def step(run, table, indices, seed):
        result = run(table.requires_grad_(), indices)
        return result.detach(), *torch.autograd.grad(result, table, seed)

    fused, graph = te.fuse(function), torch.cuda.CUDAGraph()
    given = table.cuda(), torch.zeros_like(indices).cuda(), seed.cuda()
    with deterministic(is_deterministic):
        step(fused, *given)
        with torch.cuda.graph(graph):
            results = step(fused, *given)
    given[1].copy_(indices)
    graph.replay()
    torch.testing.assert_close(results, step(function, table, indices, seed), check_device=False)

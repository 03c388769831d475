"""torch.compile with CUDA graphs. test_compile_for_gpu.py has what shows without a GPU."""

import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor.cudagraph_trees import get_manager

from tests.integration import graph_cases
from tests.support.checks import NO_HARDWARE, assert_same_bits

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(bool(NO_HARDWARE), reason=NO_HARDWARE)]
# Inductor warms up, records and then replays, and does so anew for each integer.
CHANGING = [(s, n) for n in (3, 5, 3) for s in (0.05, 0.07, 0.11, 0.13)]


@pytest.fixture(autouse=True)
def uses_cuda_graphs():
    torch.compiler.reset()
    counters.clear()
    yield
    assert not counters["inductor"]["cudagraph_skips"]
    assert list(get_manager(torch.cuda.current_device(), create_if_none_exists=False).get_roots())
    torch.compiler.reset()


def compiled(function, **options):
    return torch.compile(function, mode="reduce-overhead", fullgraph=True, **options)


def assert_same(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        assert_same_bits(result.detach().cpu(), wanted.detach())


def test_literal_numbers():
    def function(x, q, scales):
        return graph_cases.mixed(x, q, scales, 0.05, 3)

    run, (x, q, scales) = compiled(function), graph_cases.inputs()
    for step in range(4):
        inputs = x + step, q + step, scales
        assert_same(run(*[tensor.cuda() for tensor in inputs]), function(*inputs))


@pytest.mark.parametrize("kind", [float, torch.tensor])
def test_no_number_is_replayed_stale(kind):
    run, inputs = compiled(graph_cases.mixed, dynamic=True), graph_cases.inputs()
    on_gpu = [tensor.cuda() for tensor in inputs]
    for s, n in CHANGING:
        assert_same(run(*on_gpu, kind(s), n), graph_cases.mixed(*inputs, kind(s), n))


@pytest.mark.parametrize("dynamic", [False, True])
def test_training(dynamic):
    def step(function, x, s, n):
        leaf = x.clone().requires_grad_()
        result = function(leaf, s, n)
        return result, *torch.autograd.grad(result, leaf, x)

    run, x = compiled(graph_cases.trained, dynamic=dynamic), graph_cases.inputs()[0]
    for s, n in CHANGING if dynamic else CHANGING[:1] * 4:
        torch.compiler.cudagraph_mark_step_begin()
        assert_same(step(run, x.cuda(), s, n), step(graph_cases.trained, x, s, n))

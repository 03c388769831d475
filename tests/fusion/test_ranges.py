"""A pure function that calls `torch.arange` is replayed, and its kernels count the positions."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

import torch_elemwise as te
from tests.support.checks import HAS_TORCHSCRIPT, NO_GPU, allocated_by, runs_python
from tests.support.machine_code import assert_same_both_ways


def grid(x, start):
    return torch.arange(start, start + x.numel(), device=x.device).view(x.shape)


def written(x, start):
    positions = torch.arange(len(x))
    positions[1:] += start
    return positions, x * positions[:, None]


FUNCTIONS = {
    "alone": lambda x, start: torch.arange(start, start + len(x)),
    "grid": lambda x, start: x + grid(x, start) % 7,
    "transposed": lambda x, start: x.t() + (grid(x, start).t() & 7),
    "flipped": lambda x, start: x + (grid(x, start).flip(0, 1).int() & 7),
    "in rows": lambda x, start: (x + (grid(x, start) & 7)).softmax(-1),
    "along rows": lambda x, start: (x * (torch.arange(start, start + x.shape[1]) & 7)).sum(-1),
    "one": lambda x, start: x * (grid(x, start)[1, 1] & 7),
    "step": lambda x, start: x[:, :1] * torch.arange(2, 2 + x.shape[1], 3, dtype=torch.float32),
    "empty": lambda x, start: torch.cat([x[0], torch.arange(start, start, dtype=torch.float32)]),
    "causal": lambda x, start: x.masked_fill(
        torch.arange(x.shape[1]) > torch.arange(3, 3 + len(x))[:, None], 0
    ),
    "index": lambda x, start: x[torch.arange(1, len(x), 2, dtype=torch.int32)],
    "target": lambda x, start: F.cross_entropy(x.t(), torch.arange(x.shape[1]) // x.shape[1]),
    "bits": lambda x, start: grid(x, start).view(torch.float64).view(torch.int64) + 1,
    "written": written,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_gradients(name):
    function, fused = FUNCTIONS[name], te.fuse(FUNCTIONS[name])
    for shape, start in [((5, 70), 3), ((9, 33), 0), ((2, 2), 2**31 - 2), ((4, 300), 2**40 + 1)]:
        x = torch.randn(shape, requires_grad=True)
        found, expected = fused(x, start), function(x, start)
        torch.testing.assert_close(found, expected, check_stride=True)
        assert not runs_python(function, lambda: fused(x, start))  # noqa: B023
        if isinstance(found, torch.Tensor) and found.requires_grad:
            gradients = [torch.autograd.grad(y.sin().sum(), x) for y in (found, expected)]
            torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)
    assert_same_both_ways(fused, torch.randn(5, 70), 2**30)


def test_transforms_modes_and_compilers():
    function, x = FUNCTIONS["grid"], torch.randn(3, 5, 7)
    fused, expected = te.fuse(function), function(x[0], 2**40)
    assert fused(x[0], 2**40).equal(expected)
    with FlopCounterMode(display=False):
        assert fused(x[0], 2**40).equal(expected)
    assert torch.vmap(fused, (0, None))(x, 2**40)[0].equal(expected)
    assert torch.compile(fused, backend="aot_eager", fullgraph=True)(x[0], 2**40).equal(expected)


@pytest.mark.parametrize(
    "text",
    [
        "0.5, 5",
        "-2, 3",
        "9, 4, -1",
        "0, 1, 0.2",
        "end=5",
        "2**60, 2**60 + 5",
        "0, 5 * 2**60, 2**60",
        "126, 131, dtype=torch.int8",
        "1000, 1005, dtype=torch.bfloat16",
        "5, requires_grad=False",
    ],
)
def test_other_forms_are_pytorchs(text):
    function, x = eval(f"lambda x: x + torch.arange({text})"), torch.randn(5)
    assert te.fuse(function)(x).equal(function(x))


@pytest.mark.parametrize("bounds", [(5, 2, 1), (0, 5, 0)])
def test_bad_bounds_raise(bounds):
    fused = te.fuse(lambda x, *bounds: x + torch.arange(*bounds))
    fused(torch.ones(1), 0, 5, 1)
    with pytest.raises((RuntimeError, ValueError), match="step"):
        fused(torch.ones(1), *bounds)


def test_a_replay_does_not_serve_positions_past_its_limit():
    fused, x = te.fuse(FUNCTIONS["alone"]), torch.ones(3)
    for start in (5, 2**53 - 3, 2**60, 2**61 + 7):
        assert fused(x, start).tolist() == [start, start + 1, start + 2]


def test_a_first_call_keeps_no_argument():
    x = torch.ones(3, 4)
    reference = weakref.ref(x)
    gc.disable()
    try:
        te.fuse(FUNCTIONS["grid"])(x, 5)
        del x
        assert reference() is None
    finally:
        gc.enable()


def test_the_positions_take_no_memory():
    fused, x = te.fuse(lambda x, start: x.add_(grid(x, start) & 7)), torch.zeros(100, 100)
    fused(x, 5)
    assert allocated_by(lambda: fused(x, 9)) < 100


@pytest.mark.cuda
@pytest.mark.skipif(bool(NO_GPU), reason=NO_GPU)
@pytest.mark.parametrize("name", ["transposed", "flipped", "in rows", "one"])
def test_on_cuda(name):
    x, fused = torch.randn(5, 70), te.fuse(FUNCTIONS[name])
    for start in (3, 2**31 - 2):
        torch.testing.assert_close(fused(x.cuda(), start).cpu(), FUNCTIONS[name](x, start))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.skipif(not HAS_TORCHSCRIPT, reason="this torch has no TorchScript")
@pytest.mark.parametrize("fallback", [False, True])
def test_torchscript_traces_the_plain_function(fallback):
    fused = te.fuse(lambda x: x * 2 + torch.arange(x.shape[1]), fallback=fallback)
    for _ in range(2):
        traced = torch.jit.trace(lambda x: fused(x), torch.ones(4, 9))
        assert traced(torch.ones(1, 3)).tolist() == [[2, 3, 4]]

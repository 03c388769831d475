"""te.optimize and the backend fuse flips, pads and scans, and leave look-ups and products."""

import pytest
import torch
import torch.nn.functional as F

from benchmarks.time_steps import edge_strength, heat_step, ray_weights, returns_by_cumsum
from tests.support.against_eager import check
from tests.support.routes import optimized, through_the_backend

MOVES_AND_SCANS = {"flip", "roll", "constant_pad_nd", "reflection_pad2d", "cumsum", "cumprod"}
MOVES_AND_SCANS |= {"diff", "cummax", "one_hot"}


def slopes(x):
    return x.tanh().diff(2).abs()


def drawdown(x):
    return x - (x * 2).cummax(-1).values


def pytorchs_ops(function, *inputs):
    function(*inputs)
    with torch.profiler.profile() as profile:
        function(*inputs)
    return {event.name.removeprefix("aten::") for event in profile.events()}


@pytest.mark.parametrize("route", [optimized, through_the_backend])
@pytest.mark.parametrize(
    ("function", "count"),
    [
        *[(x, 1) for x in (heat_step, edge_strength, slopes, drawdown)],
        *[(x, 2) for x in (returns_by_cumsum, ray_weights)],
    ],
)
def test_they_join_regions(function, count, route):
    inputs = [torch.rand(3, 20, 40) + 0.5 for _ in range(count)]
    fused = route(function, *inputs)
    assert pytorchs_ops(function, *inputs) & MOVES_AND_SCANS
    assert not pytorchs_ops(fused, *inputs) & MOVES_AND_SCANS
    check(function, *inputs, fused=fused)


def test_a_scan_of_halves_is_rounded_at_its_node():
    def function(x):
        return (x * 3).cumsum(1) - 200

    x = torch.randint(5, (4, 90)).bfloat16()
    assert torch.equal(optimized(function, x)(x), function(x))


def test_look_ups_and_products_stay():
    def function(x, index):
        return F.linear(F.embedding(index, x * 2).sin() + 1, x).relu() * 2

    inputs = torch.randn(5, 40), torch.randint(5, (3,))
    assert {"embedding", "linear"} <= pytorchs_ops(optimized(function, *inputs), *inputs)

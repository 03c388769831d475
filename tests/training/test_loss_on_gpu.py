"""te.linear_cross_entropy on CUDA."""

import pytest
import torch

import torch_elemwise as te
from tests.support.as_a_user import python
from tests.support.checks import NO_GPU, NO_HARDWARE
from tests.support.linear_losses import (
    assert_as_accurate,
    assert_as_plain,
    head,
    outcome,
    small_parts,
)

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(bool(NO_GPU), reason=NO_GPU)]


@pytest.fixture(autouse=True)
def _in_small_parts():
    with small_parts(32, 48):
        yield


def test_float32():
    x, matrix, bias, target = head(device="cuda")
    assert_as_plain(x, matrix, bias, target)
    assert_as_plain(x, matrix, bias, torch.full_like(target, -100))
    assert_as_plain(x[:0], matrix, bias, target[:0])
    options = {"weight": torch.rand(75).cuda(), "label_smoothing": 0.1, "softcap": 5.0}
    assert_as_plain(x, matrix, bias, target, reduction="none", **options)


def test_bfloat16():
    assert_as_accurate(*head((150,), dtype=torch.bfloat16, device="cuda"))


@pytest.mark.parametrize(
    ("seed", "weight"), [(2.0**20, 1e-7), (2.0**-20, 1e5)], ids=["underflow", "overflow"]
)
def test_float16_under_autocast_keeps_its_range(seed, weight):
    x, matrix, bias, target = head((150,), device="cuda")
    options = {"seed": seed, "weight": torch.full((75,), weight).cuda(), "reduction": "sum"}
    assert_as_accurate(x, matrix, bias, target, torch.float16, **options)


def test_a_frozen_weight_under_autocast():
    x, matrix, bias, target = head((150,), device="cuda")
    assert_as_accurate(x, matrix.detach(), bias.detach(), target, torch.bfloat16)


@pytest.mark.skipif(bool(NO_HARDWARE), reason=NO_HARDWARE)
def test_a_cuda_graph_holds_both_passes():
    x, matrix, bias, target = head(dtype=torch.bfloat16, device="cuda")
    seed, stream, graph = torch.tensor(3.0).cuda(), torch.cuda.Stream(), torch.cuda.CUDAGraph()

    def run():
        return outcome(te.linear_cross_entropy, x, matrix, bias, target, seed)

    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        run()
    with torch.cuda.graph(graph, stream=stream):
        found = run()
    target.copy_(target.flip(0))
    graph.replay()
    torch.testing.assert_close(found, run())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_host_never_waits(dtype):
    arguments = head(dtype=dtype, device="cuda")
    outcome(te.linear_cross_entropy, *arguments)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        outcome(te.linear_cross_entropy, *arguments)
    names = {x.name for x in profile.events()}
    assert "aten::addmm" in names
    assert not names & {"aten::nonzero", "aten::_local_scalar_dense"}


@pytest.mark.skipif(bool(NO_HARDWARE), reason=NO_HARDWARE)
def test_a_class_out_of_range_fails_an_assertion():
    code = """
import pytest, torch, torch_elemwise as te
x = torch.ones(2, 2, device="cuda")
with pytest.raises(RuntimeError, match="device-side assert"):
    te.linear_cross_entropy(x, x, torch.tensor([0, -1], device="cuda")).item()
"""
    python("-c", code)

"""The CUDA kernels of programs with reductions."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves, tree_map

import torch_elemwise as te
from tests.support.checks import INF, NAN, NO_GPU, assert_same_bits
from tests.support.row_functions import FUNCTIONS, add_rms_norm, inputs
from torch_elemwise._runtime.plans import plan_of

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(bool(NO_GPU), reason=NO_GPU)]


def on_both(function, *given):
    found = []
    for device in ("cuda", "cpu"):
        results = function(*[x.detach().to(device).requires_grad_(x.requires_grad) for x in given])
        found.append(tree_map(torch.Tensor.cpu, tree_leaves(results)))
    return found


@pytest.mark.parametrize("name", [name for name in FUNCTIONS if name != "many norms"])
def test_values(name):
    torch.testing.assert_close(
        *on_both(te.fuse(FUNCTIONS[name]), *inputs(torch.float32)), rtol=1e-4, atol=1e-5
    )


@pytest.mark.parametrize("length", [3, 64, 200, 1031, 5000])
def test_a_row_depends_on_its_own_values_alone(length):
    fused = te.fuse(lambda x: (x.softmax(-1), x.float().sum(-1), x.amin(-1)))
    x = torch.randn(5, length, generator=torch.Generator().manual_seed(0)).bfloat16()
    x[0, 1], x[1, -1] = NAN, -INF
    whole, expected = on_both(fused, x)
    torch.testing.assert_close(whole, expected, equal_nan=True)
    x = x.cuda()
    for rows, given in [(slice(3, 4), x[3:4]), (slice(5), x.t().contiguous().t())]:
        for result, wanted in zip(fused(given), whole, strict=True):
            assert_same_bits(result, wanted[rows])


def test_a_long_sum_keeps_its_accuracy():
    x = torch.full((300_000,), 0.1)
    assert te.fuse(torch.sum)(x.cuda()).item() == pytest.approx(x.double().sum().item(), rel=2**-22)


def test_one_kernel_and_its_gradients():
    fused = te.fuse(lambda x, w: F.layer_norm(add_rms_norm(x, w)[0], (40,), w))
    given = [x.requires_grad_() for x in inputs()]
    assert plan_of(fused, *[x.cuda() for x in given]).count("kernel from NVRTC") == 1
    torch.testing.assert_close(
        *on_both(lambda *x: torch.autograd.grad(fused(*x).sin().sum(), x), *given)
    )


def test_one_function_at_several_lengths():
    def function(x, w):
        first, second = F.rms_norm(x, w.shape, w).chunk(2, -1)
        return torch.cat([-second, first], -1), x.tril(1) / x.shape[0], x.argmax(0)

    def with_gradients(*given):
        return (results := fused(*given)), torch.autograd.grad(results[0].sin().sum(), given)

    fused = te.fuse(function)
    for rows, width in [(5, 40), (9, 40), (1, 40), (7, 600)]:
        given = [torch.randn(x, requires_grad=True) for x in ((rows, width), width)]
        torch.testing.assert_close(*on_both(with_gradients, *given))


def test_in_place():
    def function(x, statistic):
        square = x.square().mean(-1, keepdim=True)
        x *= (square + statistic).rsqrt()
        statistic.lerp_(square, 0.1)
        return x, statistic

    fused = te.fuse(function)
    for length in (40, 2000):
        given = torch.rand(3, length), torch.rand(3, 1)
        torch.testing.assert_close(*on_both(lambda *x: fused(*[y.clone() for y in x]), *given))

"""Passes and memory grow in proportion to a function, and stay within eager PyTorch's."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F

import torch_elemwise as te
from benchmarks.measure import peak_bytes
from tests.support.graphs import passes_of
from tests.support.row_functions import norm_and_rope, rms_norm


def stencil(x, steps):
    for _ in range(steps):
        x = (x[:-2] + x[1:-1] + x[2:]) / 3
    return x


def recurrence(x, steps):
    states = [x[0]]
    for i in range(steps):
        states.append(torch.addcmul(x[i], x[i + 1], states[-1]))
    return torch.stack(states)


def sinkhorn(x, steps):
    for _ in range(steps):
        x = x / x.sum(1, keepdim=True)
        x = x / x.sum(0, keepdim=True)
    return x


@pytest.mark.parametrize(("function", "each"), [(stencil, 1), (recurrence, 0.25), (sinkhorn, 2)])
def test_long_functions(function, each):
    x, fused = torch.rand(256, 256), te.fuse(function)
    for steps in (20, 60):
        torch.testing.assert_close(fused(x, steps), function(x, steps))
        assert passes_of(fused, x, steps)[0] <= each * steps
        ours, eager = (peak_bytes(lambda f=f, n=steps: f(x, n)) for f in (fused, function))
        assert 0 < ours <= eager


def test_positions_take_no_memory():
    fused = te.fuse(lambda x: (x.argmax(), x.view(4, -1).tril(3).sum()))
    for length in (1 << 16, 3 << 15):
        assert peak_bytes(lambda x=torch.randn(length): fused(x)) < 1000  # noqa: B008


def test_no_input_is_kept():
    fused, x = te.fuse(lambda x: x[1:].softmax(-1)), torch.randn(3, 20, requires_grad=True)
    fused(x).sum().backward()
    reference = weakref.ref(x)
    del x
    gc.collect()
    assert reference() is None


def test_one_of_thousands_of_pieces():
    fused, x = te.fuse(lambda x: x.split(1)[7] * 2), torch.randn(4200)
    assert fused(x).equal(x[7:8] * 2)


@pytest.mark.parametrize("function", [rms_norm, lambda x, w: F.layer_norm(x, (64,), w, w[:] * 2)])
def test_a_norms_backward_pass_sums_the_weights_gradient_too(function):
    inputs = [torch.randn(x, requires_grad=True) for x in ((50, 64), 64)]
    result, seed = te.fuse(function)(*inputs), torch.randn(50, 64)

    def gradients(y):
        return torch.autograd.grad(y, inputs, seed, retain_graph=True)

    torch.testing.assert_close(gradients(result), gradients(function(*inputs)), atol=1e-4, rtol=0)
    # Beside the gradients there are only sums, and no tensor of their terms.
    assert peak_bytes(lambda: gradients(result)) < 1.25 * seed.nbytes
    assert passes_of(gradients, result) == (1 if function is rms_norm else 2,)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_softmax_saves_only_its_result(dtype):
    x, saved = torch.randn(5, 64, dtype=dtype, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        result = te.fuse(lambda x: (x * 0.5).softmax(-1))(x)
    assert [x.data_ptr() for x in saved] == [result.data_ptr()]


def test_a_slice_after_a_reduction_needs_no_second_pass():
    assert passes_of(te.fuse(norm_and_rope), torch.randn(3, 4, 40), torch.randn(40)) == (1,)

"""As much is fused under dynamic shapes as under static ones, and on CUDA as on the CPU."""

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.export import Dim, export
from transformers.models.llama.modeling_llama import LlamaRMSNorm

import torch_elemwise as te
from benchmarks.graph_costs import peak_bytes
from tests.support.graphs import Of, left, passes_of
from torch_elemwise._optimize import translate


def rope(x, w):
    heads = x.view(x.shape[0], 2, -1)
    turned = torch.cat((-heads[..., 16:], heads[..., :16]), -1)
    return (heads * w[:32] + turned * w[32:]).reshape(x.shape[0], 64) * 2


def sizes_of_intermediates(x, w):
    joined = torch.cat([x * w, -x])
    folded = joined.tanh().view(joined.shape[0] * 2, -1) / joined.numel()
    return folded[: folded.shape[0] - 1] * 3


FUNCTIONS = {
    "RMSNorm": lambda x, w: w * (x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6)),
    "layer_norm": lambda x, w: F.layer_norm(x + x, (64,), w),
    "softmax over the length": lambda x, w: (x.flatten() * 0.5).softmax(-1),
    "RoPE": rope,
    "sizes of intermediates": sizes_of_intermediates,
}


def inputs(length, device="cpu"):
    return torch.randn(length, 64, device=device), torch.randn(64, device=device)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    torch.compiler.reset()


@pytest.mark.parametrize("name", FUNCTIONS)
def test_dynamic_shapes_take_the_same_passes(name):
    function, shapes = FUNCTIONS[name], (({0: Dim.AUTO}, None),)
    static, known = te.optimize(export(Of(function), inputs(5)))
    dynamic, report = te.optimize(export(Of(function), inputs(5), dynamic_shapes=shapes))
    compiled = torch.compile(function, backend="elemwise", dynamic=True, fullgraph=True)
    assert (report.groups, report.replaced, left(dynamic)) == (1, known.replaced, [])
    compiled(*inputs(5))
    for given in map(inputs, (5, 2, 41)):
        with torch.compiler.set_stance("fail_on_recompile"):
            for run in (dynamic, compiled):
                torch.testing.assert_close(run(*given), function(*given), check_stride=True)
    for run in (dynamic, compiled):
        assert passes_of(run, *inputs(7)) == passes_of(static, *inputs(5))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_gradients_under_dynamic_shapes(name):
    function, shapes = FUNCTIONS[name], (({0: Dim.AUTO}, None),)
    dynamic, _ = te.optimize(export(Of(function), inputs(5), dynamic_shapes=shapes))
    compiled = torch.compile(function, backend="elemwise", dynamic=True, fullgraph=True)
    for x, w in map(inputs, (5, 9)):
        x.requires_grad_()
        found = [torch.autograd.grad(f(x, w).sin().sum(), x) for f in (dynamic, compiled, function)]
        torch.testing.assert_close(found[:2], [found[2]] * 2)


@pytest.mark.skipif(not torch.version.cuda, reason="needs fake CUDA tensors")
@pytest.mark.parametrize("name", ["RMSNorm", "layer_norm", "softmax over the length"])
def test_cuda_fuses_what_the_cpu_does(name, monkeypatch):
    monkeypatch.setattr(translate, "HAS_CUDA", True)
    _, expected = te.optimize(export(Of(FUNCTIONS[name]), inputs(5)))
    with FakeTensorMode(), torch.no_grad():
        _, report = te.optimize(export(Of(FUNCTIONS[name]), inputs(5, "cuda")))
    assert report == expected


def test_a_size_as_an_operand_of_our_op():
    def function(x):
        return torch.cat([te.div(x, x.shape[0]), -x]) * 2

    compiled = torch.compile(function, backend="elemwise", dynamic=True)
    for x in (inputs(5)[0], inputs(7)[0]):
        torch.testing.assert_close(compiled(x), function(x))
    assert passes_of(compiled, x)[1:] == ()


@torch.no_grad()
def test_floats_that_may_vary_stay_in_the_pass():
    model = torch.nn.Sequential(*[LlamaRMSNorm(64) for _ in range(3)])
    compiled, x = torch.compile(model, backend="elemwise", dynamic=True), inputs(5)[0]
    assert passes_of(compiled, x) == (1,)
    model[1].variance_epsilon = 3.0
    torch.testing.assert_close(compiled(x), model(x))


@torch.no_grad()
def test_a_region_past_the_limit_of_inputs_stores_no_broadcast_weights():
    model = torch.nn.Sequential(*[LlamaRMSNorm(64) for _ in range(8)]).bfloat16()
    compiled, x = torch.compile(model, backend="elemwise", dynamic=True), inputs(99)[0].bfloat16()
    torch.testing.assert_close(compiled(x), model(x))
    # Two float32 values pass between the stages, beside the result.
    assert peak_bytes(lambda: compiled(x)) < 6 * x.nbytes


@pytest.mark.parametrize("name", ["MSE", "SmoothL1", "Huber", "SoftMargin", "BCE"])
def test_the_gradient_of_a_mean_of_any_length(name):
    def function(x, target):
        return getattr(torch.nn, f"{name}Loss")()(x.sigmoid(), target)

    compiled = torch.compile(function, backend="elemwise", dynamic=True)
    for length in (3, 7):
        x, target = torch.randn(length, 5, requires_grad=True), torch.rand(length, 5)
        loss = compiled(x, target)
        with torch.profiler.profile() as profile:
            found = torch.autograd.grad(loss, x)
        assert not [event for event in profile.events() if event.name.endswith("_backward")]
        torch.testing.assert_close(found, torch.autograd.grad(function(x, target), x))

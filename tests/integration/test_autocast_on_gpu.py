"""te.optimize and the backend fuse reductions on CUDA, and give eager's dtypes under autocast."""

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim, export

import torch_elemwise as te
from tests.support.checks import IS_INTERPRETED, NO_GPU
from tests.support.graphs import Of
from torch_elemwise._optimize.entry import backend

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(bool(NO_GPU), reason=NO_GPU)]
WIDTH, BF16, F16 = 32, torch.bfloat16, torch.float16


def autocast(dtype):
    return torch.autocast("cuda", dtype, enabled=dtype is not None)


def layer_norm(x, w, labels):
    return F.layer_norm(x @ w + 1, (WIDTH,), w[0], w[1])


def rms_norm(x, w, labels):
    h = x @ w
    return (h * (h.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()).type_as(h)


def softmax(x, w, labels):
    return (x @ w * 0.5).softmax(-1)


def cross_entropy(x, w, labels):
    return F.cross_entropy(x @ w * 0.5, labels)


def row_sum(x, w, labels):
    return (x @ w).sigmoid().sum(-1)


def chain(x, w, labels):
    return ((x @ w * 0.5).exp() + 1).log() * 2


def without_autocast_inside(x, w, labels):
    with torch.autocast("cuda", enabled=False):
        return softmax(x, w, labels)


def with_autocast_inside(x, w, labels):
    with torch.autocast("cuda", BF16):
        return softmax(x, w, labels)


FUNCTIONS = [layer_norm, rms_norm, softmax, cross_entropy, row_sum, chain]
# What PyTorch would run of those. The forward pass of a compiled loss keeps its nll_loss.
UNFUSED = {"native_layer_norm", "_fused_rms_norm", "_softmax", "_log_softmax", "mean", "sum", "exp"}


def inputs(dtype=torch.float32, rows=4):
    torch.manual_seed(0)
    floats = torch.randn(rows, WIDTH), torch.randn(WIDTH, WIDTH) / WIDTH**0.5
    labels = torch.randint(WIDTH, (rows,))
    return *[x.to("cuda", dtype).requires_grad_() for x in floats], labels.cuda()


def step(function, given, dtype):
    with autocast(dtype):
        result = function(*given)
    seed = torch.linspace(-1, 2, result.numel()).view(result.shape).to(result)
    return result, *torch.autograd.grad(result, given[:2], seed)


def assert_close(found, wanted, precision):
    """Allows 4 roundings at a tensor's largest value, or 32 for float32, whose sums round too."""
    allowed = 4 * torch.finfo(precision).eps if precision else 32 * torch.finfo().eps
    for x, y in zip(found, wanted, strict=True):
        bound = allowed * y.abs().max().item()
        torch.testing.assert_close(x.cpu(), y.cpu(), rtol=0, atol=bound)


def assert_fused(function, given, dtype):
    with autocast(dtype), torch.autograd.profiler.profile() as profile:
        function(*given)
    assert not {x.name.removeprefix("aten::") for x in profile.function_events} & UNFUSED


def check(ours, function, given, dtype, precision):
    step(ours, given, dtype)  # PyTorch watches a compiled graph's first call, so regions run apart
    assert_close(step(ours, given, dtype), step(function, given, dtype), precision)
    assert_fused(ours, given, dtype)


def optimized(function, given, dtype, **options):
    with autocast(dtype):
        exported = export(Of(function), given, **options)
    return te.optimize(exported)[0]


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, backend=backend, fullgraph=True)


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize("at_export", [None, BF16])
def test_one_optimized_module_follows_autocast(function, at_export):
    given = inputs()
    module = optimized(function, given, at_export)
    for dtype in (BF16, None, F16):
        check(module, function, given, dtype, dtype)


@pytest.mark.parametrize("function", [softmax, row_sum, chain])
@pytest.mark.parametrize("at_export", [None, BF16])
def test_an_optimized_module_of_halves_is_widened_only_under_autocast(function, at_export):
    given = inputs(BF16)
    module = optimized(function, given, at_export)
    for dtype in (None, BF16):
        check(module, function, given, dtype, BF16)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_the_backend_follows_autocast(function):
    run, given = compiled(function), inputs()
    for dtype in (BF16, None, F16):
        check(run, function, given, dtype, dtype)


@pytest.mark.parametrize("outside", [None, F16])
@pytest.mark.parametrize(
    ("function", "precision"), [(without_autocast_inside, None), (with_autocast_inside, BF16)]
)
def test_a_part_with_its_own_autocast(function, precision, outside):
    given = inputs()
    for ours in (optimized(function, given, None), compiled(function)):
        check(ours, function, given, outside, precision)


def test_inference_with_dynamic_shapes():
    sizes = [({0: Dim.DYNAMIC}, None, {0: Dim.DYNAMIC})]
    module = optimized(cross_entropy, inputs(), None, dynamic_shapes=sizes)
    for given in (inputs(rows=3), inputs(rows=7)):
        with torch.inference_mode(), autocast(BF16):
            assert_close([module(*given)], [cross_entropy(*given)], BF16)
            assert_fused(module, given, BF16)


def test_an_optimized_module_is_compiled_and_exported_under_autocast():
    given = inputs()
    module = optimized(softmax, given, None)
    with autocast(BF16):
        again = export(module, given).module()
    for ours in (compiled(module), again):
        check(ours, softmax, given, BF16, BF16)


@pytest.mark.parametrize("dtype", [None, BF16])
def test_the_backend_fuses_pytorchs_rms_norm(dtype):
    def function(x, w, labels):
        return F.rms_norm(x + 1, (WIDTH,), w[0])

    run, given = compiled(function), inputs()
    with autocast(dtype):
        assert_close([run(*given)], [function(*given)], None)
    assert_fused(run, given, dtype)
    if not IS_INTERPRETED:  # PyTorch has its backward kernel only for a real GPU
        check(run, function, given, dtype, None)


LOSSES = {
    "mse_loss": F.mse_loss,
    "huber_loss": lambda x, y: F.huber_loss(x, y, reduction="sum", delta=0.5),
    "binary_cross_entropy_with_logits": lambda x, y: F.binary_cross_entropy_with_logits(
        x, y.sigmoid(), y.detach().abs()
    ),
}


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("dtype", [None, BF16])
def test_a_loss_fuses_with_its_mean(name, dtype):
    def function(x, w, labels):
        return LOSSES[name]((x @ w).tanh(), x)

    given = inputs()
    modules = [optimized(function, given, at_export) for at_export in {None, dtype}]
    for ours in (*modules, compiled(function)):
        check(ours, function, given, dtype, dtype)


@pytest.mark.parametrize("at_export", [None, BF16])
def test_a_loss_of_two_halves_is_float32_under_autocast(at_export):
    def function(x, w, labels):
        return F.mse_loss((x @ w).tanh(), x @ w.t())

    given = inputs()
    module = optimized(function, given, at_export)
    assert_close(step(module, given, BF16), step(function, given, BF16), BF16)

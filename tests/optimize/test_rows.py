"""te.optimize and the backend on norms and softmax."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

import torch_elemwise as te
from tests.support.checks import short_name
from tests.support.export_models import Lambda
from tests.support.row_functions import FUNCTIONS, inputs, rms_norm

TAKEN = {
    "written out": rms_norm,
    "layer_norm": lambda x, w: F.layer_norm(x + x, (40,), w),
    "rms_norm": lambda x, w: F.rms_norm(x, (40,), w) * 2,
    "softmax": lambda x, w: (x * 0.5 + w).softmax(-1),
}


def reducing_nodes(module):
    return [
        x
        for x in module.graph.nodes
        if any(n in str(x.target) for n in ("aten.mean", "norm.", "softmax."))
    ]


@pytest.mark.parametrize("name", TAKEN)
def test_a_norm_is_fused_with_its_neighbours(name):
    given = tuple(inputs(torch.float32))
    exported = torch.export.export(Lambda(TAKEN[name]), given)
    for program in (exported, exported.run_decompositions()):
        module, report = te.optimize(program)
        assert reducing_nodes(program)
        assert not reducing_nodes(module)
        assert report.groups == 1
        torch.testing.assert_close(module(*given), TAKEN[name](*given))


@pytest.mark.parametrize("name", TAKEN)
def test_it_stays_fused_in_training(name):
    given = tuple(x.requires_grad_() for x in inputs(torch.float64))
    module, _ = te.optimize(torch.export.export(Lambda(TAKEN[name]), given))
    with torch.profiler.profile() as profile:
        found = torch.autograd.grad(module(*given).sin().sum(), given)
    assert not [x for x in profile.events() if "norm" in x.name or "softmax" in x.name]
    torch.testing.assert_close(found, torch.autograd.grad(TAKEN[name](*given).sin().sum(), given))


@pytest.mark.parametrize("name", TAKEN)
def test_it_stays_fused_when_autocast_makes_its_input_a_half(name):
    def function(x, w):
        return TAKEN[name](x @ w.diag(), w)

    given = tuple(inputs(torch.float32))
    module, _ = te.optimize(torch.export.export(Lambda(function), given))
    with torch.autocast("cpu"):
        module(*given)
        with torch.profiler.profile() as profile:
            found = module(*given)
        torch.testing.assert_close(found, function(*given), rtol=2**-6, atol=2**-6)
    assert not [x for x in profile.events() if any(n in x.name for n in ("mean", "norm", "max"))]


@pytest.mark.parametrize(
    "options",
    [{}, {"reduction": "none", "ignore_index": 1}, {"reduction": "sum", "label_smoothing": 0.1}],
)
@pytest.mark.parametrize("has_weights", [False, True])
def test_a_lone_cross_entropy_is_fused(options, has_weights):
    weight = torch.rand(40) if has_weights else None

    def loss(x, labels):
        return F.cross_entropy(x, labels, weight, **options)

    x, labels = torch.randn(3, 40, requires_grad=True), torch.tensor([1, 39, 0])
    module, _ = te.optimize(torch.export.export(Lambda(loss), (x, labels)))
    assert "aten.cross_entropy" not in module.code
    found, wanted = module(x, labels), loss(x, labels)
    torch.testing.assert_close(found, wanted)
    torch.testing.assert_close(*[torch.autograd.grad(y.sum(), x) for y in (found, wanted)])
    with pytest.raises(IndexError):
        module(x, labels + 1)


def test_other_dimensions_are_left_alone():
    exported = torch.export.export(Lambda(lambda x, w: (x * w).softmax(0) * 2), tuple(inputs()))
    assert reducing_nodes(te.optimize(exported)[0])


def test_a_region_reads_the_result_of_a_norm_that_is_left_alone():
    def function(x):
        hidden = F.layer_norm(x, (4,))
        return torch.cat([hidden * 2, -hidden])

    x = torch.randn(3, 4)
    module, report = te.optimize(torch.export.export(Lambda(function), (x,)).run_decompositions())
    assert (len(reducing_nodes(module)), report.groups) == (1, 1)
    assert "aten.cat" not in module.code
    torch.testing.assert_close(module(x), function(x))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=short_name)
def test_every_function_keeps_its_meaning(dtype):
    def everything(x, w):
        return tree_leaves([f(x, w) for name, f in FUNCTIONS.items() if name != "many norms"])

    given = tuple(x.requires_grad_(dtype == torch.float64) for x in inputs(dtype))
    torch.compiler.reset()
    optimized, _ = te.optimize(torch.export.export(Lambda(everything), given))
    found = []
    for run in (optimized, torch.compile(everything, backend="elemwise"), everything):
        results = run(*given)
        total = sum(x.sin().sum() for x in results if x.is_floating_point())
        found.append((results, total.requires_grad and torch.autograd.grad(total, given)))
    tolerance = 1e-9 if dtype == torch.float64 else 2**-5
    torch.testing.assert_close(found[:2], [found[2]] * 2, rtol=tolerance, atol=tolerance)

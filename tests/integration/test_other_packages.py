"""Code from other packages runs unchanged with `fallback=True`, and does what it does in eager."""

import contextlib
import importlib
from functools import partial

import pytest
import torch
from torch import distributions, nn

import torch_elemwise as te
from tests.support.fallbacks import assert_like_eager, fusing_at_any_cost

tv_tensors = pytest.importorskip("torchvision.tv_tensors")
v2 = pytest.importorskip("torchvision.transforms.v2")
real_code_cases = importlib.import_module("benchmarks.real_code_cases")  # it needs torchvision
CASES = real_code_cases.CASES
pytestmark = pytest.mark.filterwarnings("ignore")


def compare(make, calls, tolerance=2e-5):
    """Compares a few calls with eager's, and gives the fused function."""
    functions, outcomes = [], []

    def fuse(function):
        functions.append(te.fuse(function, fallback=True))
        return functions[0]

    for wrap in (fuse, lambda function: function):
        torch.manual_seed(0)
        run = make(wrap)
        outcomes.append([[x.detach().clone() for x in run()] for _ in range(calls)])
        outcomes[-1].append([torch.rand(1)])
    for found, expected in zip(*outcomes, strict=True):
        assert list(map(type, found)) == list(map(type, expected))
        for ours, its in zip(found, expected, strict=True):
            scale = its.abs().max().item() if its.is_floating_point() else 0
            relative = max(tolerance, torch.finfo(its.dtype).eps) if scale else 0
            torch.testing.assert_close(ours, its, rtol=relative, atol=tolerance * scale)
    return functions[0]


@pytest.mark.parametrize("name", [x for x in CASES if CASES[x].small != 64])
@pytest.mark.parametrize("rule", [fusing_at_any_cost, contextlib.nullcontext])
def test_the_benchmarks_cases(name, rule):
    case = CASES[name]
    with rule():
        fused = compare(partial(case.make, case.small), 21 if "sched" in repr(case.make) else 3)
    assert rule is contextlib.nullcontext or "version" in repr(fused)


OPTIMIZERS = [
    *[(name, {}) for name in ("Adadelta", "Adafactor", "Adagrad", "Adamax", "ASGD", "NAdam")],
    *[(name, {}) for name in ("RAdam", "Rprop", "AdamW")],
    ("Adam", {"amsgrad": True, "weight_decay": 0.1, "maximize": True}),
    ("RMSprop", {"centered": True, "momentum": 0.9}),
    ("SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
]


def parameters():
    found = [nn.Parameter(torch.randn(shape)) for shape in ((5, 7), 7, (7, 5))]
    for x in found:
        x.grad = torch.randn_like(x)
    return found


@pytest.mark.parametrize(("name", "options"), OPTIMIZERS)
@pytest.mark.parametrize("foreach", [False, True])
def test_optimizers(name, options, foreach):
    def make(wrap):
        optimizer = getattr(torch.optim, name)(own := parameters(), foreach=foreach, **options)
        step = wrap(optimizer.step)

        def run():
            step()
            states = [y for x in own for y in optimizer.state[x].values() if torch.is_tensor(y)]
            return [*own, *states]

        return run

    with fusing_at_any_cost():
        assert "version" in repr(compare(make, 7))


def test_an_optimizer_that_calls_the_model():
    def make(wrap):
        optimizer = torch.optim.LBFGS(own := parameters(), lr=0.1, max_iter=2)

        def closure():
            optimizer.zero_grad()
            (loss := sum((x * 2 - 1).square().sum() for x in own)).backward()
            return loss

        step = wrap(optimizer.step)
        return lambda: [step(closure), *own]

    with fusing_at_any_cost():
        compare(make, 2, 1e-3)


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("options", [{}, {"norm_type": "inf", "error_if_nonfinite": True}])
def test_clipping(foreach, options):
    def make(wrap):
        own, clip = parameters(), wrap(nn.utils.clip_grad_norm_)
        return lambda: [clip(iter(own), 0.5, foreach=foreach, **options), *[x.grad for x in own]]

    with fusing_at_any_cost():
        assert "version" in repr(compare(make, 3))


def test_a_large_step_is_fused_by_the_rule():
    assert "version" in repr(compare(partial(real_code_cases.optimizer_step, "AdamW", {}, 128), 3))


@pytest.mark.parametrize(
    "transform",
    [
        v2.RandomResizedCrop(8, antialias=True),
        v2.RandomRotation(30),
        v2.RandomPhotometricDistort(p=1),
        v2.RandomSolarize(0.5, p=1),
        v2.RandomErasing(p=1),
        v2.GaussianNoise(),
        v2.Pad(2),
    ],
    ids=lambda x: type(x).__name__,
)
def test_transforms(transform):
    def make(wrap):
        image = tv_tensors.Image(torch.rand(3, 12, 16))
        boxes = tv_tensors.BoundingBoxes([[1.0, 2, 9, 11]], format="XYXY", canvas_size=(12, 16))
        return partial(wrap(transform), image, boxes, tv_tensors.Mask(torch.randint(3, (12, 16))))

    with fusing_at_any_cost():
        compare(make, 2)


@pytest.mark.parametrize(
    "make",
    [
        lambda a, b: distributions.Categorical(logits=a),
        lambda a, b: distributions.Bernoulli(a.sigmoid()),
        lambda a, b: distributions.Gamma(a.exp(), b.exp()),
        lambda a, b: distributions.Dirichlet(a.exp()),
        lambda a, b: distributions.LogNormal(a, b.exp()),
        lambda a, b: distributions.MultivariateNormal(a, b.exp().diag_embed()),
    ],
)
def test_distributions_with_validation(make, monkeypatch):
    # Dynamo turns it off for the whole process.
    monkeypatch.setattr(distributions.Distribution, "_validate_args", True)

    def function(a, b):
        found = make(a, b)
        value = found.rsample() if found.has_rsample else found.sample()
        return found.log_prob(value), found.entropy()

    a, b = torch.randn(2, 4, 3, dtype=torch.float64)
    with fusing_at_any_cost():
        fused = te.fuse(function, fallback=True)
        assert_like_eager(fused, function, a.requires_grad_(), b.requires_grad_())
        with pytest.raises(ValueError, match="to satisfy the constraint"):
            fused(a * torch.nan, b)

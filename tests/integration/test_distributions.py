"""Log-probabilities and divergences of torch.distributions, fused as PyTorch has written them."""

import itertools

import pytest
import torch
import torch.distributions as D

import torch_elemwise as te

_generator = torch.Generator().manual_seed(0)
# From 0.1 to 0.9: the parameters of two distributions.
PARAMETERS = torch.rand(4, 3, 5, generator=_generator, dtype=torch.float64) * 0.8 + 0.1
# Those whose events are single numbers.
FAMILIES = {
    "Bernoulli": lambda a, b: D.Bernoulli(a),
    "Bernoulli by logits": lambda a, b: D.Bernoulli(logits=a - b),
    "Beta": lambda a, b: D.Beta(a * 3, b * 3),
    "Binomial": lambda a, b: D.Binomial(7, a),
    "Cauchy": D.Cauchy,
    "Chi2": lambda a, b: D.Chi2(a * 5),
    "ContinuousBernoulli": lambda a, b: D.ContinuousBernoulli(a),
    "Exponential": lambda a, b: D.Exponential(a),
    "FisherSnedecor": lambda a, b: D.FisherSnedecor(a + 4, b + 5),
    "Gamma": lambda a, b: D.Gamma(a * 4, b),
    "GeneralizedPareto": lambda a, b: D.GeneralizedPareto(a, b, a),
    "Geometric": lambda a, b: D.Geometric(a),
    "Gumbel": D.Gumbel,
    "HalfCauchy": lambda a, b: D.HalfCauchy(a),
    "HalfNormal": lambda a, b: D.HalfNormal(a),
    "InverseGamma": lambda a, b: D.InverseGamma(a + 2, b),
    "Kumaraswamy": lambda a, b: D.Kumaraswamy(a + 1, b + 1),
    "Laplace": D.Laplace,
    "LogNormal": D.LogNormal,
    "NegativeBinomial": lambda a, b: D.NegativeBinomial(b * 5, a),
    "Normal": D.Normal,
    "Normal with a number": lambda a, b: D.Normal(a, 2.0),
    "Pareto": lambda a, b: D.Pareto(a, b + 2),
    "Poisson": lambda a, b: D.Poisson(a * 6),
    "RelaxedBernoulli": lambda a, b: D.RelaxedBernoulli(b, a),
    "StudentT": lambda a, b: D.StudentT(a * 9, b, a),
    "TanhNormal": lambda a, b: D.TransformedDistribution(D.Normal(a, b), D.TanhTransform()),
    "Uniform": lambda a, b: D.Uniform(-a, b),
    "VonMises": D.VonMises,
    "Weibull": lambda a, b: D.Weibull(a, b + 1),
}


@pytest.fixture(autouse=True)
def without_validation(monkeypatch):
    monkeypatch.setattr(D.Distribution, "_validate_args", False)
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def assert_fuses(function, *others):
    leaves = [x.clone().requires_grad_() for x in PARAMETERS]
    fused, found = te.fuse(function), []
    for run in (function, fused, fused):
        result = run(*leaves, *others)
        total = torch.where(result.isfinite(), result, 0).sum()
        gradients = total.requires_grad and torch.autograd.grad(total, leaves, allow_unused=True)
        found.append((result, gradients))
    torch.testing.assert_close(found[1:], found[:1] * 2, equal_nan=True)


@pytest.mark.parametrize("name", FAMILIES)
def test_log_prob(name):
    torch.manual_seed(0)
    value = FAMILIES[name](*PARAMETERS[:2]).sample()
    assert_fuses(lambda a, b, c, d, x: FAMILIES[name](a, b).log_prob(x), value)


def has_divergence(first, second):
    try:
        D.kl_divergence(FAMILIES[first](*PARAMETERS[:2]), FAMILIES[second](*PARAMETERS[2:]))
    except (NotImplementedError, ValueError):
        return False
    return True


@pytest.mark.parametrize(
    ("first", "second"), [x for x in itertools.product(FAMILIES, repeat=2) if has_divergence(*x)]
)
def test_kl_divergence(first, second):
    def divergence(a, b, c, d):
        return D.kl_divergence(FAMILIES[first](a, b), FAMILIES[second](c, d))

    if first == second and first in ("Binomial", "InverseGamma"):  # they branch on their values
        with pytest.raises(NotImplementedError):
            te.fuse(divergence)(*PARAMETERS)
    else:
        assert_fuses(divergence)

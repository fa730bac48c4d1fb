"""The prior, the activation moments and the invariance KLs, each against an independent oracle."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, stats
from torch.distributions import Normal, kl_divergence

from pyvil.analysis import Posterior
from pyvil.guides import MeanFieldGuide
from pyvil.methods import Batch
from pyvil.methods.elbo import loss_terms
from pyvil.models import (
    Classifier,
    NormalPrior,
    Objective,
    Pairs,
    ScaleMixture,
    ScaleMixturePrior,
    activation_moments,
    bernoulli_invariance,
    categorical_invariance,
    gaussian_invariance,
)


def mixture_density(w, pi=0.5):
    return pi * stats.norm.pdf(w, 0, 0.1) + (1 - pi) * stats.norm.pdf(w, 0, 1.5)


@pytest.mark.parametrize("pi", [0.0, 0.3, 1.0])
def test_scale_mixture_density_and_samples(pi):
    prior = ScaleMixture(torch.zeros(()), 0.1, 1.5, pi)
    points = torch.linspace(-1, 1, 9, requires_grad=True)
    log_density = prior.log_prob(points)
    np.testing.assert_allclose(
        log_density.detach(), np.log(mixture_density(points.detach(), pi)), rtol=1e-4
    )
    assert torch.autograd.grad(log_density.sum(), points)[0].isfinite().all()
    assert prior.sample((100_000,)).var() == pytest.approx(prior.variance.item(), rel=0.03)


@pytest.mark.parametrize(
    ("prior", "density"),
    [(ScaleMixturePrior(), mixture_density), (NormalPrior(0.5), stats.norm(0, 0.5).pdf)],
)
def test_the_kl_to_the_prior_matches_quadrature(prior, density):
    model = Classifier(None, 512, 2, feature_dim=512, bayesian=["features"], prior=prior)
    loc, scale = torch.full((512, 512), 0.15), torch.full((512, 512), 0.05)
    guide = MeanFieldGuide({"features.weight": (loc, scale), "features.bias": (loc[0], scale[0])})
    q = stats.norm(0.15, 0.05)
    expected, _ = integrate.quad(lambda w: q.pdf(w) * np.log(q.pdf(w) / density(w)), -0.3, 0.6)

    zeros = torch.zeros(2, dtype=torch.long)
    batch = Batch(torch.zeros(2, 512), zeros, zeros, zeros.numpy())
    trained_on = loss_terms(Objective(model, guide, kl_weight=1.0), batch)["features_kl"]
    assert trained_on.item() / (513 * 512) == pytest.approx(expected, rel=3e-3)
    assert Posterior(model, guide).kl("features.bias")[0] == pytest.approx(expected, rel=1e-4)


def test_activation_moments_match_sampling():
    inputs = torch.randn(3, 5)
    weight, bias = (torch.randn(4, 5), torch.rand(4, 5)), (torch.randn(4), torch.rand(4))
    draws = inputs @ Normal(*weight).sample((100_000,)).mT + Normal(*bias).sample((100_000, 1))
    mean, variance = activation_moments(inputs, weight, bias)
    torch.testing.assert_close(mean, draws.mean(0), atol=0.03, rtol=0)
    torch.testing.assert_close(variance, draws.var(0), atol=0, rtol=0.02)


@given(st.integers(0, 10**6), st.integers(1, 30), st.integers(1, 4))
def test_invariances_are_finite_non_negative_and_blind_to_order(seed, size, domain_count):
    torch.manual_seed(seed)
    labels, domains = torch.randint(5, (size,)) * 100, torch.randint(domain_count, (size,))
    values, variance = 3 * torch.randn(size, 4), torch.rand(size, 4) + 0.1

    def all_three(order):
        pairs = Pairs(labels[order], domains[order])
        kls = [kl(values[order], pairs) for kl in (categorical_invariance, bernoulli_invariance)]
        return torch.stack([*kls, gaussian_invariance(values[order], variance[order], pairs)])

    result = all_three(torch.arange(size))
    assert (result >= -1e-5).all()
    assert domain_count > 1 or (result == 0).all()
    torch.testing.assert_close(result, all_three(torch.randperm(size)), rtol=1e-4, atol=1e-5)


def test_the_gaussian_invariance_keeps_its_precision_far_from_zero():
    mean, variance = 1000 + 0.1 * torch.randn(2, 8), torch.full((2, 8), 0.01)
    first, second = Normal(mean[0].double(), 0.1), Normal(mean[1].double(), 0.1)
    result = gaussian_invariance(mean, variance, Pairs(torch.tensor([0, 0]), torch.tensor([0, 1])))
    assert result.item() == pytest.approx(kl_divergence(first, second).mean().item(), rel=1e-4)

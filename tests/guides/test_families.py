"""Any Gaussian guide and any prior get the right KL, and work wherever a guide is taken."""

import functools

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import SVI, Trace_ELBO, autoguide
from torch.distributions import MultivariateNormal, kl_divergence

from pyvil import PyvilError
from pyvil.analysis import Posterior
from pyvil.guides import aggregate, gaussian_of
from pyvil.methods import Batch
from pyvil.methods.elbo import loss_terms
from pyvil.models import VIL, Classifier, NormalPrior, Objective

INPUTS, LABELS, DOMAINS = torch.randn(8, 2), torch.arange(8) % 2, torch.arange(8) // 4
BATCH = Batch(INPUTS, LABELS, DOMAINS, DOMAINS.numpy())
LOW_RANK = functools.partial(autoguide.AutoLowRankMultivariateNormal, rank=2)
JOINT = [LOW_RANK, autoguide.AutoMultivariateNormal, autoguide.AutoDiagonalNormal]


def perturbed(family, model):
    guide = family(model)
    with pyro.get_param_store().scope():
        guide(INPUTS, LABELS)
    for parameter in guide.parameters():
        parameter.data += 0.5 * torch.randn_like(parameter)
    return guide


def covariance(q):
    if isinstance(q, dist.Independent):
        return q.variance.diag()
    return q.covariance_matrix


@pytest.mark.parametrize("family", JOINT)
def test_the_kl_to_a_prior_with_a_scale_per_weight_is_torchs(family):
    scales = torch.tensor([0.3, 2.0])
    model = Classifier(None, 2, 2, feature_dim=0, prior=NormalPrior(scales))
    guide = perturbed(family, model)
    q, prior = (
        guide.get_posterior(),
        MultivariateNormal(torch.zeros(6), scales.repeat(3).square().diag()),
    )
    expected = kl_divergence(MultivariateNormal(q.mean, covariance(q)), prior).item()
    objective = Objective(model, guide, kl_weight=0.5, classifier_draws=3)
    with torch.no_grad():
        terms = [loss_terms(objective, BATCH) for _ in range(300)]
    assert np.mean([each["classifier_kl"] for each in terms]) == pytest.approx(
        0.5 * expected, rel=0.03
    )
    stock = Trace_ELBO(num_particles=300).loss(
        objective.model, objective.guide, INPUTS, LABELS, DOMAINS
    )
    assert stock == pytest.approx(np.mean([sum(each.values()) for each in terms]), rel=0.03)


def test_draws_and_the_aggregate_keep_the_correlations():
    model = Classifier(None, 2, 2, feature_dim=0)
    guides = [perturbed(LOW_RANK, model) for _ in range(2)]
    first, second = (guide.get_posterior() for guide in guides)
    mixture = (covariance(first) + covariance(second)) / 2 + (
        (first.mean - second.mean) / 2
    ).square().diag()
    for guide, expected in [(guides[0], covariance(first)), (aggregate(guides), mixture)]:
        draws = torch.cat([x.flatten(1) for x in Posterior(model, guide).sample(6000).values()], 1)
        assert torch.dist(draws.T.cov(), expected) < 0.06 * expected.norm()


@pytest.mark.parametrize("family", [autoguide.AutoNormal, autoguide.AutoDelta, LOW_RANK])
def test_a_bare_autoguide_trains_inside_vil(family):
    model = Classifier(None, 2, 2, feature_dim=3)
    guide = family(model)
    vil = VIL(
        model, guide, kl_weight=0.01, classifier_draws=2, lambda_phi=0.1 * (family is LOW_RANK)
    )
    svi = SVI(vil.model, vil.guide, pyro.optim.Adam({"lr": 0.05}), Trace_ELBO())
    losses = [svi.step(INPUTS + 3 * LABELS[:, None], LABELS, DOMAINS) for _ in range(60)]
    assert np.mean(losses[-10:]) < np.mean(losses[:3])
    assert len(gaussian_of(aggregate([guide])).loc) == 4
    if family is autoguide.AutoDelta:
        with pytest.raises(PyvilError, match="no posterior"):
            Posterior(model, guide)
    else:
        assert len(Posterior(model, guide).summary()) == 4


def test_an_autoguide_of_the_weighted_model_is_refused():
    vil = VIL(Classifier(None, 2, 2, feature_dim=3), None, kl_weight=0.01, lambda_phi=0)
    svi = SVI(vil.model, autoguide.AutoNormal(vil.model), pyro.optim.Adam({}), Trace_ELBO())
    with pytest.raises(ValueError, match="needs its own guide"):
        svi.step(INPUTS, LABELS, DOMAINS)


def test_minibatches_scale_the_likelihood_to_the_data_set():
    model = Classifier(None, 2, 2, feature_dim=0, bayesian=(), dataset_size=8)
    halves = [
        pyro.poutine.trace(model).get_trace(INPUTS[r], LABELS[r]) for r in (slice(4), slice(4, 8))
    ]
    whole = dist.Categorical(logits=model(INPUTS)).log_prob(LABELS).sum()
    torch.testing.assert_close(sum(half.log_prob_sum() for half in halves) / 2, whole)

"""VIL's loss against a plain loop over Eq. 14, and the traps of putting it into Pyro."""

import itertools

import pyro
import pytest
import torch
from pyro import poutine
from pyro.infer import SVI, Predictive, Trace_ELBO
from pyro.infer.autoguide import AutoNormal
from torch import nn
from torch.distributions import Bernoulli, Categorical, Normal, kl_divergence

from pyvil.guides import AutoGuideAdapter, MeanFieldGuide
from pyvil.methods import Batch
from pyvil.methods.elbo import loss_terms
from pyvil.models import VIL, Classifier, Objective

L, M = 3, 2
LABELS = torch.tensor([0, 1, 2, 0, 0, 1, 1, 0, 1, 0])
DOMAINS = torch.tensor([0, 0, 0, 1, 1, 1, 1, 2, 2, 0])
KL_WEIGHT = {"features": 0.02, "classifier": 0.3}


def build(autonormal=False, **options):
    model = Classifier(nn.Linear(5, 4), 4, 3, feature_dim=6, **options).double()
    inputs = torch.randn(len(LABELS), 5).double()
    if autonormal:
        guide = AutoGuideAdapter(AutoNormal(model, init_scale=0.2), inputs, LABELS)
    else:
        guide = MeanFieldGuide.from_model(model, inputs, init_scale=0.2)
    with torch.no_grad():
        for parameter in guide.parameters():
            parameter += 0.3 * torch.randn_like(parameter)
    return model, guide, inputs


def pairwise(kl, sources):
    """Eq. 7: over sources, other domains, and the images of the source's class there."""
    totals = []
    for s in range(sources):
        per_domain = []
        for domain in set(DOMAINS.tolist()) - {DOMAINS[s].item()}:
            targets = [
                t for t in range(len(LABELS)) if LABELS[t] == LABELS[s] and DOMAINS[t] == domain
            ]
            if targets:
                per_domain.append(sum(kl(s, t) for t in targets) / len(targets))
        if per_domain:
            totals.append(sum(per_domain) / len(per_domain))
    return sum(totals) / len(totals)


def equation_14(model, guide, inputs, draws, form, sources):
    q = {name: Normal(*moments) for name, moments in guide.moments().items()}
    h = model.backbone(inputs)
    logits = {}
    for ell, m in itertools.product(range(L), range(M)):
        z = (h @ draws["features.weight"][m, 0].T + draws["features.bias"][m, 0]).relu()
        logits[ell, m] = (
            z @ draws["classifier.weight"][ell, 0, 0].T + draws["classifier.bias"][ell, 0, 0]
        )
    loss = sum(
        nn.functional.cross_entropy(x[:sources], LABELS[:sources]) for x in logits.values()
    ) / (L * M)

    for name, w in draws.items():
        prior = (
            0.5 * Normal(0, w.new_tensor(0.1)).log_prob(w).exp()
            + 0.5 * Normal(0, w.new_tensor(1.5)).log_prob(w).exp()
        )
        loss = loss + KL_WEIGHT[name.split(".")[0]] * (
            q[name].log_prob(w) - prior.log()
        ).sum() / len(w)

    def classifier_kl(s, t):
        if form == "categorical":
            return sum(
                kl_divergence(Categorical(logits=x[s]), Categorical(logits=x[t]))
                for x in logits.values()
            ) / (L * M)
        p = [
            sum((x[i] / (x[i].max() - x[i].min())).softmax(0) for x in logits.values()) / (L * M)
            for i in (s, t)
        ]
        return kl_divergence(Bernoulli(p[0]), Bernoulli(p[1])).sum()

    def activation(i):
        weight, bias = q["features.weight"], q["features.bias"]
        variance = (h[i] ** 2 * weight.variance).sum(1) + bias.variance
        return Normal((h[i] * weight.mean).sum(1) + bias.mean, variance.sqrt())

    feature_kl = pairwise(lambda s, t: kl_divergence(activation(s), activation(t)).mean(), sources)
    return loss + 2.0 * pairwise(classifier_kl, sources) + 0.7 * feature_kl


@pytest.mark.parametrize("autonormal", [False, True])
@pytest.mark.parametrize(
    ("form", "sources"), [("categorical", 10), ("bernoulli", 10), ("categorical", 3)]
)
def test_loss_and_gradients_match_equation_14(autonormal, form, sources):
    model, guide, inputs = build(autonormal)
    vil = VIL(
        model,
        guide,
        kl_weight=KL_WEIGHT,
        feature_draws=M,
        classifier_draws=L,
        lambda_psi=2.0,
        lambda_phi=0.7,
        classifier_kl=form,
    )
    parameters = [*model.parameters(), *guide.parameters()]

    torch.manual_seed(1)
    trace = poutine.trace(vil.guide).get_trace()
    draws = {name: trace.nodes[name]["value"] for name in guide.moments()}
    expected = equation_14(model, guide, inputs, draws, form, sources)
    gradients = torch.autograd.grad(expected, parameters)

    torch.manual_seed(1)
    loss = Trace_ELBO().differentiable_loss(
        vil.model, vil.guide, inputs, LABELS, DOMAINS, sources=sources
    )
    torch.testing.assert_close(loss, expected, rtol=1e-6, atol=1e-6)
    torch.testing.assert_close(
        torch.autograd.grad(loss, parameters), gradients, rtol=1e-5, atol=1e-6
    )

    # The training loop takes q's entropy in closed form: another value, but the same gradients.
    torch.manual_seed(1)
    terms = loss_terms(vil, Batch(inputs, LABELS, DOMAINS, DOMAINS.numpy()), sources=sources)
    torch.testing.assert_close(
        torch.autograd.grad(sum(terms.values()), parameters), gradients, rtol=1e-5, atol=1e-6
    )


def test_both_invariances_are_scalar_factors_outside_all_plates():
    model, guide, inputs = build()
    vil = VIL(model, guide, kl_weight=0.1, feature_draws=M, classifier_draws=L)
    trace = poutine.trace(vil.model).get_trace(inputs, LABELS, DOMAINS)
    for name in ("classifier_invariance", "features_invariance"):
        site = trace.nodes[name]
        assert isinstance(site["fn"], pyro.distributions.Unit)
        assert site["fn"].log_factor.shape == ()
        assert site["fn"].log_factor < 0
        assert site["cond_indep_stack"] == ()
    assert trace.nodes["label"]["fn"].logits.shape == (L, M, len(LABELS), 3)


def test_the_backbone_runs_once_for_all_draws():
    model, guide, inputs = build()
    calls = []
    model.backbone.register_forward_hook(lambda *_: calls.append(1))
    vil = VIL(model, guide, kl_weight=0.1, feature_draws=10, classifier_draws=10)
    Trace_ELBO().loss(vil.model, vil.guide, inputs, LABELS, DOMAINS)
    assert len(calls) == 1


def test_identical_images_have_no_invariance_loss_since_they_share_their_draws():
    model, guide, inputs = build()
    vil = VIL(model, guide, kl_weight=0.1, feature_draws=M, classifier_draws=L)
    terms = loss_terms(vil, Batch(inputs[LABELS], LABELS, DOMAINS, DOMAINS.numpy()))
    assert abs(terms["classifier_invariance"]) < 1e-6
    assert abs(terms["features_invariance"]) < 1e-6


def test_a_kl_weight_of_zero_leaves_the_likelihood():
    model, guide, inputs = build()
    objective = Objective(model, guide, kl_weight=0.0)
    torch.manual_seed(1)
    loss = Trace_ELBO().loss(objective.model, objective.guide, inputs, LABELS, DOMAINS)
    torch.manual_seed(1)
    logits = poutine.condition(model, guide())(inputs)
    assert loss == pytest.approx(nn.functional.cross_entropy(logits, LABELS).item())


@pytest.mark.parametrize("autonormal", [False, True])
def test_stock_svi_trains_every_parameter_and_one_posterior(autonormal):
    model, guide, inputs = build(autonormal)
    vil = VIL(model, guide, kl_weight=0.01, feature_draws=M, classifier_draws=L)
    parameters = [*model.parameters(), *guide.parameters()]
    before = [parameter.clone() for parameter in parameters]
    SVI(vil.model, vil.guide, pyro.optim.Adam({}), Trace_ELBO()).step(inputs, LABELS, DOMAINS)
    assert not any(map(torch.equal, before, parameters))
    assert guide.moments()["features.weight"][0].shape == (6, 4)


@pytest.mark.parametrize("parallel", [False, True])
def test_the_bare_model_works_with_a_bare_autonormal(parallel):
    model, _, inputs = build()
    guide = AutoNormal(model)
    SVI(model, guide, pyro.optim.Adam({}), Trace_ELBO()).step(inputs, LABELS)
    samples = Predictive(model, guide=guide, num_samples=7, parallel=parallel)(inputs)
    assert samples["logits"].shape == (7, len(LABELS), 3)
    assert samples["label"].shape == (7, len(LABELS))


def test_the_extra_layer_has_its_own_invariance():
    model, guide, inputs = build(extra_layer=True)
    vil = VIL(model, guide, kl_weight=0.1, feature_draws=M, lambda_extra=1.0)
    assert loss_terms(vil, Batch(inputs, LABELS, DOMAINS, DOMAINS.numpy()))["extra_invariance"] > 0


def test_feature_invariance_needs_a_bayesian_feature_layer():
    model, guide, _ = build(bayesian=["classifier"])
    with pytest.raises(ValueError, match="needs that layer to be Bayesian"):
        VIL(model, guide, kl_weight=0.1)

"""The posterior is learned, whatever its family and prior, and agrees with NUTS."""

import functools

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from helpers import assert_same_weights, feature_data
from pyro.infer import MCMC, NUTS, SVI, Trace_ELBO, autoguide

import pyvil
from pyvil.analysis import Calibration, Prediction, fit_temperature
from pyvil.guides import MeanFieldGuide
from pyvil.models import VIL, Classifier, NormalPrior, SmallCNN, make_bayesian

QUICK = {"steps": 30, "feature_dim": 4, "lr": 0.03, "validations": 1, "temperature": "none"}
LINEAR = {"head": "linear", "prior_sigma1": 0.5, "psi_share": 0, "phi_share": 0, "lr": 0.01}
LINEAR |= {
    "steps": 120,
    "validations": 1,
    "temperature": "none",
    "site_model": False,
    "kl_features": 1,
}
LOW_RANK = functools.partial(autoguide.AutoLowRankMultivariateNormal, rank=2)


def tensors(data):
    inputs = torch.from_numpy(np.stack([example.content() for example in data.examples]))
    return inputs, torch.from_numpy(data.codes("label", data.classes))


@functools.cache
def linear(count, init_scale):
    data = feature_data(count, width=2, seed=3)
    return pyvil.train(data, "vil", "d", **LINEAR, init_scale=init_scale), data


def test_scales_forget_where_they_started_and_shrink_as_data_grow():
    narrow, wide, more = (
        linear(*key)[0].posterior().summary()["scale"]
        for key in [(24, 0.002), (24, 0.2), (480, 0.2)]
    )
    assert (narrow / wide).between(1 / 1.3, 1.3).all()
    assert more["features.weight"] < wide["features.weight"] / 2


def test_mutual_information_is_near_that_of_nuts():
    run, data = linear(24, 0.2)
    chain = MCMC(NUTS(run.model, max_tree_depth=4), 80, 60, disable_progbar=True)
    chain.run(*tensors(data.select(run.record.ledger.uses(data) == "training")))
    draws, (inputs, labels) = chain.get_samples(), tensors(data["d"])
    each = [run.model.at({n: w[i] for n, w in draws.items()})(inputs) for i in range(80)]
    exact = Prediction.from_probabilities(torch.stack(each).softmax(-1), labels).mutual_information
    assert 0.5 < run.predict(data["d"], draws=200).mutual_information.mean() / exact.mean() < 2


def test_a_temperature_never_adds_mutual_information_and_few_images_leave_no_doubt():
    run, data = linear(24, 0.2)
    plain = run.predict(data["d"], draws=20, keep_draws=True)
    torch.testing.assert_close(plain.draws.mean(0), plain.probs)
    for temperature in (0.2, 5.0):
        tempered = plain.with_calibration(Calibration(temperature))
        assert (tempered.mutual_information <= plain.mutual_information + 1e-6).all()
    sure, labels = 6 * torch.eye(3).repeat(3, 1), torch.arange(9) % 3
    assert fit_temperature(sure, labels, spread=0.5) <= 1 < fit_temperature(sure, labels)


@pytest.mark.parametrize(
    ("family", "kinds"),
    [(autoguide.AutoNormal, 2), (LOW_RANK, 3), (autoguide.AutoDelta, 1)],
)
def test_any_guide_is_trained_saved_inspected_and_aggregated(family, kinds, tmp_path):
    data, settings = feature_data(), QUICK | {"head": "linear", "feature_dim": 3}
    run = pyvil.train(data, "vil", "d", guide=family, out=tmp_path, **settings)
    loaded = pyvil.load(tmp_path)
    assert len(list(loaded.guide.parameters())) == 4 * kinds + 2 * (
        kinds > 1
    )  # And a site's offset.
    torch.testing.assert_close(loaded.predict(data["d"]).probs, run.predictions["d"].probs)
    assert (run.predictions.mutual_information.max() > 0) == (kinds > 1)
    if family is autoguide.AutoDelta:
        with pytest.raises(pyvil.PyvilError, match="no posterior"):
            loaded.posterior()
    else:
        assert len(loaded.posterior().summary()) == 4
    refined = pyvil.refine(loaded, data, steps=3)
    assert bool(refined.guide.gaussian().factor) == (kinds == 3)
    assert refined.posterior().domain_specificity("features.weight").max() > 0
    assert refined.predictions["d"].metrics()["accuracy"] > 0.7


def test_a_prior_of_ones_own_acts_is_stored_and_is_part_of_the_runs_identity(tmp_path):
    scales = torch.tensor([1e-3] * 4 + [1.0] * 4)
    prior = {"features.weight": NormalPrior(scales), "classifier": dist.Laplace(0.0, 0.5)}
    run = pyvil.train(feature_data(), prior=prior, out=tmp_path, **QUICK)
    size = run.guide.median()["features.weight"].abs()
    assert size[:, :4].max() < 0.2 * size[:, 4:].mean()
    priors = pyvil.load(tmp_path).posterior().priors
    torch.testing.assert_close(priors["features.weight"].scale, scales.expand(4, 8))
    assert isinstance(priors["classifier.bias"], dist.Laplace)
    assert_same_weights(pyvil.train(feature_data(), prior=prior, out=tmp_path, **QUICK), run)
    with pytest.raises(pyvil.PyvilError, match="other prior"):
        pyvil.train(feature_data(), prior=dist.Laplace(0.0, 0.5), out=tmp_path, **QUICK)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"guide": autoguide.AutoMultivariateNormal}, "stock family"),
        ({"guide": autoguide.AutoIAFNormal}, "would ignore this one's code"),
        ({"prior": dist.Gamma(1.0, 1.0)}, "over a real number"),
        ({"prior": NormalPrior(torch.ones(8))}, "does not suit classifier.bias"),
        ({"prior": {"clasifier": NormalPrior()}}, "unknown site"),
        ({"prior": NormalPrior(), "method": "erm"}, "no Bayesian weights"),
    ],
)
def test_a_guide_or_prior_that_cannot_be_used_is_refused(options, message):
    with pytest.raises(pyvil.PyvilError, match=message):
        pyvil.train(feature_data(), **QUICK, **options)


@pytest.mark.filterwarnings("ignore:the data marks no val")
@pytest.mark.parametrize("family", [LOW_RANK, autoguide.AutoNormal])
def test_the_result_of_ones_own_svi_becomes_a_run(family, tmp_path):
    data = feature_data()
    inputs, labels = tensors(data[["a", "b", "c"]])
    model = Classifier(None, 8, 3, feature_dim=6)
    guide = family(model, init_scale=0.02)
    vil = VIL(model, guide, kl_weight=0.1 / len(labels))
    svi = SVI(vil.model, vil.guide, pyro.optim.Adam({"lr": 0.03}), Trace_ELBO())
    for _ in range(40):
        svi.step(inputs, labels, torch.arange(180) // 60)
    run = pyvil.from_pyro(model, guide, classes=data.classes, data=data, holdout="d")
    loaded, (inputs, labels) = pyvil.load(run.save(tmp_path)), tensors(data["d"])
    expected = pyro.poutine.condition(model, guide.median())(inputs).softmax(-1)
    torch.testing.assert_close(loaded.predict(data["d"], draws=0).probs, expected)
    assert loaded.evaluate()["domains"]["d"]["accuracy"] > 0.7
    assert list(loaded.evaluate()["domains"]) == list(loaded.evaluate(data)["domains"]) == ["d"]
    assert len(pyvil.refine(loaded, data, steps=1).domain_guides) == 3
    assert "ECE" in pyvil.plots.reliability(expected, labels).get_legend().texts[0].get_text()
    with pytest.raises(pyvil.PyvilError, match="3 outputs, but 2 classes"):
        pyvil.from_pyro(model, guide, classes=["cat", "dog"])


def test_a_bayesian_backbone_and_a_hand_written_guide_become_a_run(tmp_path):
    model = Classifier(SmallCNN(), 128, 3, feature_dim=0, bayesian=())
    weights = make_bayesian(model, names=["backbone.0.0.weight", "classifier.weight"])

    def guide(images, labels=None):
        for name, loc in weights.items():
            pyro.sample(name, dist.Normal(loc, 0.01).to_event(loc.dim()))

    images = torch.randint(256, (4, 3, 16, 16), dtype=torch.uint8)
    expected = pyro.poutine.condition(model, weights)(images / 255).softmax(-1)
    for index, each in enumerate([guide, MeanFieldGuide.from_weights(weights)]):
        run = pyvil.from_pyro(model, each, classes="abc", image_size=16)
        loaded = pyvil.load(run.save(tmp_path / str(index)))
        torch.testing.assert_close(loaded.predict(images, draws=0).probs, expected)


def test_the_default_posterior_forgets_its_start_and_narrows_with_data():
    def scale(rows, **settings):
        rng, labels = np.random.default_rng(0), np.arange(rows) % 2
        x = rng.normal(size=(rows, 96)) + 0.25 * labels[:, None]
        data = pyvil.load_data(x, labels=labels, domains=np.arange(rows) % 3)
        return pyvil.train(data, **settings).posterior().summary()["scale"]["features.weight"]

    narrow, wide = (scale(600, init_scale=start) for start in (0.002, 0.2))
    assert narrow == pytest.approx(wide, rel=0.1)
    # Where gradient descent alone takes them, from far off and with time enough.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("pyvil.methods.vil.mean_field_scales", lambda *given: {})
        assert scale(600, init_scale=0.05, steps=900) == pytest.approx(narrow, rel=0.35)
    assert scale(90) > 2 * narrow > 4 * scale(6000)

"""What a calibrated run refers and flags by default, and how it says so."""

import numpy as np
import pytest
import torch
from helpers import feature_data
from pyro.infer import Predictive

import pyvil
from pyvil.analysis.safeguards import describe_calibration

QUICK = {"steps": 40, "feature_dim": 8, "lr": 0.03, "validations": 1, "temperature": "validation"}
pytestmark = pytest.mark.filterwarnings("ignore::pyvil.PyvilWarning")


@pytest.fixture(scope="module")
def data():
    return feature_data(count=501, width=6)


@pytest.fixture(scope="module")
def run(data):
    return pyvil.train(data, "vil", "d", **QUICK)


def vectors(data):
    return np.stack([example.content() for example in data.examples])


@pytest.mark.parametrize("command", ["adapt", "calibrate"])
def test_thirty_labels_get_the_tightest_limits_that_they_support(run, data, command):
    given = {"labels" if command == "adapt" else "images": 30}
    local = getattr(pyvil, command)(run, data=data, domain="d", positive="1", **given)
    fitted, metrics = local.calibration, local.predictions["d"].metrics()
    assert metrics["referred"] < 0.7 and metrics["specificity"] > 0.5
    assert metrics["error_when_kept"] <= fitted.max_error < 0.4
    assert 0.5 < fitted.sensitivity < 0.95
    text = " ".join(describe_calibration(fitted))
    assert f"at most {fitted.max_error:.0%} are wrong" in text
    assert f"5% would take at least {fitted.labels_short} more labels" in text
    assert "a target, not a result" in text


def test_a_run_that_refers_everything_says_so_first(run, data, tmp_path):
    local = pyvil.calibrate(run, data, domain="d", images=30, max_error=0.01)
    with pytest.warns(pyvil.PyvilWarning) as caught:
        local.predict(data["d"])
    assert str(caught[0].message).startswith("Every image is referred")
    page = pyvil.report(local, tmp_path / "report.html").read_text()
    assert page.index("Every image is referred") < page.index("<h1>")


def test_safeguards_never_vanish_in_silence(run, data):
    calibrated = pyvil.calibrate(run, data, domain="d", images=90, positive="1")
    site = vectors(data["d"])
    for make in (lambda: pyvil.adapt(calibrated, site), lambda: pyvil.ensemble([run, calibrated])):
        with pytest.warns(
            pyvil.PyvilWarning, match="referrals or flag for '1': calibrate it again"
        ):
            make()
    with pytest.raises(pyvil.PyvilError, match=r"`max_error` would be ignored"):
        pyvil.adapt(run, site, max_error=0.1)


@pytest.mark.parametrize("stragglers", [3, 15])
def test_stragglers_do_not_become_familiar(run, data, stragglers):
    junk = np.random.default_rng(0).normal(size=(100 + stragglers, 6)) + 12 * np.eye(6)[0]
    local = pyvil.adapt(run, vectors(data["d"]), junk[100:])
    assert (local.predict(junk[:100]).novelty > 0.99).all()
    assert (local.predict(data["d"]).novelty > 0.99).float().mean() < 0.03


def test_many_classes_and_domains_take_memory_in_proportion():
    data = feature_data(count=300, classes=100, width=32, domains=list(map(str, range(40))))
    with torch.profiler.profile(profile_memory=True) as profile:
        pyvil.train(data, "erm", steps=1)
    assert max(event.self_cpu_memory_usage for event in profile.events()) < 200e6


def test_an_adapted_runs_model_and_guide_predict_what_it_does(run, data, tmp_path):
    local = pyvil.load(pyvil.adapt(run, domain="d", data=data, labels=30).save(tmp_path))
    x = vectors(data["d"])[:40]
    draws = Predictive(local.model, guide=local.guide, num_samples=300)(torch.tensor(x))["logits"]
    ours = local.predict(x, draws=300).raw_log_probs.exp()
    torch.testing.assert_close(draws.softmax(-1).mean(0), ours, atol=0.05, rtol=0)
    assert (ours - run.predict(x).raw_log_probs.exp()).abs().max() > 0.15


def test_an_ensemble_is_checked_and_calibrated_as_a_run_is(run, data, tmp_path, cli):
    pair = pyvil.ensemble([run, pyvil.train(data, "erm", "d", **QUICK)])
    assert pyvil.check(pair, data["d"]).accuracy["estimate"] == pytest.approx(
        pair.predictions["d"].metrics()["accuracy"]
    )
    pyvil.calibrate(pair, data, domain="d", images=200, out=tmp_path)
    opened = pyvil.ensemble(tmp_path)
    assert pyvil.check(tmp_path, data["d"]).labels == len(opened.predictions["d"]) == 301
    assert opened.predict(data["d"]).metrics()["set_coverage"] > 0.85
    assert "set_coverage" in cli("evaluate", tmp_path).out
    assert "is an ensemble" in cli("export", tmp_path, "--out", tmp_path / "m.onnx").err

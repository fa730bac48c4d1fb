"""What the model of sites gives a run: its doubt, the class mix, the forecast and its posterior."""

import numpy as np
import pytest
import scipy
import torch
from helpers import feature_data

import pyvil
from pyvil.analysis import Forecast
from pyvil.data.splits import split_sources

pytestmark = pytest.mark.filterwarnings("ignore::pyvil.PyvilWarning")


def sites(rate=0.5, shift=0.0, size=400, gap=0.35):
    rng, labels = np.random.default_rng(0), (np.arange(size) < rate * size).astype(int)
    direction = gap * rng.normal(size=64)
    moved = {name: shift * rng.normal(size=64) for name in "abcd"}
    x = {n: np.outer(labels, direction) + m + rng.normal(size=(size, 64)) for n, m in moved.items()}
    return pyvil.load_data({name: (each, labels) for name, each in x.items()})


@pytest.fixture(scope="module")
def shifted():
    data = sites(shift=0.7)
    return data, pyvil.train(data, holdout="d", steps=30)


def test_the_default_starts_at_the_discriminant(shifted):
    data, _ = shifted
    started = pyvil.train(data, holdout="d", steps=1, lr=1e-9)
    # The discriminant takes every image that it is given, and the default keeps some to validate.
    training, _ = split_sources(data.select(data.table["domain"] != "d"), 0.2, seed=0)
    alone = pyvil.train(training, "discriminant")
    ours, theirs = (run.guide.median()["features.weight"] for run in (started, alone))
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=0)
    assert alone.predict(data).metrics()["accuracy"] > 0.75


def test_doubt_about_the_site_is_wide_before_adapting_and_narrow_after(shifted):
    data, run = shifted
    alike = pyvil.train(sites(), holdout="d", steps=30)
    before, familiar, after = (
        each.predictions["d"].mutual_information.mean()
        for each in (run, alike, pyvil.adapt(run, domain="d", data=data))
    )
    assert before > 2 * familiar and before > 3 * after > 0


@pytest.mark.parametrize(("rate", "factor"), [(0.02, 2), (0.1, 1.5)])
def test_a_rare_class_keeps_its_rate_and_adapting_does_no_harm(rate, factor):
    data = sites(rate, size=800)
    run = pyvil.train(data, holdout="d", steps=30)
    before, after = run.predictions["d"], pyvil.adapt(run, domain="d", data=data).predictions
    assert after.metrics()["accuracy"] > before.metrics()["accuracy"] - 0.01 > 0.98 - rate
    for each in (before, after):
        assert 1 / factor < each.probs[:, 1].mean() / rate < factor


def test_a_mix_can_be_stated_without_any_image(shifted, cli, tmp_path):
    data, run = shifted
    command = [
        "adapt",
        run.save(tmp_path / "run"),
        "--class-mix",
        "0=9,1=1",
        "--out",
        tmp_path / "m",
    ]
    assert "Stated class mix: 0 (90%)" in cli(*command).out
    odds = [
        r.predict(data, draws=0).raw_log_probs.diff() for r in (run, pyvil.load(tmp_path / "m"))
    ]
    torch.testing.assert_close(
        odds[0] - odds[1], torch.full_like(odds[0], 9).log(), atol=0.01, rtol=0
    )


def test_the_forecast_does_not_depend_on_the_temperature():
    forecasts = [
        pyvil.train(feature_data(), "erm", steps=5, temperature=each).forecast
        for each in ("none", "domains")
    ]
    assert forecasts[0] == forecasts[1]
    assert "80% of new sites" in str(forecasts[0])


def test_the_forecast_holds_as_often_as_it_says_where_its_model_is_true():
    rng, held = np.random.default_rng(0), []
    for _ in range(400):
        *left_out, new = scipy.special.expit(rng.normal(1, 0.85, 5))
        found = Forecast.of({str(i): (rng.binomial(300, p), 300) for i, p in enumerate(left_out)})
        held.append(found.range["low"] <= new <= found.range["high"])
    assert np.mean(held) == pytest.approx(0.8, abs=0.06)


def test_the_posterior_shows_each_site_and_what_varies(shifted, tmp_path):
    _, run = shifted
    posterior = pyvil.load(run.save(tmp_path)).posterior()
    effects, shares = posterior.site_effects(), posterior.variation()
    assert list(effects.index) == ["a", "b", "c"] and (effects["images"] == 400).all()
    assert effects["shift"].between(0.45, 0.7).all() and (effects["class_effect"] < 0.05).all()
    assert shares["site"] / shares["image"] == pytest.approx(0.7**2 * 2 / 3, rel=0.3)
    scales = posterior.site_scales()
    assert scales.loc["shift_scale", "low"] > 3 * scales.loc["effect_scale", "high"]
    assert len(pyvil.plots.site_effects(posterior).lines) == 3 + 3 * 2 + 2
    assert len(pyvil.plots.variation(run).patches) == 5

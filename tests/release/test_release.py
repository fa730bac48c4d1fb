"""Runs and sweeps of every release open whole. tests/stored holds what those releases wrote."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import ROOT, snapshot
from release import store_v1, store_v2, store_v3

import pyvil
from pyvil.runs.run_format import FORMAT_VERSION

V1, V2, V3 = (ROOT / "tests" / "stored" / name for name in ("v1", "v2", "v3"))
pytestmark = pytest.mark.filterwarnings("ignore::pyvil.PyvilWarning")


@pytest.fixture
def copied(tmp_path):
    return lambda folder: shutil.copytree(folder, tmp_path / folder.name)


@pytest.mark.parametrize("name", ["erm", "vil", "refined", "calibrated"])
def test_runs_of_format_1_predict_as_they_did_also_once_saved_again(name, tmp_path):
    run, expected = pyvil.load(V1 / name), np.load(V1 / "probabilities.npz")[name]
    assert run.config == json.loads((V1 / name / "run.json").read_text())["config"]
    for each in (run, pyvil.load(run.save(tmp_path))):
        np.testing.assert_allclose(each.predict(store_v1.data()).probs, expected, atol=1e-5)
        assert each.evaluate()["domains"]["a"]["n"] == len(each.score(store_v1.data(), "a")) == 6
    assert json.loads((tmp_path / "run.json").read_text())["format_version"] == FORMAT_VERSION


@pytest.mark.parametrize("name", [*store_v2.commands("."), "ensemble"])
def test_runs_of_format_2_predict_and_score_as_they_did_also_once_saved_again(name, tmp_path):
    opened = pyvil.ensemble if name == "ensemble" else pyvil.load
    run, data = opened(V2 / name), store_v2.images() if name == "viewed" else store_v2.data()
    metrics = json.loads((V2 / "metrics.json").read_text())[name]["domains"]
    for each in (run, opened(run.save(tmp_path))):
        now = each.predict(data)
        for file, values in [("probabilities", now.probs), ("information", now.mutual_information)]:
            np.testing.assert_allclose(values, np.load(V2 / f"{file}.npz")[name], atol=1e-5)
        for domain, scores in each.evaluate()["domains"].items():
            for metric in ("n", "role", "accuracy", "nll"):
                assert scores[metric] == pytest.approx(metrics[domain][metric])
        assert len(each.score(data, "d")) == metrics["d"]["n"]
    assert not any(b"patient a" in content for content in snapshot(tmp_path).values())


@pytest.mark.parametrize("name", [*store_v3.commands("."), "ensemble"])
def test_runs_of_format_3_predict_and_score_as_they_did_also_once_saved_again(name, tmp_path):
    opened = pyvil.ensemble if name == "ensemble" else pyvil.load
    run, data = opened(V3 / name), store_v2.images() if name == "viewed" else store_v2.data()
    metrics = json.loads((V3 / "metrics.json").read_text())[name]["domains"]
    for each in (run, opened(run.save(tmp_path))):
        now = each.predict(data)
        for file, values in [("probabilities", now.probs), ("information", now.mutual_information)]:
            np.testing.assert_allclose(values, np.load(V3 / f"{file}.npz")[name], atol=1e-5)
        found = each.evaluate(data, "d") if name == "combined" else each.evaluate()
        assert found["domains"].keys() == metrics.keys()
        for domain, scores in found["domains"].items():
            for metric in ("n", "role", "accuracy", "nll"):
                assert scores[metric] == pytest.approx(metrics[domain][metric])
        assert len(each.score(data, "d")) == metrics["d"]["n"]


def test_a_run_of_format_3_tells_its_story_and_its_summaries_still_combine():
    stories = {n: list(pyvil.load(V3 / n).lineage["step"]) for n in ("shipped", "readapted")}
    assert stories["shipped"] == ["train", "adapt", "calibrate"]
    assert stories["readapted"] == ["train", "calibrate", "adapt"]
    assert pyvil.load(V3 / "shipped").adaptation.labels == 12
    assert "features.weight" in pyvil.load(V3 / "prior").predictor.learner.priors
    combined = pyvil.combine(*(V3 / f"{name}.safetensors" for name in "abc"))
    assert combined.provenance.counts == pyvil.load(V3 / "combined").provenance.counts


def test_a_run_of_format_2_keeps_its_findings_and_learns_its_patients():
    run, data = pyvil.load(V2 / "default"), store_v2.data()
    assert run.doubtful_labels["path"][0] == "a[0]"
    assert list(run.forecast.accuracies) == ["a", "b", "c"]
    assert set(run.predictions.groups) < set(data.table["group"])
    assert pyvil.load(V2 / "adapted").adaptation.labels == 12
    others = pd.DataFrame(np.ones((4, 64)).cumsum(0)).assign(label="0", group="patient a3")
    with pytest.raises(pyvil.PyvilError, match="other images of their patients"):
        pyvil.check(run, others)
    assert pyvil.adapt(V2 / "adapted", data["d"]).adaptation.labels == 60


@pytest.mark.parametrize("name", ["vil+ptg", "erm+ptg-lite"])
def test_stored_runs_on_images_give_the_table_that_they_gave(name):
    run, expected = pyvil.load(V1 / name), pd.read_csv(V1 / f"{name}.csv")
    table = run.predict(V1 / "images").to_frame()[expected.columns[1:]]
    pd.testing.assert_frame_equal(table, expected.iloc[:, 1:], check_dtype=False, atol=1e-5)
    assert len(run.domain_guides) == 3
    assert run.evaluate()["domains"]["sketch"]["n"] == 30


def test_the_commands_that_made_runs_of_format_1_leave_them_alone(copied, tmp_path):
    erm, vil, refined, calibrated = (
        copied(V1 / n) for n in ["erm", "vil", "refined", "calibrated"]
    )
    before, data = snapshot(tmp_path), store_v1.data()
    pyvil.train(data, "vil", "d", out=vil, **store_v1.SMALL)
    pyvil.refine(erm, data, "ptg", steps=3, out=refined)
    pyvil.calibrate(vil, data, domain="d", images=12, out=calibrated)
    assert snapshot(tmp_path) == before
    with pytest.raises(pyvil.PyvilError, match="steps 12, not"):
        pyvil.train(data, "vil", "d", out=vil, feature_dim=4, validations=2)


@pytest.mark.parametrize(("stored", "store"), [(V2, store_v2), (V3, store_v3)])
def test_the_commands_that_made_later_runs_leave_them_alone(copied, stored, store):
    folder = copied(stored)
    before = snapshot(folder)
    for name, make in store.commands(folder).items():
        make(folder / name)
    if stored == V2:
        pyvil.ensemble([folder / "default", folder / "low-rank"]).save(folder / "ensemble")
    else:
        pair = pyvil.ensemble([folder / "default", folder / "refined"])
        pyvil.calibrate(pair, store.data(), domain="d", images=20, out=folder / "ensemble")
    assert snapshot(folder) == before


@pytest.mark.parametrize(
    ("folder", "store", "finished"),
    [(V1, store_v1, "vil"), (V2, store_v2, "default"), (V3, store_v3, "default")],
)
def test_an_unfinished_run_resumes_to_the_weights_that_it_would_have_had(
    copied, folder, store, finished
):
    out, steps = copied(folder / "unfinished"), []
    method = pyvil.methods.base.METHODS["vil"]
    with pytest.MonkeyPatch.context() as patch:
        step = method.step
        patch.setattr(method, "step", lambda *given: steps.append(given[2]) or step(*given))
        run = pyvil.train(store.data(), "vil", "d", out=out, **store.SMALL)
    assert steps[0] == 8 / 12
    expected = pyvil.load(folder / finished).guide.median()
    torch.testing.assert_close(run.guide.median(), expected, atol=1e-5, rtol=0)


def test_a_stored_run_knows_its_images_when_it_is_refined_or_calibrated():
    data = store_v1.data()
    assert pyvil.load(V1 / "calibrated").evaluate(data)["domains"]["d"]["n"] == 18
    calibrated = pyvil.calibrate(V1 / "vil", data, domain="d", images=10)
    assert len(calibrated.predictions["d"]) == len(calibrated.score(data, "d")) == 20
    assert len(pyvil.refine(V1 / "vil", data, steps=1).predictions["a"]) == 6


@pytest.mark.parametrize(
    ("folder", "store", "by"),
    [
        (V1 / "trials", store_v1, "lr"),
        (V2 / "sweep", store_v2, None),
        (V3 / "sweep", store_v3, None),
    ],
)
def test_stored_sweeps_give_their_tables_and_are_left_alone(copied, folder, store, by):
    assert pyvil.load_sweep(V1 / "sweep").table() == (V1 / "sweep.md").read_text()
    table, folder = folder.with_suffix(".md").read_text(), copied(folder)
    before = snapshot(folder / "runs")
    for _ in range(2):  # As it was stored, and then as it has been planned again.
        assert pyvil.sweep(store.data(), folder, **store.SWEEP).table(by=by) == table
        assert snapshot(folder / "runs") == before

"""check, suggest and adapt, through the public interface."""

import json
import shutil

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from helpers import ROOT, snapshot
from simulated import DEVICE, simulated_device

import pyvil
from pyvil.new_site.class_mix import read_mix

pytestmark = pytest.mark.filterwarnings("ignore::pyvil.PyvilWarning")
WIDTH, SIZE = 12, 240


@pytest.fixture(scope="module")
def data():
    rng, y = np.random.default_rng(0), np.arange(SIZE) % 3
    shifts = rng.normal(0, 0.7, (4, WIDTH))
    shifts[3, :4] = [2.5, -1.5, 0, 6]
    x = [3.2 * np.eye(WIDTH)[y] + shift + rng.normal(size=(SIZE, WIDTH)) for shift in shifts]
    planted = np.r_[1, y[1:]]
    return pyvil.load_data(dict(zip("abcd", zip(x, [planted, y, y, y]))))


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    settings = {"steps": 40, "batch_size": 36, "feature_dim": 16, "lr": 0.02, "draws": 4}
    settings |= {"temperature": "validation"}
    return pyvil.train(data, "vil", "d", out=tmp_path_factory.mktemp("run"), **settings)


@pytest.fixture(scope="module")
def adapted(run, data, tmp_path_factory):
    out = tmp_path_factory.mktemp("adapted")
    pyvil.adapt(run, domain="d", labels=90, data=data, max_error=0.15, out=out)
    return pyvil.load(out)


def hidden(site):
    return pyvil.Data(site.table.assign(label=""))


def test_training_forecasts_and_finds_a_planted_label(run, data):
    loaded = pyvil.load(run.path)
    assert list(loaded.forecast.accuracies) == ["a", "b", "c"]
    assert 0.8 < loaded.forecast.range["low"] <= loaded.forecast.range["high"] < 1
    assert data.table["path"][0] in list(loaded.doubtful_labels["path"][:3])


def test_adapting_without_labels_helps_and_leaves_the_run_alone(run, data):
    before, shipped = snapshot(run.path), run.predictions["d"].metrics()["accuracy"]
    local = pyvil.adapt(run, hidden(data["d"]))
    assert local.predictions.metrics()["accuracy"] > max(0.9, shipped + 0.1)
    assert snapshot(run.path) == before
    assert run.predictions["d"].metrics()["accuracy"] == shipped
    together = local.predict(data["d"]).probs
    torch.testing.assert_close(local.predict(data["d"].select([7])).probs[0], together[7])


def test_few_images_leave_some_of_the_shift_and_so_more_doubt(run, data):
    site = data[run.holdout[0]]
    few, many = (pyvil.adapt(run, hidden(site.sample(size))) for size in (20, len(site)))
    assert few.calibration.temperature > 1.5 * many.calibration.temperature


def test_labels_that_adapted_a_run_are_never_scored_again(adapted, data):
    score, verdict = adapted.adaptation.score, pyvil.check(adapted, data["d"], min_accuracy=0.85)
    assert len(adapted.predictions) == len(adapted.score(data["d"])) == verdict.labels == SIZE - 90
    assert score["low"] < adapted.predictions.metrics()["accuracy"] < score["high"]
    assert score["unadapted"] < score["low"]
    assert verdict.verdict == "ready"
    assert pyvil.calibrate(adapted, data, domain="d").calibration.images == SIZE - 90
    with pytest.raises(pyvil.PyvilError, match="adapted to a site"):
        pyvil.calibrate(adapted)


def test_cross_validation_cannot_learn_labels_that_are_noise(run, data):
    rng = np.random.default_rng(0)
    x, labels = rng.normal(size=(12, WIDTH)).repeat(5, 0), rng.integers(3, size=12).repeat(5)
    site = pyvil.load_site((x + rng.normal(0, 0.01, x.shape), labels))
    patient = [str(np.abs(x - e.content()).sum(1).argmin() // 5) for e in site.examples]
    score = pyvil.adapt(run, pyvil.Data(site.table.assign(group=patient))).adaptation.score
    assert score["accuracy"] < 0.6
    assert score["high"] - score["low"] > 0.4  # Twelve patients, not sixty images.


def test_check_needs_labels_to_call_a_site_ready(run, data):
    assert pyvil.check(run, min_accuracy=0.1).verdict == "unproven"
    blind = pyvil.check(run, hidden(data["d"]), min_accuracy=0.1)
    assert (blind.verdict, blind.accuracy["basis"], blind.recall) == ("unproven", "sources", None)
    assert blind.novel > 0.5
    labelled = pyvil.check(run, data["d"])
    assert labelled.verdict == "not-ready"
    assert labelled.majority_baseline == pytest.approx(1 / 3)
    assert np.mean([*labelled.recall.values()]) == pytest.approx(labelled.accuracy["estimate"])


def test_a_model_that_misses_the_rare_class_is_not_ready():
    labels = (np.arange(400) < 12).astype(int)
    sample = pyvil.Prediction.from_probabilities(np.tile([0.9, 0.1], (400, 1)), labels)
    assert pyvil.analysis.Verdict.from_labels(sample, 0.9).verdict == "not-ready"


def test_picks_are_known_by_their_mark_or_by_their_order(run, data):
    site = data["d"]
    table = pyvil.suggest(run, hidden(site), images=20)
    unmarked = site.select(site.table["path"].isin(table["path"]))
    picks = pyvil.Data(unmarked.table.assign(drawn=table["drawn"][0]))
    assert pyvil.check(run, picks).accuracy["basis"] == "sources"
    with pytest.raises(pyvil.PyvilError, match="picked by `suggest`"):
        pyvil.calibrate(run, picks)
    more = pyvil.suggest(run, hidden(site), picks, images=5)
    assert not set(more["path"]) & set(table["path"])
    assert pyvil.check(run, site.sample(100)).labels == 100  # Though some of them are picks.
    assert pyvil.check(run, site).labels == SIZE

    assert pyvil.check(run, hidden(site), unmarked).labels == 0
    local = pyvil.adapt(run, hidden(site), unmarked)
    assert (local.adaptation.picked, local.adaptation.score) == (20, None)
    assert local.calibration.guarantee == "none"


def test_another_world_is_referred_and_the_site_is_not(run, adapted, data):
    strangers = np.random.default_rng(0).normal(0, 1, (50, WIDTH)) + 20 * np.eye(WIDTH)[0]
    for each in (adapted, pyvil.calibrate(run, data, domain="d", images=100, max_error=0.4)):
        prediction = each.predict(strangers)
        assert prediction.confidence.min() > each.calibration.referral_threshold
        assert prediction.referred.all()
        assert (each.predictions["d"].novelty > 0.99).float().mean() < 0.1
    assert run.predictions["a"].novelty.mean() == pytest.approx(0.5, abs=0.15)


def test_screening_and_sets_by_class(adapted, data):
    options = {"positive": "1", "sensitivity": 0.8, "per_class": True}
    screen = pyvil.calibrate(adapted, data, domain="d", images=90, **options)
    table = screen.predictions.to_frame()
    assert (table["flag"] == (table["p_1"] >= screen.calibration.flag_threshold)).all()
    found = table.loc[table["label"] == "1", "flag"].mean()
    assert screen.predictions.metrics()["sensitivity"] == pytest.approx(found) != 0
    assert screen.calibration.specificity > 0.9
    assert len(set(screen.calibration.class_thresholds)) == 3
    with pytest.warns(pyvil.PyvilWarning, match="too few for a sensitivity.*takes 45"):
        few = pyvil.calibrate(
            adapted, data, domain="d", images=30, positive="1", sensitivity=0.95, max_error=0.05
        )
    assert few.predictions.to_frame()[["flag", "refer"]].all(axis=None)


def test_calibrating_a_wrong_model_points_to_adapt(run, data):
    with pytest.warns(pyvil.PyvilWarning, match="pyvil adapt"):
        pyvil.calibrate(run, data, domain="d", images=100)


def test_the_exported_safeguards_agree_with_predict(adapted, run, data, tmp_path):
    path = pyvil.export(adapted, tmp_path / "model.onnx", safeguards=True)
    session = onnxruntime.InferenceSession(path)
    x = np.stack([example.content() for example in data["d"].examples])
    x[:20] *= 3
    probs, _, _, sets, refer, novelty, embedding = session.run(None, {"features": x})
    wanted = adapted.predict(x)
    np.testing.assert_allclose(probs, wanted.probs, atol=1e-4)
    np.testing.assert_allclose(novelty, wanted.novelty, atol=0.01)
    assert (sets == wanted.sets.numpy()).all()
    assert 0 < refer.sum() < SIZE and (refer == wanted.referred.numpy()).all()
    assert embedding.shape == x.shape
    assert json.loads(session.get_modelmeta().custom_metadata_map["calibration"]) == {}
    with pytest.raises(pyvil.PyvilError, match="calibrate it"):
        pyvil.export(run, tmp_path / "plain.onnx", safeguards=True)


@pytest.mark.parametrize(
    ("mix", "message"),
    [
        ("0=1,1=1", "omits 2"),
        ("0=1,1=1,two=1", "unknown class 'two'"),
        ("0=1,1=1,2=x", "a number"),
        ("0=1,1=1,2=-1", "a number"),
        ("0=1,0=1,2=1", "twice"),
        ("0=0,1=0,2=0", "every class 0"),
        ("0:1", "write the class mix as"),
        ("0=60%,1=40%,2=0%", "gives '2' 0, but the site has images labelled so"),
    ],
)
def test_a_bad_class_mix(run, data, mix, message):
    with pytest.raises(pyvil.PyvilError, match=message):
        pyvil.adapt(run, data["d"], class_mix=mix)


def test_a_bad_site(run, data, tmp_path):
    renamed = pyvil.Data(data["d"].table.assign(label="cat"))
    for site, message in [
        ([tmp_path], "no images"),
        ([], "either a site"),
        ([renamed], "unknown class 'cat'"),
        ([data["d"].select([0])], "one image"),
        ([hidden(data["a"])], f"trained on {SIZE} of"),
    ]:
        with pytest.raises(pyvil.PyvilError, match=message):
            pyvil.adapt(run, *site, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_run_of_format_1_adapts_once_it_is_shown_its_sources():
    old = pyvil.load(ROOT / "tests/stored/v1/vil")
    rng, width = np.random.default_rng(0), len(old.model.standardize.mean)
    site = rng.normal(size=(40, width))
    assert old.predict(site).novelty.shape == (40,)
    with pytest.raises(pyvil.PyvilError, match=r"no summary of its sources.*pass the data"):
        pyvil.adapt(old, site)
    sources = {name: (rng.normal(size=(30, width)), old.classes * 10) for name in old.sources}
    assert pyvil.adapt(old, site, data=sources).adaptation.images == 40


def test_the_commands_from_suggestion_to_report(cli, trained, tree, tmp_path, empty_cache):
    run, site, picks = trained("vil").path, tmp_path / "site", tmp_path / "picks.csv"
    site.mkdir()
    for file in (tree / "sketch").rglob("*.png"):
        shutil.copy(file, site / f"{file.parent.name}-{file.name}")
    assert cli("suggest", run, site, "--images", 9, "--out", picks).status == 0
    table = pd.read_csv(picks)
    assert list(table) == ["path", "label", "drawn"] and table["label"].isna().all()
    table["label"] = table["path"].str.extract(r"(\w+)-\d+\.png")
    table[::-1].to_csv(filled := tmp_path / "filled.csv", index=False)

    assert json.loads(cli("check", run, filled, "--json").out)["accuracy"]["basis"] == "sources"
    assert "picked by `suggest`" in cli("calibrate", run, filled, "--out", tmp_path / "c").err
    command = ["adapt", run, site, filled, "--out", local := tmp_path / "local"]
    result = cli(*command)
    assert "30 images, 9 of them labelled" in result.out
    assert "falls back" in result.err
    assert "already finished" in cli(*command).err
    assert cli(*command, "--class-mix", "bars=1,dots=1,rows=2").status == 2
    header = cli("predict", local, next(site.iterdir())).out.splitlines()[0]
    assert header.endswith("novelty,prediction_set,refer")
    assert json.loads(cli("evaluate", local, "--json").out)["domains"]["site"]["n"] == 21


def test_an_adapted_run_with_no_score_still_reports(run, data, tmp_path):
    site = np.stack([example.content() for example in data["d"].examples[:40]]) + 0.1
    page = pyvil.report(pyvil.adapt(run, site, class_mix="0=1,1=1,2=1"), tmp_path / "r.html")
    assert "No labels of the site show its accuracy" in page.read_text()


def test_results_by_group(run, data):
    site = pyvil.Data(data["d"].table.assign(group=[f"p{i // 60}" for i in range(SIZE)]))
    prediction = run.predict(site)
    table = prediction.metrics_by_group()
    assert list(table["n"]) == [60] * 4
    assert table["accuracy"].mean() == pytest.approx(prediction.metrics()["accuracy"])


def test_a_class_mix_may_name_classes_that_hold_commas():
    assert read_mix("tench, Tinca=75%, =1+1=25%", ["=1+1", "tench, Tinca"]).tolist() == [0.25, 0.75]


def test_a_refined_run_can_meet_the_site_again(run, data):
    with pytest.warns(pyvil.PyvilWarning, match="refined run has no .* calibrate it again"):
        refined = pyvil.refine(pyvil.calibrate(run, data["d"]), data, "continue", steps=1)
    assert pyvil.check(refined, data["d"]).labels == SIZE


@pytest.mark.filterwarnings("ignore:.*non-meta")
def test_refining_stays_on_the_runs_device(run, data):
    with simulated_device():
        refined = pyvil.refine(pyvil.load(run.path, device=str(DEVICE)), data, "continue", steps=1)
        assert refined.predictor.learner.device == DEVICE

"""A run is a value: nothing that is done with it, or after it, changes what it says."""

import dataclasses
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import TINY, feature_data, snapshot, write_tree

import pyvil
from pyvil.methods.base import METHODS
from pyvil.settings import setting

QUICK = {"steps": 10, "feature_dim": 4, "validations": 1, "lr": 0.05}


def test_threads_that_predict_at_once_get_the_right_answers(trained, tree):
    last = pyvil.train(tree, "ptg", **TINY | {"steps": 4}, finetune="last", refine_steps=1)
    data = pyvil.load_data(tree).sample(4)
    calls = [(run, x) for run in (trained("vil"), last) for x in (data, list(data.table["path"]))]
    expected = [run.predict(inputs, draws=3).probs for run, inputs in calls]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            results = list(
                pool.map(lambda call: call[0].predict(call[1], draws=3).probs, calls * 8)
            )
    finally:
        sys.setswitchinterval(interval)
    torch.testing.assert_close(results, expected * 8, rtol=0, atol=0)


def test_refining_and_calibrating_leave_the_run_and_its_recorded_settings_alone():
    run = pyvil.train(feature_data(), "erm", "d", **QUICK)
    before = run.config, run.evaluate(), run.calibration
    refined = pyvil.refine(run, feature_data(), "ptg", steps=2, lr=0.5, batch_size=12)
    pyvil.calibrate(run, feature_data(), domain="d", images=30)
    run.config["steps"] = 0
    assert (run.config, run.evaluate(), run.calibration) == before
    assert before[0].items() - refined.config.items() == {("method", "erm")}
    assert (refined.config["ptg.lr"], refined.config["ptg.batch_size"]) == (0.5, 12)
    with pytest.raises(dataclasses.FrozenInstanceError):
        run.predictor.calibration = None


def test_training_the_model_further_never_leaves_stale_metrics(tree, tmp_path):
    runs = {
        "images": pyvil.train(tree, "erm", "art", **TINY),
        "gone": pyvil.train(feature_data(), "erm", **QUICK),
    }
    for name, run in runs.items():
        run.model.classifier.weight.data.neg_()
        with pytest.warns(pyvil.PyvilWarning, match="weights have changed"):
            run.save(tmp_path / name)
    assert pyvil.load(tmp_path / "images").evaluate()["domains"]["art"]["accuracy"] < 0.2
    for run in (runs["gone"], pyvil.load(tmp_path / "gone")):
        with pytest.raises(pyvil.PyvilError, match="data"):
            run.evaluate()


def test_calibration_knows_its_own_images_by_their_bytes(trained, tree, tmp_path):
    namesakes = write_tree(tmp_path / "other", ["sketch"], seed=1)
    assert len(pyvil.calibrate(trained("erm"), namesakes).predictions["sketch"]) == 30

    copies = shutil.copytree(tree / "sketch", tmp_path / "elsewhere")
    for file in list(copies.glob("*/*.png")):
        file.rename(file.with_stem(f"renamed {file.stem}"))
    calibrated = pyvil.calibrate(trained("erm"), copies, images=20)
    assert len(calibrated.predictions["sketch"]) == 10
    assert len(calibrated.score(tree, "sketch")) == len(calibrated.score(copies)) == 10


def test_a_new_setting_or_default_leaves_finished_runs_and_sweeps_alone(
    tmp_path, monkeypatch, inline_workers
):
    def commands(seeds):
        run = pyvil.train(feature_data(), "erm", out=tmp_path / "run", **QUICK)
        options = {"methods": "erm", "trials": 2, "holdouts": ["a"], "seeds": seeds, "workers": 1}
        return run, pyvil.sweep(feature_data(), tmp_path / "sweep", **options, **QUICK)

    class Newer(pyvil.methods.Settings):
        dropout: float = setting(0.1, "a better default")
        smoothing: float = setting(0.1, "a new setting", before=0.0)

    commands(seeds=1)
    before = {f: content for f, content in snapshot(tmp_path).items() if f.name != "sweep.json"}
    monkeypatch.setattr(METHODS["erm"], "settings_type", Newer)
    run, sweep = commands(seeds=2)
    assert before.items() < snapshot(tmp_path).items()
    # The seeds that are added match those that were there.
    assert [pyvil.load(path).config["dropout"] for path in sweep.runs.values()] == [0.5] * 4
    assert run.record.config.stages[0].settings().smoothing == 0
    assert pyvil.train(feature_data(), "erm", **QUICK).config["dropout"] == 0.1
    with pytest.raises(pyvil.PyvilError, match=r"dropout 0\.5, not 0\.1"):
        pyvil.train(feature_data(), "erm", out=tmp_path / "run", **QUICK, dropout=0.1)

"""Targets, the model of sites as a stage, settings in sections, and Python as people write it."""

import json
import re

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import ROOT, TINY, feature_data

import pyvil
from pyvil.analysis.target import TARGETS
from pyvil.methods.base import METHODS

pytestmark = pytest.mark.filterwarnings("ignore::pyvil.PyvilWarning")
QUICK = {"steps": 20, "validations": 1}


@pytest.fixture
def plugin(tmp_path):
    """The examples of the architecture page, as one file."""
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/architecture.md").read_text(), re.S)
    (file := tmp_path / "mine.py").write_text("\n".join(blocks))
    known = [(registry, dict(registry)) for registry in (METHODS, TARGETS)]
    yield file
    for registry, entries in known:
        registry.clear()
        registry.update(entries)


def test_the_manuals_target_and_method_work_all_the_way(plugin, tmp_path):
    import onnxruntime

    data = feature_data(width=64)
    options = {"target": "sloppy:0.3", "plugin": plugin, "temperature": "none", "lr": 0.01}
    run = pyvil.train(data, "quiet", "d", out=tmp_path / "run", **options, **QUICK)
    assert (run.history["quiet"] > 0).all()
    found = pyvil.load(run.path).predict(data["d"])
    assert found.probs.min() > 0.09 and found.to_frame()["margin"].between(0, 0.71).all()
    assert found.metrics()["accuracy"] > 0.9
    shipped = pyvil.adapt(pyvil.refine(run, data, steps=2), data["d"])
    x = np.stack([example.content() for example in data["a"].examples])
    session = onnxruntime.InferenceSession(pyvil.export(shipped, tmp_path / "model.onnx"))
    np.testing.assert_allclose(
        session.run(None, {"features": x})[0], shipped.predict(x).probs, atol=1e-4
    )
    with pytest.raises(pyvil.PyvilError, match="laplace cannot take the target sloppy"):
        pyvil.refine(run, data, "laplace")
    del TARGETS["sloppy"]
    with pytest.raises(pyvil.PyvilError, match="first import the file that defines it"):
        pyvil.load(run.path)


def test_a_targets_decision_is_that_of_every_figure(plugin):
    class Cautious(pyvil.Target, name="cautious"):
        flag = "the class to give unless another is very sure"

        def decide(self, probs):
            return np.where(probs.max(1) > 0.8, probs.argmax(1), self.classes.index(self.argument))

    data = feature_data(300, width=3)
    run = pyvil.train(data, holdout="d", cautious="2", **QUICK)
    found = run.predict(data["d"])
    said, truth = np.array(found.predicted), data["d"].table["label"].astype(int)
    assert (said != found.probs.argmax(1).numpy()).any()
    metrics, verdict = found.metrics(), pyvil.check(run, data["d"])
    assert metrics["accuracy"] == verdict.accuracy["estimate"] == (said == truth).mean()
    assert metrics["classes"]["2"]["sensitivity"] == (said[truth == 2] == 2).mean()


@pytest.mark.parametrize("first", ["discriminant", "vil", "erm"])
@pytest.mark.parametrize("then", ["ptg", "ptg-lite", "continue"])
def test_a_chain_is_its_first_method_refined_by_the_rest(first, then):
    data = feature_data(width=64)
    options = {} if first == "discriminant" else QUICK | {"temperature": "validation"}
    chained = pyvil.train(data, f"{first}+{then}", "d", refine_steps=3, **options)
    refined = pyvil.refine(pyvil.train(data, first, "d", **options), data, then, steps=3)
    torch.testing.assert_close(chained.predictions.probs, refined.predictions.probs, rtol=0, atol=0)


def test_that_holds_where_the_rest_trains_the_backbone(tree):
    first = {"backbone": TINY["backbone"], "image_size": 16}
    rest = {"refine_scope": "last", "refine_steps": 2, "batch_size": 18}
    chained = pyvil.train(tree, "discriminant+ptg", "art", **first, **rest)
    refined = pyvil.refine(pyvil.train(tree, "discriminant", "art", **first), tree, **rest)
    torch.testing.assert_close(chained.predictions.probs, refined.predictions.probs)


def test_the_discriminant_leaves_out_a_source_that_alone_has_a_class():
    data = feature_data(classes=4)
    data = data.select((data.table["label"] != "3") | (data.table["domain"] == "a"))
    run = pyvil.train(data, "discriminant", temperature="domains")
    assert run.calibration.fitted_on == "domains" and run.predictions.probs.isfinite().all()


def test_the_priors_of_the_model_of_sites_are_settings_that_the_run_keeps(tmp_path):
    data = feature_data()
    usual = pyvil.train(data, "discriminant", "d")
    pyvil.train(data, "discriminant", "d", site_priors={"site_trust": 9}, out=tmp_path)
    assert json.loads((tmp_path / "run.json").read_text())["sites"]["priors"]["site_trust"] == 9
    first, second = (
        pyvil.adapt(run, domain="d", data=data).predictions for run in (usual, tmp_path)
    )
    assert not torch.allclose(first.probs, second.probs)
    with pytest.raises(pyvil.PyvilError, match="Did you mean 'contrast'"):
        pyvil.train(data, "discriminant", site_priors={"contrst": 1})


def test_settings_may_come_in_sections(tmp_path):
    (file := tmp_path / "own.toml").write_text("[optimiser]\nsteps = 3\n[head]\nfeature-dim = 5\n")
    config = pyvil.train(feature_data(), config=file, prediction={"draws": 2}).config
    assert [config[name] for name in ("steps", "feature_dim", "draws")] == [3, 5, 2]
    with pytest.raises(pyvil.PyvilError, match=r"setting of \[head\], 'lr'"):
        pyvil.train(feature_data(), head={"lr": 1})


def test_help_is_short_and_help_all_has_the_rest(cli, capsys, monkeypatch):
    def printed(*arguments):
        with pytest.raises(SystemExit):
            cli(*arguments)
        return capsys.readouterr().out

    monkeypatch.setenv("COLUMNS", "80")
    short, whole = printed("train", "--help"), printed("train", "--help-all")
    assert len(short.splitlines()) <= 70 and "--backbone" in short and "--psi-share" not in short
    assert "--psi-share" in whole and "settings [optimiser]" in whole
    assert re.search(r"prove it at a new site:\n  suggest ", printed("--help"))


@pytest.mark.parametrize("kind", [np.array, torch.tensor, list, pd.Series])
def test_arrays_train_and_integer_labels_come_back_as_integers(kind, tmp_path):
    rng, y = np.random.default_rng(0), np.array([-1, 2, 10] * 30)
    x = rng.normal(size=(90, 5)) + 8 * np.eye(3, 5)[np.arange(90) % 3]
    run = pyvil.train(x, "discriminant", labels=kind(y.tolist()), domains=np.arange(90) // 30)
    found = pyvil.load(pyvil.calibrate(run, (x + 0.01, y)).save(tmp_path)).predict(x)
    assert found.predicted == y.tolist() and found.to_frame()["prediction"].dtype.kind == "i"
    assert json.loads(found[2]["prediction_set"]) == [10] and found[-1]["prediction"] == 10
    assert len(found[:7]) == 7 and [row["prediction"] for row in found[:3]] == [-1, 2, 10]
    as_text = pyvil.train(x, "discriminant", labels=y.astype(str), domains=np.arange(90) // 30)
    assert as_text.predict(x).predicted[0] == "-1"


def test_point_weights_have_no_posterior():
    run = pyvil.train(feature_data(), guide="point", **QUICK)
    with pytest.raises(pyvil.PyvilError, match="no posterior"):
        run.posterior()

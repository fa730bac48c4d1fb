"""Programs, runs and sweeps of the first release keep working. tests/stored/v1 is its output."""

import json
import shutil
from importlib import import_module
from pkgutil import resolve_name

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import ROOT, snapshot
from release import store_v1 as store
from release import surface

import pyvil

STORED = ROOT / "tests" / "stored" / "v1"
RELEASED = json.loads((STORED / "surface.json").read_text())
pytestmark = pytest.mark.filterwarnings("ignore::pyvil.PyvilWarning")


@pytest.fixture
def stored(tmp_path):
    return lambda name: shutil.copytree(STORED / name, tmp_path / name)


def test_every_released_name_takes_the_calls_that_it_took():
    for path, then in RELEASED["names"].items():
        value = resolve_name(path)
        if then and not any(kind.startswith("VAR_") for _, kind, _ in then[:1]):
            now = surface.parameters(value)
            positional = [
                [n for n, kind, _ in p if kind.startswith("POSITIONAL")] for p in (then, now)
            ]
            assert positional[1][: len(positional[0])] == positional[0], path
            assert {name for name, _, _ in then} <= {name for name, _, _ in now}, path
            required = [
                {n for n, k, has in p if not (has or k.startswith("VAR_"))} for p in (then, now)
            ]
            assert required[1] <= required[0], path


def test_every_released_module_and_flag_is_still_there():
    for name in RELEASED["modules"]:
        assert name.endswith("__main__") or import_module(name)
    for path, home in RELEASED["homes"].items():
        assert getattr(import_module(home), path.rpartition(".")[2]) is resolve_name(path)
    assert issubclass(resolve_name("pyvil.methods.vil.VIL"), pyvil.methods.Method)
    now = surface.surface()["flags"]
    for command, flags in RELEASED["flags"].items():
        assert set(flags) <= set(now[command]), command


@pytest.mark.parametrize("name", ["erm", "vil", "refined", "calibrated"])
def test_stored_runs_predict_as_they_did_also_once_saved_again(name, tmp_path):
    run, expected = pyvil.load(STORED / name), np.load(STORED / "probabilities.npz")[name]
    assert run.config == json.loads((STORED / name / "run.json").read_text())["config"]
    for each in (run, pyvil.load(run.save(tmp_path))):
        np.testing.assert_allclose(each.predict(store.data()).probs, expected, atol=1e-5)
    assert json.loads((tmp_path / "run.json").read_text())["format_version"] == 2


@pytest.mark.parametrize("name", ["vil+ptg", "erm+ptg-lite"])
def test_stored_runs_on_images_give_the_table_that_they_gave(name):
    run, expected = pyvil.load(STORED / name), pd.read_csv(STORED / f"{name}.csv")
    table = run.predict(STORED / "images").to_frame()[expected.columns[1:]]
    pd.testing.assert_frame_equal(table, expected.iloc[:, 1:], check_dtype=False, atol=1e-5)
    assert len(run.domain_guides) == 3
    assert run.evaluate()["domains"]["sketch"]["n"] == 30


def test_the_commands_that_made_them_leave_them_alone(stored, tmp_path):
    erm, vil, refined, calibrated = map(stored, ["erm", "vil", "refined", "calibrated"])
    before, data = snapshot(tmp_path), store.data()
    pyvil.train(data, "vil", "d", out=vil, **store.SMALL)
    pyvil.refine(erm, data, "ptg", steps=3, out=refined)
    pyvil.calibrate(vil, data, domain="d", images=12, out=calibrated)
    assert snapshot(tmp_path) == before
    with pytest.raises(pyvil.PyvilError, match="steps 12, not"):
        pyvil.train(data, "vil", "d", out=vil, feature_dim=4, validations=2)


def test_an_unfinished_run_resumes_to_the_result_that_it_would_have_had(stored, monkeypatch):
    method, steps = pyvil.methods.base.METHODS["vil"], []
    step = method.step
    monkeypatch.setattr(method, "step", lambda *arguments: steps.append(1) or step(*arguments))
    run = pyvil.train(store.data(), "vil", "d", out=stored("unfinished"), **store.SMALL)
    assert len(steps) == 12 - 7
    expected = pyvil.load(STORED / "vil").predictions.raw_log_probs
    torch.testing.assert_close(run.predictions.raw_log_probs, expected, atol=1e-5, rtol=0)


def test_a_stored_run_knows_its_images_when_it_is_refined_or_calibrated():
    data = store.data()
    assert pyvil.load(STORED / "calibrated").evaluate(data)["domains"]["d"]["n"] == 18
    calibrated = pyvil.calibrate(STORED / "vil", data, domain="d", images=10)
    assert len(calibrated.predictions["d"]) == len(calibrated.score(data, "d")) == 20
    assert len(pyvil.refine(STORED / "vil", data, steps=1).predictions["a"]) == 6


def test_stored_sweeps_give_their_tables_and_are_left_alone(stored):
    assert pyvil.load_sweep(STORED / "sweep").table() == (STORED / "sweep.md").read_text()
    folder = stored("trials")
    before = snapshot(folder / "runs")
    for _ in range(2):  # as format 1, and then as format 2
        sweep = pyvil.sweep(store.data(), folder, **store.SWEEP)
        assert sweep.table(by="lr") == (STORED / "trials.md").read_text()
        assert snapshot(folder / "runs") == before

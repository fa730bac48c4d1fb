"""The scripts, notebooks and configs in experiments/."""

import importlib
import runpy
import subprocess
import tomllib
from types import SimpleNamespace

import nbformat
import numpy as np
import pytest
import torch
from helpers import ROOT, TINY, feature_data
from nbclient import NotebookClient

import pyvil
from pyvil.data.benchmarks.rotated import at_source_angles, rotated_domains
from pyvil.fitting.partition import Partition
from pyvil.fitting.produce import produce
from pyvil.fitting.train import first_step
from pyvil.sweeps.plan import plan

EXPERIMENTS = ROOT / "experiments"
CONFIGS = sorted([*EXPERIMENTS.glob("papers/*.toml"), *EXPERIMENTS.glob("results/*.toml")])


@pytest.mark.parametrize(
    ("script", "options"), [("vil_svi", {}), ("vil_svi", {"autonormal": True}), ("ptg_svi", {})]
)
def test_the_stock_svi_scripts_learn(monkeypatch, script, options):
    monkeypatch.syspath_prepend(EXPERIMENTS / "scripts")
    assert importlib.import_module(script).main(steps=150, **options) > 0.6


@pytest.mark.slow
@pytest.mark.parametrize(
    "path", sorted(EXPERIMENTS.glob("notebooks/*.ipynb")), ids=lambda path: path.stem
)
def test_the_notebooks_run_and_draw(path, tmp_path, monkeypatch):
    monkeypatch.delenv("MPLBACKEND")
    notebook = NotebookClient(
        nbformat.read(path, 4), resources={"metadata": {"path": tmp_path}}
    ).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("image/png" in output.get("data", {}) for output in outputs) >= 2


@pytest.mark.filterwarnings("ignore:.*chance")
@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: path.stem)
def test_each_config_loads_at_every_budget_and_a_tiny_version_runs(path, own_tree):
    (own_tree / "art").rename(own_tree / "cartoon")
    data, options = pyvil.load_data(own_tree), tomllib.loads(path.read_text())
    budgets = options.pop("budgets", {})
    assert "cpu" in budgets or path.parent.name != "papers"
    for budget in [None, *budgets]:
        assert pyvil.sweep(data, "nowhere", config=path, budget=budget, dry_run=True).jobs

    tiny = TINY | {"steps": 2, "validations": 1, "temperature": "none", "draws": 2}
    if "ptg" in path.read_text():
        tiny |= {"refine_steps": 1, "bayesian_steps": 1}
    for variant in options.get("variants", {}).values():  # A variant's own sizes would win.
        variant |= {name: tiny[name] for name in variant.keys() & tiny.keys()}
    _, jobs, runs = plan(data, options | tiny | {"seeds": 1, "trials": 1, "holdouts": ["cartoon"]})
    last_of_each_variant = {job.variant: job.run for job in jobs}.values()
    for spec in [spec for spec in runs if spec.name in last_of_each_variant]:
        partition = Partition.of(data, spec.holdout, spec.config)
        run = produce(first_step(partition, spec.config), partition, None, None)
        assert run.predictions["cartoon"].probs.isfinite().all()


def script(name):
    return SimpleNamespace(**runpy.run_path(str(EXPERIMENTS / f"{name}.py")))


@pytest.mark.filterwarnings("ignore::pyvil.PyvilWarning")
def test_table_5_and_figure_6_score_test_images_at_both_kinds_of_angle(tmp_path, inline_workers):
    images, labels = np.random.default_rng(0).integers(255, size=(2, 10, 8, 8), dtype="u1"), [0, 1]
    rotated = script("papers/rotated")
    data = rotated_domains((images[0], labels * 5), (images[1], labels * 5))
    data = rotated.with_test_images(data, 4)
    familiar = at_source_angles(data)
    assert (len(data), familiar.domains) == (58, ["15", "30", "45", "60", "75"])
    expected = rotated_domains((images[1][:4], labels * 2), (images[1][:0], []))
    assert np.array_equal(*([e.content() for e in d.examples] for d in (familiar, expected)))
    options = TINY | {"steps": 2, "methods": "erm", "seeds": 1, "holdouts": [["0", "90"]]}
    sweep = pyvil.sweep(data, tmp_path, **options)
    assert f"| {100 * sweep.scores()['accuracy'].mean():.1f} |" in rotated.table(
        rotated.accuracies(sweep, data)
    )
    legend = script("papers/figures").draw(6, sweep, data).legends[0]
    assert "in-distribution" in [text.get_text() for text in legend.get_texts()]


@pytest.mark.filterwarnings("ignore::pyvil.PyvilWarning")
def test_figure_3_and_the_table_across_data_sets_show_the_sweeps_figures(tmp_path, inline_workers):
    names = ["lambda_phi", "lambda_psi", "prior_pi"]
    variants = {name: {"method": "vil", "grid": {name: [0.5]}} for name in names}
    sweep = pyvil.sweep(
        feature_data(), tmp_path, variants=variants, seeds=1, holdouts=["d"], steps=2
    )
    first = 100 * sweep.scores().iloc[0][["val_accuracy", "accuracy"]]
    lines = script("papers/figures").draw(3, sweep, None).axes[0].containers
    assert [line[0].get_ydata()[0] for line in lines] == pytest.approx(list(first))
    assert (
        script("papers/across").table({"A": sweep, "B": sweep}).count(f"{first.iloc[1]:.1f}") >= 3
    )


@pytest.mark.filterwarnings("ignore::pyvil.PyvilWarning")
def test_a_paired_interval_is_that_of_the_images_differences(tmp_path, inline_workers):
    variants = {"brief": {"method": "erm", "steps": 1}, "long": {"method": "erm", "steps": 30}}
    options = {"seeds": 1, "holdouts": ["c", "d"], "temperature": "none"}
    sweep = pyvil.sweep(feature_data(300), tmp_path, variants=variants, **options)
    right = {"brief": [], "long": []}
    for job in sweep.jobs:
        prediction = pyvil.load(sweep.runs[job.run]).predictions[job.holdout[0]]
        right[job.variant] += (prediction.probs.argmax(1) == prediction.labels).tolist()
    gains = 100 * (np.float64(right["long"]) - right["brief"])
    *_, first, control, _ = script("papers/paired").table(sweep, {"long": "brief"}).split("|")
    mean, half_width = map(float, control.split("±"))
    assert first == control and mean == pytest.approx(gains.mean(), abs=0.05) and mean > 5
    assert half_width == pytest.approx(1.96 * gains.std() / len(gains) ** 0.5, rel=0.1)


@pytest.mark.filterwarnings("ignore::pyvil.PyvilWarning")
def test_larger_steps_of_ptg_are_set_against_controls_of_the_same_rate(tmp_path, inline_workers):
    data, options = feature_data(), {"seeds": 1, "holdouts": ["d"], "temperature": "none"}
    options |= {"methods": "erm,erm-bayesian", "steps": 5, "bayesian_steps": 1}
    sweep = pyvil.sweep(data, tmp_path / "sweep", **options)
    _, *rows = script("papers/ptg_steps").lines(sweep, data, "d")
    assert ["±" in row for row in rows] == [False, True, False, True, True]
    assert [pyvil.load(run).config["alpha"] for run in tmp_path.glob("*-steps/d-*")] == [0.5] * 5


def test_the_gpu_check_reports_a_failure_and_goes_on(tree, tmp_path, monkeypatch):
    def run(command, **_):
        return SimpleNamespace(returncode=int("pytest" in command), stdout="said", stderr="why")

    monkeypatch.setattr(subprocess, "run", run)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr("platform.platform", str)
    main, arguments = script("gpu").main, [str(tree), "--out", str(tmp_path / "report.md")]
    with pytest.raises(SystemExit):
        main(arguments)
    assert main([*arguments, "--rehearse"]) == 1
    report = (tmp_path / "report.md").read_text()
    assert (report.count("FAILED"), report.count("passed"), "NO GPU" in report) == (1, 4, True)

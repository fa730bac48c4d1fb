"""The scripts, notebooks and configs in experiments/."""

import importlib
import tomllib

import nbformat
import pytest
from helpers import ROOT, TINY
from nbclient import NotebookClient

import pyvil
from pyvil.runs.fitting import produce
from pyvil.runs.partition import Partition
from pyvil.sweeps.plan import plan

EXPERIMENTS = ROOT / "experiments"
CONFIGS = sorted([*EXPERIMENTS.glob("papers/*.toml"), *EXPERIMENTS.glob("results/*.toml")])


@pytest.mark.parametrize(
    ("script", "options"), [("vil_svi", {}), ("vil_svi", {"autonormal": True}), ("ptg_svi", {})]
)
def test_the_stock_svi_scripts_learn(monkeypatch, script, options):
    monkeypatch.syspath_prepend(EXPERIMENTS / "scripts")
    assert importlib.import_module(script).main(steps=150, **options) > 0.6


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

    tiny = TINY | {
        "steps": 2,
        "validations": 1,
        "refine_steps": 1,
        "bayesian_steps": 1,
        "temperature": "none",
        "draws": 2,
    }
    _, jobs, runs = plan(data, options | tiny | {"seeds": 1, "trials": 1, "holdouts": ["cartoon"]})
    last_of_each_variant = {job.variant: job.run for job in jobs}.values()
    for spec in [spec for spec in runs if spec.name in last_of_each_variant]:
        partition = Partition.of(data, spec.holdout, spec.config)
        run = produce(partition.request(spec.config), partition, None, None)
        assert run.predictions["cartoon"].probs.isfinite().all()

"""Methods from outside the package: every hook works, in every subclass and every chain."""

import shutil

import pyro
import pytest
import torch
from helpers import ROOT, assert_same_weights, feature_data, flags

import pyvil
from pyvil.methods import Method
from pyvil.methods.base import METHODS
from pyvil.training.checkpoints import Checkpoint

PLUGIN = ROOT / "experiments" / "scripts" / "mine.py"
QUICK = {"steps": 12, "feature_dim": 4, "validations": 1, "lr": 0.03, "temperature": "none"}
FIRST = QUICK | {"plugin": PLUGIN}
MINE = FIRST | {"refine_steps": 4}
pytestmark = pytest.mark.filterwarnings("ignore:.*(chance|no effect)")


@pytest.fixture(autouse=True)
def _own_registry():
    known = dict(METHODS)
    yield
    METHODS.clear()
    METHODS.update(known)


@pytest.mark.parametrize("base", ["erm", "vil", "fish", "continue", "ptg", "ptg-lite"])
def test_penalize_is_called_in_a_subclass_of_any_method(base):
    class Mine(METHODS[base], name="mine"):
        def penalize(self, out, labels, domains, *, domain_slices):
            assert all(len(domains[rows].unique()) == 1 for rows in domain_slices)
            pyro.factor("mine", -out.logits.square().mean())

    chain = "erm-bayesian+mine" if Mine.refines else "mine"
    more = {"refine_steps": 2} if Mine.refines else {}
    history = pyvil.train(feature_data(), chain, **QUICK, **more).history
    assert (history.query("stage == 'mine'")["mine"] > 0).all()
    assert ("classifier_invariance" in history) == (base == "vil")


def test_a_stock_optimiser_is_used_and_scheduled():
    rates = []

    class Stock(Method, name="stock"):
        @property
        def optimizers(self):
            return vars(self).setdefault(
                "own", [torch.optim.SGD(self.learner.model.parameters(), 0.4)]
            )

        def loss(self, batch, progress):
            rates.append(self.optimizers[0].param_groups[0]["lr"])
            return super().loss(batch, progress)

    run = pyvil.train(feature_data(), "stock", **QUICK | {"steps": 10}, schedule="step")
    assert rates == pytest.approx([0.4] * 6 + [0.04] * 4)
    assert run.predictions.metrics()["accuracy"] > 0.5


def test_the_example_resumes_at_any_step_to_the_weights_of_an_unbroken_run(tmp_path, monkeypatch):
    unbroken, save = pyvil.train(feature_data(), "centres+ptg", **MINE), Checkpoint.save

    def save_then_stop(checkpoint, state):
        save(checkpoint, state)
        if len(state.history) % 3 == 0:
            raise KeyboardInterrupt

    monkeypatch.setattr(Checkpoint, "is_due", True)
    monkeypatch.setattr(Checkpoint, "save", save_then_stop)
    for _ in range(7):
        with pytest.raises(KeyboardInterrupt):
            pyvil.train(feature_data(), "centres+ptg", out=tmp_path, **MINE)
    assert_same_weights(pyvil.train(feature_data(), "centres+ptg", out=tmp_path, **MINE), unbroken)


def test_helpers_are_handed_on_by_a_chain_and_by_a_saved_run(tmp_path):
    first = pyvil.train(feature_data(), "centres", out=tmp_path, **FIRST)
    chain = pyvil.train(feature_data(), "centres+continue", **MINE, **{"continue.alpha": 1e-9})
    torch.testing.assert_close(chain.predictor.learner.helpers, first.predictor.learner.helpers)
    assert_same_weights(
        pyvil.refine(tmp_path, feature_data(), "ptg", steps=4),
        pyvil.train(feature_data(), "centres+ptg", **MINE),
    )


def test_a_plugins_setting_and_its_namesake_in_ptg_stay_apart(tree, tmp_path, cli):
    def alphas(run):
        return run.config["alpha"], run.config["ptg.alpha"]

    first = pyvil.train(feature_data(), "centres", **FIRST, alpha=7)
    assert alphas(pyvil.refine(first, feature_data(), steps=1)) == (7, 0.1)
    assert alphas(pyvil.train(feature_data(), "centres+ptg", **MINE, ptg={"alpha": 0.5})) == (
        0.01,
        0.5,
    )
    command = flags(**MINE, method="centres+ptg", backbone="small-cnn", image_size=16, batch_size=8)
    assert cli("train", tree, "--out", tmp_path, *command, "--centres.alpha", 2).status == 0
    assert alphas(pyvil.load(tmp_path)) == (2, 0.1)
    with pytest.warns(pyvil.PyvilWarning, match=r"sets both centres\.alpha and ptg\.alpha"):
        pyvil.train(feature_data(), "centres+ptg", **MINE, alpha=0.3)
    jobs = pyvil.sweep(
        feature_data(), "nowhere", dry_run=True, methods="centres+ptg", trials=2, **MINE
    ).jobs
    assert jobs[-1].swept["centres.alpha"] != jobs[-1].swept["ptg.alpha"]


def test_an_edited_plugin_gets_no_stale_result(tmp_path, inline_workers):
    plugin = shutil.copy(PLUGIN, tmp_path / "mine.py")
    options = FIRST | {"plugin": plugin}

    def distances():
        # The last method fails, and so the stages' checkpoints are kept for the next call.
        variants = {"failing": {"method": "centres", "lr": 1e30}}
        with pytest.warns(pyvil.PyvilWarning, match="1 of 3 runs failed"):
            sweep = pyvil.sweep(
                feature_data(),
                tmp_path / "sweep",
                methods="centres,centres+ptg",
                variants=variants,
                seeds=1,
                holdouts=["a"],
                workers=1,
                refine_steps=4,
                **options,
            )
        return [
            pyvil.load(path).history["centre_distance"][0] for path in [*sweep.runs.values()][:2]
        ]

    before = distances()
    pyvil.train(feature_data(), "centres", out=tmp_path / "run", **options)
    plugin.write_text(plugin.read_text().replace("alpha * distance", "alpha * distance * 2"))
    assert distances() == pytest.approx([2 * value for value in before])
    with pytest.raises(pyvil.PyvilError, match="other code for centres"):
        pyvil.train(feature_data(), "centres", out=tmp_path / "run", **options)

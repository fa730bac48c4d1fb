import itertools

import numpy as np
import pytest
import torch
from helpers import TINY, assert_same_weights, feature_data
from torch.nn.functional import cross_entropy

import pyvil
from pyvil.methods import Batch
from pyvil.methods.coral import moment_distance
from pyvil.methods.learner import Learner, Task
from pyvil.methods.selfreg import same_class_partners
from pyvil.models import Classifier, load_backbone
from pyvil.training.config import Config

FAST = {"steps": 40, "batch_size": 24, "feature_dim": 16, "lr": 0.02, "temperature": "none"}
SWITCHES = [
    "bayesian_classifier",
    "bayesian_features",
    "invariant_classifier",
    "invariant_features",
]
TERMS = ["classifier_kl", "features_kl", "classifier_invariance", "features_invariance"]


@pytest.mark.parametrize(
    ("chain", "stages", "term"),
    [
        ("erm", ["erm"], "nll"),
        ("erm-bayesian", ["erm", "bayesian"], "features_kl"),
        ("ptg-lite", ["erm", "ptg-lite"], "share_dropped"),
        ("coral+ptg", ["coral", "bayesian", "ptg"], "coral"),
        ("selfreg+ptg", ["selfreg", "bayesian", "ptg"], "selfreg"),
        ("fish+ptg", ["fish", "bayesian", "ptg"], "domain_loss"),
        ("vil+ptg", ["vil", "ptg"], "features_invariance"),
        ("vil+ptg-lite", ["vil", "ptg-lite"], "share_dropped"),
        ("erm-bayesian+continue", ["erm", "bayesian", "continue"], "features_kl"),
    ],
)
def test_each_chain_runs_its_stages_and_learns(chain, stages, term):
    run = pyvil.train(
        feature_data(), chain, "d", **FAST, **({} if chain == "erm" else {"refine_steps": 5})
    )
    assert list(run.history["stage"].unique()) == stages
    assert run.history[term].max() > 0
    assert run.predictions["d"].metrics()["accuracy"] > 0.8


@pytest.mark.parametrize(
    "row", [row for row in itertools.product([False, True], repeat=4) if row[1] or not row[3]]
)
def test_each_of_vils_switches_adds_its_own_term(row):
    history = pyvil.train(
        feature_data(), "vil", **FAST | {"steps": 8}, **dict(zip(SWITCHES, row))
    ).history
    present = [term for term in TERMS if term in history]
    assert present == [term for term, on in zip(TERMS, row) if on]
    np.testing.assert_allclose(history["loss"], history[["nll", *present]].sum(axis=1), rtol=1e-5)


def test_the_invariance_weights_ramp_up():
    def term(ramp):
        return pyvil.train(
            feature_data(), "vil", **FAST | {"steps": 20, "lr": 1e-12}, ramp=ramp
        ).history["features_invariance"]

    np.testing.assert_allclose(term(0.5) / term(0), np.minimum(np.arange(1, 21) / 10, 1), rtol=1e-3)


@pytest.mark.parametrize(("preset", "shape"), [("vil-paper", (3, 16)), ("ptg-paper", None)])
def test_the_paper_presets_train(tree, preset, shape):
    extra = {"extra_layer": "invariant"} if shape else {"bayesian_steps": 2, "refine_steps": 2}
    run = pyvil.train(tree, preset=preset, **TINY | {"steps": 3}, **extra)
    if shape:
        assert run.guide.median()["classifier.weight"].shape == shape
        assert "extra_invariance" in run.history
    else:
        assert run.model.classifier[0].out_features == 1024
        assert len(run.domain_guides) == 4


def test_the_control_does_not_depend_on_ptg_settings_and_takes_as_many_steps():
    control = pyvil.train(feature_data(), "erm+continue", **FAST, refine_steps=7)
    assert control.history["stage"].value_counts().to_dict() == {"erm": 40, "continue": 7}
    undropped = pyvil.train(feature_data(), "ptg-lite-nodrop", **FAST)
    assert_same_weights(undropped, pyvil.train(feature_data(), "ptg-lite", **FAST, beta=1e30))


def test_coral_distance_matches_numpy():
    a, b = torch.randn(9, 4), 2 * torch.randn(7, 4) + 1
    expected = (
        np.mean((np.cov(a.T) - np.cov(b.T)) ** 2) + ((a.mean(0) - b.mean(0)) ** 2).mean().item()
    )
    assert moment_distance([a, b, a]) == pytest.approx(2 * expected / 3, rel=1e-5)


def test_selfreg_pairs_images_within_their_class():
    labels = torch.randint(4, (50,))
    partners = same_class_partners(labels)
    assert torch.equal(labels[partners], labels)
    assert sorted(partners.tolist()) == list(range(50))
    assert not torch.equal(partners, torch.arange(50))


def test_fish_moves_part_of_the_way_along_its_inner_loop():
    model = Classifier(load_backbone(None), 4, 2, feature_dim=0, bayesian=())
    stage = Config.resolve(
        {"method": "fish", "fish_step": 0.25, "lr": 0.1, "dropout": 0, "weight_decay": 0}
    ).stages[0]
    domains = np.repeat([0, 1, 2], 2)
    batch = Batch(torch.randn(6, 4), torch.tensor([0, 1] * 3), torch.tensor(domains), domains)
    start = [weight.detach().clone() for weight in model.parameters()]
    inner = [weight.clone().requires_grad_() for weight in start]
    torch.manual_seed(1)
    task = Task(batch.labels.numpy(), domains, ["a", "b", "c"])
    stage.method(Learner(model), stage.settings(), task).step(batch, 1.0)

    optimizer = torch.optim.Adam(inner, 0.1)
    torch.manual_seed(1)
    for domain in torch.randperm(3).tolist():
        optimizer.zero_grad()
        cross_entropy(
            batch.inputs[domains == domain] @ inner[0].T + inner[1], batch.labels[domains == domain]
        ).backward()
        optimizer.step()
    torch.testing.assert_close(
        list(model.parameters()), [a + 0.25 * (b - a) for a, b in zip(start, inner)]
    )

"""Invariance that acts: on features that flip between domains, and on views."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import TINY, feature_data

import pyvil
from pyvil.data.spurious import spurious_features
from pyvil.data.views import View
from pyvil.models.sites import Summary, unstable_directions
from pyvil.sweeps.selection import select

QUICK = {"steps": 80, "feature_dim": 16, "lr": 0.01, "validations": 1, "temperature": "none"}


def accuracy(run):
    return run.predictions["test"].metrics()["accuracy"]


def sources(data):
    data = data.select(data.table["domain"] != "test")
    inputs = torch.from_numpy(np.stack([example.content() for example in data.examples]))
    return inputs, *(
        torch.from_numpy(data.codes(*c))
        for c in [("label", data.classes), ("domain", data.domains)]
    )


def summary(inputs, labels, domains):
    rows = [domains == each for each in domains.unique()]
    return Summary.total(Summary.of(str(i), inputs[r], labels[r], 2) for i, r in enumerate(rows))


def test_the_direction_found_is_the_spurious_one_and_a_shift_of_a_whole_domain_is_none():
    inputs, labels, domains = sources(spurious_features())
    read, write = unstable_directions(summary(inputs, labels, domains), tolerance=0.5)
    truth = torch.tensor([0.0] * 10 + [1.0] * 10)
    assert torch.cosine_similarity(write[:, 0], truth, 0).abs() > 0.95
    assert read[:, 0] @ write[:, 0] == pytest.approx(1, abs=1e-4)
    assert read[:, 0] @ unstable_directions(summary(inputs, labels, domains), 10.0)[1][:, 0] < 0.05
    shifted = inputs[:, :10] + 3 * torch.randn(3, 10)[domains]
    assert unstable_directions(summary(shifted, labels, domains), 0.5)[0].shape[1] == 0


def test_ptg_shrink_and_vil_see_through_rotated_spurious_features(tmp_path):
    data = spurious_features(rotated=True)
    erm = pyvil.train(data, "erm", "test", **QUICK)
    shrunk = pyvil.refine(erm, data, "ptg-shrink", steps=2, out=tmp_path)
    assert accuracy(erm) < 0.52
    assert accuracy(shrunk) > 0.77
    assert len(shrunk.domain_guides) == 3
    torch.testing.assert_close(
        pyvil.load(tmp_path).predict(data["test"]).probs, shrunk.predictions["test"].probs
    )
    assert accuracy(pyvil.train(data, "vil", "test", **QUICK, psi_share=3)) > accuracy(erm) + 0.1


def test_a_share_sets_the_terms_gradient_against_the_likelihoods(monkeypatch):
    method, ratios = pyvil.methods.base.METHODS["vil"], []
    descend = method.descend

    def measure(self, terms):
        for term, layer in [
            ("classifier_invariance", "classifier"),
            ("features_invariance", "features"),
        ]:
            weight = self.learner.guide.site(f"{layer}.weight").loc
            own, nll = (
                torch.autograd.grad(terms[t], weight, retain_graph=True)[0] for t in (term, "nll")
            )
            ratios.append((own.norm() / nll.norm()).item())
        return descend(self, terms)

    monkeypatch.setattr(method, "descend", measure)
    pyvil.train(feature_data(), **QUICK | {"steps": 2}, ramp=0, psi_share=0.4, phi_share=0.02)
    assert ratios[:2] == pytest.approx([0.4, 0.02], rel=1e-3)


def test_the_worst_left_out_source_picks_the_trial_that_the_mean_does_not():
    folds = {0: [0.7, 0.95, 0.99], 1: [0.83, 0.83, 0.83]}
    rows = [
        {"trial": trial, "validates_on": domain, "domain": domain or "test", "accuracy": score}
        for trial, scores in folds.items()
        for domain, score in zip(["a", "b", "c", ""], [*scores, 0.5])
    ]
    scores = pd.DataFrame(rows).assign(variant="vil", holdout="test", seed=0, nll=1.0)
    assert [
        select(scores, rule)["trial"].item() for rule in ("leave-one-domain-out", "worst-left-out")
    ] == [0, 1]


def test_the_features_that_differ_between_domains_stand_out_from_shuffled_ones():
    data = spurious_features()
    run = pyvil.train(data, "erm", "test", **QUICK | {"steps": 20, "lr": 0.003})
    table = pyvil.domain_specificity(run, data, permutations=4, steps=15)
    ratio = table["specificity"] / table["chance"]
    assert ratio[10:].mean() > 2 * ratio[:10].mean()
    assert (table["p_value"][10:] == 0.2).mean() > 0.3 > (table["p_value"][:10] == 0.2).mean()
    assert len(pyvil.plots.specific_features(table).collections) == 2


def test_views_are_of_training_images_alone_and_are_cached(tree, empty_cache, monkeypatch):
    viewed, decoded = [], View.decoded
    monkeypatch.setattr(
        View, "decoded", lambda view: viewed.append(view.original.picture[:16]) or decoded(view)
    )
    settings = TINY | {"finetune": "none", "steps": 4, "temperature": "none"}
    assert "view_invariance" not in pyvil.train(tree, "vil", "sketch", **settings, views=0).history
    for _ in range(2):
        run = pyvil.train(tree, "vil", "sketch", **settings, views=2)
        trained = [key for key, use in run.record.ledger.pictures.items() if use == "training"]
        assert sorted(viewed) == sorted(trained * 2)
    assert (run.history["view_invariance"] > 0).all()


def test_only_vil_over_a_frozen_backbone_takes_a_view_unasked(tree):
    def planned(data=tree, **options):
        config = pyvil.training.options.resolve(options, pyvil.load_data(data)).settings
        return config.head, config.views

    assert planned() == planned(method="discriminant") == ("linear", 1)
    assert planned(views=0) == planned(feature_data(width=64)) == ("linear", 0)
    for other in (
        planned(method="erm"),
        planned(finetune="last"),
        planned(head="relu"),
        planned(feature_data()),
    ):
        assert other == ("relu", 0)


def test_a_whitened_head_is_stored_and_imported_whole(tree, tmp_path):
    settings = TINY | {"finetune": "none", "steps": 4, "temperature": "none", "head": "linear"}
    del settings["feature_dim"]
    run = pyvil.train(tree, "vil", "sketch", views=1, **settings)
    site = pyvil.load_data(tree)["sketch"]
    matrix = run.model.whiten.matrix
    assert not torch.allclose(matrix, matrix.diag().diag(), atol=1e-3)
    imported = pyvil.from_pyro(run.model, run.guide, classes=run.classes, image_size=16)
    for index, each in enumerate([run, imported]):
        loaded = pyvil.load(each.save(tmp_path / str(index)))
        torch.testing.assert_close(*(r.predict(site, draws=0).probs for r in (loaded, run)))

"""The comparison methods: each loss against a naive oracle, and what all of them promise."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import TINY, assert_same_weights, feature_data
from sklearn.metrics.pairwise import rbf_kernel
from torch.nn.functional import cross_entropy

import pyvil
from pyvil.methods import Batch
from pyvil.methods.learner import Learner, Task
from pyvil.models import Classifier, load_backbone
from pyvil.training.checkpoints import Checkpoint
from pyvil.training.config import Config

NAMES = ["irm", "bayes-irm", "vrex", "groupdro", "mmd", "mixup", "sd", "fishr"]
NAMES += ["sagnet", "arm", "cad"]
FAST = {"steps": 30, "batch_size": 24, "feature_dim": 16, "lr": 0.02, "validations": 1}
FAST |= {"temperature": "validation"}
DOMAINS = np.repeat([0, 1, 2], 6)
ROWS = [slice(0, 6), slice(6, 12), slice(12, 18)]
pytestmark = pytest.mark.filterwarnings("ignore::pyvil.PyvilWarning")


def setup(name, hidden=0, **settings):
    """A method, a batch, and the batch's features and logits."""
    model = Classifier(
        load_backbone(None), 5, 3, feature_dim=7, classifier_hidden=hidden, bayesian=()
    )
    stage = Config.resolve({"method": name, "feature_dim": 7} | settings).stages[0]
    inputs = torch.randn(18, 5) + torch.tensor(DOMAINS)[:, None]
    batch = Batch(inputs, torch.randint(3, (18,)), torch.tensor(DOMAINS), DOMAINS)
    task = Task(batch.labels.numpy(), DOMAINS, list("abc"))
    method = stage.method(Learner(model), stage.settings(), task)
    method.prepare()
    z = model.features(inputs).relu()
    return method, batch, z, model.classifier(z)


def assert_same_loss(method, found, expected):
    """In value and in gradient."""
    weights = [*method.learner.model.parameters(), *method.helpers.parameters()]
    found, expected = (
        [loss, *torch.autograd.grad(loss, weights, retain_graph=True, materialize_grads=True)]
        for loss in (found, expected)
    )
    assert expected[0].abs() > 1e-4
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-5)


def risks(logits, labels):
    return torch.stack([cross_entropy(logits[rows], labels[rows]) for rows in ROWS])


def irm_by_autograd(logits, labels, scale):
    w = torch.tensor(scale, requires_grad=True)

    def slope(rows):
        return torch.autograd.grad(
            cross_entropy(w * logits[rows], labels[rows]), w, None, True, True
        )

    return (
        sum(slope(slice(r, r + 6, 2))[0] * slope(slice(r + 1, r + 6, 2))[0] for r in (0, 6, 12)) / 3
    )


def test_irm_is_the_product_of_two_slopes():
    method, batch, _, logits = setup("irm", irm_weight=3)
    expected = 3 * irm_by_autograd(logits, batch.labels, 1.0)
    assert_same_loss(method, method.loss(batch, 1)["irm"], expected)


def test_bayes_irm_is_its_expectation_over_the_multiplier():
    method, batch, _, logits = setup("bayes-irm", birm_weight=1, birm_scale=1.5, birm_draws=1000)
    nodes, weights = np.polynomial.hermite_e.hermegauss(15)
    values = [irm_by_autograd(logits, batch.labels, 1 + 1.5 * x).item() for x in nodes.tolist()]
    expected = np.average(values, weights=weights)
    assert expected != pytest.approx(values[7], rel=0.1)
    found = np.mean([method.loss(batch, 1)["bayes_irm"].item() for _ in range(20)])
    assert found == pytest.approx(expected, rel=0.04)


def test_vrex_is_half_the_mean_squared_gap_between_risks():
    method, batch, _, logits = setup("vrex", vrex_weight=4)
    each = risks(logits, batch.labels)
    expected = 4 * (each - each[:, None]).square().mean() / 2
    assert_same_loss(method, method.loss(batch, 1)["vrex"], expected)


def test_groupdro_weighs_risks_by_exponentiated_ascent():
    method, batch, _, logits = setup("groupdro", groupdro_step=2)
    each, q = risks(logits, batch.labels), torch.ones(3)
    for _ in range(3):
        q = q * (2 * each.detach()).exp()
        assert_same_loss(method, method.loss(batch, 1)["nll"], q @ each / q.sum())


def test_mmd_matches_scikit_learns_kernels_pair_by_pair():
    method, batch, z, _ = setup("mmd", mmd_weight=2)

    def k(a, b):
        return sum(rbf_kernel(a, b, gamma).mean() for gamma in np.logspace(-3, 3, 7))

    pairs = itertools.combinations([z[rows].detach().double() for rows in ROWS], 2)
    expected = 2 * np.mean([k(a, a) + k(b, b) - 2 * k(a, b) for a, b in pairs])
    assert method.loss(batch, 1)["mmd"].item() == pytest.approx(expected, rel=1e-4)


def test_mixup_fits_mixed_labels_of_different_domains():
    method, batch, _, _ = setup("mixup", mixup_alpha=5)
    model, seen = method.learner.model, []
    model.standardize.register_forward_hook(lambda _, inputs, output: seen.append(output))
    for _ in range(4):
        found = method.loss(batch, 1)["nll"]
        partners, share = np.roll(np.arange(18), method.shift), method.share
        assert (DOMAINS[partners] != DOMAINS).all()
        x, y = batch.inputs, torch.eye(3)[batch.labels]
        x, y = (share * each + (1 - share) * each[partners] for each in (x, y))
        torch.testing.assert_close(seen[-1], x)
        assert_same_loss(
            method, found, cross_entropy(model.classifier(model.features(x).relu()), y)
        )


def test_sd_is_the_squared_norm_of_the_logits():
    method, batch, _, logits = setup("sd", sd_weight=0.5)
    assert_same_loss(method, method.loss(batch, 1)["sd"], 0.5 * logits.norm() ** 2 / (18 * 3))


@pytest.mark.parametrize("hidden", [0, 4])
def test_fishr_matches_each_images_own_gradient(hidden):
    method, batch, _, logits = setup("fishr", hidden, fishr_weight=1000, fishr_decay=0.8)
    weights = list(method.learner.model.classifier.parameters())
    gradients = torch.stack(
        [
            torch.cat([g.flatten() for g in torch.autograd.grad(loss, weights, create_graph=True)])
            for loss in cross_entropy(logits, batch.labels, reduction="none")
        ]
    )
    latest, average = torch.stack([gradients[r].var(0, correction=0) for r in ROWS]), torch.zeros(1)
    for _ in range(2):
        average = 0.8 * average.detach() + 0.2 * latest
        expected = 1000 * (average / 0.2).var(0, correction=0).mean()
        assert_same_loss(method, method.loss(batch, 1)["fishr"], expected)


def test_sagnet_swaps_styles_and_gives_each_loss_its_own_weights(monkeypatch):
    method, batch, z, _ = setup("sagnet", sagnet_weight=0.3)
    others = torch.randperm(18)
    monkeypatch.setattr(torch, "randperm", lambda *_, **__: others)
    monkeypatch.setattr(torch, "rand_like", lambda x: torch.full_like(x, 0.25))
    terms = method.loss(batch, 1)
    content = torch.nn.functional.layer_norm(z, (7,))
    mean, std = z.mean(1, True), (z.var(1, False, True) + 1e-5).sqrt()
    mixed = content * (std + 3 * std[others]) / 4 + (mean + 3 * mean[others]) / 4
    expected = cross_entropy(method.learner.model.classifier(mixed), batch.labels)
    assert_same_loss(method, terms["nll"], expected)
    styled, judge = content[others].detach() * std + mean, method.helpers["style"]
    assert_same_loss(
        method, terms["style_nll"], cross_entropy(judge(styled.detach()), batch.labels)
    )
    guess = styled @ judge.weight.detach().T + judge.bias.detach()
    assert_same_loss(method, terms["sagnet"], 0.3 * cross_entropy(guess, torch.ones(18, 3) / 3))


def test_arm_normalises_each_domain_as_batch_norm_does_and_keeps_the_average():
    method, batch, _, _ = setup("arm", arm_momentum=1)
    model, parts = method.learner.model, [batch.inputs[rows] for rows in ROWS]
    floors = [0.01 * x.var(0, False).mean().item() for x in parts]
    normal = [
        torch.nn.functional.batch_norm(x, None, None, training=True, eps=floor)
        for x, floor in zip(parts, floors)
    ]
    expected = cross_entropy(
        model.classifier(model.features(torch.cat(normal)).relu()), batch.labels
    )
    assert_same_loss(method, method.loss(batch, 1)["nll"], expected)
    torch.testing.assert_close(model.standardize.mean, batch.inputs.mean(0))
    shifted = replace(batch, inputs=batch.inputs + 5 * batch.domains[:, None])
    assert method.loss(shifted, 1)["nll"].item() == pytest.approx(expected.item(), rel=1e-4)


def test_cad_is_the_chance_that_a_neighbour_is_of_another_domain():
    method, batch, z, _ = setup("cad", cad_weight=2, cad_temperature=0.5)

    def surprise(i):
        weights = {j: (z[i] @ z[j] / 0.5).exp() for j in range(18) if j != i}
        elsewhere = sum(w for j, w in weights.items() if DOMAINS[j] != DOMAINS[i])
        return -(elsewhere / sum(weights.values())).log()

    assert_same_loss(method, method.loss(batch, 1)["cad"], 2 * sum(map(surprise, range(18))) / 18)


@pytest.mark.parametrize("name", NAMES)
def test_a_view_that_changes_nothing_costs_nothing(name):
    method, batch, _, _ = setup(name)
    terms = method.loss(replace(batch, views=batch.inputs), 1)
    assert terms["view_invariance"].item() == pytest.approx(0, abs=1e-9)


def test_a_delayed_penalty_sets_in_with_a_fresh_optimiser():
    method, batch, _, _ = setup("vrex", steps=10, penalty_from=0.3)
    active = [method.step(batch, step / 10)["vrex"].item() > 0 for step in range(1, 11)]
    assert active == [False] * 3 + [True] * 7
    assert {state["step"].item() for state in method.optimizers[0].state.values()} == {7}


@pytest.mark.parametrize("name", ["irm", "bayes-irm", "vrex", "mmd", "fishr", "cad"])
def test_a_default_penalty_lets_a_network_learn_from_scratch(name, tree):
    history = pyvil.train(tree, name, "sketch", **TINY).history
    assert history["val_accuracy"].iloc[-1] > 0.9


@pytest.mark.parametrize("name", NAMES)
def test_each_learns_with_a_missing_class_starts_ptg_and_resumes(name, tmp_path, monkeypatch):
    data = feature_data()
    data = data.select((data.table["domain"] != "a") | (data.table["label"] != "0"))
    options = FAST | {"method": f"{name}+ptg", "holdout": "d", "refine_steps": 2}
    unbroken, save = pyvil.train(data, **options), Checkpoint.save
    assert unbroken.predictions["d"].metrics()["accuracy"] > 0.6

    def save_then_stop(checkpoint, state):
        if state.finished or len(state.history) == 17:
            save(checkpoint, state)
            if not state.finished:
                raise KeyboardInterrupt

    monkeypatch.setattr(Checkpoint, "is_due", True)
    monkeypatch.setattr(Checkpoint, "save", save_then_stop)
    with pytest.raises(KeyboardInterrupt):
        pyvil.train(data, out=tmp_path, **options)
    pyvil.train(data, out=tmp_path, **options)
    assert_same_weights(run := pyvil.load(tmp_path), unbroken)
    alone = run.predict(data["d"].select([5])).probs[0]
    torch.testing.assert_close(alone, unbroken.predictions["d"].probs[5])


@pytest.mark.parametrize("name", [name for name in NAMES if name != "arm"])
def test_one_image_of_each_domain_is_enough(name):
    run = pyvil.train(feature_data(), name, **FAST | {"steps": 4, "batch_size": 4})
    assert np.isfinite(run.history["loss"]).all()


@pytest.mark.parametrize("name", ["groupdro", "fishr"])
def test_a_run_with_state_by_domain_is_refined_on_fewer_domains(name):
    run = pyvil.train(feature_data(), name, **FAST | {"steps": 3})
    refined = pyvil.refine(run, feature_data(domains="abc"), steps=1)
    assert list(refined.domain_guides) == list("abc")


@pytest.mark.parametrize("name", ["sagnet", "fishr", "erm+laplace"])
def test_helpers_fit_a_linear_head(name):
    run = pyvil.train(feature_data(), name, steps=2, temperature="validation", head="linear")
    assert run.predictions.probs.isfinite().all()


def test_mixup_scales_pixels_before_it_mixes_them(tree):
    run = pyvil.train(tree, "mixup", "sketch", **TINY)
    assert run.predictions.metrics()["accuracy"] > 0.8


@pytest.mark.parametrize(
    ("name", "options", "advice"),
    [
        *[(name, {"feature_dim": 0}, "set feature_dim") for name in ("mmd", "sagnet", "cad")],
        ("arm", {"batch_size": 7}, "set batch_size to 8"),
    ],
)
def test_a_method_says_what_it_needs(name, options, advice):
    with pytest.raises(pyvil.PyvilError, match=advice):
        pyvil.train(feature_data(), name, **options)

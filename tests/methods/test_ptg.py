"""Algorithms 1 and 2 against plain loops that use neither Pyro nor pyvil's aggregation."""

import itertools

import numpy as np
import pytest
import torch
from helpers import TINY, assert_same_weights
from torch import nn
from torch.distributions import Normal, kl_divergence
from torch.nn.functional import cross_entropy, linear, softplus

import pyvil
from pyvil.methods import Batch
from pyvil.methods.learner import Learner, Task
from pyvil.models import Backbone, Classifier
from pyvil.training.chains import build_method
from pyvil.training.config import Config

DOMAINS = np.repeat([0, 1, 2], 4)
SIZES, RATE = [10, 20, 30], 0.5 * 0.05
FEATURIZER = ["backbone.body.1.weight", "backbone.body.1.bias", "features.weight", "features.bias"]


def prepared(method, **settings):
    """The last stage of a chain over a two-layer featurizer, and that network's first weights."""
    backbone = Backbone(
        nn.Sequential(nn.Flatten(), nn.Linear(3, 4)), {"kind": "module"}, [0] * 3, [1] * 3
    )
    learner = Learner(Classifier(backbone, 4, 3, feature_dim=5, bayesian=()))
    weights = {name: weight.detach().clone() for name, weight in learner.model.named_parameters()}
    options = {
        "finetune": "all",
        "lr": 0.05,
        "head_lr_factor": 1,
        "alpha": 0.5,
        "delta": 0.2,
        "moped_kl": 0.7,
    }
    config = Config.resolve({"method": method} | options | settings)
    task = Task(np.arange(60) % 3, np.repeat([0, 1, 2], SIZES), ["a", "b", "c"])
    for stage in config.stages:
        method = build_method(stage, config, learner, task)
        method.prepare()
    return method, weights


def batches():
    return [
        Batch(torch.randn(12, 3, 1, 1), torch.randint(3, (12,)), torch.tensor(DOMAINS), DOMAINS)
        for _ in range(2)
    ]


def forward(featurizer, classifier, inputs):
    return linear(
        linear(linear(inputs.flatten(1), *featurizer[:2]), *featurizer[2:]).relu(), *classifier
    )


def leaves(tensors):
    return [tensor.detach().clone().requires_grad_() for tensor in tensors]


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


@pytest.mark.parametrize(
    ("draws", "loss", "copy_back"),
    [(1, "elbo", False), (2, "elbo", True), (3, "averaged-outputs", False)],
)
def test_two_iterations_of_ptg_match_algorithm_1(draws, loss, copy_back):
    method, weights = prepared("ptg", ptg_draws=draws, ptg_loss=loss, copy_back=copy_back)
    data, start = batches(), [weights[name] for name in FEATURIZER]
    torch.manual_seed(1)
    for batch in data:
        method.step(batch, 1.0)

    locs = [leaves(start) for _ in range(4)]
    rhos = [leaves((0.2 * w.abs()).expm1().log() for w in start) for _ in range(4)]
    classifier = leaves([weights["classifier.weight"], weights["classifier.bias"]])
    optimizers = [
        torch.optim.Adam(locs[i] + rhos[i] + classifier * (i == 0), RATE) for i in range(4)
    ]

    def equation_2(i, inputs, labels, images):
        q = [Normal(loc, softplus(rho)) for loc, rho in zip(locs[i], rhos[i])]
        outputs = [
            forward([each.rsample() for each in q], classifier, inputs) for _ in range(draws)
        ]
        if loss == "averaged-outputs":
            outputs = [(sum(output.softmax(-1) for output in outputs) / draws).log()]
        kl = sum(kl_divergence(each, Normal(w, 1.0)).sum() for each, w in zip(q, start))
        return (
            sum(cross_entropy(output, labels) for output in outputs) / len(outputs)
            + 0.7 / images * kl
        )

    torch.manual_seed(1)
    for batch in data:
        for i in (1, 2, 3):
            rows = i - 1 == DOMAINS
            descend(
                optimizers[i], equation_2(i, batch.inputs[rows], batch.labels[rows], SIZES[i - 1])
            )
        for k in range(4):
            means = torch.stack([locs[i][k].data for i in (1, 2, 3)])
            variance = sum(softplus(rhos[i][k].data) ** 2 for i in (1, 2, 3)) / 3 + means.var(
                0, correction=0
            )
            locs[0][k].data, rhos[0][k].data = means.mean(0), variance.sqrt().expm1().log()
        descend(optimizers[0], equation_2(0, batch.inputs, batch.labels, 60))
        for i in (1, 2, 3) if copy_back else ():
            for own, merged in zip(locs[i] + rhos[i], locs[0] + rhos[0]):
                own.data = merged.data.clone()

    for i, guide in enumerate([method.learner.guide, *method.learner.domain_guides.values()]):
        expected = {
            name: (loc, softplus(rho)) for name, loc, rho in zip(FEATURIZER, locs[i], rhos[i])
        }
        torch.testing.assert_close(guide.moments(), expected, atol=2e-5, rtol=1e-4)
    torch.testing.assert_close(list(method.learner.model.classifier.parameters()), classifier)


@pytest.mark.parametrize(("chain", "beta"), [("ptg-lite", 0.1), ("ptg-lite-nodrop", float("inf"))])
def test_two_iterations_of_ptg_lite_match_algorithm_2(chain, beta):
    method, weights = prepared(chain, beta=0.1)
    copies = [leaves(weights[name] for name in FEATURIZER) for _ in range(4)]
    classifier = leaves([weights["classifier.weight"], weights["classifier.bias"]])
    optimizers = [torch.optim.Adam(copies[i] + classifier * (i == 0), RATE) for i in range(4)]
    for batch in batches():
        logged, dropped = method.step(batch, 1.0), []
        for i in (1, 2, 3):
            rows = i - 1 == DOMAINS
            descend(
                optimizers[i],
                cross_entropy(
                    forward(copies[i], classifier, batch.inputs[rows]), batch.labels[rows]
                ),
            )
        for k in range(4):
            stack = torch.stack([copies[i][k].data for i in (1, 2, 3)])
            drop = stack.std(0, correction=0) > beta * stack.mean(0).abs()
            copies[0][k].data = torch.where(drop, 0, stack.mean(0))
            dropped += drop.flatten().tolist()
        descend(
            optimizers[0], cross_entropy(forward(copies[0], classifier, batch.inputs), batch.labels)
        )
        assert logged["share_dropped"] == pytest.approx(np.mean(dropped))
        assert any(dropped) == (beta == 0.1)
    torch.testing.assert_close(list(method.learner.model.parameters()), copies[0] + classifier)


@pytest.mark.parametrize("chain", ["ptg", "ptg-lite"])
def test_a_domains_step_moves_that_domains_guide_alone(chain):
    method, _ = prepared(chain)
    learner, seen = method.learner, []
    modules = {"model": learner.model, "invariant": learner.guide, **learner.domain_guides}

    def look(*_):
        assert all(w.grad is None for w in learner.model.parameters()) or len(seen) > 3
        seen.append(
            {name: [w.clone() for w in module.parameters()] for name, module in modules.items()}
        )

    look()
    for optimizer in method.optimizers[1:]:
        optimizer.register_step_post_hook(look)
    method.step(batches()[0], 1.0)
    moved = [
        [n for n in modules if not all(map(torch.equal, a[n], b[n]))]
        for a, b in itertools.pairwise(seen)
    ]
    assert moved == [["a"], ["b"], ["c"]]


def normalised_network():
    return nn.Sequential(
        nn.Conv2d(3, 4, 3),
        nn.BatchNorm2d(4),
        nn.ReLU(),
        nn.Conv2d(4, 8, 3),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
    )


@pytest.mark.parametrize("method", ["ptg", "ptg-lite"])
def test_batchnorm_never_moves_in_refining_even_if_it_did_before(tree, method):
    settings = TINY | {"backbone": normalised_network(), "finetune": "all", "steps": 5}
    start = pyvil.train(tree, "erm", freeze_batchnorm=False, **settings)
    before = start.model.backbone.body[1].state_dict()
    assert before["num_batches_tracked"] == 5
    after = pyvil.refine(start, method=method, steps=3).model.backbone.body[1].state_dict()
    torch.testing.assert_close(after, before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("scope", "layers"),
    [
        ("none", {"features"}),
        ("last", {"features", "3"}),
        ("all", {"features", "0", "1", "2", "3"}),
    ],
)
def test_the_scope_says_which_layers_turn_bayesian(trained, scope, layers):
    run = pyvil.refine(trained("erm"), steps=2, refine_scope=scope)
    assert {site.removeprefix("backbone.body.").split(".")[0] for site in run.guide.sites} == layers
    assert list(run.domain_guides) == ["art", "photo", "print"]


@pytest.mark.parametrize("chain", ["erm+ptg", "erm+ptg-lite", "vil+ptg"])
def test_refining_a_saved_run_equals_training_the_chain(trained, chain):
    first, second = chain.split("+")
    assert_same_weights(pyvil.refine(trained(first).path, method=second, steps=3), trained(chain))


def test_modules_trained_elsewhere_are_refined_and_left_untouched(tree, tmp_path):
    featurizer, classifier = normalised_network(), nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 3))
    before = [
        tensor.clone() for m in (featurizer, classifier) for tensor in m.state_dict().values()
    ]
    start = pyvil.from_modules(
        featurizer, classifier, ["rows", "bars", "dots"], image_size=16, batch_size=9
    )
    run = pyvil.refine(start, tree, steps=2, holdout="sketch", out=tmp_path)
    assert run.classes == ["rows", "bars", "dots"]
    assert len(run.guide.sites) == 4
    assert all(
        map(
            torch.equal,
            before,
            [t for m in (featurizer, classifier) for t in m.state_dict().values()],
        )
    )
    assert type(featurizer[0]) is nn.Conv2d
    assert featurizer.training
    assert featurizer[1].weight.requires_grad

    with pytest.raises(pyvil.PyvilError, match="backbone=YourModule"):
        pyvil.load(tmp_path)
    loaded = pyvil.load(tmp_path, backbone=normalised_network(), classifier=classifier)
    torch.testing.assert_close(
        loaded.predict(pyvil.load_data(tree)["sketch"]).probs, run.predictions["sketch"].probs
    )

"""What a run records is what ran, and a setting changes only what it names."""

from functools import partial

import pytest
import torch
from helpers import feature_data
from pyro.infer.autoguide import AutoNormal

import pyvil
from pyvil.training.config import Config
from pyvil.training.options import refuse_ignored

pytestmark = pytest.mark.filterwarnings("ignore::pyvil.PyvilWarning")
ASKED = [
    {},
    {"method": "erm"},
    {"method": "vil+ptg"},
    {"method": "coral+ptg-shrink"},
    {"method": "erm+laplace"},
    {"method": "erm", "head": "linear"},
    {"backbone": "small-cnn"},
    {"finetune": "last", "method": "ptg-lite"},
    *({"preset": name} for name in ("best", "fast", "vil-paper", "ptg-paper")),
]


@pytest.mark.parametrize("asked", ASKED, ids=str)
def test_passing_any_setting_at_its_reported_value_changes_nothing(asked):
    config = Config.resolve(asked, classes=4)
    for again in [config.to_dict(), *({name: value} for name, value in config.to_dict().items())]:
        repeated = Config.resolve(asked | again, classes=4)
        refuse_ignored([repeated])
        assert repeated.to_dict() == config.to_dict(), again


def test_a_run_is_made_again_from_what_it_reports():
    data = feature_data(width=64)
    run = pyvil.train(data, holdout="d", steps=10)
    assert run.config["recipe"] == "linear"
    assert run.config["feature_dim"] == run.model.features.out_features == 3
    again = pyvil.train(data, holdout="d", **run.config)
    assert torch.equal(again.predictions.probs, run.predictions.probs)


@pytest.mark.parametrize("change", [{"views": 0}, {"lr": 0.1}, {"classifier_hidden": 0}])
def test_an_override_changes_only_what_it_names(change):
    assert Config.resolve(change).to_dict() == Config.resolve({}).to_dict() | change


class Mine(AutoNormal):
    pass


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"feature_dim": 256}, "linear head has no such size"),
        ({"method": "ptg", "ptg": {"steps": 3}}, "its length is refine_steps"),
        ({"method": "erm", "lambda_psi": 1}, "no setting of erm"),
        ({"method": "erm", "guide": AutoNormal}, "no setting of erm"),
        ({"method": "vil+ptg", "delta": 0.3}, "has its posterior already"),
        ({"views": 2}, "feature vectors"),
        ({"guide_rank": 3}, "not low-rank"),
        ({"lambda_psi": 1, "psi_share": 0.3}, "lambda_psi fixes that weight"),
        ({"guide": Mine}, "would ignore this one's code"),
        ({"guide": partial(AutoNormal, init_loc_fn=print)}, "init_loc_fn would be ignored"),
        ({"recipe": "liner"}, "Did you mean 'linear'"),
    ],
)
def test_what_would_be_ignored_is_refused(options, message):
    with pytest.raises(pyvil.PyvilError, match=message):
        pyvil.train(feature_data(width=64), **options)


def test_the_command_line_names_flags_and_leaves_the_users_names_alone(cli, tree, tmp_path):
    train = ["train", tree, "--out", tmp_path]
    assert "--feature-dim would be ignored" in cli(*train, "--feature-dim", 9).err
    assert "set --head to relu" in cli(*train, "--feature-dim", 9).err
    assert "error: --steps is '0'" in cli(*train, "--steps", 0).err
    assert "'batch_size'" in cli(*train, "--holdout", "batch_size").err


@pytest.mark.parametrize(
    ("options", "networks", "size"),
    [
        ({}, 2, 168),
        ({"method": "erm", "image_size": 112}, 2, 112),
        ({"backbone": "resnet18.a1_in1k"}, 1, 224),
        ({"finetune": "last"}, 1, 224),
        ({"depths": 2}, 1, 224),
        ({"method": "ptg", "refine_scope": "last"}, 1, 224),
    ],
)
def test_the_default_is_a_committee_unless_one_backbone_is_meant(options, networks, size):
    settings = Config.resolve(options).settings
    assert (len(settings.backbone.split(",")), settings.image_size) == (networks, size)


def test_a_run_of_the_earlier_default_backbone_is_the_one_that_the_same_request_means(monkeypatch):
    today, added = Config.resolve({}), Config.resolve({"method": "erm"})
    monkeypatch.setattr("pyvil.training.recipes.COMMITTEE", {})
    earlier = Config.resolve({})
    assert not today.differences(earlier)
    monkeypatch.undo()
    for kept in (today.keeping(earlier), added.reading_images_as([earlier])):
        assert (kept.settings.backbone, kept.settings.image_size) == ("facebook/dinov2-small", 224)

"""What makes prediction quick must not change it."""

import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from helpers import ROOT
from torch import nn

import pyvil
from pyvil.models import Backbone
from pyvil.models.backbones import acceleration
from pyvil.training import networks

pytestmark = pytest.mark.filterwarnings("ignore::pyvil.PyvilWarning")
STORED = ROOT / "tests/stored/v1"
QUICK = {"image_size": 16, "steps": 2, "batch_size": 18, "validations": 1, "feature_dim": 4}
QUICK |= {"temperature": "none", "head": "relu"}


@pytest.fixture(scope="module")
def dinov2(tmp_path_factory):
    torch.manual_seed(0)
    config = transformers.Dinov2Config(
        hidden_size=8, num_hidden_layers=2, num_attention_heads=2, image_size=16, patch_size=4
    )
    transformers.Dinov2Model(config).save_pretrained(folder := tmp_path_factory.mktemp("model"))
    return folder


def test_a_run_saved_under_transformers_5_0_opens_and_is_saved_under_the_same_names(tmp_path):
    old = pyvil.load(STORED / "dinov2")
    for run in (old, pyvil.load(old.save(tmp_path / "run"))):
        probs = run.predict(STORED / "images", draws=0).probs
        np.testing.assert_allclose(probs, np.load(STORED / "dinov2.npy"), atol=1e-5)
    for file in ("backbone.safetensors", "guide.safetensors", "run.json"):
        assert b"layer.1.attention.attention.query.weight" in (tmp_path / "run" / file).read_bytes()


def test_the_default_family_predicts_without_the_heavy_libraries(dinov2, tree, tmp_path):
    pyvil.train(tree, "vil", "sketch", out=tmp_path, backbone=dinov2, **QUICK)
    script = "import sys, pyvil.cli; pyvil.cli.main(sys.argv[1:]); print(*sys.modules)"
    command = [sys.executable, "-c", script, "predict", tmp_path, STORED / "images/0.png"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert output.startswith("path,prediction")
    heavy = {"transformers", "timm", "torchvision", "torch._dynamo", "huggingface_hub"}
    assert not {*heavy, "sklearn", "scipy.stats", "matplotlib"} & set(output.split())


def test_auto_trains_from_bf16_where_the_cpu_has_it_and_always_predicts_in_fp32(
    dinov2, tree, tmp_path, monkeypatch, empty_cache
):
    def train(has_bf16, **options):
        monkeypatch.setattr(networks, "cpu_has_bf16", lambda: has_bf16)
        return pyvil.train(tree, "erm", "sketch", backbone=dinov2, device="cpu", **options, **QUICK)

    def stores():
        return len(list((empty_cache / "features").glob("*/rows")))

    monkeypatch.setattr(acceleration, "_MANY_WEIGHTS", 0)
    site, plain = pyvil.load_data(tree)["sketch"], train(False)
    quick = train(True, out=tmp_path / "run")
    assert stores() == 2
    assert 0 < (quick.predictions.probs - plain.predictions.probs).abs().max() < 0.05

    here = quick.predict(site).probs
    torch.testing.assert_close(pyvil.load(quick.path, device="cpu").predict(site).probs, here)
    monkeypatch.setattr(networks, "cpu_has_bf16", lambda: False)
    torch.testing.assert_close(pyvil.load(quick.path, device="cpu").predict(site).probs, here)


def test_a_network_whose_features_change_in_bf16_does_not_suit_it(monkeypatch):
    monkeypatch.setattr(acceleration, "_MANY_WEIGHTS", 0)
    body = nn.Sequential(nn.Flatten(), nn.Linear(12, 64), nn.LayerNorm(64))
    backbone, pixels = Backbone(body, {"kind": "timm"}), torch.rand(2, 3, 2, 2)
    assert acceleration.suits_bf16(backbone, pixels)
    body[1].bias.data += 300  # Which leaves bf16 no digits for the rest.
    assert not acceleration.suits_bf16(backbone, pixels)

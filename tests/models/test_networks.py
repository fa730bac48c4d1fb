"""Backbones, and making them Bayesian."""

import copy
import pickle

import pytest
import timm
import torch
import torchvision
import transformers
from pyro import poutine
from torch import nn

from pyvil.guides import MeanFieldGuide
from pyvil.models import Backbone, Classifier, NormalPrior, load_backbone, make_bayesian
from pyvil.models.backbones.acceleration import for_inference
from pyvil.models.backbones.tuning import Tuning


def tiny_dinov2():
    config = transformers.Dinov2Config(
        hidden_size=24, num_hidden_layers=3, num_attention_heads=2, image_size=32, patch_size=8
    )
    return transformers.Dinov2Model(config)


class Odd(nn.Module):
    """Grouped, transposed and one-dimensional convolutions, no biases, and a sliced container."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(3, 6, 3, groups=3, bias=False), nn.ConvTranspose2d(6, 4, 2), nn.BatchNorm2d(4)
        )
        self.line, self.out = nn.Conv1d(4, 2, 5), nn.Linear(2, 3, bias=False)

    def forward(self, x):
        return self.out(self.line(self.layers[1:](self.layers[:1](x)).flatten(2)).mean(-1))


NETWORKS = {
    "odd": Odd,
    "resnet18": lambda: timm.create_model("resnet18", num_classes=0),
    "resnet50": torchvision.models.resnet50,
    "timm-vit": lambda: timm.create_model(
        "vit_tiny_patch16_224", img_size=32, depth=2, num_classes=0
    ),
    "torchvision-vit": lambda: torchvision.models.VisionTransformer(32, 8, 2, 2, 16, 32),
    "dinov2": tiny_dinov2,
}


@pytest.mark.parametrize("name", NETWORKS)
@torch.no_grad()
def test_a_converted_network_at_its_mean_is_the_original(name):
    body, images = NETWORKS[name](), torch.rand(2, 3, 32, 32)
    for weight in body.parameters():  # Some start at zero, which would hide the layers before them.
        weight += 0.02 * torch.randn_like(weight)
    network = Backbone(body, {"kind": "module"}).eval()
    expected = network(images)
    guide = MeanFieldGuide.from_weights(make_bayesian(network), delta=0.1)
    assert not any(weight.dim() > 1 and "weight" in n for n, weight in network.named_parameters())
    torch.testing.assert_close(poutine.condition(network, guide.median())(images), expected)
    assert not torch.allclose(poutine.condition(network, guide())(images), expected)


def test_moped_scales_follow_the_weights_down_to_a_floor():
    guide = MeanFieldGuide.from_weights({"w": torch.tensor([-2.0, 0.0, 0.5])}, 0.1, min_scale=1e-4)
    torch.testing.assert_close(guide.moments()["w"][1], torch.tensor([0.2, 1e-4, 0.05]))


def test_conversion_leaves_frozen_batchnorm_frozen():
    network = Odd()
    norm = network.layers[2].requires_grad_(False)
    make_bayesian(network)
    assert type(norm) is nn.BatchNorm2d
    assert not norm.weight.requires_grad


def test_the_prior_follows_to_and_survives_copying():
    model = Classifier(None, 4, 2, feature_dim=3, prior=NormalPrior(centred=True)).double()
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        trace = poutine.trace(twin).get_trace(torch.randn(5, 4).double())
        assert trace.nodes["features.weight"]["value"].dtype == torch.float64


@pytest.mark.parametrize(
    ("name", "trained", "is_chain"),
    [
        ("resnet18", {"layer4"}, True),
        ("dinov2", {"encoder.layer.2", "layernorm"}, True),
        ("timm-vit", {"blocks.1", "norm"}, False),
    ],
)
def test_finetune_last_trains_the_last_stage(name, trained, is_chain):
    backbone = Backbone(NETWORKS[name](), {"kind": "timm"})
    backbone.tune(Tuning("last"))
    names = [n for n, weight in backbone.body.named_parameters() if weight.requires_grad]
    assert all(n.startswith(tuple(trained)) and ".bn" not in n for n in names)
    assert all(any(n.startswith(prefix) for n in names) for prefix in trained)
    assert backbone.eval().can_enter_tail(torch.rand(1, 3, 32, 32)) == is_chain


@torch.no_grad()
def test_folded_batchnorm_and_channels_last_give_the_plain_result():
    backbone, pixels = load_backbone("resnet18.a1_in1k").eval(), torch.rand(2, 3, 64, 64)
    fast = for_inference(backbone, pixels[:1])
    assert not any(isinstance(module, nn.BatchNorm2d) for module in fast.modules())
    torch.testing.assert_close(
        fast(pixels), backbone.body((pixels - backbone.mean) / backbone.std), atol=1e-4, rtol=1e-4
    )


def test_a_convolution_whose_output_is_also_used_unnormalised_is_not_folded():
    class Bypassed(nn.Sequential):
        def forward(self, x):
            x = self[0](x)
            return x + self[1](x)

    body = Bypassed(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4))
    body[1].running_mean += 3
    backbone = Backbone(body, {"kind": "timm"})
    assert for_inference(backbone, torch.rand(1, 3, 8, 8)) is backbone

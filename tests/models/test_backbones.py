"""Backbones of many families, tiny and random, against their libraries' own preprocessing."""

import json

import numpy as np
import pytest
import timm
import torch
import torchvision
import transformers as hf
from huggingface_hub import errors
from PIL import Image
from safetensors import torch as safetensors
from torch import nn

from pyvil.models import Backbone, load_backbone, make_bayesian
from pyvil.models.backbones import hub
from pyvil.models.backbones.hub import rebuild_backbone
from pyvil.models.backbones.tuning import Tuning

SIZE = 32
VIT = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": SIZE,
    "patch_size": 8,
}
WIDE = VIT | {"intermediate_size": 32}
TEXT = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 9}
TOWERS = {"vision_config": WIDE, "text_config": TEXT | {"intermediate_size": 8}}
STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}
SWIN = {"image_size": SIZE, "embed_dim": 8, "depths": [1, 1], "num_heads": [1, 2], "window_size": 2}
ODD_COLOURS = {"image_mean": [0.2, 0.4, 0.7], "image_std": [0.3, 0.6, 0.1]}


def before_classifier(model, pixels):
    seen = []
    model.classifier.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    model(pixels)
    return seen[0].flatten(1)


def image_tower(model, pixels):
    return model.vision_model(pixels).pooler_output


def unmasked_token(model, pixels):
    model.config.mask_ratio = 0.0
    return model(pixels).last_hidden_state[:, 0]


def classifier(family, config, processor="ViT", **preprocessing):
    return f"{family}ForImageClassification", config, processor, preprocessing, before_classifier


FAMILIES = {
    "beit": classifier("Beit", WIDE, "Beit"),
    "clip": ("CLIPModel", TOWERS, "CLIP", {}, image_tower),
    "convnext": classifier("ConvNext", STAGES | {"num_stages": 2}, "ConvNext"),
    "cvt": classifier("Cvt", {"embed_dim": [4, 6, 12], "depth": [1, 2, 3]}),
    "deit": classifier("DeiT", WIDE, "DeiT"),
    "dinov2": classifier("Dinov2", VIT | {"image_size": 48}, "Bit"),
    "dinov2 giant": classifier("Dinov2", VIT | {"use_swiglu_ffn": True}, "Bit"),
    "dinov2 registers": classifier("Dinov2WithRegisters", VIT, "Bit"),
    "efficientnet": classifier(
        "EfficientNet",
        {"width_coefficient": 0.1, "depth_coefficient": 0.1, "hidden_dim": 128},
        "EfficientNet",
        include_top=True,
        rescale_offset=True,
    ),
    "ijepa": classifier("IJepa", WIDE),
    "mobilevit": classifier(
        "MobileViT", {"hidden_sizes": [8] * 3, "neck_hidden_sizes": [8] * 7}, "MobileViT"
    ),
    "poolformer": classifier("PoolFormer", {"hidden_sizes": [8] * 4, "depths": [1] * 4}),
    "resnet": classifier("ResNet", STAGES, "ConvNext", **ODD_COLOURS),
    "siglip": ("SiglipModel", TOWERS, "Siglip", {}, image_tower),
    "swin": classifier("Swin", SWIN),
    "vit": classifier("ViT", WIDE, do_normalize=False),
    "vit-mae": ("ViTMAEModel", WIDE, "ViT", {"do_rescale": False}, unmasked_token),
}


def stirred(model):
    """Fresh norms are close to the identity, which would hide a missing one."""
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.1 * torch.randn_like(weight)
    return model.eval()


def publish(family, folder):
    name, config, processor_name, preprocessing, _ = FAMILIES[family]
    model = stirred(getattr(hf, name)(getattr(hf, name).config_class(**config)))
    processor = getattr(hf, f"{processor_name}ImageProcessor")(**preprocessing)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model, processor


def random_pixels(size=SIZE):
    return torch.randint(256, (2, 3, size, size), dtype=torch.uint8)


def as_pictures(pixels):
    return [Image.fromarray(np.asarray(image.permute(1, 2, 0))) for image in pixels]


def reloaded(backbone):
    weights = {name: w.contiguous().clone() for name, w in backbone.stored_weights().items()}
    other = rebuild_backbone(json.loads(json.dumps(backbone.spec)))
    other.load_stored_weights(safetensors.load(safetensors.save(weights)))
    return other.eval()


def assert_is_the_model(backbone, pixels, expected):
    """Its features are as expected, they survive storage, and its last stage can train."""
    with torch.no_grad():
        features = backbone(pixels)
        assert torch.dist(features, expected) < 1e-4 * expected.norm()
        assert torch.equal(reloaded(backbone)(pixels), features)
    backbone.tune(Tuning("last"))
    backbone.train().require_gradients(pixels)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_transformers_backbone_is_the_librarys_model(family, tmp_path):
    model, processor = publish(family, tmp_path)
    pixels = random_pixels()
    inputs = processor(
        as_pictures(pixels), do_resize=False, do_center_crop=False, return_tensors="pt"
    )
    expected = FAMILIES[family][-1](model, inputs["pixel_values"].float())
    assert_is_the_model(load_backbone(str(tmp_path), SIZE), pixels, expected)


@pytest.mark.parametrize(
    ("name", "arguments", "size"),
    [
        ("test_resnet", {"stem_type": "deep", "stem_width": 8}, SIZE),
        ("test_convnext", {}, SIZE),
        ("test_vit", {"img_size": SIZE}, SIZE),
        ("test_vit", {"img_size": 64}, SIZE),
        ("test_vit3", {}, 160),
    ],
)
def test_a_timm_backbone_is_the_librarys_model(name, arguments, size, tmp_path):
    colours = {"mean": (0.2, 0.4, 0.7), "std": (0.3, 0.6, 0.1)}
    model = stirred(timm.create_model(name, pretrained_cfg_overlay=colours, **arguments))
    timm.models._hub.save_for_hf(model, tmp_path, model_args=arguments, safe_serialization=True)
    if "img_size" in arguments:
        model = timm.create_model(f"local-dir:{tmp_path}", pretrained=True, img_size=size).eval()
    pixels = random_pixels(size)
    inputs = torchvision.transforms.Normalize(**colours)(pixels / 255)
    expected = model.forward_head(model.forward_features(inputs), pre_logits=True)
    assert_is_the_model(load_backbone(str(tmp_path), size), pixels, expected)


@pytest.mark.parametrize("name", ["googlenet", "inception_v3", "efficientnet_v2_l"])
def test_a_torchvision_backbone_is_the_librarys_model(name, monkeypatch):
    models, weights = torchvision.models, next(iter(torchvision.models.get_model_weights(name)))
    if name == "efficientnet_v2_l":  # Shrunk from 118 million weights.
        blocks = [models.efficientnet.FusedMBConvConfig(1, 3, 1, 8, 8, 1)], 16
        monkeypatch.setattr(models.efficientnet, "_efficientnet_conf", lambda *a, **k: blocks)
    monkeypatch.setattr(nn.init, "kaiming_uniform_", lambda w, **_: w.data.uniform_(-0.05, 0.05))
    state = models.get_model(name, **{"init_weights": False} if name in hub._GOOGLE_NETS else {})
    monkeypatch.setattr(models._api, "load_state_dict_from_url", lambda *a, **k: state.state_dict())
    model, pixels = models.get_model(name, weights=weights).eval(), random_pixels(80)
    model.fc = model.classifier = nn.Identity()
    expected = model(weights.transforms(crop_size=80, resize_size=80)(pixels))
    assert_is_the_model(load_backbone(f"torchvision:{name}", 80), pixels, expected)


def test_normalisation_is_read_from_a_combined_processor_file(tmp_path):
    publish("resnet", tmp_path)
    file = tmp_path / "preprocessor_config.json"
    combined = {"image_processor": json.loads(file.read_text())}
    (tmp_path / "processor_config.json").write_text(json.dumps(combined))
    file.unlink()
    spec = load_backbone(str(tmp_path), SIZE).spec
    assert spec["mean"] == pytest.approx(ODD_COLOURS["image_mean"], abs=1e-6)
    assert spec["std"] == pytest.approx(ODD_COLOURS["image_std"], abs=1e-6)


@torch.no_grad()
def test_a_spec_of_the_first_release_keeps_its_pooling(tmp_path):
    model, _ = publish("siglip", tmp_path)
    config = model.config.vision_config.to_dict()
    old = rebuild_backbone({"kind": "transformers", "config": config, "mean": [0], "std": [1]})
    old.load_stored_weights(model.vision_model.state_dict(prefix="body."))
    pixels = torch.rand(2, 3, SIZE, SIZE)
    tokens = model.vision_model(pixels).last_hidden_state
    torch.testing.assert_close(old(pixels), torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1))


@pytest.mark.parametrize("family", ["vit", "dinov2 giant"])
def test_weights_and_sites_are_stored_under_their_published_names(family, tmp_path):
    model, _ = publish(family, tmp_path)
    prefix = f"{model.base_model_prefix}."
    published = safetensors.load_file(tmp_path / "model.safetensors")
    names = {f"body.{n.removeprefix(prefix)}" for n in published if n.startswith(prefix)}
    backbone = load_backbone(str(tmp_path), SIZE)
    assert set(backbone.stored_weights()) == names

    stored = "body.encoder.layer.1.attention.attention.query.weight"
    site = backbone.live_name(stored)
    assert backbone.stored_name(f"backbone.{site}.loc") == f"backbone.{stored}.loc"
    other = rebuild_backbone(backbone.spec)
    for each in (backbone, other):
        make_bayesian(each, names=[site])
    assert set(backbone.stored_weights()) == names ^ {stored, f"{stored}_prior_loc"}
    other.load_stored_weights(backbone.stored_weights())
    torch.testing.assert_close(other.state_dict(), backbone.state_dict())


def test_stored_weights_with_one_missing_are_refused(tmp_path):
    publish("vit", tmp_path)
    backbone = load_backbone(str(tmp_path), SIZE)
    weights = backbone.stored_weights()
    del weights["body.layernorm.bias"]
    with pytest.raises(RuntimeError, match=r"layernorm\.bias"):
        backbone.load_stored_weights(weights)


@pytest.mark.parametrize("family", ["dinov2", "vit", "resnet"])
@torch.no_grad()
def test_depths_add_the_mean_of_earlier_hidden_states(family, tmp_path):
    model, _ = publish(family, tmp_path)
    plain, deep = (load_backbone(str(tmp_path), SIZE, depths=depths) for depths in (1, 2))
    pixels = torch.rand(2, 3, SIZE, SIZE)
    hidden = model((pixels - plain.mean) / plain.std, output_hidden_states=True).hidden_states[1]
    inner = hidden.mean(1 if hidden.dim() == 3 else (2, 3))
    torch.testing.assert_close(reloaded(deep)(pixels), torch.cat([plain(pixels), inner], 1))
    with pytest.raises(ValueError, match="offers 1 to 2"):
        load_backbone(str(tmp_path), SIZE, depths=3)


def test_finetuning_siglip_trains_its_last_block_and_its_head(tmp_path):
    publish("siglip", tmp_path)
    backbone = load_backbone(str(tmp_path), 48)  # Not the size that it was trained at.
    backbone.tune(Tuning("last"))
    backbone(random_pixels(48)).square().sum().backward()
    moved = " ".join(name for name, w in backbone.named_parameters() if w.grad is not None)
    assert ["layers.0." in moved, "layers.1." in moved, "head." in moved] == [False, True, True]


def test_finetuning_a_stage_that_the_features_bypass_is_refused():
    class Bypassing(nn.Sequential):
        def forward(self, x):
            return self[0](x)

    backbone = load_backbone(Bypassing(nn.Conv2d(3, 4, 1), nn.Linear(4, 4)))
    backbone.tune(Tuning("last"))
    with pytest.raises(ValueError, match=r"no gradient reaches the last stage \(1\)"):
        backbone.require_gradients(random_pixels())


def test_a_backbone_that_would_reload_differently_is_refused(tmp_path, monkeypatch):
    publish("dinov2", tmp_path)
    monkeypatch.setattr(hub, "rebuild_backbone", lambda s: rebuild_backbone(s | {"std": [1] * 3}))
    with pytest.raises(ValueError, match="would not load as it was trained"):
        load_backbone(str(tmp_path), SIZE)


def test_options_reach_the_model_and_unknown_ones_are_named(tmp_path):
    publish("vit", tmp_path)
    options = {"layer_norm_eps": 0.1, "pooling": "token+mean"}
    backbone = reloaded(load_backbone(str(tmp_path), SIZE, options=options))
    assert (backbone.body.config.layer_norm_eps, backbone(random_pixels()).shape[1]) == (0.1, 32)
    for options, message in [
        ({"layers": 1}, "no option 'layers'"),
        ({"num_hidden_layers": 1}, "16 weights that a vit model would ignore"),
        ({"num_hidden_layers": 3}, "checkpoint lacks 16 weights"),
        ({"pooling": "max"}, "choose from pooler"),
    ]:
        with pytest.raises(ValueError, match=message):
            load_backbone(str(tmp_path), SIZE, options=options)


def test_the_commit_and_tag_are_recorded_and_can_be_asked_for():
    spec = load_backbone("resnet18", SIZE).spec
    assert (spec["tag"], spec["repository"]) == ("a1_in1k", "timm/resnet18.a1_in1k")
    assert len(spec["revision"]) == 40
    pinned = load_backbone(f"hf-hub:timm/resnet18.a1_in1k@{spec['revision']}", SIZE)
    assert isinstance(pinned, Backbone)
    assert pinned.spec == spec


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (errors.GatedRepoError, "gated. Accept its terms.*hf auth login"),
        (errors.RevisionNotFoundError, "no branch, tag or commit 'v2'"),
        (errors.RepositoryNotFoundError, "no such repository, or it is private"),
        (ConnectionError, "(?s)not cached.*Without a network"),
    ],
)
def test_a_refusal_by_the_hub_names_its_cause(error, message, monkeypatch):
    def refuse(*args, **kwargs):
        raise error.__new__(error)

    monkeypatch.setattr("huggingface_hub.get_hf_file_metadata", refuse)
    with pytest.raises(ValueError, match=message):
        load_backbone("someone/model@v2")

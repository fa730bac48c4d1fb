"""Checkpoints load whole or not at all, and encoders with needs of their own can be described."""

import json

import huggingface_hub
import pytest
import timm
import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from torch import nn

from pyvil.models import load_backbone
from pyvil.models.backbones.hub import rebuild_backbone
from pyvil.models.backbones.repositories import Repository
from pyvil.models.backbones.zero_shot import zero_shot_weights

SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
VIT = SMALL | {"intermediate_size": 16, "image_size": 32, "patch_size": 8}


def edit(path, change):
    path.write_text(json.dumps(change(json.loads(path.read_text()))))


@pytest.mark.parametrize(
    ("entries", "reason"),
    [({}, "would ignore.*register"), ({"auto_map": {"AutoModel": "own.Model"}}, "code of its own")],
)
def test_a_checkpoint_with_more_than_its_family_is_refused(tmp_path, entries, reason):
    hf.Dinov2WithRegistersModel(hf.Dinov2WithRegistersConfig(**VIT)).save_pretrained(tmp_path)
    edit(tmp_path / "config.json", lambda config: config | {"model_type": "dinov2"} | entries)
    with pytest.raises(ValueError, match=reason):
        load_backbone(str(tmp_path), 32)


@pytest.mark.parametrize("kind", ["sharded", "bin"])
def test_a_cached_snapshot_loads_offline(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    (refs := tmp_path / "models--lab--vit" / "refs").mkdir(parents=True)
    (refs / "main").write_text("a" * 40)
    folder, model = refs.parent / "snapshots" / ("a" * 40), hf.ViTModel(hf.ViTConfig(**VIT)).eval()
    model.save_pretrained(folder, max_shard_size="10KB" if kind == "sharded" else "1GB")
    if kind == "bin":
        torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
        (folder / "model.safetensors").unlink()
    plain = {"mean": [0, 0, 0], "std": [1, 1, 1]}
    backbone, pixels = load_backbone("lab/vit", 32, options=plain).eval(), torch.rand(2, 3, 32, 32)
    torch.testing.assert_close(backbone(pixels), model(pixels).last_hidden_state[:, 0])


def test_a_named_layer_registers_and_colours_are_plain_json(tmp_path):
    shape = {"embed_dim": 16, "depth": 1, "num_heads": 2, "reg_tokens": 4, "img_size": 32}
    layers = {"mlp_layer": timm.layers.SwiGLUPacked, "act_layer": nn.SiLU}
    model = timm.create_model("vit_tiny_patch16_224", num_classes=0, **shape, **layers).eval()
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    config = {"architecture": "vit_tiny_patch16_224", "model_args": shape, "num_classes": 0}
    (tmp_path / "config.json").write_text(json.dumps(config | {"pretrained_cfg": {}}))
    with pytest.raises(ValueError, match="cannot load"):
        load_backbone(str(tmp_path), 32)
    options = {"mlp_layer": "SwiGLUPacked", "act_layer": "SiLU", "pooling": "token+mean"}
    options |= {"mean": [0.7, 0.6, 0.7], "std": [0.2, 0.2, 0.2]}
    backbone, pixels = load_backbone(str(tmp_path), 32, options=options), torch.rand(2, 3, 32, 32)
    tokens = model.forward_features((pixels - torch.tensor(options["mean"])[:, None, None]) / 0.2)
    rebuilt = rebuild_backbone(json.loads(json.dumps(backbone.spec)))
    rebuilt.load_state_dict(backbone.state_dict())
    for each in (backbone, rebuilt):
        wanted = torch.cat([tokens[:, 0], tokens[:, 5:].mean(1)], 1)
        torch.testing.assert_close(each.eval()(pixels), wanted, atol=1e-4, rtol=0)


def test_ones_own_module_takes_its_colours_and_registers():
    pixels, options = torch.rand(2, 3, 4, 4), {"mean": [0, 0, 0], "std": [1, 1, 1], "registers": 1}
    tokens = pixels.flatten(2)
    found = load_backbone(nn.Flatten(2), 4, options=options)(pixels)
    torch.testing.assert_close(found, torch.cat([tokens[:, 0], tokens[:, 2]], 1))


def test_a_tokenizer_keeps_the_defaults_of_its_class(tmp_path):
    words = {"vocab_size": 4, "bos_token_id": 2, "eos_token_id": 3, "intermediate_size": 16}
    hf.CLIPModel(hf.CLIPConfig(text_config=SMALL | words, vision_config=VIT)).save_pretrained(
        tmp_path
    )
    vocabulary = {t: i for i, t in enumerate(["a", "a</w>", "<|startoftext|>", "<|endoftext|>"])}
    hf.CLIPTokenizer(vocab=vocabulary, merges=[]).save_pretrained(tmp_path)
    arguments = Repository(str(tmp_path)), ["a", "aa"], torch.ones(1, 16)
    wanted = zero_shot_weights(*arguments)
    edit(
        tmp_path / "tokenizer_config.json",
        lambda config: {name: value for name, value in config.items() if name != "pad_token"},
    )
    torch.testing.assert_close(zero_shot_weights(*arguments), wanted)

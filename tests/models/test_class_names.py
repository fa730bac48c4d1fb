"""Class names as a prior, on a tiny random vision-language model."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers as hf
from helpers import CLASSES
from tokenizers import Tokenizer, models, pre_tokenizers

import pyvil
from pyvil.models import load_backbone
from pyvil.models.backbones.repositories import Repository
from pyvil.models.backbones.zero_shot import fit_trust, zero_shot_weights
from pyvil.training import class_names
from pyvil.training.config import Config

pytestmark = pytest.mark.filterwarnings("ignore::pyvil.PyvilWarning")
WORDS = ["?", "a", "photo", "of", ".", "stripes", *CLASSES]
QUICK = {"image_size": 16, "steps": 2, "batch_size": 18, "validations": 1, "lr": 1e-7}
QUICK["temperature"] = "none"


def publish(family, folder):
    tower = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2}
    tower["num_hidden_layers"] = 2
    text = tower | {"vocab_size": len(WORDS), "max_position_embeddings": 8, "eos_token_id": 4}
    vision = tower | {"image_size": 16, "patch_size": 4}
    config = getattr(hf, f"{family}Config")(text_config=text, vision_config=vision)
    model = getattr(hf, f"{family}Model")(config).eval()
    model.logit_scale.data.fill_(3.0)
    model.save_pretrained(folder)
    words = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="?")
    tokenizer.save_pretrained(folder)
    return model, tokenizer


@pytest.fixture(scope="module")
def siglip(tmp_path_factory):
    torch.manual_seed(0)
    publish("Siglip", folder := tmp_path_factory.mktemp("model"))
    return str(folder)


@pytest.mark.parametrize("family", ["CLIP", "Siglip"])
@torch.no_grad()
def test_zero_shot_weights_give_the_models_own_logits(family, tmp_path):
    model, tokenizer = publish(family, tmp_path)
    backbone, pixels = load_backbone(str(tmp_path), 16), torch.rand(1, 3, 16, 16)
    texts = class_names.class_texts(list(CLASSES), {"bars": "stripes."})
    assert texts == ["stripes.", "a photo of a dots.", "a photo of a rows."]
    tokens = tokenizer(texts, padding="max_length", max_length=8, return_tensors="pt")["input_ids"]
    expected = model(tokens, (pixels - backbone.mean) / backbone.std).logits_per_image
    features = backbone(pixels)
    logits = features @ zero_shot_weights(Repository(str(tmp_path)), texts, features).T
    torch.testing.assert_close(logits.log_softmax(1), expected.log_softmax(1), atol=1e-4, rtol=0)


def test_trust_recovers_the_scale_that_made_the_labels():
    logits = 4 * torch.randn(3000, 5)
    labels = torch.distributions.Categorical(logits=0.4 * logits).sample()
    assert fit_trust(logits, labels) == pytest.approx(0.4, abs=0.04)
    assert fit_trust(logits, labels.roll(1)) == 0


def test_names_that_suit_their_classes_only_by_luck_are_seldom_trusted():
    labels = torch.arange(7).repeat(6)
    # Each class has its own idle leaning, which all of its images repeat.
    idle = [torch.randn(7, 7)[labels] + 0.3 * torch.randn(42, 7) for _ in range(20)]
    assert sum(fit_trust(logits, labels) > 0 for logits in idle) <= 2
    assert fit_trust(idle[0][:7] + 6 * torch.eye(7), labels[:7]) > 0.5


@pytest.mark.parametrize("depths", [1, 2])
@torch.no_grad()
def test_the_prior_is_centred_on_the_trusted_text_and_outlives_the_text_tower(
    siglip, tree, tmp_path, monkeypatch, depths
):
    seen = []
    monkeypatch.setattr(class_names, "fit_trust", lambda *evidence: seen.append(evidence) or 0.5)
    copy = shutil.copytree(siglip, tmp_path / "model")
    with torch.enable_grad():
        pyvil.train(
            tree, "vil", "sketch", out=tmp_path / "run", backbone=copy, depths=depths, **QUICK
        )
    shutil.rmtree(copy)
    run, ((logits, labels),) = pyvil.load(tmp_path / "run"), seen
    data = pyvil.load_data(tree)
    trained = data.select(run.record.ledger.uses(data) == "training")
    assert len(labels) == len(trained)
    assert not any("text" in name for name in run.model.state_dict())

    z, layer = run.embed(trained), run.model.classifier
    at_prior = z @ layer.weight_prior_loc.T + layer.bias_prior_loc
    expected = (0.5 * logits).log_softmax(1).sort(0).values
    torch.testing.assert_close(at_prior.log_softmax(1).sort(0).values, expected, atol=1e-3, rtol=0)


def test_names_that_are_not_trusted_change_nothing(siglip, tree):
    alike = dict.fromkeys(CLASSES, "a photo.")
    runs = [
        pyvil.train(tree, "vil", "sketch", backbone=siglip, **options, **QUICK)
        for options in ({"descriptions": alike}, {"class_prior": "none"})
    ]
    assert runs[0].predictor.learner.helpers[class_names.TRUST] == 0
    np.testing.assert_array_equal(*(run.predictions.probs for run in runs))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"descriptions": {"bar": "stripes"}}, "Did you mean 'bars'"),
        ({"descriptions": "bars: stripes"}, "give a FILE.toml, or JSON"),
        ({"class_prior": "names", "head": "relu", "feature_dim": 8}, "need a linear classifier"),
        ({"class_prior": "names", "backbone": "small-cnn"}, "need a CLIP or SigLIP backbone"),
    ],
)
def test_a_prior_that_cannot_be_had_is_refused(siglip, tree, tmp_path, options, message):
    with pytest.raises(pyvil.PyvilError, match=message):
        pyvil.train(tree, out=tmp_path / "run", **{"backbone": siglip} | QUICK | options)
    assert not (tmp_path / "run").exists()


def test_descriptions_are_stored_as_their_content_however_they_were_given(tmp_path):
    (tmp_path / "words.toml").write_text('bars = "stripes"')
    for given in ({"bars": "stripes"}, json.dumps({"bars": "stripes"}), tmp_path / "words.toml"):
        assert Config.resolve({"descriptions": given}).to_dict()["descriptions"] == {
            "bars": "stripes"
        }


def test_only_methods_that_need_no_feature_layer_lose_it_to_the_names():
    def feature_dim(**options):
        return Config.resolve(options).settings.feature_dim

    siglip = "google/siglip-base-patch16-224"
    assert feature_dim(backbone=siglip) == feature_dim(backbone="openai/clip-vit-base-patch32") == 0
    assert feature_dim(backbone=siglip, method="coral") == feature_dim() > 0
    assert feature_dim(preset="best") == feature_dim()  # A committee has no one text tower.
    assert feature_dim(backbone="timm/vit_base_patch16_clip_224.openai") > 0

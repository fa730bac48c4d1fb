"""Predicting with a run, and saving and opening one."""

import json
import os
import pickle
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import PYVIL, TINY, assert_same_weights, feature_data, shared
from PIL import Image
from pyro.infer import Predictive

import pyvil
from pyvil.data.pixel_batches import decode

METHODS = ["erm", "vil", "erm+ptg", "erm+ptg-lite", "vil+ptg"]


@pytest.mark.parametrize("method", METHODS)
def test_a_moved_run_comes_back_whole_without_unpickling(
    trained, tree, tmp_path, monkeypatch, method
):
    run = trained(method)
    run.predict(tree / "art" / "bars" / "0.png")
    for name in ("load", "loads", "Unpickler"):
        monkeypatch.setattr(pickle, name, None)
    loaded = pyvil.load(shutil.copytree(run.path, tmp_path / "moved"))
    assert_same_weights(loaded, run)
    assert loaded.config == run.config
    assert loaded.evaluate() == run.evaluate()
    assert loaded.history.shape == run.history.shape
    torch.testing.assert_close(
        loaded.predict(tree / "sketch").probs, run.predictions["sketch"].probs
    )


@pytest.mark.parametrize("method", METHODS)
def test_an_image_gets_the_same_probabilities_alone_in_a_batch_and_twice(trained, tree, method):
    run, files = trained(method), sorted(tree.glob("*/*/*"))
    together = run.predict(files)
    assert torch.equal(together.probs, run.predict(files).probs)
    for alone in (
        files[77],
        Image.open(files[77]),
        np.asarray(Image.open(files[77]))[None],
        np.asarray(Image.open(files[77])),
    ):
        torch.testing.assert_close(
            run.predict(alone).probs[0], together.probs[77], atol=1e-5, rtol=0
        )


@pytest.mark.parametrize("method", ["vil", "erm+ptg"])
def test_predictions_match_pyros_predictive(tree, method):
    noisy = {"init_scale": 0.2} if method == "vil" else {"delta": 2.0, "refine_steps": 1}
    run = pyvil.train(tree, method, **TINY | noisy, temperature="none")
    data = pyvil.load_data(tree).sample(2)
    pixels = torch.from_numpy(next(decode(data.examples, 16, len(data))))
    probs = Predictive(run.model, guide=run.guide, num_samples=400, return_sites=["logits"])(
        pixels
    )["logits"].softmax(-1)
    entropy = torch.special.entr(probs.mean(0)).sum(-1)
    information = entropy - torch.special.entr(probs).sum(-1).mean(0)
    ours = run.predict(data, draws=400)
    assert information.mean() > 0.03
    torch.testing.assert_close(ours.probs, probs.mean(0), atol=0.06, rtol=0)
    assert ours.mutual_information.mean() == pytest.approx(information.mean(), rel=0.25)
    torch.testing.assert_close(ours.entropy, ours.aleatoric + ours.mutual_information)
    assert run.predict(data, draws=0).mutual_information.max() == 0


def test_many_classes_and_draws_take_one_backbone_pass_and_no_tensor_of_all_draws(trained, tree):
    run, seen = trained("vil"), []
    with run.model.backbone.body.register_forward_hook(lambda _, args, out: seen.append(len(out))):
        run.predict(tree / "art", draws=100)
    assert sum(seen) == 30

    data = feature_data(count=2000, classes=1000, domains="ab")
    with pytest.warns(pyvil.PyvilWarning, match="chance"):
        run = pyvil.train(data, steps=1, lr=1e-9, feature_dim=4, draws=1)
    with torch.profiler.profile(profile_memory=True) as profile:
        run.predict(data.sample(50), draws=100)
    assert max(event.cpu_memory_usage for event in profile.events()) < 5 * 100 * 1000 * 4


def test_evaluating_on_the_data_scores_a_source_on_its_validation_split(trained, own_tree):
    run = trained("vil")
    saved, fresh = run.evaluate()["domains"], run.evaluate(own_tree)["domains"]
    assert {name: (m["role"], m["n"]) for name, m in fresh.items()} == {
        "art": ("source", 6),
        "photo": ("source", 6),
        "print": ("source", 6),
        "sketch": ("held-out", 30),
    }
    wanted = [m["nll"] for m in saved.values()]
    assert [m["nll"] for m in fresh.values()] == pytest.approx(wanted, abs=1e-5)


def test_unlabelled_and_empty_sets_have_no_metrics(trained, tree):
    with pytest.raises(pyvil.PyvilError, match="no labels"):
        trained("erm").predict(tree / "art").metrics()
    with pytest.raises(pyvil.PyvilError, match="empty"):
        trained("erm").predictions.select(np.array([], int)).metrics()


@pytest.mark.filterwarnings("error::pyvil.PyvilWarning")
def test_a_batch_unlike_every_source_draws_a_warning_and_a_familiar_one_does_not():
    data = feature_data(count=400, width=32)
    run = pyvil.train(data.select(np.arange(len(data)) % 400 < 300), steps=20, temperature="none")
    run.predict(data.select(np.arange(300, 400)))
    with pytest.warns(pyvil.PyvilWarning, match="unlike every source domain"):
        run.predict(feature_data(width=32, seed=1)["a"])
    restyled = np.stack([example.content() for example in data.examples[300:400]]) + 0.5
    with pytest.warns(pyvil.PyvilWarning, match="share a look"):
        run.predict(restyled)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (
            "guide.safetensors",
            lambda content: content[:-9],
            "damaged: guide.safetensors is not as it was saved",
        ),
        ("backbone.safetensors", None, "damaged: backbone.safetensors is missing"),
        ("run.json", lambda content: content[:50], "damaged"),
        ("run.json", lambda content: content.replace(b'"network"', b'"n"'), "damaged"),
        (
            "run.json",
            lambda content: content.replace(b'"format_version": 4', b'"format_version": 99'),
            "newer",
        ),
        ("run.json", None, "not a run folder"),
    ],
)
def test_a_damaged_or_newer_run_says_which(trained, tmp_path, name, change, message):
    file = shutil.copytree(trained("vil").path, tmp_path / "run") / name
    file.write_bytes(change(file.read_bytes())) if change else file.unlink()
    with pytest.raises(pyvil.PyvilError, match=message):
        pyvil.load(tmp_path / "run")


def test_saving_does_not_replace_another_run_unasked(trained, tmp_path):
    pyvil.load(trained("erm+ptg").path).save(tmp_path)
    other = pyvil.load(trained("vil").path)
    with pytest.raises(pyvil.PyvilError, match="overwrite"):
        other.save(tmp_path)
    other.save(tmp_path, overwrite=True)
    assert_same_weights(pyvil.load(tmp_path), other)
    assert not list(tmp_path.glob("domain_guide*"))


@pytest.mark.parametrize("backbone", ["facebook/dinov2-small", "resnet18.a1_in1k"])
def test_a_pretrained_run_predicts_offline_and_exports_to_onnx(tmp_path, backbone, tree):
    import onnxruntime

    data = pyvil.load_data(tree)[["art", "photo"]]
    data = data.select(data.table["path"].str.contains(r"[01]\.png"))
    settings = {"steps": 10, "batch_size": 12}
    run = pyvil.train(data, out=tmp_path / "run", backbone=backbone, **settings)
    images = sorted(tree.glob("sketch/*/0.png"))
    expected = run.predict(images)

    nothing = {
        "HF_HUB_OFFLINE": "1",
        "HF_HOME": str(tmp_path / "none"),
        "PYVIL_CACHE": str(tmp_path / "none"),
    }
    subprocess.run(
        [*PYVIL, "predict", run.path, *images, "--out", tmp_path / "p.csv"],
        env=os.environ | nothing,
        check=True,
    )
    np.testing.assert_allclose(
        pd.read_csv(tmp_path / "p.csv").filter(like="p_"), expected.probs, atol=1e-5
    )
    assert not (tmp_path / "none").exists()

    session = onnxruntime.InferenceSession(pyvil.export(run.path, tmp_path / "model.onnx"))
    metadata = {
        key: json.loads(text) for key, text in session.get_modelmeta().custom_metadata_map.items()
    }
    size = metadata["preprocessing"]["image_size"]
    resized = [Image.open(file).resize((size, size), Image.Resampling.BICUBIC) for file in images]
    pixels = np.stack(resized).transpose(0, 3, 1, 2).astype(np.float32) / 255
    assert metadata["classes"] == run.classes
    assert expected.mutual_information.min() > 0
    for count in (1, 3):
        outputs = session.run(
            ["probabilities", "entropy", "mutual_information"], {"pixels": pixels[:count]}
        )
        for output, ours in zip(
            outputs, [expected.probs, expected.entropy, expected.mutual_information]
        ):
            np.testing.assert_allclose(output, ours[:count], atol=1e-4)


@pytest.mark.parametrize("method", ["erm", "erm+ptg"])
def test_point_and_fully_bayesian_networks_export_too(trained, tree, tmp_path, method):
    import onnxruntime

    data = pyvil.load_data(tree).sample(2)
    session = onnxruntime.InferenceSession(pyvil.export(trained(method), tmp_path / "model.onnx"))
    pixels = next(decode(data.examples, 16, len(data))).astype(np.float32) / 255
    np.testing.assert_allclose(
        session.run(None, {"pixels": pixels})[0], trained(method).predict(data).probs, atol=1e-4
    )


def test_a_short_fine_tuning_of_resnet18_learns_real_images():
    data = pyvil.load_data(shared("data/pacs-sample"))[["photo", "art_painting"]]
    run = pyvil.train(
        data,
        backbone="resnet18.a1_in1k",
        finetune="all",
        image_size=64,
        steps=30,
        batch_size=28,
        validations=1,
    )
    assert run.predictions.metrics()["accuracy"] > 0.35  # Chance is 0.14.

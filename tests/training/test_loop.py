import random

import matplotlib as mpl
import numpy as np
import pyro
import pytest
import torch
from helpers import TINY, assert_same_weights, feature_data, needs_cuda, write_tree
from PIL import Image
from torch import nn

import pyvil
from pyvil.data.augmentation import augment
from pyvil.data.pixel_batches import decode
from pyvil.methods import Method

FAST = {"steps": 20, "batch_size": 24, "feature_dim": 8, "lr": 0.02, "dropout": 0}


@pytest.mark.parametrize("settings", [{}, {"finetune": "none", "standardize": True}])
def test_the_held_out_domain_changes_nothing_in_the_model(own_tree, settings, empty_cache):
    def train():
        pyvil.clear_cache()
        return pyvil.train(
            own_tree, "vil+ptg", "art", **TINY | settings, refine_steps=2, temperature="domains"
        )

    first = train()
    (own_tree / "art" / "bars").rename(own_tree / "art" / "a new class")
    write_tree(own_tree, ["art"], ["rows", "dots"], count=13, seed=1)
    with pytest.warns(pyvil.PyvilWarning, match="a new class"):
        second = train()
    assert_same_weights(first, second)
    assert first.calibration == second.calibration
    assert first.history.equals(second.history)


def test_a_seed_fixes_the_result_and_two_models_are_independent():
    first = pyvil.train(feature_data(), **FAST)
    other = pyvil.train(feature_data(), **FAST | {"steps": 80, "feature_dim": 32}, seed=1)
    assert_same_weights(first, pyvil.train(feature_data(), **FAST))
    assert other.predictions.metrics()["accuracy"] > 0.7
    reseeded = pyvil.train(feature_data(), **FAST, seed=1)
    assert not torch.equal(first.model.standardize.mean, reseeded.model.standardize.mean)
    assert not torch.equal(*(run.guide.median()["features.weight"] for run in (first, reseeded)))


def test_no_global_state_changes(tree, tmp_path):
    pyro.param("features.weight", torch.ones(2))
    pyro.param("guide$$$features.weight.loc", torch.ones(2))

    def state():
        store = {name: value.tolist() for name, value in pyro.get_param_store().items()}
        rngs = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()
        return (
            store,
            rngs,
            pyro.settings.get(),
            dict(mpl.rcParams),
            Image.MAX_IMAGE_PIXELS,
            torch.get_num_threads(),
        )

    before = state()
    pyvil.train(tree, "vil+ptg", "sketch", out=tmp_path, **TINY | {"steps": 3}, refine_steps=2)
    run = pyvil.refine(pyvil.load(tmp_path), method="ptg-lite", steps=1)
    run.predict(tree / "art")
    pyvil.plots.reliability(run.predictions)
    pyvil.load(tmp_path).posterior().summary()
    assert state() == before


def test_training_works_under_module_local_params():
    expected = pyvil.train(feature_data(), **FAST)
    with pyro.settings.context(module_local_params=True):
        assert_same_weights(pyvil.train(feature_data(), **FAST), expected)


class Drift(Method, name="test-drift"):
    """Sets the classifier's bias from the step's number; the best bias comes at step 5."""

    def step(self, batch, progress):
        with torch.no_grad():
            self.learner.model.classifier.weight.zero_()
            self.learner.model.classifier.bias.copy_(torch.tensor([progress * 20 - 5, 0, 0]))
        return {"nll": torch.zeros(())}


@pytest.mark.filterwarnings("ignore:.*chance")
@pytest.mark.parametrize(
    ("settings", "step", "bias"),
    [
        ({"select": "nll"}, 5, 0.0),
        ({"select": "last"}, 20, 15.0),
        ({"select": "last", "average_from": 0.5}, 20, 10.5),
    ],
)
def test_selection_and_weight_averaging(settings, step, bias):
    run = pyvil.train(feature_data(), "test-drift", **FAST | settings, validations=4)
    assert run.model.classifier.bias[0].item() == pytest.approx(bias, abs=1e-5)
    assert run.history.loc[run.history["kept"].notna(), "step"].tolist() == [step]


def test_a_collapse_and_a_nan_name_the_dominant_term():
    with pytest.warns(pyvil.PyvilWarning, match="chance; the largest term is nll"):
        pyvil.train(feature_data(), "test-drift", **FAST)
    with pytest.raises(pyvil.PyvilError, match=r"not finite at step 1; .* features_invariance"):
        pyvil.train(feature_data(), "vil", **FAST, lambda_phi=1e38, ramp=0)


class Recorder(nn.Sequential):
    seen = []  # noqa: RUF012 (shared by the copies that pyvil makes)

    def __init__(self):
        super().__init__(nn.Conv2d(3, 4, 3, 2), nn.ReLU(), nn.Conv2d(4, 6, 3, 2), nn.Flatten())

    def forward(self, inputs):
        self.seen.append((self.training, inputs.detach()))
        return super().forward(inputs)


def test_only_training_batches_are_augmented(tree):
    Recorder.seen.clear()
    pyvil.train(
        tree, "erm", "sketch", **TINY | {"backbone": Recorder(), "steps": 2}, finetune="all"
    )
    mean, std = (
        torch.tensor(v).view(3, 1, 1) for v in [(0.485, 0.456, 0.406), (0.229, 0.224, 0.225)]
    )
    for training, inputs in [each for each in Recorder.seen if len(each[1]) > 1]:  # not the probes
        levels = (inputs * std + mean) * 255
        assert torch.allclose(levels, levels.round(), atol=0.01) != training
    assert [training for training, _ in Recorder.seen].count(True) == 2


def test_augmentation_differs_between_images_and_stays_in_range():
    images = augment(
        torch.randint(256, (1, 3, 16, 16), dtype=torch.uint8).expand(200, -1, -1, -1), "standard"
    )
    assert images.min() >= 0
    assert images.max() <= 1
    assert len(images.flatten(1).unique(dim=0)) == 200
    assert 8 <= (images.std(1).amax((1, 2)) < 1e-4).sum() <= 35


def test_frozen_features_are_computed_once_and_changes_miss_the_cache(own_tree, empty_cache):
    backbone = Recorder()

    def images_embedded(**settings):
        Recorder.seen.clear()
        pyvil.train(own_tree, "erm", **TINY | {"backbone": backbone, "steps": 2} | settings)
        return sum(len(inputs.unique(dim=0)) for _, inputs in Recorder.seen if len(inputs) > 1)

    assert images_embedded() == 120
    assert images_embedded(seed=1, holdout="art") == 0
    Image.new("RGB", (9, 9), "red").save(own_tree / "art" / "bars" / "0.png")
    assert images_embedded() == 1
    assert images_embedded(image_size=20) == 120
    backbone[0].bias.data += 1
    assert images_embedded() == 120
    backbone.register_forward_hook(lambda module, inputs, output: -output)
    assert images_embedded() == 120


def test_the_trunk_is_computed_once_for_every_stage_and_every_draw(tree, empty_cache, monkeypatch):
    decoded = []

    def counting(examples, *arguments):
        decoded.extend(examples)
        return decode(examples, *arguments)

    monkeypatch.setattr("pyvil.training.feed.decode", counting)
    pyvil.train(tree, "ptg", "sketch", **TINY | {"finetune": "last", "steps": 9}, refine_steps=2)
    assert len(decoded) == 120


@pytest.mark.parametrize(
    ("method", "finetune"), [("erm", "none"), ("erm", "last"), ("ptg", "last"), ("erm", "all")]
)
def test_cached_inputs_train_the_model_that_plain_pixels_do(tree, method, finetune, monkeypatch):
    settings = TINY | {"finetune": finetune, "steps": 6, "augment": "none", "lr": 1e-3}
    settings |= {"refine_steps": 2} if method == "ptg" else {}
    cached = pyvil.train(tree, method, **settings)
    for module in ("training.loop", "runs.predictor"):
        monkeypatch.setattr(f"pyvil.{module}.training_entry", lambda *_: "pixels")
    monkeypatch.setattr("pyvil.models.Backbone.set_memory_format", lambda *_: None)
    plain = pyvil.train(tree, method, **settings, cache_pixels=False)
    torch.testing.assert_close(
        cached.predictions.raw_log_probs, plain.predictions.raw_log_probs, atol=1e-3, rtol=0
    )


def test_fine_tuned_weights_come_back_in_a_layout_that_stock_svi_trains(trained):
    assert all(weight.is_contiguous() for weight in trained("erm").model.parameters())


def test_mixed_precision_keeps_the_head_and_the_guides_in_fp32(tree):
    run = pyvil.train(tree, "vil+ptg", **TINY, refine_steps=2, precision="bf16")
    assert {w.dtype for w in [*run.model.parameters(), *run.guide.parameters()]} == {torch.float32}
    assert run.embed(pyvil.load_data(tree)["art"]).dtype == torch.float32
    assert run.predictions.metrics()["accuracy"] > 0.8


@needs_cuda
@pytest.mark.parametrize("chain", ["vil+ptg", "coral+ptg-lite", "selfreg", "fish"])
def test_auto_trains_on_cuda_and_the_run_predicts_alike_on_the_cpu(tree, tmp_path, chain):
    run = pyvil.train(tree, chain, "sketch", out=tmp_path, **TINY, augment="standard")
    assert all(weight.is_cuda for weight in [*run.model.parameters(), *run.guide.parameters()])
    on_cpu = pyvil.load(tmp_path, device="cpu").predict(pyvil.load_data(tree)["sketch"])
    torch.testing.assert_close(on_cpu.probs, run.predictions["sketch"].probs, atol=1e-2, rtol=0)


@needs_cuda
@pytest.mark.parametrize("chain", ["erm", "vil", "ptg", "ptg-lite"])
def test_a_step_never_waits_for_the_gpu(tree, chain, monkeypatch):
    method = pyvil.training.config.parse_chain(chain)[-1]
    step = method.step

    def strict(self, batch, progress):
        torch.cuda.set_sync_debug_mode("error" if progress > 0.5 else "default")
        try:
            return step(self, batch, progress)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(method, "step", strict)
    assert pyvil.train(tree, chain, **TINY).history["loss"].notna().all()

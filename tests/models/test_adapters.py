"""Low-rank adapters: their maths against PEFT, their posterior, and a run that has them."""

import copy

import numpy as np
import onnx
import onnxruntime
import pyro
import pytest
import timm
import torch
from helpers import tiny_committee
from pyro.infer import SVI, Trace_ELBO
from pyro.infer.autoguide import AutoNormal

import pyvil
from pyvil.consortium import messages
from pyvil.data.cache import cache_sizes
from pyvil.models import Backbone, Classifier, ScaleMixturePrior, load_backbone, make_bayesian
from pyvil.models.backbones.adapters import is_adapter
from pyvil.models.backbones.backbone import probe_pixels
from pyvil.models.backbones.committee import Committee
from pyvil.models.backbones.tuning import Tuning
from pyvil.models.bayesian import weight_names

pytestmark = pytest.mark.filterwarnings("ignore::pyvil.PyvilWarning")
SIZE, RANK = 16, 2


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    backbone = tiny_committee(tmp_path_factory.mktemp("networks"))
    return {
        "backbone": backbone,
        "image_size": SIZE,
        "finetune": "adapters",
        "adapter_share": 0.5,
        "adapter_rank": RANK,
    }


@pytest.fixture(scope="module")
def run(tree, options, tmp_path_factory):
    return pyvil.train(tree, "vil", "sketch", steps=6, out=tmp_path_factory.mktemp("r"), **options)


def adapted(backbone):
    backbone.eval().add_adapters(probe_pixels(SIZE), RANK, 0.5)
    backbone.tune(Tuning("adapters"))
    return backbone


def adapters_of(run):
    return {name: x for name, x in run.guide.median().items() if is_adapter(name)}


@pytest.mark.parametrize("kind", ["transformer", "convnext", "convolutions", "timm"])
def test_they_compute_and_learn_what_peft_does(options, kind):
    peft = pytest.importorskip("peft")
    if kind == "convolutions":
        sizes = {"depths": (1, 1, 1, 1), "dims": (4, 4, 8, 8), "patch_size": 1, "num_classes": 0}
        ours = Backbone(timm.create_model("convnext_atto", **sizes), {"kind": "timm"})
    elif kind == "timm":
        sizes = {"embed_dim": 6, "depth": 4, "patch_size": 4, "img_size": SIZE, "num_classes": 0}
        ours = Backbone(timm.create_model("vit_tiny_patch16_224", **sizes), {"kind": "timm"})
    else:
        ours = load_backbone(options["backbone"].split(",")[kind == "convnext"], SIZE)
    theirs, pixels = copy.deepcopy(ours.eval()), torch.rand(3, 3, SIZE, SIZE)
    torch.testing.assert_close(adapted(ours)(pixels), theirs(pixels))  # They start at nothing.

    paths = {layer: path for path, layer in ours.body.named_modules()}
    adapters = {paths[layer]: adapter for layer, adapter in ours._adapted_layers()}
    config = peft.LoraConfig(r=RANK, lora_alpha=RANK, target_modules=list(adapters))
    peft.inject_adapter_in_model(config, theirs.body)
    pairs = []
    for path, adapter in adapters.items():
        layer = theirs.body.get_submodule(path)
        down, up = layer.lora_A["default"].weight, layer.lora_B["default"].weight
        torch.nn.init.normal_(adapter.weight)
        down.data, up.data = adapter.down.view_as(down), adapter.weight.data.view_as(up)
        pairs.append((adapter.weight, up))
    direction = torch.randn_like(ours(pixels))
    found, wanted = ours(pixels), theirs(pixels)
    torch.testing.assert_close(found, wanted)
    ((found + wanted) * direction).sum().backward()
    for own, up in pairs:
        torch.testing.assert_close(own.grad, up.grad.view_as(own), atol=1e-6, rtol=1e-3)
    assert {w for w in ours.parameters() if w.requires_grad} == {own for own, _ in pairs}
    assert ours.is_cut and any(own.grad.any() for own, _ in pairs)
    for same in (ours.tail(ours.trunk(pixels)), ours.merged()(pixels)):
        torch.testing.assert_close(same, wanted)


def test_a_stock_autoguide_trains_them(options):
    backbone, pixels = (
        adapted(load_backbone(options["backbone"], SIZE)),
        torch.rand(6, 3, SIZE, SIZE),
    )
    model = Classifier(backbone, backbone(pixels).shape[1], 2, feature_dim=0, bayesian=())
    sites = make_bayesian(model, ScaleMixturePrior(), filter(is_adapter, weight_names(model)))
    guide, labels = AutoNormal(model, init_scale=0.001), torch.arange(6) % 2
    svi = SVI(model, guide, pyro.optim.Adam({"lr": 0.05}), Trace_ELBO())
    losses = [svi.step(pixels, labels) for _ in range(40)]
    assert np.mean(losses[-10:]) < np.mean(losses[:10])
    assert guide.median().keys() == sites.keys() and len(sites) > 8


def test_a_run_trains_them_alone_under_vils_prior_and_terms(run, options):
    posterior, pretrained = run.posterior(), load_backbone(options["backbone"], SIZE).state_dict()
    assert adapters_of(run).keys() < set(posterior.summary().index)
    assert {type(posterior.priors[n]).__name__ for n in adapters_of(run)} == {"ScaleMixture"}
    assert all(x.any() for x in adapters_of(run).values())
    kept = run.model.backbone.state_dict()
    assert all(torch.equal(weight, kept[name]) for name, weight in pretrained.items())
    terms = ["classifier_invariance", "features_invariance", "backbone_kl"]
    assert (run.history[terms] > 0).all(axis=None)


@pytest.mark.parametrize("term", ["psi_share", "phi_share", "views"])
def test_each_term_and_the_views_reach_them(run, tree, options, term):
    without = pyvil.train(tree, "vil", "sketch", steps=6, **options, **{term: 0})
    gaps = [(x - adapters_of(run)[name]).abs().max() for name, x in adapters_of(without).items()]
    assert max(gaps) > 1e-4


def test_the_forecast_is_the_frozen_backbones(run, tree, options):
    frozen = pyvil.train(tree, "vil", "sketch", backbone=options["backbone"], image_size=SIZE)
    assert run.forecast.coverage and run.forecast == frozen.forecast


def test_a_prediction_passes_the_trunk_once_and_is_the_same_from_a_folder(
    run, tree, monkeypatch, empty_cache
):
    passed, trunk, loaded = [], Committee.trunk, pyvil.load(run.path)
    monkeypatch.setattr(Committee, "read", None)
    monkeypatch.setattr(Committee, "trunk", lambda own, x: passed.append(len(x)) or trunk(own, x))
    prediction = loaded.predict(pyvil.load_data(tree)["sketch"])
    assert len([size for size in passed if size > 1]) == 1  # The other is a probe.
    torch.testing.assert_close(prediction.probs, run.predictions["sketch"].probs)


def test_the_cache_keeps_to_its_bound_and_changes_no_result(run, tree, options, empty_cache):
    bounded = pyvil.train(tree, "vil", "sketch", steps=6, cache_gb=5e-5, **options)
    assert 0 < cache_sizes()["last_stage"] < 5.2e4
    torch.testing.assert_close(bounded.predictions.probs, run.predictions.probs, atol=0, rtol=0)


@pytest.mark.parametrize("method", ["ptg", "ptg-lite"])
def test_ptg_aggregates_them_and_keeps_vils_terms(run, tree, method):
    refined = pyvil.refine(run, tree, method, steps=2)
    assert (refined.history["classifier_invariance"].tail(2) > 0).all()
    site = next(iter(adapters_of(run)))
    own = torch.stack([guide.median()[site] for guide in refined.domain_guides.values()])
    merged = (refined.guide.median() | refined.model.state_dict())[site]
    # The step on all domains moves their mean by about one step of Adam, and Lite drops some.
    step = 1.5 * run.config["lr"] * run.config["adapter_lr_factor"] * refined.config["alpha"]
    is_mean, is_dropped = (merged - own.mean(0)).abs() < step, merged.abs() < step
    assert own.std(0).max() > 0 and (is_mean if method == "ptg" else is_mean | is_dropped).all()


def test_the_export_holds_the_backbone_once_and_answers_as_predict_does(run, tree, tmp_path):
    path, pixels = pyvil.export(run, tmp_path / "m.onnx"), torch.randint(256, (3, SIZE, SIZE, 3))
    given = {"pixels": np.float32(pixels.permute(0, 3, 1, 2) / 255)}
    probs = onnxruntime.InferenceSession(path).run(None, given)[0]
    np.testing.assert_allclose(probs, run.predict(np.uint8(pixels)).probs, atol=1e-4)
    shapes = [tuple(weight.dims) for weight in onnx.load(path).graph.initializer]
    assert shapes.count((24, 8)) + shapes.count((8, 24)) == 2 * 4  # Each block's two MLP layers.
    assert pyvil.explain(run, tree / "sketch" / "dots", similar=0).maps[0].isfinite().all()


def test_a_federation_sends_adapters_and_no_pretrained_weight(tree, options, tmp_path, monkeypatch):
    sent, pack = set(), messages.pack

    def watched(facts, **groups):
        sent.update(name for name in groups.get("shared", ()) if "backbone" in name)
        return pack(facts, **groups)

    monkeypatch.setattr(messages, "pack", watched)
    settings = {name: options[name] for name in ("backbone", "image_size", "finetune")}
    sites = [tree / "art", tree / "photo"]
    run = pyvil.federate(sites, tmp_path, rounds=2, flower=False, **settings)
    assert sent and all(".adapters." in n or n.endswith((".mean", ".std")) for n in sent), sent
    assert all(x.any() for x in adapters_of(run).values()) and len(run.domain_guides) == 2
    assert len(pyvil.adapt(run, tree / "sketch").predict(tree / "print")) == 30


def test_a_backbone_without_linear_layers_is_refused(tree):
    convolutions = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.Conv2d(4, 4, 3))
    with pytest.raises(pyvil.PyvilError, match="Set finetune to last"):
        pyvil.train(tree, backbone=convolutions, image_size=SIZE, finetune="adapters")

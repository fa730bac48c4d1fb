"""Several backbones as one: their features, their model of sites, and a run that has them."""

import numpy as np
import pytest
import torch
import transformers
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

import pyvil
from pyvil.models import load_backbone
from pyvil.models.backbones.attribution import attribute
from pyvil.models.backbones.backbone import probe_pixels
from pyvil.models.sites import SiteModel, Summary

pytestmark = pytest.mark.filterwarnings("ignore::pyvil.PyvilWarning")
SIZE = 16


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """A transformer and a CNN, which normalise their pixels differently."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 3, "num_attention_heads": 2, "patch_size": 4}
    vit = transformers.ViTModel(
        transformers.ViTConfig(image_size=SIZE, intermediate_size=8, **sizes)
    )
    stages = {"hidden_sizes": [6, 10], "depths": [1, 1], "embedding_size": 4, "layer_type": "basic"}
    cnn = transformers.ResNetModel(transformers.ResNetConfig(**stages))
    first, second = tmp_path_factory.mktemp("vit"), tmp_path_factory.mktemp("cnn")
    vit.save_pretrained(first)
    transformers.ViTImageProcessor().save_pretrained(first)
    cnn.save_pretrained(second)
    return first, second


@pytest.fixture(scope="module")
def options(folders):
    return {"backbone": "{}:2,{}:1".format(*folders), "image_size": SIZE}


@torch.no_grad()
def test_its_features_are_those_of_each_network_at_each_depth(folders, options):
    committee, pixels = load_backbone(options["backbone"], SIZE), torch.rand(2, 3, SIZE, SIZE)
    vit, cnn = (load_backbone(str(folder), SIZE) for folder in folders)
    tokens = vit.body((pixels - 0.5) / 0.5, output_hidden_states=True).hidden_states[2]
    places = cnn.body((pixels - cnn.mean) / cnn.std, output_hidden_states=True).hidden_states[1]
    wanted = [vit(pixels), tokens.mean(1), cnn(pixels), places.mean((2, 3))]
    torch.testing.assert_close(committee(pixels), torch.cat(wanted, 1))
    assert committee.members == (8, 8, 10, 6)


@pytest.mark.parametrize(
    ("name", "cause"),
    [("{0},", "once"), ("{0},{0}", "once"), ("{0}:3", "2 stages"), ("{0},/none", "/none")],
)
def test_a_wrong_committee_is_refused_with_the_cause(folders, name, cause):
    with pytest.raises(ValueError, match=cause):
        load_backbone(name.format(*folders), SIZE)


def test_its_discriminant_is_the_mean_of_its_members():
    y = torch.arange(300) % 3
    x = torch.randn(300, 7) @ torch.randn(7, 7) + torch.randn(3, 7)[y]
    model = SiteModel.fit(Summary.of("a", x, y, 3), members=[3, 4])
    weight, bias = model.discriminant(torch.zeros(7, 7))
    each = [LinearDiscriminantAnalysis().fit(p, y).decision_function(p) for p in x.split([3, 4], 1)]
    wanted = torch.from_numpy(np.mean(each, 0)).float().log_softmax(1)
    torch.testing.assert_close((x @ weight.T + bias).log_softmax(1), wanted, atol=0.02, rtol=0.02)


def test_an_earlier_stage_shows_in_the_map_where_it_saw_the_evidence(folders, options):
    committee = load_backbone(options["backbone"], SIZE)
    pixels = torch.randint(256, (1, 3, SIZE, SIZE), dtype=torch.uint8)
    direction = torch.cat([torch.zeros(26), torch.randn(6)])[None]
    found = attribute(committee, probe_pixels(SIZE))(pixels, direction)
    cnn = committee.networks[1]
    places = cnn.body((pixels / 255 - cnn.mean) / cnn.std, output_hidden_states=True)
    wanted = torch.einsum("nchw,nc->nhw", places.hidden_states[1], direction[:, 26:]) / 16
    torch.testing.assert_close(found, wanted)


def test_a_run_is_stored_refined_adapted_explained_and_exported(options, tree, tmp_path):
    import onnxruntime

    data = pyvil.load_data(tree)
    run = pyvil.train(data, holdout="sketch", steps=2, out=tmp_path / "run", **options)
    site = data["sketch"]
    refined = pyvil.refine(run, data, steps=1, refine_scope="last", out=tmp_path / "refined")
    local = pyvil.adapt(pyvil.load(run.path), site.with_labels(""), out=tmp_path / "local")
    for each in (refined, local):
        again = pyvil.load(each.path)
        assert again.predictor.sources.model.members == (8, 8, 10, 6)
        torch.testing.assert_close(again.predict(site).probs, each.predict(site).probs)
    assert pyvil.explain(local, site.select([0]), similar=0).maps.std() > 0

    pyvil.export(local, tmp_path / "run.onnx")
    pixels = torch.randint(256, (3, SIZE, SIZE, 3), dtype=torch.uint8).numpy()
    session = onnxruntime.InferenceSession(tmp_path / "run.onnx")
    (entry,) = session.get_inputs()
    probs = session.run(None, {entry.name: pixels.transpose(0, 3, 1, 2) / np.float32(255)})[0]
    np.testing.assert_allclose(probs, local.predict(pixels).probs, atol=1e-4)


def test_summaries_combine_to_the_pooled_run_and_not_with_other_depths(folders, options, tree):
    data = pyvil.load_data(tree)
    *sources, site = data.domains
    summaries = [pyvil.summarize(data[name], **options) for name in sources]
    assert str(folders[0].parent) not in summaries[0].header.settings["backbone"]
    combined = pyvil.combine(*summaries, backbone=options["backbone"])
    pooled = pyvil.train(data, "discriminant", site, **options)
    probs = [run.predict(data[site]).probs for run in (combined, pooled)]
    torch.testing.assert_close(*probs, atol=1e-3, rtol=0)
    other = pyvil.summarize(data[site], backbone="{}:1,{}:1".format(*folders), image_size=SIZE)
    with pytest.raises(pyvil.PyvilError, match="different backbones"):
        pyvil.combine(summaries[0], other)


@torch.no_grad()
def test_folding_the_whitening_changes_neither_the_logits_nor_the_network():
    model = pyvil.models.Classifier(None, 6, 3, linear=True, whiten=True, bayesian=())
    model.whiten.matrix.normal_()
    model.features.weight.normal_()
    network, x = model.at({}), torch.randn(5, 6)
    wanted, folded = network(x), network.folded()
    assert len(folded.represent) == 1
    torch.testing.assert_close([folded(x), network(x)], [wanted, wanted])

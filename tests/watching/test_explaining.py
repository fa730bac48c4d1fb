"""Heat maps against what is known of them, and the page that shows them."""

import copy
import re

import numpy as np
import pytest
import torch
from helpers import TINY, feature_data
from PIL import Image
from torch import nn

import pyvil
from pyvil.models import load_backbone
from pyvil.models.backbones.attribution import Attribution
from pyvil.models.backbones.backbone import Backbone, probe_pixels
from pyvil.models.backbones.dinov2 import Dinov2

pytestmark = pytest.mark.filterwarnings("ignore::pyvil.PyvilWarning")
SIZES = {"hidden_size": 16, "image_size": 32, "layer_norm_eps": 1e-6, "mlp_ratio": 2}
SIZES |= {"num_attention_heads": 2, "num_hidden_layers": 3, "patch_size": 8}


class Local(nn.Sequential):
    """Each feature is the mean over 8 × 8 places, none of which sees another."""

    def __init__(self):
        super().__init__(nn.Conv2d(3, 24, 4, 4), nn.ReLU())


@pytest.fixture(scope="module")
def stamped():
    """Noise with a red or a blue stamp in one place, which gives the class away."""
    rng, labels = np.random.default_rng(0), np.arange(120) % 2
    pixels, places = (
        rng.integers(90, 160, (120, 32, 32, 3), np.uint8),
        rng.integers(8, size=(120, 2)),
    )
    for image, label, (row, column) in zip(pixels, labels, 4 * places):
        image[row : row + 4, column : column + 4] = [255 * label, 0, 255 * (1 - label)]
    data = pyvil.load_data(pixels, labels=labels, domains=np.repeat(list("abc"), 40))
    torch.manual_seed(0)
    run = pyvil.train(data, holdout="c", backbone=Local(), image_size=32, finetune="none", views=0)
    return run, data, places[80:]


@pytest.mark.parametrize("adapted", [False, True])
def test_the_map_finds_a_stamp_and_adds_up_to_the_evidence(stamped, adapted):
    run, data, places = stamped
    run = pyvil.adapt(run, data["c"].with_labels("")) if adapted else run
    found = pyvil.explain(run, data["c"], similar=0)
    assert (found.maps.flatten(1).argmax(1).numpy() == places @ [8, 1]).mean() >= 0.9
    assert 0 < found.spread.norm() < found.maps.norm()

    # The log-odds are the evidence, over how unusual the image is, plus a constant and the prior.
    site, outputs = run.model.site_effect, run.infer(data["c"], draws=0)
    odds = (outputs.log_probs[:, 1] - outputs.log_probs[:, 0]) - (site.bias[1] - site.bias[0])
    evidence = pyvil.explain(run, data["c"], target="1", similar=0).maps.sum((1, 2))
    rest = (evidence * run.calibration.temperature - odds) * site.distance(outputs.embedding)[:, 0]
    assert rest.std() < 0.01 * odds.std()


def test_the_map_changes_with_random_weights(stamped):
    run, data, _ = stamped
    other = copy.deepcopy(run)
    other.guide.gaussian().loc["features.weight"].detach().normal_()
    maps = [pyvil.explain(r, data["c"], target="1", similar=0).maps.flatten() for r in (run, other)]
    assert abs(np.corrcoef(*maps)[0, 1]) < 0.7


def test_patch_tokens_decompose_exactly_and_the_class_token_is_traced():
    backbone = Backbone(Dinov2(SIZES), {"kind": "dinov2", "pooling": "token+mean"}).eval()
    pixels, slope = torch.randint(255, (1, 3, 32, 32), dtype=torch.uint8), torch.randn(16)
    directions = torch.stack([torch.cat([0 * slope, slope]), torch.cat([slope, 0 * slope])])
    patches, traced = Attribution(backbone, probe_pixels(32)).maps(pixels, directions)
    tokens = backbone.body((pixels / 255 - backbone.mean) / backbone.std)[0, 1:]
    torch.testing.assert_close(patches, (tokens @ slope / 16).view(4, 4))
    assert traced.std() > 0


@pytest.mark.parametrize(
    ("name", "size", "side"),
    [
        ("resnet18", 64, 2),
        ("vit_tiny_patch16_224", 64, 4),
        ("swin_tiny_patch4_window7_224", 224, 7),
    ],
)
def test_other_families_get_a_map(name, size, side):
    import timm

    sized = {} if name == "resnet18" else {"img_size": size}
    backbone = load_backbone(timm.create_model(name, num_classes=0, **sized), size).eval()
    pixels = torch.randint(255, (1, 3, size, size), dtype=torch.uint8)
    direction = torch.randn_like(backbone(pixels))
    found = Attribution(backbone, probe_pixels(size)).maps(pixels, direction)
    assert found.shape == (1, side, side) and found.std() > 0


def test_a_network_without_places_is_explained_by_its_pixels(tree):
    body = nn.Sequential(nn.Flatten(), nn.Linear(768, 8))
    run = pyvil.train(tree, "erm", **TINY | {"backbone": body, "steps": 2})
    found = pyvil.explain(run, tree / "art" / "bars" / "0.png", similar=0)
    assert found.maps.shape == (1, 16, 16) and found.maps.std() > 0 and not found.spread.any()


def test_the_page_shows_similar_source_images_and_keeps_names_as_text(
    trained, tree, cli, tmp_path, browser
):
    run, files = trained("vil+ptg"), [tmp_path / "<img src=x>.png", tmp_path / "broken.png"]
    Image.open(tree / "sketch" / "dots" / "0.png").save(files[0])
    files[1].write_text("no image")
    before = run.predictor.learner.digest()
    found = pyvil.explain(run, [files[0], tree / "art" / "bars" / "0.png"])
    assert list(found.neighbours["label"]) == ["dots"] * 4 + ["bars"] * 4
    assert "sketch" not in set(found.neighbours["domain"]) and found.spread.any()
    assert found.neighbours["similarity"].max() < 0.99999  # An image is not like itself.
    assert run.predictor.learner.digest() == before
    for plot in (pyvil.plots.heat_map, pyvil.plots.heat_spread, pyvil.plots.similar_images):
        plot(found, 1).figure.canvas.draw()

    assert cli("explain", run.path, *files, "--out", tmp_path / "why.html").status == 1
    page = browser.new_context(offline=True).new_page()
    page.goto((tmp_path / "why.html").as_uri())
    assert page.inner_text("h2") == "<img src=x>.png: dots" and "broken.png" in page.content()
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 7


def test_what_cannot_be_explained_is_refused(trained, tree):
    with pytest.raises(pyvil.PyvilError, match="feature vectors"):
        pyvil.explain(pyvil.train(feature_data(), "erm", steps=2), tree / "art")
    with pytest.raises(pyvil.PyvilError, match="Did you mean 'bars'"):
        pyvil.explain(trained("erm"), tree / "art", target="bar")
    with pytest.raises(pyvil.PyvilError, match="limit of 200"):
        pyvil.explain(trained("erm"), [tree, tree])


def test_inference_mode_changes_no_map(trained, tree):
    run, file = trained("vil"), tree / "art" / "bars" / "0.png"
    with torch.inference_mode():
        inside = (
            pyvil.explain(run, file, similar=0),
            pyvil.explain(pyvil.load(run.path), file, similar=0),
        )
    for each in inside:
        torch.testing.assert_close(each.maps, pyvil.explain(run, file, similar=0).maps)


def test_the_page_shows_a_flag_and_tells_files_of_one_name_apart(trained, tree, tmp_path):
    run = pyvil.calibrate(trained("erm"), tree / "sketch", positive="bars", sensitivity=0.5)
    why = pyvil.explain(
        run, [tree / "art" / name / "0.png" for name in ("bars", "dots")], similar=0
    )
    page = pyvil.report(why, tmp_path / "why.html").read_text()
    assert "<h2>bars/0.png" in page and "<h2>dots/0.png" in page and tree.name not in page
    said = re.findall("It is (not )?flagged for bars", page)
    assert [not word for word in said] == why.prediction.flagged.tolist()

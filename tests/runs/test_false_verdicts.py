"""Inputs on which a verdict, a promise or a forecast could be false under default settings."""

import io

import numpy as np
import openpyxl
import pandas as pd
import pyro.distributions as dist
import pytest
import torch
from helpers import ROOT, TINY, shared, write_tree
from PIL import Image
from release import store_v2
from scipy.ndimage import gaussian_filter

import pyvil

pytestmark = pytest.mark.filterwarnings("ignore::pyvil.PyvilWarning")
CENTRES = np.random.default_rng(0).normal(size=(4, 40)) * 0.4


def table(labels, seed, offsets=0, spread=1, **columns):
    noise = np.random.default_rng(seed).normal(size=(len(labels), 40))
    x = np.float32(CENTRES[labels] + offsets + spread * noise)
    return pd.DataFrame({"v": list(x), "label": [f"c{label}" for label in labels], **columns})


def even(count, classes=3):
    return np.arange(count) % classes


def sources(**columns):
    return table(even(600), 1, domain=np.repeat(list("pqr"), 200), **columns)


@pytest.fixture(scope="module")
def run():
    ids = [f"{4100 + 7 * (row // 10):07d}" for row in range(600)]
    return pyvil.train(sources(group=ids), "discriminant")


def scene(rng):
    """Blobs at several scales, as a photograph has."""
    layers = [size * gaussian_filter(rng.normal(size=(120, 160)), size) for size in (2, 5, 12)]
    return np.uint8((128 + 60 * sum(layers)).clip(0, 255))


def as_jpeg(image, quality):
    image.save(content := io.BytesIO(), "jpeg", quality=quality)
    return Image.open(content).convert("RGB")


ALTERATIONS = {
    "smaller": lambda image: as_jpeg(image.resize((image.width // 2, image.height // 2)), 85),
    "stretched": lambda image: image.resize((200, 200)),
    "compressed": lambda image: as_jpeg(image, 40),
    "trimmed": lambda image: image.crop((3, 1, image.width - 2, image.height - 3)),
}


@pytest.fixture(scope="module")
def photographs():
    rng = np.random.default_rng(0)
    images = [Image.fromarray(scene(rng)).convert("RGB") for _ in range(72)]
    data = pyvil.load_data(images[:48], labels=even(48, 2), domains=even(48))
    return images, pyvil.train(data, "erm", **TINY | {"steps": 2})


@pytest.mark.parametrize("alter", ALTERATIONS.values(), ids=ALTERATIONS)
def test_copies_of_source_images_are_never_scored_and_count_once(photographs, alter):
    images, run = photographs
    with pytest.raises(pyvil.PyvilError, match="trained on 48 of the site's 48"):
        pyvil.check(run, (list(map(alter, images[:48])), even(48, 2)))
    twice = [*images[48:], *map(alter, images[48:])]
    assert pyvil.check(run, (twice, even(48, 2))).labels == 24


def test_copies_of_real_images_are_known_and_distinct_ones_are_not():
    data = pyvil.load_data(shared("pacs-sample")).sample(25)
    images = [example.content() for example in data.examples]
    copies = [alter(image) for alter in ALTERATIONS.values() for image in images]
    originals = pyvil.data.load_inputs(images + copies).originals()
    assert (originals[:100] == np.arange(100)).all()
    assert (originals[100:] == np.tile(np.arange(100), 4)).mean() >= 0.99


def test_pictures_that_only_look_alike_still_count():
    rng = np.random.default_rng(0)
    bays = np.indices((120, 160))[1] // 8 % 5 == 0
    spaces = [np.uint8(60 + 90 * bays + scene(rng) / 8) for _ in range(60)]
    blanks = [np.full((120, 160), grey, np.uint8) for grey in range(5)]
    originals = pyvil.data.load_inputs(list(map(Image.fromarray, spaces + blanks))).originals()
    assert (originals == np.arange(65)).all()


@pytest.mark.parametrize("jitter", [0, 5])
def test_the_frames_of_a_fixed_camera_are_no_copies(jitter):
    rng, (y, x) = np.random.default_rng(0), np.indices((128, 128))

    def frame():
        a, b, c, d, e, f = rng.integers(-jitter, jitter + 1, 6)
        box = (abs(x - 60 - a) < 40 + b) & (abs(y - 60 - c) < 32 + d)
        hole = np.hypot(x - 45 - e, y - 55 - f) < 15
        return np.uint8((30 + 120 * box - 70 * hole + rng.normal(0, 4, x.shape)).clip(0, 255))

    originals = pyvil.data.load_inputs([Image.fromarray(frame()) for _ in range(150)]).originals()
    assert (originals == np.arange(150)).mean() > 0.97


@pytest.mark.parametrize("share", [1, 0.3])
def test_the_sources_of_a_combined_run_are_never_scored_under_another_name(share):
    p, q = table(even(300), 1, domain="p"), table(even(300), 2, 0.6, domain="q")
    run, new = pyvil.combine(pyvil.summarize(p), pyvil.summarize(q)), table(even(90), 3, 0.3)
    pooled = pd.concat([p, q]).sample(frac=share, random_state=0)
    assert len(run.score(pd.concat([pooled, new]).assign(domain="z"))) == 90
    again = pd.concat([table(even(300), 4), table(even(300), 5, 0.6)])
    assert pyvil.check(run, again).labels == 600


def test_summaries_without_a_filter_still_know_their_pooled_images():
    data = store_v2.data()[["a", "b"]]
    with pytest.raises(pyvil.PyvilError, match="trained on 120"):
        pyvil.check(ROOT / "tests/stored/v3/combined", pyvil.Data(data.table.assign(domain="z")))


def test_patients_whose_cells_were_merged_count_once(trained, tmp_path):
    files = sorted(write_tree(tmp_path, domains=["new"], count=20, seed=5).rglob("*.png"))
    rows = pd.DataFrame({"group": "", "path": files, "label": [f.parent.name for f in files]})
    rows.loc[::20, "group"] = ["w", "x", "y"]
    rows.to_excel(tmp_path / "site.xlsx", index=False)
    book = openpyxl.load_workbook(tmp_path / "site.xlsx")
    for top in (2, 22, 42):
        book.active.merge_cells(f"A{top}:A{top + 19}")
    book.save(tmp_path / "site.xlsx")
    assert "from 3 patients" in pyvil.check(trained("erm"), tmp_path / "site.xlsx").reasons[0]
    rows.to_csv(tmp_path / "site.csv", index=False)  # As that workbook is saved as CSV.
    with pytest.raises(pyvil.PyvilError, match="cells were merged"):
        pyvil.check(trained("erm"), tmp_path / "site.csv")


def test_labels_without_a_patient_beside_those_with_one_are_no_independent_evidence(run):
    site = table(even(300), 2, spread=0.3, group=["x", "x", "y", "y"] + [""] * 296)
    verdict = pyvil.check(run, site)
    assert verdict.verdict == "unproven" and "296 labels name no patient" in str(verdict)


@pytest.mark.parametrize(
    "saved",
    [
        int,
        float,
        " {} ".format,
        "'{}".format,
        "{:0>12}".format,
        '="{}"'.format,
        lambda n: f"{int(n):,}",
    ],
)
def test_an_id_is_known_as_a_spreadsheet_leaves_it(run, saved):
    ids = [saved(f"{4100 + 7 * (row // 2):07d}") for row in range(120)]
    with pytest.raises(pyvil.PyvilError, match="trained on 120 of the site's 120"):
        pyvil.check(run, table(even(120), 2, group=ids))


@pytest.mark.parametrize(
    "form", ["7.{:02}E+11", "7,{:02}e+11", "7340000000000{:02}000", "7340{:02}000000.0"]
)
def test_an_id_that_has_lost_digits_is_refused(run, form):
    with pytest.raises(pyvil.PyvilError, match="lost digits"):
        pyvil.check(run, table(even(60), 2, group=[form.format(row) for row in range(60)]))


def test_ids_that_may_be_each_sites_own_still_leave_the_forecast_honest():
    who, quirks = np.tile(np.arange(24), 30), 2 * np.random.default_rng(0).normal(size=(24, 40))
    ids, domains = [f"P{n + 1:02}" for n in who], np.repeat(list("pqr"), 240)
    run = pyvil.train(table(who % 3, 1, quirks[who], group=ids, domain=domains), "discriminant")
    assert max(run.forecast.accuracies.values()) < 0.7


def test_leaving_a_source_out_leaves_its_patients_out():
    rng, who = np.random.default_rng(0), np.tile(np.arange(24), 30)
    ids, domains = [f"MRN{5_000_000 + 37 * n}" for n in who], np.repeat(list("pqr"), 240)
    data = table(who % 3, 1, 2 * rng.normal(size=(24, 40))[who], group=ids, domain=domains)
    run, new = (
        pyvil.train(data, "discriminant"),
        table(even(900), 2, 2 * rng.normal(size=(900, 40))),
    )
    low, _, high = run.forecast.interval
    assert (
        low < run.score(new).metrics()["accuracy"] < high
        and max(run.forecast.accuracies.values()) < 0.7
    )
    with pytest.raises(pyvil.PyvilError, match="all their patients"):
        pyvil.train(data, "erm", steps=2, temperature="domains")


@pytest.mark.parametrize("command", [pyvil.calibrate, pyvil.adapt])
def test_sets_are_promised_only_where_a_class_that_the_run_lacks_is_rare_enough(run, command):
    common = command(run, table(even(400, 4), 2)).calibration
    assert (common.guarantee, common.coverage) == ("none", None)
    labels = np.where(np.arange(2000) % 25, even(2000), 3)
    rare = command(run, table(labels[:500], 3))
    assert rare.calibration.coverage == 0.9
    assert rare.score(table(labels, 4)).metrics()["set_coverage"] > 0.87


@pytest.mark.parametrize("names", [[f"f{n}" for n in range(8)], list("stuvwxyz")])
def test_metadata_is_a_feature_only_if_the_user_says_so(names):
    rows = sources()
    rows = pd.DataFrame(np.stack(rows.pop("v"))[:, :8], columns=names).join(rows)
    rows = rows.assign(
        age=np.arange(600) % 70,
        is_male=1,
        AccessionNumber=5,
        **{"lactate": 2.5} if "f0" in names else {},
    )
    plain = pyvil.train(rows, "discriminant")
    assert plain.predictor.reading.columns == tuple(names)
    assert len(plain.predict(rows.assign(age=np.nan))) == 600
    told = pyvil.train(rows, "discriminant", feature_columns=[*names, "age"])
    assert told.predictor.reading.columns[-1] == "age"
    assert not torch.equal(told.predict(rows).probs, told.predict(rows.assign(age=1)).probs)


@pytest.mark.parametrize("method", ["erm", "coral", "erm+laplace"])
def test_probabilities_carry_a_rare_class_s_rate_under_any_method(method):
    def rare(count, seed, **columns):
        return table((np.arange(count) % 20 == 0).astype(int), seed, spread=2.5, **columns)

    run = pyvil.train(rare(1500, 1, domain=even(1500)), method, steps=100, temperature="validation")
    assert 0.035 < run.predict(np.stack(rare(1000, 2)["v"])).probs[:, 1].mean() < 0.07


def test_ranks_come_from_log_odds():
    log_odds = 40 + torch.arange(100) / 10
    log_probs = torch.stack([0 * log_odds, log_odds], 1).log_softmax(1)
    images = pd.DataFrame(
        {"path": "", "label": np.repeat(["a", "b"], 50), "domain": "", "role": ""}
    )
    prediction = pyvil.Prediction(log_probs, torch.zeros(100), ["a", "b"], images)
    metrics = prediction.metrics()
    assert [row["auroc"] for row in metrics["classes"].values()] == [1, 1]
    assert (
        metrics["error_auroc"]
        == pyvil.analysis.Comparison.of(*[prediction] * 2).auroc["first"]
        == 1
    )
    assert "AUROC 1.00" in pyvil.plots.roc(prediction).get_legend().texts[0].get_text()


def test_a_number_of_images_is_for_the_whole_site(run):
    site = table(even(300), 2, domain=np.repeat(["y", "z"], 150))
    calibrated = pyvil.calibrate(run, site, images=40)
    assert (calibrated.calibration.images, len(calibrated.score(site))) == (40, 260)
    assert pyvil.calibrate(run, site[::-1], images=40).calibration == calibrated.calibration


def test_a_loaded_run_leaves_its_sources_out_under_its_own_prior(tmp_path):
    fresh = pyvil.train(sources(), prior=dist.Laplace(0.0, 0.002), steps=10, out=tmp_path)
    first, second = (pyvil.calibrate(each, sources(), on="domains") for each in (fresh, tmp_path))
    assert first.calibration == second.calibration


def test_continuing_ones_own_svi_has_both_invariance_terms():
    model = pyvil.models.Classifier(None, in_features=40, num_classes=3, feature_dim=16)
    guide = pyvil.guides.MeanFieldGuide.from_model(model, torch.zeros(1, 40))
    own = pyvil.from_pyro(model, guide, classes=["c0", "c1", "c2"], data=sources())
    terms = pyvil.refine(own, sources(), "continue", steps=3).history.filter(like="invariance")
    assert terms.shape[1] == 2 and (terms > 0).all(axis=None)


def test_familiar_images_are_not_novel_under_a_bayesian_backbone(trained, tmp_path):
    more = write_tree(tmp_path, domains=["art", "photo", "print"], seed=3)
    at_mean, drawn = (trained("erm+ptg").predict(more, draws=n).novelty for n in (0, None))
    assert torch.equal(at_mean, drawn) and drawn.median() < 0.75

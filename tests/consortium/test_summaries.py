"""`summarize` and `combine`: what they must equal, must not hold, and refuse."""

import itertools
import json
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
import torch
from helpers import feature_data, flags, write_dicom, write_tree
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

import pyvil

pytestmark = pytest.mark.filterwarnings("ignore::pyvil.PyvilWarning")
SMALL = {"backbone": "small-cnn", "image_size": 16}
SOURCES = ("art", "photo", "print")


@pytest.fixture(scope="module")
def files(tree, tmp_path_factory):
    root = tmp_path_factory.mktemp("summaries")
    return [
        pyvil.summarize(tree / name, **SMALL).save(root / f"{name}.safetensors") for name in SOURCES
    ]


@pytest.fixture(scope="module")
def combined(files, tmp_path_factory):
    return pyvil.combine(*files, out=tmp_path_factory.mktemp("combined"))


def test_combining_equals_pooling_in_any_order_and_any_steps(tree, files, combined, tmp_path, cli):
    pooled = pyvil.train(tree, "discriminant", "sketch", **SMALL)
    expected = pooled.predict(tree / "sketch").probs
    assert cli("combine", files[2], files[0], "--out", tmp_path / "two").status == 0
    assert cli("combine", files[1], tmp_path / "two", "--out", tmp_path / "three").status == 0
    two_pooled = pyvil.train(pyvil.load_data(tree)[["art", "print"]], "discriminant", **SMALL)
    runs = [combined, pyvil.combine(files[::-1]), pyvil.load(tmp_path / "three")]
    for run in [*runs, pyvil.combine(two_pooled, files[1])]:
        torch.testing.assert_close(run.predict(tree / "sketch").probs, expected, atol=1e-4, rtol=0)
        assert list(run.domain_guides) == list(SOURCES)


def test_a_run_grows_by_a_class_that_some_sites_lack():
    data = feature_data(120, classes=4)
    is_new = (data.table["label"] == "3").to_numpy()
    old, new = data.select(~is_new), data.select(is_new)["b"]
    run = pyvil.combine(*(pyvil.summarize(old[name]) for name in "abc"))
    grown = pyvil.combine(run, pyvil.summarize(new))
    pooled = pyvil.train(pyvil.Data(pd.concat([old[list("abc")].table, new.table])), "discriminant")
    found, expected = (each.predict(data["d"]) for each in (grown, pooled))
    torch.testing.assert_close(found.probs, expected.probs, atol=1e-4, rtol=0)
    assert grown.classes == list("0123") and found.metrics()["classes"]["3"]["sensitivity"] > 0.7


def test_where_sites_are_alike_it_is_a_calibrated_linear_discriminant_with_a_true_forecast():
    rng, labels = np.random.default_rng(0), np.arange(1500) % 3
    sites = {
        name: (1.3 * np.eye(3, 10)[labels] + rng.normal(size=(1500, 10)), labels) for name in "abcd"
    }
    data = pyvil.load_data(sites)
    run = pyvil.combine(*(pyvil.summarize(data[name]) for name in "abc"))
    oracle = LinearDiscriminantAnalysis().fit(*map(np.concatenate, zip(*map(sites.get, "abc"))))
    found = run.predict(data["d"])
    assert np.abs(found.probs.numpy() - oracle.predict_proba(sites["d"][0])).mean() < 0.04
    assert run.forecast.accuracies["a"] == pytest.approx(found.metrics()["accuracy"], abs=0.04)


def test_each_sites_guide_suits_that_site_best():
    data = feature_data(600, width=4, seed=3)
    run = pyvil.combine(*(pyvil.summarize(data[name]) for name in "abc"))
    model = run.predictor.learner.at_site(None).model
    for name in "abc":
        x = torch.tensor(np.stack([example.content() for example in data[name].examples]))
        y = torch.tensor(data[name].codes("label", run.classes))
        losses = {
            site: torch.nn.functional.cross_entropy(model.at(guide.median())(x), y)
            for site, guide in run.domain_guides.items()
        }
        assert min(losses, key=losses.get) == name


def test_the_combined_run_is_an_ordinary_one(combined, tree, tmp_path):
    import onnxruntime

    run = pyvil.load(combined.path)
    adapted = pyvil.adapt(run, pyvil.load_data(tree)["sketch"].with_labels(""))
    assert pyvil.adapt(adapted, tree / "sketch").predict(tree / "art").novelty is not None
    assert pyvil.calibrate(run, tree / "sketch").predict(tree / "art").referred.shape == (30,)
    assert "in the summaries of" in str(pyvil.check(run, tree / "sketch"))
    assert "It has no novelty score" in pyvil.report(run, tmp_path / "card.html").read_text()
    assert len(run.posterior().summary()) and run.forecast.coverage == 0.8
    image = pyvil.load_data(tree)["sketch"].select([0])
    pixels = np.float32(image.examples[0].content()).transpose(2, 0, 1)[None] / 255
    session = onnxruntime.InferenceSession(pyvil.export(run, tmp_path / "model.onnx"))
    np.testing.assert_allclose(
        session.run(None, {"pixels": pixels})[0], run.predict(image).probs, atol=1e-4
    )


def test_the_summarised_images_are_never_scored(combined, tree, tmp_path, cli):
    assert list(combined.evaluate(tree)["domains"]) == ["sketch"]
    renamed = shutil.copytree(tree / "art", tmp_path / "elsewhere")
    assert "was trained on 30 of the site's 30" in cli("check", combined.path, renamed).err
    for name in ("bars", "dots", "rows"):
        (renamed / name / "0.png").unlink()
    assert "nothing to score" in cli("evaluate", combined.path, renamed).err
    fresh = write_tree(tmp_path / "later", domains=["again"], seed=1) / "again"
    assert pyvil.check(combined, fresh).labels == 30
    pooled = pyvil.train(tree, "discriminant", "sketch", **SMALL)
    assert list(pooled.evaluate(tree)["domains"]) == ["sketch"]
    assert pooled.evaluate()["domains"]["art"]["role"] == "source"


def test_a_summary_names_no_file_or_patient_and_does_not_grow_with_them(tmp_path, cli):
    sizes = []
    for count in (6, 24):
        root = write_tree(tmp_path / f"secret{count}", domains=["ward"], count=count)
        paths = sorted(root.rglob("*.png"))
        rows = [(p, p.parent.name, f"Person{n % 5}", "Smith") for n, p in enumerate(paths)]
        pd.DataFrame(rows, columns=["path", "label", "group", "name"]).to_csv(root / "oslo.csv")
        result = cli(
            "summarize", root / "oslo.csv", "--out", root / "s.safetensors", *flags(**SMALL)
        )
        assert "oslo" in result.out and f"bars    {count:2}" in result.out
        content = (root / "s.safetensors").read_bytes()
        assert not any(word in content for word in (b"secret", b".png", b"Person", b"Smith"))
        sizes.append(len(content))
    assert sizes[0] == sizes[1]


@pytest.mark.parametrize("kind", ["few images", "copies", "mostly one", "few patients"])
def test_a_class_that_is_nearly_one_image_is_refused(kind):
    table = feature_data()["a"].table
    rare, rest = table[table["label"] == "2"], table[table["label"] != "2"]
    rare = {
        "few images": rare[:4],
        "copies": rare.iloc[[0, 1] * 9],
        "mostly one": rare.iloc[[*range(9), *[0] * 40]],
    }.get(kind, rare.assign(group="p"))
    data = pyvil.Data(pd.concat([rest, rare]))
    with pytest.raises(pyvil.PyvilError, match="'2' at a"):
        pyvil.summarize(data)
    assert list(pyvil.summarize(data, skip_small_classes=True).counts) == ["0", "1"]


def test_deep_images_need_one_agreed_mapping(tmp_path):
    rng = np.random.default_rng(0)
    for site, label, index in itertools.product("ab", "xy", range(5)):
        write_dicom(
            tmp_path / site / label / f"{index}.dcm", rng.integers(900, size=(16, 16), dtype="u2")
        )
    with pytest.raises(pyvil.PyvilError, match="Agree on one"):
        pyvil.summarize(tmp_path / "a", **SMALL)
    a, b = (
        pyvil.summarize(tmp_path / s, intensity=f"0:{n}", **SMALL) for s, n in zip("ab", (900, 999))
    )
    with pytest.raises(pyvil.PyvilError, match="different readings"):
        pyvil.combine(a, b)


def test_summaries_that_do_not_belong_together_are_named(tree, files, combined, tmp_path, cli):
    def other(name, **options):
        return pyvil.summarize(tree / name, **SMALL | options)

    def renamed(name):
        summary = other("sketch")
        return replace(
            summary, header=summary.header.model_copy(update={"classes": [name, "dots", "rows"]})
        )

    cases = [
        (other("sketch", seed=1), "different backbones"),
        (other("sketch", image_size=24), "different image sizes"),
        (renamed("Bars"), "differ only in case"),
        (renamed("barss"), "look like one"),
        (other("art"), "the same images"),
        (other("art", site="elsewhere"), "the same images"),
        (other("sketch", site="art"), "both have 'bars' at the site art"),
    ]
    for (summary, cause), first in itertools.product(cases, (files[0], combined.path)):
        result = cli(
            "combine", first, summary.save(tmp_path / "odd.safetensors"), "--out", tmp_path / "run"
        )
        assert (result.status, cause in result.err, "odd.safetensors" in result.err) == (
            2,
            True,
            True,
        )
    assert not (tmp_path / "run").exists()


def test_a_damaged_summary_is_named(files, tmp_path, cli):
    content, bad = files[0].read_bytes(), tmp_path / "bad.safetensors"
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])["__metadata__"]

    def changed(name, change):
        tensors = safetensors.numpy.load(content)
        return safetensors.numpy.save(tensors | {name: change(tensors[name])}, header)

    for spoilt, cause in [
        (b"", "no file of"),
        (b"\x80\x04cos\nsystem\n.", "no file of"),
        (content[:-100], "cannot use"),
        (changed("means", lambda x: x * np.nan), "not finite"),
        (changed("means", lambda x: x + 1), "has changed"),
        (changed("means", lambda x: x[:, :2].copy()), "do not fit"),
        (changed("counts", lambda x: -x), "counts"),
        (changed("scatter", lambda x: -x), "not that of any images"),
        (content.replace(b'_version\\": 1', b'_version\\": 7'), "format 7"),
    ]:
        bad.write_bytes(spoilt)
        result = cli("combine", files[1], bad, "--out", tmp_path / "run")
        assert (result.status, cause in result.err, bad.name in result.err) == (2, True, True)
    with bad.open("wb") as file:
        file.truncate(2**33)
    assert "over the limit" in cli("combine", bad, "--out", tmp_path / "run").err


def test_a_fine_tuned_run_cannot_grow(trained, files):
    with pytest.raises(pyvil.PyvilError, match="changed its features"):
        pyvil.combine(trained("erm"), files[0])


def test_renamed_classes_make_another_run_and_a_prefix_another_class(tmp_path):
    def summaries(*names):
        data = feature_data(classes=2)
        labels = [dict(zip("01", pair)) for pair in names]
        parts = [data[site] for site in "ab"]
        return [
            pyvil.summarize(part.with_labels(part.table["label"].map(own)))
            for part, own in zip(parts, labels)
        ]

    pyvil.combine(*summaries("xy", "xy"), out=tmp_path)
    with pytest.raises(pyvil.PyvilError, match="other data"):
        pyvil.combine(*summaries("xz", "xz"), out=tmp_path)
    assert len(pyvil.combine(*summaries(["myelocyte", "z"], ["promyelocyte", "z"])).classes) == 3
    alike = summaries(["hypodense", "z"], ["hyperdense", "z"])
    assert len(pyvil.combine(*alike, distinct_classes=True).classes) == 3


@pytest.mark.parametrize(
    "names", [("oedema", "edema"), ("1", "01"), ("grade 2", "grade-02"), ("été", "ete")]
)
def test_other_spellings_of_a_class_are_refused(names):
    data = feature_data(30, classes=2)
    parts = [
        pyvil.summarize(
            data[site].with_labels(data[site].table["label"].map({"0": "z", "1": name}))
        )
        for site, name in zip("ab", names)
    ]
    with pytest.raises(pyvil.PyvilError, match="look like one"):
        pyvil.combine(*parts)


@pytest.mark.parametrize("other", [{"views": 1}, {"precision": "bf16"}])
def test_sites_that_summarised_in_other_ways_are_named(tree, other):
    usual = {"backbone": "small-cnn", "image_size": 16, "views": 0, "precision": "fp32"}
    parts = pyvil.summarize(tree / "art", **usual), pyvil.summarize(tree / "photo", **usual | other)
    with pytest.warns(pyvil.PyvilWarning, match=f"differ in `{next(iter(other))}`"):
        pyvil.combine(*parts)

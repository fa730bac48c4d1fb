"""The labelling page in a real browser, and what `adapt` and `check` make of the file it saves."""

import json
import re
import shutil

import numpy as np
import pandas as pd
import pytest
from helpers import TINY, feature_data, picture, write_tree

import pyvil

pytestmark = pytest.mark.filterwarnings("ignore::pyvil.PyvilWarning")
CLASSES = ("=1+1", "<img src=x onerror=alert(1)>", 'né, "b"')


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """A run, and a site of 90 unlabelled images. The number in a name gives the class away."""
    root, rng = tmp_path_factory.mktemp("lab"), np.random.default_rng(1)
    sources = write_tree(root / "sources", domains="abc", classes=CLASSES)
    pyvil.train(sources, "erm", out=root / "run", **TINY)
    (root / "site").mkdir()
    for index in range(90):
        picture(index % 3, 3, rng).save(root / "site" / f"=<b>&_{index}.png")
    pyvil.suggest(root / "run", root / "site", images=10, random=40, out=root / "page.html")
    return root


def truth(name):
    return CLASSES[int(name.removesuffix(".png").rpartition("_")[2]) % 3]


@pytest.fixture
def open_page(lab, browser):
    def opened(**options):
        page = browser.new_context(offline=True, **options).new_page()
        page.on("pageerror", faults.append)
        page.on("dialog", faults.append)
        page.goto((lab / "page.html").as_uri())
        return page

    faults = []
    yield opened
    assert faults == []


@pytest.fixture(scope="module")
def saved(lab, browser):
    """The file of someone who used only the keyboard, slipped once, and reloaded halfway."""
    page, order = browser.new_context(offline=True).new_page(), pyvil.load(lab / "run").classes
    page.goto((lab / "page.html").as_uri())
    for step in range(50):
        if step == 25:
            page.reload()
            assert page.inner_text("#count") == "25 of 50 answered"
        right = order.index(truth(page.inner_text("#caption")))
        if step == 30:
            page.keyboard.press(str((right + 1) % 3 + 1))
            page.keyboard.press("u")
        page.keyboard.press("0" if step == 0 else str(right + 1))
    with page.expect_download() as download:
        page.keyboard.press("Enter")
    download.value.save_as(lab / "inbox" / "labels.csv")
    return lab / "inbox" / "labels.csv"


def test_one_round_of_labels_adapts_and_proves_on_another_machine(
    lab, saved, cli, tmp_path, empty_cache
):
    (images := tmp_path / "elsewhere").mkdir()
    for number, file in enumerate(sorted((lab / "site").iterdir())):
        shutil.copy(file, images / f"renamed{number}.png")
    result = cli("adapt", lab / "run", images, saved, "--out", tmp_path / "local")
    assert result.status == 0, result.err
    adaptation = pyvil.load(tmp_path / "local").adaptation
    assert (adaptation.labels, adaptation.picked, adaptation.withheld) == (10, 10, 39)
    result = cli("check", tmp_path / "local", images, saved, "--min-accuracy", "0.6", "--json")
    verdict = json.loads(result.out)
    assert (verdict["verdict"], verdict["labels"]) == ("ready", 39)
    assert any("1 of the random sample's 40 images" in line for line in verdict["reasons"])
    assert "another run" not in result.err


def test_a_class_that_is_a_digit_has_that_key(browser, tmp_path):
    sources = write_tree(tmp_path / "sources", domains="ab", classes=("0", "1", "other"), count=4)
    run = pyvil.train(sources / "a", "erm", **TINY | {"steps": 2})
    pyvil.suggest(run, list(sources.glob("b/*/*")), images=4, out=tmp_path / "page.html")
    page = browser.new_context(offline=True).new_page()
    page.goto((tmp_path / "page.html").as_uri())
    for key in "10ax":
        page.keyboard.press(key)
    with page.expect_download() as download:
        page.keyboard.press("s")
    table = pd.read_csv(download.value.path(), dtype=str, keep_default_na=False)
    assert list(table["label"]) == ["1", "0", "other", ""]


def test_the_saved_labels_are_those_given_and_stay_text(lab, saved):
    table = pd.read_csv(saved, keep_default_na=False, encoding="utf-8-sig")
    assert not table.map(lambda cell: cell.startswith("=")).any(axis=None)
    assert list(table["note"]) == ["can't tell"] + [""] * 49
    site = pyvil.load_site(lab / "site", saved, classes=CLASSES)
    labelled = site.table[site.labelled]
    assert len(labelled) == 49 and list(labelled["label"]) == list(map(truth, labelled["path"]))


def test_the_sample_never_shapes_the_adapted_run(lab, saved, tmp_path):
    table = pd.read_csv(saved, keep_default_na=False, encoding="utf-8-sig")
    table.loc[table["drawn"] == "random", "label"] = CLASSES[1]
    table.to_csv(tmp_path / "spoilt.csv", index=False)
    runs = [pyvil.adapt(lab / "run", lab / "site", f) for f in (saved, tmp_path / "spoilt.csv")]
    assert len({(run.predictor.learner.digest(), run.calibration.temperature) for run in runs}) == 1


def test_a_label_file_of_another_page_or_run_is_named(lab, saved, tree, trained, cli):
    assert "holds labels and no images" in cli("check", lab / "run", saved).err
    assert "a page of other images" in cli("check", lab / "run", tree / "art" / "bars", saved).err
    some = sorted((lab / "site").iterdir())[:45]
    assert "that the site lacks" in cli("check", lab / "run", *some, saved).err
    result = cli("check", trained("erm").path, lab / "site", saved)
    assert result.status == 2 and "a page of another run" in result.err
    sibling = pyvil.train(lab / "sources", "erm", seed=1, **TINY | {"steps": 2})
    with pytest.warns(pyvil.PyvilWarning, match="another run"):
        assert pyvil.check(sibling, lab / "site", saved).labels == 39


def test_the_page_holds_no_path_and_fits_a_phone(lab, open_page):
    assert lab.name not in (lab / "page.html").read_text()
    page = open_page(viewport={"width": 360, "height": 740}, has_touch=True, is_mobile=True)
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert page.locator("#image").bounding_box()["width"] > 300
    assert page.locator(".example").count() == 12
    button = page.locator("#answers button", has_text=CLASSES[1])
    assert button.bounding_box()["y"] < 700
    button.tap()
    page.locator("#back").tap()
    assert button.get_attribute("aria-pressed") == "true"


def test_the_page_is_the_same_whatever_the_model_guesses(lab, tmp_path):
    """Two runs with one backbone and unlike heads draw one sample."""
    settings, contents = TINY | {"finetune": "none"}, []
    for steps in (1, 30):
        run = pyvil.train(lab / "sources", "erm", **settings | {"steps": steps})
        pyvil.suggest(run, lab / "site", images=3, random=5, out=tmp_path / "page.html")
        contents.append((tmp_path / "page.html").read_text().split("</main>")[1].split("<!--")[0])
    assert contents[0] == contents[1]


@pytest.mark.parametrize("patients", [2, 7, 120])
def test_the_sample_shares_no_patient_with_the_picks(patients):
    data = feature_data(120)
    run = pyvil.train(data, "erm", "d", steps=5)
    site = pyvil.Data(
        data["d"].table.assign(label="", group=[f"p{n % patients}" for n in range(120)])
    )
    table = pyvil.suggest(run, site, images=10, random=30)
    picked, random = (table[table["drawn"] == kind] for kind in ("picked", "random"))
    assert (len(picked), len(random)) == (10, 30)
    assert not set(picked["group"]) & set(random["group"])


def test_patients_travel_with_the_labels_and_the_page_names_none(lab, tmp_path, browser):
    paths = [
        shutil.copy(p, tmp_path / f"MRN{n % 6}_{n}.png")
        for n, p in enumerate((lab / "site").iterdir())
    ]
    site = pd.DataFrame({"path": paths, "group": [f"MRN{n % 6}" for n in range(90)]})
    table = pyvil.suggest(lab / "run", site, images=0, random=20, out=tmp_path / "page.html")
    assert table["group"].nunique() == 6 and "MRN" not in re.sub(
        'base64,[^"]+', "", (tmp_path / "page.html").read_text()
    )
    page = browser.new_page()
    page.goto((tmp_path / "page.html").as_uri())
    page.keyboard.type("1" * 20)
    with page.expect_download() as download:
        page.keyboard.press("s")
    download.value.save_as(tmp_path / "labels.csv")
    assert "from 6 patients" in str(pyvil.check(lab / "run", *paths, tmp_path / "labels.csv"))


def test_a_second_round_asks_for_no_image_again(lab, saved):
    first = pyvil.load_site(lab / "site", saved, classes=CLASSES)
    again = pyvil.suggest(pyvil.adapt(lab / "run", lab / "site", saved), lab / "site", images=20)
    assert not set(again["path"]) & set(first.table["path"][first.labelled])

"""The labelling page in a real browser, and what `adapt` and `check` make of the file it saves."""

import base64
import io
import json
import re
import shutil

import numpy as np
import pandas as pd
import pytest
from helpers import TINY, feature_data, picture, write_tree
from PIL import Image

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


PHONE = {"viewport": {"width": 360, "height": 640}, "has_touch": True, "is_mobile": True}


def truth(name):
    return CLASSES[int(name.removesuffix(".png").rpartition("_")[2]) % 3]


def pixels(uri):
    return np.asarray(
        Image.open(io.BytesIO(base64.b64decode(uri.partition(",")[2]))).convert("RGB")
    )


def visit(browser, file, **options):
    """Time stands still on the page, until :func:`look` lets it pass."""
    page = browser.new_context(offline=True, **options).new_page()
    page.add_init_script(
        "setTimeout = (f, _, x) => { window.due = () => f(x) }; clearTimeout = () => { due = null }"
    )
    page.goto(file.as_uri())
    return page


def look(page):
    page.wait_for_function("() => (due?.(), isSeen)")


def answer(page, keys):
    for key in keys:
        look(page)
        page.keyboard.press(key)


def save(page, folder):
    with page.expect_download() as download:
        page.keyboard.press("s")
    download.value.save_as(file := folder / download.value.suggested_filename)
    return file


def count(page):
    return int(page.inner_text("#count").split()[0])


@pytest.fixture
def open_page(lab, browser):
    def opened(file=lab / "page.html", **options):
        pages.append(page := visit(browser, file, **options))
        page.on("pageerror", faults.append)
        page.on("dialog", faults.append)
        return page

    faults, pages = [], []
    yield opened
    for page in pages:
        page.context.close()
    assert faults == []


@pytest.fixture(scope="module")
def saved(lab, browser):
    """The file of someone who used only the keyboard, slipped once, and reloaded halfway."""
    page, order = visit(browser, lab / "page.html"), pyvil.load(lab / "run").classes
    names = {Image.open(file).tobytes(): file.name for file in (lab / "site").iterdir()}
    for step in range(50):
        if step == 25:
            page.reload()
            assert page.inner_text("#count") == "25 of 50 answered"
        right = order.index(truth(names[pixels(page.get_attribute("#image", "src")).tobytes()]))
        if step == 30:
            answer(page, [str((right + 1) % 3 + 1), "u"])
        answer(page, "0" if step == 0 else str(right + 1))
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
    answer(page := visit(browser, tmp_path / "page.html"), "10ax")
    table = pd.read_csv(save(page, tmp_path), dtype=str, keep_default_na=False)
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
    page = open_page(**PHONE)
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert page.locator("#viewer").bounding_box()["width"] > 300
    assert page.locator(".example").count() == 12
    button = page.locator("#answers button", has_text=CLASSES[1])
    assert button.bounding_box()["y"] < 600
    look(page)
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
    answer(page := visit(browser, tmp_path / "page.html"), "1" * 20)
    assert "from 6 patients" in str(pyvil.check(lab / "run", *paths, save(page, tmp_path)))


def test_a_second_round_asks_for_no_image_again(lab, saved):
    first = pyvil.load_site(lab / "site", saved, classes=CLASSES)
    again = pyvil.suggest(pyvil.adapt(lab / "run", lab / "site", saved), lab / "site", images=20)
    assert not set(again["path"]) & set(first.table["path"][first.labelled])


def test_a_second_round_remembers_what_nobody_could_tell(lab, open_page, tmp_path):
    pyvil.suggest(lab / "run", lab / "site", images=4, out=tmp_path / "page.html")
    answer(page := open_page(tmp_path / "page.html"), "00")
    first = pyvil.suggest(lab / "run", lab / "site", images=4)["path"]
    again = pyvil.suggest(lab / "run", lab / "site", file := save(page, tmp_path), images=4)["path"]
    assert len(again) == 4 and set(first[:2]).isdisjoint(again)
    pyvil.adapt(lab / "run", lab / "site", file, out=tmp_path / "local")
    rest = pyvil.suggest(tmp_path / "local", lab / "site", images=90)["path"]
    assert len(rest) == 88 and set(first[:2]).isdisjoint(rest)


def test_each_image_that_is_seen_gets_one_answer(open_page):
    page = open_page(has_touch=True)
    button = page.locator("#answers button").first
    for count_after, slip in enumerate(
        [
            lambda: button.dblclick(force=True),
            lambda: [button.tap(force=True) for _ in range(2)],
            lambda: page.keyboard.type("12"),
            lambda: [button.click(), look(page), *map(page.keyboard.press, ["Space", "Enter"])],
            lambda: [page.keyboard.down("1"), look(page), page.keyboard.down("1")],
        ],
        1,
    ):
        look(page)
        slip()
        assert count(page) == count_after


def test_the_page_says_what_is_unsaved_and_shows_no_name(open_page, tmp_path):
    answer(page := open_page(), "12")
    assert page.inner_text("#saved").startswith("2 unsaved")
    assert save(page, tmp_path).name in page.inner_text("#saved")
    answer(page, ["ArrowLeft", "3"])
    page.reload()
    assert page.inner_text("#saved").startswith("1 unsaved")
    page.click("#review")
    assert "png" not in page.inner_text("body")


def test_two_people_split_a_page_and_a_conflict_says_where(lab, open_page, tmp_path):
    first, second = open_page(), open_page()
    answer(first, "123")
    second.click("#review")
    second.locator("#tiles button").nth(25).click()
    answer(second, "12")
    files = [save(page, tmp_path) for page in (first, second)]
    assert pyvil.load_site(lab / "site", *files, classes=CLASSES).labelled.sum() == 5
    second.click("#review")
    second.select_option("#filter", "null")
    assert second.locator("#tiles button").count() == 48
    second.locator("#tiles button").nth(1).click()
    answer(second, "11")
    with pytest.raises(pyvil.PyvilError, match=r"two labels.*\n.*two labels") as refusal:
        pyvil.load_site(lab / "site", files[0], save(second, tmp_path), classes=CLASSES)
    assert all(f"{file} line {n}" in str(refusal.value) for file in files for n in (3, 4))


@pytest.fixture(scope="module")
def forty(tmp_path_factory):
    """A page of 40 classes, and of long 12-bit images."""
    root, rng = tmp_path_factory.mktemp("forty"), np.random.default_rng(0)
    for name in (f"sources/{d}/class {c}/{n}" for d in "ab" for c in range(40) for n in range(2)):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 4096, (16, 16), "u2")).save(root / f"{name}.png")
    (root / "site").mkdir()
    for index in range(5):
        strip = rng.integers(0, 4096, (10, 10), "u2").repeat(10, 0).repeat(500, 1)
        Image.fromarray(strip).save(root / "site" / f"{index}.png")
    run = pyvil.train(root / "sources", "erm", **TINY | {"steps": 1})
    pyvil.suggest(run, root / "site", images=5, out=root / "page.html")
    return root / "page.html"


def test_deep_and_long_images_are_shown_whole_in_the_networks_greys(forty, open_page):
    page = open_page(forty)
    shown = pixels(page.get_attribute("#image", "src"))
    assert shown.shape[:2] == (100, 5000)
    for each in (shown, pixels(page.get_attribute(".example img", "src"))):
        assert 90 < each.mean() < 150 and each.std() > 50


@pytest.mark.parametrize("size", [(360, 640), (640, 360)])
def test_the_image_stays_in_view_among_forty_classes(forty, open_page, size):
    page = open_page(forty, **PHONE | {"viewport": dict(zip(["width", "height"], size))})
    before = page.locator("#viewer").bounding_box()
    look(page)
    page.get_by_role("button", name="class 39", exact=True).tap()
    assert count(page) == 1 and page.locator("#viewer").bounding_box() == before
    for name in ("#viewer", "#save"):
        box = page.locator(name).bounding_box()
        assert box["y"] + box["height"] <= size[1] and box["x"] + box["width"] <= size[0]
    assert before["height"] > 200


def test_a_pinch_zooms_a_drag_moves_and_the_next_image_is_whole(forty, open_page):
    look(page := open_page(forty, **PHONE))
    image, device = page.locator("#image"), page.context.new_cdp_session(page)
    whole = image.bounding_box()

    def swipe(start, end):
        for kind, places in [("touchStart", start), ("touchMove", end), ("touchEnd", [])]:
            points = [{"x": x, "y": 150} for x in places]
            device.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
        return image.bounding_box()

    zoomed = swipe([160, 200], [100, 260])
    assert zoomed["width"] == pytest.approx(4 * whole["width"], abs=1)
    assert swipe([200], [120])["x"] == pytest.approx(zoomed["x"] - 80, abs=1)
    page.keyboard.type("z" * 6)
    assert image.bounding_box()["width"] > 5000
    answer(page, "1")
    look(page)
    assert image.bounding_box() == whole


def test_keys_go_by_position_unless_they_are_latin(forty, open_page):
    page = open_page(forty)
    # Russian, Greek, and the French keys in the places of 1 and Q.
    keys = [("ф", "KeyA", 9), ("β", "KeyB", 10), ("&", "Digit1", 0), ("a", "KeyQ", 9)]
    for key, code, number in keys:
        look(page)
        page.dispatch_event("body", "keydown", {"key": key, "code": code})
        assert page.inner_text("#last").endswith(f"class {number}")
    page.dispatch_event("body", "keydown", {"key": "г", "code": "KeyU"})
    assert count(page) == 3


def test_each_finding_is_asked_in_turn_and_can_stay_unknown(lab, browser, tmp_path):
    files = sorted((lab / "site").iterdir())
    kinds = np.array([CLASSES.index(truth(file.name)) for file in files])
    table = pd.DataFrame({"path": files, "domain": "a", "road": kinds > 0, "<b>": kinds > 1})
    options = TINY | {"finetune": "none", "steps": 2, "validations": 1}
    panel = pyvil.train(table[:50], "erm", findings=["road", "<b>"], **options)
    pyvil.suggest(panel, files[50:], images=3, data=table[:50], out=tmp_path / "page.html")
    page = visit(browser, tmp_path / "page.html")
    answer(page, "2")
    assert page.inner_text("h1") == "Does it show <b>?" and "Image 1 of 3" in page.inner_text(
        "#caption"
    )
    answer(page, "11022")
    saved = save(page, tmp_path)
    assert pd.read_csv(saved).fillna("")[["road", "<b>"]].sum(axis=1).tolist() == [
        "yesno",
        "no",
        "yesyes",
    ]
    with pytest.warns(pyvil.PyvilWarning) as said:
        local = pyvil.adapt(panel, files[50:], saved)
    assert [run.adaptation.picked for run in local.questions.values()] == [3, 2]
    assert not any("another run" in str(each.message) for each in said)


def test_a_bag_is_one_sheet_with_one_answer(lab, browser, tmp_path):
    rng = np.random.default_rng(0)
    for site, scan, place in np.ndindex(2, 8, 3):
        (folder := tmp_path / "ab"[site] / f"scan{scan}").mkdir(parents=True, exist_ok=True)
        image = picture(scan % 2, site, rng) if place else Image.new("RGB", (16, 16))
        image.save(folder / f"{place}.png")
    files = sorted(tmp_path.glob("a/*/*"))
    table = pd.DataFrame({"path": files, "domain": "a", "scan": [f.parent.name for f in files]})
    table["label"] = (["clear"] * 3 + ["ill"] * 3) * 4
    run = pyvil.train(table, "erm", bags="scan", **TINY | {"finetune": "none", "steps": 2})
    pyvil.suggest(run, tmp_path / "b", images=4, data=table, out=tmp_path / "page.html")
    page = visit(browser, tmp_path / "page.html")
    assert len(pixels(page.get_attribute("#image", "src"))) == 2 * 16
    answer(page, "1212")
    local = pyvil.adapt(run, tmp_path / "b", save(page, tmp_path))
    assert (local.adaptation.images, local.adaptation.picked) == (8, 4)

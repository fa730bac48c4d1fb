"""Files as labelling tools, spreadsheets, benchmarks, phones and scanners leave them."""

import csv
import datetime
import json
import shutil
import sys
import zipfile
import zlib

import numpy as np
import openpyxl
import pandas as pd
import pytest
import tifffile
import xlwt
from helpers import CLASSES, write_tree
from PIL import Image

import pyvil
from pyvil.data import Reading, load_site
from pyvil.files import write_output

#: The label of each image. Nobody has labelled the last.
TRUTH = {"a/0.png": "bars", "a/1.png": "dots", "b/scan (Tromsø) 2.png": "dots", "b/3.png": ""}


@pytest.fixture
def site(tree, tmp_path):
    for index, name in enumerate(TRUTH):
        (path := tmp_path / "site" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(tree / "sketch" / "bars" / f"{index}.png", path)
    return tmp_path / "site"


def labels_of(data):
    return {"/".join(row.path.split("/")[-2:]): row.label for row in data.rows}


def uploaded(name):
    stored = name[2:].replace(" ", "_").replace("(", "").replace(")", "").replace("ø", "%C3%B8")
    return f"/data/upload/3/1a2b3c4d-{stored}"


def served(name):
    return f"/data/local-files/?d=srv/{name.replace(' ', '%20')}"


def in_a_bucket(name):
    return f"https://example.org/bucket/{name.replace(' ', '%20')}?signature=a.b"


def annotation(*choices, was_cancelled=False):
    result = {"from_name": "kind", "type": "choices", "value": {"choices": list(choices)}}
    return {"result": [result] if choices else [], "was_cancelled": was_cancelled}


def label_studio(folder, form, address):
    """Each image has two annotators, and a third who skipped it."""
    if form == "full.json":
        rows = [
            {
                "data": {"image": address(name)},
                "annotations": [annotation("rows", was_cancelled=True)]
                + [annotation(label)] * 2 * bool(label),
                "predictions": [annotation("rows")],
            }
            for name, label in TRUTH.items()
        ]
    else:
        rows = [
            {"annotation_id": 1, "annotator": 1, "image": address(name), "lead_time": 2.5}
            | ({"kind": answer} if answer else {})
            for name, label in TRUTH.items()
            for answer in ("", label, label)
        ]
    (file := folder / "downloads" / form).parent.mkdir()
    if form.endswith(".json"):
        file.write_text(json.dumps(rows))
    else:
        pd.DataFrame(rows).to_csv(file, sep="\t" if form.endswith("tsv") else ",", index=False)
    return file


@pytest.mark.parametrize("address", [uploaded, served, in_a_bucket])
@pytest.mark.parametrize("form", ["full.json", "min.json", "export.csv", "export.tsv"])
def test_label_studios_exports_are_read_given_the_images_folder(site, tmp_path, form, address):
    export = label_studio(tmp_path, form, address)
    assert labels_of(load_site(export, image_folder=site)) == TRUTH
    assert labels_of(load_site(site, export, classes=CLASSES)) == TRUTH
    with pytest.warns(pyvil.PyvilWarning, match="1 images of .* have no label"):
        assert len(pyvil.load_data(export, image_folder=site)) == 3
    with pytest.raises(pyvil.PyvilError, match=r"missing file.*image_folder"):
        load_site(export)


def test_an_export_that_went_through_a_spreadsheet_is_still_one(site, tmp_path):
    export = label_studio(tmp_path, "export.tsv", served)
    header, rows = export.read_text().split("\n", 1)
    export.write_text(f"Round 2\n\n{header.upper()}\n{rows}", "utf-16")
    assert labels_of(load_site(export, image_folder=site)) == TRUTH


@pytest.mark.parametrize(
    ("annotations", "message"),
    [
        ([annotation("bars"), annotation("dots")], "two labels"),
        ([annotation("bars", "dots")], "several classes"),
        ([{"result": [{"type": "rectanglelabels", "value": {}}]}], "no label for a whole image"),
    ],
)
def test_an_export_without_one_answer_for_an_image_says_so(site, tmp_path, annotations, message):
    task = {"data": {"image": uploaded("a/0.png")}, "annotations": annotations}
    (export := tmp_path / "export.json").write_text(json.dumps([task]))
    with pytest.raises(pyvil.PyvilError, match=message):
        load_site(site, export, classes=CLASSES)


@pytest.mark.parametrize("name", ["other.json", "other.xml"])
def test_a_file_that_is_no_export_is_refused_by_name(site, tmp_path, name):
    (tmp_path / name).write_text("[1, 2]")
    with pytest.raises(pyvil.PyvilError, match=f"{name} as Label Studio's JSON or as 'CVAT"):
        load_site(site, tmp_path / name)


def test_a_namesake_in_another_folder_is_not_taken_for_a_missing_image(site):
    with pytest.raises(pyvil.PyvilError, match="missing file"):
        load_site(pd.DataFrame({"path": [served("b/0.png")]}), image_folder=site)
    moved = pd.DataFrame({"path": ["C:\\scans\\a\\0.png"], "label": ["bars"]})
    assert labels_of(load_site(moved, image_folder=site)) == {"a/0.png": "bars"}


def test_cvats_tags_are_labels(site, tmp_path):
    tags = {name: f'<tag label="{label}"/>' * bool(label) for name, label in TRUTH.items()}
    images = "".join(f'<image id="0" name="{name}">{tag}</image>' for name, tag in tags.items())
    (export := tmp_path / "annotations.xml").write_text(f"<annotations>{images}</annotations>")
    assert labels_of(load_site(export)) == TRUTH


@pytest.mark.parametrize("name", ["no_label", "Unlabeled"])
def test_a_folder_of_untagged_images_is_no_class(tmp_path, name):
    write_tree(tmp_path, "ab", ("bars", "dots", name), count=2)
    data = pyvil.load_data(tmp_path)
    assert (data.classes, len(data.left_out)) == (["bars", "dots"], 4)
    for classes in (None, data.classes):
        assert load_site(tmp_path / "a", classes=classes).labelled.tolist().count(False) == 2


def workbook(path, rows, hidden=None):
    book = openpyxl.Workbook()
    for row in hidden or []:
        book.active.append(row)
    book.active.sheet_state, sheet = "hidden", book.create_sheet("labels")
    for row in rows:
        sheet.append(row)
    book.active = 1
    book.save(path)
    return path


@pytest.mark.parametrize("suffix", [".xlsx", ".xls", ".ods"])
def test_workbooks_of_each_format_are_read(site, suffix):
    rows = [["path", "label", "group"], *([*pair, 7] for pair in TRUTH.items())]
    if suffix == ".xls":
        sheet = (book := xlwt.Workbook()).add_sheet("labels")
        for (row, column), value in np.ndenumerate(np.array(rows, object)):
            sheet.write(row + 1, column + 1, value)
        book.save(site / "labels.xls")
    else:
        pd.DataFrame(rows[1:], columns=rows[0]).to_excel(site / f"labels{suffix}", index=False)
    data = load_site(site / f"labels{suffix}")
    assert (labels_of(data), set(data.table["group"])) == (TRUTH, {"7"})
    (site / f"cut{suffix}").write_bytes((site / f"labels{suffix}").read_bytes()[:600])
    with pytest.raises(pyvil.PyvilError, match=f"as an {suffix} workbook"):
        load_site(site / f"cut{suffix}")


def test_a_hidden_sheet_is_not_read(site):
    old = [["path", "label", "group"], *([name, "rows", "P1"] for name in TRUTH)]
    file = workbook(site / "labels.xlsx", [["path", "label"], *TRUTH.items()], hidden=old)
    assert labels_of(load_site(file)) == TRUTH


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (['=LOWER("BARS")', "P1"], "label, in B2, a formula with no value"),
        (["bars", '="P"&1'], "group, in C2, a formula with no value"),
        ([datetime.date(2020, 1, 2), "P1"], "label, in B2, the date or time 2020-01-02"),
        (["bars", datetime.time(3, 4)], "group, in C2, the date or time 03:04"),
        (["bars", "#N/A"], "group, in C2, the error #N/A"),
    ],
)
def test_a_cell_that_a_spreadsheet_spoilt_is_named(site, cells, message):
    rows = [["path", "label", "group"], ["a/0.png", *cells]]
    with pytest.raises(pyvil.PyvilError, match=message):
        load_site(workbook(site / "labels.xlsx", rows))
    rows[0][1:] = "note", "day"
    assert len(load_site(workbook(site / "labels.xlsx", rows))) == 1


def test_a_formula_counts_once_it_is_worked_out_even_to_nothing(site):
    rows = [["path", "label"], ["a/0.png", "=A"], ["b/3.png", "=B"]]
    with (
        zipfile.ZipFile(workbook(site / "raw.xlsx", rows)) as raw,
        zipfile.ZipFile(site / "saved.xlsx", "w") as saved,
    ):
        for name in raw.namelist():
            text = raw.read(name).decode().replace(' fullCalcOnLoad="1"', "")
            text = text.replace("<v />", "<v></v>").replace("<v/>", "<v></v>")
            text = text.replace("><f>A</f><v>", ' t="str"><f>A</f><v>bars')
            saved.writestr(name, text.replace("><f>B</f>", ' t="str"><f>B</f>'))
    assert labels_of(load_site(site / "saved.xlsx")) == {"a/0.png": "bars", "b/3.png": ""}


def test_a_stray_cell_far_away_is_refused_before_room_is_made_for_it(site):
    book = openpyxl.Workbook()
    book.active["A1"], book.active["XFD1048576"] = "path", "x"
    book.save(site / "labels.xlsx")
    with pytest.raises(pyvil.PyvilError, match=r"XFD1048576.*over the limit"):
        load_site(site / "labels.xlsx")


def test_a_csv_file_keeps_the_traces_of_a_spreadsheet(site):
    (site / "labels.csv").write_text("path,label\na/0.png,02-Jan\n")
    with pytest.warns(pyvil.PyvilWarning, match="'02-Jan', which a spreadsheet makes"):
        load_site(site / "labels.csv")
    (site / "labels.csv").write_text("path,label\na/0.png,#N/A\n")
    with pytest.raises(pyvil.PyvilError, match="B2, the error #N/A"):
        load_site(site / "labels.csv")


@pytest.mark.parametrize("command", ["predict", "suggest"])
def test_excel_reads_the_csv_files_that_pyvil_writes(trained, site, tmp_path, cli, command):
    for _ in range(2):  # The second replaces the first.
        assert not cli(command, trained("erm").path, site, "--out", tmp_path / "out.csv").status
    content = (tmp_path / "out.csv").read_bytes()
    shown = content.decode("utf-8-sig" if content.startswith(b"\xef\xbb\xbf") else "cp1252")
    paths = {row["path"] for row in csv.DictReader(shown.splitlines())}
    assert paths == {str(site / name) for name in TRUTH}
    assert len(load_site(tmp_path / "out.csv")) == len(TRUTH)
    assert "Name it .csv" in cli(command, trained("erm").path, site, "--out", site / "a.xlsx").err


@pytest.mark.parametrize("form", ["csv", "features", "npz"])
def test_numbered_splits_get_one_message_and_two_ways_out(tree, tmp_path, form):
    table = pyvil.load_data(tree).table[["path", "label", "domain"]][:8].assign(split=[0, 1] * 4)
    source = table.drop(columns="path").assign(x=np.arange(8.0))
    if form == "csv":
        table.to_csv(source := tmp_path / "metadata.csv", index=False)
    elif form == "npz":
        arrays = {name: table[name].to_numpy(str) for name in ("label", "domain", "split")}
        np.savez(source := tmp_path / "features.npz", features=np.eye(8), **arrays)
    with pytest.raises(pyvil.PyvilError, match=r"'0'.*'1'.*split_values.*split_column") as refusal:
        pyvil.load_data(source)
    assert "\n" not in str(refusal.value)
    mapped = pyvil.load_data(source, split_values="0=train,1=val")
    assert mapped.table["split"].tolist() == ["train", "val"] * 4
    assert not pyvil.load_data(source, split_column="none").table["split"].any()
    assert len(load_site(source)) == 8


def test_wilds_in_distribution_splits_are_known(tree):
    table = pyvil.load_data(tree).table[["path", "label", "domain"]][:3]
    data = pyvil.load_data(table.assign(split=["train", "id_val", "ID-test"]))
    assert data.table["split"].tolist() == ["train", "val", "test"]


def test_images_that_no_split_list_names_are_counted(tree, tmp_path):
    (tmp_path / "art_train.txt").write_text("art/bars/0.png 1\n./art/dots/0.png 2\n")
    data = pyvil.load_data(tree, splits=tmp_path)
    assert sum(files.count for files in data.passed_over) == len(pyvil.load_data(tree)) - 2


@pytest.mark.parametrize("name", ["photo.HEIC", "photo.jpg", "photo"])
def test_a_phones_photo_is_read_upright_whatever_it_is_called(tmp_path, monkeypatch, name):
    heif = pytest.importorskip("pillow_heif")
    stored, exif = Image.new("RGB", (64, 32), "red"), Image.Exif()
    stored.paste("blue", (32, 0, 64, 32))
    exif[0x0112] = 6  # The stored left is the top.
    heif.from_bytes("RGB", stored.size, stored.tobytes()).save(tmp_path / name, exif=exif.tobytes())
    (picture,) = (np.asarray(each.content()) for each in load_site(tmp_path).examples)
    assert picture.shape == (64, 32, 3)
    np.testing.assert_allclose(picture[[8, 56], 16], [[255, 0, 0], [0, 0, 255]], atol=12)
    assert "HEIF" not in Image.OPEN
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(pyvil.PyvilError, match=r"HEIC: convert it.*\[codecs\]"):
        Reading().read(tmp_path / name)


@pytest.mark.parametrize("first", [{"subfiletype": 1}, {}, {"subfiletype": 1, "subifds": 1}])
def test_a_thumbnail_that_comes_first_is_passed_over(tmp_path, first):
    pixels = np.random.default_rng(0).integers(0, 255, (64, 96, 3), dtype="u1")
    with tifffile.TiffWriter(tmp_path / "scan.tif") as file:
        file.write(pixels[::8, ::8], photometric="rgb", metadata=None, **first)
        file.write(pixels, photometric="rgb", metadata=None)
    np.testing.assert_array_equal(Reading().read(tmp_path / "scan.tif"), pixels)


def test_a_whole_slide_is_to_be_cut_into_tiles(tmp_path):
    tiles = iter([zlib.compress(bytes(512 * 512 * 3))] * 40**2)
    layout = {"shape": (20480, 20480, 3), "dtype": "u1", "tile": (512, 512), "photometric": "rgb"}
    tifffile.imwrite(tmp_path / "slide.svs", tiles, compression="zlib", **layout)
    with pytest.raises(pyvil.PyvilError, match=r"whole slide.*tiles.*--bags"):
        Reading().read(tmp_path / "slide.svs")


def test_a_page_that_an_editor_saved_without_its_comments_is_kept(tmp_path):
    write_output(page := tmp_path / "why.html", b"<p>Ours</p>")
    page.write_text(page.read_text().partition("<!--")[0] + "<p>My note</p>")
    with pytest.raises(pyvil.PyvilError, match="may hold your work"):
        write_output(page, b"<p>New</p>")
    assert "My note" in page.read_text()

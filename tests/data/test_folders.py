"""Folder trees as users have them."""

import json
import shutil
import unicodedata

import numpy as np
import pytest
from helpers import CLASSES, DOMAINS, TINY, shared, write_tree
from PIL import Image

import pyvil

QUICK = TINY | {"steps": 10}


def contents(data):
    return sorted(zip(data.table["domain"], data.table["label"], (e.digest for e in data.examples)))


def rearranged(tree, root, pattern):
    for file in tree.glob("*/*/*"):
        split = "val" if file.stem in "01" else "train"
        target = root / pattern.format(d=file.parts[-3], c=file.parts[-2], n=file.stem, s=split)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, target)
    return root


def test_junk_is_neither_images_nor_classes(tree, own_tree):
    for name in [
        ".DS_Store",
        "README.md",
        "art/Thumbs.db",
        "art/bars/._0.png",
        "art/bars/notes.txt",
        "art/.ipynb_checkpoints/0.png",
        "art/bars/.ipynb_checkpoints/0.png",
        "__MACOSX/art/bars/0.png",
    ]:
        (own_tree / name).parent.mkdir(parents=True, exist_ok=True)
        (own_tree / name).write_text("junk")
    (own_tree / "art" / "empty").mkdir()
    (own_tree / "empty").mkdir()
    assert contents(pyvil.load_data(own_tree)) == contents(pyvil.load_data(tree))


@pytest.mark.parametrize(
    "pattern",
    [
        "{d}/{c}/{n} é 犬.PNG",
        "wrapper/{d}/{c}/{n}.png",
        "a/b/{d}/{c}/{n}.png",
        "{d}/images/{c}/{n}.png",
        "{d}/{s}/{c}/{n}.png",
        "{d}/{s}_set/{c}/{n}.png",
        "{s}/{d}/{c}/{n}.png",
        "{d}/{c}/patient {c}{n}/{n}.png",
        "all/{d}/Images/{s}/{c}/x/{n}.png",
    ],
)
def test_extra_levels_and_odd_names_read_like_the_clean_tree(tree, tmp_path, pattern):
    data = pyvil.load_data(rearranged(tree, tmp_path, pattern))
    assert contents(data) == contents(pyvil.load_data(tree))
    assert (data.table["split"] == "val").sum() == (24 if "{s}" in pattern else 0)


@pytest.mark.parametrize(
    "pattern", ["{d}/jpegs/{c}/{n}.png", "{d}/batch-{s}/{c}/{n}.png", "{d}-{c}-{n}.png"]
)
def test_a_layout_that_cannot_be_read_is_refused(tree, tmp_path, pattern):
    with pytest.raises(pyvil.PyvilError, match="<domain>/<class>/<image>"):
        pyvil.load_data(rearranged(tree, tmp_path, pattern))


def test_a_stray_picture_beside_a_wrapper_does_not_shift_the_levels(tree, own_tree, tmp_path):
    (tmp_path / "docs").mkdir()
    shutil.copy(tree / "art" / "bars" / "0.png", tmp_path / "docs")
    assert contents(pyvil.load_data(tmp_path)) == contents(pyvil.load_data(tree))


def test_train_beside_car_is_a_class_and_a_lone_site_is_one_domain(tmp_path):
    write_tree(tmp_path, ["a", "b"], ["car", "train"], count=2)
    assert pyvil.load_data(tmp_path).classes == ["car", "train"]
    site = pyvil.load_data(tmp_path / "a")
    assert (site.domains, site.classes) == (["a"], ["car", "train"])


def test_linked_folders_are_followed_but_not_in_circles(tree, own_tree, tmp_path):
    (own_tree / "art").rename(tmp_path / "elsewhere")
    (own_tree / "art").symlink_to(tmp_path / "elsewhere")
    (own_tree / "photo" / "bars" / "loop").symlink_to(own_tree)
    assert contents(pyvil.load_data(own_tree)) == contents(pyvil.load_data(tree))


def test_two_spellings_of_a_class(tmp_path):
    write_tree(tmp_path, ["a"], ["café", "Dog"], count=1)
    write_tree(tmp_path, ["b"], [unicodedata.normalize("NFD", "café")], count=1)
    assert pyvil.load_data(tmp_path).classes == ["Dog", "café"]
    write_tree(tmp_path, ["b"], ["dog"], count=1)
    with pytest.raises(pyvil.PyvilError, match="'Dog' and 'dog'"):
        pyvil.load_data(tmp_path)


@pytest.mark.parametrize("batches", ["all-pairs", "episodes"])
def test_a_gap_and_a_class_of_one_image_are_reported_and_train_without_nan(own_tree, batches):
    shutil.rmtree(own_tree / "art" / "bars")
    write_tree(own_tree, ["photo"], ["lonely"], count=1, seed=5)
    assert "art/bars" in [problem.path for problem in pyvil.audit_data(own_tree).problems]
    with pytest.warns(pyvil.PyvilWarning, match="art/bars"):
        run = pyvil.train(own_tree, "vil", "sketch", **QUICK, batches=batches)
    assert run.classes == ["bars", "dots", "lonely", "rows"]
    assert np.isfinite(run.history["loss"]).all()
    assert set(run.predictions["art"].labels.tolist()) == {1, 3}


def test_a_class_that_no_source_has_counts_as_errors_and_shifts_no_label(own_tree, trained):
    write_tree(own_tree, ["sketch"], ["aardvark"], seed=5)
    with pytest.warns(pyvil.PyvilWarning, match="aardvark"):
        metrics = trained("erm").evaluate(own_tree, "sketch")["domains"]["sketch"]
    clean = trained("erm").predictions["sketch"].metrics()
    assert (metrics["n"], metrics["unknown_class"]) == (40, 10)
    assert metrics["accuracy"] == pytest.approx(clean["accuracy"] * 30 / 40)
    assert clean["accuracy"] > 0.9
    assert metrics["nll"] == pytest.approx(clean["nll"], abs=1e-5)


def test_duplicates_leaks_and_loose_images_are_reported(own_tree):
    original = own_tree / "art" / "bars" / "0.png"
    for copy in ["art/bars/copy.png", "sketch/dots/leak.png", "art/loose.png"]:
        shutil.copy(original, own_tree / copy)
    reasons = {p.path.rpartition("/")[2]: p.reason for p in pyvil.audit_data(own_tree).problems}
    assert [reasons[name].split(":")[0] for name in ("copy.png", "leak.png", "loose.png")] == [
        "duplicate",
        "leak between domains",
        "left out",
    ]
    with pytest.warns(pyvil.PyvilWarning) as caught:
        pyvil.train(own_tree, "erm", "sketch", **QUICK)
    assert any(
        "leak: 1 held-out" in str(w.message) and "leak.png" in str(w.message) for w in caught
    )


def test_split_lists_whose_labels_start_at_one(tree, tmp_path):
    for domain in DOMAINS:
        for split, numbers in [
            ("train", range(7)),
            ("crossval", range(7, 10)),
            ("test", range(10)),
        ]:
            lines = [
                f"{domain}/{name}/{n}.png {i + 1}\n"
                for i, name in enumerate(CLASSES)
                for n in numbers
            ]
            (tmp_path / f"{domain}_{split}_kfold.txt").write_text("".join(lines))
    data = pyvil.load_data(tree, splits=tmp_path)
    assert contents(data) == contents(pyvil.load_data(tree))
    scored = pyvil.train(data, "erm", "sketch", **QUICK).predictions
    assert {path[-5] for path in scored["art"].images["path"]} == set("789")
    assert len(scored["sketch"]) == 30


def test_the_real_pacs_lists_give_seven_classes(tmp_path):
    lists = shared("data/pacs-splits")
    for line in (line for file in lists.glob("*_test_*") for line in file.read_text().splitlines()):
        (tmp_path / line.split()[0]).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / line.split()[0]).touch()
    data = pyvil.load_data(tmp_path, splits=lists)
    assert data.classes == ["dog", "elephant", "giraffe", "guitar", "horse", "house", "person"]
    assert data.counts().sum(axis=1).tolist() == [2048, 2344, 1670, 3929]


def test_a_site_of_arrays_or_of_files_without_an_extension_is_read(tree, own_tree, cli):
    for file in list(own_tree.glob("art/*/*")):
        np.save(file.with_suffix(".npy"), Image.open(file))
        file.unlink()
    for file in list(own_tree.glob("photo/*/*")):
        file.rename(file.with_suffix(""))
    np.save(own_tree / "print/bars/0.npy", np.zeros((16, 16)))
    (own_tree / "print/bars/notes.txt").write_text("notes")
    (own_tree / "docs").mkdir()
    (own_tree / "docs/README.md").write_text("notes")
    pairs = zip(pyvil.load_data(own_tree).examples, pyvil.load_data(tree).examples, strict=True)
    assert all(np.array_equal(ours.content(), clean.content()) for ours, clean in pairs)
    audit = json.loads(cli("data", own_tree, "--json").out)
    assert audit["problems"] == []
    assert {"folder": str(own_tree / "art/bars"), "kind": ".npy", "count": 10} in audit["read"]
    counted = sum(part["count"] for part in audit["read"] + audit["passed_over"])
    assert counted == sum(path.is_file() for path in own_tree.rglob("*")) == 123
    printed = cli("data", own_tree).out
    assert "Files read: 120" in printed
    assert f"1 .txt, in {own_tree}/print/bars" in printed


@pytest.mark.parametrize(
    ("file", "folder"),
    [
        ("oslo/bars/0.nii", "oslo"),
        ("oslo/bars/0.txt", "oslo"),
        ("oslo/scans.zip", "oslo"),
        ("art/rare/IM0001", "art/rare"),
    ],
)
def test_a_folder_of_files_that_yields_no_image_is_refused(own_tree, file, folder):
    (own_tree / file).parent.mkdir(parents=True)
    (own_tree / file).write_text("something else")
    (problem,) = pyvil.audit_data(own_tree).problems
    assert (problem.path, problem.reason[:8]) == (str(own_tree / folder), "no image")
    with pytest.raises(pyvil.PyvilError, match=f"{folder}: no image"):
        pyvil.train(own_tree, "erm", "sketch", **QUICK)


@pytest.mark.parametrize("pattern", ["{s}/{c}/{d}{n}.png", "{s}/{d}/{c}/{n}.png"])
@pytest.mark.parametrize("stray", ["predict", "predict/bars"])
def test_split_folders_beside_a_stray_one_are_never_domains(tree, tmp_path, pattern, stray):
    shutil.copytree(tree / "art/bars", rearranged(tree, tmp_path, pattern) / stray)
    with pytest.raises(pyvil.PyvilError, match=r"\(train, val\).*predict.*<domain>/<class>"):
        pyvil.load_data(tmp_path)

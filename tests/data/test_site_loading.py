"""Whatever names images, and the images of one site."""

import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import CLASSES
from PIL import Image
from torch.utils.data import DataLoader, TensorDataset

import pyvil
from pyvil.data import Reading, load_inputs, load_site
from pyvil.data.audit import prepare


def labelled(data):
    return sorted((row.example.digest, row.label) for row in data.rows)


def test_class_folders_give_labels_and_so_do_the_folders_beside_them(tree, tmp_path):
    site = load_site(tree / "art", classes=CLASSES)
    assert labelled(site) == labelled(pyvil.load_data(tree)["art"])
    assert labelled(site) == labelled(load_site(tree / "art"))
    shutil.copytree(tree / "art" / "bars", tmp_path / "monday")
    assert load_site(tmp_path, classes=CLASSES).table["label"].tolist() == [""] * 10
    shutil.copytree(tree / "art" / "dots", tmp_path / "dots")
    assert load_site(tmp_path, classes=CLASSES).classes == ["dots", "monday"]
    (tmp_path / "monday").rename(tmp_path / "unlabelled")
    assert sorted(load_site(tmp_path, classes=CLASSES).table["label"]) == [""] * 10 + ["dots"] * 10


@pytest.mark.parametrize("name", ["Dots", "dotts"])
def test_a_misspelt_class_folder_is_named_even_alone(tree, tmp_path, name):
    shutil.copytree(tree / "art" / "dots", tmp_path / name)
    with pytest.raises(pyvil.PyvilError, match=f"'{name}'. Did you mean 'dots'"):
        load_site(tmp_path, classes=CLASSES)


def test_an_image_given_twice_counts_once_and_keeps_its_label(tree, tmp_path):
    shutil.copy(tree / "art/bars/0.png", tmp_path / "copy.png")
    sheet = tmp_path / "labels.csv"
    sheet.write_text(f"path,label,group\ncopy.png,bars,p1\n{tree}/art/bars/1.png,,\ncopy.png,,\n")
    site = load_site(tree / "art/bars", sheet, classes=CLASSES)
    assert sorted((r.label, r.group) for r in site.rows) == [("", "")] * 9 + [("bars", "p1")]
    swapped = load_site(sheet, tree / "art/bars", classes=CLASSES)
    assert [row[1:] for row in swapped.rows] == [row[1:] for row in site.rows]
    sheet.write_text("path,label\ncopy.png,dots\n")
    with pytest.raises(pyvil.PyvilError, match=r"two labels.*copy\.png"):
        load_site(tree / "art", sheet, classes=CLASSES)


def test_a_site_of_feature_vectors_and_an_empty_one(tmp_path):
    features = np.arange(12.0).reshape(4, 3)
    site = load_site(features, (features[:3], [0.0, np.nan, 1.0]), classes=["0", "1"])
    labels = {row.example.content()[0]: row.label for row in site.rows}
    assert labels == {0: "0", 3: "", 6: "1", 9: ""}
    with pytest.raises(pyvil.PyvilError, match="no images in"):
        load_site(tmp_path)


def test_whatever_names_images_gives_the_same_pictures(tree, tmp_path):
    folder = tree / "art" / "bars"
    files = sorted(folder.iterdir())
    batch = np.stack([Image.open(file) for file in files])
    frame = pd.DataFrame({"path": files})
    frame.to_csv(tmp_path / "list.csv", index=False)
    np.savez(tmp_path / "images.npz", images=batch)
    bars = pyvil.load_data(tree).select(range(10))
    mixed = [files[0], Image.open(files[1]), batch[2], frame[3:5], bars.select(range(5, 10))]
    tables = [frame, frame["path"], tmp_path / "list.csv", tmp_path / "images.npz"]
    for source in [folder, files, np.array(files, str), batch, bars, mixed, *tables]:
        assert (np.stack([e.content() for e in load_inputs(source).examples]) == batch).all()
    for one in [files[0], Image.open(files[0]), batch[0]]:
        assert (np.stack([e.content() for e in load_inputs(one).examples]) == batch[:1]).all()
    grey = batch[0, ..., 0]
    assert (len(load_inputs(grey)), len(load_inputs(grey, vectors=False))) == (16, 1)
    assert load_inputs(grey[0]).examples[0].content().tolist() == grey[0].tolist()


@pytest.mark.filterwarnings("ignore:.*unlike every source")
def test_an_array_with_a_band_axis_is_one_image(trained):
    run = trained("erm")
    for bands in (1, 3, 4):
        assert len(run.predict(np.full((16, 16, bands), 255, np.uint8))) == 1
    stack = np.zeros((6, 16, 16), np.uint8)
    assert len(run.predict(stack)) == 6
    assert len(replace(run.predictor, reading=Reading(bands=(6, 2, 1))).read(stack)) == 1


def test_a_dataset_is_inputs_with_labels_and_a_loader_is_refused():
    dataset = TensorDataset(torch.rand(4, 3, 8, 8), torch.arange(4))
    for source in (dataset, dataset.tensors):
        assert load_inputs(source).table["label"].tolist() == ["0", "1", "2", "3"]
    with pytest.raises(pyvil.PyvilError, match="is no image or vector"):
        load_inputs(DataLoader(dataset))


def test_training_warns_of_a_classs_files_that_it_cannot_read(own_tree):
    (own_tree / "art" / "bars" / "scan.nii").write_bytes(b"x")
    with pytest.warns(pyvil.PyvilWarning, match=r"passed over: 1 \.nii in .*bars"):
        prepare(pyvil.load_data(own_tree))


@pytest.mark.parametrize(("column", "meant"), [("Patient ID", "group"), ("class", "label")])
def test_a_column_under_a_common_other_name_is_warned_of(tree, column, meant):
    with pytest.warns(pyvil.PyvilWarning, match=f"is ignored. Did you mean '{meant}'"):
        load_site(pd.DataFrame({"path": [tree / "art" / "bars" / "0.png"], column: "bars"}))

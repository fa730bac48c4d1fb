"""Manifests as people and spreadsheets save them, and data from Python."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import TINY, write_tree
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import pyvil

CLEAN = "path,label,domain\na/x/0.png,01,a\na/x/1.png,1,a\nb/x/0.png,NA,b\nb/x/1.png,None,b\n"


@pytest.fixture
def read(tmp_path):
    write_tree(tmp_path, ["a", "b"], ["x"], count=2)

    def read(content):
        (tmp_path / "list.csv").write_bytes(
            content if isinstance(content, bytes) else content.encode()
        )
        return pyvil.load_data(tmp_path / "list.csv").table.drop(columns=["example", "others"])

    return read


def test_labels_are_text_exactly_as_typed_and_paths_are_relative_to_the_file(read, tmp_path):
    table = read(CLEAN)
    assert table["label"].tolist() == ["01", "1", "NA", "None"]
    assert table["path"][0] == str(tmp_path / "a/x/0.png")


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace("path,label,domain", "Path,LABEL,Domain"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("\n", "\n\n,,\n"),
        CLEAN.replace("\n", ",,\n"),
        "Export of site A, by path\n\n" + CLEAN,
        CLEAN.replace("/", "\\"),
        CLEAN.replace("\na/", "\n./a/"),
        "".join('"' + line.replace(",", '", "') + '"\n' for line in CLEAN.splitlines()),
        "".join(
            f'{index},{line},"a, b\nc"\n' if index else f",{line},note\n"
            for index, line in enumerate(CLEAN.splitlines())
        ),
    ],
)
def test_spreadsheet_variants_read_like_the_clean_file(read, content):
    # Each row rightly knows its own line in its own file.
    pd.testing.assert_frame_equal(*(read(each).drop(columns="line") for each in (content, CLEAN)))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace(",1,", ",,"), "line 3 has no label"),
        ("title\n" + CLEAN.replace("b/x/0", "b/x/9"), "line 5 names a missing file.*9.png"),
        (CLEAN.replace("label", "class"), "no column label"),
        (CLEAN.replace("domain", "domain,label"), "two columns called 'label'"),
        (CLEAN.replace("01", "dog, brown"), "line 2 has more cells"),
        (CLEAN.replace("01", '"01'), "line 2 .*quote"),
        (CLEAN + "a/x/0.png,cat,a\n", "line 6 repeats the file of line 2"),
        (
            CLEAN.replace("domain", "domain,split").replace("01,a", "01,a,trian"),
            "line 2 has the split 'trian'",
        ),
        (CLEAN.replace("None,b", "None,b."), "'b' and 'b.'"),
        (CLEAN.replace("None", "Ødem").encode("cp1252"), "not UTF-8"),
        ("", "is empty"),
        ("path,label,domain\n", "no rows"),
    ],
)
def test_a_faulty_manifest_gets_its_row_or_column(read, content, message):
    with pytest.raises(pyvil.PyvilError, match=message):
        read(content)


def test_a_misspelt_group_column_is_not_ignored_in_silence(read):
    with pytest.warns(pyvil.PyvilWarning, match="Did you mean 'group'"):
        read(CLEAN.replace("domain", "domain,groups"))


def test_a_manifest_over_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(2**30 + 1)
    with pytest.raises(pyvil.PyvilError, match="limit of 1 GiB"):
        pyvil.load_data(tmp_path / "huge.csv")


@pytest.mark.parametrize("kind", ["frame", "pil datasets", "tensor datasets", "arrays"])
def test_data_from_python_gives_the_pictures_that_the_folder_does(tree, kind):
    folder = pyvil.load_data(tree)
    table = folder.table
    if kind == "frame":
        data = pyvil.load_data(table[["path", "label", "domain"]])
    elif kind == "arrays":
        images = np.stack([example.content() for example in folder.examples])
        data = pyvil.load_data(images, labels=table["label"], domains=table["domain"])
    else:
        transform = (
            v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])
            if "tensor" in kind
            else None
        )
        data = pyvil.load_data(
            {name: ImageFolder(tree / name, transform) for name in folder.domains}
        )
    assert data.table[["label", "domain"]].equals(table[["label", "domain"]])
    for ours, theirs in zip(data.examples, folder.examples, strict=True):
        assert np.array_equal(ours.content(), theirs.content())
    if kind == "tensor datasets":
        run = pyvil.train(data, "erm", "sketch", **TINY)
        assert run.predictions["sketch"].metrics()["accuracy"] > 0.9


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (torch.randn(4, 3, 8, 8), "normalises them itself"),
        (torch.full((4, 5), torch.nan), "NaN"),
        (torch.zeros(4, 2, 8, 8), "stack of 2 frames"),
    ],
)
def test_inputs_that_are_not_images_or_features_are_refused(inputs, message):
    with pytest.raises(pyvil.PyvilError, match=message):
        pyvil.load_data({"a": torch.utils.data.TensorDataset(inputs, torch.arange(4))})

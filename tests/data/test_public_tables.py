"""Tables as public data sets ship them, and as people fill them in."""

import shutil

import numpy as np
import pandas as pd
import pytest
from helpers import TINY, flags

import pyvil
from pyvil.data import load_site


@pytest.fixture
def plain(tree):
    return pyvil.load_data(tree).table[["path", "label", "domain"]]


@pytest.fixture
def public(plain, tmp_path):
    """Ids without an extension, a column for each class, and the images in folders of their own."""
    ids = [f"IM_{index:04}" for index in range(len(plain))]
    for index, (path, name) in enumerate(zip(plain["path"], ids)):
        (folder := tmp_path / "images" / f"part_{index % 2}").mkdir(parents=True, exist_ok=True)
        shutil.copy(path, folder / f"{name}.png")
    own = {"image": ids, "Centre": plain["domain"], "lesion_id": np.arange(len(plain)) // 2}
    table = pd.DataFrame(own).join(pd.get_dummies(plain["label"], dtype=float))
    keywords = {
        "path_column": "image",
        "label_column": "bars,dots,rows",
        "domain_column": "centre",
        "group_column": "lesion_id",
        "image_folder": tmp_path / "images",
    }
    return table, keywords


@pytest.mark.parametrize("form", ["csv", "xlsx", "frame"])
def test_keywords_name_a_tables_own_columns(public, plain, tmp_path, form):
    table, keywords = public
    if form != "frame":
        write = table.to_csv if form == "csv" else table.to_excel
        write(table := tmp_path / f"truth.{form}", index=False)
    found = pyvil.load_data(table, **keywords).table.sort_values("path", key=lambda p: p.str[-8:])
    for column in ("label", "domain"):
        assert found[column].tolist() == plain[column].tolist()
    assert found["group"].nunique() == len(plain) / 2


def test_flags_do_the_same_and_the_run_finds_its_data_again(public, tmp_path, cli):
    table, keywords = public
    table.to_csv(file := tmp_path / "truth.csv", index=False)
    refused = cli("data", file)
    assert refused.status and "--path-column 'image'" in refused.err
    options = flags(**keywords, **TINY | {"steps": 2}, method="erm", holdout="art")
    assert not cli("train", file, *options, "--out", tmp_path / "run").status
    assert pyvil.load(tmp_path / "run").predictions["art"].images["path"].str.contains("IM_").all()
    where = flags(path_column="image", image_folder=keywords["image_folder"])
    assert len(cli("predict", tmp_path / "run", file, *where).out.splitlines()) == 1 + len(table)


def test_one_message_has_every_fault_with_its_line(public, tmp_path):
    table, keywords = public
    table.loc[0, "dots"], table.loc[2, "bars"], table.loc[4, "image"] = 1, -1, "IM_9999"
    table.to_csv(tmp_path / "truth.csv", index=False)
    wanted = r"(?s)line 2 is marked as bars and dots.*line 4 has -1.*line 6 names a missing file"
    with pytest.raises(pyvil.PyvilError, match=wanted):
        pyvil.load_data(tmp_path / "truth.csv", **keywords)


@pytest.mark.parametrize("label", ["bars|dots", "dots; bars", "bars,dots", '["bars", "dots"]'])
def test_several_labels_in_a_cell_are_no_new_class(plain, label):
    plain = plain.assign(label=[label, *plain["label"][1:]])
    with pytest.raises(pyvil.PyvilError, match="one label an image"):
        pyvil.load_data(plain)


def test_a_class_may_have_a_comma_in_its_name(plain):
    assert "a, b" in pyvil.load_data(plain.replace({"label": {"bars": "a, b"}})).classes


@pytest.mark.parametrize("column", ["lesion_id", "slide_id", "Study ID", "patient"])
def test_a_column_of_ids_is_neither_lost_in_silence_nor_a_feature(plain, column):
    ids = {column: np.arange(len(plain)) // 3}
    with pytest.warns(pyvil.PyvilWarning, match=f"'{column}' is ignored.*group_column"):
        pyvil.load_data(plain.assign(**ids))
    with pytest.warns(pyvil.PyvilWarning, match=column):
        data = pyvil.load_data(plain.drop(columns="path").assign(x=0.5, **ids))
    assert data.examples[0].columns == ("x",)


def test_filled_picks_are_read_from_excel_and_all_their_slips_named(trained, plain, tmp_path):
    run, picks = trained("erm"), plain[plain["domain"] == "sketch"].drop(columns="domain")
    picks.to_excel(file := tmp_path / "picks.xlsx", index=False)
    assert sorted(load_site(file).table["label"]) == sorted(picks["label"])
    assert pyvil.check(run, file).labels == len(picks)
    picks.assign(label=["barss", "?", "stars", "circles", *picks["label"][4:]]).to_excel(
        file, index=False
    )
    with pytest.raises(pyvil.PyvilError) as refusal:
        pyvil.check(run, file)
    lines = str(refusal.value).splitlines()[1:]
    assert [line.split(":")[0].strip() for line in lines] == [f"row {n}" for n in (2, 3, 4, 5)]
    assert ["Did you mean" in line for line in lines] == [True, False, False, False]

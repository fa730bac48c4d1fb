"""Screening figures, patients, subgroups, `compare` and the model card, as a user meets them."""

import io
import json
import re
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest
from helpers import TINY, chromium, feature_data, picture

import pyvil
from pyvil.files import file_sha256

pytestmark = pytest.mark.filterwarnings("ignore::pyvil.PyvilWarning")


@pytest.fixture(scope="module")
def clinic(tmp_path_factory):
    """Three sites of 24 patients with two images each, and two runs that hold out the third."""
    root, rng, rows = tmp_path_factory.mktemp("clinic"), np.random.default_rng(0), []
    for index in range(144):
        site, patient, label = index // 48, index // 2, index // 2 % 2
        picture(label, site, rng).save(root / f"{index}.png")
        rows.append(
            {
                "path": f"{index}.png",
                "label": ["ill", "normal"][label],
                "domain": "abc"[site],
                "group": f"id-{patient}x",
                "Scanner": ["<b>old", "new", ""][patient % 3],
                "age": 20 + patient,
                "name": f"Person{patient}",
                "confidence": "=high",
            }
        )
    table = pd.DataFrame(rows)
    table.to_csv(root / "all.csv", index=False)
    table[96:].drop(columns="domain").to_csv(root / "c.csv", index=False)
    for name, steps in [("good", 40), ("bad", 1)]:
        pyvil.train(root / "all.csv", "erm", "c", out=root / name, **TINY | {"steps": steps})
    return root


def table_of(result):
    assert result.status == 0, result.err
    return pd.read_csv(io.StringIO(result.out), keep_default_na=False)


def test_two_classes_lead_with_the_screening_figures_of_the_one_that_is_sought(clinic, cli):
    top, below = (t.splitlines() for t in cli("evaluate", clinic / "good").out.split("\n\n")[:2])
    header, first = top[0].split()[3:] + below[0].split()[2:], top[1]
    assert header == ["sensitivity", "specificity", "auroc", "auprc", "ppv", "npv"]
    assert first.split()[:3] == ["c", "ill", "24"]
    options = ["--json", "--positive", "ill", "--threshold", "0"]
    row = json.loads(cli("evaluate", clinic / "good", *options).out)["domains"]["c"]["classes"]
    assert (row["ill"]["sensitivity"], row["ill"]["ppv"], row["ill"]["npv"]) == (1, 0.5, None)


def test_predict_keeps_the_tables_columns_and_the_run_stores_none(clinic, cli):
    table = table_of(cli("predict", clinic / "good", clinic / "c.csv"))
    given = pd.read_csv(clinic / "c.csv", keep_default_na=False)
    assert table[["group", "Scanner", "age"]].equals(given[["group", "Scanner", "age"]])
    assert table["confidence"].between(0.5, 1).all() and set(table["input_confidence"]) == {
        "'=high"
    }
    assert not any(b"Person" in file.read_bytes() for file in (clinic / "good").glob("*.*"))


def test_predict_gives_a_row_for_each_patient(clinic, cli, tmp_path):
    images = table_of(cli("predict", clinic / "good", clinic / "c.csv"))
    result = cli("predict", clinic / "good", clinic / "c.csv", "--by-group")
    patients = table_of(result).set_index("group")
    means = images.groupby("group", sort=False)["p_ill"].mean()
    np.testing.assert_allclose(patients["p_ill"], means, atol=1e-6)
    assert set(patients["images"]) == {2} and patients["name"].is_unique
    assert "No labels show" in result.err

    cli("calibrate", clinic / "good", clinic / "c.csv", "--out", tmp_path / "run")
    known = table_of(cli("predict", tmp_path / "run", clinic / "c.csv", "--by-group"))
    widths = [(t["share_ill_high"] - t["share_ill_low"]).mean() for t in (known, patients)]
    assert widths[0] < widths[1]
    assert "no groups" in cli("predict", clinic / "good", clinic / "0.png", "--by-group").err
    by_folder = table_of(cli("predict", clinic / "good", clinic / "0.png", "--by-folder"))
    assert list(by_folder["group"]) == [str(clinic)]


def test_any_column_splits_the_metrics(clinic, cli):
    result = cli("evaluate", clinic / "bad", "--by", "scanner", "--by", "age", "--json")
    found = json.loads(result.out)["domains"]["c"]
    scanners, ages = found["subgroups"].values()
    assert {n: m["n"] for n, m in scanners.items()} == {"<b>old": 16, "new": 16, "(blank)": 16}
    assert list(ages) == ["68 to 73", "74 to 79", "80 to 85", "86 to 91"]
    assert np.mean([m["accuracy"] for m in ages.values()]) == pytest.approx(found["accuracy"])
    assert "68 to 73" in cli("check", clinic / "bad", clinic / "c.csv", "--by", "age").out
    assert "Did you mean 'scanner'" in cli("evaluate", clinic / "bad", "--by", "scaner").err


def test_metrics_by_patient_need_one_label_each(clinic, cli):
    found = json.loads(cli("evaluate", clinic / "good", "--by-group", "--json").out)
    assert (found["domains"]["c"]["n"], found["by_group"]["domains"]["c"]["n"]) == (48, 24)
    mixed = pd.read_csv(clinic / "c.csv").assign(group=lambda t: t.index // 4 + 500)
    mixed.to_csv(clinic / "mixed.csv", index=False)
    result = cli("evaluate", clinic / "good", clinic / "mixed.csv", "--by-group", "--json")
    assert json.loads(result.out)["by_group"] is None and "not defined" in result.err
    result = cli("check", clinic / "good", clinic / "mixed.csv", "--by-group")
    assert result.status == 2 and "one label for each" in result.err


def test_check_takes_a_sensitivity_and_a_specificity(clinic, cli):
    command = ["check", clinic / "good", clinic / "c.csv", "--min-sensitivity", "0.6"]
    assert "name it with --positive" in cli(*command).err
    found = json.loads(cli(*command, "--positive", "ill", "--json").out)
    assert (found["verdict"], found["min_accuracy"], found["classes"]["ill"]["n"]) == (
        "ready",
        None,
        24,
    )
    assert "not-ready" in cli(*command, "--positive", "ill", "--threshold", "0").out


def test_compare_pairs_the_images_that_neither_run_has_used(clinic, cli, trained, tmp_path):
    runs = clinic / "bad", clinic / "good"
    saved, fresh = (
        json.loads(cli("compare", *runs, *site, "--json").out)
        for site in ([], [clinic / "all.csv"])
    )
    assert (saved["n"], saved["groups"], saved["better"]) == (48, 24, "second")
    assert fresh["nll"] == pytest.approx(saved["nll"], abs=1e-4)
    assert f"{runs[1]} is better" in cli("compare", *runs).out
    assert pyvil.compare(*runs, by_group=True).n == 24

    pyvil.adapt(runs[1], pd.read_csv(clinic / "c.csv")[:7].pipe(within(clinic)), out=tmp_path / "a")
    assert pyvil.compare(runs[0], tmp_path / "a", clinic / "c.csv").n == 40
    result = cli("compare", runs[0], trained("erm").path)
    assert result.status == 2 and "different classes" in result.err
    data = feature_data()
    with pytest.raises(pyvil.PyvilError, match="no held-out image in common"):
        pyvil.compare(*(pyvil.train(data, "erm", name, steps=2) for name in "ab"))


def within(folder):
    return lambda table: table.assign(path=[str(folder / name) for name in table["path"]])


def test_a_sweep_of_two_classes_leads_with_screening_figures(tmp_path, inline_workers):
    options = {"methods": "erm", "seeds": 1, "holdouts": ["d"], "steps": 5, "temperature": "none"}
    sweep = pyvil.sweep(feature_data(classes=2), tmp_path, **options)
    titles = re.findall(r"^\*\*(\w+)", sweep.table(), re.MULTILINE)
    assert titles == ["AUROC", "Sensitivity", "Specificity", "Accuracy", "NLL", "ECE"]
    (run,) = sweep.runs.values()
    row = pyvil.load(run).evaluate(positive="0", threshold=0.4)["domains"]["d"]["classes"]["0"]
    summary = sweep.summary(["ppv"], positive="0", threshold=0.4)
    assert summary.statistics["mean"][0] == pytest.approx(row["ppv"]) and "'0'" in summary.notes[0]


def test_the_report_opens_as_a_card_that_prints(clinic, cli, tmp_path):
    page, run = tmp_path / "card.html", clinic / "good"
    options = ["--positive", "ill", "--min-sensitivity", "0.6", "--by", "scanner"]
    cli("report", run, clinic / "c.csv", "--out", page, "--intended-use", "<i>Triage", *options)
    assert "Person" not in page.read_text() and str(clinic) not in page.read_text()
    chromium(
        tmp_path, "--no-pdf-header-footer", f"--print-to-pdf={tmp_path / 'card.pdf'}", page.as_uri()
    )
    if not shutil.which("pdftotext"):
        pytest.skip("pdftotext is not installed")
    text = subprocess.check_output(["pdftotext", "-layout", tmp_path / "card.pdf", "-"], text=True)
    order = ["Ready at the site", "Sensitivity for ill", "<i>Triage", "Limits", "NPV\n", "<b>old"]
    order += ["Data by site", file_sha256(run / "run.json"), "\fAppendix", "Loss terms", "Settings"]
    assert (places := [text.index(each) for each in order]) == sorted(places)
    assert "Total uncertainty" not in text  # There is one site to show.


def test_the_tables_of_check_fit_a_page(trained, tree, cli):
    printed = cli("check", trained("erm").path, tree / "sketch").out
    tables = printed[printed.index("\nclass ") :]
    assert max(map(len, tables.splitlines())) <= 100
    assert all(name in tables for name in ("auroc", "auprc", "sensitivity", "ppv", "npv"))

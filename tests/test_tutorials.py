"""The README's and the tutorials' commands, as they are printed."""

import json
import re
import shlex
import shutil
from contextlib import redirect_stdout
from pathlib import Path

import pandas as pd
import pytest
from helpers import ROOT
from markdown_it import MarkdownIt

import pyvil
from pyvil.cli import main

pytestmark = pytest.mark.filterwarnings("ignore::pyvil.PyvilWarning")
INSTALLING = ("python3 -m venv", "source ", "bash .ci/test")


def follow(page, monkeypatch):
    """Run each block in turn, and return the Python blocks' variables."""
    variables, text = {}, ""
    for token in MarkdownIt().parse((ROOT / page).read_text()):
        if token.info == "python":
            exec(token.content, variables)
        elif token.info == "toml":
            Path(re.search(r"Save this as `(.*)`:$", text)[1]).write_text(token.content)
        elif token.info == "sh":
            for line in token.content.splitlines():
                if not line.startswith(INSTALLING):
                    status = int(line.endswith("# exits with 1"))
                    command(shlex.split(line, comments=True), monkeypatch, status)
        text = token.content or text
    return variables


def command(words, monkeypatch, status):
    match words:
        case ["cd", folder]:
            monkeypatch.chdir(folder)
        case ["pyvil", *arguments, ">", file]:
            with Path(file).open("w") as stream, redirect_stdout(stream):
                assert main(arguments) == 0, words
        case ["pyvil", "demo"]:  # It is slow, and the test has run it.
            assert Path("pyvil-demo").is_dir()
        case _:
            assert words[0] == "pyvil" and main(words[1:]) == status, words


def set_out_a_week(folder, cli, monkeypatch):
    """From the demo's folder, the files that the manual's weekly commands name."""
    demo, digits = Path.cwd(), pd.read_csv("digits/manifest.csv").drop_duplicates("group")
    truth = {
        Path(f"site/{row.group}.png").read_bytes(): row.label
        for row in digits.itertuples()
        if Path(f"site/{row.group}.png").exists()
    }
    shutil.copytree("live-1", folder / "live")
    shutil.copytree("month/week-2", folder / "week-5")
    monkeypatch.chdir(folder)
    sample = pd.read_csv(demo / "month/sample.csv")
    sample.assign(path=[demo / "month" / p for p in sample["path"]]).to_csv(
        "sample.csv", index=False
    )
    asked = pyvil.suggest("live", "week-5", images=0, referred=True, random=50, out="blank.csv")
    assert "have no label" in cli("compare", "live", "live", "blank.csv").err
    labels = [truth[Path(path).read_bytes()] for path in asked["path"]]
    asked.assign(label=labels).to_csv("labels.csv", index=False)


def test_the_pages_that_begin_with_the_demo(tmp_path, monkeypatch, cli, inline_workers):
    monkeypatch.chdir(tmp_path)
    methods, new_site = cli("demo").out.split("\n\n")
    shipped, *_, adapted = (float(line.split()[-1][:-1]) for line in new_site.splitlines()[2:])
    assert adapted > shipped + 10
    rows = [line.split() for line in methods.splitlines()[1:]]
    assert [row[0] for row in rows] == ["ERM", "ERM", "VIL", "VIL"]
    assert all(float(row[3][:-1]) > 70 for row in rows)
    for name in ("reliability.png", "label.html", "why.html", "erm/run.json", "vil/report.html"):
        assert Path("pyvil-demo", name).is_file()

    follow("README.md", monkeypatch)
    assert len(pd.read_csv("scores.csv")) == 599
    shutil.rmtree("local")

    # The tutorial trains what the demo has. pyvil would refuse this folder for any other run.
    shutil.copytree("vil", "run")
    monkeypatch.chdir(tmp_path)
    follow("docs/tutorials/ship-to-a-new-site.md", monkeypatch)
    before, after = (
        json.loads(cli("check", run, "site", "labels.csv", "--min-accuracy", 0.7, "--json").out)
        for run in ("run", "local")
    )
    assert before["verdict"] != after["verdict"] == "ready"
    assert 0 < pd.read_csv("scores.csv")["refer"].mean() < 0.5

    monkeypatch.chdir(tmp_path)
    follow("docs/tutorials/the-second-month.md", monkeypatch)
    assert pyvil.monitor("live-2", "month/week-3").batches[0].change == "new-class"
    assert pyvil.check("live-1", "month/week-2", "month/corrections.csv").labels == 0
    assert pyvil.check("week-3", "month/audit.csv").recall["cross"] > 0.8
    assert Path("new.png").is_file() and "teaching cross" in Path("live-3/report.html").read_text()

    set_out_a_week(tmp_path / "week", cli, monkeypatch)
    follow("docs/second-month.md", monkeypatch)
    assert list(pyvil.load("live-2").lineage["step"][-2:]) == ["adapt", "calibrate"]

    monkeypatch.chdir(tmp_path)
    follow("docs/tutorials/make-a-results-table.md", monkeypatch)
    scores = pd.read_csv("runs.csv")
    assert len(scores) == len(pyvil.load_sweep("sweep").scores()) == 4 * 2 * 2
    assert scores["accuracy"].min() > 0.5


@pytest.mark.filterwarnings("error:.*not registered in the param store")
def test_write_your_own_svi(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    found = follow("docs/tutorials/write-your-own-svi.md", monkeypatch)
    assert {"classifier_invariance", "features_invariance"} <= set(found["trace"].nodes)
    assert min(found["accuracy"](found[name]) for name in ("guide", "merged")) > 0.7
    assert found["after"] > found["before"] and Path("reliability.png").is_file()

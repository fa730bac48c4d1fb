"""Plots, pages and notebook displays."""

import base64
import csv
import io
import re
import shutil
from dataclasses import replace
from html.parser import HTMLParser

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from helpers import TINY, chromium, feature_data, write_tree

import pyvil
from pyvil import plots

HOSTILE = ["=1+1", "<script>alert(1)", "_a & b % $x^$"]


@pytest.fixture(scope="module")
def hostile(tmp_path_factory):
    root = write_tree(
        tmp_path_factory.mktemp("hostile"), ["<script>a", "_b$^$", "<img src=x>"], HOSTILE
    )
    return pyvil.train(
        root, "vil+ptg", "<img src=x>", out=tmp_path_factory.mktemp("run"), **TINY, refine_steps=2
    ), root


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize("name", sorted(set(plots.__all__) - {"sensitivity", "weak_spots"}))
def test_each_plot_draws_on_the_axes_given_whatever_the_names(hostile, name):
    run, root = hostile
    arguments = {
        "tsne": (run, pyvil.load_data(root)),
        "losses": (run,),
        "site_effects": (run,),
        "variation": (run,),
        "specific_features": (
            pd.DataFrame({"specificity": [1, 9], "chance": 1, "p_value": [1, 0.05]}),
        ),
        "contact_sheet": (root,),
        "forecast_range": (run.forecast,),
        "label_curve": (pd.DataFrame({"variant": "$a$", "labels": [0, 9], "accuracy": 0.5}),),
    }.get(name)
    if re.search("heat|similar", name):
        arguments = (pyvil.explain(run, next(root.rglob("*.png"))),)
    elif name == "suspects":
        drift = pyvil.monitor(run, [root / "<script>a"], baseline=root / "_b$^$")
        found = replace(drift.batches[0], name="_b$^$", suspects=[str(next(root.rglob("*.png")))])
        arguments = (replace(drift, batches=[found]),)
    elif "drift" in name:
        arguments = (pyvil.monitor(run, [root / "<script>a"], baseline=root / "_b$^$"),)
    arguments = arguments or (
        (run.posterior(),) if re.search("posterior|specificity", name) else (run.predictions,)
    )
    figure, ax = plt.subplots()
    assert getattr(plots, name)(*arguments, ax=ax) is ax
    assert ax.has_data() or ax.child_axes
    figure.canvas.draw()
    assert plt.get_fignums() == [figure.number]


def test_the_reliability_curve_shows_the_bins_and_keeps_every_legend_entry(hostile):
    run = pyvil.train(feature_data(count=900, width=2), "erm", steps=30)
    prediction = run.predictions["a"]
    claimed, achieved = plots.reliability(prediction, bins=1).lines[1].get_xydata()[0]
    wanted = (prediction.confidence.mean().item(), prediction.metrics()["accuracy"])
    assert (claimed, achieved) == pytest.approx(wanted)
    assert len(plots.reliability(hostile[0].predictions).get_legend().texts) == 3


@pytest.mark.parametrize("classes", [2, 65])
def test_plots_of_few_and_many_classes(classes):
    data = feature_data(count=4 * classes, classes=classes, width=16, domains="ab")
    run = pyvil.train(data, "erm", "b", steps=30, lr=0.02)
    ax = plots.confusion(run.predictions["b"])
    assert len(ax.get_yticklabels()) == classes
    np.testing.assert_allclose(ax.images[0].get_array().sum(1), 1)
    for view, points in [({"domain": "b"}, 4 * classes), ({"label": "1"}, 8)]:
        assert (
            sum(len(c.get_offsets()) for c in plots.tsne(run, data, **view).collections) == points
        )


def test_the_report_is_one_offline_file_that_opens_with_the_verdict_and_keeps_names_as_text(
    hostile,
):
    run, root = hostile
    page = Page(pyvil.report(run.path))
    verdict = f"{run.predictions['<img src=x>'].metrics()['accuracy']:.1%} accurate (95% interval"
    assert "accurate on <img src=x>" in page.text
    assert page.text.index(verdict) < page.text.index("By site") < page.text.index("Settings")
    links = [
        value
        for _, attributes in page.tags
        for key, value in attributes.items()
        if key in ("src", "href")
    ]
    assert len(links) == 21
    assert all(link.startswith("data:") for link in links)
    assert "script" not in dict(page.tags)
    for shown in (run, run.predictions, pyvil.load_data(root)):
        assert "<script>" not in shown._repr_html_()
        assert "&lt;script&gt;" in shown._repr_html_()


@pytest.mark.filterwarnings("error:Glyph")
def test_a_report_of_many_domains_and_other_scripts_stays_readable(tmp_path):
    data = feature_data(count=30, domains=[f"site {index}" for index in range(31)])
    data.table["label"] = data.table["label"].replace("0", "猫")
    run = pyvil.train(data, "erm", "site 30", steps=10, lr=0.05)
    for plot in (plots.reliability, plots.risk_coverage):
        ax = plot(run.predictions)
        ax.figure.canvas.draw()
        assert ax.get_legend().texts[0].get_text().startswith("site 30 (held out)")
        assert ax.get_position().width > 0.7
    page = Page(pyvil.report(run, tmp_path / "report.html"))
    confusion = next(tag["src"] for _, tag in page.tags if tag.get("alt") == "Confusion")
    assert ">猫</text>" in base64.b64decode(confusion.partition(",")[2]).decode()


def test_names_stay_text_in_csv(hostile, cli, tmp_path, monkeypatch):
    run, root = hostile
    monkeypatch.chdir(tmp_path)
    shutil.copy(root / "_b$^$" / "=1+1" / "0.png", '=2,"x".png')
    (row,) = csv.DictReader(io.StringIO(cli("predict", run.path, '=2,"x".png').out))
    assert (row["path"], row["prediction"]) == ('\'=2,"x".png', "'=1+1")
    assert float(row["p_=1+1"]) > 0.5


def test_a_report_needs_neither_the_data_nor_a_held_out_domain(own_tree, tmp_path):
    run = pyvil.train(own_tree, "erm", out=tmp_path / "run", **TINY)
    own_tree.rename(tmp_path / "moved")
    text = Page(pyvil.report(run)).text
    assert "No domain was held out" in text
    assert "data was not found" in text
    assert "Least certain" in Page(pyvil.report(run, data=tmp_path / "moved")).text


@pytest.mark.parametrize("width", [360, 1300])
def test_the_report_fits_a_browser_window(trained, tmp_path, width):
    page = pyvil.report(trained("erm"), tmp_path / "report.html")
    facts = "document.documentElement.scrollWidth, [...document.images].every(i => i.naturalWidth)"
    probe = f"<script>onload = () => parent.postMessage([{facts}], '*')</script>"
    page.write_text(page.read_text() + probe)
    frame = "<script>onmessage = event => document.title = event.data</script>"
    frame += f'<iframe src="report.html" width={width}></iframe>'
    (tmp_path / "frame.html").write_text(frame)
    dom = chromium(
        tmp_path, "--virtual-time-budget=5000", "--dump-dom", (tmp_path / "frame.html").as_uri()
    )
    needed, images_load = re.search(r"<title>(\d+),(\w+)", dom).groups()
    assert int(needed) <= width
    assert images_load == "true"


def test_a_card_is_no_pdf_and_skips_unreadable_images_as_check_does(
    trained, own_tree, cli, tmp_path
):
    run, site = trained("erm").path, own_tree / "sketch"
    (site / "bars" / "0.png").write_bytes(b"<html>")
    assert "print that page" in cli("report", run, "--out", tmp_path / "card.pdf").err
    command = "report", run, site, "--out", tmp_path / "card.html"
    assert "--skip-unreadable" in cli(*command).err
    assert cli(*command, "--skip-unreadable").status == 0
    assert "29 labelled images" in Page(tmp_path / "card.html").text

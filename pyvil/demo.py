"""The whole job in about a minute, on data that ships with scikit-learn."""

import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import pandas as pd
from PIL import ImageOps

from pyvil import plots
from pyvil.data.benchmarks.rotated import HELD_OUT_ANGLES, rotated_digits
from pyvil.data.indexing.index import Data
from pyvil.data.loading import load_data, load_site
from pyvil.demo_weeks import INK, PAPER, write_weeks
from pyvil.errors import PyvilWarning
from pyvil.explaining.explain import explain
from pyvil.files import to_csv, write_bytes, write_output
from pyvil.fitting.train import train
from pyvil.new_site.adapt import adapt
from pyvil.new_site.check import check
from pyvil.new_site.suggest import suggest
from pyvil.progress import quiet
from pyvil.reports import report
from pyvil.runs.run import Run


def run_demo(out: str | Path = "pyvil-demo", overwrite: bool = False) -> dict[str, Run]:
    """Train ERM and VIL on digits rotated by 15 to 75 degrees, and score 0 and 90 degrees.

    ``out`` gets the images (``digits/manifest.csv``), the runs ``erm`` and ``vil``, VIL's report
    and ``reliability.png``. VIL then goes to a new site, whose scanner fades the digits: ``site``
    has its images, ``label.html`` the page on which they would be labelled, ``labels.csv`` the
    answers, ``adapted`` the run for it, ``site.csv`` the accuracy after each step, and ``why.html``
    what that run looks at. ``month`` has later weeks, for a tutorial.
    """
    out = Path(out)
    data = load_data(_write_digits(out / "digits"))
    holdout = [str(angle) for angle in HELD_OUT_ANGLES]
    runs = {
        method: train(
            data,
            method,
            holdout,
            out=out / method,
            overwrite=overwrite,
            backbone="small-cnn",
            image_size=16,
        )
        for method in ("erm", "vil")
    }
    held_out = {
        method.upper(): run.predictions.select(run.predictions.images["role"] == "held-out")
        for method, run in runs.items()
    }
    figure, ax = plt.subplots(figsize=(5.2, 4.8), layout="constrained")
    plots.reliability(held_out, ax).set_title("Digits at 0° and 90°, unseen in training")
    figure.savefig(out / "reliability.png", dpi=150)
    plt.close(figure)
    report(runs["vil"], data=data)
    steps = pd.DataFrame(_visit_site(runs["vil"], data["0"], out, overwrite))
    write_output(out / "site.csv", to_csv(steps).encode())
    return runs


def _visit_site(run: Run, digits: Data, out: Path, overwrite: bool) -> Iterator[dict[str, Any]]:
    """Check the run at the site, then adapt it without labels and with 30 suggested ones."""
    images, rows = out / "site", []
    images.mkdir(exist_ok=True)
    for row in digits.table.itertuples():
        path = (images / f"{row.group}.png").absolute()
        if not path.exists():
            ImageOps.colorize(row.example.content().convert("L"), PAPER, INK).save(path)
        rows.append({"path": str(path), "label": row.label})
    truth = pd.DataFrame(rows)
    # The known labels stand in for the person at the page.
    asked = suggest(run, images, images=30, random=100, out=out / "label.html")
    answers = asked.drop(columns="label").merge(truth)[["path", "label", "drawn"]]
    relative = [f"{images.name}/{Path(path).name}" for path in answers["path"]]
    write_output(out / "labels.csv", to_csv(answers.assign(path=relative)).encode())
    picks = answers[answers["drawn"] == "picked"]
    others = load_site(truth[~truth["path"].isin(picks["path"])])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", PyvilWarning)  # That 30 picks guarantee nothing.
        labelled = adapt(run, images, picks, out=out / "adapted", overwrite=overwrite)
        with quiet():
            write_weeks(run, truth, out.absolute() / "month")
    report(explain(labelled, list(others.table["path"][:6])), out / "why.html")
    steps = {"nothing": run, "its images": adapt(run, images), "30 suggested labels": labelled}
    for given, each in steps.items():
        verdict = check(each, others, min_accuracy=0.8)
        yield {"given": given, "accuracy": verdict.accuracy["estimate"], "verdict": verdict.verdict}


def _write_digits(folder: Path) -> Path:
    """As files, so that the other commands have something to try."""
    manifest = folder / "manifest.csv"
    if not manifest.exists():
        table = rotated_digits().table
        for row in table.itertuples():
            (folder / row.path).parent.mkdir(parents=True, exist_ok=True)
            row.example.content().save(folder / row.path)
        write_bytes(manifest, to_csv(table[["path", "label", "domain", "group"]]).encode())
    return manifest

"""Twelve weeks at each site of the suite: a run that keeps learning, beside one left alone.

python experiments/suite/twelve_weeks.py SUITE RESULTS [--sets A,B] [--plot FILE.png]

A site is held out, and so is its last class if it has more than two. Of at most 240 of its images,
30% only ever score. The run is adapted to 15% with their labels and 35% without, and the labels of
those then calibrate it. The rest arrive over the weeks: those that the run refers are labelled and
added, and it is calibrated again.
In week 5 the light changes, and in week 9 the class arrives. An audit follows each a week later.
The site then photographs its labelled images again and adapts afresh; or it teaches the class.
"""

import argparse
import warnings
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from measure import SETS
from PIL import Image

import pyvil
from pyvil.data.examples import InMemory

WEEKS, LIGHT, CLASS, MOST_IMAGES = 12, 5, 9, 240
PARTS = {"test": 0.3, "adapt": 0.15, "calibrate": 0.35}


def relit(site):
    """Dimmer, flatter and warmer."""
    pixels = (np.asarray(each.content().resize((168, 168))) for each in site.examples)
    pictures = [Image.fromarray((x * [0.65, 0.5, 0.3] + 40).astype(np.uint8)) for x in pixels]
    return site.with_examples(list(map(InMemory, pictures)))


def scores(run, test):
    found = run.predict(test).metrics()
    kept = {name: found[name] for name in ("accuracy", "referred", "error_when_kept")}
    return kept | {"promise": run.calibration.max_error}


def play(data, name, **settings):
    site = data[name].in_content_order()
    site = site.select(range(min(len(site), MOST_IMAGES)))
    new = site.classes[-1] if len(site.classes) > 2 else None
    run = pyvil.train(
        data.select((data.table.domain != name) & (data.table.label != new)), **settings
    )
    edges = np.cumsum([round(share * len(site)) for share in PARTS.values()])
    *fixed, stream = np.split(np.arange(len(site)), edges)
    parts = dict(zip(PARTS, fixed)) | dict(enumerate(np.array_split(stream, WEEKS), 1))
    is_new, later = (site.table["label"] == new).to_numpy(), relit(site)

    def images(part, week):
        rows = parts[part] if week >= CLASS else parts[part][~is_new[parts[part]]]
        return (later if week >= LIGHT else site).select(rows)

    def given(week):
        return images("adapt", week), images("calibrate", week).with_labels("")

    local = pyvil.adapt(run, *given(0))
    left = shipped = pyvil.calibrate(local, evidence := images("calibrate", 0))
    for week in range(1, WEEKS + 1):
        audit = None
        if week in (LIGHT + 1, CLASS + 1):
            audit = pyvil.check(shipped, images("test", week)).audit
            evidence = images("calibrate", week)
            options = {"afresh": True} if week < CLASS else {"new_class": new or ()}
            local = pyvil.adapt(shipped, *given(week), **options)
            shipped = pyvil.calibrate(local, evidence)
        for kind, each in {"keeps learning": shipped, "left alone": left}.items():
            found = scores(each, images("test", week))
            yield {"week": week, "run": kind, "audit": audit and audit.promise} | found
        if len(batch := images(week, week)) and (referred := shipped.predict(batch).referred).any():
            table = batch.table.assign(drawn="referred")
            table["label"] = table["label"].where(
                referred.numpy() & table["label"].isin(shipped.classes), ""
            )
            shipped = pyvil.calibrate(pyvil.adapt(shipped, pyvil.Data(table)), evidence)


def plot(means, path):
    figure, panels = plt.subplots(1, 3, figsize=(11, 3.4), layout="constrained", sharex=True)
    titles = {
        "accuracy": "Accuracy",
        "referred": "Referred",
        "error_when_kept": "Error among answers",
    }
    for ax, (column, title) in zip(panels, titles.items()):
        for colour, (kind, rows) in zip(["#0072B2", "#D55E00"], means.groupby("run")):
            rows = rows.droplevel("run")
            ax.plot(rows[column], color=colour, marker="o", markersize=3, label=kind)
            if column == "error_when_kept":
                ax.plot(rows["promise"], color=colour, linestyle="--", label=f"promise, {kind}")
        for week, event in {LIGHT: "new light", CLASS: "new class"}.items():
            ax.axvline(week - 0.5, color="grey", linewidth=0.8)
            ax.text(week - 0.4, 0.02, event, color="grey", transform=ax.get_xaxis_transform())
        ax.set(title=f"{title} (%)", xlabel="Week", ylim=(0, 1.1 * means[column].max()))
    figure.legend(*panels[-1].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", type=Path)
    parser.add_argument("results", type=Path)
    parser.add_argument("--sets", default=",".join(SETS))
    parser.add_argument("--precision", default="auto", help="bf16 adapts and predicts in it too")
    parser.add_argument("--plot", type=Path)
    given = parser.parse_args()
    given.results.mkdir(exist_ok=True)
    warnings.simplefilter("ignore", pyvil.PyvilWarning)
    for name in given.sets.split(","):
        data = pyvil.load_data(given.suite / name)
        for site in data.domains:
            if not (file := given.results / f"{name}_{site}.csv").exists():
                with pyvil.quiet():
                    rows = pd.DataFrame(play(data, site, precision=given.precision))
                rows.assign(set=name, site=site).to_csv(file, index=False)
    rows = pd.concat(map(pd.read_csv, given.results.glob("*.csv")))
    means = (
        100
        * rows.groupby(["run", "week"])[
            ["accuracy", "referred", "error_when_kept", "promise"]
        ].mean()
    )
    print(means.round(1).to_csv(), end="")
    if given.plot:
        plot(means, given.plot)

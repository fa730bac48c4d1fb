"""A class that the sources lack arrives at a site: is it noticed, and do 10 labels teach it?

python experiments/suite/new_class.py SUITE RESULTS [--trials N]

Each class of each set with more than two is left out of training in turn, and the set's largest
site is held out. To be noticed, the class makes up a fifth of one batch of up to 200 images, after
the run was adapted to others. To be taught, it has 10 labels, beside 30 of the other classes and
the rest of the site unlabelled. The run that knew the class is given the same.
"""

import argparse
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

import pyvil
from pyvil.analysis.drift import Drift, Seen

SETS = ["cells", "land_use", "waste", "pacs-sample"]
BATCH, SHARE, EXAMPLES, LABELS = 200, 0.2, 10, 30


def noticed(run, site, is_new, rng, trials):
    """The run is adapted once, to the baseline. Each trial draws a batch from the other images."""
    known = rng.permutation(np.flatnonzero(~is_new))
    kept, later = np.split(known, [min(len(known) * 2 // 5, 150)])
    local = pyvil.adapt(run, site.select(kept).with_labels(""))
    outputs = local.infer(site)
    seen = Seen(outputs.embedding.numpy(), outputs.log_probs.exp().numpy(), site.pictures)
    size = int(min(BATCH, len(later), is_new.sum() / SHARE))
    for _ in range(trials):
        batch, count = rng.permutation(later)[:size], round(SHARE * size)
        mixed = np.r_[batch[count:], rng.permutation(np.flatnonzero(is_new))[:count]]
        unchanged, changed = (
            Drift.of(seen.select(kept), [("", seen.select(rows))], run.classes)
            for rows in (batch, mixed)
        )
        yield {
            "batch": size,
            "false alarm": 100 * unchanged.alarm,
            "alarm": 100 * changed.alarm,
            "named": 100 * (changed.batches[0].change == "new-class"),
        }


def taught(run, knowing, site, is_new, name, rng):
    new, known = (rng.permutation(np.flatnonzero(rows)) for rows in (is_new, ~is_new))
    is_given = np.isin(range(len(site)), [*new[:EXAMPLES], *known[:LABELS]])
    given, rest = site.with_labels(site.table["label"].where(is_given, "")), site.select(~is_given)
    runs = {"taught": pyvil.adapt(run, given, new_class=name), "knew": pyvil.adapt(knowing, given)}
    return {key: 100 * each.predict(rest).metrics()["accuracy"] for key, each in runs.items()}


def measure(data, trials, **settings):
    holdout = data.table["domain"].mode()[0]
    site, rng = data[holdout].in_content_order(), np.random.default_rng(0)
    knowing = pyvil.train(data, holdout=holdout, **settings)
    for name in site.classes:
        sources = data.select((data.table["label"] != name) & (data.table["domain"] != holdout))
        run, is_new = pyvil.train(sources, **settings), (site.table["label"] == name).to_numpy()
        alarms = pd.DataFrame(noticed(run, site, is_new, rng, trials)).mean().to_dict()
        yield {"class": name} | alarms | taught(run, knowing, site, is_new, name, rng)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", type=Path)
    parser.add_argument("results", type=Path)
    parser.add_argument("--trials", type=int, default=10)
    parser.add_argument("--sets", default=",".join(SETS))
    parser.add_argument("--precision", default="auto", help="bf16 adapts and predicts in it too")
    given = parser.parse_args()
    given.results.mkdir(exist_ok=True)
    warnings.simplefilter("ignore", pyvil.PyvilWarning)
    for name in given.sets.split(","):
        if not (file := given.results / f"{name}.csv").exists():
            with pyvil.quiet():
                data = pyvil.load_data(given.suite / name)
                rows = measure(data, given.trials, precision=given.precision)
                pd.DataFrame(rows).assign(set=name).to_csv(file, index=False)
    rows = pd.concat(map(pd.read_csv, given.results.glob("*.csv")))
    table = rows.groupby("set").mean(numeric_only=True)
    table.loc["mean"] = table.mean()
    print(table.round(1).to_csv(), end="")

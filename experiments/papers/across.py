"""PTG Tables 1, 3, 4 and 5: a row per method, a column per data set, and their average.

python experiments/papers/across.py PACS=SWEEP VLCS=SWEEP ... [--metrics accuracy,nll,ece]

A cell is the average over held-out domains, as mean ± standard error over seeds.
"""

import argparse

import pandas as pd

import pyvil
from pyvil.sweeps.tables import METRICS, markdown


def table(sweeps, metrics=("accuracy",)):
    """``sweeps`` maps each column's name to its sweep."""
    summaries = {name: sweep.summary(metrics) for name, sweep in sweeps.items()}
    rows = pd.concat(each.statistics.assign(data=name) for name, each in summaries.items())
    rows = rows[(rows["kind"] == "summary") & (rows["column"] == "Average")]
    tables = []
    for metric in metrics:
        title, factor, decimals = METRICS[metric]
        cells = [["Method", *sweeps, "Average"]]
        for method, own in rows[rows["metric"] == metric].groupby("method", sort=False):
            own = own.set_index("data").reindex(list(sweeps))[["mean", "se"]] * factor
            texts = [f"{mean:.{decimals}f} ± {se:.{decimals}f}" for mean, se in own.to_numpy()]
            texts.append(f"{own['mean'].mean(skipna=False):.{decimals}f}")
            cells.append([method, *(t.replace(" ± nan", "").replace("nan", "–") for t in texts)])
        tables.append((title, cells))
    notes = dict.fromkeys(note for each in summaries.values() for note in each.notes)
    return markdown(tables, list(notes))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweeps", nargs="+", metavar="NAME=SWEEP")
    parser.add_argument("--metrics", default="accuracy")
    given = parser.parse_args()
    folders = dict(each.split("=", 1) for each in given.sweeps)
    print(table({n: pyvil.load_sweep(f) for n, f in folders.items()}, given.metrics.split(",")))

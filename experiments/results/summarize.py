"""The tables of docs/results.md, from the per-run figures in this folder.

python experiments/results/summarize.py CSV...

Each seed's domains are averaged first; the mean and standard error are over seeds.
"""

import sys

import pandas as pd

FORMATS = {
    "accuracy": (100, 1),
    "nll": (1, 3),
    "ece": (100, 1),
    "set_coverage": (100, 1),
    "error_when_kept": (100, 1),
}


def cell(values, factor, decimals):
    spread = f" ± {values.sem() * factor:.{decimals}f}" if values.count() > 1 else ""
    return f"{values.mean() * factor:.{decimals}f}{spread}" if values.count() else "–"


def row_name(run):
    """A variant named after a setting is a curve, with a row for each value."""
    name = run["variant"]
    return f"{name} = {run[name]:g}" if name in run else name


if __name__ == "__main__":
    scores = pd.concat(pd.read_csv(path) for path in sys.argv[1:])
    scores["variant"] = scores.apply(row_name, axis="columns")
    metrics = [name for name in FORMATS if name in scores]
    print(f"| | {' | '.join(metrics)} |\n|---|{'--:|' * len(metrics)}")
    for variant, rows in scores.groupby("variant", sort=False):
        by_seed = rows.groupby("seed")[metrics].mean()
        print(f"| {variant} | {' | '.join(cell(by_seed[m], *FORMATS[m]) for m in metrics)} |")

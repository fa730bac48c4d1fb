"""The manual's tables, from what measure.py wrote, or from the CSV file that --csv makes of it."""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd

from pyvil.plots.style import COLOURS, axes, legend

REAL = ["cells", "glaucoma", "land_use", "waste", "cracks"]
UNADAPTED = [
    "default",
    "dinov2 alone",
    "convnext alone",
    "without views",
    "without the posterior",
    "without the invariance terms",
    "discriminant",
    "erm",
    "logistic regression",
]
ADAPTED = [
    "adapted",
    "adapted, with the mix",
    "adapted, with labels",
    "logistic regression, each site centred",
    "skada's CORAL",
]
WITHOUT_POOLING = ["default", "combined", "averaged weights", "each site alone"]


def show(title, rows):
    header, *rest = rows
    print(f"\n{title}\n\n| {' | '.join(header)} |\n|---|{'--:|' * (len(header) - 1)}")
    for row in rest:
        print(f"| {' | '.join(row)} |")


def by_seed_and_set(rows, column):
    """Means over a site's rows, and then over the sites of a set."""
    sites = rows.groupby(["seed", "set", "site"])[column].mean()
    return sites.groupby(["seed", "set"]).mean().unstack()


def spread(values, digits=1):
    return f"{values.mean():.{digits}f}" + f" ± {values.sem():.{digits}f}" * (len(values) > 1)


def scores(results, variants, others=()):
    yield ["", *REAL, "Mean", "NLL", "ECE", *others]
    for name in variants:
        if len(rows := results[results["variant"] == name]):
            accuracy, nll, ece = (
                by_seed_and_set(rows, column).reindex(columns=[*REAL, *others])
                for column in ("accuracy", "nll", "ece")
            )
            each = [f"{100 * share:.1f}".replace("nan", "") for share in accuracy.mean()]
            means = [spread(100 * accuracy[REAL].mean(axis=1).dropna())]
            means += [f"{nll[REAL].mean().mean():.3f}", f"{100 * ece[REAL].mean().mean():.1f}"]
            yield [name, *each[: len(REAL)], *means, *each[len(REAL) :]]


def rare_classes(results):
    yield ["", "Rate", "Accuracy", "adapted", "Mean probability / rate", "adapted"]
    rows = results[results["variant"].str.startswith("rare")].astype({"site": float})
    for (name, rate), part in rows.groupby(["set", "site"]):
        means = part.groupby("variant")[["accuracy", "ratio"]].mean()
        figures = [f"{100 * share:.1f}" for share in means["accuracy"]]
        yield [name, f"{rate:.0%}", *figures, *(f"{ratio:.2f}" for ratio in means["ratio"])]


def draw(results, file):
    steps = {"erm": "ERM", "default": "pyvil", "adapted": "+ unlabelled\nimages"}
    steps["adapted, with labels"] = "+ 30 labels"
    means = pd.DataFrame(
        {
            title: 100 * by_seed_and_set(results[results["variant"] == name], "accuracy").mean()
            for name, title in steps.items()
        }
    ).loc[REAL]
    figure, ax = plt.subplots(figsize=(6.4, 3.4), layout="constrained")
    axes(ax, ylabel="Accuracy at a new site (%)")
    for (name, row), colour in zip(means.iterrows(), COLOURS):
        ax.plot(row, color=colour, marker="o", markersize=4, linewidth=1.2, label=name)
    ax.plot(means.mean(), color="black", marker="o", linewidth=2.5, label="mean")
    legend(ax, outside=True)
    figure.savefig(file, dpi=130)


def report(results):
    others = ["pacs-sample", "tinted digits"]
    show("At an unseen site", scores(results, UNADAPTED, others))
    show("Adapted", scores(results, ADAPTED, others[:1]))
    show("Sites of 90% one class", scores(results, ["one class", "one class, adapted"], others[:1]))
    show("Sites of 40 images", scores(results, ["few images", "few images, adapted"], others[:1]))
    show("Two sites as one", scores(results, ["two sites", "two sites, adapted"], others[:1]))
    show("Without pooling", scores(results, WITHOUT_POOLING, others[:1]))
    show("A rare class", rare_classes(results))
    show(
        "Backbones",
        scores(results, sorted({v for v in results["variant"] if "/" in v}), others[:1]),
    )

    for name in ("default", "combined"):
        runs = results[results["variant"] == name].dropna(subset="low")
        if runs.empty:
            continue
        below, above = runs["accuracy"] < runs["low"], runs["accuracy"] > runs["high"]
        print(
            f"\nThe {name} run's forecast held at {1 - (below | above).mean():.0%} of {len(runs)} "
            f"sites and seeds; {below.mean():.0%} fell below it. Its mean width is "
            f"{100 * (runs['high'] - runs['low']).mean():.0f} points."
        )
    if "gap" in results:
        print(f"Combined and pooled probabilities differ by at most {results['gap'].max():.1g}.")
    print(f"A default run took a median of {results['seconds'].median():.1f} s of CPU.")
    information = results[results["set"].isin(REAL)].groupby("variant")["epistemic"].mean()
    print("Mutual information:", information.reindex(["default", *ADAPTED[:3]]).round(3).to_dict())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--csv", help="also write all the rows to this file")
    parser.add_argument("--plot", help="draw the README's picture in this file")
    given = parser.parse_args()
    files = sorted(given.results.glob("*.csv")) if given.results.is_dir() else [given.results]
    tables = [pd.read_csv(file, dtype={"site": str}) for file in files]
    results = pd.concat([table for table in tables if len(table)], ignore_index=True)
    if given.csv:
        results.to_csv(given.csv, index=False)
    if given.plot:
        draw(results, given.plot)
    report(results)

"""The VIL paper's Figures 1 and 3 to 6, from finished sweeps.

python experiments/papers/figures.py 1|4|5 SWEEP DATA --out FILE.png     of vil-ablation.toml
python experiments/papers/figures.py 3 SWEEP --out FILE.png              of vil-curves.toml
python experiments/papers/figures.py 6 SWEEP DATA --out FILE.png         of vil-rotated.toml
"""

import argparse

import matplotlib.pyplot as plt
import pandas as pd

import pyvil
from pyvil.data.benchmarks.rotated import at_source_angles
from pyvil.plots.style import ACCENT, COLOURS, GREY, axes

ROWS = [f"({letter})" for letter in "abcdefgh"]
SYMBOLS = {"lambda_phi": "λφ", "lambda_psi": "λψ", "prior_pi": "π"}


def grid(sweep, data, variants, holdout, **view):
    """A t-SNE view of each variant's first run that held ``holdout`` out, four to a row."""
    shape = -(-len(variants) // 4), min(len(variants), 4)
    size = 3 * shape[1] + 2, 3.2 * shape[0]
    figure, panels = plt.subplots(*shape, figsize=size, layout="constrained", squeeze=False)
    for ax, variant in zip(panels.flat, variants):
        jobs = [job for job in sweep.jobs if job.variant == variant and holdout in job.holdout]
        if not jobs:
            raise SystemExit(f"{sweep.path} has no run of {variant} that holds out {holdout}")
        pyvil.plots.tsne(pyvil.load(sweep.runs[jobs[0].run]), data, ax=ax, **view)
        ax.set_title(variant)
        ax.spines[:].set(visible=True, color=GREY)
        ax.get_legend().remove()
    figure.legend(*ax.get_legend_handles_labels(), loc="outside right center", frameon=False)
    return figure


def curves(sweep):
    """Validation and held-out accuracy against each setting, with standard errors over seeds."""
    scores = sweep.scores()
    figure, panels = plt.subplots(1, 3, figsize=(11, 3.2), layout="constrained")
    lines = [("val_accuracy", "source validation", COLOURS[0]), ("accuracy", "held out", ACCENT)]
    for ax, (name, symbol) in zip(panels, SYMBOLS.items()):
        points = scores[scores["variant"] == name].groupby(name)
        for column, label, colour in lines:
            mean, error = 100 * points[column].mean(), 100 * points[column].sem()
            ax.errorbar(mean.index, mean, error.fillna(0), marker="o", color=colour, label=label)
        axes(ax, symbol, "accuracy (%)").set_xscale("linear" if name == "prior_pi" else "log")
    panels[0].legend(frameon=False)
    return figure


def rotated(sweep, data):
    """Test images at the source angles and at the held-out ones."""
    upright, others = data["0"], data["90"]
    inside = at_source_angles(upright.sample(300)).table.assign(domain="in-distribution")
    outside = pd.concat([upright.table, others.table]).assign(domain="out-of-distribution")
    variants = list(dict.fromkeys(job.variant for job in sweep.jobs))
    both = pyvil.Data(pd.concat([inside, outside]))
    figure = grid(sweep, both, variants, "0", per_domain=300)
    for text in figure.legends[0].get_texts():
        text.set_text(text.get_text().removesuffix(" (held out)"))
    return figure


def draw(number, sweep, data, holdout="art_painting", label="horse"):
    if number == 3:
        return curves(sweep)
    if number == 6:
        return rotated(sweep, data)
    view = {1: {}, 4: {"domain": holdout}, 5: {"label": label}}[number]
    return grid(sweep, data, ROWS, holdout, **view)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figure", type=int, choices=[1, 3, 4, 5, 6])
    parser.add_argument("sweep", type=pyvil.load_sweep)
    parser.add_argument("data", nargs="?", type=pyvil.load_data)
    parser.add_argument("--holdout", default="art_painting")
    parser.add_argument("--label", default="horse", help="the class of Figure 5")
    parser.add_argument("--out", required=True)
    given = parser.parse_args()
    if given.data is None and given.figure != 3:
        parser.error(f"Figure {given.figure} needs DATA")
    draw(given.figure, given.sweep, given.data, given.holdout, given.label).savefig(
        given.out, dpi=130
    )

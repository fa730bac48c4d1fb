"""Plots of a new site: what to expect there, and what labels buy."""

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from pyvil.analysis.forecast import Forecast
from pyvil.plots.style import ACCENT, COLOURS, GREY, MARKERS, axes, legend, plain


def forecast_range(
    forecast: Forecast, held_out: dict[str, float] | None = None, ax: Axes | None = None
) -> Axes:
    """The accuracy on each source when it was left out, beside any held-out domain's."""
    sources = dict(sorted(forecast.accuracies.items(), key=lambda item: -item[1]))
    held_out, (low, _, high) = held_out or {}, forecast.range.values()
    rows = len(sources) + len(held_out)
    ax = axes(ax, "accuracy", size=(5.2, min(1.5 + 0.3 * rows, 6)))
    ax.axvspan(low, high, color=COLOURS[0], alpha=0.1, linewidth=0)
    ax.plot([*sources.values()], range(len(sources)), "o", color=COLOURS[0], label="left out")
    if held_out:
        places = range(len(sources), rows)
        ax.plot([*held_out.values()], places, "D", color=ACCENT, label="held out")
    names = [plain(name) for name in [*sources, *held_out]]
    ax.set_yticks(range(rows) if rows <= 25 else [], names if rows <= 25 else [])
    ax.set(xlim=(0, 1.02), ylim=(rows - 0.5, -0.5))
    ax.xaxis.set_major_formatter(PercentFormatter(1))
    legend(ax)
    return ax


def label_curve(
    scores: pd.DataFrame, unadapted: float | None = None, ax: Axes | None = None
) -> Axes:
    """Accuracy against the labels given, from the columns ``labels``, ``accuracy`` and ``variant``.

    Rows that share a variant and a number of labels are averaged.
    """
    ax = axes(ax, "labels given by the site", "accuracy on its other images")
    for index, (name, rows) in enumerate(scores.groupby("variant", sort=False)):
        means = rows.groupby("labels")["accuracy"].mean()
        colour, marker = COLOURS[index % len(COLOURS)], MARKERS[index % len(MARKERS)]
        ax.plot(means.index, means.to_numpy(), label=plain(name, 40), color=colour, marker=marker)
    if unadapted is not None:
        ax.axhline(unadapted, color=GREY, linestyle="--", linewidth=1.2, label="unadapted")
    ax.set_xticks(sorted(set(scores["labels"])))
    ax.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    legend(ax)
    return ax

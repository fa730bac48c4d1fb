"""What monitoring found, batch by batch."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter

from pyvil.analysis.drift import ALARMS, FROZEN, IMAGES, MIX, NEW_CLASS, ONE_ID, SPREAD, Drift
from pyvil.plots.style import ACCENT, COLOURS, GREY, axes, legend, plain

_ALARM_NAMES = {
    FROZEN: "frozen frames",
    ONE_ID: "one patient id",
    NEW_CLASS: "a new class",
    SPREAD: "the spread changed",
    IMAGES: "the images changed",
    MIX: "the class mix changed",
}
_ALARM_COLOURS = (GREY, "#8E6BBF", "#009E73", "#56B4E9", ACCENT)


def image_drift(drift: Drift, ax: Axes | None = None) -> Axes:
    """How well each batch's images can be told from the baseline's, and where that is a change."""
    ax = axes(ax, "Batch", "Told from the baseline (AUROC)", size=(7.2, 3))
    values = np.array([batch.separation for batch in drift.batches], dtype=float)
    ax.axhline(0.5, color=GREY, linestyle=":", label="no difference")
    ax.plot(np.arange(len(values)) + 1, values, color=COLOURS[0], marker="o", markersize=3)
    ax.set_ylim(min(0.3, np.nanmin([*values, 0.3]) - 0.02), 1.02)
    return _with_alarms(ax, drift, [change for change in ALARMS if change != MIX])


def mix_drift(drift: Drift, ax: Axes | None = None) -> Axes:
    """The share of each predicted class in each batch. Dotted lines are the baseline's."""
    ax = axes(ax, "Batch", "Share of the predictions", size=(7.2, 3))
    before = drift.baseline_mix
    shares = {name: np.array([batch.mix[name] for batch in drift.batches]) for name in before}
    moved = sorted(before, key=lambda name: -np.abs(shares[name] - before[name]).max())
    for name, colour in zip([name for name in before if name in moved[: len(COLOURS)]], COLOURS):
        places = np.arange(len(drift.batches)) + 1
        ax.plot(places, shares[name], color=colour, marker="o", markersize=3, label=plain(name))
        ax.axhline(before[name], color=colour, linestyle=":", linewidth=1)
    ax.set_ylim(-0.02, 1.02)
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    return _with_alarms(ax, drift, [MIX])


def _with_alarms(ax: Axes, drift: Drift, changes: list[str]) -> Axes:
    for change, colour in zip(changes, _ALARM_COLOURS[-len(changes) :]):
        places = [place for place, batch in enumerate(drift.batches, 1) if batch.change == change]
        for place in places:
            label = _ALARM_NAMES[change] if place == places[0] else None
            ax.axvspan(place - 0.5, place + 0.5, color=colour, alpha=0.2, linewidth=0, label=label)
    ax.set_xlim(0.5, len(drift.batches) + 0.5)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    legend(ax, outside=True)
    return ax

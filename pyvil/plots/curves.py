"""Plots of how training went, for one run and across a sweep."""

import numpy as np
from matplotlib.axes import Axes

from pyvil.errors import PyvilError, unknown
from pyvil.plots.style import GREY, axes, legend, line_styles, plain
from pyvil.runs.run import Run
from pyvil.sweeps.results import Sweep
from pyvil.training.loop import NOT_TERMS


def losses(run: Run, ax: Axes | None = None) -> Axes:
    """Each weighted term of the loss over the steps of all stages, smoothed, and validation NLL."""
    history = run.history
    if history.empty:
        raise PyvilError("this run took no training step in pyvil, and so has no history")
    ax = axes(ax, "Step", "Loss term", size=(5.8, 3.8))
    steps, window = history.index + 1, max(1, len(history) // 40)
    for name, style in line_styles(n for n in history if n not in NOT_TERMS).items():
        smooth = history[name].rolling(window, min_periods=1, center=True).mean()
        ax.plot(
            steps, smooth.where(history[name] > 0), label=plain(name.replace("_", " ")), **style
        )
    if "val_nll" in history:  # A federation has no validation images.
        ax.plot(steps, history["val_nll"], "o", color="black", markersize=4, label="validation nll")
    starts = history.index[history["step"] == 1]
    for start in starts if len(starts) > 1 else []:
        ax.axvline(start, color=GREY, linewidth=0.7, linestyle=":")
        name, where = plain(history["stage"][start]), ax.get_xaxis_transform()
        ax.text(
            start, 1, f"{name} ", transform=where, rotation=90, va="top", fontsize=8, color=GREY
        )
    ax.set_yscale("log")
    legend(ax, outside=True)
    return ax


def sensitivity(
    sweep: Sweep, setting: str, metric: str = "accuracy", ax: Axes | None = None
) -> Axes:
    """A held-out metric against a swept setting: the mean and standard error over seeds.

    It shows every trial, so it must not be used to choose one.
    """
    if setting not in sweep.swept:
        raise unknown("swept setting", setting, sweep.swept or ["(this sweep varies none)"])
    scores = sweep.scores().query("validates_on == ''").dropna(subset=setting)
    is_number = scores[setting].map(lambda value: type(value) in (int, float)).all()
    scores["value"] = scores[setting] if is_number else scores[setting].map(plain)
    ax = axes(ax, plain(setting), f"Held-out {plain(metric)}", size=(4.6, 3.3))
    for variant, style in line_styles(dict.fromkeys(scores["variant"])).items():
        by_seed = scores[scores["variant"] == variant].groupby(["value", "seed"])[metric].mean()
        curve = by_seed.groupby("value").agg(["mean", "sem"])
        ax.errorbar(
            curve.index,
            curve["mean"],
            curve["sem"].fillna(0),
            marker="o",
            markersize=4,
            capsize=2,
            label=plain(variant),
            **style,
        )
    positive = np.array([v for v in scores["value"] if v > 0] if is_number else [])
    if len(positive) and positive.max() > 8 * positive.min():
        if len(positive) == len(scores):
            ax.set_xscale("log")
        else:
            ax.set_xscale("symlog", linthresh=positive.min())
    legend(ax)
    return ax

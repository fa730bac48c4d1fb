"""Plots of one class against the rest.

Of two classes, or with ``positive`` named, each draws a curve per domain, or per entry of a dict of
predictions. Otherwise it draws a curve per class.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter
from sklearn.metrics import precision_recall_curve, roc_curve

from pyvil.analysis.metrics import reliability_bins
from pyvil.analysis.ranking import Ranking
from pyvil.analysis.screening import OperatingPoint
from pyvil.errors import PyvilError
from pyvil.plots.series import Predictions, as_prediction, or_probs_and_labels, series
from pyvil.plots.style import GREY, axes, legend, named_lines, plain

_REFERENCE: dict[str, Any] = {"color": GREY, "linewidth": 0.8, "linestyle": "--"}


class _Curve(NamedTuple):
    label: str
    probs: np.ndarray
    scores: np.ndarray
    is_positive: np.ndarray
    is_called: np.ndarray
    style: dict[str, Any]

    def labelled(self, name: str, area: int) -> str:
        """A curve that shares its legend entry with others shows no figure."""
        value = Ranking.of(self.scores, self.is_positive).areas()[area]
        return self.label if "alpha" in self.style else f"{self.label}, {name} {value:.2f}"


@or_probs_and_labels
def roc(
    prediction: Predictions,
    ax: Axes | None = None,
    positive: str | None = None,
    threshold: float | None = None,
) -> Axes:
    """Sensitivity against false alarms at every threshold. A dot marks the one that is in use."""
    curves, of = _curves(prediction, positive, threshold)
    ax = axes(ax, "False alarms (1 − specificity)", f"Sensitivity{of}", size=(5.2, 4.4))
    ax.plot([0, 1], [0, 1], **_REFERENCE)
    for each in curves:
        alarms, found, _ = roc_curve(each.is_positive, each.scores)
        ax.plot(alarms, found, label=each.labelled("AUROC", 0), **each.style)
        x, y = (each.is_called[rows].mean() for rows in (~each.is_positive, each.is_positive))
        ax.scatter(x, y, s=28, color=each.style["color"], edgecolors="white", zorder=4)
    return _finish(ax, "lower right")


@or_probs_and_labels
def precision_recall(
    prediction: Predictions, ax: Axes | None = None, positive: str | None = None
) -> Axes:
    """PPV against sensitivity. A tick at the right edge marks each prevalence, which is chance."""
    curves, of = _curves(prediction, positive)
    ax = axes(ax, f"Sensitivity{of} (recall)", "PPV (precision)", size=(5.2, 4.4))
    for each in curves:
        precision, recall, _ = precision_recall_curve(each.is_positive, each.scores)
        label = each.labelled("AUPRC", 1)
        ax.plot(recall, precision, drawstyle="steps-post", label=label, **each.style)
        ax.hlines(each.is_positive.mean(), 0.95, 1.02, color=each.style["color"], linewidth=0.8)
    return _finish(ax, "lower left")


@or_probs_and_labels
def class_reliability(
    prediction: Predictions, ax: Axes | None = None, positive: str | None = None, bins: int = 8
) -> Axes:
    """How often an image is of a class, against its probability of that class.

    The bins hold equal numbers of images, and at least about ten.
    """
    curves, of = _curves(prediction, positive)
    ax = axes(ax, f"Predicted probability{of}", "Share that are of the class", size=(5.2, 4.4))
    ax.plot([0, 1], [0, 1], **_REFERENCE)
    for each in curves:
        count = int(np.clip(len(each.scores) // 10, 1, bins))
        _, claimed, seen = reliability_bins(each.probs, each.is_positive, count, equal_mass=True)
        ax.plot(claimed, seen, marker="o", markersize=4, label=each.label, **each.style)
    return _finish(ax, "upper left")


@or_probs_and_labels
def net_benefit(
    prediction: Predictions, ax: Axes | None = None, positive: str | None = None
) -> Axes:
    """A decision curve (Vickers and Elkin, 2006), per image.

    Someone who acts from a probability t counts a false alarm as t / (1 − t) of a found case. The
    model helps where its curve lies above both zero and the dotted one of acting on every image.
    """
    curves, of = _curves(prediction, positive)
    ax = axes(ax, f"Probability{of} from which one acts", "Net benefit", size=(5.2, 4.4))
    thresholds = np.linspace(0.01, 0.95, 95)
    cost = thresholds / (1 - thresholds)
    for each in curves:
        acts, rate = each.probs >= thresholds[:, None], each.is_positive.mean()
        found, alarms = ((acts & rows).mean(1) for rows in (each.is_positive, ~each.is_positive))
        ax.plot(thresholds, found - cost * alarms, label=each.label, **each.style)
        everyone: dict[str, Any] = each.style | {"linestyle": ":", "linewidth": 1}
        ax.plot(thresholds, rate - cost * (1 - rate), **everyone)
    ax.plot([], [], color=GREY, linestyle=":", label="acting on all")
    ax.axhline(0, label="acting on none", **_REFERENCE)
    top = max(each.is_positive.mean() for each in curves)
    ax.set(xlim=(0, 1), ylim=(-0.15 * top, 1.3 * top))
    ax.xaxis.set_major_formatter(PercentFormatter(1))
    legend(ax, loc="upper right")
    return ax


def _curves(
    given: Predictions, positive: str | None, threshold: float | None = None
) -> tuple[list[_Curve], str]:
    """Those that are defined, and the words that name their class on an axis."""
    parts = list(series(given))
    classes = (first := parts[0][1]).classes
    point = OperatingPoint(positive, threshold).settled(first.target, first.calibration)
    if (lead := point.leading_class(classes)) is not None:
        lines = [(label, part.screening(lead), lead, style) for label, part, style in parts]
    elif isinstance(given, Mapping):
        raise PyvilError("to compare predictions of more than two classes, name one as `positive`")
    else:
        whole = as_prediction(given)
        lines = [(label, whole, name, style) for name, style, label in named_lines(classes, ())]
    curves = []
    for label, part, name, style in lines:
        index, probs = part.classes.index(name), part.exact_probs
        is_positive = part.labels.numpy() == index
        calls = point.calls(probs, part.answers, part.classes)
        if 0 < is_positive.sum() < len(part):
            scores = probs[:, index], part.rank_scores[:, index]
            curves.append(_Curve(label, *scores, is_positive, calls[:, index], style))
    if not curves:
        raise PyvilError("the curve is not defined: it takes labels of a class and of the rest")
    return curves, "" if lead is None else f" of {plain(lead, 20)}"


def _finish(ax: Axes, corner: str) -> Axes:
    ax.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    legend(ax, loc=corner)
    return ax

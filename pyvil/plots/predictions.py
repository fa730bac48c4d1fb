"""Plots of what a model predicted."""

import math
from typing import Any, Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from pyvil.analysis import metrics
from pyvil.analysis.prediction import Prediction
from pyvil.data.examples import ImageFile
from pyvil.data.indexing.index import Data, natural_order
from pyvil.errors import PyvilError, unknown
from pyvil.plots.series import Predictions, as_prediction, or_probs_and_labels, series
from pyvil.plots.style import GREY, axes, legend, plain

#: The accuracy of a smaller bin is too noisy to join to the curve.
_SOLID_BIN = 10


@or_probs_and_labels
def reliability(prediction: Predictions, ax: Axes | None = None, bins: int = metrics.BINS) -> Axes:
    """Accuracy against confidence, above a histogram of confidence.

    A prediction gets a curve per domain; a dict of them, such as one per method, a curve each.
    Bins of under ten images are hollow and not joined.
    """
    groups = list(series(prediction))
    ax = axes(ax, ylabel="Accuracy", size=(5.2, 4.8))
    histogram = axes(ax.inset_axes((0, 0, 1, 0.17), sharex=ax), ylabel="Share")
    ax.plot([0, 1], [0, 1], color=GREY, linewidth=0.8, linestyle="--")
    for label, part, style in groups:
        confidence, correct = part.confidence.numpy(), part.correct.numpy()
        count, claimed, achieved = metrics.reliability_bins(confidence, correct, bins)
        solid = count >= min(_SOLID_BIN, count.max())
        if "alpha" not in style:  # It has a legend entry of its own.
            label = f"{label}, ECE {metrics.calibration_error(confidence, correct):.1%}"
        ax.plot(claimed[solid], achieved[solid], marker="o", markersize=4, label=label, **style)
        ax.scatter(
            claimed[~solid],
            achieved[~solid],
            s=12,
            facecolors="none",
            edgecolors=style["color"],
            alpha=0.45,
        )
        shares, edges = np.histogram(confidence, bins, (0, 1))
        histogram.stairs(shares / len(part), edges, **style)
    # The histogram takes the strip below zero.
    ax.set(xlim=(0, 1.02), ylim=(-0.3, 1.03), yticks=np.linspace(0, 1, 6), xlabel="Confidence")
    ax.spines["left"].set_bounds(0, 1)
    ax.yaxis.label.set_y(0.6)
    histogram.set(yscale="log", ylim=(2e-3, 1.1), yticks=[0.01, 0.1, 1])
    histogram.minorticks_off()
    histogram.tick_params(labelbottom=False)
    for axis in (ax.xaxis, ax.yaxis, histogram.yaxis):
        axis.set_major_formatter(PercentFormatter(1, decimals=0))
    legend(ax, loc="upper left")
    return ax


@or_probs_and_labels
def risk_coverage(prediction: Predictions, ax: Axes | None = None) -> Axes:
    """The error rate that is left when only the most confident images are kept."""
    groups = list(series(prediction))
    ax = axes(ax, "Images kept, most confident first", "Error rate among them")
    for label, part, style in groups:
        kept, risk = metrics.risk_coverage(part.rank_scores.max(1), part.correct.numpy())
        start = len(kept) // 50  # One early mistake would set the scale.
        ax.plot(kept[start:], risk[start:], label=label, **style)
    ax.set_xlim(0, 1)
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    legend(ax, loc="upper left")
    return ax


def entropy(prediction: Predictions, ax: Axes | None = None, epistemic: bool = False) -> Axes:
    """The spread of the predictive entropy, or of its epistemic part, in each domain."""
    groups = list(series(prediction, labelled=False))
    ax = axes(
        ax,
        f"{'Mutual information' if epistemic else 'Predictive entropy'} (nats)",
        size=(5.2, min(12, max(3.8, 1 + 0.17 * len(groups)))),
    )
    for row, (_, part, style) in enumerate(groups):
        values = (part.mutual_information if epistemic else part.entropy).numpy()
        low, q1, median, q3, high = np.quantile(values, [0.05, 0.25, 0.5, 0.75, 0.95])
        ax.hlines(row, low, high, color=style["color"], linewidth=1.2)
        ax.barh(row, q3 - q1, 0.45, q1, color=style["color"], alpha=0.6)
        ax.plot(
            median,
            row,
            "o",
            color="white",
            markeredgecolor="black",
            markersize=5,
            clip_on=False,
            zorder=4,
        )
    ax.set_yticks(
        range(len(groups)),
        [plain(part.domains[0]) if "alpha" in style else label for label, part, style in groups],
    )
    ax.set(xlim=(0, None), ylim=(len(groups) - 0.5, -0.5))
    ax.grid(axis="y", visible=False)
    ax.locator_params(axis="x", nbins=5)
    ax.set_title("Median, quartiles, and 5th to 95th percentile", fontsize=8.5, color=GREY)
    return ax


@or_probs_and_labels
def confusion(prediction: Prediction | tuple[Any, Any], ax: Axes | None = None) -> Axes:
    """The share of each true class that went to each prediction. Unknown classes get rows too."""
    prediction = as_prediction(prediction)
    _ = prediction.labels  # Raises if there are none.
    classes, labels = prediction.classes, prediction.images["label"]
    rows = classes + natural_order(set(labels) - set(classes))
    counts = np.zeros((len(rows), len(classes)))
    np.add.at(
        counts,
        (
            labels.map({n: i for i, n in enumerate(rows)}).to_numpy(int),
            prediction.answers,
        ),
        1,
    )
    shares = counts / counts.sum(1, keepdims=True).clip(min=1)
    side = min(11.0, max(4.2, 1.6 + 0.14 * len(rows)))
    ax = axes(ax, "Predicted", "True", size=(side + 0.9, side))
    ax.grid(False)
    image = ax.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    ax.figure.colorbar(image, ax=ax, shrink=0.7, format=PercentFormatter(1)).ax.tick_params(
        labelsize=8
    )
    every, size = math.ceil(len(rows) / 70), 9 if len(rows) <= 20 else 6.5
    names = [plain(name, 20) for name in rows]
    turn = (
        {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
        if len(rows) <= 20
        else {"rotation": 90}
    )
    ax.set_xticks(
        range(0, len(classes), every), names[: len(classes) : every], fontsize=size, **turn
    )
    ax.set_yticks(range(0, len(rows), every), names[::every], fontsize=size)
    for row, column in np.argwhere(counts) if len(rows) <= 12 else []:
        colour = "white" if shares[row, column] > 0.5 else "black"
        ax.text(
            column,
            row,
            f"{counts[row, column]:.0f}",
            ha="center",
            va="center",
            fontsize=8,
            color=colour,
        )
    return ax


def gallery(
    prediction: Prediction,
    data: Data | None = None,
    kind: Literal["uncertain", "wrong"] = "uncertain",
    count: int = 12,
    ax: Axes | None = None,
) -> Axes:
    """The least certain images, or the most confidently wrong ones.

    Pictures come from ``data`` if given, and otherwise from the predicted paths.
    """
    if kind not in ("uncertain", "wrong"):
        raise unknown("kind of gallery", kind, ["uncertain", "wrong"])
    order = (prediction.entropy if kind == "uncertain" else prediction.confidence).argsort(
        descending=True, stable=True
    )
    if kind == "wrong":
        order = order[~prediction.correct[order]]
    shown = prediction.select(order[:count])
    examples = dict(zip(data.table["path"], data.examples)) if data is not None else {}
    pictures = [(examples.get(path) or ImageFile(path)).content() for path in shown.images["path"]]
    if any(isinstance(picture, np.ndarray) for picture in pictures):
        raise PyvilError("a gallery needs images, and these are feature vectors")
    columns = min(count, 4)
    rows = max(1, math.ceil(len(shown) / columns))
    ax = axes(ax, size=(1.35 * columns, 1.6 * rows))
    ax.set_axis_off()
    if not len(shown):
        ax.text(0.5, 0.5, "No mistakes", ha="center", va="center", color=GREY)
    captions = zip(pictures, shown.answer_names, shown.confidence, shown.images["label"])
    for index, (picture, predicted, confidence, label) in enumerate(captions):
        row, column = divmod(index, columns)
        cell = ax.inset_axes(
            ((column + 0.04) / columns, 1 - (row + 0.76) / rows, 0.92 / columns, 0.76 / rows)
        )
        picture.thumbnail((256, 256))
        cell.imshow(picture)
        cell.set(xticks=[], yticks=[])
        cell.spines[:].set_color("#CCCCCC")
        truth = f"\ntrue: {plain(label, 14)}" if label else ""
        cell.set_xlabel(f"{plain(predicted, 14)} ({confidence:.0%}){truth}", fontsize=8, labelpad=2)
    return ax

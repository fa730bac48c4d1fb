"""Each class against the rest, as a screening test is judged. What is not defined is ``None``."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pyvil.analysis.calibration import Calibration
from pyvil.analysis.guarantees import share_interval
from pyvil.analysis.metrics import group_codes
from pyvil.analysis.ranking import Ranking
from pyvil.analysis.target import Target
from pyvil.errors import PyvilError

AREAS = ("auroc", "auprc")
SHARES = ("sensitivity", "specificity", "ppv", "npv")
_TAIL = 0.025
_ABSENCE = re.compile(
    r"(no|non|not|without|un)([ _-].*)?|normal|neg(ative)?|healthy|benign|control|intact|absent|"
    r"good|ok|other|false|0"
)


@dataclass(frozen=True)
class OperatingPoint:
    """When an image is called a class: if that is its top class, or else from a ``threshold``."""

    #: The one class that the threshold concerns; without it, each class against the rest.
    positive: str | None = None
    threshold: float | None = None

    def settled(self, target: Target, calibration: Calibration) -> "OperatingPoint":
        """Checked, and completed by the class and the threshold at which a calibrated run flags."""
        if self.threshold is not None and not 0 <= self.threshold <= 1:
            raise PyvilError(f"threshold is {self.threshold}; it is a probability, such as 0.2")
        positive = calibration.positive
        if self.positive is not None:
            positive = target.screened(str(self.positive))[0]
        is_flagged = positive == calibration.positive and self.threshold is None
        return OperatingPoint(
            positive, calibration.flag_threshold if is_flagged else self.threshold
        )

    @property
    def decides(self) -> bool:
        """Whether it gives each image one answer, which need not be the most probable."""
        return self.positive is not None and self.threshold is not None

    def answers(
        self, probs: np.ndarray, decide: Callable[[np.ndarray], np.ndarray], classes: Sequence[str]
    ) -> np.ndarray:
        """``positive`` from its threshold, and otherwise what ``decide`` makes of the rest."""
        if not self.decides:
            return decide(probs)
        index = classes.index(str(self.positive))
        rest = np.where(np.arange(len(classes)) == index, 0, probs + np.finfo(float).tiny)
        otherwise = decide(rest / rest.sum(1, keepdims=True))
        return np.where(probs[:, index] >= self.threshold, index, otherwise)

    def calls(self, probs: np.ndarray, answers: np.ndarray, classes: Sequence[str]) -> np.ndarray:
        """``[images, classes]``: whether an image with that answer is called that class."""
        calls = answers[:, None] == np.arange(len(classes))
        if self.threshold is None:
            return calls
        if self.positive is None:
            return probs >= self.threshold
        if self.positive not in classes:  # It covers several, and is scored apart.
            return calls
        index = classes.index(str(self.positive))
        calls[:, index] = probs[:, index] >= self.threshold
        if len(classes) == 2:
            calls[:, 1 - index] = ~calls[:, index]
        return calls

    def leading_class(self, classes: Sequence[str]) -> str | None:
        """``positive``; or else, of two classes, the one whose name says that something is there.

        This only orders what is shown, always beside the class's name, and decides nothing.
        """
        if self.positive is not None:
            return str(self.positive)
        if len(classes) != 2:
            return None
        first, second = (bool(_ABSENCE.fullmatch(name.casefold())) for name in classes)
        return classes[0] if second and not first else classes[1]

    def __str__(self) -> str:
        if self.threshold is None:
            return "Each image is called its predicted class."
        name = "a class" if self.positive is None else f"'{self.positive}'"
        return f"An image is called {name} from a probability of {100 * self.threshold:.3g}%."


def screening_metrics(
    scores: np.ndarray,
    labels: np.ndarray,
    calls: np.ndarray,
    classes: Sequence[str],
    groups: Any = None,
) -> dict[str, Any]:
    """``classes`` has each one's figures; ``auroc`` and ``auprc`` average those that are defined.

    :param scores: what ranks the images for each class.
    :param groups: if given, 95% ``intervals`` that allow for them are added at both levels.
    """
    codes = None if groups is None else group_codes(groups)
    rows, bounds = {}, []
    for index, name in enumerate(classes):
        is_positive = labels == index
        row = call_metrics(is_positive, calls[:, index], codes)
        row |= dict.fromkeys(AREAS)
        draws = None
        if 0 < row["n"] < len(labels):
            ranking = Ranking.of(scores[:, index], is_positive)
            row |= dict(zip(AREAS, ranking.areas().tolist()))
            if codes is not None and codes.any():
                bounds.append(draws := ranking.bounds(codes))
        if codes is not None:
            row["intervals"] = row.pop("intervals") | _area_intervals(draws)
        rows[name] = row
    defined = [row for row in rows.values() if row["auroc"] is not None]
    means = {n: float(np.mean([row[n] for row in defined])) if defined else None for n in AREAS}
    if codes is None:
        return means | {"classes": rows}
    intervals = _area_intervals(np.mean(bounds, axis=0) if bounds else None)
    return means | {"intervals": intervals, "classes": rows}


def call_metrics(
    is_positive: np.ndarray, is_called: np.ndarray, groups: np.ndarray | None = None
) -> dict[str, Any]:
    """Sensitivity, specificity, PPV and NPV; with ``groups``, also their intervals."""
    # With one side absent, the predictive values would be 0 or 1 whatever the model does.
    has_both = 0 < is_positive.sum() < len(is_positive)
    among = [is_positive, ~is_positive, is_called & has_both, ~is_called & has_both]
    right, row = is_called == is_positive, dict[str, Any](n=int(is_positive.sum()))
    row |= {n: float(right[rows].mean()) if rows.any() else None for n, rows in zip(SHARES, among)}
    if groups is not None:
        has_several = group_codes(groups).any()  # One group shows nothing of another.
        row["intervals"] = {
            name: list(share_interval(right[rows], groups[rows]))
            if rows.any() and has_several
            else None
            for name, rows in zip(SHARES, among)
        }
    return row


def describe(metrics: dict[str, Any], name: str) -> str:
    """One figure and its interval, as ``81.2% (70.1 to 89.4)``."""
    if metrics[name] is None:
        return "not defined"
    factor, digits, sign = (100, 1, "%") if name in ("accuracy", *SHARES) else (1, 3, "")
    ends = [f"{factor * end:.{digits}f}" for end in metrics["intervals"][name] or []]
    figure = f"{factor * metrics[name]:.{digits}f}{sign}"
    return f"{figure} ({' to '.join(ends)})" if ends else figure


def _area_intervals(bounds: np.ndarray | None) -> dict[str, list[float] | None]:
    if bounds is None:
        return dict.fromkeys(AREAS)
    low, high = np.quantile(bounds[0], _TAIL, axis=1), np.quantile(bounds[1], 1 - _TAIL, axis=1)
    return dict(zip(AREAS, np.column_stack([low, high]).tolist()))

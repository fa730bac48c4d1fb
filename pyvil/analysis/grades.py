"""One of several grades, which have an order."""

import re
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyvil.analysis.metrics import group_codes
from pyvil.analysis.target import Target, listed_names
from pyvil.data.indexing.index import Data
from pyvil.errors import listing
from pyvil.models.likelihoods import AdjacentGrades, Likelihood

_OR_WORSE = " or worse"
_SEVERITIES = "none normal low mild medium moderate high severe proliferative".split()  # noqa: SIM905
#: More numbered classes than this are probably no grades, but digits or the like.
_MOST_LIKELY = 6
_RESAMPLES, _TAILS = 1000, [0.025, 0.975]


class Grades(Target, name="grades"):
    """``grades="none,mild,severe"``. To screen for a grade is to screen for it or any worse."""

    flag = "the classes are grades, in this order, such as none,mild,severe"
    figures: ClassVar[Mapping[str, str]] = {"kappa": "Kappa", "mae": "Mean error in grades"}
    # Two readers seldom give 90% of images the same grade. This is "substantial" agreement.
    required: ClassVar[Mapping[str, Any]] = {"min_kappa": 0.6}
    # Along the one line of the grades, a site's shift and its mix are hard to tell apart, and no
    # grade is a cluster of its own. So a site's inferred labels count for less than with classes.
    site_priors: ClassVar[Mapping[str, float]] = {
        "order": 1.0,
        "levelling": 0.3,
        "source_trust": 0.6,
        "inferred_labels": 3.0,
        "firmness": 1.0,
        "trust_spread": 0.35,
        "temperature_spread": 0.3,
        "trusts_views": False,  # Readers disagree on an image that every view grades alike.
    }

    @classmethod
    def classes_for(cls, labels: list[str], argument: str) -> list[str]:
        """Those that were listed."""
        return listed_names(argument, "grades", least=2)

    def check(self, data: Data) -> None:
        """Refuse a label that is no grade, since nothing says how wrong an answer to it is."""
        known, advice = {"", *self.classes}, f"the grades are {listing(self.classes, 20)}"
        data.refuse(
            each not in known and f"has '{each}', and {advice}" for each in data.table["label"]
        )

    def likelihood(self) -> Likelihood:
        """One score for an image, and a cut between each two grades."""
        return AdjacentGrades(len(self.classes))

    def decide(self, probs: np.ndarray) -> np.ndarray:
        """The median grade, which has the least expected error."""
        return (probs.cumsum(1)[:, :-1] < 0.5).sum(1)

    def set_scores(self, probs: Tensor) -> Tensor:
        """They fall away on both sides of the median, so that a set is a range that holds it."""
        below = probs.new_ones(len(self.classes), len(self.classes)).triu()
        up_to, down_to = probs @ below, probs @ below.T
        is_median = (up_to >= 0.5) & (up_to - probs < 0.5)
        return torch.minimum(up_to, down_to).where(~is_median, 1.0)

    def completed(self, sets: Tensor) -> Tensor:
        """A threshold for each grade could leave gaps."""
        marks = sets.float()
        below = marks.new_ones(len(self.classes), len(self.classes)).triu()
        return (marks @ below > 0) & (marks @ below.T > 0)

    def screened(self, positive: str) -> tuple[str, list[int]]:
        """That grade and all above it. The lowest stands alone."""
        grade, (first,) = super().screened(positive.removesuffix(_OR_WORSE))
        worse = list(range(first, len(self.classes)))
        return (grade + _OR_WORSE, worse) if 0 < first < worse[-1] else (grade, [first])

    def metrics(self, probs: np.ndarray, labels: np.ndarray) -> dict[str, Any]:
        """With ``kappa`` and ``mae``."""
        found = _agreement(_terms(self.decide(probs), labels).sum().to_frame().T).iloc[0]
        own = {name: None if np.isnan(value) else float(value) for name, value in found.items()}
        return super().metrics(probs, labels) | own

    def intervals(self, probs: np.ndarray, labels: np.ndarray, groups: Any) -> dict[str, Any]:
        """From resampling the groups."""
        totals = _terms(self.decide(probs), labels).groupby(group_codes(groups)).sum()
        if (count := len(totals)) < 2:  # One patient shows nothing of another.
            return dict.fromkeys(self.figures)
        # A few labels may hold no gross error. Two more groups make one each, by half the scale.
        unmet = _terms(*np.eye(2) * (len(self.classes) // 2)) * totals["n"].mean()
        rng, values = np.random.default_rng(0), np.concatenate([totals, unmet])
        drawn = [values[rng.integers(count + 2, size=count)].sum(0) for _ in range(_RESAMPLES)]
        ends = _agreement(pd.DataFrame(drawn, columns=totals.columns)).quantile(_TAILS)
        return {name: None if each.isna().any() else each.tolist() for name, each in ends.items()}

    def columns(self, probs: Tensor) -> dict[str, Any]:
        """With ``expected_grade``, which counts from 0."""
        expected = probs @ torch.arange(len(self.classes)).to(probs)
        return super().columns(probs) | {"expected_grade": expected.numpy()}


def likely_order(classes: list[str]) -> str | None:
    """What to give ``--grades``, if these names count up or are the usual words for severity."""
    if len(classes) < 3:
        return None
    words = [name.casefold() for name in classes]
    if set(words) <= set(_SEVERITIES):
        return ",".join(sorted(classes, key=lambda name: _SEVERITIES.index(name.casefold())))
    found = [re.fullmatch(r"(?:(?:grade|stage|level|score)[ _-]?)?([0-9])", word) for word in words]
    numbers = [int(each[1]) for each in found if each]
    counts_up = len(numbers) == len(classes) <= _MOST_LIKELY and (np.diff(numbers) == 1).all()
    return ",".join(classes) if counts_up else None


def _terms(answers: np.ndarray, labels: np.ndarray) -> pd.DataFrame:
    """Each image's part of the sums from which both figures follow."""
    errors = answers - labels
    terms = {"n": 1, "answer": answers, "label": labels, "squares": answers**2 + labels**2}
    return pd.DataFrame(terms | {"absolute": abs(errors), "squared": errors**2}, dtype=float)


def _agreement(sums: pd.DataFrame) -> pd.DataFrame:
    """Cohen's kappa with quadratic weights, and the mean absolute error."""
    by_chance = sums["squares"] - 2 * sums["answer"] * sums["label"] / sums["n"]
    kappa = 1 - sums["squared"] / by_chance.where(by_chance > 1e-9)
    return pd.DataFrame({"kappa": kappa, "mae": sums["absolute"] / sums["n"]})

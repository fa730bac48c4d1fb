"""Whether one model beats another on the same labelled images."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import scipy

from pyvil.analysis.metrics import group_codes, proper_scores
from pyvil.analysis.prediction import Prediction
from pyvil.analysis.ranking import Ranking
from pyvil.errors import PyvilError, listing

_LEVEL = 0.05
#: Fewer groups than this cannot show how much groups differ.
_LEAST_GROUPS = 5
#: A class of few groups seldom shows how far out one can lie. So the AUROC's variance counts up to
#: ``_UNMET`` more, each as far out as the furthest; from ``_MANY_GROUPS`` on it is DeLong's.
_UNMET, _MANY_GROUPS = 4, 30
#: Each measure's name, and the sign of a difference that favours the second model.
MEASURES = {"accuracy": ("accuracy", 1), "nll": ("NLL", -1), "auroc": ("AUROC", 1)}
_KEYS = ("first", "second", "difference", "low", "high", "standard_error", "p_value")

_Difference = dict[str, float | None]


@dataclass(frozen=True)
class Comparison:
    """What :func:`pyvil.compare` returns.

    Each measure has its value for the ``first`` and the ``second`` model, the ``difference`` of the
    second minus the first, its 95% interval from ``low`` to ``high``, its ``standard_error`` and a
    ``p_value``. What is not defined is ``None``.
    """

    #: How many labels it rests on, and from how many patients or other groups.
    n: int
    groups: int
    accuracy: _Difference = field(repr=False)
    nll: _Difference = field(repr=False)
    auroc: _Difference = field(repr=False)
    #: ``first`` or ``second``; ``None`` if the labels cannot tell, or if the measures disagree.
    better: str | None
    sentence: str
    #: For panels, that of each finding. The measures above are their means.
    findings: dict[str, "Comparison"] = field(default_factory=dict, repr=False)

    @classmethod
    def of(
        cls,
        first: Prediction,
        second: Prediction,
        names: Sequence[str] = ("the first run", "the second run"),
    ) -> "Comparison":
        """From two predictions of the same images, in the same order.

        A class that one lacks counts as its error. The NLL and the AUROC are of shared classes.
        """
        if list(first.images["label"]) != list(second.images["label"]):
            raise PyvilError("the two predictions are not of the same images in the same order")
        shared = shared_classes(first.classes, second.classes)
        both, groups = (first, second), group_codes(first.groups)
        labels = first.target.without([n for n in first.classes if n not in shared]).encode(
            first.images["label"]
        )
        columns, known = [list(map(p.classes.index, shared)) for p in both], labels >= 0
        probs = [p.exact_probs[:, c] for p, c in zip(both, columns)]
        nll = [proper_scores(p / p.sum(1, keepdims=True), labels)[0][known] for p in probs]
        scores = [p.rank_scores[:, c] for p, c in zip(both, columns)]
        found = {
            "accuracy": _of_means([p.correct.numpy() for p in both], groups, unseen=1),
            "nll": _of_means(nll, groups[known]),
            "auroc": _of_aurocs(scores, labels, groups),
        }
        count = int(groups.max()) + 1
        better, sentence = _judge(found, names, count)
        return cls(len(labels), count, **found, better=better, sentence=sentence, findings={})

    @classmethod
    def of_findings(cls, each: dict[str, "Comparison"], names: Sequence[str]) -> "Comparison":
        """The intervals are as wide as if the findings always erred together."""
        groups, found = min(part.groups for part in each.values()), {}
        for key in MEASURES:
            table = pd.DataFrame([getattr(part, key) for part in each.values()], dtype=float)
            table = table.dropna(subset="difference").mean(skipna=False)
            error, both = table["standard_error"], table[["first", "second"]].to_numpy()
            found[key] = _difference(both, None if np.isnan(error) else error**2, groups - 1)
            found[key] = dict.fromkeys(_KEYS) if np.isnan(both).any() else found[key]
        better, sentence = _judge(found, names, groups)
        if better is None and len(sides := {part.better for part in each.values()}) == 1:
            better = sides.pop()
            sentence = f"The {better} run is better for every finding." if better else sentence
        sentence += "".join(f"\n- {name}: {part}" for name, part in each.items())
        most = max(each.values(), key=lambda part: part.n)
        return cls(most.n, most.groups, **found, better=better, sentence=sentence, findings=each)

    def is_no_worse(self, margin: float) -> bool:
        """Whether the labels show that the second loses less accuracy than this, such as 0.02.

        That must hold for every finding.
        """
        check_margin(margin)
        if self.findings:
            return all(each.is_no_worse(margin) for each in self.findings.values())
        return (low := self.accuracy["low"]) is not None and low > -margin

    def to_dict(self) -> dict[str, Any]:
        """As ``pyvil compare --json`` prints it."""
        return asdict(self)

    def __str__(self) -> str:
        return self.sentence


def check_margin(margin: float) -> None:
    if not 0 <= margin < 1:
        raise PyvilError(f"the margin is {margin}; it is a share of accuracy, such as 0.02")


def shared_classes(first: Sequence[str], second: Sequence[str]) -> list[str]:
    """In the first's order. Runs that share none are refused."""
    if not (shared := [name for name in first if name in second]):
        check_same_classes(first, second)
    return shared


def check_same_classes(first: Sequence[str], second: Sequence[str]) -> None:
    if set(first) != set(second):
        raise PyvilError(
            f"the runs have different classes: {listing(first)}, and {listing(second)}"
        )


def _of_means(values: list[np.ndarray], groups: np.ndarray, unseen: float = 0) -> _Difference:
    """:param unseen: the least that an image yet to be met could add to the difference."""
    if not len(groups):
        return dict.fromkeys(_KEYS)
    gaps, means = values[1].astype(float) - values[0], np.mean(values, axis=1)
    if len(np.unique(groups)) < _LEAST_GROUPS:
        return _difference(means)
    totals, freedom = _group_totals((gaps - gaps.mean()) / len(gaps), groups, groups.max() + 1)
    # Two more groups, each as far out as the furthest. For images, that is Bonett and Price (2012).
    furthest = max(np.abs(totals).max(), unseen / len(gaps))
    return _difference(means, np.square(totals).sum() + 2 * furthest**2, freedom)


def _of_aurocs(scores: list[np.ndarray], labels: np.ndarray, groups: np.ndarray) -> _Difference:
    """DeLong's variance, summed within groups (Obuchowski, 1997), with Welch's degrees of freedom.

    With more than two classes it is that of the mean over classes, each against the rest.
    """
    present = [c for c in range(scores[0].shape[1]) if 0 < (labels == c).sum() < len(labels)]
    if not present:
        return dict.fromkeys(_KEYS)
    areas, influence = np.zeros(2), np.zeros(len(labels))
    for index in present:
        is_positive = labels == index
        first, second = (Ranking.of(s[:, index], is_positive).placements() for s in scores)
        own = np.array([first[is_positive].mean(), second[is_positive].mean()])
        side = np.where(is_positive, is_positive.sum(), (~is_positive).sum())
        influence += (second - first - (own[1] - own[0])) / side / len(present)
        areas += own / len(present)
    strata = [labels == index for index in np.unique(labels)]
    fewest = min(len(np.unique(groups[labels == index])) for index in present)
    if fewest < _LEAST_GROUPS:
        return _difference(areas)
    parts = [
        _group_totals(influence[rows] - influence[rows].mean(), groups[rows], groups.max() + 1)
        for rows in strata
    ]
    totals, freedoms = map(np.array, zip(*parts))
    shares = np.square(totals).sum(1) + 1e-100
    freedom = min(shares.sum() ** 2 / (shares**2 / freedoms).sum(), _freedom(np.bincount(groups)))
    squares, unmet = np.square(totals.sum(0)), _UNMET * max(1 - fewest / _MANY_GROUPS, 0)
    return _difference(areas, squares.sum() + unmet * squares.max(), freedom)


def _group_totals(values: np.ndarray, groups: np.ndarray, count: int) -> tuple[np.ndarray, float]:
    """Of centred values. A large group pulls the centre towards itself, which is undone here."""
    sizes = np.bincount(groups, minlength=count)
    totals = np.bincount(groups, values, count) / np.sqrt((1 - sizes / len(values)).clip(min=1e-9))
    return totals, _freedom(sizes)


def _freedom(sizes: np.ndarray) -> float:
    """One less than the number of equal groups that these are worth (Kish, 1965)."""
    return max(sizes.sum() ** 2 / np.square(sizes).sum() - 1, 1)


def _difference(both: np.ndarray, variance: float | None = None, freedom: float = 1) -> _Difference:
    first, second = both.tolist()
    gap = second - first
    values: list[float | None] = [first, second, gap, None, None, None, None]
    if variance is not None:
        error, student = float(np.sqrt(variance)), scipy.stats.t(freedom)
        reach = float(student.isf(_LEVEL / 2)) * error
        p_value = float(2 * student.sf(abs(gap) / max(error, 1e-12)))
        values[3:] = gap - reach, gap + reach, error, p_value
    return dict(zip(_KEYS, values))


def _judge(
    found: dict[str, _Difference], names: Sequence[str], groups: int
) -> tuple[str | None, str]:
    """The three measures share the 5% risk of a false finding, after Bonferroni."""
    wins: list[list[str]] = [[], []]
    leans = []
    for key, (name, sign) in MEASURES.items():
        gap, p_value = found[key]["difference"], found[key]["p_value"]
        if gap is not None and p_value is not None and p_value < _LEVEL:
            side = int(sign * gap > 0)
            if p_value < _LEVEL / len(MEASURES):
                wins[side].append(name)
            else:
                leans.append(f"{name} leans towards {names[side]}")
    first, second = (" and ".join(each) for each in wins)
    if first and second:
        return None, f"They differ both ways: {names[0]} wins in {first}, {names[1]} in {second}."
    if first or second:
        side = int(bool(second))
        sentence = f"These labels show that {names[side]} is better, in {first or second}."
        return ("first", "second")[side], sentence
    why = f", though {' and '.join(leans)}" if leans else ""
    if groups < _LEAST_GROUPS:
        why = f": that takes {_LEAST_GROUPS} patients or groups, and they come from {groups}"
    return None, f"These labels cannot tell which run is better{why}."

"""Labels that follow a run's own referrals: knowing them, and what they can still show."""

from dataclasses import dataclass

import numpy as np
import scipy

from pyvil.analysis.guarantees import one_per_group, share_interval
from pyvil.analysis.novelty import NOVEL
from pyvil.analysis.prediction import Prediction
from pyvil.analysis.screening import OperatingPoint

#: A random sample is taken for a chosen one less often than this.
_CHANCE = 1e-3
#: Chosen labels are at least this many times as common on one side of the referral as on the other.
_LOPSIDED = 3
#: A run that refers nothing still tells chosen labels from the rest by its confidence, this well.
_APART = 0.8
_NEARLY_ALL = 0.97


@dataclass(frozen=True)
class PromiseAudit:
    """How often a run is wrong on the images that it answers by itself, beside its promise."""

    #: How many labelled images it answered.
    n: int
    error: float
    #: The 95% interval.
    low: float
    high: float
    max_error: float
    #: ``kept`` or ``broken``, if the whole interval lies on that side; otherwise ``undecided``.
    promise: str
    #: Whether random labels of the site calibrated it. Otherwise the limit was only an aim.
    is_guaranteed: bool

    @classmethod
    def of(cls, sample: Prediction) -> "PromiseAudit | None":
        """From a random sample of all images or of those answered; ``None`` without a promise."""
        limit = sample.calibration.max_error
        if limit is None or not len(sample) or sample.referred.all():
            return None
        # The promise concerns the answers that `predict` gives, whatever the rule.
        answered = sample.select(~sample.referred).decided_by(OperatingPoint())
        is_wrong = ~answered.correct.numpy()
        low, high = share_interval(is_wrong, answered.groups)
        promise = "broken" if low > limit else "kept" if high <= limit else "undecided"
        is_guaranteed = sample.calibration.guarantee == "sample"
        return cls(len(answered), float(is_wrong.mean()), low, high, limit, promise, is_guaranteed)

    def __str__(self) -> str:
        kind = "promise" if self.is_guaranteed else "aim"
        limit = f"the {kind} of at most {100 * self.max_error:.4g}%"
        finding = {"kept": "keeps", "broken": "breaks", "undecided": "neither proves nor breaks"}
        return (
            f"Of the {self.n:,} labelled images that it answers by itself, {self.error:.1%} are "
            f"wrong (95% interval {self.low:.1%} to {self.high:.1%}), which "
            f"{finding[self.promise]} {limit}."
        )


def follows_referrals(labelled: Prediction, unlabelled: Prediction) -> np.ndarray | None:
    """If the run's doubt chose what was labelled, which of those it referred; else ``None``."""
    if not len(labelled):
        return None
    c = labelled.calibration
    chosen, rest = (p.select(one_per_group(p.groups)) for p in (labelled, unlabelled))
    if c.referral_threshold is not None and not c.refers_everything:
        is_chosen = _is_lopsided(chosen, rest) or _is_one_sided(chosen)
        if is_chosen:
            return labelled.referred.numpy()
    if len(rest):
        test = scipy.stats.mannwhitneyu(rest.confidence, chosen.confidence, alternative="greater")
        if test.pvalue < _CHANCE and test.statistic >= _APART * len(rest) * len(chosen):
            return np.ones(len(labelled), dtype=bool)
    return None


def _is_lopsided(chosen: Prediction, rest: Prediction) -> bool:
    """Against the images of the same batch that have no label."""
    table = np.array([_sides(chosen), _sides(rest)])
    rates = table[0] / table.sum(0).clip(min=1)
    return bool(rates.max() >= _LOPSIDED * rates.min()) and _differs(table)


def _is_one_sided(chosen: Prediction) -> bool:
    """Against the site's labels that calibrated the run. A changed site is referred as novel."""
    c, sides = chosen.calibration, _sides(chosen)
    is_strange = chosen.novelty is not None and (chosen.novelty > NOVEL).float().mean() > 0.9
    if c.fitted_on != "site" or c.referred is None or is_strange:
        return False
    usual = np.round(np.array([1 - c.referred, c.referred]) * (c.images or 0))
    is_one_sided = sides[0] <= (1 - _NEARLY_ALL) * len(chosen) or not sides[1]
    return is_one_sided and _differs(np.array([sides, usual]))


def _sides(prediction: Prediction) -> np.ndarray:
    """How many are answered, and how many referred."""
    return np.bincount(prediction.referred.numpy(), minlength=2)


def _differs(table: np.ndarray) -> bool:
    return bool(scipy.stats.fisher_exact(table).pvalue < _CHANCE)

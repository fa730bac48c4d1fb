"""Thresholds and intervals that keep their promise in small samples.

Each assumes that the labelled images are a random sample of those to come. Images of one group,
such as a patient, are not independent: :func:`one_per_group` picks some that are.
"""

import math
from typing import Any

import numpy as np
import scipy

from pyvil.analysis.metrics import check_probabilities, group_codes
from pyvil.errors import PyvilError

#: A threshold that no probability reaches.
NEVER = math.nextafter(1.0, 2.0)
_MOST_STARTS, _DRAWS = 4, 10_000
#: The shares of the images, surest first, for which the tightest limit is sought.
_KEPT = (1.0, 0.75, 0.5)


def check_share(name: str, value: float, example: float) -> None:
    """Refuse a setting that is not strictly between 0 and 1."""
    if not 0 < value < 1:
        raise PyvilError(f"{name} is {value}; it must lie between 0 and 1, such as {example}")


def one_per_group(groups: Any, seed: int = 0) -> np.ndarray:
    """The position of one image, drawn at random, of each group."""
    order = np.random.default_rng(seed).permutation(len(groups))
    return np.sort(order[np.unique(group_codes(groups)[order], return_index=True)[1]])


def share_interval(hits: Any, groups: Any = None, level: float = 0.95) -> tuple[float, float]:
    """An interval for a share, such as an accuracy, that holds for any number of groups.

    Without groups it is Clopper and Pearson's. With them it is Gaffke's (2005), which extends it:
    the groups get Dirichlet weights, beside one more that has yet to be met. That one is all wrong
    for the lower end, and all right for the upper. So a few patients never pass for many images.
    """
    hits, tail = np.asarray(hits).astype(float), (1 - level) / 2
    codes = np.arange(len(hits)) if groups is None else group_codes(groups)
    sizes, right = np.bincount(codes), np.bincount(codes, hits)
    if sizes.max() == 1:
        found, missed = right.sum(), len(hits) - right.sum()
        low = scipy.stats.beta.ppf(tail, found, missed + 1) if found else 0.0
        high = scipy.stats.beta.isf(tail, found + 1, missed) if missed else 1.0
        return float(low), float(high)
    # Groups that are alike share one draw, since a sum of exponentials is a gamma.
    pairs, alike = np.unique(right + 1j * sizes, return_counts=True)  # Far quicker than by rows.
    kinds = np.column_stack([pairs.real, pairs.imag])
    rng = np.random.default_rng(0)
    found, total = (rng.standard_gamma(alike, (_DRAWS, len(alike))) @ kinds).T
    unmet = rng.standard_exponential(_DRAWS) * sizes.max()
    low = np.quantile(found / (total + unmet), tail)
    return float(low), float(np.quantile((found + unmet) / (total + unmet), 1 - tail))


def images_needed(failures: float, confidence: float) -> int:
    """How many images, with no failure among them, show that failures are this rare."""
    return math.ceil(math.log(1 - confidence) / math.log(1 - failures))


def certified_referral(
    probs: Any, labels: Any, max_error: float, confidence: float = 0.9, answers: Any = None
) -> float:
    """A threshold such that, with this ``confidence``, the images kept err within ``max_error``.

    This is Learn-then-Test (Angelopoulos et al., 2021). From each of a few starts, thresholds are
    lowered image by image while an exact binomial test passes; the starts share the risk. If none
    passes, the threshold is above 1, and refers every image.

    :param answers: the class that is given to each image, if that is not its most probable.
    """
    check_share("confidence", confidence, 0.9)
    if not 0 <= max_error < 1:
        raise PyvilError(f"max_error is {max_error}; it must lie between 0 and 1, such as 0.05")
    probs, labels = check_probabilities(probs, labels)
    size = len(labels)
    if not max_error or size < (needed := images_needed(max_error, confidence)):
        return NEVER
    order = np.argsort(-probs.max(1))
    is_wrong = (probs.argmax(1) if answers is None else answers) != labels
    sure, errors = probs.max(1)[order], np.append(0, is_wrong[order].cumsum())
    # Given the first image that is left out, those above it are a random sample of what is kept.
    thresholds = np.append(np.nextafter(sure[1:], 2.0), 0.0)
    kept = np.searchsorted(-sure, -thresholds, side="right")
    starts = min(_MOST_STARTS, int(math.log2(size / needed)) + 1)
    risk = (1 - confidence) / starts
    passes = scipy.stats.binom.cdf(errors[kept], kept, max_error) <= risk
    best = NEVER
    for start in np.geomspace(min(images_needed(max_error, 1 - risk), size), size, starts):
        first = int(np.searchsorted(kept, round(start)))  # Tied images are kept together.
        if length := int(np.append(passes[first:], False).argmin()):
            best = min(best, float(thresholds[first + length - 1]))
    return best


def tightest_referral(
    sure: np.ndarray, wrong: np.ndarray, confidence: float = 0.9
) -> tuple[float, float]:
    """The lowest error limit that holds with this ``confidence``, and its threshold.

    It refers at most half of the images. The few thresholds tried share the risk, so the limit of
    each holds whichever is chosen.
    """
    ranked = np.append(np.nextafter(np.sort(sure)[::-1], 2.0), 0.0)
    risk, choices = (1 - confidence) / len(_KEPT), []
    for share in _KEPT:
        threshold = float(ranked[math.ceil(share * len(sure))])
        errors, kept = wrong[sure >= threshold].sum(), (sure >= threshold).sum()
        limit = scipy.stats.beta.isf(risk, errors + 1, kept - errors) if errors < kept else 1.0
        choices.append((math.ceil(100 * limit) / 100, threshold))
    return min(choices)


def labels_short(errors: int, kept: int, max_error: float, confidence: float) -> int:
    """The fewest further labels, all of them right, with which these would show ``max_error``."""
    needed = scipy.stats.nbinom.ppf(confidence, errors + 1, max_error) + errors + 1
    return max(int(needed) - kept, 1)


def class_thresholds(probs: Any, labels: Any, coverage: float) -> list[float]:
    """Conformal thresholds under which sets hold each class ``coverage`` of the time it is true.

    A class with too few images gets 0, and so is in every set.
    """
    check_share("coverage", coverage, 0.9)
    probs, labels, thresholds = np.asarray(probs, dtype=float), np.asarray(labels), []
    for index, column in enumerate(probs.T):
        truth = np.sort(column[labels == index])
        rank = math.floor((len(truth) + 1) * (1 - coverage) + 1e-9)
        thresholds.append(float(truth[rank - 1]) if rank else 0.0)
    return thresholds


def sensitivity_threshold(positives: Any, sensitivity: float, confidence: float = 0.9) -> float:
    """The highest score that, with this ``confidence``, flags ``sensitivity`` of all positives.

    ``positives`` are the scores of positive images, and the threshold is one of them: a tolerance
    limit (Wilks, 1941). If they are too few it is 0, and flags every image.
    """
    check_share("sensitivity", sensitivity, 0.95)
    check_share("confidence", confidence, 0.9)
    scores = np.sort(np.asarray(positives, dtype=float))
    missed = scipy.stats.binom.cdf(np.arange(len(scores)), len(scores), 1 - sensitivity)
    allowed = scores[missed <= 1 - confidence]
    return float(allowed[-1]) if len(allowed) else 0.0

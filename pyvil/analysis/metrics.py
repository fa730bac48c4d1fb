"""Accuracy, calibration and selective prediction, from probabilities and labels."""

from typing import Any

import numpy as np
import pandas as pd
import scipy

from pyvil.errors import PyvilError

BINS = 15


def classification_metrics(probs: Any, labels: Any, answers: Any = None) -> dict[str, Any]:
    """Metrics of ``probs [images, classes]`` against class indices, as fractions and nats.

    A label of -1 is a class that the model does not know. It counts as an error everywhere but in
    the NLL, which it would make infinite. A metric that is undefined is ``None``.

    :param answers: the class that is given to each image, if that is not its most probable.
    """
    probs, labels = check_probabilities(probs, labels)
    answers, rows = probs.argmax(1) if answers is None else answers, np.arange(len(probs))
    confidence, correct = probs[rows, answers], answers == labels
    nll, brier = proper_scores(probs, labels)
    sureness = rank_scores(probs, np.log(probs.clip(min=np.finfo(float).tiny)))[rows, answers]
    return {
        "n": len(labels),
        "accuracy": float(correct.mean()),
        "balanced_accuracy": mean_recall(correct, labels),
        "nll": float(np.nanmean(nll)) if (labels >= 0).any() else None,
        "brier": float(brier.mean()),
        "ece": calibration_error(confidence, correct),
        "ece_equal_mass": calibration_error(confidence, correct, equal_mass=True),
        "aurc": float(risk_coverage(sureness, correct)[1].mean()),
        "error_auroc": _auroc(-sureness, ~correct),
        "entropy": float(scipy.special.entr(probs).sum(1).mean()),
        "unknown_class": int((labels < 0).sum()),
    }


def rank_scores(probs: np.ndarray, logits: np.ndarray) -> np.ndarray:
    """What ranks images for each class: its probability, or its log-odds where that saturates."""
    before = np.logaddexp.accumulate(logits, axis=1)
    after = np.logaddexp.accumulate(logits[:, ::-1], axis=1)[:, ::-1]
    nothing = np.full((len(logits), 1), -np.inf)
    others = np.logaddexp(np.hstack([nothing, before[:, :-1]]), np.hstack([after[:, 1:], nothing]))
    # Those log-odds lie above 1 or below 0, so the two scales keep one order.
    return np.where((probs > 1 - 1e-6) | (probs < 1e-300), logits - others, probs)


def bootstrap_intervals(
    probs: Any,
    labels: Any,
    level: float = 0.95,
    resamples: int = 1000,
    seed: int = 0,
    groups: Any = None,
    answers: Any = None,
) -> dict[str, list[float]]:
    """Percentile intervals of accuracy, NLL, Brier score and ECE, resampling images or groups.

    A few bad images make much of the NLL and the Brier score, and a sample may lack its share of
    them. So both ends add one more group as large as the largest: for the upper end it is as bad as
    the worst, and for the lower it has no loss.
    """
    probs, labels = check_probabilities(probs, labels)
    codes = np.arange(len(labels)) if groups is None else group_codes(groups)
    if (count := codes.max() + 1) < 2:  # One group shows nothing of another.
        return {}
    answers = probs.argmax(1) if answers is None else answers
    confidence, correct = probs[np.arange(len(probs)), answers], answers == labels
    nll, brier = proper_scores(probs, labels)
    gaps = (confidence - correct)[:, None] * np.eye(BINS)[_bin_of(confidence, BINS)]
    each = pd.DataFrame(gaps).assign(n=1, known=labels >= 0, right=correct, nll=nll, brier=brier)
    totals, rng = each.groupby(codes).sum().astype(float), np.random.default_rng(seed)
    times = (
        np.bincount(rng.integers(count, size=count), minlength=count) for _ in range(resamples)
    )
    values = totals.to_numpy()
    drawn = pd.DataFrame(np.stack([row @ values for row in times]), columns=totals.columns)
    tails, unmet = [(1 - level) / 2, (1 + level) / 2], rng.standard_exponential(resamples)
    shares = {"accuracy": drawn["right"], "ece": drawn[list(range(BINS))].abs().sum(axis=1)}
    found = {name: (total / drawn["n"]).quantile(tails).tolist() for name, total in shares.items()}
    for loss, size in {"nll": "known", "brier": "n"}.items():
        if largest := totals[size].max():
            images, worst = drawn[size] + unmet * largest, (totals[loss] / totals[size]).max()
            ends = drawn[loss] / images, (drawn[loss] + unmet * largest * worst) / images
            found[loss] = [float(end.quantile(tail)) for end, tail in zip(ends, tails)]
    return found


def group_codes(groups: Any) -> np.ndarray:
    """A number for each image's group. An image whose group is ``""`` is a group of its own."""
    if isinstance(groups, np.ndarray) and groups.dtype.kind == "i":
        return pd.factorize(groups)[0]
    names = np.asarray(groups, dtype=object)
    codes = np.where(names == "", -1 - np.arange(len(names)), pd.factorize(names)[0])
    return pd.factorize(codes)[0]


def mean_recall(correct: np.ndarray, labels: np.ndarray) -> float:
    _, classes = np.unique(labels, return_inverse=True)
    return float((np.bincount(classes, correct) / np.bincount(classes)).mean())


def reliability_bins(
    confidence: np.ndarray, correct: np.ndarray, bins: int = BINS, equal_mass: bool = False
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The count, mean confidence and accuracy of each bin that holds an image."""
    if equal_mass:  # Ties share a bin, so that the order of the images cannot matter.
        index = (scipy.stats.rankdata(confidence, "min").astype(int) - 1) * bins // len(confidence)
    else:
        index = _bin_of(confidence, bins)
    count = np.bincount(index)
    used = count > 0
    means = (np.bincount(index, values)[used] / count[used] for values in (confidence, correct))
    return count[used], next(means), next(means)


def calibration_error(
    confidence: np.ndarray, correct: np.ndarray, equal_mass: bool = False
) -> float:
    """Top-label ECE over 15 bins."""
    count, claimed, achieved = reliability_bins(confidence, correct, equal_mass=equal_mass)
    return float(np.average(np.abs(claimed - achieved), weights=count))


def risk_coverage(confidence: np.ndarray, correct: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The share of images kept, most confident first, and the error rate among them."""
    _, level, count = np.unique(-confidence, return_inverse=True, return_counts=True)
    errors = np.repeat(np.bincount(level, ~correct) / count, count)  # Ties share their errors.
    kept = np.arange(1, len(errors) + 1)
    return kept / len(kept), errors.cumsum() / kept


def check_probabilities(probs: Any, labels: Any) -> tuple[np.ndarray, np.ndarray]:
    probs, labels = (x.detach().cpu() if hasattr(x, "detach") else x for x in (probs, labels))
    probs, labels = np.asarray(probs).astype(np.float64), np.asarray(labels)
    if not probs.size:
        raise PyvilError("there are no predictions to score: the set is empty")
    if probs.ndim != 2 or labels.shape != probs.shape[:1]:
        raise PyvilError(
            f"expected probabilities [images, classes] and labels [images], "
            f"but got {probs.shape} and {labels.shape}"
        )
    if not (probs >= 0).all() or not np.allclose(probs.sum(1), 1, atol=1e-2):
        raise PyvilError(
            "these are not probabilities: each row must be non-negative and sum to 1. "
            "If they are logits, apply a softmax first."
        )
    if labels.dtype.kind not in "iu" or labels.min() < -1 or labels.max() >= probs.shape[1]:
        raise PyvilError(f"labels must be class indices from 0 to {probs.shape[1] - 1}")
    return probs, labels.astype(np.int64)


def proper_scores(probs: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    truth = np.where(labels >= 0, probs[np.arange(len(labels)), labels], 0)
    nll = np.where(labels >= 0, -np.log(truth.clip(min=np.finfo(float).tiny)), np.nan)
    return nll, np.square(probs).sum(1) - 2 * truth + 1


def _bin_of(confidence: np.ndarray, bins: int) -> np.ndarray:
    return np.minimum((confidence * bins).astype(int), bins - 1)


def _auroc(score: np.ndarray, positive: np.ndarray) -> float | None:
    from sklearn.metrics import roc_auc_score

    return float(roc_auc_score(positive, score)) if 0 < positive.sum() < len(positive) else None

"""The share of each class among a patient's images, corrected for the model's errors.

Counted predictions have the shares ``true shares @ errors``, where ``errors[c, k]`` is how often an
image of class c is called k. Both are drawn from their Dirichlet posteriors, and each draw is
solved for the true shares, so the spread holds the doubt about the count and about the errors.
"""

import numpy as np

from pyvil.analysis.metrics import group_codes

_DRAWS, _STEPS, _TAIL = 400, 150, 0.025
#: Without labels, how many images of each class the model's own estimate of its errors is worth.
_OWN_ESTIMATE = 1.5
#: How many images of each class are added as if they had been called anything at all.
_ANYTHING = 1.0
_BATCH_CELLS = 500_000
#: With more classes, a patient's are solved for beside this many that could have passed for them.
_FEW_CLASSES, _RIVALS = 24, 4


def error_counts(
    predicted: np.ndarray, labels: np.ndarray, groups: np.ndarray, classes: int
) -> np.ndarray:
    """``[true, predicted]``, in as many independent images as they are worth for a new patient."""
    known = labels >= 0
    predicted, labels, codes = predicted[known], labels[known], group_codes(groups[known])
    counts = np.zeros((classes, classes))
    np.add.at(counts, (labels, predicted), 1)
    images = counts.sum(1, keepdims=True)
    # The correlation of two images of one class and patient, in whether they are called rightly.
    residuals = (predicted == labels) - (counts.diagonal() / images[:, 0].clip(min=1))[labels]
    cells = np.unique(codes * classes + labels, return_inverse=True)[1]
    sizes, squares = np.bincount(cells), np.square(residuals).sum()
    if not (pairs := (sizes * (sizes - 1)).sum()) or not squares:
        return counts
    covariance = (np.square(np.bincount(cells, residuals)).sum() - squares) / pairs
    correlation = np.clip(covariance / (squares / len(labels)), 0, 1)
    # It widens the estimate of the mean errors, and sets the new patient apart from that mean.
    return counts / (1 + correlation * (pairs / len(labels) + images))


def counted_shares(counted: np.ndarray, probs: np.ndarray) -> np.ndarray:
    """As :func:`corrected_shares`, where no label shows the errors.

    The errors that the model expects of itself set the interval. They are too rough to correct by.
    """
    expected = probs.T @ np.eye(probs.shape[1])[probs.argmax(1)] + np.eye(probs.shape[1])
    errors = _OWN_ESTIMATE * expected / expected.sum(1, keepdims=True)
    _, low, high = corrected_shares(counted, errors)
    shares = counted / counted.sum(1, keepdims=True)
    return np.stack([shares, np.minimum(low, shares), np.maximum(high, shares)])


def corrected_shares(counted: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """``[estimate, low, high]``, each ``[patients, classes]``, from the counted predictions."""
    rng, classes = np.random.default_rng(0), len(errors)
    kinds, kind = np.unique(counted, axis=0, return_inverse=True)
    weights = errors + _ANYTHING / classes
    # Jeffreys' prior, while it does not outweigh a few images.
    prior = min(0.5, 2 / classes)
    if classes > _FEW_CLASSES:
        usual = weights / weights.sum(1, keepdims=True)
        found = np.stack([_among_many(row, weights, usual, prior) for row in kinds], axis=1)
        return found[:, kind.ravel()]
    rates = np.stack([rng.dirichlet(row, _DRAWS) for row in weights], axis=1)
    parts = np.array_split(kinds + prior, -(-kinds.size * _DRAWS // _BATCH_CELLS))
    return np.concatenate([_solved(part, rates) for part in parts], axis=1)[:, kind.ravel()]


def _solved(counted: np.ndarray, rates: np.ndarray) -> np.ndarray:
    # Each patient has the same seed, so that their row does not depend on who else is in the file.
    called = np.stack([np.random.default_rng(1).dirichlet(n, _DRAWS) for n in counted], 1)
    shares = np.full_like(called, 1 / counted.shape[1])
    for _ in range(_STEPS):  # The EM algorithm for the most likely shares.
        shares *= (called / (shares @ rates + 1e-300)) @ rates.transpose(0, 2, 1)
    return _summary(shares)


def _among_many(
    counted: np.ndarray, weights: np.ndarray, usual: np.ndarray, prior: float
) -> np.ndarray:
    """One patient, with the classes that play no part pooled as one, so that they cost nothing."""
    rng, seen = np.random.default_rng(1), np.flatnonzero(counted)
    passes = np.where(counted > 0, np.inf, usual[:, seen] @ counted[seen])
    own = np.argsort(-passes, kind="stable")[: min(len(seen) + _RIVALS, len(counted) - 2)]
    rest = len(counted) - len(own)
    rows = np.column_stack([weights[:, own], weights.sum(1) - weights[:, own].sum(1)])
    rows = np.vstack([rows[own], np.delete(rows, own, axis=0).mean(0)])
    sizes = np.append(np.ones(len(own)), rest)
    calls = np.append(counted[own], counted.sum() - counted[own].sum()) + prior * sizes
    # The draws lie along the last axis, and the floors keep single precision from underflowing.
    rates = np.stack([rng.dirichlet(row, _DRAWS).T for row in rows]).clip(1e-9).astype("f4", "C")
    called = rng.dirichlet(calls, _DRAWS).T.clip(1e-9).astype("f4", "C")
    shares = np.outer(sizes / sizes.sum(), np.ones(_DRAWS)).astype("f4")
    for _ in range(_STEPS):
        shares *= np.einsum("kd,ckd->cd", called / np.einsum("cd,ckd->kd", shares, rates), rates)
        np.maximum(shares, 1e-9, out=shares)
    # One of the pooled classes has its part of their share.
    one = shares[-1] * rng.beta(prior, prior * (rest - 1), _DRAWS)
    found = np.repeat(_summary(one)[:, None], len(counted), axis=1)
    found[0], found[:, own] = shares[-1].mean() / rest, _summary(shares[:-1].T)
    return found


def _summary(shares: np.ndarray) -> np.ndarray:
    low, high = np.quantile(shares, [_TAIL, 1 - _TAIL], axis=0)
    # EM only approaches the edges.
    return np.stack([shares.mean(0), np.floor(1000 * low) / 1000, np.ceil(1000 * high) / 1000])

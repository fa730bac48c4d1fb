"""How features vary within a class, and how hard a classifier should try to ignore that.

An image's features stray from their class's mean by what sets the image apart, by its domain, and
by how it was taken. The covariance to be ignored weighs these, and adds what none of them shows::

    Σ = within + a·views + b·between + c·I
"""

import math
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot

VIEW_WEIGHTS = (0.3, 1.0, 3.0, 10.0)
#: b is this many times a, or else so large that the sources' differences are projected out.
_PER_VIEW, _PROJECTING = 3.0, 100.0
_RIDGES = (0.5, 0.05)
_TOLERANCE, _MOST_FOLDS = 0.25, 4


class Weights(NamedTuple):
    """a, b and c; the last is in units of the features' mean variance."""

    views: float
    between: float
    ridge: float


@dataclass(frozen=True)
class Variation:
    """``features = means[class] + offsets[class and domain] + residuals``."""

    means: Tensor
    offsets: Tensor
    residuals: Tensor
    #: Of each image, so that every class of every domain weighs the same.
    shares: Tensor

    @classmethod
    def of(cls, features: Tensor, labels: Tensor, domains: Tensor) -> "Variation":
        """``means`` has a row for each class that occurs, in order."""
        labels = labels.unique(return_inverse=True)[1]
        classes = int(labels.max()) + 1
        cells, cell, sizes = (domains * classes + labels).unique(
            return_inverse=True, return_counts=True
        )
        totals = features.new_zeros(len(cells), features.shape[1]).index_add_(0, cell, features)
        cell_means, members = totals / sizes[:, None], one_hot(cells % classes).to(features)
        means = members.T @ cell_means / members.sum(0)[:, None]
        shares = 1 / (len(cells) * sizes[cell])
        return cls(means, cell_means - members @ means, features - cell_means[cell], shares)

    def scatters(self, shifts: Tensor) -> Tensor:
        """The four parts of Σ, stacked, given the ``shifts`` that views cause."""
        within = self.residuals.T @ (self.shares[:, None] * self.residuals)
        views, between = (rows.T @ rows / len(rows) for rows in (shifts, self.offsets))
        return torch.stack([within, views, between, torch.eye(len(within))])


def covariance(scatters: Tensor, weights: Weights) -> Tensor:
    """Σ, from :meth:`Variation.scatters`."""
    return torch.tensordot(torch.tensor([1.0, *weights]), scatters, 1)


def choose_weights(
    features: Tensor,
    labels: Tensor,
    domains: Tensor,
    shifts: Tensor,
    view_weights: tuple[float, ...] = VIEW_WEIGHTS,
    between: bool = True,
) -> Weights:
    """The most invariance that costs left-out domains next to nothing, for unit-variance features.

    Views can erase what tells the classes apart, and domains can differ along it. The judge is the
    linear discriminant under Σ, which has a closed form. The worse the domains predict one another,
    the less they show of a further one, and so the more their verdict may be overruled.
    """
    candidates = [
        Weights(a, b * between, c)
        for a, c in product(view_weights, _RIDGES)
        for b in (_PER_VIEW * a, _PROJECTING)[: 1 + between]
    ]
    folds = (domains if domains.max() else torch.arange(len(domains))) % _MOST_FOLDS
    scales, losses = torch.logspace(-2, 1, 25)[:, None, None], []
    for fold in folds.unique():
        known = folds != fold
        classes = labels[known].unique()
        if len(classes) < 2 or not (judged := ~known & torch.isin(labels, classes)).any():
            continue
        variation = Variation.of(features[known], labels[known], domains[known])
        truth = torch.searchsorted(classes, labels[judged])
        shares = one_hot(truth, len(classes)) / truth.bincount()[truth, None] / len(truth.unique())
        scatters, means, row = variation.scatters(shifts), variation.means, []
        for weights in candidates:
            slopes = torch.cholesky_solve(
                means.T, torch.linalg.cholesky(covariance(scatters, weights))
            )
            logits = features[judged] @ slopes - (means.T * slopes).sum(0) / 2
            row.append(-((scales * logits).log_softmax(-1) * shares).sum((1, 2)))
        losses.append(torch.stack(row))
    if not losses:
        return candidates[0]
    loss = torch.stack(losses).mean(0).amin(1).tolist()  # Each at its best temperature.
    bar = min(loss) * (1 + _TOLERANCE * min(loss) / math.log(len(labels.unique())))
    good = [(-each.views, value, each) for each, value in zip(candidates, loss) if value <= bar]
    return min(good)[2]

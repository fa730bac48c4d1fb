"""A linear discriminant with an effect per domain: a probe that is fitted in closed form."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import one_hot

_MOST_FOLDS = 8


@dataclass(frozen=True)
class Discriminant:
    """``embedding = class mean + domain effect + noise``, with one covariance for the noise."""

    #: ``[classes, features]``, at the average domain.
    means: Tensor
    #: The Cholesky factor of the noise's covariance, plus its mean variance as a ridge.
    scale_tril: Tensor
    #: Whether each class had an image.
    known: Tensor

    @classmethod
    def fit(
        cls, embeddings: Tensor, labels: Tensor, domains: Tensor, classes: int
    ) -> "Discriminant":
        """Every domain weighs the same, and so does every class within it."""
        domains = domains.unique(return_inverse=True)[1]
        cells, cell, sizes = (domains * classes + labels).unique(
            return_inverse=True, return_counts=True
        )
        totals = embeddings.new_zeros(len(cells), embeddings.shape[1])
        cell_means = totals.index_add_(0, cell, embeddings) / sizes[:, None]

        # Least squares, so that a class which a domain lacks does not take on the others' effects.
        effects = one_hot(cells // classes).float()
        design = torch.cat([one_hot(cells % classes, classes), effects - effects.mean(0)], 1)
        ridge = torch.cat([torch.full([classes], 1e-6), torch.full([effects.shape[1]], 1e-2)])
        solution = torch.linalg.solve(design.T @ design + ridge.diag(), design.T @ cell_means)

        weights = 1 / domains.bincount()[domains] / effects.shape[1]
        noise = (embeddings - cell_means[cell]) * weights.sqrt()[:, None]
        covariance = noise.T @ noise
        # The floor serves when each cell has one image, and so no noise to measure.
        floor = 0.01 * embeddings.var(0, correction=0).mean() + 1e-12
        covariance.diagonal().add_(covariance.diagonal().mean() + floor)
        known = labels.bincount(minlength=classes) > 0
        return cls(solution[:classes], torch.linalg.cholesky(covariance), known)

    def linear(self) -> tuple[Tensor, Tensor]:
        """The weight ``[features, classes]`` and the bias of the classes' log-likelihoods."""
        centre = self.means[self.known].mean(0)
        apart = (self.means - centre).T
        weight = torch.cholesky_solve(apart, self.scale_tril)
        return weight, -centre @ weight - 0.5 * (apart * weight).sum(0)

    def __call__(self, embeddings: Tensor) -> Tensor:
        """Logits; a class that had no image is never the highest."""
        weight, bias = self.linear()
        logits = embeddings @ weight + bias
        return torch.where(self.known, logits, logits[:, self.known].amin(1, keepdim=True) - 1)


def leave_one_out(
    embeddings: Tensor, labels: Tensor, domains: Tensor, classes: int
) -> Iterator[tuple[Tensor, Discriminant]]:
    """Each domain's rows, with a probe fitted to the other domains. Many are left out in batches.

    A class that only this domain has says nothing about shift, and its rows are not given.
    """
    names = domains.unique()
    for batch in names.tensor_split(min(len(names), _MOST_FOLDS)) if len(names) > 1 else ():
        rest = ~torch.isin(domains, batch)
        probe = Discriminant.fit(embeddings[rest], labels[rest], domains[rest], classes)
        for name in batch:
            if len(rows := ((domains == name) & probe.known[labels]).nonzero()[:, 0]):
                yield rows, probe

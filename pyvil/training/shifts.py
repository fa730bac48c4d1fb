"""Augmentation for a frozen backbone: shifts of the features that should not move the logits."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from pyvil.data.indexing.index import Data
from pyvil.data.views import views_of
from pyvil.methods.base import Method
from pyvil.models.nuisance import VIEW_WEIGHTS, Variation, choose_weights, covariance
from pyvil.training.feed import Feed, to_device

#: Only this many images get views, since the rest can borrow their shifts.
MOST_VIEWED, _MOST_JUDGED = 1000, 8000
#: Whitened features have lost most of their variance, and the head's prior and rate expect some.
_GAIN = 2.0


class Shifts:
    """Draws from the covariance Σ of :mod:`pyvil.models.nuisance`, by lending shifts to any image.

    Views give one kind. A method that ``pairs_images`` also gets the shifts from one image of a
    class to another, within a domain and between them.
    """

    def __init__(self, feed: Feed, data: Data, method: Method) -> None:
        s, task, self.device = feed.settings, method.task, feed.learner.device
        rows = np.unique(np.linspace(0, len(feed) - 1, _MOST_JUDGED).astype(int))
        labels, domains = torch.from_numpy(task.labels[rows]), torch.from_numpy(task.domains[rows])
        features, std = feed[rows].cpu(), feed.learner.model.standardize.std.cpu()
        # The features as the head gets them, but for one factor that gives them unit variance.
        self.factor = ((features / std).var(0, correction=0).mean() + 1e-12).sqrt()
        unit = std * self.factor
        x, views = (features - features.mean(0)) / unit, _view_shifts(feed, data, unit)

        choices = VIEW_WEIGHTS if s.view_weight is None else (s.view_weight,)
        weights = choose_weights(x, labels, domains, views, choices, method.pairs_images)
        variation = Variation.of(x, labels, domains)
        self.covariance = covariance(variation.scatters(views), weights)
        pools = [weights.views**0.5 * views]
        if method.pairs_images:
            residuals = (len(x) * variation.shares[:, None]).sqrt() * variation.residuals
            pools += [residuals, weights.between**0.5 * variation.offsets]
        self.pools = [(torch.cat([pool, -pool]) * unit).to(self.device) for pool in pools]
        self.noise = (weights.ridge**0.5 * unit).to(self.device)

    def draw(self, count: int, rng: np.random.Generator) -> Tensor:
        """``[count, features]``, each the sum of one shift of every kind."""
        total = self.noise * torch.randn(count, len(self.noise), device=self.device)
        for pool in self.pools:
            total += pool[to_device(rng.integers(len(pool), size=count), self.device)]
        return total

    def whitening(self) -> Tensor:
        """A multiple of Σ^-½: the whitening that keeps each input nearest to what it was."""
        variances, axes = torch.linalg.eigh(self.covariance)
        return _GAIN * axes / (variances.sqrt() * self.factor) @ axes.T


def _view_shifts(feed: Feed, data: Data, unit: Tensor) -> Tensor:
    """All brought to one length, since the longest come from views that lose the subject."""
    # Chosen by content, so that runs on overlapping data share most of their cached views.
    rows = np.argsort([example.digest for example in data.examples], kind="stable")[:MOST_VIEWED]
    s, chosen = feed.settings, data.select(rows)
    views = (views_of(chosen, number, s.image_size) for number in range(s.views))
    moved = [Feed(feed.learner, view, s, "features")[np.arange(len(rows))] for view in views]
    shifts = (torch.stack(moved) - feed[rows]).flatten(0, 1).cpu() / unit
    return normalize(shifts) * shifts.norm(dim=1).mean()

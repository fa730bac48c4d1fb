"""What the model of sites gives a head over a frozen backbone: what to ignore, where to start."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from pyvil.data.indexing.index import Data
from pyvil.data.views import views_of
from pyvil.methods.base import Method
from pyvil.models.sites import SiteModel, Summary
from pyvil.training.feed import Feed

#: Only this many images get views, since they show what views do to any.
MOST_VIEWED = 1000
#: Whitened features have lost most of their variance, and the head's prior and rate expect some.
_GAIN = 2.0
#: The weight that the objective gives the variance of the logits under the shifts.
_PENALTY = 0.3
#: The shifts have this share of the covariance, which sets how hard the head is held back.
_SHARE = 0.5


class Shifts:
    """Draws of how an unseen site may move an image's features, which the logits should not follow.

    How the sources differ counts only for a method that ``pairs_images``.
    """

    def __init__(self, feed: Feed, data: Data, method: Method) -> None:
        self.learner, labels = feed.learner, torch.from_numpy(method.task.labels)
        standardize, classes = self.learner.model.standardize, int(labels.max()) + 1
        embeddings = torch.cat([standardize(batch).cpu() for batch in feed.batches()])
        self.sites = SiteModel.fit(
            Summary.total(summaries(feed, data, embeddings, labels, classes))
        )
        self.covariance = self.sites.site_covariance(feed.settings.view_weight, method.pairs_images)
        self.variances, self.axes = torch.linalg.eigh(self.covariance)
        root = (self.axes * (_SHARE * self.variances).sqrt()).T
        self.root = root.to(self.learner.device) * standardize.std

    def draw(self, count: int) -> Tensor:
        """``[count, features]``, in the units of the backbone."""
        return torch.randn(count, len(self.root), device=self.root.device) @ self.root

    def whitening(self) -> Tensor:
        """A multiple of Σ^-½: the whitening that keeps each input nearest to what it was."""
        return _GAIN * self.axes / self.variances.sqrt() @ self.axes.T

    def discriminant(self) -> tuple[Tensor, Tensor]:
        """The model's own classifier over whitened features, at the scale with the least loss."""
        weight, bias = self.sites.discriminant(self.covariance)
        summary, scales = self.sites.summary, torch.logspace(-3, 1, 81)
        is_filled = summary.counts > 0
        logits, labels = summary.means[is_filled] @ weight.T + bias, is_filled.nonzero()[:, 1]
        nll = torch.stack([torch.nn.functional.cross_entropy(s * logits, labels) for s in scales])
        apart = weight - weight.mean(0)
        variance = _SHARE * (apart @ self.covariance * apart).sum() / (len(weight) - 1)
        scale = scales[(nll + _PENALTY * variance * scales.square()).argmin()]
        unwhiten = self.axes * self.variances.sqrt() @ self.axes.T / _GAIN
        return scale * weight @ unwhiten, scale * bias


def summaries(
    feed: Feed | None, data: Data, embeddings: Tensor, labels: Tensor, classes: int
) -> Iterator[Summary]:
    """One for each domain. With a ``feed`` of the data's features, they include its views."""
    rows, shifts = _view_shifts(feed, data) if feed else (np.arange(0), embeddings[:0])
    for name in data.domains:
        here = (data.table["domain"] == name).to_numpy(copy=True)
        yield Summary.of(name, embeddings[here], labels[here], classes, shifts[here[rows]])


def view_embeddings(feed: Feed, data: Data, number: int = 0) -> Tensor:
    """Of one view of each image."""
    views = Feed(
        feed.learner, views_of(data, number, feed.settings.image_size), feed.settings, "features"
    )
    return feed.learner.model.standardize(views[np.arange(len(data))]).cpu()


def _view_shifts(feed: Feed, data: Data) -> tuple[np.ndarray, Tensor]:
    """What each view adds to its image's embedding, and that image's row."""
    # Chosen by content, so that runs on overlapping data share most of their cached views.
    rows = np.argsort([example.digest for example in data.examples], kind="stable")[:MOST_VIEWED]
    plain = feed.learner.model.standardize(feed[rows]).cpu()
    moved = [
        view_embeddings(feed, data.select(rows), n) - plain for n in range(feed.settings.views)
    ]
    return np.tile(rows, len(moved)), torch.cat([plain[:0], *moved])

"""What the model of sites gives a head over a frozen backbone: what to ignore, where to start."""

from functools import cached_property

import torch
from torch import Tensor

from pyvil.data.indexing.index import Data
from pyvil.methods.base import Method
from pyvil.methods.learner import Learner
from pyvil.models.sites import SiteModel, Summary
from pyvil.training.feed import Feed
from pyvil.training.summarising import summaries, view_shifts

#: Whitened features have lost most of their variance, and the head's prior and rate expect some.
_GAIN = 2.0
#: The weight that the objective gives the variance of the logits under the shifts.
_PENALTY = 0.3
#: The shifts have this share of the covariance, which sets how hard the head is held back.
_SHARE = 0.5


class Shifts:
    """Draws of how an unseen site may move an image's features, which the logits should not follow.

    :param between: whether how the sources differ counts, beside what views do.
    """

    #: That of each whitened feature under the shifts, times the penalty's weight.
    view_variance = _PENALTY * _SHARE * _GAIN**2

    def __init__(
        self, learner: Learner, sites: SiteModel, view_weight: float | None, between: bool
    ) -> None:
        self.sites, self.covariance = sites, sites.site_covariance(view_weight, between)
        self.variances, self.axes = torch.linalg.eigh(self.covariance)
        root = (self.axes * (_SHARE * self.variances).sqrt()).T
        self.root = root.to(learner.device) * learner.model.standardize.std

    @classmethod
    def of(cls, feed: Feed, data: Data, method: Method) -> "Shifts":
        """From a feed of the features of the images that ``method`` trains on."""
        labels = torch.from_numpy(method.task.labels)
        each = summaries(
            data, feed.embeddings, labels, int(labels.max()) + 1, view_shifts(feed, data)
        )
        sites = SiteModel.fit(Summary.total(each))
        return cls(feed.learner, sites, feed.settings.view_weight, method.pairs_images)

    def draw(self, count: int) -> Tensor:
        """``[count, features]``, in the units of the backbone."""
        return torch.randn(count, len(self.root), device=self.root.device) @ self.root

    def whitening(self) -> Tensor:
        """A multiple of Σ^-½: the whitening that keeps each input nearest to what it was."""
        return _GAIN * self.axes / self.variances.sqrt() @ self.axes.T

    def unwhitening(self) -> Tensor:
        """Its inverse."""
        return self.axes * self.variances.sqrt() @ self.axes.T / _GAIN

    def discriminant(self, site: int | None = None) -> tuple[Tensor, Tensor]:
        """The model's own classifier over whitened features, for any site or for one source."""
        weight, bias = self.sites.discriminant(self.covariance, site)
        return self.scale * weight @ self.unwhitening(), self.scale * bias

    @cached_property
    def scale(self) -> Tensor:
        """That of the discriminant's logits at which the objective is least."""
        weight, bias = self.sites.discriminant(self.covariance)
        summary, scales = self.sites.summary, torch.logspace(-3, 1, 81)
        is_filled = summary.counts > 0
        logits, labels = summary.means[is_filled] @ weight.T + bias, is_filled.nonzero()[:, 1]
        nll = torch.stack([torch.nn.functional.cross_entropy(s * logits, labels) for s in scales])
        apart = weight - weight.mean(0)
        variance = _SHARE * (apart @ self.covariance * apart).sum() / (len(weight) - 1)
        return scales[(nll + _PENALTY * variance * scales.square()).argmin()]

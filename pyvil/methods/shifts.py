"""What the model of sites gives a head over a frozen backbone: what to ignore, where to start."""

from dataclasses import fields
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor

from pyvil.analysis.target import target_named
from pyvil.errors import unknown
from pyvil.models import Classifier
from pyvil.models.sites import SiteModel, SitePriors, Summary
from pyvil.models.sites.blocks import blocks
from pyvil.settings import Settings

_FOR_BAGS = {
    # A bag's logits are already its log odds. Their spread goes by its size, and is no yardstick.
    "levelling": 0.0,
    "contrast": 1.0,
    "most_offset": 0.5,
    "leftover_doubt": 0.0,
    "trusts_views": False,
    "temperature_spread": 0.3,
    # Only a few of its images show its class, so a site's bags cluster by other things.
    "source_trust": 0.7,
    "site_trust": 1.0,
    "firmness": 1.0,
    # One odd image can carry a bag's score, at any site.
    "leftover_distance_doubt": 1.0,
}


class _HasModel(Protocol):
    model: Classifier


def site_priors(settings: Settings) -> SitePriors:
    given = {
        **(_FOR_BAGS if settings.bags else {}),
        **target_named(settings.target)[0].site_priors,
        **(settings.site_priors or {}),
    }
    known = [field.name for field in fields(SitePriors)]
    for name in given.keys() - set(known):
        raise unknown("prior of the model of sites,", name, known)
    return SitePriors(**{name: type(getattr(SitePriors, name))(x) for name, x in given.items()})


class Shifts:
    """How an unseen site may move an image's features, which the logits should not follow.

    :param between: whether how the sources differ counts, beside what views do.
    :param ridge: added to the variance of every feature's moves, for a head that adapters train
        under. No penalty on the shifts then holds its logits below their due.
    """

    def __init__(
        self,
        learner: _HasModel,
        summary: Summary,
        settings: Settings,
        between: bool,
        ridge: float = 0.0,
    ) -> None:
        members = getattr(learner.model.backbone, "members", ())
        self.sites = SiteModel.fit(summary, site_priors(settings), members)
        self.restored = self.sites.priors.logit_scale if ridge else 1.0
        self.priors, std = self.sites.priors, learner.model.standardize.std
        self.covariance = self.sites.site_covariance(settings.view_weight, between)
        self.covariance.diagonal().add_(ridge * max(len(members), 1))
        variances, axes = zip(*map(torch.linalg.eigh, blocks(self.covariance, self.sites.members)))
        self.variances, self.axes = torch.cat(variances), torch.block_diag(*axes)
        root = (self.axes * (self.priors.shift_share * self.variances).sqrt()).T
        self.root = root.to(std.device) * std

    @property
    def penalised_variance(self) -> float:
        """That of each whitened feature under the shifts, times the penalty's weight."""
        return self.priors.shift_penalty * self.priors.shift_share * self.priors.whitening_gain**2

    def whiten(self, learner: _HasModel) -> None:
        assert learner.model.whiten is not None
        learner.model.whiten.matrix.copy_(self.whitening())

    def draw(self, count: int) -> Tensor:
        """``[count, features]``, in the units of the backbone."""
        return torch.randn(count, len(self.root), device=self.root.device) @ self.root

    def whitening(self) -> Tensor:
        """A multiple of Σ^-½: the whitening that keeps each input nearest to what it was."""
        return self._turned_back(self.priors.whitening_gain * self.axes / self.variances.sqrt())

    def unwhitening(self) -> Tensor:
        """Its inverse."""
        return self._turned_back(self.axes * self.variances.sqrt()) / self.priors.whitening_gain

    def _turned_back(self, scaled_axes: Tensor) -> Tensor:
        """``scaled_axes @ axes.T``, a member at a time."""
        pairs = zip(*(blocks(each, self.sites.members) for each in (scaled_axes, self.axes)))
        return torch.block_diag(*(scaled @ axes.T for scaled, axes in pairs))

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
        variance = (
            self.priors.shift_share * (apart @ self.covariance * apart).sum() / (len(weight) - 1)
        )
        objective = nll + self.priors.shift_penalty * variance * scales.square()
        return self.restored * scales[objective.argmin()]

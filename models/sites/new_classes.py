"""Classes that no source has, taught by a few of one site's labels."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..layers import SiteEffect, with_further_classes
from .hierarchy import SiteModel
from .summary import Summary


@dataclass(frozen=True, eq=False)
class NewClasses:
    """What the sources would have said, had they met these classes too.

    A new class has the sources' noise around the mean of its examples, less the site's shift. Its
    log-likelihood is the mean of the known classes', plus ``weight·x + bias``.
    """

    sources: SiteModel
    #: A row for every class, which is zero for the known ones.
    weight: Tensor
    bias: Tensor

    @classmethod
    def fit(
        cls,
        sources: SiteModel,
        classify: Callable[[Tensor], Tensor],
        unshifted: Tensor,
        labels: Tensor,
        classes: int,
    ) -> "NewClasses":
        """From a site's embeddings less its shift. The new classes follow the known ones."""
        means, summary = sources.parts.class_mean, sources.summary
        known, centre = len(means), means.mean(0)
        own = Summary.of("\0taught", unshifted[labels >= known], labels[labels >= known], classes)
        moves = sources.site_covariance()
        # The posterior mean, given how far apart the known classes lie and how few examples are.
        precision = torch.linalg.inv(summary.within + moves)
        apart = ((means - centre) @ precision * (means - centre)).sum() / max(known - 1, 1)
        counts = own.counts[..., None]
        believed = apart * counts / (apart * counts + (precision * summary.within).sum())
        own = replace(
            own,
            counts=own.counts + 1e-3 * (torch.arange(classes) >= known),
            means=centre + believed * (own.means - centre),
        )
        widened = summary.with_classes(range(known), classes)
        cells = {n: torch.cat([getattr(widened, n), getattr(own, n)]) for n in ("counts", "means")}
        extended = replace(
            sources, summary=replace(widened, sites=widened.sites + own.sites, **cells)
        )

        new = own.means[0] - centre
        weight = new @ precision
        bias = -weight @ centre - (weight * new).sum(1) / 2 + apart * (known - 1) / known / 2
        # In the units of the head, whose logits are calibrated where the discriminant's are not.
        theirs = unshifted @ precision @ (means - centre).T
        ours, theirs = (_doubly_centred(x) for x in (classify(unshifted), theirs))
        unit = (ours * theirs).sum().clamp(min=0) / theirs.square().sum().clamp(min=1e-12)
        is_new = unit * (torch.arange(classes) >= known)
        return cls(extended, is_new[:, None] * weight, is_new * bias)

    def widening(self, classify: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        """From the log-likelihoods of the known classes to those of all."""
        classes = len(self.bias)
        return lambda x: with_further_classes(classify(x), classes) + x @ self.weight.T + self.bias

    def fold_into(self, effect: SiteEffect) -> None:
        """So that an effect on all those log-likelihoods needs only the known classes'."""
        effect.weight += effect.scale * self.weight
        effect.bias += effect.scale * (self.bias - self.weight @ effect.shift)


def _doubly_centred(logits: Tensor) -> Tensor:
    logits = logits - logits.mean(1, keepdim=True)
    return logits - logits.mean(0)

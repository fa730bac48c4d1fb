"""What a site's images show before their classes are inferred, and so how far to correct for it."""

from typing import NamedTuple

from torch import Tensor

from .hierarchy import SiteModel
from .scanners import excess_spread, find_scanners


class Survey(NamedTuple):
    """What :func:`survey_site` finds."""

    #: ``[images, scanners]``, one-hot.
    scanner: Tensor
    #: Each scanner's mean embedding, and the variance of its shift relative to the noise.
    centres: Tensor
    variances: Tensor
    #: From 0, for a site like the sources, to 1.
    unlike: float
    #: From 0 to 1: how far the images cannot tell a shift from a class mix.
    ambiguity: float
    #: The share of the shift to remove. It is also less with few images.
    strength: float

    @property
    def weights(self) -> Tensor:
        """Each scanner's share of the images."""
        return self.scanner.sum(0) / len(self.scanner)

    def means(self, rows: Tensor) -> Tensor:
        """From a row for each image, to their mean at each scanner."""
        return _means(self.scanner, rows)


def survey_site(
    sources: SiteModel, embeddings: Tensor, guesses: Tensor, labels: int, knows_mix: bool
) -> Survey:
    """Find the site's scanners, and how far each lies from the sources.

    :param guesses: as for :func:`find_scanners`.
    :param labels: how many of the images have one.
    """
    priors, size = sources.priors, len(embeddings)
    scanner, is_in_doubt = find_scanners(sources, embeddings, guesses)
    centres = _means(scanner, embeddings)
    variances = scanner.new_tensor([_shift_variance(sources, embeddings[s > 0]) for s in scanner.T])
    unlike = share(float(scanner.sum(0) / size @ variances), priors.alike)

    spread = excess_spread(sources, embeddings - scanner @ centres)
    spread = max(spread - _spread_of_a_skewed_site(sources), 0.0)
    may_be_one_class = not knows_mix and spread < priors.mixed_spread
    ambiguity = 1 - spread / priors.mixed_spread if may_be_one_class else 0.0
    ambiguity = max(ambiguity, is_in_doubt) * (1 - share(labels, priors.settling_labels))
    strength = share(size, priors.shift_images) * unlike * (1 - ambiguity)
    return Survey(scanner, centres, variances, unlike, ambiguity, strength)


def _means(scanner: Tensor, rows: Tensor) -> Tensor:
    return (scanner / scanner.sum(0)).T @ rows


def _shift_variance(sources: SiteModel, embeddings: Tensor) -> float:
    """What no mix of the classes explains of the site's mean, less what chance gives."""
    away = embeddings.mean(0) - sources.mix @ sources.parts.class_mean
    within, axes = sources.summary.within, sources.class_axes
    noise = within.trace() - (axes @ within @ axes.T).trace() + 1e-12
    return max(
        ((away - axes @ away @ axes).square().sum() / noise).item() - 1 / len(embeddings), 0.0
    )


def _spread_of_a_skewed_site(sources: SiteModel) -> float:
    """The excess spread that a few images of other classes would add to those of one.

    Sources that differ show that a site may blur its classes, and then a low spread says nothing.
    """
    (weight, noise), mix, priors = sources.usual_logits, sources.mix, sources.priors
    logits = (sources.parts.class_mean - mix @ sources.parts.class_mean) @ weight.T
    usual = (mix @ logits.square().sum(1) / noise).item()
    return priors.skewed_spread * usual * (1 - share(sources.site_variance, priors.alike))


def share(amount: float, half: float) -> float:
    """Rises from 0 to 1 with ``amount``, and is a half at ``half``."""
    return amount**2 / (amount**2 + half**2)

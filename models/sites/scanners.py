"""What a site's unlabelled images show of themselves: several scanners, and several classes."""

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from .hierarchy import SiteModel

_SWEEPS = 8


def find_scanners(sources: SiteModel, embeddings: Tensor, guesses: Tensor) -> tuple[Tensor, bool]:
    """``[images, scanners]``, one-hot; and whether a further split may be scanners or classes.

    Two groups are scanners if they lie apart as no classes do, and each has several classes.

    :param guesses: ``[images, k]``, each column a score that may tell two groups apart.
    """
    priors, scanner = sources.priors, torch.zeros(len(embeddings), dtype=torch.long)
    is_in_doubt = False
    for guess in guesses.T:
        for each in scanner.unique():
            rows = (scanner == each).nonzero()[:, 0]
            x = embeddings[rows]
            side, clarity = _split(sources, x, guess[rows] > guess[rows].mean())
            if clarity <= priors.scanner_clarity:
                continue
            spreads = (excess_spread(sources, x[own] - x[own].mean(0)) for own in (side, ~side))
            if min(spreads) > priors.scanner_spread:
                scanner[rows[side]] = scanner.max() + 1
            elif clarity > priors.doubtful_clarity:
                is_in_doubt = True
    return one_hot(scanner).to(embeddings), is_in_doubt


def excess_spread(sources: SiteModel, departures: Tensor) -> float:
    """By what share centred images' logits vary more than one class's. No shift changes that."""
    # A site whose images all vary less has less noise in its logits too.
    noise = departures.square().sum(1).mean() / sources.noise_variance
    weight, logit_noise = sources.usual_logits
    variance = (departures @ weight.T).square().sum(1).mean()
    return max((variance / logit_noise / noise.clamp(1e-6, 1)).item() - 1, 0)


def _split(sources: SiteModel, embeddings: Tensor, side: Tensor) -> tuple[Tensor, float]:
    """Two-means from this start, and the share of the variance along it that it explains.

    That is 0 if a group is too small to tell, or if the gap is one that classes could make.
    """
    x, priors, axes = embeddings - embeddings.mean(0), sources.priors, sources.class_axes
    for _ in range(_SWEEPS):
        first, second = x[side].mean(0), x[~side].mean(0)
        side = (x - (first + second) / 2) @ (first - second) > 0
    if min(int(side.sum()), int((~side).sum())) < priors.scanner_images:
        return side, 0.0
    weights = side / side.sum() - ~side / (~side).sum()
    gap, usual_gap = weights @ x, (2 * sources.parts.class_mean.var(0).sum()).sqrt()
    if (gap - axes @ gap @ axes).norm() <= priors.scanner_gap * usual_gap:
        return side, 0.0
    # Each image is left out of the gap, or among many features any split would look clean.
    along = x @ gap - weights * x.square().sum(1)
    return side, torch.corrcoef(torch.stack([along, weights]))[0, 1].square().item()

"""The accuracy to expect at a new site."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import scipy

COVERAGE = 0.8
#: More sources than this are left out in batches.
MOST_LEFT_OUT = 8
#: On the scale of log-odds: how much sites differ in accuracy before any is seen, how many sites
#: that belief is worth, and what a fit gains from a second source.
_SPREAD, _SPREAD_SITES, _SECOND_SOURCE = 0.85, 6, 0.5


@dataclass(frozen=True)
class Forecast:
    """The accuracy to expect at a new site, from that on each source when it was left out."""

    accuracies: dict[str, float]
    #: ``sites``, for the model of sites; ``fine-tuned``, if its backbone had seen every source,
    #: and ``pooled`` if its attention over bags had.
    basis: str = "sites"
    #: The low end, the median and the high end; ``None`` where only the sources' range is known.
    interval: list[float] | None = None
    #: The share of new sites whose accuracy the interval is meant to hold.
    coverage: float | None = None

    @classmethod
    def of(cls, scores: Mapping[str, tuple[int, int]]) -> "Forecast":
        """From how many of each left-out source's images were right, and how many it has.

        The log-odds of a site's accuracy is Normal, with a conjugate prior on its variance, so
        that of a new site has Student's t distribution.
        """
        right, images = np.array(list(scores.values()), dtype=float).T
        odds, count = scipy.special.logit((right + 0.5) / (images + 1)), len(scores)
        freedom = _SPREAD_SITES + count - 1
        variance = (_SPREAD_SITES * _SPREAD**2 + count * odds.var()) / freedom
        # Each of those fits lacked a source that the run has.
        centre = odds.mean() + _SECOND_SOURCE / max(count - 1, 1)
        new_site = scipy.stats.t(freedom, centre, math.sqrt(variance * (1 + 1 / count)))
        ends = new_site.ppf([(1 - COVERAGE) / 2, 0.5, (1 + COVERAGE) / 2])
        accuracies = dict(zip(scores, (right / images).tolist()))
        return cls(accuracies, "sites", scipy.special.expit(ends).tolist(), COVERAGE)

    @property
    def range(self) -> dict[str, float]:
        """The ``low`` end, the ``estimate`` and the ``high`` end."""
        values = list(self.accuracies.values())
        ends = self.interval or [min(values), float(np.mean(values)), max(values)]
        return dict(zip(["low", "estimate", "high"], ends))

    def __str__(self) -> str:
        (low, estimate, high), values = self.range.values(), self.accuracies.values()
        scores = (
            f"Sources that were left out in turn scored {min(values):.0%} to {max(values):.0%}."
        )
        if self.basis == "fine-tuned":
            return f"{scores} Expect less at a new site, since the backbone did train on them."
        if self.basis == "pooled":
            return f"{scores} Expect less at a new site, since the pooling was fitted to them."
        if self.coverage is None:
            return f"{scores} A new site may fall outside that range."
        return (
            f"Expect about {estimate:.0%} accuracy, and between {low:.0%} and {high:.0%} at "
            f"{self.coverage:.0%} of new sites. {scores}"
        )

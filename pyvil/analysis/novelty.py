"""Noticing a batch that looks unlike every source domain."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from scipy.stats import binom
from torch import Tensor, nn

_PER_DOMAIN = 400
_FALSE_ALARMS = 0.05
_SHIFTED = 0.1
_LEAST_PAIRS = 200


@dataclass(frozen=True)
class Reference:
    """Unit-length embeddings of some source validation images.

    An image is familiar if it is as close to one of them as 95% of that domain's own images are
    to their nearest neighbour. Features that follow content more than style can find a whole new
    domain familiar; it then shows in that its images all depart from their neighbours one way.
    """

    embeddings: Tensor
    #: For each, the cosine similarity that counts as close in its domain.
    thresholds: Tensor

    @classmethod
    def fit(cls, embeddings: Tensor, table: pd.DataFrame) -> "Reference":
        unit = nn.functional.normalize(embeddings, dim=-1)
        groups = pd.factorize(table["group"].mask(table["group"] == "", table["path"]))[0]
        kept, thresholds = [], []
        for rows in table.groupby("domain").indices.values():
            rows = np.random.default_rng(0).permutation(rows)[:_PER_DOMAIN]
            related = torch.from_numpy(groups[rows, None] == groups[rows])
            nearest = (unit[rows] @ unit[rows].T).masked_fill(related, -1).amax(1)
            kept.append(unit[rows].half())
            thresholds.append(nearest.quantile(_FALSE_ALARMS).expand(len(rows)))
        return cls(torch.cat(kept), torch.cat(thresholds))

    def alarm(self, embeddings: Tensor, predicted: Tensor) -> str | None:
        """A warning, if many of the images are unfamiliar or the batch as a whole is shifted."""
        known, unit = self.embeddings.float(), nn.functional.normalize(embeddings, dim=-1)
        unfamiliar, departures = 0, []
        for chunk in unit.split(4096):
            similarity = chunk @ known.T
            unfamiliar += int((similarity < self.thresholds).all(1).sum())
            neighbours = known[similarity.topk(min(5, len(known)), dim=1).indices].mean(1)
            neighbours = nn.functional.normalize(neighbours, dim=-1)
            departure = chunk - (chunk * neighbours).sum(1, keepdim=True) * neighbours
            departures.append(nn.functional.normalize(departure, dim=-1))
        size = len(unit)
        if unfamiliar >= size / 4 and binom.sf(unfamiliar - 1, size, _FALSE_ALARMS) < 1e-3:
            finding = f"{unfamiliar} of {size} images look unlike every source domain"
        elif _agreement(torch.cat(departures), predicted) > _SHIFTED:
            finding = f"these {size} images share a look that is unlike every source domain"
        else:
            return None
        return (
            f"{finding}. Their confidence may mislead: check some by eye, or label a few and "
            "run `pyvil calibrate`."
        )


def _agreement(directions: Tensor, classes: Tensor) -> float:
    """The mean cosine over pairs from different classes, whose content has nothing in common."""
    sizes = classes.bincount()
    totals = torch.zeros(len(sizes), directions.shape[1]).index_add_(0, classes, directions)
    pairs = len(classes) ** 2 - int(sizes.square().sum())
    cosines = totals.sum(0).square().sum() - totals.square().sum()
    return cosines.item() / pairs if pairs >= _LEAST_PAIRS else 0.0

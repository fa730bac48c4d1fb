"""Noticing a batch that looks unlike every source domain."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from scipy.stats import binom
from torch import Tensor, nn

_PER_DOMAIN = 400
_FALSE_ALARMS = 0.05


@dataclass(frozen=True)
class Reference:
    """Unit-length embeddings of some source validation images.

    An image is familiar if it is as close to one of them as 95% of that domain's own images are
    to their nearest neighbour.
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

    def unfamiliar(self, embeddings: Tensor) -> Tensor:
        known = self.embeddings.float().T
        chunks = nn.functional.normalize(embeddings, dim=-1).split(4096)
        return torch.cat([(chunk @ known < self.thresholds).all(1) for chunk in chunks])

    def alarm(self, embeddings: Tensor) -> str | None:
        """A warning, if far more of the batch is unfamiliar than chance would make it."""
        count, size = int(self.unfamiliar(embeddings).sum()), len(embeddings)
        if count < 0.25 * size or binom.sf(count - 1, size, _FALSE_ALARMS) > 1e-3:
            return None
        return (
            f"{count} of {size} images look unlike every source domain (of source images, 5% or "
            "fewer do). Their confidence may mislead: check some by eye, or label a few and "
            "run `pyvil calibrate`."
        )

"""How well a class's probability ranks its images above the rest: AUROC and AUPRC."""

from dataclasses import dataclass

import numpy as np
import scipy

#: More groups are merged at random, and unions of independent groups are still independent.
_MOST_GROUPS = 2000
_BATCHES, _BATCH = 5, 200
#: More levels are pooled with their neighbours, which hardly changes how the areas vary.
_MOST_LEVELS = 1000
#: The weight of a group that has yet to be met, where each group that was met has 1.
_UNMET = 0.5


@dataclass(frozen=True, eq=False)
class Ranking:
    """One class against the rest. Both must occur."""

    is_positive: np.ndarray
    #: Each image's level, from the top. Negatives that no positive separates share one, and the
    #: first and the last level are empty.
    levels: np.ndarray
    depth: int

    @classmethod
    def of(cls, scores: np.ndarray, is_positive: np.ndarray) -> "Ranking":
        cuts = np.unique(-scores[is_positive])
        levels = 1 + cuts.searchsorted(-scores, "left") + cuts.searchsorted(-scores, "right")
        return cls(is_positive, levels, 2 * len(cuts) + 3)

    def areas(self) -> np.ndarray:
        """The AUROC, and the AUPRC as average precision."""
        return _areas(*(self._tally(rows) for rows in (self.is_positive, ~self.is_positive)))

    def placements(self) -> np.ndarray:
        """For each image, the share of the other side with which it is rightly ordered."""
        positives, negatives = self._tally(self.is_positive), self._tally(~self.is_positive)
        above, below = _share_above(positives), 1 - _share_above(negatives)
        return np.where(self.is_positive, below[self.levels], above[self.levels])

    def bounds(self, groups: np.ndarray) -> np.ndarray:
        """Draws ``[end, area, draws]`` whose quantiles are the lower and the upper end.

        This is the Bayesian bootstrap over groups, extended as in :func:`share_interval` by a
        positive and a negative group that have yet to be met. They are ranked as wrongly as can be
        for the lower end, and as rightly for the upper. The same groups get the same weights for
        every class, so that the draws of several can be averaged.
        """
        if self.depth <= _MOST_LEVELS:
            return self._bounds(groups)
        # Steps along the ROC curve, shortest at the top, where one image can sway the precision.
        along = np.mean([_share_above(self._tally(self.is_positive == s)) for s in (0, 1)], axis=0)
        levels = 1 + (_MOST_LEVELS * np.sqrt(along[self.levels])).astype(int)
        coarse = Ranking(self.is_positive, levels, levels.max() + 2)
        return (coarse._bounds(groups) + (self.areas() - coarse.areas())[:, None]).clip(0, 1)

    def _bounds(self, groups: np.ndarray) -> np.ndarray:
        rng, count = np.random.default_rng(0), min(groups.max() + 1, _MOST_GROUPS)
        groups = rng.permutation(groups.max() + 1)[groups] % count
        sides = [
            scipy.sparse.csr_array(
                (np.ones(rows.sum()), (self.levels[rows], groups[rows])), (self.depth, count)
            )
            for rows in (self.is_positive, ~self.is_positive)
        ]
        largest = np.array([[side.sum(0).max()] for side in sides])
        batches = []
        for _ in range(_BATCHES):
            weights = rng.standard_exponential((count, _BATCH))
            unmet = largest * rng.standard_gamma(_UNMET, (2, _BATCH))
            positives, negatives = (side @ weights for side in sides)
            ends = []
            for top, bottom in [(0, -1), (-1, 0)]:
                negatives[top], positives[bottom] = unmet[1], unmet[0]
                negatives[bottom] = positives[top] = 0
                ends.append(_areas(positives, negatives))
            batches.append(ends)
        return np.concatenate(batches, axis=-1)

    def _tally(self, rows: np.ndarray) -> np.ndarray:
        return np.bincount(self.levels[rows], minlength=self.depth)


def _areas(positives: np.ndarray, negatives: np.ndarray) -> np.ndarray:
    """From the weight of each side at each level."""
    found, flagged = positives.cumsum(0), (positives + negatives).cumsum(0)
    each = np.stack([1 - _share_above(negatives), found / flagged.clip(min=1e-300)])
    return (each * positives).sum(1) / found[-1]


def _share_above(weights: np.ndarray) -> np.ndarray:
    """A tie counts half."""
    return (weights.cumsum(0) - weights / 2) / weights.sum(0)

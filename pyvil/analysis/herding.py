"""Which images to label first, and telling such picks from a random sample."""

import numpy as np
import scipy
import torch
from torch import Tensor, nn

_LANDMARKS = _MOST_PASSED = 2000
#: Labels count as picked if a random sample would match the picks less often than this.
_CHANCE = 1e-5


def herd(embeddings: Tensor, count: int, is_barred: np.ndarray | None = None) -> np.ndarray:
    """The first ``count`` rows of an order in which every beginning stands for the whole.

    This is kernel herding (Chen, Welling and Smola, 2010): each pick is the image most like the
    site and least like the picks so far. Asking for more only extends the order.

    :param is_barred: rows that take their place in the order, and are not returned. Far into the
        order they no longer take one, which keeps the time linear in the rows.
    """
    unit = nn.functional.normalize((embeddings - embeddings.mean(0)).double(), dim=1)

    def likeness(a: Tensor, b: Tensor) -> Tensor:
        return (2 * (a @ b.T - 1)).exp()

    landmarks = unit[:: -(-len(unit) // _LANDMARKS)]
    typical = torch.cat([likeness(rows, landmarks).mean(1) for rows in unit.split(4096)])
    barred = np.zeros(len(unit), bool) if is_barred is None else np.array(is_barred)
    covered, order, step = torch.zeros_like(typical), list[int](), 0
    count = min(count, len(unit) - barred.sum())
    while len(order) < count:
        if step - len(order) == _MOST_PASSED:
            covered[barred] = torch.inf
        pick = int((typical - covered / (step := step + 1)).argmax())
        covered += likeness(unit, unit[pick, None])[:, 0]
        covered[pick] = torch.inf
        order += [] if barred[pick] else [pick]
    return np.array(order, dtype=int)


def stands_for(embeddings: Tensor, rows: np.ndarray) -> np.ndarray:
    """How many images have each of these as their nearest: weights that undo their being picked."""
    unit = nn.functional.normalize(embeddings - embeddings.mean(0), dim=1)
    nearest = (unit @ unit[rows].T).argmax(1)
    return nearest.bincount(minlength=len(unit[rows])).numpy()


def picked_length(is_labelled: np.ndarray, labelled: int, pool: int) -> int:
    """How long a beginning of an order was labelled on purpose; 0 if chance explains the labels.

    :param is_labelled: for each image of the order, whether it has a label.
    :param labelled: how many of the ``pool`` images, from which the order was made, have one.
    """
    if not np.any(is_labelled):
        return 0
    hits, lengths = np.cumsum(is_labelled), np.arange(1, len(is_labelled) + 1)
    # The chance of exactly these hits: unlike the tail's, its logarithm is exact and quick.
    surprise = np.where(
        hits * pool > lengths * labelled,
        -scipy.stats.hypergeom.logpmf(hits, pool, labelled, lengths),
        0,
    )
    best = int(surprise.argmax())
    return (
        best + 1
        if scipy.stats.hypergeom.sf(hits[best] - 1, pool, labelled, best + 1) < _CHANCE
        else 0
    )

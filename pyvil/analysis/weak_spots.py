"""Hidden subgroups: clusters of a site's images on which a model errs more than chance explains.

The clusters come from the features alone. Errors are then shuffled among the images of each class,
and a cluster counts only if the worst of all clusters is seldom as bad after a shuffle.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from pyvil.analysis.guarantees import one_per_group
from pyvil.analysis.prediction import Prediction
from pyvil.errors import listing

_LEVEL, _SHUFFLES = 0.04, 1999
_AXES, _CLUSTER_COUNTS, MOST_CLUSTERED = 16, (2, 3, 5, 8), 10_000
_LEAST_IMAGES, _MOST_TESTED, _MOST_FOUND = 10, 4000, 3


@dataclass(frozen=True, eq=False)
class WeakSpot:
    """One such cluster."""

    #: Its images, the most typical first.
    images: Prediction = field(repr=False)
    #: The site's images that are in no such cluster, the least like it first.
    rest: Prediction = field(repr=False)
    #: It allows for the search among all clusters.
    p_value: float

    @property
    def accuracy(self) -> float:
        """On its images."""
        return self.images.correct.double().mean().item()

    @property
    def rest_accuracy(self) -> float:
        """On the rest, were their classes as common as they are in this cluster."""
        recall = pd.Series(self.rest.correct.numpy()).groupby(self.rest.images["label"]).mean()
        own = pd.Series(self.images.correct.numpy(), dtype=float)
        return float(self.images.images["label"].map(recall).astype(float).fillna(own).mean())

    def to_dict(self) -> dict[str, Any]:
        """As ``pyvil check --json`` prints it."""
        return {
            "n": len(self.images),
            "accuracy": self.accuracy,
            "rest_accuracy": self.rest_accuracy,
            "p_value": self.p_value,
            "paths": list(self.images.images["path"]),
        }

    def __str__(self) -> str:
        names = [PurePath(path).name for path in self.images.images["path"][:3]]
        return (
            f"On {len(self.images):,} images that look alike, such as {listing(names)}, it is "
            f"{self.accuracy:.0%} accurate, against {self.rest_accuracy:.0%} on other "
            "images of the same classes. Chance does not explain that."
        )


def find_weak_spots(sample: Prediction, embeddings: Tensor) -> list[WeakSpot]:
    """In labelled images of one site, the surest first. Most sites have none."""
    order = sample.content_order()
    sample, embeddings = sample.select(order), embeddings[order]
    # A patient's images err together, so only one of each is evidence.
    tested = np.random.default_rng(0).permutation(one_per_group(sample.groups))[:_MOST_TESTED]
    wrong, classes = ~sample.correct.numpy(), pd.factorize(sample.images["label"])[0]
    if len(tested) < 3 * _LEAST_IMAGES or not wrong.any():
        return []
    looks = _looks(embeddings.double().numpy(), classes)
    clusters, found = np.array(list(_clusters(looks))), list[tuple[np.ndarray, float]]()
    is_rest = np.ones(len(sample), dtype=bool)
    while len(clusters) and len(tested) >= 3 * _LEAST_IMAGES and len(found) < _MOST_FOUND:
        worst, p_value = _worst(clusters[:, tested], wrong[tested], classes[tested])
        if p_value > _LEVEL:
            break
        found.append((clusters[worst] & is_rest, p_value))
        is_rest &= ~clusters[worst]
        tested = tested[is_rest[tested]]
    spots = []
    for inside, p_value in found:
        order = np.argsort(-looks @ (looks[inside].mean(0) - looks[is_rest].mean(0)))
        members, others = order[inside[order]], order[is_rest[order]][::-1]
        spots.append(WeakSpot(sample.select(members), sample.select(others), p_value))
    return spots


def _looks(embeddings: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """The leading axes along which the images of a class differ."""
    from sklearn.utils.extmath import randomized_svd

    means = np.stack([embeddings[classes == index].mean(0) for index in range(classes.max() + 1)])
    centred = _thinned(embeddings) - means[_thinned(classes)]
    axes = randomized_svd(centred, min(_AXES, *centred.shape), random_state=0)[2].T
    return embeddings @ axes - (means @ axes)[classes]


def _thinned(rows: np.ndarray) -> np.ndarray:
    return rows[:: -(-len(rows) // MOST_CLUSTERED)]


def _clusters(looks: np.ndarray) -> Iterator[np.ndarray]:
    from sklearn.cluster import KMeans

    most = min(len(looks) // _LEAST_IMAGES, len(np.unique(_thinned(looks), axis=0)))
    for count in (count for count in _CLUSTER_COUNTS if count <= most):
        assigned = KMeans(count, n_init=3, random_state=0).fit(_thinned(looks)).predict(looks)
        yield from (assigned == index for index in range(count))


def _worst(clusters: np.ndarray, wrong: np.ndarray, classes: np.ndarray) -> tuple[int, float]:
    """The cluster whose excess of errors is the most unlikely, and its p-value."""
    rng, by_class = np.random.default_rng(0), classes.argsort(kind="stable")
    order = (classes + rng.random((_SHUFFLES, len(wrong)))).argsort(1)
    # The first row is what happened.
    errors = np.vstack([wrong[by_class], wrong[order]]).astype(np.float32)
    counts = errors @ clusters[:, by_class].T.astype(np.float32)
    excess = (counts - counts.mean(0)) / (counts.std(0) + 1e-6)
    excess[:, clusters.sum(1) < _LEAST_IMAGES] = 0
    return int(excess[0].argmax()), float((excess.max(1) >= excess[0].max()).mean())

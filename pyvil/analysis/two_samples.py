"""Tests of whether a batch is like a baseline, one for each way in which it may not be."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import scipy

MOST_IMAGES = 2000
#: A new class is sought in neighbourhoods of these sizes, along so many leading axes.
_NEIGHBOURHOODS, _AXES = (12, 16, 24, 32, 48), 40
#: Shuffles come in rounds, until this many do as well as the batch (Besag and Clifford, 1991).
_ROUNDS, _SHUFFLES, _ENOUGH = 20, 100, 5
#: Frames that lie closer than this share of the baseline's usual spacing show one scene.
_SAME_FRAME = 0.25
#: An image's company is counted among so many of its nearest. This much of it may be chance.
_COMPANY, _BY_CHANCE = 12, 0.1
#: In simulated patients, by how much each image of company raises the scan's statistic, and the
#: variance of a sample's mean.
_SCAN_INFLATION, _MEAN_INFLATION = 0.8, 2.5


@dataclass(frozen=True, eq=False)
class Seen:
    """Some images, as the run sees them."""

    embeddings: np.ndarray
    probs: np.ndarray
    #: Names each image's patient, or else its picture.
    units: np.ndarray
    #: Each image's path; by default, its unit.
    paths: Any = None

    def __post_init__(self) -> None:
        if self.paths is None:
            object.__setattr__(self, "paths", self.units)

    @staticmethod
    def independent(parts: Sequence["Seen"]) -> "Seen":
        """The latest image of each unit, in an order that depends on the units alone."""
        joined = Seen(*(np.concatenate([getattr(p, f.name) for p in parts]) for f in fields(Seen)))
        names, rows = np.unique(joined.units[::-1], return_index=True)
        order = np.argsort([zlib.crc32(name.encode(errors="replace")) for name in names])
        return joined.select(len(joined) - 1 - rows[order[:MOST_IMAGES]])

    def select(self, rows: np.ndarray) -> "Seen":
        return Seen(*(getattr(self, each.name)[rows] for each in fields(self)))

    @property
    def predicted(self) -> np.ndarray:
        return self.probs.argmax(1)

    @property
    def counts(self) -> np.ndarray:
        """Of each predicted class."""
        return np.bincount(self.predicted, minlength=self.probs.shape[1])

    def __len__(self) -> int:
        return len(self.units)


def mix_test(baseline: Seen, batch: Seen) -> float:
    """Fisher's exact test of each predicted class, with Bonferroni's correction."""
    counts = batch.counts
    null = scipy.stats.hypergeom(len(baseline) + len(batch), baseline.counts + counts, len(batch))
    tails = np.minimum(null.cdf(counts), null.sf(counts - 1))
    return min(1.0, float(tails.min()) * 2 * (len(counts) if len(counts) > 2 else 1))


def shift_test(baseline: Seen, batch: Seen) -> tuple[float, float | None]:
    """Half of each sample shows which way the batch has moved, and the other half tests that.

    :return: the p-value, and the AUROC with which the two are told apart.
    """
    if len(batch) < 2:
        return 1.0, None
    found = []
    for finding, testing in [(np.s_[::2], np.s_[1::2]), (np.s_[1::2], np.s_[::2])]:
        # What the classes' probabilities explain of the features is no change in the images.
        centre = baseline.embeddings[finding].mean(0)
        probs = baseline.probs[finding]
        means = np.linalg.solve(
            probs.T @ probs + 0.1 * np.eye(probs.shape[1]),
            probs.T @ (baseline.embeddings[finding] - centre),
        )
        old, new = (each.embeddings - centre - each.probs @ means for each in (baseline, batch))
        direction = new[finding].mean(0) - old[finding].mean(0)
        axes = scipy.linalg.orth(means.T)[:, : len(direction) // 2]
        direction -= axes @ (direction @ axes)
        scores = new[testing] @ direction, old[testing] @ direction
        test = scipy.stats.mannwhitneyu(*scores, alternative="greater")
        found.append((test.pvalue, test.statistic / (len(scores[0]) * len(scores[1]))))
    p_values, areas = np.array(found).T
    return min(1.0, 2 * float(p_values.min())), float(areas.mean())


def spread_test(baseline: Seen, batch: Seen) -> tuple[float, float | None]:
    """Of the distances within pairs of one predicted class, which no shift or mix changes.

    :return: the p-value, and how many times the baseline's spread the batch has.
    """
    old, new = [], []
    for index in range(batch.probs.shape[1]):
        pair = [_gaps(each.embeddings[each.predicted == index]) for each in (baseline, batch)]
        if all(map(len, pair)):
            usual = np.median(np.concatenate(pair))
            old += list(pair[0] - usual)
            new += list(pair[1] - usual)
    if not new:
        return 1.0, None
    ratio = np.exp(np.median(np.subtract.outer(new, old)))
    return float(scipy.stats.mannwhitneyu(new, old).pvalue), float(ratio)


def new_class_test(baseline: Seen, batch: Seen) -> tuple[float, np.ndarray]:
    """Kulldorff's (1997) scan, for neighbourhoods that the batch has nearly to itself.

    Shuffling the two samples within each predicted class shows what chance, or a new mix, gives.
    Patients and shifts make such neighbourhoods everywhere, and a class makes them in one place.
    So the statistic is discounted by the company that the other images keep, as in genomic control
    (Devlin and Roeder, 1999).

    :return: the p-value, and the batch's rows in those neighbourhoods, the most central first.
    """
    if not (sizes := [size for size in _NEIGHBOURHOODS if size <= len(batch) / 2]):
        return 1.0, np.arange(0)
    classes = np.concatenate([batch.predicted, baseline.predicted])
    is_new, top = np.arange(len(classes)) < len(batch), len(batch) // 10
    nearest = _nearest(_directions(np.vstack([batch.embeddings, baseline.embeddings])), sizes[-1])
    rates = (np.bincount(classes, is_new) / np.bincount(classes).clip(min=1))[classes]

    def surprise(marks: np.ndarray) -> np.ndarray:
        """``[sizes, images, marks]``."""
        columns = np.ascontiguousarray(marks.T, dtype=np.float32)
        return np.stack([_surprise(nearest[:, :size], rates, columns) for size in sizes])

    def statistic(surprises: np.ndarray) -> np.ndarray:
        return np.sort(surprises.max(0), 0)[-top:].mean(0)

    own = surprise(is_new[None])[..., 0]
    members = [nearest[row, : sizes[own[:, row].argmax()]] for row in own.max(0).argsort()[-top:]]
    votes = np.bincount(np.concatenate(members), minlength=len(classes))[: len(batch)]
    suspects = np.argsort(-votes, kind="stable")[: (votes >= top / 4).sum()]
    rest = np.delete(batch.embeddings, suspects, 0)
    found = statistic(own) / (1 + _SCAN_INFLATION * _company(baseline.embeddings, rest))

    by_chance, rng = np.zeros(0), np.random.default_rng(0)
    while (by_chance >= found).sum() < _ENOUGH and len(by_chance) < _ROUNDS * _SHUFFLES:
        shuffled = _shuffles(is_new, classes, _SHUFFLES, rng)
        by_chance = np.r_[by_chance, statistic(surprise(shuffled))]
    p_value = ((by_chance >= found).sum() + 1) / (len(by_chance) + 1)
    if by_chance.max() < found:  # Beyond the shuffles, a maximum has Gumbel's tail.
        p_value = min(p_value, scipy.stats.gumbel_r.sf(found, *scipy.stats.gumbel_r.fit(by_chance)))
    return float(p_value), suspects


def _directions(embeddings: np.ndarray) -> np.ndarray:
    """Half whitened, so that no one axis decides. Distances would put typical images near all."""
    from sklearn.preprocessing import normalize
    from sklearn.utils.extmath import randomized_svd

    centred = embeddings - embeddings.mean(0)
    left, values, _ = randomized_svd(centred, min(_AXES, *centred.shape), random_state=0)
    return normalize(left * np.sqrt(values))


def _surprise(members: np.ndarray, rates: np.ndarray, marks: np.ndarray) -> np.ndarray:
    """The log-likelihood ratio of each neighbourhood, under each column of ``marks``."""
    size, rows = members.shape[1], np.arange(len(members))[:, None]
    expected = rates[members].mean(1, keepdims=True).clip(1e-6, 1 - 1e-6)
    share, entropy = np.arange(size + 1) / size, scipy.special.rel_entr
    table = (entropy(share, expected) + entropy(1 - share, 1 - expected)) * (share > expected)
    starts = np.arange(len(members) + 1) * size
    counts = scipy.sparse.csr_array((np.ones(members.size, "f4"), members.ravel(), starts))
    return size * table[rows, (counts @ marks).astype(int)]


def _shuffles(
    marks: np.ndarray, strata: np.ndarray, count: int, rng: np.random.Generator
) -> np.ndarray:
    """``[count, images]``: the marks, shuffled within each stratum."""
    order = (strata + rng.random((count, len(marks)))).argsort(1)
    shuffled = np.empty(order.shape, dtype=bool)
    np.put_along_axis(shuffled, order, marks[strata.argsort(kind="stable")], 1)
    return shuffled


def repeated_frames(baseline: Seen, batch: Seen) -> np.ndarray:
    """The rows of the largest set that shows one scene, as a dead or frozen camera's do."""
    rows = np.arange(len(batch))[:: -(-len(batch) // MOST_IMAGES)]
    spacing = np.median(np.partition(_squares(baseline.embeddings), 1, axis=1)[:, 1])
    is_same = _squares(batch.embeddings[rows]) <= _SAME_FRAME**2 * spacing
    repeats = is_same.sum(1)
    largest = is_same[repeats.argmax()]
    # Where every image comes several times, one of them is the commonest by chance.
    stands_out = largest.all() or repeats.max() >= 4 * np.median(repeats[~largest])
    return rows[largest & stands_out]


def design_effect(baseline: Seen, batch: Seen) -> float:
    """How many images are worth one, where they come in clusters that no ``group`` names.

    A patient's images keep each other's company even once both samples have the same centre and
    spread, as those of a shifted batch do not.
    """
    centred = (each - each.mean(0) for each in _residuals(baseline, batch))
    return 1 + _MEAN_INFLATION * _company(*(each / (each.std() + 1e-12) for each in centred))


def shift_size(baseline: Seen, batch: Seen) -> float:
    """The squared distance between their means, as a multiple of what independent images give."""
    old, new = _residuals(baseline, batch)
    by_chance = old.var(0).sum() * (1 / len(old) + 1 / len(new))
    return float(np.square(new.mean(0) - old.mean(0)).sum() / (by_chance + 1e-12))


def _company(first: np.ndarray, second: np.ndarray) -> float:
    """How many of an image's nearest are of its own sample, beyond what chance gives."""
    if min(len(first), len(second)) < 2 * _COMPANY:
        return 0.0
    is_second = np.arange(len(first) + len(second)) >= len(first)
    nearest = _nearest(_directions(np.vstack([first, second])), _COMPANY + 1)[:, 1:]
    is_own, sides = is_second[nearest] == is_second[:, None], (~is_second, is_second)
    excess = [(is_own[side].mean() - side.mean()) / (~side).mean() for side in sides]
    return max(_COMPANY * float(np.mean(excess)) - _BY_CHANCE, 0.0)


def _residuals(baseline: Seen, batch: Seen) -> tuple[np.ndarray, np.ndarray]:
    """What the classes' probabilities do not explain of the features."""
    centre = baseline.embeddings.mean(0)
    means = np.linalg.lstsq(baseline.probs, baseline.embeddings - centre, rcond=0.05)[0]
    old, new = (each.embeddings - centre - each.probs @ means for each in (baseline, batch))
    return old, new


def _gaps(embeddings: np.ndarray) -> np.ndarray:
    """The log-distances within pairs that share no image, and so are independent."""
    pairs = len(embeddings) // 2
    return np.log(
        np.linalg.norm(embeddings[:pairs] - embeddings[pairs : 2 * pairs], axis=1) + 1e-12
    )


def _squares(points: np.ndarray) -> np.ndarray:
    from sklearn.metrics import euclidean_distances

    return euclidean_distances(points - points.mean(0), squared=True)


def _nearest(points: np.ndarray, count: int) -> np.ndarray:
    """Each point's nearest, in order, beginning with itself."""
    squares = _squares(points)
    np.fill_diagonal(squares, -1)
    rows = np.argpartition(squares, count - 1, axis=1)[:, :count]
    return np.take_along_axis(rows, np.take_along_axis(squares, rows, 1).argsort(1), 1)

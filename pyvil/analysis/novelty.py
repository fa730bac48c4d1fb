"""How far an image, or a batch, lies from what a run has seen."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import scipy
import torch
from torch import Tensor, nn

from pyvil.analysis.metrics import group_codes

#: An image counts as novel if its novelty is above this.
NOVEL = 0.99
#: Stands in ``domains`` for the site that a run was adapted to or calibrated on.
SITE = -1
_PER_DOMAIN, _IN_ALL, _PER_CLASS = 400, 2000, 5
#: The most distances that are held at once.
_MOST_PAIRS = 2**23
_MOST_JUDGED = 10_000
#: A straggler is this many robust deviations further than usual from the nearest tenth of its site.
_ASTRAY, _NEIGHBOURHOOD = 4.0, 0.1
#: Two embeddings nearer than this share of their squared length are of one image.
_ITSELF = 1e-5
_FALSE_ALARMS = 0.05
_SHIFTED = 0.1
_LEAST_PAIRS = 200


@dataclass(frozen=True)
class Reference:
    """The embeddings of some images that the run has seen, in half precision.

    They give each new image its novelty. Without labels, they are at unit length.
    """

    embeddings: Tensor
    #: For each, the cosine similarity to a neighbour that 95% of its domain's images reach.
    thresholds: Tensor
    #: Class indices; a site's images have -1.
    labels: Tensor | None = None
    domains: Tensor | None = None
    #: For each, the distance to the nearest one of another group.
    distances: Tensor | None = None
    #: Once it has a site, a number that the images of one of its patients share.
    groups: Tensor | None = None

    @classmethod
    def fit(
        cls, embeddings: Tensor, table: pd.DataFrame, labels: Tensor | None = None
    ) -> "Reference":
        """Keep a few hundred images of each domain, spread evenly over its classes."""
        order = np.random.default_rng(0).permutation(len(table))
        turns = table.iloc[order].groupby(["domain", "label"]).cumcount().to_numpy()
        order = order[turns.argsort(kind="stable")]
        domains, names = pd.factorize(table["domain"])
        in_all = max(_IN_ALL, _PER_CLASS * table["label"].nunique())
        most = max(min(_PER_DOMAIN, in_all // len(names)), table["label"].nunique())
        groups = group_codes(table["group"])
        parts = [order[domains[order] == domain][:most] for domain in range(len(names))]
        thresholds = torch.cat([_thresholds(embeddings[rows], groups[rows]) for rows in parts])
        rows = np.concatenate(parts)
        kept = embeddings[rows] if labels is not None else _unit(embeddings[rows])
        return cls(
            _half(kept),
            thresholds,
            None if labels is None else labels[rows],
            torch.from_numpy(domains[rows]),
            _spacings(kept, groups[rows]),
        )

    def sources(self) -> "Reference | None":
        """Without the images of any site. A run that was made from summaries has no others."""
        if self.domains is None:
            return self
        if not (rows := self.domains != SITE).any():
            return None
        return replace(self, **{n: x[rows] for n, x in vars(self).items() if x is not None})

    def with_site(self, embeddings: Tensor, groups: pd.Series) -> "Reference":
        """With some of a site's images as well, so that the site is no longer novel."""
        placed, size = self._placed(embeddings), len(self.embeddings)
        earlier = torch.arange(size) if self.groups is None else self.groups
        # An image that is kept already is not kept twice, and tells which patient its group is.
        nearest = [
            _squared_distances(c, self.embeddings.float()).min(1) for c in _chunks(placed, size)
        ]
        squares, twins = (torch.cat(part) for part in zip(*nearest))
        is_kept = (squares < _ITSELF * placed.square().sum(1)).numpy()
        codes = int(earlier.max()) + 1 + group_codes(groups)
        known = dict(zip(codes[is_kept], earlier[twins[is_kept]].tolist()))
        rows = np.random.default_rng(0).permutation(np.flatnonzero(~is_kept))[:_PER_DOMAIN]
        if not len(rows):
            return self
        added, codes = placed[rows], np.array([known.get(code, code) for code in codes[rows]])
        spacings = _spacings(added, codes).minimum(self._distance(added))
        domains = torch.zeros(len(self.embeddings)).long() if self.domains is None else self.domains
        marks = torch.full([len(rows)], SITE)
        return Reference(
            torch.cat([self.embeddings, _half(added)]),
            torch.cat([self.thresholds, _thresholds(added, codes)]),
            None if self.labels is None else torch.cat([self.labels, marks]),
            torch.cat([domains, marks]),
            torch.cat([self.familiar()[0], spacings]),
            torch.cat([earlier, torch.from_numpy(codes)]),
        )

    def familiar(self) -> tuple[Tensor, Tensor]:
        """Familiar images' distances, and their weights: a site has half, the sources the rest."""
        distances, size = self.distances, len(self.embeddings)
        if distances is None:
            distances = _spacings(self.embeddings.float(), np.arange(size))
        at_site = (
            torch.zeros(size).long() if self.domains is None else (self.domains == SITE).long()
        )
        weights = 1 / at_site.bincount()[at_site]
        return distances, weights / weights.sum()

    def novelty(self, embeddings: Tensor) -> Tensor:
        """The share of familiar images that lie closer to their neighbour than each does."""
        familiar = self.familiar()
        chunks = _chunks(embeddings, len(self.embeddings))
        return torch.cat([self.rank(chunk, *familiar) for chunk in chunks])

    def rank(self, embeddings: Tensor, distances: Tensor, weights: Tensor) -> Tensor:
        """:meth:`novelty` for one batch, given :meth:`familiar`, in steps that ONNX has."""
        # The margin keeps rounding from deciding whether an image outranks itself.
        closer = distances * 1.001 < self._distance(self._placed(embeddings))[:, None]
        return (closer.float() * weights).sum(1).clamp(max=1)

    def _placed(self, embeddings: Tensor) -> Tensor:
        return _unit(embeddings) if self.labels is None else embeddings

    def _distance(self, embeddings: Tensor) -> Tensor:
        """To the nearest image kept, other than the image itself."""
        squares = _squared_distances(embeddings, self.embeddings.float())
        nearest = squares.topk(min(2, len(self.embeddings)), dim=1, largest=False).values
        is_itself = nearest[:, 0] < _ITSELF * embeddings.square().sum(1)
        return torch.where(is_itself, nearest[:, -1], nearest[:, 0]).sqrt()

    def alarm(self, embeddings: Tensor, predicted: np.ndarray) -> str | None:
        """A warning, if there is a :meth:`finding`."""
        finding = self.finding(embeddings, predicted)
        advice = "see `pyvil check`, `pyvil adapt` and `pyvil calibrate`"
        return finding and f"{finding}. Their confidence may mislead: {advice}."

    def finding(self, embeddings: Tensor, predicted: np.ndarray) -> str | None:
        """In words, that many of the images are unfamiliar or the batch as a whole is shifted.

        Features that follow content more than style can find a whole new domain familiar; it then
        shows in that its images all depart from their neighbours one way.
        """
        if is_sample := len(embeddings) > _MOST_JUDGED:
            rows = np.random.default_rng(0).choice(len(embeddings), _MOST_JUDGED, replace=False)
            embeddings, predicted = embeddings[rows], predicted[rows]
        known, unit = _unit(self.embeddings.float()), _unit(embeddings)
        unfamiliar, departures = 0, []
        for chunk in _chunks(unit, len(known)):
            similarity = chunk @ known.T
            unfamiliar += int((similarity < self.thresholds).all(1).sum())
            neighbours = known[similarity.topk(min(5, len(known)), dim=1).indices].mean(1)
            neighbours = _unit(neighbours)
            departure = chunk - (chunk * neighbours).sum(1, keepdim=True) * neighbours
            departures.append(_unit(departure))
        size, images = len(unit), "sampled images" if is_sample else "images"
        if (
            unfamiliar >= size / 4
            and scipy.special.bdtrc(unfamiliar - 1, size, _FALSE_ALARMS) < 1e-3
        ):
            return f"{unfamiliar} of {size} {images} look unlike every source domain"
        if _agreement(torch.cat(departures), torch.as_tensor(predicted)) > _SHIFTED:
            return f"these {size} {images} share a look that is unlike every source domain"
        return None


def stragglers(known: Reference | None, embeddings: Tensor) -> np.ndarray:
    """Which of a site's images are unlike the sources and unlike the rest of the site too."""
    placed = known._placed(embeddings) if known else embeddings
    landmarks = placed[np.random.default_rng(0).permutation(len(placed))[:_PER_DOMAIN]]
    rank = min(len(landmarks), 2 + int(_NEIGHBOURHOOD * len(landmarks)))
    chunks = _chunks(placed, len(landmarks))
    squares = [_squared_distances(c, landmarks).kthvalue(rank).values for c in chunks]
    reach = torch.cat(squares).sqrt().numpy()
    spread = scipy.stats.median_abs_deviation(reach, scale="normal")
    is_astray = reach > np.median(reach) + _ASTRAY * spread
    sources = known and known.sources()
    return is_astray & (sources.novelty(embeddings) > NOVEL).numpy() if sources else is_astray


def meeting(known: Reference | None, embeddings: Tensor, groups: pd.Series) -> Reference:
    """What is familiar once these images of a site are, whether or not anything was before."""
    if known:
        return known.with_site(embeddings, groups)
    rows = np.random.default_rng(0).permutation(len(embeddings))[:_PER_DOMAIN]
    kept, codes, marks = embeddings[rows], group_codes(groups)[rows], torch.full([len(rows)], SITE)
    spacings = _spacings(kept, codes)
    return Reference(
        _half(kept), _thresholds(kept, codes), marks, marks, spacings, torch.tensor(codes)
    )


def _unit(embeddings: Tensor) -> Tensor:
    return nn.functional.normalize(embeddings, dim=-1)


def _half(embeddings: Tensor) -> Tensor:
    """Features that were not standardised may not fit."""
    return embeddings.half() if embeddings.abs().max() < 6e4 else embeddings


def _squared_distances(a: Tensor, b: Tensor) -> Tensor:
    centre = b.mean(0)  # For precision.
    a, b = a - centre, b - centre
    return (a.square().sum(1, keepdim=True) - 2 * a @ b.T + b.square().sum(1)).clamp(min=0)


def _chunks(rows: Tensor, columns: int) -> tuple[Tensor, ...]:
    return rows.split(max(1, _MOST_PAIRS // columns))


def _spacings(embeddings: Tensor, groups: np.ndarray) -> Tensor:
    """Each one's distance to the nearest of another group; in a lone group, to any other."""
    codes = torch.from_numpy(groups if len(set(groups)) > 1 else np.arange(len(groups)))
    nearest = [
        _squared_distances(chunk, embeddings).masked_fill(own[:, None] == codes, torch.inf).amin(1)
        for chunk, own in zip(_chunks(embeddings, len(codes)), _chunks(codes, len(codes)))
    ]
    return torch.cat(nearest).sqrt()


def _thresholds(embeddings: Tensor, groups: np.ndarray) -> Tensor:
    cosines = (1 - _spacings(_unit(embeddings), groups).square() / 2).clamp(min=-1)
    return cosines.quantile(_FALSE_ALARMS).expand(len(embeddings))


def _agreement(directions: Tensor, classes: Tensor) -> float:
    """The mean cosine over pairs from different classes, whose content has nothing in common."""
    sizes = classes.bincount()
    totals = torch.zeros(len(sizes), directions.shape[1]).index_add_(0, classes, directions)
    pairs = len(classes) ** 2 - int(sizes.square().sum())
    cosines = totals.sum(0).square().sum() - totals.square().sum()
    return cosines.item() / pairs if pairs >= _LEAST_PAIRS else 0.0

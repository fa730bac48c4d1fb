"""All that the model of sites needs to know of the images."""

import functools
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import scipy
import torch
from torch import Tensor
from torch.nn.functional import normalize


@dataclass(frozen=True, eq=False)
class Summary:
    """Sufficient statistics of some sites. ``a + b`` is the summary of the images of both."""

    sites: tuple[str, ...]
    #: ``[sites, classes]``. A class at a site is a cell.
    counts: Tensor
    #: ``[sites, classes, features]``, and zero for an empty cell.
    means: Tensor
    #: The sum of the outer products of each image's departure from its cell's mean.
    scatter: Tensor
    #: The same of what a view adds to an image, and the number of views.
    view_scatter: Tensor
    views: Tensor

    @classmethod
    def of(
        cls, site: str, features: Tensor, labels: Tensor, classes: int, shifts: Tensor | None = None
    ) -> "Summary":
        """Of one site's images, and of the ``shifts`` that views of some of them cause."""
        counts = labels.bincount(minlength=classes).to(features)
        totals = features.new_zeros(classes, features.shape[1]).index_add_(0, labels, features)
        means = totals / counts.clamp(min=1)[:, None]
        noise, shifts = features - means[labels], features[:0] if shifts is None else shifts
        # All are brought to one length, since the longest come from views that lose the subject.
        shifts = normalize(shifts) * shifts.norm(dim=1).mean()
        scatters = noise.T @ noise, shifts.T @ shifts
        return cls((site,), counts[None], means[None], *scatters, counts.new_tensor(len(shifts)))

    @staticmethod
    def total(parts: Iterable["Summary"]) -> "Summary":
        """The sum of several."""
        return functools.reduce(operator.add, parts)

    def __add__(self, other: "Summary") -> "Summary":
        sites = tuple(dict.fromkeys(self.sites + other.sites))
        place = torch.tensor([sites.index(name) for name in self.sites + other.sites])
        sizes, parts = torch.cat([self.counts, other.counts]), torch.cat([self.means, other.means])
        counts = sizes.new_zeros(len(sites), sizes.shape[1]).index_add_(0, place, sizes)
        totals = parts.new_zeros(len(sites), *parts.shape[1:])
        totals.index_add_(0, place, sizes[..., None] * parts)
        means = totals / counts.clamp(min=1)[..., None]
        # Two parts of one cell also scatter around the mean of both.
        is_shared = (sizes > 0) & (sizes < counts[place])
        apart = (sizes.sqrt()[..., None] * (parts - means[place]))[is_shared]
        scatter = self.scatter + other.scatter + apart.T @ apart
        views = self.view_scatter + other.view_scatter, self.views + other.views
        return Summary(sites, counts, means, scatter, *views)

    def mapped(self, scale: Tensor, shift: Tensor) -> "Summary":
        """That of the features ``scale * x + shift``."""
        means, outer = (
            (self.means * scale + shift) * (self.counts > 0)[..., None],
            scale.outer(scale),
        )
        return replace(
            self, means=means, scatter=self.scatter * outer, view_scatter=self.view_scatter * outer
        )

    def with_classes(self, places: Sequence[int], classes: int) -> "Summary":
        """With its classes at these places among more."""
        counts = self.counts.new_zeros(len(self.sites), classes)
        means = self.means.new_zeros(*counts.shape, self.means.shape[-1])
        counts[:, places], means[:, places] = self.counts, self.means
        return replace(self, counts=counts, means=means)

    def of_sites(self, sites: Sequence[str]) -> "Summary":
        """Of these sites, in this order. The noise is pooled, so others stay in its estimate."""
        rows = [self.sites.index(name) for name in sites]
        kept = replace(self, sites=tuple(sites), counts=self.counts[rows], means=self.means[rows])
        return replace(kept, scatter=self.scatter * (kept.freedom / max(self.freedom, 1)))

    def shares_images_with(self, other: "Summary", chance: float = 1e-4) -> bool:
        """Whether the other's one site has class means too near these for two samples.

        It may be one site's images, or those of several. Across the directions in which the sites
        differ, any pool of them has the means of all.
        """
        is_filled = self.counts > 0
        pooled = Summary.total(replace(self.of_sites([name]), sites=("",)) for name in self.sites)
        _, sizes, axes = torch.linalg.svd((self.means - pooled.means)[is_filled])
        across = axes[int((sizes > 1e-5 * sizes[0]).sum()) :].T
        everything = torch.eye(len(axes))
        p = min(self._nearness(other, everything), pooled._nearness(other, across))
        return p < chance

    def _nearness(self, other: "Summary", axes: Tensor) -> float:
        """The least chance, over the sites, that two samples lie as near along these axes."""
        within, both = axes.T @ other.within @ axes, (self.counts > 0) & (other.counts > 0)
        if (noise := within.trace()) <= 1e-6 * other.within.trace():
            return 1.0
        expected = noise * (1 / self.counts + 1 / other.counts)
        squares = ((self.means - other.means) @ axes).square().sum(-1)
        ratios, cells = (squares / expected).where(both, 0).sum(1), both.sum(1)
        # Satterthwaite's degrees of freedom. A small sample understates them, which is safe.
        freedom = (noise**2 / within.square().sum()).double()
        # The other's noise is itself an estimate, which makes this an F test.
        p = scipy.stats.f.cdf(ratios / cells, freedom * cells, freedom * other.freedom)
        return float(p[cells.numpy() > 0].min(initial=1.0))

    @property
    def freedom(self) -> int:
        """How many images show the noise: all but one of each cell."""
        return int(self.counts.sum() - (self.counts > 0).sum())

    @property
    def within(self) -> Tensor:
        """The covariance of the images of a cell."""
        return self.scatter / max(self.freedom, 1)

    @property
    def centre(self) -> Tensor:
        """The mean of all images."""
        return (self.counts[..., None] * self.means).sum((0, 1)) / self.counts.sum()

    @property
    def variance(self) -> Tensor:
        """Of each feature over all images, with a floor for those that never varied."""
        between = (self.counts[..., None] * (self.means - self.centre).square()).sum((0, 1))
        variance = (self.scatter.diagonal() + between) / self.counts.sum()
        return variance + 0.01 * variance.mean() + 1e-12

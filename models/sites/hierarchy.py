"""How images differ between classes and between sites. :func:`site_model` tells the story."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from .blocks import blocks, blockwise, solve
from .constants import SitePriors
from .laplace_fit import fit_laplace
from .summary import Summary

#: The scales are inferred from the commonest classes, along the leading axes of the noise.
_MOST_CLASSES, _MOST_AXES = 32, 32
#: The scale of the prior on class means, which is as good as flat.
_WIDE = 30.0
#: Keeps sources that do not differ at all from dividing by zero.
_LEAST_VARIANCE = 0.01


def site_model(counts: Tensor, means: Tensor, priors: SitePriors, collapse: bool = False) -> None:
    """The features of an image of class c at site s, in units in which its noise is white::

        x = class_mean[c] + shift[s] + effect[s, c] + noise,        c ~ Categorical(mix[s])

    All that the images say of this is in ``counts [sites, classes]`` and in the ``means
    [sites, classes, features]`` of their features. Each site's mix is a Dirichlet draw around the
    usual one, and is summed out of its counts.

    :param collapse: integrate the Gaussian parts out, which leaves three numbers to infer.
    """
    shift_scale, effect_scale, concentration = (
        pyro.sample(f"log_{name}", dist.Normal(math.log(getattr(priors, name)), 1.0)).exp()
        for name in ("shift_scale", "effect_scale", "concentration")
    )
    # A Gaussian's integral is its peak times its volume, so collapsing pins it at the peak.
    peak = gaussian_parts(counts, means, shift_scale, effect_scale) if collapse else None
    if peak:
        pyro.factor("volume", peak.log_volume * means.shape[-1])

    def normal(name: str, scale: Tensor | float) -> Tensor:
        prior = dist.Normal(means.new_zeros(means.shape[-1]), scale).to_event(1)
        return pyro.sample(name, prior, obs=getattr(peak, name, None))

    classes = pyro.plate("classes", counts.shape[1], dim=-1)
    with classes:
        class_mean = normal("class_mean", _WIDE)
    with pyro.plate("sites", len(counts), dim=-2):
        shift = normal("shift", shift_scale)
        mix = dist.DirichletMultinomial(
            concentration * usual_mix(counts, concentration), counts.sum(1, keepdim=True)
        )
        pyro.sample("counts", mix, obs=counts[:, None])
        with classes:
            cell_mean = class_mean + shift + normal("effect", effect_scale)
            noise = counts.clamp(min=1).rsqrt()[..., None]
            observed = dist.Normal(cell_mean, noise).to_event(1).mask(counts > 0)
            pyro.sample("means", observed, obs=means)


class GaussianParts(NamedTuple):
    """The posterior means of the Gaussian variables of :func:`site_model`, given its scales."""

    class_mean: Tensor
    shift: Tensor
    effect: Tensor
    #: Half the log-determinant of their covariance, for one feature.
    log_volume: Tensor


def gaussian_parts(
    counts: Tensor, means: Tensor, shift_scale: Tensor | float, effect_scale: Tensor | float
) -> GaussianParts:
    """Exact, by eliminating the effects, then the shifts, and then solving for the class means."""
    cell = counts / (1 + counts * effect_scale**2)  # The precision of a cell's mean.
    site = cell.sum(1, keepdim=True) + shift_scale**-2
    precision = (cell.sum(0) + _WIDE**-2).diag() - cell.T @ (cell / site)

    def shifts(rows: Tensor) -> Tensor:
        return ((cell / site)[..., None] * rows).sum(1, keepdim=True)

    root = torch.linalg.cholesky(precision)
    class_mean = torch.cholesky_solve((cell[..., None] * (means - shifts(means))).sum(0), root)
    shift = shifts(means - class_mean)
    effect = effect_scale**2 * cell[..., None] * (means - class_mean - shift)
    diagonal = site.log().sum() + (counts + effect_scale**-2).log().sum()
    return GaussianParts(class_mean, shift, effect, -root.diagonal().log().sum() - diagonal / 2)


def in_order(rows: Tensor, weights: Tensor, order: float) -> Tensor:
    """``rows [classes, any]``, drawn this far towards the straight line that fits them best."""
    if not order:
        return rows
    line = torch.arange(len(rows)).to(rows)[:, None] ** torch.arange(2)
    weighted = line.T * weights
    return rows.lerp(line @ torch.linalg.pinv(weighted @ line) @ weighted @ rows, order)


def usual_mix(counts: Tensor, concentration: Tensor | float) -> Tensor:
    """The sites' mean mix where they agree. The more they differ, the nearer it is to even."""
    images = counts.sum(1, keepdim=True)
    worth = (concentration + 1) / (images + concentration)
    evidence = (worth * counts).sum(0) + 1 / counts.shape[1]
    return evidence / evidence.sum()


@dataclass(frozen=True, eq=False)
class SiteModel:
    """The posterior of :func:`site_model`, and what follows from it in closed form.

    A committee's members each have a covariance of their own. They all see the same image, so
    each of K gives 1/K of the evidence: the covariance is K times their block-diagonal one, and
    the discriminant is the mean of theirs.
    """

    summary: Summary
    priors: SitePriors
    #: The mean and the standard deviation of the logarithm of each of the model's three scales.
    log_scales: dict[str, tuple[float, float]]
    #: How many of the features each member has.
    members: tuple[int, ...]

    @classmethod
    def fit(
        cls, summary: Summary, priors: SitePriors | None = None, members: Sequence[int] = ()
    ) -> "SiteModel":
        """Infer the scales. Without ``members``, all the features are one's."""
        priors, members = priors or SitePriors(), tuple(members) or summary.means.shape[-1:]
        found = fit_laplace(site_model, *whitened_cells(summary, members), priors, True)
        scales = {n.removeprefix("log_"): (x.item(), s.item()) for n, (x, s) in found.items()}
        return cls(summary, priors, scales, tuple(members))

    def scale(self, name: str) -> float:
        """The posterior median of ``shift_scale``, ``effect_scale`` or ``concentration``."""
        return math.exp(self.log_scales[name][0])

    @property
    def site_variance(self) -> float:
        """How much a class differs between sites, as a share of how much its images differ."""
        return self.scale("shift_scale") ** 2 + self.scale("effect_scale") ** 2

    @property
    def mix(self) -> Tensor:
        """The class mix to expect at an unseen site."""
        return usual_mix(self.summary.counts, self.scale("concentration"))

    @cached_property
    def parts(self) -> GaussianParts:
        """The class means, shifts and effects, in the units of the features."""
        s, scales = self.summary, map(self.scale, ["shift_scale", "effect_scale"])
        found = gaussian_parts(s.counts.double(), (s.means - s.centre).double(), *scales)
        class_mean, *others = (part.to(s.means) for part in found)
        class_mean = in_order(class_mean, s.counts.sum(0), self.priors.order)
        return GaussianParts(class_mean + s.centre, *others)

    @cached_property
    def class_axes(self) -> Tensor:
        """Orthonormal rows that span the gaps between the classes."""
        means = self.parts.class_mean
        _, sizes, axes = torch.linalg.svd(means - means.mean(0), full_matrices=False)
        # Many classes span every feature, and then the half that they hardly use must do.
        return axes[sizes > 1e-4 * sizes[0]][: means.shape[1] // 2]

    @cached_property
    def noise_root(self) -> Tensor:
        """The Cholesky factor of each member's noise, with a floor for what few images miss."""
        within = self.summary.within
        floor = within.diagonal().mean() + 0.01 * self.summary.variance.mean()
        within.diagonal().add_(floor)
        return blockwise(torch.linalg.cholesky, within, self.members)

    @cached_property
    def noise_variance(self) -> Tensor:
        """How far an image lies from its cell's mean, squared."""
        return self.summary.within.trace() + 1e-12

    @cached_property
    def usual_logits(self) -> tuple[Tensor, Tensor]:
        """The discriminant's weight, and the total variance of its logits within a cell."""
        weight = self.discriminant()[0][self.summary.counts.sum(0) > 0]
        return weight, (weight @ self.summary.within * weight).sum() + 1e-12

    def site_covariance(self, view_weight: float | None = None, between: bool = True) -> Tensor:
        """How a class's features may move at an unseen site, which a classifier should ignore.

        That is what views do, plus how the sources differ, plus a ridge for what neither shows.
        """
        s, priors, variance = self.summary, self.priors, self.site_variance
        view_weight = priors.view_weight * variance if view_weight is None else view_weight
        # However little the sources differ, a further site may go far in the same directions.
        offsets = (s.means - self.parts.class_mean)[s.counts > 0]

        def of_member(views: Tensor, variances: Tensor, offsets: Tensor) -> Tensor:
            ridge = priors.ridge_per_feature * len(variances) / s.counts.sum()
            ridge += priors.ridge_per_site_variance * variance
            ridge = ridge.clamp(priors.least_ridge, priors.most_ridge)
            moves = view_weight * views / s.views.clamp(min=1) + ridge * variances.diag()
            apart = offsets.T @ offsets / len(offsets) / max(variance, _LEAST_VARIANCE)
            return len(self.members) * (moves + between * priors.between_weight * apart)

        widths = list(self.members)
        parts = blocks(s.view_scatter, widths), s.variance.split(widths), offsets.split(widths, 1)
        return torch.block_diag(*map(of_member, *parts))

    def solve(self, site_covariance: Tensor, columns: Tensor) -> Tensor:
        """``Σ⁻¹ @ columns``, where Σ is the covariance of a class's images at an unseen site."""
        covariance = site_covariance.add(self.summary.within, alpha=len(self.members))
        return solve(covariance, columns, self.members)

    def discriminant(
        self, site_covariance: Tensor | None = None, site: int | None = None
    ) -> tuple[Tensor, Tensor]:
        """Each class's log-likelihood at an unseen site or at one source, as a weight and bias."""
        moves = self.site_covariance() if site_covariance is None else site_covariance
        # An order places even a class that has no image.
        is_known = (self.summary.counts.sum(0) > 0) | bool(self.priors.order)
        means = self.parts.class_mean
        if site is not None:
            means = means + self.parts.shift[site] + self.parts.effect[site]
        centre = means[is_known].mean(0)
        weight = self.solve(moves, (means - centre).T).T
        bias = -weight @ centre - ((means - centre) * weight).sum(1) / 2
        return weight, bias.masked_fill(~is_known, -1e4)


def whitened_cells(summary: Summary, members: Sequence[int] = ()) -> tuple[Tensor, Tensor]:
    """The ``counts`` and ``means`` of :func:`site_model`, along axes of white noise."""
    classes = summary.counts.sum(0).argsort(descending=True, stable=True)[:_MOST_CLASSES]
    # The axes must come from the noise alone, or they would favour features that sites move little.
    within, widths = summary.within, list(members) or [len(summary.scatter)]
    unit = (within.diagonal() + 0.01 * summary.variance).sqrt().double()

    def whitened(within: Tensor, unit: Tensor, means: Tensor) -> Tensor:
        variances, axes = torch.linalg.eigh(within.double() / unit / unit[:, None])
        # An axis needs a few images to show its noise, and a feature that never varies has none.
        count = min(_MOST_AXES, summary.freedom // 4, int((variances > 1e-6).sum()))
        kept = slice(len(unit) - count, None)
        return (means / unit) @ axes[:, kept] / variances[kept].sqrt()

    means = (summary.means - summary.centre)[:, classes].split(widths, -1)
    each = map(whitened, blocks(within, widths), unit.split(widths), means)
    counts = summary.counts[:, classes].double()
    has_any = counts.sum(1) > 0
    return counts[has_any], torch.cat(list(each), -1)[has_any]

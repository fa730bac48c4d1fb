"""Plots of a posterior over weights. Each takes ``run.posterior()``, or the run."""

import copy

import numpy as np
import pandas as pd
import torch
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter
from torch.distributions import Normal

from pyvil.analysis.posterior import Posterior
from pyvil.models.backbones.adapters import is_adapter
from pyvil.plots.style import ACCENT, COLOURS, GREY, axes, legend, line_styles, plain
from pyvil.runs.run import Run

_MOST_WEIGHTS = 4000


def prior_posterior(
    posterior: Posterior | Run, site: str | None = None, ax: Axes | None = None
) -> Axes:
    """The density of a site's weights, pooled, under the prior and under the posterior."""
    posterior = _posterior(posterior)
    site = posterior.check_site(site or _last_matrix(posterior))
    loc, scale = (moment.flatten() for moment in posterior.moments[site])
    chosen = torch.linspace(0, len(loc) - 1, min(len(loc), _MOST_WEIGHTS)).long()
    reach = (loc.abs() + 3 * scale)[chosen].max().item() * 1.5
    grid = torch.linspace(-reach, reach, 401)
    prior = copy.copy(posterior.priors[site])
    for name, value in vars(prior).items():
        if isinstance(value, torch.Tensor):
            setattr(prior, name, value.flatten()[chosen])
    # No narrower than the grid can show.
    pooled = Normal(loc[chosen], scale[chosen].clamp(min=reach / 100))
    ax = axes(ax, plain(site, 50), "Density")
    ax.hist(
        loc.numpy(),
        60,
        range=(-reach, reach),
        density=True,
        color=COLOURS[4],
        alpha=0.4,
        label="Posterior means",
    )
    ax.plot(grid, pooled.log_prob(grid[:, None]).exp().mean(1), color=COLOURS[0], label="Posterior")
    ax.plot(
        grid, prior.log_prob(grid[:, None]).exp().mean(1), color=GREY, linestyle="--", label="Prior"
    )
    legend(ax)
    return ax


def domain_posteriors(
    posterior: Posterior | Run,
    site: str | None = None,
    index: int | None = None,
    ax: Axes | None = None,
) -> Axes:
    """One weight's posterior in each domain, and the invariant posterior.

    ``index`` counts through the flattened site. By default it is a clearly domain-specific weight:
    the one at the 90th percentile.
    """
    posterior = _posterior(posterior)
    site = site or _most_specific_adapter(posterior) or _last_matrix(posterior)
    shares = posterior.domain_specificity(site).flatten()
    index = int(shares.argsort()[int(0.9 * len(shares))]) if index is None else index

    def normal(moments: dict) -> Normal:
        return Normal(moments[site][0].flatten()[index], moments[site][1].flatten()[index])

    curves = {name: normal(moments) for name, moments in posterior.domain_moments.items()}
    merged = normal(posterior.moments)
    steps = torch.linspace(-4, 4, 200)
    grid = torch.cat([c.loc + c.scale * steps for c in [merged, *curves.values()]]).sort().values
    ax = axes(ax, f"{plain(_short(site), 44)}, weight {index}", "Density")
    for name, style in line_styles(curves).items():
        ax.plot(grid, curves[name].log_prob(grid).exp(), label=plain(name), **style)
    ax.fill_between(grid, merged.log_prob(grid).exp(), color=GREY, alpha=0.3, label="Aggregate")
    ax.set_title(
        f"{shares[index]:.0%} of its variance lies between domains", fontsize=8.5, color=GREY
    )
    ax.locator_params(axis="x", nbins=5)
    legend(ax)
    return ax


def domain_specificity(posterior: Posterior | Run, ax: Axes | None = None) -> Axes:
    """For each layer, the share of its weights' variance that lies between domains."""
    posterior = _posterior(posterior)
    sites = [site for site in posterior.sites if posterior.moments[site][0].dim() > 1]
    shares = [posterior.domain_specificity(site).flatten().numpy() for site in sites]
    low, median, high = np.array([np.quantile(each, [0.1, 0.5, 0.9]) for each in shares]).T
    ax = axes(ax, "Variance between domains", size=(5.2, max(2.0, 1.0 + 0.17 * len(sites))))
    rows = np.arange(len(sites))
    ax.hlines(rows, low, high, color=COLOURS[4], linewidth=3)
    ax.plot(median, rows, "o", color=COLOURS[0], markersize=5, clip_on=False)
    ax.set_yticks(rows, [plain(_short(site), 36) for site in sites], fontsize=8)
    ax.set(xlim=(0, None), ylim=(len(sites) - 0.5, -0.5))
    ax.xaxis.set_major_formatter(PercentFormatter(1))
    ax.set_title("Median weight, and 10th to 90th percentile", fontsize=8.5, color=GREY)
    return ax


def specific_features(table: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """What :func:`pyvil.domain_specificity` found, with the features that are beyond chance."""
    ratio, found = table["specificity"] / table["chance"], table["p_value"] <= 0.05
    ax = axes(ax, "Input feature", "Domain specificity / chance")
    ax.axhline(1, color=GREY, linewidth=0.8, linestyle="--")
    for rows, colour, label in [(found, ACCENT, "p ≤ 0.05"), (~found, COLOURS[0], "within chance")]:
        ax.scatter(
            table.index[rows], ratio[rows], s=14, color=colour, label=f"{label}: {rows.sum()}"
        )
    ax.set_ylim(0, None)
    ax.locator_params(axis="x", integer=True)
    legend(ax)
    return ax


def _posterior(source: Posterior | Run) -> Posterior:
    return source if isinstance(source, Posterior) else source.posterior()


def _last_matrix(posterior: Posterior) -> str:
    """A linear head ends in a square one, which is held near the identity and shows nothing."""
    shapes = {site: posterior.moments[site][0].shape for site in posterior.sites}
    matrices = [site for site, shape in shapes.items() if len(shape) > 1]
    return max(reversed(matrices), key=lambda site: shapes[site][0] != shapes[site][1])


def _most_specific_adapter(posterior: Posterior) -> str | None:
    """Over adapters, all domains share the head."""
    adapters = filter(is_adapter, posterior.sites)
    return max(
        adapters, key=lambda site: posterior.domain_specificity(site).mean().item(), default=None
    )


def _short(site: str) -> str:
    name = site.removeprefix("backbone.").removeprefix("body.").removesuffix(".weight")
    return name.replace("adapters.", "").replace("encoder_", "").replace("attention_attention_", "")

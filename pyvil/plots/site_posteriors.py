"""Plots of the model of sites. Each takes ``run.posterior()``, or the run."""

import torch
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from pyvil.analysis.posterior import Posterior
from pyvil.plots.style import COLOURS, GREY, MARKERS, axes, legend, plain
from pyvil.runs.run import Run

_MOST_SITES, _MOST_CLASSES = 14, len(MARKERS)


def site_effects(posterior: Posterior | Run, ax: Axes | None = None) -> Axes:
    """Where each class lies at each source, on the two axes along which those means differ most.

    A line joins a class's overall mean to its mean at a site. Parallel lines of one colour are that
    site's shift, and what is not parallel is its effect on a class.
    """
    posterior = posterior.posterior() if isinstance(posterior, Run) else posterior
    names, model = list(posterior.site_effects().index), posterior.site_model
    assert model is not None
    summary, class_mean = model.summary, model.parts.class_mean
    cells = class_mean + model.parts.shift + model.parts.effect
    rows = cells[summary.counts > 0]
    plane = torch.linalg.svd(rows - rows.mean(0), full_matrices=False).Vh[:2].T
    plane = torch.nn.functional.pad(plane, (0, 2 - plane.shape[1]))
    homes, places = ((x - rows.mean(0)) @ plane for x in (class_mean, cells))

    ax = axes(ax, "first axis", "second axis", size=(6.4, 4.2))
    classes = posterior.classes[:_MOST_CLASSES]
    for site, name in enumerate(names[:_MOST_SITES]):
        colour = COLOURS[site % len(COLOURS)]
        ax.plot([], [], color=colour, linewidth=2.5, label=plain(name))
        for index in summary.counts[site, : len(classes)].nonzero()[:, 0]:
            line = torch.stack([homes[index], places[site, index]]).T
            ax.plot(*line, color=colour, linewidth=1, marker=MARKERS[index], markevery=[1])
    for index, name in enumerate(classes):
        ax.plot(*homes[index], MARKERS[index], color="black", markersize=8, label=plain(name))
    legend(ax, outside=True)
    return ax


def variation(posterior: Posterior | Run, ax: Axes | None = None) -> Axes:
    """How much of the features' variance comes from class, site, view and image."""
    posterior = posterior.posterior() if isinstance(posterior, Run) else posterior
    shares = posterior.variation()
    ax = axes(ax, "share of the variance", size=(5.2, 2.6))
    colours = [COLOURS[0], COLOURS[1], COLOURS[1], COLOURS[2], GREY]
    ax.bar_label(ax.barh(shares.index, shares, color=colours), fmt="{:.0%}", padding=3, fontsize=9)
    ax.set(xlim=(0, 1.15 * shares.max()), ylim=(len(shares) - 0.4, -0.6))
    ax.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    ax.grid(axis="y", visible=False)
    return ax

"""Judging the model of sites with no image to validate on: logits are drawn from the model itself.

A fit flatters its own images, so the draws allow for that as generalised cross-validation does.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from pyvil.analysis.forecast import MOST_LEFT_OUT, Forecast
from pyvil.methods.shifts import Shifts
from pyvil.models.sites import SiteModel, Summary
from pyvil.runs.sources import Sources

_DRAWS, _LEAST_DRAWS = 4000, 8


def simulated_forecast(model: SiteModel) -> Forecast | None:
    """Each source is left out, and scored on draws around its own class means."""
    summary, scores = model.summary, dict[str, tuple[int, int]]()
    count = len(summary.sites)
    for batch in np.array_split(range(count), min(count, MOST_LEFT_OUT)) if count > 1 else ():
        kept = [name for site, name in enumerate(summary.sites) if site not in batch]
        others = replace(model, summary=summary.of_sites(kept))
        if (is_known := others.summary.counts.sum(0) > 0).sum() < 2:
            continue
        covariance = others.site_covariance()
        weight, bias = others.discriminant(covariance)
        noise = _logit_noise(weight, summary, _freedom(model, covariance))
        for site in batch:
            # A class that only this source has says nothing about shift.
            counts = summary.counts[site].where(is_known, 0)
            logits = summary.means[site] @ weight.T + bias
            recall = [((row + noise).argmax(1) == c).float().mean() for c, row in enumerate(logits)]
            if counts.any():
                right = round((torch.stack(recall) @ counts).item())
                scores[summary.sites[site]] = right, int(counts.sum())
    return Forecast.of(scores) if scores else None


def simulated_sources(shifts: Shifts, val_fraction: float) -> Sources:
    """Calibrated on the logits that further images of the sources would have.

    They weigh as much as a validation split of this share would.
    """
    summary, classes = shifts.sites.summary, shifts.sites.summary.counts.shape[1]
    weight, bias = (shifts.scale * part for part in shifts.sites.discriminant(shifts.covariance))
    freedom, sizes = _freedom(shifts.sites, shifts.covariance), summary.counts.sum(0).clamp(min=1)
    # Each image has pulled its class's weights towards itself.
    cells = summary.means @ weight.T + bias - (shifts.scale * freedom / sizes).diag()
    noise = _logit_noise(weight, summary, freedom)
    places = (torch.arange(len(noise)) + 0.5) / len(noise)
    sites = torch.searchsorted(
        (summary.counts.cumsum(0) / sizes).T.contiguous(), places.repeat(classes, 1)
    ).clamp(max=len(summary.sites) - 1)
    labels = torch.arange(classes).repeat_interleave(len(noise))
    logits = cells[sites.flatten(), labels] + noise.repeat(classes, 1)
    worth, usual = val_fraction * summary.counts.sum().item(), shifts.priors.logit_scale
    is_known = summary.counts.sum(0) > 0
    # The infinite logit of a class that has no image would swamp the others' noise.
    logits = logits.where(is_known, logits[:, is_known].amin(1, keepdim=True) - 5)
    known = logits[is_known[labels]], labels[is_known[labels]]
    return Sources.of_logits(shifts.sites, *known, torch.ones(classes), usual, worth)


def _freedom(model: SiteModel, covariance: Tensor) -> float:
    """How many free parameters the discriminant has for each class, in effect."""
    return model.solve(covariance, model.summary.within).trace().item()


def _logit_noise(weight: Tensor, summary: Summary, freedom: float) -> Tensor:
    """``[draws, classes]``: the same mirrored draws each time, of how a new image's logits vary."""
    variances, axes = torch.linalg.eigh((weight @ summary.within @ weight.T).double())
    root = (axes * variances.clamp(min=0).sqrt() @ axes.T).float()
    shape = max(_LEAST_DRAWS, _DRAWS // len(weight)) // 2, len(weight)
    half = torch.randn(shape, generator=torch.Generator().manual_seed(0)) @ root
    unfitted_share = max(1 - freedom / summary.counts.sum().item(), 0.25)
    return torch.stack([half, -half], 1).flatten(0, 1) / unfitted_share

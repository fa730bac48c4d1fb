"""The model of sites as a whole predictor, from nothing but a summary.

With no image to validate on, logits are drawn from the model itself. A fit flatters its own images,
so the draws allow for that as generalised cross-validation does.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from pyvil.analysis.calibration import Calibration
from pyvil.analysis.forecast import Forecast
from pyvil.guides import MeanFieldGuide
from pyvil.methods.learner import Learner
from pyvil.models import NormalPrior
from pyvil.models.sites import SiteModel, Summary
from pyvil.runs.predictor import Predictor
from pyvil.runs.sources import WHITENED_SCALE, Sources
from pyvil.training.shifts import Shifts

#: As the default has them, for any stage that trains the head further.
_PRIOR, _KL_WEIGHT = NormalPrior(0.1), 0.03
_DRAWS, _LEAST_DRAWS, _MOST_LEFT_OUT = 4000, 8, 8
#: The draws weigh as much as a validation split of this share would.
_WORTH = 0.2


@torch.no_grad()
def fit_closed_form(predictor: Predictor, raw: Summary) -> Predictor:
    """Fit an untrained predictor to a summary in its backbone's units. Its learner is changed."""
    learner, settings = predictor.learner, predictor.settings
    standardize, whiten = learner.model.standardize, learner.model.whiten
    assert whiten is not None
    if settings.standardize:
        standardize.mean.copy_(raw.centre)
        standardize.std.copy_(raw.variance.sqrt())
    mean, std = standardize.mean.cpu(), standardize.std.cpu()
    sites = SiteModel.fit(raw.mapped(1 / std, -mean / std))
    shifts = Shifts(learner, sites, settings.view_weight, between=True)
    whiten.matrix.copy_(shifts.whitening())

    invariant, *own = _guides(shifts)
    attach_posterior(learner, invariant)
    learner.domain_guides = dict(zip(raw.sites, own))
    learner.to(learner.device).model.eval()
    sources = _sources(shifts)
    learner = sources.at_unseen_site(learner, is_bayesian=True)
    calibration = Calibration(fitted_on="model")
    return replace(predictor, learner=learner, sources=sources, calibration=calibration)


def attach_posterior(learner: Learner, guide: MeanFieldGuide) -> None:
    """Make the guide's weights Bayesian, with it as their posterior."""
    learner.make_bayesian(list(guide.sites), _PRIOR)
    learner.guide, learner.kl_weight["features"] = guide, _KL_WEIGHT


def simulated_forecast(model: SiteModel) -> Forecast | None:
    """Each source is left out, and scored on draws around its own class means."""
    summary, scores = model.summary, dict[str, tuple[int, int]]()
    count = len(summary.sites)
    for batch in np.array_split(range(count), min(count, _MOST_LEFT_OUT)) if count > 1 else ():
        kept = [name for site, name in enumerate(summary.sites) if site not in batch]
        others = replace(model, summary=summary.of_sites(kept))
        if (is_known := others.summary.counts.sum(0) > 0).sum() < 2:
            continue
        covariance = others.site_covariance()
        weight, bias = others.discriminant(covariance)
        noise = _logit_noise(weight, summary, _freedom(summary, covariance))
        for site in batch:
            # A class that only this source has says nothing about shift.
            counts, logits = summary.counts[site] * is_known, summary.means[site] @ weight.T + bias
            recall = [((row + noise).argmax(1) == c).float().mean() for c, row in enumerate(logits)]
            if counts.any():
                right = round((torch.stack(recall) @ counts).item())
                scores[summary.sites[site]] = right, int(counts.sum())
    return Forecast.of(scores) if scores else None


def _guides(shifts: Shifts) -> list[MeanFieldGuide]:
    """The posterior of the discriminant at any site, and then at each source.

    The weights are linear in the class means, so they are as unsure as those are.
    """
    summary, effect = shifts.sites.summary, shifts.sites.scale("effect_scale") ** 2
    slope = shifts.scale * torch.linalg.solve(
        summary.within + shifts.covariance, shifts.unwhitening()
    )
    per_image = (slope * (summary.within @ slope)).sum(0)
    # The variance of each class's mean, as a share of that of one image.
    overall = 1 / (summary.counts / (1 + effect * summary.counts)).sum(0)
    each = 1 / (summary.counts + 1 / (effect + overall))
    guides = []
    for site, variance in [(None, overall), *enumerate(each)]:
        weight, bias = shifts.discriminant(site)
        along = weight @ shifts.whitening()
        logit_variance = (along @ summary.within * along).sum(1)
        moments = {
            "features.weight": (weight, (variance[:, None] * per_image + 1e-12).sqrt()),
            "features.bias": (bias, (variance * logit_variance + 1e-12).sqrt()),
        }
        guides.append(MeanFieldGuide(moments, "guide" if site is None else f"guide{site}"))
    return guides


def _sources(shifts: Shifts) -> Sources:
    """Calibrated on the logits that further images of the sources would have."""
    summary, classes = shifts.sites.summary, shifts.sites.summary.counts.shape[1]
    weight, bias = (shifts.scale * part for part in shifts.sites.discriminant(shifts.covariance))
    freedom, sizes = _freedom(summary, shifts.covariance), summary.counts.sum(0)
    # Each image has pulled its class's weights towards itself.
    cells = summary.means @ weight.T + bias - (shifts.scale * freedom / sizes).diag()
    noise = _logit_noise(weight, summary, freedom)
    places = (torch.arange(len(noise)) + 0.5) / len(noise)
    sites = torch.searchsorted(
        (summary.counts.cumsum(0) / sizes).T.contiguous(), places.repeat(classes, 1)
    )
    labels = torch.arange(classes).repeat_interleave(len(noise))
    logits = cells[sites.flatten(), labels] + noise.repeat(classes, 1)
    worth = _WORTH * summary.counts.sum().item()
    return Sources.of_logits(
        shifts.sites, logits, labels, torch.ones(classes), WHITENED_SCALE, worth
    )


def _freedom(summary: Summary, covariance: Tensor) -> float:
    """How many free parameters the discriminant has for each class, in effect."""
    return torch.linalg.solve(summary.within + covariance, summary.within).trace().item()


def _logit_noise(weight: Tensor, summary: Summary, freedom: float) -> Tensor:
    """``[draws, classes]``: the same mirrored draws each time, of how a new image's logits vary."""
    variances, axes = torch.linalg.eigh((weight @ summary.within @ weight.T).double())
    root = (axes * variances.clamp(min=0).sqrt() @ axes.T).float()
    shape = max(_LEAST_DRAWS, _DRAWS // len(weight)) // 2, len(weight)
    half = torch.randn(shape, generator=torch.Generator().manual_seed(0)) @ root
    unfitted_share = max(1 - freedom / summary.counts.sum().item(), 0.25)
    return torch.stack([half, -half], 1).flatten(0, 1) / unfitted_share

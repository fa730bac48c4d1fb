"""The model of sites as a whole classifier, in closed form, from nothing but a summary."""

from typing import Any, ClassVar, Self

import torch
from pydantic import model_validator

from pyvil.guides import MeanFieldGuide
from pyvil.methods.base import Method
from pyvil.methods.learner import Learner, Task
from pyvil.methods.search import Space
from pyvil.methods.shifts import Shifts
from pyvil.models import NormalPrior
from pyvil.models.sites import Summary
from pyvil.settings import Settings

#: As the default has them, for any stage that trains the head further.
_PRIOR, _KL_WEIGHT = NormalPrior(0.1), 0.03


class DiscriminantSettings(Settings):
    @model_validator(mode="after")
    def _check_head(self) -> Self:
        if self.head != "linear" or not self.tuning.is_frozen:
            raise ValueError("discriminant is a linear head over a frozen backbone's features")
        if not self.site_model:
            raise ValueError("discriminant is the model of sites, so site_model must stay on")
        return self


class Discriminant(Method, name="discriminant"):
    """The linear discriminant from which the default starts, with its exact posterior."""

    settings_type = DiscriminantSettings
    search_space: ClassVar[dict[str, Space]] = {}
    needs_validation = False
    sets_itself = frozenset(
        {"steps", "select", "validations", "average_from", "balance_classes", "batch_size"}
        | {"lr", "head_lr_factor", "scale_lr_factor", "weight_decay", "schedule"}
    )

    def __init__(self, learner: Learner, settings: Any, task: Task) -> None:
        super().__init__(learner, settings.model_copy(update={"steps": 0}), task)

    @property
    def pairs_images(self) -> bool:
        return True

    def prepare(self) -> None:
        if not self.learner.guide.sites:  # Or a later stage is repeating this one.
            fit_discriminant(self.learner, self.task.summary(self.settings), self.settings)


@torch.no_grad()
def fit_discriminant(learner: Learner, raw: Summary, settings: Settings) -> None:
    """Fit an untrained learner to a summary in the units of its backbone."""
    standardize = learner.model.standardize
    if settings.standardize:
        standardize.mean.copy_(raw.centre)
        standardize.std.copy_(raw.variance.sqrt())
    mean, std = standardize.mean.cpu(), standardize.std.cpu()
    shifts = Shifts(learner, raw.mapped(1 / std, -mean / std), settings, between=True)
    shifts.whiten(learner)
    invariant, *own = _guides(shifts)
    attach_posterior(learner, invariant)
    learner.model.likelihood.start_at(shifts.discriminant()[1].to(learner.device))
    learner.domain_guides, learner.closed_form = dict(zip(raw.sites, own)), shifts
    learner.to(learner.device).model.eval()


def attach_posterior(learner: Learner, guide: MeanFieldGuide) -> None:
    """Make the guide's weights Bayesian, with it as their posterior."""
    learner.make_bayesian(list(guide.sites), _PRIOR)
    learner.guide, learner.kl_weight["features"] = guide, _KL_WEIGHT


def _guides(shifts: Shifts) -> list[MeanFieldGuide]:
    """The posterior of the discriminant at any site, and then at each source.

    The weights are linear in the class means, so they are as unsure as those are.
    """
    summary, effect = shifts.sites.summary, shifts.sites.scale("effect_scale") ** 2
    slope = shifts.scale * shifts.sites.solve(shifts.covariance, shifts.unwhitening())
    whitening = shifts.whitening()
    per_image = (slope * (summary.within @ slope)).sum(0)
    # The variance of each class's mean, as a share of that of one image.
    overall = 1 / (summary.counts / (1 + effect * summary.counts)).sum(0).clamp(min=1e-3)
    each = 1 / (summary.counts + 1 / (effect + overall))
    guides = []
    for site, variance in [(None, overall), *enumerate(each)]:
        weight, bias = shifts.discriminant(site)
        along = weight @ whitening
        logit_variance = (along @ summary.within * along).sum(1)
        moments = {
            "features.weight": (weight, (variance[:, None] * per_image + 1e-12).sqrt()),
            "features.bias": (bias, (variance * logit_variance + 1e-12).sqrt()),
        }
        guides.append(MeanFieldGuide(moments, "guide" if site is None else f"guide{site}"))
    return guides

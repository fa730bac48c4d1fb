"""What the methods that learn a posterior share: its family, and how fast its scales move."""

import math
from typing import Literal

import torch
from torch import Tensor

from pyvil.guides import Gaussian, GaussianGuide
from pyvil.guides.gaussian import Moments
from pyvil.guides.mean_field import guide_for
from pyvil.models import Classifier, activation_moments
from pyvil.models.bayesian import weight_sites
from pyvil.settings import Settings, setting

_ITERATIONS = 4


class PosteriorSettings(Settings):
    guide: Literal["mean-field", "low-rank", "point"] = setting(
        "mean-field", "independent weights, low-rank correlations too, or a MAP estimate"
    )
    guide_rank: int = setting(16, "the rank of a low-rank guide", ge=1, le=1024)

    def idle(self) -> dict[str, str]:
        rank = {} if self.guide == "low-rank" else {"guide_rank": "`guide` is not low-rank"}
        return super().idle() | rank


def new_guide(moments: Moments, settings: PosteriorSettings) -> GaussianGuide:
    q = Gaussian.of(moments)
    if settings.guide == "point":
        return guide_for(Gaussian(q.loc))
    rank = settings.guide_rank
    for name, scale in q.scale.items() if settings.guide == "low-rank" else ():
        # Not zero, where its gradient vanishes, but adding only a hundredth to the variance.
        noise = torch.randn(*scale.shape, rank, device=scale.device)
        q.factor[name] = 0.1 * scale[..., None] * noise / rank**0.5
    return guide_for(q)


def mean_field_scales(
    model: Classifier, q: Gaussian, inputs: Tensor, counts: Tensor, view_variance: float
) -> Moments:
    """The moments of a linear head's feature layer, with the scales that suit its means.

    At the optimum a weight's precision is its prior's plus the loss's expected curvature (Opper
    and Archambeau, 2009). That curvature depends a little on the scales, so it is iterated.

    :param counts: how many times each input counts in the likelihood.
    :param view_variance: that of what views add to each input, times their weight in the loss.
    """
    names = ["features.weight", "features.bias"]
    loc, scale = ([part[name] for name in names] for part in (q.loc, q.scale))
    sites = (weight_sites(model)[name] for name in names)
    priors = [site.elementwise(layer.get_buffer(site.buffer)) for layer, site in sites]
    for _ in range(_ITERATIONS):
        mean, variance = activation_moments(inputs, (loc[0], scale[0]), (loc[1], scale[1]))
        probs = (mean * (1 + math.pi / 8 * variance).rsqrt()).softmax(1)  # MacKay's approximation.
        curvature = counts[:, None] * probs * (1 - probs)
        of_loss = curvature.T @ inputs.square() + 2 * view_variance / len(loc[1]), curvature.sum(0)
        scale = [(h + 1 / p.variance.nan_to_num(math.inf)).rsqrt() for h, p in zip(of_loss, priors)]
    return dict(zip(names, zip(loc, scale)))

"""Deep CORAL (Sun and Saenko, 2016), between every two source domains."""

from itertools import combinations
from typing import Any

import pyro
import torch
from torch import Tensor

from pyvil.methods.base import Method
from pyvil.methods.search import Around
from pyvil.models import Activations
from pyvil.settings import Settings, setting


class CORALSettings(Settings):
    coral_weight: float = setting(1.0, "weight of the penalty on differing feature moments", ge=0)


class CORAL(Method, name="coral"):
    """Matches the means and covariances of the domains' features."""

    settings: CORALSettings
    settings_type = CORALSettings
    search_space = {**Method.search_space, "coral_weight": Around(10)}  # noqa: RUF012
    min_domains = 2

    def penalize(self, out: Activations, labels: Tensor, domains: Tensor, **kwargs: Any) -> None:
        distance = moment_distance([out.z[rows] for rows in kwargs["domain_slices"]])
        pyro.factor("coral", -self.settings.coral_weight * distance)


def moment_distance(features: list[Tensor]) -> Tensor:
    """The mean squared gap between means, plus that between covariances, averaged over pairs."""
    moments = []
    for z in features:
        centred = z - z.mean(0)
        moments.append((z.mean(0), centred.T @ centred / max(len(z) - 1, 1)))
    gaps = [
        (mean_a - mean_b).square().mean() + (cov_a - cov_b).square().mean()
        for (mean_a, cov_a), (mean_b, cov_b) in combinations(moments, 2)
    ]
    return torch.stack(gaps).mean()

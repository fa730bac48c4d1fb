"""Deep CORAL (Sun and Saenko, 2016), between every two source domains."""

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
    means = torch.stack([z.mean(0) for z in features])
    covariances = torch.stack(
        [(z - m).T @ (z - m) / max(len(z) - 1, 1) for z, m in zip(features, means)]
    )
    return mean_squared_gap(means) + mean_squared_gap(covariances)


def mean_squared_gap(values: Tensor) -> Tensor:
    """The mean of ``(a − b)²`` over pairs of rows, in linear time: twice the sample variance."""
    return 2 * (values - values.mean(0)).square().mean() * len(values) / max(len(values) - 1, 1)

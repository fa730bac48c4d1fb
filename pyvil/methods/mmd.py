"""Maximum mean discrepancy between the domains' features (Li, Pan, Wang and Kot, 2018)."""

from typing import Any

import pyro
import torch
from torch import Tensor

from pyvil.methods.base import Method
from pyvil.methods.penalties import FeatureSettings, domain_means
from pyvil.methods.search import Around
from pyvil.models import Activations
from pyvil.settings import setting

_GAMMAS = [10.0**power for power in range(-3, 4)]


class MMDSettings(FeatureSettings):
    mmd_weight: float = setting(0.1, "weight of the squared MMD between domains", ge=0)


class MMD(Method, name="mmd"):
    """Adds the mean over pairs of domains of ``E k(z, z) + E k(z′, z′) − 2·E k(z, z′)``.

    The kernel is ``Σ_γ exp(−γ·‖z − z′‖²)``, for γ from 0.001 to 1,000.
    """

    settings: MMDSettings
    settings_type = MMDSettings
    search_space = {**Method.search_space, "mmd_weight": Around(10)}  # noqa: RUF012
    min_domains = 2

    def penalize(self, out: Activations, labels: Tensor, domains: Tensor, **kwargs: Any) -> None:
        distance = mean_discrepancy(out.z, kwargs["domain_slices"])
        pyro.factor("mmd", -self.settings.mmd_weight * distance)


def mean_discrepancy(z: Tensor, slices: list[Any]) -> Tensor:
    """One kernel matrix of the batch serves all pairs of domains."""
    products = z @ z.T
    norms = products.diagonal()
    distances = (norms + norms[:, None] - 2 * products).clamp(min=0)
    # exp is slow where it underflows.
    kernel = torch.stack([(-gamma * distances).clamp(min=-50).exp() for gamma in _GAMMAS]).sum(0)
    means, count = domain_means(domain_means(kernel, slices).T, slices), len(slices)
    return 2 * (means.diagonal().mean() - means.mean()) * count / (count - 1)

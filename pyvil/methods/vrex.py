"""Risk extrapolation (Krueger et al., 2021), as V-REx."""

from typing import Any

import pyro
from torch import Tensor

from pyvil.methods.penalties import Delayed, DelayedSettings, domain_risks
from pyvil.methods.search import LogUniform
from pyvil.models import Activations
from pyvil.settings import setting


class VRExSettings(DelayedSettings):
    vrex_weight: float = setting(10.0, "β: weight of the variance of the domains' risks", ge=0)


class VREx(Delayed, name="vrex"):
    """Adds ``β·Var(R_1, …, R_D)``, so that the domains' risks are alike."""

    settings: VRExSettings
    settings_type = VRExSettings
    search_space = {**Delayed.search_space, "vrex_weight": LogUniform(0.1, 1e4)}  # noqa: RUF012

    def penalize(self, out: Activations, labels: Tensor, domains: Tensor, **kwargs: Any) -> None:
        variance = domain_risks(out.logits, labels, kwargs["domain_slices"]).var(correction=0)
        pyro.factor("vrex", -self.active * self.settings.vrex_weight * variance)

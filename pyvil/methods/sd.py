"""Spectral decoupling (Pezeshki et al., 2021)."""

from typing import Any

import pyro
from torch import Tensor

from pyvil.methods.base import Method
from pyvil.methods.search import LogUniform
from pyvil.models import Activations
from pyvil.settings import Settings, setting


class SDSettings(Settings):
    sd_weight: float = setting(0.1, "λ: weight of the mean squared logit", ge=0)


class SpectralDecoupling(Method, name="sd"):
    """Adds ``λ·mean(logits²)``, so that an easy feature does not starve the rest of gradient."""

    settings: SDSettings
    settings_type = SDSettings
    search_space = {**Method.search_space, "sd_weight": LogUniform(1e-5, 0.1)}  # noqa: RUF012

    def penalize(self, out: Activations, labels: Tensor, domains: Tensor, **kwargs: Any) -> None:
        pyro.factor("sd", -self.settings.sd_weight * out.logits.square().mean())

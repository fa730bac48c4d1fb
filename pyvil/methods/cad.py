"""The contrastive adversarial domain bottleneck (Ruan, Dubois and Maddison, 2022)."""

import math
from typing import Any

import pyro
import torch
from torch import Tensor

from pyvil.methods.base import Method
from pyvil.methods.penalties import FeatureSettings
from pyvil.methods.search import Choice, LogUniform
from pyvil.models import Activations
from pyvil.settings import setting


class CADSettings(FeatureSettings):
    cad_weight: float = setting(0.01, "λ: weight of the domain bottleneck", ge=0)
    cad_temperature: float = setting(0.1, "τ of the similarity between two images", gt=0)


class CAD(Method, name="cad"):
    """Adds ``−λ·mean_i log Σ_j p(j | i)``, over the images j of domains other than i's.

    ``p(j | i) ∝ exp(z_i·z_j/τ)`` over the rest of the batch. An image's neighbours then do not
    give its domain away.
    """

    settings: CADSettings
    settings_type = CADSettings
    search_space = {  # noqa: RUF012
        **Method.search_space,
        "cad_weight": LogUniform(1e-4, 100),
        "cad_temperature": Choice((0.05, 0.1)),
    }
    min_domains = 2

    def penalize(self, out: Activations, labels: Tensor, domains: Tensor, **kwargs: Any) -> None:
        similarity = out.z @ out.z.T / self.settings.cad_temperature
        itself = torch.eye(len(domains), dtype=torch.bool, device=domains.device)
        log_p = similarity.masked_fill(itself, -math.inf).log_softmax(1)
        elsewhere = log_p.masked_fill(domains == domains[:, None], -math.inf).logsumexp(1)
        pyro.factor("cad", self.settings.cad_weight * elsewhere.mean())

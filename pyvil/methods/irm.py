"""Invariant risk minimisation (Arjovsky, Bottou, Gulrajani and Lopez-Paz, 2019), as IRMv1."""

from typing import Any

import pyro
import torch
from torch import Tensor

from pyvil.methods.penalties import Delayed, DelayedSettings
from pyvil.methods.search import LogUniform
from pyvil.models import Activations
from pyvil.settings import setting


class IRMSettings(DelayedSettings):
    irm_weight: float = setting(1.0, "λ: weight of the squared slopes of the risks", ge=0)


class IRM(Delayed, name="irm"):
    """Adds ``λ·mean_d (∂R_d(w·logits)/∂w)²`` at w = 1: no domain should want other logits."""

    settings: IRMSettings
    settings_type = IRMSettings
    search_space = {**Delayed.search_space, "irm_weight": LogUniform(0.1, 1e4)}  # noqa: RUF012

    def penalize(self, out: Activations, labels: Tensor, domains: Tensor, **kwargs: Any) -> None:
        penalty = squared_slope(out.logits, labels, kwargs["domain_slices"], out.z.new_ones(1))
        pyro.factor("irm", -self.active * self.settings.irm_weight * penalty)


def squared_slope(logits: Tensor, labels: Tensor, slices: list[Any], scales: Tensor) -> Tensor:
    """``(∂R_d(w·logits)/∂w)²``, averaged over the domains and over each w of ``scales``.

    Two halves of a domain's images give a slope each, whose product is unbiased, and so may
    be negative.
    """
    probs = (scales[:, None, None] * logits).softmax(-1)
    slopes = ((probs * logits).sum(-1) - logits.gather(1, labels[:, None])[:, 0]).T

    def product(own: Tensor) -> Tensor:
        return own[::2].mean(0) * own[1::2].sum(0) / max(len(own) // 2, 1)

    return torch.stack([product(slopes[rows]) for rows in slices]).mean()

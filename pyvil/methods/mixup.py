"""Mixup (Zhang, Cisse, Dauphin and Lopez-Paz, 2018) between domains (Yan et al., 2020)."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from pyvil.methods.base import Method
from pyvil.methods.elbo import Terms
from pyvil.methods.learner import Batch
from pyvil.methods.penalties import OwnRisk
from pyvil.methods.search import LogUniform
from pyvil.models import Activations
from pyvil.settings import Settings, setting


class MixupSettings(Settings):
    mixup_alpha: float = setting(0.2, "a pair is mixed in the proportion Beta(α, α)", gt=0)


class Mixup(OwnRisk, name="mixup"):
    """Fits ``λ·x + (1 − λ)·x′`` to ``λ·y + (1 − λ)·y′``, where x′ is from another domain.

    x is what the stage is fed: pixels, or cached activations (Verma et al., 2019).
    """

    settings: MixupSettings
    settings_type = MixupSettings
    search_space = {**Method.search_space, "mixup_alpha": LogUniform(0.1, 10)}  # noqa: RUF012
    min_domains = 2

    def loss(self, batch: Batch, progress: float) -> Terms:
        alpha, count = self.settings.mixup_alpha, len(self.task.domain_names)
        self.share = torch.distributions.Beta(alpha, alpha).sample().item()
        # The batch is in order of domain, so rolling it by whole domains pairs different ones.
        self.shift = int(torch.randint(1, count, ())) * len(batch) // count
        inputs = batch.inputs / 255 if batch.inputs.dtype == torch.uint8 else batch.inputs
        mixed = inputs.roll(self.shift, 0).lerp(inputs, self.share)
        views = None if batch.views is None else mixed + batch.views - inputs
        return super().loss(replace(batch, inputs=mixed, views=views), progress)

    def risk(self, out: Activations, labels: Tensor, slices: list[Any]) -> Tensor:
        own, other = (cross_entropy(out.logits, y) for y in (labels, labels.roll(self.shift)))
        return other.lerp(own, self.share)

"""Adaptive risk minimisation (Zhang, Marklund, Dhawan, Gupta, Levine and Finn, 2021), as ARM-BN."""

from typing import Any

import torch
from torch import Tensor

from pyvil.errors import PyvilError
from pyvil.methods.base import Method
from pyvil.methods.elbo import Terms
from pyvil.methods.learner import Batch
from pyvil.settings import Settings, setting


class ARMSettings(Settings):
    arm_momentum: float = setting(
        0.1, "how fast the stored statistics follow those of the batches", gt=0, le=1
    )


class ARM(Method, name="arm"):
    """Trains on ``(x − μ_d)/σ_d``: the backbone's features, standardised by domain and batch.

    A prediction never depends on other images, so it takes the sources' average μ and σ.
    """

    settings: ARMSettings
    settings_type = ARMSettings
    min_domains = 2

    def prepare(self) -> None:
        if self.settings.batch_size < (least := 2 * len(self.task.domain_names)):
            raise PyvilError(
                f"arm needs two images of each source: set batch_size to {least} or more"
            )

    def loss(self, batch: Batch, progress: float) -> Terms:
        def within_domains(module: Any, inputs: tuple[Tensor]) -> Tensor:
            copies = inputs[0].unflatten(0, (-1, len(batch)))  # the images, then any views
            return self._align(copies, batch.domain_slices()).flatten(0, 1)

        with self.learner.model.standardize.register_forward_pre_hook(within_domains):
            return super().loss(batch, progress)

    def _align(self, features: Tensor, slices: list[Any]) -> Tensor:
        """Gives each domain the stored mean and deviation, which the network then takes off."""
        stored, result = self.learner.model.standardize, torch.empty_like(features)
        means, stds = [], []
        for rows in slices:
            mean, std = moments(features[0, rows])
            result[:, rows] = (features[:, rows] - mean) / std
            means.append(mean.detach())
            stds.append(std.detach())
        stored.mean.lerp_(torch.stack(means).mean(0), self.settings.arm_momentum)
        stored.std.lerp_(torch.stack(stds).mean(0), self.settings.arm_momentum)
        return result * stored.std + stored.mean


def moments(features: Tensor) -> tuple[Tensor, Tensor]:
    """The floor on the deviation keeps a unit that is silent in one batch from exploding."""
    variance, mean = torch.var_mean(features, dim=0, correction=0)
    return mean, (variance + 0.01 * variance.mean() + 1e-12).sqrt()

"""Fishr (Rame, Dancette and Cord, 2022): matching the variances of the domains' gradients."""

from typing import Any

import pyro
import torch
from torch import Tensor, nn

from pyvil.methods.penalties import Delayed, DelayedSettings, DomainState
from pyvil.methods.search import Choice, LogUniform
from pyvil.models import Activations
from pyvil.settings import setting


class FishrSettings(DelayedSettings):
    fishr_weight: float = setting(100.0, "λ: weight of the gaps between gradient variances", ge=0)
    fishr_decay: float = setting(0.95, "γ of the variances' moving average", ge=0, lt=1)


class Fishr(Delayed, name="fishr"):
    """Adds ``λ·mean((v_d − mean_d v_d)²)`` over the domains and the classifier's weights.

    v_d is the variance of a weight's gradient over the images of domain d: a moving average,
    divided by 1 − γ so that γ does not scale its gradient.
    """

    settings: FishrSettings
    needs_softmax = True
    settings_type = FishrSettings
    search_space = {  # noqa: RUF012
        **Delayed.search_space,
        "fishr_weight": LogUniform(10, 1e4),
        "fishr_decay": Choice((0.9, 0.95, 0.99)),
    }

    def prepare(self) -> None:
        size = sum(weight.numel() for weight in self.learner.model.classifier.parameters())
        self.helpers["variances"] = self.average = DomainState(self.task.domain_names, size)

    def penalize(self, out: Activations, labels: Tensor, domains: Tensor, **kwargs: Any) -> None:
        s, model, slices = self.settings, self.learner.model, kwargs["domain_slices"]
        latest = gradient_variances(model.classifier, model.dropout(out.z), labels, slices)
        average = latest.lerp(self.average.rows.clone(), s.fishr_decay)
        self.average.rows.copy_(average.detach())
        gap = (average - average.mean(0)).square().mean() / (1 - s.fishr_decay) ** 2
        pyro.factor("fishr", -self.active * s.fishr_weight * gap)


def gradient_variances(
    classifier: nn.Module, z: Tensor, labels: Tensor, slices: list[Any]
) -> Tensor:
    """``[domains, weights]``. An image's gradient is an outer product, and is never formed."""
    inputs, outputs = [], []
    for layer in classifier.children() if isinstance(classifier, nn.Sequential) else [classifier]:
        before, z = z, layer(z)
        if isinstance(layer, nn.Linear):
            inputs.append(nn.functional.pad(before, (0, 1), value=1))  # for the bias
            outputs.append(z)
    loss = nn.functional.cross_entropy(z, labels, reduction="sum")
    errors = torch.autograd.grad(loss, outputs, create_graph=True)

    def variance(error: Tensor, x: Tensor) -> Tensor:
        return (error.square().T @ x.square() / len(x) - (error.T @ x / len(x)).square()).flatten()

    layers = list(zip(errors, inputs))
    return torch.stack(
        [torch.cat([variance(error[rows], x[rows]) for error, x in layers]) for rows in slices]
    )

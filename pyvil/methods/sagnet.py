"""Style-agnostic networks (Nam, Lee, Park, Yoon and Yoo, 2021), on the classifier's input."""

from typing import Any

import pyro
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, linear

from pyvil.methods.base import Method
from pyvil.methods.penalties import FeatureSettings, OwnRisk
from pyvil.methods.search import LogUniform
from pyvil.models import Activations
from pyvil.settings import setting


class SagNetSettings(FeatureSettings):
    sagnet_weight: float = setting(0.1, "weight of confusing the style classifier", ge=0)


class SagNet(OwnRisk, name="sagnet"):
    """Splits z into a style, its mean μ and deviation σ, and a content ``(z − μ)/σ``.

    The classifier sees the content in a style that is mixed with another image's. A second one
    learns the class from the style, on another image's content, and the features learn to leave
    that one guessing.
    """

    settings: SagNetSettings
    needs_softmax = True
    settings_type = SagNetSettings
    search_space = {**Method.search_space, "sagnet_weight": LogUniform(0.01, 10)}  # noqa: RUF012

    def prepare(self) -> None:
        model = self.learner.model
        width = model.features.out_features if model.features else len(model.standardize.mean)
        self.helpers["style"] = self.style = nn.Linear(width, self.task.labels.max() + 1)

    def risk(self, out: Activations, labels: Tensor, slices: list[Any]) -> Tensor:
        content, *style = split_style(out.z)
        share, others = torch.rand_like(style[0]), torch.randperm(len(labels), device=labels.device)
        mean, deviation = (each[others].lerp(each, share) for each in style)
        return cross_entropy(self.learner.model.classify(content * deviation + mean), labels)

    def penalize(self, out: Activations, labels: Tensor, domains: Tensor, **kwargs: Any) -> None:
        content, mean, deviation = split_style(out.z)
        others = torch.randperm(len(labels), device=labels.device)
        styled = content.detach()[others] * deviation + mean
        pyro.factor("style_nll", -cross_entropy(self.style(styled.detach()), labels))
        guess = linear(styled, self.style.weight.detach(), self.style.bias.detach()).log_softmax(1)
        pyro.factor("sagnet", self.settings.sagnet_weight * guess.mean())


def split_style(z: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's content, mean and standard deviation."""
    variance, mean = torch.var_mean(z, dim=1, keepdim=True, correction=0)
    deviation = (variance + 1e-5).sqrt()
    return (z - mean) / deviation, mean, deviation

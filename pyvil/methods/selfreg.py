"""SelfReg (Kim, Yoo, Park, Kim and Lee, 2021): contrastive regularisation with positives only."""

from typing import Any

import pyro
import torch
from torch import Tensor, nn

from pyvil.methods.base import Method
from pyvil.methods.search import Around
from pyvil.models import Activations
from pyvil.settings import Settings, setting


class SelfRegSettings(Settings):
    selfreg_features: float = setting(0.3, "weight of the dissimilarity of features", ge=0)
    selfreg_logits: float = setting(1.0, "weight of the dissimilarity of logits", ge=0)


class SelfReg(Method, name="selfreg"):
    """Pulls each image towards others of its class, and towards mixtures of them."""

    settings: SelfRegSettings
    settings_type = SelfRegSettings
    search_space = {**Method.search_space, "selfreg_features": Around(3)}  # noqa: RUF012

    def prepare(self) -> None:
        # The class-specific perturbation layer, which keeps the features from collapsing.
        model = self.learner.model
        width = model.features.out_features if model.features else len(model.standardize.mean)
        hidden = [nn.Linear(width, width), nn.LayerNorm(width), nn.ReLU()]
        output = [nn.Linear(width, width), nn.LayerNorm(width)]
        self.helpers["perturbation"] = nn.Sequential(*hidden, *output)

    def penalize(self, out: Activations, labels: Tensor, domains: Tensor, **kwargs: Any) -> None:
        first, second = same_class_partners(labels), same_class_partners(labels)
        # Beta(1/2, 1/2), drawn on the device.
        mix = torch.sin(torch.rand((), device=labels.device) * torch.pi / 2).square()

        def dissimilarity(anchor: Tensor, positive: Tensor) -> Tensor:
            single = nn.functional.mse_loss(anchor, positive[first])
            mixed = nn.functional.mse_loss(anchor, positive[second].lerp(positive[first], mix))
            return mix * single + (1 - mix) * mixed

        perturbed = self.helpers["perturbation"](out.z)
        penalty = self.settings.selfreg_features * dissimilarity(out.z, perturbed)
        penalty = penalty + self.settings.selfreg_logits * dissimilarity(out.logits, out.logits)
        # Loss clipping: the penalty fades with the cross-entropy, so that it never dominates.
        fade = nn.functional.cross_entropy(out.logits.detach(), labels).clamp(max=1)
        pyro.factor("selfreg", -fade * penalty)


def same_class_partners(labels: Tensor) -> Tensor:
    """A random permutation that maps each image to one of its own class."""
    shuffled = torch.randperm(len(labels), device=labels.device)
    shuffled = shuffled[labels[shuffled].argsort(stable=True)]
    return torch.empty_like(shuffled).scatter_(0, labels.argsort(stable=True), shuffled)

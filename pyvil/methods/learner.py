"""What a method trains, and what it trains on."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, cast

import numpy as np
import torch
from torch import Tensor

from pyvil.guides import MeanFieldGuide, PointGuide
from pyvil.models import Backbone, Classifier
from pyvil.models.bayesian import make_point, weight_names, weight_sites

if TYPE_CHECKING:
    from pyvil.methods.base import Method
    from pyvil.settings import Settings


@dataclass(eq=False)
class Learner:
    """A network and its guides, handed from each stage of a chain to the next."""

    model: Classifier
    guide: MeanFieldGuide = field(default_factory=lambda: MeanFieldGuide({}))
    domain_guides: dict[str, MeanFieldGuide | PointGuide] = field(default_factory=dict)
    #: The weight of each part's KL to its prior, as a multiple of 1/N.
    kl_weight: dict[str, float] = field(default_factory=dict)

    @property
    def backbone(self) -> Backbone:
        return cast(Backbone, self.model.backbone)

    @property
    def device(self) -> torch.device:
        return self.model.standardize.mean.device

    @property
    def has_bayesian_backbone(self) -> bool:
        return any(site.startswith("backbone.") for site in self.guide.sites)

    def to(self, device: torch.device) -> "Learner":
        for module in [self.model, self.guide, *self.domain_guides.values()]:
            module.to(device)
        return self

    def digest(self) -> str:
        return tensor_digest(self.model.state_dict() | self.guide.state_dict(prefix="guide."))

    def featurizer_weights(self) -> list[str]:
        """The trainable point weights before the classifier."""
        names = weight_names(self.model, trainable_only=True)
        return [name for name in names if not name.startswith("classifier.")]

    def add_sites(self, guide: MeanFieldGuide) -> None:
        self.guide = MeanFieldGuide(self.guide.moments() | guide.moments())

    def collapse(self, sites: list[str]) -> None:
        """Turn these sites into point weights at their posterior mean."""
        moments = self.guide.moments()
        make_point(self.model, {site: moments.pop(site)[0] for site in sites})
        self.guide = MeanFieldGuide(moments)

    def sites_outside_finetuning(self) -> list[str]:
        trained = {layer for module in self.backbone.trained for layer in module.modules()}
        return [
            name
            for name, (layer, _) in weight_sites(self.model).items()
            if name.startswith("backbone.") and layer not in trained
        ]

    def moving_tensors(self) -> dict[str, Tensor]:
        """Everything that training may change, by name. These are the live tensors."""
        tensors: dict[str, Tensor] = {
            name: weight
            for name, weight in self.model.named_parameters("model")
            if weight.requires_grad
        }
        tensors |= {
            n: b for n, b in self.model.named_buffers("model") if not n.endswith("prior_loc")
        }
        for index, guide in enumerate([self.guide, *self.domain_guides.values()]):
            tensors |= dict(guide.named_parameters(f"guide{index}"))
        return {name: tensor.detach() for name, tensor in tensors.items()}


@dataclass(frozen=True)
class Task:
    """The training split, as positions in the lists of classes and of source domains."""

    labels: np.ndarray
    domains: np.ndarray
    domain_names: list[str]
    #: The first method of the chain, which some later stages carry on with.
    starter: tuple[type["Method"], "Settings"]


@dataclass(frozen=True)
class Batch:
    inputs: Tensor
    labels: Tensor
    domains: Tensor
    #: The same as ``domains``, on the host, so that splitting never waits for the device.
    host_domains: np.ndarray

    def __len__(self) -> int:
        return len(self.host_domains)

    def domain_slices(self) -> list[slice]:
        """Where each domain lies, in a batch that is ordered by domain as the default ones are."""
        ends = np.bincount(self.host_domains).cumsum().tolist()
        return [slice(start, end) for start, end in zip([0, *ends], ends)]

    def by_domain(self) -> list["Batch"]:
        return [
            Batch(self.inputs[rows], self.labels[rows], self.domains[rows], self.host_domains[rows])
            for rows in self.domain_slices()
        ]


def tensor_digest(tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for _, tensor in sorted(tensors.items()):
        digest.update(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]

"""PTG-Lite, Algorithm 2 of the PTG paper: the same loop with point weights."""

import math
from collections.abc import Mapping
from typing import ClassVar

import torch
from torch import Tensor, nn

from pyvil.guides import PointGuide, aggregate_points
from pyvil.methods.base import take_step
from pyvil.methods.elbo import Terms
from pyvil.methods.learner import Batch
from pyvil.methods.ptg import Aggregating, AggregatingSettings
from pyvil.methods.search import Choice, Space
from pyvil.settings import Settings, setting


class PTGLiteSettings(AggregatingSettings):
    beta: float = setting(0.1, "β: drop a weight whose std over domains exceeds β·|mean|", gt=0)


class PTGLiteWithoutDropping(Aggregating, name="ptg-lite-nodrop"):
    """The control for PTG-Lite's dropping: β = ∞."""

    settings_type: ClassVar[type[Settings]] = AggregatingSettings

    @property
    def beta(self) -> float:
        return math.inf

    def prepare(self) -> None:
        self.learner.collapse(list(self.learner.guide.sites))
        super().prepare()
        model = self.learner.model
        self.merged = {
            name: model.get_parameter(name) for name in self.learner.featurizer_weights()
        }
        self.guides = [PointGuide(self.merged) for _ in self.task.domain_names]
        self.learner.domain_guides = dict(zip(self.task.domain_names, self.guides))

    def step(self, batch: Batch, progress: float) -> Terms:
        shared, *own = self.optimizers
        losses = []
        for guide, optimizer, part in zip(self.guides, own, batch.by_domain()):
            loss = self._summed_nll(part, guide.weights()) / len(part)
            loss.backward(inputs=list(guide.parameters()))
            take_step(optimizer)
            losses.append(loss.detach())

        weights, dropped = aggregate_points(self.guides, self.beta)
        _assign(self.merged, weights)
        nll = torch.zeros_like(dropped)
        for part in self.micro_batches(batch):
            loss = self._summed_nll(part, {}) / len(batch)
            loss.backward()
            nll += loss.detach()
        take_step(shared)
        if self.settings.copy_back:
            for guide in self.guides:
                _assign(guide.weights(), self.merged)
        domain_loss = torch.stack(losses).mean()
        return {"loss": nll, "nll": nll, "domain_loss": domain_loss, "share_dropped": dropped}

    def _summed_nll(self, batch: Batch, weights: dict[str, Tensor]) -> Tensor:
        logits = torch.func.functional_call(
            self.learner.model, weights, (batch.inputs, batch.labels)
        )
        return nn.functional.cross_entropy(logits, batch.labels, reduction="sum")


class PTGLite(PTGLiteWithoutDropping, name="ptg-lite"):
    """Averages per-domain weights, and zeroes those on which the domains disagree."""

    settings_type = PTGLiteSettings
    search_space: ClassVar[dict[str, Space]] = {
        **Aggregating.search_space,
        "beta": Choice((0.05, 0.1)),
    }

    @property
    def beta(self) -> float:
        return self.settings.beta


@torch.no_grad()
def _assign(targets: Mapping[str, Tensor], values: Mapping[str, Tensor]) -> None:
    for name, target in targets.items():
        target.copy_(values[name])

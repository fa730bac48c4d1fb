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
from pyvil.methods.ptg import Aggregating, AggregatingSettings, summed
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
            arguments = (part.inputs, part.labels)
            logits = torch.func.functional_call(self.learner.model, guide.weights(), arguments)
            loss = nn.functional.cross_entropy(logits, part.labels)
            loss.backward(inputs=list(guide.parameters()))
            take_step(optimizer)
            losses.append(loss.detach())

        weights, dropped = aggregate_points(self.guides, self.beta)
        _assign(self.merged, weights)
        parts = []
        for part in self.micro_batches(batch):
            terms = {n: t * len(part) / len(batch) for n, t in self.loss(part, progress).items()}
            torch.stack(list(terms.values())).sum().backward()
            parts.append({name: term.detach() for name, term in terms.items()})
        take_step(shared)
        if self.settings.copy_back:
            for guide in self.guides:
                _assign(guide.weights(), self.merged)
        domain_loss = torch.stack(losses).mean()
        return summed(parts) | {"domain_loss": domain_loss, "share_dropped": dropped}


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

"""Posterior generalisation, Algorithm 1.

"Bayesian Domain Invariant Learning via Posterior Generalization of Parameter Distributions".
"""

import math
from functools import cached_property
from typing import Literal

import numpy as np
import torch

from pyvil.guides import GaussianGuide, MeanFieldGuide, aggregate
from pyvil.guides.mean_field import guide_for
from pyvil.methods import elbo
from pyvil.methods.base import take_step
from pyvil.methods.continuing import DecayedSettings, Refining
from pyvil.methods.elbo import Terms
from pyvil.methods.learner import Batch
from pyvil.models import Objective
from pyvil.settings import setting


class AggregatingSettings(DecayedSettings):
    copy_back: bool = setting(False, "restart each domain from the aggregate at every iteration")
    keep_invariance: bool = setting(
        True, "after vil, keep its invariance terms in the step on all domains", before=False
    )


class PTGSettings(AggregatingSettings):
    ptg_draws: int = setting(1, "weight draws per step", ge=1, le=1000)
    ptg_loss: Literal["elbo", "averaged-outputs"] = setting(
        "elbo", "average the loss over the draws, or take the loss of averaged outputs (App. G)"
    )


class Aggregating(Refining):
    """One copy of the featurizer per domain, under a shared classifier with point weights."""

    min_domains = 2

    @property
    def pairs_images(self) -> bool:
        return self.settings.keep_invariance and self.repeated.pairs_images

    def prepare(self) -> None:
        super().prepare()
        learner = self.learner
        learner.collapse([site for site in learner.guide.sites if site.startswith("classifier.")])
        # Normalisation layers and embeddings belong to no domain's copy, so they stay put.
        featurizer = set(learner.featurizer_weights())
        for name, weight in learner.backbone.named_parameters("backbone"):
            weight.requires_grad_(name in featurizer)
        self.kept = self.repeated.lasting_terms() if self.settings.keep_invariance else []
        self.penalties += self.kept

    @cached_property
    def optimizers(self) -> list[torch.optim.Optimizer]:
        shared = self.adam(self.learner.model, self.learner.guide)
        return [shared, *map(self.adam, self.learner.domain_guides.values())]

    def micro_batches(self, batch: Batch) -> list[Batch]:
        """Through a backbone, one domain at a time, unless a term compares the domains.

        The gradient is the same, and the memory less.
        """
        return batch.by_domain() if self.learner.backbone.trained and not self.kept else [batch]


class PTG(Aggregating, name="ptg"):
    """Steps a posterior per domain, moment-matches them, and steps the result on all domains."""

    settings: PTGSettings
    settings_type = PTGSettings

    def prepare(self) -> None:
        super().prepare()
        q = self.learner.guide.gaussian()
        if not q.scale:  # The aggregate of points has a spread, which needs a place.
            self.learner.guide = MeanFieldGuide.from_weights(q.loc)
        self.guides = [guide_for(q, f"guide{i}") for i in range(len(self.task.domain_names))]
        self.learner.domain_guides = dict(zip(self.task.domain_names, self.guides))
        self.domain_sizes = np.bincount(self.task.domains)

    def step(self, batch: Batch, progress: float) -> Terms:
        shared, *own = self.optimizers
        losses = [
            self._update(guide, optimizer, [part], size)["loss"]
            for guide, optimizer, part, size in zip(
                self.guides, own, batch.by_domain(), self.domain_sizes
            )
        ]
        invariant = aggregate(self.guides, out=self.learner.guide)
        terms = self._update(invariant, shared, self.micro_batches(batch), len(self.task.labels))
        if self.settings.copy_back:
            for guide in self.guides:
                guide.load_state_dict(invariant.state_dict())
        return terms | {"domain_loss": torch.stack(losses).mean()}

    def _update(
        self, guide: GaussianGuide, optimizer: torch.optim.Optimizer, parts: list[Batch], size: int
    ) -> Terms:
        terms = self.accumulate(guide, optimizer, parts, size)
        take_step(optimizer)
        return terms

    def accumulate(
        self, guide: GaussianGuide, optimizer: torch.optim.Optimizer, parts: list[Batch], size: int
    ) -> Terms:
        """The gradient of Eq. 2 in only the optimiser's weights. All parts share the draws."""
        kl_weight = self.kl_weight(int(size))
        objective = Objective(self.learner.model, guide, kl_weight=kl_weight, penalty=self._penalty)
        draws = [elbo.trace_guide(objective) for _ in range(self.settings.ptg_draws)]
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        images = sum(map(len, parts))

        def add(part: Batch, with_kl: bool) -> Terms:
            traces = [elbo.trace_model(objective, draw, part) for draw in draws]
            log_p = torch.stack(
                [elbo.site_distribution(t, "label").log_prob(part.labels) for t in traces]
            )
            if self.settings.ptg_loss == "averaged-outputs":
                log_p = log_p.logsumexp(0, keepdim=True) - math.log(len(draws))
            terms = {n: t * len(part) / images for n, t in elbo.observed_terms(traces[0]).items()}
            terms["nll"] = -log_p.mean(0).sum() / images
            if with_kl:
                terms |= elbo.kl_terms(objective, draws[0], traces[0])
            torch.stack(list(terms.values())).sum().backward(
                inputs=weights, retain_graph=not with_kl
            )
            return {name: term.detach() for name, term in terms.items()}

        return summed([add(part, part is parts[-1]) for part in parts])


def summed(parts: list[Terms]) -> Terms:
    """Each term over all micro-batches, and their total as ``loss``."""
    terms = {n: torch.stack([part[n] for part in parts if n in part]).sum() for n in parts[-1]}
    return {"loss": torch.stack(list(terms.values())).sum()} | terms

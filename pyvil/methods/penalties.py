"""What the comparison methods share: statistics by domain, and two ways to change a loss."""

from typing import Any, Self

import pyro
import torch
from pydantic import model_validator
from torch import Tensor, nn

from pyvil.files import fingerprint
from pyvil.methods.base import Method
from pyvil.methods.elbo import Terms
from pyvil.methods.learner import Batch, Learner, Task
from pyvil.methods.search import Choice
from pyvil.models import Activations
from pyvil.settings import Settings, setting


def domain_means(values: Tensor, slices: list[Any]) -> Tensor:
    """From a row per image to a row per domain."""
    return torch.stack([values[rows].mean(0) for rows in slices])


def domain_risks(logits: Tensor, labels: Tensor, slices: list[Any]) -> Tensor:
    """Each domain's mean cross-entropy."""
    return domain_means(nn.functional.cross_entropy(logits, labels, reduction="none"), slices)


class DomainState(nn.Module):
    """A row for each source. It is named after them, so a stage on other sources starts afresh."""

    def __init__(self, domains: list[str], *shape: int) -> None:
        super().__init__()
        self.key = fingerprint(domains)
        self.register_buffer(self.key, torch.zeros(len(domains), *shape))

    @property
    def rows(self) -> Tensor:
        return self.get_buffer(self.key)


class FeatureSettings(Settings):
    """For a method that acts on the classifier's input alone."""

    @model_validator(mode="after")
    def _check_features_train(self) -> Self:
        if not self.feature_dim and not self.tuning.trains:
            raise ValueError("this method shapes the features: set feature_dim or `finetune`")
        return self


class DelayedSettings(Settings):
    penalty_from: float = setting(
        0.1, "share of the steps that are plain ERM, before the penalty sets in", ge=0, lt=1
    )


class Delayed(Method):
    """A penalty so heavy that it would keep an untrained network from learning anything."""

    search_space = {**Method.search_space, "penalty_from": Choice((0.02, 0.1, 0.3))}  # noqa: RUF012
    min_domains = 2

    #: Whether this step is past ``penalty_from``.
    active = True

    def step(self, batch: Batch, progress: float) -> Terms:
        steps = self.settings.steps
        step, first = round(progress * steps), int(self.settings.penalty_from * steps) + 1
        self.active = step >= first
        if step == first and progress < 1:  # Adam's moments are those of far smaller gradients.
            self.optimizers[0].state.clear()
        return super().step(batch, progress)


class OwnRisk(Method):
    """Minimises :meth:`risk` in place of the mean cross-entropy. It is logged as ``nll``."""

    def __init__(self, learner: Learner, settings: Any, task: Task) -> None:
        super().__init__(learner, settings, task)
        self.penalties.insert(0, self._observe)

    def risk(self, out: Activations, labels: Tensor, slices: list[Any]) -> Tensor:
        raise NotImplementedError

    def loss(self, batch: Batch, progress: float) -> Terms:
        terms = super().loss(batch, progress)
        terms["nll"] = terms.pop("risk")
        return terms

    def _observe(self, out: Activations, labels: Tensor, domains: Tensor, **kwargs: Any) -> None:
        pyro.factor("risk", -self.risk(out, labels, kwargs["domain_slices"]))

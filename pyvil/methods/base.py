"""What every method is: settings, a way to draw a batch, and one step."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from pyvil.data.sampling import Sampler
from pyvil.methods.elbo import Terms, loss_terms
from pyvil.methods.learner import Batch, Learner, Task
from pyvil.methods.search import Around, LogUniform, Space
from pyvil.models import Activations, Objective
from pyvil.settings import Settings

METHODS: dict[str, type["Method"]] = {}


class Method:
    """One stage of training. ``class Mine(Method, name="mine")`` registers a new one.

    Most methods only add a term to the loss, by calling ``pyro.factor`` in :meth:`penalize`.
    """

    name: ClassVar[str]
    settings_type: ClassVar[type[Settings]] = Settings
    search_space: ClassVar[Mapping[str, Space]] = {
        "lr": Around(3),
        "weight_decay": LogUniform(1e-6, 1e-1),
    }
    min_domains: ClassVar[int] = 1
    #: Whether it works on a trained network, and so follows a ``+``.
    refines: ClassVar[bool] = False

    def __init_subclass__(cls, name: str | None = None) -> None:
        if name:
            cls.name = name
            METHODS[name] = cls

    def __init__(self, learner: Learner, settings: Any, task: Task) -> None:
        self.learner, self.settings, self.task = learner, settings, task
        self.sampler = Sampler(task.labels, task.domains, settings.balance_classes)
        #: Modules that train with the network but are no part of the result.
        self.helpers = nn.ModuleDict()

    def prepare(self) -> None:
        """Reshape the learner before the first step; must depend on nothing but it and the seed."""

    def sample(self, rng: np.random.Generator) -> np.ndarray:
        """The positions of the next batch's examples."""
        return self.sampler.by_domain(rng, self.settings.batch_size)

    def step(self, batch: Batch, progress: float) -> Terms:
        """Update the learner and return the terms to log. ``progress`` rises to 1."""
        return self.descend(loss_terms(self.objective, batch, domain_slices=batch.domain_slices()))

    def penalize(self, out: Activations, labels: Tensor, domains: Tensor, **kwargs: Any) -> None:
        """Add ``pyro.factor`` terms. ``kwargs["domain_slices"]`` says where each domain lies."""

    def descend(self, terms: Terms) -> Terms:
        """One optimiser step on the sum of the terms."""
        loss = torch.stack(list(terms.values())).sum()
        loss.backward()
        take_step(self.optimizers[0])
        return {"loss": loss} | terms

    @cached_property
    def objective(self) -> Objective:
        kl_weight = self.kl_weight(len(self.task.labels))
        objective = Objective(self.learner.model, self.learner.guide, kl_weight=kl_weight)
        objective.penalize = self.penalize  # type: ignore[method-assign]
        return objective

    @cached_property
    def optimizers(self) -> list[torch.optim.Optimizer]:
        return [self.adam(self.learner.model, self.learner.guide, self.helpers)]

    def kl_weight(self, images: int) -> dict[str, float]:
        return {part: weight / images for part, weight in self.learner.kl_weight.items()}

    def adam(self, *modules: nn.Module) -> torch.optim.Optimizer:
        named = [item for m in modules for item in m.named_parameters() if item[1].requires_grad]

        def group(in_backbone: bool, lr: float) -> dict[str, Any]:
            weights: Iterable[Tensor] = (
                w for n, w in named if n.startswith("backbone.") == in_backbone
            )
            return {"params": list(weights), "lr": lr, "initial_lr": lr}

        lr = self.settings.lr
        groups = [group(True, lr), group(False, lr * self.settings.head_lr_factor)]
        fused = self.learner.device.type in ("cpu", "cuda")
        return torch.optim.Adam(groups, weight_decay=self.settings.weight_decay, fused=fused)


def take_step(optimizer: torch.optim.Optimizer) -> None:
    optimizer.step()
    optimizer.zero_grad()

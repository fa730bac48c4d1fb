"""The model of sites alone, in closed form."""

from functools import cached_property
from typing import Any, ClassVar, Self

import torch
from pydantic import model_validator

from pyvil.methods.base import Method
from pyvil.methods.elbo import Terms
from pyvil.methods.learner import Batch, Learner, Task
from pyvil.methods.search import Space
from pyvil.settings import Settings


class DiscriminantSettings(Settings):
    @model_validator(mode="after")
    def _check_head(self) -> Self:
        if (self.head, self.finetune, self.augment) != ("linear", "none", "none"):
            raise ValueError("discriminant is a linear head over a frozen backbone's features")
        if not self.site_model:
            raise ValueError("discriminant is the model of sites, so site_model must stay on")
        return self


class Discriminant(Method, name="discriminant"):
    """Keeps the linear discriminant from which the default starts, and takes no gradient step."""

    settings_type = DiscriminantSettings
    search_space: ClassVar[dict[str, Space]] = {}
    sets_itself = frozenset(
        {"steps", "select", "validations", "average_from", "balance_classes", "batch_size"}
        | {"lr", "head_lr_factor", "scale_lr_factor", "weight_decay", "schedule"}
    )

    def __init__(self, learner: Learner, settings: Any, task: Task) -> None:
        once = {"steps": 1, "select": "last", "validations": 1}
        super().__init__(learner, settings.model_copy(update=once), task)

    @property
    def pairs_images(self) -> bool:
        return True

    @cached_property
    def optimizers(self) -> list[torch.optim.Optimizer]:
        return []

    @torch.no_grad()
    def step(self, batch: Batch, progress: float) -> Terms:
        terms = self.loss(batch, progress)
        return {"loss": torch.stack(list(terms.values())).sum()} | terms

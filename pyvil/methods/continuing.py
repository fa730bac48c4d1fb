"""What the stages that start from a trained network share, and the control they are judged by."""

from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import torch
from pydantic import model_validator

from pyvil.methods.base import Method
from pyvil.methods.elbo import Terms
from pyvil.methods.learner import Batch, Learner, Task
from pyvil.methods.search import Choice, Space
from pyvil.models.backbones.tuning import Part, Tuning
from pyvil.settings import Settings, setting


class RefineSettings(Settings):
    refine_steps: int = setting(50, "iterations of a refining stage", ge=1, le=10**8)
    refine_scope: Part | None = setting(
        None, "how much of the backbone is refined with the feature layer; by default, as finetune"
    )

    @property
    def tuning(self) -> Tuning:
        return Tuning(self.refine_scope or self.finetune, augments=self.augment != "none")

    @model_validator(mode="after")
    def _check_featurizer(self) -> Self:
        if not self.tuning.trains and not self.feature_dim:
            raise ValueError("there is nothing to refine: set feature_dim or refine_scope")
        if self.tuning.trains and self.backbone is None:
            raise ValueError("refine_scope needs a backbone to refine")
        return self


class DecayedSettings(RefineSettings):
    alpha: float = setting(0.1, "α: refining runs at this multiple of the learning rate", gt=0)


class Refining(Method):
    """``refine_steps`` at α times the rate, with BatchNorm frozen; the last step is the result."""

    search_space: ClassVar[dict[str, Space]] = {"alpha": Choice((0.05, 0.1, 0.5))}
    refines = True
    sets_itself = frozenset({"steps", "schedule", "select", "validations", "average_from"})
    #: A new instance of the chain's first method, at this stage's rate.
    repeated: Method

    def __init__(self, learner: Learner, settings: Any, task: Task) -> None:
        if settings.finetune in ("none", "adapters") and settings.tuning.rewrites:
            # The rate was set for a head alone, and would wreck a pretrained backbone.
            rates = {"lr": settings.lr / 10, "head_lr_factor": settings.head_lr_factor * 10}
            settings = settings.model_copy(update=rates)
        super().__init__(learner, settings.model_copy(update=self.pace(settings)), task)

    def pace(self, settings: Any) -> dict[str, Any]:
        """The values of ``sets_itself``, and the rate at which the loop runs."""
        return {
            "steps": settings.refine_steps,
            "lr": settings.alpha * settings.lr,
            "schedule": "constant",
            "select": "last",
            "validations": 1,
            "average_from": None,
        }

    def prepare(self) -> None:
        self.learner.domain_guides = {}
        self.learner.tune(self.settings)


class Continue(Refining, name="continue"):
    """The control for PTG and PTG-Lite: the first method, trained on at their pace."""

    settings_type: ClassVar[type[Settings]] = DecayedSettings

    @property
    def pairs_images(self) -> bool:
        return self.repeated.pairs_images

    def prepare(self) -> None:
        super().prepare()
        # The first method builds its helpers again, but may not undo what was learnt.
        learnt = {name: tensor.clone() for name, tensor in self.learner.moving_tensors().items()}
        self.repeated.prepare()
        for name, tensor in self.learner.moving_tensors().items():
            tensor.copy_(learnt.get(name, tensor))
        self.repeated.helpers.update(dict(self.helpers.items()))
        self.helpers = self.repeated.helpers
        self.repeated.penalties.append(self.penalize)

    @cached_property
    def optimizers(self) -> list[torch.optim.Optimizer]:
        optimizers = self.repeated.optimizers  # Some methods make their helpers only now.
        self.helpers.load_state_dict(self.learner.helpers, strict=False)
        return optimizers

    def sample(self, rng: np.random.Generator) -> np.ndarray:
        return self.repeated.sample(rng)

    def step(self, batch: Batch, progress: float) -> Terms:
        return self.repeated.step(batch, 1.0)  # Any ramp is over by now.

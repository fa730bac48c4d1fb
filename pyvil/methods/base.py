"""What every method is: settings, and a short life cycle of hooks."""

import inspect
import linecache
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from pyvil.data.sampling import Sampler
from pyvil.files import fingerprint
from pyvil.methods.elbo import Terms, loss_terms
from pyvil.methods.learner import Batch, Learner, Task
from pyvil.methods.search import Around, LogUniform, Space
from pyvil.methods.shifts import Shifts
from pyvil.models import Activations, Objective
from pyvil.models.backbones.adapters import is_adapter
from pyvil.settings import Settings

METHODS: dict[str, type["Method"]] = {}


class Method:
    """One stage of training. ``class Mine(Method, name="mine")`` registers a new one.

    Every hook is optional, and most methods need only :meth:`penalize`.

    | Step | Hook |
    |---|---|
    | build | :meth:`prepare`, then :meth:`make_optimizer` |
    | batch | :meth:`sample` |
    | loss | :meth:`loss`, which calls :meth:`penalize` |
    | step | :meth:`step`, which calls :meth:`loss` and :meth:`descend` |
    | state | The modules and buffers in ``helpers``, which are checkpointed and handed on |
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
    #: Whether it keeps some source images aside, to watch and to choose a checkpoint by.
    needs_validation: ClassVar[bool] = True
    #: Whether it assumes that the classifier's outputs are the logits, and so suits no likelihood.
    needs_softmax: ClassVar[bool] = False
    #: The shared settings that this method does not obey, and so does not have.
    sets_itself: ClassVar[frozenset[str]] = frozenset()
    #: For a method from outside pyvil, a digest of the files that define it and its bases.
    code: ClassVar[str | None] = None

    def __init_subclass__(cls, name: str | None = None) -> None:
        if not cls.__module__.startswith("pyvil."):
            frames = (frame for frame in inspect.stack(0) if frame.function != "__init_subclass__")
            linecache.checkcache(file := next(frames).filename)
            inherited = [getattr(base, "code", None) for base in cls.__bases__]
            cls.code = fingerprint(inherited, linecache.getlines(file))
        if name:
            cls.name = name
            METHODS[name] = cls

    def __init__(self, learner: Learner, settings: Any, task: Task) -> None:
        self.learner, self.settings, self.task = learner, settings, task
        self.sampler = Sampler(task.labels, task.domains, settings.balance_classes)
        #: Modules that train with the network, and buffers, that are no part of the predictor.
        self.helpers = nn.ModuleDict()
        self.penalties: list[Callable[..., None]] = [self.penalize]

    @property
    def pairs_images(self) -> bool:
        """Whether the penalty on views also covers what the images of a class differ by."""
        return False

    def prepare(self) -> None:
        """Reshape the learner and fill ``helpers``, from nothing but the learner and the seed.

        A later ``bayesian`` or ``continue`` stage calls it again, then restores what was learnt.
        """

    def fit_sites(self, fits_head: bool, ridge: float = 0.0) -> Shifts | None:
        """The model of sites of the features as they are, if this stage has a use for it.

        :param fits_head: whether a linear head is to read whitened features, and start at its
            discriminant.
        """
        s, is_whitened = self.settings, self.learner.model.whiten is not None
        if not (s.views or (s.site_model and is_whitened)):
            return None
        shifts = Shifts(self.learner, self.task.summary(s), s, self.pairs_images, ridge)
        if fits_head and is_whitened:
            shifts.whiten(self.learner)
            if s.site_model:
                self.start_at(shifts)
        return shifts

    def start_at(self, shifts: Shifts) -> None:
        """Set a linear head to the discriminant."""
        weight, bias = shifts.discriminant()
        self.learner.start_at({"features.weight": weight, "features.bias": bias})
        self.learner.model.likelihood.start_at(bias.to(self.learner.device))

    def make_optimizer(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        """Any optimiser, over parameter groups that carry their rates. The loop schedules those."""
        fused = self.learner.device.type in ("cpu", "cuda")
        return torch.optim.Adam(groups, weight_decay=self.settings.weight_decay, fused=fused)

    def sample(self, rng: np.random.Generator) -> np.ndarray:
        """The positions of the next batch's examples."""
        return self.sampler.by_domain(rng, self.settings.batch_size)

    def loss(self, batch: Batch, progress: float) -> Terms:
        """The named terms whose sum is the loss. ``progress`` rises to 1."""
        return loss_terms(self.objective, batch)

    def penalize(self, out: Activations, labels: Tensor, domains: Tensor, **kwargs: Any) -> None:
        """Add ``pyro.factor`` terms. ``kwargs["domain_slices"]`` indexes each domain's rows.

        ``out.z`` is the classifier's input. In a subclass of VIL, it and ``out.logits`` may have
        leading dimensions of draws.
        """

    def lasting_terms(self) -> list[Callable[..., None]]:
        """Functions like :meth:`penalize`, which a PTG stage that follows this one keeps."""
        return []

    def step(self, batch: Batch, progress: float) -> Terms:
        """Update the learner, and return the terms to log."""
        return self.descend(self.loss(batch, progress))

    def descend(self, terms: Terms) -> Terms:
        """One optimiser step on the sum of the terms."""
        loss = torch.stack(list(terms.values())).sum()
        loss.backward()
        take_step(self.optimizers[0])
        return {"loss": loss} | terms

    @cached_property
    def objective(self) -> Objective:
        """The Pyro model and guide of the loss."""
        kl_weight = self.kl_weight(len(self.task.labels))
        model, guide = self.learner.model, self.learner.guide
        return Objective(model, guide, kl_weight=kl_weight, penalty=self._penalty)

    @cached_property
    def optimizers(self) -> list[torch.optim.Optimizer]:
        """All that the loop schedules and checkpoints."""
        return [self.adam(self.learner.model, self.learner.guide, self.helpers)]

    def kl_weight(self, images: int) -> dict[str, float]:
        """The weight of each part's KL beside a mean NLL over this many images."""
        return {part: weight / images for part, weight in self.learner.kl_weight.items()}

    def adam(self, *modules: nn.Module) -> torch.optim.Optimizer:
        """:meth:`make_optimizer`, which is Adam unless overridden, over these modules' weights."""
        s = self.settings
        head_lr = 0.0 if s.refits_head else s.lr * s.head_lr_factor
        # A scale lies orders of magnitude from where it starts, and decay would be a second prior.
        # Its gradient falls as far, so Adam must forget quickly.
        of_scales = {"weight_decay": 0.0, "betas": (0.9, 0.9)}
        groups: dict[str, dict[str, Any]] = {
            "backbone": {"lr": s.lr},
            "head": {"lr": head_lr},
            "head scales": {"lr": head_lr * s.scale_lr_factor} | of_scales,
            "adapters": {"lr": s.lr * s.adapter_lr_factor},
            "adapters scales": {"lr": s.lr * s.scale_lr_factor} | of_scales,
        }
        for name, weight in (item for m in modules for item in m.named_parameters()):
            part = "backbone" if name.startswith("backbone.") else "head"
            part = "adapters" if is_adapter(name) else part
            if name.endswith(".rho") and s.scale_lr_factor != 1 and part != "backbone":
                part += " scales"
            if weight.requires_grad:
                groups[part].setdefault("params", []).append(weight)
        return self.make_optimizer([group for group in groups.values() if "params" in group])

    def _penalty(self, *args: Any, ramp: float = 1, sources: Any = None, **kwargs: Any) -> None:
        for penalize in self.penalties:  # ramp and sources are meant for VIL's own terms.
            penalize(*args, **kwargs)


def take_step(optimizer: torch.optim.Optimizer) -> None:
    optimizer.step()
    optimizer.zero_grad()

"""The Laplace approximation of the last layer (MacKay, 1992; Kristiadi, Hein and Hennig, 2020)."""

import math
from collections.abc import Iterator
from functools import cached_property
from itertools import count
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from pyvil.errors import PyvilError
from pyvil.guides import Gaussian
from pyvil.guides.mean_field import guide_for
from pyvil.methods.base import Method
from pyvil.methods.elbo import Terms
from pyvil.methods.learner import Batch, Learner, Task
from pyvil.methods.search import Space
from pyvil.models import NormalPrior, make_bayesian
from pyvil.settings import SCALE, Settings, setting


class LaplaceSettings(Settings):
    laplace_precision: float | None = setting(
        None, "τ of the prior N(0, 1/τ); by default, that of greatest marginal likelihood", **SCALE
    )
    laplace_full_up_to: int = setting(
        4096, "a last layer of more weights than this gets a diagonal covariance", ge=0, le=2**14
    )


class Curvature(nn.Module):
    """``H = Σ (diag(p) − p·pᵀ) ⊗ x·xᵀ`` over the images so far, or its diagonal.

    x is the last layer's input, with a 1 for the bias, and p the predicted probabilities.
    """

    hessian: Tensor
    batches: Tensor
    prior_precision: Tensor

    def __init__(self, size: int, full: bool) -> None:
        super().__init__()
        self.register_buffer("hessian", torch.zeros((size, size) if full else size))
        self.register_buffer("batches", torch.tensor(0))
        self.register_buffer("prior_precision", torch.tensor(1.0))

    def add(self, x: Tensor, probs: Tensor) -> None:
        self.batches += 1
        if self.hessian.dim() == 1:
            self.hessian += ((probs * (1 - probs)).T @ x.square()).flatten()
            return
        weighted = probs[:, :, None] * x[:, None]
        self.hessian += torch.block_diag(*(weighted.permute(1, 2, 0) @ x))
        self.hessian -= weighted.flatten(1).T @ weighted.flatten(1)


class Laplace(Method, name="laplace"):
    """Gives the last layer the posterior ``N(w, (H + τI)⁻¹)``, in one pass over the data."""

    settings: LaplaceSettings
    settings_type = LaplaceSettings
    search_space: ClassVar[dict[str, Space]] = {}
    refines = True
    needs_softmax = True
    sets_itself = frozenset(
        {"steps", "select", "validations", "average_from", "augment", "views", "balance_classes"}
        | {"lr", "head_lr_factor", "scale_lr_factor", "weight_decay", "schedule"}
    )

    def __init__(self, learner: Learner, settings: Any, task: Task) -> None:
        steps = math.ceil(len(task.labels) / settings.batch_size)
        plain = {"augment": "none", "views": 0, "site_model": False, "average_from": None}
        once = {"steps": steps, "select": "last", "validations": 1}
        super().__init__(learner, settings.model_copy(update=plain | once), task)

    def prepare(self) -> None:
        learner = self.learner
        learner.collapse([site for site in learner.guide.sites if site.startswith("classifier.")])
        *_, (self.path, layer) = learner.model.classifier.named_modules(prefix="classifier")
        if not isinstance(layer, nn.Linear) or layer.bias is None:
            raise PyvilError("laplace needs a classifier that ends in a linear layer with a bias")
        self.sites = [f"{self.path}.weight", f"{self.path}.bias"]
        loc = make_bayesian(learner.model, NormalPrior(), self.sites)
        size = sum(weight.numel() for weight in loc.values())
        full = size <= self.settings.laplace_full_up_to
        scale = {site: torch.ones_like(weight) for site, weight in loc.items()}
        factor = {site: w.new_zeros(*w.shape, size) for site, w in loc.items() if full}
        q = learner.guide.gaussian()  # Its sites keep their marginals, as a guide has one factor.
        rest = Gaussian(q.loc, {site: m[1] for site, m in q.moments().items() if site in q.scale})
        learner.guide, learner.domain_guides = guide_for(rest | Gaussian(loc, scale, factor)), {}
        learner.kl_weight["classifier"] = 1.0
        self.helpers["laplace"] = self.curvature = Curvature(size, full)

    @cached_property
    def optimizers(self) -> list[torch.optim.Optimizer]:
        return []

    def sample(self, rng: np.random.Generator) -> np.ndarray:
        size = self.settings.batch_size
        start = next(self._batches) * size
        return np.arange(start, min(start + size, len(self.task.labels)))

    @torch.no_grad()
    def step(self, batch: Batch, progress: float) -> Terms:
        network, seen = self.learner.model.at(self.learner.guide.median()).eval(), []
        last = network.get_submodule(self.path.replace("classifier", "classify", 1))
        with last.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs)):
            logits = network(batch.inputs)
        self.curvature.add(nn.functional.pad(seen[0], (0, 1), value=1), logits.softmax(1))
        if progress == 1:
            self._invert()
        nll = nn.functional.cross_entropy(logits, batch.labels)
        return {"loss": nll, "nll": nll}

    @cached_property
    def _batches(self) -> Iterator[int]:
        return count(int(self.curvature.batches))  # Read once, after any checkpoint is restored.

    def _invert(self) -> None:
        guide, hessian = self.learner.guide, self.curvature.hessian.double()
        weight, bias = (guide.median()[site] for site in self.sites)
        values, vectors = torch.linalg.eigh(hessian) if hessian.dim() == 2 else (hessian, None)
        values, norm = values.clamp(min=0), weight.square().sum() + bias.square().sum()
        precision = self.settings.laplace_precision or best_precision(values, norm)
        self.curvature.prior_precision.fill_(precision)
        variances = 1 / (values + precision)

        def by_site(rows: Tensor) -> list[Tensor]:
            rows = rows.unflatten(0, (len(bias), -1))
            return [rows[:, :-1], rows[:, -1]]

        if vectors is not None:  # The least variance goes on the diagonal, the rest in the factor.
            least = variances.min()
            for site, rows in zip(self.sites, by_site(vectors * (variances - least).sqrt())):
                guide.site(site).factor.copy_(rows)
            variances = least.expand_as(variances)
        for site, loc, scale in zip(self.sites, (weight, bias), by_site(variances.sqrt())):
            guide.assign(site, loc, scale)


def best_precision(eigenvalues: Tensor, squared_norm: Tensor) -> Tensor:
    """The τ that maximises the evidence: the fixed point of ``τ = Σ λ/(λ + τ) / ‖w‖²``."""
    precision = eigenvalues.new_ones(())
    for _ in range(100):
        precision = ((eigenvalues / (eigenvalues + precision)).sum() / squared_norm).clamp(
            1e-4, 1e8
        )
    return precision

"""Variational invariant learning.

Xiao, Shen, Zhen, Shao and Snoek, "A Bit More Bayesian: Domain-Invariant Learning with
Uncertainty", ICML 2021. The objective itself is :class:`pyvil.models.VIL`.
"""

from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
import torch
from pydantic import model_validator
from torch import Tensor, nn

from pyvil import models
from pyvil.guides import MeanFieldGuide
from pyvil.methods.base import Method
from pyvil.methods.elbo import Terms, loss_terms
from pyvil.methods.learner import Batch
from pyvil.methods.search import Around
from pyvil.settings import SCALE, Settings, setting


class VILSettings(Settings):
    bayesian_features: bool = setting(True, "make the feature layer φ Bayesian")
    bayesian_classifier: bool = setting(True, "make the classifier ψ Bayesian")
    invariant_features: bool | None = setting(None, "add I(φ); on whenever φ is Bayesian")
    invariant_classifier: bool = setting(True, "add I(ψ)")
    extra_layer: Literal["none", "bayesian", "invariant"] = setting(
        "none", "a second Bayesian feature layer, without or with its own invariance term"
    )
    lambda_phi: float = setting(0.003, "weight of I(φ)", ge=0)
    lambda_psi: float = setting(0.03, "weight of I(ψ)", ge=0)
    ramp: float = setting(0.5, "share of the steps over which both λ rise from 0", ge=0, le=1)
    classifier_kl: Literal["categorical", "bernoulli"] = setting(
        "categorical", "the form of I(ψ); bernoulli is the authors', and wants λψ near 100"
    )
    kl_features: float = setting(0.3, "weight of φ's KL to the prior, as a multiple of 1/N", ge=0)
    kl_classifier: float = setting(0.3, "the same for ψ", ge=0)
    prior_sigma1: float = setting(0.1, "σ₁ of the scale-mixture prior", **SCALE)
    prior_sigma2: float = setting(1.5, "σ₂ of the scale-mixture prior", **SCALE)
    prior_pi: float = setting(0.5, "π, the weight of the σ₁ component", ge=0, le=1)
    init_scale: float | None = setting(
        0.02, "initial posterior scale; none takes the authors' μ and ρ", **SCALE
    )
    feature_draws: int = setting(1, "M, draws of φ per step", ge=1, le=1000)
    classifier_draws: int = setting(4, "L, draws of ψ per step", ge=1, le=1000)
    batches: Literal["all-pairs", "episodes"] = setting(
        "all-pairs", "every image is source and target, or the paper's episodes"
    )
    episode_share: float = setting(
        128 / 352, "share of an episode's images that come from the meta-source", gt=0, lt=1
    )

    @model_validator(mode="after")
    def _check_feature_layer(self) -> Self:
        if self.invariant_features and not self.bayesian_features:
            raise ValueError("invariant_features needs bayesian_features: I(φ) compares Gaussians")
        if not self.feature_dim and (self.bayesian_features or self.extra_layer != "none"):
            raise ValueError("feature_dim 0 needs bayesian_features off and no extra_layer")
        return self


class VILMethod(Method, name="vil"):
    """Bayesian last layers, with KLs that pull a class's domains together."""

    settings: VILSettings
    settings_type = VILSettings
    search_space = {  # noqa: RUF012
        "lr": Around(3),
        "kl_features": Around(10),
        "lambda_phi": Around(10),
        "lambda_psi": Around(10),
    }
    min_domains = 2

    def prepare(self) -> None:
        s, model = self.settings, self.learner.model
        if self.learner.kl_weight:  # A later stage repeats this one, on the layers as they are.
            return
        layers = ["extra"] + ["features"] * s.bayesian_features
        layers += ["classifier"] * s.bayesian_classifier
        prior = models.ScaleMixturePrior(s.prior_sigma1, s.prior_sigma2, s.prior_pi)
        weights = models.make_bayesian(model, prior, model.layer_weights(*layers))
        self.learner.add_sites(MeanFieldGuide({n: self._initial(w) for n, w in weights.items()}))
        self.learner.kl_weight |= {"features": s.kl_features, "classifier": s.kl_classifier}

    def sample(self, rng: np.random.Generator) -> np.ndarray:
        if self._sources is None:
            return self.sampler.all_pairs(rng, self.settings.batch_size)
        return self.sampler.episode(rng, self.settings.batch_size, self._sources)

    def loss(self, batch: Batch, progress: float) -> Terms:
        ramp = min(1.0, progress / self.settings.ramp) if self.settings.ramp else 1.0
        return loss_terms(self.objective, batch, ramp=ramp, sources=self._sources)

    @cached_property
    def objective(self) -> models.Objective:
        s, sites = self.settings, self.learner.guide.sites
        # An earlier stage may have left point weights, which have no I(φ).
        invariant = s.bayesian_features and s.invariant_features is not False
        return models.VIL(
            self.learner.model,
            self.learner.guide,
            kl_weight=self.kl_weight(len(self.task.labels)),
            feature_draws=s.feature_draws,
            classifier_draws=s.classifier_draws,
            lambda_psi=s.lambda_psi * s.invariant_classifier,
            lambda_phi=s.lambda_phi * (invariant and "features.weight" in sites),
            lambda_extra=s.lambda_phi * (s.extra_layer == "invariant" and "extra.weight" in sites),
            classifier_kl=s.classifier_kl,
            penalty=self._penalty,
        )

    @property
    def _sources(self) -> int | None:
        s = self.settings
        return max(1, round(s.episode_share * s.batch_size)) if s.batches == "episodes" else None

    def _initial(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        if self.settings.init_scale is not None:
            return weight, torch.full_like(weight, self.settings.init_scale)
        rho = torch.empty_like(weight).uniform_(-3, -2)
        return torch.empty_like(weight).uniform_(-0.1, 0.1), nn.functional.softplus(rho)


def __getattr__(name: str) -> Any:
    if name == "VIL":  # Its first name, which the objective also has.
        return VILMethod
    raise AttributeError(name)

"""Variational invariant learning.

Xiao, Shen, Zhen, Shao and Snoek, "A Bit More Bayesian: Domain-Invariant Learning with
Uncertainty", ICML 2021. The objective itself is :class:`pyvil.models.VIL`.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
import torch
from pydantic import model_validator
from torch import Tensor, nn

from pyvil import models
from pyvil.methods.base import Method
from pyvil.methods.elbo import Terms, loss_terms
from pyvil.methods.learner import Batch
from pyvil.methods.search import Around
from pyvil.methods.shifts import Shifts
from pyvil.methods.variational import PosteriorSettings, mean_field_scales, new_guide
from pyvil.settings import SCALE, setting

#: Each invariance term, and the layer that it acts on.
_LAYERS = {f"{layer}_invariance": layer for layer in ("classifier", "features", "extra")}
_MEASUREMENTS, _MEMORY = 30, 0.8
_NEAR_IDENTITY = 0.01


class VILSettings(PosteriorSettings):
    bayesian_features: bool = setting(True, "make the feature layer φ Bayesian")
    bayesian_classifier: bool = setting(True, "make the classifier ψ Bayesian")
    invariant_features: bool | None = setting(None, "add I(φ); on whenever φ is Bayesian")
    invariant_classifier: bool = setting(True, "add I(ψ)")
    extra_layer: Literal["none", "bayesian", "invariant"] = setting(
        "none", "a second Bayesian feature layer, without or with its own invariance term"
    )
    phi_share: float | None = setting(
        0.01, "weigh I(φ) so that its gradient is this share of the likelihood's", ge=0
    )
    psi_share: float | None = setting(0.3, "the same for I(ψ)", ge=0)
    lambda_phi: float | None = setting(None, "a fixed weight of I(φ), in place of its share", ge=0)
    lambda_psi: float | None = setting(None, "a fixed weight of I(ψ), in place of its share", ge=0)
    ramp: float = setting(0.5, "share of the steps over which both λ rise from 0", ge=0, le=1)
    classifier_kl: Literal["auto", "categorical", "class-means", "bernoulli"] = setting(
        "auto",
        "I(ψ) between images, between the domains' class means, or as the authors' code has it; "
        "auto is categorical under a fixed lambda_psi, and class-means otherwise",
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

    def idle(self) -> dict[str, str]:
        has_phi = self.bayesian_features and self.invariant_features is not False
        has_phi |= self.extra_layer == "invariant"
        rules = [
            (self.lambda_psi is not None, ["psi_share"], "lambda_psi fixes that weight"),
            (self.lambda_phi is not None, ["phi_share"], "lambda_phi fixes that weight"),
            (
                not self.invariant_classifier,
                ["psi_share", "lambda_psi", "classifier_kl"],
                "I(ψ) is off",
            ),
            (not has_phi, ["phi_share", "lambda_phi"], "I(φ) is off"),
            (self.batches != "episodes", ["episode_share"], "`batches` is not episodes"),
            (self.prior_pi == 1, ["prior_sigma2"], "prior_pi is 1"),
            (self.prior_pi == 0, ["prior_sigma1"], "prior_pi is 0"),
        ]
        return super().idle() | {n: why for holds, names, why in rules if holds for n in names}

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
        "phi_share": Around(10),
        "psi_share": Around(10),
    }
    min_domains = 2

    @property
    def pairs_images(self) -> bool:
        return self.settings.invariant_classifier and bool(self._weight("classifier_invariance")[0])

    def prepare(self) -> None:
        s, model = self.settings, self.learner.model
        for term in _LAYERS:  # The norms of the likelihood's gradient and of the term's, summed.
            self.helpers.register_buffer(term, torch.zeros(2))
        # A checkpoint or an earlier stage brings its measurements.
        self._unmeasured = set(_LAYERS)
        self.helpers.register_load_state_dict_post_hook(
            lambda _, keys: self._unmeasured.intersection_update(keys.missing_keys)
        )
        if self.learner.kl_weight:  # A later stage repeats this one, on the layers as they are.
            return
        wanted = {
            "extra": True,
            "features": s.bayesian_features,
            "classifier": s.bayesian_classifier,
        }
        layers = [layer for layer, is_bayesian in wanted.items() if is_bayesian]
        # A classifier that starts from trusted class names is drawn back to them, not to zero.
        centred = bool(self.learner.helpers.get("name_trust", False))
        prior: Any = models.ScaleMixturePrior(s.prior_sigma1, s.prior_sigma2, s.prior_pi, centred)
        if model.linear and s.prior_pi == 1:  # The same, with a KL in closed form.
            prior = models.NormalPrior(s.prior_sigma1)
        names = model.layer_weights(*layers)
        # Left free, a linear ψ would shrink to escape φ's noise, and take the signal with it.
        held = [name for name in names if model.linear and name.startswith("classifier.")]
        weights = self.learner.make_bayesian([name for name in names if name not in held], prior)
        weights |= self.learner.make_bayesian(
            held, models.NormalPrior(_NEAR_IDENTITY, centred=True)
        )
        start = {name: self._initial(weight) for name, weight in weights.items()}
        start |= {n: (weights[n], torch.full_like(weights[n], _NEAR_IDENTITY)) for n in held}
        self.learner.add_sites(new_guide(self.learner.make_adapters_bayesian(s) | start, s))
        self.learner.kl_weight |= {"features": s.kl_features, "classifier": s.kl_classifier}

    @torch.no_grad()
    def start_at(self, shifts: Shifts) -> None:
        """Its scales start at their optimum too, which a short run would never reach."""
        super().start_at(shifts)
        model, guide = self.learner.model, self.learner.guide
        if "features.weight" not in guide.gaussian().scale or not self.settings.kl_features:
            return
        assert model.whiten is not None
        inputs = model.whiten(self.task.embeddings().to(self.learner.device))
        shares = torch.from_numpy(self.sampler.chances(self.task.domains)).to(inputs)
        images = len(inputs) / self.settings.kl_features
        weights = shares * images, shifts.penalised_variance * images
        for site, moments in mean_field_scales(model, guide.gaussian(), inputs, *weights).items():
            guide.assign(site, *moments)

    def sample(self, rng: np.random.Generator) -> np.ndarray:
        if self._sources is None:
            return self.sampler.all_pairs(rng, self.settings.batch_size)
        return self.sampler.episode(rng, self.settings.batch_size, self._sources)

    def loss(self, batch: Batch, progress: float) -> Terms:
        ramp = min(1.0, progress / self.settings.ramp) if self.settings.ramp else 1.0
        terms = loss_terms(self.objective, batch, ramp=ramp, sources=self._sources)
        for name in (name for name in _LAYERS if name in terms):
            if (share := self._weight(name)[1]) is not None:
                terms[name] = terms[name] * share * self._balance(name, terms, progress, ramp)
        return terms

    def lasting_terms(self) -> list[Callable[..., None]]:
        """The invariance terms, at the weights that they ended with."""
        lambdas = {}
        for term in _LAYERS:
            fixed, share = self._weight(term)
            norms = self.learner.helpers.get(term, torch.zeros(2))
            lambdas[term] = fixed if share is None else share * _ratio(norms).item()
        return [self._vil(*lambdas.values()).penalize]

    @cached_property
    def objective(self) -> models.Objective:
        return self._vil(*(self._weight(term)[0] for term in _LAYERS))

    def _vil(self, psi: float, phi: float, extra: float) -> models.VIL:
        s, sites = self.settings, self.learner.guide.gaussian().scale
        form: Any = "class-means" if s.lambda_psi is None else "categorical"
        # An earlier stage may have left point weights, which have no I(φ).
        invariant = s.bayesian_features and s.invariant_features is not False
        return models.VIL(
            self.learner.model,
            self.learner.guide,
            kl_weight=self.kl_weight(len(self.task.labels)),
            feature_draws=s.feature_draws,
            classifier_draws=s.classifier_draws,
            lambda_psi=psi if s.invariant_classifier else 0,
            lambda_phi=phi if invariant and "features.weight" in sites else 0,
            lambda_extra=extra if s.extra_layer == "invariant" and "extra.weight" in sites else 0,
            classifier_kl=form if s.classifier_kl == "auto" else s.classifier_kl,
            penalty=self._penalty,
        )

    def _weight(self, term: str) -> tuple[float, float | None]:
        """The objective's λ for a term, and the share that it is then scaled to, if any."""
        s, is_psi = self.settings, term == "classifier_invariance"
        fixed, share = (s.lambda_psi, s.psi_share) if is_psi else (s.lambda_phi, s.phi_share)
        return (float(bool(share)), share) if fixed is None else (fixed, None)

    def _balance(self, term: str, terms: Terms, progress: float, ramp: float) -> Tensor:
        """The λ at which the term pulls on its layer as hard as the likelihood does.

        It is measured in the first half of training alone, so that the posterior has a fixed
        objective to converge to.
        """
        norms, step = self.helpers.get_buffer(term), round(progress * self.settings.steps)
        # Often enough that the ramp never outruns it: a term's gradient starts near zero.
        every = max(1, round(self.settings.ramp * self.settings.steps / _MEASUREMENTS))
        if term in self._unmeasured or (progress <= 0.5 and step % every == 0):
            self._unmeasured.discard(term)
            named = [*self.learner.model.named_parameters(), *self.learner.guide.named_parameters()]
            layer = f"{_LAYERS[term]}."
            weights = [
                w for n, w in named if n.startswith(layer) and w.dim() == 2 and "rho" not in n
            ]
            losses = (terms["nll"], terms[term] / ramp)
            gradients = [torch.autograd.grad(x, weights[0], retain_graph=True)[0] for x in losses]
            norms.mul_(_MEMORY).add_(torch.stack([gradient.norm() for gradient in gradients]))
        return _ratio(norms)

    @property
    def _sources(self) -> int | None:
        s = self.settings
        return max(1, round(s.episode_share * s.batch_size)) if s.batches == "episodes" else None

    def _initial(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        if self.settings.init_scale is not None:
            return weight, torch.full_like(weight, self.settings.init_scale)
        rho = torch.empty_like(weight).uniform_(-3, -2)
        return torch.empty_like(weight).uniform_(-0.1, 0.1), nn.functional.softplus(rho)


def _ratio(norms: Tensor) -> Tensor:
    return norms[0] / norms[1].clamp(min=1e-4 * norms[0] + 1e-30)

"""Training objectives, each a Pyro model with its matching guide."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.poutine.messenger import Messenger
from torch import Tensor

from ..guides import Gaussian, gaussian_of
from .bayesian import weight_sites
from .classifier import Classifier
from .invariance import (
    Pairs,
    bernoulli_invariance,
    categorical_invariance,
    class_mean_invariance,
    gaussian_invariance,
    view_invariance,
)
from .layers import activation_moments

_PARTS = ("backbone", "features", "classifier")


@dataclass(frozen=True)
class Activations:
    """One forward pass, with leading dimensions for the weight draws."""

    layer_inputs: dict[str, Tensor]
    z: Tensor  # [M, images, units]
    logits: Tensor  # [L, M, images, classes]


class Objective:
    """The mean NLL plus weighted KLs to the prior (VIL Eq. 9, PTG Eq. 2).

    Hand :meth:`model` and :meth:`guide` to ``SVI`` with ``Trace_ELBO``. The backbone runs once;
    the feature layers are drawn in a plate of M and the classifier in a plate of L. Subclasses
    add ``pyro.factor`` terms in :meth:`penalize`.

    :param posterior: a guide or autoguide of ``network``; ``None`` for point weights.
    :param kl_weight: 1/N gives the ELBO of N images. A mapping sets ``backbone``, ``features``
        and ``classifier`` apart.
    :param penalty: a function like :meth:`penalize`, which is called after it.
    """

    def __init__(
        self,
        network: Classifier,
        posterior: Any,
        *,
        kl_weight: float | Mapping[str, float],
        feature_draws: int = 1,
        classifier_draws: int = 1,
        penalty: Callable[..., None] | None = None,
    ) -> None:
        self.network, self.posterior, self.penalty = network, posterior, penalty
        self.kl_weight = (
            dict(kl_weight) if isinstance(kl_weight, Mapping) else dict.fromkeys(_PARTS, kl_weight)
        )
        self.sites = {name: _part_of(name) for name in weight_sites(network)}
        parts = set(self.sites.values())
        if missing := parts - set(self.kl_weight):
            raise ValueError(f"kl_weight has no entry for {sorted(missing)}")
        self.draws = {
            "features": feature_draws if "features" in parts else 1,
            "classifier": classifier_draws if "classifier" in parts else 1,
        }

    def model(
        self,
        inputs: Tensor,
        labels: Tensor,
        domains: Tensor,
        *,
        views: Tensor | None = None,
        view_weight: float = 0.3,
        **kwargs: Any,
    ) -> None:
        """``sources=n`` scores only the first n images; the rest are meta-targets (VIL App. B).

        ``views`` pairs each input with another view of it, and adds the factor ``view_invariance``.
        """
        inputs = inputs if views is None else torch.cat([inputs, views])
        plates = self._plates()
        with _RequireOwnGuide(self.sites):
            with self._drawing("backbone", plates):
                embedding = self.network.embed(inputs)
            with self._drawing("features", plates):
                z, layer_inputs = self.network.represent(embedding)
            with self._drawing("classifier", plates):
                logits = self.network.classify(z, embedding)

        if views is not None:
            logits, shifted = logits.chunk(2, dim=-2)
            pyro.factor("view_invariance", -view_weight * view_invariance(logits, shifted))
            z = z.chunk(2, dim=-2)[0]
            layer_inputs = {name: x.chunk(2, dim=-2)[0] for name, x in layer_inputs.items()}

        scored = labels[: kwargs.get("sources")]
        count = len(scored) * self.draws["features"] * self.draws["classifier"]
        with ExitStack() as stack:
            for context in [*plates.values(), pyro.plate("images", len(scored), dim=-1)]:
                stack.enter_context(context)
            likelihood = dist.Categorical(logits=logits[..., : len(scored), :])
            with poutine.scale(scale=1 / count):
                pyro.sample("label", likelihood, obs=scored)
        # Outside all plates, which would multiply a factor by their size.
        for penalize in filter(None, [self.penalize, self.penalty]):
            penalize(Activations(layer_inputs, z, logits), labels, domains, **kwargs)

    def guide(self, *args: Any, **kwargs: Any) -> None:
        """Draws the posterior in the model's plates, and with its weights."""
        plates, q = self._plates(), self._gaussian(*args[:2])
        mark: Any = {"weighted": True}
        with poutine.infer_config(config_fn=lambda site: mark):
            q.sample(lambda site: self._drawing(self.sites[site], plates))
        if q.factor:  # It belongs to no one part; a larger weight would leave the loss unbounded.
            weight = min(self.kl_weight[self.sites[site]] for site in q.factor)
            pyro.factor("weight_correlation", -weight * q.shared_entropy(), has_rsample=True)

    def moments(self) -> dict[str, tuple[Tensor, Tensor]]:
        """The posterior's ``(loc, scale)`` at each site."""
        return self._gaussian().moments()

    def penalize(self, out: Activations, labels: Tensor, domains: Tensor, **kwargs: Any) -> None:
        """Add terms with ``pyro.factor``; the keyword arguments are those given to the model."""

    def _gaussian(self, *args: Any) -> Gaussian:
        q = Gaussian({}) if self.posterior is None else gaussian_of(self.posterior, *args)
        if missing := self.sites.keys() - q.loc.keys():
            raise ValueError(f"the guide has no posterior for {sorted(missing)}")
        return q.map(lambda values: {name: values[name] for name in self.sites if name in values})

    def _plates(self) -> dict[str, pyro.plate]:
        return {
            part: pyro.plate(f"{part}_draws", self.draws[part], dim=dim)
            for part, dim in [("features", -2), ("classifier", -3)]
            if self.draws[part] > 1
        }

    @contextmanager
    def _drawing(self, part: str, plates: Mapping[str, pyro.plate]) -> Iterator[None]:
        """The plate and scale of one part's sites, which model and guide must agree on."""
        weight = self.kl_weight.get(part, 1.0) / self.draws.get(part, 1)
        with ExitStack() as stack:
            if part in plates:
                stack.enter_context(plates[part])
            # poutine.scale rejects 0.
            stack.enter_context(poutine.scale(scale=weight) if weight else poutine.mask(mask=False))
            yield


class VIL(Objective):
    """Variational invariant learning (Xiao et al., 2021), Eq. 14::

        vil = VIL(model, guide, kl_weight=1 / len(dataset))
        svi = SVI(vil.model, vil.guide, Adam({"lr": 1e-3}), Trace_ELBO())
        svi.step(images, labels, domains, ramp=0.5)

    ``ramp`` multiplies both λ: at full weight from the first step, training can collapse.

    :param lambda_psi: weight of the classifier's invariance, I(ψ).
    :param lambda_phi: weight of the feature layer's, I(φ), which needs a Bayesian φ.
    :param lambda_extra: the same for the extra layer φ'.
    :param classifier_kl: the form of I(ψ).
    """

    def __init__(
        self,
        network: Classifier,
        posterior: Any,
        *,
        lambda_psi: float = 1.0,
        lambda_phi: float = 0.1,
        lambda_extra: float = 0.0,
        classifier_kl: Literal["categorical", "class-means", "bernoulli"] = "categorical",
        **objective: Any,
    ) -> None:
        super().__init__(network, posterior, **objective)
        forms = {
            "categorical": categorical_invariance,
            "class-means": class_mean_invariance,
            "bernoulli": bernoulli_invariance,
        }
        if classifier_kl not in forms:
            raise ValueError(f"classifier_kl is {classifier_kl!r}; choose from {list(forms)}")
        self.lambda_psi, self.classifier_kl = lambda_psi, forms[classifier_kl]
        weights = {"features": lambda_phi, "extra": lambda_extra}
        self.layer_lambdas = {layer: weight for layer, weight in weights.items() if weight}
        for layer in self.layer_lambdas:
            if f"{layer}.weight" not in self.sites:
                raise ValueError(f"the invariance of '{layer}' needs that layer to be Bayesian")

    def penalize(self, out: Activations, labels: Tensor, domains: Tensor, **kwargs: Any) -> None:
        """Add the factors ``classifier_invariance`` and ``<layer>_invariance``."""
        pairs, ramp = Pairs(labels, domains, kwargs.get("sources")), kwargs.get("ramp", 1.0)
        if self.lambda_psi:
            kl = self.classifier_kl(out.logits, pairs)
            pyro.factor("classifier_invariance", -ramp * self.lambda_psi * kl)
        moments = self.moments() if self.layer_lambdas else {}
        for layer, weight in self.layer_lambdas.items():
            mean, variance = activation_moments(
                out.layer_inputs[layer], moments[f"{layer}.weight"], moments[f"{layer}.bias"]
            )
            kl = gaussian_invariance(mean, variance, pairs)
            pyro.factor(f"{layer}_invariance", -ramp * weight * kl)


class _RequireOwnGuide(Messenger):
    """Another guide would miss the sites' KL weights, and learn far too wide a posterior."""

    def __init__(self, sites: Mapping[str, str]) -> None:
        self.sites = sites

    def _pyro_sample(self, msg: Any) -> None:
        msg["infer"]["weighted"] = True  # Replaying a guide puts its own dict in place of this one.

    def _pyro_post_sample(self, msg: Any) -> None:
        if msg["name"] in self.sites and msg["scale"] != 1 and "weighted" not in msg["infer"]:
            raise ValueError(
                "this model weighs its KL terms, so it needs its own guide: with "
                "vil = VIL(network, AutoNormal(network), ...), use SVI(vil.model, vil.guide, ...)"
            )


def _part_of(site: str) -> str:
    parts = {"extra": "features", "features": "features"}
    parts |= {"classifier": "classifier", "site_effect": "classifier"}
    return parts.get(site.split(".")[0], "backbone")

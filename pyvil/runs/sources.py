"""What a run keeps of its source domains, so that it can be adapted without them."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from pyvil.methods.learner import Learner
from pyvil.models.layers import SiteEffect
from pyvil.models.sites import SiteModel, SitePriors, Summary
from pyvil.models.sites.laplace_fit import fit_laplace
from pyvil.models.sites.survey import share
from pyvil.training.inference import read_out

#: Offsets are fitted for the rarest classes alone, which keeps the fit small.
_MOST_OFFSETS = 32


@dataclass(frozen=True, eq=False)
class Sources:
    """The model of sites, and what makes a head's logits log-likelihoods at a familiar site."""

    model: SiteModel
    #: Those log-likelihoods are ``scale * logits + offsets``.
    scale: Tensor
    offsets: Tensor
    #: How much the logits of one class's images vary.
    logit_noise: Tensor

    @classmethod
    def fit(
        cls,
        model: SiteModel,
        learner: Learner,
        embeddings: Tensor,
        labels: Tensor,
        trained_mix: Tensor,
    ) -> "Sources":
        """From source images that the head was not trained on, and the mix of those that it was."""
        usual = 1.0 if learner.model.whiten is None else model.priors.logit_scale
        logits = head_logits(learner, embeddings)
        return cls.of_logits(model, logits, labels, trained_mix, usual, len(labels))

    @classmethod
    def of_logits(
        cls,
        model: SiteModel,
        logits: Tensor,
        labels: Tensor,
        trained_mix: Tensor,
        usual_scale: float,
        worth: float,
    ) -> "Sources":
        """The same from their logits, which count as ``worth`` images."""
        logits = logits - trained_mix.log()
        logits, classes = logits - logits.mean(1, keepdim=True), len(trained_mix)
        cells = Summary.of("", logits, labels, classes)
        noise = (cells.within.diagonal().mean() + 1e-6).sqrt()
        few, spread = model.priors.few_images, model.priors.logit_scale_spread
        spreads = few / model.summary.counts.sum(0).clamp(min=few / 3)
        rarest = spreads.argsort(descending=True, stable=True)[:_MOST_OFFSETS]
        weights = (model.mix / cells.counts[0].clamp(min=1))[labels] * worth
        usual = torch.tensor(usual_scale)

        def offsets_of(some: Tensor) -> Tensor:
            return torch.zeros(classes).index_add(0, rarest, some)

        def calibration_model() -> None:
            scale = pyro.sample("log_scale", dist.Normal(usual.log(), spread)).exp()
            some = pyro.sample("offsets", dist.Normal(0, spreads[rarest]).to_event(1))
            with pyro.plate("images", len(labels)), pyro.poutine.scale(scale=weights):
                likely = dist.Categorical(
                    logits=scale * logits + offsets_of(some) + model.mix.log()
                )
                pyro.sample("label", likely, obs=labels)

        found = fit_laplace(calibration_model)
        scale = found["log_scale"][0].exp()
        return cls(model, scale, offsets_of(found["offsets"][0]) - scale * trained_mix.log(), noise)

    @torch.no_grad()
    def classifier(self, learner: Learner) -> Callable[[Tensor], Tensor]:
        """From embeddings to each class's log-likelihood, for a learner without a site's effect."""
        network = learner.model.at(learner.guide.median()).folded()
        network.classify.eval()

        @torch.no_grad()
        def log_likelihoods(embeddings: Tensor) -> Tensor:
            logits, _ = network.read_out(embeddings.to(learner.device))
            return self.scale * logits.log_softmax(1).cpu() + self.offsets

        return log_likelihoods

    def at_unseen_site(
        self, learner: Learner, is_bayesian: bool, mix: Tensor | None = None
    ) -> Learner:
        """The learner, with the prior of a site's effect in place of any site's posterior."""
        model, priors = self.model, self.model.priors
        between = min(model.site_variance, priors.most_site_variance)
        variance = priors.unseen_factor * (between + priors.unseen_floor) / (len(self.offsets) - 1)
        unlike = share(model.site_variance, priors.alike)
        scale = self.scale * (1 - unlike * (1 - priors.contrast))
        at_centre = head_logits(learner.at_site(None), model.parts.class_mean.mean(0)[None])[0]
        effect = SiteEffect.of(
            torch.zeros_like(model.parts.class_mean),
            self.offsets + (model.mix if mix is None else mix + 1e-4).log(),
            scale=scale,
            offset=-scale * unlike * priors.levelling * (at_centre - at_centre.mean()),
            centre=model.summary.centre,
            precision=priors.distance_doubt / model.summary.variance.sum(),
        )
        spread = (scale * self.logit_noise * variance**0.5).clamp(max=priors.most_offset)
        return learner.at_site(effect, spread.expand_as(self.offsets) if is_bayesian else None)

    def with_class_rates(self, learner: Learner) -> Learner:
        """The learner, whose batches showed each class equally often, with the sources' rates.

        They are in the units of its logits, so that a temperature gives them their due.
        """
        odds = self.model.mix.log() - self.model.mix.log().mean()
        unchanged = torch.zeros_like(self.model.parts.class_mean)
        return learner.at_site(SiteEffect.of(unchanged, odds / self.scale))

    def to_tensors(self) -> dict[str, Tensor]:
        own = vars(self) | vars(self.model.summary)
        return {name: value for name, value in own.items() if isinstance(value, Tensor)}

    def to_json(self) -> dict[str, Any]:
        model = self.model
        sizes = {"names": list(model.summary.sites), "members": list(model.members)}
        return sizes | {"priors": asdict(model.priors), "log_scales": model.log_scales}

    @classmethod
    def from_stored(cls, stored: dict[str, Any], tensors: dict[str, Tensor]) -> "Sources":
        rest = dict(tensors)
        own = [rest.pop(name) for name in ("scale", "offsets", "logit_noise")]
        summary = Summary(tuple(stored["names"]), **rest)
        priors = replace(SitePriors(), **stored["priors"])
        members = tuple(stored.get("members", summary.means.shape[-1:]))
        return cls(SiteModel(summary, priors, stored["log_scales"], members), *own)


@torch.no_grad()
def head_logits(learner: Learner, embeddings: Tensor) -> Tensor:
    """At the posterior mean, on the CPU, and less a constant for each image."""
    return read_out(learner, embeddings, draws=0).log_probs

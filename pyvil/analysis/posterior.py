"""Looking at a posterior over weights."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from pyvil.errors import PyvilError, require, unknown
from pyvil.guides import Gaussian, gaussian_of
from pyvil.models.bayesian import weight_sites
from pyvil.models.layers import SITE_OFFSET
from pyvil.models.sites import SiteModel

_QUADRATURE_NODES = 48
_MOST_VALUES = 250_000_000


class Posterior:
    """The weights' posterior beside their prior, and for PTG beside each domain's posterior.

    ``moments`` and ``domain_moments[domain]`` map each site to its ``(loc, scale)``, and
    ``priors`` to its elementwise prior. All are on the CPU. ``site_model`` is the model of the
    source domains, which :meth:`site_effects`, :meth:`variation` and :meth:`site_scales` read.
    """

    def __init__(
        self,
        model: nn.Module,
        guide: Any,
        domain_guides: Mapping[str, Any] | None = None,
        site_model: SiteModel | None = None,
        classes: Sequence[str] = (),
    ) -> None:
        def on_cpu(guide: Any) -> Gaussian:
            return gaussian_of(guide).map(
                lambda part: {n: x.detach().cpu() for n, x in part.items()}
            )

        self.site_model, self.classes = site_model, list(classes)
        self.gaussian = on_cpu(guide)
        self.moments = self.gaussian.moments()
        if not self.gaussian.scale:
            raise PyvilError(
                "this model has point weights, and so no posterior. Train with method vil or ptg, "
                "or refine this run with ptg."
            )
        self.domain_moments = {
            name: on_cpu(each).moments() for name, each in (domain_guides or {}).items()
        }
        self.priors = {
            name: site.elementwise(layer.get_buffer(site.buffer).cpu())
            for name, (layer, site) in weight_sites(model).items()
        }

    @property
    def sites(self) -> list[str]:
        """The Pyro sites of the network's weights, in its order."""
        return [site for site in self.priors if site in self.gaussian.scale and site != SITE_OFFSET]

    def site_effects(self) -> pd.DataFrame:
        """A row per source domain: its images, its class mix and how far it lies from the rest.

        ``shift`` is what it does to every class, and ``class_effect`` what it does to each besides.
        Both are root mean squares, in units of how much the images of one class vary.
        """
        model = self._site_model()
        counts, noise = model.summary.counts, model.summary.within.trace() + 1e-12
        effects = model.parts.effect.square().sum((1, 2)) / (counts > 0).sum(1)
        columns = {
            "images": counts.sum(1).long(),
            "shift": (model.parts.shift.square().sum((1, 2)) / noise).sqrt(),
            "class_effect": (effects / noise).sqrt(),
        }
        mixes = counts / counts.sum(1, keepdim=True)
        columns |= {f"share_{name}": share for name, share in zip(self.classes, mixes.T)}
        index = pd.Index(model.summary.sites, name="domain")
        return pd.DataFrame({name: x.numpy() for name, x in columns.items()}, index)

    def variation(self) -> pd.Series:
        """The shares of the features' variance that come from class, site, view and image.

        That of views is what one adds to an image, and is 0 for a run without them.
        """
        model = self._site_model()
        summary, parts, is_filled = model.summary, model.parts, model.summary.counts > 0
        amounts = {
            "class": parts.class_mean.var(0, correction=0).sum(),
            "site": parts.shift.square().sum(-1).mean(),
            "class at site": parts.effect[is_filled].square().sum(-1).mean(),
            "view": summary.view_scatter.trace() / summary.views.clamp(min=1),
            "image": summary.within.trace(),
        }
        shares = pd.Series({name: amount.item() for name, amount in amounts.items()}, name="share")
        return shares / shares.sum()

    def site_scales(self) -> pd.DataFrame:
        """The median and the 95% interval of each scale of :func:`pyvil.models.site_model`."""
        rows = {
            name: np.exp(mean + scale * np.array([0, -1.96, 1.96]))
            for name, (mean, scale) in self._site_model().log_scales.items()
        }
        return pd.DataFrame.from_dict(rows, orient="index", columns=["median", "low", "high"])

    def summary(self) -> pd.DataFrame:
        """A row per site. ``snr`` is the median of ``|loc| / scale``; ``kl`` is in nats."""
        rows = {}
        for site in self.sites:
            loc, scale = self.moments[site]
            rows[site] = {
                "shape": tuple(loc.shape),
                "weights": loc.numel(),
                "mean": loc.mean().item(),
                "mean_abs": loc.abs().mean().item(),
                "scale": scale.mean().item(),
                "snr": (loc.abs() / scale).median().item(),
                "kl": self.kl(site).sum().item(),
            }
            if self.domain_moments:
                rows[site]["domain_specificity"] = self.domain_specificity(site).mean().item()
        return pd.DataFrame.from_dict(rows, orient="index").rename_axis("site")

    def kl(self, site: str) -> Tensor:
        """Each weight's KL to its prior, by Gauss-Hermite quadrature."""
        (loc, scale), prior = self.moments[self.check_site(site)], self.priors[site]
        # Two nodes are exact for a Normal prior.
        count = 2 if isinstance(prior, torch.distributions.Normal) else _QUADRATURE_NODES
        nodes, weights = np.polynomial.hermite_e.hermegauss(count)
        kl = -scale.log() - 0.5 * math.log(2 * math.pi * math.e)
        for node, weight in zip(nodes.tolist(), (weights / weights.sum()).tolist()):
            kl -= weight * prior.log_prob(loc + node * scale)
        return kl

    def domain_specificity(self, site: str, by: Literal["weight", "input"] = "weight") -> Tensor:
        """The share of each weight's variance that lies between domains, from 0 to 1.

        ``by="input"`` averages it over the weights that read each input. For what chance would
        give, see :func:`pyvil.domain_specificity`.
        """
        if by not in ("weight", "input"):
            raise unknown("view", by, ["weight", "input"])
        if not self.domain_moments:
            raise PyvilError("this run has no per-domain posteriors. Refine it with ptg first.")
        if site not in (shared := next(iter(self.domain_moments.values()))):
            raise unknown("site", site, shared)
        locs, scales = map(torch.stack, zip(*(each[site] for each in self.domain_moments.values())))
        between = locs.var(0, correction=0)
        shares = (between / (between + scales.square().mean(0))).nan_to_num()
        return (
            shares.transpose(0, 1).flatten(1).mean(1)
            if by == "input" and shares.dim() > 1
            else shares
        )

    def sample(
        self, draws: int = 100, sites: Sequence[str] | None = None, seed: int = 0
    ) -> dict[str, Tensor]:
        """``[draws, *shape]`` for each site."""
        names = [self.check_site(site) for site in sites or self.sites]
        q = self.gaussian.only(names)
        if draws * sum(loc.numel() for loc in q.loc.values()) > _MOST_VALUES:
            raise PyvilError("these draws would take over 1 GB. Ask for fewer, or name some sites.")
        samples = list(q.draws(draws, seed))
        return {name: torch.stack([sample[name] for sample in samples]) for name in names}

    def to_arviz(self, draws: int = 100, sites: Sequence[str] | None = None, seed: int = 0) -> Any:
        """Independent draws, as one chain of an ``InferenceData``."""
        require("arviz", "this", "arviz")
        import arviz

        samples = self.sample(draws, sites, seed)
        return arviz.from_dict(posterior={site: x[None].numpy() for site, x in samples.items()})

    def check_site(self, site: str) -> str:
        """Returns the name, or raises with the nearest one."""
        if site not in self.moments:
            raise unknown("site", site, self.sites)
        return site

    def _site_model(self) -> SiteModel:
        if self.site_model is None:
            raise PyvilError("this run keeps no model of its sources: train or refine it again")
        return self.site_model

    def __repr__(self) -> str:
        return str(self.summary())

    def _repr_html_(self) -> str:
        return self.summary().to_html(float_format="{:.3g}".format)

"""Factorised guides with plain parameters, built eagerly."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.poutine.util import site_is_subsample
from torch import Tensor, nn

Moments = dict[str, tuple[Tensor, Tensor]]


class _SiteParameters(nn.Module):
    """Holds one module per site at the site's dotted path, so state dicts read like the model's."""

    def __init__(self, sites: Iterable[str], name: str) -> None:
        super().__init__()
        self.sites, self.name = tuple(sites), name
        for site in self.sites:
            parent: nn.Module = self
            for step in site.split("."):
                # Not add_module, which refuses a layer that happens to be called "name".
                parent = parent._modules.setdefault(step, nn.Module())  # type: ignore[assignment]

    def site(self, name: str) -> Any:
        """The module that holds a site's parameters."""
        module: Any = self
        for step in name.split("."):
            module = module._modules[step]
        return module


class MeanFieldGuide(_SiteParameters):
    """``q(w) = N(loc, softplus(rho)²)`` for each weight site.

    Unlike an ``AutoNormal``, it has its parameters from the start and shares them with nothing:
    it can be copied, moved and loaded before its first call.

    :param moments: the initial ``(loc, scale)`` of each site.
    :param name: its prefix in the param store. Guides that ``SVI`` trains side by side need
        different names.
    """

    def __init__(self, moments: Mapping[str, tuple[Tensor, Tensor]], name: str = "guide") -> None:
        super().__init__(moments, name)
        for site, (loc, scale) in moments.items():
            self.site(site).loc = nn.Parameter(loc.detach().contiguous().clone())
            self.site(site).rho = nn.Parameter(_inverse_softplus(scale.detach().contiguous()))

    @classmethod
    def from_model(cls, model: Callable, *args: Any, init_scale: float = 0.01) -> Self:
        """A guide for the latent sites of ``model(*args)``, initialised like ``nn.Linear``."""
        with torch.no_grad(), poutine.block(), pyro.get_param_store().scope():
            trace = poutine.trace(model).get_trace(*args)
        moments = {}
        for name, site in trace.iter_stochastic_nodes():
            value: Any = site["value"]
            if value.is_floating_point() and not site_is_subsample(site):
                bound = value[0].numel() ** -0.5 if value.dim() > 1 else 0.0
                loc = torch.empty_like(value).uniform_(-bound, bound)
                moments[name] = (loc, torch.full_like(loc, init_scale))
        return cls(moments)

    @classmethod
    def from_weights(
        cls, weights: Mapping[str, Tensor], delta: float = 0.1, min_scale: float = 1e-5
    ) -> Self:
        """MOPED: centred on trained weights w, with scale ``max(delta·|w|, min_scale)``."""
        return cls({n: (w, (delta * w.abs()).clamp(min=min_scale)) for n, w in weights.items()})

    def moments(self) -> Moments:
        """The ``(loc, scale)`` of each site. Inside ``SVI``, this also registers the parameters."""
        if poutine.runtime.am_i_wrapped():
            pyro.module(self.name, self)
        sites = {name: self.site(name) for name in self.sites}
        return {name: (site.loc, nn.functional.softplus(site.rho)) for name, site in sites.items()}

    def median(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        return {name: self.site(name).loc.detach() for name in self.sites}

    @torch.no_grad()
    def assign(self, site: str, loc: Tensor, scale: Tensor) -> None:
        """Overwrite a site in place, so that an optimiser keeps hold of it."""
        self.site(site).loc.copy_(loc)
        self.site(site).rho.copy_(_inverse_softplus(scale))

    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        return sample_sites(self.moments())


class PointGuide(_SiteParameters):
    """A point mass at each site: what PTG-Lite keeps for each domain."""

    def __init__(self, weights: Mapping[str, Tensor], name: str = "guide") -> None:
        super().__init__(weights, name)
        for site, weight in weights.items():
            self.site(site).loc = nn.Parameter(weight.detach().clone())

    def weights(self) -> dict[str, Tensor]:
        return {name: self.site(name).loc for name in self.sites}

    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        pyro.module(self.name, self)
        weights = self.weights().items()
        return {name: pyro.sample(name, dist.Delta(w, event_dim=w.dim())) for name, w in weights}


def sample_sites(moments: Moments) -> dict[str, Tensor]:
    return {
        name: pyro.sample(name, dist.Normal(loc, scale).to_event(loc.dim()))
        for name, (loc, scale) in moments.items()
    }


def _inverse_softplus(scale: Tensor) -> Tensor:
    return scale + torch.log(-torch.expm1(-scale))

"""Guides with plain parameters, built eagerly."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import pyro
import torch
from pyro import poutine
from pyro.poutine.util import site_is_subsample
from torch import Tensor, nn

from .gaussian import Gaussian, Moments, Weights


class Guide(nn.Module):
    """A Pyro guide over weight sites. A subclass need only say which :class:`Gaussian` it is.

    :param name: its prefix in the param store. Guides that ``SVI`` trains side by side need
        different names.
    """

    def __init__(self, name: str = "guide") -> None:
        super().__init__()
        self.name = name

    def gaussian(self) -> Gaussian:
        """The distribution, as a differentiable function of the parameters."""
        raise NotImplementedError

    def registered(self) -> Gaussian:
        """The same. Inside ``SVI``, this also registers the parameters."""
        if poutine.runtime.am_i_wrapped():
            pyro.module(self.name, self)
        return self.gaussian()

    def moments(self) -> Moments:
        """The ``(loc, scale)`` of each site."""
        return self.registered().moments()

    def median(self, *args: Any, **kwargs: Any) -> Weights:
        """The ``loc`` of each site, as an autoguide's ``median`` gives it."""
        return {name: loc.detach() for name, loc in self.gaussian().loc.items()}

    def forward(self, *args: Any, **kwargs: Any) -> Weights:
        """Sample every site; the model's arguments are ignored."""
        q = self.registered()
        if q.factor:
            pyro.factor("weight_correlation", -q.shared_entropy(), has_rsample=True)
        return q.sample()


class GaussianGuide(Guide):
    """Any :class:`Gaussian`, as parameters: ``loc``, ``rho`` (scale = softplus(rho)), ``factor``.

    Unlike an autoguide, it has its parameters from the start and shares them with nothing: it can
    be copied, moved and loaded before its first call. Its state dict reads like the model's.
    """

    def __init__(self, start: Gaussian, name: str = "guide") -> None:
        super().__init__(name)
        self.sites = tuple(start.loc)
        rhos = {site: _inverse_softplus(scale) for site, scale in start.scale.items()}
        for kind, values in [("loc", start.loc), ("rho", rhos), ("factor", start.factor)]:
            for site, value in values.items():
                setattr(self.site(site), kind, nn.Parameter(value.detach().contiguous().clone()))

    def site(self, name: str) -> Any:
        """The module that holds a site's parameters."""
        module: Any = self
        for step in name.split("."):
            if step not in module._modules:  # add_module refuses a layer that is called "name".
                module._modules[step] = nn.Module()
            module = module._modules[step]
        return module

    def gaussian(self) -> Gaussian:
        """The distribution, as a differentiable function of the parameters."""
        sites = [(name, self.site(name)._parameters) for name in self.sites]
        return Gaussian(
            {name: own["loc"] for name, own in sites},
            {name: nn.functional.softplus(own["rho"]) for name, own in sites if "rho" in own},
            {name: own["factor"] for name, own in sites if "factor" in own},
        )

    @torch.no_grad()
    def assign(self, site: str, loc: Tensor, scale: Tensor) -> None:
        """Overwrite a site in place, so that an optimiser keeps hold of it."""
        self.site(site).loc.copy_(loc)
        self.site(site).rho.copy_(_inverse_softplus(scale))


class MeanFieldGuide(GaussianGuide):
    """Independent weights, starting from each site's ``(loc, scale)``.

    >>> guide = MeanFieldGuide.from_weights({"w": torch.tensor([2.0, -4.0])}, delta=0.1)
    >>> loc, scale = guide.moments()["w"]
    >>> scale.detach()
    tensor([0.2000, 0.4000])
    """

    def __init__(self, moments: Mapping[str, tuple[Tensor, Tensor]], name: str = "guide") -> None:
        super().__init__(Gaussian.of(moments), name)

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


class PointGuide(GaussianGuide):
    """A point mass at each site: what PTG-Lite keeps for each domain, and a MAP estimate."""

    def __init__(self, weights: Mapping[str, Tensor], name: str = "guide") -> None:
        super().__init__(Gaussian(dict(weights)), name)

    def weights(self) -> Weights:
        """The parameters, by site."""
        return self.gaussian().loc


def guide_for(q: Gaussian, name: str = "guide") -> GaussianGuide:
    """A new guide of the narrowest class that holds ``q``."""
    if not q.factor and q.scale.keys() == q.loc.keys():
        return MeanFieldGuide(q.moments(), name)
    return GaussianGuide(q, name) if q.scale else PointGuide(q.loc, name)


def _inverse_softplus(scale: Tensor) -> Tensor:
    return scale + torch.log(-torch.expm1(-scale))

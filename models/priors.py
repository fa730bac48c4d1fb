"""Priors over weights."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import constraints


class ScaleMixture(dist.TorchDistribution):
    """``pi·N(loc, sigma1²) + (1 − pi)·N(loc, sigma2²)`` (VIL Eq. 15).

    ``MixtureSameFamily`` has the same density, but autoguides cannot biject to its support.
    """

    arg_constraints = {"loc": constraints.real}  # noqa: RUF012
    support = constraints.real

    def __init__(self, loc: Tensor, sigma1: float, sigma2: float, pi: float) -> None:
        self.loc, self.sigma1, self.sigma2, self.pi = loc, sigma1, sigma2, pi
        super().__init__(loc.shape, validate_args=False)

    def expand(self, batch_shape: Any, _instance: Any = None) -> "ScaleMixture":
        """The same mixture with a larger batch shape."""
        return ScaleMixture(self.loc.expand(batch_shape), self.sigma1, self.sigma2, self.pi)

    @property
    def mean(self) -> Tensor:
        """``loc``."""
        return self.loc

    @property
    def variance(self) -> Tensor:
        """The components' variances, weighted."""
        return torch.full_like(self.loc, self.pi * self.sigma1**2 + (1 - self.pi) * self.sigma2**2)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        """Draws, which are not reparameterised."""
        loc = self.loc.expand(self._extended_shape(sample_shape))
        scale = torch.where(torch.rand_like(loc) < self.pi, self.sigma1, self.sigma2)
        return loc + scale * torch.randn_like(loc)

    def log_prob(self, value: Tensor) -> Tensor:
        """The log-density."""
        squared = (value - self.loc).square()
        terms = [
            math.log(weight / (sigma * math.sqrt(2 * math.pi))) + squared * (-0.5 / sigma**2)
            for weight, sigma in [(self.pi, self.sigma1), (1 - self.pi, self.sigma2)]
            if weight > 0
        ]
        return torch.logaddexp(*terms) if len(terms) == 2 else terms[0]


@dataclass(frozen=True)
class ScaleMixturePrior:
    """VIL's prior on every weight of a layer. ``centred`` centres it on the trained weights."""

    sigma1: float = 0.1
    sigma2: float = 1.5
    pi: float = 0.5
    centred: bool = False

    def __post_init__(self) -> None:
        if min(self.sigma1, self.sigma2) <= 0 or not 0 <= self.pi <= 1:
            raise ValueError(f"{self} needs positive sigmas and pi between 0 and 1")

    def __call__(self, loc: Tensor) -> dist.TorchDistribution:
        return ScaleMixture(loc, self.sigma1, self.sigma2, self.pi)


@dataclass(frozen=True)
class NormalPrior:
    """PTG's prior: around zero (§3.1) or, if ``centred``, around the trained weights (App. E).

    ``scale`` may be a tensor, with a value for each input or each weight.
    """

    scale: float | Tensor = 1.0
    centred: bool = False

    def __post_init__(self) -> None:
        if (torch.as_tensor(self.scale) <= 0).any():
            raise ValueError(f"{self} needs a positive scale")

    def __call__(self, loc: Tensor) -> dist.TorchDistribution:
        return dist.Normal(loc, _like(loc, self.scale), validate_args=False)


@dataclass(frozen=True)
class FamilyPrior:
    """Any of Pyro's distributions over real numbers, as data that a run can store."""

    family: str
    parameters: dict[str, Tensor]

    @classmethod
    def of(cls, prior: Any, weight: Tensor) -> "FamilyPrior":
        """What a distribution, or a function from a centre to one, is for this weight."""
        if not isinstance(prior, torch.distributions.Distribution):
            prior = prior(weight if getattr(prior, "centred", False) else torch.zeros_like(weight))
        while isinstance(prior, torch.distributions.Independent):
            prior = prior.base_dist
        name = type(prior).__name__
        if not hasattr(dist, name) or prior.support is not constraints.real:
            raise ValueError(f"{name} is not one of Pyro's distributions over a real number")
        values = {n: getattr(prior, n).detach().cpu() for n in prior.arg_constraints}
        for value in values.values():
            value.expand(weight.shape)  # Raises if it does not fit.
        return cls(
            name, {n: v.unique()[0] if len(v.unique()) == 1 else v for n, v in values.items()}
        )

    def __call__(self, loc: Tensor) -> dist.TorchDistribution:
        return getattr(dist, self.family)(**{n: _like(loc, v) for n, v in self.parameters.items()})


def _like(loc: Tensor, value: float | Tensor) -> Tensor:
    return value.to(loc) if isinstance(value, Tensor) else loc.new_full((), value)


#: From the centre of a site's weights, which is zero unless it is ``centred``, to their prior.
Prior = Callable[[Tensor], dist.TorchDistribution]

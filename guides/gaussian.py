"""The value behind every guide: a Gaussian over weight sites, and the one way to draw from it."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

Weights = dict[str, Tensor]
Moments = dict[str, tuple[Tensor, Tensor]]


@dataclass(frozen=True, eq=False)
class Gaussian:
    """``w = loc + scale·ε + factor·u``, where ε is noise per weight and all sites share u.

    Each field maps site names to tensors. A site without a ``scale`` is a point, and one without
    a ``factor`` (of shape ``[*site, rank]``) is independent of the rest.

    >>> one = torch.ones(1)
    >>> q = Gaussian({"w": 0 * one}, {"w": 3 * one}, {"w": 4 * one[:, None]})
    >>> q.moments()["w"]
    (tensor([0.]), tensor([5.]))
    """

    loc: Weights
    scale: Weights = field(default_factory=dict)
    factor: Weights = field(default_factory=dict)

    @classmethod
    def of(cls, moments: Mapping[str, tuple[Tensor, Tensor]]) -> "Gaussian":
        """Independent weights, from each site's ``(loc, scale)``."""
        return cls({n: m[0] for n, m in moments.items()}, {n: m[1] for n, m in moments.items()})

    def moments(self) -> Moments:
        """Each weight's mean and standard deviation."""
        stds = self.scale | {
            name: (self.scale[name].square() + factor.square().sum(-1)).sqrt()
            for name, factor in self.factor.items()
        }
        return {n: (w, stds[n] if n in stds else torch.zeros_like(w)) for n, w in self.loc.items()}

    def map(self, function: Callable[[Weights], Weights]) -> "Gaussian":
        """The Gaussian whose three fields have been through ``function``."""
        return Gaussian(function(self.loc), function(self.scale), function(self.factor))

    def only(self, sites: Collection[str]) -> "Gaussian":
        """The marginal of these sites."""
        return self.map(lambda values: {name: x for name, x in values.items() if name in sites})

    def __or__(self, other: "Gaussian") -> "Gaussian":
        return Gaussian(self.loc | other.loc, self.scale | other.scale, self.factor | other.factor)

    def sample(self, within: Callable[[str], AbstractContextManager] = nullcontext) -> Weights:
        """A ``pyro.sample`` statement for each site, given one draw of u, ``within(site)``."""
        values = {}
        for name, loc in self._given_u(None).items():
            q = dist.Normal(loc, self.scale[name]) if name in self.scale else dist.Delta(loc)
            with within(name):
                values[name] = pyro.sample(name, q.to_event(loc.dim()))
        return values

    def draws(self, count: int, seed: int = 0, mirrored: bool = False) -> Iterator[Weights]:
        """Seeded draws, one at a time and the same on every device; 0 gives the mean alone.

        :param mirrored: every second draw reflects the one before it in the mean, which spares a
            linear model most of the noise in their average.
        """
        if not count:
            yield self.loc
        generator = torch.Generator().manual_seed(seed)
        draw: Weights = {}
        for index in range(count):
            if mirrored and index % 2:
                yield {name: 2 * loc - draw[name] for name, loc in self.loc.items()}
                continue
            centres = self._given_u(generator)
            draw = centres | {
                name: centres[name].addcmul(scale, _noise(scale.shape, scale, generator))
                for name, scale in sorted(self.scale.items())
            }
            yield draw

    def shared_entropy(self) -> Tensor:
        """H(w) − H(w | u), which the densities of :meth:`sample` leave out of the KL."""
        columns = [(f / self.scale[n][..., None]).flatten(0, -2) for n, f in self.factor.items()]
        gram = torch.stack([each.T @ each for each in columns]).sum(0)
        capacitance = gram + torch.eye(len(gram), device=gram.device)
        return torch.linalg.cholesky_ex(capacitance).L.diagonal().log().sum()

    def _given_u(self, generator: torch.Generator | None) -> Weights:
        if not self.factor:
            return self.loc
        first = next(iter(self.factor.values()))
        u = _noise(first.shape[-1:], first, generator)
        return self.loc | {name: self.loc[name] + f @ u for name, f in self.factor.items()}


def _noise(shape: torch.Size, like: Tensor, generator: torch.Generator | None) -> Tensor:
    device = like.device if generator is None else generator.device
    return torch.randn(shape, generator=generator, device=device).to(like)

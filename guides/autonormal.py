"""Reading Pyro's stock autoguides as Gaussians."""

from operator import attrgetter
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.infer.autoguide import AutoContinuous, AutoDelta, AutoGuide, AutoNormal
from torch import distributions

from .gaussian import Gaussian, Weights
from .mean_field import Guide


class AutoGuideAdapter(Guide):
    """Lets ``AutoNormal``, ``AutoDelta`` or a Gaussian ``AutoContinuous`` stand for a Guide::

        guide = AutoGuideAdapter(AutoLowRankMultivariateNormal(model, rank=8), images, labels)

    It sets the autoguide up at once by calling it on ``args``, outside any plate of draws (where
    it would learn one posterior per draw) and with a param store of its own (two autoguides of
    one model would share their parameters). Training updates the autoguide itself.
    """

    def __init__(self, autoguide: AutoGuide, *args: Any, name: str = "guide") -> None:
        super().__init__(name)
        self.autoguide = autoguide
        if autoguide.prototype_trace is None:
            with poutine.block(), pyro.get_param_store().scope():
                autoguide(*args)

    def gaussian(self) -> Gaussian:
        """The autoguide's posterior, split by site."""
        guide = self.autoguide
        shapes = {
            n: site["value"].shape for n, site in guide.prototype_trace.iter_stochastic_nodes()
        }

        def attributes(holder: Any) -> Weights:
            return {name: attrgetter(name)(holder) for name in shapes}

        def split(rows: torch.Tensor) -> Weights:
            parts = zip(shapes.items(), rows.split([shape.numel() for shape in shapes.values()]))
            return {name: part.reshape(shape + rows.shape[1:]) for (name, shape), part in parts}

        if isinstance(guide, AutoNormal):
            return Gaussian(attributes(guide.locs), attributes(guide.scales))
        if isinstance(guide, AutoDelta):
            return Gaussian(attributes(guide))
        q = guide.get_posterior() if isinstance(guide, AutoContinuous) else None
        if isinstance(q, distributions.LowRankMultivariateNormal):
            return Gaussian(split(q.loc), split(q.cov_diag.sqrt()), split(q.cov_factor))
        if isinstance(q, distributions.MultivariateNormal):  # Adds a millionth to the variance.
            return Gaussian(split(q.loc), split(1e-3 * q.scale_tril.diag()), split(q.scale_tril))
        if isinstance(q, distributions.Independent):
            return Gaussian(split(q.mean), split(q.stddev))
        raise TypeError(f"a {type(guide).__name__} is not a Gaussian over weights")


def gaussian_of(guide: Any, *args: Any) -> Gaussian:
    """Of a :class:`Guide`, an autoguide (set up on ``args``), or anything with ``moments``."""
    if isinstance(guide, AutoGuide):
        if guide.prototype_trace is None and not args:
            raise ValueError("this autoguide has no parameters yet: call it once, or train it")
        guide = AutoGuideAdapter(guide, *args)
    if isinstance(guide, Guide):
        return guide.registered()
    if not hasattr(guide, "moments"):
        raise TypeError(f"a {type(guide).__name__} is neither pyvil's Guide nor an autoguide")
    return Gaussian.of(guide.moments())

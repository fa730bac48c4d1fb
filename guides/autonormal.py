"""Support for Pyro's stock ``AutoNormal``."""

from operator import attrgetter
from typing import Any

import pyro
from pyro import poutine
from pyro.infer.autoguide import AutoNormal
from torch import Tensor, nn

from .mean_field import Moments, sample_sites


class AutoNormalAdapter(nn.Module):
    """Lets an ``AutoNormal`` stand wherever a :class:`MeanFieldGuide` can::

        guide = AutoNormalAdapter(AutoNormal(model), images, labels)

    It sets the autoguide up at once by calling it on ``args``, outside any plate of draws (where
    it would learn one posterior per draw) and with a param store of its own (two autoguides of
    one model would share their parameters). Training updates the autoguide itself.
    """

    def __init__(self, autoguide: AutoNormal, *args: Any, name: str = "guide") -> None:
        super().__init__()
        self.autoguide, self.name = autoguide, name
        if autoguide.prototype_trace is None:
            with poutine.block(), pyro.get_param_store().scope():
                autoguide(*args)

    def moments(self) -> Moments:
        if poutine.runtime.am_i_wrapped():
            pyro.module(self.name, self.autoguide)
        return autonormal_moments(self.autoguide)

    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        return sample_sites(self.moments())


def autonormal_moments(guide: AutoNormal) -> Moments:
    if guide.prototype_trace is None:
        raise ValueError("this AutoNormal has no parameters yet: call it once, or train it, first")
    return {
        name: (attrgetter(name)(guide.locs), attrgetter(name)(guide.scales))
        for name, _ in guide.prototype_trace.iter_stochastic_nodes()
    }

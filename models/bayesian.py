"""Turning the weights of any network into Pyro sample sites, and back."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import cast

import pyro.distributions as dist
import torch
from pyro.nn import PyroModule, PyroSample
from pyro.nn.module import to_pyro_module_
from torch import Tensor, nn

from .priors import NormalPrior, Prior

_LAYERS = (nn.Linear, nn.modules.conv._ConvNd, nn.MultiheadAttention)


@dataclass(frozen=True)
class SitePrior:
    """What a layer's ``PyroSample`` calls. It reads a buffer, so the prior follows ``.to()``."""

    prior: Prior
    attribute: str
    shape: torch.Size

    @property
    def buffer(self) -> str:
        return f"{self.attribute}_prior_loc"

    def __call__(self, layer: nn.Module) -> dist.TorchDistribution:
        loc = layer.get_buffer(self.buffer).expand(self.shape)
        return self.prior(loc).to_event(len(self.shape))


def weight_names(network: nn.Module, trainable_only: bool = False) -> list[str]:
    """The point weights and biases of every linear, convolution and attention layer."""
    return [
        name
        for path, layer in network.named_modules()
        if isinstance(layer, _LAYERS)
        for name, weight in layer.named_parameters(path, recurse=False)
        if weight.requires_grad or not trainable_only
    ]


def make_bayesian(
    network: nn.Module, prior: Prior | None = None, names: Iterable[str] | None = None
) -> dict[str, Tensor]:
    """Replace weights with sample sites, in place, and return the weights by site name.

    ``names`` defaults to every linear, convolution and attention weight; normalisation layers
    are left as they are. The default prior is N(0, 1). With a guide built from the result,
    this is MOPED (Krishnan et al., 2020)::

        weights = make_bayesian(resnet)
        guide = MeanFieldGuide.from_weights(weights, delta=0.1)
    """
    prior = prior or NormalPrior()
    to_pyro_module_(network, recurse=False)
    weights = {}
    for name in weight_names(network) if names is None else list(names):
        path, _, attribute = name.rpartition(".")
        layer = network.get_submodule(path)
        weight = weights[name] = layer.get_parameter(attribute).detach()
        if not isinstance(layer, PyroModule):
            # Only the layer is converted: a converted container renames its sites when sliced.
            to_pyro_module_(layer, recurse=False)
            layer._pyro_set_supermodule(path, network._pyro_context)  # type: ignore[operator]
        site = SitePrior(prior, attribute, weight.shape)
        layer.register_buffer(
            site.buffer, weight.clone() if prior.centred else weight.new_zeros(())
        )
        # Deleting it the PyroModule way would also drop a namesake from the global param store.
        nn.Module.__delattr__(layer, attribute)
        setattr(layer, attribute, PyroSample(site))
    return weights


def make_point(network: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Undo :func:`make_bayesian` for the named sites, which become parameters with these values."""
    sites = weight_sites(network)
    for name, value in weights.items():
        layer, site = sites[name]
        del layer._pyro_samples[site.attribute], layer._buffers[site.buffer]
        layer.register_parameter(site.attribute, nn.Parameter(value.detach().clone()))
        if not layer._pyro_samples and layer is not network:
            layer.__class__ = type(layer).__bases__[0]


def weight_sites(network: nn.Module) -> dict[str, tuple[PyroModule, SitePrior]]:
    """Each site that :func:`make_bayesian` made, with its layer and prior."""
    return {
        f"{layer._pyro_name}.{attribute}".lstrip("."): (layer, site)
        for layer in network.modules()
        if isinstance(layer, PyroModule)
        for attribute, site in cast(dict[str, object], layer._pyro_samples).items()
        if isinstance(site, SitePrior)
    }

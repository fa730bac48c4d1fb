"""Turning the weights of any network into Pyro sample sites, and back."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import pyro.distributions as dist
import torch
from pyro.nn import PyroModule, PyroSample
from pyro.nn.module import to_pyro_module_
from torch import Tensor, nn

from .priors import NormalPrior, Prior
from .sharing import twin

_LAYERS = (nn.Linear, nn.modules.conv._ConvNd, nn.MultiheadAttention)
_SITES = "site_priors"  # The attribute in which a layer lists its sites.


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
        return self.elementwise(layer.get_buffer(self.buffer)).to_event(len(self.shape))

    def elementwise(self, centre: Tensor) -> dist.TorchDistribution:
        return self.prior(centre.expand(self.shape)).expand(self.shape)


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
    this is MOPED (Krishnan et al., 2020).

    >>> list(make_bayesian(nn.Sequential(nn.Linear(4, 2), nn.LayerNorm(2))))
    ['0.weight', '0.bias']
    """
    prior = prior or NormalPrior()
    to_pyro_module_(network, recurse=False)
    weights = {}
    for name in weight_names(network) if names is None else list(names):
        path, _, attribute = name.rpartition(".")
        layer = network.get_submodule(path)
        weight = weights[name] = layer.get_parameter(attribute).detach()
        # Only the layer is converted: a converted container renames its sites when sliced.
        to_pyro_module_(layer, recurse=False)
        site = vars(layer).setdefault(_SITES, {})[attribute] = SitePrior(
            prior, attribute, weight.shape
        )
        centre = weight.clone() if getattr(prior, "centred", False) else weight.new_zeros(())
        layer.register_buffer(site.buffer, centre)
        # Deleting it the PyroModule way would also drop a namesake from the global param store.
        nn.Module.__delattr__(layer, attribute)
        setattr(layer, attribute, PyroSample(site))
    for path, layer in network.named_modules():
        if path and _SITES in vars(layer):
            # A PyroModule names the PyroModules added to it, so stand-ins play the containers.
            parent, (*containers, last) = twin(network), path.split(".")
            parent._modules.clear()
            for step in containers:
                parent.add_module(step, parent := PyroModule())
            parent.add_module(last, layer)
    return weights


def make_point(network: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Undo :func:`make_bayesian` for the named sites, which become parameters with these values."""
    sites = weight_sites(network)
    for name, value in weights.items():
        layer, site = sites[name]
        delattr(layer, site.attribute)
        del vars(layer)[_SITES][site.attribute], layer._buffers[site.buffer]
        layer.register_parameter(site.attribute, nn.Parameter(value.detach().clone()))
        if not vars(layer)[_SITES] and layer is not network:
            del vars(layer)[_SITES]
            layer.__class__ = type(layer).__bases__[0]


def with_weights(network: nn.Module, weights: Mapping[str, Tensor], path: str = "") -> Any:
    """Plain torch: ``network``, which lies at ``path``, with values for its sites. It is shared."""
    if not any(name.startswith(path) for name in weights):
        return network
    plain = twin(network)
    for name, child in network.named_children():
        plain._modules[name] = with_weights(child, weights, f"{path}{name}.")
    if sites := vars(plain).pop(_SITES, None):
        plain.__class__ = type(plain).__bases__[0]
        for name in sites:
            plain.register_parameter(name, nn.Parameter(weights[path + name], requires_grad=False))
    return plain


def weight_sites(network: nn.Module) -> dict[str, tuple[nn.Module, SitePrior]]:
    """Each site that :func:`make_bayesian` made, with its layer and prior."""
    return {
        f"{path}.{attribute}".lstrip("."): (layer, site)
        for path, layer in network.named_modules()
        for attribute, site in vars(layer).get(_SITES, {}).items()
    }

"""Variants of a network that share its tensors and leave it untouched, so threads can too."""

from collections.abc import Mapping
from typing import TypeVar

from torch import nn

_Module = TypeVar("_Module", bound=nn.Module)


def twin(module: _Module) -> _Module:
    """Another module with the same children and tensors, any of which it can swap for its own."""
    other = object.__new__(type(module))
    vars(other).update({n: v.copy() if isinstance(v, dict) else v for n, v in vars(module).items()})
    return other


def replaced(network: nn.Module, parts: Mapping[nn.Module, nn.Module]) -> nn.Module:
    """``network`` with other modules in place of some of its own."""
    if network in parts:
        return parts[network]
    children = {n: replaced(c, parts) for n, c in network._modules.items() if c is not None}
    if all(child is network._modules[name] for name, child in children.items()):
        return network
    result = twin(network)
    result._modules.update(children)
    return result

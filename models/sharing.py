"""Variants of a network that share its tensors and leave it untouched, so threads can too."""

from collections.abc import Mapping
from typing import Any, TypeVar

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


class StandIn(nn.Module):
    """Takes a module's place during one call. Its parent may still read that one's attributes."""

    original: nn.Module

    def __init__(self, original: nn.Module) -> None:
        super().__init__()
        self.original = original

    def __getattr__(self, name: str) -> Any:
        own = self._modules
        return own[name] if name in own else getattr(own["original"], name)

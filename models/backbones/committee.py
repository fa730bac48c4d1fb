"""Several backbones as one, whose features lie side by side."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..sharing import twin
from .backbone import Backbone
from .tuning import Tuning

_STAGES = re.compile(r"(.*?)((?::\d+)*)")
_WEIGHT = re.compile(r"(.*?body\.(\d+)\.)(body\..*)")


def seats(source: str) -> list[tuple[str, list[int]]]:
    """The backbones that ``A:9,B`` names, each with the earlier stages at which it is read too."""
    if Path(source, "config.json").is_file():
        return [(source, [])]
    found = (_STAGES.fullmatch(part.strip()) for part in source.split(","))
    return [(m[1], [int(stage) for stage in m[2].split(":")[1:]]) for m in found if m]


class Committee(Backbone):
    """Each network normalises the same pixels in its own way. Each depth of each is a member.

    :param spec: its ``networks`` are their specs, and ``members`` the width of each member.
    """

    body: nn.ModuleList

    def __init__(self, networks: Sequence[Backbone], spec: dict[str, Any]) -> None:
        own = {"kind": "committee", "networks": [network.spec for network in networks]}
        super().__init__(nn.ModuleList(networks), spec | own, (0.0,) * 3, (1.0,) * 3)

    @property
    def networks(self) -> list[Backbone]:
        return list(self.body)  # type: ignore[arg-type]

    def read(self, pixels: Tensor) -> list[Tensor]:
        return [features for network in self._in_precision() for features in network.read(pixels)]

    def trunk(self, pixels: Tensor) -> Tensor:
        """Those of the networks, flattened and side by side."""
        return torch.cat([each.trunk(pixels).flatten(1) for each in self._in_precision()], dim=1)

    def tail(self, activations: Tensor) -> Tensor:
        shapes = self.spec["adapters"]["trunk_shapes"]
        parts = zip(
            self._in_precision(), activations.split(list(map(math.prod, shapes)), 1), shapes
        )
        return torch.cat([each.tail(own.unflatten(1, shape)) for each, own, shape in parts], dim=1)

    @property
    def trained(self) -> list[nn.Module]:
        return [module for network in self.networks for module in network.trained]

    def tune(self, tuning: Tuning) -> None:
        self.tuning = tuning
        for network in self.networks:
            network.tune(tuning)

    @torch.no_grad()
    def add_adapters(self, probe: Tensor, rank: int, share: float) -> None:
        for network in self.networks:
            network.add_adapters(probe, rank, share)
        is_cut = all(network.is_cut for network in self.networks)
        shapes = [list(each.trunk(probe).shape[1:]) for each in self.networks if is_cut]
        own = {"adapters": {"trunk_shapes": shapes}, "is_cut": is_cut}
        self.spec = self.spec | own | {"networks": [network.spec for network in self.networks]}

    def train(self, mode: bool = True) -> Self:
        self.training = self.body.training = False
        for network in self.networks:
            network.train(mode)
        return self

    def in_tail(self, name: str) -> bool:
        _, index, own = name.split(".", 2)
        return self.networks[int(index)].in_tail(own)

    def can_enter_tail(self, pixels: Tensor) -> bool:
        return self.is_cut

    def require_gradients(self, pixels: Tensor) -> None:
        for network in self.networks:
            network.require_gradients(pixels)

    def stored_weights(self) -> dict[str, Tensor]:
        return {
            f"body.{index}.{name}": weight
            for index, network in enumerate(self.networks)
            for name, weight in network.stored_weights().items()
        }

    def load_stored_weights(self, weights: Mapping[str, Tensor]) -> None:
        for index, network in enumerate(self.networks):
            own = {n: w for n, w in weights.items() if n.startswith(f"body.{index}.")}
            network.load_stored_weights({n.split(".", 2)[2]: w for n, w in own.items()})

    def stored_name(self, name: str) -> str:
        return self._renamed(name, lambda network: network.stored_name)

    def live_name(self, name: str) -> str:
        return self._renamed(name, lambda network: network.live_name)

    def _build_adapters(self) -> None:
        """Each network has its own."""
        self._adapted = {}

    def _in_precision(self) -> list[Backbone]:
        networks = [twin(network) for network in self.networks]
        for network in networks:
            network.autocast = self.autocast
        return networks

    def _renamed(self, name: str, rule: Callable[[Backbone], Callable[[str], str]]) -> str:
        found = _WEIGHT.fullmatch(name)
        return found[1] + rule(self.networks[int(found[2])])(found[3]) if found else name


@torch.no_grad()
def convene(networks: Sequence[Backbone], probe: Tensor) -> Committee:
    """A committee of these, which learns its members' widths from a batch of pixels."""
    widths = [part.shape[1] for network in networks for part in network.eval().read(probe)]
    return Committee(networks, {"members": widths})

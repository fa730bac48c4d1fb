"""Low-rank adapters (Hu et al., 2022), whose projection is fixed (Zhang et al., 2023).

A layer's weight W acts as ``W + B·A``. Only B trains, so that is linear in what trains: a Gaussian
over B is one over the weights, and PTG's mean and variance across domains are exact.
"""

import re
import zlib
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from ..sharing import StandIn


class Adapter(nn.Linear):
    """``x ↦ B·A·x``. Its ``weight`` is B, which starts at zero, and ``down`` is A.

    A has the scale of the layer's own weight, so one prior and one rate suit every layer's B. It is
    seeded by the layer's name, so every run and every site of a federation has the same.
    """

    down: Tensor

    def __init__(self, layer: Any, name: str, rank: int) -> None:
        outputs, inputs = layer.weight.shape[:2]
        super().__init__(rank, outputs, bias=False, device="meta")
        self.weight = nn.Parameter(layer.weight.new_zeros(outputs, rank))
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        down = torch.randn(rank, inputs, generator=generator).to(layer.weight)
        self.register_buffer("down", down * layer.weight.detach().std())

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(nn.functional.linear(input, self.down))

    @torch.no_grad()
    def merge_into(self, layer: Any) -> None:
        """Make the layer do by itself what the two did together."""
        layer.weight += (self.weight @ self.down).view_as(layer.weight)


class Adapted(StandIn):
    """A layer and its adapter, for one call."""

    def __init__(self, layer: nn.Module, adapter: nn.Module) -> None:
        super().__init__(layer)
        self.adapter = adapter

    def forward(self, inputs: Tensor) -> Tensor:
        channels = 1 if isinstance(self.original, nn.Conv2d) else -1
        addition = self.adapter(inputs.movedim(channels, -1)).movedim(-1, channels)
        return self.original(inputs) + addition


def is_adapter(name: str) -> bool:
    """Whether this weight or site of a network with a ``backbone`` is an adapter's."""
    return re.match(r"backbone\.(body\.\d+\.)?adapters\.", name) is not None


def adaptable_layers(stages: Iterable[nn.Module], run: Callable[[], Any]) -> set[nn.Module]:
    """The linear layers and 1 × 1 convolutions in these stages that ``run()`` calls.

    Some networks read a layer's weight without calling it, and would pass its adapter by.
    """
    called: set[nn.Module] = set()
    with ExitStack() as hooks, torch.no_grad():
        for layer in (each for stage in stages for each in stage.modules() if _is_pointwise(each)):
            hooks.enter_context(layer.register_forward_hook(lambda layer, *_: called.add(layer)))
        run()
    return called


def _is_pointwise(layer: nn.Module) -> bool:
    if type(layer) is nn.Conv2d:
        shape = layer.kernel_size, layer.stride, layer.padding, layer.groups
        return shape == ((1, 1), (1, 1), (0, 0), 1)
    return isinstance(layer, nn.Linear)

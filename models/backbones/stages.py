"""A network as a chain of stages, and what takes a stage's place to cut that chain or read it."""

from typing import Any

import torch
from torch import Tensor, nn

from ..sharing import StandIn
from .pooling import pool_stage


def split_stages(network: nn.Module) -> tuple[list[nn.Module], list[nn.Module]]:
    """The modules before the last stage or block, and those from it on.

    The last stage is the last child with a real share of the weights, other than attention
    pooling. A child with nearly all of them, or with a list of blocks as a transformer's encoder
    has, is searched in turn.
    """

    def size(module: nn.Module) -> int:
        return sum(weight.numel() for weight in module.parameters())

    total, children = size(network), list(network.children())
    heavy = [
        index
        for index, child in enumerate(children)
        if size(child) > 0.02 * total and "AttentionPool" not in type(child).__name__
    ]
    if not heavy:
        return [], [network]
    before, (stage, *after) = children[: heavy[-1]], children[heavy[-1] :]
    is_list = any(isinstance(module, nn.ModuleList) for module in [stage, *stage.children()])
    if is_list or size(stage) > 0.85 * total:
        earlier, last = split_stages(stage)
        return before + earlier, last + after
    return before, [stage, *after]


class Skip(StandIn):
    """Passes its input on."""

    def forward(self, inputs: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return inputs


class ReachedError(Exception):
    """Ends a pass early, and carries the activations out."""


class Stop(StandIn):
    """Ends the pass with its input."""

    def forward(self, inputs: Tensor, *args: Any, **kwargs: Any) -> Any:
        raise ReachedError(inputs)


class Resume(StandIn):
    """Gives a stage these activations in place of its input."""

    def __init__(self, stage: nn.Module, activations: Tensor) -> None:
        super().__init__(stage)
        is_map = activations.dim() == 4 and activations.shape[2] == activations.shape[3]
        layout = torch.channels_last if is_map else torch.contiguous_format
        self.activations = activations.contiguous(memory_format=layout)

    def forward(self, inputs: Tensor, *args: Any, **kwargs: Any) -> Any:
        return self.original(self.activations, *args, **kwargs)


class PoolingTap(StandIn):
    """Keeps the mean of what came out of a stage."""

    def __init__(self, stage: nn.Module) -> None:
        super().__init__(stage)
        self.seen: list[Tensor] = []

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        output = self.original(*args, **kwargs)
        self.seen.append(pool_stage(output))
        return output

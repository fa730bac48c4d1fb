"""The exported graphs of several findings as one."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn


class PanelGraph(nn.Module):
    """It joins their outputs as :func:`joined_frames` joins their tables.

    :param is_shared: whether they have one backbone, which then runs once.
    """

    def __init__(self, graphs: Sequence[Any], is_shared: bool) -> None:
        super().__init__()
        self.graphs = nn.ModuleList(graphs)
        self.backbone = graphs[0].networks[0].backbone if is_shared else nn.Identity()
        for network in (each for graph in graphs if is_shared for each in graph.networks):
            network.backbone = _Done()

    def forward(self, inputs: Tensor) -> tuple[Tensor, ...]:
        features = self.backbone(inputs)
        each = [graph(features) for graph in self.graphs]
        probs, entropy, information = (torch.stack([own[n] for own in each], 1) for n in range(3))
        outputs = probs[..., 1], entropy.sum(1), information.sum(1)
        if not (guarded := [own[3:] for own in each if own[3:]]):
            return outputs
        # A finding that makes no promise is never ruled out.
        sets = torch.stack([own[3][:, 1] if own[3:] else own[1] >= -1 for own in each], 1)
        refer, novelty = (torch.stack([own[n].float() for own in guarded]).amax(0) for n in (1, 2))
        return *outputs, sets, refer > 0, novelty, guarded[0][3]


class _Done(nn.Identity):
    """In place of a backbone that has run already."""

    is_cut = False

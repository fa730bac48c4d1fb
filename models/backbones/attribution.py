"""Which places of an image push a backbone's features along a direction."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from .backbone import Backbone
from .committee import Committee

#: A transformer has at most this many tokens, such as its class token, that stand for no place.
_MOST_EXTRA_TOKENS = 8


class Attribution:
    """Gradient times activation, at the last layer that has a vector for each place.

    Where the features are the mean of those vectors, as for a CNN or a transformer's patches, that
    is an exact decomposition. What reaches the features through a class token is traced back
    through the last block in the same way, which is approximate. It adds hooks to the backbone.
    """

    def __init__(self, backbone: Backbone, probe: Tensor) -> None:
        self.backbone, self.pixels = backbone, nn.Identity()
        layers = _layers_with_places(backbone, probe)
        self.last, output = layers[-1] if layers else (self.pixels, probe)
        self.extra_tokens = _extra_tokens(output)
        last_block = set(backbone.last_stage.modules())
        norms = [m for m, _ in layers if m in last_block and "Norm" in type(m).__name__]
        self.earlier = norms[0] if self.extra_tokens and norms else None
        # The rest of the network then runs once for an image, however many directions there are.
        path = next((name for name, m in backbone.named_modules() if m is self.last), "")
        self.is_cut = backbone.in_tail(f"{path}.") and backbone.can_enter_tail(probe)

    def maps(self, pixels: Tensor, directions: Tensor) -> Tensor:
        """``[directions, rows, columns]`` for a batch of one image, up to a constant for each."""
        from captum.attr import LayerGradientXActivation

        with torch.no_grad():
            inputs = self.backbone.trunk(pixels) if self.is_cut else pixels / 255
        network = self.backbone.tail if self.is_cut else self.backbone
        outputs: list[Tensor] = []

        def along(inputs: Tensor) -> Tensor:
            return (network(self.pixels(inputs)) * directions).sum(1)

        def through_extra_tokens(inputs: Tensor) -> Tensor:
            along(inputs)
            return (outputs[-1] * gradient)[:, : self.extra_tokens].sum((1, 2))

        copies = inputs.expand(len(directions), *inputs.shape[1:]).clone().requires_grad_()
        with self.last.register_forward_hook(lambda *call: outputs.append(call[2])):
            gradient = LayerGradientXActivation(along, self.last, multiply_by_inputs=False)
            gradient = gradient.attribute(copies).detach()
            found = _by_place(gradient * outputs[-1].detach())
            if self.earlier is not None and gradient[:, : self.extra_tokens].any():
                traced = LayerGradientXActivation(through_extra_tokens, self.earlier)
                found += _by_place(traced.attribute(copies).detach())
        return _total([found, *self._of_earlier_stages(pixels, directions)])

    @torch.no_grad()
    def _of_earlier_stages(self, pixels: Tensor, directions: Tensor) -> list[Tensor]:
        """Their features are means over places, so these maps are exact."""
        if not self.backbone.tapped:
            return []
        seen: dict[nn.Module, Any] = {}
        stages = list(map(self.backbone.body.get_submodule, self.backbone.tapped))
        with ExitStack() as hooks:
            for stage in stages:
                hooks.enter_context(
                    stage.register_forward_hook(lambda m, _, y: seen.update({m: y}))
                )
            widths = [part.shape[1] for part in self.backbone.read(pixels)]
        maps = []
        for stage, along in zip(stages, directions.split(widths, 1)[1:]):
            hidden = seen[stage] if isinstance(seen[stage], Tensor) else seen[stage][0]
            if hidden.dim() == 4:  # As tokens.
                hidden = hidden.movedim(1, 3) if hidden.shape[2] == hidden.shape[3] else hidden
                hidden = hidden.flatten(1, 2)
            maps.append(_by_place(hidden * along[:, None]) / hidden.shape[1])
        return maps


def attribute(backbone: Backbone, probe: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
    """:meth:`Attribution.maps` for any backbone. A committee's is the sum of its networks'."""
    networks = backbone.networks if isinstance(backbone, Committee) else [backbone]
    each = [Attribution(network, probe) for network in networks]
    widths = [network(probe).shape[1] for network in networks]

    def maps(pixels: Tensor, directions: Tensor) -> Tensor:
        return _total([a.maps(pixels, own) for a, own in zip(each, directions.split(widths, 1))])

    return maps


def _total(maps: list[Tensor]) -> Tensor:
    """On the finest of their grids, where each keeps its sum."""
    size = max(each.shape[1:] for each in maps)
    spread = [nn.functional.interpolate(each[None], size, mode="bilinear")[0] for each in maps]
    spread = [x * each[0].numel() / size.numel() for x, each in zip(spread, maps)]
    lost = [(each.sum((1, 2)) - x.sum((1, 2))) / size.numel() for x, each in zip(spread, maps)]
    return torch.stack(spread).sum(0) + torch.stack(lost).sum(0)[:, None, None]


@torch.no_grad()
def _layers_with_places(backbone: Backbone, probe: Tensor) -> list[tuple[nn.Module, Tensor]]:
    """With their outputs, in the order in which they finish."""
    calls: list[tuple[nn.Module, Any, Any]] = []
    hooks = [
        module.register_forward_hook(lambda *call: calls.append(call))
        for module in backbone.body.modules()
        if module is not backbone.body and not isinstance(module, nn.AdaptiveAvgPool2d)
    ]
    backbone(probe)
    for hook in hooks:
        hook.remove()
    return [(module, output) for module, _, output in calls if _has_places(output)]


def _has_places(output: Any) -> bool:
    if not isinstance(output, Tensor) or output.dim() not in (3, 4) or len(output) != 1:
        return False
    is_square = output.dim() == 3 or output.shape[2] in (output.shape[1], output.shape[3])
    if not is_square or output.shape[-1] == 1 or _extra_tokens(output) > _MOST_EXTRA_TOKENS:
        return False
    return _by_place(output).shape[-1] > 1


def _extra_tokens(output: Tensor) -> int:
    return output.shape[1] - math.isqrt(output.shape[1]) ** 2 if output.dim() == 3 else 0


def _by_place(values: Tensor) -> Tensor:
    """The sum over channels of tokens, or of a map with its channels first or last."""
    if values.dim() == 4:
        return values.sum(1 if values.shape[2] == values.shape[3] else 3)
    side = math.isqrt(values.shape[1])
    return values[:, -(side**2) :].sum(2).unflatten(1, (side, side))

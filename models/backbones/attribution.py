"""Which places of an image push a backbone's features along a direction."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from .backbone import Backbone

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
        self.is_cut = backbone.in_last_stage(f"{path}.") and backbone.can_enter_last_stage(probe)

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
        return found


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

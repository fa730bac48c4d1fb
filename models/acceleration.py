"""Faster ways to run a backbone that does not train."""

import copy
import warnings
from collections.abc import Callable

import torch
from torch import Tensor, nn

from .backbones import Backbone


def for_inference(backbone: Backbone, int8: bool = False) -> Callable[[Tensor], Tensor]:
    """The backbone with BatchNorm folded into its convolutions, or with int8 linear layers."""
    if int8:
        quantized = _quantize(backbone)
        # One image at a time: activations are scaled per call, so a batch would share its scale.
        return lambda pixels: torch.cat([quantized(image) for image in pixels.split(1)])
    has_batchnorm = any(isinstance(module, nn.BatchNorm2d) for module in backbone.modules())
    if not has_batchnorm or backbone.spec["kind"] not in ("timm", "torchvision"):
        return backbone
    from torch.fx.experimental.optimization import fuse

    fast = copy.deepcopy(backbone).eval()
    fast.body = fuse(fast.body, inplace=True).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    return fast


def _quantize(backbone: Backbone) -> nn.Module:
    from torch.ao.quantization import per_channel_dynamic_qconfig, quantize_dynamic

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Its successor, torchao, is no faster without a compiler.
        return quantize_dynamic(backbone, {nn.Linear: per_channel_dynamic_qconfig})

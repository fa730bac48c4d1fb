"""A faster equivalent of a backbone that does not train."""

import copy

import torch
from torch import nn

from .backbones import Backbone


def for_inference(backbone: Backbone) -> Backbone:
    """A copy with BatchNorm folded into its convolutions, if there is any to fold."""
    has_batchnorm = any(isinstance(module, nn.BatchNorm2d) for module in backbone.modules())
    if not has_batchnorm or backbone.spec["kind"] not in ("timm", "torchvision"):
        return backbone
    from torch.fx.experimental.optimization import fuse

    fast = copy.deepcopy(backbone).eval()
    try:
        fast.body = fuse(fast.body, inplace=True)
    except Exception:  # Folding traces the network, and not every architecture allows that.
        return backbone
    fast.set_memory_format(torch.channels_last)
    return fast

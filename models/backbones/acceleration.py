"""Faster equivalents of a backbone that does not train."""

import copy

import torch
from torch import Tensor, nn

from ..sharing import twin
from .backbone import Backbone

#: A smaller network gains nothing from bf16.
_MANY_WEIGHTS = 5_000_000
_LEAST_COSINE = 0.999


def cpu_has_bf16() -> bool:
    """Whether this processor has bf16 instructions. Emulated, it is far slower than fp32."""
    return torch.cpu._is_avx512_bf16_supported()


@torch.no_grad()
def suits_bf16(backbone: Backbone, pixels: Tensor) -> bool:
    """Whether it is a large library model whose features of ``pixels`` hardly change in bf16."""
    size = sum(weight.numel() for weight in backbone.parameters())
    # A ResNet passes the test below, but its rare features move by much of their spread.
    if backbone.spec["kind"] == "module" or size < _MANY_WEIGHTS or _has_batchnorm(backbone):
        return False
    full, half = twin(backbone), twin(backbone)
    full.autocast, half.autocast = None, torch.bfloat16
    cosines = map(torch.cosine_similarity, full.read(pixels), half.read(pixels))
    return all(each.min() >= _LEAST_COSINE for each in cosines)


@torch.no_grad()
def for_inference(backbone: Backbone, probe: Tensor) -> Backbone:
    """A copy with BatchNorm folded into its convolutions, if it gives the same for ``probe``."""
    if not _has_batchnorm(backbone) or backbone.spec["kind"] not in ("timm", "torchvision"):
        return backbone
    # Pairs are found by watching a pass: torch.fx would patch nn.Module for every thread.
    fast, calls = copy.deepcopy(backbone).eval(), []
    fast.autocast = None
    hooks = [
        module.register_forward_hook(lambda *call: calls.append(call))
        for module in fast.modules()
        if type(module) in (nn.Conv2d, nn.BatchNorm2d)
    ]
    expected, paths = fast(probe), {module: path for path, module in fast.named_modules()}
    for hook in hooks:
        hook.remove()
    for (first, _, output), (second, inputs, _) in zip(calls, calls[1:]):  # noqa: RUF007
        if (type(first), type(second)) == (nn.Conv2d, nn.BatchNorm2d) and inputs[0] is output:
            fast.set_submodule(paths[first], nn.utils.fuse_conv_bn_eval(first, second))
            fast.set_submodule(paths[second], nn.Identity())
    fast.set_memory_format(torch.channels_last)
    is_same = torch.dist(fast(probe), expected) <= 1e-2 * expected.norm()
    fast.autocast = backbone.autocast
    return fast if is_same else backbone


def _has_batchnorm(backbone: Backbone) -> bool:
    return any(type(module) is nn.BatchNorm2d for module in backbone.modules())

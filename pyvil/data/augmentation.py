"""Augmentation of a whole batch at once, on its device, with separate draws for each image."""

import math
from functools import cache

import torch
from torch import Tensor, nn

_JITTER = 0.3
_GREY_SHARE = 0.1


def augment(pixels: Tensor, kind: str) -> Tensor:
    """``uint8`` images to floats in [0, 1].

    ``crop`` takes 70 to 100% of the area. ``standard`` is DomainBed's recipe: that crop, a flip,
    colour jitter of 0.3, and greyscale one time in ten.
    """
    images = _crop(pixels / 255, flip=kind == "standard")
    return _recolour(images) if kind == "standard" else images


def _uniform(images: Tensor, low: float, high: float) -> Tensor:
    return images.new_empty(len(images)).uniform_(low, high)


def _crop(images: Tensor, flip: bool) -> Tensor:
    area, aspect = _uniform(images, 0.7, 1), _uniform(images, -1, 1).mul(math.log(4 / 3)).exp()
    affine = images.new_zeros(len(images), 2, 3)
    for axis, extent in enumerate([area * aspect, area / aspect]):
        affine[:, axis, axis] = extent.sqrt().clamp(max=1)
        affine[:, axis, 2] = (1 - affine[:, axis, axis]) * _uniform(images, -1, 1)
    if flip:
        affine[:, 0, 0] *= torch.where(_uniform(images, 0, 1) < 0.5, -1, 1)
    grid = nn.functional.affine_grid(affine, list(images.shape), align_corners=False)
    return nn.functional.grid_sample(images, grid, padding_mode="border", align_corners=False)


def _recolour(images: Tensor) -> Tensor:
    """In YIQ space, brightness, contrast, saturation and hue are one affine map."""
    brightness, contrast, saturation = (
        _uniform(images, 1 - _JITTER, 1 + _JITTER) for _ in range(3)
    )
    saturation = saturation * (_uniform(images, 0, 1) >= _GREY_SHARE)
    hue = _uniform(images, -_JITTER, _JITTER) * 2 * math.pi
    change = images.new_zeros(len(images), 3, 3)
    change[:, 0, 0] = 1
    change[:, 1, 1] = change[:, 2, 2] = saturation * hue.cos()
    change[:, 2, 1] = saturation * hue.sin()
    change[:, 1, 2] = -change[:, 2, 1]
    to_yiq, to_rgb = _yiq(images.device)
    matrix = (brightness * contrast).view(-1, 1, 1) * (to_rgb @ change @ to_yiq)
    offset = brightness * (1 - contrast) * (images.mean((2, 3)) @ to_yiq[0])
    return (
        torch.baddbmm(offset.view(-1, 1, 1), matrix, images.flatten(2)).clamp_(0, 1).view_as(images)
    )


@cache
def _yiq(device: torch.device) -> tuple[Tensor, Tensor]:
    matrix = torch.tensor([[0.299, 0.587, 0.114], [0.596, -0.274, -0.322], [0.211, -0.523, 0.312]])
    return matrix.to(device), matrix.inverse().to(device)

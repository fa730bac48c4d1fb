"""Fixed, augmented views of images, which a frozen backbone's cache can hold."""

import hashlib
from functools import cached_property

import numpy as np
from PIL import Image, ImageEnhance, ImageFilter

from pyvil.data.examples import Example
from pyvil.data.index import Data

#: The least side of a crop, as a share of the image's; and the most blur, as a share of the side.
_ZOOM, _BLUR = 0.3, 1 / 56
_JITTER, _HUE = 0.4, 0.1


class View(Example):
    """An image as another site might have taken it: nearer, blurred, in other colours, flipped.

    The changes are seeded by the image's bytes, so a view is the same in every run.
    """

    def __init__(self, original: Example, number: int, size: int) -> None:
        self.original, self.number, self.size, self.path = original, number, size, original.path

    @cached_property
    def is_plain(self) -> bool:
        return True

    @cached_property
    def digest(self) -> str:
        recipe = (self.original.key, self.number, _ZOOM, _BLUR, _JITTER, _HUE)
        return hashlib.sha256(repr(recipe).encode()).hexdigest()[:32]

    def decoded(self) -> Image.Image:
        image, rng = self.original.content(), np.random.default_rng(int(self.digest, 16))
        side = rng.uniform(_ZOOM, 1)
        corner = (1 - side) * rng.beta(2, 2, size=2)  # Subjects tend to the middle.
        box = tuple(np.concatenate([corner, corner + side]) * np.tile(image.size, 2))
        image = image.resize((self.size, self.size), Image.Resampling.BICUBIC, box)
        if rng.random() < 0.5:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        for quality in (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color):
            image = quality(image).enhance(rng.uniform(1 - _JITTER, 1 + _JITTER))
        (hue, *others), turn = image.convert("HSV").split(), round(256 * rng.uniform(-_HUE, _HUE))
        hue = hue.point(lambda level: (level + turn) % 256)
        image = Image.merge("HSV", [hue, *others]).convert("RGB")
        return image.filter(ImageFilter.GaussianBlur(rng.uniform(0, _BLUR) * self.size))


def views_of(data: Data, number: int, size: int) -> Data:
    return data.with_examples([View(example, number, size) for example in data.examples])

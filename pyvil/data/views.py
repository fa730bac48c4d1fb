"""Fixed, augmented views of images, which a frozen backbone's cache can hold."""

import hashlib
import math
from functools import cached_property

import numpy as np
from PIL import Image, ImageEnhance, ImageFilter

from pyvil.data.examples import Example
from pyvil.data.indexing.index import Data

#: The side of a view, as a share of the image's; and the most blur, as a share of the side.
_ZOOM, _BLUR = (0.5, 1.4), 1 / 56
_JITTER, _HUE = 0.4, 0.1


class View(Example):
    """An image as another site might have taken it: nearer or further, blurred, in other colours.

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
        side = np.exp(rng.uniform(*np.log(_ZOOM)))
        corner = (1 - side) * rng.beta(8, 8, size=2)  # Subjects tend to the middle.
        # Mirrored at its edges, so that a view from further away has something to show there.
        inner, margin = 2 * self.size, math.ceil(2 * self.size * max(side - 1, 0))
        pixels = np.asarray(image.resize((inner, inner), Image.Resampling.BICUBIC))
        image = Image.fromarray(np.pad(pixels, [(margin,) * 2] * 2 + [(0, 0)], "symmetric"))
        box = tuple(np.concatenate([corner, corner + side]) * inner + margin)
        image = image.resize((self.size, self.size), Image.Resampling.BICUBIC, box)
        for quality in (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color):
            image = quality(image).enhance(rng.uniform(1 - _JITTER, 1 + _JITTER))
        (hue, *others), turn = image.convert("HSV").split(), round(256 * rng.uniform(-_HUE, _HUE))
        hue = hue.point(lambda level: (level + turn) % 256)
        image = Image.merge("HSV", [hue, *others]).convert("RGB")
        return image.filter(ImageFilter.GaussianBlur(rng.uniform(0, _BLUR) * self.size))


def views_of(data: Data, number: int, size: int) -> Data:
    return data.with_examples([View(example, number, size) for example in data.examples])

"""The one image loader: how stored values become the 8-bit RGB picture that a network sees."""

import os
from dataclasses import dataclass

import numpy as np
from PIL import Image

from pyvil.data.decoding.band_arrays import Bands, Raster, opaque_level
from pyvil.data.decoding.file_types import decode_file
from pyvil.data.decoding.pillow_files import (
    blamed_on,
    full_range,
    on_white,
    scale,
    to_srgb,
    turned,
)
from pyvil.errors import PyvilError


@dataclass(frozen=True)
class Rendering:
    """The choices that turn one image into a picture. :class:`Reading` fits them to data."""

    #: The values of a deep or float image that become black and white.
    intensity: tuple[float, float] | None = None
    #: One band for grey or three for RGB, counted from 1; or ``"rgba"``.
    bands: Bands = None
    #: Of a stack, counted from 1.
    frame: int | None = None
    #: Whether a DICOM file's own window comes before ``intensity``.
    windows: bool = True
    #: For a table of features, the names by which they are found.
    columns: tuple[str, ...] | None = None

    def read(self, path: str | os.PathLike[str]) -> Image.Image:
        """The picture in a file."""
        with blamed_on(path):
            return self.picture(self.decode(os.fspath(path)))

    def decode(self, path: str) -> Image.Image | Raster:
        """A file's finished picture, or the values of the chosen frame."""
        return decode_file(path, self.bands, self.frame)

    def picture(self, decoded: Image.Image | Raster) -> Image.Image:
        """Upright 8-bit RGB, with any transparency laid on white."""
        if isinstance(decoded, Image.Image):
            return decoded
        values, alpha = self._split(decoded)
        levels = values
        if self.windows and decoded.windowed is not None:
            levels = decoded.windowed
        elif levels.dtype != np.uint8:
            if not np.isfinite(levels).any():
                raise PyvilError("all its values are NaN, infinite or marked as missing")
            levels = scale(levels, *(self.intensity or decoded.span or full_range(levels)))
        levels = 255 - levels if decoded.is_inverted else levels
        if values.dtype.kind == "f":  # What is missing is black, inverted or not.
            levels = np.where(np.isnan(values), np.uint8(0), levels)
        image = Image.fromarray(levels if levels.shape[2] == 3 else levels[..., 0])
        # A profile describes the file's own colours, and not bands that were chosen or stretched.
        is_as_stored = values.dtype == np.uint8 or not self.intensity
        has_profile = is_as_stored and not isinstance(self.bands, tuple)
        image = to_srgb(image, decoded.profile if has_profile else None)
        if alpha is not None:
            image = on_white(image, Image.fromarray(scale(alpha, 0, opaque_level(alpha))))
        return turned(image, decoded.orientation)

    def deep_values(self, decoded: Image.Image | Raster) -> np.ndarray | None:
        """The values that ``intensity`` applies to, if there are any."""
        if isinstance(decoded, Image.Image) or (self.windows and decoded.windowed is not None):
            return None
        values, _ = self._split(decoded)
        return None if values.dtype == np.uint8 else values

    def _split(self, raster: Raster) -> tuple[np.ndarray, np.ndarray | None]:
        """One or three bands to show, and the transparency."""
        values, count = raster.values, raster.values.shape[2]
        is_grey = count - raster.has_alpha == 1
        if isinstance(self.bands, tuple) and not is_grey:
            if max(self.bands) > count:
                raise PyvilError(f"it has {count} bands, and --bands asks for {max(self.bands)}")
            return values[..., [band - 1 for band in self.bands]], None
        if raster.has_alpha or (self.bands == "rgba" and count in (2, 4)):
            return values[..., :-1], values[..., -1]
        if count not in (1, 3):
            advice = (
                f"choose one or three of 1 to {count}, as in --bands {'1,2,3' if count > 2 else 1}"
            )
            if count in (2, 4):
                advice += f", or pass --bands rgba if band {count} is transparency"
            raise PyvilError(f"it has {count} bands; {advice}")
        return values, None


#: For an image that belongs to no data set yet.
UNFITTED = Rendering()


def read_image(path: str | os.PathLike[str]) -> Image.Image:
    """An image file as upright 8-bit RGB, with any transparency laid on white.

    Deep values are scaled by the range of their type. To see a file as a model does, use the
    ``read`` method of that model's :class:`Reading`.
    """
    return UNFITTED.read(path)

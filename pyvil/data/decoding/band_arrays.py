"""Pixel values as an instrument stored them, and how to find a picture among an array's axes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from pyvil.data.decoding.pillow_files import check_size
from pyvil.errors import PyvilError

#: Band numbers from 1, or that the last band is transparency.
Bands = tuple[int, ...] | Literal["rgba"] | None


@dataclass(frozen=True)
class Raster:
    """One frame, before its values become 8-bit RGB."""

    #: ``[height, width, bands]``
    values: np.ndarray
    #: Whether the last band is transparency.
    has_alpha: bool = False
    #: Whether low values are shown white.
    is_inverted: bool = False
    #: As in EXIF.
    orientation: int = 1
    #: The values shown as black and white when no mapping is given, if not the type's range.
    span: tuple[float, float] | None = None
    #: The 8-bit levels under the file's own window.
    windowed: np.ndarray | None = None
    #: The ICC profile of its colours.
    profile: bytes | None = None


def from_array(array: np.ndarray, bands: Bands, frame: int | None) -> Raster:
    """An array that does not name its axes."""
    if array.dtype.kind not in "biuf":
        raise PyvilError(f"it holds {array.dtype} values, which are not real numbers")
    values = take_frame(array.shape, guess_axes(array.shape), lambda: array, bands, frame)
    return Raster(values, has_alpha=values.shape[2] == 4 and looks_like_alpha(values[..., 3]))


def guess_axes(shape: Sequence[int]) -> str:
    """In tifffile's letters: Y and X are the picture, S its bands, Z frames and Q either."""
    if len(shape) == 2:
        return "YX"
    if len(shape) == 4:
        return "Z" + guess_axes(shape[1:]).replace("Q", "S")
    if len(shape) != 3:
        raise PyvilError(f"an array of shape {tuple(shape)} is not an image")
    first, middle, last = shape
    if last in (1, 3, 4) or first in (1, 3, 4):
        return "YXS" if last in (1, 3, 4) else "SYX"
    return "QYX" if middle == last or (first != middle and first <= last) else "YXQ"


def take_frame(
    shape: Sequence[int], axes: str, load: Callable[[], np.ndarray], bands: Bands, frame: int | None
) -> np.ndarray:
    """``[height, width, bands]``. ``load`` is called only once the shape is found acceptable."""
    may_be_bands = len(axes) == 3 and bool(set(axes) & set("QI"))
    band_axes = "SCQI" if may_be_bands and bands and not frame else "SC"
    picture = [axes.index("Y"), axes.index("X")]
    inner = [index for index, axis in enumerate(axes) if axis in band_axes]
    outer = [index for index in range(len(axes)) if index not in picture + inner]
    height, width = (shape[index] for index in picture)
    frames, depth = (math.prod(shape[index] for index in part) for part in (outer, inner))
    check_size(width, height, frames, depth)
    position = frame_position(frames, frame, may_be_bands)
    stack = load().reshape(shape).transpose(outer + picture + inner)
    chosen = stack[np.unravel_index(position, stack.shape[: len(outer)])]
    values = np.array(chosen).reshape(height, width, depth)
    return values * np.uint8(255) if values.dtype == bool else values


def frame_position(frames: int, frame: int | None, may_be_bands: bool = False) -> int:
    """Where the chosen frame is, from 0. A single picture needs no choice and ignores one."""
    if frames == 1:
        return 0
    if frame is None:
        raise PyvilError(
            f"it is a stack of {frames} frames; choose one with --frame, from 1 to {frames}"
            + (", or pass --bands if they are bands" if may_be_bands else "")
        )
    if frame > frames:
        raise PyvilError(f"it has {frames} frames, and --frame is {frame}")
    return frame - 1


def opaque_level(alpha: np.ndarray) -> int:
    """The value of a band of transparency that hides the background."""
    return 1 if alpha.dtype.kind == "f" else np.iinfo(alpha.dtype).max


def looks_like_alpha(band: np.ndarray) -> bool:
    """Writers mark any fourth band as transparency. A real one is mostly opaque or clear."""
    is_opaque = band == opaque_level(band)
    return bool(is_opaque.any() and (is_opaque | (band == 0)).mean() > 0.5)

"""Pillow images as a viewer would show them, in sRGB, and the limits on any image."""

import io
import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from pyvil.errors import PyvilError

MAX_PIXELS = 200_000_000
MAX_VALUES = 4 * MAX_PIXELS
NEEDS_CODECS = "its encoding needs pyvil's [codecs] extra, as in pip install '.[codecs]'"
#: Its first bytes. AVIF, which Pillow reads, may begin alike.
HEIC = rb".{4}ftyp(hei[cxms]|hev[cx]|m[is]f1(?!.{0,40}avi[fs]))"

_TURNS = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}


class UnreadableImage(PyvilError):
    """An image that gives no picture, and the ``reason``."""

    def __init__(self, path: object, reason: str) -> None:
        super().__init__(f"cannot read {path}: {reason}")
        self.reason = reason


@contextmanager
def blamed_on(path: str | os.PathLike[str]) -> Iterator[None]:
    """Turn whatever goes wrong into an :class:`UnreadableImage` that names the file."""
    try:
        yield
    except UnreadableImage:
        raise
    except UnidentifiedImageError as error:
        empty = Path(path).stat().st_size == 0
        reason = "the file is empty" if empty else "not an image in a format that pyvil reads"
        raise UnreadableImage(path, reason) from error
    except Exception as error:  # A decoder may raise anything on a damaged file.
        reason = getattr(error, "strerror", None) or " ".join(str(error).split()) or repr(error)
        raise UnreadableImage(path, reason) from error


@contextmanager
def open_picture(path: str) -> Iterator[Image.Image]:
    """A file opened by Pillow, and not yet decoded."""
    # Given a path, Pillow maps the file into memory, which scrambles a rotated greyscale TIFF.
    with _our_size_limit(), Path(path).open("rb") as file, _open(file) as image:
        check_size(image.width, image.height)
        yield image


def _open(file: BinaryIO) -> Image.Image:
    is_heic = re.match(HEIC, file.read(64), re.DOTALL)
    file.seek(0)
    if not is_heic:
        return Image.open(file)
    try:
        from pillow_heif import HeifImageFile  # Not registered with Pillow, which is the user's.

        return HeifImageFile(file)
    except ImportError as error:
        raise PyvilError(f"it is HEIC: convert it to JPEG, since {NEEDS_CODECS}") from error
    except SyntaxError as error:
        raise PyvilError(f"it is HEIC, and damaged ({error}). Convert it to JPEG anew") from error


def check_size(width: int, height: int, frames: int = 1, bands: int = 1) -> None:
    """Refuse, from its header, an image that is too large to decode."""
    size = f"{width} x {height} pixels" + (f" x {frames} frames" if frames > 1 else "")
    if not width * height * frames * bands:
        raise PyvilError("it has no pixels")
    if width * height * frames > MAX_PIXELS:
        raise PyvilError(
            f"{size} is over the limit of {MAX_PIXELS // 10**6} megapixels; scale it down. "
            "If it is a whole slide, cut it into tiles, which --bags reads as one case"
        )
    if width * height * frames * bands > MAX_VALUES:
        raise PyvilError(
            f"{size} x {bands} bands is over the limit of {MAX_VALUES // 10**6} million values; "
            "scale it down, or drop some bands"
        )


def is_deep(image: Image.Image) -> bool:
    """Whether it has more than 8 bits."""
    return image.mode.startswith("I") or image.mode == "F"


def orientation_of(image: Image.Image) -> int:
    """The EXIF orientation that is still to be applied."""
    image.load()  # A TIFF turns itself as it loads, and then has no orientation.
    return image.getexif().get(ExifTags.Base.Orientation, 1)


def turned(image: Image.Image, orientation: int) -> Image.Image:
    """Upright, given its EXIF orientation."""
    # Not ImageOps.exif_transpose, which also rewrites the EXIF, and fails on a mistyped tag.
    turn = _TURNS.get(orientation)
    return image.transpose(Image.Transpose[turn]) if turn else image


def on_white(image: Image.Image, alpha: Image.Image) -> Image.Image:
    """An RGB image with its transparency filled in."""
    return Image.composite(image, Image.new("RGB", image.size, "white"), alpha)


def scale(values: np.ndarray, low: float, high: float) -> np.ndarray:
    """8-bit levels, with ``low`` and NaN black and ``high`` white."""
    levels = values.astype(np.result_type(values.dtype, np.float32))
    with np.errstate(over="ignore"):
        levels = (levels - low) * (255 / ((high - low) or 1))
    return np.rint(np.nan_to_num(levels.clip(0, 255))).astype(np.uint8)


def full_range(values: np.ndarray, top: float | None = None) -> tuple[float, float]:
    """0 to 1 for floats and to 65,535 for integers, or the values' own range if they leave it."""
    top = top or (1.0 if values.dtype.kind == "f" else 65535.0)
    finite = values[np.isfinite(values)].astype(np.result_type(values.dtype, np.float32))
    low, high = finite.min(), finite.max()
    return (low, high) if low < 0 or high > top else (0.0, top)


def as_viewed(image: Image.Image) -> Image.Image:
    """Upright 8-bit sRGB, with any transparency laid on white."""
    profile = image.info.get("icc_profile")
    image = turned(image, orientation_of(image))
    if is_deep(image):
        image = _to_8_bits(image)
    alpha = None
    if image.has_transparency_data:
        image = image.convert("RGBA")
        alpha = image.getchannel("A")
    image = to_srgb(image if image.mode in ("CMYK", "L") else image.convert("RGB"), profile)
    return image if alpha is None else on_white(image, alpha)


def to_pixels(image: Image.Image, size: int) -> np.ndarray:
    """The whole picture, never a crop, as ``uint8 [3, size, size]``."""
    return np.asarray(image.resize((size, size), Image.Resampling.BICUBIC)).transpose(2, 0, 1)


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips deep greyscale to white instead of scaling it."""
    values = np.asarray(image)
    levels = np.nan_to_num(values.astype(np.float32), posinf=0, neginf=0)
    grey = scale(levels, *full_range(levels, 1.0 if image.mode == "F" else 65535.0))
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    """RGB, converted from the ICC profile if there is one."""
    if profile:
        try:
            source, srgb = io.BytesIO(profile), ImageCms.createProfile("sRGB")
            return ImageCms.profileToProfile(image, source, srgb, outputMode="RGB") or image
        except ImageCms.PyCMSError:
            pass  # Viewers too ignore a profile that is broken or does not fit the pixels.
    return image.convert("RGB")


_readers_lock = threading.Lock()
_readers: list[int | None] = []


@contextmanager
def _our_size_limit() -> Iterator[None]:
    """Lift Pillow's global limit, which is below ours, for as long as any thread is reading."""
    with _readers_lock:
        _readers.append(_readers[0] if _readers else Image.MAX_IMAGE_PIXELS)
        Image.MAX_IMAGE_PIXELS = None
    try:
        yield
    finally:
        with _readers_lock:
            limit = _readers.pop()
            if not _readers:
                Image.MAX_IMAGE_PIXELS = limit

"""The one image loader: the picture a viewer would show, in sRGB."""

import io
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from pyvil.errors import PyvilError

MAX_PIXELS = 200_000_000

_READABLE = ".avif .bmp .gif .jfif .jp2 .jpe .jpeg .jpg .pbm .pgm .png .ppm .tif .tiff .webp"
# Counted as images so that they are reported as unreadable, not passed over in silence.
_UNSUPPORTED = ".cr2 .dcm .dng .heic .heif .jxl .nef .svs"
SUFFIXES = frozenset(f"{_READABLE} {_UNSUPPORTED}".split())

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
    def __init__(self, path: object, reason: str) -> None:
        super().__init__(f"cannot read {path}: {reason}")
        self.reason = reason


def read_image(path: str | Path) -> Image.Image:
    """An image file as upright 8-bit RGB, with any transparency laid on white."""
    try:
        # Given a path, Pillow maps the file into memory, which scrambles a rotated greyscale TIFF.
        with _our_size_limit(), Path(path).open("rb") as file, Image.open(file) as image:
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(
                    f"{image.width} x {image.height} pixels is over the limit of "
                    f"{MAX_PIXELS // 10**6} megapixels; scale it down"
                )
            return as_viewed(image)
    except UnidentifiedImageError as error:
        empty = Path(path).stat().st_size == 0
        reason = "the file is empty" if empty else "not an image in a format that Pillow reads"
        raise UnreadableImage(path, reason) from error
    except Exception as error:  # A decoder may raise anything on a damaged file.
        raise UnreadableImage(path, getattr(error, "strerror", None) or str(error)) from error


def as_viewed(image: Image.Image) -> Image.Image:
    profile = image.info.get("icc_profile")
    image.load()  # A TIFF turns itself as it loads, and then has no orientation.
    # Not ImageOps.exif_transpose, which also rewrites the EXIF, and fails on a mistyped tag.
    if turn := _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1)):
        image = image.transpose(Image.Transpose[turn])
    if image.mode.startswith("I") or image.mode == "F":
        image = _to_8_bits(image)
    alpha = None
    if image.has_transparency_data:
        image = image.convert("RGBA")
        alpha = image.getchannel("A")
    image = _to_srgb(image if image.mode in ("CMYK", "L") else image.convert("RGB"), profile)
    if alpha is None:
        return image
    return Image.composite(image, Image.new("RGB", image.size, "white"), alpha)


def to_pixels(image: Image.Image, size: int) -> np.ndarray:
    """The whole picture, never a crop, as ``uint8 [3, size, size]``."""
    return np.asarray(image.resize((size, size), Image.Resampling.BICUBIC)).transpose(2, 0, 1)


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips deep greyscale to white instead of scaling it."""
    values = np.asarray(image)
    levels = np.nan_to_num(values.astype(np.float32), posinf=0, neginf=0)
    low, high = 0.0, 1.0 if image.mode == "F" else 65535.0
    if levels.min() < low or levels.max() > high:
        low, high = levels.min(), levels.max()
    grey = np.rint((levels - low) * (255 / ((high - low) or 1))).astype(np.uint8)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def _to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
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

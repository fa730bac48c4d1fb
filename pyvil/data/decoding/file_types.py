"""Which files are images, and which library opens each."""

import os
import re
from pathlib import Path

import numpy as np
from PIL import Image

from pyvil.data.decoding.band_arrays import Bands, Raster, from_array, looks_like_alpha
from pyvil.data.decoding.dicom_files import read_dicom
from pyvil.data.decoding.pillow_files import (
    HEIC,
    NEEDS_CODECS,
    as_viewed,
    is_deep,
    open_picture,
    orientation_of,
)
from pyvil.data.decoding.tiff_files import read_tiff, suits_pillow
from pyvil.errors import PyvilError

_PICTURES = (
    ".avif .bmp .gif .heic .heif .hif .jfif .jp2 .jpe .jpeg .jpg .pbm .pgm .png .ppm .svs .tif "
    ".tiff .webp"
)
_DICOM = (".dcm", ".dicom", ".ima")
_CAMERA_RAW = (".cr2", ".dng", ".nef")
# Counted as images so that they are reported as unreadable, not passed over in silence.
_UNSUPPORTED = (*_CAMERA_RAW, ".jxl")
SUFFIXES = frozenset([*_PICTURES.split(), ".npy", *_DICOM, *_UNSUPPORTED])

_SIGNATURES = {
    "dicom": rb".{128}DICM",  # First, since what comes before may be a TIFF header.
    "tiff": rb"II[*+]\0|MM\0[*+]",
    "heic": HEIC,
    "npy": rb"\x93NUMPY",
    "deep colour png": rb"\x89PNG.{20}\x10[\x02\x04\x06]",  # Pillow keeps 8 of its 16 bits.
    "deep grey png": rb"\x89PNG.{20}\x10",
    "8-bit": rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|RIFF.{4}WEBP|BM.{4}\0{4}",
}


def suffix_of(path: str) -> str:
    """In lower case. The last part of a name such as ``1.2.840.17`` is none."""
    suffix = os.path.splitext(path)[1].lower()  # noqa: PTH122 (Path is slow for every file)
    return suffix if suffix[1:2].isalpha() else ""


def format_of(path: str) -> str:
    """The name of the signature that its first bytes match, or ``""``."""
    try:
        with Path(path).open("rb") as file:
            start = file.read(132)
    except OSError:
        return ""
    known = (name for name, mark in _SIGNATURES.items() if re.match(mark, start, re.DOTALL))
    return next(known, "dicom" if start and suffix_of(path) in _DICOM else "")


def is_image(path: str) -> bool:
    """By the extension, or by the first bytes of a file without one."""
    suffix = suffix_of(path)
    return suffix in SUFFIXES if suffix else Path(path).is_file() and bool(format_of(path))


def is_dicom(path: str) -> bool:
    """Files with another format's extension are not opened."""
    return suffix_of(path) in ("", *_DICOM) and format_of(path) == "dicom"


def is_plain(path: str) -> bool:
    """Whether the header shows one 8-bit picture that needs no choice or mapping."""
    kind = format_of(path)
    if kind in ("dicom", "npy", "deep colour png") or suffix_of(path) in _CAMERA_RAW:
        return False
    if kind == "8-bit":
        return True
    try:
        if kind == "tiff" and not suits_pillow(path):
            return False
        with open_picture(path) as image:
            return not is_deep(image) and not _may_hide_a_band(image)
    except Exception:  # A damaged file is named when it is decoded.
        return False


def decode_file(path: str, bands: Bands, frame: int | None) -> Image.Image | Raster:
    """The finished picture of a plain file, and the stored values of any other."""
    kind = format_of(path)
    if suffix_of(path) in _CAMERA_RAW:
        raise PyvilError("it is a camera raw file; develop it to TIFF or JPEG first")
    if kind == "dicom":
        return read_dicom(path, frame)
    if kind == "npy":
        return from_array(np.load(path, mmap_mode="r", allow_pickle=False), bands, frame)
    if kind == "tiff" and not suits_pillow(path):
        return read_tiff(path, bands, frame)
    with open_picture(path) as image:
        return (
            _read_deep_colours(path, image)
            if kind == "deep colour png"
            else from_pillow(image, bands)
        )


def from_pillow(image: Image.Image, bands: Bands) -> Image.Image | Raster:
    """The finished picture, unless its values must be mapped or its bands chosen."""
    if is_deep(image):
        orientation, values = orientation_of(image), np.atleast_3d(np.asarray(image))
        if "transparency" not in image.info:
            return Raster(values, orientation=orientation)
        alpha = (values != image.info["transparency"]) * np.uint16(65535)
        return Raster(np.dstack([values, alpha]), has_alpha=True, orientation=orientation)
    is_chosen = isinstance(bands, tuple)
    if image.mode in ("RGBA", "LA") and (is_chosen or _may_hide_a_band(image)):
        orientation, values = orientation_of(image), np.asarray(image)
        has_alpha = looks_like_alpha(values[..., -1])
        if is_chosen or not has_alpha:
            return Raster(values, has_alpha, orientation=orientation)
    viewed = as_viewed(image)
    return Raster(np.asarray(viewed)) if is_chosen and image.mode not in ("1", "L") else viewed


def _may_hide_a_band(image: Image.Image) -> bool:
    return image.format == "TIFF" and image.mode in ("RGBA", "LA")


def _read_deep_colours(path: str, image: Image.Image) -> Raster:
    try:
        from imagecodecs import png_decode
    except ImportError as error:
        raise PyvilError(f"{NEEDS_CODECS} (16-bit colour PNG)") from error
    orientation = orientation_of(image)
    values = png_decode(Path(path).read_bytes())
    return Raster(values, has_alpha=values.shape[2] != 3, orientation=orientation)

"""TIFF files: planar, tiled, deep, with many bands or many frames."""

import logging
import re
from typing import Any

import numpy as np

from pyvil.data.decoding.band_arrays import Bands, Raster, looks_like_alpha, take_frame
from pyvil.data.decoding.pillow_files import NEEDS_CODECS, check_size
from pyvil.errors import PyvilError

# None, the fax codes, LZW, JPEG, Deflate and PackBits.
_PILLOW_COMPRESSIONS = {1, 2, 3, 4, 5, 6, 7, 8, 32773, 32946}
# Photometric interpretations, with their numbers of samples.
_PILLOW_COLOURS = {
    "MINISWHITE": 1,
    "MINISBLACK": 1,
    "PALETTE": 1,
    "RGB": 3,
    "YCBCR": 3,
    "CIELAB": 3,
    "SEPARATED": 4,
}
_MOST_BANDS_IN_A_ROW, _UNASSOCIATED_ALPHA = 16, 2

# tifffile logs a line for each no-data value that it cannot parse. _is_no_data reads the tag.
logging.getLogger("tifffile").addFilter(lambda record: "GDAL_NODATA" not in record.getMessage())


def suits_pillow(path: str) -> bool:
    """Whether this is one picture that Pillow reads in full, and with no further codec."""
    with _open(path) as tiff:
        stack = _stack(tiff)
        page = stack[0].keyframe
        if len(stack) > 1 or stack[0].size != page.size or page.imagedepth > 1:
            return False
        if page.offset != tiff.pages.first.offset or page.compression not in _PILLOW_COMPRESSIONS:
            return False
        if tiff.is_bigtiff and tiff.byteorder == ">":
            return False
        colours, samples = _name(page.photometric), page.samplesperpixel
        if page.dtype in (np.uint8, np.bool_):
            has_alpha = page.extrasamples == (_UNASSOCIATED_ALPHA,)
            is_planar = samples > 1 and page.planarconfig == 2 and colours in ("RGB", "MINISBLACK")
            return _PILLOW_COLOURS.get(colours) == samples - has_alpha and not is_planar
        is_grey = (colours, samples, tiff.byteorder) == ("MINISBLACK", 1, "<")
        return is_grey and page.dtype == np.uint16 and "GDAL_NODATA" not in page.tags


def read_tiff(path: str, bands: Bands, frame: int | None) -> Raster:
    """The full-size picture of a TIFF file."""
    with _open(path) as tiff:
        stack = _stack(tiff)
        page, shape, axes = stack[0].keyframe, stack[0].shape, stack[0].axes
        colours = _name(page.photometric)
        is_jpeg = colours == "YCBCR" and "JPEG" in _name(page.compression)
        if not (is_jpeg or colours in ("MINISWHITE", "MINISBLACK", "PALETTE", "RGB")):
            raise PyvilError(f"its colours are stored as {colours}; convert it to RGB")
        if page.dtype is None or page.dtype.kind not in "biuf":
            raise PyvilError("its values are not real numbers")
        if axes == "QYX" and shape[2] <= _MOST_BANDS_IN_A_ROW < shape[1] and shape[0] > shape[2]:
            axes = "YXQ"  # tifffile stores a bare [height, width, bands] array as a page per row.
        if len(stack) > 1:
            shape, axes = (len(stack), *shape), f"I{axes}"
        values = take_frame(shape, axes, lambda: _decode(stack), bands, frame)
        if colours == "PALETTE":
            values = (page.colormap.T[values[..., 0]] >> 8).astype(np.uint8)
        elif "GDAL_NODATA" in page.tags and values.dtype != np.uint8:
            values = np.where(_is_no_data(values, page.tags["GDAL_NODATA"].value), np.nan, values)
        has_alpha = values.shape[2] in (2, 4) and any(page.extrasamples)
        return Raster(
            values,
            has_alpha=has_alpha and looks_like_alpha(values[..., -1]),
            is_inverted=colours == "MINISWHITE",
            orientation=int(page.tags.valueof("Orientation", 1)),
            profile=page.tags.valueof("InterColorProfile"),
        )


def _open(path: str) -> Any:
    import tifffile

    # tifffile follows a file's references to its siblings, and gives the first one's picture.
    with tifffile.TiffFile(path) as tiff:
        names = set(re.findall(r"""FileName=["']([^"']*)""", tiff.ome_metadata or ""))
    kinds: Any = {"is_ome": False, "is_mmstack": False} if len(names) > 1 else {}
    return tifffile.TiffFile(path, **kinds)


def _stack(tiff: Any) -> list[Any]:
    """The largest series and all of its shape. Others are thumbnails, labels and masks."""
    pictures = [series for series in tiff.series if not series.keyframe.is_mask]
    if not pictures:
        raise PyvilError("it is a TIFF file with no picture in it, or one that was cut short")
    pictures.sort(key=lambda series: -series.keyframe.imagewidth * series.keyframe.imagelength)
    if (page := pictures[0].keyframe).is_tiled:  # A decoder makes room for a whole tile.
        try:
            check_size(page.tilewidth, page.tilelength, page.tiledepth, page.samplesperpixel)
        except PyvilError as error:
            raise PyvilError(f"its tile of {error}") from None
    return [series for series in pictures if series.shape == pictures[0].shape]


def _is_no_data(values: np.ndarray, text: str) -> np.ndarray:
    """tifffile's ``page.nodata`` is 0 for many usual values, such as -9999.0 and 3.4e38."""
    try:
        marker = float(text.replace(",", "."))
    except ValueError:
        raise PyvilError(f"its no-data value, '{text}', is no number") from None
    if values.dtype.kind != "f":
        return values == marker
    # The tag is text, and often has fewer digits than the value.
    return np.isclose(values.astype(np.float64), marker, rtol=1e-6, atol=0)


def _decode(stack: list[Any]) -> np.ndarray:
    try:
        return np.stack([series.asarray(maxworkers=1) for series in stack])
    except (ImportError, ValueError, NotImplementedError) as error:
        if "imagecodecs" in str(error) or isinstance(error, ImportError):
            raise PyvilError(NEEDS_CODECS) from error
        raise


def _name(code: Any) -> str:
    return getattr(code, "name", str(code))

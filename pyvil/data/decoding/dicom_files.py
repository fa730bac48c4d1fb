"""DICOM files, as a viewer shows them."""

from typing import Any

import numpy as np

from pyvil.data.decoding.band_arrays import Raster, frame_position
from pyvil.data.decoding.pillow_files import NEEDS_CODECS, check_size, scale
from pyvil.errors import PyvilError
from pyvil.files import fingerprint

_PIXELS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")


def read_dicom(path: str, frame: int | None) -> Raster:
    """One frame after its rescale, and also under its first window if it has one."""
    from pydicom import dcmread, pixels, uid

    dataset = dcmread(path, force=True, defer_size="64 KB")
    if "Rows" not in dataset or not any(name in dataset for name in _PIXELS):
        raise PyvilError("it is not a DICOM image: it holds no pixels")
    frames = int(dataset.get("NumberOfFrames") or 1)
    check_size(dataset.Columns, dataset.Rows, frames, dataset.SamplesPerPixel)
    position = frame_position(frames, frame)
    # A file without the usual preamble has the standard's default encoding.
    dataset.file_meta.setdefault("TransferSyntaxUID", uid.ImplicitVRLittleEndian)
    if not pixels.get_decoder(syntax := dataset.file_meta.TransferSyntaxUID).is_available:
        raise PyvilError(f"{NEEDS_CODECS} ({syntax.name})")
    stored = pixels.pixel_array(dataset, index=position)

    colours = dataset.PhotometricInterpretation
    if colours == "PALETTE COLOR":
        rgb = pixels.apply_color_lut(stored, dataset)[..., :3]
        return Raster(scale(rgb, 0, np.iinfo(rgb.dtype).max))
    if stored.ndim == 3:
        return Raster(stored, span=(0, 2**dataset.BitsStored - 1))
    _lift_functional_groups(dataset, position)
    values = pixels.apply_modality_lut(stored, dataset)
    if dataset.get("BitsStored") == 1:
        values = stored * np.uint8(255)
    elif np.array_equal(values, stored):  # An 8-bit picture stays one.
        values = stored
    windowed = _windowed(values, dataset)
    return Raster(
        values[..., None],
        is_inverted=colours == "MONOCHROME1",
        span=(float(np.nanmin(values)), float(np.nanmax(values))),
        windowed=None if windowed is None else windowed[..., None],
    )


def patient_of(path: str) -> tuple[str, str]:
    """The header's patient id, and what tells it from another hospital's same id; ``""`` if none.

    That is the id's issuer, or else a digest of the date of birth.
    """
    from pydicom import dcmread

    tags = ["PatientID", "IssuerOfPatientID", "PatientBirthDate"]
    try:
        header = dcmread(path, force=True, stop_before_pixels=True, specific_tags=[*tags])
        name, issuer, born = (str(header.get(tag) or "").strip() for tag in tags)
    except Exception:  # A damaged file is named when the images are checked.
        return "", ""
    return name, issuer or (born and fingerprint(name, born)[:6])


def _lift_functional_groups(dataset: Any, position: int) -> None:
    """An enhanced file keeps its rescale and window in sequences, where pydicom does not look."""
    shared = dataset.get("SharedFunctionalGroupsSequence") or []
    own = (dataset.get("PerFrameFunctionalGroupsSequence") or [])[position : position + 1]
    for group in [*shared, *own]:
        for name in ("PixelValueTransformationSequence", "FrameVOILUTSequence"):
            for item in group.get(name) or []:
                dataset.update(item)


def _windowed(values: np.ndarray, dataset: Any) -> np.ndarray | None:
    from pydicom.pixels import apply_voi_lut

    if tables := dataset.get("VOILUTSequence"):
        levels = apply_voi_lut(np.rint(values).astype(np.int64), dataset)
        return scale(levels, 0, 2 ** tables[0].LUTDescriptor[2] - 1)
    if dataset.get("WindowCenter") is None or not dataset.get("WindowWidth"):
        return None
    with np.errstate(over="ignore"):
        # The range of pydicom's output depends on the file, so ask it for black and white.
        black, white = apply_voi_lut(np.array([-np.inf, np.inf]), dataset)
        return scale(apply_voi_lut(values, dataset), black, white)

"""DICOM files, as a viewer shows them. Sections are those of the standard's PS3.3."""

import zlib
from pathlib import Path
from typing import Any

import numpy as np

from pyvil.data.decoding.band_arrays import Raster, frame_position
from pyvil.data.decoding.pillow_files import MAX_PIXELS, NEEDS_CODECS, check_size, scale
from pyvil.errors import PyvilError
from pyvil.files import fingerprint

MAX_INFLATED_BYTES = 2 * MAX_PIXELS
_PIXELS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")


def read_dicom(path: str, frame: int | None) -> Raster:
    """One frame after its rescale, and also under its first window if it has one."""
    dataset = _open(path, defer_size="64 KB")
    if "Rows" not in dataset or not any(name in dataset for name in _PIXELS):
        raise PyvilError("it is not a DICOM image: it holds no pixels")
    frames = int(dataset.get("NumberOfFrames") or 1)
    check_size(dataset.Columns, dataset.Rows, frames, dataset.SamplesPerPixel)
    position = frame_position(frames, frame)
    stored = _stored_values(dataset, position, frames)

    colours = dataset.PhotometricInterpretation
    optics = (dataset.get("OpticalPathSequence") or [dataset])[0]
    profile = dataset.get("ICCProfile") or optics.get("ICCProfile")
    if colours == "PALETTE COLOR":
        return Raster(_through_palette(stored, dataset), profile=profile)
    if stored.ndim == 3:
        return Raster(stored, span=(0, 2**dataset.BitsStored - 1), profile=profile)
    _lift_functional_groups(dataset, position)
    values = _rescaled(stored, dataset)
    windowed = _windowed(values, dataset)
    if values.dtype != np.uint8 and (is_padding := _padding(stored, dataset)).any():
        values = np.where(is_padding, np.float32("nan"), values)
    known = values[np.isfinite(values)]
    return Raster(
        values[..., None],
        # A file may say so in both ways, which is still one inversion (C.7.6.1.1.12).
        is_inverted=colours == "MONOCHROME1" or dataset.get("PresentationLUTShape") == "INVERSE",
        span=(float(known.min()), float(known.max())) if known.size else None,
        windowed=None if windowed is None else windowed[..., None],
    )


def patient_of(path: str) -> tuple[str, str]:
    """The header's patient id, and what tells it from another hospital's same id; ``""`` if none.

    That is the id's issuer, or else a digest of the date of birth.
    """
    tags = ["PatientID", "IssuerOfPatientID", "PatientBirthDate"]
    try:
        header = _open(path, stop_before_pixels=True, specific_tags=tags)
        name, issuer, born = (str(header.get(tag) or "").strip() for tag in tags)
    except Exception:  # A damaged file is named when the images are checked.
        return "", ""
    return name, issuer or (born and fingerprint(name, born)[:6])


def _open(path: str, **options: Any) -> Any:
    from pydicom import dcmread, filereader, uid

    # pydicom inflates a deflated file whole, before it reads a single tag.
    with Path(path).open("rb") as file:
        filereader.read_preamble(file, force=True)
        meta = filereader.read_dataset(file, False, True, stop_when=lambda tag, *_: tag.group != 2)
        if meta.get("TransferSyntaxUID") == uid.DeflatedExplicitVRLittleEndian:
            inflater, size = zlib.decompressobj(-zlib.MAX_WBITS), 0
            while chunk := file.read(2**14):
                if (size := size + len(inflater.decompress(chunk))) > MAX_INFLATED_BYTES:
                    raise PyvilError(
                        f"inflated, it is over the limit of {MAX_INFLATED_BYTES // 10**6} MB, or "
                        f"{MAX_PIXELS // 10**6} megapixels; scale it down"
                    )
    return dcmread(path, force=True, **options)


def _stored_values(dataset: Any, position: int, frames: int) -> np.ndarray:
    from pydicom import encaps, pixels, uid

    # A file without the usual preamble has the standard's default encoding.
    dataset.file_meta.setdefault("TransferSyntaxUID", uid.ImplicitVRLittleEndian)
    syntax = dataset.file_meta.TransferSyntaxUID
    if syntax == uid.JPEGExtended12Bit and dataset.BitsStored > 8:
        # The plug-ins of pydicom that the extra installs decode only 8 of these bits.
        try:
            from imagecodecs import jpeg8_decode
        except ImportError as error:
            raise PyvilError(f"{NEEDS_CODECS} ({syntax.name})") from error
        stream = encaps.get_frame(dataset.PixelData, position, number_of_frames=frames)
        return jpeg8_decode(stream)
    if not pixels.get_decoder(syntax).is_available:
        raise PyvilError(f"{NEEDS_CODECS} ({syntax.name})")
    return pixels.pixel_array(dataset, index=position)


def _lift_functional_groups(dataset: Any, position: int) -> None:
    """An enhanced file keeps its rescale and window in sequences, where pydicom does not look."""
    shared = dataset.get("SharedFunctionalGroupsSequence") or []
    own = (dataset.get("PerFrameFunctionalGroupsSequence") or [])[position : position + 1]
    for group in [*shared, *own]:
        for name in ("PixelValueTransformationSequence", "FrameVOILUTSequence"):
            for item in group.get(name) or []:
                dataset.update(item)


def _rescaled(stored: np.ndarray, dataset: Any) -> np.ndarray:
    """C.11.1. pydicom's ``apply_modality_lut`` raises if one of these tags is there but blank."""
    if dataset.get("BitsStored") == 1:
        return stored * np.uint8(255)
    if table := _first_table(dataset, "ModalityLUTSequence"):
        return _look_up(stored, table)
    slope, intercept = _number(dataset, "RescaleSlope") or 1, _number(dataset, "RescaleIntercept")
    # An 8-bit picture stays one.
    return stored if slope == 1 and not intercept else stored * float(slope) + (intercept or 0)


def _padding(stored: np.ndarray, dataset: Any) -> np.ndarray:
    """C.7.5.1.1.2, which pydicom leaves to its caller."""
    kind = {"float32": "Float", "float64": "DoubleFloat"}.get(stored.dtype.name, "")
    names = [f"{kind}PixelPadding{name}" for name in ("Value", "RangeLimit")]
    if not (ends := [value for name in names if (value := _number(dataset, name)) is not None]):
        return np.zeros(stored.shape, bool)
    # Writers store a negative value as unsigned, and the cast undoes that.
    typed = np.array(ends, float if kind else np.int64).astype(stored.dtype)
    return (typed.min() <= stored) & (stored <= typed.max())


def _windowed(values: np.ndarray, dataset: Any) -> np.ndarray | None:
    """C.11.2.1. pydicom's ``apply_voi_lut`` refuses blank tags, floats and widths under 1."""
    if table := _first_table(dataset, "VOILUTSequence"):
        return scale(_look_up(values, table), 0, 2 ** table.LUTDescriptor[2] - 1)
    centre, width = _number(dataset, "WindowCenter"), _number(dataset, "WindowWidth")
    if centre is None or width is None or width <= 0:
        return None
    function = dataset.get("VOILUTFunction") or "LINEAR"
    if function == "SIGMOID":
        return scale(np.tanh(2 * (values - centre) / width), -1, 1)
    # The plain function's half steps are those of whole numbers.
    if function == "LINEAR" and width > 1:
        centre, width = centre - 0.5, width - 1
    return scale(values, centre - width / 2, centre + width / 2)


def _first_table(dataset: Any, name: str) -> Any:
    tables = dataset.get(name) or []
    return next((t for t in tables if t.get("LUTDescriptor") and t.get("LUTData")), None)


def _look_up(values: np.ndarray, table: Any) -> np.ndarray:
    """pydicom's own lookup wraps its indices around if the entries have 8 bits."""
    entries = _entries(table.LUTDescriptor, table.LUTData)
    positions = np.rint(np.nan_to_num(values)).astype(np.int64) - table.LUTDescriptor[1]
    return entries[positions.clip(0, len(entries) - 1)]


def _entries(descriptor: Any, data: Any) -> np.ndarray:
    count = descriptor[0] % 2**16 or 2**16
    if not isinstance(data, bytes):
        return np.array(data, np.uint16, ndmin=1)
    return np.frombuffer(data, "<u2" if len(data) >= 2 * count else "u1", count)


def _through_palette(stored: np.ndarray, dataset: Any) -> np.ndarray:
    from pydicom.pixels import apply_color_lut

    rgb = apply_color_lut(stored, dataset)[..., :3]
    # Entries of 8 bits may lie in 16-bit words (C.7.6.3.1.5), which pydicom takes for their depth.
    is_shallow = dataset.RedPaletteColorLookupTableDescriptor[2] == 8 and rgb.max() < 256
    return scale(rgb, 0, 255 if is_shallow else np.iinfo(rgb.dtype).max)


def _number(dataset: Any, name: str) -> float | None:
    """The first value of a tag; ``None`` if it is absent, blank or no number."""
    try:
        number = float(np.ravel(dataset.get(name))[0])
    except (IndexError, TypeError, ValueError):
        return None
    return number if np.isfinite(number) else None

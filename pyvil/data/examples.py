"""Where one example's content lives: in a file, an array or a torch Dataset."""

import copy
import hashlib
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import astuple
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from pyvil.data.copies import look_of
from pyvil.data.decoding.band_arrays import Raster, from_array, guess_axes
from pyvil.data.decoding.dicom_files import patient_of
from pyvil.data.decoding.file_types import from_pillow, is_dicom, is_plain
from pyvil.data.decoding.pillow_files import UnreadableImage, as_viewed, blamed_on, is_deep
from pyvil.data.decoding.rendering import UNFITTED, Rendering
from pyvil.errors import PyvilError, listing
from pyvil.files import file_sha256, fingerprint


class Example(ABC):
    """One image or feature vector, and the choices under which it is read."""

    is_features = False
    path = "an input"
    #: The table and the line that named it, if one did.
    listed_at = ""
    rendering = UNFITTED
    #: The name of each feature, if it came from a table.
    columns: tuple[str, ...] | None = None

    @property
    def parts(self) -> list["Example"]:
        """Itself alone; a bag has its images."""
        return [self]

    @property
    def part_names(self) -> list[str]:
        """What to call each of those."""
        return [self.path]

    def content(self) -> Any:
        """An RGB ``PIL.Image``, or a float32 vector if ``is_features``."""
        with blamed_on(self.path):
            return self.rendering.picture(self.decoded())

    @abstractmethod
    def decoded(self) -> Image.Image | Raster:
        """The finished picture, or the stored values from which it is made."""

    @cached_property
    @abstractmethod
    def is_plain(self) -> bool:
        """Whether this is a feature vector or one ordinary 8-bit picture."""

    @cached_property
    @abstractmethod
    def digest(self) -> str:
        """32 hex digits that identify the stored content, however it is read."""

    @cached_property
    def exact_digest(self) -> str:
        """``digest``, but for an image in memory, whose ``digest`` sees only its top 8 bits."""
        return self.digest

    @property
    def key(self) -> str:
        """32 hex digits that change whenever ``content()`` does. Caches file things under it."""
        if not self.rendering.bands and self.is_plain:
            return self.digest
        text = self.exact_digest + _rendering_digest(self.rendering)
        return hashlib.sha256(text.encode()).hexdigest()[:32]

    @cached_property
    def marks(self) -> tuple[str, str]:
        """:attr:`picture` and :attr:`look`, from one decoding."""
        content = self.content()
        return _array_digest(content), "" if self.is_features else look_of(content)

    @property
    def picture(self) -> str:
        """32 hex digits that identify ``content()``, in whatever file or format it is saved."""
        return self.marks[0]

    @property
    def look(self) -> str:
        """A perceptual hash, by which a resized or compressed copy is known."""
        return self.marks[1]

    def patient(self) -> tuple[str, str]:
        """The id and its issuer, if the file holds them."""
        return "", ""

    def listed(self, at: str) -> "Example":
        """A copy that knows which line of which table named it."""
        other = copy.copy(self)
        other.listed_at = at
        return other

    def under(self, rendering: Rendering, others: Iterable[tuple[str, str]] = ()) -> "Example":
        """A copy that is read in another way. That may take features from its row's ``others``."""
        if self.is_features:
            given, wanted = self.columns, rendering.columns
            if not given or not wanted or given == wanted:
                return self
            more = {name: text for name, text in others if name in wanted and name not in given}
            values = np.r_[self.content(), pd.to_numeric(list(more.values()), errors="coerce")]
            return InMemory(values[_positions((*given, *more), wanted)], wanted)
        if rendering == self.rendering:
            return self
        other = copy.copy(self)
        vars(other).pop("marks", None)
        other.rendering = rendering
        return other


class ImageFile(Example):
    """Read from its file each time."""

    def __init__(self, path: str) -> None:
        self.path = path

    def decoded(self) -> Image.Image | Raster:
        with self._as_file() as path:
            return self.rendering.decode(path)

    def patient(self) -> tuple[str, str]:
        with self._as_file() as path:
            return patient_of(path) if is_dicom(path) else ("", "")

    @cached_property
    def is_plain(self) -> bool:
        with self._as_file() as path:
            return is_plain(path)

    @cached_property
    def digest(self) -> str:
        try:
            return file_sha256(Path(self.path))[:32]
        except OSError as error:
            raise UnreadableImage(self.path, error.strerror or str(error)) from error

    @contextmanager
    def _as_file(self) -> Iterator[str]:
        yield self.path


class ImageBytes(ImageFile):
    """The content of a file, such as an upload. It is held in memory."""

    def __init__(self, content: bytes | bytearray) -> None:
        super().__init__("the upload")
        self._content = bytes(content)

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self._content).hexdigest()[:32]

    @contextmanager
    def _as_file(self) -> Iterator[str]:
        """The decoders read files. This one is gone as soon as they have."""
        with tempfile.NamedTemporaryFile() as file:
            file.write(self._content)
            file.flush()
            try:
                with blamed_on(file.name):
                    yield file.name
            except UnreadableImage as error:
                reason = error.reason.replace(file.name, self.path)
                raise UnreadableImage(self.path, reason) from error


class InMemory(Example):
    """A PIL image, an image as an array or tensor, or a feature vector."""

    def __init__(self, value: Any, columns: tuple[str, ...] | None = None) -> None:
        self._value, self.columns = value, columns
        try:
            self.is_features = not isinstance(value, Image.Image) and np.ndim(value) == 1
        except ValueError as error:  # such as a DataLoader's batch of images and labels
            raise PyvilError(
                f"a {type(value).__name__} of parts that differ in shape is no image or vector"
            ) from error

    @property
    def value(self) -> Image.Image | np.ndarray:
        """As given, but with a tensor or list as an array."""
        value = self._fetch()
        if isinstance(value, Image.Image):
            return value
        return np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)

    def content(self) -> Any:
        return _vector(np.asarray(self.value)) if self.is_features else super().content()

    def decoded(self) -> Image.Image | Raster:
        value, rendering = self.value, self.rendering
        if isinstance(value, Image.Image):
            return from_pillow(value, rendering.bands)
        # Floats in memory are more often a normalised tensor than a measurement.
        is_16_bit = value.dtype.kind in "iu" and value.dtype.itemsize == 2
        if value.dtype == bool or not (rendering.intensity or is_16_bit):
            value = _to_uint8(value)
        return from_array(value, rendering.bands, rendering.frame)

    @cached_property
    def is_plain(self) -> bool:
        value = self.value
        if isinstance(value, Image.Image):
            return not is_deep(value) and (value.format != "TIFF" or "A" not in value.mode)
        return self.is_features or (value.dtype == np.uint8 and _colours(value.shape) in (1, 3))

    @cached_property
    def digest(self) -> str:
        content = self.content() if self.is_features else _as_8_bit_picture(self.value)
        return _array_digest(self.value, exact=True) if content is None else _array_digest(content)

    @cached_property
    def exact_digest(self) -> str:
        return self.digest if self.is_plain else _array_digest(self.value, exact=True)

    def _fetch(self) -> Any:
        return self._value


class DatasetEntry(InMemory):
    """Read from the dataset each time, so that its images are never all in memory."""

    def __init__(self, dataset: Any, index: int, value: Any) -> None:
        self.dataset, self.index = dataset, index
        first = InMemory(value)
        if not first.is_plain:
            first.content()  # A normalised tensor is refused at once.
        self.is_features, self.is_plain = first.is_features, first.is_plain
        self.digest, self.exact_digest = first.digest, first.exact_digest

    def _fetch(self) -> Any:
        return self.dataset[self.index][0]


@cache
def _rendering_digest(rendering: Rendering) -> str:
    return fingerprint(astuple(rendering))


@lru_cache
def _positions(given: tuple[str, ...], wanted: tuple[str, ...]) -> np.ndarray:
    """Where each wanted column is. Those that pandas only numbered are taken in their order."""
    places = {name: index for index, name in enumerate(given)}
    if not (missing := [name for name in wanted if name not in places]):
        return np.array([places[name] for name in wanted])
    if len(given) == len(wanted) and tuple(map(str, range(len(given)))) in (given, wanted):
        return np.arange(len(given))
    raise PyvilError(
        f"the table lacks these features of the source domains: {listing(missing)}. "
        f"Its numeric columns are: {listing(given, 10)}."
    )


def _array_digest(content: Any, exact: bool = False) -> str:
    array = np.ascontiguousarray(content)
    header = f"{array.shape}{array.dtype.str}" if exact else str(array.shape)
    return hashlib.sha256(header.encode() + array.tobytes()).hexdigest()[:32]


def _vector(array: np.ndarray) -> np.ndarray:
    if array.dtype == np.float32 and len(array) and np.isfinite(array).all():
        return array.copy()  # The usual case, and a hot path.
    try:
        with np.errstate(over="ignore"):
            vector = array.astype(np.float32) if array.dtype.kind in "biufO" else None
    except (TypeError, ValueError):
        vector = None
    if vector is None or not len(vector):
        raise PyvilError("a feature vector must hold numbers")
    if not (is_finite := np.isfinite(vector))[first := is_finite.argmin()]:
        raise PyvilError(f"feature {first} is {array[first]}; NaN and infinity are refused")
    return vector


def _colours(shape: tuple[int, ...]) -> int:
    """The number of channels, if this is the shape of one ordinary picture, and otherwise 0."""
    if len(shape) != 3:
        return int(len(shape) == 2)
    axes = guess_axes(shape)
    return shape[axes.index("S")] if "S" in axes else 0


def _as_8_bit_picture(value: Image.Image | np.ndarray) -> Image.Image | None:
    """With no choices made: a fourth channel is transparency, and floats run from 0 to 1."""
    if isinstance(value, Image.Image):
        return as_viewed(value)
    if not _colours(value.shape):
        return None
    try:
        pixels = from_array(_to_uint8(value), None, None).values
    except PyvilError:
        return None
    return as_viewed(Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels))


def _to_uint8(array: np.ndarray) -> np.ndarray:
    if array.dtype == np.uint8:
        return array
    if array.dtype.kind not in "biuf" or not np.isfinite(array).all():
        raise PyvilError("it holds NaN, infinity or something that is not a number")
    if array.min() < -1e-3 or array.max() > 1 + 1e-3:
        raise PyvilError(
            f"it has values from {array.min():.3g} to {array.max():.3g}. Pass PIL images, 8-bit or "
            "16-bit integers, or floats in [0, 1]: pyvil normalises them itself. For an array of "
            "measurements, set `intensity` to LOW:HIGH."
        )
    return np.rint(array * 255.0).astype(np.uint8)

"""Where one example's content lives: in a file, an array or a torch Dataset."""

import hashlib
from abc import ABC, abstractmethod
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from pyvil.data.images import UnreadableImage, as_viewed, read_image
from pyvil.errors import PyvilError
from pyvil.files import file_sha256


class Example(ABC):
    is_features = False

    @abstractmethod
    def content(self) -> Any:
        """An RGB ``PIL.Image``, or a float32 vector if ``is_features``."""

    @cached_property
    def digest(self) -> str:
        """32 hex digits that change whenever the content does."""
        array = np.ascontiguousarray(self.content())
        return hashlib.sha256(str(array.shape).encode() + array.tobytes()).hexdigest()[:32]


class ImageFile(Example):
    def __init__(self, path: str) -> None:
        self.path = path

    def content(self) -> Image.Image:
        return read_image(self.path)

    @cached_property
    def digest(self) -> str:
        try:
            return file_sha256(Path(self.path))[:32]
        except OSError as error:
            raise UnreadableImage(self.path, error.strerror or str(error)) from error


class InMemory(Example):
    """A PIL image, an image as an array or tensor, or a feature vector."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self.is_features = _is_vector(value)

    def content(self) -> Any:
        return _convert(self.value)


class DatasetEntry(Example):
    """Read from the dataset each time, so that its images are never all in memory."""

    def __init__(self, dataset: Any, index: int, value: Any) -> None:
        self.dataset, self.index = dataset, index
        first_read = InMemory(value)
        self.is_features, self.digest = first_read.is_features, first_read.digest

    def content(self) -> Any:
        return _convert(self.dataset[self.index][0])


def _is_vector(value: Any) -> bool:
    return not isinstance(value, Image.Image) and np.ndim(value) == 1


def _convert(value: Any) -> Any:
    if isinstance(value, Image.Image):
        return as_viewed(value)
    array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
    if array.dtype.kind not in "biuf" or not np.isfinite(array).all():
        raise PyvilError("an input holds NaN, infinity or something that is not a number")
    if array.ndim == 1:
        return array.astype(np.float32)
    if array.ndim == 3 and array.shape[0] in (1, 3, 4) and array.shape[2] not in (1, 3, 4):
        array = array.transpose(1, 2, 0)
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if array.ndim != 2 and not (array.ndim == 3 and array.shape[2] in (3, 4)):
        raise PyvilError(f"an input of shape {array.shape} is neither an image nor a vector")
    if array.dtype != np.uint8:
        if array.min() < -1e-3 or array.max() > 1 + 1e-3:
            raise PyvilError(
                f"an image has values from {array.min():.3g} to {array.max():.3g}. Pass PIL "
                "images, uint8, or floats in [0, 1]: pyvil normalises them itself."
            )
        array = np.rint(array * 255.0).astype(np.uint8)
    return as_viewed(Image.fromarray(array))

"""The file that a labelling page saves. It knows images by their content, wherever they lie."""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import NoReturn

import numpy as np

from pyvil.data.decoding.pillow_files import UnreadableImage
from pyvil.data.examples import Example, ImageFile
from pyvil.data.indexing.index import Data, Row
from pyvil.errors import PyvilError, listing

#: The columns that stand for a row's image, its patient, and the run that the page was made for.
IMAGE_COLUMN, PATIENT_COLUMN, RUN_COLUMN = "pyvil_image", "pyvil_patient", "pyvil_run"
#: The note on an image that someone has seen and could not label.
NOTE_COLUMN, CANNOT_TELL = "note", "can't tell"
#: A spreadsheet would take some bare digests for numbers.
_PREFIX = "id-"


class ElsewhereImage(Example):
    """A row of a label file, until its image is found among the site's other files."""

    def __init__(self, path: str, digest: str, source: str) -> None:
        self.path, self.source, self._digest = path, source, digest

    def decoded(self) -> NoReturn:
        raise UnreadableImage(self.path, f"{self.source} only names it; pass the images too")

    @cached_property
    def is_plain(self) -> bool:
        return False

    @cached_property
    def digest(self) -> str:
        return self._digest


def as_cell(digest: str) -> str:
    return _PREFIX + digest


def digest_in(cell: str) -> str | None:
    found = re.fullmatch(f"{_PREFIX}([0-9a-f]{{32}})", cell)
    return found[1] if found else None


def named_image(name: str, digest: str, candidates: Sequence[str], source: str) -> Example:
    """The file of that name, if it is at hand and has that content."""
    files = (ImageFile(path) for path in candidates)
    return next((f for f in files if f.digest == digest), ElsewhereImage(name, digest, source))


def with_images(rows: Sequence[Row]) -> Sequence[Row]:
    """The rows, with each one of a label file given the image that has its content."""
    named = [row.example for row in rows if isinstance(row.example, ElsewhereImage)]
    if not named:
        return rows
    present: dict[str, Row] = {}
    for row in rows:
        with suppress(UnreadableImage):  # It is named when the images are checked.
            if not isinstance(row.example, ElsewhereImage):
                present.setdefault(row.example.digest, row)
    if absent := [image for image in named if image.digest not in present]:
        raise _not_found(absent, named, bool(present))
    return [
        row._replace(example=found.example.listed(row.example.listed_at), path=found.path)
        if isinstance(row.example, ElsewhereImage) and (found := present[row.example.digest])
        else row
        for row in rows
    ]


def cells_of(data: Data, column: str) -> list[str]:
    """Each row's cell in one of those columns, or ``""``."""
    return [
        next((text for name, text in others if name.casefold() == column), "")
        for others in data.table["others"]
    ]


def is_undecidable(data: Data) -> np.ndarray:
    """A mask of the images of which someone has said that they cannot tell."""
    notes = (note.casefold().replace("’", "'") for note in cells_of(data, NOTE_COLUMN))
    return np.array([note == CANNOT_TELL for note in notes], dtype=bool)


def with_patients(data: Data) -> Data:
    """Where the site's other files name no patient, the label file's pseudonym stands in."""
    groups = data.table["group"]
    data.table["group"] = groups.where(groups != "", cells_of(data, PATIENT_COLUMN))
    return data


def _not_found(
    absent: list[ElsewhereImage], named: list[ElsewhereImage], has_images: bool
) -> PyvilError:
    source = absent[0].source
    if not has_images:
        return PyvilError(
            f"{source} holds labels and no images. Pass the site's images, or its table, too."
        )
    names = [image.path for image in absent if image.source == source]
    if len(names) == sum(image.source == source for image in named):
        return PyvilError(
            f"{source} was saved from a page of other images: the site has none of its "
            f"{len(names)}. Pass the images that its page was made from, as they were then."
        )
    return PyvilError(
        f"{source} names {len(names)} images that the site lacks, or that have changed since its "
        f"page was made: {listing(names)}. Pass them too, or delete their rows."
    )

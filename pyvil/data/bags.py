"""Many images with one label, such as a scan's slices, as one example."""

import hashlib
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from pyvil.data.decoding.pillow_files import UnreadableImage
from pyvil.data.decoding.rendering import Rendering
from pyvil.data.examples import Example, ImageFile
from pyvil.data.indexing.columns import folded
from pyvil.data.indexing.index import Data, Row
from pyvil.data.indexing.label_files import IMAGE_COLUMN
from pyvil.errors import PyvilError

#: What the images of a bag must agree on, and what a message calls it.
_SHARED = {"label": "label", "domain": "site", "group": "group", "split": "split"}


class Bag(Example):
    """It is split, counted and scored as one image is. A picture of it shows one of its images."""

    def __init__(self, name: str, rows: Sequence[Row]) -> None:
        self.path, self.rows = name, sorted(rows, key=_content)
        first = self.rows[0].example
        self.is_features, self.columns = first.is_features, first.columns
        self.rendering = first.rendering

    @property
    def parts(self) -> list[Example]:
        return [row.example for row in self.rows]

    @property
    def part_names(self) -> list[str]:
        return [row.path for row in self.rows]

    def content(self) -> Any:
        return self.rows[0].example.content()

    def decoded(self) -> Any:
        return self.rows[0].example.decoded()

    def patient(self) -> tuple[str, str]:
        return self.rows[0].example.patient()

    @cached_property
    def is_plain(self) -> bool:
        return all(part.is_plain for part in self.parts)

    @cached_property
    def digest(self) -> str:
        return _joint("files", (part.digest for part in self.parts))

    @cached_property
    def marks(self) -> tuple[str, str]:
        return _joint("pictures", (part.picture for part in self.parts)), ""

    def under(self, rendering: Rendering, others: Iterable[tuple[str, str]] = ()) -> "Bag":
        rows = [row._replace(example=row.example.under(rendering, row.others)) for row in self.rows]
        return self if rows == self.rows else Bag(self.path, rows)


def bundled(data: Data, column: str) -> Data:
    """A row for each bag. Outside a table, a folder is a bag, and so is all that is in memory."""
    if all(isinstance(example, Bag) for example in data.examples):
        return data
    images = unbundled(data, column)
    names = pd.Series(_names(images, column), dtype=object)
    images.refuse(not name and f"has no {column}, which names its bag" for name in names)
    for role, word in _SHARED.items():
        cells = images.table[role]
        firsts = cells.mask(cells == "").groupby(names).transform("first")
        images.refuse(
            cell not in ("", first)
            and f"has the {word} '{cell}', and its bag '{name}' also has '{first}'"
            for cell, first, name in zip(cells, firsts, names)
        )
    members = images.rows
    rows = [
        _as_one(str(name), [members[place] for place in places], column)
        for name, places in names.groupby(names, sort=False).indices.items()
    ]
    table = pd.DataFrame(rows, columns=Row._fields, dtype=object)
    table = table.assign(is_numbered=True) if data.is_numbered else table
    return Data(table, data.origin, data.left_out, data.passed_over, data.barren)


def unbundled(data: Data, column: str) -> Data:
    """A row for each image, with what is now known of its bag, and that bag's name."""
    if not any(isinstance(example, Bag) for example in data.examples):
        return data
    rows = [
        row._replace(
            example=image.example,
            path=image.path,
            line=image.line,
            others=tuple((dict(image.others) | {column: row.path}).items()),
        )
        if image is not row
        else row
        for row in data.rows
        for image in (row.example.rows if isinstance(row.example, Bag) else [row])
    ]
    return Data(pd.DataFrame(rows, columns=Row._fields, dtype=object), data.origin)


def evidence_of(data: Data, digests: Iterable[str] | None) -> Data:
    """With each bag shown by its image of that digest. Without digests, the data as it is."""
    if digests is None:
        return data
    return data.with_examples(
        [
            next(
                (part for part in bag.parts if digest and part.digest.startswith(digest)),
                bag.parts[0],
            )
            for bag, digest in zip(data.examples, digests)
        ]
    )


def _names(images: Data, column: str) -> list[str]:
    wanted, rows = folded(column), images.rows
    cells = [{folded(name): text for name, text in row.others} for row in rows]
    if any(wanted in each for each in cells) and all(row.line or row.others for row in rows):
        return [each.get(wanted, "") for each in cells]
    if wanted in ("group", folded((images.origin or {}).get("group_column"))):
        if images.table["group"].any():
            return list(images.table["group"])
    elif wanted != "folder" and any(
        row.line and c.keys().isdisjoint([wanted, folded(IMAGE_COLUMN)])
        for row, c in zip(rows, cells)
    ):
        raise PyvilError(f"the table has no column '{column}', which says each image's bag")
    return [each.get(wanted) or _folder(row) for row, each in zip(rows, cells)]


def _folder(row: Row) -> str:
    is_file = type(row.example) is ImageFile
    return str(Path(row.example.path).absolute().parent) if is_file else "the inputs"


def _as_one(name: str, rows: list[Row], column: str) -> Row:
    shared = {role: max(getattr(row, role) for row in rows) for role in (*_SHARED, "drawn")}
    cells = [set(row.others) for row in rows]
    others = tuple(
        cell
        for cell in rows[0].others
        if folded(cell[0]) != folded(column) and all(cell in each for each in cells)
    )
    return Row(Bag(name, rows), name, **shared, others=others, line=rows[0].line)


def _content(row: Row) -> str:
    try:
        return row.example.digest
    except UnreadableImage:  # It is named when the images are checked.
        return row.path


def _joint(kind: str, digests: Iterable[str]) -> str:
    return hashlib.sha256(" ".join([kind, *sorted(digests)]).encode()).hexdigest()[:32]

"""Finding what is wrong with a data set before any time is spent on it."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pyvil.data.cache import RowStore
from pyvil.data.copies import BITS
from pyvil.data.decoding.pillow_files import UnreadableImage
from pyvil.data.examples import Example, ImageFile
from pyvil.data.fitted_reading import Reading
from pyvil.data.indexing.index import Data, FileCount, Problem
from pyvil.data.indexing.patients import patient_keys
from pyvil.data.indexing.walking import DOCUMENTS, kind_of
from pyvil.data.loading import load_data
from pyvil.data.pixel_batches import map_batches
from pyvil.errors import PyvilError, listing, warn
from pyvil.progress import progress, quiet

_MARK_BYTES = 16 + BITS // 8


@dataclass(frozen=True)
class Audit:
    """Counts by domain and class, an account of the files, and the problems found."""

    counts: pd.DataFrame
    problems: list[Problem]
    #: The image files that could be read.
    read: list[FileCount] = field(default_factory=list)
    #: The files that are not images.
    passed_over: list[FileCount] = field(default_factory=list)
    #: Fitted to every domain.
    reading: Reading = field(default_factory=Reading)
    #: What could be read, under ``reading``.
    readable: Data | None = field(default=None, repr=False)
    #: How many there are, if that is not the sum of the counts.
    images: int | None = None

    def to_dict(self) -> dict[str, Any]:
        """As ``pyvil data --json`` prints it."""
        rows = zip(self.counts.index, self.counts.to_numpy().tolist())
        return {
            "images": self.images or int(self.counts.to_numpy().sum()),
            "classes": (classes := list(self.counts.columns)),
            "counts": {domain: dict(zip(classes, counts)) for domain, counts in rows},
            "problems": [asdict(problem) for problem in self.problems],
            "read": [asdict(files) for files in self.read],
            "passed_over": [asdict(files) for files in self.passed_over],
            "reading": self.reading.to_dict(),
        }


def audit_data(
    data: Any,
    *,
    intensity: str = "auto",
    bands: str | None = None,
    frame: int | None = None,
    bags: str | None = None,
) -> Audit:
    """Look for unreadable files, gaps, duplicates and leaks. Unreadable files are counted too.

    The settings are those of :meth:`Reading.fit`.
    """
    data = load_data(data)
    reading = Reading.fit(data, intensity, bands, frame, bags)
    readable, unreadable = find_unreadable(data := reading.apply(data))
    problems = [*data.barren, *reading.outliers(readable), *data.left_out, *unreadable]
    problems += [*gaps(data), *repeats(readable), *shared_groups(data)]
    images = [image for example in readable.examples for image in example.parts]
    paths = [image.path for image in images if isinstance(image, ImageFile)]
    read = Counter((str(Path(path).parent), kind_of(path)) for path in paths)
    counts = [FileCount(*place, files) for place, files in sorted(read.items())]
    return Audit(data.counts(), problems, counts, data.passed_over, reading, readable, len(data))


def prepare(
    data: Data,
    holdout: Sequence[str] = (),
    *,
    intensity: str = "auto",
    bands: str | None = None,
    frame: int | None = None,
    bags: str | None = None,
    skip_unreadable: bool = False,
    reading: Reading | None = None,
) -> tuple[Data, Reading]:
    """Data that is ready to train on, bound to a reading fitted to all but ``holdout``.

    :param reading: to use in place of a fitted one, such as that of a run being refined.
    """
    if reading is None:
        is_held_out = data.table["domain"].isin([data.domain_named(name) for name in holdout])
        reading = Reading.fit(data.select(~is_held_out), intensity, bands, frame, bags)
    unread = [
        f"{f.count:,} {f.kind} in {f.folder}" for f in data.passed_over if f.kind not in DOCUMENTS
    ]
    data = require_readable(reading.apply(data), skip_unreadable)
    if unread:
        warn(f"these files are not images to classify, and are passed over: {listing(unread, 3)}")
    reading.warn_of_outliers(data)
    return data, reading


def find_unreadable(data: Data, use_cache: bool = True) -> tuple[Data, list[Problem]]:
    """Decode each image that is not known to be readable, and set the failures apart.

    The others learn their ``marks``, which the cache remembers.
    """
    store = RowStore("readable", "marks", (_MARK_BYTES,), np.uint8)
    known = store.read_all() if use_cache else {}

    def fault(example: Example) -> str:
        try:
            is_known = use_cache and example.key in known
            example.marks = _unpacked(known[example.key]) if is_known else example.marks
        except UnreadableImage as error:
            return error.reason
        return ""

    doubtful = [
        example
        for whole in data.examples
        for example in whole.parts
        if isinstance(example, ImageFile) or not example.is_plain or example.rendering.bands
    ]
    faults: dict[Example, str] = {}
    with progress("Checking images", len(doubtful)) as advance:
        for start, batch in zip(count(0, 256), map_batches(fault, doubtful, 256)):
            faults.update(zip(doubtful[start : start + 256], batch))
            advance(len(batch))
    if use_cache and (sound := [e for e in doubtful if not faults[e] and e.key not in known]):
        marks = np.array([_packed(*example.marks) for example in sound])
        with suppress(PermissionError), quiet():  # Only a shortcut for next time.
            store.fill([example.key for example in sound], lambda missing: [marks[missing]])
    # A bag that lacks an image may lack the one that counts, so it fails whole.
    reasons = [
        "; ".join(
            faults[part] if part is whole else f"{name}: {faults[part]}"
            for part, name in zip(whole.parts, whole.part_names)
            if faults.get(part)
        )
        for whole in data.examples
    ]
    problems = [
        Problem(path, f"unreadable: {reason}")
        for path, reason in zip(data.table["path"], reasons)
        if reason
    ]
    return data.select(np.array([not reason for reason in reasons], dtype=bool)), problems


def _packed(picture: str, look: str) -> np.ndarray:
    return np.frombuffer(bytes.fromhex(picture + look).ljust(_MARK_BYTES, b"\0"), np.uint8)


def _unpacked(row: np.ndarray) -> tuple[str, str]:
    picture, look = row[:16], row[16:]
    return picture.tobytes().hex(), look.tobytes().hex() if look.any() else ""


def require_readable(data: Data, skip: bool) -> Data:
    """Refuse unreadable images and folders that yield none, or leave them out with a warning."""
    if data.barren:
        folders = listing([f"{p.path}: {p.reason}" for p in data.barren], 10, "\n  ")
        if not skip:
            raise PyvilError(
                f"some domain or class folders yield no image:\n  {folders}\n"
                "Convert their files or move them away, or pass --skip-unreadable."
            )
        warn(f"skipping folders that yield no image:\n  {folders}")
    readable, problems = find_unreadable(data)
    if problems:
        files = listing([f"{p.path}: {p.reason}" for p in problems], 10, "\n  ")
        if not skip or not len(readable):
            raise PyvilError(
                f"{len(problems)} of {len(data)} images cannot be read:\n  {files}\n"
                "Mend or remove them, or pass --skip-unreadable."
            )
        warn(f"skipping {len(problems)} unreadable images:\n  {files}")
    readable.origin = data.origin
    return readable


def gaps(data: Data) -> Iterator[Problem]:
    for (domain, label), images in data.counts().stack().items():
        if not images:
            yield Problem(f"{domain}/{label}", f"gap: '{domain}' has no image of class '{label}'")


def repeats(data: Data) -> Iterator[Problem]:
    """Files that show the picture of an earlier one: a leak if that is in another domain."""
    rows = data.rows
    for row, other in zip(rows, (rows[first] for first in data.originals())):
        if other is not row:
            kind = "duplicate" if other.domain == row.domain else "leak between domains"
            how = "same content as" if other.example.picture == row.example.picture else "a copy of"
            labels = "" if other.label == row.label else f", labelled '{other.label}' there"
            yield Problem(row.path, f"{kind}: {how} {other.path}{labels}")


def shared_groups(data: Data) -> Iterator[Problem]:
    rows = data.table.assign(group=patient_keys(data.table))
    rows = rows[rows["group"] != ""].drop_duplicates(["group", "domain"])
    home = dict(zip(rows["group"][::-1], rows["domain"][::-1]))
    for row in rows[rows.duplicated("group")].drop_duplicates("group").itertuples():
        yield Problem(row.path, f"group '{row.group}' is in '{home[row.group]}' and '{row.domain}'")

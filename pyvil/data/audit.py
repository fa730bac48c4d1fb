"""Finding what is wrong with a data set before any time is spent on it."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import pandas as pd

from pyvil.data.cache import RowStore
from pyvil.data.decoding import map_batches
from pyvil.data.examples import Example, ImageFile
from pyvil.data.images import UnreadableImage
from pyvil.data.index import Data, Problem
from pyvil.data.loading import load_data
from pyvil.errors import PyvilError, listing, warn
from pyvil.progress import progress


@dataclass(frozen=True)
class Audit:
    """Counts by domain and class, and the problems found."""

    counts: pd.DataFrame
    problems: list[Problem]

    def to_dict(self) -> dict[str, Any]:
        return {
            "images": int(self.counts.to_numpy().sum()),
            "classes": list(self.counts.columns),
            "counts": self.counts.to_dict("index"),
            "problems": [asdict(problem) for problem in self.problems],
        }


def audit_data(data: Any) -> Audit:
    """Look for unreadable files, gaps, duplicates and leaks. Unreadable files are counted too."""
    data = load_data(data)
    readable, unreadable = find_unreadable(data)
    problems = [*data.left_out, *unreadable, *gaps(data), *repeats(readable), *shared_groups(data)]
    return Audit(data.counts(), problems)


def find_unreadable(data: Data, use_cache: bool = True) -> tuple[Data, list[Problem]]:
    """Decode each file that is not known to be readable, and set the failures apart."""
    store = RowStore("readable", "1", (1,), np.uint8)
    known = store.index() if use_cache else {}

    def fault(example: Example) -> str:
        try:
            if not use_cache or example.digest not in known:
                example.content()
        except UnreadableImage as error:
            return error.reason
        return ""

    files = [example for example in data.examples if isinstance(example, ImageFile)]
    faults: dict[Example, str] = {}
    with progress("Checking images", len(files)) as advance:
        for batch in map_batches(fault, files, 256):
            faults.update(zip(files[len(faults) : len(faults) + len(batch)], batch))
            advance(len(batch))
    if use_cache and (sound := [file.digest for file in files if not faults[file]]):
        with suppress(PermissionError):  # Only a shortcut for next time.
            store.fill(sound, lambda missing: [np.ones((len(missing), 1))])
    problems = [Problem(file.path, f"unreadable: {faults[file]}") for file in files if faults[file]]
    return data.select([not faults.get(example) for example in data.examples]), problems


def require_readable(data: Data, skip: bool) -> Data:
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
    for (domain, label), count in data.counts().stack().items():
        if not count:
            yield Problem(f"{domain}/{label}", f"gap: '{domain}' has no image of class '{label}'")


def repeats(data: Data) -> Iterator[Problem]:
    """Files with the bytes of an earlier one: a leak if that is in another domain."""
    first: dict[str, Any] = {}
    for row in data.table.itertuples():
        other = first.setdefault(row.example.digest, row)
        if other is not row:
            kind = "duplicate" if other.domain == row.domain else "leak between domains"
            labels = "" if other.label == row.label else f", labelled '{other.label}' there"
            yield Problem(row.path, f"{kind}: same content as {other.path}{labels}")


def shared_groups(data: Data) -> Iterator[Problem]:
    rows = data.table[data.table["group"] != ""].drop_duplicates(["group", "domain"])
    home = dict(zip(rows["group"][::-1], rows["domain"][::-1]))
    for row in rows[rows.duplicated("group")].drop_duplicates("group").itertuples():
        yield Problem(row.path, f"group '{row.group}' is in '{home[row.group]}' and '{row.domain}'")

"""Reading CSV manifests, DataFrames and PACS-style split lists."""

import csv
import difflib
import io
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath

import pandas as pd

from pyvil.data.examples import ImageFile
from pyvil.data.indexing.index import PICKED, SPLIT_NAMES, Data, Row
from pyvil.errors import PyvilError, listing, warn

MAX_MANIFEST_BYTES = 2**30

_COLUMNS = ("path", "label", "domain", "group", "split", "drawn")
_HEADER_WITHIN = 30
#: Optional columns whose loss would go unnoticed, as they are often called.
_SYNONYMS = {
    "label": "class|class.?name|category|diagnosis|target",
    "group": "(patient|subject|case).?(id)?",
}

_Records = Iterable[tuple[str, Sequence[str]]]  # where a record stands, and its cells


def manifest_rows(path: Path, required: Sequence[str]) -> list[Row]:
    """The rows of a CSV file, each of which must fill ``path`` and the ``required`` columns."""
    records = _csv_records(_read_text(path), path)
    return _to_rows(records, required, path.parent, str(path))


def listed_rows(frame: pd.DataFrame, required: Sequence[str], base: Path) -> list[Row]:
    """The rows of a manifest held as a DataFrame, whose paths are relative to ``base``."""
    cells = frame.astype(object).where(frame.notna(), "").map(str)
    rows = ((f"row {index}", row) for index, *row in cells.itertuples())
    header = ("the header", [str(column) for column in frame.columns])
    return _to_rows(itertools.chain([header], rows), required, base, "the table")


def read_split_lists(root: Path, lists: Path) -> Data:
    """``<domain>_{train,crossval}*.txt``, with lines of ``<domain>/<class>/<image> <number>``.

    Classes are named by their folder, so it does not matter whether the numbers start at 0 or 1.
    A ``test`` list is passed over: in PACS it repeats the other two.
    """
    records: list[tuple[str, Sequence[str]]] = [
        ("the header", ("path", "label", "domain", "split"))
    ]
    for file in sorted(lists.glob("*.txt")):
        if name := re.fullmatch(r"([^.].*)_(train|crossval|val)(_\w+)?", file.stem):
            for number, line in enumerate(_read_text(file).splitlines(), 1):
                if image := re.sub(r"\s+\d+$", "", line.strip()).replace("\\", "/"):
                    label = PurePosixPath(image).parent.name
                    records.append((f"{file.name} line {number}", (image, label, name[1], name[2])))
    if len(records) == 1:
        raise PyvilError(f"{lists} has no lists named like photo_train_kfold.txt")
    return Data.from_rows(_to_rows(records, ("label", "domain"), root, str(lists)))


def _read_text(path: Path) -> str:
    if path.stat().st_size > MAX_MANIFEST_BYTES:
        raise PyvilError(f"{path} is over the limit of 1 GiB for a manifest. Split or sample it.")
    try:
        return path.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise PyvilError(
            f"{path} is not UTF-8 text (byte {error.start}). Save it as 'CSV UTF-8'."
        ) from error


def _csv_records(text: str, path: Path) -> Iterator[tuple[str, Sequence[str]]]:
    """The header and all that follows. The header is what shows the delimiter and the start."""
    stream = io.StringIO(text, newline="")
    lines = list(itertools.islice(stream, _HEADER_WITHIN))

    def columns_found(candidate: tuple[int, str]) -> int:
        cells = lines[candidate[0]].split(candidate[1])
        return len({cell.strip().strip('"').strip().casefold() for cell in cells} & set(_COLUMNS))

    if not lines:
        raise PyvilError(f"{path} is empty")
    start, delimiter = max(itertools.product(range(len(lines)), ",;\t|"), key=columns_found)
    reader = csv.reader(
        itertools.chain(lines[start:], stream), delimiter=delimiter, skipinitialspace=True
    )
    line = start + 1
    try:
        for cells in reader:
            yield f"line {line}", cells
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise PyvilError(f"{path}, line {line}: {error}. Is a quote left open?") from error


def _to_rows(records: _Records, labelled: Sequence[str], base: Path, source: str) -> list[Row]:
    records, required = iter(records), ("path", *labelled)
    header = [cell.strip().casefold() for cell in next(records)[1]]
    _check_header(header, required, source)
    width = max(index for index, name in enumerate(header) if name) + 1
    rows, faults = [], []
    first_seen: dict[str, str] = {}
    for where, raw in records:
        cells = [cell.strip() for cell in raw]
        if not any(cells):
            continue
        cell = dict.fromkeys(_COLUMNS, "") | dict(zip(header, cells))
        path, split = _locate(base, cell["path"]), cell["split"].casefold()
        if any(cells[width:]):
            faults.append(f"{where} has more cells than the header; quote any that hold a comma")
        elif any("\n" in cell[name] for name in _COLUMNS):
            faults.append(f"{where} has a cell that runs over several lines; is a quote left open?")
        elif empty := [name for name in required if not cell[name]]:
            faults.append(f"{where} has no {empty[0]}")
        elif split and split not in SPLIT_NAMES:
            faults.append(f"{where} has the split '{cell['split']}'; use train, val or test")
        elif not os.path.isfile(path):  # noqa: PTH113 (Path raises on a name that is too long)
            faults.append(f"{where} names a missing file, {path}")
        elif labelled and path in first_seen:
            faults.append(f"{where} repeats the file of {first_seen[path]}, {cell['path']}")
        else:
            first_seen[path] = where
            named = [cell[name] for name in ("label", "domain", "group")]
            named += [SPLIT_NAMES.get(split, ""), PICKED * (cell["drawn"].casefold() == PICKED)]
            rows.append(Row(ImageFile(path), path, *named))
    if faults:
        raise PyvilError(f"in {source}:\n  " + listing(faults, separator="\n  "))
    if not rows:
        raise PyvilError(f"{source} has a header but no rows")
    return rows


def _check_header(header: list[str], required: Sequence[str], source: str) -> None:
    if missing := [name for name in required if name not in header]:
        raise PyvilError(
            f"{source} has no column {listing(missing)}. It needs {listing(required)}, "
            f"and has: {listing([repr(name[:40]) for name in header], 10)}."
        )
    for name in _COLUMNS:
        if header.count(name) > 1:
            raise PyvilError(f"{source} has two columns called '{name}'")
        near = [other for other in header if re.fullmatch(_SYNONYMS.get(name, name), other)]
        near += difflib.get_close_matches(name, set(header) - set(_COLUMNS), 1, 0.75)
        if name not in header and near:
            warn(f"{source}: the column '{near[0]}' is ignored. Did you mean '{name}'?")


def _locate(base: Path, cell: str) -> str:
    return str(base / cell.replace("\\", "/"))

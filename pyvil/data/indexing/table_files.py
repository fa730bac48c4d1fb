"""The cells of a CSV or Excel file, as text, from its header on."""

import csv
import io
import itertools
import zipfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from pyvil.data.indexing.columns import folded
from pyvil.errors import PyvilError, listing

MAX_MANIFEST_BYTES, MAX_WORKBOOK_BYTES = 2**30, 2**27
WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
_HEADER_WITHIN = 30

#: Where each record stands, and its cells.
Records = Iterable[tuple[str, Sequence[str]]]


def read_records(path: Path, wanted: Collection[str]) -> Records:
    """The header is the first line that holds the most ``wanted`` names."""
    if path.suffix.lower() in WORKBOOKS:
        return _workbook_records(path, wanted)
    return _csv_records(read_text(path), path, wanted)


def read_text(path: Path) -> str:
    if path.stat().st_size > MAX_MANIFEST_BYTES:
        raise PyvilError(f"{path} is over the limit of 1 GiB for a manifest. Split or sample it.")
    try:
        return path.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise PyvilError(
            f"{path} is not UTF-8 text (byte {error.start}). Save it as 'CSV UTF-8'."
        ) from error


def _csv_records(text: str, path: Path, wanted: Collection[str]) -> Iterator[tuple[str, list[str]]]:
    stream = io.StringIO(text, newline="")
    lines = list(itertools.islice(stream, _HEADER_WITHIN))

    def fitness(candidate: tuple[int, str]) -> tuple[int, int]:
        """Where no name is known, the first line at its most cells is the header to complain of."""
        cells = [cell.strip().strip('"') for cell in lines[candidate[0]].split(candidate[1])]
        return _found(cells, wanted), 0 if candidate[0] else len(cells)

    if not lines:
        raise PyvilError(f"{path} is empty")
    start, delimiter = max(itertools.product(range(len(lines)), ",;\t|"), key=fitness)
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


def _workbook_records(path: Path, wanted: Collection[str]) -> Records:
    try:
        if _unpacked_size(path) > MAX_WORKBOOK_BYTES:
            raise PyvilError("unpacked, it is over the limit of 128 MiB for a workbook")
        with pd.ExcelFile(path, "openpyxl", engine_kwargs={"read_only": False}) as book:
            for sheet in book.book.worksheets:
                _unmerge(sheet)
            sheets = book.parse(None, header=None, dtype=object, na_filter=False)
    except Exception as error:  # A damaged workbook may raise anything.
        raise PyvilError(f"cannot read {path}: {error}. Save it as 'CSV UTF-8'.") from error
    tables = {name: sheet.map(_cell_text).to_numpy().tolist() for name, sheet in sheets.items()}
    found = {
        (name, start): _found(cells, wanted)
        for name, rows in tables.items()
        for start, cells in enumerate(rows[:_HEADER_WITHIN])
    }
    if not found:
        raise PyvilError(f"{path} is empty")
    name, start = max(found, key=found.__getitem__)
    rivals = {each for (each, _), count in found.items() if count == found[name, start] > 0}
    if len(rivals) > 1:
        raise PyvilError(
            f"{path} has such a table in the sheets {listing(sorted(rivals))}. Keep one."
        )
    return [(f"row {number}", cells) for number, cells in enumerate(tables[name], 1)][start:]


def _unmerge(sheet: Any) -> None:
    """A cell that is merged over several rows speaks for each of them."""
    for cells in list(sheet.merged_cells.ranges):
        sheet.unmerge_cells(cells.coord)
        for row in range(cells.min_row + 1, min(cells.max_row, sheet.max_row) + 1):
            sheet.cell(row, cells.min_col, sheet.cell(cells.min_row, cells.min_col).value)


def _unpacked_size(path: Path) -> int:
    if not zipfile.is_zipfile(path):
        return path.stat().st_size
    with zipfile.ZipFile(path) as archive:
        return sum(member.file_size for member in archive.infolist())


def _cell_text(value: Any) -> str:
    # pandas gives NaN for a cell that shows an error, which must not pass for a blank one.
    return (
        "#ERROR!"
        if pd.isna(value)
        else str(value).upper()
        if isinstance(value, bool)
        else str(value)
    )


def _found(cells: Iterable[str], wanted: Collection[str]) -> int:
    return len(set(map(folded, cells)).intersection(wanted))

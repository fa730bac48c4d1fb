"""The cells of a CSV or Excel file, as text, from its header on."""

import csv
import io
import itertools
import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from pyvil.data.indexing.columns import folded
from pyvil.data.indexing.workbooks import (
    UNCOMPUTED,
    DateText,
    column_letters,
    read_sheets,
)
from pyvil.errors import PyvilError, listing, warn
from pyvil.files import WORKBOOKS

MAX_MANIFEST_BYTES = 2**30
_HEADER_WITHIN = 30
_ERROR = re.compile(r"#(N/A|N/?V|NAME\?|[A-Z/0]{3,8}!)|Err:5[0-9]{2}")
_MONTH = "(Jan|Feb|Mar|Mrz|Apr|May|Mai|Jun|Jul|Aug|Sep|Oct|Okt|Nov|Dec|Dez)"
_SHORT_DATE = re.compile(rf"[0-9]{{1,2}}(-|\. ?){_MONTH}|{_MONTH}[- ][0-9]{{2}}")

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
        content = path.read_bytes()
        return content.decode(json.detect_encoding(content))  # Excel's 'Unicode Text' is UTF-16.
    except UnicodeDecodeError as error:
        raise PyvilError(
            f"{path} is not UTF-8 text (byte {error.start}). Save it as 'CSV UTF-8'."
        ) from error


def spoilt_cells(where: str, cells: Sequence[str], roles: Mapping[int, str]) -> list[str]:
    """What a spreadsheet has done to those cells of a record that pyvil relies on."""
    faults = []
    for index, role in roles.items():
        text = cells[index] if index < len(cells) else ""
        if text == UNCOMPUTED:
            fault = "a formula with no value. Open the file in a spreadsheet, and save it"
        elif _ERROR.fullmatch(text):
            fault = f"the error {text}"
        elif isinstance(text, DateText) and role != "domain":
            fault = f"the date or time {text}. Format the column as text, and type it again"
        else:
            continue
        faults.append(f"has as its {role}, in {column_letters(index)}{where.split()[-1]}, {fault}")
    return faults


def warn_of_dates(names: Iterable[str], source: str) -> None:
    """In a CSV file a date is only text, and may be meant."""
    if dates := sorted(filter(_SHORT_DATE.fullmatch, set(names))):
        warn(
            f"{source} has labels or groups such as '{dates[0]}', which a spreadsheet makes "
            "of 1-2. If they are no dates, format the column as text, and type them again."
        )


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
    tables = read_sheets(path)
    found = {
        (name, start): _found(cells, wanted)
        for name, rows in tables.items()
        for start, cells in enumerate(rows[:_HEADER_WITHIN])
        if any(cells)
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


def _found(cells: Iterable[str], wanted: Collection[str]) -> int:
    return len(set(map(folded, cells)).intersection(wanted))

"""The visible sheets of an Excel or OpenDocument workbook, as text."""

import datetime
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any
from xml.etree import ElementTree

from pyvil.errors import PyvilError, warn

MAX_WORKBOOK_BYTES, MAX_CELLS = 2**27, 20_000_000
#: Stands for a formula whose value the workbook lacks.
UNCOMPUTED = "#FORMULA"


class DateText(str):
    """A cell that the spreadsheet holds as a date or a time, whatever was typed into it."""


def read_sheets(path: Path) -> dict[str, list[list[str]]]:
    """Each sheet's rows, from cell A1."""
    from python_calamine import CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

    try:
        parts, sheets = _xml_parts(path), {}
        is_ods = "content.xml" in parts
        # Opened by content, since exports often have the extension of another format.
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as book:
            for each in book.sheets_metadata:
                if (each.typ, each.visible) == (SheetTypeEnum.WorkSheet, SheetVisibleEnum.Visible):
                    uncomputed = list(_uncomputed(parts, each.name))
                    sheet = book.get_sheet_by_name(each.name, load_merged_cells=not is_ods)
                    merged = [] if is_ods else sheet.merged_cell_ranges or []
                    sheets[each.name] = _rows(sheet, uncomputed, merged)
    except Exception as error:  # A damaged workbook may raise anything.
        raise PyvilError(
            f"cannot read {path} as an {path.suffix.lower()} workbook: {error}. "
            "Save it as 'CSV UTF-8'."
        ) from error
    if is_ods and re.search(rb'number-rows-spanned="(?!1")', parts["content.xml"]):
        warn(f"{path} has merged cells, which count for their first row only. Save it as .xlsx.")
    return sheets


def column_letters(index: int) -> str:
    """``A`` for 0, and ``AA`` for 26."""
    return (column_letters(index // 26 - 1) if index >= 26 else "") + chr(ord("A") + index % 26)


def _rows(sheet: Any, uncomputed: list[tuple[int, int]], merged: list[Any]) -> list[list[str]]:
    values = sheet.to_python(skip_empty_area=False, preserve_errors=True)
    rows = [list(map(_text, row)) for row in values]
    for row, column in uncomputed:
        rows += [[] for _ in range(row + 1 - len(rows))]
        rows[row] += [""] * (column + 1 - len(rows[row]))
        rows[row][column] = UNCOMPUTED
    # A cell that is merged over several rows speaks for each of them.
    for (top, column), (bottom, _) in merged:
        spanned = [cells for cells in rows[top : bottom + 1] if column < len(cells)]
        for cells in spanned[1:]:
            cells[column] = spanned[0][column]
    return rows


def _text(value: Any) -> str:
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        return DateText(value)
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(getattr(value, "value", value))  # An error is the text that it shows.


def _xml_parts(path: Path) -> dict[str, bytes]:
    """The XML of a zipped workbook, once it is found to be within the limit."""
    if path.stat().st_size <= MAX_WORKBOOK_BYTES:
        if not zipfile.is_zipfile(path):
            return {}
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) <= MAX_WORKBOOK_BYTES:
                names = [name for name in archive.namelist() if name.endswith((".xml", ".rels"))]
                return {PurePosixPath(name).name: archive.read(name) for name in names}
    raise PyvilError("unpacked, it is over the limit of 128 MiB for a workbook")


def _uncomputed(parts: dict[str, bytes], name: str) -> Iterator[tuple[int, int]]:
    """The row and column of each formula that a script wrote, and no spreadsheet has worked out.

    calamine takes these for blanks. It also makes room for the whole rectangle that a sheet's
    values span, so that is checked here first.
    """
    if "workbook.xml" not in parts:
        return
    book, links = (ElementTree.fromstring(parts[n]) for n in ("workbook.xml", "workbook.xml.rels"))
    sheet = next(each for each in book.iterfind(".//{*}sheet") if each.get("name") == name)
    key = next(value for attribute, value in sheet.items() if attribute.endswith("}id"))
    target = next(link.attrib["Target"] for link in links if link.get("Id") == key)
    # XlsxWriter stores 0 for every formula, and asks for them all to be worked out on loading.
    is_stale = book.find("{*}calcPr[@fullCalcOnLoad]") is not None
    height = width = 0
    for cell in ElementTree.fromstring(parts[PurePosixPath(target).name]).iterfind(".//{*}c"):
        if not len(cell) or not (place := re.fullmatch(r"([A-Z]+)([0-9]+)", cell.get("r", ""))):
            continue
        row, column = (
            int(place[2]),
            sum((ord(c) - 64) * 26**i for i, c in enumerate(place[1][::-1])),
        )
        height, width = max(height, row), max(width, column)
        if height * width > MAX_CELLS:
            raise PyvilError(f"with {place[0]}, '{name}' is over the limit of {MAX_CELLS:,} cells")
        if cell[0].tag.endswith("}f"):
            value = cell.findtext("{*}v") or ""
            if value in ("", "0") if is_stale else not value and cell.get("t") != "str":
                yield row - 1, column - 1

"""Reading manifests: tables that list image files, and PACS-style split lists."""

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

import pandas as pd

from pyvil.data.examples import Example, ImageFile
from pyvil.data.indexing.columns import ROLES, Columns, folded
from pyvil.data.indexing.exports import is_export, read_export
from pyvil.data.indexing.finding import Finder
from pyvil.data.indexing.index import Data, FileCount, Row, how_drawn
from pyvil.data.indexing.label_files import IMAGE_COLUMN, digest_in, named_image
from pyvil.data.indexing.labels import as_class, label_faults
from pyvil.data.indexing.table_files import (
    Records,
    read_records,
    read_text,
    spoilt_cells,
    warn_of_dates,
)
from pyvil.data.indexing.walking import walk
from pyvil.errors import PyvilError, listing

_MOST_FAULTS = 200
_ONE_LABEL = "pyvil takes one label an image, unless --findings names these columns"
_NO, _YES = ("", "0", "0.0", "0,0", "false", "no"), ("1", "1.0", "1,0", "true", "yes")

#: A line's row, and what is wrong with it.
_Line = tuple[Row, list[str]]


def manifest_rows(
    path: Path, required: Sequence[str], columns: Columns, classes: Sequence[str] | None = None
) -> list[Row]:
    """The rows of a table or an export, each of which must fill ``path`` and ``required``."""
    if is_export(path):
        records, columns = read_export(path, columns, "label" in required)
    else:
        records = read_records(path, columns.wanted)
    return _to_rows(records, required, path.parent, str(path), columns, classes)


def listed_rows(
    frame: pd.DataFrame,
    required: Sequence[str],
    base: Path,
    columns: Columns,
    classes: Sequence[str] | None = None,
) -> list[Row]:
    """The rows of a manifest held as a DataFrame, whose paths are relative to ``base``."""
    cells = frame.astype(object).where(frame.notna(), "").map(str)
    rows = ((f"row {index}", row) for index, *row in cells.itertuples())
    header = ("the header", [str(column) for column in frame.columns])
    return _to_rows(itertools.chain([header], rows), required, base, "the table", columns, classes)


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
            for number, line in enumerate(read_text(file).splitlines(), 1):
                if image := re.sub(r"\s+\d+$", "", line.strip()).replace("\\", "/"):
                    label = PurePosixPath(image).parent.name
                    records.append((f"{file.name} line {number}", (image, label, name[1], name[2])))
    if len(records) == 1:
        raise PyvilError(f"{lists} has no lists named like photo_train_kfold.txt")
    data = Data.from_rows(_to_rows(records, ("label", "domain"), root, str(lists), Columns(), None))
    unlisted = {Path(path) for path, _ in walk(root).images} - set(map(Path, data.table["path"]))
    counts = Counter(str(path.parent) for path in unlisted)
    data.passed_over = [FileCount(place, "unlisted", n) for place, n in sorted(counts.items())]
    return data


def _to_rows(
    records: Records,
    labelled: Sequence[str],
    base: Path,
    source: str,
    columns: Columns,
    classes: Sequence[str] | None,
) -> list[Row]:
    records = iter(records)
    reader = _LineReader(next(records)[1], labelled, base, source, columns)
    lines = [reader.read(where, raw) for where, raw in records if any(map(str.strip, raw))]
    is_from_a_page = reader.digest_place is not None
    if is_from_a_page and classes and label_faults({row.label for row, _ in lines}, classes):
        source += ", which was edited or is from a page of another run"
    _refuse_faults(lines, source, classes)
    rows = [row for row, _ in lines]
    warn_of_dates((name for row in rows for name in (row.label, row.group)), source)
    splits = columns.splits(((row.line, row.split) for row in rows), source, bool(labelled))
    return [row._replace(split=splits[row.split]) for row in rows]


class _LineReader:
    """Reads the lines under one header. Each must fill ``path`` and the ``labelled`` roles."""

    def __init__(
        self,
        header: Sequence[str],
        labelled: Sequence[str],
        base: Path,
        source: str,
        columns: Columns,
    ) -> None:
        self.header, self.source = [cell.strip() for cell in header], source
        self.finder = Finder(base, columns.image_folder)
        # A public table seldom names a site, and is then one domain.
        needed = ["path", *labelled[: 1 if columns else None]]
        self.places = places = columns.positions(self.header, needed, source)
        self.lone_domain = Path(source).stem if labelled and "domain" not in places else ""
        self.required = [role for role in ("path", *labelled) if role in places]
        self.roles = {index: role for role, found in places.items() for index in found}
        named = {index: name for index, name in enumerate(self.header) if name}
        self.width = max(named) + 1
        self.digest_place = next((i for i, n in named.items() if folded(n) == IMAGE_COLUMN), None)
        used = {index for role in ROLES[:4] for index in places.get(role, [])}
        self.others = [(name, index) for index, name in named.items() if index not in used]
        self.may_repeat, self.first_seen = not labelled, dict[str, str]()

    def read(self, where: str, raw: Sequence[str]) -> _Line:
        cells = [cell.strip() for cell in raw] + [""] * (self.width - len(raw))
        cell = dict.fromkeys(ROLES, "") | {role: cells[at[0]] for role, at in self.places.items()}
        faults: list[str] = []
        if len(one_each := self.places.get("label", [])) > 1:
            cell["label"], faults = _marked_class({self.header[i]: cells[i] for i in one_each})
        example, paths = self._image(cell["path"], cells)
        example.listed_at = f"{self.source} {where}"
        if any(cells[self.width :]):
            faults = ["has more cells than the header; quote any that hold a comma"]
        elif any("\n" in text for text in cell.values()):
            faults = ["has a cell that runs over several lines; is a quote left open?"]
        elif spoilt := spoilt_cells(where, raw, self.roles):
            faults, cell["label"] = spoilt, ""
        else:
            faults = faults or [f"has no {role}" for role in self.required if not cell[role]]
            faults += self._path_faults(where, cell["path"], paths)
        named = cell["label"], cell["domain"] or self.lone_domain, cell["group"], cell["split"]
        kept = tuple((name, cells[index]) for name, index in self.others)
        return Row(example, example.path, *named, how_drawn(cell["drawn"]), kept, where), faults

    def _image(self, name: str, cells: Sequence[str]) -> tuple[Example, list[str]]:
        """The line's image, and every file that it may be."""
        paths = self.finder.find(name) if name else []
        if self.digest_place is not None and (digest := digest_in(cells[self.digest_place])):
            example = named_image(name, digest, paths, self.source)
            return example, [example.path]
        return ImageFile(paths[0] if paths else ""), paths

    def _path_faults(self, where: str, name: str, paths: list[str]) -> list[str]:
        if name and len(paths) != 1:
            return [self.finder.fault(name, paths)]
        if paths and not self.may_repeat and self.first_seen.setdefault(paths[0], where) != where:
            return [f"repeats the file of {self.first_seen[paths[0]]}, {name}"]
        return []


def _marked_class(marks: dict[str, str]) -> tuple[str, list[str]]:
    """From a cell for each class: the one that is marked, and any faults."""
    if odd := [f"{text} for {n}" for n, text in marks.items() if text.casefold() not in _NO + _YES]:
        return "", [f"has {listing(odd)}, where 0 or 1 belongs"]
    marked = [name for name, text in marks.items() if text.casefold() in _YES]
    if len(marked) > 1:
        return "", [f"is marked as {' and '.join(marked)}: {_ONE_LABEL}"]
    return (marked or [""])[0], []


def _refuse_faults(lines: list[_Line], source: str, classes: Sequence[str] | None) -> None:
    """One message has every fault of the table, in the order of its lines."""
    if not lines:
        raise PyvilError(f"{source} has a header but no rows")
    labels = {row.label for row, _ in lines}
    wrong = label_faults(labels, classes)
    if not wrong and not any(faults for _, faults in lines):
        return
    # Alone, another class is no fault. Among faults it may well be one more.
    others = {
        n for n in labels - {""} if classes is not None and as_class(n, classes) not in classes
    }
    wrong = {
        n: f"the run has no class '{n}'; if it stays, it counts as an error" for n in others
    } | wrong
    messages = []
    for row, faults in lines:
        messages += [f"{row.line} {fault}" for fault in faults]
        if row.label in wrong:
            messages.append(f"{row.line}: {wrong[row.label]}")
    raise PyvilError(f"in {source}:\n  " + listing(messages, _MOST_FAULTS, "\n  "))

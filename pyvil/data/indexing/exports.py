"""What labelling tools export, as tables: Label Studio's JSON and CSV, and CVAT's XML."""

import json
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from pyvil.data.decoding.file_types import SUFFIXES, suffix_of
from pyvil.data.indexing.columns import ROLES, Columns, folded
from pyvil.data.indexing.table_files import Records, read_records, read_text
from pyvil.errors import PyvilError, listing, warn

EXPORTS = (".json", ".xml")
#: What Label Studio adds to a task's own columns.
_BOOKKEEPING = {
    *("id", "annotator", "annotation_id", "created_at", "updated_at"),
    *("lead_time", "was_cancelled", "agreement"),
}

#: Where each annotation stands, and its cells by name.
_Entries = list[tuple[str, dict[str, str]]]


def is_export(source: Any) -> bool:
    """Whether this names a labelling tool's file."""
    if not isinstance(source, str | os.PathLike) or not (path := Path(source)).is_file():
        return False
    if path.suffix.lower() not in (".csv", ".tsv"):
        return path.suffix.lower() in EXPORTS
    with path.open("rb") as file:
        start = file.read(2**12).replace(b"\0", b"").lower()  # UTF-16 has zeros between letters.
    return bool(re.search(rb"annotation_id.*lead_time|lead_time.*annotation_id", start))


def read_export(path: Path, columns: Columns, is_labelled: bool) -> tuple[Records, Columns]:
    """A record for each distinct answer on an image, and the names of its columns.

    :param is_labelled: leave out the images that were skipped, or that nobody has reached.
    """
    try:
        read = {".json": _from_json, ".xml": _from_xml}.get(path.suffix.lower(), _from_csv)
        entries, questions = read(path)
    except PyvilError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, SyntaxError) as error:
        raise PyvilError(
            f"cannot read {path} as Label Studio's JSON or as 'CVAT for images' XML ({error}). "
            "Export one of those, or a CSV file."
        ) from error
    header = list(dict.fromkeys(name for _, cells in entries for name in cells))
    pictures = [name for name in header if any(_is_address(c.get(name, "")) for _, c in entries)]
    questions = [n for n in questions if n not in pictures and folded(n) not in ROLES[2:]]
    image = columns.path_column or _the_one("path", pictures, "image", path)
    label = columns.label_column or _the_one("label", questions, "choice", path)
    # Several people may have answered for one image. Those who differ are named later, by line.
    answers: dict[str, dict[str, tuple[str, list[str]]]] = {}
    for where, cells in entries:
        by_name = {folded(name): text for name, text in cells.items()}
        record = where, [cells.get(name, "") for name in header]
        given = answers.setdefault(by_name.get(folded(image), where), {})
        given.setdefault(by_name.get(folded(label), where if columns.label_column else ""), record)
    records = [
        record
        for given in answers.values()
        for answer, record in given.items()
        if answer or (len(given) == 1 and not is_labelled)
    ]
    if not records:
        raise PyvilError(f"no image of {path} has a label")
    if is_labelled and (blank := sum(not any(given) for given in answers.values())):
        warn(f"{blank:,} images of {path} have no label, and are left out")
    folder = columns.image_folder or path.parent
    named = replace(columns, path_column=image, label_column=label, image_folder=folder)
    return [("the header", header), *records], named


def _the_one(role: str, names: list[str], usual: str, path: Path) -> str:
    if found := [name for name in names if len(names) == 1 or folded(name) in (role, usual)]:
        return found[0]
    if not names:
        missing = "names no image" if role == "path" else "has no label for a whole image"
        raise PyvilError(f"{path} {missing}. pyvil reads Label Studio's choices and CVAT's tags.")
    raise PyvilError(f"{path} has the columns {listing(names)}. Choose one with {role}_column.")


def _is_address(text: str) -> bool:
    return any(suffix_of(part) in SUFFIXES for part in text.split("?"))


def _from_csv(path: Path) -> tuple[_Entries, list[str]]:
    (_, header), *records = read_records(path, _BOOKKEEPING)
    return _flat([(where, dict(zip(header, cells))) for where, cells in records if any(cells)])


def _from_json(path: Path) -> tuple[_Entries, list[str]]:
    tasks = json.loads(read_text(path))
    tasks = [tasks] if isinstance(tasks, dict) else tasks
    numbered = [(f"task {task.get('id', index)}", task) for index, task in enumerate(tasks, 1)]
    if not any("data" in task for task in tasks):  # JSON-MIN
        return _flat(numbered)
    entries, questions = [], dict[str, str]()
    for where, task in numbered:
        for answer in list(_answers(task)) or [{}]:
            entries.append((where, {n: _cell(v) for n, v in (task["data"] | answer).items()}))
            questions |= answer
    return entries, list(questions)


def _answers(task: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """People's choices, by the name of the question. A model's ``predictions`` are no labels."""
    for annotation in task.get("annotations", task.get("completions")) or []:
        if not annotation.get("was_cancelled"):
            results = [each for each in annotation["result"] if each.get("type") == "choices"]
            # A choice that has a place in the image is about a region.
            yield {
                r.get("from_name") or "choice": r["value"] for r in results if "x" not in r["value"]
            }


def _flat(rows: list[tuple[str, dict[str, Any]]]) -> tuple[_Entries, list[str]]:
    """A row for each annotation, where the task's data and the answers look alike."""
    entries = []
    for where, row in rows:
        cells = {n: _cell(value) for n, value in row.items() if folded(n) not in _BOOKKEEPING}
        if folded(row.get("was_cancelled")) == "true":
            cells = {n: text for n, text in cells.items() if _is_address(text) or n in ROLES[2:]}
        entries.append((where, cells))
    regions = {n for _, cells in entries for n, text in cells.items() if text.startswith("[{")}
    return entries, list(dict.fromkeys(n for _, c in entries for n in c if n not in regions))


def _from_xml(path: Path) -> tuple[_Entries, list[str]]:
    entries, root = [], ElementTree.fromstring(read_text(path))
    for image in root.iterfind("image"):
        cells = {n.get("name", ""): n.text or "" for n in image.iterfind("tag/attribute")}
        cells["label"] = _cell(sorted({tag.attrib["label"] for tag in image.iterfind("tag")}))
        # The export of a project has each subset's images in a folder of its own.
        name = "/".join(filter(None, [image.get("subset"), image.attrib["name"]]))
        entries.append((f"image {image.get('id')}", cells | {"path": name}))
    return entries, ["label"] if root.find("image/tag") is not None else []


def _cell(value: Any) -> str:
    """Several choices become a JSON list."""
    if isinstance(value, str) and value.startswith('{"choices"'):
        value = json.loads(value)
    if isinstance(value, dict) and "choices" in value:
        value = value["choices"]
    if isinstance(value, list) and all(isinstance(each, str) for each in value) and len(value) < 2:
        value = "".join(value)
    is_nested = isinstance(value, list | dict)
    return (
        json.dumps(value, ensure_ascii=False) if is_nested else "" if value is None else str(value)
    )

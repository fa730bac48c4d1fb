"""Labels that say yes or no to several findings, or leave some unknown.

Once read, such a label is a JSON object of those that are known: ``{"road": 1, "water": 0}``.
"""

import json
import re
from collections.abc import Sequence

import pandas as pd

from pyvil.data.indexing.columns import folded
from pyvil.data.indexing.index import Data, whole_number
from pyvil.data.indexing.labels import near_class
from pyvil.errors import PyvilError, listing

NO, YES = ANSWERS = ("no", "yes")
_CELLS = dict.fromkeys(["0", "no", "n", "false"], 0) | dict.fromkeys(["1", "yes", "y", "true"], 1)
_UNKNOWN = {"unknown", "na", "n/a", "nan", "unsure", *ANSWERS}
_NOTHING = {"none", "no finding", "no findings", "nothing", "normal"}


def with_findings(data: Data, names: Sequence[str], label_column: str = "label") -> Data:
    """From a column for each finding, or else from labels such as ``road|water``."""
    rows, wanted = data.rows, {folded(name): name for name in names}
    cells = [{folded(column): text.strip() for column, text in row.others} for row in rows]
    marks = [{wanted[key]: own[key] for key in wanted if own.get(key)} for own in cells]
    if any(marks):
        labels = _from_columns(data, marks)
    else:
        given = [row.label or own.get(folded(label_column), "") for row, own in zip(rows, cells)]
        is_read = all(text.startswith("{") or text in ("", *ANSWERS) for text in given)
        labels = given if is_read else _from_lists(data.with_labels(given), names)
    spent = {*wanted, folded(label_column)}
    others = [tuple(cell for cell in row.others if folded(cell[0]) not in spent) for row in rows]
    return _changed(data, label=labels, others=others)


def of_finding(data: Data, name: str) -> Data:
    """With the labels ``no``, ``yes``, and a blank where that finding is unknown."""
    answers = {
        label: dict(enumerate(ANSWERS)).get(known(label).get(name, -1), "")
        for label in set(data.table["label"]) - set(ANSWERS)
    }
    return _changed(data, label=[answers.get(label, label) for label in data.table["label"]])


def known(label: str) -> dict[str, int]:
    """What a label that has been read says of each finding."""
    return json.loads(label) if label.startswith("{") else {}


def _from_columns(data: Data, marks: list[dict[str, str]]) -> list[str]:
    values = [{n: _CELLS.get(whole_number(folded(x))) for n, x in own.items()} for own in marks]
    odd = [
        [f"'{own[n]}' for {n}" for n in own if read[n] is None] for own, read in zip(marks, values)
    ]
    data.refuse(
        [each and f"has {listing(each)}, where 1, 0 or a blank for unknown belongs" for each in odd]
    )
    return [json.dumps(own) if own else "" for own in values]


def _from_lists(data: Data, names: Sequence[str]) -> list[str]:
    """What a list leaves out is absent. It may also name findings that are not asked for."""
    wanted = {folded(name): name for name in names}
    lists = {label: _parts(label) for label in data.classes}
    if not any(not parts or parts & {*wanted, *_NOTHING} for parts in lists.values()):
        raise PyvilError(
            f"no column and no label names any of the findings {listing(names)}. Give each a "
            f"column of 1, 0 or blank, or write labels such as '{'|'.join(names[:2])}' and 'none'."
        )
    faults = {
        label: f"has '{part}'. Did you mean '{near}'?"
        if near
        else f"has '{label}', which is no finding"
        for label, parts in lists.items()
        for part in parts - wanted.keys()
        if (near := near_class(part, names)) or part in _UNKNOWN or not any(map(str.isalnum, part))
    }
    data.refuse([faults.get(label) for label in data.table["label"]])
    read = {
        label: json.dumps({name: int(key in parts) for key, name in wanted.items()})
        for label, parts in lists.items()
    }
    return [read.get(label, "") for label in data.table["label"]]


def _parts(label: str) -> set[str]:
    return {folded(part.strip(" []'\"")) for part in re.split("[|;,]", label)} - {""}


def _changed(data: Data, **columns: list) -> Data:
    table = data.table.assign(**{n: pd.Series(cells, dtype=object) for n, cells in columns.items()})
    return Data(table, data.origin, data.left_out, data.passed_over, data.barren)

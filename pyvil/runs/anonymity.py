"""Taking file names and patient ids out of what a run stores, and putting them back."""

from dataclasses import replace
from typing import Any

import pandas as pd

from pyvil.analysis.prediction import Prediction
from pyvil.data.indexing.index import Data
from pyvil.runs.ledger import Ledger

#: From an image's domain and the digest of its file, to its path, group and other cells.
Names = dict[tuple[str, str], tuple[str, str, Any]]
#: What stands for a path where the data was arrays: ``17`` or ``oslo[17]``.
_ROW_NUMBER = r"[0-9]+|.*\[[0-9]+\]"


def anonymous(prediction: Prediction, ledger: Ledger) -> Prediction:
    """With pseudonyms for groups, and without paths or the table's other columns."""
    images = prediction.images.drop(columns="others", errors="ignore")
    groups = pd.Series(ledger.pseudonyms(images), images.index, dtype=object)
    # Nothing later need recognise a source's patient here, so no guessed id leads to a label.
    numbered = [f"group {code + 1}" for code in pd.factorize(groups)[0]]
    groups = groups.mask((images["role"] == "source") & (groups != ""), numbered)
    return replace(prediction, images=without_paths(images).assign(group=groups))


def without_paths(table: pd.DataFrame) -> pd.DataFrame:
    is_number = table["path"].astype(object).str.fullmatch(_ROW_NUMBER).astype(bool)
    stand_ins = [f"image {digest[:8]}" for digest in table["digest"]]
    return table.assign(path=table["path"].astype(object).where(is_number, stand_ins))


def names_in(data: Data) -> Names:
    return {(r.domain, r.example.digest): (r.path, r.group, r.others) for r in data.rows}


def with_names(table: pd.DataFrame, names: Names) -> pd.DataFrame:
    """A row that ``names`` lacks stays as it is."""
    columns = [name for name in ("path", "group") if name in table]
    named = table.astype(dict.fromkeys(columns, object))
    keys = list(zip(table["domain"], table["digest"]))
    for place, column in enumerate(columns):
        values = [names[k][place] if k in names else old for k, old in zip(keys, table[column])]
        named[column] = pd.Series(values, table.index, dtype=object)
    others = [names[key][2] if key in names else () for key in keys]
    return named.assign(others=pd.Series(others, table.index, dtype=object))

"""Taking file names and patient ids out of what a run stores, and putting them back."""

from dataclasses import replace
from typing import Any

import pandas as pd

from pyvil.analysis.prediction import Prediction
from pyvil.data.bags import unbundled
from pyvil.data.indexing.index import Data
from pyvil.data.indexing.patients import plain_id
from pyvil.runs.keys import Pseudonyms
from pyvil.runs.ledger import own_ids

#: From an image's domain and the digest of its file, to its path, group and other cells.
Names = dict[tuple[str, str], tuple[str, str, Any]]


def anonymous(prediction: Prediction, salt: str) -> Prediction:
    """With pseudonyms for groups, and without paths or the table's other columns."""
    images = prediction.images.drop(columns="others", errors="ignore")
    if "evidence" in images:
        images["evidence"] = [
            digest and f"image {digest[:8]}" for digest in images["evidence_digest"]
        ]
    # Nothing later need recognise a source's patient here, so a number will do.
    numbers = [f"group {code + 1}" for code in pd.factorize(images["group"])[0]]
    groups = images["group"].mask(images["group"] != "", numbers).astype(object)
    ids = own_ids(images)
    if (is_new := (ids != "") & (images["role"] != "source").to_numpy()).any():
        pseudonyms = Pseudonyms.new(salt)
        groups[is_new] = [pseudonyms.of(plain_id(name)) for name in ids[is_new]]
    return replace(prediction, images=without_paths(images).assign(group=groups))


def without_paths(table: pd.DataFrame) -> pd.DataFrame:
    """An array's row keeps its number. Only there is the stored content the picture itself."""
    stand_ins = [f"image {digest[:8]}" for digest in table["digest"]]
    is_array = table["digest"] == table["picture"]
    return table.assign(path=table["path"].astype(object).where(is_array, stand_ins))


def names_in(data: Data) -> Names:
    """Of any bags, and of their images too."""
    parts = dict.fromkeys([data, unbundled(data, "")])
    rows = (each for part in parts for each in zip(part.rows, part.digests))
    return {(row.domain, digest): (row.path, row.group, row.others) for row, digest in rows}


def with_names(table: pd.DataFrame, names: Names) -> pd.DataFrame:
    """A row that ``names`` lacks stays as it is."""
    columns = [name for name in ("path", "group") if name in table]
    named = table.astype(dict.fromkeys(columns, object))
    keys = list(zip(table["domain"], table["digest"]))
    for place, column in enumerate(columns):
        values = [names[k][place] if k in names else old for k, old in zip(keys, table[column])]
        named[column] = pd.Series(values, table.index, dtype=object)
    if "evidence" in table:
        shown = zip(zip(table["domain"], table["evidence_digest"]), table["evidence"])
        named["evidence"] = [names[key][0] if key in names else old for key, old in shown]
    others = [names[key][2] if key in names else () for key in keys]
    return named.assign(others=pd.Series(others, table.index, dtype=object))

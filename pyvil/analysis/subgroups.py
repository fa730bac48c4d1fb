"""Splitting images by any column of their table."""

from pathlib import PurePath

import numpy as np
import pandas as pd

from pyvil.data.indexing.columns import folded
from pyvil.data.indexing.index import natural_order
from pyvil.errors import PyvilError, unknown

BLANK = "(blank)"
#: A column of numbers with more values than the first is cut at its quartiles.
_MOST_NUMBERS, _MOST_VALUES = 10, 100


def other_columns(images: pd.DataFrame) -> pd.DataFrame:
    """The input's columns that pyvil has no use for, as text."""
    cells = [dict(pairs) for pairs in images.get("others", [()] * len(images))]
    return pd.DataFrame(cells, images.index, dtype=object).fillna("")


def column_of(images: pd.DataFrame, name: str) -> pd.Series:
    """One of the input's columns; ``folder`` is the one that each file lies in."""
    own = images[[n for n in ("label", "domain", "group") if n in images and images[n].any()]]
    columns = {folded(n): cells for n, cells in [*other_columns(images).items(), *own.items()]}
    if folded(name) in columns:
        return columns[folded(name)]
    if folded(name) == "folder":
        return images["path"].astype(object).map(lambda path: str(PurePath(path).parent))
    raise PyvilError(
        f"{unknown('column', name, [*columns, 'folder'])} A run stores no other column, so if its "
        "table has moved, pass that too."
    )


def subgroups(images: pd.DataFrame, name: str) -> dict[str, np.ndarray]:
    """A mask for each value of the column, or for each quarter of a range of numbers."""
    values = column_of(images, name).to_numpy()
    order, given = natural_order(set(values) - {""}), values != ""
    numbers = pd.to_numeric(pd.Series(values[given]).str.replace(",", "."), errors="coerce")
    if len(order) > _MOST_NUMBERS and np.isfinite(numbers).all():
        quarters = pd.qcut(numbers, 4, labels=False, duplicates="drop")
        names = numbers.groupby(quarters).agg(lambda part: f"{part.min():g} to {part.max():g}")
        values, order = values.copy(), list(names)
        values[given] = names[quarters]
    if len(order) > _MOST_VALUES:
        raise PyvilError(
            f"the column '{name}' has {len(order):,} values, and at most {_MOST_VALUES} can split "
            "the metrics. For patients, see `by_group`."
        )
    return {each or BLANK: values == each for each in [*order, ""] if (values == each).any()}

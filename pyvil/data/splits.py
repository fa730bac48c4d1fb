"""Seeded, stratified validation splits of the source domains."""

import math

import numpy as np
import pandas as pd

from pyvil.data.indexing.index import Data
from pyvil.data.indexing.patients import patient_keys
from pyvil.errors import PyvilError
from pyvil.files import fingerprint


def split_sources(
    sources: Data, val_fraction: float, seed: int, by_content: bool = True
) -> tuple[Data, Data]:
    """Training and validation examples; rows marked ``test`` are in neither.

    Given splits are kept. Elsewhere, and in a domain that marks no validation rows, each class of
    each domain gives up ``val_fraction`` of its groups; an image without a group is one by itself.

    Rows are drawn and returned in the order of their digests. Without ``by_content`` they are taken
    in the order given.
    """
    sources = sources.in_content_order() if by_content else sources
    table = sources.table
    split = table["split"].to_numpy()
    has_validation = (table["split"] == "val").groupby(table["domain"]).transform("any")
    # Keeping different domains' namesakes together costs nothing, unless a given split parts them.
    groups = patient_keys(table) if _in_two_splits(table["group"], split) else table["group"]
    if mixed := _in_two_splits(groups, split):
        raise PyvilError(f"the group '{mixed[0]}' is in more than one split. Give it one.")
    unit = np.where(groups == "", "image " + table.index.astype(str), groups)
    is_kept = (split != "") & ((split != "train") | has_validation.to_numpy())
    side = dict(zip(unit[is_kept], split[is_kept]))

    # A group counts for the domain and class of its first image.
    units = table.assign(unit=unit)[~pd.Series(unit).isin(side)].drop_duplicates("unit")
    for cell, members in units.groupby(["domain", "label"])["unit"]:
        # Seeded by name, so that a cell's split does not depend on what else is in the data.
        rng = np.random.default_rng(int(fingerprint(seed, cell), 16))
        count = min(math.ceil(val_fraction * len(members) - 1e-9), len(members) - 1)
        for rank, member in enumerate(rng.permutation(members.to_numpy())):
            side[member] = "val" if rank < count else "train"
    if "val" not in side.values():  # No domain has a class twice, so the fullest gives one up.
        for _, rows in units.groupby("label"):
            left = rows["domain"].map(
                units["domain"][units["unit"].map(side) == "train"].value_counts()
            )
            if len(rows) > 1 and left.max() > 1:
                side[rows["unit"].iloc[left.argmax()]] = "val"

    split = np.array([side[name] for name in unit])
    train, validation = sources.select(split == "train"), sources.select(split == "val")
    if missing := set(sources.domains) - set(train.domains):
        raise PyvilError(f"the domain '{min(missing)}' has no training rows. Hold it out.")
    if not len(validation):
        raise PyvilError("too few images for validation: some class needs two images or groups")
    return train, validation


def _in_two_splits(groups: pd.Series, split: np.ndarray) -> list[str]:
    given = pd.Series(split, groups.to_numpy())[(split != "") & (groups != "").to_numpy()]
    return list(given.groupby(level=0).nunique().loc[lambda count: count > 1].index)

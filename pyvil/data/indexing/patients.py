"""Which images show the same patient."""

import re
from itertools import combinations

import pandas as pd

from pyvil.data.decoding.dicom_files import patient_of
from pyvil.data.decoding.formats import is_dicom
from pyvil.data.examples import ImageFile
from pyvil.data.indexing.index import Data
from pyvil.errors import listing, warn

_RUNNING_NUMBER = re.compile(r"\D*([0-9]{1,12})")


def group_by_patient(data: Data, for_scoring: bool = False, expect_one: bool = False) -> Data:
    """Fill in, for each DICOM file of ``data`` that has no group, its patient id.

    An anonymiser may give everyone one id, and a single group cannot be split. So a domain with one
    id goes without groups, unless it is ``for_scoring``, where one patient is the safe reading.

    :param expect_one: one patient is nothing to warn of.
    """
    found = {
        index: (row.domain, *patient_of(row.example.path))
        for index, row in enumerate(data.rows)
        if not row.group and isinstance(row.example, ImageFile) and is_dicom(row.example.path)
    }
    rows = pd.DataFrame(found.values(), found.keys(), ["domain", "id", "issuer"], dtype=object)
    if (rows := rows[rows["id"] != ""]).empty:
        return data
    # Some of a patient's files may lack the tag that the others have.
    issuer = rows["issuer"].mask(
        rows["issuer"] == "", rows.groupby(["domain", "id"])["issuer"].transform("max")
    )
    rows["group"] = rows["id"].mask(issuer != "", rows["id"] + " (" + issuer + ")")
    alone = [n for n, ids in rows.groupby("domain")["group"] if len(ids) > 1 == ids.nunique()]
    if alone and not expect_one:
        outcome = "they count as one patient" if for_scoring else "training cannot split by it"
        warn(
            f"all DICOM files of {listing(alone)} have one patient id, so {outcome}. "
            "If they show several patients, give each one's group in a CSV."
        )
        rows = rows if for_scoring else rows[~rows["domain"].isin(alone)]
    data.table.loc[rows.index, "group"] = patient_keys(rows)
    return data


def counts_separately(table: pd.DataFrame) -> bool:
    """Whether the domains number their patients themselves, so that an id is only theirs.

    It shows in two domains that both count from the start, and so share most of the smaller one's
    ids. Otherwise an id in two domains is one patient who was seen at both.
    """
    grouped = table[table["group"] != ""].groupby("domain")["group"]
    counters = [set(ids) for _, ids in grouped if _counts_from_the_start(ids.drop_duplicates())]
    return any(2 * len(a & b) > min(len(a), len(b)) for a, b in combinations(counters, 2))


def patient_keys(table: pd.DataFrame) -> pd.Series:
    """Each row's group, with its domain before it where the domains count separately."""
    groups = table["group"]
    if not counts_separately(table):
        return groups
    return groups.mask(groups.map(is_running_number), table["domain"] + "/" + groups)


def is_running_number(group: str) -> bool:
    """Whether an id is one such as ``17``, ``P017`` or ``patient 17``."""
    return bool(_RUNNING_NUMBER.fullmatch(str(group)))


def _counts_from_the_start(ids: pd.Series) -> bool:
    numbers = [int(found[1]) for name in ids if (found := _RUNNING_NUMBER.fullmatch(str(name)))]
    return 2 * len(numbers) > len(ids) and min(numbers) <= len(ids)

"""Which images show the same patient."""

import re
import unicodedata
from itertools import combinations

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from pyvil.data.indexing.index import Data, whole_number
from pyvil.errors import PyvilError, listing, warn

#: The group of the labelled images that have none, at a site whose others do.
NO_ID = "(no id)"
_RUNNING_NUMBER = re.compile(r"\D*([0-9]{1,12})")
_ROUNDED = re.compile(r"[0-9]([.,][0-9]+)?E\+[0-9]{2}", re.IGNORECASE)
#: A spreadsheet keeps 15 digits of a number, and makes the rest 0.
#: It shows 6 digits of one that has 12 or more, and may save no others.
_CUT_SHORT = re.compile(r"[0-9]{15}0+|[0-9]{6}0{6,}")
_NUMBER = re.compile(r"[0-9]+|[0-9]{1,3}([, ][0-9]{3})+")


def with_settled_groups(data: Data, for_scoring: bool = False) -> Data:
    """With one spelling of each patient's id. What a spreadsheet has spoilt is refused."""
    data = group_by_patient(data, for_scoring)
    table = data.table
    ids = sorted(set(table["group"]) - {""})
    _refuse_lost_digits(ids)
    first: dict[str, str] = {}
    spelt = {name: first.setdefault(plain_id(name), name) for name in ids}
    table["group"] = table["group"].map(spelt | {"": ""}).astype(object)
    for domain, groups in table["group"][data.labelled].groupby(table["domain"]):
        _check_blanks(groups, f" of '{domain}'" if domain else "")
    return data


def with_blanks_as_one(data: Data) -> Data:
    """Where only some of a domain's labels name a patient, the rest could all be of one."""
    table = data.table
    has_id = (table["group"] != "") & data.labelled
    is_blank = (
        (table["group"] == "") & data.labelled & has_id.groupby(table["domain"]).transform("any")
    )
    return Data(table.assign(group=table["group"].mask(is_blank, NO_ID)))


def plain_id(name: str) -> str:
    """Without what a spreadsheet may add to an id, or take from it."""
    plain = unicodedata.normalize("NFKC", name).strip().casefold()
    plain = whole_number(re.sub(r"^='?\"(.*)\"$|^'", r"\1", plain))
    if _NUMBER.fullmatch(plain):
        return re.sub(r"\D", "", plain).lstrip("0") or "0"
    return plain


def spellings(name: str) -> list[str]:
    """All under which a ledger may have an id. A blank has none."""
    plain = plain_id(name)
    padded = [plain.zfill(width) for width in range(17)] if plain.isdecimal() else []
    return list(dict.fromkeys([plain, name, *padded])) if name else []


def units(data: Data, namesakes: bool = False) -> np.ndarray:
    """A number that rows share if they show one patient or one picture, in whatever domain.

    :param namesakes: also where the domains seem to number their own patients, as they may not.
    """
    keys = data.table["group"] if namesakes else patient_keys(data.table)
    rows = np.arange(len(data))
    first_of_patient = pd.Series(rows).groupby(keys).transform("min").where(keys != "", rows)
    links = np.r_[rows, rows], np.r_[first_of_patient, data.originals()]
    graph = coo_array((np.ones(2 * len(data)), links), shape=(len(data),) * 2)
    return connected_components(graph, directed=False)[1]


def group_by_patient(data: Data, for_scoring: bool = False, expect_one: bool = False) -> Data:
    """Fill in, for each DICOM file of ``data`` that has no group, its patient id.

    An anonymiser may give everyone one id, and a single group cannot be split. So a domain with one
    id goes without groups, unless it is ``for_scoring``, where one patient is the safe reading.

    :param expect_one: one patient is nothing to warn of.
    """
    blank = data.table.loc[data.table["group"] == "", ["domain", "example"]]
    found = {index: (domain, *example.patient()) for index, domain, example in blank.itertuples()}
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


def _refuse_lost_digits(ids: list[str]) -> None:
    spoilt = [name for name in ids if _ROUNDED.fullmatch(name)]
    long = [name for name in ids if len(plain_id(name)) >= 12 and plain_id(name).isdecimal()]
    if len(long) > 3 and all(_CUT_SHORT.fullmatch(plain_id(name)) for name in long):
        spoilt += long
    if spoilt:
        raise PyvilError(
            f"the group '{spoilt[0]}' is an id that a spreadsheet took for a number, and it has "
            "lost digits, so its patient cannot be recognised. Export the ids again, as text."
        )


def _check_blanks(groups: pd.Series, where: str) -> None:
    given = groups[groups != ""]
    if not 0 < len(given) < len(groups):
        return
    fault = f"{len(groups) - len(given):,} labelled images{where} have no group, and others do"
    if given.is_unique and 1 < len(given) <= len(groups) / 2:
        raise PyvilError(
            f"{fault}. Each id stands once, as when cells were merged over a patient's rows. "
            "Give every row its patient."
        )
    warn(f"{fault}. As evidence of a new site they count as one patient: give each its own.")

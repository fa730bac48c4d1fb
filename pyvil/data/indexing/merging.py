"""Merging what was given for one site, so that each image counts once."""

import difflib
import unicodedata
from collections.abc import Callable, Iterable, Sequence

from pyvil.data.decoding.pillow_files import UnreadableImage
from pyvil.data.indexing.index import PICKED, Data, Row, whole_number
from pyvil.errors import PyvilError, listing

#: The domain of a site whose files do not name it.
UNNAMED_SITE = "site"


def merge_site(rows: Sequence[Row], classes: Sequence[str] | None) -> Data:
    """One domain, with a row for each distinct content, in the order of their digests."""
    domains = {row.domain for row in rows} - {""}
    domain = domains.pop() if len(domains) == 1 else UNNAMED_SITE
    spelt = _spellings(rows, classes)
    rows = [row._replace(label=spelt[row.label], domain=domain, split="") for row in rows]
    return Data.from_rows(merge_copies(rows, _content))


def merge_copies(rows: Iterable[Row], identity: Callable[[Row], str]) -> list[Row]:
    """A row for each ``identity``, in their order, with all that its copies say of it."""
    copies: dict[str, list[Row]] = {}
    for row in sorted(rows, key=lambda row: (not row.label, not row.group, row.path, row.group)):
        copies.setdefault(identity(row), []).append(row)
    return [_merged(copies[key]) for key in sorted(copies)]


def near_class(name: str, classes: Iterable[str]) -> str | None:
    """The class of which ``name`` looks like a misspelling."""
    folded = {each.casefold(): each for each in classes}
    # Names that differ in a number, such as grade 3 and grade 4, differ on purpose.
    digits = list(filter(str.isdigit, name))
    alike = [each for each in folded if list(filter(str.isdigit, each)) == digits]
    nearest = difflib.get_close_matches(name.casefold(), alike, 1, 0.8)
    return folded[nearest[0]] if nearest else None


def _merged(copies: list[Row]) -> Row:
    first, labelled = copies[0], [row for row in copies if row.label]
    if other := next((row for row in labelled if row.label != first.label), None):
        raise PyvilError(
            f"one image has two labels: '{first.label}' as {first.path}, and '{other.label}' as "
            f"{other.path}. Keep one."
        )
    # A random sample stays whole if it happens to hold a pick.
    is_picked = bool(labelled) and all(row.drawn == PICKED for row in labelled)
    group = next((row.group for row in copies if row.group), "")
    return first._replace(group=group, drawn=PICKED if is_picked else "")


def _spellings(rows: Sequence[Row], classes: Sequence[str] | None) -> dict[str, str]:
    """Each label as the model spells it. One that is clearly another class stays as it is."""
    # A table with blank labels turns 1 into 1.0.
    known = {whole_number(name): name for name in classes or ()}
    spelt, faults = {}, []
    for label, path in {row.label: row.path for row in reversed(rows)}.items():
        name = unicodedata.normalize("NFC", label)
        spelt[label] = known.get(whole_number(name), name)
        if not label or classes is None or spelt[label] in classes:
            continue
        if near := near_class(name, classes):
            faults.append(f"{path}: unknown class '{name}'. Did you mean '{near}'?")
        elif not any(map(str.isalnum, name)):
            faults.append(f"{path}: '{name}' is no class. Leave the label blank if it is unknown.")
    if faults:
        raise PyvilError(listing(faults, 20, "\n"))
    return spelt


def _content(row: Row) -> str:
    try:
        return row.example.digest + row.example.exact_digest
    except UnreadableImage:  # It is named when the images are checked.
        return row.path

"""Merging what was given for one site, so that each image counts once."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from pyvil.data.decoding.pillow_files import UnreadableImage
from pyvil.data.indexing.columns import folded
from pyvil.data.indexing.index import CHOSEN, RANDOM, Data, Row
from pyvil.data.indexing.label_files import with_images
from pyvil.data.indexing.labels import as_class, label_faults
from pyvil.errors import PyvilError, listing

#: The domain of a site whose files do not name it.
UNNAMED_SITE = "site"


def merge_site(rows: Sequence[Row], classes: Sequence[str] | None, bags: str | None = None) -> Data:
    """One domain, with a row for each distinct content, in the order of their digests."""
    rows = with_images(rows)
    domains = {row.domain for row in rows} - {""}
    domain = domains.pop() if len(domains) == 1 else UNNAMED_SITE
    spelt = _spellings(rows, classes)
    rows = [row._replace(label=spelt[row.label], domain=domain, split="") for row in rows]
    data = Data.from_rows(merge_copies(rows, _within_bags(rows, bags) if bags else _content))
    # A frozen camera shows only in how many files have one content.
    files = Counter(content for content, _ in {(_content(row), row.path) for row in rows})
    data.table["copies"] = [files[_content(row)] for row in data.rows]
    return data


def merge_copies(rows: Iterable[Row], identity: Callable[[Row], str]) -> list[Row]:
    """A row for each ``identity``, in their order, with all that its copies say of it."""
    copies: dict[str, list[Row]] = {}
    for row in sorted(
        rows, key=lambda row: (not row.label, not row.group, row.path, row.group, row.line)
    ):
        copies.setdefault(identity(row), []).append(row)
    if conflicts := list(filter(None, map(_conflict, copies.values()))):
        lines = listing([f"one image has two labels: {each}" for each in conflicts], 200, "\n")
        raise PyvilError(f"{lines}\nKeep one label, and blank the other.")
    return [_merged(copies[key]) for key in sorted(copies)]


def _conflict(copies: list[Row]) -> str:
    """Where one image is given different labels, if it is."""
    if len({row.label for row in copies} - {""}) < 2:
        return ""
    places = (
        f"'{row.label}' in {row.example.listed_at or row.path}" for row in copies if row.label
    )
    return f"{copies[0].path} is " + ", and ".join(dict.fromkeys(places))


def _merged(copies: list[Row]) -> Row:
    first, labelled = copies[0], [row for row in copies if row.label]
    # A random sample stays whole if it happens to hold a pick.
    is_chosen = bool(labelled) and all(row.drawn in CHOSEN for row in labelled)
    is_sampled = any(row.drawn == RANDOM for row in copies)
    drawn = first.drawn if is_chosen else RANDOM if is_sampled else ""
    group = next((row.group for row in copies if row.group), "")
    others = {name: text for row in reversed(copies) for name, text in row.others if text}
    cells = tuple((dict(first.others) | others).items())
    return first._replace(group=group, drawn=drawn, others=cells)


def _spellings(rows: Sequence[Row], classes: Sequence[str] | None) -> dict[str, str]:
    """Each label as the model spells it. One that is clearly another class stays as it is."""
    paths = {row.label: row.path for row in reversed(rows)}
    if classes is None:
        return {label: as_class(label, []) for label in paths}
    if faults := label_faults(paths, classes):
        raise PyvilError(listing([f"{paths[n]}: {fault}" for n, fault in faults.items()], 20, "\n"))
    return {label: as_class(label, classes) for label in paths}


def _within_bags(rows: Sequence[Row], column: str) -> Callable[[Row], str]:
    """Several bags may hold one picture, such as a blank slice, and each keeps its own."""
    cells = {row: {folded(n): x for n, x in row.others}.get(folded(column), "") for row in rows}
    if not any(cells.values()):
        cells = {row: str(Path(row.example.path).absolute().parent) for row in rows}
    homes = Counter(content for content, _ in {(_content(r), b) for r, b in cells.items() if b})
    return lambda row: _content(row) + (cells[row] if homes[_content(row)] > 1 else "")


def _content(row: Row) -> str:
    try:
        return row.example.digest + row.example.exact_digest
    except UnreadableImage:  # It is named when the images are checked.
        return row.path

"""Merging what was given for one site, so that each image counts once."""

import unicodedata
from collections.abc import Sequence

from pyvil.data.decoding.pillow_files import UnreadableImage
from pyvil.data.indexing.index import Data, Row, whole_number
from pyvil.errors import PyvilError, unknown


def merge_site(rows: Sequence[Row], classes: Sequence[str] | None) -> Data:
    """One domain, with a row for each distinct content, in the order of their digests."""
    # A table with blank labels turns 1 into 1.0.
    known = {whole_number(name): name for name in classes or ()}
    domains = {row.domain for row in rows} - {""}
    domain = domains.pop() if len(domains) == 1 else "site"
    kept: dict[str, Row] = {}
    for row in sorted(rows, key=lambda row: (not row.label, not row.group, row.path, row.group)):
        label = unicodedata.normalize("NFC", row.label)
        if label and classes is not None:
            if whole_number(label) not in known:
                raise PyvilError(f"{row.path}: {unknown('class', label, classes)}")
            label = known[whole_number(label)]
        row = row._replace(label=label, domain=domain, split="")
        first = kept.setdefault(identity := _identity(row), row)
        if label and label != first.label:
            raise PyvilError(
                f"one image has two labels: '{first.label}' as {first.path}, and '{label}' as "
                f"{row.path}. Keep one."
            )
        kept[identity] = first._replace(group=first.group or row.group)
    return Data.from_rows(kept[identity] for identity in sorted(kept))


def _identity(row: Row) -> str:
    try:
        return row.example.digest + row.example.exact_digest
    except UnreadableImage:  # It is named when the images are checked.
        return row.path

"""Which pictures and patients a run has used, and how. It names neither."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import PurePath
from typing import Any

import numpy as np
import pandas as pd

from pyvil.data.indexing.index import Data
from pyvil.data.indexing.merging import UNNAMED_SITE
from pyvil.data.indexing.patients import is_running_number
from pyvil.files import fingerprint

TRAINING, VALIDATION, ADAPTATION, CALIBRATION = USES = (
    "training",
    "validation",
    "adaptation",
    "calibration",
)
SOURCE_USES, SITE_USES = USES[:2], USES[2:]
_ANYWHERE = ""


@dataclass(frozen=True)
class Ledger:
    """Of two uses of one picture or patient, the earlier in ``USES`` counts. ``""`` is unused."""

    #: Makes one patient's pseudonym differ between runs on different data.
    salt: str = ""
    #: Whether each site numbers its own patients, so that patient 1 is someone else at the next.
    ids_are_local: bool = False
    #: From the digest of a picture's pixels to its use.
    pictures: dict[str, str] = field(default_factory=dict)
    #: From a pseudonym, then the site to which that id belongs, to its use.
    patients: dict[str, dict[str, str]] = field(default_factory=dict)
    #: For a run of format 1, the domains under which its images may have been filed.
    filed_under: list[str] = field(default_factory=list)
    #: The sources that sent only a summary, and the :func:`folder_digests` of their images.
    summarised: list[str] = field(default_factory=list)
    folders: list[str] = field(default_factory=list)

    @classmethod
    def merged(
        cls, ledgers: Sequence["Ledger"], summarised: list[str], folders: list[str], salt: str
    ) -> "Ledger":
        """Of a run that is fitted to all the source images of these runs, and to some summaries."""
        first = ledgers[0] if ledgers else cls(salt)
        return replace(
            first,
            pictures={key: TRAINING for each in ledgers for key in each.pictures},
            patients={n: dict.fromkeys(places, TRAINING) for n, places in first.patients.items()},
            summarised=sorted({*summarised, *(n for each in ledgers for n in each.summarised)}),
            folders=sorted({*folders, *(digest for each in ledgers for digest in each.folders)}),
        )

    def uses(self, data: Data) -> np.ndarray:
        """For each row, how its picture or any picture of its patient was used."""
        rows, names = list(data.table.itertuples()), self.pseudonyms(data.table)
        own = [
            strongest([*self._picture_uses(row), self.patient_use(name, row.domain)])
            for row, name in zip(rows, names)
        ]
        if self.summarised:
            domains = data.table["domain"]
            folders = [rows[0] for key, rows in folder_digests(data).items() if key in self.folders]
            is_known = domains.isin([*self.summarised, *domains.iloc[folders]])
            own = [TRAINING if known else use for known, use in zip(is_known, own)]
        # A picture that was used gives its patient away, even if their id was not known then.
        shared: dict[tuple[str, str], str] = {}
        for row, use in zip(rows, own):
            if row.group:
                shared[row.domain, row.group] = strongest(
                    [use, shared.get((row.domain, row.group))]
                )
        found = [shared.get((row.domain, row.group), use) for row, use in zip(rows, own)]
        return np.array(found, dtype=object)

    def patient_use(self, pseudonym: str, domain: str) -> str:
        """How the patient who has this pseudonym in this domain was used."""
        return strongest(
            use
            for place, use in self.patients.get(pseudonym, {}).items()
            # A site's files need not name it, so a site without a name may be any earlier one.
            if place in (_ANYWHERE, domain)
            or (use in SITE_USES and UNNAMED_SITE in (place, domain))
        )

    def recording(self, data: Data, use: str) -> "Ledger":
        """The ledger, once these pictures and their patients have been used so."""
        return self.recording_table(data.table.assign(picture=data.pictures), use)

    def recording_table(self, table: pd.DataFrame, use: str) -> "Ledger":
        """The same from the columns ``picture``, ``domain`` and ``group``."""
        pictures = {key: strongest([use, self.pictures.get(key)]) for key in table["picture"]}
        patients, people = dict(self.patients), table.drop_duplicates(["domain", "group"])
        for row, name in zip(people.itertuples(), self.pseudonyms(people)):
            if name:
                is_local = self.ids_are_local and is_running_number(_own_id(row))
                place, places = row.domain if is_local else _ANYWHERE, patients.get(name, {})
                patients[name] = places | {place: strongest([use, places.get(place)])}
        return replace(self, pictures=self.pictures | pictures, patients=patients)

    def of_sources(self) -> "Ledger":
        """Without what any site gave."""
        patients = {
            name: kept
            for name, places in self.patients.items()
            if (kept := {place: use for place, use in places.items() if use in SOURCE_USES})
        }
        pictures = {key: use for key, use in self.pictures.items() if use in SOURCE_USES}
        return replace(self, pictures=pictures, patients=patients)

    def pseudonyms(self, table: pd.DataFrame) -> list[str]:
        """For each row, a keyed hash of its patient's id, or ``""``."""

        def hashed(name: str) -> str:
            text = name.encode(errors="surrogateescape")
            return hashlib.blake2b(text, digest_size=10, key=self.salt.encode()).hexdigest()

        return [row.group and hashed(_own_id(row)) for row in table.itertuples()]

    def _picture_uses(self, row: Any) -> Iterator[str | None]:
        yield self.pictures.get(row.example.picture)
        # Format 2 knew an image by its file's bytes, and format 1 by its domain and name as well.
        yield self.pictures.get(digest := row.example.digest)
        for domain in {row.domain, *self.filed_under} if self.filed_under else ():
            yield self.pictures.get(fingerprint(domain, PurePath(row.path).name, digest))


def folder_digests(data: Data) -> dict[str, np.ndarray]:
    """The rows of each class at each site, under one digest of all their pictures."""
    cells, pictures = data.table.groupby(["domain", "label"]).indices.values(), data.pictures
    return {fingerprint(sorted(set(pictures[rows]))): rows for rows in cells}


def strongest(uses: Iterable[str | None]) -> str:
    """The one of these uses that counts."""
    return min(filter(None, uses), key=USES.index, default="")


def _own_id(row: Any) -> str:
    """Less the domain that loading may have put before it."""
    return str(row.group).removeprefix(f"{row.domain}/")

"""Which pictures and patients a run has used, and how. It names neither."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import PurePath

import numpy as np
import pandas as pd

from pyvil.data.copies import find_copies
from pyvil.data.examples import Example
from pyvil.data.indexing.index import SHOWN, Data
from pyvil.data.indexing.merging import UNNAMED_SITE
from pyvil.data.indexing.patients import (
    NO_ID,
    counts_separately,
    is_running_number,
    plain_id,
    spellings,
)
from pyvil.files import fingerprint
from pyvil.runs.keys import Pseudonyms
from pyvil.runs.picture_filter import in_filter

USES = ("training", "validation", "adaptation", "calibration")
TRAINING, VALIDATION, ADAPTATION, CALIBRATION = USES
SOURCE_USES, SITE_USES = USES[:2], USES[2:]
_ANYWHERE = ""


@dataclass(frozen=True)
class Entry:
    """What one step used in one way. It is JSON."""

    use: str
    #: The pictures' digests and looks. Each list is sorted, so neither leads to a row of the other.
    pictures: list[str] = field(default_factory=list)
    looks: list[str] = field(default_factory=list)
    #: From a pseudonym to the sites at which that id is this patient's.
    patients: dict[str, list[str]] = field(default_factory=dict)
    #: Of those pseudonyms, sealed.
    salt: str = ""
    #: Whether each site numbers its own patients, so that patient 1 is someone else at the next.
    ids_are_local: bool = False
    #: The sources that sent only a summary, whose patients are unknown.
    summarised: list[str] = field(default_factory=list)
    #: Those summaries' filters of their pictures.
    filters: list[str] = field(default_factory=list)
    #: If ``pictures`` go by a file's domain and name as well, the domains that those may be.
    named_under: list[str] = field(default_factory=list)

    @property
    def is_locked(self) -> bool:
        """Whether it has patients, and the user lacks the key to them."""
        return bool(self.patients) and Pseudonyms.opened(self.salt) is None

    def holds(self, data: Data) -> np.ndarray:
        """For each row, whether its picture or its patient is among these."""
        table, known = data.table, set(self.pictures)
        held = np.array([not known.isdisjoint(keys) for keys in zip(data.pictures, data.digests)])
        held |= np.array([_has_most_of(known, example) for example in data.examples])
        held |= table["domain"].isin(self.summarised).to_numpy()
        for each in self.filters:
            held |= in_filter(each, data.pictures.tolist())
        for domain in self.named_under:
            keys = (fingerprint(domain, PurePath(r.path).name, r.example.digest) for r in data.rows)
            held |= np.array([key in known for key in keys])
        if self.patients and (pseudonyms := Pseudonyms.opened(self.salt)):
            people = list(zip(own_ids(table), table["domain"]))
            is_known = {
                (name, domain): any(
                    self.has_patient(pseudonyms.of(each), domain) for each in spellings(name)
                )
                for name, domain in set(people)
            }
            held |= np.array([is_known[person] for person in people])
        rest = data.select(~held)
        held[~held] = find_copies(rest.looks, self.looks, rest.content) >= 0
        return held

    def has_patient(self, pseudonym: str, domain: str) -> bool:
        """Whether the patient who has this pseudonym in this domain is among these."""
        return any(
            place in (_ANYWHERE, domain)
            # A site's files need not name it, so a site without a name may be any earlier one.
            or (self.use in SITE_USES and UNNAMED_SITE in (place, domain))
            for place in self.patients.get(pseudonym, ())
        )


@dataclass(frozen=True)
class Ledger:
    """Of two uses of one picture or patient, the earlier in ``USES`` counts. ``""`` is unused."""

    entries: tuple[Entry, ...] = ()

    @property
    def pictures(self) -> dict[str, str]:
        """From the digest of each picture to its use."""
        return {key: entry.use for entry in self._weakest_first() for key in entry.pictures}

    @property
    def summarised(self) -> list[str]:
        return sorted({name for entry in self.entries for name in entry.summarised})

    @property
    def is_locked(self) -> bool:
        return any(entry.is_locked for entry in self.entries)

    def uses(self, data: Data) -> np.ndarray:
        """For each row, how its picture, a copy of it or any picture of its patient was used."""
        uses = np.full(len(data), "", dtype=object)
        patients = data.table.groupby(["domain", "group"]).ngroup().to_numpy()
        has_id = own_ids(data.table) != ""
        for entry in self._weakest_first() if len(data) else ():
            held = entry.holds(data)
            # A picture that was used gives its patient away, even if their id was not known then.
            uses[held | np.isin(patients, patients[held & has_id])] = entry.use
        return uses

    def entry_for(self, data: Data, use: str, salt: str) -> Entry:
        """What to add, once these pictures and their patients have been used so."""
        is_local = counts_separately(data.table) or any(e.ids_are_local for e in self.entries)
        recorded = {key for entry in self.entries if entry.use == use for key in entry.pictures}
        new = data.select(np.array([key not in recorded for key in data.pictures], dtype=bool))
        pictures, looks = (sorted(set(each) - {""}) for each in (new.pictures.tolist(), new.looks))
        parts = (part for example in new.examples for part in example.parts)
        pictures = sorted({*pictures, *(part.picture[:SHOWN] for part in parts)})
        entry = Entry(use, pictures, looks, ids_are_local=is_local)
        people = {row for row in zip(own_ids(data.table), data.table["domain"]) if row[0]}
        if not people:
            return entry
        pseudonyms, places = Pseudonyms.new(salt), dict[str, set[str]]()
        for name, domain in people:
            place = domain if is_local and is_running_number(name) else _ANYWHERE
            places.setdefault(pseudonyms.of(plain_id(name)), set()).add(place)
        patients = {pseudonym: sorted(places[pseudonym]) for pseudonym in sorted(places)}
        return replace(entry, patients=patients, salt=pseudonyms.sealed)

    def adding(self, *entries: Entry) -> "Ledger":
        return Ledger((*self.entries, *entries))

    def of_sources(self) -> "Ledger":
        """Without what any site gave."""
        return Ledger(tuple(entry for entry in self.entries if entry.use in SOURCE_USES))

    def _weakest_first(self) -> list[Entry]:
        return sorted(self.entries, key=lambda entry: -USES.index(entry.use))


def _has_most_of(known: set[str], example: Example) -> bool:
    """A bag is the same with a few images more or fewer. Any two may share a blank one."""
    parts = example.parts
    return 2 * sum(part.picture[:SHOWN] in known for part in parts) > len(parts)


def strongest(uses: Iterable[str | None]) -> str:
    """The one of these uses that counts."""
    return min(filter(None, uses), key=USES.index, default="")


def own_ids(table: pd.DataFrame) -> np.ndarray:
    """Each row's patient id, less the domain that loading may have put before it; or ``""``."""
    groups = table["group"].mask(table["group"] == NO_ID, "")
    ids = [group.removeprefix(f"{domain}/") for group, domain in zip(groups, table["domain"])]
    return np.array(ids, dtype=object)

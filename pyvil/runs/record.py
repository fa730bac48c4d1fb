"""How a run came about: what was asked for, which data it saw, and how it scored."""

import json
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import pandas as pd

from pyvil.analysis.findings import Findings
from pyvil.analysis.prediction import Prediction
from pyvil.data.indexing.index import Data
from pyvil.data.loading import load_data
from pyvil.errors import PyvilError, listing
from pyvil.files import fingerprint
from pyvil.runs.anonymity import Names, names_in, with_names
from pyvil.runs.ledger import Ledger
from pyvil.training.config import Config

#: Stands for a fact that an older format did not keep, and equals any value.
UNRECORDED = "unrecorded"
#: Begins what stands for the digest of an image that format 1 scored.
NO_DIGEST = "#"


@dataclass(frozen=True)
class Request:
    """A run's identity. Asking for the same again resumes that run, or leaves it alone."""

    config: Config
    #: JSON values besides the settings, such as the data's fingerprints and the first weights.
    facts: dict[str, Any]

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> "Request":
        return cls(Config.from_json(record["config"]), record["facts"])

    def to_json(self) -> dict[str, Any]:
        return {"config": self.config.to_json(), "facts": json.loads(json.dumps(self.facts))}

    def with_facts(self, **facts: Any) -> "Request":
        return Request(self.config, self.facts | facts)

    def difference(self, earlier: "Request") -> str | None:
        """What ``earlier`` has that this has not, in words."""
        new, old = self.to_json()["facts"], earlier.to_json()["facts"]
        facts = [n for n in new | old if old.get(n) not in (new.get(n), UNRECORDED)]
        changed = self.config.differences(earlier.config)
        changed += [f"{n} {old.get(n)}, not {new.get(n)}" for n in facts if n == "holdout"]
        if changed:
            return f"other settings ({listing(changed, 3, '; ')})"
        if facts:
            return "other data" if "data" in facts else f"other {listing(facts)}"
        pairs = list(zip(self.config.stages, earlier.config.stages))[self.config.done :]
        edited = [now.name for now, then in pairs if then.code not in (None, now.code)]
        return f"other code for {edited[0]}" if edited else None


@dataclass(frozen=True)
class Provenance:
    sources: list[str] = field(default_factory=list)
    holdout: list[str] = field(default_factory=list)
    #: Of each domain's contents.
    fingerprints: dict[str, str] = field(default_factory=dict)
    #: Where the data lay, if on disk.
    origin: dict[str, Any] | None = None
    #: Each source's training images of each class, where the run recorded them.
    counts: dict[str, dict[str, int]] = field(default_factory=dict)

    def files(self) -> list[str]:
        """Where the data lay, which no output may replace."""
        return [place for name in ("source", "splits") if (place := (self.origin or {}).get(name))]

    def reload(self) -> Data:
        if self.origin is None:
            raise PyvilError("this run knows of no data on disk: pass the data")
        try:
            return load_data(**self.origin)
        except PyvilError as error:
            raise PyvilError(f"pass the data, which is not where it was: {error}") from error


@dataclass(frozen=True, eq=False)
class Record:
    """Its predictions name no file and no patient, so that the run can be handed on."""

    request: Request
    #: A digest of the weights that the rest describes.
    weights: str
    provenance: Provenance = field(default_factory=Provenance)
    ledger: Ledger = field(default_factory=Ledger)
    history: pd.DataFrame = field(default_factory=pd.DataFrame)
    #: Of the source domains' validation images and of the held-out domains.
    scored: Prediction | None = None
    #: Each source domain, as predicted by a model that was trained without it.
    left_out: Prediction | None = None
    findings: Findings = field(default_factory=Findings)
    #: Never stored. After loading, they come from the data if it is where it was.
    names: Names = field(default_factory=dict)

    @property
    def lineage(self) -> str:
        """A digest that a trained run shares with those adapted or calibrated from it."""
        config = self.request.config.to_dict()
        named = [config[name] for name in ("method", "backbone", "seed")]
        return fingerprint(self.provenance.fingerprints, self.provenance.sources, named)

    def having_used(self, spent: Data, use: str) -> "Record":
        """With these images of a site in the ledger, and struck from the saved predictions."""
        ledger, scored = self.ledger.recording(spent, use), self.scored
        if scored is not None:
            images = scored.images
            digests = [example.digest for example in spent.examples]
            is_used = images["digest"].isin(digests) | images["picture"].isin(spent.pictures)
            is_used |= (
                images.apply(lambda row: ledger.patient_use(row.group, row.domain), axis=1) != ""
            )
            # Without a digest, nothing shows that an image is unused.
            is_used |= images["digest"].str.startswith(NO_DIGEST)
            kept = ~is_used | (images["role"] != "held-out")
            scored = scored.select(kept) if kept.any() else None
        return replace(self, ledger=ledger, scored=scored)

    def named(self, table: pd.DataFrame) -> pd.DataFrame:
        """Stored rows, with the paths and groups that the owner's data gives them."""
        return with_names(table, self.names or self._names_from_data)

    @cached_property
    def _names_from_data(self) -> Names:
        with suppress(PyvilError):  # It has moved, or this is another machine.
            return names_in(self.provenance.reload())
        return {}

"""How a run came about: its steps, the data that it saw, and how it scored."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from pyvil.analysis.prediction import Prediction
from pyvil.data.bags import bundled
from pyvil.data.copies import find_copies
from pyvil.data.indexing.index import Data
from pyvil.data.indexing.patients import spellings
from pyvil.data.loading import load_data
from pyvil.errors import PyvilError
from pyvil.files import fingerprint
from pyvil.runs.anonymity import Names, anonymous, names_in, with_names
from pyvil.runs.chain import Chain, Step
from pyvil.runs.keys import Pseudonyms
from pyvil.runs.ledger import Entry, Ledger, own_ids
from pyvil.training.config import Config

#: Begins what stands for the digest of a scored image whose content was not recorded.
NO_DIGEST = "#"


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

    @property
    def salt(self) -> str:
        """Makes a patient's pseudonym differ between runs on different data."""
        return fingerprint("salt", self.fingerprints)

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

    chain: Chain
    #: A digest of the weights that the rest describes.
    weights: str
    provenance: Provenance = field(default_factory=Provenance)
    history: pd.DataFrame = field(default_factory=pd.DataFrame)
    #: Of the source domains' validation images and of the held-out domains.
    scored: Prediction | None = None
    #: Each source domain, as predicted by a model that was trained without it.
    left_out: Prediction | None = None
    #: That of the pseudonyms in ``scored``, sealed.
    salt: str = ""
    #: Never stored. After loading, they come from the data if it is where it was.
    names: Names = field(default_factory=dict)

    @property
    def config(self) -> Config:
        return self.chain.config

    @property
    def ledger(self) -> Ledger:
        return self.chain.ledger

    @property
    def family(self) -> str:
        """A digest that a trained run shares with those adapted or calibrated from it."""
        config = self.config.to_dict()
        named = [config[name] for name in ("method", "backbone", "seed")]
        return fingerprint(self.provenance.fingerprints, self.provenance.sources, named)

    def then(self, step: Step) -> "Record":
        """With one more step, which was given these weights."""
        step = replace(step, given=step.given | {"parent": self.weights})
        return replace(self, chain=self.chain.then(step))

    def finding(self, **found: Any) -> "Record":
        """With more that the last step has found."""
        return replace(self, chain=self.chain.completed(found))

    def scoring(self, prediction: Prediction | None) -> "Record":
        """With these as its saved predictions."""
        scored = prediction and anonymous(prediction, self.provenance.salt)
        has_ids = scored and ((scored.images["role"] != "source") & (scored.groups != "")).any()
        salt = Pseudonyms.new(self.provenance.salt).sealed if has_ids else ""
        return replace(self, scored=scored, salt=salt)

    def rescoring(self, fresh: Prediction) -> "Record":
        """With these in place of any saved predictions of the same images."""
        record, old = self.scoring(fresh), self.scored
        if old is None or record.scored is None:
            return record
        kept = ~old.images["digest"].isin(fresh.images["digest"])
        if record.salt and self.salt and record.salt != self.salt:
            # Pseudonyms under two salts could not be told from each other.
            kept &= (old.images["role"] == "source") | (old.groups == "")
        scored = Prediction.concatenate([old.select(kept), record.scored])
        return replace(record, scored=scored, salt=record.salt or self.salt)

    def having_used(self, spent: Data, use: str) -> "Record":
        """With these images of a site in the last step, and struck from the saved predictions."""
        entry, scored = self.ledger.entry_for(spent, use, self.provenance.salt), self.scored
        if scored is not None:
            is_held_out = (scored.images["role"] == "held-out").to_numpy()
            kept = ~(is_held_out & self._may_be_among(scored.images, spent, entry))
            scored = scored.select(kept) if kept.any() else None
        return replace(self, chain=self.chain.completed({}, entry), scored=scored)

    def _may_be_among(self, images: pd.DataFrame, spent: Data, entry: Entry) -> np.ndarray:
        """Which saved rows show the spent pictures or patients, or cannot show that they do not."""
        is_used = images["digest"].isin(spent.digests) | images["picture"].isin(spent.pictures)
        is_used |= images["digest"].str.startswith(NO_DIGEST)
        originals = find_copies(spent.looks, list(images["look"]), spent.content)
        is_used |= np.isin(range(len(images)), originals)
        has_id = images["group"] != ""
        if entry.patients and has_id.any():
            if not (pseudonyms := self.salt and Pseudonyms.opened(self.salt)):
                return (is_used | has_id).to_numpy()
            ids = set(own_ids(spent.table)) - {""}
            is_used |= images["group"].isin({pseudonyms.of(s) for n in ids for s in spellings(n)})
        return (is_used | (has_id & images["group"].isin(images["group"][is_used]))).to_numpy()

    def named(self, table: pd.DataFrame) -> pd.DataFrame:
        """Stored rows, with the paths and groups that the owner's data gives them."""
        return with_names(table, self.names or self._names_from_data)

    @cached_property
    def _names_from_data(self) -> Names:
        with suppress(PyvilError):  # It has moved, or this is another machine.
            data, bags = self.provenance.reload(), self.config.to_dict().get("bags")
            return names_in(bundled(data, bags) if bags else data)
        return {}

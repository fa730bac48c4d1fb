"""Images that a run is shown, and which of their labels it may be scored on."""

import shlex
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from torch import Tensor

from pyvil.analysis.herding import herd, picked_length
from pyvil.analysis.prediction import Prediction
from pyvil.analysis.referrals import follows_referrals
from pyvil.data.indexing.index import (
    ANSWERED,
    CHOSEN,
    EXAMPLE,
    PICKED,
    RANDOM,
    REFERRED,
    Data,
    Row,
    check_spelling,
)
from pyvil.data.indexing.merging import merge_copies
from pyvil.data.indexing.patients import NO_ID
from pyvil.errors import PyvilError, counted, listing, warn
from pyvil.runs.ledger import (
    ADAPTATION,
    CALIBRATION,
    SOURCE_USES,
    TRAINING,
    VALIDATION,
)

_LONGEST_ORDER = 500
_REASONS = {
    TRAINING: "the run was trained on these pictures or patients",
    VALIDATION: "the run was validated on these pictures or patients",
    ADAPTATION: "the run was adapted with these pictures or patients",
    CALIBRATION: "the run was calibrated with these pictures or patients",
    PICKED: "they were picked by `suggest`, and are no random sample",
    REFERRED: "they follow the run's referrals, and so can teach it but are no random sample",
    ANSWERED: "they are only of images that the run answered, and so can audit those answers alone",
    EXAMPLE: "they were sought out as examples, and are no random sample",
}


@dataclass(frozen=True, eq=False)
class Site:
    """The one answer to "may this label be scored?". Each picture of a domain has one row."""

    data: Data
    #: For each row, what :meth:`Ledger.uses` says of it.
    uses: np.ndarray
    #: The labels that are withheld from ``data``: a rehearsal's, or those of a random sample.
    hidden: np.ndarray
    #: Whether the run remembers patients under a key that this user lacks.
    is_locked: bool = False

    @classmethod
    def of(cls, data: Data, uses: np.ndarray, is_locked: bool = False) -> "Site":
        """From readable data, in which :func:`without_copies` has left each picture once."""
        return cls(data, uses, np.full(len(data), "", dtype=object), is_locked)

    def __len__(self) -> int:
        return len(self.data)

    def labelled_as(self, *drawn: str) -> np.ndarray:
        """A mask of the labels that came about in one of these ways."""
        return self.data.labelled & self.data.table["drawn"].isin(drawn).to_numpy()

    @property
    def auditable(self) -> np.ndarray:
        """A mask of the labels that are a fair test of the answers that the run does not refer."""
        return self.labelled_as("", RANDOM, ANSWERED) & (self.uses == "")

    @property
    def sampled(self) -> np.ndarray:
        """The images that ``suggest`` drew at random, whether or not they were then labelled."""
        return (self.data.table["drawn"] == RANDOM).to_numpy()

    @property
    def has_unchecked_patients(self) -> bool:
        """Whether some of its labels name patients that the run may have used."""
        return self.is_locked and bool(self.data.table["group"][self.data.labelled].any())

    def scorable(self, sources: Collection[str] = (), allowing: str = "") -> np.ndarray:
        """A mask of the labels that are a fair test of the run.

        :param sources: the domains that are scored on their validation images.
        :param allowing: a use that is about to be replaced, and so bars nothing.
        """
        validates = self.data.table["domain"].isin(sources).to_numpy() & (self.uses == VALIDATION)
        return self.data.labelled & ((self._bars(allowing) == "") | validates)

    def reasons(self, allowing: str = "") -> list[str]:
        """Sentences that say which labels are not scored, and why."""
        bars = self._bars(allowing)[self.data.labelled]
        counts = {why: int((bars == bar).sum()) for bar, why in _REASONS.items()}
        reasons = [
            f"{counted(n, 'label is', 'labels are')} not scored: {why}."
            for why, n in counts.items()
            if n
        ]
        if np.isin(bars, [REFERRED, ANSWERED]).any() and not self.sampled.any():
            reasons.append("`pyvil suggest --random` draws a sample that can prove the run.")
        if blank := int((self.sampled & ~self.data.labelled).sum()):
            reasons.append(
                f"{blank:,} of the random sample's {self.sampled.sum():,} images have no label. "
                "If they are the harder ones, the figures flatter the run."
            )
        if unnamed := int((self.data.table["group"] == NO_ID).sum()):
            naming = counted(unnamed, "label names", "labels name")
            reasons.append(f"{naming} no patient. All such count as those of one.")
        if self.is_locked:
            reasons.append(
                "The run cannot check patients here: its key is on the machine that made it. Any "
                "that it has used would flatter it. `pyvil key` brings the key."
            )
        return reasons

    def with_relatives(self, rows: np.ndarray) -> np.ndarray:
        """A mask of these images, and of the others of their patients."""
        groups = self.data.table["group"]
        return rows | groups.isin(set(groups[rows]) - {""}).to_numpy()

    def select(self, rows: np.ndarray) -> "Site":
        return Site(self.data.select(rows), self.uses[rows], self.hidden[rows], self.is_locked)

    def without_sources(self) -> "Site":
        """Less any stray pictures or patients of the sources. Most of a site must be new."""
        if (seen := np.isin(self.uses, SOURCE_USES)).any():
            paths = listing(list(self.data.table["path"][seen]), 3)
            fault = (
                f"the run was trained on {seen.sum()} of the site's {len(self)} images, or on "
                f"other images of their patients ({paths})"
            )
            advice = "Pass images of a new site."
            if self.data.table["group"][seen].any():
                advice += " If other patients have the same ids there, put its name before each."
            if seen.mean() > 0.5:
                raise PyvilError(f"{fault}. {advice}")
            warn(f"{fault}: they are left out")
        return self.select(~seen)

    def hiding_all_but(self, labels: int, seed: int) -> "Site":
        """A rehearsal, in which only this many labels are shown."""
        is_hidden = np.random.default_rng(seed).permutation(len(self)).argsort() >= labels
        return self.hiding(is_hidden)

    def hiding(self, rows: np.ndarray) -> "Site":
        """With these labels withheld, so that they only score the result."""
        given = self.data.table["label"].to_numpy()
        shown = self.data.with_labels(np.where(rows, "", given))
        return replace(self, data=shown, hidden=np.where(rows, given, self.hidden))

    def recognising_picks(self, embeddings: Tensor) -> "Site":
        """Picks whose table has lost its column ``drawn`` still follow the order of ``suggest``."""
        labelled = self.labelled_as("")
        if not labelled.any() or self.data.labelled.all():
            return self
        order = herd(embeddings, min(2 * labelled.sum(), _LONGEST_ORDER))
        rows = order[: picked_length(labelled[order], labelled.sum(), len(self))]
        return self.marking(np.isin(range(len(self)), rows) & labelled, PICKED)

    def recognising_referrals(self, prediction: Prediction) -> "Site":
        """Staff label what a run refers, or audit what it answers, and files seldom say so."""
        is_open = (self.data.table["drawn"] == "").to_numpy() & (self.uses == "")
        labelled, rest = is_open & self.data.labelled, is_open & ~self.data.labelled
        rest &= self.hidden == ""  # A rehearsal shows its labels at random.
        found = follows_referrals(prediction.select(labelled), prediction.select(rest))
        if found is None:
            return self
        return self.marking(labelled, np.where(found, REFERRED, ANSWERED))

    def marking(self, rows: np.ndarray, drawn: str | np.ndarray) -> "Site":
        """With this in the column ``drawn`` of these rows."""
        cells = self.data.table["drawn"].to_numpy(copy=True)
        cells[rows] = drawn
        return replace(
            self, data=Data(self.data.table.assign(drawn=pd.Series(cells, dtype=object)))
        )

    def _bars(self, allowing: str) -> np.ndarray:
        uses = np.where(self.uses == allowing, "", self.uses)
        return np.where((uses == "") & self.labelled_as(*CHOSEN), self.data.table["drawn"], uses)


def without_copies(data: Data, is_site: bool = False) -> Data:
    """Each picture of a domain once, however it was saved, resized or trimmed.

    A site may not give one picture two labels. A benchmark may, and then keeps both.
    """
    ordered = data.in_content_order()
    originals, pictures = ordered.originals(), ordered.pictures
    if len(set(originals)) == len(data):
        return data
    labels = ordered.table["label"].mask(~ordered.labelled)
    # Look-alikes with different labels are different pictures, or at least no safe match.
    is_disputed = (labels.groupby(originals).transform("nunique") > 1).to_numpy()
    shown = dict(zip(ordered.examples, np.where(is_disputed, pictures, pictures[originals])))

    def identity(row: Row) -> str:
        return repr((shown[row.example], row.domain, "" if is_site else row.label))

    if not (copies := len(data) - len(set(map(identity, data.rows)))):
        return data
    warn(f"{counted(copies, 'image repeats', 'images repeat')} others. A picture counts once.")
    places = {example: place for place, example in enumerate(data.examples)}
    rows = merge_copies(data.rows, identity)
    return Data.from_rows(sorted(rows, key=lambda row: places[row.example]))


def warn_of_unknown_classes(data: Data, classes: Sequence[str]) -> None:
    if unknown := [name for name in data.classes if name not in classes]:
        check_spelling({*unknown, *classes}, "classes")
        warn(
            f"no source domain has the class {listing(unknown)}; those images count as errors. "
            f"`pyvil adapt --new-class {shlex.quote(unknown[0])}` teaches it."
        )

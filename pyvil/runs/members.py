"""What one run or several have seen, and so which images are new to all of them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch

from pyvil.analysis.target import Target
from pyvil.data.audit import require_readable
from pyvil.data.indexing.index import Data
from pyvil.data.indexing.label_files import RUN_COLUMN, as_cell, cells_of
from pyvil.data.indexing.patients import group_by_patient, with_blanks_as_one
from pyvil.data.loading import load_data, load_labelled, load_site
from pyvil.errors import PyvilError, listing, unknown, warn
from pyvil.models.sites import Summary
from pyvil.runs.ledger import TRAINING, strongest
from pyvil.runs.predictor import Predictor
from pyvil.runs.record import Record
from pyvil.runs.site import Site, warn_of_unknown_classes, without_copies


class Member(Protocol):
    @property
    def predictor(self) -> Predictor: ...

    @property
    def record(self) -> Record: ...


class Members(ABC):
    """The first reads the images."""

    @property
    @abstractmethod
    def members(self) -> Sequence[Member]:
        """The runs that it predicts with."""

    @property
    def classes(self) -> list[str]:
        """In the order of the probabilities' columns."""
        return list(self.reader.classes)

    @property
    def target(self) -> Target:
        """What it asks of an image."""
        return self.reader.target

    @property
    def sources(self) -> list[str]:
        """The domains that it was trained on."""
        return list(dict.fromkeys(n for m in self.members for n in m.record.provenance.sources))

    @property
    def holdout(self) -> list[str]:
        """The domains that were held out."""
        names = dict.fromkeys(n for m in self.members for n in m.record.provenance.holdout)
        return [name for name in names if name not in self.sources]

    def read_labelled(self, data: Any) -> Data:
        """Labelled domains, or else the files of one site."""
        return load_labelled(
            self.target.read(data),
            self.classes,
            self.reader.takes_vectors,
            self.reader.reading.bags,
        )

    def own_data(self, data: Any = None) -> Data:
        """What it was trained on: from where that was, or from where it is now."""
        if data is None:
            return self.members[0].record.provenance.reload()
        return load_data(data, **self.target.keywords(self.target.argument))

    def site_of(self, data: Data, skip_unreadable: bool = False, is_one: bool = False) -> Site:
        """The readable images of ``data``, each once, with how any of them has been used."""
        self._name_foreign_labels(data)
        self.target.check(data)
        data = require_readable(self.reader.read(data), self._skips(skip_unreadable))
        data = without_copies(data, is_one)
        if (is_new := ~data.table["domain"].isin(self.sources)).any():
            groups = group_by_patient(data.select(is_new), for_scoring=True).table["group"]
            data.table.loc[is_new, "group"] = groups.to_numpy()
        data = with_blanks_as_one(data)
        warn_of_unknown_classes(data, self.classes)
        each = [m.record.ledger.uses(m.predictor.reading.apply(data)) for m in self.members]
        uses = np.array(list(map(strongest, zip(*each))), dtype=object)
        for member in self.members:
            if member.record.ledger.summarised and data.labelled.any():
                uses[_in_summaries(member, data, uses == "")] = TRAINING
        return Site.of(data, uses, any(m.record.ledger.is_locked for m in self.members))

    def open_site(
        self,
        files: Sequence[Any],
        *,
        domain: str | None = None,
        labels: int | None = None,
        data: Any = None,
        seed: int = 0,
        skip_unreadable: bool = False,
    ) -> Site:
        """One new site from its files, or a held-out ``domain`` with all but some labels hidden."""
        if (domain is None) == (not files):
            raise PyvilError("give either a site's images, or a held-out `domain` to rehearse on")
        if labels is not None and (domain is None or labels < 0):
            raise PyvilError("labels is how many of a `domain` to show, from 0 up: give both")
        if not 0 <= seed < 2**32:
            raise PyvilError(f"seed is {seed}; it must be from 0 to 2**32 - 1")
        if domain is not None:
            whole = self.own_data(data)[domain]
            if whole.domains[0] in self.sources:
                raise PyvilError(f"'{domain}' is a source domain, which the run was trained on")
            whole = require_readable(self.reader.read(whole), self._skips(skip_unreadable))
            # A benchmark may hold one picture under two labels, which a site may not.
            files = [whole.select(np.sort(np.unique(whole.pictures, return_index=True)[1]))]
        given = load_site(
            *map(self.target.read, files),
            classes=self.classes,
            vectors=self.reader.takes_vectors,
            bags=self.reader.reading.bags,
        )
        if given.classes and not set(given.classes) & set(self.classes):
            self._name_foreign_labels(given)
            fault = unknown("class", given.classes[0], self.classes)
            raise PyvilError(f"{fault} If it is a new class, `pyvil adapt --new-class` teaches it.")
        site = self.site_of(given, skip_unreadable, is_one=True).without_sources()
        return site if domain is None else site.hiding_all_but(labels or 0, seed)

    def _name_foreign_labels(self, data: Data) -> None:
        """Labels from a page of another run hold for this one, if it offered the same classes."""
        own = {as_cell(member.record.family) for member in self.members}
        makers = [cell.split() for cell in cells_of(data, RUN_COLUMN)]
        foreign = data.select([bool(each) and own.isdisjoint(each) for each in makers])
        if strange := [name for name in foreign.classes if name not in self.classes]:
            raise PyvilError(
                f"the label file is from a page of another run, with the classes {listing(strange)}"
                f". This run has {listing(self.classes)}. Pass that run, or make a page for this."
            )
        if len(foreign):
            warn("the label file is from a page of another run. Its labels are used all the same.")

    def _skips(self, asked: bool) -> bool:
        return asked or self.reader.settings.skip_unreadable

    @property
    def reader(self) -> Predictor:
        """What reads the images, and says how novel they are."""
        return self.members[0].predictor


def _in_summaries(member: Member, data: Data, is_open: np.ndarray) -> np.ndarray:
    """The rows of each domain whose class means lie nearer to a source's than new images' would."""
    predictor, summarised = member.predictor, member.record.ledger.summarised
    assert predictor.sources is not None
    if named := [name for name in data.domains if name in summarised]:
        warn(
            f"the run has a summary of {listing(named)}, and takes all images under that name for "
            "its training images. To score new ones, give their folder or domain another name."
        )
    classes = predictor.source_target.classes
    labels, found = data.codes("label", classes), np.zeros(len(data), dtype=bool)
    for name in data.domains:
        here = (data.table["domain"] == name).to_numpy()
        if (rows := here & is_open & (labels >= 0)).any():
            embeddings = predictor.infer(data.select(rows), draws=0).embedding
            own = Summary.of(name, embeddings, torch.from_numpy(labels[rows]), len(classes))
            found[here] = predictor.sources.model.summary.shares_images_with(own)
    if (is_open & data.labelled & ~found).any():
        warn(
            f"the run knows {listing(summarised)} only by summaries, which do not show it their "
            "patients or a few altered copies. Its figures hold if these images are neither."
        )
    return found


@dataclass(frozen=True)
class Together(Members):
    """Runs that are to be scored on the same images."""

    runs: Sequence[Member]

    @property
    def classes(self) -> list[str]:
        """Those that any of them has."""
        return list(dict.fromkeys(name for run in self.runs for name in run.predictor.classes))

    @property
    def members(self) -> Sequence[Member]:
        return self.runs

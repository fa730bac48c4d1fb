"""What a run and an ensemble of runs can both do: be shown images, and be scored on them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from pyvil.analysis.calibration import Calibration
from pyvil.analysis.prediction import Prediction
from pyvil.analysis.safeguards import describe_calibration
from pyvil.data.audit import find_unreadable, require_readable
from pyvil.data.indexing.index import Data
from pyvil.data.indexing.patients import group_by_patient
from pyvil.data.loading import load_data, load_labelled, load_site
from pyvil.errors import PyvilError, listing, unknown, warn
from pyvil.runs.ledger import strongest
from pyvil.runs.predictor import Predictor
from pyvil.runs.record import Record
from pyvil.runs.site import Site, warn_of_unknown_classes, without_copies
from pyvil.training.inference import Outputs


class Member(Protocol):
    @property
    def predictor(self) -> Predictor: ...

    @property
    def record(self) -> Record: ...


class Trained(ABC):
    """One run or several. The first reads the images, and says how novel they are."""

    @property
    @abstractmethod
    def members(self) -> Sequence[Member]:
        """The runs that it predicts with."""

    @property
    @abstractmethod
    def calibration(self) -> Calibration:
        """The temperature, and any thresholds."""

    @abstractmethod
    def infer(
        self,
        data: Data,
        cache: bool = True,
        draws: int | None = None,
        seed: int = 0,
        keep_draws: bool = False,
    ) -> Outputs:
        """The outputs for readable data, before the temperature."""

    @abstractmethod
    def saved_predictions(self, named: bool = True) -> Prediction:
        """Those made when it was trained, less any that it has used since.

        :param named: look their paths and groups up in the data, if that is where it was.
        """

    @property
    def predictions(self) -> Prediction:
        """Of the source domains' validation images and of the held-out domains."""
        return self.saved_predictions()

    @property
    def classes(self) -> list[str]:
        """In the order of the probabilities' columns."""
        return list(self._reader.classes)

    @property
    def sources(self) -> list[str]:
        """The domains that it was trained on."""
        return list(dict.fromkeys(n for m in self.members for n in m.record.provenance.sources))

    @property
    def holdout(self) -> list[str]:
        """The domains that were held out."""
        names = dict.fromkeys(n for m in self.members for n in m.record.provenance.holdout)
        return [name for name in names if name not in self.sources]

    def predict(
        self, inputs: Any, *, draws: int | None = None, seed: int = 0, keep_draws: bool = False
    ) -> Prediction:
        """Predict :class:`Data`, or any files, folders, CSV of paths, PIL images or arrays.

        A file that cannot be read is left out with a warning and listed in the result's
        ``skipped``. Only ``Data`` goes through the feature cache. Threads may call this at once.

        :param draws: of the posterior; 0 uses its mean.
        :param keep_draws: give the result each draw's probabilities, as ``draws``.
        """
        if self.calibration.refers_everything:
            warn(describe_calibration(self.calibration)[0])
        is_indexed = isinstance(inputs, Data)
        data, skipped = find_unreadable(self._reader.read(inputs), is_indexed)
        faults = listing([f"{problem.path}: {problem.reason}" for problem in skipped], 20, "\n  ")
        if not len(data):
            raise PyvilError(f"there are no images to predict\n  {faults}".strip())
        if skipped:
            warn(
                f"{len(skipped)} of {len(skipped) + len(data)} images were not scored:\n  {faults}"
            )
        outputs = self.infer(data, is_indexed, draws, seed, keep_draws)
        reference, predicted = self._reader.reference, outputs.log_probs.argmax(-1)
        if reference and (alarm := reference.alarm(outputs.embedding, predicted)):
            warn(alarm)
        return replace(self.prediction_of(data, outputs), skipped=skipped)

    def prediction_of(self, data: Data, outputs: Outputs) -> Prediction:
        """What :meth:`infer` gave, beside what is known of each image."""
        prediction = self._reader.prediction(data, outputs, self.sources)
        return prediction.with_calibration(self.calibration)

    def score(
        self, data: Any = None, domain: str | None = None, *, skip_unreadable: bool = False
    ) -> Prediction:
        """The saved predictions, or those of labelled data or a site, less what was used."""
        if data is None:
            return self.predictions if domain is None else self.predictions[domain]
        data = self.read_labelled(data)
        site = self.site_of(data[domain] if domain else data, skip_unreadable)
        if not site.data.labelled.all():
            site = site.recognising_picks(self.infer(site.data).embedding)
        if not (rows := site.scorable(self.sources)).any():
            why = " ".join(site.reasons()) or "No image has a label."
            raise PyvilError(f"there is nothing to score. {why}")
        # That a source is scored on its validation images alone goes without saying.
        for reason in site.select(
            ~site.data.table["domain"].isin(self.sources).to_numpy()
        ).reasons():
            warn(reason)
        if not self.sources:
            warn(
                "this run does not know what it was trained on, so training images would be scored"
            )
        return self.prediction_of(scored := site.data.select(rows), self.infer(scored))

    def evaluate(
        self, data: Any = None, domain: str | None = None, *, skip_unreadable: bool = False
    ) -> dict[str, Any]:
        """Metrics by domain, as ``pyvil evaluate --json`` prints them."""
        if data is not None:
            return self.score(data, domain, skip_unreadable=skip_unreadable).evaluate()
        saved = self.saved_predictions(named=False)
        return (saved if domain is None else saved[domain]).evaluate()

    def read_labelled(self, data: Any) -> Data:
        """Labelled domains, or else the files of one site."""
        return load_labelled(data, self.classes, self._reader.takes_vectors)

    def site_of(self, data: Data, skip_unreadable: bool = False, is_one: bool = False) -> Site:
        """The readable images of ``data``, each once, with how any of them has been used."""
        data = require_readable(self._reader.read(data), self._skips(skip_unreadable))
        data = without_copies(data, is_one)
        if (is_new := ~data.table["domain"].isin(self.sources)).any():
            groups = group_by_patient(data.select(is_new), for_scoring=True).table["group"]
            data.table.loc[is_new, "group"] = groups.to_numpy()
        warn_of_unknown_classes(data, self.classes)
        each = [m.record.ledger.uses(m.predictor.reading.apply(data)) for m in self.members]
        return Site.of(data, np.array(list(map(strongest, zip(*each))), dtype=object))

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
            origin = self.members[0].record.provenance
            whole = (origin.reload() if data is None else load_data(data))[domain]
            if whole.domains[0] in self.sources:
                raise PyvilError(f"'{domain}' is a source domain, which the run was trained on")
            whole = require_readable(self._reader.read(whole), self._skips(skip_unreadable))
            # A benchmark may hold one picture under two labels, which a site may not.
            files = [whole.select(np.sort(np.unique(whole.pictures, return_index=True)[1]))]
        given = load_site(*files, classes=self.classes, vectors=self._reader.takes_vectors)
        if given.classes and not set(given.classes) & set(self.classes):
            raise unknown("class", given.classes[0], self.classes)
        site = self.site_of(given, skip_unreadable, is_one=True).without_sources()
        return site if domain is None else site.hiding_all_but(labels or 0, seed)

    def _skips(self, asked: bool) -> bool:
        return asked or self._reader.settings.skip_unreadable

    @property
    def _reader(self) -> Predictor:
        return self.members[0].predictor

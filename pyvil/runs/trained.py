"""What a run and an ensemble of runs can both do: be shown images, and be scored on them."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

from pyvil.analysis.calibration import Calibration
from pyvil.analysis.prediction import Prediction
from pyvil.analysis.safeguards import describe_calibration
from pyvil.data.audit import find_unreadable
from pyvil.data.indexing.index import Data, Problem
from pyvil.data.indexing.patients import group_by_patient
from pyvil.errors import PyvilError, listing, warn
from pyvil.runs.members import Members
from pyvil.runs.scoring import score_site
from pyvil.training.inference import Outputs


class Trained(Members):
    """One run or several. The first reads the images, and says how novel they are."""

    @property
    @abstractmethod
    def calibration(self) -> Calibration:
        """The temperature, and any thresholds."""

    @abstractmethod
    def current(self) -> "Trained":
        """Itself, unless its weights have been changed since it was made."""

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
    def questions(self) -> Mapping[str, Self]:
        """Itself, under no name. A :class:`Panel` has a run under the name of each finding."""
        return {"": self}

    @property
    def predictions(self) -> Prediction:
        """Of the source domains' validation images and of the held-out domains."""
        return self.saved_predictions()

    def predict(
        self, inputs: Any, *, draws: int | None = None, seed: int = 0, keep_draws: bool = False
    ) -> Prediction:
        """Predict :class:`Data`, or any files, folders, CSV of paths, PIL images or arrays.

        A file that cannot be read is left out with a warning and listed in the result's
        ``skipped``. Only ``Data`` adds to the feature cache. Threads may call this at once.

        :param draws: of the posterior; 0 uses its mean.
        :param keep_draws: give the result each draw's probabilities, as ``draws``.
        """
        if self.calibration.set_threshold is not None and (now := self.current()) is not self:
            return now.predict(inputs, draws=draws, seed=seed, keep_draws=keep_draws)
        if self.calibration.refers_everything:
            warn(describe_calibration(self.calibration)[0])
        is_indexed = isinstance(inputs, Data)
        data, skipped = self.readable(self.reader.read(self.target.read(inputs)), is_indexed)
        data = data if is_indexed else group_by_patient(data, for_scoring=True, expect_one=True)
        outputs = self.infer(data, is_indexed, draws, seed, keep_draws)
        prediction, reference = self.prediction_of(data, outputs), self.reader.reference
        if reference and (alarm := reference.alarm(outputs.embedding, prediction.answers)):
            warn(alarm)
        return replace(prediction, skipped=skipped)

    def readable(self, data: Data, cache: bool) -> tuple[Data, list[Problem]]:
        """The images that can be read, of which there must be some; and a warning of the rest."""
        data, skipped = find_unreadable(data, cache)
        faults = listing([f"{problem.path}: {problem.reason}" for problem in skipped], 20, "\n  ")
        if not len(data):
            raise PyvilError(f"there are no images to predict\n  {faults}".strip())
        if skipped:
            warn(
                f"{len(skipped)} of {len(skipped) + len(data)} images were not scored:\n  {faults}"
            )
        return data, skipped

    def prediction_of(self, data: Data, outputs: Outputs) -> Prediction:
        """What :meth:`infer` gave, beside what is known of each image."""
        prediction = self.reader.prediction(data, outputs, self.sources)
        return prediction.with_calibration(self.calibration)

    def score(
        self, data: Any = None, domain: str | None = None, *, skip_unreadable: bool = False
    ) -> Prediction:
        """The saved predictions, or those of labelled data or a site, less what was used."""
        if data is None:
            return self.predictions if domain is None else self.predictions[domain]
        run, data = self.current(), self.read_labelled(data)
        site = run.site_of(data[domain] if domain else data, skip_unreadable)
        if not self.sources:
            warn(
                "this run does not know what it was trained on, so training images would be scored"
            )
        return score_site([run], site, self.sources)[0].insist("score").sample

    def evaluate(
        self,
        data: Any = None,
        domain: str | None = None,
        *,
        by: str | Sequence[str] = (),
        by_group: bool = False,
        skip_unreadable: bool = False,
        **point: Any,
    ) -> dict[str, Any]:
        """Metrics by domain, as ``pyvil evaluate --json`` prints them.

        :param by: columns of the table, such as a scanner, whose values get metrics of their own.
        :param by_group: score each patient once, by the mean of their images' probabilities.
        :param point: ``positive`` and ``threshold``, as for :meth:`Prediction.metrics`.
        """
        if data is not None or by or by_group:
            scored = self.score(data, domain, skip_unreadable=skip_unreadable)
        else:
            scored = self.saved_predictions(named=False)
            scored = scored if domain is None else scored[domain]
        return (scored.by_group() if by_group else scored).evaluate(by=by, **point)

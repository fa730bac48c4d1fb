"""A predictor beside the record of how it was made."""

import copy
import html
import os
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd
from torch import Tensor

from pyvil.analysis.calibration import Calibration
from pyvil.analysis.findings import Adaptation
from pyvil.analysis.posterior import Posterior
from pyvil.analysis.prediction import Prediction
from pyvil.analysis.probing import Forecast
from pyvil.data.audit import find_unreadable, require_readable
from pyvil.data.indexing.index import Data, check_spelling
from pyvil.data.loading import load_data
from pyvil.errors import PyvilError, listing, warn
from pyvil.guides import GaussianGuide
from pyvil.models import Classifier
from pyvil.runs.folder import RunFolder
from pyvil.runs.predictor import Predictor
from pyvil.runs.record import Provenance, Record


@dataclass(frozen=True, eq=False, repr=False)
class Run:
    """A trained model. It is immutable: refining, calibrating or adapting it gives a new run.

    >>> run = pyvil.train(data, "erm", holdout="d", steps=20)
    >>> run.predict(data["d"])
    Prediction of 60 images in 3 classes
    >>> list(run.evaluate()["domains"])
    ['a', 'b', 'c', 'd']
    """

    predictor: Predictor
    record: Record
    #: The folder that it was last saved to, or loaded from.
    path: Path | None = None

    @property
    def model(self) -> Classifier:
        """A Pyro model of ``uint8`` images ``[n, 3, size, size]``, or of floats in [0, 1].

        A site's effect is no part of it: that is ``predictor.effect``.
        """
        return self.predictor.learner.model

    @property
    def guide(self) -> GaussianGuide:
        """The model's guide; it has no sites if all weights are points."""
        return self.predictor.learner.guide

    @property
    def domain_guides(self) -> dict[str, GaussianGuide]:
        """After PTG or PTG-Lite, a guide for each source domain."""
        return dict(self.predictor.learner.domain_guides)

    @property
    def classes(self) -> list[str]:
        """In the order of the probabilities' columns."""
        return list(self.predictor.classes)

    @property
    def calibration(self) -> Calibration:
        """The temperature, and any thresholds."""
        return self.predictor.calibration

    @property
    def config(self) -> dict[str, Any]:
        """``method`` and every setting; where a later stage differs, keys such as ``ptg.lr``."""
        return copy.deepcopy(self.record.request.config.to_dict())

    @property
    def history(self) -> pd.DataFrame:
        """A row per step, with every loss term and any validation scores."""
        return self.record.history.copy()

    @property
    def provenance(self) -> Provenance:
        """Which data it has seen."""
        return self.record.provenance

    @property
    def sources(self) -> list[str]:
        """The domains that it was trained on."""
        return list(self.provenance.sources)

    @property
    def holdout(self) -> list[str]:
        """The domains that were held out."""
        return list(self.provenance.holdout)

    @property
    def forecast(self) -> Forecast | None:
        """The accuracy to expect at a new site, before adapting; ``None`` with only one source."""
        if (left_out := self.record.left_out) is None:
            return self.record.findings.forecast
        scores = {name: left_out[name].correct.double().mean().item() for name in left_out.domains}
        return Forecast(scores, "retraining")

    @property
    def doubtful_labels(self) -> pd.DataFrame:
        """Source images whose label is probably wrong, the most doubtful first."""
        columns = ["path", "domain", "label", "likely", "probability"]
        return pd.DataFrame(self.record.findings.doubts, columns=columns, dtype=object)

    @property
    def adaptation(self) -> Adaptation | None:
        """What :func:`pyvil.adapt` was given and found, if it made this run."""
        return self.record.findings.adaptation

    @property
    def predictions(self) -> Prediction:
        """Of the source domains' validation images and of the held-out domains."""
        if self.record.scored is None and self.adaptation:
            raise PyvilError("the site gave no labels that can score this run: pass it some data")
        if self.record.scored is None:
            raise PyvilError("this run has no saved predictions: pass it some data")
        if self.predictor.learner.digest() != self.record.weights:
            try:
                return self.score(self.provenance.reload())
            except PyvilError as error:
                raise PyvilError(f"the weights have changed since scoring; {error}") from error
        return self.record.scored.with_calibration(self.calibration)

    def predict(
        self, inputs: Any, *, draws: int | None = None, seed: int = 0, keep_draws: bool = False
    ) -> Prediction:
        """Predict :class:`Data`, or any files, folders, CSV of paths, PIL images or arrays.

        A file that cannot be read is left out with a warning and listed in the result's
        ``skipped``. Only ``Data`` goes through the feature cache. Threads may call this at once.

        :param draws: of the posterior; 0 uses its mean.
        :param keep_draws: give the result each draw's probabilities, as ``draws``.
        """
        is_indexed = isinstance(inputs, Data)
        data, skipped = find_unreadable(self.predictor.read(inputs), is_indexed)
        faults = listing([f"{problem.path}: {problem.reason}" for problem in skipped], 20, "\n  ")
        if not len(data):
            raise PyvilError(f"there are no images to predict\n  {faults}".strip())
        if skipped:
            warn(
                f"{len(skipped)} of {len(skipped) + len(data)} images were not scored:\n  {faults}"
            )
        outputs = self.predictor.infer(data, is_indexed, draws, seed, keep_draws=keep_draws)
        reference, predicted = self.predictor.reference, outputs.log_probs.argmax(-1)
        if reference and (alarm := reference.alarm(outputs.embedding, predicted)):
            warn(alarm)
        return replace(self.predictor.prediction(data, outputs, self.sources), skipped=skipped)

    def embed(self, data: Any) -> Tensor:
        """The classifier's input z for each image, at the posterior mean."""
        return self.predictor.infer(self.predictor.read(data), isinstance(data, Data), draws=0).z

    def score(
        self, data: Any = None, domain: str | None = None, *, skip_unreadable: bool = False
    ) -> Prediction:
        """The saved predictions, or those of labelled data less what the run was fitted to."""
        if data is None:
            return self.predictions if domain is None else self.predictions[domain]
        data, skip = load_data(data), skip_unreadable or self.predictor.settings.skip_unreadable
        data = require_readable(self.predictor.read(data[domain] if domain else data), skip)
        data = data.select(~self.provenance.was_fitted(data))
        if not len(data):
            raise PyvilError("there is nothing to score: the run was fitted to all these images")
        warn_of_unknown_classes(data, self.classes)
        return self.predictor.prediction(data, self.predictor.infer(data), self.sources)

    def evaluate(
        self, data: Any = None, domain: str | None = None, *, skip_unreadable: bool = False
    ) -> dict[str, Any]:
        """Metrics by domain, as ``pyvil evaluate --json`` prints them."""
        return self.score(data, domain, skip_unreadable=skip_unreadable).evaluate()

    def posterior(self) -> Posterior:
        """The weights' posterior, to inspect or plot."""
        return Posterior(self.model, self.guide, self.domain_guides)

    def save(self, path: str | os.PathLike[str], overwrite: bool = False) -> Path:
        """Write a folder that :func:`pyvil.load` opens anywhere, offline.

        If you have trained ``model`` or ``guide`` further, the saved predictions are made anew,
        or left out if the data is gone.
        """
        record = self.record
        if (weights := self.predictor.learner.digest()) != record.weights:
            warn("the weights have changed since this run was made: calibrate it again")
            request = record.request.with_facts(changes=weights)
            record = Record(request, weights, record.provenance, record.history)
            with suppress(PyvilError):
                record = replace(record, scored=self.predictions)
        folder = RunFolder(Path(path), overwrite)
        with folder.claimed(record.request):
            folder.publish(self.predictor, record)
        object.__setattr__(self, "path", folder.path)  # Where it lies is no part of what it is.
        return folder.path

    def __repr__(self) -> str:
        holdout = f", holding out {', '.join(self.holdout)}" if self.holdout else ""
        adapted = f", adapted to {self.adaptation.site}" if self.adaptation else ""
        return (
            f"Run of {self.config['method']} on {self.config['backbone'] or 'feature vectors'}: "
            f"{len(self.classes)} classes, {len(self.sources)} source domains{holdout}{adapted}"
        )

    def _repr_html_(self) -> str:
        page, columns = f"<p>{html.escape(repr(self))}</p>", ["role", "n", "accuracy", "nll", "ece"]
        with suppress(PyvilError):
            table = self.predictions.metrics_by_domain()[[*columns, "brier"]]
            page += table.to_html(float_format="{:.3f}".format)
        return page


def warn_of_unknown_classes(data: Data, classes: list[str]) -> None:
    if unknown := [name for name in data.classes if name not in classes]:
        check_spelling({*unknown, *classes}, "classes")
        warn(f"no source domain has the class {listing(unknown)}; those images count as errors")

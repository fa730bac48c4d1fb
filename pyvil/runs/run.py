"""A trained model, with all that is needed to use it and to judge it."""

import html
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd
from torch import Tensor

from pyvil.analysis.calibration import Calibration
from pyvil.analysis.novelty import Reference
from pyvil.analysis.posterior import Posterior
from pyvil.analysis.prediction import COLUMNS, Prediction
from pyvil.data.audit import find_unreadable, require_readable
from pyvil.data.index import Data
from pyvil.data.loading import load_data, load_inputs
from pyvil.errors import PyvilError, listing, warn
from pyvil.guides import MeanFieldGuide, PointGuide
from pyvil.methods.learner import Learner
from pyvil.models import Classifier
from pyvil.models.backbones import Entry
from pyvil.runs.provenance import Provenance
from pyvil.settings import Settings
from pyvil.training.feed import Feed, training_entry
from pyvil.training.inference import Outputs, count_draws, infer


@dataclass(eq=False, repr=False)
class Run:
    """What :func:`pyvil.train`, :func:`pyvil.refine` and :func:`pyvil.load` return."""

    _learner: Learner
    #: Every setting that shaped the result, and ``method``.
    config: dict[str, Any]
    classes: list[str]
    provenance: Provenance = field(default_factory=Provenance)
    calibration: Calibration = field(default_factory=Calibration)
    #: A row per step, with every loss term and any validation scores.
    history: pd.DataFrame = field(default_factory=pd.DataFrame)
    #: The folder that it was saved to or loaded from.
    path: Path | None = None
    _scored: Prediction | None = None
    #: Each source domain, as predicted by a model that was trained without it.
    _left_out: Prediction | None = None
    _reference: Reference | None = None
    #: What was asked for; asking again leaves the finished run alone.
    _request: dict[str, Any] = field(default_factory=dict)

    @property
    def model(self) -> Classifier:
        """A Pyro model of ``uint8`` images ``[n, 3, size, size]``, or of floats in [0, 1]."""
        return self._learner.model

    @property
    def guide(self) -> MeanFieldGuide:
        """The model's guide; it has no sites if all weights are points."""
        return self._learner.guide

    @property
    def domain_guides(self) -> dict[str, MeanFieldGuide | PointGuide]:
        """After PTG or PTG-Lite, a guide for each source domain."""
        return self._learner.domain_guides

    @property
    def sources(self) -> list[str]:
        return self.provenance.sources

    @property
    def holdout(self) -> list[str]:
        return self.provenance.holdout

    @property
    def predictions(self) -> Prediction:
        """Of the source domains' validation images and of the held-out domains."""
        if self._scored is None:
            raise PyvilError("this run has no saved predictions: pass it some data")
        return self._scored.with_calibration(self.calibration)

    def predict(self, inputs: Any, *, draws: int | None = None, seed: int = 0) -> Prediction:
        """Predict :class:`Data`, or unlabelled files, folders, PIL images or a batch as an array.

        ``draws=0`` uses the posterior mean. A file that cannot be read is left out with a warning
        and listed in the result's ``skipped``. Only ``Data`` goes through the feature cache.
        """
        is_indexed = isinstance(inputs, Data)
        data, skipped = find_unreadable(inputs if is_indexed else load_inputs(inputs), is_indexed)
        faults = listing([f"{problem.path}: {problem.reason}" for problem in skipped], 20, "\n  ")
        if not len(data):
            raise PyvilError(f"there are no images to predict\n  {faults}".strip())
        if skipped:
            warn(
                f"{len(skipped)} of {len(skipped) + len(data)} images were not scored:\n  {faults}"
            )
        outputs = self._infer(data, is_indexed, draws, seed)
        predicted = outputs.log_probs.argmax(-1)
        if self._reference and (alarm := self._reference.alarm(outputs.embedding, predicted)):
            warn(alarm)
        return self._prediction(data, outputs, skipped=skipped)

    def embed(self, data: Data) -> Tensor:
        """The classifier's input z for each image, at the posterior mean."""
        return self._infer(data, cache=True, draws=0).z

    def score(
        self, data: Any = None, domain: str | None = None, *, skip_unreadable: bool = False
    ) -> Prediction:
        """The saved predictions, or those of labelled data less what the run was fitted to."""
        if data is None:
            return self.predictions if domain is None else self.predictions[domain]
        data = load_data(data)
        data = self._readable(data[domain] if domain else data, skip_unreadable)
        data = data.select(~self.provenance.was_fitted(data))
        if not len(data):
            raise PyvilError("there is nothing to score: the run was fitted to all these images")
        warn_of_unknown_classes(data, self.classes)
        return self._prediction(data, self._infer(data, cache=True))

    def evaluate(
        self, data: Any = None, domain: str | None = None, *, skip_unreadable: bool = False
    ) -> dict[str, Any]:
        """Metrics by domain, as ``pyvil evaluate --json`` prints them."""
        return self.score(data, domain, skip_unreadable=skip_unreadable).evaluate()

    def posterior(self) -> Posterior:
        return Posterior(self.model, self.guide, self.domain_guides)

    def save(self, path: str | os.PathLike[str], overwrite: bool = False) -> Path:
        """Write a folder that :func:`pyvil.load` opens anywhere, offline."""
        from pyvil.runs.folder import save

        return save(self, Path(path), overwrite)

    @property
    def _settings(self) -> Settings:
        return Settings(**{n: v for n, v in self.config.items() if n in Settings.model_fields})

    def _readable(self, data: Data, skip: bool) -> Data:
        return require_readable(data, skip or self.config["skip_unreadable"])

    def _infer(
        self, data: Data, cache: bool, draws: int | None = None, seed: int = 0, pixels: bool = False
    ) -> Outputs:
        """``cache`` lets activations go through the cache, and ``pixels`` decoded images too."""
        if draws is not None and draws < 0:
            raise PyvilError(f"draws is {draws}; it must be 0, for the posterior mean, or more")
        learner = self._learner
        settings = self._settings.model_copy(update={"cache_pixels": pixels})
        learner.model.eval()
        entry: Entry = "pixels"
        if cache:  # Only what comes before the trained layers would serve another run.
            entry = training_entry(learner, settings) if learner.backbone.trained else "features"
        feed = Feed(learner, data, settings, entry)
        return infer(
            learner, feed, count_draws(learner, settings.draws if draws is None else draws), seed
        )

    def _prediction(self, data: Data, outputs: Outputs, **fields: Any) -> Prediction:
        roles = {"": ""} | dict.fromkeys(self.sources, "source")
        images = data.table.assign(role=[roles.get(d, "held-out") for d in data.table["domain"]])
        return Prediction(*outputs[:2], self.classes, images[COLUMNS], self.calibration, **fields)

    def __repr__(self) -> str:
        holdout = f", holding out {', '.join(self.holdout)}" if self.holdout else ""
        return (
            f"Run of {self.config['method']} on {self.config['backbone'] or 'feature vectors'}: "
            f"{len(self.classes)} classes, {len(self.sources)} source domains{holdout}"
        )

    def _repr_html_(self) -> str:
        title = f"<p>{html.escape(repr(self))}</p>"
        if self._scored is None:
            return title
        table = self.predictions.metrics_by_domain()[
            ["role", "n", "accuracy", "nll", "ece", "brier"]
        ]
        return title + table.to_html(float_format="{:.3f}".format)


def warn_of_unknown_classes(data: Data, classes: list[str]) -> None:
    if unknown := [name for name in data.classes if name not in classes]:
        warn(f"no source domain has the class {listing(unknown)}; those images count as errors")

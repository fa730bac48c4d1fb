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
from pyvil.analysis.forecast import Forecast
from pyvil.analysis.posterior import Posterior
from pyvil.analysis.prediction import Prediction
from pyvil.data.indexing.index import Data
from pyvil.errors import PyvilError, warn
from pyvil.guides import GaussianGuide
from pyvil.models import Classifier
from pyvil.runs.chain import Step
from pyvil.runs.folder import RunFolder
from pyvil.runs.predictor import Predictor
from pyvil.runs.record import Provenance, Record
from pyvil.runs.trained import Trained
from pyvil.training.inference import Outputs


@dataclass(frozen=True, eq=False, repr=False)
class Run(Trained):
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

        With ``guide`` it predicts what the run does, adapted or not, before the temperature.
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
    def members(self) -> tuple["Run"]:
        """Itself alone; an :class:`Ensemble` has several."""
        return (self,)

    @property
    def calibration(self) -> Calibration:
        """The temperature, and any thresholds."""
        return self.predictor.calibration

    @property
    def config(self) -> dict[str, Any]:
        """``method`` and every setting; where a later stage differs, keys such as ``ptg.lr``."""
        return copy.deepcopy(self.record.config.to_dict())

    @property
    def history(self) -> pd.DataFrame:
        """A row per step, with every loss term and any validation scores."""
        return self.record.history.copy()

    @property
    def provenance(self) -> Provenance:
        """Which data it has seen."""
        return self.record.provenance

    @property
    def forecast(self) -> Forecast | None:
        """The accuracy to expect at a new site, before adapting; ``None`` with only one source."""
        found = self.record.chain.latest("forecast")
        return Forecast(**copy.deepcopy(found)) if found else None

    @property
    def doubtful_labels(self) -> pd.DataFrame:
        """Source images whose label is probably wrong, the most doubtful first."""
        columns = ["path", "domain", "label", "likely", "probability"]
        doubts = self.record.chain.latest("doubts")
        table = pd.DataFrame(doubts, columns=[*columns, "digest"], dtype=object)
        return (self.record.named(table) if len(table) else table)[columns]

    @property
    def adaptation(self) -> Adaptation | None:
        """What :func:`pyvil.adapt` was given and found, if it made this run."""
        found = self.record.chain.latest("adaptation")
        return Adaptation(**copy.deepcopy(found)) if found else None

    @property
    def lineage(self) -> pd.DataFrame:
        """A row for each step that made this run.

        ``step`` is its kind, ``settings`` what was asked for, and ``given`` the digests of its
        inputs. Those held so many ``images`` and ``labels``, and ``found`` is what came of them.
        """
        return self.record.chain.to_frame()

    def current(self) -> "Run":
        """Itself; or if ``model`` or ``guide`` has been changed, a run that records it.

        That run makes no promise, and its saved predictions are made anew if the data is at hand.
        """
        if (weights := self.predictor.learner.digest()) == self.record.weights:
            return self
        warn("the weights have changed since this run was made: calibrate it again")
        step = Step("change", given={"weights": weights}, found={"forecast": None, "doubts": []})
        record = replace(self.record.then(step), weights=weights, scored=None, left_out=None)
        calibration = Calibration(self.calibration.temperature, self.calibration.fitted_on)
        run = Run(replace(self.predictor, calibration=calibration), record, self.path)
        with suppress(PyvilError):
            return replace(run, record=record.scoring(run.score(self.provenance.reload())))
        return run

    def saved_predictions(self, named: bool = True) -> Prediction:
        """See :attr:`predictions`. Without ``named``, no path or group is looked up in the data."""
        if (scored := self.record.scored) is None:
            if self.adaptation:
                raise PyvilError("the site gave no labels that can score this run: pass some data")
            raise PyvilError(
                "this run has no saved predictions: pass it some data, such as a site's labels"
            )
        if self.predictor.learner.digest() != self.record.weights:
            return self.current().saved_predictions(named)
        images = self.record.named(scored.images) if named else scored.images
        return copy.deepcopy(replace(scored, images=images, calibration=self.calibration))

    def infer(
        self,
        data: Data,
        cache: bool = True,
        draws: int | None = None,
        seed: int = 0,
        keep_draws: bool = False,
    ) -> Outputs:
        """The outputs for readable data, before the temperature."""
        return self.predictor.infer(data, cache, draws, seed, keep_draws=keep_draws)

    def embed(self, data: Any) -> Tensor:
        """The classifier's input z for each image, at the posterior mean."""
        return self.predictor.infer(self.predictor.read(data), isinstance(data, Data), draws=0).z

    def posterior(self) -> Posterior:
        """The posterior of the weights and of the source domains' effects, to inspect or plot."""
        sites = self.predictor.sources.model if self.predictor.sources else None
        classes = self.predictor.source_target.classes
        return Posterior(self.model, self.guide, self.domain_guides, sites, classes)

    def save(self, path: str | os.PathLike[str], overwrite: bool = False) -> Path:
        """Write a folder that :func:`pyvil.load` opens anywhere, offline.

        If you have trained ``model`` or ``guide`` further, what is saved is :meth:`current`.
        """
        run, folder = self.current(), RunFolder(Path(path), overwrite)
        with folder.claimed(run.record.chain):
            folder.publish(run.predictor, run.record)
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
            table = self.saved_predictions(named=False).metrics_by_domain()[[*columns, "brier"]]
            page += table.to_html(float_format="{:.3f}".format)
        return page

"""Scoring a site, as ``evaluate``, ``check``, ``compare``, ``calibrate`` and the card all do it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from torch import Tensor

from pyvil.analysis.prediction import Prediction
from pyvil.analysis.referrals import PromiseAudit
from pyvil.data.indexing.index import Data
from pyvil.errors import PyvilError, warn
from pyvil.runs.site import Site
from pyvil.training.inference import Outputs


class Predicting(Protocol):
    def infer(self, data: Data) -> Outputs: ...

    def prediction_of(self, data: Data, outputs: Outputs) -> Prediction: ...


@dataclass(frozen=True, eq=False)
class Scored:
    """A run's predictions of a site, and which of them are a fair test of it."""

    site: Site
    prediction: Prediction
    embeddings: Tensor
    is_fair: np.ndarray
    #: Why the other labels are not, and what else the figures rest on.
    reasons: list[str]

    @property
    def sample(self) -> Prediction:
        return self.prediction.select(self.is_fair)

    @property
    def audit(self) -> PromiseAudit | None:
        return PromiseAudit.of(self.prediction.select(self.site.auditable))

    def of_domain(self, name: str) -> "Scored":
        rows = (self.site.data.table["domain"] == name).to_numpy(copy=True)
        site, prediction = self.site.select(rows), self.prediction.select(rows)
        return Scored(site, prediction, self.embeddings[rows], self.is_fair[rows], site.reasons())

    def insist(self, purpose: str) -> "Scored":
        """Refuse a site that has no fair label, and otherwise warn of each reason."""
        if not self.is_fair.any():
            why = " ".join(self.reasons) or "No image has a label."
            raise PyvilError(f"there is nothing to {purpose}. {why}")
        for reason in self.reasons:
            warn(reason)
        return self


def score_site(
    runs: Sequence[Predicting], site: Site, sources: Collection[str] = (), allowing: str = ""
) -> list[Scored]:
    """Each run's, on the labels that are fair to all. The rest is as for :meth:`Site.scorable`."""
    # That a source is scored on its validation images alone goes without saying.
    is_source = site.data.table["domain"].isin(sources).to_numpy()
    if (rows := ~is_source | site.scorable(sources)).any():
        site, is_source = site.select(rows), is_source[rows]
    outputs = [run.infer(site.data) for run in runs]
    predictions = [run.prediction_of(site.data, each) for run, each in zip(runs, outputs)]
    for each in outputs:
        site = site.recognising_picks(each.embedding)
    for prediction in predictions:
        site = site.recognising_referrals(prediction)
    is_fair = site.scorable(sources, allowing)
    reasons = (site.select(~is_source) if is_fair.any() else site).reasons(allowing)
    return [
        Scored(site, prediction, each.embedding, is_fair, reasons)
        for prediction, each in zip(predictions, outputs)
    ]

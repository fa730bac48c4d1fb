"""Fitting the model of sites to one site's images, for a run's own head."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from pyvil.analysis.calibration import Calibration, fit_temperature
from pyvil.analysis.metrics import group_codes
from pyvil.analysis.prediction import Prediction
from pyvil.data.indexing.index import EXAMPLE, PICKED, Data
from pyvil.models.layers import with_further_classes
from pyvil.models.sites import SitePosterior, SitePriors, infer_site
from pyvil.models.sites.new_classes import NewClasses
from pyvil.progress import progress
from pyvil.runs.predictor import Predictor
from pyvil.training.isolation import isolated

_FOLDS = 5
_AMBIGUOUS = 0.25


@dataclass(frozen=True, eq=False)
class SiteFit:
    """Fits any part of one site's images."""

    #: Without any site's effect, and without a calibration.
    base: Predictor
    data: Data
    embeddings: Tensor
    #: The unadapted run's probabilities.
    votes: Tensor
    #: The images that may shape the fit.
    belongs: np.ndarray
    mix: Tensor | None

    @property
    def labels(self) -> Tensor:
        return torch.from_numpy(self.data.codes("label", self.base.classes))

    @property
    def priors(self) -> SitePriors:
        assert self.base.sources is not None
        return self.base.sources.model.priors

    def posterior(self, rows: np.ndarray, labels: Tensor) -> SitePosterior:
        rows, sources, learner = rows & self.belongs, self.base.sources, self.base.learner
        assert sources is not None
        x, votes, labels = self.embeddings[rows], self.votes[rows], labels[rows]
        drawn, classes = self.data.table["drawn"][rows], len(self.base.classes)
        is_typical = torch.tensor(drawn.isin(["", PICKED]).tolist())
        classify = sources.classifier(learner)
        infer = partial(infer_site, chosen_by_class=bool((drawn == EXAMPLE).any()))
        with isolated():
            if self.base.taught:
                new = self._new_classes(classify, x, votes, labels, is_typical)
                votes = normalize(with_further_classes(votes, classes), p=1)
                found = infer(
                    new.sources, new.widening(classify), x, votes, labels, self.mix, is_typical
                )
                new.fold_into(found.effect)
            else:
                found = infer(sources.model, classify, x, votes, labels, self.mix, is_typical)
        # The effect scales those log-likelihoods, and the network gives it the head's logits.
        found.effect.bias += found.effect.scale * with_further_classes(sources.offsets, classes)
        found.effect.scale *= sources.scale
        return found

    def _new_classes(
        self,
        classify: Callable[[Tensor], Tensor],
        x: Tensor,
        votes: Tensor,
        labels: Tensor,
        is_typical: Tensor,
    ) -> NewClasses:
        """The known classes show the site's shift, which places the new ones among the sources'."""
        assert self.base.sources is not None
        model, classes = self.base.sources.model, len(self.base.classes)
        rest, shift = labels < votes.shape[1], torch.zeros(x.shape[1])
        if rest.sum() > 1:
            known = x[rest], votes[rest], labels[rest], None, is_typical[rest]
            shift = infer_site(model, classify, *known).effect.shift
        return NewClasses.fit(model, classify, x - shift, labels, classes)

    def predictor(self, found: SitePosterior, is_bayesian: bool) -> Predictor:
        learner = self.base.learner.at_site(
            found.effect, found.offset_scale if is_bayesian else None
        )
        return replace(self.base, learner=learner)

    def cross_validate(self, adapted: Predictor, seed: int) -> Prediction:
        """Each labelled image, predicted by a fit that met neither it nor its group."""
        labelled, groups = self.data.labelled, group_codes(self.data.table["group"])
        names = np.random.default_rng(seed).permutation(np.unique(groups[labelled]))
        folds = [np.isin(groups, each) for each in np.array_split(names, min(_FOLDS, len(names)))]
        parts = []
        with progress("Cross-validating", len(folds)) as advance:
            for fold in folds:
                # A site of one group can only lend its images, and hide their labels.
                rest = ~fold if (~fold & self.belongs).any() else fold
                found = self.posterior(rest, self.labels.masked_fill(torch.from_numpy(fold), -1))
                blind, held = self.predictor(found, is_bayesian=False), fold & labelled
                outputs = blind.read_out(self.embeddings[held])
                parts.append(adapted.prediction(self.data.select(held), outputs, ()))
                advance(1)
        order = np.concatenate([np.flatnonzero(fold & labelled) for fold in folds]).argsort()
        validated = Prediction.concatenate(parts).select(order)
        return replace(validated, images=validated.images.assign(role="cross-validated"))

    def unlabelled_calibration(
        self, adapted: Predictor, found: SitePosterior, views: Tensor | None
    ) -> Calibration:
        """The temperature at which a view of each image predicts that image's own class.

        :param views: of the first images.
        """
        if views is None:
            return Calibration(found.doubt, "model")
        rows = np.flatnonzero(self.belongs[: len(views)])
        classes = adapted.read_out(self.embeddings[rows]).log_probs.argmax(1)
        temperature = fit_temperature(adapted.read_out(views[rows]).log_probs, classes)
        # At a site like the sources, their labels have already said how sure to be.
        of_views = temperature**found.strength
        # Where both find it too sure, they have seen the same shift.
        both = found.doubt * of_views if of_views < 1 else max(found.doubt, of_views)
        return Calibration(both, "views")


def notes_on(found: SitePosterior) -> list[str]:
    """What the images showed of their site, that its user should know."""
    notes = []
    if found.scanners > 1:
        notes.append(
            f"the images fall into {found.scanners} groups that look like different scanners. "
            "Each has its own shift removed."
        )
    if found.ambiguity > _AMBIGUOUS:
        notes.append(
            "these images cannot tell a shift from an unusual class mix, so the run holds back "
            f"{found.ambiguity:.0%} of the correction and stays unsure. About ten labels would "
            "settle it."
        )
    return notes

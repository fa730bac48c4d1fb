"""From what a user wants promised, and labelled predictions, to a calibration's thresholds."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pyvil.analysis import guarantees
from pyvil.analysis.calibration import Calibration, conformal_threshold
from pyvil.analysis.novelty import NOVEL
from pyvil.analysis.prediction import Prediction
from pyvil.errors import PyvilError, listing, unknown, warn


def majority_baseline(prediction: Prediction) -> float:
    """The accuracy of always guessing the commonest class of these images."""
    return float(prediction.images["label"].value_counts(normalize=True).max())


@dataclass(frozen=True)
class Promises:
    """The settings that :func:`pyvil.calibrate` and :func:`pyvil.adapt` share."""

    coverage: float = 0.9
    max_error: float = 0.05
    confidence: float = 0.9
    per_class: bool = False
    positive: str | None = None
    sensitivity: float | None = None

    def check(self, classes: list[str]) -> None:
        """Refuse what cannot be promised, before any work is done."""
        guarantees.check_share("coverage", self.coverage, 0.9)
        guarantees.check_share("confidence", self.confidence, 0.9)
        if self.max_error:
            guarantees.check_share("max_error", self.max_error, 0.05)
        if self.sensitivity is not None:
            guarantees.check_share("sensitivity", self.sensitivity, 0.95)
            if self.positive is None:
                raise PyvilError("a sensitivity is that of one class: name it with positive")
        if self.positive is not None and str(self.positive) not in classes:
            raise unknown("class", str(self.positive), classes)

    def facts(self) -> dict[str, Any]:
        """For a run's identity: those that format 1 did not have, where they were set."""
        names = ("confidence", "per_class", "positive", "sensitivity")
        return {n: getattr(self, n) for n in names if getattr(self, n) != getattr(Promises, n)}

    def fit(self, evidence: Prediction, calibration: Calibration, guarantee: str) -> Calibration:
        """``calibration``, which brings the temperature, with every threshold."""
        evidence = evidence.with_calibration(calibration)
        sample = evidence.select(guarantees.one_per_group(evidence.groups))
        unit = "images" if len(sample) == len(evidence) else "groups"
        calibration = replace(
            calibration,
            coverage=self.coverage,
            set_threshold=conformal_threshold(sample._exact[0], sample.labels, self.coverage),
            class_thresholds=self._class_thresholds(evidence) if self.per_class else None,
            max_error=self.max_error,
            referral_threshold=self._referral(sample, unit),
            novelty_threshold=NOVEL,
            confidence=self.confidence,
            guarantee=guarantee,
            images=len(evidence),
            accuracy=evidence.correct.double().mean().item(),
            accuracy_interval=list(evidence.accuracy_interval()),
        )
        return calibration if self.positive is None else self._screen(evidence, calibration, unit)

    def _referral(self, sample: Prediction, unit: str) -> float:
        # The limit concerns the images that are kept, and novel ones never are.
        familiar = (
            np.ones(len(sample), bool)
            if sample.novelty is None
            else (sample.novelty <= NOVEL).numpy()
        )
        probs, labels = sample._exact[0][familiar], sample.labels[familiar]
        if len(labels):
            threshold = guarantees.certified_referral(
                probs, labels, self.max_error, self.confidence
            )
            if threshold <= 1:
                return threshold
        needed = guarantees.images_needed(self.max_error, self.confidence) if self.max_error else 0
        promise = f"an error within {self.max_error:.1%} at {self.confidence:.0%} confidence"
        if len(labels) < needed:
            why = f"{len(labels)} labelled {unit} are too few for {promise}, which takes {needed}"
        else:
            why = f"no threshold shows {promise} on these {len(labels)} labelled {unit}"
        warn(f"{why}: every image will be referred. Label more, or raise max_error.")
        return guarantees.NEVER

    def _class_thresholds(self, evidence: Prediction) -> list[float]:
        labels = evidence.labels.numpy()
        rows = np.concatenate([_independent(evidence, labels == c) for c in np.unique(labels)])
        thresholds = guarantees.class_thresholds(
            evidence._exact[0][rows], labels[rows], self.coverage
        )
        if rare := [name for name, least in zip(evidence.classes, thresholds) if not least]:
            warn(f"every set holds {listing(rare)}: too few labels for {self.coverage:.1%}")
        return thresholds

    def _screen(self, evidence: Prediction, calibration: Calibration, unit: str) -> Calibration:
        positive, sensitivity = str(self.positive), self.sensitivity or 0.95
        index = evidence.classes.index(positive)
        scores, is_positive = evidence._exact[0][:, index].numpy(), evidence.labels.numpy() == index
        found = scores[_independent(evidence, is_positive)]
        threshold = guarantees.sensitivity_threshold(found, sensitivity, self.confidence)
        if len(found) < (needed := guarantees.images_needed(1 - sensitivity, self.confidence)):
            warn(
                f"{len(found)} {unit} of '{positive}' are too few for a sensitivity of "
                f"{sensitivity:.1%} at {self.confidence:.0%} confidence, which takes {needed}: "
                "every image will be flagged"
            )
        cleared = scores[~is_positive] < threshold
        return replace(
            calibration,
            positive=positive,
            sensitivity=sensitivity,
            flag_threshold=threshold,
            specificity=float(cleared.mean()) if len(cleared) else None,
        )


def describe_calibration(c: Calibration) -> list[str]:
    """Sentences that say what the thresholds are, and what they rest on."""
    if c.set_threshold is None or c.referral_threshold is None:
        return []
    sets = f"Sets hold classes of probability {c.set_threshold:.3f} or more"
    sets = "Sets have a threshold for each class" if c.class_thresholds else sets
    limit = f"an error within {c.max_error:.1%}"
    limit += f" at {c.confidence:.0%} confidence" if c.confidence else ""
    novel = "" if c.novelty_threshold is None else ", and so is a novel image"
    lines = [
        f"Temperature {c.temperature:.3f}. {sets}, for {c.coverage:.1%} coverage.",
        f"Confidence below {c.referral_threshold:.3f} is referred, for {limit}{novel}."
        if c.referral_threshold <= 1
        else f"Every image is referred: the labels do not show {limit}.",
    ]
    if c.positive is not None:
        cost = "unknown" if c.specificity is None else f"{c.specificity:.1%}"
        lines.append(
            f"'{c.positive}' is flagged from probability {c.flag_threshold:.3g}, for a sensitivity "
            f"of {c.sensitivity:.1%}. The specificity is {cost}."
        )
    caveats = {
        "sample": "This holds if the labelled images are a random sample of the site.",
        "cross-validation": "This rests on cross-validation, and so holds only approximately.",
        "none": "None of this is guaranteed at a new site: that takes random labels from it.",
    }
    return [*lines, caveats[c.guarantee]]


def _independent(evidence: Prediction, wanted: np.ndarray) -> np.ndarray:
    """The rows of one wanted image from each group that has any."""
    rows = np.flatnonzero(wanted)
    return rows[guarantees.one_per_group(evidence.groups[rows])]

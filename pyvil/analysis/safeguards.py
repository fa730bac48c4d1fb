"""From what a user wants promised, and labelled predictions, to a calibration's thresholds."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pyvil.analysis import guarantees
from pyvil.analysis.calibration import Calibration, threshold_of
from pyvil.analysis.novelty import NOVEL
from pyvil.analysis.prediction import Prediction
from pyvil.analysis.target import Target
from pyvil.errors import PyvilError, listing, warn

#: What is aimed at when nothing is asked for. Fewer labels get the best that they support.
USUAL_ERROR, USUAL_SENSITIVITY = 0.05, 0.95
_JUST_BELOW = 1 - 1e-4


def majority_baseline(prediction: Prediction) -> float:
    """The accuracy of always guessing the commonest class of these images."""
    return float(prediction.images["label"].value_counts(normalize=True).max())


@dataclass(frozen=True)
class Promises:
    """The settings that :func:`pyvil.calibrate` and :func:`pyvil.adapt` share."""

    coverage: float = 0.9
    max_error: float | None = None
    confidence: float = 0.9
    per_class: bool = False
    positive: str | None = None
    sensitivity: float | None = None

    def check(self, target: Target) -> None:
        """Refuse what cannot be promised, before any work is done."""
        guarantees.check_share("coverage", self.coverage, 0.9)
        guarantees.check_share("confidence", self.confidence, 0.9)
        if self.max_error:
            guarantees.check_share("max_error", self.max_error, 0.05)
        if self.sensitivity is not None:
            guarantees.check_share("sensitivity", self.sensitivity, 0.95)
            if self.positive is None:
                raise PyvilError("a sensitivity is that of one class: name it with `positive`")
        if self.positive is not None:
            target.screened(str(self.positive))

    def facts(self) -> dict[str, Any]:
        """For a run's identity: the values that are not the usual ones."""
        usual = vars(Promises()) | {"max_error": None if self.max_error is None else USUAL_ERROR}
        return {name: value for name, value in vars(self).items() if value != usual[name]}

    def fit(self, evidence: Prediction, calibration: Calibration, guarantee: str) -> Calibration:
        """``calibration``, which brings the temperature, with every threshold."""
        evidence = evidence.with_calibration(calibration)
        sample = evidence.select(guarantees.one_per_group(evidence.groups))
        unit = "images" if len(sample) == len(evidence) else "patients or groups"
        can_cover = self._can_cover(evidence, sample)
        covered = sample if can_cover else sample.select(sample.labels >= 0)
        guarantee = guarantee if can_cover else "none"
        calibration = replace(
            calibration,
            coverage=self.coverage if can_cover else None,
            set_threshold=threshold_of(
                covered.set_scores.numpy(), covered.labels.numpy(), self.coverage
            ),
            class_thresholds=self._class_thresholds(evidence) if self.per_class else None,
            novelty_threshold=NOVEL,
            confidence=self.confidence,
            guarantee=guarantee,
            images=len(evidence),
            accuracy=evidence.correct.double().mean().item(),
            accuracy_interval=list(evidence.accuracy_interval()),
        )
        calibration = replace(calibration, **self._referral(sample, unit))
        calibration = _clear_of_ties(calibration, evidence)
        referred = evidence.with_calibration(calibration).referred.double().mean().item()
        calibration = replace(calibration, referred=referred)
        if guarantee != "none":
            calibration = replace(calibration, errors=evidence.error_counts().tolist())
        return calibration if self.positive is None else self._screen(evidence, calibration, unit)

    def _can_cover(self, evidence: Prediction, sample: Prediction) -> bool:
        """No set holds a class that the run lacks, so its images must be rarer than the misses."""
        lacking = sorted(set(evidence.images["label"]) - set(evidence.classes))
        misses = math.floor((len(sample) + 1) * (1 - self.coverage) + 1e-9)
        if not lacking or (not self.per_class and (sample.labels < 0).sum() < misses):
            return True
        share = (evidence.labels < 0).double().mean()
        warn(
            f"{share:.0%} of the labels are {listing(lacking)}, which the run lacks. No sets can "
            f"hold {_percent(self.coverage)} of the true classes, so nothing is promised."
        )
        return False

    def _referral(self, sample: Prediction, unit: str) -> dict[str, Any]:
        # The limit concerns the images that are kept, and novel ones never are.
        if sample.novelty is not None:
            sample = sample.select(sample.novelty <= NOVEL)
        limit = USUAL_ERROR if self.max_error is None else self.max_error
        size, confidence, threshold = len(sample), self.confidence, guarantees.NEVER
        if size:
            probs, labels, answers = sample.exact_probs, sample.labels, sample.answers
            threshold = guarantees.certified_referral(probs, labels, limit, confidence, answers)
        if threshold <= 1:
            return {"max_error": limit, "referral_threshold": threshold}
        if self.max_error is None and size >= guarantees.images_needed(0.5, confidence):
            limit, threshold = guarantees.tightest_referral(
                probs.max(1), answers != labels.numpy(), confidence
            )
            kept = sample.correct[probs.max(1) >= threshold]
            short = guarantees.labels_short(int((~kept).sum()), len(kept), USUAL_ERROR, confidence)
            short_of = {"labels_short": short} if limit > USUAL_ERROR else {}
            return {"max_error": limit, "referral_threshold": threshold} | short_of
        needed = guarantees.images_needed(limit, confidence) if limit else 0
        promise = f"at most {_percent(limit)} wrong"
        if size < needed:
            why = f"{size} labelled {unit} are too few to show {promise}, which takes {needed}"
        else:
            why = f"these {size} labelled {unit} do not show {promise}, even among the surest"
        advice = "" if self.max_error is None else ", or leave out max_error"
        warn(f"{why}: every image will be referred. Label more{advice}.")
        return {"max_error": limit, "referral_threshold": threshold}

    def _class_thresholds(self, evidence: Prediction) -> list[float]:
        labels = evidence.labels.numpy()
        rows = np.concatenate([_independent(evidence, labels == c) for c in np.unique(labels)])
        thresholds = guarantees.class_thresholds(
            evidence.set_scores[rows], labels[rows], self.coverage
        )
        if rare := [name for name, least in zip(evidence.classes, thresholds) if not least]:
            warn(f"every set holds {listing(rare)}: too few labels for {self.coverage:.1%}")
        return thresholds

    def _screen(self, evidence: Prediction, calibration: Calibration, unit: str) -> Calibration:
        positive = evidence.target.screened(str(self.positive))[0]
        evidence, sensitivity = evidence.screening(positive), self.sensitivity or USUAL_SENSITIVITY
        index, confidence = evidence.classes.index(positive), self.confidence
        scores, is_positive = evidence.exact_probs[:, index], evidence.labels.numpy() == index
        if not is_positive.any():
            raise PyvilError(f"no label is '{positive}', so nothing shows how to flag it")
        found = scores[_independent(evidence, is_positive)]
        needed, short = guarantees.images_needed(1 - sensitivity, confidence), None
        if len(found) < needed and self.sensitivity is None:
            # What the lowest positive's score flags, by the same tolerance limit.
            sensitivity = math.floor(100 * (1 - confidence) ** (1 / len(found))) / 100
            threshold, short = float(found.min()), needed - len(found)
        else:
            threshold = guarantees.sensitivity_threshold(found, sensitivity, confidence)
        if not threshold:
            warn(
                f"{len(found)} {unit} of '{positive}' are too few for a sensitivity of "
                f"{_percent(sensitivity)}, which takes {needed}: every image will be flagged"
            )
        cleared = scores[~is_positive] < threshold
        return replace(
            calibration,
            positive=positive,
            sensitivity=sensitivity,
            flag_threshold=threshold * _JUST_BELOW,
            specificity=float(cleared.mean()) if len(cleared) else None,
            positives_short=short,
        )


def describe_calibration(c: Calibration) -> list[str]:
    """Sentences that say what the run does with an image, and what that rests on."""
    if c.set_threshold is None or c.referral_threshold is None:
        return []
    lines = _describe_referral(c) + (_describe_flag(c) if c.positive is not None else [])
    each = ", for every class" if c.class_thresholds else ""
    holds = f"holds the true one at least {_percent(c.coverage)} of the time{each}"
    if c.coverage is None:
        holds = "often lacks the true one, since the site has a class that the run does not know"
    lines.append(f"Each image gets a short list of possible classes, which {holds}.")
    sure = f", with {_percent(c.confidence)} confidence," if c.confidence else ""
    caveats = {
        "sample": f"This holds{sure} if the labelled images are a random sample of the site.",
        "cross-validation": "This rests on cross-validation, and so holds only approximately.",
        "none": "None of this is guaranteed until it is calibrated on random labels of the site.",
    }
    return [*lines, caveats[c.guarantee]]


def warn_of_lost_safeguards(before: Calibration, after: Calibration, what: str) -> list[str]:
    """Say which outputs ``what`` no longer has, and how to get them back. Returns the warning."""
    lost = []
    if before.set_threshold is not None and after.set_threshold is None:
        lost += ["prediction sets", "referrals"]
    if before.positive is not None and after.positive is None:
        lost += [f"flag for '{before.positive}'"]
    if not lost:
        return []
    again = f" and `positive` set to '{before.positive}'" if before.positive is not None else ""
    message = f"{what} has no {' or '.join(lost)}: calibrate it again, with site labels{again}."
    warn(message)
    return [message]


def _describe_referral(c: Calibration) -> list[str]:
    limit = _percent(c.max_error)
    if c.refers_everything:
        return [
            "Every image is referred to a person: the labels do not show that at most "
            f"{limit} of the model's answers are wrong."
        ]
    reasons = ["it looks unfamiliar"] if c.novelty_threshold is not None else []
    if c.referral_threshold:
        reasons.insert(0, f"the model is less than {c.referral_threshold:.1%} sure of it")
    rule = f"An image is referred to a person if {', or if '.join(reasons)}"
    rule += "" if c.referred is None else f"; that was {c.referred:.0%} of the labelled ones"
    lines = [f"{rule}." if reasons else "No image is referred to a person."]
    lines.append(f"Of the answers that the model gives by itself, at most {limit} are wrong.")
    if c.labels_short:
        lines.append(
            f"That is the tightest limit that these labels support. Showing "
            f"{_percent(USUAL_ERROR)} would take at least {c.labels_short:,} more labels, "
            "with the model right on all of them."
        )
    return lines


def _describe_flag(c: Calibration) -> list[str]:
    name, target = f"'{c.positive}'", _percent(c.sensitivity)
    if not c.flag_threshold:
        return [f"Every image is flagged as {name}: too few labels show how to catch {target}."]
    lines = [
        f"An image is flagged if its probability of {name} is {100 * c.flag_threshold:.3g}% or "
        f"more. That is set to catch at least {target} of them; this is a target, not a result."
    ]
    if c.specificity is not None:
        lines.append(f"It also flagged {1 - c.specificity:.0%} of the other labelled images.")
    if c.positives_short:
        lines.append(
            f"Aiming at {_percent(USUAL_SENSITIVITY)} would take {c.positives_short:,} more "
            f"labels of {name}."
        )
    return lines


def _percent(share: float | None) -> str:
    return f"{100 * (share or 0):.4g}%"


def _clear_of_ties(c: Calibration, evidence: Prediction) -> Calibration:
    """Each threshold lies at a labelled image's own score, where other hardware would round it to
    either side. So it moves a little, in the safe direction.
    """
    least, sure = c.referral_threshold or 0, evidence.exact_probs.max(1)
    if 0 < least <= 1:
        least = min(least / _JUST_BELOW, (least + sure[sure >= least].min().item()) / 2)
    return replace(
        c,
        referral_threshold=least,
        set_threshold=(c.set_threshold or 0) * _JUST_BELOW,
        class_thresholds=c.class_thresholds and [x * _JUST_BELOW for x in c.class_thresholds],
    )


def _independent(evidence: Prediction, wanted: np.ndarray) -> np.ndarray:
    """The rows of one wanted image from each group that has any."""
    rows = np.flatnonzero(wanted)
    return rows[guarantees.one_per_group(evidence.groups[rows])]

"""Whether to trust a run at a site, and why."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from pyvil.analysis.calibration import Calibration
from pyvil.analysis.forecast import Forecast
from pyvil.analysis.guarantees import check_share, one_per_group, share_interval
from pyvil.analysis.prediction import Prediction
from pyvil.analysis.referrals import PromiseAudit
from pyvil.analysis.safeguards import majority_baseline
from pyvil.analysis.screening import SHARES, OperatingPoint
from pyvil.analysis.target import Target
from pyvil.analysis.weak_spots import WeakSpot
from pyvil.errors import PyvilError, listing

VERDICTS = ("not-ready", "unproven", "ready")
#: What a class's recall must surely pass, and a sensitivity or specificity that is not asked for.
_HALF = 0.5

FIRST_LABELS, _MOST_LABELS = 100, 2000
#: Each look at the labels is a chance of a false ``ready``, so they grow by at least this factor.
_LEAST_GROWTH = 3
#: An interval this many times narrower than the gap to a bar clears it four times in five.
_POWER = (1.96 + 0.84) / 1.96


class Reason(NamedTuple):
    """One reason for a verdict."""

    sentence: str
    #: The best verdict that it allows.
    verdict: str
    #: For a doubt, how many times the labels should settle it, and whether in the run's favour.
    growth: float = _LEAST_GROWTH
    is_hopeful: bool = True

    @classmethod
    def doubt(cls, sentence: str, value: float, ends: Sequence[float], bar: float) -> "Reason":
        """Of a share whose interval spans the bar. Intervals narrow as the root of the labels."""
        reach = value - ends[0] if value > bar else ends[1] - value
        growth = (_POWER * reach / max(abs(value - bar), 1e-6)) ** 2
        return cls(sentence, "unproven", max(growth, _LEAST_GROWTH), value > bar)


@dataclass(frozen=True)
class Requirements:
    """What counts as ready: any of an accuracy, a kappa, and one class's screening figures."""

    min_accuracy: float | None = None
    min_sensitivity: float | None = None
    min_specificity: float | None = None
    positive: str | None = None
    threshold: float | None = None
    min_kappa: float | None = None

    @property
    def screens(self) -> bool:
        """Whether a sensitivity or a specificity is asked for."""
        return self.min_sensitivity is not None or self.min_specificity is not None

    @property
    def point(self) -> OperatingPoint:
        """When an image is called ``positive``."""
        return OperatingPoint(self.positive, self.threshold)

    def settled(self, target: Target, calibration: Calibration, by_group: bool) -> "Requirements":
        """Checked, and completed by the target's usual bar and by the flag that the run has."""
        for name in ("min_accuracy", "min_sensitivity", "min_specificity", "min_kappa"):
            if (value := getattr(self, name)) is not None:
                check_share(name, value, 0.9)
        if by_group:  # A threshold that was set on images says nothing of their mean.
            calibration = replace(calibration, flag_threshold=None)
        point = self.point.settled(target, calibration)
        if self.screens and point.positive is None:
            raise PyvilError(
                "a sensitivity and a specificity are those of one class: name it with `positive`, "
                f"from {listing(target.classes)}"
            )
        if self.min_kappa and "kappa" not in target.figures:
            raise PyvilError("`min_kappa` is for a run that was trained with `grades`")
        usual = {} if self.min_accuracy or self.min_kappa or self.screens else target.required
        return replace(self, **usual, **vars(point))


@dataclass(frozen=True)
class Verdict:
    """What :func:`pyvil.check` returns. What is unknown is ``None``."""

    #: ``ready``, ``unproven`` or ``not-ready``.
    verdict: str
    reasons: list[str]
    #: ``low``, ``estimate``, ``high``, and their ``basis``: ``sources`` or ``site-labels``.
    accuracy: dict[str, Any]
    min_accuracy: float | None
    #: The accuracy of always guessing the site's commonest class.
    majority_baseline: float | None = None
    recall: dict[str, float | None] | None = field(default=None, repr=False)
    #: The share of the site's images whose novelty is above 0.99.
    novel: float | None = None
    images: int = 0
    #: How many labels the accuracy rests on.
    labels: int = 0
    min_sensitivity: float | None = None
    min_specificity: float | None = None
    positive: str | None = None
    threshold: float | None = None
    min_kappa: float | None = None
    kappa: float | None = None
    auroc: float | None = None
    auprc: float | None = None
    #: Each class against the rest, as in :meth:`Prediction.metrics`.
    classes: dict[str, Any] | None = field(default=None, repr=False)
    #: For each column that was asked for, the metrics at each of its values.
    subgroups: dict[str, Any] = field(default_factory=dict, repr=False)
    #: Hidden subgroups: clusters of images on which it errs more than chance explains.
    weak_spots: list[WeakSpot] = field(default_factory=list, repr=False)
    #: How many more random labels should settle ``unproven``; ``None`` if no practical number will.
    more_labels: int | None = None
    #: The errors among the answers that the run does not refer, beside its promise.
    audit: PromiseAudit | None = field(default=None, repr=False)

    @classmethod
    def from_sources(cls, forecast: Forecast | None, wanted: Requirements | float) -> "Verdict":
        """Never ``ready``: only a site's own labels show that. A number is an accuracy."""
        wanted = wanted if isinstance(wanted, Requirements) else Requirements(wanted)
        what = "sensitivity and specificity" if wanted.screens else "accuracy"
        what = "kappa" if wanted.min_kappa else what
        advice = f"Label about {FIRST_LABELS} images, drawn at random."
        reasons = [f"No labels of the site show its {what}. {advice}"]
        accuracy = forecast.range if forecast else dict.fromkeys(["low", "estimate", "high"], None)
        falls_short = forecast is not None and forecast.range["high"] < (wanted.min_accuracy or 0)
        if falls_short:
            bar = f"{wanted.min_accuracy:.0%}, which `min_accuracy` sets"
            reasons.insert(0, f"The forecast does not reach {bar}.")
        reasons.insert(0, str(forecast or "This run has no forecast from its sources."))
        verdict, more = ("not-ready", None) if falls_short else ("unproven", FIRST_LABELS)
        accuracy = {**accuracy, "basis": "sources"}
        return cls(verdict, reasons, accuracy, **vars(wanted), more_labels=more)

    @classmethod
    def from_labels(cls, sample: Prediction, wanted: Requirements | float) -> "Verdict":
        """From the predictions of a random sample of the site. A number is an accuracy."""
        wanted = wanted if isinstance(wanted, Requirements) else Requirements(wanted)
        sample = sample.select(sample.content_order()).decided_by(wanted.point)
        metrics = sample.metrics(True, positive=wanted.positive, threshold=wanted.threshold)
        estimate, (low, high) = metrics["accuracy"], metrics["intervals"]["accuracy"]
        count, unit = len(one_per_group(sample.groups)), sample.unit
        whose = f", from {count:,} patients or groups," if count < len(sample) else ""
        correct, labels = sample.correct.numpy(), sample.labels.numpy()
        rows = {name: labels == index for index, name in enumerate(sample.classes)}
        recall = {name: float(correct[r].mean()) if r.any() else None for name, r in rows.items()}

        findings = []
        if wanted.min_accuracy is not None:
            findings += _on_accuracy(sample, wanted.min_accuracy)
        if wanted.min_kappa is not None:
            findings.append(_on_figure("Its kappa", metrics, "kappa", wanted.min_kappa))
        if wanted.screens:
            findings += _on_screening(metrics["classes"][wanted.positive], wanted)
        if wanted.screens or sample.rule.decides:
            findings.append(Reason(str(wanted.point), "ready"))
        verdict = min((finding.verdict for finding in findings), key=VERDICTS.index)
        reasons = [finding.sentence for finding in findings]
        # What was asked for comes first.
        reasons.insert(
            len(reasons) if wanted.min_accuracy is None else 0,
            f"On {len(sample):,} labelled {unit} of the site{whose} it is {estimate:.1%} accurate "
            f"(95% interval {low:.1%} to {high:.1%}).",
        )
        if absent := [name for name, value in recall.items() if value is None]:
            reasons.append(f"No label is of {listing(absent)}, whose recall is unknown.")
        more = more_labels(findings, len(sample)) if verdict == "unproven" else None
        if verdict == "unproven":
            reasons.append(_advice(more, len(sample), bool(whose) or unit != "images"))
        return cls(
            verdict,
            reasons,
            {"low": low, "estimate": estimate, "high": high, "basis": "site-labels"},
            majority_baseline=majority_baseline(sample),
            recall=recall,
            labels=len(sample),
            more_labels=more,
            **vars(wanted),
            kappa=metrics.get("kappa"),
            **{name: metrics[name] for name in ("auroc", "auprc", "classes")},
        )

    def with_audit(self, audit: PromiseAudit | None) -> "Verdict":
        """A run that breaks a guaranteed promise is not ready, however accurate it is."""
        if audit is None:
            return self
        audited = replace(self, audit=audit, reasons=[*self.reasons, str(audit)])
        if audit.promise != "broken" or not audit.is_guaranteed:
            return audited
        return replace(audited, verdict="not-ready", more_labels=None)

    def to_dict(self) -> dict[str, Any]:
        """As ``pyvil check --json`` prints it."""
        spots = [spot.to_dict() for spot in self.weak_spots]
        return asdict(replace(self, weak_spots=[])) | {"weak_spots": spots}

    def __str__(self) -> str:
        return "\n".join([f"Verdict: {self.verdict}", *(f"- {reason}" for reason in self.reasons)])


def more_labels(findings: list[Reason], labels: int) -> int | None:
    """``ready`` takes every doubt settled, and ``not-ready`` only one."""
    doubts = [finding for finding in findings if finding.verdict == "unproven"]
    against = [doubt.growth for doubt in doubts if not doubt.is_hopeful]
    more = labels * (min(against, default=max(doubt.growth for doubt in doubts)) - 1)
    return 10 * math.ceil(more / 10) if more <= _MOST_LABELS else None


def _advice(more: int | None, labels: int, has_patients: bool) -> str:
    if more is None:
        return (
            f"No practical number of labels will settle it: that would take over {_MOST_LABELS:,} "
            "more. Improve the run with `pyvil adapt`, or ask for less."
        )
    whose = ", of new patients," if has_patients else ""
    return (
        f"About {more:,} more random labels{whose} should settle it. Check them together with "
        f"these {labels:,}, and not before all are in."
    )


def _on_accuracy(sample: Prediction, least: float) -> list[Reason]:
    correct, labels = sample.correct.numpy(), sample.images["label"].to_numpy()
    estimate, (low, high) = correct.mean(), sample.accuracy_interval()
    baseline, bar = majority_baseline(sample), f"the {100 * least:.4g}% required"
    guess = "Always guessing the commonest class scores"

    def recall(rows: np.ndarray) -> tuple[float, float]:
        return share_interval(correct[rows], sample.groups[rows])

    rows = {name: labels == name for name in sample.classes if (labels == name).any()}
    found = {name: correct[r].mean() for name, r in rows.items()}
    weak = {f"'{n}' ({found[n]:.0%} found)": r for n, r in rows.items() if found[n] < _HALF}
    missed = [name for name, r in weak.items() if recall(r)[1] < _HALF]
    commonest = sample.images["label"].mode()[0]
    rarer = labels != commonest
    faults = {
        f"That is below {bar}.": high < least,
        f"{guess} more: {baseline:.0%}.": high < baseline,
        f"It misses most {sample.unit} of {listing(missed)}.": bool(missed),
    }
    findings = [Reason(reason, "not-ready") for reason, holds in faults.items() if holds]
    if low < least <= high:
        findings.append(Reason.doubt(f"The interval spans {bar}.", estimate, (low, high), least))
    if estimate <= baseline <= high:
        sentence = f"{guess} {baseline:.0%}, which it does not beat."
        findings.append(Reason.doubt(sentence, estimate, (low, high), baseline))
    if doubted := [name for name in weak if name not in missed]:
        sentence, worst = f"It may miss most {sample.unit} of {listing(doubted)}.", weak[doubted[0]]
        findings.append(Reason.doubt(sentence, correct[worst].mean(), recall(worst), _HALF))
    if low >= least and not weak and rarer.any() and recall(rarer)[0] < _HALF:
        sentence = (
            f"That rests on '{commonest}': the {rarer.sum():,} other labels do not show that it "
            "finds most of the rest."
        )
        findings.append(Reason.doubt(sentence, correct[rarer].mean(), recall(rarer), _HALF))
    above = f"That is above {bar}, and above the {baseline:.0%} of the commonest class."
    return findings or [Reason(above, "ready")]


def _on_screening(row: dict[str, Any], wanted: Requirements) -> list[Reason]:
    bars = {"sensitivity": wanted.min_sensitivity, "specificity": wanted.min_specificity}
    return [
        _on_figure(f"Its {name} for '{wanted.positive}'", row, name, least or _HALF)
        for name, least in bars.items()
    ]


def _on_figure(what: str, metrics: dict[str, Any], name: str, least: float) -> Reason:
    value, ends, is_share = metrics[name], metrics["intervals"][name], name in SHARES
    if value is None or ends is None:
        why = "no label shows it" if value is None else "all labels are of one patient"
        return Reason(f"{what} is not defined: {why}.", "unproven")
    shown, low, high = (format(x, ".1%" if is_share else ".2f") for x in (value, *ends))
    found = f"{what} is {shown} (95% interval {low} to {high})"
    bar = f"the {100 * least:.4g}% required" if is_share else f"the {least:.4g} required"
    if ends[0] >= least:
        return Reason(f"{found}, above {bar}.", "ready")
    if ends[1] < least:
        return Reason(f"{found}, below {bar}.", "not-ready")
    return Reason.doubt(f"{found}, which spans {bar}.", value, ends, least)

"""Whether to trust a run at a site, and why."""

from dataclasses import asdict, dataclass, field
from typing import Any

from pyvil.analysis.forecast import Forecast
from pyvil.analysis.guarantees import one_per_group, share_interval
from pyvil.analysis.prediction import Prediction
from pyvil.analysis.safeguards import majority_baseline
from pyvil.errors import listing


@dataclass(frozen=True)
class Verdict:
    """What :func:`pyvil.check` returns. What is unknown is ``None``."""

    #: ``ready``, ``unproven`` or ``not-ready``.
    verdict: str
    reasons: list[str]
    #: ``low``, ``estimate``, ``high``, and their ``basis``: ``sources`` or ``site-labels``.
    accuracy: dict[str, Any]
    min_accuracy: float
    #: The accuracy of always guessing the site's commonest class.
    majority_baseline: float | None = None
    recall: dict[str, float | None] | None = field(default=None, repr=False)
    #: The share of the site's images whose novelty is above 0.99.
    novel: float | None = None
    images: int = 0
    #: How many labels the accuracy rests on.
    labels: int = 0

    @classmethod
    def from_sources(cls, forecast: Forecast | None, min_accuracy: float) -> "Verdict":
        """Never ``ready``: only a site's own labels show that."""
        reasons = [
            "No labels of the site show its accuracy. Label about 100 images, drawn at random."
        ]
        accuracy = forecast.range if forecast else dict.fromkeys(["low", "estimate", "high"], None)
        falls_short = forecast is not None and forecast.range["high"] < min_accuracy
        if falls_short:
            reasons.insert(0, f"The forecast does not reach {min_accuracy:.0%}.")
        reasons.insert(0, str(forecast or "This run has no forecast from its sources."))
        verdict = "not-ready" if falls_short else "unproven"
        return cls(verdict, reasons, {**accuracy, "basis": "sources"}, min_accuracy)

    @classmethod
    def from_labels(cls, sample: Prediction, min_accuracy: float) -> "Verdict":
        """From the predictions of a random sample of the site."""
        correct, labels = sample.correct.numpy(), sample.labels.numpy()
        estimate, (low, high) = float(correct.mean()), sample.accuracy_interval()
        baseline = majority_baseline(sample)
        rows = {name: labels == index for index, name in enumerate(sample.classes)}
        recall = {name: float(correct[r].mean()) if r.any() else None for name, r in rows.items()}
        missed = [
            f"{name} ({recall[name]:.0%})"
            for name, r in rows.items()
            if r.any() and share_interval(correct[r], sample.groups[r])[1] < 0.5
        ]

        count = len(one_per_group(sample.groups))
        whose = f", from {count:,} patients or groups," if count < len(sample) else ""
        more = "labels of more patients" if whose else "more labels"
        bar, guess = (
            f"the {min_accuracy:.0%} required",
            "Always guessing the commonest class scores",
        )
        faults = {
            f"That is below {bar}.": high < min_accuracy,
            f"{guess} more: {baseline:.0%}.": high < baseline,
            f"It misses most images of {listing(missed)}.": bool(missed),
        }
        doubts = {
            f"The interval spans {bar}: {more} would settle it.": low < min_accuracy <= high,
            f"{guess} {baseline:.0%}, which it does not beat.": estimate <= baseline <= high,
        }
        against = [reason for reason, holds in (faults | doubts).items() if holds]
        verdict = "not-ready" if any(faults.values()) else "unproven" if against else "ready"
        reasons = [
            f"On {len(sample):,} labelled images of the site{whose} it is {estimate:.1%} accurate "
            f"(95% interval {low:.1%} to {high:.1%}).",
            *(against or [f"That is above {bar}, and above the {baseline:.0%} of guessing."]),
        ]
        if absent := [name for name, value in recall.items() if value is None]:
            reasons.append(f"No label is of {listing(absent)}, whose recall is unknown.")
        accuracy = {"low": low, "estimate": estimate, "high": high, "basis": "site-labels"}
        return cls(verdict, reasons, accuracy, min_accuracy, baseline, recall, labels=len(sample))

    def to_dict(self) -> dict[str, Any]:
        """As ``pyvil check --json`` prints it."""
        return asdict(self)

    def __str__(self) -> str:
        return "\n".join([f"Verdict: {self.verdict}", *(f"- {reason}" for reason in self.reasons)])

"""Whether batches of images still look like a baseline, however often that is asked.

Each batch is tested alone, and together with the 3 and the 15 before it. The tests of batch t
share a chance ``0.05 · 50 / ((t + 49)(t + 50))`` of a false alarm, which adds up to 5% for ever.
"""

import zlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy

from pyvil.errors import listing

FALSE_ALARMS = 0.05
_HORIZON, _WINDOWS = 50, (1, 4, 16)
#: Where the class mix has moved too, the images must be told from the baseline this well.
_BEYOND_A_MIX, _MIX_HAS_MOVED = 0.85, 0.01
_MOST_IMAGES = 2000
#: Fewer independent images than this could show no change, however large.
_LEAST_IMAGES = 8
SAME, MIX, IMAGES, TOO_FEW = "none", "class-mix", "images", "too-few"


@dataclass(frozen=True, eq=False)
class Seen:
    """Some images, as the run sees them."""

    embeddings: np.ndarray
    probs: np.ndarray
    #: Names each image's patient, or else its picture.
    units: np.ndarray

    @staticmethod
    def independent(parts: Sequence["Seen"]) -> "Seen":
        """The latest image of each unit, in an order that depends on the units alone."""
        joined = [np.concatenate([getattr(p, f.name) for p in parts])[::-1] for f in fields(Seen)]
        names, rows = np.unique(joined[-1], return_index=True)
        order = np.argsort([zlib.crc32(name.encode(errors="replace")) for name in names])
        return Seen(*(each[rows[order[:_MOST_IMAGES]]] for each in joined))

    @property
    def counts(self) -> np.ndarray:
        """Of each predicted class."""
        return np.bincount(self.probs.argmax(1), minlength=self.probs.shape[1])

    def __len__(self) -> int:
        return len(self.units)


@dataclass(frozen=True)
class BatchFinding:
    """What one batch shows, given those before it."""

    name: str
    images: int
    #: How many of them are independent: one of each patient, and a copy not at all.
    independent: int
    #: ``none``, ``class-mix`` or ``images``; or ``too-few``, until there are enough to tell.
    change: str
    #: The AUROC with which its images are told from the baseline's, whatever their class.
    separation: float | None
    #: The share of each predicted class.
    mix: dict[str, float]
    #: The least p-value of each kind, times the number of tests. Below ``level`` it is a change.
    p_images: float
    p_mix: float
    level: float


@dataclass(frozen=True)
class Drift:
    """What :func:`pyvil.monitor` returns."""

    batches: list[BatchFinding]
    #: The share of each predicted class in the baseline.
    baseline_mix: dict[str, float]
    #: How many independent images the baseline has.
    baseline_images: int

    @classmethod
    def of(
        cls, baseline: Seen, batches: Sequence[tuple[str, Seen]], classes: Sequence[str]
    ) -> "Drift":
        """From named batches, the earliest first."""
        baseline, seen, findings = Seen.independent([baseline]), list[Seen](), []
        for name, batch in batches:
            seen.append(batch)
            findings.append(_judge(name, baseline, seen, classes))
        return cls(findings, _shares(baseline, classes), len(baseline))

    @property
    def alarm(self) -> bool:
        """Whether any batch shows a change."""
        return any(batch.change in (MIX, IMAGES) for batch in self.batches)

    def to_frame(self) -> pd.DataFrame:
        """A row per batch."""
        return pd.json_normalize([asdict(batch) for batch in self.batches], sep="_")

    def to_dict(self) -> dict[str, Any]:
        """As ``pyvil monitor --json`` prints it."""
        return {"alarm": self.alarm, "reasons": self.reasons()} | asdict(self)

    def reasons(self) -> list[str]:
        """In words."""
        first = {batch.change: batch for batch in reversed(self.batches)}
        lines = []
        if IMAGES in first:
            lines.append(
                f"The images have changed, first in {first[IMAGES].name}. Look at them and at how "
                "they are taken. If the change is to stay, adapt the run and check it again."
            )
        if MIX in first:
            mix, before = first[MIX].mix, self.baseline_mix
            moved = sorted(mix, key=lambda name: -abs(mix[name] - before[name]))[:2]
            moves = listing([f"{n} from {before[n]:.0%} to {mix[n]:.0%}" for n in moved])
            lines.append(
                f"The mix of predicted classes has changed, first in {first[MIX].name}: {moves}. "
                "That can explain how its images differ, but see that the new mix is plausible."
            )
        if lines and self.batches[-1].change == SAME:
            lines.append("The latest batch shows no change.")
        if self.batches[-1].change == TOO_FEW:
            lines.append(
                f"The batches hold under {_LEAST_IMAGES} independent images or patients, which is "
                "too few to show any change. Later batches add to them."
            )
        return lines or ["No batch shows a change in the images or in the class mix."]

    def __str__(self) -> str:
        return "\n".join(self.reasons())


class _Tests(NamedTuple):
    p_images: float
    p_mix: float
    separation: float | None

    def change(self, level: float) -> str:
        if min(self.p_images, self.p_mix) > level:
            return SAME
        # A model that errs cannot wholly take the classes out, so a new mix leaves a trace.
        is_mix = self.p_mix <= _MIX_HAS_MOVED and (self.separation or 0) < _BEYOND_A_MIX
        return MIX if is_mix or self.p_images > level else IMAGES


def _judge(name: str, baseline: Seen, seen: list[Seen], classes: Sequence[str]) -> BatchFinding:
    step = len(seen) + _HORIZON
    level, count = FALSE_ALARMS * _HORIZON / (step * (step - 1)), 2 * len(_WINDOWS)
    sizes = sorted({min(size, len(seen)) for size in _WINDOWS})
    windows = [Seen.independent(seen[-size:]) for size in sizes]
    tests = []
    for window in windows:
        p_images, separation = _test_images(baseline, window)
        tests.append(_Tests(p_images, _test_mix(baseline, window), separation))
    changes = [each.change(level / count) for each in tests]
    otherwise = SAME if len(windows[-1]) >= _LEAST_IMAGES else TOO_FEW
    return BatchFinding(
        name,
        len(seen[-1]),
        len(windows[0]),
        next((change for change in changes if change != SAME), otherwise),
        tests[0].separation,
        _shares(seen[-1], classes),
        min(1.0, count * min(each.p_images for each in tests)),
        min(1.0, count * min(each.p_mix for each in tests)),
        level,
    )


def _test_mix(baseline: Seen, window: Seen) -> float:
    """Fisher's exact test of each predicted class, with Bonferroni's correction."""
    counts = window.counts
    null = scipy.stats.hypergeom(len(baseline) + len(window), baseline.counts + counts, len(window))
    tails = np.minimum(null.cdf(counts), null.sf(counts - 1))
    return min(1.0, float(tails.min()) * 2 * (len(counts) if len(counts) > 2 else 1))


def _test_images(baseline: Seen, window: Seen) -> tuple[float, float | None]:
    """Half of each sample shows which way the window has moved, and the other half tests that."""
    if len(window) < 2:
        return 1.0, None
    found = []
    for finding, testing in [(np.s_[::2], np.s_[1::2]), (np.s_[1::2], np.s_[::2])]:
        # What the classes' probabilities explain of the features is no change in the images.
        centre = baseline.embeddings[finding].mean(0)
        probs = baseline.probs[finding]
        means = np.linalg.solve(
            probs.T @ probs + 0.1 * np.eye(probs.shape[1]),
            probs.T @ (baseline.embeddings[finding] - centre),
        )
        old, new = (each.embeddings - centre - each.probs @ means for each in (baseline, window))
        direction = new[finding].mean(0) - old[finding].mean(0)
        axes = scipy.linalg.orth(means.T)[:, : len(direction) // 2]
        direction -= axes @ (direction @ axes)
        scores = new[testing] @ direction, old[testing] @ direction
        test = scipy.stats.mannwhitneyu(*scores, alternative="greater")
        found.append((test.pvalue, test.statistic / (len(scores[0]) * len(scores[1]))))
    p_values, areas = np.array(found).T
    return min(1.0, 2 * float(p_values.min())), float(areas.mean())


def _shares(seen: Seen, classes: Sequence[str]) -> dict[str, float]:
    return dict(zip(classes, (seen.counts / len(seen)).tolist()))

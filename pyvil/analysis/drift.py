"""Whether batches of images still look like a baseline, however often that is asked.

Each batch is tested alone, and together with the 3 and the 15 before it. The tests of batch t
share a chance ``0.05 · 5 / ((t + 4)(t + 5))`` of a false alarm, which adds up to 5% for ever.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pyvil.analysis.two_samples import (
    MOST_IMAGES,
    Seen,
    design_effect,
    mix_test,
    new_class_test,
    repeated_frames,
    shift_size,
    shift_test,
    spread_test,
)
from pyvil.errors import listing

FALSE_ALARMS = 0.05
_HORIZON, _WINDOWS = 5, (1, 4, 16)
#: The shift, the mix and the spread are tested in each window. The search for a new class, in the
#: batch alone, is the weakest test, and so gets as much of the level as all those together.
TESTS = 2 * 3 * len(_WINDOWS)
#: A shift that is told from the baseline this well is one, whatever else has changed too.
_PLAIN_SHIFT = 0.85
#: Once there is a change, a test that reaches this helps to name it.
_SUGGESTIVE = 0.01
#: Patients too faint to be seen can move a batch's mean this many times as far as chance, squared.
_SLIGHT_SHIFT = 3.0
#: From this design effect on, the user is told of clusters.
_CLUSTERED = 2.0
#: A spread within this factor of the baseline's is no change worth an alarm.
_SAME_SPREAD = 1.1
#: Fewer independent images than this could show no change, however large.
_LEAST_IMAGES = 8
#: A frozen camera repeats a frame at least so often, and in at least this share of a batch.
_LEAST_FRAMES, _FROZEN_SHARE = 8, 0.05
#: One patient has at most so many images, or three times as many as any in the baseline.
_MOST_OF_A_PATIENT = 30
#: After so many batches or images, labels should test the run again.
_AUDIT_BATCHES, _AUDIT_IMAGES = 4, 1000
SAME, TOO_FEW = "none", "too-few"
FROZEN, ONE_ID, NEW_CLASS, SPREAD, IMAGES, MIX = ALARMS = (
    "frozen",
    "one-id",
    "new-class",
    "spread",
    "images",
    "class-mix",
)


@dataclass(frozen=True)
class BatchFinding:
    """What one batch shows, given those before it."""

    name: str
    images: int
    #: How many of them are independent: one of each patient or cluster, and a copy not at all.
    independent: int
    #: ``none``, or ``too-few`` until there are enough to tell. Otherwise it is an alarm:
    #: ``frozen``, ``one-id``, ``new-class``, ``spread``, ``images`` (a shift) or ``class-mix``.
    change: str
    #: The AUROC with which its images are told from the baseline's, whatever their class.
    separation: float | None
    #: The share of each predicted class.
    mix: dict[str, float]
    #: The least p-value of each kind, times the number of tests. Below ``level`` it is a change.
    p_images: float
    p_mix: float
    level: float
    p_spread: float = 1.0
    p_new_class: float = 1.0
    #: How many times the baseline's its images' spread is.
    spread: float | None = None
    #: Whether its images, or the baseline's, come in clusters that no ``group`` names.
    is_clustered: bool = False
    #: The paths of the images of a new class, the most typical first; or of the frozen frames.
    suspects: list[str] = field(default_factory=list, repr=False)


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
        cls,
        baseline: Seen,
        batches: Sequence[tuple[str, Seen]],
        classes: Sequence[str],
        false_alarms: float = FALSE_ALARMS,
    ) -> "Drift":
        """From named batches, the earliest first."""
        watch = _Watch(baseline, classes, false_alarms)
        findings = [watch.judge(name, batch) for name, batch in batches]
        return cls(findings, _shares(watch.baseline, classes), len(watch.baseline))

    @property
    def alarm(self) -> bool:
        """Whether any batch shows a change."""
        return any(batch.change in ALARMS for batch in self.batches)

    @property
    def audit_due(self) -> bool:
        """Whether labels should test the run again: after a change, 4 batches or 1,000 images."""
        images = sum(batch.images for batch in self.batches)
        return self.alarm or len(self.batches) >= _AUDIT_BATCHES or images >= _AUDIT_IMAGES

    def to_frame(self) -> pd.DataFrame:
        """A row per batch."""
        return pd.json_normalize([asdict(batch) for batch in self.batches], sep="_")

    def to_dict(self) -> dict[str, Any]:
        """As ``pyvil monitor --json`` prints it."""
        found = {"alarm": self.alarm, "audit_due": self.audit_due, "reasons": self.reasons()}
        return found | asdict(self)

    def reasons(self) -> list[str]:
        """In words."""
        first = {batch.change: batch for batch in reversed(self.batches)}
        lines = [self._described(first[change]) for change in ALARMS if change in first]
        if lines and self.batches[-1].change == SAME:
            lines.append("The latest batch shows no change.")
        if self.batches[-1].change == TOO_FEW:
            lines.append(
                f"The batches hold under {_LEAST_IMAGES} independent images or patients, which is "
                "too few to show any change. Later batches add to them."
            )
        lines = lines or ["No batch shows a change in the images or in the class mix."]
        if any(batch.is_clustered for batch in self.batches):
            lines.append(
                "The images seem to come in clusters, such as patients, which is allowed for. A "
                "column `group` would make the tests keener."
            )
        when = f"after {_AUDIT_BATCHES} batches or {_AUDIT_IMAGES:,} images"
        return [
            *lines,
            "Images alone miss some changes, and cannot show that the answers are right. An audit "
            f"is due {'now' if self.audit_due else when}: `pyvil suggest --random`, then `check`.",
        ]

    def _described(self, batch: BatchFinding) -> str:
        moved = sorted(batch.mix, key=lambda name: -abs(batch.mix[name] - self.baseline_mix[name]))
        moves = [f"{n} from {self.baseline_mix[n]:.0%} to {batch.mix[n]:.0%}" for n in moved[:2]]
        where, count, spread = f"first in {batch.name}", len(batch.suspects), batch.spread or 1
        return {
            FROZEN: f"The camera may be dead or frozen, {where}: {count:,} images show one frame.",
            ONE_ID: f"Nearly every row has the same patient id, {where}. Look at how the column "
            "`group` is filled in.",
            NEW_CLASS: f"There may be a new class, {where}: at least {count:,} images are like "
            "each other and unlike the baseline. `--sheet` draws them, and `pyvil adapt "
            "--new-class` teaches a class.",
            SPREAD: f"The spread of the images has changed, {where}: they vary {spread:.2f} times "
            f"as much, as {'noisier' if spread > 1 else 'flatter'} images would.",
            IMAGES: f"The images have changed, {where}: their look has shifted. See how they are "
            "taken. If the change is to stay, adapt the run afresh and check it again.",
            MIX: f"The mix of predicted classes has changed, {where}: {listing(moves)}. That can "
            "explain how its images differ, but see that the new mix is plausible.",
        }[batch.change]

    def __str__(self) -> str:
        return "\n".join(self.reasons())


class _Tests(NamedTuple):
    """Of one window of batches."""

    baseline: Seen
    window: Seen
    p_images: float
    separation: float | None
    p_mix: float
    p_spread: float
    spread: float | None
    p_new_class: float
    #: Their paths.
    suspects: np.ndarray
    design_effect: float

    @classmethod
    def of(cls, baseline: Seen, batches: Sequence[Seen], scans: bool) -> "_Tests":
        window, none = Seen.independent(batches), np.arange(0)
        p_scan, rows = new_class_test(baseline, window) if scans else (1.0, none)
        suspects = rows if p_scan <= _SUGGESTIVE else none  # A class is a cluster too.
        effect = design_effect(baseline, window.select(np.delete(range(len(window)), suspects)))
        p_images, separation = shift_test(baseline, window)
        is_plain = (separation or 0) >= _PLAIN_SHIFT
        if not is_plain and shift_size(baseline, window) < _SLIGHT_SHIFT * effect:
            p_images = max(p_images, 2 * _SUGGESTIVE)
        p_spread, spread = spread_test(baseline, window)
        is_slight = 1 / _SAME_SPREAD < (spread or 1) < _SAME_SPREAD
        return cls(
            baseline=baseline,
            window=window,
            p_images=p_images,
            separation=separation,
            # The logarithm of a p-value grows with the number of independent images.
            p_mix=mix_test(baseline, window) ** (1 / effect),
            p_spread=1.0 if is_slight else p_spread ** (1 / effect),
            spread=spread,
            p_new_class=p_scan * 2 / TESTS,
            suspects=window.paths[rows],
            design_effect=effect,
        )

    def change(self, level: float) -> str:
        """Each kind leaves a trace in the other tests, so the order matters."""
        if min(self.p_images, self.p_mix, self.p_spread, self.p_new_class) > level:
            return SAME
        has_shifted, has_spread = self.p_images <= _SUGGESTIVE, self.p_spread <= _SUGGESTIVE
        if has_shifted and (self.separation or 0) >= _PLAIN_SHIFT:
            return IMAGES
        if has_spread and (self.spread or 1) < 1 / _SAME_SPREAD**3:
            return SPREAD
        if self.p_new_class * TESTS / 2 <= _SUGGESTIVE and not self._rest_has_shifted():
            return NEW_CLASS
        if self.p_spread <= level:
            return SPREAD
        if self.p_mix <= _SUGGESTIVE:
            return MIX
        return IMAGES

    def _rest_has_shifted(self) -> bool:
        rest = self.window.select(~np.isin(self.window.paths, self.suspects))
        p_value, separation = shift_test(self.baseline, rest)
        return p_value <= _SUGGESTIVE and (separation or 0) >= 0.7


class _Watch:
    """Judges batches in turn."""

    def __init__(self, baseline: Seen, classes: Sequence[str], false_alarms: float) -> None:
        self.false_alarms = false_alarms
        self.baseline, self.classes, self.count = Seen.independent([baseline]), classes, 0
        self.most_of_a_patient = max(_MOST_OF_A_PATIENT, 3 * max(Counter(baseline.units).values()))
        # With each patient's other images, which show how close two frames may rightly lie.
        self.frames = Seen.independent([replace(baseline, units=_row_names(baseline))])
        self.most_frames = 3 * len(repeated_frames(self.frames, self.frames))
        #: A batch that is changed in itself is left out, or it would mark the good days after it.
        self.earlier: list[Seen] = []

    def judge(self, name: str, batch: Seen) -> BatchFinding:
        self.count += 1
        step = self.count + _HORIZON
        level = self.false_alarms * _HORIZON / (step * (step - 1))
        tests = [own := _Tests.of(self.baseline, [batch], scans=True)]
        change, suspects = self._fault(batch)
        if change == SAME and (change := own.change(level / TESTS)) == NEW_CLASS:
            suspects = own.suspects
        if change == SAME:
            self.earlier.append(batch)
            for size in sorted({min(size, len(self.earlier)) for size in _WINDOWS} - {1}):
                tests.append(_Tests.of(self.baseline, self.earlier[-size:], scans=False))
            changes = [each.change(level / TESTS) for each in tests]
            otherwise = SAME if len(tests[-1].window) >= _LEAST_IMAGES else TOO_FEW
            change = next((each for each in changes if each != SAME), otherwise)
        p_values = {
            kind: min(1.0, TESTS * min(getattr(each, kind) for each in tests))
            for kind in ("p_images", "p_mix", "p_spread", "p_new_class")
        }
        is_clustered = change == SAME and own.design_effect >= _CLUSTERED
        return BatchFinding(
            name,
            images=len(batch),
            independent=round(len(own.window) / own.design_effect)
            if is_clustered
            else len(own.window),
            change=change,
            separation=own.separation,
            mix=_shares(batch, self.classes),
            level=level,
            spread=own.spread if change != SPREAD else min(tests, key=lambda t: t.p_spread).spread,
            is_clustered=is_clustered,
            suspects=list(suspects),
            **p_values,
        )

    def _fault(self, batch: Seen) -> tuple[str, Any]:
        """What needs no test, and the paths that show it."""
        frames = repeated_frames(self.frames, batch)
        least = _FROZEN_SHARE * min(len(batch), MOST_IMAGES)
        if len(frames) >= max(least, _LEAST_FRAMES, self.most_frames):
            return FROZEN, batch.paths[frames]
        commonest = max(Counter(batch.units).values())
        is_one_id = commonest > self.most_of_a_patient and commonest >= 0.9 * len(batch)
        return ONE_ID if is_one_id else SAME, []


def _row_names(seen: Seen) -> np.ndarray:
    return np.arange(len(seen)).astype(str).astype(object)


def _shares(seen: Seen, classes: Sequence[str]) -> dict[str, float]:
    return dict(zip(classes, (seen.counts / len(seen)).tolist()))

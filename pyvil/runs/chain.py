"""A run's story: it is its parent and one step. Its identity and its ledger are read from that."""

import json
from dataclasses import dataclass, field, replace
from typing import Any

import pandas as pd

from pyvil.errors import listing
from pyvil.runs.ledger import SOURCE_USES, Entry, Ledger
from pyvil.training.config import Config


@dataclass(frozen=True)
class Step:
    """One command's part in a run. Its three dicts are JSON, and name no file or patient."""

    #: ``train``, ``import``, ``combine``, ``refine``, ``adapt``, ``calibrate`` or ``change``.
    kind: str
    #: What was asked for, beside any ``config``.
    settings: dict[str, Any] = field(default_factory=dict)
    #: Digests of what it was given.
    given: dict[str, Any] = field(default_factory=dict)
    #: For a step that fits the network, the stages up to it.
    config: Config | None = None
    found: dict[str, Any] = field(default_factory=dict)
    used: tuple[Entry, ...] = ()

    def __post_init__(self) -> None:
        for name in ("settings", "given", "found"):  # As they will be once stored and loaded.
            object.__setattr__(self, name, json.loads(json.dumps(getattr(self, name))))

    def difference(self, earlier: "Step") -> str | None:
        """What ``earlier`` has that this has not, in words. What it did not record is no matter."""
        changed = self.config.differences(earlier.config) if self.config and earlier.config else []
        changed += [
            f"{name} {value}, not {self.settings.get(name)}"
            for name, value in earlier.settings.items()
            if value != self.settings.get(name)
        ]
        if changed:
            return f"other settings ({listing(changed, 3, '; ')})"
        if inputs := [n for n, value in earlier.given.items() if value != self.given.get(n)]:
            return "other data" if "data" in inputs else f"other {listing(inputs)}"
        return None


@dataclass(frozen=True)
class Chain:
    """Asking for the same steps again resumes that run, or leaves it alone."""

    steps: tuple[Step, ...]

    @classmethod
    def from_json(cls, steps: list[dict[str, Any]]) -> "Chain":
        configs = (step["config"] and Config.from_json(step["config"]) for step in steps)
        return cls(tuple(replace(Step(**step), config=c) for step, c in zip(steps, configs)))

    def to_json(self) -> list[dict[str, Any]]:
        """Without what each step used, which is long."""
        return [
            {name: getattr(step, name) for name in ("kind", "settings", "given", "found")}
            | {"config": step.config and step.config.to_json()}
            for step in self.steps
        ]

    @property
    def config(self) -> Config:
        """The settings of the network as it now is."""
        return next(step.config for step in reversed(self.steps) if step.config)

    @property
    def ledger(self) -> Ledger:
        """Fitting the network again, or adapting afresh, frees all the images that a site gave."""
        entries: list[Entry] = []
        for step in self.steps:
            discards = step.config or step.settings.get("afresh")
            kept = [entry for entry in entries if entry.use in SOURCE_USES or not discards]
            entries = [*kept, *step.used]
        return Ledger(tuple(entries))

    def latest(self, finding: str) -> Any:
        """As the last step that speaks of it found it, or ``None``."""
        return next((s.found[finding] for s in reversed(self.steps) if finding in s.found), None)

    def then(self, step: Step) -> "Chain":
        return Chain((*self.steps, step))

    def completed(self, found: dict[str, Any], *used: Entry) -> "Chain":
        """With what the last step has found and used."""
        *earlier, last = self.steps
        return Chain((*earlier, replace(last, found=last.found | found, used=(*last.used, *used))))

    def difference(self, earlier: "Chain") -> str | None:
        """What ``earlier`` has that this has not, in words."""
        new, old = self.steps, earlier.steps
        if not old[0].given and len(new) >= len(old):  # How it began is not on record.
            new, old = new[1 - len(old) :], old[1:]
        if [step.kind for step in new] != [step.kind for step in old]:
            return f"other steps ({earlier}, not {self})"
        if found := next(filter(None, map(Step.difference, new[::-1], old[::-1])), None):
            return found
        pairs = list(zip(self.config.stages, earlier.config.stages))[self.config.done :]
        edited = [now.name for now, then in pairs if then.code not in (None, now.code)]
        return f"other code for {edited[0]}" if edited else None

    def to_frame(self) -> pd.DataFrame:
        """A row per step."""
        rows = [
            {
                "step": step.kind,
                "settings": (step.config.asked() if step.config else {}) | step.settings,
                "given": step.given,
                "images": step.found.get("images", 0),
                "labels": step.found.get("labels", 0),
                "found": {name: value for name, value in step.found.items() if value},
            }
            for step in self.steps
        ]
        return pd.DataFrame(json.loads(json.dumps(rows)))

    def __str__(self) -> str:
        return " then ".join(step.kind for step in self.steps)

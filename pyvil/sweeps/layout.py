"""Where things lie in a sweep's folder, and which of them are pyvil's to delete."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from pyvil.files import remove
from pyvil.runs.folder import RunFolder
from pyvil.runs.run_format import MANIFEST
from pyvil.training.checkpoints import STAGE_FILES

_SUBMITIT = ("submitted.pkl", "result.pkl", "log.out", "submission.sh")


@dataclass(frozen=True)
class Layout:
    root: Path

    @property
    def manifest(self) -> Path:
        return self.root / "sweep.json"

    @property
    def stages(self) -> Path:
        return self.root / ".stages"

    @property
    def unfinished(self) -> Path:
        return self.root / ".unfinished"

    def run(self, name: str) -> Path:
        return self.root / "runs" / name

    def log(self, name: str) -> Path:
        return self.root / "logs" / f"{name}.log"

    def failure(self, name: str) -> Path:
        return self.root / "logs" / f"{name}.failed"

    def marker(self, name: str) -> Path:
        """What shows that this run, or other piece of work, is finished."""
        return self.run(name) / MANIFEST

    def is_finished(self, name: str) -> bool:
        return self.marker(name).exists()

    def is_settled(self, name: str) -> bool:
        return self.is_finished(name) or self.failure(name).exists()

    def discard(self, runs: Iterable[str]) -> None:
        for name in runs:
            RunFolder(self.run(name)).discard()
            remove(self.root, [f"logs/{name}.log", f"logs/{name}.failed"])

    def discard_stages(self) -> None:
        remove(self.root, [f".stages/{name}" for name in STAGE_FILES])

    def discard_shared(self) -> None:
        self.discard_stages()
        logs = [f"logs/submitit/[0-9]*_{name}" for name in _SUBMITIT]
        remove(self.root, [*logs, ".backbones/" + "[0-9a-f]" * 64, "logs/worker-[0-9]*.out"])

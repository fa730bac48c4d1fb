"""The life of a run folder: who may write to it, and how a result replaces what was there."""

import hashlib
import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pyvil.errors import PyvilError, listing
from pyvil.files import locked, read_json, write_bytes, write_json
from pyvil.runs.run import Run
from pyvil.runs.storage import MANIFEST, describe, read_manifest, serialize

_OPTIONAL_FILES = (
    "domain_guide_*.safetensors",
    "left_out.json",
    "left_out.safetensors",
    "report.html",
)


class RunFolder:
    """``request`` says what is being made. Until that is done, all work lies in ``.work``."""

    def __init__(self, path: Path, request: dict[str, Any], overwrite: bool) -> None:
        self.path, self.work, self.overwrite = path, path / ".work", overwrite
        self.request = json.loads(json.dumps(request))

    def is_finished(self) -> bool:
        """Whether the folder holds this very run. Raises if it holds something to be kept."""
        if self.path.exists() and not self.path.is_dir():
            raise PyvilError(f"{self.path} is a file, but a run is a folder")
        if self.overwrite:
            return False
        pending = self._pending()
        if (self.path / MANIFEST).exists():
            finished = read_manifest(self.path)["request"]
            if finished == self.request:
                return True
            if pending != self.request:
                raise self._refusal(f"a run with {_difference(finished, self.request)}")
        elif pending not in (None, self.request):
            raise self._refusal(f"an unfinished run with {_difference(pending, self.request)}")
        elif pending is None and any(self.path.glob("[!.]*")):
            raise self._refusal("other files")
        return False

    @contextmanager
    def claimed(self, wait: bool = False) -> Iterator[bool]:
        """Lock the folder; yields whether another process has finished the run meanwhile."""
        with locked(self.path, wait):
            finished = self.is_finished()
            if not finished and self._pending() != self.request:
                shutil.rmtree(self.work, ignore_errors=True)
                write_json(self.work / "request.json", self.request)
            yield finished

    def publish(self, run: Run) -> None:
        """Write everything aside first, so that a full disk leaves an earlier run whole."""
        checksums = {}
        for name, content in serialize(run):
            write_bytes(self.work / "result" / name, content)
            checksums[name] = hashlib.sha256(content).hexdigest()
        write_json(self.work / "result" / MANIFEST, describe(run, checksums))
        if (self.path / MANIFEST).exists():
            (self.path / MANIFEST).unlink()
            for stale in [file for name in _OPTIONAL_FILES for file in self.path.glob(name)]:
                stale.unlink()
        for name in [*checksums, MANIFEST]:
            (self.work / "result" / name).replace(self.path / name)
        shutil.rmtree(self.work)
        run.path = self.path

    def _pending(self) -> dict[str, Any] | None:
        path = self.work / "request.json"
        return read_json(path) if path.exists() else None

    def _refusal(self, content: str) -> PyvilError:
        return PyvilError(f"{self.path} holds {content}. Use another folder, or pass --overwrite.")


def save(run: Run, path: Path, overwrite: bool) -> Path:
    folder = RunFolder(path, run._request, overwrite)
    folder.is_finished()
    with folder.claimed():
        folder.publish(run)
    return path


def _difference(old: dict[str, Any], new: dict[str, Any]) -> str:
    before, after = old.get("config", {}), new.get("config", {})
    before, after = (
        before | {"holdout": old.get("holdout")},
        after | {"holdout": new.get("holdout")},
    )
    changed = [
        f"{n} {before[n]}, not {after[n]}" for n in before if after.get(n, before[n]) != before[n]
    ]
    if changed:
        return f"other settings ({listing(changed, 3, '; ')})"
    return "other data" if old.get("data") != new.get("data") else "another origin"

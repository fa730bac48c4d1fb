"""The life of a run folder: who may write to it, and how a result replaces what was there."""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pyvil import files
from pyvil.errors import PyvilError
from pyvil.runs.chain import Chain
from pyvil.runs.formats import upgrade_pending
from pyvil.runs.predictor import Predictor
from pyvil.runs.record import Record
from pyvil.runs.run_format import (
    MANIFEST,
    RUN_FILES,
    STAGED,
    describe,
    locate,
    read_manifest,
    serialize,
)
from pyvil.training.checkpoints import STAGE_FILES
from pyvil.training.config import Config

_PENDING = ".work/request.json"
_WORK = [*(f".work/{n}" for n in STAGE_FILES), *(f"{STAGED}/{n}" for n in RUN_FILES), _PENDING]


class RunFolder:
    """Until a run is finished, all work on it lies in ``.work``."""

    def __init__(self, path: Path, overwrite: bool = False) -> None:
        self.path, self.work, self.overwrite = path, path / ".work", overwrite
        if path.exists() and not path.is_dir():
            raise PyvilError(f"{path} is a file, but a run is a folder")

    def adopt(self, config: Config) -> Config:
        """``config``, with the defaults that the run in this folder had, if it is that run."""
        for earlier in filter(None, [None if self.overwrite else self.finished(), self.pending()]):
            if not config.differences(earlier.config):
                return config.keeping(earlier.config)
        return config

    def finished(self) -> Chain | None:
        if not files.is_manifest(locate(self.path, MANIFEST)):
            return None
        return Chain.from_json(read_manifest(self.path)["steps"])

    def pending(self) -> Chain | None:
        with suppress(OSError, KeyError, TypeError, ValueError):
            return Chain.from_json(upgrade_pending(files.read_json(self.path / _PENDING)))
        return None

    def is_finished(self, chain: Chain) -> bool:
        """Whether the folder holds this very run. Raises if it holds something to be kept."""
        pending = self.pending()
        in_the_way = [] if pending else [_PENDING] + ([] if self._holds_run() else [*RUN_FILES])
        for file in (file for name in in_the_way for file in self.path.glob(name)):
            raise PyvilError(f"{file} is in the way, and may be yours. Use another folder.")
        resumes = pending is not None and not chain.difference(pending)
        if self.overwrite:
            return False
        if finished := self.finished():
            if not (difference := chain.difference(finished)):
                return True
            if not resumes:
                raise self._refusal(f"a run with {difference}")
        elif pending is None and any(self.path.glob("[!.]*")):
            raise self._refusal("a damaged run" if self._holds_run() else "other files")
        elif pending and any(self.work.glob(STAGE_FILES[0])):
            difference = chain.difference(pending)
            if difference and not difference.startswith("other code"):  # Its checkpoints just miss.
                raise self._refusal(f"an unfinished run with {difference}")
        return False

    @contextmanager
    def claimed(self, chain: Chain, wait: bool = False) -> Iterator[bool]:
        """Lock the folder; yields whether it holds that run, as it may after a wait."""
        self.is_finished(chain)  # A refusal leaves not even a lock behind.
        with files.locked(self.path, wait):
            self._move_in()
            finished, pending = self.is_finished(chain), self.pending()
            if not finished and (pending is None or chain.difference(pending)):
                files.remove(self.path, _WORK[:-1])
                files.write_json(self.path / _PENDING, chain.to_json())
            yield finished

    def publish(self, predictor: Predictor, record: Record) -> None:
        """Write everything aside first. Until its manifest is there, an earlier run is whole."""
        staged, checksums = self.path / STAGED, {}
        for name, content in serialize(predictor, record):
            files.write_bytes(staged / name, content)
            checksums[name] = hashlib.sha256(content).hexdigest()
        files.write_json(staged / MANIFEST, describe(predictor, record, checksums))
        self._move_in()

    def discard(self) -> None:
        """Delete all that pyvil wrote here, and the folder if that was all."""
        self._remove_result()
        files.remove(self.path.parent, [f"{self.path.name}/{n}" for n in [*_WORK, files.LOCK]])
        with suppress(OSError):
            self.path.rmdir()

    def _move_in(self) -> None:
        """Put a staged run in its place. If this is cut short, the next claim finishes it."""
        if not (staged := self.path / STAGED).joinpath(MANIFEST).exists():
            return
        names = files.read_json(staged / MANIFEST)["files"]
        found = {file.name for pattern in RUN_FILES for file in self.path.glob(pattern)}
        self._remove_result(found - {*names, MANIFEST})
        for name in [*names, MANIFEST]:
            with suppress(FileNotFoundError):
                (staged / name).replace(self.path / name)
        with suppress(OSError):  # Any scraps of an earlier attempt go with the work.
            staged.rmdir()
        files.remove(self.path, _WORK)

    def _remove_result(self, names: Iterable[str] = RUN_FILES) -> None:
        report = self.path / "report.html"
        is_ours = report.is_file() and files.is_untouched_output(report)
        files.remove(self.path, [*names, report.name] if is_ours else names)

    def _holds_run(self) -> bool:
        """Even one whose manifest is lost."""
        parts = ("guide.safetensors", "head.safetensors", "backbone.safetensors")
        return files.is_manifest(locate(self.path, MANIFEST)) or all(
            (self.path / n).exists() for n in parts
        )

    def _refusal(self, content: str) -> PyvilError:
        return PyvilError(f"{self.path} holds {content}. Use another folder, or pass --overwrite.")

"""What runs inside a submitted process."""

import os
import threading
import time
import traceback
from contextlib import redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import submitit
import torch
from submitit.core.utils import UncompletedJobError

from pyvil.data.index import Data
from pyvil.data.loading import load_data
from pyvil.errors import PyvilError
from pyvil.files import write_bytes
from pyvil.runs.storage import MANIFEST, read_manifest
from pyvil.runs.training import resolve, train_resolved
from pyvil.sweeps.plan import RunSpec
from pyvil.training.config import gather_options


@dataclass(frozen=True)
class Layout:
    """Where things lie in a sweep's folder."""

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

    def is_finished(self, name: str) -> bool:
        return (self.run(name) / MANIFEST).exists()

    def is_settled(self, name: str) -> bool:
        return self.is_finished(name) or self.failure(name).exists()


@dataclass(frozen=True)
class Worker(submitit.helpers.Checkpointable):
    """Trains runs one after another. When pre-empted it is requeued, and they resume."""

    layout: Layout
    #: ``Data.origin``, or the data itself if it did not come from disk.
    data: Any
    threads: int
    #: A local worker ends with the process that launched it.
    launcher: int | None = None

    def __call__(self, runs: list[RunSpec], gpu: str | None = None) -> None:
        if gpu is not None:
            os.environ["CUDA_VISIBLE_DEVICES"] = gpu
        if self.launcher is not None:
            threading.Thread(target=_exit_with, args=(self.launcher,), daemon=True).start()
        torch.set_num_threads(self.threads)
        data = self.data if isinstance(self.data, Data) else load_data(**self.data)
        for spec in runs:
            if not self.layout.is_settled(spec.name):
                self.layout.log(spec.name).parent.mkdir(exist_ok=True)
                with (
                    self.layout.log(spec.name).open("a", buffering=1) as log,
                    redirect_stdout(log),
                    redirect_stderr(log),
                ):
                    self._train(spec, data)

    def _train(self, spec: RunSpec, data: Data) -> None:
        try:
            config = resolve(gather_options(None, spec.options), data)
            folder = self.layout.run(spec.name)
            train_resolved(data, spec.holdout, config, folder, shared_work=self.layout.stages)
            if not config.trains_backbone:
                self._share_backbone(folder)
        except UncompletedJobError:  # submitit's way of ending a job that it cannot requeue
            raise
        except Exception as error:
            traceback.print_exc()
            reason = str(error) if isinstance(error, PyvilError) else repr(error)
            write_bytes(self.layout.failure(spec.name), reason.encode(errors="replace"))

    def _share_backbone(self, folder: Path) -> None:
        """Hard links keep one copy of a frozen backbone, yet each run folder stays whole."""
        own, link = folder / "backbone.safetensors", folder / ".backbone.link"
        shared = self.layout.root / ".backbones" / read_manifest(folder)["files"][own.name]
        shared.parent.mkdir(exist_ok=True)
        with suppress(OSError):  # Without hard links, the copy stays.
            if shared.exists():
                link.hardlink_to(shared)
                link.replace(own)
            else:
                shared.hardlink_to(own)


def _exit_with(pid: int) -> None:
    with suppress(ProcessLookupError):
        while True:
            os.kill(pid, 0)
            time.sleep(0.2)
    os._exit(1)

"""What runs inside a submitted process."""

import os
import sys
import threading
import traceback
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from typing import Any

import torch

from pyvil.analysis.target import keywords_for
from pyvil.data.indexing.index import Data
from pyvil.data.loading import load_data
from pyvil.errors import PyvilError
from pyvil.files import share, write_bytes
from pyvil.fitting.partition import Partition
from pyvil.fitting.produce import produce
from pyvil.fitting.train import first_step
from pyvil.runs.folder import RunFolder
from pyvil.sweeps.layout import Layout
from pyvil.sweeps.plan import RunSpec
from pyvil.training.options import gather_options


@dataclass(frozen=True)
class Worker:
    """Trains runs one after another. When pre-empted it is requeued, and they resume."""

    layout: Layout
    #: ``Data.origin``, or the data itself if it did not come from disk.
    data: Any
    plugins: list[str]
    threads: int = 1

    def __call__(self, runs: list[RunSpec], is_local: bool = False) -> None:
        if is_local:
            threading.Thread(target=exit_with_launcher, daemon=True).start()
        torch.set_num_threads(self.threads)
        for plugin in self.plugins:
            gather_options(None, {"plugin": plugin})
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

    def checkpoint(self, *args: Any) -> Any:
        """What submitit requeues."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self, *args)

    def _train(self, spec: RunSpec, data: Data) -> None:
        try:
            if any(stage.code != stage.method.code for stage in spec.config.stages):
                raise PyvilError("the plugin was edited after the sweep began")
            data = load_data(data, **keywords_for(spec.config.settings.target))
            partition = Partition.of(data, spec.holdout, spec.config)
            folder = RunFolder(self.layout.run(spec.name), overwrite=True)
            produce(first_step(partition, spec.config), partition, None, folder, self.layout.stages)
            if not spec.config.tuning.trains:  # One copy of it, yet each run folder stays whole.
                share(folder.path / "backbone.safetensors", self.layout.root / ".backbones")
        except Exception as error:
            if type(error).__name__ == "UncompletedJobError":  # submitit, ending the job
                raise
            traceback.print_exc()
            reason = str(error) if isinstance(error, PyvilError | OSError) else repr(error)
            write_bytes(self.layout.failure(spec.name), reason.encode(errors="replace"))


def exit_with_launcher() -> None:
    os.read(sys.stdin.fileno(), 1)  # The launcher holds the other end, and writes no more.
    os._exit(1)

"""Handing runs or shards to local processes, or through submitit to a Slurm job array."""

import os
import pickle
import shutil
import subprocess
import sys
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, Protocol

import cloudpickle
import torch
from pydantic import BaseModel, ConfigDict, Field

from pyvil.data.pixel_batches import usable_cores
from pyvil.errors import PyvilError, require
from pyvil.files import write_bytes
from pyvil.progress import progress
from pyvil.settings import setting
from pyvil.signals import interrupted_by_signals
from pyvil.sweeps.layout import Layout

_LONGEST_ARRAY = 1000  # Slurm's default limit
_MOST_FAILED_POLLS = 48
#: Variables that say how to reach the cluster, or are the user's own defaults.
_SLURM_PROFILE = ("SLURM_CONF", "SLURM_CLUSTERS", "SLURM_JWT", "SBATCH_")
_RUN_STDIN = (
    "import pickle, sys; sys.path, job = pickle.load(sys.stdin.buffer); pickle.loads(job)()"
)


class Piece(Protocol):
    """A run of a sweep, or a shard of images. Those of one family go to the same process."""

    @property
    def name(self) -> str: ...

    @property
    def family(self) -> str: ...


_Task = tuple[Any, list[Piece], tuple[str, ...]]  # A process or Slurm job, its work, and any GPU.


class Resources(BaseModel):
    """Where the work runs. These may change from one call to the next."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    cluster: Literal["local", "slurm"] = setting("local", "local processes, or a Slurm job array")
    workers: int | None = setting(
        None,
        "jobs at a time; locally one per GPU, or as many as the cores allow, up to 8",
        ge=1,
        le=10**4,
    )
    cpus: int | None = setting(None, "cores per job: 1, or 4 beside a GPU", ge=1, le=1024)
    gpus: int = setting(0, "GPUs per Slurm job", ge=0, le=1)
    partition: str | None = setting(None, "the Slurm partition")
    time: int = setting(240, "minutes per Slurm job; one that runs out is requeued, thrice", ge=3)
    memory: float | None = setting(None, "GB per Slurm job", gt=0)
    #: Further ``sbatch`` options, such as ``{"account": "lab"}``.
    sbatch: dict[str, Any] = Field({})

    def check(self) -> None:
        if self.cluster == "slurm":
            require("slurm", "Slurm", "submitit")
        if self.cluster == "slurm" and not shutil.which("sbatch"):
            raise PyvilError("there is no sbatch here. Run on a Slurm login node, or locally.")


@interrupted_by_signals()
def execute(
    runs: Sequence[Piece], worker: Any, resources: Resources, use_gpus: bool, title: str = "Sweep"
) -> None:
    """Returns once each run has finished or failed.

    :param worker: a dataclass with a ``layout`` and ``threads``, which is called with some runs.
    """
    families: dict[str, list[Piece]] = {}
    for spec in runs:
        families.setdefault(spec.family, []).append(spec)
    layout, is_local = worker.layout, resources.cluster == "local"
    cluster = _Local(worker, resources, use_gpus) if is_local else _Slurm(worker, resources)
    tasks: list[_Task] = []
    try:
        tasks += cluster.submit(list(families.values()))
        with progress(title, len(runs)) as advance:
            waiting = [spec.name for spec in runs]
            while tasks:
                time.sleep(cluster.poll_seconds)
                for task in cluster.ended(tasks):
                    tasks.remove(task)
                    log = cluster.release(task[0])
                    if remaining := _blame_first_unsettled(task[1], log, layout):
                        tasks.append(cluster.resubmit(remaining, task[2]))
                before, waiting = waiting, [name for name in waiting if not layout.is_settled(name)]
                advance(len(before) - len(waiting))
    finally:
        for job, *_ in tasks:
            cluster.release(job, cancel=True)


def _blame_first_unsettled(runs: list[Piece], log: Path, layout: Layout) -> list[Piece]:
    """If a process died, the run that it was on has failed; returns those that it never reached."""
    unsettled = [spec for spec in runs if not layout.is_settled(spec.name)]
    if unsettled:
        reason = f"its process was killed or crashed; see also {log}"
        write_bytes(layout.failure(unsettled[0].name), reason.encode())
    return unsettled[1:]


class _Local:
    poll_seconds = 0.3

    def __init__(self, worker: Any, resources: Resources, use_gpus: bool) -> None:
        count = torch.cuda.device_count() if use_gpus else 0
        visible = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(count)))
        self.gpus = visible.split(",")[:count]
        threads = resources.cpus or (4 if count else 1)
        self.workers = resources.workers or count or max(1, min(8, usable_cores() // threads))
        self.worker = replace(worker, threads=threads)
        self.logs: dict[subprocess.Popen, Path] = {}

    def submit(self, families: list[list[Piece]]) -> Iterable[_Task]:
        for index in range(min(self.workers, len(families))):
            runs = [spec for family in families[index :: self.workers] for spec in family]
            yield self.resubmit(runs, (self.gpus[index % len(self.gpus)],) if self.gpus else ())

    def resubmit(self, runs: list[Piece], gpu: tuple[str, ...]) -> _Task:
        log = self.worker.layout.root / "logs" / f"worker-{len(self.logs)}.out"
        log.parent.mkdir(exist_ok=True)
        with log.open("ab") as output:
            process: Any = subprocess.Popen(
                [sys.executable, "-P", "-c", _RUN_STDIN],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                env=os.environ | ({"CUDA_VISIBLE_DEVICES": gpu[0]} if gpu else {}),
                start_new_session=True,  # Ctrl-C is for the launcher, which then ends it.
            )
        pickle.dump((sys.path, cloudpickle.dumps(partial(self.worker, runs, True))), process.stdin)
        process.stdin.flush()
        self.logs[process] = log
        return process, runs, gpu

    def ended(self, tasks: list[_Task]) -> list[_Task]:
        return [task for task in tasks if task[0].poll() is not None]

    def release(self, process: Any, cancel: bool = False) -> Path:
        process.kill()
        process.communicate()
        return self.logs[process]


class _Slurm:
    poll_seconds = 5.0
    #: NFS may take a minute to show this machine a file that a job wrote as it ended.
    grace_seconds = 90.0

    def __init__(self, worker: Any, resources: Resources) -> None:
        import submitit

        self.left_at: dict[str, float] = {}
        self.failed_polls = 0
        clusters = resources.sbatch.get("clusters") or os.environ.get("SBATCH_CLUSTERS")
        self.where = [f"--clusters={clusters}"] if clusters else []
        r, self.refusal = resources, submitit.core.utils.FailedJobError
        self.worker = replace(worker, threads=r.cpus or (4 if r.gpus else 1))
        self.executor = submitit.SlurmExecutor(worker.layout.root / "logs" / "submitit")
        parameters = {
            "job_name": "pyvil",
            "partition": r.partition,
            "time": r.time,
            "cpus_per_task": self.worker.threads,
            "gpus_per_node": r.gpus,
            "mem": r.memory and f"{round(r.memory * 1024)}M",
            "array_parallelism": r.workers,
            "stderr_to_stdout": True,
            "additional_parameters": {"requeue": True} | r.sbatch,
        }
        self.executor.update_parameters(**{name: v for name, v in parameters.items() if v})

    def submit(self, families: list[list[Piece]]) -> Iterable[_Task]:
        from submitit.helpers import clean_env

        profile = {n: v for n, v in os.environ.items() if n.startswith(_SLURM_PROFILE)}
        for start in range(0, len(families), _LONGEST_ARRAY):
            chunk = families[start : start + _LONGEST_ARRAY]
            try:
                # Inside an allocation, the launcher's own SLURM_ variables would bind the jobs.
                with clean_env():
                    os.environ.update(profile)
                    jobs = self.executor.map_array(self.worker, chunk)
            except self.refusal as error:
                raise PyvilError(f"Slurm refused the jobs: {error}") from error
            yield from ((job, runs, ()) for job, runs in zip(jobs, chunk))

    def resubmit(self, runs: list[Piece], gpu: tuple[str, ...]) -> _Task:
        return next(iter(self.submit([runs])))

    def ended(self, tasks: list[_Task]) -> list[_Task]:
        # submitit asks sacct, which clusters without an accounting database lack.
        command = [
            "squeue",
            "--noheader",
            "--array",
            "--all",
            f"--user={os.getuid()}",
            "--format=%i",
            *self.where,
        ]
        # A profile's SQUEUE_PARTITION or SQUEUE_STATES would hide jobs.
        unfiltered = {n: v for n, v in os.environ.items() if not n.startswith("SQUEUE_")}
        queue = subprocess.run(command, capture_output=True, text=True, check=False, env=unfiltered)
        self.failed_polls = self.failed_polls + 1 if queue.returncode else 0
        if self.failed_polls >= _MOST_FAILED_POLLS:
            raise PyvilError(
                f"squeue keeps failing: {queue.stderr.strip()}. The same command resumes the work."
            )
        if queue.returncode:  # A busy controller says nothing about the jobs.
            return []
        now, queued = time.monotonic(), set(queue.stdout.split())
        gone = {job.job_id for job, *_ in tasks} - queued
        self.left_at = {job: self.left_at.get(job, now) for job in gone}
        return [
            (job, runs, gpu)
            for job, runs, gpu in tasks
            if job.job_id in gone
            and (
                now - self.left_at[job.job_id] >= self.grace_seconds
                or all(self.worker.layout.is_settled(spec.name) for spec in runs)
            )
        ]

    def release(self, job: Any, cancel: bool = False) -> Path:
        if cancel:  # Quietly, since the job may just have ended, and safe from a second Ctrl-C.
            command = ["scancel", *self.where, job.job_id]
            subprocess.run(command, capture_output=True, check=False, start_new_session=True)
        return job.paths.stdout

"""Reading Slurm's queue, against a stand-in for squeue."""

import os
from types import SimpleNamespace

import pytest
from helpers import TINY, flags

from pyvil.cli import main
from pyvil.sweeps.executors import Resources, _Slurm
from pyvil.sweeps.layout import Layout
from pyvil.sweeps.worker import Worker

# Like an old one, it has no --me; and the job lies in a hidden partition.
SQUEUE = """#!/bin/sh
case "$*" in *--me*) exit 1;; *--all*) [ -n "$SQUEUE_PARTITION" ] || echo 7_0;; esac
"""


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    pytest.importorskip("submitit")
    for name in ("squeue", "srun"):
        (tmp_path / name).write_text(SQUEUE)
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("SQUEUE_PARTITION", "another")
    return _Slurm(Worker(Layout(tmp_path), None, []), Resources(cluster="slurm"))


def task(job):
    return SimpleNamespace(job_id=job), [SimpleNamespace(name=job)], ()


def test_a_job_in_a_hidden_partition_is_not_taken_for_dead(cluster):
    cluster.grace_seconds = 0
    assert cluster.ended([task("7_0"), task("7_1")]) == [task("7_1")]


def test_a_result_that_appears_late_is_waited_for(cluster):
    assert cluster.ended([task("7_1")]) == []
    (folder := cluster.worker.layout.run("7_1")).mkdir(parents=True)
    (folder / "run.json").touch()
    assert cluster.ended([task("7_1")]) == [task("7_1")]


@pytest.mark.usefixtures("cluster")
def test_an_interrupt_cancels_the_jobs_and_says_one_line(tree, tmp_path, monkeypatch, capfd):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    scripts = {
        "sbatch": "echo Submitted batch job 7",
        "scancel": f'echo "$@" >> {tmp_path}/cancelled; echo "scancel: error: gone" >&2; exit 1',
    }
    for name, script in scripts.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setattr(_Slurm, "poll_seconds", 0)
    monkeypatch.setattr(_Slurm, "ended", interrupt)
    options = flags(methods="erm", seeds=1, cluster="slurm", out=tmp_path / "sweep", **TINY)
    assert main(["sweep", str(tree), "--quiet", *options]) == 130
    assert (tmp_path / "cancelled").read_text().split() == ["7_0", "7_1", "7_2", "7_3"]
    assert len(capfd.readouterr().err.strip().splitlines()) == 1

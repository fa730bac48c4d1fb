"""Reading Slurm's queue, against a stand-in for squeue."""

import os
from types import SimpleNamespace

import pytest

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

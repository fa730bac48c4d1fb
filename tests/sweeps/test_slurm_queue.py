"""Reading Slurm's queue, against a stand-in for squeue."""

import functools
import os
import signal
from types import SimpleNamespace

import pytest
from helpers import TINY, flags

from pyvil import PyvilError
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
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_cancels_the_jobs_and_says_one_line(
    tree, tmp_path, monkeypatch, capfd, request, number
):
    def interrupt(*arguments):
        signal.raise_signal(number)

    # These tests may have been started with signals ignored, as a background job is.
    usual = signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL
    request.addfinalizer(functools.partial(signal.signal, number, signal.signal(number, usual)))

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


def test_jobs_inherit_no_allocation_and_are_sought_on_their_own_cluster(
    cluster, tmp_path, monkeypatch
):
    scripts = {
        "sbatch": f"env > {tmp_path}/inherited; echo Submitted batch job 7 on cluster gpu",
        "squeue": 'case "$*" in *--clusters=gpu*) echo 7;; esac',
    }
    for name, script in scripts.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "4000")
    remote = _Slurm(cluster.worker, Resources(cluster="slurm", sbatch={"clusters": "gpu"}))
    remote.grace_seconds = 0
    assert remote.ended(list(remote.submit([[SimpleNamespace(name="run")]]))) == []
    assert "SLURM_MEM_PER_CPU" not in (tmp_path / "inherited").read_text()


def test_a_queue_that_keeps_failing_is_reported(cluster, tmp_path):
    (tmp_path / "squeue").write_text("#!/bin/sh\necho 'Invalid user' >&2; exit 1\n")
    assert cluster.ended([task("7_0")]) == []
    with pytest.raises(PyvilError, match="Invalid user"):
        [cluster.ended([task("7_0")]) for _ in range(50)]

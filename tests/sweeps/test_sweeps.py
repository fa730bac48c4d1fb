import io
import json
import os
import shutil
import signal
import subprocess
import threading
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
from helpers import (
    ROOT,
    TINY,
    assert_same_weights,
    feature_data,
    flags,
    start,
    train_in_this_process,
    wait_for,
)

import pyvil

OPTIONS = TINY | {
    "steps": 8,
    "refine_steps": 2,
    "methods": "erm,erm+ptg,erm+ptg-lite",
    "seeds": 2,
    "holdouts": ["art", "sketch"],
}


@pytest.fixture(scope="module")
def finished(tree, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        train_in_this_process(patch)
        return pyvil.sweep(tree, tmp_path_factory.mktemp("sweep"), **OPTIONS, workers=1)


def planned(**options):
    return pyvil.sweep(feature_data(), "nowhere", dry_run=True, **options)


def stamps(folder):
    return {file: file.stat().st_mtime_ns for file in folder.glob("runs/*/run.json")}


def test_a_dry_run_counts_jobs_and_writes_nothing(tree, tmp_path, cli):
    result = cli(
        "sweep",
        tree,
        "--out",
        tmp_path / "s",
        *flags(methods="erm,vil", seeds=3, trials=2),
        "--dry-run",
    )
    assert result.out.startswith("48 jobs")
    assert not (tmp_path / "s").exists()
    # Holding out a and validating on b is the run that holds out b and validates on a.
    assert len(planned(methods=["vil"], seeds=1, selection="leave-one-domain-out").runs) == 4 + 6


def test_a_trial_is_the_same_for_every_seed_domain_and_chain_and_can_be_overridden():
    search, grid = (
        {"dropout": {"choice": [0.25]}, "lr": {"log_uniform": [0.1, 0.2]}},
        {"alpha": [0.1, 0.2]},
    )
    jobs = planned(methods="erm,ptg", trials=3, search=search, grid=grid, weight_decay=0.5).jobs
    drawn = {(job.swept["lr"], job.swept["dropout"]) for job in jobs}
    assert len(drawn) == 3
    assert sum(0.1 <= lr <= 0.2 and dropout == 0.25 for lr, dropout in drawn) == 2
    assert {job.swept.get("alpha") for job in jobs} == {None, 0.1, 0.2}
    assert len(jobs) == (3 + 6) * 4 * 3
    assert not any("weight_decay" in job.swept for job in jobs)


def test_a_sweeps_run_is_the_run_that_train_makes(finished, tree):
    job = next(job for job in finished.jobs if (job.variant, job.seed) == ("erm+ptg", 1))
    alone = pyvil.train(tree, "erm+ptg", job.holdout, **TINY | {"steps": 8}, refine_steps=2, seed=1)
    assert_same_weights(pyvil.load(finished.runs[job.run]), alone)
    scores = finished.scores().set_index("run")
    wanted = alone.predictions[job.holdout[0]].metrics()["nll"]
    assert scores.loc[job.run, "nll"] == pytest.approx(wanted)


def test_tables_and_flags(finished, tmp_path, cli):
    table = pd.read_csv(io.StringIO(cli("table", finished.path, "--format", "csv").out)).set_index(
        ["metric", "method", "column"]
    )
    expected = finished.scores().query("variant == 'erm' and domain == 'art'")["nll"]
    cell = table.loc["nll", "erm", "art"][["mean", "se", "n"]].tolist()
    assert cell == pytest.approx([expected.mean(), expected.sem(), 2], rel=1e-4)
    assert "oracle" in cli("table", finished.path, "--selection", "oracle").out

    first, second, *_ = sorted(shutil.copytree(finished.path, tmp_path / "copy").glob("runs/*"))
    shutil.rmtree(first)
    manifest = json.loads((second / "run.json").read_text())
    manifest["data"]["fingerprints"]["art"] = "other"
    (second / "run.json").write_text(json.dumps(manifest))
    printed = cli("table", tmp_path / "copy").out
    assert "1 of 12 runs are missing" in printed
    assert "1 of 12 runs were made from other data" in printed
    assert "(n=1)" in printed


@pytest.mark.parametrize(("seeds", "says"), [(2, "may be noise"), (5, "beyond the noise")])
def test_the_report_wants_more_than_two_standard_errors_of_few_seeds(
    finished, tmp_path, monkeypatch, seeds, says
):
    summary = finished.summary()
    means = summary.statistics["method"].map({"erm": 0.74}).fillna(0.7)
    invented = replace(summary, statistics=summary.statistics.assign(mean=means, se=0.01, n=seeds))
    monkeypatch.setattr(pyvil.Sweep, "summary", lambda _: invented)
    assert says in pyvil.report(finished, tmp_path / "report.html").read_text()


def test_other_settings_or_data_on_a_used_folder_are_refused(finished, tree, own_tree):
    (own_tree / "art" / "bars" / "0.png").unlink()
    for data, options, message in [
        (tree, {"lr": 0.5}, "other settings"),
        (own_tree, {}, "other data"),
    ]:
        with pytest.raises(pyvil.PyvilError, match=message):
            pyvil.sweep(data, finished.path, **OPTIONS | options)


def test_new_weights_in_a_local_backbone_folder_make_other_runs(tree, tmp_path):
    (tmp_path / "config.json").write_text("{}")

    def runs(weights):
        (tmp_path / "model.safetensors").write_bytes(weights)
        return pyvil.sweep(tree, "nowhere", methods="erm", backbone=tmp_path, dry_run=True).runs

    assert runs(b"old") == runs(b"old")
    assert not runs(b"old").keys() & runs(b"new").keys()


def test_a_killed_sweep_finishes_on_the_next_call_without_repeating_work(finished, tree, tmp_path):
    settings = {name: value for name, value in OPTIONS.items() if name != "holdouts"}
    process = start(
        "sweep",
        tree,
        "--out",
        tmp_path,
        *flags(**settings, workers=1),
        "--overwrite",
        "--holdout",
        "art",
        "--holdout",
        "sketch",
    )
    wait_for(lambda: len(stamps(tmp_path)) >= 4)
    workers = subprocess.check_output(["pgrep", "-P", str(process.pid)], text=True).split()
    process.send_signal(signal.SIGKILL)
    process.wait()
    wait_for(lambda: not any(Path(f"/proc/{pid}/cwd").exists() for pid in workers))
    before = stamps(tmp_path)
    resumed = pyvil.sweep(tree, tmp_path, **OPTIONS, workers=2, overwrite=True)
    assert len(before) < 12
    assert before.items() < stamps(tmp_path).items()
    assert resumed.table("csv") == finished.table("csv")


PLUGIN = """
import os, pathlib
from pyvil.methods import Method

class Counted(Method, name="test-counted"):
    def step(self, batch, progress):
        with pathlib.Path(__file__).with_name("steps").open("a") as file:
            file.write(".")
        return super().step(batch, progress)

class Raising(Method, name="test-raising"):
    def step(self, batch, progress):
        raise RuntimeError("a bug")

class Crashing(Method, name="test-crashing"):
    def step(self, batch, progress):
        os._exit(9)
"""


def needs_slurm():
    if "SLURM_CONF" not in os.environ or not shutil.which("sbatch"):
        pytest.skip("no test cluster: SLURM_CONF names none")


@pytest.mark.parametrize("cluster", ["local", "slurm"])
def test_chains_share_their_first_stage_and_failures_stop_nothing_else(
    tmp_path, cluster, monkeypatch
):
    cluster == "local" or needs_slurm()
    monkeypatch.setattr("pyvil.sweeps.executors._Slurm.grace_seconds", 1)
    (tmp_path / "mine.py").write_text(PLUGIN)
    methods = [
        "test-raising",
        "test-crashing",
        "test-counted",
        "test-counted+ptg",
        "test-counted+ptg-lite",
    ]
    with pytest.warns(pyvil.PyvilWarning, match="2 of 5 runs failed"):
        sweep = pyvil.sweep(
            feature_data(),
            tmp_path / "s",
            plugin=tmp_path / "mine.py",
            methods=methods,
            seeds=1,
            holdouts=["a"],
            steps=9,
            refine_steps=1,
            bayesian_steps=0,
            temperature="none",
            workers=1,
            cluster=cluster,
        )
    raised, crashed = sweep.failures
    assert "a bug" in (sweep.path / "logs" / f"{raised}.log").read_text()
    assert "crashed" in sweep.failures[crashed]
    assert len(sweep.scores()) == 3
    assert (tmp_path / "steps").read_text() == "." * 9


def test_slurm_gives_the_local_table_even_after_a_pre_emption(finished, tree, tmp_path):
    needs_slurm()

    def pre_empt():
        wait_for(lambda: any(tmp_path.glob("logs/erm-art-seed0-*.log")))
        job = min(tmp_path.glob("logs/submitit/*_0_log.out")).name.removesuffix("_0_log.out")
        # The job requeues itself at once, and scancel would retry it for minutes.
        subprocess.run(["timeout", "4", "scancel", "--signal=USR2", job])
        # Slurm holds a requeued job back for two minutes unless told otherwise.
        state = ["squeue", "--noheader", "--format=%r", "--job", job]
        while not ended.wait(1):
            if "BeginTime" in subprocess.run(state, capture_output=True, text=True).stdout:
                subprocess.run(["scontrol", "update", f"JobId={job}", "StartTime=now"])

    ended, thread = threading.Event(), threading.Thread(target=pre_empt, daemon=True)
    thread.start()
    sweep = pyvil.sweep(
        tree, tmp_path, **OPTIONS, cluster="slurm", partition="debug", time=30, memory=2
    )
    ended.set()
    assert sweep.table("csv") == finished.table("csv")
    assert any("Requeued" in log.read_text() for log in tmp_path.glob("logs/submitit/*.out"))
    assert "--array=0-3" in next(tmp_path.glob("logs/submitit/*submission.sh")).read_text()


def test_the_example_plugin_sweeps_with_leave_one_out_selection_and_gets_a_report(
    tmp_path, inline_workers
):
    sweep = pyvil.sweep(
        feature_data(),
        tmp_path,
        plugin=ROOT / "experiments/scripts/mine.py",
        methods="centres",
        seeds=1,
        trials=2,
        holdouts=["a"],
        selection="leave-one-domain-out",
        steps=20,
        temperature="none",
        workers=1,
    )
    assert pyvil.load(next(iter(sweep.runs.values()))).history["centre_distance"].min() > 0
    assert sweep.table(by="alpha").count("centres, alpha=") == 6
    page = pyvil.report(tmp_path).read_text()
    assert "leave-one-domain-out" in page
    assert 'alt="alpha"' in page

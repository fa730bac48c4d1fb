"""A run survives being killed, interrupted or starved of disk at any moment."""

import errno
import random
import signal
import time

import pytest
from helpers import TINY, assert_same_weights, flags, start, wait_for

import pyvil
from pyvil import files

# Feature extraction, three stages, and three more chains for the temperature.
CHAIN = TINY | {"steps": 20, "refine_steps": 10, "average_from": 0.5, "checkpoint_seconds": 0}
KINDS = [
    CHAIN | {"finetune": "none", "image_size": 96, "temperature": "domains"},
    CHAIN | {"augment": "standard", "steps": 100},
]


def pytest_generate_tests(metafunc):
    if "moment" in metafunc.fixturenames:
        metafunc.parametrize("moment", range(metafunc.config.getoption("--kills")))


def test_killed_training_resumes_to_the_weights_of_an_unbroken_run(
    tree, tmp_path, empty_cache, moment
):
    settings, out = KINDS[moment % 2], tmp_path / "run"
    began = time.monotonic()
    unbroken = pyvil.train(tree, "vil+ptg", "sketch", out=tmp_path / "unbroken", **settings)
    duration = time.monotonic() - began
    pyvil.clear_cache()

    process = start(
        "train", tree, "--out", out, *flags(method="vil+ptg", holdout="sketch", **settings)
    )
    wait_for((out / ".work").exists)
    time.sleep(random.Random(moment).uniform(0, 0.7 * duration))
    process.send_signal(signal.SIGKILL)
    process.wait()
    resumed = pyvil.train(tree, "vil+ptg", "sketch", out=out, **settings)
    assert_same_weights(resumed, unbroken)
    assert resumed.calibration == unbroken.calibration


@pytest.mark.parametrize("chain", ["selfreg+ptg", "fish+ptg-lite"])
@pytest.mark.parametrize(
    "failure", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")]
)
def test_training_that_breaks_off_at_any_write_resumes_without_repeating_steps(
    tree, tmp_path, monkeypatch, chain, failure
):
    settings = CHAIN | {"steps": 6, "refine_steps": 3, "dropout": 0.2}
    unbroken = pyvil.train(tree, chain, **settings)
    real_fsync, writes = files.os.fsync, []

    def break_every_third_checkpoint(descriptor):
        if not (tmp_path / ".work" / ".staged").exists():
            writes.append(descriptor)
            if len(writes) % 3 == 0:
                raise failure
        real_fsync(descriptor)

    monkeypatch.setattr(files.os, "fsync", break_every_third_checkpoint)
    monkeypatch.setattr("pyvil.training.checkpoints.Checkpoint.is_due", True)
    # Two checkpoints an attempt: starting afresh each time would never end.
    for attempt in range(12):  # noqa: B007
        try:
            resumed = pyvil.train(tree, chain, out=tmp_path, **settings)
            break
        except type(failure):
            assert not list(tmp_path.rglob("*.partial"))
    assert 3 < attempt < 11
    assert_same_weights(resumed, unbroken)
    assert resumed.history.equals(unbroken.history)


def test_feature_extraction_resumes_after_a_torn_write(tree, empty_cache):
    settings = TINY | {"finetune": "none", "steps": 3}
    unbroken = pyvil.train(tree, "erm", **settings)
    (store,) = (empty_cache / "features").iterdir()
    for name, size in [("keys", 36 * 50 + 7), ("rows", 512 * 60 + 3)]:
        (store / name).write_bytes((store / name).read_bytes()[:size])
    assert_same_weights(pyvil.train(tree, "erm", **settings), unbroken)
    assert (store / "rows").stat().st_size == 512 * 120


def test_a_second_process_is_refused_and_ctrl_c_leaves_a_run_to_resume(own_tree, tmp_path, cli):
    command = [
        "train",
        own_tree,
        "--out",
        tmp_path / "run",
        *flags(**TINY | {"steps": 10**6}, checkpoint_seconds=0),
    ]
    process = start(*command)
    try:
        wait_for(lambda: any((tmp_path / "run").glob(".work/*/checkpoint.safetensors")))
        refused = cli(*command)
    finally:
        process.send_signal(signal.SIGINT)
    assert refused.status == 2
    assert "in use by another pyvil process" in refused.err
    try:
        assert process.wait(60) == 130
    finally:
        process.kill()
    assert "unfinished run" in cli("evaluate", tmp_path / "run").err
    (own_tree / "art" / "bars" / "0.png").unlink()
    assert "an unfinished run with other data" in cli(*command).err


def test_two_processes_fill_one_cache_and_both_are_right(tree, tmp_path, empty_cache):
    settings = TINY | {"finetune": "none", "image_size": 128, "steps": 3}
    processes = [
        start("train", tree, "--out", tmp_path / name, *flags(**settings)) for name in "ab"
    ]
    assert [process.wait() for process in processes] == [0, 0]
    pyvil.clear_cache()
    alone = pyvil.train(tree, **settings)
    for name in "ab":
        assert_same_weights(pyvil.load(tmp_path / name), alone)

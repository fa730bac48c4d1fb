"""`extract`, and a cache that several processes fill at once."""

import hashlib
import multiprocessing
import os
from functools import partial

import numpy as np
import pytest
import torch
from helpers import flags, wait_for

import pyvil
from pyvil.data.cache import RowStore, cache_sizes
from pyvil.models.backbones.backbone import SmallCNN
from pyvil.training.single_threads import map_on_single_threads

pytestmark = pytest.mark.filterwarnings("ignore::pyvil.PyvilWarning")
SMALL = {"backbone": "small-cnn", "image_size": 16}
needs_slurm = pytest.mark.skipif("SLURM_CONF" not in os.environ, reason="there is no test Slurm")


@pytest.fixture
def passes(monkeypatch):
    """How many images each pass of the backbone took, other than a probe."""
    forward, sizes = SmallCNN.forward, []

    def counted(self, pixels):
        sizes.extend([len(pixels)] * (len(pixels) > 1))
        return forward(self, pixels)

    monkeypatch.setattr(SmallCNN, "forward", counted)
    return sizes


@pytest.mark.parametrize("cluster", ["local", pytest.param("slurm", marks=needs_slurm)])
def test_after_extracting_training_passes_no_image(
    tree, cli, tmp_path, monkeypatch, passes, cluster
):
    monkeypatch.setenv("PYVIL_CACHE", str(tmp_path / "shards"))
    result = cli("extract", tree, *flags(cluster=cluster, workers=2, **SMALL, views=1))
    assert result.status == 0, result.err
    train = partial(pyvil.train, tree, "discriminant", "sketch", **SMALL)
    sharded = train()
    assert passes == []
    monkeypatch.setenv("PYVIL_CACHE", str(tmp_path / "alone"))
    assert train().predictor.learner.digest() == sharded.predictor.learner.digest() and passes


def test_predict_uses_cached_features_and_adds_none(own_tree, empty_cache, passes):
    data = pyvil.load_data(own_tree)
    run = pyvil.train(data[["art", "photo"]], "discriminant", **SMALL)
    passes.clear()
    before, found = cache_sizes(), run.predict([own_tree / "art", own_tree / "print"])
    assert passes == [30] and cache_sizes() == before
    expected = run.predict([example.content() for example in data[["art", "print"]].examples])
    torch.testing.assert_close(found.probs, expected.probs, atol=1e-5, rtol=0)


def keys(numbers):
    return [hashlib.md5(b"%d" % number).hexdigest() for number in numbers]


def fill(numbers, gate=None):
    """Rows that hold their own number. Also returns the numbers that had to be computed."""
    computed = []

    def compute(positions):
        if gate:
            (gate / "reached").touch()
            wait_for((gate / "open").exists)
        computed.extend(numbers[p] for p in positions)
        yield np.float32([[numbers[p]] for p in positions])

    store = RowStore("features", "test", (1,), np.float32)
    return store.read(store.fill(keys(numbers), compute))[:, 0].tolist(), computed


@pytest.mark.parametrize("fate", ["finishes", "is killed"])
def test_a_process_waits_only_for_the_rows_that_another_is_computing(empty_cache, tmp_path, fate):
    other = multiprocessing.get_context("fork").Process(target=fill, args=(range(10), tmp_path))
    other.start()
    try:
        wait_for((tmp_path / "reached").exists)
        assert fill(range(10, 20)) == (list(range(10, 20)),) * 2
        with pytest.raises(pyvil.PyvilError, match="in use"):
            pyvil.clear_cache()
        (tmp_path / "open").touch() if fate == "finishes" else other.kill()
        rows, computed = fill(range(25))
    finally:
        other.kill()
        other.join()
    assert rows == list(range(25))
    assert sorted(computed) == [*range(10 * (fate == "is killed")), *range(20, 25)]


def test_each_batch_gets_one_thread_and_torch_keeps_its_setting():
    torch.set_num_threads(3)
    try:
        found = list(map_on_single_threads(lambda n: (n, torch.get_num_threads()), range(9)))
        assert found == [(n, 1) for n in range(9)] and torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(1)


def test_unreadable_images_and_idle_settings_are_named(own_tree, cli, empty_cache):
    assert "must be none" in cli("extract", own_tree, "--finetune", "all").err
    (own_tree / "art" / "bars" / "0.png").write_text("broken")
    result = cli("extract", own_tree, *flags(workers=1, **SMALL))
    assert result.status == 2 and "0.png: unreadable" in result.err


def test_the_log_of_a_worker_that_died_is_kept(tree, empty_cache, monkeypatch):
    monkeypatch.setattr(
        "pyvil.sweeps.executors._RUN_STDIN",
        "import sys; sys.stdin.buffer.read(1); sys.exit('last words')",
    )
    with pytest.raises(pyvil.PyvilError, match="see also") as failure:
        pyvil.extract(tree, backbone="small-cnn", image_size=16, workers=1)
    with open(str(failure.value).rpartition("see also ")[2]) as log:  # noqa: PTH123
        assert "last words" in log.read()

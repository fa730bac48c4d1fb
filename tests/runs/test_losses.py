"""pyvil deletes only what it wrote, no output lands on an input, and damage is noticed."""

import errno
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import TINY, assert_same_weights, feature_data, flags, snapshot

import pyvil
from pyvil import files

QUICK = {"steps": 4, "feature_dim": 4, "validations": 1, "temperature": "none"}
SWEEP = QUICK | {"methods": "erm", "seeds": 1, "holdouts": ["a"], "workers": 1}
pytestmark = pytest.mark.filterwarnings("ignore:.*chance")


def plant(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("mine")
    return snapshot(root)


def test_clearing_the_cache_keeps_the_users_files(tree, empty_cache):
    mine = plant(empty_cache, "features/2024/x.npy", "features/2024/rows", "pixels/notes.txt")
    pyvil.train(tree, "erm", **TINY | {"steps": 1, "finetune": "none"})
    store = next(empty_cache.glob("features/*/keys")).parent
    mine |= {name: text for name, text in plant(store, "x.txt").items() if text == b"mine"}
    pyvil.clear_cache()
    assert snapshot(empty_cache) == mine


@pytest.mark.parametrize("name", ["rows", "keys"])
@pytest.mark.parametrize("finetune", ["none", "last", "all"])
def test_changed_bytes_in_the_cache_are_computed_again(tree, empty_cache, name, finetune):
    settings = TINY | {"steps": 2, "finetune": finetune}
    sound = pyvil.train(tree, "erm", **settings)
    for file in empty_cache.glob(f"*/*/{name}"):
        content = file.read_bytes()
        file.write_bytes(content[len(content) // 2 + 4 :] + content[: len(content) // 2 + 4])
    assert_same_weights(pyvil.train(tree, "erm", **settings), sound)


def test_training_keeps_the_users_files_even_in_a_folder_called_work(tmp_path):
    mine = plant(tmp_path, ".work/notes.txt", ".work/result/w.pt", "report.html")
    for seed in (0, 1):
        pyvil.train(feature_data(), "erm", out=tmp_path, overwrite=True, seed=seed, **QUICK)
    assert mine.items() < snapshot(tmp_path).items()


@pytest.mark.parametrize("name", ["history.csv", "run.json", ".work/request.json"])
def test_even_overwrite_replaces_no_file_of_the_users_that_has_a_runs_name(tmp_path, name):
    mine = plant(tmp_path, name)
    with pytest.raises(pyvil.PyvilError, match=f"{name} is in the way"):
        pyvil.train(feature_data(), "erm", out=tmp_path, overwrite=True, **QUICK)
    assert snapshot(tmp_path) == mine


def test_a_sweep_replaces_and_mends_its_own_runs_and_nothing_else(tmp_path, inline_workers):
    mine = plant(tmp_path, "runs/exp1/w.pt", "logs/lab.log")
    (first,) = pyvil.sweep(feature_data(), tmp_path, overwrite=True, **SWEEP).runs.values()
    sweep = pyvil.sweep(feature_data(), tmp_path, overwrite=True, **SWEEP, lr=0.1)
    assert mine.items() < snapshot(tmp_path).items()
    assert not first.exists()

    (run,), table = sweep.runs.values(), sweep.table()
    for name in ("backbone.safetensors", "run.json", "predictions.safetensors"):
        with (run / name).open("r+b") as file:
            file.write(b"damage")
        if name.startswith("predictions"):
            with pytest.raises(pyvil.PyvilError, match=f"{run} is damaged: {name}"):
                sweep.table()
        with pytest.warns(pyvil.PyvilWarning, match="damaged.*made again"):
            assert pyvil.sweep(feature_data(), tmp_path, **SWEEP, lr=0.1).table() == table
        assert pyvil.load(run).sources == ["b", "c", "d"]


def test_no_output_lands_on_an_input_or_a_runs_own_file(trained, own_tree, tmp_path, cli):
    run, sites = shutil.copytree(trained("erm").path, tmp_path / "run"), tmp_path / "sites.csv"
    pyvil.load_data(own_tree).table[["path", "label", "domain"]].to_csv(sites, index=False)
    (tmp_path / "link.csv").symlink_to(sites)
    image, before = own_tree / "art" / "bars" / "0.png", snapshot(tmp_path)
    commands = [
        ["evaluate", run, sites, "--predictions"],
        ["predict", run, own_tree / "art", "--out"],
        ["export", run, "--out"],
    ]
    for target in (sites, tmp_path / "link.csv", image, run / "run.json", run / "history.csv"):
        for command in commands:
            result = cli(*command, target)
            assert (result.status, "would replace" in result.err) == (2, True), (command, target)
    assert cli("calibrate", run, "--out", run, "--overwrite").status == 2
    assert snapshot(tmp_path) == before
    for command in 2 * commands[:2]:
        assert cli(*command, run / "scores.csv").status == 0


def test_outputs_spare_instrument_files_and_filled_in_picks(trained, tree, tmp_path, cli):
    run, picks = trained("erm").path, tmp_path / "picks.csv"
    np.save(tmp_path / "a.npy", np.zeros((16, 16), np.uint8))
    shutil.copy(tree / "sketch" / "bars" / "0.png", tmp_path / "IM0001")
    (tmp_path / "old.csv").write_text("Our labels\n\nPath; Label\na.npy; bars\n")
    for _ in range(2):
        assert cli("suggest", run, tmp_path, "--images", 2, "--out", picks).status == 0
    picks.write_text(picks.read_text().replace(",,", ",bars,", 1))
    for name in ("a.npy", "IM0001", "old.csv", "picks.csv"):
        assert "would replace" in cli("predict", run, tmp_path, "--out", tmp_path / name).err


def test_only_an_output_that_is_as_pyvil_wrote_it_is_replaced(trained, tree, tmp_path, cli):
    run, scores = shutil.copytree(trained("erm").path, tmp_path / "run"), tmp_path / "scores.csv"
    for domain in ("art", "photo"):
        assert cli("predict", run, tree / domain, "--out", scores).status == 0
    for edit in (lambda t: t.replace("\n", ",mine\n"), lambda t: t.replace(",bars,", ",rows,", 1)):
        scores.unlink()
        cli("predict", run, tree / "art", "--out", scores)
        scores.write_text(mine := edit(scores.read_text()))
        assert "not as pyvil wrote it" in cli("predict", run, tree / "art", "--out", scores).err
        assert scores.read_text() == mine

    files.write_output(page := tmp_path / "page.html", b"<p>first</p>")
    files.write_output(copy := shutil.copyfile(page, tmp_path / "copy.html"), b"<p>second</p>")
    copy.write_text(copy.read_text().replace("second", "mine"))
    with pytest.raises(pyvil.PyvilError, match="not as pyvil wrote it"):
        files.write_output(copy, b"<p>third</p>")


@pytest.mark.parametrize("together", [False, True])
def test_a_kill_at_any_point_of_an_overwrite_leaves_the_old_run_or_the_new(tmp_path, together):
    data = feature_data()
    old, new = (pyvil.train(data, method, **QUICK) for method in ("erm+laplace", "erm"))
    if together:
        old, new = pyvil.ensemble([old, old]), pyvil.ensemble([new, new])
    out, moments = old.save(tmp_path / "run"), []

    def copying_first(change):
        def changed(*arguments, **options):
            moments.append(shutil.copytree(out, tmp_path / str(len(moments))))
            return change(*arguments, **options)

        return changed

    with pytest.MonkeyPatch.context() as patch:
        for name in ("replace", "unlink"):
            patch.setattr(Path, name, copying_first(getattr(Path, name)))
        new.save(out, overwrite=True)
    wanted, found = [each.predict(data["a"]).probs for each in (old, new)], []
    for folder in [*moments[:: 1 + 3 * together], out]:
        probs = (pyvil.ensemble if together else pyvil.load)(folder).predict(data["a"]).probs
        found.append([torch.equal(probs, each) for each in wanted].index(True))
    assert found == sorted(found) and set(found) == {0, 1}
    if not together:  # The same command then finishes the move.
        new.save(halfway := moments[found.index(1) + 2], overwrite=True)
        assert {file.name for file in snapshot(halfway)} == {file.name for file in snapshot(out)}


@pytest.mark.parametrize(
    ("section", "key", "value"),
    [
        ("calibration", "temperature", 0),
        ("calibration", "temperature", "hot"),
        ("calibration", "set_threshold", -1),
        ("calibration", "class_thresholds", [0.5]),
        ("calibration", "positive", "cats"),
        ("preprocessing", "reading", {"intensity": [5, 1]}),
        ("config", "image_size", 0),
        ("classes", 0, "dots"),
        ("files", "../run.json", ""),
    ],
)
def test_an_impossible_value_in_the_manifest_is_damage(trained, tmp_path, section, key, value):
    file = shutil.copytree(trained("erm").path, tmp_path / "run") / "run.json"
    manifest = json.loads(file.read_text())
    manifest[section][key] = value
    file.write_text(json.dumps(manifest))
    with pytest.raises(pyvil.PyvilError, match=r"run\.json is damaged"):
        pyvil.load(file.parent)


@pytest.mark.parametrize(
    ("command", "name", "value", "limit"),
    [
        ("train", "batch_size", 10_000_000, "65536"),
        ("train", "prior_sigma1", 1e-300, "0.000000000001"),
        ("train", "feature_draws", 10**9, "1000"),
        ("sweep", "seeds", 10**9, "1000"),
    ],
)
def test_absurd_values_are_refused_by_a_stated_limit(
    tree, tmp_path, cli, command, name, value, limit
):
    result = cli(command, tree, "--out", tmp_path / "out", *flags(**{name: value}))
    assert result.status == 2
    assert re.search(f"--{name.replace('_', '-')} is .* {limit}", result.err)
    assert not (tmp_path / "out").exists()


def test_running_out_of_memory_names_the_settings_and_they_can_then_be_changed(
    tmp_path, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr(
            pyvil.methods.Method, "step", lambda *_: torch.empty(2**60, dtype=torch.uint8)
        )
        with pytest.raises(
            pyvil.PyvilError, match=r"out of memory\. Lower batch_size or image_size"
        ):
            pyvil.train(feature_data(), "erm", out=tmp_path, **QUICK)
    assert pyvil.train(feature_data(), "erm", out=tmp_path, **QUICK, batch_size=8).path == tmp_path


def test_a_full_disk_is_named_with_its_path(trained, tree, tmp_path, cli, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    run = trained("erm").path
    monkeypatch.setattr(files.os, "fsync", full)
    result = cli("predict", run, tree / "art", "--out", tmp_path / "scores.csv")
    assert result.status == 2
    assert re.search(f"No space left.*{tmp_path}.*scores.csv", result.err)
    assert not snapshot(tmp_path)


def test_a_lost_class_is_noticed_in_a_bayesian_run(tmp_path):
    file = pyvil.train(feature_data(), "vil", out=tmp_path, **QUICK).path / "run.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"classes": ["0", "1"]}))
    with pytest.raises(pyvil.PyvilError, match="do not fit the network"):
        pyvil.load(tmp_path)

import io
import json
import os
import socket
import subprocess
import sys

import pandas as pd
import pytest
import torch
from helpers import CLASSES, DOMAINS, PYVIL, TINY, flags, snapshot, write_tree

import pyvil
from pyvil.training.config import setting_names


def test_the_commands_in_the_order_a_user_runs_them(tree, tmp_path, cli):
    audit = json.loads(cli("data", tree, "--json").out)
    assert {name: audit[name] for name in ("images", "classes", "counts", "problems")} == {
        "images": 120,
        "classes": list(CLASSES),
        "counts": dict.fromkeys(DOMAINS, dict.fromkeys(CLASSES, 10)),
        "problems": [],
    }
    first, second, third = (tmp_path / name for name in "abc")
    trained = cli("train", tree, "--out", first, "--holdout", "sketch", *flags(**TINY))
    assert trained.out.splitlines()[1].split()[:3] == ["sketch", "held-out", "30"]
    assert "Forecast for a new site" in trained.out.splitlines()[-1]
    assert "Training" in trained.err
    assert cli("refine", first, "--out", second, "--method", "ptg-lite", "--steps", 2).status == 0
    assert "80%" in cli("calibrate", second, "--out", third, "--coverage", 0.8).out

    scores = json.loads(cli("evaluate", third, tree, "--domain", "sketch", "--json").out)["domains"]
    assert list(scores) == ["sketch"]
    assert {"role", "n", "accuracy", "nll", "ece", "brier"} < set(scores["sketch"])
    table = pd.read_csv(io.StringIO(cli("predict", third, tree / "sketch").out))
    assert list(table) == [
        "path",
        "prediction",
        "confidence",
        "entropy",
        "mutual_information",
        *(f"p_{c}" for c in CLASSES),
        "novelty",
        "prediction_set",
        "refer",
    ]
    is_right = table["path"].str.split("/").str[-2] == table["prediction"]
    assert is_right.mean() == pytest.approx(scores["sketch"]["accuracy"])
    assert cli("report", third).out.strip() == str(third / "report.html")


def test_a_finished_run_is_left_alone_and_other_settings_need_overwrite(tree, tmp_path, cli):
    command = ["train", tree, "--out", tmp_path, *flags(**TINY)]
    first, stamp = cli(*command), (tmp_path / "run.json").stat().st_mtime_ns
    again = cli(*command, "--device", "cpu")
    assert again.out == first.out
    assert "already finished" in again.err
    assert (tmp_path / "run.json").stat().st_mtime_ns == stamp
    refused = cli(*command, "--seed", 1)
    assert refused.status == 2
    assert "seed 0, not 1" in refused.err
    assert "--overwrite" in refused.err
    assert cli(*command, "--seed", 1, "--overwrite").status == 0
    assert pyvil.load(tmp_path).config["seed"] == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--holdout", "skech"], "Did you mean 'sketch'"),
        (["--backbone", "resnot18", "--head", "relu"], "cannot load the backbone 'resnot18'"),
        (["--backbone", "torchvision:nothing", "--head", "relu"], "no classifier of that name"),
        (
            ["--holdout", "art", "--holdout", "photo", "--holdout", "print"],
            "at least two source domains",
        ),
        (["--steps", "0"], "steps is '0'"),
        (["--lr", "nan"], "lr is 'nan'"),
        (["--prior-pi", "1.5"], "--prior-pi"),
        (["--finetune", "some"], "'none', 'adapters', 'last' or 'all'"),
        (["--no-bayesian-features", "--invariant-features"], "needs --bayesian-features"),
        (["--method", "vli"], "Did you mean 'vil'"),
        (["--method", "erm+vil"], "not a possible chain"),
        (["--method", "ptg", "--finetune", "none", "--feature-dim", "0"], "nothing to refine"),
        (["--preset", "paper"], "unknown preset"),
        (["--config", "missing.toml"], "cannot read the config file"),
        (["--device", "toaster"], "cannot use the device"),
        (["--nonsense"], "unrecognized arguments"),
        pytest.param(
            ["--device", "cuda"],
            "--device cpu",
            marks=pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU"),
        ),
    ],
)
def test_a_mistake_gets_status_2_and_one_message_and_harms_no_run(
    trained, tree, cli, arguments, message
):
    folder = trained("erm").path
    before = snapshot(folder)
    result = cli("train", tree, "--out", folder, "--overwrite", *flags(**TINY), *arguments)
    assert (result.status, result.out) == (2, "")
    assert result.err.startswith("error: ")
    assert message in result.err
    assert snapshot(folder) == before


def test_mistakes_with_folders(trained, tree, tmp_path, cli):
    run = trained("erm").path
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "mine.txt").touch()
    other = write_tree(tmp_path / "other", classes=["bars", "cats", "rows"], count=3)
    for arguments, message in [
        (["train", tmp_path / "missing", "--out", tmp_path / "x"], "does not exist"),
        (["train", tree, "--out", tmp_path / "notes", *flags(**TINY)], "holds other files"),
        (
            ["refine", run, "--out", tmp_path / "x", "--data", other],
            "classes differ from the run's in cats, dots",
        ),
        (
            ["refine", run, "--out", tmp_path / "x", "--data", tree / "art"],
            "at least two source domains",
        ),
        (["refine", run, "--out", tmp_path / "x", "--method", "coral"], "not a possible chain"),
        (["refine", run, "--out", run, "--overwrite"], "a folder other than"),
        (["predict", run, tmp_path / "notes"], "no images"),
        (["evaluate", run, "--domain", "cartoon"], "unknown domain"),
        (["table", run], "not a sweep folder"),
    ]:
        result = cli(*arguments)
        assert result.status == 2 and message in result.err and not (tmp_path / "x").exists(), (
            arguments
        )


@pytest.mark.parametrize("backbone", ["facebook/dinov2-small", "resnet18.a1_in1k"])
def test_without_a_network_or_a_cached_backbone_the_way_out_is_named(tree, tmp_path, backbone):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        offline = {
            "HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}",
            "HF_HOME": str(tmp_path),
        }
        command = [*PYVIL, "train", tree, "--out", tmp_path / "run", "--backbone", backbone]
        result = subprocess.run(command, env=os.environ | offline, capture_output=True, text=True)
    assert result.returncode == 2
    assert "use small-cnn or a folder" in result.stderr
    assert result.stderr.startswith("error: ")
    assert "Retrying" not in result.stderr


def test_flags_beat_the_file_which_beats_the_preset(tree, tmp_path, cli):
    (tmp_path / "c.toml").write_text(
        'preset = "vil-paper"\nlr = 0.002\nramp = 0.9\nholdout = "art"\naverage-from = "none"'
    )
    cli(
        "train",
        tree,
        "--out",
        tmp_path / "run",
        "--config",
        tmp_path / "c.toml",
        "--ramp",
        0.3,
        *flags(**TINY | {"steps": 2}),
    )
    run = pyvil.load(tmp_path / "run")
    assert [run.config[name] for name in ("lambda_psi", "lr", "ramp")] == [100, 0.002, 0.3]
    assert run.holdout == ["art"]


@pytest.mark.parametrize("command", ["train", "sweep"])
def test_every_setting_shows_in_help(cli, capsys, command):
    with pytest.raises(SystemExit):
        cli(command, "--help-all")
    text = capsys.readouterr().out
    assert [name for name in setting_names() if f"--{name.replace('_', '-')}" not in text] == []


def test_help_imports_nothing_heavy():
    code = "import sys, pyvil.cli; pyvil.cli.main([]); sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 0


def test_every_public_name_resolves():
    assert all(getattr(pyvil, name) for name in pyvil.__all__)


def test_the_cache_can_be_seen_and_cleared(tree, cli, empty_cache):
    pyvil.train(tree, **TINY | {"steps": 1, "image_size": 64})
    assert cli("cache").out.splitlines()[0] == str(empty_cache)
    assert "1.5 MB" in cli("cache").out
    assert "1.5 MB" not in cli("cache", "--clear").out
    assert not snapshot(empty_cache)


def test_refining_reads_its_config_and_never_takes_in_a_renamed_held_out_domain(
    trained, own_tree, tmp_path, cli
):
    (own_tree / "sketch").rename(own_tree / "Sketch")
    (tmp_path / "c.toml").write_text('method = "ptg-lite"\nsteps = 2\nholdout = "Sketch"')
    command = ["refine", trained("erm").path, "--data", own_tree, "--out", tmp_path / "run"]
    assert "never met the domain 'Sketch'" in cli(*command).err
    assert cli(*command, "--config", tmp_path / "c.toml").status == 0
    assert pyvil.load(tmp_path / "run").history["stage"].value_counts().to_dict() == {
        "erm": 30,
        "ptg-lite": 2,
    }


def test_a_file_name_that_is_not_unicode_and_an_unreadable_file_at_a_new_site(
    trained, own_tree, tmp_path, cli
):
    name = os.fsdecode(b"caf\xe9.png")
    (own_tree / "sketch" / "bars" / "0.png").rename(own_tree / "sketch" / "bars" / name)
    assert (
        cli("predict", trained("erm").path, own_tree / "sketch", "--out", tmp_path / "p.csv").status
        == 0
    )
    assert b"caf\xe9.png" in (tmp_path / "p.csv").read_bytes()
    (own_tree / "sketch" / "bars" / "1.png").write_bytes(b"")
    for command in (["evaluate"], ["calibrate", "--out", tmp_path / "run"]):
        arguments = [command[0], trained("erm").path, own_tree / "sketch", *command[1:]]
        assert [cli(*arguments).status, cli(*arguments, "--skip-unreadable").status] == [2, 0]

"""PTG's rounds between sites: in one process, and on a real Flower deployment on loopback."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import feature_data, weights_of, write_tree

import pyvil
from pyvil.consortium import at_centre, at_site, messages
from pyvil.consortium.flower_processes import LocalDeployment
from pyvil.guides import aggregate

pytestmark = pytest.mark.filterwarnings("ignore::pyvil.PyvilWarning")
SETTINGS = {"backbone": "small-cnn", "image_size": 16, "refine_scope": "all", "batch_size": 12}
SITES = ("art", "photo", "print")


def in_one_process(root, out, rounds=2):
    return pyvil.federate([root / s for s in SITES], out, rounds=rounds, flower=False, **SETTINGS)


@pytest.mark.slow
def test_a_flower_deployment_survives_a_killed_site_and_agrees_with_one_process(tmp_path):
    # Not below tmp_path, which only its owner may enter.
    with tempfile.TemporaryDirectory() as scratch, LocalDeployment(Path(scratch)) as deployment:
        root = write_tree(Path(scratch, "data"), domains=SITES)
        users = as_separate_users(Path(scratch), root, deployment)

        def start(site):
            deployment.start_site(site, root / site, {}, **users[site])

        for site in SITES:
            start(site)
        app = pyvil.flower_app(
            SITES, tmp_path / "run", tmp_path / "app", rounds=2, patience=400, **SETTINGS
        )
        log = ""
        for line in deployment.run(app):
            log += line
            if line.startswith("Round 1 of"):
                deployment.kill("site-photo")
                start("photo")
        assert "The site photo dropped out" in log and "Saved in" in log, log
        expected = in_one_process(root, tmp_path / "alone")
    torch.testing.assert_close(weights_of(pyvil.load(tmp_path / "run")), weights_of(expected))


def as_separate_users(scratch, root, deployment):
    """The options of each site's process. As root, each gets a user who can read only its data."""
    scratch.chmod(0o755)
    options = {}
    for user, site in enumerate(SITES, 61001):
        home = deployment.home(f"site-{site}")
        env = dict.fromkeys(["HOME", "PYVIL_CACHE", "TMPDIR"], str(home)) | {"USER": site}
        options[site] = {"env": env, "cwd": home}
        if os.geteuid() == 0 and succeeds(f"open({pyvil.__file__!r})", user=user):
            for folder in (home, root / site):
                shutil.chown(folder, user)
                folder.chmod(0o700)
            options[site] |= {"user": user, "group": user, "extra_groups": []}
    if user := options["art"].get("user"):
        assert not succeeds(f"import os; os.listdir({str(root / 'photo')!r})", user=user)
    return options


def succeeds(code, **options):
    try:
        return not subprocess.run(
            [sys.executable, "-c", code], capture_output=True, **options
        ).returncode
    except PermissionError:
        return False


def test_the_rounds_train_the_backbone_and_give_an_ordinary_run(tree, tmp_path):
    run = in_one_process(tree, tmp_path / "run")
    start = pyvil.combine(
        *(pyvil.summarize(tree / s, backbone="small-cnn", image_size=16) for s in SITES)
    )
    site = "backbone.body.0.0.weight"
    locs = [guide.median()[site] for guide in run.domain_guides.values()]
    assert not torch.equal(locs[0], locs[1]) and not torch.equal(
        locs[0], start.model.get_parameter(site)
    )
    # One small step of Adam lies between the aggregate and the invariant guide.
    apart = (aggregate(run.domain_guides).median()[site] - run.guide.median()[site]).abs().max()
    assert 0 < apart < 2 * run.config["alpha"] * run.config["lr"]
    assert list(run.history["step"]) == [1, 2] and pyvil.report(run).is_file()
    assert pyvil.adapt(run, tree / "sketch").adaptation.score["accuracy"] > 0.8


def test_the_rounds_lower_the_loss_and_resume_where_they_stopped(tmp_path):
    data, asked = feature_data(90), []
    settings = {"alpha": 20.0, "batch_size": 600}

    def exchange(requests, fail_at=None):
        asked.append(step := messages.unpack(requests["a"])[0].get("step"))
        if step and step == fail_at:
            raise pyvil.PyvilError("the site b has not answered")
        return {
            site: at_site.answer(request, data[site], site) for site, request in requests.items()
        }

    whole = at_centre.coordinate(exchange, "abc", tmp_path / "whole", 12, settings)
    assert np.mean(whole.history["nll"][-3:]) < 0.9 * np.mean(whole.history["nll"][:2])
    with pytest.raises(pyvil.PyvilError, match="site b"):
        at_centre.coordinate(lambda r: exchange(r, 10), "abc", tmp_path / "run", 12, settings)
    asked.clear()
    resumed = at_centre.coordinate(exchange, "abc", tmp_path / "run", 12, settings)
    assert asked == [None, 10, 11, 12, 13]
    torch.testing.assert_close(weights_of(resumed), weights_of(whole), rtol=0, atol=0)


def test_a_site_that_never_answers_is_named():
    from pyvil.consortium.flower_apps import GridExchange

    class Empty:
        def get_node_ids(self):
            return []

    with pytest.raises(pyvil.PyvilError, match="the site oslo has not answered"):
        GridExchange(Empty(), patience=0.1)({"oslo": b""})


def test_a_job_that_cannot_work_is_refused_before_any_site_does(tree, tmp_path, cli):
    sites = [tree / "art", tree / "photo"]
    assert "two sites or more" in cli("federate", sites[0], "--out", tmp_path).err
    assert (
        "--alpha would be ignored" in cli("federate", *sites, "--out", tmp_path, "--alpha", 1).err
    )


def test_the_text_of_any_error_stays_in_the_sites_log(monkeypatch, capsys):
    from pyvil.consortium import flower_apps

    def fail(*arguments):
        raise RuntimeError("cat/made-up-name.png")

    monkeypatch.setattr("pyvil.consortium.at_site.answer", fail)
    monkeypatch.setattr(flower_apps, "_reply", lambda message, **content: content)
    message = SimpleNamespace(content={"pyvil": {"request": b""}})
    context = SimpleNamespace(node_config={"site": "q", "data": "q"})
    assert flower_apps.do_work(message, context) == {"refused": True}
    assert "made-up-name.png" in capsys.readouterr().out

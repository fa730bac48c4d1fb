"""PTG's rounds between sites: in one process, and on a real Flower deployment on loopback."""

import itertools
import json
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
from flwr.app import Error, Message
from flwr.supercore.inflatable.inflatable_object import get_all_nested_objects
from flwr.supercore.inflatable.inflatable_utils import inflate_object_from_contents
from flwr.supercore.task_identity import TaskIdentity
from helpers import feature_data, weights_of, write_tree

import pyvil
from pyvil.consortium import at_centre, at_site, flower_apps, messages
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
        assert "Another node calls itself photo" in log and "Saved in" in log, log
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


class Grid:
    """Carries messages as Flower does, in objects. A node is its config, or ``None`` if dead."""

    def __init__(self, *nodes):
        self.nodes, self.replies, self.largest = dict(enumerate(nodes, 11)), [], 0

    def get_node_ids(self):
        return list(self.nodes)

    def push_messages(self, messages):
        (message,), identity = messages, str(len(self.replies))
        message.metadata.__dict__["_message_id"] = identity
        config = self.nodes[message.metadata.dst_node_id]
        if config and "error" in config and message.metadata.message_type == "train":
            reply = Message(Error(config["error"], "a reason"), reply_to=message)
        else:
            context = SimpleNamespace(node_config=config)
            reply = config and self.carried(flower_apps.client(self.carried(message), context))
        self.replies.append(reply)
        return [identity]

    def pull_messages(self, identities):
        return list(filter(None, (self.replies[int(identity)] for identity in identities)))

    def carried(self, message):
        objects = {key: x.deflate() for key, x in get_all_nested_objects(message.content).items()}
        self.largest = max(self.largest, *map(len, objects.values()))
        message.content = inflate_object_from_contents(message.content.object_id, objects)
        return message


@pytest.fixture
def exchange(monkeypatch):
    """Asks the sites p and q, which answer with the request and the name of their data."""
    for name in ("task_id", "run_id", "node_id"):
        monkeypatch.setattr(TaskIdentity, f"_{name}", 1, raising=False)
    monkeypatch.setattr(flower_apps, "_POLL_SECONDS", 0)
    monkeypatch.setattr(at_site, "answer", lambda request, data, *_: request + data.encode())

    def ask(grid, request=b"to ", patience=60):
        return flower_apps.GridExchange(grid, patience)(dict.fromkeys("pq", request))

    return ask


def node(site, data="own", **more):
    return {"site": site, "data": data} | more


def test_an_absent_site_and_a_misnamed_one_are_named_before_patience_ends(exchange, capsys):
    with pytest.raises(pyvil.PyvilError, match="the site q has not answered"):
        exchange(Grid(node("p"), node("Q")), patience=1)
    log = capsys.readouterr().out
    assert log.count("Waiting for q to connect") == 1 and "calls itself 'Q'" in log


def test_two_nodes_of_one_name_are_refused(exchange):
    with pytest.raises(pyvil.PyvilError, match="nodes 12 and 13 both call themselves q"):
        exchange(Grid(node("p"), node("q"), node("q", "other")))


def test_the_server_says_why_it_stops_and_lets_flower_end_the_job(exchange, tmp_path, capsys):
    job = {"sites": ["p", "q"], "out": str(tmp_path), "rounds": 0, "settings": {}, "patience": 60}
    context = SimpleNamespace(run_config={"job": json.dumps(job)})
    with pytest.raises(pyvil.PyvilError):
        flower_apps.lead(Grid(node("p"), node("q", error=2)), context)
    assert "pyvil: error: the site q could not" in capsys.readouterr().out


def test_a_site_that_comes_back_as_another_node_is_no_twin(exchange):
    grid, turns = Grid(node("p"), node("q")), itertools.count()
    ask = flower_apps.GridExchange(grid, 60)
    ask({"p": b"1", "q": b"1"})
    grid.nodes |= {12: None, 13: node("q", "again")}
    grid.get_node_ids = lambda: [11, 12, 13] if next(turns) < 5 else [11, 13]
    assert ask({"p": b"2", "q": b"2"}) == {"p": b"2own", "q": b"2again"}


@pytest.mark.parametrize(("code", "tries"), [(1, 1), (2, 1), (8, 3)])
def test_a_failure_ends_the_job_and_only_a_crash_is_tried_again(exchange, code, tries):
    with pytest.raises(pyvil.PyvilError, match="the site q could not do its part"):
        exchange(grid := Grid(node("p"), node("q", error=code)))
    assert sum(reply.has_error() for reply in grid.replies) == tries


def test_a_large_message_travels_in_small_pieces(exchange):
    request = np.random.default_rng(0).bytes(12_000_000)
    assert exchange(grid := Grid(node("p"), node("q")), request)["q"] == request + b"own"
    assert grid.largest < 6_000_000


def test_a_local_site_whose_process_has_died_is_not_awaited(tmp_path):
    deployment = LocalDeployment(tmp_path)
    deployment._start("site-q", [sys.executable, "-c", "raise SystemExit('no port')"]).wait()
    with pytest.raises(pyvil.PyvilError, match="the site q has stopped:\nno port"):
        deployment.check_sites()


def test_a_job_that_cannot_work_is_refused_before_any_site_does(tree, tmp_path, cli):
    sites = [tree / "art", tree / "photo"]
    assert "two sites or more" in cli("federate", sites[0], "--out", tmp_path).err
    assert (
        "--alpha would be ignored" in cli("federate", *sites, "--out", tmp_path, "--alpha", 1).err
    )


def test_the_text_of_any_error_stays_in_the_sites_log(exchange, monkeypatch, capsys):
    def fail(*arguments):
        raise RuntimeError("cat/made-up-name.png")

    monkeypatch.setattr(at_site, "answer", fail)
    with pytest.raises(pyvil.PyvilError, match="could not do its part"):
        exchange(grid := Grid(node("p"), node("q")))
    assert {key: dict(x) for key, x in grid.replies[-1].content.items()} == {
        "facts": {"refused": True}
    }
    assert "made-up-name.png" in capsys.readouterr().out

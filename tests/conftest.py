import gc
import os
import shutil
from typing import NamedTuple

# Before torch loads: the tests run side by side, and so do the processes that they start.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["MPLBACKEND"] = "Agg"
os.environ.update(FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1")
# Torch and its kin hold a million objects, which the collector would scan again and again.
gc.set_threshold(100_000)

import matplotlib.pyplot as plt
import pyro
import pytest
from helpers import TINY, train_in_this_process, write_tree
from hypothesis import settings

import pyvil
from pyvil.cli import main

settings.register_profile("quick", max_examples=30, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--kills", type=int, default=2, help="how often to kill and resume training")
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not item.config.getoption("--slow"):
        pytest.skip("it is slow: pass --slow")


def pytest_collection_modifyitems(items):
    # The longest tests go first, or one core would finish them alone.
    items.sort(key=lambda item: item.path.name not in ("test_tutorials.py", "test_experiments.py"))


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["PYVIL_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["PYVIL_KEYS"] = str(tmp_path_factory.mktemp("keys"))


@pytest.fixture(autouse=True)
def _fresh_state():
    pyro.clear_param_store()
    pyro.set_rng_seed(0)
    yield
    plt.close("all")


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PYVIL_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def inline_workers(monkeypatch):
    train_in_this_process(monkeypatch)


@pytest.fixture(scope="session")
def tree(tmp_path_factory):
    """Four domains of three classes. Do not change it; ``own_tree`` is a copy."""
    return write_tree(tmp_path_factory.mktemp("tree"))


@pytest.fixture
def own_tree(tree, tmp_path):
    return shutil.copytree(tree, tmp_path / "data")


@pytest.fixture(scope="session")
def trained(tree, tmp_path_factory, _private_cache):
    """``trained(method)`` is a saved run that holds out sketch. Do not change it."""
    runs = {}

    def get(method):
        if method not in runs:
            extra = {"refine_steps": 3} if "+" in method else {}
            out = tmp_path_factory.mktemp("run")
            runs[method] = pyvil.train(tree, method, "sketch", out=out, **TINY, **extra)
        return runs[method]

    return get


@pytest.fixture(scope="module")
def browser():
    """The system's Chromium, driven by Playwright."""
    from playwright.sync_api import sync_playwright

    if not (program := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


class Result(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def cli(capsys):
    def run(*arguments):
        capsys.readouterr()
        return Result(main([str(argument) for argument in arguments]), *capsys.readouterr())

    return run

"""The public surface is documented, its examples run, and no two of its parts share a name."""

import doctest
import inspect
import pkgutil
import sys
from collections import Counter
from importlib import import_module

import pytest
import torch
from helpers import ROOT, feature_data

import pyvil

MODULES = [
    m.name for m in pkgutil.walk_packages(pyvil.__path__, "pyvil.") if "__main__" not in m.name
]


def public_objects():
    for package in ["", ".analysis", ".data", ".guides", ".methods", ".models", ".plots"]:
        module = import_module(f"pyvil{package}")
        for name in module.__all__:
            if not inspect.ismodule(value := getattr(module, name)):
                yield f"pyvil{package}.{name}", value


def members(cls):
    own = [base for base in cls.__mro__ if base.__module__.startswith("pyvil")]
    names = {name for base in own for name in vars(base)}
    return sorted(name for name in names if not name.startswith(("_", "model_")))


def test_every_public_member_has_a_docstring():
    missing = []
    for path, value in public_objects():
        found = {path: value}
        for name in members(value) if inspect.isclass(value) else []:
            member = inspect.getattr_static(value, name)
            if inspect.isroutine(member) or isinstance(member, property):
                found[f"{path}.{name}"] = getattr(value, name)
        for name, each in found.items():
            if not each.__doc__ or each.__doc__.startswith(f"{getattr(each, '__name__', '')}("):
                missing.append(name)
    assert missing == []


@pytest.mark.filterwarnings("ignore::pyvil.PyvilWarning")
@pytest.mark.parametrize(
    "name", [n for n in MODULES if ">>>" in inspect.getsource(import_module(n))]
)
def test_the_examples_in_docstrings_run(name, tmp_path):
    given = {"pyvil": pyvil, "torch": torch, "data": feature_data(), "folder": tmp_path}
    failed, attempted = doctest.testmod(import_module(name), extraglobs=given)
    assert attempted > failed == 0


def test_the_reference_lists_every_top_level_name():
    page = (ROOT / "docs" / "reference.md").read_text()
    assert [n for n in pyvil.__all__ if f"- {n}\n" not in page and f"pyvil.{n}\n" not in page] == []


def test_no_two_modules_or_classes_share_a_name():
    classes = {
        value
        for name in MODULES
        for key, value in vars(import_module(name)).items()
        if inspect.isclass(value) and value.__module__ == name and not key.startswith("_")
    }
    for names in ([name.rpartition(".")[2] for name in MODULES], [c.__name__ for c in classes]):
        assert [name for name, count in Counter(names).items() if count > 1] == []


@pytest.mark.parametrize(("extra", "module"), [("download", "pooch"), ("slurm", "submitit")])
def test_a_missing_extra_is_named(extra, module, tree, tmp_path, cli, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    sweep = ["sweep", tree, "--out", tmp_path, "--methods", "erm", "--cluster", "slurm"]
    result = cli(*(sweep if extra == "slurm" else ["download", "pacs", tmp_path]))
    assert (result.status, f"[{extra}] extra" in result.err) == (2, True)

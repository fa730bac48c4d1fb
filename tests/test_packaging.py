"""What gets installed, from a wheel built from the sdist and from a git URL."""

import os
import shutil
import subprocess
import sys

import pytest
from helpers import ROOT


def run(*command, **options):
    return subprocess.run(
        list(map(str, command)), check=True, capture_output=True, text=True, **options
    ).stdout


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_an_install_claims_only_pyvil_and_runs_outside_the_checkout(tmp_path, tree, route):
    source, site = tmp_path / "source", tmp_path / "site"
    ignored = shutil.ignore_patterns(
        ".*", "__pycache__", "*.egg-info", "build", "dist", "pyvil-demo"
    )
    for name in ("pyvil", "models", "guides", "experiments"):
        shutil.copytree(ROOT / name, source / name, symlinks=True, ignore=ignored)
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    if route == "wheel":
        # This builds the sdist, then a wheel from it.
        run(sys.executable, "-m", "build", "--no-isolation", source)
        (requirement,) = source.glob("dist/*.whl")
    else:
        for command in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=t", "-c", "user.email=t@example.com", "commit", "-m", "t"],
        ):
            run("git", *command, cwd=source)
        requirement = f"git+{source.as_uri()}"
    run(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--target",
        site,
        requirement,
    )
    assert {path.name.partition("-")[0] for path in site.iterdir()} == {"bin", "pyvil"}
    shipped = {path.relative_to(site) for path in (site / "pyvil").rglob("*.py")}
    expected = {path.relative_to(source) for path in (source / "pyvil").rglob("*.py")}
    assert expected < shipped
    assert (site / "pyvil/models/priors.py").is_file()
    assert (site / "pyvil/py.typed").is_file()

    options = {
        "cwd": tmp_path,
        "env": os.environ | {"PYTHONPATH": str(site), "HF_HUB_OFFLINE": "1"},
    }
    imported = run(sys.executable, "-c", "import pyvil; print(pyvil.__file__)", **options)
    assert imported.startswith(str(site))
    for kind in ("*.html", "*.js", "*.css", "*.json", "*.pyi"):
        for path in (source / "pyvil").rglob(kind):
            assert (site / path.relative_to(source)).is_file()
    if route == "git":  # The files are the wheel's, and one run is enough.
        assert run(site / "bin" / "pyvil", "--version", **options).startswith("pyvil ")
        return
    quick = ["--backbone", "small-cnn", "--image-size", 16, "--steps", 2]
    run(site / "bin" / "pyvil", "train", tree, "--out", "run", *quick, **options)
    assert (tmp_path / "run/run.json").is_file()

"""Check pyvil on a GPU, and write a file to paste into a report.

python experiments/gpu.py PACS [--out gpu-report.md] [--only tests,adapters,vil] [--backbone NAME]

It runs the CUDA tests, the speed benchmarks, the default committee with adapters, and a short run
of each paper's preset, with the last domain held out.
A part that fails is reported, and the rest still run.
"""

import argparse
import platform
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pyro
import torch

import pyvil
from pyvil.files import check_output, write_output

ROOT = Path(__file__).resolve().parents[1]
PARTS = ("tests", "speed", "adapters", "vil", "ptg")


def commands(data, holdout, scratch, options):
    """Each part's arguments to Python."""

    def sweep(name):
        config = ["--config", f"experiments/papers/{name}.toml", "--budget", "gpu"]
        where = [data, "--out", f"{scratch}/{name}", "--holdout", holdout]
        return ["-m", "pyvil", "sweep", *where, *config, *options]

    return {
        "tests": ["-m", "pytest", "-q", "--tb=short", "-k", "cuda or gpu", "tests/training"],
        "speed": ["experiments/benchmarks/speed.py", data],
        "adapters": [
            *["-m", "pyvil", "train", data, "--out", f"{scratch}/adapters", "--holdout", holdout],
            *["--finetune", "adapters", "--method", "vil+ptg"],
        ],
        "vil": sweep("vil-pacs"),
        "ptg": sweep("ptg-whole-network"),
    }


def section(name, arguments):
    """Whether the part passed, and its text."""
    print(f"Running {name}", file=sys.stderr)
    started = time.monotonic()
    result = subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True)
    passed, seconds = result.returncode == 0, time.monotonic() - started
    output = result.stdout + ("" if passed else result.stderr[-4000:])
    title = f"## {name}: {'passed' if passed else 'FAILED'} in {seconds:.0f} s"
    return passed, f"{title}\n\n```\n$ python {shlex.join(arguments)}\n{output.strip()}\n```"


def machine():
    has_gpu = torch.cuda.is_available()
    gpu = f"{torch.cuda.get_device_name()}, CUDA {torch.version.cuda}" if has_gpu else "NO GPU"
    return (
        f"# pyvil {pyvil.__version__} on {gpu}\n\ntorch {torch.__version__}, "
        f"Pyro {pyro.__version__}, Python {platform.python_version()}, {platform.platform()}"
    )


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder <domain>/<class>/<image> of four domains")
    parser.add_argument("--out", default="gpu-report.md")
    parser.add_argument("--only", default=",".join(PARTS))
    parser.add_argument("--rehearse", action="store_true", help="go ahead without a GPU")
    given, options = parser.parse_known_args(arguments)  # Any other flag is for the two presets.
    if unknown := set(given.only.split(",")) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}: choose from {', '.join(PARTS)}")
    if not (torch.cuda.is_available() or given.rehearse):
        parser.error("torch finds no CUDA GPU")
    try:
        out, holdout = check_output(given.out), pyvil.load_data(given.data).domains[-1]
    except pyvil.PyvilError as error:
        parser.error(str(error))
    results = []
    with tempfile.TemporaryDirectory() as scratch:
        parts = commands(str(given.data.resolve()), holdout, scratch, options)
        for name in given.only.split(","):
            results.append(section(name, parts[name]))
            write_output(out, "\n\n".join([machine(), *(text for _, text in results), ""]).encode())
    print(f"Wrote {out}", file=sys.stderr)
    return int(not all(passed for passed, _ in results))


if __name__ == "__main__":
    sys.exit(main())

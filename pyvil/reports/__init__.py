"""One-file HTML reports of runs and sweeps."""

from pathlib import Path
from typing import Any

from pyvil.errors import PyvilError
from pyvil.files import check_output, write_output
from pyvil.reports.run_report import run_page
from pyvil.reports.sweep_report import sweep_page
from pyvil.runs.run import Run
from pyvil.runs.storage import load
from pyvil.sweeps.results import Sweep, load_sweep

__all__ = ["report"]


def report(
    source: Run | Sweep | str | Path, out: str | Path | None = None, data: Any = None
) -> Path:
    """Write a page that needs no network, by default as ``report.html`` in the source's folder.

    :param data: for a run's galleries and t-SNE; by default its own, if that is still where it was.
    """
    if not isinstance(source, Run | Sweep):
        source = load_sweep(source) if Path(source, "sweep.json").exists() else load(source)
    if out is None and source.path is None:
        raise PyvilError("this run has no folder: save it first, or pass out='report.html'")
    path = check_output(out or Path(source.path or "", "report.html"))
    page = sweep_page(source) if isinstance(source, Sweep) else run_page(source, data)
    write_output(path, page.encode(errors="replace"))
    return path

"""One-file HTML reports of runs, sweeps and explanations."""

from pathlib import Path
from typing import Any

from pyvil.errors import PyvilError, listing
from pyvil.explaining.explain import Explanation
from pyvil.files import check_output, write_output
from pyvil.reports.explanation_report import explanation_page
from pyvil.reports.panel_report import panel_page
from pyvil.reports.run_report import run_page
from pyvil.reports.sweep_report import sweep_page
from pyvil.runs.panel import Panel
from pyvil.runs.run import Run
from pyvil.runs.storage import load
from pyvil.sweeps.results import Sweep, load_sweep

__all__ = ["report"]


def report(
    source: Run | Panel | Sweep | Explanation | str | Path,
    out: str | Path | None = None,
    data: Any = None,
    **card: Any,
) -> Path:
    """Write a page that needs no network, by default as ``report.html`` in the source's folder.

    A run's page opens as its model card. An explanation has no folder, and needs ``out``.

    :param data: for a run's pictures and columns; by default its own, if that is where it was.
    :param card: ``intended_use``, in your words; ``site``, the labelled images that test the run,
        in place of the domains that it held out; and ``min_accuracy``, ``min_sensitivity``,
        ``min_specificity``, ``min_kappa``, ``positive``, ``threshold``, ``by``, ``by_group`` and
        ``skip_unreadable``, as for :func:`pyvil.check`.
    """
    if out is not None and Path(out).suffix.lower() not in (".html", ".htm"):
        raise PyvilError(
            f"{out} would hold HTML. Name it .html; for a PDF, print that page from a browser."
        )
    if isinstance(source, Explanation):
        if out is None or data is not None or card:
            raise PyvilError("the page of an explanation takes out='why.html', and nothing else")
        write_output(out, explanation_page(source).encode(errors="replace"))
        return Path(out)
    if not isinstance(source, Run | Panel | Sweep):
        source = load_sweep(source) if Path(source, "sweep.json").exists() else load(source)
    if out is None and source.path is None:
        raise PyvilError("this run has no folder: save it first, or pass out='report.html'")
    path = check_output(out or Path(source.path or "", "report.html"))
    if isinstance(source, Run):
        page = run_page(source, data, **card)
    elif isinstance(source, Panel):
        page = panel_page(source, data, **card)
    elif given := [f"`{name}`" for name, value in card.items() if value is not None]:
        raise PyvilError(f"{listing(given)} is for a run's model card, and this is a sweep")
    else:
        page = sweep_page(source)
    write_output(path, page.encode(errors="replace"))
    return path

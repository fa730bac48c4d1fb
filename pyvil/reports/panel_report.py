"""The cards of several findings on one page."""

from typing import Any

from pyvil.reports.page import render
from pyvil.reports.run_report import run_page
from pyvil.runs.each_finding import calls_for
from pyvil.runs.panel import Panel, has_labels


def panel_page(panel: Panel, data: Any, site: Any = None, **card: Any) -> str:
    cards = {}
    for name, (run, own, asked) in calls_for(panel, [site], card | {"data": data}).items():
        page = run_page(run, site=own[0] if own and has_labels(run, own, None) else None, **asked)
        cards[name] = _between(page, "<h1>", "</h1>"), _between(page, "<body>", "<footer>")
    return render("panel.html", cards=cards)


def _between(page: str, start: str, end: str) -> str:
    return page.partition(start)[2].partition(end)[0]

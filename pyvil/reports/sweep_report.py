"""The report of a sweep."""

from pyvil import plots
from pyvil.reports.page import figure, render
from pyvil.sweeps.results import Sweep
from pyvil.sweeps.selection import LABELS


def sweep_page(sweep: Sweep) -> str:
    summary = sweep.summary()
    averages = summary.statistics.query("kind == 'summary' and column == 'Average' and n > 0")
    ranked = {
        metric: rows.sort_values("mean", ascending=metric != "accuracy").to_dict("records")
        for metric, rows in averages.groupby("metric")
    }
    caption = "Averaged over held-out domains, so choosing from it would be oracle selection."
    scores = sweep.scores()
    varied = [name for name in sweep.swept if name in scores and scores[name].nunique() > 1]
    return render(
        "sweep.html",
        sweep=sweep,
        summary=summary,
        selection=LABELS[summary.selection],
        ranked=ranked,
        curves=[figure(name, caption, plots.sensitivity, sweep, name) for name in varied],
    )

"""The report of a sweep."""

from typing import Any

import scipy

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
        is_clear=_is_clear,
        curves=[figure(name, caption, plots.sensitivity, sweep, name) for name in varied],
    )


def _is_clear(best: dict[str, Any], second: dict[str, Any]) -> bool:
    """Few seeds show their own spread poorly, so two standard errors are not enough."""
    first, other = ((row["mean"], row["se"] * row["n"] ** 0.5, row["n"]) for row in (best, second))
    return scipy.stats.ttest_ind_from_stats(*first, *other, equal_var=False).pvalue < 0.05

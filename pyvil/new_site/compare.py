"""Judging two runs on the same images."""

from pathlib import Path
from typing import Any

from pyvil.analysis.paired import Comparison, shared_classes
from pyvil.analysis.prediction import Prediction
from pyvil.errors import PyvilError
from pyvil.runs.each_finding import for_panels
from pyvil.runs.ensembles import Ensemble, open_any, open_trained, shared_predictions
from pyvil.runs.members import Together
from pyvil.runs.panel import has_labels
from pyvil.runs.run import Run
from pyvil.runs.scoring import score_site

_ORDINALS = ("the first run", "the second run")


def _compare_each(command: Any, first: Any, second: Any, *site: Any, **options: Any) -> Comparison:
    """Over the findings that both have, and that have labels there."""
    panels = [open_any(each, options.get("device", "auto")) for each in (first, second)]
    if not (shared := [name for name in panels[0].questions if name in panels[1].questions]):
        raise PyvilError("the runs have no finding in common")
    files, found = panels[0].read(list(site)), {}
    for name in shared:
        one, other = (panel.questions[name] for panel in panels)
        if has_labels(one, one.target.read(files), options.get("domain")) and (site or one.holdout):
            found[name] = command(one, other, *files, **options)
    if not found:
        raise PyvilError("there is nothing to compare on: pass a site with labels of a finding")
    return Comparison.of_findings(found, _ORDINALS)


@for_panels(_compare_each)
def compare(
    first: Run | Ensemble | str | Path,
    second: Run | Ensemble | str | Path,
    *site: Any,
    domain: str | None = None,
    by_group: bool = False,
    skip_unreadable: bool = False,
    device: str = "auto",
) -> Comparison:
    """The second run minus the first, on labelled images that neither was fitted to.

    Their classes may differ: one that a run lacks counts as its error.

    :param site: a site's files, or labelled domains. Without them, the held-out images that both
        runs scored when they were made.
    :param domain: only this one.
    :param by_group: score each patient once, by the mean of their images' probabilities.

    >>> runs = [pyvil.train(data, "erm", "d", steps=20, seed=seed) for seed in range(2)]
    >>> pyvil.compare(*runs).n
    60
    """
    places = zip([first, second], _ORDINALS)
    names = [str(run) if isinstance(run, str | Path) else place for run, place in places]
    runs = [open_trained(run, device) for run in (first, second)]
    shared_classes(runs[0].classes, runs[1].classes)  # To refuse before any work.
    both = Together([member for run in runs for member in run.members])
    if site:
        parts = _fresh(both, runs, site, domain, skip_unreadable)
    else:
        parts = shared_predictions(runs, named=False)
        is_new = [part.images["role"] == "held-out" for part in parts]
        if not (rows := is_new[0] & is_new[1]).any():
            raise PyvilError("the runs have no held-out image in common: pass a labelled site")
        parts = [part.select(rows)[domain] if domain else part.select(rows) for part in parts]
    one, other = (part.by_group() if by_group else part for part in parts)
    return Comparison.of(one, other, names)


def _fresh(
    both: Together,
    runs: list[Run | Ensemble],
    files: tuple[Any, ...],
    domain: str | None,
    skip: bool,
) -> list[Prediction]:
    data = both.read_labelled(files[0] if len(files) == 1 else list(files))
    site = both.site_of(data[domain] if domain else data, skip)
    first, second = score_site(runs, site)
    return [first.insist("compare on").sample, second.sample]

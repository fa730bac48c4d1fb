"""Watching a site's later images for a change."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from pyvil.analysis.drift import FALSE_ALARMS, Drift, Seen
from pyvil.analysis.guarantees import check_share
from pyvil.analysis.novelty import SITE
from pyvil.analysis.panel_prediction import joined_drift
from pyvil.data.audit import require_readable
from pyvil.data.loading import load_site
from pyvil.errors import PyvilError, warn
from pyvil.runs.each_finding import for_panels
from pyvil.runs.image_log import is_log, read_log
from pyvil.runs.panel import Panel
from pyvil.runs.run import Run
from pyvil.runs.storage import as_run

#: With fewer independent images than these, a baseline is refused, or warned of.
_LEAST, _FEW = 20, 60


def _monitor_each(
    command: Any, panel: Panel, *batches: Any, false_alarms: float = FALSE_ALARMS, **options: Any
) -> Drift:
    """The findings share the chance of a false alarm."""
    options["false_alarms"] = false_alarms / len(panel.classes)
    return joined_drift(
        {n: command(run, *batches, **options) for n, run in panel.questions.items()}
    )


@for_panels(_monitor_each)
def monitor(
    run: Run | str | Path,
    *batches: Any,
    baseline: Any = None,
    false_alarms: float = FALSE_ALARMS,
    skip_unreadable: bool = False,
    device: str = "auto",
) -> Drift:
    """Whether each batch still looks like the site as it was when the run was adapted to it.

    Pass all batches so far, the earliest first. A later batch never changes the finding of an
    earlier one, and an unchanged site has at most a 5% chance of ever raising an alarm. No
    alarm is no proof that the run's promises hold: only labels show that.

    :param batches: each is a site's files, as for :func:`pyvil.adapt`, or a day's file of
        the ``log`` of :func:`pyvil.serve`. Labels are not used.
    :param baseline: images to compare with instead, which a run that knows no site needs.
    :param false_alarms: that chance.

    >>> run = pyvil.adapt(pyvil.train(data, "erm", "d", steps=20), data["d"].with_labels(""))
    >>> pyvil.monitor(run, data["a"]).batches[0].change
    'images'
    """
    run = as_run(run, device)
    check_share("false_alarms", false_alarms, FALSE_ALARMS)
    if not batches:
        raise PyvilError("there is no batch to look at: pass folders of images, the earliest first")
    before = kept_site(run) if baseline is None else _read(run, baseline, skip_unreadable)
    if (count := len(set(before.units))) < _LEAST:
        raise PyvilError(
            f"the baseline has {count} independent images or patients, and no change could be "
            f"shown with under {_LEAST}. Pass more as `baseline`."
        )
    if count < _FEW:
        warn(f"the baseline has only {count} independent images or patients: changes may be missed")
    names = [
        str(batch) if isinstance(batch, str | os.PathLike) else f"batch {number}"
        for number, batch in enumerate(batches, 1)
    ]
    seen = [_read(run, batch, skip_unreadable) for batch in batches]
    return Drift.of(before, list(zip(names, seen)), run.classes, false_alarms)


def kept_site(run: Run) -> Seen:
    kept = run.predictor.reference
    if (
        kept is None
        or kept.labels is None
        or kept.groups is None
        or kept.domains is None
        or SITE not in kept.domains
    ):
        raise PyvilError(
            "this run keeps no images of a site to compare with. Adapt it to the site, or pass "
            "images of the site as it should be as `baseline`."
        )
    rows = kept.domains == SITE
    return _seen(run, kept.embeddings[rows], list(map(str, kept.groups[rows].tolist())))


def _read(run: Run, files: Any, skip_unreadable: bool) -> Seen:
    if is_log(files):
        embeddings, units, places = read_log(files, run.predictor)
        return replace(_seen(run, embeddings, units), paths=np.array(places, dtype=object))
    data = load_site(
        run.target.read(files),
        classes=run.classes,
        vectors=run.predictor.takes_vectors,
        bags=run.predictor.reading.bags,
    )
    data = require_readable(run.predictor.read(data), skip_unreadable)
    units = [row.group or row.example.picture for row in data.rows]
    seen = replace(
        _seen(run, run.infer(data).embedding, units), paths=data.table["path"].to_numpy()
    )
    return seen.select(np.arange(len(data)).repeat(data.table.get("copies", 1)))


def _seen(run: Run, embeddings: Tensor, units: Sequence[str]) -> Seen:
    probs = run.predictor.read_out(embeddings.float()).log_probs.exp()
    return Seen(embeddings.double().numpy(), probs.double().numpy(), np.array(units, dtype=object))

"""Adding stages to a trained run."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pyvil.analysis.calibration import Calibration
from pyvil.analysis.safeguards import warn_of_lost_safeguards
from pyvil.errors import PyvilError, listing, warn
from pyvil.fitting.partition import repartition
from pyvil.fitting.produce import produce, require_untouched_backbone
from pyvil.runs.each_finding import derive_each, for_panels
from pyvil.runs.panel import Panel
from pyvil.runs.run import Run
from pyvil.runs.storage import as_run, folder_for
from pyvil.settings import FIXED
from pyvil.training.options import as_names, gather_options, refuse_ignored


def _refine_each(
    command: Any, panel: Panel, data: Any = None, method: str | None = None, **options: Any
) -> Panel:
    return derive_each(command, panel, data=data, method=method, **options)


@for_panels(_refine_each)
def refine(
    run: Run | str | Path,
    data: Any = None,
    method: str | None = None,
    *,
    steps: int | None = None,
    holdout: str | Sequence[str] | None = None,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    config: str | Path | None = None,
    **settings: Any,
) -> Run:
    """Add stages to a trained run, which is left as it is.

    :param data: by default, the run's own, from where it lay.
    :param method: ``ptg`` (the default), ``ptg-lite``, ``bayesian``, or a control.
    :param steps: its iterations, the setting ``refine_steps``.
    :param holdout: domains to hold out besides those that the run held out.
    :param settings: of the new stages, which otherwise inherit the run's, and its device.

    >>> run = pyvil.refine(pyvil.train(data, "erm", "d", steps=20), data, "ptg", steps=2)
    >>> list(run.domain_guides)
    ['a', 'b', 'c']
    """
    options = gather_options(config, settings, method=method, steps=steps, holdout=holdout)
    method, holdout = options.pop("method", "ptg"), options.pop("holdout", None)
    options.pop("plugin", None)
    if "steps" in options:
        options["refine_steps"] = options.pop("steps")
    parent = as_run(run, options.get("device", "auto"))
    options.setdefault("device", str(parent.predictor.learner.device))
    if fixed := sorted(options.keys() & {*FIXED, "preset"}):
        raise PyvilError(
            f"refining cannot change {listing(fixed)}. refine_scope sets how much is refined."
        )
    if parent.adaptation:
        warn("refining leaves out this run's adaptation to a site: adapt the refined run again")
    warn_of_lost_safeguards(parent.calibration, Calibration(), "the refined run")
    folder = None if out is None else folder_for(out, overwrite, parent)
    stages = parent.record.config.then(method, options)
    stages = folder.adopt(stages) if folder else stages
    refuse_ignored([stages])
    partition = repartition(parent, data, stages, as_names(holdout))
    if stages.settings.temperature == "domains":
        require_untouched_backbone(parent)
    step = partition.step("refine", stages, parent=parent.predictor.learner.at_site(None).digest())
    return produce(parent.record.chain.then(step), partition, parent, folder)

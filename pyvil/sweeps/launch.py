"""Running a sweep: planning it, doing what is left of it, and reporting what failed."""

import json
import os
import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from pyvil.data.audit import require_readable
from pyvil.data.index import Data
from pyvil.data.loading import load_data
from pyvil.errors import PyvilError, explain, listing, unknown, warn
from pyvil.files import locked, write_json
from pyvil.progress import say
from pyvil.runs.training import resolve
from pyvil.sweeps.executors import Resources, execute
from pyvil.sweeps.plan import RunSpec, plan
from pyvil.sweeps.results import FORMAT_VERSION, Sweep, load_sweep
from pyvil.sweeps.worker import Layout
from pyvil.training.chains import new_learner, set_precision
from pyvil.training.config import gather_options, read_config_file
from pyvil.training.feed import Feed


def sweep(
    data: Any,
    out: str | os.PathLike[str],
    *,
    config: str | Path | None = None,
    budget: str | None = None,
    dry_run: bool = False,
    overwrite: bool = False,
    **options: Any,
) -> Sweep:
    """Train methods × held-out domains × trials × seeds, and wait for them.

    The same call skips finished runs and retries the rest; one with more methods, trials or seeds
    adds to the sweep. A failed run is reported in a warning, and listed in ``Sweep.failures``.

    :param config: a TOML file of options; ``budget`` names one of its ``[budgets.NAME]`` tables,
        whose values replace those above it.
    :param dry_run: only plan; nothing is written.
    :param options: ``methods``, ``seeds``, ``trials``, ``selection``, ``holdouts``, ``search``,
        ``grid``, ``variants``; ``cluster`` and its resources; and any training setting.
    """
    options = gather_options(None, _from_file(config, budget) | options)
    try:
        resources = Resources(**{n: options.pop(n) for n in Resources.model_fields if n in options})
    except ValidationError as error:
        raise explain(error) from None
    data, layout = load_data(data), Layout(Path(out).absolute())
    design, jobs, runs = plan(data, options)
    if dry_run:
        return Sweep(layout.root, jobs, design.selection, {})

    resources.check()
    settings = [resolve(spec.options, data).settings for spec in runs]
    if any(":" in each.device for each in settings):
        raise PyvilError("a sweep hands out the GPUs itself: choose them with CUDA_VISIBLE_DEVICES")
    readable = require_readable(data, all(each.skip_unreadable for each in settings))
    planned = Sweep(layout.root, jobs, design.selection, readable.fingerprints())
    is_foreign = _check_folder(planned, layout, overwrite)
    _prepare(
        [spec for spec in runs if is_foreign or not layout.is_finished(spec.name)],
        readable,
        resources,
    )
    with locked(layout.root):
        if is_foreign and layout.manifest.exists():
            for old in ("runs", "logs", ".backbones", ".stages"):
                shutil.rmtree(layout.root / old, ignore_errors=True)
        layout.unfinished.touch()
        manifest = {"format_version": FORMAT_VERSION, "selection": design.selection}
        write_json(
            layout.manifest, manifest | {"data": planned.data, "jobs": list(map(asdict, jobs))}
        )
        pending = [spec for spec in runs if not layout.is_finished(spec.name)]
        say(f"{len(runs)} runs, of which {len(runs) - len(pending)} are finished")
        for spec in pending:
            layout.failure(spec.name).unlink(missing_ok=True)
        if pending:
            use_gpus = any(each.device != "cpu" for each in settings)
            execute(pending, layout, data.origin or data, resources, use_gpus)
        layout.unfinished.unlink()
        if failures := planned.failures:
            lines = [
                f"{name}: {why}\n    log: {layout.log(name)}" for name, why in failures.items()
            ]
            shown = listing(lines, 10, "\n  ")
            warn(f"{len(failures)} of {len(runs)} runs failed; run again to retry them:\n  {shown}")
        else:
            shutil.rmtree(layout.stages, ignore_errors=True)
    return planned


def _from_file(config: str | Path | None, budget: str | None) -> dict[str, Any]:
    values = read_config_file(config) if config else {}
    budgets = values.pop("budgets", {})
    if budget is not None and budget not in budgets:
        raise unknown("budget", budget, budgets or ["(the config has none)"])
    return values | budgets.get(budget, {})


def _check_folder(planned: Sweep, layout: Layout, overwrite: bool) -> bool:
    """Whether what the folder holds is to be replaced. Raises if that was not asked for.

    An interrupted sweep resumes even under ``overwrite``, since its command is simply repeated.
    """
    if overwrite and not layout.unfinished.exists():
        return True
    if not layout.manifest.exists():
        content = "other files" if any(layout.root.glob("[!.]*")) else None
    elif (old := load_sweep(layout.root)).data != planned.data:
        content = "a sweep over other data"
    else:
        content = "a sweep with other settings" if set(old.runs) - set(planned.runs) else None
    if content and not overwrite:
        raise PyvilError(f"{layout.root} holds {content}. Use another folder, or pass --overwrite.")
    return bool(content)


def _prepare(runs: list[RunSpec], data: Data, resources: Resources) -> None:
    """Load each backbone here, so that a bad one stops everything at once and a good one is
    downloaded once. Locally, also extract its features now, with all the cores."""
    prepared = set()
    for spec in runs:
        config = resolve(spec.options, data)
        own = [m.name for m, _ in config.stages if not m.__module__.startswith("pyvil.")]
        if own and not spec.options.get("plugin"):
            raise PyvilError(f"the jobs cannot import '{own[0]}': give its file as plugin")
        if not isinstance(spec.options.get("backbone"), str | os.PathLike | None):
            raise PyvilError("a sweep takes a backbone by name or folder, not as a module")
        s = config.settings
        key = json.dumps([s.backbone, s.image_size, s.precision, s.finetune, s.augment])
        if key not in prepared:
            prepared.add(key)
            is_local = resources.cluster == "local"
            learner = new_learner(
                s if is_local else s.model_copy(update={"device": "cpu"}), None, data
            )
            if is_local and not config.trains_backbone and s.augment == "none":
                set_precision(learner, s.precision, training_backbone=False)
                Feed(learner, data, s, "features")

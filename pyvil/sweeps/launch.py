"""Running a sweep: planning it, doing what is left of it, and reporting what failed."""

import json
import os
from collections import defaultdict
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError

from pyvil.analysis.target import Target, keywords_for, questions_of
from pyvil.data.audit import prepare
from pyvil.data.indexing.columns import take_columns
from pyvil.data.indexing.index import Data
from pyvil.data.loading import load_data
from pyvil.errors import PyvilError, explain, listing, unknown, warn
from pyvil.files import is_manifest, locked, read_json, remove, write_bytes, write_json
from pyvil.progress import say
from pyvil.runs.folder import RunFolder
from pyvil.runs.run_format import read_manifest, verified
from pyvil.settings import FIXED
from pyvil.sweeps.executors import Resources, execute
from pyvil.sweeps.layout import Layout
from pyvil.sweeps.plan import RunSpec, plan
from pyvil.sweeps.results import FORMAT_VERSION, Sweep, load_sweep
from pyvil.sweeps.worker import Worker
from pyvil.training.config import Config
from pyvil.training.feed import Feed
from pyvil.training.networks import new_learner, set_precision
from pyvil.training.options import gather_options, read_config_file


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

    The same call skips finished runs and redoes the rest; one with more methods, trials or seeds
    adds to the sweep. A failed run is reported in a warning, and listed in ``Sweep.failures``.

    :param config: a TOML file of options; ``budget`` names one of its ``[budgets.NAME]`` tables,
        whose values replace those above it.
    :param dry_run: only plan; nothing is written.
    :param options: ``methods``, ``seeds``, ``trials``, ``selection``, ``holdouts``, ``search``,
        ``grid``, ``variants``; ``cluster`` and its resources; and any training setting.
    """
    columns = take_columns(options)
    options = gather_options(None, _from_file(config, budget) | options)
    try:
        resources = Resources(**{n: options.pop(n) for n in Resources.model_fields if n in options})
    except ValidationError as error:
        raise explain(error) from None
    columns |= keywords_for(options.get("target", Target.name))
    data, layout = load_data(data, **columns), Layout(Path(out).absolute())
    # An interrupted sweep resumes even under overwrite, since its command is simply repeated.
    old, afresh = _stored(layout, overwrite), overwrite and not layout.unfinished.exists()
    earlier = {} if afresh or old is None else _earlier_configs(old)
    design, jobs, runs = plan(data, options, earlier)
    if dry_run:
        return Sweep(layout.root, jobs, design.selection, {})

    resources.check()
    plugins = [str(v["plugin"]) for v in [options, *design.variants.values()] if v.get("plugin")]
    _check_jobs_can_start(runs, plugins, options.get("backbone"))
    readable, prints = _readable(data, runs, options.get("target", Target.name))
    planned = Sweep(layout.root, jobs, design.selection, prints)
    if (content := _other_content(planned, old)) and not overwrite:
        raise PyvilError(f"{layout.root} holds {content}. Use another folder, or pass --overwrite.")
    afresh |= bool(content)
    _prepare([s for s in runs if afresh or not layout.is_finished(s.name)], readable, resources)
    with locked(layout.root):
        owned = [*old.runs, *read_json(layout.manifest).get("retired", [])] if old else []
        if afresh:
            layout.discard(owned)
            layout.discard_shared()
        write_bytes(layout.unfinished, b"")
        _write_manifest(planned, runs, {} if afresh else earlier, [] if afresh else owned)
        _finish(planned, runs, Worker(layout, data.origin or data, plugins), resources)
    return planned


def _check_jobs_can_start(runs: list[RunSpec], plugins: list[str], backbone: object) -> None:
    if any(":" in spec.config.settings.device for spec in runs):
        raise PyvilError("a sweep hands out the GPUs itself: choose them with CUDA_VISIBLE_DEVICES")
    if own := [s.name for spec in runs for s in spec.config.stages if s.code and not plugins]:
        raise PyvilError(f"the jobs cannot import '{own[0]}': give its file as plugin")
    if not isinstance(backbone, str | os.PathLike | None):
        raise PyvilError("a sweep takes a backbone by name or folder, not as a module")


def _readable(data: Data, runs: list[RunSpec], target: str) -> tuple[Data, dict[str, str]]:
    """The images that can be read, and the fingerprints by which the sweep knows its data."""
    # Each run fits its own intensity mapping; this one only serves to find unreadable files.
    reading = runs[0].config.settings.model_dump(include={"intensity", "bands", "frame", "bags"})
    reading["skip_unreadable"] = all(spec.config.settings.skip_unreadable for spec in runs)
    readable, _ = prepare(data, **reading)
    prints = readable.fingerprints()
    for question, setting in questions_of(target).items():
        part, _ = prepare(load_data(data, **keywords_for(setting)), **reading)
        prints |= {f"{question}/{name}": each for name, each in part.fingerprints().items()}
    return readable, prints


def _finish(planned: Sweep, runs: list[RunSpec], worker: Worker, resources: Resources) -> None:
    """Do the runs that are left, and warn of any that fail."""
    layout = Layout(planned.path)
    _discard_damaged(layout, [spec.name for spec in runs])
    pending = [spec for spec in runs if not layout.is_finished(spec.name)]
    say(f"{len(runs)} runs, of which {len(runs) - len(pending)} are finished")
    remove(layout.root, [f"logs/{spec.name}.failed" for spec in pending])
    if pending:
        use_gpus = any(spec.config.settings.device != "cpu" for spec in runs)
        execute(pending, worker, resources, use_gpus)
    remove(layout.root, [layout.unfinished.name])
    if failures := planned.failures:
        lines = [f"{name}: {why}\n    log: {layout.log(name)}" for name, why in failures.items()]
        shown = listing(lines, 10, "\n  ")
        warn(f"{len(failures)} of {len(runs)} runs failed; run again to retry them:\n  {shown}")
    else:
        layout.discard_stages()


def _from_file(config: str | Path | None, budget: str | None) -> dict[str, Any]:
    values = read_config_file(config) if config else {}
    budgets = values.pop("budgets", {})
    if budget is not None and budget not in budgets:
        raise unknown("budget", budget, budgets or ["(the config has none)"])
    return values | budgets.get(budget, {})


def _stored(layout: Layout, overwrite: bool) -> Sweep | None:
    if layout.manifest.exists() and not is_manifest(layout.manifest):
        raise PyvilError(f"{layout.manifest} is in the way, and may be yours. Use another folder.")
    try:
        return load_sweep(layout.root) if layout.manifest.exists() else None
    except PyvilError:
        if overwrite:
            return None
        raise


def _earlier_configs(old: Sweep) -> dict[str, list[Config]]:
    """What each variant's trials were first planned with. Format 1 kept that only in its runs."""
    if stored := read_json(Layout(old.path).manifest).get("configs"):
        return {name: list(map(Config.from_json, each)) for name, each in stored.items()}
    found: dict[str, dict[int, Config]] = defaultdict(dict)
    for job in old.jobs:
        with suppress(PyvilError):
            folder = RunFolder(Layout(old.path).run(job.run))
            if job.trial not in found[job.variant] and (
                run := folder.finished() or folder.pending()
            ):
                stages = [replace(stage, code=stage.method.code) for stage in run.config.stages]
                found[job.variant][job.trial] = replace(run.config, stages=stages)
    return {name: list(each.values()) for name, each in found.items()}


def _write_manifest(
    planned: Sweep, runs: list[RunSpec], earlier: dict[str, list[Config]], owned: list[str]
) -> None:
    specs = {spec.name: spec for spec in runs}
    configs = defaultdict(list, {name: list(each) for name, each in earlier.items()})
    for job in {(job.variant, job.trial, job.question): job for job in planned.jobs}.values():
        config = specs[job.run].config
        if all(config.differences(known, ["seed"]) for known in configs[job.variant]):
            configs[job.variant].append(config)
    manifest = {
        "format_version": FORMAT_VERSION,
        "selection": planned.selection,
        "data": planned.data,
        "jobs": list(map(asdict, planned.jobs)),
        "configs": {name: [c.to_json() for c in each] for name, each in configs.items()},
        "retired": sorted(set(owned) - specs.keys()),  # made by a plug-in's earlier code
    }
    write_json(Layout(planned.path).manifest, manifest)


def _other_content(planned: Sweep, old: Sweep | None) -> str | None:
    if old is None:
        return "other files" if any(planned.path.glob("[!.]*")) else None
    if old.data != planned.data:
        return "a sweep over other data"
    # After the dot comes the digest of an edited plug-in, whose runs are made beside the old ones.
    started = {name.partition(".")[0] for name, folder in old.runs.items() if folder.exists()}
    is_other = started - {name.partition(".")[0] for name in planned.runs}
    return "a sweep with other settings" if is_other else None


def _discard_damaged(layout: Layout, names: list[str]) -> None:
    sound = set()
    for name in filter(layout.is_finished, names):
        try:
            manifest = read_manifest(folder := layout.run(name))
            for file, checksum in manifest["files"].items():
                # Runs share a backbone by hard links, and once is enough to read it.
                key = (folder / file).exists() and (folder / file).stat().st_ino, checksum
                if key not in sound:
                    verified(folder, manifest, file)
                    sound.add(key)
        except PyvilError as error:
            if "Upgrade pyvil" in str(error):
                raise
            warn(f"{str(error).removesuffix(' Restore it from a copy.')} It is made again.")
            RunFolder(folder).discard()


def _prepare(runs: list[RunSpec], data: Data, resources: Resources) -> None:
    """Load each backbone here, so that a bad one stops everything at once and a good one is
    downloaded once. On local CPUs, also extract its features now, with all the cores. This
    process never touches a GPU, whose memory it would hold for the whole sweep."""
    prepared = set()
    for spec in runs:
        config, s = spec.config, spec.config.settings
        key = json.dumps(s.model_dump(include={*FIXED, "precision", "augment"}))
        if key not in prepared:
            prepared.add(key)
            on_cpu = s.device == "cpu" or (s.device == "auto" and not torch.cuda.device_count())
            learner = new_learner(replace(config, runtime={"device": "cpu"}), None, data)
            if resources.cluster == "local" and on_cpu and config.tuning.is_frozen:
                set_precision(learner, s.precision, "extract")
                Feed(learner, data, s, "features")

"""A run from summaries alone."""

import copy
import itertools
import os
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import nn

from pyvil.analysis.calibration import Calibration
from pyvil.analysis.safeguards import warn_of_lost_safeguards
from pyvil.analysis.target import Target, target_named
from pyvil.consortium.summarize import backbone_identity, header_for
from pyvil.consortium.summary_file import PanelSummary, SiteSummary, load_summary
from pyvil.data.fitted_reading import Reading
from pyvil.data.indexing.index import check_spelling, natural_order
from pyvil.data.indexing.labels import near_class
from pyvil.errors import PyvilError, listing, warn
from pyvil.files import fingerprint
from pyvil.fitting.partition import refuse_confounding
from pyvil.fitting.source_findings import with_closed_form
from pyvil.methods.discriminant import fit_discriminant
from pyvil.methods.learner import Learner, tensor_digest
from pyvil.models.sites import Summary
from pyvil.runs.chain import Chain, Step
from pyvil.runs.ledger import TRAINING, Entry
from pyvil.runs.panel import Panel, is_panel, make_panel
from pyvil.runs.predictor import Predictor
from pyvil.runs.record import Provenance, Record
from pyvil.runs.run import Run
from pyvil.runs.simulation import simulated_forecast
from pyvil.runs.storage import as_run, folder_for, open_panel, store
from pyvil.training.config import Config
from pyvil.training.networks import build_learner


def combine(
    *parts: Any,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    backbone: str | nn.Module | None = None,
    distinct_classes: bool = False,
    device: str = "auto",
) -> Any:
    """A run from summaries, or a run grown by further sites or classes, without any image.

    It predicts what ``train(method="discriminant")`` would on all the images, in whatever order
    and in however many steps the parts come. A run of another method took its views of other
    images, and so gives nearly that.

    :param parts: summaries or their files, and runs over a frozen backbone or their folders.
        Those of findings give a :class:`Panel`.
    :param backbone: where the summaries' backbone is here, if their name for it does not say.
    :param distinct_classes: names that look like slips for each other are different classes.

    >>> run = pyvil.combine(pyvil.summarize(data["a"]), pyvil.summarize(data["b"]))
    >>> list(pyvil.combine(run, pyvil.summarize(data["c"])).domain_guides)
    ['a', 'b', 'c']
    """
    if len(parts) == 1 and isinstance(parts[0], list | tuple):
        parts = tuple(parts[0])
    if not parts:
        raise PyvilError("there is nothing to combine: pass the files of `pyvil summarize`")
    opened = [_open(part, device) for part in parts]
    if any(isinstance(part, Panel | PanelSummary) for part in opened):
        options = {"backbone": backbone, "overwrite": overwrite, "device": device}
        return _combine_each(opened, out, options)
    runs = [part for part in opened if isinstance(part, Run)]
    folder = None if out is None else folder_for(out, overwrite, *runs)
    summaries = [_of_run(part) if isinstance(part, Run) else part for part in opened]
    summaries.sort(key=lambda part: (part.header.sites, part.header.classes))
    for first, second in itertools.combinations(summaries, 2):
        _check_alike(first, second)
        _check_names(first, second, distinct_classes)
        _check_distinct(first, second)
    _warn_of_other_settings([part for part in opened if isinstance(part, SiteSummary)])
    total, classes = total_of(summaries)

    config = _config(summaries, len(classes), device)
    kind, argument = target_named(config.settings.target)
    target = kind(classes, argument, all(part.is_numbered for part in summaries))
    learner = _learner(summaries[0], config, target, runs, backbone)
    fit_discriminant(learner, total, config.settings)
    reading = Reading.from_dict(summaries[0].header.reading)
    predictor = with_closed_form(Predictor(learner, target, config.settings, reading=reading))
    assert predictor.sources is not None
    if learner.model.pooling is not None:  # For a bag's evidence. It still takes the plain mean.
        weight = predictor.sources.model.discriminant()[0].to(learner.device)
        learner.model.pooling.weight.copy_(weight / learner.model.standardize.std)
    return store(Run(predictor, _record(predictor, total, config, _used(opened))), folder)


def _record(
    predictor: Predictor, total: Summary, config: Config, used: tuple[Entry, ...]
) -> Record:
    """Such a run knows its data by the summary alone."""
    assert predictor.sources is not None
    counts = pd.DataFrame(total.counts.long().numpy(), total.sites, predictor.classes)
    prints = {
        site: fingerprint(predictor.classes, row.tolist(), tensor_digest({"means": means}))
        for site, row, means in zip(total.sites, total.counts, total.means)
    }
    noise = tensor_digest({"images": total.scatter, "views": total.view_scatter})
    forecast, images = simulated_forecast(predictor.sources.model), int(total.counts.sum())
    found = {"forecast": forecast and asdict(forecast), "images": images, "labels": images}
    step = Step("combine", {}, {"data": prints, "noise": noise}, config, found, used)
    provenance = Provenance(list(total.sites), [], prints, None, counts.to_dict("index"))
    return Record(Chain((step,)), predictor.learner.digest(), provenance)


def _used(parts: Sequence[SiteSummary | Run]) -> tuple[Entry, ...]:
    """All the runs' source images are now trained on, as are those of the summaries."""
    headers = [part.header for part in parts if isinstance(part, SiteSummary)]
    sites = sorted({site for header in headers for site in header.sites})
    filters = sorted(header.pictures for header in headers if header.pictures)
    ledgers = [part.record.ledger.of_sources() for part in parts if isinstance(part, Run)]
    earlier = [replace(entry, use=TRAINING) for ledger in ledgers for entry in ledger.entries]
    return *earlier, Entry(TRAINING, summarised=sites, filters=filters)


def _combine_each(parts: list[Any], out: Any, options: dict[str, Any]) -> Panel:
    """Each finding, from the parts that have it."""
    if not all(isinstance(part, Panel | PanelSummary) for part in parts):
        raise PyvilError("only some of these are of findings. Summarize with the same settings.")

    def make(name: str, folder: Path | None) -> Run:
        own = [part.questions[name] for part in parts if name in part.questions]
        return combine(*own, out=folder, **options)

    fullest_first = sorted(parts, key=lambda part: -len(part.questions))
    names = dict.fromkeys(name for part in fullest_first for name in part.questions)
    return make_panel(list(names), make, out, options["overwrite"])


def _open(part: Any, device: str) -> Any:
    if isinstance(part, SiteSummary | PanelSummary):
        return part
    if isinstance(part, str | os.PathLike) and not Path(part).is_dir():
        return load_summary(part)
    return open_panel(part, device) if is_panel(part) else as_run(part, device)


def _of_run(run: Run) -> SiteSummary:
    """What the run keeps of its sources, back in the units of its backbone."""
    name, predictor, standardize = str(run.path or "a run"), run.predictor, run.model.standardize
    if predictor.sources is None:
        raise PyvilError(f"{name} keeps no summary of its sources. Summarize those.")
    if (pooling := run.model.pooling) is not None and (pooling.attends or pooling.worth):
        raise PyvilError(f"{name} pools bags in its own way, so no further site's summary fits it")
    if run.record.config.tuning.trains or standardize.read is not None:
        raise PyvilError(
            f"{name} has changed its features in training, so no further site's summary fits them. "
            "Summarize its sources, and combine those."
        )
    if run.config["method"] != "discriminant":
        warn(
            f"{name} gives its summary of its sources. What {run.config['method']} learnt is lost."
        )
    if run.adaptation:
        warn(f"combining leaves out the adaptation of {name} to a site: adapt the new run again")
    warn_of_lost_safeguards(run.calibration, Calibration(), "the combined run")
    kept = predictor.sources.model.summary
    classes = predictor.source_target.classes
    header = header_for(
        predictor.learner, predictor.settings, predictor.reading, list(kept.sites), classes
    )
    raw = kept.mapped(standardize.std.cpu(), standardize.mean.cpu())
    return SiteSummary(header, raw, name, run.target.is_numbered)


def _check_alike(first: SiteSummary, second: SiteSummary) -> None:
    def described(part: SiteSummary) -> dict[str, Any]:
        settings, reading = part.header.settings, Reading.from_dict(part.header.reading)
        return {
            "backbones": f"{settings['backbone']} (weights {part.header.backbone[:8]})",
            "image sizes": settings["backbone"] and settings["image_size"],
            "numbers of features": part.statistics.means.shape[-1],
            "readings of the images": reading.describe(),
            "targets": _target_of(part),
            "units": "bags" if reading.bags else "images",
            "features": reading.columns or "unnamed ones",
        }

    ours, theirs = described(first), described(second)
    if first.header.backbone == second.header.backbone:  # One model may go by several names.
        del ours["backbones"]
    for what, value in ours.items():
        if value != theirs[what]:
            shown = [value, theirs[what]]
            if what == "features":  # From where they part.
                start = next((i for i, (a, b) in enumerate(zip(*shown)) if a != b), 0)
                shown = [listing(v[start:], 3) if isinstance(v, tuple) else v for v in shown]
            raise PyvilError(
                f"{first.name} and {second.name} have different {what}: {shown[0]}, and "
                f"{shown[1]}. Every site must summarize with the same settings."
            )


def _check_names(first: SiteSummary, second: SiteSummary, distinct_classes: bool) -> None:
    classes = [{*part.header.classes} for part in (first, second)]
    try:
        check_spelling(classes[0] | classes[1], "classes")
        check_spelling({*first.header.sites, *second.header.sites}, "sites")
        for name in [] if distinct_classes else sorted(classes[1] - classes[0]):
            if near := _other_spelling(name, classes[0] - classes[1]):
                raise PyvilError(
                    f"the classes '{near}' and '{name}' look like one. Give them one spelling if "
                    "they are the same, or pass `distinct_classes` if not."
                )
    except PyvilError as error:
        raise PyvilError(f"in {first.name} and {second.name}, {error}") from error


def _other_spelling(name: str, classes: set[str]) -> str | None:
    def plain(text: str) -> str:
        """Without accents, inner separators, leading zeros, or the first vowel of oe and ae."""
        passed = r"[\u0300-\u036f]|(?<=\w)[ _-](?=\w)|(?<![\d.])0+(?=\d)|[oa](?=e)"
        return re.sub(passed, "", unicodedata.normalize("NFKD", text).casefold())

    if twins := sorted(other for other in classes if plain(other) == plain(name)):
        return twins[0]
    near = near_class(name, classes)
    # A prefix makes another word, as in 'abnormal' or 'promyelocyte'.
    return None if near is None or name.endswith(near) or near.endswith(name) else near


def _warn_of_other_settings(parts: Sequence[SiteSummary]) -> None:
    """These shift a site's statistics without making them unusable."""
    for setting in ("views", "precision"):
        found = {
            p.header.settings.get(setting): p.name for p in parts if p.header.settings["backbone"]
        }
        if len(each := [f"{v} in {name}" for v, name in found.items() if v is not None]) > 1:
            warn(
                f"the sites differ in `{setting}`: {listing(each)}. The run may take that for a "
                "difference between their images. Summarize with the same settings."
            )


def _check_distinct(first: SiteSummary, second: SiteSummary) -> None:
    ours, theirs = (part.statistics.means[part.statistics.counts > 0] for part in (first, second))
    is_copy = (
        torch.cdist(ours.double(), theirs.double()) <= 1e-5 * ours.norm(dim=1)[:, None]
    ).any()
    if is_copy or set(first.header.folders) & set(second.header.folders):
        raise PyvilError(
            f"{first.name} and {second.name} summarise the same images. Pass them once."
        )
    shared = (first.counts * second.counts).stack()
    if len(shared := shared[shared > 0]):
        site, label = shared.index[0]
        raise PyvilError(
            f"{first.name} and {second.name} both have '{label}' at the site {site}, and some "
            "images may be in both. Pass one of them. If these are two sites, name them apart with "
            "`pyvil summarize --site`."
        )
    if sites := sorted({*first.header.sites} & {*second.header.sites}):
        warn(f"{first.name} and {second.name} both name the site {sites[0]}, and are taken as one")


def total_of(parts: Sequence[SiteSummary]) -> tuple[Summary, list[str]]:
    classes = natural_order({name for part in parts for name in part.header.classes})
    kind, argument = target_named(_target_of(parts[0]))
    classes = kind.classes_for(classes, argument)
    sites = natural_order({name for part in parts for name in part.header.sites})
    total = Summary.total(
        part.statistics.with_classes(list(map(classes.index, part.header.classes)), len(classes))
        for part in parts
    ).of_sites(sites)
    if len(classes) < 2:
        raise PyvilError(f"the summaries have only the class '{classes[0]}'")
    refuse_confounding(pd.DataFrame(total.counts.numpy(), sites, classes).loc[:, lambda c: c.any()])
    return total, classes


def _target_of(part: SiteSummary) -> str:
    return str(part.header.settings.get("target", Target.name))


def _config(parts: Sequence[SiteSummary], classes: int, device: str) -> Config:
    first, width = parts[0].header.settings, parts[0].statistics.means.shape[-1]
    options = {"method": "discriminant", "backbone": first["backbone"], "device": device}
    options |= {"target": first["target"]} if "target" in first else {}
    options |= {"bags": bags} if (bags := parts[0].header.reading.get("bags")) else {}
    if first["backbone"] is None:
        return Config.resolve(options, width, classes)
    options |= {n: first.get(n, 0) for n in ("backbone_options", "depths", "image_size", "seed")}
    options["views"] = int(any(part.statistics.views for part in parts))
    return Config.resolve(options, None, classes)


def _learner(
    summary: SiteSummary, config: Config, target: Target, runs: list[Run], given: Any
) -> Learner:
    """A run lends its backbone, so that growing it needs no download."""
    if given is None and runs and config.settings.backbone:
        given = copy.deepcopy(runs[0].predictor.learner.backbone)
    elif isinstance(given, os.PathLike):
        given = os.fspath(given)
    width = summary.statistics.means.shape[-1]
    try:
        learner = build_learner(config, given, target, None if config.settings.backbone else width)
    except PyvilError as error:
        advice = "If it lies here under another name, pass that as `backbone`."
        raise PyvilError(f"for {summary.name}, {error} {advice}") from error
    is_same = backbone_identity(learner) == summary.header.backbone
    if not is_same or len(learner.model.standardize.mean) != width:
        raise PyvilError(
            f"{summary.name} was made with other weights than {config.settings.backbone} has here. "
            "Pass the very same as `backbone`; NAME@REVISION pins a model of the hub."
        )
    return learner

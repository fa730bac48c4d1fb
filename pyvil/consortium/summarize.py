"""The one command that a site runs on its own images."""

import os
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from torch import nn

from pyvil.analysis.metrics import group_codes
from pyvil.analysis.target import Target, keywords_for, questions_of
from pyvil.consortium.summary_file import SHARED_SETTINGS, PanelSummary, SiteSummary, SummaryHeader
from pyvil.data.audit import prepare
from pyvil.data.fitted_reading import Reading
from pyvil.data.indexing.columns import take_columns
from pyvil.data.indexing.index import Data
from pyvil.data.indexing.yes_no_labels import of_finding
from pyvil.data.loading import is_table, load_data, load_findings, load_site
from pyvil.errors import PyvilError, counted, listing, warn
from pyvil.files import check_output, fingerprint
from pyvil.methods.learner import Learner, tensor_digest
from pyvil.models.backbones.committee import seats
from pyvil.models.sites import Summary
from pyvil.runs.panel import about
from pyvil.runs.picture_filter import filter_of
from pyvil.settings import FEATURE_SETTINGS, Settings
from pyvil.training.networks import new_learner, set_precision
from pyvil.training.options import gather_options, refuse_ignored, refuse_other_settings, resolve
from pyvil.training.summarising import site_summaries

#: A mean of fewer distinct images, or of fewer patients, is nearly one of them.
LEAST_IMAGES, LEAST_PATIENTS = 5, 3
#: The most that one image may weigh in any mean that follows from those of several findings.
_MOST_LEVERAGE = 0.45
_VAGUE_NAMES = ("data", "dataset", "images", "labels", "manifest", "site", "train")
#: Entries of a backbone's spec that say what it computes from its weights.
_RULES = ("kind", "mean", "std", "bgr", "pooling", "registers", "depths")


def summarize(
    data: Any,
    out: str | os.PathLike[str] | None = None,
    *,
    site: str | None = None,
    skip_small_classes: bool = False,
    config: str | Path | None = None,
    **settings: Any,
) -> Any:
    """What a site shares in place of its images, for :func:`pyvil.combine`.

    It gives a :class:`SiteSummary`, or for ``findings`` one of each. A bag counts as the plain mean
    of its images, since no site alone can learn which of them decide at all the others.

    :param data: a folder ``<class>/<image>``, a table with ``path`` and ``label``, or anything that
        :func:`load_data` takes.
    :param site: its name; by default, that of the folder, the table or its domain.
    :param skip_small_classes: leave out a class of under 5 images or 3 patients, and go on.
    :param settings: ``preset``, and those of :func:`pyvil.train` that shape the features, such as
        ``backbone`` and ``image_size``. Every site must give the same.

    >>> int(pyvil.summarize(data["a"]).counts.loc["a"].sum())
    60
    """
    columns = take_columns(settings)
    options = gather_options(config, settings, preset=settings.pop("preset", None))
    refuse_other_settings(options, (*FEATURE_SETTINGS, "target", "bags"), "a summary")
    target = options.get("target", Target.name)
    if out is not None:
        check_output(out, [data] if isinstance(data, str | os.PathLike) else [])
    data = load_own_data(data, site, **columns, **keywords_for(target))
    if questions := questions_of(target):
        summary: Any = _of_findings(data, questions, options, skip_small_classes)
    else:
        summary = _summary(data, options, skip_small_classes)[0]
    if out is not None:
        summary.save(out)
    return summary


def _of_findings(
    data: Data, questions: Mapping[str, str], options: dict[str, Any], skip_small: bool
) -> PanelSummary:
    parts, cells = {}, []
    for name, setting in questions.items():
        if of_finding(data, name).labelled.any():
            own = load_data(data, **keywords_for(setting))
            with about(name):
                parts[name], used = _summary(own, options | {"target": setting}, skip_small)
            cells.append(pd.crosstab(used.pictures, [used.table["domain"], used.table["label"]]))
    if not parts:
        raise PyvilError(f"no image has a label of {listing(list(questions))}")
    # The means of two sets of images that differ in one give that one away.
    members = pd.concat(cells, axis=1).fillna(0).to_numpy(float)
    if (members * np.linalg.pinv(members).T).sum(1).max() > _MOST_LEVERAGE:
        raise PyvilError(
            "two findings are marked alike in all but one or two images, whose features would "
            "follow from their summaries. Leave those images out, or one of the findings."
        )
    return PanelSummary(parts)


def _summary(data: Data, options: dict[str, Any], skip_small: bool) -> tuple[SiteSummary, Data]:
    """With the images that it is of."""
    chain = resolve(options | {"method": "discriminant"}, data)
    refuse_ignored([chain])
    data, reading = read_own_data(data, chain.settings, skip_small)
    module = options["backbone"] if isinstance(options.get("backbone"), nn.Module) else None
    learner = new_learner(chain, module, data)
    set_precision(learner, chain.settings.precision, "extract")
    header = header_for(learner, chain.settings, reading, data.domains, data.classes)
    marks = {"folders": _folder_digests(data), "pictures": filter_of(data.pictures.tolist())}
    precision = {"precision": "bf16" if learner.backbone.autocast else "fp32"}
    header = header.model_copy(update=marks | {"settings": header.settings | precision})
    each = site_summaries(learner, data, chain.settings, data.classes)
    return SiteSummary(header, Summary.total(each), is_numbered=data.is_numbered), data


def load_own_data(source: Any, site: str | None, **columns: Any) -> Data:
    """Labelled data, whose table need not name its one site."""
    try:
        data = load_data(source, **columns)
    except PyvilError as error:
        if "class folder" in str(error):
            raise PyvilError(f"{source} must hold a folder for each class, even for one") from error
        if "domain" not in str(error) or not (is_table(source) or isinstance(source, tuple)):
            raise
        if names := columns.pop("findings", None):
            finding = columns.pop("finding", None)
            found = load_findings(source, names, **columns)
            found = of_finding(found, finding) if finding else found
            data = load_site(found.select(found.labelled))
        else:
            data = load_site(source, **columns)
        if not data.labelled.all():
            raise PyvilError(f"{data.table['path'][~data.labelled].iloc[0]} has no label") from None
        if site is None and not isinstance(source, str | os.PathLike):
            raise PyvilError("the data does not name its site: give that name as `site`") from None
        site = Path(source).stem if site is None else site
    if site is None:
        if vague := [name for name in data.domains if name.casefold() in _VAGUE_NAMES]:
            warn(f"the site is called '{vague[0]}', as another may be. Name it with `site`.")
        return data
    if len(data.domains) > 1 or not site.strip():
        raise PyvilError(
            f"`site` is the name of one site, and the data has {listing(data.domains)}"
        )
    name = unicodedata.normalize("NFC", site.strip())
    table = data.table.assign(domain=name).astype({"domain": object})
    return Data(table, None, data.left_out, data.passed_over, data.barren)


def read_own_data(data: Data, settings: Settings, skip_small: bool) -> tuple[Data, Reading]:
    """The images that may be summarised, and how they are read."""
    if data.left_out:
        warn(f"{counted(len(data.left_out), 'image')} in no class folder will be left out")
    options = settings.model_dump(
        include={"intensity", "bands", "frame", "bags", "skip_unreadable"}
    )
    data, reading = prepare(data, **options)
    if reading.intensity and reading.windows:
        raise PyvilError(
            "these images need an intensity mapping, and one that each site fitted for itself "
            "would differ. Agree on one, and give it as `intensity`. This site's would be "
            "{:.6g}:{:.6g}.".format(*reading.intensity)
        )
    data = data.select(data.table["split"] != "test")
    table = data.table.assign(picture=data.pictures, patient=group_codes(data.table["group"]))
    sizes = table.groupby(["domain", "label"])[["picture", "patient"]].transform(_effective_count)
    is_small = (sizes["picture"] < LEAST_IMAGES) | (sizes["patient"] < LEAST_PATIENTS)
    small = listing(sorted({f"'{r.label}' at {r.domain}" for r in table[is_small].itertuples()}))
    fault = (
        f"under {LEAST_IMAGES} distinct images or {LEAST_PATIENTS} patients make up most of {small}"
    )
    if is_small.all() or (is_small.any() and not skip_small):
        raise PyvilError(
            f"{fault}, so that mean would be nearly one image or patient. Add images, or leave "
            "such classes out with `skip_small_classes`."
        )
    if is_small.any():
        warn(f"{fault}, which is left out")
    return data.select(~is_small), reading


def _folder_digests(data: Data) -> list[str]:
    """One digest of all the pictures of each class at each site."""
    cells = data.table.groupby(["domain", "label"])["example"]
    return sorted(fingerprint(sorted({each.picture for each in cell})) for _, cell in cells)


def _effective_count(names: pd.Series) -> int:
    """How many equally common values these are worth, so that one with most rows counts as one."""
    return round(1 / (names.value_counts(normalize=True) ** 2).sum())


def header_for(
    learner: Learner, settings: Settings, reading: Reading, sites: list[str], classes: list[str]
) -> SummaryHeader:
    values = settings.model_dump(mode="json", include={*SHARED_SETTINGS, "views", "seed"})
    values |= {} if settings.target == Target.name else {"target": settings.target}
    values["backbone"] = settings.backbone and _without_folders(settings.backbone)
    return SummaryHeader(
        sites=sites,
        classes=classes,
        settings=values,
        backbone=backbone_identity(learner),
        reading=reading.to_dict(),
        folders=[],
    )


def _without_folders(backbone: str) -> str:
    """A folder's place is nobody's business."""
    named = [(Path(n).resolve().name if Path(n).is_dir() else n, *at) for n, at in seats(backbone)]
    return ",".join(":".join(map(str, each)) for each in named)


def backbone_identity(learner: Learner) -> str:
    """The same wherever the weights came from, and under any version of their library."""
    backbone = learner.backbone
    rules = [backbone.spec.get(name) for name in _RULES]
    for spec in backbone.spec.get("networks", ()):
        rules.append([spec.get(name) for name in (*_RULES, "stages")])
    return fingerprint(rules, tensor_digest(backbone.stored_weights()))

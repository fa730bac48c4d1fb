"""Fitting a run to one new site."""

import os
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, cast

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyvil.analysis.safeguards import Promises
from pyvil.data.indexing.index import (
    ANSWERED,
    EXAMPLE,
    PICKED,
    REFERRED,
    Data,
    Row,
    check_spelling,
)
from pyvil.data.indexing.merging import UNNAMED_SITE
from pyvil.data.indexing.yes_no_labels import NO, YES
from pyvil.errors import PyvilError, counted, listing, unknown, warn
from pyvil.files import fingerprint
from pyvil.new_site.adapted_run import Given, for_mix, for_site, refuse_promises
from pyvil.new_site.class_mix import read_mix, read_rates
from pyvil.new_site.missing_sources import with_sources
from pyvil.progress import say
from pyvil.runs.chain import Step
from pyvil.runs.each_finding import derive_each, for_panels
from pyvil.runs.panel import Panel
from pyvil.runs.run import Run
from pyvil.runs.scoring import Scored, score_site
from pyvil.runs.site import Site
from pyvil.runs.site_memory import SiteMemory
from pyvil.runs.storage import already_made, as_run, folder_for, store


def _adapt_each(
    command: Any, panel: Panel, *site: Any, class_mix: Any = None, **options: Any
) -> Panel:
    rates = {} if class_mix is None else read_rates(class_mix, panel.classes)
    own = {name: {"class_mix": {NO: 1 - rate, YES: rate}} for name, rate in rates.items()}
    return derive_each(command, panel, *site, each_own=own, **options)


@for_panels(_adapt_each)
def adapt(
    run: Run | str | Path,
    *site: Any,
    class_mix: Mapping[Any, float] | str | None = None,
    new_class: str | Sequence[str] = (),
    afresh: bool = False,
    new_patients: bool = False,
    domain: str | None = None,
    labels: int | None = None,
    data: Any = None,
    seed: int = 0,
    skip_unreadable: bool = False,
    device: str = "auto",
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    **promises: Any,
) -> Run:
    """A run for one site, from its unlabelled images, its class mix, some labels, or all three.

    With labels it is cross-validated and calibrated too; ``adaptation`` says what came of it.
    The labels of a random sample from :func:`pyvil.suggest` are withheld, and score the result.
    A run that was adapted before adds all this to what it has, and needs no earlier file.

    :param site: what :func:`pyvil.load_site` takes: folders, CSV files, tables or arrays.
    :param class_mix: each class's share or count at the site, as a dict or as ``"a=3,b=1"``.
        For findings it is the rate of any of them. It may come alone, without images.
    :param new_class: one or more classes that the run lacks, to teach it from the site's labels.
    :param afresh: forget what the run has from any site.
    :param new_patients: as for :func:`pyvil.check`.
    :param domain: in place of ``site``, rehearse on this held-out domain.
    :param labels: how many of that domain's labels to show, drawn by ``seed``.
    :param data: the run's data, if it has moved. A rehearsal needs it, and so does a run
        that keeps nothing of its sources.
    :param promises: ``coverage``, ``max_error``, ``confidence``, ``per_class``, ``positive`` and
        ``sensitivity``, as for :func:`pyvil.calibrate`.

    >>> run = pyvil.train(data, "erm", "d", steps=20)
    >>> pyvil.adapt(run, domain="d", data=data, class_mix="0=1,1=1,2=1").adaptation.given
    '60 images, none of them labelled, and their class mix'
    """
    parent = as_run(run, device)
    folder = None if out is None else folder_for(out, overwrite, parent)
    if strange := sorted(promises.keys() - vars(Promises()).keys()):
        raise unknown("setting", strange[0], vars(Promises()))
    run, wanted = _with_classes(parent, new_class, afresh), Promises(**promises)
    wanted.check(run.target)
    earlier = None if afresh else parent.predictor.memory
    stated = None if class_mix is None else read_mix(class_mix, run.classes)
    mix = _remembered_mix(parent, run.classes) if stated is None and not afresh else stated
    settings: dict[str, Any] = {
        "class_mix": None if stated is None else stated.tolist(),
        "seed": seed,
        "promises": wanted.facts(),
        "limit": wanted.max_error,
        "afresh": afresh,
        "new_classes": [
            name for name in run.predictor.taught if afresh or name not in parent.classes
        ],
    }

    if is_mix_alone := stated is not None and not site and domain is None and labels is None:
        found, digests = _no_images(), dict[str, str | None](site=None)
    else:
        rehearsal: dict[str, Any] = {"domain": domain, "labels": labels, "data": data, "seed": seed}
        found = run.open_site(site, skip_unreadable=skip_unreadable, **rehearsal)
        found = replace(found, is_locked=False) if new_patients else found
        if len(found) < 2 and earlier is None:
            raise PyvilError("one image says nothing of a site. Pass more: about 100 serve well.")
        settings["unchecked_patients"], digests = found.has_unchecked_patients, _digests(found)
    run = Run(run.predictor, run.record.then(Step("adapt", settings, digests)))
    _check_site(_shown(found).data, earlier, run, settings["new_classes"], mix, wanted)
    if finished := already_made(run, folder):
        return finished
    _check_nothing_is_lost(parent, found, afresh)

    run, name = with_sources(run, data, domain), _name(parent, found, afresh)
    if not is_mix_alone:
        say(f"Adapting to {counted(len(found), 'image')}")
        run, scored = _audited(
            run, parent, _marking_examples(found, settings["new_classes"]), afresh
        )
        given = Given(_shown(scored.site), scored.embeddings, earlier, mix, name)
    elif earlier:
        given = Given(found, earlier.embeddings[:0], earlier, mix, name)
    else:
        return store(for_mix(run, cast(Tensor, stated)), folder)
    return store(for_site(run, given, wanted, seed), folder)


def _audited(run: Run, parent: Run, site: Site, afresh: bool) -> tuple[Run, Scored]:
    """The run, with what the site's labels show of its parent's promise; and the site as scored."""
    scored = score_site([parent], site)[0]
    if afresh:  # The earlier labels are free again.
        scored = replace(scored, site=replace(scored.site, uses=run.record.ledger.uses(site.data)))
    elif audit := scored.audit:
        say(f"Before adapting: {audit}")
        run = Run(run.predictor, run.record.finding(audit=asdict(audit)))
    return run, scored


def _with_classes(run: Run, new: str | Sequence[str], afresh: bool) -> Run:
    """The run, as far as its classes go, once it has been taught these."""
    target = run.predictor.source_target
    given = [new] if isinstance(new, str | int) else new
    names = [unicodedata.normalize("NFC", str(name).strip()) for name in given]
    if known := [name for name in names if name in ("", *target.classes)]:
        raise PyvilError(f"'{known[0]}' is no new class: the run has {listing(run.classes)}")
    taught = tuple(dict.fromkeys([*(() if afresh else run.predictor.taught), *names]))
    check_spelling({*target.classes, *taught}, "classes")
    predictor = replace(run.predictor, target=target.with_classes(taught), taught=taught)
    return Run(predictor, run.record)


def _remembered_mix(run: Run, classes: list[str]) -> Tensor | None:
    if not run.adaptation or not run.adaptation.mix_given:
        return None
    if classes != run.classes:
        warn("the class mix that was stated before lacks the new class, and is left out")
        return None
    return torch.tensor([run.adaptation.mix[name] for name in classes])


def _no_images() -> Site:
    return Site.of(Data(pd.DataFrame(columns=Row._fields, dtype=object)), np.zeros(0, object))


def _name(run: Run, site: Site, afresh: bool) -> str:
    """A site keeps its name when later files do not give it."""
    earlier = run.adaptation.site if run.adaptation and not afresh else UNNAMED_SITE
    name = next((name for name in site.data.domains if name != UNNAMED_SITE), earlier)
    if earlier not in (name, UNNAMED_SITE) and run.predictor.memory:
        warn(
            f"these images of '{name}' join those of '{earlier}'. For another site, pass `afresh`."
        )
    return name


def _shown(site: Site) -> Site:
    """Without the labels of a random sample, or the corrections of its patients' other images."""
    spared = site.labelled_as(REFERRED) & site.with_relatives(site.sampled)
    unlabelled = site.data.with_labels(site.data.table["label"].mask(spared, ""))
    return replace(site, data=unlabelled).hiding(site.sampled)


def _marking_examples(site: Site, new_classes: list[str]) -> Site:
    """Where most labels are of the class that is being taught, they were sought out."""
    unmarked = site.labelled_as("")
    examples = unmarked & site.data.table["label"].isin(new_classes).to_numpy()
    return site.marking(examples, EXAMPLE) if examples.sum() > unmarked.sum() / 2 else site


def _digests(site: Site) -> dict[str, str | None]:
    files, table = [example.digest for example in site.data.examples], site.data.table
    is_chosen = site.labelled_as(REFERRED, ANSWERED, EXAMPLE)
    return {
        "site": fingerprint(files, table[["label", "group"]].to_numpy().tolist()),
        "picks": fingerprint(site.labelled_as(PICKED).tolist()),
        "sample": fingerprint(site.sampled.tolist()) if site.sampled.any() else None,
        "corrections": fingerprint(table["drawn"].tolist()) if is_chosen.any() else None,
    }


def _check_site(
    shown: Data,
    earlier: SiteMemory | None,
    run: Run,
    new_classes: list[str],
    mix: Tensor | None,
    wanted: Promises,
) -> None:
    labels = {*shown.classes, *(earlier.images["label"] if earlier else ())} - {""}
    never = [] if mix is None else [name for name, share in zip(run.classes, mix) if not share]
    if absent := [name for name in never if name in labels]:
        raise PyvilError(
            f"the class mix gives '{absent[0]}' 0, but the site has images labelled so"
        )
    if unseen := [name for name in new_classes if name not in labels]:
        raise PyvilError(
            f"no label that may teach the run is '{unseen[0]}'. Label about 10 images so."
        )
    if not labels:
        refuse_promises(wanted)


def _check_nothing_is_lost(run: Run, site: Site, afresh: bool) -> None:
    """Before format 4, an adapted run kept nothing that could be added to."""
    had = run.adaptation
    if afresh or run.predictor.memory or not had or not had.images:
        return
    if site.data.labelled.sum() < had.labels or len(site) < had.images / 2:
        raise PyvilError(
            f"an earlier pyvil adapted this run to {had.given}, and did not keep them. Pass those "
            "files once more beside the new ones, or `afresh` to do without them."
        )
    warn("an earlier pyvil adapted this run, and kept no images: it learns from these alone")

"""Giving a run that keeps no model of its sources one, so that it can be adapted."""

from dataclasses import replace
from typing import Any

import torch

from pyvil.data.audit import require_readable
from pyvil.data.loading import load_data
from pyvil.errors import PyvilError, listing
from pyvil.fitting.source_findings import summarise
from pyvil.models.sites import SiteModel, Summary
from pyvil.progress import say
from pyvil.runs.ledger import TRAINING
from pyvil.runs.predictor import Predictor
from pyvil.runs.run import Run
from pyvil.runs.sources import Sources


def with_sources(run: Run, data: Any, rehearsed: str | None) -> Run:
    """A run that has no model of its sources gets one, from what it kept or from their data."""
    if run.predictor.sources:
        return run
    learner, target = run.predictor.learner.at_site(None), run.predictor.source_target
    predictor = replace(run.predictor, learner=learner, target=target, taught=())
    if (kept := predictor.reference) and kept.labels is not None:
        return Run(
            replace(run.predictor, sources=_from_reference(predictor, run.sources)), run.record
        )
    try:
        data = run.provenance.reload() if data is None else load_data(data)
    except PyvilError as error:
        raise PyvilError(
            f"this run keeps no summary of its sources, so adapting it needs them: {error}"
        ) from error
    data = data[run.sources or [name for name in data.domains if name != rehearsed]]
    data = require_readable(
        run.predictor.read(data.select(data.table["label"].isin(target.classes))), skip=True
    )
    if len(data.classes) < 2:
        raise PyvilError(f"the data lacks the run's classes: {listing(run.classes)}")
    say(f"Summarising {len(data):,} source images, which this run did not keep")
    is_trained = run.record.ledger.uses(data) == TRAINING
    train = data.select(is_trained) if is_trained.any() else data
    validation = data.select(~is_trained & is_trained.any())
    predictor, findings = summarise(predictor, run.record.config, train, validation)
    predictor = replace(predictor, target=run.target, taught=run.predictor.taught)
    return Run(predictor, run.record.finding(**findings))


def _from_reference(predictor: Predictor, names: list[str]) -> Sources:
    """From the few hundred embeddings of each source that serve its novelty."""
    kept, classes = (
        predictor.reference and predictor.reference.sources(),
        len(predictor.source_target.classes),
    )
    assert kept and kept.labels is not None and kept.domains is not None
    x, y, domains = kept.embeddings.float(), kept.labels, kept.domains
    summary = Summary.total(
        Summary.of(name, x[domains == index], y[domains == index], classes)
        for index, name in zip(domains.unique(), names)
    )
    return Sources.fit(SiteModel.fit(summary), predictor.learner, x, y, torch.ones(classes))

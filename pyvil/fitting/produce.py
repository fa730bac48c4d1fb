"""What training and refining share: from a request and its data to a scored, calibrated run."""

import copy
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from torch import nn

from pyvil.analysis.calibration import Calibration, fit_temperature
from pyvil.analysis.prediction import Prediction
from pyvil.analysis.target import Target, target_for
from pyvil.data.indexing.index import Data
from pyvil.data.indexing.patients import units
from pyvil.errors import PyvilError, listing, within_memory
from pyvil.fitting.partition import Partition
from pyvil.fitting.source_findings import summarise, with_closed_form
from pyvil.methods.learner import Learner
from pyvil.progress import say
from pyvil.runs.anonymity import anonymous, names_in
from pyvil.runs.chain import Chain
from pyvil.runs.folder import RunFolder
from pyvil.runs.predictor import Predictor
from pyvil.runs.record import Record
from pyvil.runs.run import Run
from pyvil.runs.storage import load, reopen_like
from pyvil.runs.trained import Trained
from pyvil.training.chains import run_chain
from pyvil.training.checkpoints import STAGE_FILES
from pyvil.training.config import Config
from pyvil.training.isolation import pick_device
from pyvil.training.networks import new_learner, refuse_unsuited, set_precision

#: Of the prior on a source-fitted log temperature.
_SPREAD = 0.5
#: What a chain starts from: a run to refine, a backbone of the user's own, or only its settings.
Start = Run | nn.Module | None


@within_memory("Lower batch_size or image_size, or fine-tune less of the backbone.")
def produce(
    chain: Chain,
    data: Partition,
    start: Start,
    folder: RunFolder | None,
    shared_work: Path | None = None,
    priors: Mapping[str, Any] = {},
) -> Run:
    """Make the run, in ``folder`` if given. A sweep's runs keep checkpoints in ``shared_work``."""
    device = chain.config.settings.device
    path, work = (folder.path, folder.work) if folder else (None, None)
    if folder is None or not folder.is_finished(chain):
        # This may fail, so nothing is written before it.
        if isinstance(start, Run):
            learner = copy.deepcopy(start.predictor.learner.at_site(None)).to(pick_device(device))
            refuse_unsuited(chain.config, start.predictor.source_target)
        else:
            learner = new_learner(chain.config, start, data.train)
        learner.priors |= priors
        with folder.claimed(chain, shared_work is not None) if folder else nullcontext() as done:
            if not done:
                if folder and any(folder.work.glob(STAGE_FILES[0])):
                    say(f"Resuming {folder.path}")
                run = _fit(learner, chain, data, start, shared_work or work)
                if folder:
                    folder.publish(run.predictor, run.record)
                return replace(run, path=path)
    assert folder is not None
    say(f"{folder.path} is already finished")
    if isinstance(start, Run):
        return reopen_like(start, folder.path)
    return load(folder.path, device=device, backbone=start)


def _fit(learner: Learner, chain: Chain, data: Partition, start: Start, work: Path | None) -> Run:
    config, fitted_to = chain.config, data.as_needed_by(chain.config)
    is_refined = isinstance(start, Run)
    target = (
        start.predictor.source_target
        if isinstance(start, Run)
        else target_for(config.settings.target, data.train)
    )
    untrained = Predictor(learner, target, config.settings, reading=data.reading)
    unit = "bags" if config.settings.bags else "images"
    say(
        f"Training {config.method} on {len(fitted_to.train):,} {unit} of "
        f"{listing(data.train.domains)} ({learner.device.type})"
    )
    # A lone stage that takes the validation images too has them scored by a fit without them.
    is_blind = fitted_to is not data and len(config.stages) == 1 and not is_refined
    validator = (
        _trained_on(untrained, config, data.train, data.validation, work) if is_blind else None
    )
    history = pd.DataFrame(run_chain(learner, config, fitted_to.split, target, work))
    record = Record(chain.completed({}, *fitted_to.used), "", data.provenance, history)
    if isinstance(start, Run):
        record = _continuing(start, record)
    run = scored_run(untrained, record, data if is_blind else fitted_to, validator)
    if leaves_sources_out(config, start, len(data.train.domains)):
        left_out = predict_left_out(start, config, data, target, work, learner.priors)
        run = Run(run.predictor, replace(run.record, left_out=left_out))
    set_precision(run.predictor.learner, config.settings.precision)
    return with_temperature(run)


def _continuing(parent: Run, record: Record) -> Record:
    sources = list(dict.fromkeys(parent.sources + record.provenance.sources))
    history = pd.concat([parent.history, record.history], ignore_index=True)
    return replace(record, history=history, provenance=replace(record.provenance, sources=sources))


def _trained_on(
    untrained: Predictor, config: Config, train: Data, validation: Data, work: Path | None
) -> Predictor:
    """A copy, taken through the whole chain on a part of the sources."""
    predictor = replace(untrained, learner=copy.deepcopy(untrained.learner))
    split = train, validation if len(validation) else train
    run_chain(predictor.learner, config, split, predictor.target, work)
    if predictor.learner.closed_form:
        return with_closed_form(predictor)
    return summarise(predictor, config, train, validation)[0]


def leaves_sources_out(config: Config, start: Start, sources: int) -> bool:
    """Whether the temperature comes from training again without each source in turn."""
    if config.settings.temperature != "auto":
        return config.settings.temperature == "domains"
    if config.settings.site_model:
        return False
    is_cheap = config.tuning.is_frozen and sources <= 6
    is_ours = not isinstance(start, Run) or bool(len(start.history))
    return is_cheap and is_ours and sources >= 3


def scored_run(
    predictor: Predictor, record: Record, data: Partition, validator: Predictor | None = None
) -> Run:
    """With the predictions of validation and held-out images, and a summary of the sources.

    :param validator: scores the validation images, if the predictor was fitted to them.
    """
    predictor = replace(predictor, reading=data.reading)
    config = record.config
    predictor, findings = summarise(predictor, config, data.train, data.validation)
    each = []
    for part, scorer in [(data.validation, validator), (data.held_out, None)]:
        if len(part):
            outputs = predictor.infer(part, pixels=config.settings.cache_pixels)
            outputs = (
                scorer.infer(part)._replace(embedding=outputs.embedding) if scorer else outputs
            )
            each.append(predictor.prediction(part, outputs, record.provenance.sources))
    record = replace(
        record,
        weights=predictor.learner.digest(),
        provenance=replace(record.provenance, counts=data.counts),
        names=names_in(data.everything),
    )
    count = len(data.sources)
    record = record.finding(**findings, images=count, labels=count, adaptation=None)
    return Run(predictor, record.scoring(Prediction.concatenate(each) if each else None))


def with_temperature(run: Run) -> Run:
    source, scored = run.predictor.settings.temperature, run.record.scored
    if source == "auto" and run.predictor.settings.site_model:
        return Run(replace(run.predictor, calibration=Calibration(fitted_on="model")), run.record)
    if source == "none" or scored is None or not (scored.images["role"] == "source").any():
        return run
    source = "validation" if run.record.left_out is None or source == "validation" else "domains"
    calibration = fitted_temperature(source_evidence(run, source), source)
    if source == "domains" and run.predictor.settings.temperature == "auto":
        # Each of those fits lacked one source in K, and so overstates what a new site costs.
        familiar = fitted_temperature(source_evidence(run, "validation"), "validation").temperature
        back = (familiar / calibration.temperature) ** (1 / len(run.sources))
        calibration = replace(calibration, temperature=calibration.temperature * back)
    return Run(replace(run.predictor, calibration=calibration), run.record)


def predict_left_out(
    start: Start,
    config: Config,
    data: Partition,
    target: Target,
    work: Path | None,
    priors: Mapping[str, Any] = {},
) -> Prediction | None:
    """Each source domain, predicted by the whole chain trained anew on the others."""
    module = start.predictor.learner.backbone if isinstance(start, Run) else start
    config, parts = replace(config, done=0), []
    learner = new_learner(config, module, data.train)
    learner.priors |= start.predictor.learner.priors if isinstance(start, Run) else priors
    untrained = Predictor(learner, target, config.settings, reading=data.reading)
    unit, is_train = units(data.sources), np.arange(len(data.sources)) < len(data.train)
    for domain in data.train.domains:
        # Its patients and pictures go with it, in whatever other source they are.
        is_other = ~np.isin(unit, unit[data.sources.table["domain"] == domain])
        train, validation = (data.sources.select(is_other & each) for each in (is_train, ~is_train))
        if len(train.classes) < 2 or len(train.domains) < min(2, len(data.train.domains) - 1):
            continue
        say(f"Calibrating: training again without {domain}")
        predictor = _trained_on(untrained, config, train, validation, work)
        # A class that only this domain has could not be learnt, and says nothing about shift.
        left_out = data.sources[domain]
        left_out = left_out.select(left_out.table["label"].isin(train.classes))
        if len(left_out):
            outputs = predictor.infer(left_out)
            parts.append(predictor.prediction(left_out, outputs, data.train.domains))
    if not parts and config.settings.temperature != "auto":
        raise PyvilError(
            "no source can be left out: they share no class, or all their patients. "
            "Set `temperature` to validation."
        )
    return anonymous(Prediction.concatenate(parts), "") if parts else None


def require_untouched_backbone(run: Run) -> None:
    if run.record.config.tuning.trains or not run.sources:
        raise PyvilError(
            "holding out source domains in turn trains anew, and this run's backbone is already "
            "fine-tuned. Fit the temperature on validation, or train with `temperature` domains."
        )


def source_evidence(run: Trained, source: str) -> Prediction:
    """The predictions of source images from which a calibration is fitted."""
    if source == "domains":
        left_out = run.members[0].record.left_out
        assert left_out is not None
        return left_out
    predictions = run.saved_predictions(named=False)
    if not (rows := predictions.images["role"] == "source").any():
        raise PyvilError("this run has no validation images: calibrate it on a site's labels")
    return predictions.select(rows)


def fitted_temperature(evidence: Prediction, source: str) -> Calibration:
    _, domain, sizes = np.unique(evidence.images["domain"], return_inverse=True, return_counts=True)
    return Calibration(
        fit_temperature(
            evidence.raw_log_probs,
            evidence.labels,
            1 / sizes[domain],
            spread=None if source == "site" else _SPREAD,
        ),
        source,
    )

"""The steps that training and refining share: from checked data to a scored, calibrated run."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pyvil.analysis.calibration import Calibration, fit_temperature
from pyvil.analysis.novelty import Reference
from pyvil.analysis.prediction import Prediction
from pyvil.data.audit import gaps, require_readable
from pyvil.data.index import Data
from pyvil.data.splits import split_sources
from pyvil.errors import PyvilError, listing, warn
from pyvil.methods.learner import Learner
from pyvil.progress import say
from pyvil.runs.provenance import Provenance, example_keys
from pyvil.runs.run import Run, warn_of_unknown_classes
from pyvil.training.chains import run_chain
from pyvil.training.config import Config
from pyvil.training.isolation import pick_device


@dataclass(frozen=True)
class Partition:
    """The data of a run. Nothing of ``held_out`` reaches the rest."""

    train: Data
    validation: Data
    held_out: Data
    provenance: Provenance

    @classmethod
    def of(cls, data: Data, holdout: Sequence[str], config: Config) -> "Partition":
        settings = config.settings
        pick_device(settings.device)  # Before the images are read, which takes a while.
        holdout = sorted({data.domain_named(name) for name in holdout})
        check_sources([name for name in data.domains if name not in holdout], config)
        if data.left_out:
            paths = listing([problem.path for problem in data.left_out], 3)
            warn(f"{len(data.left_out)} images are in no class folder and are left out: {paths}")
        data = require_readable(data, settings.skip_unreadable)
        is_held_out = data.table["domain"].isin(holdout)
        sources, held_out = data.select(~is_held_out), data.select(is_held_out)
        check_sources(sources.domains, config)
        train, validation = split_sources(sources, settings.val_fraction, settings.seed)
        if len(train.classes) < 2:
            raise PyvilError(f"the source domains have only the class '{train.classes[0]}'")
        if untrained := sorted(set(validation.classes) - set(train.classes)):
            raise PyvilError(
                f"the class '{untrained[0]}' has validation images but none to train on"
            )
        if missing := [problem.path for problem in gaps(sources)]:
            warn(f"some source domains lack a class: {listing(missing)}")
        warn_of_unknown_classes(held_out, train.classes)
        _warn_of_leaks(sources, held_out)
        fitted = frozenset(example_keys(train))
        provenance = Provenance(sources.domains, holdout, data.fingerprints(), data.origin, fitted)
        return cls(train, validation, held_out, provenance)

    def request(self, config: Config, **more: Any) -> dict[str, Any]:
        seen = self.provenance
        return {
            "config": config.to_dict(),
            "holdout": seen.holdout,
            "data": seen.fingerprints,
        } | more


def fit(
    learner: Learner, config: Config, data: Partition, work: Path | None, parent: Run | None = None
) -> Run:
    """Train ``learner`` through the chain, or through what the chain adds to ``parent``'s."""
    classes = parent.classes if parent else data.train.classes
    start = len(Config.resolve(parent.config).stages) if parent else 0
    say(
        f"Training {config.method} on {len(data.train):,} images of {listing(data.train.domains)} "
        f"({learner.device.type})"
    )
    history = pd.DataFrame(
        run_chain(learner, config, (data.train, data.validation), classes, work, start)
    )
    provenance = data.provenance
    if parent:
        history = pd.concat([parent.history, history], ignore_index=True)
        sources = list(dict.fromkeys(parent.sources + provenance.sources))
        provenance = replace(
            provenance, sources=sources, fitted=parent.provenance.fitted | provenance.fitted
        )
    run = Run(learner, config.to_dict(), classes, provenance, history=history)

    infer = partial(run._infer, cache=True, pixels=config.settings.cache_pixels)
    outputs = infer(data.validation)
    run._reference = Reference.fit(outputs.embedding, data.validation.table)
    run._scored = run._prediction(data.validation, outputs)
    if len(data.held_out):
        held_out = run._prediction(data.held_out, infer(data.held_out))
        run._scored = Prediction.concatenate([run._scored, held_out])
    return run


def apply_temperature(
    run: Run,
    untrained: Callable[[], Learner],
    config: Config,
    data: Partition,
    work: Path | None,
) -> None:
    source = config.settings.temperature
    if source == "domains":
        run._left_out = predict_left_out(untrained(), config, data, run.classes, work)
    if source != "none":
        run.calibration = fitted_temperature(source_evidence(run, source), source)


def predict_left_out(
    untrained: Learner, config: Config, data: Partition, classes: list[str], work: Path | None
) -> Prediction:
    """Each source domain, predicted by the same chain trained on the others."""
    parts = []
    for domain in data.train.domains:
        say(f"Calibrating: training again without {domain}")
        train, validation = (
            p.select(p.table["domain"] != domain) for p in (data.train, data.validation)
        )
        learner = copy.deepcopy(untrained)
        run_chain(learner, config, (train, validation if len(validation) else train), classes, work)
        run = Run(learner, config.to_dict(), classes, data.provenance)
        both = Data(pd.concat([data.train.table, data.validation.table]))[domain]
        # A class that only this domain has could not be learnt, and says nothing about shift.
        both = both.select(both.table["label"].isin(train.classes))
        if len(both):
            parts.append(run._prediction(both, run._infer(both, cache=True)))
    if not parts:
        raise PyvilError("the source domains share no class. Set temperature to validation.")
    return Prediction.concatenate(parts)


def source_evidence(run: Run, source: str) -> Prediction:
    """The predictions of source images from which a calibration is fitted."""
    if source == "domains":
        assert run._left_out is not None
        return run._left_out
    return run.predictions.select(run.predictions.images["role"] == "source")


def fitted_temperature(evidence: Prediction, source: str) -> Calibration:
    _, domain, sizes = np.unique(evidence.images["domain"], return_inverse=True, return_counts=True)
    return Calibration(
        fit_temperature(evidence.raw_log_probs, evidence.labels, 1 / sizes[domain]), source
    )


def check_sources(domains: list[str], config: Config) -> None:
    if not domains:
        raise PyvilError("every domain is held out, so nothing is left to train on")
    if len(domains) < config.min_domains:
        raise PyvilError(
            f"{config.method} needs at least two source domains, but the only one is "
            f"'{domains[0]}'. Add domains (DATA/<domain>/<class>/<image>), or use method erm."
        )
    if config.settings.temperature == "domains" and len(domains) == config.min_domains:
        raise PyvilError(
            f"holding out source domains in turn takes {len(domains) + 1} of them for "
            f"{config.method}, and there are {len(domains)}. Fit the temperature on validation."
        )
    if config.settings.batch_size < len(domains):
        raise PyvilError(
            f"batch_size must be at least the number of source domains, {len(domains)}"
        )


def _warn_of_leaks(sources: Data, held_out: Data) -> None:
    seen = {example.digest: path for example, path in zip(sources.examples, sources.table["path"])}
    copies = [
        f"{path} = {seen[example.digest]}"
        for example, path in zip(held_out.examples, held_out.table["path"])
        if example.digest in seen
    ]
    if copies:
        warn(
            f"leak: {len(copies)} held-out images are also in a source domain: {listing(copies, 3)}"
        )
    if shared := sorted(set(sources.table["group"]) & set(held_out.table["group"]) - {""}):
        warn(f"leak: these groups are in a source and in a held-out domain: {listing(shared)}")

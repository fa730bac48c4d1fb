"""Checking data, and dividing it into training, validation and held-out images."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from pyvil.data.audit import gaps, prepare
from pyvil.data.fitted_reading import Reading
from pyvil.data.indexing.index import Data
from pyvil.data.loading import load_data
from pyvil.data.splits import split_sources
from pyvil.errors import PyvilError, listing, warn
from pyvil.runs.record import Provenance, Request
from pyvil.runs.run import Run, warn_of_unknown_classes
from pyvil.training.config import Config
from pyvil.training.isolation import pick_device


@dataclass(frozen=True)
class Partition:
    """The data of a run. Nothing of ``held_out`` reaches the rest."""

    train: Data
    validation: Data
    held_out: Data
    provenance: Provenance
    reading: Reading

    @classmethod
    def of(
        cls, data: Data, holdout: Sequence[str], config: Config, reading: Reading | None = None
    ) -> "Partition":
        settings = config.settings
        pick_device(settings.device)  # Before the images are read, which takes a while.
        holdout = sorted({data.domain_named(name) for name in holdout})
        check_sources([name for name in data.domains if name not in holdout], config)
        if data.left_out:
            paths = listing([problem.path for problem in data.left_out], 3)
            warn(f"{len(data.left_out)} images are in no class folder and are left out: {paths}")
        if reading is None and "intensity" not in config.stages[0].values:
            reading = Reading()  # Begun by a release that had no other.
        options = settings.model_dump(include={"intensity", "bands", "frame", "skip_unreadable"})
        data, reading = prepare(data, holdout, reading=reading, **options)
        is_held_out = data.table["domain"].isin(holdout)
        sources, held_out = data.select(~is_held_out), data.select(is_held_out)
        check_sources(sources.domains, config)
        train, validation = split_sources(
            sources, settings.val_fraction, settings.seed, settings.split_by == "content"
        )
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
        fitted = frozenset(example.digest for example in train.examples)
        provenance = Provenance(sources.domains, holdout, data.fingerprints(), data.origin, fitted)
        return cls(train, validation, held_out, provenance, reading)

    def request(self, config: Config, **facts: Any) -> Request:
        seen = self.provenance
        return Request(config, {"holdout": seen.holdout, "data": seen.fingerprints} | facts)


def repartition(run: Run, data: Any, config: Config, holdout: Sequence[str] = ()) -> Partition:
    """Split data for a run that exists, so that nothing it was fitted to is used to judge it."""
    data = run.provenance.reload() if data is None else load_data(data)
    if seen := [name for name in holdout if name in run.sources]:
        raise PyvilError(f"the run was trained on '{seen[0]}', which can no longer be held out")
    holdout = [*holdout, *(name for name in run.holdout if name in data.domains)]
    # A held-out domain under another name must not slip in as a source.
    new = [name for name in data.domains if name not in [*run.sources, *holdout]]
    if new and run.sources:
        raise PyvilError(
            f"the run has never met the domain '{new[0]}'. Hold it out, or take it away."
        )
    classes = data.select(~data.table["domain"].isin(holdout)).classes
    if differing := sorted(set(classes) ^ set(run.classes)):
        raise PyvilError(
            f"the data's classes differ from the run's in {listing(differing)}. "
            f"The run has {listing(run.classes, 12)}."
        )
    # A network from elsewhere has met no data yet, and so has no reading of its own.
    partition = Partition.of(data, holdout, config, run.predictor.reading if run.sources else None)
    validation = partition.validation
    seen_before = run.provenance.was_fitted(validation)
    if seen_before.all():
        raise PyvilError("the run was trained on all of this split's validation images")
    train = Data(pd.concat([partition.train.table, validation.table[seen_before]]))
    provenance = replace(partition.provenance, holdout=sorted({*run.holdout, *holdout}))
    return Partition(
        train, validation.select(~seen_before), partition.held_out, provenance, partition.reading
    )


def check_sources(domains: list[str], config: Config, leaving_one_out: bool = False) -> None:
    if not domains:
        raise PyvilError("every domain is held out, so nothing is left to train on")
    if len(domains) < config.min_domains:
        raise PyvilError(
            f"{config.method} needs at least two source domains, but the only one is "
            f"'{domains[0]}'. Add domains (DATA/<domain>/<class>/<image>), or use method erm."
        )
    leaving_one_out |= config.settings.temperature == "domains"
    if leaving_one_out and len(domains) == config.min_domains:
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

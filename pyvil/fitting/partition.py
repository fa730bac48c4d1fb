"""Checking data, and dividing it into training, validation and held-out images."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse.csgraph import connected_components

from pyvil.analysis.target import target_for
from pyvil.data.audit import gaps, prepare
from pyvil.data.fitted_reading import Reading
from pyvil.data.indexing.index import Data
from pyvil.data.indexing.patients import counts_separately, group_by_patient, with_blanks_as_one
from pyvil.data.loading import load_data
from pyvil.data.splits import split_sources
from pyvil.errors import PyvilError, counted, listing, warn
from pyvil.runs.chain import Step
from pyvil.runs.ledger import TRAINING, VALIDATION, Entry, Ledger
from pyvil.runs.record import Provenance
from pyvil.runs.run import Run
from pyvil.runs.site import Site, warn_of_unknown_classes, without_copies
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
    #: What the weights have met before.
    earlier: Ledger

    @classmethod
    def of(
        cls,
        data: Data,
        holdout: Sequence[str],
        config: Config,
        reading: Reading | None = None,
        earlier: Ledger | None = None,
    ) -> "Partition":
        """``earlier`` is what the weights have met already, which can judge nothing."""
        settings = config.settings
        target = target_for(settings.target, data)  # It refuses labels that it cannot take.
        pick_device(settings.device)  # Before the images are read, which takes a while.
        holdout = sorted({data.domain_named(name) for name in holdout})
        check_sources([name for name in data.domains if name not in holdout], config)
        if data.left_out:
            paths = listing([problem.path for problem in data.left_out], 3)
            warn(f"{counted(len(data.left_out), 'image')} in no class folder left out: {paths}")
        if reading is None and "intensity" not in config.stages[0].values:
            reading = Reading()  # Its settings choose none.
        options = settings.model_dump(
            include={"intensity", "bands", "frame", "bags", "skip_unreadable"}
        )
        data, reading = prepare(data, holdout, reading=reading, **options)
        is_held_out = data.table["domain"].isin(holdout)
        sources, held_out = data.select(~is_held_out), data.select(is_held_out)
        check_sources(sources.domains, config)
        refuse_confounding(sources.counts())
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
        warn_of_unknown_classes(held_out, target.of(train, target.argument).classes)
        provenance = Provenance(sources.domains, holdout, data.fingerprints(), data.origin)
        partition = cls(train, validation, held_out, provenance, reading, earlier or Ledger())
        partition = partition._settled()
        if not len(partition.validation) and earlier is None:
            raise PyvilError("no image is left to validate on: all are copies of training images")
        return replace(partition, held_out=_unmet(held_out, partition))

    @cached_property
    def used(self) -> tuple[Entry, Entry]:
        """What training on it adds to the ledger."""
        salt, are_local = self.provenance.salt, counts_separately(self.everything.table)
        ledger = self.earlier.adding(Entry(TRAINING, ids_are_local=are_local))
        return (
            ledger.entry_for(self.train, TRAINING, salt),
            ledger.entry_for(self.validation, VALIDATION, salt),
        )

    @property
    def sources(self) -> Data:
        return Data(pd.concat([self.train.table, self.validation.table]))

    @property
    def everything(self) -> Data:
        return Data(pd.concat([self.sources.table, self.held_out.table]))

    def as_needed_by(self, config: Config) -> "Partition":
        """Itself; or for a chain that begins with no use for validation, with all to train on."""
        is_needed = config.stages[0].method.needs_validation
        return self.training_on(np.full(len(self.validation), not is_needed))

    def training_on(self, rows: np.ndarray) -> "Partition":
        """With these validation images among the training ones, and so their patients too."""
        if not rows.any():
            return self
        train = Data(pd.concat([self.train.table, self.validation.table[rows]]))
        return replace(self, train=train, validation=self.validation.select(~rows))._settled()

    def _settled(self) -> "Partition":
        """A validation image whose picture or patient is trained on joins the training images."""
        is_met = self.earlier.adding(self.used[0]).uses(self.validation) == TRAINING
        return self.training_on(is_met)

    @property
    def counts(self) -> dict[str, dict[str, int]]:
        """Each source's training images of each class."""
        return self.train.counts().to_dict("index")

    @property
    def split(self) -> tuple[Data, Data]:
        """What the loop trains on and watches. A run from elsewhere may leave nothing unseen."""
        return self.train, self.validation if len(self.validation) else self.train

    def step(self, kind: str, config: Config, **given: Any) -> Step:
        """The step that fits a network to it."""
        seen = self.provenance
        return Step(kind, {"holdout": seen.holdout}, {"data": seen.fingerprints} | given, config)


def repartition(
    run: Run, data: Any, config: Config, holdout: Sequence[str] = (), trained_on_it: bool = False
) -> Partition:
    """Split data for a run that exists, so that nothing it was fitted to is used to judge it.

    :param trained_on_it: whether the run has met every source row that is not marked otherwise.
    """
    keywords = run.target.keywords(run.target.argument)
    data = run.provenance.reload() if data is None else load_data(data, **keywords)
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
    if differing := sorted(set(classes) ^ set(run.predictor.source_target.classes)):
        raise PyvilError(
            f"the data's classes differ from the run's in {listing(differing)}. "
            f"The run has {listing(run.classes, 12)}."
        )
    # A network from elsewhere has met no data yet, and so has no reading of its own.
    reading = run.predictor.reading if run.sources else None
    earlier = run.record.ledger.of_sources() if run.sources else None
    partition = Partition.of(data, holdout, config, reading, earlier)
    if trained_on_it:
        partition = partition.training_on((partition.validation.table["split"] != "val").to_numpy())
    if earlier and earlier.is_locked and data.table["group"].any():
        warn(
            "the run cannot check patients here, so its new scores may flatter it: see `pyvil key`"
        )
    provenance = replace(partition.provenance, holdout=sorted({*run.holdout, *holdout}))
    return replace(partition, provenance=provenance)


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


def refuse_confounding(counts: pd.DataFrame) -> None:
    """Two classes can be compared only through sites that have both, or a chain of such sites."""
    present = (counts > 0).to_numpy(dtype=int)
    parts, part = connected_components(present.T @ present)
    if parts > 1:
        apart = min(range(parts), key=lambda each: (part == each).sum())
        classes = [f"'{name}'" for name, own in zip(counts.columns, part) if own == apart]
        domains = [n for n, row in zip(counts.index, present) if row[part == apart].any()]
        raise PyvilError(
            f"class and site cannot be told apart: {listing(classes)} comes only from "
            f"{listing(domains)}, which gives no other class. A model would learn to recognise "
            "the site. Add images, so that sites share classes."
        )


def _unmet(held_out: Data, partition: Partition) -> Data:
    """The held-out images that may be scored."""
    if not len(held_out):
        return held_out
    held_out = with_blanks_as_one(group_by_patient(without_copies(held_out), for_scoring=True))
    site = Site.of(held_out, partition.earlier.adding(*partition.used).uses(held_out))
    if (leaks := site.uses != "").any():
        warn(
            f"leak: {leaks.sum()} held-out images are also in a source domain, or their patients "
            f"are, and are not scored: {listing(list(held_out.table['path'][leaks]), 3)}"
        )
    return held_out.select(site.scorable())

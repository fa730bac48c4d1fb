"""Filling the feature cache in shards, on the processes or Slurm jobs that a sweep would use."""

import math
import os
import tempfile
import threading
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError

from pyvil.data.audit import require_readable
from pyvil.data.cache import cache_folder
from pyvil.data.fitted_reading import Reading
from pyvil.data.indexing.columns import take_columns
from pyvil.data.indexing.index import Data
from pyvil.data.loading import load_data, load_site
from pyvil.data.pixel_batches import usable_cores
from pyvil.data.views import views_of
from pyvil.errors import PyvilError, explain, listing
from pyvil.files import write_bytes
from pyvil.models.sites import SitePriors
from pyvil.progress import quiet, say
from pyvil.settings import FEATURE_SETTINGS
from pyvil.sweeps.executors import Resources, execute
from pyvil.sweeps.layout import Layout
from pyvil.sweeps.worker import exit_with_launcher
from pyvil.training.config import Config
from pyvil.training.feed import Feed
from pyvil.training.networks import new_learner, set_precision
from pyvil.training.options import as_names, gather_options, refuse_other_settings, resolve

#: About so many images make a Slurm job, and a local shard.
_PER_JOB, _PER_LOCAL_SHARD = 5000, 256
#: A run views the first images that its split leaves for training, so these reach a little further.
_VIEWED = round(1.6 * SitePriors.most_viewed)


def extract(
    data: Any,
    *,
    holdout: Any = None,
    config: str | Path | None = None,
    **options: Any,
) -> int:
    """Cache the features that training, adapting or checking would need; returns the image count.

    The same call goes on where it was stopped.

    :param data: anything that :func:`load_data` takes, or a site's images, labelled or not.
    :param holdout: matters only for deep images, whose intensity mapping the sources decide.
    :param options: ``cluster``, ``workers`` and the other resources of :func:`pyvil.sweep`; and
        ``preset`` or the settings that shape the features, such as ``backbone``.
    """
    columns = take_columns(options)
    options = gather_options(config, options)
    try:
        resources = Resources(**{n: options.pop(n) for n in Resources.model_fields if n in options})
    except ValidationError as error:
        raise explain(error) from None
    resources.check()
    refuse_other_settings(options, FEATURE_SETTINGS, "the cached features")
    data = _load(data, columns)
    if data.is_features:
        raise PyvilError("the data holds feature vectors already")
    if not isinstance(options.get("backbone"), str | os.PathLike | None):
        raise PyvilError("the jobs take a backbone by name or folder, not as a module")
    sources = data.select(~data.table["domain"].isin(map(data.domain_named, as_names(holdout))))
    chain = resolve({"finetune": "none"} | options, sources)
    settings = chain.settings
    if ":" in settings.device:
        raise PyvilError("the jobs take a GPU each: choose them with CUDA_VISIBLE_DEVICES")
    reading = Reading.fit(sources, settings.intensity, settings.bands, settings.frame)
    # Here first, so that a bad backbone stops everything at once and a good one downloads once.
    new_learner(replace(chain, runtime={"device": "cpu"}), None, reading.apply(sources))

    size = _PER_JOB if resources.cluster == "slurm" else _PER_LOCAL_SHARD
    workers = resources.workers or (1 if resources.cluster == "slurm" else min(8, usable_cores()))
    count = min(len(data), workers * math.ceil(len(data) / (size * workers)))
    shards = [Shard(index, count) for index in range(count)]
    cache_folder().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="extracting-", dir=cache_folder()) as scratch:
        layout = Layout(Path(scratch).absolute())
        worker = Extractor(
            layout, data.origin or data, chain, reading, sources.domains, cache_folder()
        )
        execute(shards, worker, resources, settings.device != "cpu", "Shards")
        _report(layout, shards)
    say(f"The features of {len(data):,} images are in {cache_folder()}")
    return len(data)


@dataclass(frozen=True)
class Shard:
    """Every ``count``-th image."""

    index: int
    count: int

    @property
    def name(self) -> str:
        return f"shard-{self.index}"

    @property
    def family(self) -> str:
        return self.name


@dataclass(frozen=True)
class Extractor:
    """What runs inside a submitted process."""

    layout: Layout
    #: ``Data.origin``, or the data itself if it has none.
    data: Any
    config: Config
    reading: Reading
    sources: list[str]
    cache: Path
    threads: int = 1

    def __call__(self, shards: list[Shard], is_local: bool = False) -> None:
        if is_local:
            threading.Thread(target=exit_with_launcher, daemon=True).start()
        torch.set_num_threads(self.threads)
        os.environ["PYVIL_CACHE"] = str(self.cache.absolute())
        data = self.data if isinstance(self.data, Data) else load_data(**self.data)
        data, settings = self.reading.apply(data), self.config.settings
        learner = new_learner(self.config, None, data[self.sources])
        set_precision(learner, settings.precision, "extract")
        learner.model.eval()
        for shard in shards:
            try:
                with quiet():
                    part = data.select(range(shard.index, len(data), shard.count))
                    part = require_readable(part, settings.skip_unreadable)
                    Feed(learner, part, settings, "features")
                    for number in range(settings.views):
                        viewed = views_of(_viewed(part, shard.count), number, settings.image_size)
                        Feed(learner, viewed, settings, "features")
                write_bytes(self.layout.marker(shard.name), b"")
            except (OSError, PyvilError) as error:
                write_bytes(self.layout.failure(shard.name), str(error).encode(errors="replace"))

    def checkpoint(self, *args: Any) -> Any:
        """What submitit requeues."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self, *args)


def _viewed(part: Data, shards: int) -> Data:
    """This shard's share of each domain's images that a run may take views of."""
    ordered = part.table.iloc[part.digests.argsort(kind="stable")]
    return Data(ordered.groupby("domain").head(math.ceil(_VIEWED / shards)))


def _load(source: Any, columns: dict[str, Any]) -> Data:
    try:
        return load_data(source, **columns)
    except PyvilError:
        return load_site(source, **columns)


def _report(layout: Layout, shards: list[Shard]) -> None:
    files = [file for shard in shards if (file := layout.failure(shard.name)).exists()]
    if reasons := list(dict.fromkeys(file.read_text() for file in files)):
        logs, kept = layout.root / "logs", cache_folder().absolute() / "failed" / layout.root.name
        if any(str(logs) in reason for reason in reasons):  # The scratch folder is about to go.
            kept.parent.mkdir(exist_ok=True)
            logs.rename(kept)
            reasons = [reason.replace(str(logs), str(kept)) for reason in reasons]
        raise PyvilError(
            f"{len(files)} of {len(shards)} shards failed. The same command does what is left.\n"
            + listing(reasons, 5, "\n")
        )

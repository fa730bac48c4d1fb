"""Taking a learner through the stages of a chain."""

from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from pyvil.analysis.target import Target
from pyvil.data.indexing.index import Data
from pyvil.files import fingerprint, locked
from pyvil.methods.base import Method
from pyvil.methods.continuing import Refining
from pyvil.methods.learner import Learner, Task
from pyvil.models.sites import Summary
from pyvil.settings import AFTERWARDS, Settings
from pyvil.training.bag_fitting import fit_bags
from pyvil.training.checkpoints import CHECKPOINT
from pyvil.training.class_names import centre_on_names
from pyvil.training.config import Config, Stage
from pyvil.training.isolation import isolated
from pyvil.training.loop import Rows, run_stage
from pyvil.training.networks import set_precision
from pyvil.training.summarising import embedder, site_summaries


def run_chain(
    learner: Learner,
    config: Config,
    split: tuple[Data, Data],
    target: Target,
    folder: Path | None,
) -> Rows:
    """Run the stages that are not yet done. Their checkpoints go below ``folder``.

    A checkpoint is named by its first weights, its data, and the settings and code of the stages
    up to it. So chains that begin alike and use one folder train that beginning once.
    """
    task, classes = task_of(learner, split[0], config.settings, target), target.classes
    key = fingerprint(learner.digest(), classes, [part.fingerprints() for part in split])
    history: Rows = []
    precision = config.settings.precision
    if not config.done:
        set_precision(learner, precision, "extract")
        fit_bags(learner, split[0], config.settings, target)
        centre_on_names(learner, config.settings, split[0], classes)
    for index, stage in enumerate(config.stages):
        names = stage.method.settings_type.model_fields.keys() - AFTERWARDS
        values = {name: value for name, value in stage.values.items() if name in names}
        key = fingerprint(key, stage.name, values, *filter(None, [stage.code]))
        if index >= config.done:
            # By the stages so far, so that what comes later changes nothing before it.
            rewrites = replace(config, stages=config.stages[: index + 1]).tuning.rewrites
            set_precision(learner, precision, "finetune" if rewrites else "extract")
            if rewrites:
                learner.backbone.set_memory_format(torch.channels_last)
            with isolated(), locked(folder / key, wait=True) if folder else nullcontext():
                method = build_method(stage, config, learner, task)
                path = folder and folder / key / CHECKPOINT
                history += run_stage(method, index, split, target, path)
    set_precision(learner, precision, "extract")  # The caller has yet to score it.
    # Stock SVI would silently skip channels-last weights.
    learner.backbone.set_memory_format(torch.contiguous_format)
    learner.model.eval()
    return history


def build_method(stage: Stage, config: Config, learner: Learner, task: Task) -> Method:
    method = stage.method(learner, stage.settings(**config.runtime), task)
    if isinstance(method, Refining):
        first, own = config.stages[0], stage.method.settings_type.model_fields
        changes = {
            n: v for n, v in stage.values.items() if n in Settings.model_fields or n not in own
        }
        changes |= method.settings.model_dump(include={"lr", "head_lr_factor"})
        method.repeated = first.method(learner, first.settings(**changes), task)
    return method


def task_of(learner: Learner, train: Data, settings: Settings, target: Target) -> Task:
    return Task(
        target.encode(train.table["label"]),
        train.codes("domain", train.domains),
        train.domains,
        lambda: embedder(learner, train, settings)(np.arange(len(train))),
        lambda own: Summary.total(site_summaries(learner, train, own, target.classes)),
    )

"""Taking a learner through the stages of a chain."""

from contextlib import nullcontext
from functools import partial
from pathlib import Path

import torch

from pyvil.data.indexing.index import Data
from pyvil.files import fingerprint, locked
from pyvil.methods.base import Method
from pyvil.methods.continuing import Continue
from pyvil.methods.learner import Learner, Task
from pyvil.settings import AFTERWARDS, Settings
from pyvil.training.checkpoints import CHECKPOINT
from pyvil.training.class_names import centre_on_names
from pyvil.training.config import Config, Stage
from pyvil.training.feed import Feed, training_entry
from pyvil.training.inference import infer
from pyvil.training.isolation import isolated
from pyvil.training.loop import Rows, run_stage
from pyvil.training.networks import set_precision


def run_chain(
    learner: Learner,
    config: Config,
    split: tuple[Data, Data],
    classes: list[str],
    folder: Path | None,
) -> Rows:
    """Run the stages that are not yet done. Their checkpoints go below ``folder``.

    A checkpoint is named by its first weights, its data, and the settings and code of the stages
    up to it. So chains that begin alike and use one folder train that beginning once.
    """
    train = split[0]
    labels, domains = train.codes("label", classes), train.codes("domain", train.domains)
    task = Task(
        labels, domains, train.domains, partial(_embeddings, learner, train, config.settings)
    )
    key = fingerprint(learner.digest(), classes, [part.fingerprints() for part in split])
    history: Rows = []
    precision = config.settings.precision
    set_precision(learner, precision, "finetune" if config.trains_backbone else "extract")
    if config.trains_backbone:
        learner.backbone.set_memory_format(torch.channels_last)
    if not config.done:
        centre_on_names(learner, config.settings, train, classes)
    for index, stage in enumerate(config.stages):
        names = stage.method.settings_type.model_fields.keys() - AFTERWARDS
        values = {name: value for name, value in stage.values.items() if name in names}
        key = fingerprint(key, stage.name, values, *filter(None, [stage.code]))
        if index >= config.done:
            with isolated(), locked(folder / key, wait=True) if folder else nullcontext():
                method = build_method(stage, config, learner, task)
                path = folder and folder / key / CHECKPOINT
                history += run_stage(method, index, split, classes, path)
    set_precision(learner, precision, "extract")  # The caller has yet to score it.
    # Stock SVI would silently skip channels-last weights.
    learner.backbone.set_memory_format(torch.contiguous_format)
    learner.model.eval()
    return history


def build_method(stage: Stage, config: Config, learner: Learner, task: Task) -> Method:
    method = stage.method(learner, stage.settings(**config.runtime), task)
    if isinstance(method, Continue):
        first, own = config.stages[0], stage.method.settings_type.model_fields
        changes = {
            n: v for n, v in stage.values.items() if n in Settings.model_fields or n not in own
        }
        changes |= method.settings.model_dump(include={"lr", "head_lr_factor"})
        method.repeated = first.method(learner, first.settings(**changes), task)
    return method


def _embeddings(learner: Learner, data: Data, settings: Settings) -> torch.Tensor:
    learner.model.eval()
    return infer(
        learner, Feed(learner, data, settings, training_entry(learner, settings)), 0
    ).embedding

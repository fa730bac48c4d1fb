"""Building a fresh learner, and taking one through the stages of a chain."""

from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import nn

from pyvil.data.index import Data
from pyvil.errors import PyvilError
from pyvil.files import fingerprint, locked
from pyvil.methods.learner import Learner, Task
from pyvil.models import Backbone, Classifier, load_backbone
from pyvil.settings import RUNTIME, Settings
from pyvil.training.config import Config
from pyvil.training.feed import probe_image
from pyvil.training.isolation import isolated, pick_device, reseed
from pyvil.training.loop import Rows, run_stage

#: Settings that matter only once training is over.
_AFTERWARDS = ("draws", "temperature")


def new_learner(settings: Settings, module: nn.Module | None, sources: Data) -> Learner:
    """An untrained head on the backbone named in the settings, or on a copy of ``module``."""
    device = pick_device(settings.device)
    with isolated():
        reseed(settings.seed, "backbone")
        try:
            backbone = load_backbone(
                settings.backbone if module is None else module, settings.image_size
            )
        except ValueError as error:
            raise PyvilError(str(error)) from error
        backbone.set_finetune(settings.finetune, not settings.freeze_batchnorm)
        if sources.is_features:
            width = len(sources.examples[0].content())
        else:
            width = feature_width(backbone, settings)
        # Reseeded, so that the head is the same however the backbone was made.
        reseed(settings.seed, "head")
        model = new_network(backbone, width, len(sources.classes), settings.model_dump())
    return Learner(model).to(device)


def new_network(backbone: Backbone, width: int, classes: int, config: dict[str, Any]) -> Classifier:
    """With point weights; a method makes Bayesian what it needs."""
    return Classifier(
        backbone,
        width,
        classes,
        feature_dim=config["feature_dim"],
        extra_layer=config.get("extra_layer", "none") != "none",
        classifier_hidden=config["classifier_hidden"],
        dropout=config["dropout"],
        bayesian=(),
    )


@torch.no_grad()
def feature_width(backbone: Backbone, settings: Settings) -> int:
    try:
        return backbone.cpu().eval()(probe_image(settings, torch.device("cpu"))).shape[1]
    except (AssertionError, RuntimeError, ValueError) as error:
        raise PyvilError(
            f"the backbone fails on an RGB image of {settings.image_size} px ({error}). "
            "Set image_size to a size that it takes."
        ) from error


def set_precision(learner: Learner, precision: str, training_backbone: bool) -> None:
    on_gpu = learner.device.type == "cuda"
    if precision == "auto" and on_gpu and training_backbone and torch.cuda.is_bf16_supported(False):
        precision = "bf16"
    learner.backbone.autocast = torch.bfloat16 if precision == "bf16" else None


def run_chain(
    learner: Learner,
    config: Config,
    split: tuple[Data, Data],
    classes: list[str],
    folder: Path | None,
    start: int = 0,
) -> Rows:
    """Run the stages from ``start`` on. Their checkpoints go below ``folder``.

    A checkpoint is named by its first weights, its data and the stages up to it. So chains that
    begin alike and use one folder train that beginning once.
    """
    train = split[0]
    labels, domains = train.codes("label", classes), train.codes("domain", train.domains)
    task = Task(labels, domains, train.domains, config.stages[0])
    key = fingerprint(learner.digest(), classes, [part.fingerprints() for part in split])
    history: Rows = []
    set_precision(learner, config.settings.precision, config.trains_backbone)
    if config.trains_backbone:
        learner.backbone.set_memory_format(torch.channels_last)
    for index, (method, settings) in enumerate(config.stages):
        key = fingerprint(key, method.name, settings.model_dump(exclude={*RUNTIME, *_AFTERWARDS}))
        if index >= start:
            with isolated(), locked(folder / key, wait=True) if folder else nullcontext():
                path = folder and folder / key / "checkpoint.safetensors"
                history += run_stage(method(learner, settings, task), index, split, classes, path)
    set_precision(learner, config.settings.precision, training_backbone=False)
    # Stock SVI would silently skip channels-last weights.
    learner.backbone.set_memory_format(torch.contiguous_format)
    learner.model.eval()
    return history

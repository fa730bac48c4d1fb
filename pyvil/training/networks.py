"""Building an untrained network from settings."""

from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn

from pyvil.analysis.target import Target, target_for
from pyvil.data.audit import find_unreadable
from pyvil.data.indexing.index import Data
from pyvil.data.pixel_batches import decode
from pyvil.errors import PyvilError, is_out_of_memory
from pyvil.files import file_sha256, fingerprint
from pyvil.methods.learner import Learner, tensor_digest, tune_backbone
from pyvil.models import Backbone, Classifier, load_backbone
from pyvil.models.backbones.acceleration import cpu_has_bf16, suits_bf16
from pyvil.models.backbones.backbone import probe_pixels
from pyvil.models.backbones.committee import seats
from pyvil.models.bag_pooling import BagPooling
from pyvil.models.likelihoods import Softmax
from pyvil.settings import Settings
from pyvil.training.class_names import text_tower
from pyvil.training.config import Config
from pyvil.training.isolation import isolated, pick_device, reseed

Work = Literal["finetune", "extract", "predict"]


def new_learner(config: Config, module: nn.Module | None, sources: Data) -> Learner:
    """An untrained head on the backbone named in the settings, or on a copy of ``module``."""
    width = len(sources.examples[0].content()) if sources.is_features else None
    settings, target = config.settings, target_for(config.settings.target, sources)
    refuse_unsuited(config, target)
    learner = build_learner(config, module, target, width)
    backbone = learner.backbone
    text_tower(backbone, settings, target.classes)  # To fail, or download, before any work.
    is_cached_on_cpu = learner.device.type == "cpu" and not settings.tuning.rewrites and not width
    if settings.precision == "auto" and is_cached_on_cpu and cpu_has_bf16():
        # `extract` comes here before it has looked for unreadable files.
        first = find_unreadable(sources.select(range(min(len(sources), 12))), False)[0]
        pixels = next(decode(first.examples[:4], settings.image_size, 4), None)
        if pixels is not None and suits_bf16(backbone, torch.from_numpy(pixels)):
            backbone.spec["suits_bf16"] = True
    return learner


def refuse_unsuited(config: Config, target: Target) -> None:
    unsuited = [stage.name for stage in config.stages if stage.method.needs_softmax]
    if unsuited and not isinstance(target.likelihood(), Softmax):
        raise PyvilError(f"{unsuited[0]} cannot take the target {target.name}. Use vil or erm.")


def build_learner(
    config: Config, source: nn.Module | str | None, target: Target, width: int | None
) -> Learner:
    """The same without any data. ``width`` is that of feature vectors, which need no backbone."""
    settings = config.settings
    device = pick_device(settings.device)
    with isolated():
        reseed(settings.seed, "backbone")
        try:
            backbone = load_backbone(
                settings.backbone if source is None else source,
                settings.image_size,
                depths=settings.depths,
                # A module that was lent by a run already has its options built in.
                options=None if isinstance(source, Backbone) else settings.backbone_options,
            )
            is_for_images, width = width is None, width or feature_width(backbone, settings)
            tune_backbone(backbone, settings)
            if is_for_images:
                backbone.require_gradients(probe_pixels(settings.image_size))
        except ValueError as error:
            raise PyvilError(str(error)) from error
        # Reseeded, so that the head is the same however the backbone was made.
        reseed(settings.seed, "head")
        model = new_network(backbone, width, target, config.to_dict())
    return Learner(model).to(device)


def new_network(
    backbone: Backbone, width: int, target: Target, config: dict[str, Any]
) -> Classifier:
    """With point weights; a method makes Bayesian what it needs."""
    is_linear = config.get("head") == "linear"
    model = Classifier(
        backbone,
        width,
        len(target.classes),
        likelihood=target.likelihood(),
        feature_dim=config["feature_dim"],
        extra_layer=config.get("extra_layer", "none") != "none",
        linear=is_linear,
        whiten=is_linear and bool(config.get("views") or config.get("site_model")),
        classifier_hidden=config["classifier_hidden"],
        dropout=config["dropout"],
        bayesian=(),
    )
    model.pooling = BagPooling(width, len(target.classes)) if config.get("bags") else None
    return model


@torch.no_grad()
def feature_width(backbone: Backbone, settings: Settings) -> int:
    try:
        return backbone.cpu().eval()(probe_pixels(settings.image_size)).shape[1]
    except (AssertionError, RuntimeError, ValueError) as error:
        if is_out_of_memory(error):
            raise
        raise PyvilError(
            f"the backbone fails on an RGB image of {settings.image_size} px ({error}). "
            "Set image_size to a size that it takes."
        ) from error


def set_precision(learner: Learner, precision: str, task: Work = "predict") -> None:
    """``auto`` is bf16 to fine-tune on CUDA, and to fill the cache of a backbone that suits it.

    It predicts in fp32, so that a run answers alike on every machine and as ONNX.
    """
    backbone, device, use_bf16 = learner.backbone, learner.device.type, precision == "bf16"
    if precision == "auto" and task == "finetune":
        use_bf16 = device == "cuda" and torch.cuda.is_bf16_supported(False)
    elif (
        precision == "auto"
        and task == "extract"
        and device == "cpu"
        and not backbone.tuning.rewrites
    ):
        use_bf16 = backbone.spec.get("suits_bf16", False) and cpu_has_bf16()
    backbone.autocast = torch.bfloat16 if use_bf16 else None


def own_weights(backbone: str | None, module: nn.Module | None = None) -> str | None:
    """A digest of a backbone whose name does not pin it down: a module or a local folder."""
    if module is not None:
        return tensor_digest(module.state_dict())
    folders = [Path(n) for n, _ in seats(backbone or "") if n and Path(n, "config.json").is_file()]
    kinds = (".bin", ".json", ".safetensors")
    files = [f for folder in folders for f in sorted(folder.iterdir()) if f.suffix in kinds]
    return fingerprint([file_sha256(file) for file in files]) if folders else None

"""The settings that all methods share. A method's own settings extend these, in its file."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field


def setting(default: Any, description: str, **limits: Any) -> Any:
    """Declare a setting. Its name is a keyword, a key in config files and, with dashes, a flag."""
    return Field(default, description=description, **limits)


class Settings(BaseModel):
    """The defaults here suit a frozen backbone; ``training.presets`` adapts them to the others."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    backbone: str | None = setting(
        "facebook/dinov2-small",
        "small-cnn, a timm name, torchvision:NAME, a Hugging Face id or a local folder",
    )
    finetune: Literal["none", "last", "all"] = setting(
        "none", "how much of the backbone trains: nothing, its last stage or block, or all"
    )
    image_size: int = setting(224, "images are resized to this many pixels square", ge=8, le=4096)
    freeze_batchnorm: bool = setting(True, "keep BatchNorm's statistics and weights as they are")
    precision: Literal["auto", "fp32", "bf16"] = setting(
        "auto",
        "of the backbone: auto is bf16 when fine-tuning on CUDA, and fp32 otherwise",
    )

    standardize: bool = setting(True, "scale the backbone's features by source statistics")
    feature_dim: int = setting(256, "units of the feature layer; 0 leaves it out", ge=0)
    classifier_hidden: int = setting(0, "hidden units of the classifier; 0 is linear", ge=0)
    dropout: float = setting(0.5, "dropout rate in the classifier", ge=0, lt=1)

    steps: int = setting(300, "optimiser steps", ge=1)
    batch_size: int = setting(192, "all the images of a step", ge=2)
    balance_classes: bool = setting(True, "draw classes equally often, not by their frequency")
    augment: Literal["none", "crop", "standard"] = setting(
        "none",
        "standard is crop, flip, colour jitter and greyscale; none lets activations be cached",
    )
    lr: float = setting(1e-3, "Adam's learning rate", gt=0)
    head_lr_factor: float = setting(1.0, "the layers after the backbone learn at this x lr", gt=0)
    weight_decay: float = setting(0.0, "L2 penalty, as Adam applies it", ge=0)
    schedule: Literal["constant", "cosine", "step"] = setting(
        "cosine", "cosine warms up over 5% of the steps; step takes a tenth of the rate from 60% on"
    )
    average_from: float | None = setting(
        None, "average the weights from this share of the steps on", ge=0, lt=1
    )
    seed: int = setting(0, "seeds the split, the weights and the batches", ge=0, lt=2**32)

    val_fraction: float = setting(0.2, "share of each source domain kept to validate", gt=0, lt=1)
    validations: int = setting(5, "how many times to validate, evenly spaced", ge=1)
    select: Literal["accuracy", "nll", "last"] = setting(
        "nll", "keep the checkpoint that is best by this on source validation data"
    )
    draws: int | None = setting(
        None,
        "posterior draws per prediction (32, or 4 of a Bayesian backbone); 0 is the mean",
        ge=0,
    )
    temperature: Literal["none", "validation", "domains"] = setting(
        "validation", "fit it on source validation data, or on source domains held out in turn"
    )
    skip_unreadable: bool = setting(False, "leave out unreadable images instead of stopping")

    device: str = setting("auto", "cpu, cuda, cuda:1, ...; auto takes CUDA where there is one")
    cache_pixels: bool = setting(True, "keep decoded images on disk while fine-tuning")
    checkpoint_seconds: float = setting(3.0, "the least time between checkpoints", ge=0)


#: These say how to do the work, not what it is, so they may change when a run is resumed.
RUNTIME = frozenset({"device", "cache_pixels", "checkpoint_seconds"})

"""The settings that all methods share, in small sections. A method's own extend them, in its file.

A value comes from the first of these that has one: a flag or keyword, the config file, the preset,
the recipe, and the default here.
"""

import json
import tomllib
from pathlib import Path
from typing import Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, JsonValue, field_validator

from pyvil.models.backbones.tuning import Part, Tuning

#: No prior or posterior scale may leave this range, whose squares float32 can hold.
SCALE: dict[str, Any] = {"ge": 1e-12, "le": 1e6}
#: How far a setting reaches. Each ``stage`` may have its own value; one holds for the whole
#: ``run``; a trained network has it ``built in``; it matters only ``afterwards``; or it says how to
#: do the work and not what it is, and so may change at ``runtime``.
Scope = Literal["stage", "run", "built in", "afterwards", "runtime"]


def setting(
    default: Any, description: str, *, scope: Scope | None = None, before: Any = ..., **limits: Any
) -> Any:
    """Declare a setting. Its name is a keyword, a key in config files and, with dashes, a flag.

    :param scope: if that is not its section's.
    :param before: the value that gives what runs did before this setting existed, if that is not
        the default.
    :param limits: pydantic's, such as ``ge=0``.
    """
    extra: Any = {"scope": scope} if before is ... else {"scope": scope, "before": before}
    return Field(default, description=description, json_schema_extra=extra, **limits)


class Section(BaseModel):
    """Settings that belong together. Their table in a config file has the section's ``title``."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)
    title: ClassVar[str]
    usual_scope: ClassVar[Scope] = "stage"

    @field_validator(
        "backbone_options", "descriptions", "site_priors", mode="before", check_fields=False
    )
    @classmethod
    def _read_table(cls, value: Any) -> Any:
        if not isinstance(value, str | Path):
            return value
        try:
            if Path(value).suffix == ".toml":
                return tomllib.loads(Path(value).read_text("utf-8-sig"))
            return json.loads(str(value))
        except (OSError, ValueError) as error:
            raise ValueError(f'give a FILE.toml, or JSON: {{"name": "value"}} ({error})') from error


class DataSettings(Section):
    title = "data"
    usual_scope: ClassVar[Scope] = "built in"

    target: str = setting("classes", "what is asked of an image, as NAME or NAME:ARGUMENT")
    bags: str | None = setting(
        None, "the column whose cell gathers images under one label, such as a scan; or folder"
    )
    intensity: str = setting(
        "auto", "LOW:HIGH, the values of deep and float images that become black and white"
    )
    bands: str | None = setting(None, "one or three band numbers from 1, such as 4,1,2; or rgba")
    frame: int | None = setting(None, "which frame of a stack or volume to take, from 1", ge=1)
    skip_unreadable: bool = setting(
        False, "leave out unreadable images instead of stopping", scope="run"
    )
    seed: int = setting(
        0, "seeds the split, the weights and the batches", ge=0, lt=2**32, scope="run"
    )
    val_fraction: float = setting(
        0.2, "share of each source domain kept to validate", gt=0, lt=1, scope="run"
    )
    split_by: Literal["content", "order"] = setting(
        "content",
        "split by the images' bytes, or by the order of the files",
        before="order",
        scope="run",
    )

    @field_validator("intensity", "bands", mode="before")
    @classmethod
    def _as_text(cls, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return ",".join(map(str, value))
        return value if value is None else str(value)


class BackboneSettings(Section):
    title = "backbone"
    usual_scope: ClassVar[Scope] = "built in"

    backbone: str | None = setting(
        "facebook/dinov2-small",
        "small-cnn, a timm name, torchvision:NAME, a Hugging Face id or a local folder; A,B is a "
        "committee, and A:9 also reads A after its ninth stage or block",
    )
    backbone_options: dict[str, JsonValue] | None = setting(
        None,
        "the backbone's keyword arguments, or its mean, std, pooling and registers, as JSON or a "
        "FILE.toml",
    )
    depths: int = setting(1, "take features from this many of its stages or blocks", ge=1)
    finetune: Part = setting(
        "none",
        "how much of the backbone trains: nothing, low-rank adapters in its last stages, its last "
        "stage or block, or all",
    )
    image_size: int = setting(224, "images are resized to this many pixels square", ge=8, le=4096)
    freeze_batchnorm: bool = setting(
        True, "keep BatchNorm's statistics and weights as they are", scope="stage"
    )
    precision: Literal["auto", "fp32", "bf16"] = setting(
        "auto",
        "of the backbone: auto is bf16 to fine-tune on CUDA, or to extract on a CPU that has it",
        scope="run",
    )


class AdapterSettings(Section):
    title = "adapters"

    adapter_rank: int = setting(8, "the rank of each adapter", ge=1, le=1024)
    adapter_share: float = setting(
        0.25,
        "the share of the backbone's stages or blocks, the last ones, to adapt",
        gt=0,
        le=1,
    )
    adapter_lr_factor: float = setting(6.0, "they learn at this x lr", gt=0)
    adapter_ridge: float = setting(
        50.0,
        "blunts the discriminant under which they train, lest it leave them no error",
        gt=0,
    )
    adapter_init_scale: float = setting(0.005, "their initial posterior scale", **SCALE)
    kl_adapters: float = setting(
        0.001, "weight of their KL to the prior, as a multiple of 1/N", ge=0
    )


class HeadSettings(Section):
    title = "head"
    usual_scope: ClassVar[Scope] = "built in"

    head: Literal["relu", "linear"] = setting(
        "relu",
        "linear has a feature unit per class and no ReLU; vil takes it over wide, frozen features",
    )
    standardize: bool = setting(True, "scale the backbone's features by source statistics")
    feature_dim: int = setting(
        256, "units of a relu head's feature layer; 0 leaves it out", ge=0, le=2**16
    )
    classifier_hidden: int = setting(
        0, "hidden units of the classifier; 0 is linear", ge=0, le=2**16
    )
    dropout: float = setting(0.5, "dropout rate in the classifier", ge=0, lt=1)
    class_prior: Literal["auto", "names", "none"] = setting(
        "auto",
        "centre a linear classifier on the class names; auto does with CLIP and SigLIP",
        before="none",
    )
    descriptions: dict[str, str] | None = setting(
        None, "for that prior, your own words for some classes, as JSON or a FILE.toml"
    )


class SiteSettings(Section):
    title = "sites"

    site_model: bool = setting(
        False,
        "allow in every prediction for an unseen site and for how common each class is, and start "
        "a linear head from the model of sites (on for vil when frozen, and for adapters)",
        scope="built in",
    )
    site_priors: dict[str, float] | None = setting(
        None, "other values for pyvil.models.SitePriors, as JSON or a FILE.toml", scope="built in"
    )
    views: int = setting(
        0,
        "augmented views of a training image that a frozen backbone caches (1 for vil)",
        ge=0,
        le=64,
    )
    view_weight: float | None = setting(
        None,
        "of what they do to the features; by default it grows with how much the sources differ",
        ge=0,
    )


class OptimiserSettings(Section):
    title = "optimiser"

    steps: int = setting(300, "optimiser steps", ge=1, le=10**8)
    batch_size: int = setting(192, "all the images of a step", ge=2, le=2**16)
    balance_classes: bool = setting(True, "draw classes equally often, not by their frequency")
    augment: Literal["none", "crop", "standard"] = setting(
        "none",
        "standard is crop, flip, colour jitter and greyscale; none lets activations be cached",
    )
    lr: float = setting(1e-3, "Adam's learning rate", gt=0)
    head_lr_factor: float = setting(1.0, "the layers after the backbone learn at this x lr", gt=0)
    scale_lr_factor: float = setting(
        50.0, "a posterior's scales learn at this x its means' rate", before=1.0, gt=0
    )
    weight_decay: float = setting(0.0, "L2 penalty, as Adam applies it", ge=0)
    schedule: Literal["constant", "cosine", "step"] = setting(
        "cosine", "cosine warms up over 5% of the steps; step takes a tenth of the rate from 60% on"
    )
    average_from: float | None = setting(
        None, "average the weights from this share of the steps on", ge=0, lt=1
    )
    validations: int = setting(5, "how many times to validate, evenly spaced", ge=1, le=10**5)
    select: Literal["accuracy", "nll", "last"] = setting(
        "nll", "keep the checkpoint that is best by this on source validation data"
    )


class PredictionSettings(Section):
    title = "prediction"
    usual_scope: ClassVar[Scope] = "afterwards"

    draws: int | None = setting(
        None,
        "posterior draws per prediction (32, or 4 of a backbone's own weights); 0 is the mean",
        ge=0,
        le=10**5,
    )
    temperature: Literal["auto", "none", "validation", "domains"] = setting(
        "auto",
        "fit it on source validation data, or on source domains held out in turn; auto leaves it "
        "to site_model, or else takes the latter for a frozen backbone and 3 to 6 sources",
    )


class RuntimeSettings(Section):
    title = "runtime"
    usual_scope: ClassVar[Scope] = "runtime"

    device: str = setting("auto", "cpu, cuda, cuda:1, ...; auto takes CUDA where there is one")
    cache_pixels: bool = setting(True, "keep decoded images on disk while fine-tuning")
    cache_gb: float = setting(
        8.0, "the most disk for what a backbone's frozen stages pass to those that train", ge=0
    )
    checkpoint_seconds: float = setting(3.0, "the least time between checkpoints", ge=0)


SECTIONS = Section.__subclasses__()


class Settings(
    RuntimeSettings,
    PredictionSettings,
    OptimiserSettings,
    SiteSettings,
    HeadSettings,
    AdapterSettings,
    BackboneSettings,
    DataSettings,
):
    """What one stage runs with. The defaults here are those of the recipe ``hidden-layer``."""

    recipe: str | None = setting(
        None, "the named set of defaults; by default it follows from what is trained"
    )

    @property
    def tuning(self) -> Tuning:
        """What of the backbone this stage trains."""
        return Tuning(self.finetune, not self.freeze_batchnorm, self.augment != "none")

    @property
    def refits_head(self) -> bool:
        """Whether the head takes no steps, and follows the adapters by the model of sites."""
        return self.tuning.part == "adapters" and self.site_model and self.head == "linear"

    def idle(self) -> dict[str, str]:
        """The settings that the others leave without effect, each with the reason."""
        rules = [
            (
                self.head == "linear",
                HEAD_SIZES,
                "a linear head has no such size; set `head` to relu",
            ),
            (not self.views, ["view_weight"], "`views` is 0"),
            (
                not self.tuning.takes_views,
                ["views"],
                "views are for a frozen backbone or adapters, with `augment` none",
            ),
            (self.tuning.part != "adapters", AdapterSettings.model_fields, "no adapters train"),
            (
                self.refits_head,
                ["head_lr_factor"],
                "over adapters, the model of sites fits the head",
            ),
            (bool(self.bags), ["views"], "a bag has no views"),
            (self.backbone is None, _FOR_IMAGES, "the data holds feature vectors"),
        ]
        return {name: why for holds, names, why in rules if holds for name in names}

    @classmethod
    def owner(cls, name: str) -> type | None:
        """The class that declares a setting. Two stages share it only if that is the same."""
        bases = [base for base in cls.__mro__ if name in getattr(base, "model_fields", ())]
        return bases[-1] if bases else None

    @classmethod
    def before(cls) -> dict[str, Any]:
        """The values that stand in for settings which a stored run is too old to have."""
        extras = {name: field.json_schema_extra for name, field in cls.model_fields.items()}
        return {n: x["before"] for n, x in extras.items() if isinstance(x, dict) and "before" in x}


def _scoped(*scopes: Scope) -> frozenset[str]:
    extras: list[tuple[str, Any, Scope]] = [
        (name, field.json_schema_extra, section.usual_scope)
        for section in SECTIONS
        for name, field in section.model_fields.items()
    ]
    return frozenset(name for name, extra, usual in extras if (extra["scope"] or usual) in scopes)


HEAD_SIZES = ("feature_dim", "classifier_hidden", "extra_layer")
_FOR_IMAGES = ("views", "image_size", "depths", "backbone_options", "freeze_batchnorm", "precision")
RUNTIME, AFTERWARDS = _scoped("runtime"), _scoped("afterwards")
FIXED = _scoped("built in") | {"recipe", "extra_layer"}
#: No stage has its own value of these.
WHOLE_RUN = RUNTIME | AFTERWARDS | FIXED | _scoped("run")
#: These say how an image becomes features, and are all that summarising or extracting them obeys.
FEATURE_SETTINGS = (
    *("backbone", "backbone_options", "depths", "image_size", "views", "precision", "seed"),
    *("intensity", "bands", "frame", "skip_unreadable", "device"),
)

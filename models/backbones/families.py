"""The image models of transformers, each normalised and pooled as its authors do it."""

import inspect
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from .backbone import IMAGENET_MEAN, IMAGENET_STD, Backbone, probe_pixels
from .dinov2 import SIZES, Dinov2, is_plain_dinov2
from .pooling import POOLINGS
from .repositories import Repository

#: Families whose classifier does not read ``pooler_output``. All others that have one use it.
_POOLING = {
    "deit": "token",
    "dinov2": "token+mean",
    "dinov2_with_registers": "token+mean",
    "ijepa": "mean",
    "pvt": "token",
    "vit": "token",
    "vit_mae": "token",
    "vit_msn": "token",
}
#: Their last normalisation layer belongs to the classifier, so we load that with no classes.
_NORMED_IN_CLASSIFIER = ("cvt", "poolformer", "swiftformer")

_WITH_TEXT = ("clip", "siglip")
#: Some versions keep CLIP's and SigLIP's image tower one level down. We store it without.
_WRAPPER = "vision_model."
_WEIGHT_NAME = re.compile(r"(?<=body\.).+\.(weight|bias|in_proj_weight|in_proj_bias)")
#: What a checkpoint may hold besides an image tower: heads, a text tower, and tables of indices.
_NO_PART_OF_THE_TOWER = re.compile(
    r"^(\w*classifier|decoder|decode_head|auxiliary_head|lm_head|head|text_\w+|visual_projection"
    r"|logit_\w+|layernorm|norm)\b|\b(pooler|mask_token|position_ids|relative_position_index"
    r"|num_batches_tracked)\b"
)
_OWN_MODULE = "Build the model in Python, and pass it as the backbone."


class TransformersBackbone(Backbone):
    """Its weights are stored as ``save_pretrained`` lays them out, which every version reads."""

    def __init__(
        self, body: nn.Module, spec: dict[str, Any], mean: Sequence[float], std: Sequence[float]
    ) -> None:
        # Found now, since a weight that turns Bayesian leaves the state dict.
        live = body.state_dict()
        stored = {id(weight): name for name, weight in _as_published(body, live).items()}
        self._stored_names = {n: stored[id(w)] for n, w in live.items() if id(w) in stored}
        super().__init__(body, spec, mean, std)

    def stored_weights(self) -> dict[str, Tensor]:
        weights, additions = _split_additions(self.state_dict())
        published = {f"body.{n}": w for n, w in _as_published(self.body, weights).items()}
        return published | {self.stored_name(name): x for name, x in additions.items()}

    def load_stored_weights(self, weights: Mapping[str, Tensor]) -> None:
        if weights.keys() != self.state_dict().keys():
            plain, additions = _split_additions(weights)
            if hasattr(self.body, "vision_model"):
                plain = {f"{_WRAPPER}{name}": weight for name, weight in plain.items()}
            body, missing, _ = _pretrained(None, _config(self.spec), self.spec, state_dict=plain)
            own, found = self.body.state_dict(), body.state_dict()
            # Some versions store tables of indices, and others compute them.
            weights = {f"body.{n}": w for n, w in own.items() if not w.is_floating_point()}
            weights |= {f"body.{name}": found[name] for name in own.keys() & found.keys() - missing}
            weights |= {self.live_name(name): x for name, x in additions.items()}
        self.load_state_dict(weights)

    def stored_name(self, name: str) -> str:
        return _renamed(name, self._stored_names)

    def live_name(self, name: str) -> str:
        return _renamed(name, {stored: live for live, stored in self._stored_names.items()})

    def _call(self, body: nn.Module, inputs: Tensor) -> Any:
        arguments = dict(self.spec.get("call", {}))
        if arguments.pop("in_order", False):  # ViT-MAE shuffles even the patches that it keeps.
            patches = (inputs.shape[-1] // self.spec["config"]["patch_size"]) ** 2
            order = torch.arange(patches, device=inputs.device)
            arguments["noise"] = order.expand(inputs.shape[0], -1)
        return body(inputs, **arguments)


def load_transformers(
    repository: Repository, image_size: int, options: Mapping[str, Any]
) -> Backbone:
    """The image tower of a repository. ``options`` are ``pooling`` and entries of its config."""
    options = dict(options)
    pooling = options.pop("pooling", None)
    if pooling not in (None, *POOLINGS):
        raise ValueError(f"pooling is '{pooling}'; choose from {', '.join(POOLINGS)}")
    config = _image_config(repository, options)
    family = config.model_type
    was_classifier = any("Classification" in name for name in config.architectures or ())
    if pooling == "logits" or (not pooling and was_classifier and family in _NORMED_IN_CLASSIFIER):
        pooling, config.num_labels = "logits", 0
    spec: dict[str, Any] = {"kind": "transformers", "pooling": pooling or _POOLING.get(family)}
    # Given a name, the library would ask the hub for optional files even if all is cached.
    if not repository.has_weights():
        raise OSError("its weights are not all there")
    body, missing, left_over = _pretrained(str(repository.folder), config, spec)
    if body.main_input_name != "pixel_values":
        raise OSError("it is not an image model")

    spec |= repository.origin | _normalisation(repository)
    spec["call"] = {"in_order": True} if family == "vit_mae" else {}
    can_resize = "interpolate_pos_encoding" in inspect.signature(body.forward).parameters
    if can_resize and getattr(config, "image_size", image_size) != image_size:
        spec["call"]["interpolate_pos_encoding"] = True
    spec["registers"] = getattr(config, "num_register_tokens", 0)
    spec["pooling"] = spec["pooling"] or _own_pooling(body, spec["call"], image_size)
    spec["has_text"] = repository.config()["model_type"] in _WITH_TEXT and pooling is None
    _drop_unused_pooler(body, spec)
    if untrained := sorted(missing & dict(body.named_parameters()).keys()):
        raise OSError(f"its checkpoint lacks {len(untrained)} weights, such as {untrained[0]}")
    if unused := sorted(name for name in left_over if not _NO_PART_OF_THE_TOWER.search(name)):
        raise ValueError(
            f"its checkpoint has {len(unused)} weights that a {family} model would ignore, such as "
            f"{unused[0]}. {_OWN_MODULE}"
        )
    spec["config"] = json.loads(body.config.to_json_string(use_diff=False))
    spec["config"].pop("_name_or_path", None)
    backbone = TransformersBackbone(body, spec, spec["mean"], spec["std"])
    is_plain = is_plain_dinov2(spec["config"]) and spec["pooling"] not in ("pooler", "logits")
    return _without_transformers(backbone) if is_plain else backbone


def rebuild_transformers(spec: dict[str, Any]) -> Backbone:
    """The architecture that ``spec`` describes, with arbitrary weights."""
    with quiet_transformers():
        body = _model_class(spec).from_config(_config(spec)).float()
    _drop_unused_pooler(body, spec)
    return TransformersBackbone(body, spec, spec["mean"], spec["std"])


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """No progress bars, nor lists of the checkpoint's weights that we have no use for."""
    from transformers.utils import logging

    bars, verbosity = logging.is_progress_bar_enabled(), logging.get_verbosity()
    logging.disable_progress_bar()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


def _image_config(repository: Repository, options: Mapping[str, Any]) -> Any:
    from transformers import AutoConfig

    if "AutoModel" in repository.config().get("auto_map", {}):
        raise ValueError(f"it needs code of its own, which pyvil never runs. {_OWN_MODULE}")
    with quiet_transformers():
        config = AutoConfig.from_pretrained(repository.folder, trust_remote_code=False)
    config = getattr(config, "vision_config", config)
    if config.model_type == "vit_mae":
        config.mask_ratio = 0.0
    for name, value in options.items():
        if not hasattr(config, name):
            raise ValueError(f"a {config.model_type} model has no option '{name}'")
        setattr(config, name, value)
    return config


def _config(spec: Mapping[str, Any]) -> Any:
    from transformers import AutoConfig

    return AutoConfig.for_model(**spec["config"])


def _model_class(spec: Mapping[str, Any]) -> Any:
    from transformers import AutoModel, AutoModelForImageClassification

    return AutoModelForImageClassification if spec.get("pooling") == "logits" else AutoModel


def _pretrained(
    source: str | None, config: Any, spec: Mapping[str, Any], **where: Any
) -> tuple[Any, set[str], set[str]]:
    """A model through the library's loader, which converts old layouts; the keys it missed; and
    those that it had no place for.
    """
    with quiet_transformers():
        with torch.device("meta"):  # The automatic classes cannot load from a state dict.
            model_class = type(_model_class(spec).from_config(config, trust_remote_code=False))
        body, report = model_class.from_pretrained(
            source, config=config, dtype=torch.float32, output_loading_info=True, **where
        )
    # Or it would save in the layout that it happened to read, not in the published one.
    vars(body).pop("_weight_conversions", None)
    return body, set(report["missing_keys"]), set(report["unexpected_keys"])


def _as_published(body: nn.Module, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    from transformers.core_model_loading import revert_weight_conversion

    published = revert_weight_conversion(body, dict(weights))
    return {name.removeprefix(_WRAPPER): weight for name, weight in published.items()}


def _split_additions(state: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The body's own weights, by their names in it; and adapters and Bayesian layers' buffers."""
    ours = {n: x for n, x in state.items() if n.endswith("_prior_loc") or n.startswith("adapters.")}
    return {n.removeprefix("body."): w for n, w in state.items() if n not in ours}, ours


def _renamed(key: str, names: Mapping[str, str]) -> str:
    return _WEIGHT_NAME.sub(lambda weight: names.get(weight[0], weight[0]), key)


@torch.no_grad()
def _own_pooling(body: nn.Module, call: Mapping[str, Any], image_size: int) -> str:
    output = body(probe_pixels(image_size), **call)
    if getattr(output, "pooler_output", None) is not None:
        return "pooler"
    if output[0].dim() == 4:
        return "mean"
    raise ValueError(
        "pyvil does not know how this family pools its tokens: "
        "set the backbone option pooling to token, mean or token+mean"
    )


def _drop_unused_pooler(body: nn.Module, spec: Mapping[str, Any]) -> None:
    """A ViT's pooler is often randomly initialised."""
    pooler = getattr(body, "pooler", None)
    if spec.get("pooling") != "pooler" and pooler is not None and list(pooler.parameters()):
        body.pooler = None  # type: ignore[assignment]


def _normalisation(repository: Repository) -> dict[str, Any]:
    """What the repository's processor does to colours, measured: families differ in many flags."""
    from transformers import AutoImageProcessor

    file = repository.file("preprocessor_config.json") or repository.file("processor_config.json")
    if file is None:
        return {"mean": list(IMAGENET_MEAN), "std": list(IMAGENET_STD)}
    with quiet_transformers():
        processor = AutoImageProcessor.from_pretrained(file.parent, trust_remote_code=False)
    images = [Image.new("RGB", (64, 64), colour) for colour in ("black", "white", "red")]
    pixels = processor(images, return_tensors="pt")["pixel_values"].double()
    black, white, red = pixels[..., pixels.shape[-2] // 2, pixels.shape[-1] // 2]
    std = 1 / (white - black)
    return {
        "mean": [float(f"{value:.6g}") + 0.0 for value in -black * std],
        "std": [float(f"{value:.6g}") for value in std],
        "bgr": bool(((red - black) * std).argmax() == 2),
    }


def _without_transformers(backbone: TransformersBackbone) -> Backbone:
    config = {name: backbone.spec["config"][name] for name in SIZES}
    spec: dict[str, Any] = backbone.spec | {"kind": "dinov2", "config": config}
    plain = Backbone(Dinov2(config), spec, spec["mean"], spec["std"])
    weights = backbone.stored_weights()
    weights.pop("body.embeddings.mask_token", None)
    plain.load_state_dict(weights)
    return plain

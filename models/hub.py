"""Finding a backbone by name, and rebuilding a saved one offline."""

import copy
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import nn

from .backbones import IMAGENET_MEAN, IMAGENET_STD, Backbone, SmallCNN

_WEIGHT_FILES = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin")
_KINDS = (
    "small-cnn, a timm name (resnet18.a1_in1k), torchvision:NAME, "
    "a Hugging Face id (facebook/dinov2-small) or a local folder"
)


def load_backbone(source: str | nn.Module | None, image_size: int = 224) -> Backbone:
    """A backbone with its pretrained weights. A module is copied; ``None`` passes features on."""
    if source is None:
        return Backbone(nn.Identity(), {"kind": "none"})
    if isinstance(source, Backbone):
        return copy.deepcopy(source)
    if isinstance(source, nn.Module):
        return Backbone(copy.deepcopy(source), {"kind": "module"})
    if source == "small-cnn":
        return Backbone(SmallCNN(), {"kind": "small-cnn"}, (0.5,) * 3, (0.5,) * 3)
    try:
        if source.startswith("torchvision:"):
            spec = {"kind": "torchvision", "name": source.removeprefix("torchvision:")}
            return Backbone(_torchvision(spec["name"], pretrained=True), spec)
        if "/" in source or Path(source, "config.json").is_file():
            return _from_repository(source, image_size)
        return _from_timm(source, image_size)
    except (OSError, RuntimeError, ValueError) as error:
        raise ValueError(
            f"cannot load the backbone '{source}': {str(error).splitlines()[0]}\n"
            f"Use {_KINDS}. Without a network, use small-cnn or a folder copied from the hub."
        ) from error


def rebuild_backbone(spec: dict[str, Any], module: nn.Module | None = None) -> Backbone:
    """The architecture of ``Backbone.spec`` with arbitrary weights; needs no network."""
    body: nn.Module
    match spec["kind"]:
        case "none":
            body = nn.Identity()
        case "small-cnn":
            body = SmallCNN()
        case "torchvision":
            body = _torchvision(spec["name"], pretrained=False)
        case "timm":
            import timm

            body = timm.create_model(spec["name"], num_classes=0, **spec["arguments"])
        case "transformers":
            from transformers import AutoConfig, AutoModel

            body = AutoModel.from_config(AutoConfig.for_model(**spec["config"])).float()
            _drop_pooler(body)
        case _ if module is None:
            raise ValueError(
                "the backbone is a module of your own, and a run stores no code: "
                "load it with pyvil.load(path, backbone=YourModule())"
            )
        case _:
            assert module is not None
            body = copy.deepcopy(module)
    return Backbone(body, spec, spec["mean"], spec["std"])


def _torchvision(name: str, pretrained: bool) -> nn.Module:
    from torchvision import models

    if name not in models.list_models(models):
        raise RuntimeError("torchvision has no classifier of that name")
    # V1 weights are the ones the papers used.
    weights = next(iter(models.get_model_weights(name))) if pretrained else None
    body = models.get_model(name, weights=weights)
    linear = [path for path, layer in body.named_modules() if isinstance(layer, nn.Linear)]
    if not linear:
        raise RuntimeError("it has no linear classifier to take off")
    body.set_submodule(linear[-1], nn.Identity())
    return body


def _from_timm(name: str, image_size: int) -> Backbone:
    import timm

    if timm.is_model(name) and (hub_id := timm.get_pretrained_cfg_value(name, "hf_hub_id")):
        _require_reachable(hub_id)
    body = timm.create_model(name, pretrained=True, num_classes=0)
    config = body.pretrained_cfg
    # A repository may change the architecture that it names.
    repository = name.partition(":")[2]
    arguments = _read_json(repository, "config.json").get("model_args", {}) if repository else {}
    arguments.pop("num_classes", None)
    if config.get("fixed_input_size") and config["input_size"][-1] != image_size:
        arguments |= {"img_size": image_size}
        body = timm.create_model(name, pretrained=True, num_classes=0, **arguments)
    spec = {"kind": "timm", "name": config["architecture"], "arguments": arguments}
    return Backbone(body, spec, config["mean"], config["std"])


def _from_repository(source: str, image_size: int) -> Backbone:
    """A hub id or a local folder, in timm's layout or transformers'."""
    if not Path(source).is_dir():
        _require_reachable(source)
    if not (config := _read_json(source, "config.json")):
        raise OSError("it has no config.json")
    if "model_type" not in config:
        return _from_timm(
            f"{'local-dir' if Path(source).is_dir() else 'hf-hub'}:{source}", image_size
        )

    from transformers import AutoModel
    from transformers.utils import logging

    bars = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        body = AutoModel.from_pretrained(source).float()
    finally:
        if bars:
            logging.enable_progress_bar()
    body = getattr(body, "vision_model", body)
    if body.main_input_name != "pixel_values":
        raise OSError("it is not an image model")
    _drop_pooler(body)
    settings = json.loads(body.config.to_json_string(use_diff=False))
    settings.pop("_name_or_path", None)
    processor = _read_json(source, "preprocessor_config.json")
    return Backbone(
        body,
        {"kind": "transformers", "config": settings},
        processor.get("image_mean", IMAGENET_MEAN),
        processor.get("image_std", IMAGENET_STD),
    )


def _drop_pooler(body: nn.Module) -> None:
    """A ViT's pooler is unused here, and often randomly initialised."""
    pooler = getattr(body, "pooler", None)
    if pooler is not None and list(pooler.parameters()):
        body.pooler = None  # type: ignore[assignment]


def _require_reachable(repository: str) -> None:
    """One quick try: left to itself, the hub's client keeps retrying a dead network."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url, try_to_load_from_cache

    cached = (try_to_load_from_cache(repository, name) for name in _WEIGHT_FILES)
    if not any(isinstance(path, str) for path in cached):
        try:
            get_hf_file_metadata(hf_hub_url(repository, "config.json"), timeout=10)
        except Exception as error:  # Its type depends on the client's HTTP library.
            raise OSError(f"it is not cached, and the hub did not provide it: {error}") from error


def _read_json(source: str, name: str) -> dict[str, Any]:
    """A file of a folder or hub repository; empty if there is none."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    path: Any = Path(source, name)
    if not Path(source).is_dir():
        with suppress(OSError):
            path = try_to_load_from_cache(source, name) or hf_hub_download(source, name)
    is_file = isinstance(path, str | Path) and Path(path).is_file()
    return json.loads(Path(path).read_bytes()) if is_file else {}

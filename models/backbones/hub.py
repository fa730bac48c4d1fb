"""Finding a backbone by name, and rebuilding a saved one offline."""

import copy
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .backbone import Backbone, SmallCNN, probe_pixels
from .committee import Committee, convene, seats
from .dinov2 import Dinov2
from .families import load_transformers, rebuild_transformers
from .repositories import Repository

_ADVICE = (
    "Use small-cnn, a timm name (resnet18.a1_in1k), torchvision:NAME, a Hugging Face id "
    "(facebook/dinov2-small) or a local folder. Without a network, use small-cnn or a folder "
    "copied from the hub."
)
#: What torchvision turns on by itself when it loads these with their weights.
_GOOGLE_NETS = {
    "googlenet": {"transform_input": True, "init_weights": False, "aux_logits": False},
    "inception_v3": {"transform_input": True, "init_weights": False},
}


def load_backbone(
    source: str | nn.Module | None,
    image_size: int = 224,
    *,
    depths: int = 1,
    options: Mapping[str, Any] | None = None,
) -> Backbone:
    """A backbone with its pretrained weights. A module is copied; ``None`` passes features on.

    One that would not come back the same from a saved run is refused with a ``ValueError``.

    :param source: see docs/backbones.md. ``NAME@revision`` pins a commit, tag or branch.
        ``A,B`` is a committee, and ``A:9`` one that reads A after its ninth stage or block too.
    :param depths: take features from this many stages or blocks, evenly spaced.
    :param options: keyword arguments of the model, or entries of its transformers config; and
        pyvil's own ``mean``, ``std``, ``pooling`` and ``registers``.
    """
    extra: dict[str, Any] = {"depths": depths} if depths != 1 else {}
    if not isinstance(source, str) or (named := seats(source)) == [(source, [])]:
        return _load(source, image_size, extra, dict(options or {}))
    if options and len(named) > 1:
        raise ValueError("backbone options are for one backbone, and a committee has several")
    names = [name for name, _ in named]
    if not all(names) or len(set(names)) < len(names):
        raise ValueError(f"the committee '{source}' must name each backbone once, as in A,B")
    networks = [
        _load(name, image_size, {"stages": stages} if stages else dict(extra), dict(options or {}))
        for name, stages in named
    ]
    return convene(networks, probe_pixels(image_size))


def _load(
    source: str | nn.Module | None, image_size: int, extra: dict[str, Any], options: dict[str, Any]
) -> Backbone:
    extra |= _colours(options)
    if isinstance(source, nn.Module) and not isinstance(source, Backbone):
        extra |= _token_rule(source, options)
    if options and (not isinstance(source, str) or source == "small-cnn"):
        raise ValueError(f"this backbone has no option '{next(iter(options))}'")
    if source is None:
        return Backbone(nn.Identity(), {"kind": "none"} | extra)
    if isinstance(source, Committee):  # Its depths are built in.
        return copy.deepcopy(source)
    if isinstance(source, Backbone):
        return _with(copy.deepcopy(source), extra)
    if isinstance(source, nn.Module):
        return _with(Backbone(copy.deepcopy(source), {"kind": "module"}), extra)
    if source == "small-cnn":
        return _with(Backbone(SmallCNN(), {"kind": "small-cnn"}, (0.5,) * 3, (0.5,) * 3), extra)
    try:
        backbone = _with(_find(source, image_size, options), extra)
    except (AssertionError, OSError, RuntimeError, TypeError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        is_unfound = isinstance(error, OSError) and not isinstance(error, PermissionError)
        advice = f"\n{_ADVICE}" if is_unfound else ""
        raise ValueError(f"cannot load the backbone '{source}': {reason}{advice}") from error
    _require_round_trip(backbone, image_size)
    return backbone


def rebuild_backbone(spec: dict[str, Any], module: nn.Module | None = None) -> Backbone:
    """The architecture of ``Backbone.spec`` with arbitrary weights; needs no network."""
    body: nn.Module
    match spec["kind"]:
        case "none":
            body = nn.Identity()
        case "small-cnn":
            body = SmallCNN()
        case "dinov2":
            body = Dinov2(spec["config"])
        case "torchvision":
            body = _torchvision(spec, weights=None)
        case "timm":
            import timm

            body = timm.create_model(spec["name"], num_classes=0, **_with_layers(spec["arguments"]))
        case "committee":
            return Committee([rebuild_backbone(each) for each in spec["networks"]], spec)
        case "transformers":
            return rebuild_transformers(spec)
        case _ if module is None:
            raise ValueError(
                "the backbone is a module of your own, and a run stores no code: "
                "load it with pyvil.load(path, backbone=YourModule())"
            )
        case _:
            assert module is not None
            body = copy.deepcopy(module)
    return Backbone(body, spec, spec["mean"], spec["std"])


def _find(source: str, image_size: int, options: dict[str, Any]) -> Backbone:
    if source.startswith("torchvision:"):
        return _from_torchvision(source.removeprefix("torchvision:"), options)
    source = source.removeprefix("hf-hub:").removeprefix("hf_hub:").removeprefix("local-dir:")
    if "/" not in source and not Path(source, "config.json").is_file():
        return _from_timm_name(source, image_size, options)
    repository = Repository.find(source)
    config = repository.config()
    if "model_type" in config:
        return load_transformers(repository, image_size, options)
    if "architecture" not in config:
        raise OSError("its config.json is neither timm's nor transformers'")
    name = f"local-dir:{repository.name}"
    if repository.revision:
        name = f"hf-hub:{repository.name}@{repository.revision}"
    arguments = config.get("model_args", {}) | options  # It may change the architecture it names.
    return _from_timm(name, image_size, arguments, repository.origin)


def _from_torchvision(name: str, options: dict[str, Any]) -> Backbone:
    from torchvision import models

    if name not in models.list_models(models):
        raise OSError("torchvision has no classifier of that name")
    weights = next(iter(models.get_model_weights(name)))  # V1, which the papers used.
    if name.startswith("vit_"):
        options = {"image_size": weights.meta["min_size"][0]} | options
    spec = {"kind": "torchvision", "name": name, "weights": weights.name, "arguments": options}
    preprocessing = weights.transforms()
    return Backbone(_torchvision(spec, weights), spec, preprocessing.mean, preprocessing.std)


def _torchvision(spec: Mapping[str, Any], weights: Any) -> nn.Module:
    from torchvision import models

    arguments = _GOOGLE_NETS.get(spec["name"], {}) if weights is None else {}
    body = models.get_model(spec["name"], weights=weights, **arguments | spec.get("arguments", {}))
    if spec["name"] == "inception_v3":
        body.aux_logits = False  # Or training would get a pair of outputs.
        if "weights" in spec:  # Older runs hold this branch.
            body.AuxLogits = None
    linear = [path for path, layer in body.named_modules() if isinstance(layer, nn.Linear)]
    if not linear:
        raise ValueError("it has no linear classifier to take off")
    body.set_submodule(linear[-1], nn.Identity())
    return body


def _from_timm_name(source: str, image_size: int, options: dict[str, Any]) -> Backbone:
    import timm

    name, _, revision = source.partition("@")
    if not timm.is_model(name):
        raise OSError("timm has no model of that name")
    if not (hub_id := timm.get_pretrained_cfg_value(name, "hf_hub_id")):
        if revision:
            raise ValueError("its weights are not on the hub, so they have no revisions")
        return _from_timm(name, image_size, options, {})
    repository = Repository.find(f"{hub_id}@{revision}")
    pinned = {"hf_hub_id": f"{repository.name}@{repository.revision}"}
    return _from_timm(name, image_size, options, repository.origin, pretrained_cfg_overlay=pinned)


def _from_timm(
    name: str, image_size: int, arguments: dict[str, Any], origin: dict[str, str], **where: Any
) -> Backbone:
    import timm

    arguments.pop("num_classes", None)
    own: dict[str, Any] = {
        name: arguments.pop(name) for name in ("pooling", "registers") if name in arguments
    }
    if own:  # timm then gives the tokens, for pyvil to pool.
        arguments["global_pool"] = ""
    body = timm.create_model(
        name, pretrained=True, num_classes=0, **where, **_with_layers(arguments)
    )
    config = body.pretrained_cfg
    if config.get("fixed_input_size"):
        built_for = arguments.get("img_size", config["input_size"][-1])
        arguments["img_size"] = image_size
        if built_for != image_size:
            body = timm.create_model(
                name, pretrained=True, num_classes=0, **where, **_with_layers(arguments)
            )
    spec = {"kind": "timm", "name": config["architecture"], "arguments": arguments}
    if arguments.get("global_pool") == "":
        spec |= _token_rule(body, own)
    return Backbone(body, spec | {"tag": config.get("tag")} | origin, config["mean"], config["std"])


def _with_layers(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """JSON cannot hold a class, so ``"mlp_layer": "SwiGLUPacked"`` names one of timm or torch."""
    from timm import layers

    def layer(key: str, name: str) -> Any:
        name = name.rpartition(".")[2]
        found = getattr(layers, name, None) or getattr(nn, name, None)
        if not callable(found) and key == "mlp_layer":
            raise ValueError(f"{key} is '{name}', which is no layer of timm or torch")
        return found if name[:1].isupper() and callable(found) else name

    return {
        key: layer(key, value) if key.endswith("_layer") and isinstance(value, str) else value
        for key, value in arguments.items()
    }


def _colours(options: dict[str, Any]) -> dict[str, Any]:
    """Takes out the options that replace the model's normalisation."""
    given = {name: options.pop(name) for name in ("mean", "std") if name in options}
    for name, values in given.items():
        is_triple = isinstance(values, list | tuple) and len(values) == 3
        if not is_triple or not all(isinstance(v, int | float) and 0 <= v <= 1 for v in values):
            raise ValueError(f"the option {name} is {values}; give three numbers from 0 to 1")
    if 0 in given.get("std", ()):
        raise ValueError("the option std must be above 0")
    return {name: list(map(float, values)) for name, values in given.items()}


def _token_rule(body: nn.Module, options: dict[str, Any]) -> dict[str, Any]:
    """Takes out the options for pooling tokens. The body may know its number of registers."""
    owners = [body, getattr(body, "config", None)]
    stated = [getattr(o, n, 0) for o in owners for n in ("num_register_tokens", "num_reg_tokens")]
    rule = {"registers": options.pop("registers", max(stated))}
    if "pooling" in options:
        rule["pooling"] = options.pop("pooling")
    if rule.get("pooling", "token") not in ("token", "mean", "token+mean"):
        raise ValueError(f"pooling is '{rule['pooling']}'; choose from token, mean, token+mean")
    if not isinstance(rule["registers"], int) or rule["registers"] < 0:
        raise ValueError(f"the option registers is {rule['registers']}; give their number")
    return {name: value for name, value in rule.items() if value}


def _with(backbone: Backbone, changes: dict[str, Any]) -> Backbone:
    """The same body under a changed spec."""
    spec = backbone.spec | changes
    return type(backbone)(backbone.body, spec, spec["mean"], spec["std"]) if changes else backbone


@torch.no_grad()
def _require_round_trip(backbone: Backbone, image_size: int) -> None:
    probe = probe_pixels(image_size)
    try:
        expected = backbone.eval()(probe)
    except (AssertionError, AttributeError, RuntimeError, TypeError, ValueError) as error:
        raise ValueError(
            f"the backbone fails on an RGB image of {image_size} px ({error}). "
            "Set image_size to a size that it takes."
        ) from error
    try:
        rebuilt = rebuild_backbone(json.loads(json.dumps(backbone.spec))).eval()
        rebuilt.load_stored_weights(backbone.stored_weights())
        if not torch.dist(rebuilt(probe), expected) <= 1e-4 * expected.norm():
            raise ValueError("its features differ")
    except (AssertionError, RuntimeError, TypeError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise ValueError(
            f"a saved run of this backbone would not load as it was trained ({reason}). "
            "From Python, pass the model itself as the backbone."
        ) from error

"""From flags, files and keywords to a checked config."""

import os
import runpy
import tomllib
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from pyvil.analysis.target import TARGETS, only_target
from pyvil.data.indexing.index import Data
from pyvil.errors import PyvilError, listing, unknown
from pyvil.methods.base import METHODS
from pyvil.settings import HEAD_SIZES, SECTIONS
from pyvil.training.config import Config

_SECTIONS = {section.title: section for section in SECTIONS}


def read_config_file(path: str | Path) -> dict[str, Any]:
    """A TOML file's settings. Its ``plugin`` is relative to the file."""
    try:
        values = tomllib.loads(Path(path).read_bytes().decode("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise PyvilError(f"cannot read the config file {path}: {error}") from error
    if "plugin" in values:
        values["plugin"] = str((Path(path).parent / values["plugin"]).absolute())
    return values


def gather_options(
    config: str | Path | None, options: Mapping[str, Any], **optional: Any
) -> dict[str, Any]:
    """A config file's values under those given directly. A ``plugin`` among them is run.

    For the ``optional`` ones, ``None`` means not given.
    """
    layers = [read_config_file(config) if config else {}, options]
    layers.append({name: value for name, value in optional.items() if value is not None})
    if plugin := options.get("plugin", layers[0].get("plugin")):
        if not Path(plugin).is_file():
            raise PyvilError(f"the plugin {plugin} does not exist")
        runpy.run_path(str(plugin), run_name=Path(plugin).stem)  # Its methods register themselves.
    return {name: value for layer in layers for name, value in flatten(layer).items()}


def flatten(options: Mapping[str, Any]) -> dict[str, Any]:
    """``ptg={"copy-back": True}`` is ``ptg.copy_back``, and ``head={"dropout": 0}`` is ``dropout``.

    A target's own keyword, such as ``grades``, is the setting ``target`` with that argument.
    """
    flat: dict[str, Any] = {}
    for key, value in options.items():
        if isinstance(value, Mapping) and (stage := key.replace("_", "-")) in METHODS:
            flat |= flatten({f"{stage}.{name}": each for name, each in value.items()})
        elif isinstance(value, Mapping) and key in _SECTIONS:
            own = {key if name == "name" else name: each for name, each in flatten(value).items()}
            for name in own.keys() - _SECTIONS[key].model_fields.keys():
                raise unknown(f"setting of [{key}],", name, _SECTIONS[key].model_fields)
            flat |= own
        elif key in TARGETS and TARGETS[key].flag:
            argument = value if isinstance(value, str) else ",".join(map(str, value))
            flat["target"] = only_target([*filter(None, [flat.get("target")]), f"{key}:{argument}"])
        elif key == "target" and isinstance(value, type):
            flat[key] = getattr(value, "name", value.__name__)
        else:
            stage, dot, name = key.rpartition(".")
            flat[stage + dot + name.replace("-", "_")] = value
    return flat


def resolve(options: Mapping[str, Any], data: Data, holdout: Sequence[str] = ()) -> Config:
    options = {name: value for name, value in options.items() if name != "plugin"}
    backbone = options.get("backbone")
    if data.is_features and backbone not in (None, "none"):
        raise PyvilError("the data holds feature vectors, which take no backbone")
    if not data.is_features and "backbone" in options and backbone in (None, "none"):
        raise PyvilError("images need a backbone; none is for feature vectors")
    if data.is_features:
        options["backbone"] = None
    elif isinstance(backbone, nn.Module):
        options["backbone"] = type(backbone).__name__
    elif isinstance(backbone, os.PathLike):
        options["backbone"] = os.fspath(backbone)
    elif isinstance(backbone, list | tuple):
        if not all(isinstance(each, str | os.PathLike) for each in backbone):
            raise PyvilError("a committee is made of names and folders, and not of modules")
        options["backbone"] = ",".join(map(os.fspath, backbone))
    width = len(data.examples[0].content()) if data.is_features else None
    sources = data.select(~data.table["domain"].isin(holdout))
    return Config.resolve(options, width, max(len(sources.classes), 1))


def refuse_ignored(configs: Sequence[Config]) -> None:
    """Refuse a setting that none of these runs would obey, or that the head of one cannot have."""
    for config in configs:
        faults = [
            f"`{key}` would be ignored: {reason}"
            for key, reason in config.ignored.items()
            if key in HEAD_SIZES or all(key in other.ignored for other in configs)
        ]
        if faults:
            raise PyvilError(listing(faults, separator="; "))


def refuse_other_settings(options: Mapping[str, Any], known: Collection[str], what: str) -> None:
    if options.get("finetune", "none") != "none":
        raise PyvilError(f"finetune must be none, since a frozen backbone gives {what}")
    if others := [f"`{name}`" for name in options if name not in (*known, "preset", "finetune")]:
        raise PyvilError(f"{listing(others)} would be ignored: it has no effect on {what}")


def as_names(domains: Any) -> list[str]:
    if domains is None:
        return []
    return [str(domains)] if isinstance(domains, str | int) else [str(name) for name in domains]

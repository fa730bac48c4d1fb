"""From flags, files and keywords to a checked chain of stages."""

import runpy
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from pyvil.errors import PyvilError, explain, unknown
from pyvil.methods.base import METHODS, Method
from pyvil.settings import RUNTIME, Settings
from pyvil.training.presets import FINETUNING, FROM_SCRATCH, PRESETS

DEFAULT_METHOD = "vil"

_ALIASES = {
    "ptg": "erm+ptg",
    "ptg-lite": "erm+ptg-lite",
    "ptg-lite-nodrop": "erm+ptg-lite-nodrop",
    "erm-bayesian": "erm+bayesian",
}

Stage = tuple[type[Method], Settings]


@dataclass(frozen=True)
class Config:
    """A chain of methods, each with its validated settings."""

    method: str
    stages: list[Stage]

    @classmethod
    def resolve(cls, options: Mapping[str, Any]) -> "Config":
        """Defaults, then those of the backbone's kind, then the preset, then ``options``."""
        options = dict(options)
        preset = options.pop("preset", None)
        if preset is not None and preset not in PRESETS:
            raise unknown("preset", preset, PRESETS)
        values = PRESETS.get(preset, {}) | options
        if values.get("backbone") == "small-cnn":
            values = FROM_SCRATCH | values
        elif values.get("finetune", "none") != "none":
            values = FINETUNING | values
        method = values.pop("method", DEFAULT_METHOD)
        known = setting_names()
        for name in values.keys() - known:
            raise unknown("setting", name, sorted(known))
        config = cls(method, [(stage, _validate(stage, values)) for stage in parse_chain(method)])
        config._check()
        return config

    @property
    def settings(self) -> Settings:
        """The first stage's settings, which include all the shared ones."""
        return self.stages[0][1]

    @property
    def min_domains(self) -> int:
        return max(method.min_domains for method, _ in self.stages)

    @property
    def trains_backbone(self) -> bool:
        scopes = {getattr(settings, "scope", settings.finetune) for _, settings in self.stages}
        return scopes != {"none"}

    def to_dict(self) -> dict[str, Any]:
        """Every setting that shapes the result."""
        values: dict[str, Any] = {"method": self.method}
        for _, settings in self.stages:
            values |= settings.model_dump(exclude=set(RUNTIME))
        return values

    def _check(self) -> None:
        s = self.settings
        if s.backbone is None and (s.finetune != "none" or s.augment != "none"):
            raise PyvilError("feature vectors have no backbone to fine-tune or images to augment")


def parse_chain(method: str) -> list[type[Method]]:
    """The stages of a name such as ``coral+ptg``, with the conversion that PTG implies."""
    first, *rest = (name.strip() for name in str(method).lower().split("+"))
    stages: list[type[Method]] = []
    for name in [*_ALIASES.get(first, first).split("+"), *rest]:
        if name not in METHODS:
            raise unknown("method", name, dict.fromkeys([*METHODS, *_ALIASES]))
        if METHODS[name].refines != bool(stages):
            starters = [name for name, stage in METHODS.items() if not stage.refines]
            refiners = [name for name, stage in METHODS.items() if stage.refines]
            raise PyvilError(
                f"'{method}' is not a possible chain. It starts with one of {', '.join(starters)}; "
                f"after each + comes one of {', '.join(refiners)}."
            )
        if name == "ptg" and stages[-1].name != "bayesian":
            stages.append(METHODS["bayesian"])
        stages.append(METHODS[name])
    return stages


def setting_names() -> set[str]:
    return {name for method in METHODS.values() for name in method.settings_type.model_fields}


def read_config_file(path: str | Path) -> dict[str, Any]:
    """A TOML file's settings. Its ``plugin`` is relative to the file."""
    try:
        values = tomllib.loads(Path(path).read_bytes().decode("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise PyvilError(f"cannot read the config file {path}: {error}") from error
    values = {name.replace("-", "_"): value for name, value in values.items()}
    if "plugin" in values:
        values["plugin"] = str((Path(path).parent / values["plugin"]).absolute())
    return values


def gather_options(
    config: str | Path | None, options: Mapping[str, Any], **optional: Any
) -> dict[str, Any]:
    """A config file's values under those given directly. A ``plugin`` among them is run.

    For the ``optional`` ones, ``None`` means not given.
    """
    values = (read_config_file(config) if config else {}) | dict(options)
    values |= {name: value for name, value in optional.items() if value is not None}
    if values.get("plugin"):
        load_plugin(values["plugin"])
    return values


def load_plugin(path: str | Path) -> None:
    """Run a user's file, whose ``Method`` subclasses register themselves."""
    if not Path(path).is_file():
        raise PyvilError(f"the plugin {path} does not exist")
    runpy.run_path(str(path), run_name=Path(path).stem)


def _validate(method: type[Method], values: Mapping[str, Any]) -> Settings:
    fields = method.settings_type.model_fields
    given = {name: value for name, value in values.items() if name in fields}
    for name, value in given.items():
        # TOML and the command line have no null.
        if value == "none" and "'none'" not in str(fields[name].annotation):
            given[name] = None
    try:
        return method.settings_type(**given)
    except ValidationError as error:
        raise explain(error) from None

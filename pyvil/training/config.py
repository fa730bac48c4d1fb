"""A chain of stages, each with the settings that it uses and a note of which were asked for."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, get_args

from pydantic import ValidationError

from pyvil.errors import PyvilError, explain, unknown, warn
from pyvil.methods.base import METHODS, Method
from pyvil.methods.continuing import Continue
from pyvil.methods.moped import Bayesian
from pyvil.models.backbones.tuning import Part, Tuning
from pyvil.settings import AFTERWARDS, RUNTIME, WHOLE_RUN, Settings
from pyvil.training.recipes import ADAPTER_PACE, COMMITTEE, PRESETS, means_one_backbone, recipe_for

DEFAULT_METHOD = "vil"


@dataclass(frozen=True)
class Stage:
    """Plain JSON, so that a run opens without the code of its methods."""

    name: str
    values: dict[str, Any]
    #: The values that the user gave. The others were the defaults of the day.
    asked: list[str]
    code: str | None = None

    @property
    def method(self) -> type[Method]:
        if self.name not in METHODS:
            raise unknown("method", self.name, METHODS)
        return METHODS[self.name]

    @property
    def keys(self) -> set[str]:
        """The names by which its settings can be set."""
        return {key for name in self.values for key in (name, f"{self.name}.{name}")}

    def settings(self, **changes: Any) -> Any:
        """Typed. A setting that is newer than this stage has the value that stood in for it."""
        kind = self.method.settings_type
        return _validate(kind, kind.before() | self.values | changes)

    def differences(self, earlier: "Stage", names: Collection[str]) -> list[str]:
        return [
            f"{name} {earlier.values.get(name, 'unset')}, not {value}"
            for name, value in self.values.items()
            if name in names
            and earlier.values.get(name, None if name in self.asked else value) != value
        ]


@dataclass(frozen=True)
class Config:
    method: str
    stages: list[Stage]
    preset: str | None = None
    #: How many of the stages an earlier run has already been through.
    done: int = 0
    runtime: dict[str, Any] = field(default_factory=dict)
    #: What was asked for and would have no effect, with the reason.
    ignored: dict[str, str] = field(default_factory=dict)

    @classmethod
    def resolve(
        cls, options: Mapping[str, Any], width: int | None = None, classes: int | None = None
    ) -> "Config":
        """A recipe, then the preset, then ``options``, each of which changes only what it names.

        :param width: of the data's feature vectors, if it holds those.
        :param classes: how many the sources have.
        """
        asked = dict(options)
        preset = asked.pop("preset", None)
        if preset is not None and preset not in PRESETS:
            raise unknown("preset", preset, PRESETS)
        given = PRESETS.get(preset, {}) | asked
        asked.pop("method", None)
        empty = cls(given.get("method", DEFAULT_METHOD), [], preset)
        return empty._extend(
            empty.method, asked, recipe_for(given, width, classes) | PRESETS.get(preset, {})
        )

    def then(self, method: str, options: Mapping[str, Any]) -> "Config":
        """This chain with more stages. They inherit its settings, and never change them."""
        return self._extend(f"{self.method}+{method}", options, recipe_for(self.to_dict()))

    def with_seed(self, seed: int) -> "Config":
        stages = [
            replace(s, values=s.values | {"seed": seed}, asked=[*s.asked, "seed"])
            for s in self.stages
        ]
        return replace(self, stages=stages)

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> "Config":
        return cls(**{**record, "stages": [Stage(**stage) for stage in record["stages"]]})

    def to_json(self) -> dict[str, Any]:
        stored = asdict(replace(self, runtime={}))
        return {name: value for name, value in stored.items() if name != "ignored"}

    def to_dict(self) -> dict[str, Any]:
        """Every setting that shapes the result. Where a later stage differs, also ``ptg.lr``."""
        values: dict[str, Any] = {"method": self.method}
        for stage in self.stages:
            for name, value in stage.values.items():
                if values.setdefault(name, value) != value:
                    values[name if name in AFTERWARDS else f"{stage.name}.{name}"] = value
        return values

    def asked(self) -> dict[str, Any]:
        """The method, and what the user gave for the stages that were not yet done."""
        new = self.stages[self.done :]
        given = {name: stage.values.get(name) for stage in new for name in stage.asked}
        return {"method": self.method} | given

    @property
    def settings(self) -> Settings:
        """What the stages share, as the last has it."""
        values = {name: value for stage in self.stages for name, value in stage.values.items()}
        return _validate(Settings, Settings.before() | values | self.runtime)

    @property
    def min_domains(self) -> int:
        return max(stage.method.min_domains for stage in self.stages)

    @property
    def tuning(self) -> Tuning:
        """The most of the backbone that any stage trains."""
        parts = [self.settings.finetune, *(s.values.get("refine_scope") for s in self.stages)]
        widest = max(filter(None, parts), key=get_args(Part).index)
        return replace(self.settings.tuning, part=widest)

    def address(self, stage: Stage, name: str) -> str:
        """``stage.name`` if another stage means something else by ``name``."""
        owners = {each.method.settings_type.owner(name) for each in self.stages} - {None}
        return f"{stage.name}.{name}" if len(owners) > 1 else name

    def differences(self, earlier: "Config", ignoring: Collection[str] = ()) -> list[str]:
        """In what either of the two was asked for. A changed default is no difference."""
        if [stage.name for stage in self.stages] != [stage.name for stage in earlier.stages]:
            return [f"method {earlier.method}, not {self.method}"]
        presets = [self.preset, earlier.preset] if self.preset != earlier.preset else []
        by_preset = {name for preset in presets for name in PRESETS.get(preset or "", {})}
        found = []
        for new, old in list(zip(self.stages, earlier.stages))[self.done :]:
            names = {*new.asked, *old.asked, *by_preset} - _for_stage(new.name, ignoring).keys()
            found += new.differences(old, names)
        return list(dict.fromkeys(found))

    def keeping(self, earlier: "Config", ignoring: Collection[str] = ()) -> "Config":
        """With the defaults that ``earlier`` had, if it was asked for the same but ``ignoring``."""
        if self.differences(earlier, ignoring):
            return self
        stages = self.stages[: self.done]
        for new, old in list(zip(self.stages, earlier.stages))[self.done :]:
            own = {n: v for n, v in new.values.items() if n in _for_stage(new.name, ignoring)}
            stages.append(replace(new, values=old.values | own))
        return replace(self, method=earlier.method, stages=stages, ignored={})

    def reading_images_as(self, earlier: Sequence["Config"]) -> "Config":
        """With the default frozen backbone that these had, so that a table compares like runs."""

        def has_default(config: Config) -> bool:
            given = PRESETS.get(config.preset or "", {}) | config.asked()
            named = "backbone" in given or means_one_backbone(given)
            return (
                config.tuning.is_frozen and not named and config.settings.recipe != "from-scratch"
            )

        usual = next(filter(has_default, earlier), None)
        if usual is None or not has_default(self):
            return self
        names = COMMITTEE.keys() - self.asked().keys() - usual.asked().keys()
        kept = {name: getattr(usual.settings, name) for name in names}
        return replace(self, stages=[replace(s, values=s.values | kept) for s in self.stages])

    def _extend(self, chain: str, asked: Mapping[str, Any], defaults: dict[str, Any]) -> "Config":
        check_names(asked)
        stages, runtime = list(self.stages), {n: asked[n] for n in RUNTIME if n in asked}
        obeyed, reasons = set(runtime), {}
        for method in parse_chain(chain)[len(stages) :]:
            kind, keys = method.settings_type, _for_stage(method.name, asked)
            own = {name: asked[key] for name, key in keys.items()}
            usual = self._inherited(kind, defaults)
            if own.get("refine_scope") == "adapters" and "batch_size" not in self.asked():
                usual |= ADAPTER_PACE
            settings = _validate(kind, usual | own)
            idle = settings.idle() | dict.fromkeys(method.sets_itself, _own_pace(method))
            values = settings.model_dump(mode="json", exclude={*RUNTIME, *method.sets_itself})
            if issubclass(method, Continue):  # It also takes the settings of the method it repeats.
                first = stages[0].settings(**own).model_dump(mode="json", exclude=set(RUNTIME))
                values = {n: first[n] for n in own if n in first and n not in idle} | values
            if issubclass(method, Bayesian) and _has_posterior(stages, settings):
                idle |= dict.fromkeys(
                    Bayesian.starts_posterior, "the run has its posterior already"
                )
            for name, key in keys.items():
                default = usual.get(name, getattr(kind.model_fields.get(name), "default", None))
                if name in values and (name not in idle or values[name] == default):
                    obeyed.add(key)
                elif name in idle:
                    reasons[key] = idle[name]
            stages.append(Stage(method.name, values, sorted(own.keys() & values), method.code))
        ignored = {
            key: reasons.get(key, f"it is no setting of {chain.removeprefix(f'{self.method}+')}")
            for key in asked
            if key not in obeyed and not any(other.endswith(f".{key}") for other in obeyed)
        }
        config = Config(chain, stages, self.preset, len(self.stages), runtime, ignored)
        config._check(asked)
        return config

    def _inherited(self, kind: type[Settings], defaults: dict[str, Any]) -> dict[str, Any]:
        """What a new stage runs with where nothing is asked for."""
        # The defaults of pyvil's settings say nothing about a plug-in's namesakes.
        values = {n: v for n, v in defaults.items() if _is_built_in(kind.owner(n))}
        for earlier in self.stages:
            owner, own_pace = earlier.method.settings_type.owner, earlier.method.sets_itself
            shared = [(n, v) for n, v in earlier.settings() if owner(n) is kind.owner(n)]
            values |= {name: value for name, value in shared if name not in own_pace}
        return values

    def _check(self, asked: Collection[str]) -> None:
        s, new = self.settings, self.stages[self.done :]
        if s.backbone is None and not s.tuning.is_frozen:
            raise PyvilError("feature vectors have no backbone to fine-tune or images to augment")
        if s.bags and not self.tuning.is_frozen:
            raise PyvilError(
                "bags pool the features of a frozen, pretrained backbone: set `finetune` and "
                "`augment` to none"
            )
        for name in asked:
            meanings = {stage.method.settings_type.owner(name): stage.name for stage in new}
            if len(users := [f"{v}.{name}" for k, v in meanings.items() if k]) > 1:
                warn(f"{name} sets both {' and '.join(users)}. Use those names to set them apart.")


def stage_names(chain: str) -> list[str]:
    """The stages of a name such as ``coral+ptg``, with those that it implies."""
    names: list[str] = []
    for name in (
        str(chain)
        .lower()
        .replace("erm-bayesian", "bayesian")
        .replace("ptg-shrink", "shrink+ptg")
        .split("+")
    ):
        name = name.strip()
        if not names and name in METHODS and METHODS[name].refines:
            names.append("erm")
        if name == "ptg" and names[-1] != "bayesian":
            names.append("bayesian")
        names.append(name)
    return names


def parse_chain(chain: str) -> list[type[Method]]:
    first, *rest = (Stage(name, {}, []).method for name in stage_names(chain))
    if not all(method.refines for method in rest):
        refiners = ", ".join(name for name, method in METHODS.items() if method.refines)
        raise PyvilError(
            f"'{chain}' is not a possible chain. After each + comes one of {refiners}."
        )
    return [first, *rest]


def setting_names() -> set[str]:
    return {name for method in METHODS.values() for name in method.settings_type.model_fields}


def check_names(keys: Collection[str]) -> None:
    """Each is a setting, or ``stage.setting``."""
    for key in keys:
        stage, _, name = key.rpartition(".")
        known = Stage(stage, {}, []).method.settings_type.model_fields if stage else setting_names()
        if name not in known:
            raise unknown(f"setting{stage and ' of '}{stage}", name, sorted(known))
        if stage and name in WHOLE_RUN:
            raise PyvilError(f"{name} holds for the whole run, so {key} cannot be set")


def _for_stage(stage: str, keys: Collection[str]) -> dict[str, str]:
    """The key that sets each of a stage's settings: ``stage.name`` beats ``name``."""
    own = {key.removeprefix(f"{stage}."): key for key in keys if key.startswith(f"{stage}.")}
    return {key: key for key in keys if "." not in key} | own


def _own_pace(method: type[Method]) -> str:
    length = [
        n for n in ("bayesian_steps", "refine_steps") if n in method.settings_type.model_fields
    ]
    advice = f", and its length is {length[0]}" if length and "steps" in method.sets_itself else ""
    return f"the stage {method.name} sets that itself{advice}"


def _has_posterior(earlier: list[Stage], settings: Any) -> bool:
    """Whether all that a stage would make Bayesian is so already."""
    is_bayesian = earlier[0].values.get("bayesian_features", False)
    has_adapters = settings.tuning.part == settings.finetune == "adapters"
    return is_bayesian and (has_adapters or not settings.tuning.trains) and len(earlier) == 1


def _is_built_in(owner: type | None) -> bool:
    return owner is not None and owner.__module__.startswith("pyvil.")


def _validate(kind: type[Settings], values: Mapping[str, Any]) -> Settings:
    given = {name: value for name, value in values.items() if name in kind.model_fields}
    for name, value in given.items():
        # TOML and the command line have no null.
        if value == "none" and "'none'" not in str(kind.model_fields[name].annotation):
            given[name] = None
    try:
        return kind(**given)
    except ValidationError as error:
        raise explain(error) from None

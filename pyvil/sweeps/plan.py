"""From the description of a sweep to its list of runs."""

import itertools
import math
import random
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from pyvil.analysis.target import Target, keywords_for, questions_of, target_for
from pyvil.data.benchmarks.catalogue import protocol_holdouts
from pyvil.data.indexing.index import Data
from pyvil.data.loading import load_data
from pyvil.errors import PyvilError, explain, listing, warn
from pyvil.files import fingerprint
from pyvil.fitting.partition import check_sources
from pyvil.methods.search import Around, Choice, LogUniform, Space
from pyvil.settings import setting
from pyvil.sweeps.selection import LEAVING_OUT
from pyvil.training.config import Config, check_names
from pyvil.training.networks import own_weights
from pyvil.training.options import as_names, flatten, refuse_ignored, resolve

_MOST_JOBS = 100_000

Selection = Literal["validation", "leave-one-domain-out", "worst-left-out", "oracle"]


class Design(BaseModel):
    """What a sweep compares. Any other key of its config is a training setting."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    methods: list[str] = setting([], "the methods or chains to compare, separated by commas")
    seeds: int = setting(3, "seeds for each trial", ge=1, le=1000)
    trials: int = setting(1, "sets of hyperparameters; the first is the defaults", ge=1, le=1000)
    selection: Selection = setting(
        "validation", "how a trial is chosen; oracle peeks at the target"
    )
    holdouts: list[Any] = Field([])
    search: dict[str, Any] = Field({})
    grid: dict[str, list[Any]] = Field({})
    variants: dict[str, dict[str, Any]] = Field({})


@dataclass(frozen=True)
class Job:
    """One use of a run in the results. Jobs with the same ``run`` share it."""

    run: str
    variant: str
    trial: int
    seed: int
    holdout: list[str]
    #: The values of the settings that the sweep varies.
    swept: dict[str, Any]
    #: For leave-one-domain-out selection, the source that this run also holds out.
    validates_on: str | None = None
    #: The finding that this run answers, if the sweep asks several.
    question: str = ""


@dataclass(frozen=True)
class RunSpec:
    name: str
    config: Config
    holdout: list[str]
    #: Runs of a family begin with the same stage, and so go to the same process.
    family: str


def plan(
    data: Data, options: Mapping[str, Any], earlier: Mapping[str, Sequence[Config]] = {}
) -> tuple[Design, list[Job], list[RunSpec]]:
    """``earlier`` has each variant's trials as first planned, whose defaults are kept."""
    design, shared = _split_options(options)
    holdouts = [sorted(map(data.domain_named, as_names(each))) for each in design.holdouts]
    holdouts = holdouts or protocol_holdouts(data)
    if not (questions := questions_of(shared.get("target", Target.name))):
        return design, *_plan(data, design, shared, holdouts, earlier)
    target_for(shared["target"], data)  # To refuse a finding that is never present.
    jobs, runs = [], []
    for question, target in questions.items():
        own = load_data(data, **keywords_for(target))
        if usable := _holdouts_for(question, own.domains, data.domains, holdouts, design):
            found = _plan(own, design, shared | {"target": target}, usable, earlier)
            jobs += [replace(job, question=question) for job in found[0]]
            runs += found[1]
    if not jobs:
        raise PyvilError("no finding has labels at a held-out domain and at enough of its sources")
    return design, jobs, runs


def _holdouts_for(
    question: str, own: list[str], every: list[str], holdouts: list[list[str]], design: Design
) -> list[list[str]]:
    """Those at which it can be scored, and learnt by any method. So all compare on the same."""
    usable, least = [], 2 + (design.selection in LEAVING_OUT)
    for holdout in (each for each in holdouts if set(each) & set(own)):
        if len(set(own) - set(holdout)) >= min(least, len(every) - len(holdout)):
            usable.append(holdout)
        else:
            warn(f"too few sources have labels of '{question}', so {listing(holdout)} goes without")
    return usable


def _plan(
    data: Data,
    design: Design,
    shared: dict[str, Any],
    holdouts: list[list[str]],
    earlier: Mapping[str, Sequence[Config]],
) -> tuple[list[Job], list[RunSpec]]:
    variants = {method: {"method": method} for method in design.methods} | design.variants
    if not variants:
        raise PyvilError("name the methods to compare, such as --methods erm,vil")
    points = math.prod(map(len, design.grid.values()))
    if (
        count := len(variants) * design.trials * points * design.seeds * len(holdouts)
    ) > _MOST_JOBS:
        raise PyvilError(
            f"{count:,} jobs are over the limit of {_MOST_JOBS:,}: lower `seeds` or `trials`"
        )
    jobs, runs, configs, weights_of = [], {}, [], cache(own_weights)
    for name, variant in variants.items():
        known = earlier.get(name, ())
        for trial, (swept, config) in enumerate(_trials(data, design, shared, variant, known)):
            if not known:
                config = config.reading_images_as([each[0] for each in earlier.values() if each])
            configs.append(config)
            weights = weights_of(config.settings.backbone)
            edited = (
                [s.code for s, t in zip(config.stages, known[0].stages) if s.code != t.code]
                if known
                else []
            )
            for seed, holdout in itertools.product(range(design.seeds), holdouts):
                sources = [domain for domain in data.domains if domain not in holdout]
                for extra in [None, *sources] if design.selection in LEAVING_OUT else [None]:
                    held = sorted(each for each in data.domains if each in [*holdout, extra])
                    remaining = [domain for domain in sources if domain != extra]
                    check_sources(remaining, config)
                    spec = _run_spec(config.with_seed(seed), held, weights, edited)
                    runs[spec.name] = spec
                    jobs.append(Job(spec.name, name, trial, seed, holdout, swept, extra))
    refuse_ignored(configs)
    declared = {key for config in configs for stage in config.stages for key in stage.keys}
    if unused := sorted((flatten(design.grid) | flatten(design.search)).keys() - declared):
        raise PyvilError(f"no method of this sweep has the setting {listing(unused)}")
    return jobs, list(runs.values())


def _split_options(options: Mapping[str, Any]) -> tuple[Design, dict[str, Any]]:
    own = {name: value for name, value in options.items() if name in Design.model_fields}
    shared = {name: value for name, value in options.items() if name not in own}
    for name, instead in [("seed", "seeds"), ("method", "methods"), ("holdout", "holdouts")]:
        if name in shared:
            raise PyvilError(f"a sweep takes '{instead}', not '{name}'")
    if isinstance(own.get("methods"), str):
        own["methods"] = [name.strip() for name in own["methods"].split(",") if name.strip()]
    try:
        return Design(**own), shared
    except ValidationError as error:
        raise explain(error) from None


def _trials(
    data: Data,
    design: Design,
    shared: dict[str, Any],
    variant: dict[str, Any],
    earlier: Sequence[Config],
) -> Iterator[tuple[dict[str, Any], Config]]:
    """The swept values and the config of each trial: every grid point of every draw."""

    def configured(chosen: Mapping[str, Any], *may_differ: Any) -> Config:
        config = resolve(fixed | dict(chosen), data)
        for ignoring, known in itertools.product(may_differ, earlier):
            if not config.differences(known, {"seed", *ignoring}):
                return config.keeping(known, {"seed", *ignoring} & chosen.keys())
        return config

    fixed = shared | flatten({n: v for n, v in variant.items() if n not in ("grid", "search")})
    grid = flatten(design.grid | variant.get("grid", {}))
    config, spaces = configured({}, grid), {}
    defaults = {f"{s.name}.{n}": value for s in config.stages for n, value in s.values.items()}
    defaults |= config.to_dict()
    for stage in config.stages:
        for name, space in stage.method.search_space.items():
            is_given = name in fixed or f"{stage.name}.{name}" in fixed
            if not is_given and (
                stage.values.get(name) is not None or not isinstance(space, Around)
            ):
                spaces[config.address(stage, name)] = space
    spaces |= flatten(design.search | variant.get("search", {}))
    check_names({*spaces, *grid})
    if not all(isinstance(values, list) and values for values in grid.values()):
        raise PyvilError("each entry of a grid is a list of values, such as lr = [1e-4, 1e-3]")
    grid = {name: values for name, values in grid.items() if name in defaults}
    spaces = {n: _space(n, s) for n, s in spaces.items() if n in defaults and n not in grid}

    for draw in range(design.trials):
        # Seeded by trial and name alone: seeds, domains and chains that begin alike all agree.
        drawn = {
            n: s.draw(random.Random(f"{draw} {n.rpartition('.')[2]}"), defaults[n])
            for n, s in spaces.items()
            if draw
        }
        unchanged = {name: defaults[name] for name in spaces if design.trials > 1}
        for point in itertools.product(*grid.values()):
            chosen = drawn | dict(zip(grid, point))
            yield unchanged | chosen, configured(chosen, (), drawn)


def _space(name: str, given: Any) -> Space:
    match given:
        case Choice() | LogUniform() | Around():
            return given
        case {"choice": [_, *_] as values}:
            return Choice(tuple(values))
        case {"log_uniform": [int() | float() as low, int() | float() as high]} if 0 < low < high:
            return LogUniform(low, high)
        case {"around": int() | float() as factor} if factor > 0:
            return Around(factor)
    raise PyvilError(
        f"the search space of {name} is {given}. Use {{choice = [...]}}, "
        "{log_uniform = [low, high]} or {around = factor}."
    )


def _run_spec(
    config: Config, holdout: list[str], weights: str | None, edited: list[Any]
) -> RunSpec:
    """``edited`` is the code of plug-ins that have changed since the sweep began."""
    values = config.to_dict() | ({"weights": weights} if weights else {})
    label = re.sub(r"[^\w+-]+", "_", f"{config.method}-{'+'.join(holdout)}")[:60]
    name = f"{label}-seed{values['seed']}-{fingerprint(values, holdout)[:8]}"
    name += f".{fingerprint(edited)[:8]}" if edited else ""
    first = config.stages[0]
    return RunSpec(name, config, holdout, fingerprint(first.name, first.values, holdout))

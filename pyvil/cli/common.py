"""Flags and output that several commands share.

A command is a function that adds its flags to a parser and returns the function to call with
them. A flag that is not given is not passed, so each default lives in the Python API alone.
"""

import argparse
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel

from pyvil.errors import PyvilError

Action = Callable[..., int | None]
Parser = argparse.ArgumentParser

_DATA = "a folder <domain>/<class>/<image>, a CSV or Excel table, or NAME:DIR for a benchmark"
#: The settings that ``--help`` shows. The last have no one default.
_BY_RECIPE = ("backbone", "image_size", "steps", "batch_size", "lr")
_COMMON = (
    "bags",
    "finetune",
    "seed",
    "device",
    "skip_unreadable",
    *_BY_RECIPE,
)


def add_data(parser: Parser, name: str = "data", **options: Any) -> None:
    parser.add_argument(name, metavar="DATA", help=_DATA, **options)
    parser.add_argument("--splits", metavar="DIR", help="a folder of PACS-style split lists")
    add_columns(parser)


def add_columns(parser: Parser) -> None:
    group = parser.add_argument_group("for a table with names of its own")
    for flags, text in [
        (["--path-column"], "holds each image's path, or its id without an extension"),
        (["--label-column"], "holds the class; or A,B,C, if each class has a column of 0 and 1"),
        (["--domain-column", "--site-column"], "holds the site"),
        (["--group-column"], "holds the patient, lesion or slide"),
        (["--split-column"], "holds train, val or test; or none, to ignore it"),
    ]:
        group.add_argument(*flags, metavar="NAME", help=f"the column that {text}")
    group.add_argument("--split-values", metavar="0=train,1=val", help="what it calls its splits")
    group.add_argument("--feature-columns", metavar="A,B*", help="the columns that are features")
    group.add_argument("--image-folder", metavar="DIR", help="where its images lie, at any depth")


def take_tables(files: Sequence[str], arguments: dict[str, Any]) -> list[Any]:
    """The files, with each table among them read under the column flags, if there are any."""
    from pyvil.data.indexing.columns import take_columns
    from pyvil.data.loading import is_table, load_inputs

    if not (columns := take_columns(arguments)):
        return list(files)
    if not any(map(is_table, files)):
        raise PyvilError(f"{next(iter(columns))} is for a table, and none is given")
    return [load_inputs(file, **columns) if is_table(file) else file for file in files]


def take_data(arguments: dict[str, Any]) -> Any:
    """Unless it has flags of its own, it is left for the command to read as its target needs."""
    from pyvil.analysis.target import keywords_for
    from pyvil.data.indexing.columns import take_columns
    from pyvil.data.loading import load_data

    source, splits = arguments.pop("data", None), arguments.pop("splits", None)
    columns = take_columns(arguments)
    if source is None and columns:
        raise PyvilError(f"{next(iter(columns))} is for a table, and none is given")
    if source is None or not (splits or columns):
        return source
    return load_data(source, splits=splits, **columns, **keywords_for(target_in(arguments)))


def target_in(arguments: dict[str, Any]) -> str:
    """The setting ``target``, as the flags give it."""
    from pyvil.analysis.target import TARGETS, only_target

    asked = [f"{name}:{arguments[name]}" for name in TARGETS if name in arguments]
    return only_target(asked or ([arguments["target"]] if "target" in arguments else []))


def add_out(parser: Parser, metavar: str) -> None:
    parser.add_argument("--out", metavar=metavar, required=True, help="the folder to write")
    parser.add_argument("--overwrite", action="store_true", help="replace what that folder holds")


def add_settings(parser: Parser, argv: list[str], skip: Collection[str] = ()) -> None:
    """A flag for each setting of each method, including those of a ``--plugin``."""
    from pyvil.methods.base import METHODS
    from pyvil.settings import SECTIONS, Settings
    from pyvil.training.recipes import PRESETS, RECIPES

    _add_files(parser, argv)
    if "preset" not in skip:
        parser.add_argument("--preset", metavar="NAME", help=f"one of {', '.join(PRESETS)}")
    if "target" not in skip:
        add_targets(parser)
    for flag in {a.partition("=")[0] for a in argv if re.match(r"--[\w-]+\.[\w-]+(=|$)", a)}:
        parser.add_argument(flag, dest=flag[2:], nargs="?", const=True, help=argparse.SUPPRESS)

    def other_defaults(name: str) -> str:
        return "".join(f"; {n}: {values[name]}" for n, values in RECIPES.items() if name in values)

    headings: dict[str, tuple[str, type[BaseModel]]] = {}
    models: list[Any] = [*SECTIONS, Settings, *(each.settings_type for each in METHODS.values())]
    for model in models:
        for name in (name for name in model.model_fields if name not in skip):
            users = [n for n, m in METHODS.items() if name in m.settings_type.model_fields]
            whose = f"[{model.title}]" if model in SECTIONS else f"of {', '.join(users)}"
            headings.setdefault(
                name, ("settings" if model is Settings else f"settings {whose}", model)
            )
    shows_all = "--help-all" in argv
    parser.add_argument("--help-all", action="help", help="show every setting, and exit")
    for name, (heading, model) in headings.items():
        if shows_all:
            add_fields(parser, heading, model, [name], other_defaults)
        else:
            add_fields(parser, "common settings", model, [name], is_shown=name in _COMMON)
    if shows_all:
        parser.epilog = (
            f"The recipes are {', '.join(RECIPES)}. vil over a frozen backbone takes linear, and "
            "other methods hidden-layer. --STAGE.SETTING, such as --ptg.lr, sets one stage's alone."
        )


def add_targets(parser: Parser) -> None:
    from pyvil.analysis.target import TARGETS

    for target in (each for each in TARGETS.values() if each.flag):
        parser.add_argument(f"--{target.name}", metavar="NAMES", help=target.flag)


def add_bags(parser: Parser) -> None:
    parser.add_argument("--bags", metavar="COLUMN", help="the column that gathers images into bags")


def _add_files(parser: Parser, argv: list[str]) -> None:
    """Any plugin runs now, so that its settings get flags."""
    from pyvil.training.options import gather_options

    early = Parser(add_help=False, allow_abbrev=False, argument_default=argparse.SUPPRESS)
    for each in (parser, early):
        each.add_argument("--config", metavar="FILE.toml", help="settings; flags override them")
        each.add_argument("--plugin", metavar="FILE.py", help="defines more methods or targets")
    files = vars(early.parse_known_args(argv)[0])
    gather_options(files.pop("config", None), files)


def add_fields(
    parser: Parser,
    heading: str,
    model: type[BaseModel],
    names: Iterable[str] | None = None,
    remark: Callable[[str], str] = lambda name: "",
    is_shown: bool = True,
) -> None:
    """Flags for a model's described fields. Their values stay text until the model checks them."""
    groups = parser.__dict__.setdefault("groups_by_heading", {})
    if heading not in groups:
        groups[heading] = parser.add_argument_group(heading)
    for name in names or model.model_fields:
        field = model.model_fields[name]
        if field.description is None:
            continue
        kinds = {field.annotation, *get_args(field.annotation)}
        choices = [v for kind in kinds if get_origin(kind) is Literal for v in get_args(kind)]
        default = (
            "" if field.default in (None, []) else f" (default: {field.default}{remark(name)})"
        )
        default = " (default: by recipe)" if not remark(name) and name in _BY_RECIPE else default
        text = (field.description + default).replace("%", "%%")
        options: dict[str, Any] = {"help": text if is_shown else argparse.SUPPRESS}
        if bool in kinds:
            options["action"] = argparse.BooleanOptionalAction
        else:
            options["metavar"] = "|".join(choices) or (
                "N" if int in kinds else "X" if float in kinds else "NAME"
            )
        groups[heading].add_argument(f"--{name.replace('_', '-')}", **options)


def add_operating_point(parser: Parser) -> None:
    parser.add_argument(
        "--positive", metavar="CLASS", help="the class to screen for (default: the run's flag)"
    )
    parser.add_argument(
        "--threshold",
        metavar="P",
        type=float,
        help="call an image that class from this probability (default: the run's flag, or else "
        "the top class)",
    )


def add_subgroups(parser: Parser) -> None:
    parser.add_argument(
        "--by",
        metavar="COLUMN",
        action="append",
        help="split the metrics by a column of the table, such as scanner; repeatable",
    )


def add_by_group(parser: Parser, text: str = "score each patient once, not each image") -> None:
    parser.add_argument("--by-group", action="store_true", help=text)


def add_requirements(parser: Parser) -> None:
    for name, text in [
        ("accuracy", "what counts as ready (default: 0.9, unless another is given)"),
        ("sensitivity", "the same, for the positive class"),
        ("specificity", "the same; of these two, one that is left out is 0.5"),
        ("kappa", "for grades, in place of the accuracy (default: 0.6)"),
    ]:
        parser.add_argument(f"--min-{name}", metavar="X", type=float, help=text)
    add_operating_point(parser)
    add_subgroups(parser)
    add_by_group(parser)
    add_new_patients(parser)


def add_new_patients(parser: Parser) -> None:
    parser.add_argument(
        "--new-patients",
        action="store_true",
        help="vouch that the run has met none of these patients, where it lacks the key to check",
    )

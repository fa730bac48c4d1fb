"""``pyvil summarize``, ``combine``, ``federate`` and ``extract``."""

from typing import Any

import pyvil
from pyvil.cli.common import Action, Parser, add_bags, add_columns, add_fields, add_out, add_targets
from pyvil.cli.printing import in_turn, print_table
from pyvil.errors import PyvilError
from pyvil.progress import say
from pyvil.settings import FEATURE_SETTINGS, Settings
from pyvil.training.recipes import PRESETS


def summarize(parser: Parser, argv: list[str]) -> Action:
    parser.add_argument(
        "data", metavar="DATA", help="a folder <class>/<image>, or a table with path and label"
    )
    parser.add_argument("--out", metavar="FILE.safetensors", required=True)
    parser.add_argument("--site", metavar="NAME", help="default: the name of the folder or table")
    _add_skip_small_classes(parser)
    add_columns(parser)
    add_targets(parser)
    add_bags(parser)
    _add_feature_settings(parser)

    def action(**arguments: Any) -> None:
        print(pyvil.summarize(**arguments))
        say(f"Wrote {arguments['out']}. `pyvil combine` makes a run of several such files.")

    return action


def combine(parser: Parser, argv: list[str]) -> Action:
    parser.add_argument(
        "parts", metavar="SUMMARY_OR_RUN", nargs="+", help="files of `pyvil summarize`, and runs"
    )
    add_out(parser, "RUN")
    parser.add_argument(
        "--backbone", metavar="NAME", help="where the summaries' backbone lies here"
    )
    parser.add_argument(
        "--distinct-classes", action="store_true", help="names that look alike are not one class"
    )
    parser.add_argument("--device", metavar="D", help="cpu, cuda, ... (default: auto)")
    return lambda parts, **arguments: _show(pyvil.combine(*parts, **arguments))


def federate(parser: Parser, argv: list[str]) -> Action:
    from pyvil.consortium.at_centre import ROUND_SETTINGS
    from pyvil.methods.continuing import DecayedSettings
    from pyvil.methods.moped import BayesianSettings

    parser.add_argument(
        "sites", metavar="SITE", nargs="+", help="each one's folder or table; with --app, its name"
    )
    add_out(parser, "RUN")
    parser.add_argument(
        "--rounds", metavar="N", type=int, help="of PTG (default: 0, summaries only)"
    )
    parser.add_argument(
        "--app", metavar="DIR", help="only write this Flower app, for a deployment of your own"
    )
    parser.add_argument(
        "--patience", metavar="SECONDS", type=float, help="to wait for a site (default: 3600)"
    )
    parser.add_argument(
        "--no-flower", dest="flower", action="store_false", help="do the same in one process"
    )
    _add_skip_small_classes(parser)
    _add_feature_settings(parser, skip="device")
    for name in ROUND_SETTINGS:
        model = DecayedSettings if name in DecayedSettings.model_fields else BayesianSettings
        add_fields(parser, "settings of the rounds", model, [name])

    def action(**arguments: Any) -> None:
        if "app" not in arguments:
            _show(pyvil.federate(**arguments))
        elif arguments.keys() & {"flower", "skip_small_classes"}:
            raise PyvilError("--no-flower and --skip-small-classes are for sites on this machine")
        else:
            print(pyvil.flower_app(**arguments))

    return action


def extract(parser: Parser, argv: list[str]) -> Action:
    from pyvil.sweeps.executors import Resources

    parser.add_argument("data", metavar="DATA", help="as for train, or any folder of images")
    parser.add_argument(
        "--holdout", metavar="DOMAIN", action="append", help="as for train; matters for deep images"
    )
    add_columns(parser)
    add_fields(parser, "where to run", Resources)
    _add_feature_settings(parser)
    parser.epilog = "The same command goes on where it was stopped."

    def action(**arguments: Any) -> None:
        pyvil.extract(**arguments)

    return action


def _add_feature_settings(parser: Parser, skip: str = "") -> None:
    parser.add_argument("--config", metavar="FILE.toml", help="settings; flags override them")
    parser.add_argument("--preset", metavar="NAME", help=f"one of {', '.join(PRESETS)}")
    names = [name for name in (*FEATURE_SETTINGS, "finetune") if name != skip]
    add_fields(parser, "settings that shape the features", Settings, names)


def _add_skip_small_classes(parser: Parser) -> None:
    parser.add_argument(
        "--skip-small-classes",
        action="store_true",
        help="leave out a class of under 5 images or 3 patients instead of stopping",
    )


def _show(run: "pyvil.Run | pyvil.Panel") -> None:
    for each in in_turn(run):
        counts = each.provenance.counts
        rows = [[name, *(own[name] for own in counts.values())] for name in each.classes]
        print_table([["class", *counts], *rows])
        if each.forecast:
            print(f"\nForecast for a new site. {each.forecast}")
    say(f"Saved in {run.path}")

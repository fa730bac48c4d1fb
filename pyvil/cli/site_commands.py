"""``pyvil check``, ``suggest`` and ``adapt``."""

import json
import sys
from typing import Any

import pyvil
from pyvil.analysis.safeguards import describe_calibration
from pyvil.cli.common import (
    Action,
    Parser,
    add_data,
    add_new_patients,
    add_out,
    add_requirements,
    take_data,
    take_tables,
)
from pyvil.cli.printing import (
    check_png,
    in_turn,
    print_classes,
    print_metrics,
    print_subgroups,
    write_png,
)
from pyvil.cli.run_commands import add_promises, add_run, add_skip_unreadable, take_trained
from pyvil.errors import counted
from pyvil.files import to_csv
from pyvil.progress import say


def check(parser: Parser, argv: list[str]) -> Action:
    _add_site(parser)
    add_requirements(parser)
    parser.add_argument("--json", action="store_true", help="the verdict and its figures, as JSON")
    parser.add_argument(
        "--sheet", metavar="FILE.png", help="draw any cluster of images on which the run is worse"
    )
    parser.add_argument("--strict", action="store_true", help="exit with 1 unless it is ready")

    def action(sheet: str | None = None, strict: bool = False, **arguments: Any) -> int:
        as_json = arguments.pop("json", False)
        if sheet is not None:
            check_png("--sheet", sheet)
        verdict = _call(pyvil.check, arguments)
        print(json.dumps(verdict.to_dict(), indent=2) if as_json else verdict)
        if verdict.classes and not as_json:
            print()
            print_classes(["class"], {(name,): row for name, row in verdict.classes.items()})
            print_subgroups([], {(): verdict.subgroups})
        if sheet is not None and verdict.weak_spots:
            write_png(sheet, pyvil.plots.weak_spots(verdict.weak_spots))
        elif sheet is not None:
            say("No cluster of images is worse than chance explains, so there is no sheet.")
        elif verdict.weak_spots:
            say("--sheet FILE.png draws the images on which it is worse.")
        return 1 if strict and verdict.verdict != "ready" else 0

    return action


def suggest(parser: Parser, argv: list[str]) -> Action:
    _add_site(parser)
    parser.add_argument("--images", metavar="N", type=int, help="how many to pick (default: 30)")
    parser.add_argument("--referred", action="store_true", help="also those that the run refers")
    parser.add_argument(
        "--random", metavar="N", type=int, help="also draw N at random, which can prove a result"
    )
    parser.add_argument(
        "--out",
        metavar="FILE.csv|FILE.html",
        help="a table to fill in, or a page to label on and to save a CSV from (default: stdout)",
    )
    parser.epilog = "Once they are labelled, pass the CSV to `pyvil adapt` beside the site."

    def action(**arguments: Any) -> None:
        table = _call(pyvil.suggest, arguments)
        if "out" in arguments:
            say(f"Wrote {counted(len(table), 'image')} to {arguments['out']}. {parser.epilog}")
        else:
            sys.stdout.write(to_csv(table))

    return action


def adapt(parser: Parser, argv: list[str]) -> Action:
    _add_site(parser)
    add_out(parser, "RUN2")
    parser.add_argument(
        "--class-mix", metavar="a=3,b=1", help="every class's share or count at the site, if known"
    )
    parser.add_argument(
        "--new-class",
        metavar="NAME",
        action="append",
        help="teach a class that the run lacks from about 10 of the site's labels; repeatable",
    )
    parser.add_argument(
        "--afresh", action="store_true", help="forget what the run has from a site (default: add)"
    )
    add_promises(parser)
    add_new_patients(parser)

    def action(**arguments: Any) -> None:
        run = _call(pyvil.adapt, arguments)
        for each in in_turn(run):
            print(
                each.adaptation or "Not adapted.", *describe_calibration(each.calibration), sep="\n"
            )
            if each.record.scored and each.record.scored.role == "held-out":
                print("\nOn the held-out images whose labels were not used:")
                print_metrics(each.evaluate()["domains"])
        say(f"Saved in {run.path}")

    return action


def _add_site(parser: Parser) -> None:
    add_run(parser)
    parser.add_argument(
        "site",
        metavar="SITE",
        nargs="*",
        help="a folder of images, a folder <class>/<image>, or a CSV with path and optionally "
        "label and group; several are merged",
    )
    parser.add_argument("--domain", metavar="NAME", help="rehearse on this held-out domain")
    parser.add_argument("--labels", metavar="N", type=int, help="with N of its labels (default: 0)")
    parser.add_argument("--seed", metavar="N", type=int, help="which ones (default: 0)")
    add_data(parser, "--data")
    add_skip_unreadable(parser)


def _call(function: Any, arguments: dict[str, Any]) -> Any:
    run, files = take_trained(arguments), arguments.pop("site", [])
    site = take_tables(files, arguments) if files else []
    return function(run, *site, data=take_data(arguments), **arguments)

"""``pyvil sweep`` and ``table``."""

from collections import Counter
from typing import Any

import pyvil
from pyvil.cli.common import (
    Action,
    Parser,
    add_data,
    add_fields,
    add_operating_point,
    add_out,
    add_settings,
    take_data,
)
from pyvil.cli.printing import print_table
from pyvil.files import to_csv
from pyvil.sweeps.executors import Resources
from pyvil.sweeps.plan import Design
from pyvil.sweeps.selection import LABELS
from pyvil.sweeps.tables import metrics as known_metrics


def sweep(parser: Parser, argv: list[str]) -> Action:
    add_data(parser)
    add_out(parser, "SWEEP")
    parser.add_argument(
        "--holdout",
        dest="holdouts",
        metavar="DOMAIN",
        action="append",
        help="only this one in turn; repeatable",
    )
    parser.add_argument("--budget", metavar="NAME", help="apply the config's [budgets.NAME] table")
    parser.add_argument("--dry-run", action="store_true", help="show the number of jobs and stop")
    add_fields(parser, "what to compare", Design)
    add_fields(parser, "where to run", Resources)
    add_settings(parser, argv, skip=["seed"])

    def action(**arguments: Any) -> int:
        result = pyvil.sweep(take_data(arguments), **arguments)
        if "dry_run" in arguments:
            print(f"{len(result.runs)} jobs")
            counts = Counter(variant for variant, _ in {(j.variant, j.run) for j in result.jobs})
            print_table(
                [(name, counts[name]) for name in dict.fromkeys(j.variant for j in result.jobs)]
            )
            return 0
        if len(result.failures) < len(result.runs):
            print(result.table(), end="")
        return 1 if result.failures else 0

    return action


def table(parser: Parser, argv: list[str]) -> Action:
    parser.add_argument("path", metavar="SWEEP")
    parser.add_argument("--format", choices=["md", "csv", "latex"], help="default: md")
    parser.add_argument(
        "--metric",
        dest="metrics",
        choices=list(known_metrics()),
        action="append",
        help="repeatable (default: accuracy, nll, ece; after auroc, sensitivity and specificity "
        "for two classes)",
    )
    add_operating_point(parser)
    parser.add_argument("--selection", choices=list(LABELS), help="default: the sweep's")
    parser.add_argument(
        "--baseline", metavar="METHOD", help="compare with it, seed by seed (default: erm)"
    )
    parser.add_argument("--by", metavar="SETTING", help="a row for each value of a swept setting")
    parser.add_argument("--runs", action="store_true", help="instead, every run's figures as CSV")

    def action(path: str, runs: bool = False, **arguments: Any) -> None:
        result = pyvil.load_sweep(path)
        print(to_csv(result.scores(), "%.5g") if runs else result.table(**arguments), end="")

    return action

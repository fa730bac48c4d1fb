"""``pyvil data``, ``download`` and ``cache``."""

import json
from typing import Any

import pyvil
from pyvil.cli.common import Action, Parser, add_data, print_table, take_data
from pyvil.data.benchmarks import BENCHMARKS
from pyvil.data.cache import cache_sizes

_PROBLEMS_SHOWN = 30


def data(parser: Parser, argv: list[str]) -> Action:
    add_data(parser)
    parser.add_argument("--json", action="store_true", help="as JSON, with every problem")

    def action(**arguments: Any) -> None:
        audit = pyvil.audit_data(take_data(arguments))
        if "json" in arguments:
            print(json.dumps(audit.to_dict(), indent=2))
            return
        counts = audit.counts
        rows = [*counts.T.iterrows(), ("total", counts.sum(axis=1))]
        print_table(
            [["class", *counts.index, "total"], *([name, *row, row.sum()] for name, row in rows)]
        )
        print(f"\nProblems: {len(audit.problems) or 'none'}")
        for problem in audit.problems[:_PROBLEMS_SHOWN]:
            print(f"  {problem.path}: {problem.reason}")
        if len(audit.problems) > _PROBLEMS_SHOWN:
            print("  --json lists the rest.")

    return action


def download(parser: Parser, argv: list[str]) -> Action:
    parser.add_argument("name", metavar="NAME", help=", ".join(BENCHMARKS))
    parser.add_argument("root", metavar="DIR", help="the data folder, laid out as DomainBed's is")
    parser.add_argument(
        "--archive",
        dest="archives",
        metavar="FILE",
        action="append",
        help="use a local file instead; repeatable",
    )
    parser.add_argument("--mirror", metavar="URL", help="fetch the same file names from here")
    parser.epilog = "Prints what to pass as DATA."
    return lambda **arguments: print(pyvil.download(**arguments))


def cache(parser: Parser, argv: list[str]) -> Action:
    parser.add_argument("--clear", action="store_true", help="delete everything in it")
    parser.epilog = "To move the cache, move its folder and set PYVIL_CACHE to the new place."

    def action(clear: bool = False) -> None:
        if clear:
            pyvil.clear_cache()
        print(pyvil.cache_folder())
        print_table([(kind, f"{size / 1e6:,.1f} MB") for kind, size in cache_sizes().items()])

    return action

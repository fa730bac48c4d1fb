"""``pyvil data``, ``download`` and ``cache``."""

import json
import shlex
from collections import defaultdict
from pathlib import Path
from typing import Any

import pyvil
from pyvil.analysis.grades import likely_order
from pyvil.analysis.target import TARGETS, Target, keywords_for, target_for
from pyvil.cli.common import (
    Action,
    Parser,
    add_bags,
    add_data,
    add_targets,
    take_data,
    target_in,
)
from pyvil.cli.printing import check_png, print_table, write_png
from pyvil.data.audit import Audit
from pyvil.data.benchmarks.catalogue import BENCHMARKS
from pyvil.data.cache import cache_sizes
from pyvil.data.indexing.index import Data, FileCount
from pyvil.errors import PyvilError, listing
from pyvil.progress import say

_PROBLEMS_SHOWN = 30
_LARGEST_SHEET_IMAGE = 4096


def data(parser: Parser, argv: list[str]) -> Action:
    add_data(parser)
    add_targets(parser)
    add_bags(parser)
    parser.add_argument("--json", action="store_true", help="as JSON, with every problem")
    parser.add_argument("--sheet", metavar="FILE.png", help="draw what the network will see")
    parser.add_argument("--image-size", metavar="PX", type=int, help="for --sheet (default: 224)")
    parser.add_argument(
        "--intensity",
        metavar="LOW:HIGH",
        help="the values of 16-bit and float images that become black and white (default: auto)",
    )
    parser.add_argument(
        "--bands", metavar="R,G,B", help="one or three bands to show, counted from 1; or rgba"
    )
    parser.add_argument("--frame", metavar="N", help="the frame of a stack, counted from 1")

    def action(sheet: str | None = None, image_size: int = 224, **arguments: Any) -> None:
        as_json, asked = arguments.pop("json", False), target_in(arguments)
        indexed = pyvil.load_data(take_data(arguments), **keywords_for(asked))
        if sheet is not None:
            _check_sheet(Path(sheet), image_size, indexed)
        target = target_for(asked, indexed)
        options = {name: value for name, value in arguments.items() if name not in TARGETS}
        audit = target.audited(pyvil.audit_data(indexed, **options))
        if asked == Target.name and (order := likely_order(target.classes)):
            say(f"These classes look like grades. If so, pass --grades {shlex.quote(order)}")
        if as_json:
            print(json.dumps(audit.to_dict(), indent=2))
        else:
            _print_audit(audit, indexed.is_features)
        if sheet is not None:
            write_png(sheet, pyvil.plots.contact_sheet(audit.reading.apply(indexed), image_size))

    return action


def _print_audit(audit: Audit, is_features: bool) -> None:
    counts = audit.counts
    rows = [*zip(counts.columns, counts.to_numpy().T), ("total", counts.sum(axis=1))]
    print_table(
        [["class", *counts.index, "total"], *([name, *row, row.sum()] for name, row in rows)]
    )
    if not is_features:
        print()
        _print_files("Files read", audit.read)
        _print_files("Files passed over", audit.passed_over)
        print(f"Reading: {audit.reading.describe()}")
    elif columns := audit.reading.columns:
        print(f"\nFeatures: {len(columns):,} columns ({listing(columns, 30)})")
    print(f"\nProblems: {len(audit.problems) or 'none'}")
    for problem in audit.problems[:_PROBLEMS_SHOWN]:
        print(f"  {problem.path}: {problem.reason}")
    if len(audit.problems) > _PROBLEMS_SHOWN:
        print("  --json lists the rest.")


def _print_files(title: str, files: list[FileCount]) -> None:
    print(f"{title}: {sum(part.count for part in files):,}")
    kinds = defaultdict(list)
    for part in sorted(files, key=lambda part: -part.count):
        kinds[part.kind].append(part)
    for kind, parts in kinds.items():
        folders = listing([f"{part.folder} ({part.count:,})" for part in parts], 2)
        print(f"  {sum(part.count for part in parts):,} {kind}, in {folders}")


def _check_sheet(path: Path, image_size: int, indexed: Data) -> None:
    if indexed.is_features:
        raise PyvilError("--sheet needs images, and these are feature vectors")
    if not 1 <= image_size <= _LARGEST_SHEET_IMAGE:
        raise PyvilError(f"--image-size must be from 1 to {_LARGEST_SHEET_IMAGE}")
    files = [Path(name) for name in (*indexed.table["path"], *(p.path for p in indexed.left_out))]
    is_input = path.exists() and any(file.exists() and file.samefile(path) for file in files)
    source = Path((indexed.origin or {})["source"]).resolve()
    if is_input or path.resolve().is_relative_to(source):
        raise PyvilError(f"{path} would lie among the data's images. Write the sheet elsewhere.")
    check_png("--sheet", path)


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
    parser.add_argument(
        "--clear", action="store_true", help="delete the cached features and images"
    )
    parser.epilog = "To move the cache, move its folder and set PYVIL_CACHE to the new place."

    def action(clear: bool = False) -> None:
        if clear:
            pyvil.clear_cache()
        print(pyvil.cache_folder())
        print_table([(kind, f"{size / 1e6:,.1f} MB") for kind, size in cache_sizes().items()])

    return action


def key(parser: Parser, argv: list[str]) -> Action:
    parser.add_argument("--export", dest="to", metavar="FILE", help="write your key to a new file")
    parser.add_argument("--import", dest="source", metavar="FILE", help="add the key in that file")
    parser.epilog = (
        "Prints where the key now is. PYVIL_KEYS names another folder for the keys. Whoever has a "
        "run and its key can test whether it has used a patient, so keep the two apart."
    )

    def action(to: str | None = None, source: str | None = None) -> None:
        if source is not None:
            print(pyvil.import_key(source))
        if to is not None:
            print(pyvil.export_key(to))
        if source is None and to is None:
            print(pyvil.key_folder())

    return action
